//! What this repository's tests, benchmarks and fuzz targets need from the inside. None of it is a public API.
#![expect(
    clippy::unwrap_used,
    reason = "a panic is how a harness reports a failure"
)]

pub mod bench;
pub mod fuzz;
mod fuzz_guards;
pub mod in_process_gateway;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use crate::admin::openapi as admin_openapi;
use crate::providers::{BuiltIn, builder};
pub use crate::store::DataDir;
pub use crate::store::embedded::Postgres;
use crate::tool::ToolTable;

/// Every admin route, as a method and a path under `/admin/v1/`.
pub fn all_routes() -> Vec<String> {
    crate::admin::all_routes()
        .into_iter()
        .map(|(path, route)| format!("{} {path}", route.method))
        .collect()
}

/// The names of all built-in tools, the agents' and the Builder's, whichever setting enables them.
pub fn all_built_in_tools() -> BTreeSet<String> {
    let built_in = Arc::new(BuiltIn::new());
    let builder = builder::toolset(Arc::clone(&built_in));
    let providers: Vec<_> = built_in.all().chain([&builder]).collect();
    ToolTable::names(&Default::default(), &[], &providers)
        .iter()
        .map(ToString::to_string)
        .collect()
}

pub fn read_yaml(file: &std::path::Path) -> serde_json::Value {
    let text = std::fs::read_to_string(file).unwrap();
    crate::json::read_document(&text, crate::json::DuplicateKeys::Refused).unwrap()
}
