//! Reads one JSON-RPC message and decides its era and its meaning.

use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::header_param::check_mirror;
use super::response::{self, RpcError};
use super::{
    CONVERSATION_HEADER, LEGACY, META_CAPABILITIES, META_CONVERSATION, META_VERSION, METHOD_HEADER,
    MODERN, NAME_HEADER, ProtocolGeneration, VERSION_HEADER, supported_versions,
};
use crate::json::{Json, Kind, truncate};

const MAX_BATCH: usize = 32;

#[derive(Debug)]
pub enum Message<'a> {
    /// Also a client's response. Neither is answered.
    Notification,
    /// A legacy client no longer wants the request with this id. It is not answered either.
    Cancellation(Json<'a>),
    Request {
        id: Json<'a>,
        request: Request<'a>,
    },
    Invalid {
        id: Option<Json<'a>>,
        error: RpcError,
    },
}

#[derive(Debug)]
pub enum Request<'a> {
    /// `initialize`, `ping` or `server/discover`, whose result is the same for every agent.
    Static(Value),
    ListTools,
    CallTool(Call<'a>),
}

#[derive(Debug, Clone, Copy)]
pub struct Call<'a> {
    pub name: &'a str,
    pub arguments: Json<'a>,
    pub generation: ProtocolGeneration,
    params: Json<'a>,
}

impl<'a> Call<'a> {
    /// A call that a tool makes. It offers the callee nothing, so it is never asked for input.
    pub fn nested(name: &'a str, arguments: Json<'a>) -> Self {
        Self {
            name,
            arguments,
            generation: ProtocolGeneration::Legacy,
            params: Json::EMPTY_OBJECT,
        }
    }

    /// The conversation that it belongs to, unchecked. Empty if it names none.
    pub fn session(&self, headers: &'a HeaderMap) -> &'a [u8] {
        let own = self
            .meta(META_CONVERSATION)
            .and_then(Json::scalar_text)
            .map(str::as_bytes);
        own.or_else(|| Some(headers.get(CONVERSATION_HEADER)?.as_bytes()))
            .unwrap_or_default()
    }

    pub fn meta(&self, key: &str) -> Option<Json<'a>> {
        self.params.get("_meta")?.get(key)
    }

    pub fn progress_token(&self) -> Option<Json<'a>> {
        self.meta("progressToken")
            .filter(|token| matches!(token.kind(), Kind::String(_) | Kind::Number(_)))
    }

    /// What a modern client sends back when it repeats a call that asked for input.
    pub fn continuation(&self) -> impl Iterator<Item = (&'a str, Json<'a>)> + use<'a> {
        let params = if self.generation == ProtocolGeneration::Modern {
            self.params
        } else {
            Json::EMPTY_OBJECT
        };
        params
            .members()
            .filter(|(key, _)| matches!(*key, "inputResponses" | "requestState"))
    }

    /// The same request, for another tool or with other arguments.
    pub fn with<'b>(self, name: &'b str, arguments: Json<'b>) -> Call<'b>
    where
        'a: 'b,
    {
        Call {
            name,
            arguments,
            ..self
        }
    }
}

/// Only such a request can hold a modern call.
pub fn declares_modern(headers: &HeaderMap) -> bool {
    headers
        .get(VERSION_HEADER)
        .is_some_and(|version| version == MODERN)
}

/// The messages of a batch, which only revision 2025-03-26 allows.
pub fn batch<'a>(body: Json<'a>, headers: &HeaderMap) -> Result<Vec<Json<'a>>, RpcError> {
    if headers
        .get(VERSION_HEADER)
        .is_some_and(|version| version != "2025-03-26")
    {
        return Err(RpcError::invalid_request(
            "batches exist only in protocol version 2025-03-26",
        ));
    }
    let messages: Vec<_> = body.items().take(MAX_BATCH + 1).collect();
    if !(1..=MAX_BATCH).contains(&messages.len()) {
        return Err(RpcError::invalid_request(format!(
            "a batch holds 1 to {MAX_BATCH} messages"
        )));
    }
    Ok(messages)
}

