//! Compiles Swagger 2.0 and OpenAPI 3 documents into tools, and a tool's arguments into a request. No I/O.
//!
//! Real documents break their own standard in many small ways, so this walks a JSON value and takes what it can.
//! An operation that cannot be compiled is skipped, and the others still become tools.

mod arguments;
mod bundle;
mod catalog;
mod credentials;
mod definition;
mod description;
mod document;
mod external_schema;
mod inputs;
mod names;
mod operation;
mod overrides;
mod request;
mod schema;
mod select;
mod servers;
mod undeclared;

pub use arguments::ArgumentValidator;
pub use bundle::bundle;
pub use catalog::{Catalog, CompileOptions, Operation, Skipped};
pub use credentials::Security;
pub use document::{MAX_SPEC_LEN, SpecError, read_spec};
pub use external_schema::{SchemaNormalizer, sound_output};
pub use names::{AssignedName, MAX_NAME_LEN, Unnamed, assign_names};
pub use overrides::Misfit;
pub use request::{
    BodyStream, Plan, UpstreamRequest, encode_component, may_collide, refuse_other_spellings,
    starts_differently,
};
pub use select::{SelectError, Selection};
pub use servers::base_urls;

#[cfg(test)]
mod tests;
