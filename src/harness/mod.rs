//! What this repository's tests, benchmarks and fuzz targets need from the inside. None of it is a public API.
#![expect(clippy::unwrap_used, reason = "a panic is how a harness reports a fault")]

pub mod bench;
pub mod fuzz;
pub mod rig;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use crate::admin::all_routes;
use crate::families::{BuiltIn, builder};
pub use crate::store::DataDir;
pub use crate::store::embedded::Postgres;
use crate::tool::Picks;

/// Of agents and of the Builder, whatever switches them on.
pub fn all_built_in_tools() -> BTreeSet<String> {
    let built_in = Arc::new(BuiltIn::new());
    let builder = builder::family(Arc::clone(&built_in));
    let families: Vec<_> = built_in.all().chain([&builder]).collect();
    Picks::names(&Default::default(), &[], &families).iter().map(ToString::to_string).collect()
}
