//! Writes what toolgate sends to a remote server.

use std::io::Write;

use http::{HeaderName, HeaderValue};
use serde_json::json;
use serde_json::value::RawValue;

use super::capabilities::APPS_EXTENSION;
use super::{
    CALL_TOOL, Call, Capabilities, IDENTITY, LEGACY, LogLevel, META_CAPABILITIES, META_LOG_LEVEL,
    META_VERSION, MODERN, ProtocolGeneration, TASKS_EXTENSION,
};
use crate::http::BufferPermit;
use crate::json::{self, Json, Tape};

/// A request to a remote server. Its id and protocol generation are supplied when it is sent.
#[derive(Default)]
pub struct RpcRequest<'a> {
    pub method: &'static str,
    /// The members of `params`, each followed by a comma.
    pub params: &'a [u8],
    /// The headers that a modern server also needs.
    pub mirrored: &'a [(HeaderName, HeaderValue)],
    /// The agent's call that this request is made for.
    pub call: Option<Call<'a>>,
    /// The buffer permit that the response to the agent's call counts against.
    pub buffer_permit: Option<&'a BufferPermit>,
    pub wants_progress: bool,
    /// What a modern server is told of a caller that has declared nothing in this request.
    pub capabilities: Capabilities,
    /// The answers that toolgate has fetched from the caller, written like `params`. They take the place of the call's own.
    pub answers: Option<&'a [u8]>,
    pub may_sample: bool,
    /// Asks a legacy server for a task, and lets a modern one make one for a caller that has declared nothing.
    pub takes_task: bool,
    pub log_level: Option<LogLevel>,
}

impl RpcRequest<'_> {
    /// The id is the progress token too.
    pub fn body(&self, id: u64, generation: ProtocolGeneration) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.params.len() + 384);
        let _ = write!(
            out,
            r#"{{"jsonrpc":"2.0","id":{id},"method":"{}","params":{{"#,
            self.method
        );
        out.extend_from_slice(self.params);
        if self.takes_task && generation == ProtocolGeneration::Legacy && self.method == CALL_TOOL {
            out.extend_from_slice(br#""task":{},"#);
        }
        match generation {
            ProtocolGeneration::Modern => self.write_modern(&mut out),
            ProtocolGeneration::Legacy if self.wants_progress => {
                out.extend_from_slice(br#""_meta":{"#)
            }
            ProtocolGeneration::Legacy => {}
        }
        if self.wants_progress {
            let _ = write!(out, r#""progressToken":{id}"#);
        }
        remove_trailing_comma(&mut out);
        let has_meta = generation == ProtocolGeneration::Modern || self.wants_progress;
        if has_meta {
            out.push(b'}');
        }
        out.extend_from_slice(b"}}");
        out
    }

    /// Writes the members that only a modern request has, and leaves the `_meta` object open.
    ///
    /// A modern server asks for input in a result, which toolgate relays to a modern caller. So the server is sent the
    /// caller's capabilities for giving input, and nothing else about the caller.
    fn write_modern(&self, out: &mut Vec<u8>) {
        if let Some(answers) = self.answers {
            out.extend_from_slice(answers);
        } else if let Some(call) = &self.call {
            for member in call.continuation() {
                write_member(out, member);
            }
        }
        for part in [
            r#""_meta":{""#,
            META_VERSION,
            r#"":""#,
            MODERN,
            r#"",""#,
            META_CAPABILITIES,
            r#"":{"#,
        ] {
            out.extend_from_slice(part.as_bytes());
        }
        if let Some(call) = &self.call
            && call.generation == ProtocolGeneration::Modern
            && let Some(capabilities) = call.meta(META_CAPABILITIES)
        {
            for (key, value) in capabilities.members() {
                if matches!(key, "elicitation" | "roots" | "extensions")
                    || (key == "sampling" && self.may_sample)
                {
                    write_capability(out, key, value);
                }
            }
        } else if self.capabilities != Capabilities::default() || self.takes_task {
            let mut declared = self.capabilities.to_json();
            if self.takes_task {
                declared.entry("extensions").or_insert(json!({}))[TASKS_EXTENSION] = json!({});
            }
            for (key, value) in &declared {
                write_member(out, (key, Tape::from_value(value).root()));
            }
        }
        remove_trailing_comma(out);
        for part in [r#"},"io.modelcontextprotocol/clientInfo":"#, IDENTITY, ","] {
            out.extend_from_slice(part.as_bytes());
        }
        if let Some(level) = self.log_level {
            let _ = write!(out, r#""{META_LOG_LEVEL}":"{}","#, level.name());
        }
    }
}

/// Of the extensions, toolgate passes on only Apps and Tasks.
fn write_capability(out: &mut Vec<u8>, key: &str, value: Json<'_>) {
    if key != "extensions" {
        return write_member(out, (key, value));
    }
    let mut passed = value
        .members()
        .filter(|(name, _)| matches!(*name, APPS_EXTENSION | TASKS_EXTENSION))
        .peekable();
    if passed.peek().is_some() {
        out.extend_from_slice(br#""extensions":{"#);
        passed.for_each(|extension| write_member(out, extension));
        remove_trailing_comma(out);
        out.extend_from_slice(b"},");
    }
}

fn write_member(out: &mut Vec<u8>, (key, value): (&str, Json<'_>)) {
    json::write_string(out, key);
    out.push(b':');
    value.write(out);
    out.push(b',');
}

fn remove_trailing_comma(out: &mut Vec<u8>) {
    out.pop_if(|last| *last == b',');
}

/// The legacy revisions that toolgate speaks to a server, newest first. Tools are listed and called alike in all of them.
pub const OFFERED_VERSIONS: [&str; 4] = [LEGACY[0], LEGACY[1], LEGACY[2], "2024-11-05"];

pub fn initialize_params(version: &str, capabilities: Capabilities) -> Vec<u8> {
    let capabilities = json!(capabilities.to_json());
    format!(
        r#""protocolVersion":"{version}","capabilities":{capabilities},"clientInfo":{IDENTITY},"#
    )
    .into()
}

pub fn notification(method: &str, params: serde_json::Value) -> Vec<u8> {
    json!({"jsonrpc": "2.0", "method": method, "params": params})
        .to_string()
        .into()
}

pub fn cancellation(id: u64) -> Vec<u8> {
    notification("notifications/cancelled", json!({"requestId": id}))
}

/// The response to a request from a legacy server: a result, or why it gets none.
pub fn reply_to(id: &RawValue, outcome: Result<serde_json::Value, &str>) -> Vec<u8> {
    let (key, value) = match outcome {
        Ok(result) => ("result", result),
        Err(reason) => ("error", json!({"code": -32601, "message": reason})),
    };
    format!(r#"{{"jsonrpc":"2.0","id":{id},"{key}":{value}}}"#).into()
}