pub fn read_message<'a>(message: Json<'a>, headers: &HeaderMap) -> Message<'a> {
    let (mut version, mut id, mut method, mut params, mut is_response) =
        (None, None, None, None, false);
    for (key, value) in message.members() {
        match key {
            "jsonrpc" => version = value.as_str(),
            "id" => id = Some(value),
            "method" => method = Some(value),
            "params" => params = Some(value).filter(|params| !params.is_null()),
            "result" | "error" => is_response = true,
            _ => {}
        }
    }
    let invalid = |id, why: &'static str| Message::Invalid {
        id,
        error: RpcError::invalid_request(why),
    };
    if id.is_some_and(|id| !is_id(id)) {
        return invalid(None, "`id` must be a string or an integer");
    }
    if version != Some("2.0") {
        return invalid(id, r#"expected an object with "jsonrpc": "2.0""#);
    }
    let method = match method.map(Json::as_str) {
        Some(Some(method)) => method,
        None if is_response => return Message::Notification,
        _ => return invalid(id, "`method` must be a string"),
    };
    if params.is_some_and(|params| !params.is_object()) {
        return invalid(id, "`params` must be an object");
    }
    let Some(id) = id else {
        let cancelled = params
            .filter(|_| method == "notifications/cancelled")
            .and_then(|params| params.get("requestId"));
        return cancelled
            .filter(|id| is_id(*id))
            .map_or(Message::Notification, Message::Cancellation);
    };
    match read_request(method, params.unwrap_or(Json::EMPTY_OBJECT), headers) {
        Ok(request) => Message::Request { id, request },
        Err(error) => Message::Invalid {
            id: Some(id),
            error,
        },
    }
}

fn is_id(id: Json<'_>) -> bool {
    match id.kind() {
        Kind::String(_) => true,
        Kind::Number(digits) => !digits.contains(['.', 'e', 'E']),
        _ => false,
    }
}

fn read_request<'a>(
    method: &'a str,
    params: Json<'a>,
    headers: &HeaderMap,
) -> Result<Request<'a>, RpcError> {
    let meta = params.get("_meta").unwrap_or(Json::EMPTY_OBJECT);
    let header = headers.get(VERSION_HEADER);
    let is_modern = meta.get(META_VERSION).is_some()
        || (method != "initialize"
            && header.is_some_and(|header| !LEGACY.iter().any(|legacy| header == legacy)));
    let generation = if is_modern {
        ProtocolGeneration::Modern
    } else {
        ProtocolGeneration::Legacy
    };
    if is_modern {
        check_modern(method, meta, headers)?;
    }
    match (method, generation) {
        ("tools/call", _) => {
            let name = params.get("name").and_then(Json::as_str);
            let name = name.ok_or_else(|| {
                RpcError::invalid_params(generation, "`params.name` must be a tool's name")
            })?;
            if is_modern {
                check_mirror(headers, &NAME_HEADER, name)?;
            }
            let arguments = params
                .get("arguments")
                .filter(|given| !given.is_null())
                .unwrap_or(Json::EMPTY_OBJECT);
            Ok(Request::CallTool(Call {
                name,
                arguments,
                generation,
                params,
            }))
        }
        ("tools/list", _) => Ok(Request::ListTools),
        ("server/discover", ProtocolGeneration::Modern) => {
            Ok(Request::Static(response::discovery()))
        }
        ("ping", ProtocolGeneration::Legacy) => Ok(Request::Static(json!({}))),
        ("initialize", ProtocolGeneration::Legacy) => {
            let asked = params.get("protocolVersion").and_then(Json::as_str);
            let version = LEGACY
                .into_iter()
                .find(|legacy| asked == Some(legacy))
                .unwrap_or(LEGACY[0]);
            Ok(Request::Static(response::initialization(version)))
        }
        _ => {
            // To a legacy client, 404 means that its session has expired.
            let status = if is_modern {
                StatusCode::NOT_FOUND
            } else {
                StatusCode::OK
            };
            Err(RpcError::new(
                status,
                -32601,
                format!("method not found: {}", truncate(method, 80)),
            ))
        }
    }
}

fn check_modern(method: &str, meta: Json<'_>, headers: &HeaderMap) -> Result<(), RpcError> {
    let lacks = |key| {
        RpcError::invalid_params(
            ProtocolGeneration::Modern,
            format!("`params._meta` lacks `{key}`"),
        )
    };
    let version = meta
        .get(META_VERSION)
        .and_then(Json::as_str)
        .ok_or_else(|| lacks(META_VERSION))?;
    meta.get(META_CAPABILITIES)
        .filter(|given| given.is_object())
        .ok_or_else(|| lacks(META_CAPABILITIES))?;
    check_mirror(headers, &VERSION_HEADER, version)?;
    if version != MODERN {
        let data = json!({"supported": supported_versions(), "requested": truncate(version, 80)});
        return Err(RpcError::new(
            StatusCode::BAD_REQUEST,
            -32022,
            "unsupported protocol version",
        )
        .with_data(data));
    }
    check_mirror(headers, &METHOD_HEADER, method)
}
