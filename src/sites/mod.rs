//! A site's config compiled for its visitors: which tools a path gets, as serialized bytes with their ETag.

mod check;
mod compiled;
mod exposure;
mod hints;
mod pattern;
mod script;
mod selector;
mod template;

pub use check::check;
pub use compiled::{CompiledSite, SiteCompiler};
pub use exposure::{Refusal, ToolTraits, close_objects, fill_defaults};
pub use hints::annotations;
#[cfg(feature = "harness")]
pub use pattern::{PathPattern, Patterns};
pub use script::{SNIPPET, module_source, module_version};
