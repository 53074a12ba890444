//! What a workspace keeps besides its config.

pub mod leads;
