//! Writes JSON-RPC responses. The id comes last, so that everything before it can be serialized in advance.

use std::borrow::Cow;

use bytes::{Buf, Bytes};
use http::StatusCode;
use serde_json::{Value, json};

use super::{
    META_SERVER, MISSING_CLIENT_CAPABILITY, Offers, ProtocolGeneration, identity,
    supported_versions,
};
use crate::http::Rope;
use crate::json::{self, Json, ParseError};

/// How long a client may keep a list, or what an agent offers.
const TTL_MS: u32 = 60_000;

#[derive(Debug, Clone)]
pub struct RpcError {
    pub status: StatusCode,
    pub code: i32,
    message: Cow<'static, str>,
    data: Option<Box<Value>>,
}

impl RpcError {
    pub fn new(status: StatusCode, code: i32, message: impl Into<Cow<'static, str>>) -> Self {
        Self {
            status,
            code,
            message: message.into(),
            data: None,
        }
    }

    /// Its message and its data.
    pub fn parts_mut(&mut self) -> (&mut String, Option<&mut Value>) {
        (self.message.to_mut(), self.data.as_deref_mut())
    }

    pub fn with_data(self, data: Value) -> Self {
        Self {
            data: Some(Box::new(data)),
            ..self
        }
    }

    pub(super) fn invalid_request(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, -32600, message)
    }

    pub fn invalid_params(
        generation: ProtocolGeneration,
        message: impl Into<Cow<'static, str>>,
    ) -> Self {
        let status = match generation {
            ProtocolGeneration::Modern => StatusCode::BAD_REQUEST,
            ProtocolGeneration::Legacy => StatusCode::OK,
        };
        Self::new(status, -32602, message)
    }

    pub(super) fn missing_extension(extension: &str) -> Self {
        let message = format!("this request needs the extension {extension}");
        Self::new(StatusCode::BAD_REQUEST, MISSING_CLIENT_CAPABILITY, message)
            .with_data(json!({"requiredCapabilities": {"extensions": {extension: {}}}}))
    }

    pub fn unparseable(cause: &ParseError) -> Self {
        Self::new(
            StatusCode::BAD_REQUEST,
            -32700,
            format!("the body is {cause}"),
        )
    }

    pub fn unknown_tool(message: String) -> Self {
        Self::new(StatusCode::OK, -32602, message)
    }

    pub fn unknown_method(method: &str, generation: ProtocolGeneration) -> Self {
        // To a legacy client, 404 means that its session has expired.
        let status = match generation {
            ProtocolGeneration::Modern => StatusCode::NOT_FOUND,
            ProtocolGeneration::Legacy => StatusCode::OK,
        };
        Self::new(
            status,
            -32601,
            format!("method not found: {}", json::truncate(method, 80)),
        )
    }

    pub fn unknown_resource(uri: &str, generation: ProtocolGeneration) -> Self {
        let code = match generation {
            ProtocolGeneration::Modern => -32602,
            ProtocolGeneration::Legacy => -32002,
        };
        Self::new(StatusCode::OK, code, "resource not found")
            .with_data(json!({"uri": json::truncate(uri, 2_000)}))
    }

    pub fn withheld(reason: String) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, -32603, reason)
    }

    /// For a message that cannot have an HTTP status of its own.
    pub fn refused(message: String) -> Self {
        Self::new(StatusCode::OK, -32000, message)
    }

    pub fn to_json(&self) -> Value {
        let mut error = json!({"code": self.code, "message": self.message});
        if let Some(data) = &self.data {
            error["data"] = Value::clone(data);
        }
        error
    }

    pub fn to_response(&self, id: Option<Json<'_>>) -> Vec<u8> {
        let mut out = br#"{"jsonrpc":"2.0","error":"#.to_vec();
        json::write(&mut out, &self.to_json());
        match id {
            Some(id) => end_response(&mut out, id),
            None => out.extend_from_slice(br#","id":null}"#),
        }
        out
    }
}

/// The start of a response, up to the value of `result`.
pub fn start_response(capacity: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(capacity);
    out.extend_from_slice(br#"{"jsonrpc":"2.0","result":"#);
    out
}

pub fn end_response(out: &mut Vec<u8>, id: Json<'_>) {
    out.extend_from_slice(br#","id":"#);
    id.write(out);
    out.push(b'}');
}

/// The response with the list `key`, up to its id. Each definition starts with a comma. Legacy clients ignore the fields that
/// modern ones need, so one body serves both.
pub fn list_rope(key: &str, mut definitions: Vec<Bytes>) -> Rope {
    let head = format!(
        r#"{{"jsonrpc":"2.0","result":{{"resultType":"complete","ttlMs":{TTL_MS},"cacheScope":"private","{key}":["#
    );
    if let Some(first) = definitions.first_mut() {
        first.advance(1);
    }
    Rope::new(
        [Bytes::from(head)]
            .into_iter()
            .chain(definitions)
            .chain([Bytes::from_static(b"]}")]),
    )
}

pub fn initialize_result(version: &str, offers: Offers) -> Value {
    json!({"protocolVersion": version, "capabilities": offers.to_json(ProtocolGeneration::Legacy), "serverInfo": identity()})
}

pub fn discover_result(offers: Offers) -> Value {
    json!({
        "resultType": "complete",
        "supportedVersions": supported_versions(),
        "capabilities": offers.to_json(ProtocolGeneration::Modern),
        "ttlMs": TTL_MS,
        "cacheScope": "private",
        "_meta": {META_SERVER: identity()},
    })
}
