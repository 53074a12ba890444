//! The Model Context Protocol over Streamable HTTP, in both eras, with no I/O and no state.
//!
//! Legacy revisions open with `initialize`. The modern one is stateless, and mirrors its body in headers.

mod answer;
mod request;
mod result;

pub use answer::{RpcError, close_answer, list_rope, open_answer};
pub use request::{Call, Message, Request, batch, declares_modern, read_message};
pub use result::{Content, Failure, FailureCode, write_failure, write_success};

const MODERN: &str = "2026-07-28";
/// Newest first.
const LEGACY: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];

fn supported_versions() -> Vec<&'static str> {
    [MODERN].into_iter().chain(LEGACY).collect()
}
