//! What this repository's tests, benchmarks and fuzz targets need from the inside. None of it is a public API.
#![expect(clippy::unwrap_used, reason = "a panic is how a harness reports a fault")]

pub mod bench;
pub mod fuzz;

pub use crate::store::DataDir;
pub use crate::store::embedded::Postgres;
