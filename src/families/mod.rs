//! One module for each family of tools.

pub mod api;
