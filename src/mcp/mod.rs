//! The Model Context Protocol over Streamable HTTP, in both eras, with no I/O and no state.
//!
//! Legacy revisions open with `initialize`. The modern one is stateless, and mirrors its body in headers.
//!
//! `request`, `answer`, `output` and `failure` are the serving side. `ask`, `hear` and `relay` are the calling side.

mod answer;
mod ask;
mod failure;
mod hear;
mod mirror;
mod output;
mod relay;
mod request;
mod sse;

use http::HeaderName;

pub use answer::{RpcError, close_answer, list_rope, open_answer};
pub use ask::{Ask, initialize_params, notification, reply_to};
pub use failure::{Delivery, Failure, FailureCode, Relayed, write_failure};
pub use hear::{Heard, Members, RemoteError, hear};
pub use mirror::{Mirror, mirrored_name};
pub use output::{Content, Output, as_text};
pub use relay::{Ending, progress_for, write_relayed};
pub use request::{Call, Message, Request, batch, declares_modern, read_message};
pub use sse::{EVENT_STREAM, EventReader, accepts_events, event};

pub const MODERN: &str = "2026-07-28";
/// Newest first.
const LEGACY: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];

pub const VERSION_HEADER: HeaderName = HeaderName::from_static("mcp-protocol-version");
pub const METHOD_HEADER: HeaderName = HeaderName::from_static("mcp-method");
pub const SESSION_HEADER: HeaderName = HeaderName::from_static("mcp-session-id");
const NAME_HEADER: HeaderName = HeaderName::from_static("mcp-name");
/// The runtime's own id for a conversation, as a header or in a call's `_meta`. MCP's sessions are another thing.
const CONVERSATION_HEADER: HeaderName = HeaderName::from_static("toolgate-session-id");
const META_CONVERSATION: &str = "toolgate/sessionId";
const META_VERSION: &str = "io.modelcontextprotocol/protocolVersion";
const META_CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
const META_SERVER: &str = "io.modelcontextprotocol/serverInfo";
/// Who toolgate says it is, as a server and as a client.
const IDENTITY: &str = concat!(r#"{"name":"toolgate","version":""#, env!("CARGO_PKG_VERSION"), r#""}"#);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Era {
    Legacy,
    Modern,
}

fn identity() -> serde_json::Value {
    serde_json::from_str(IDENTITY).unwrap_or_default()
}

fn supported_versions() -> Vec<&'static str> {
    [MODERN].into_iter().chain(LEGACY).collect()
}
