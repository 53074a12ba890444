//! Writes what toolgate sends to a remote server.

use std::io::Write;

use http::{HeaderName, HeaderValue};
use serde_json::json;
use serde_json::value::RawValue;

use super::{Call, IDENTITY, LEGACY, META_CAPABILITIES, META_VERSION, MODERN, ProtocolGeneration};
use crate::http::BufferPermit;
use crate::json::{self, Json};

/// A request, ready but for its id and its era.
#[derive(Default)]
pub struct RpcRequest<'a> {
    pub method: &'static str,
    /// The members of `params`, each followed by a comma.
    pub params: &'a [u8],
    /// The headers that a modern server also needs.
    pub mirrored: &'a [(HeaderName, HeaderValue)],
    /// The agent's call that it serves.
    pub call: Option<Call<'a>>,
    /// Counts the answer of such a call.
    pub meter: Option<&'a BufferPermit>,
    pub wants_progress: bool,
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
        out.pop_if(|last| *last == b',');
        out.extend_from_slice(
            if generation == ProtocolGeneration::Modern || self.wants_progress {
                b"}}}"
            } else {
                b"}}"
            },
        );
        out
    }

    /// Leaves `_meta` open. A modern server asks for input in a result, which a modern caller can answer through us,
    /// so it is told what that caller can answer, and nothing else about it.
    fn write_modern(&self, out: &mut Vec<u8>) {
        self.call
            .iter()
            .flat_map(Call::continuation)
            .for_each(|member| write_member(out, member));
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
        let offered = self
            .call
            .filter(|call| call.generation == ProtocolGeneration::Modern)
            .and_then(|call| call.meta(META_CAPABILITIES));
        let offered = offered.into_iter().flat_map(Json::members);
        offered
            .filter(|(key, _)| matches!(*key, "elicitation" | "roots" | "sampling"))
            .for_each(|member| write_member(out, member));
        out.pop_if(|last| *last == b',');
        for part in [r#"},"io.modelcontextprotocol/clientInfo":"#, IDENTITY, ","] {
            out.extend_from_slice(part.as_bytes());
        }
    }
}

fn write_member(out: &mut Vec<u8>, (key, value): (&str, Json<'_>)) {
    json::write_string(out, key);
    out.push(b':');
    value.write(out);
    out.push(b',');
}

pub fn initialize_params() -> Vec<u8> {
    format!(
        r#""protocolVersion":"{}","capabilities":{{}},"clientInfo":{IDENTITY},"#,
        LEGACY[0]
    )
    .into()
}

pub fn notification(method: &str, params: serde_json::Value) -> Vec<u8> {
    json!({"jsonrpc": "2.0", "method": method, "params": params})
        .to_string()
        .into()
}

/// The answer to a legacy server's own request. Only `ping` has one that toolgate can give.
pub fn reply_to(id: &RawValue, method: &str) -> Vec<u8> {
    let outcome = match method {
        "ping" => r#""result":{}"#,
        _ => r#""error":{"code":-32601,"message":"toolgate offers no client capabilities"}"#,
    };
    format!(r#"{{"jsonrpc":"2.0","id":{id},{outcome}}}"#).into()
}
