//! What becomes of a result on its way to the model: masks, the preview of a large one, and reading that in parts. No I/O.

mod clues;
mod field_matcher;
mod json_edits;
mod large;
mod mask;
mod mask_outcome;
mod patterns;
mod preview;
mod read;

pub use large::{LargeResult, WholeResult};
pub use mask::Mask;
pub use read::Part;
