//! The Model Context Protocol, with no I/O and no state.
//!
//! Both generations of the protocol are supported. Legacy revisions start with an `initialize` handshake. The modern
//! revision is stateless, and mirrors parts of each request body in headers.
//!
//! `request`, `response`, `output` and `failure` are the serving side. `client_request`, `server_message` and `relay` are
//! the calling side.

mod block;
mod capabilities;
mod client_request;
mod connect;
mod failure;
mod header_param;
mod lines;
mod log_level;
mod long_text;
mod output;
mod relay;
mod request;
mod response;
mod server_message;
mod sse;
mod task;
mod uris;

use http::HeaderName;

pub use block::{binary_block, is_model_image_type};
pub use capabilities::{Capabilities, Offers, gives_up_silently};
pub use client_request::{
    OFFERED_VERSIONS, RpcRequest, cancellation, initialize_params, notification, reply_to,
};
pub use connect::{URL_ELICITATION_REQUIRED, legacy_question, with_elicitation};
pub use failure::{Delivery, Failure, FailureCode, Frame, Relayed, Suspension, write_failure};
pub use header_param::{HeaderParam, mirrored_name};
pub use lines::LineReader;
pub use log_level::LogLevel;
pub use long_text::LongText;
pub use output::{Content, Output, as_text};
pub use relay::{
    ResultKind, as_replay, progress_for, relate_to_task, write_fetched, write_relayed,
};
pub use request::{Call, ListKind, Message, Request, batch, declares_modern, read_message};
pub use response::{
    RpcError, discover_result, end_response, initialize_result, list_rope, start_response,
};
pub use server_message::{
    Members, RemoteError, Route, ServerMessage, parse_server_message, route_of, split_batch,
};
pub use sse::{
    EVENT_END, EVENT_START, EVENT_STREAM, EventReader, accepts_events, event, join_lines,
};
pub use task::{TASKS_EXTENSION, Task, TaskMethod, TaskRequest, TaskStatus, TaskUse};
pub use uris::Uris;

/// The requests that are passed on to a server, besides calls of its tools.
pub const GET_PROMPT: &str = "prompts/get";
pub const READ_RESOURCE: &str = "resources/read";
pub const SUBSCRIBE: &str = "resources/subscribe";
pub const COMPLETE: &str = "completion/complete";
pub const CALL_TOOL: &str = "tools/call";

pub const MODERN: &str = "2026-07-28";
/// Newest first.
const LEGACY: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];

pub const VERSION_HEADER: HeaderName = HeaderName::from_static(VERSION_HEADER_NAME);
const VERSION_HEADER_NAME: &str = "mcp-protocol-version";
pub const METHOD_HEADER: HeaderName = HeaderName::from_static(METHOD_HEADER_NAME);
const METHOD_HEADER_NAME: &str = "mcp-method";
pub const SESSION_HEADER: HeaderName = HeaderName::from_static("mcp-session-id");
const NAME_HEADER: HeaderName = HeaderName::from_static(NAME_HEADER_NAME);
const NAME_HEADER_NAME: &str = "mcp-name";
/// The agent runtime's own id for a conversation, sent as a header or in a call's `_meta`. It is unrelated to MCP's
/// session id.
const CONVERSATION_HEADER: HeaderName = HeaderName::from_static("toolgate-session-id");
/// In `_meta`, it has the same name.
const IDEMPOTENCY_HEADER: HeaderName = HeaderName::from_static("idempotency-key");
pub const MISSING_CLIENT_CAPABILITY: i32 = -32021;
const META_RELATED_TASK: &str = "io.modelcontextprotocol/related-task";
const META_REPLAY: &str = "toolgate/replay";
const META_CONVERSATION: &str = "toolgate/sessionId";
const META_VERSION: &str = "io.modelcontextprotocol/protocolVersion";
const META_CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
const META_LOG_LEVEL: &str = "io.modelcontextprotocol/logLevel";
pub const META_SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";
const META_SERVER: &str = "io.modelcontextprotocol/serverInfo";
/// toolgate's `serverInfo` and `clientInfo`.
const IDENTITY: &str = concat!(
    r#"{"name":"toolgate","version":""#,
    env!("CARGO_PKG_VERSION"),
    r#""}"#
);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProtocolGeneration {
    Legacy,
    Modern,
}

fn identity() -> serde_json::Value {
    serde_json::from_str(IDENTITY).unwrap_or_default()
}

fn supported_versions() -> Vec<&'static str> {
    [MODERN].into_iter().chain(LEGACY).collect()
}
