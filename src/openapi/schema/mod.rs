//! Converts a spec's schemas to JSON Schema 2020-12 that models accept.
//!
//! `graph` follows references lazily, `shape` says what one schema allows, and `render` writes as much as fits.
//! Dropping a keyword only ever makes a schema more permissive, and the upstream still validates the request.

mod graph;
mod keywords;
mod listed;
mod render;
mod shape;

pub use graph::Graph;
pub use listed::{has_unlistable_enum, has_unlistable_pattern, is_refused_by_ajv};
pub use render::{MAX_SCHEMA_LEN, Rendered, render};
pub use shape::{AdditionalProperties, Id, Property, Shape, Types};
