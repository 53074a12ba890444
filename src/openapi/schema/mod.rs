//! A spec's schemas as JSON Schema 2020-12 that models accept.
//!
//! `graph` follows references lazily, `shape` says what one schema allows, and `render` writes as much as fits.
//! Wherever something is dropped the result allows more, never less: the upstream still has the last word.

mod graph;
mod keywords;
mod render;
mod shape;

pub use graph::Graph;
pub use render::{MAX_SCHEMA_LEN, render};
pub use shape::{Extra, Id, Property, Shape, Types};
