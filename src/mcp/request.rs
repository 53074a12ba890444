//! Reads one JSON-RPC message from a client, and works out its protocol generation and what it requests.

use http::{HeaderMap, HeaderValue, StatusCode};
use serde_json::json;

use super::header_param::StandardHeaders;
use super::response::RpcError;
use super::{
    COMPLETE, CONVERSATION_HEADER, Capabilities, GET_PROMPT, IDEMPOTENCY_HEADER, LEGACY, LogLevel,
    META_CAPABILITIES, META_CONVERSATION, META_LOG_LEVEL, META_VERSION, METHOD_HEADER, MODERN,
    NAME_HEADER, ProtocolGeneration, READ_RESOURCE, SUBSCRIBE, TASKS_EXTENSION, TaskMethod,
    TaskRequest, TaskUse, VERSION_HEADER, supported_versions,
};
use crate::json::{Json, Kind, truncate};

const MAX_BATCH: usize = 32;
/// The key of toolgate's own request for input, which asks a person to connect an account.
pub(super) const CONNECT_INPUT: &str = "toolgate_connect";

#[derive(Debug)]
pub enum Message<'a> {
    Notification,
    /// A legacy client's response to a request that was passed on to it.
    Response {
        id: Json<'a>,
        message: Json<'a>,
    },
    /// A legacy client no longer wants the request with this id. This gets no response.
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
    Ping,
    Discover,
    Initialize {
        version: &'static str,
        capabilities: Capabilities,
        /// The name that it gives itself.
        client: &'a str,
    },
    /// With the capabilities that a modern client has declared.
    ListTools(Option<Json<'a>>),
    List(ListKind, ProtocolGeneration),
    /// If it is not for a tool, its name is the method, and its arguments are the request's `params`.
    Call(Call<'a>),
    /// With the kinds of notifications that the client wants.
    Listen(Json<'a>, Capabilities),
    Subscribe {
        uri: &'a str,
        is_wanted: bool,
    },
    SetLogLevel(LogLevel),
    Task(TaskRequest<'a>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ListKind {
    Prompts,
    Resources,
    Templates,
}

impl ListKind {
    pub const ALL: [Self; 3] = [Self::Prompts, Self::Resources, Self::Templates];

    pub fn method(self) -> &'static str {
        match self {
            Self::Prompts => "prompts/list",
            Self::Resources => "resources/list",
            Self::Templates => "resources/templates/list",
        }
    }

    /// The member of the result that has the list.
    pub fn key(self) -> &'static str {
        match self {
            Self::Prompts => "prompts",
            Self::Resources => "resources",
            Self::Templates => "resourceTemplates",
        }
    }

    /// The member that identifies an item.
    pub fn id_key(self) -> &'static str {
        match self {
            Self::Prompts => "name",
            Self::Resources => "uri",
            Self::Templates => "uriTemplate",
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Call<'a> {
    pub name: &'a str,
    pub arguments: Json<'a>,
    pub generation: ProtocolGeneration,
    /// The caller's revision has `resource_link` blocks.
    pub takes_links: bool,
    /// Otherwise it gets a prompt, reads a resource or the like.
    pub is_for_tool: bool,
    params: Json<'a>,
}

impl<'a> Call<'a> {
    /// A call that one tool makes to another. It declares no client capabilities, so it is never asked for input.
    pub fn nested(name: &'a str, arguments: Json<'a>) -> Self {
        Self {
            name,
            arguments,
            generation: ProtocolGeneration::Legacy,
            takes_links: true,
            is_for_tool: true,
            params: Json::EMPTY_OBJECT,
        }
    }

    /// The id of the conversation that the call belongs to, not yet validated. Empty if the call names none.
    pub fn session(&self, headers: &'a HeaderMap) -> &'a [u8] {
        if let Some(id) = self.meta(META_CONVERSATION).and_then(Json::scalar_text) {
            return id.as_bytes();
        }
        match headers.get(CONVERSATION_HEADER) {
            Some(id) => id.as_bytes(),
            None => &[],
        }
    }

    /// One that is not text counts as empty.
    pub fn idempotency_key(&self, headers: &'a HeaderMap) -> Option<&'a [u8]> {
        let mut meta = self.params.get("_meta").into_iter().flat_map(Json::members);
        match meta.find(|(name, key)| {
            name.eq_ignore_ascii_case(IDEMPOTENCY_HEADER.as_str()) && !key.is_null()
        }) {
            Some((_, key)) => Some(key.scalar_text().unwrap_or_default().as_bytes()),
            None => headers.get(IDEMPOTENCY_HEADER).map(HeaderValue::as_bytes),
        }
    }

    pub fn meta(&self, key: &str) -> Option<Json<'a>> {
        self.params.get("_meta")?.get(key)
    }

    pub fn capabilities(&self, headers: &HeaderMap) -> Capabilities {
        match self.generation {
            ProtocolGeneration::Modern => Capabilities::read(self.meta(META_CAPABILITIES)),
            ProtocolGeneration::Legacy => Capabilities::of_session(headers),
        }
    }

    /// `None` if its client cannot take a task for it.
    pub fn task_use(&self) -> Option<TaskUse> {
        match self.generation {
            _ if !self.is_for_tool => None,
            ProtocolGeneration::Modern => {
                declares_tasks(self.params.get("_meta")?).then_some(TaskUse::Allowed)
            }
            ProtocolGeneration::Legacy => self
                .params
                .get("task")?
                .is_object()
                .then_some(TaskUse::Demanded),
        }
    }

    /// From which level on a modern client wants logs.
    pub fn log_level(&self) -> Option<LogLevel> {
        LogLevel::named(self.meta(META_LOG_LEVEL)?.as_str()?)
    }

    pub fn request_state(&self) -> Option<&'a str> {
        self.params.get("requestState")?.as_str()
    }

    pub fn input_responses(&self) -> Option<Json<'a>> {
        self.params.get("inputResponses")
    }

    pub fn progress_token(&self) -> Option<Json<'a>> {
        self.meta("progressToken")
            .filter(|token| matches!(token.kind(), Kind::String(_) | Kind::Number(_)))
    }

    /// What the person did, if this call repeats one that asked them to connect an account.
    pub fn connect_action(&self) -> Option<&'a str> {
        let response = self.params.get("inputResponses")?.get(CONNECT_INPUT)?;
        response.get("action")?.as_str()
    }

    /// What a modern client sends back when it repeats a call in which a remote server asked for input.
    pub fn continuation(&self) -> impl Iterator<Item = (&'a str, Json<'a>)> + use<'a> {
        let params =
            if self.generation == ProtocolGeneration::Modern && self.connect_action().is_none() {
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

fn declares_tasks(meta: Json<'_>) -> bool {
    let extensions = meta
        .get(META_CAPABILITIES)
        .and_then(|declared| declared.get("extensions"));
    extensions.is_some_and(|extensions| extensions.get(TASKS_EXTENSION).is_some())
}

/// Whether the version header names the modern revision. Every modern call has that header.
pub fn declares_modern(headers: &HeaderMap) -> bool {
    headers
        .get(VERSION_HEADER)
        .is_some_and(|version| version == MODERN)
}

/// Whether the client speaks revision 2025-03-26, the last that does not require the version header.
fn speaks_oldest(headers: &HeaderMap) -> bool {
    headers
        .get(VERSION_HEADER)
        .is_none_or(|version| version == "2025-03-26")
}

/// The messages of a batch, which only revision 2025-03-26 allows.
pub fn batch<'a>(body: Json<'a>, headers: &HeaderMap) -> Result<Vec<Json<'a>>, RpcError> {
    if !speaks_oldest(headers) {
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
    let mut version = None;
    let mut id = None;
    let mut method = None;
    let mut params = None;
    let mut is_response = false;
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
    let invalid = |id, reason: &'static str| Message::Invalid {
        id,
        error: RpcError::invalid_request(reason),
    };
    if id.is_some_and(|id| !is_valid_id(id)) {
        return invalid(None, "`id` must be a string or an integer");
    }
    if version != Some("2.0") {
        return invalid(id, r#"expected an object with "jsonrpc": "2.0""#);
    }
    if method.is_none() && is_response {
        return id.map_or(Message::Notification, |id| Message::Response {
            id,
            message,
        });
    }
    let Some(method) = method.and_then(Json::as_str) else {
        return invalid(id, "`method` must be a string");
    };
    if params.is_some_and(|params| !params.is_object()) {
        return invalid(id, "`params` must be an object");
    }
    let params = params.unwrap_or(Json::EMPTY_OBJECT);
    let Some(id) = id else {
        return read_notification(method, params);
    };
    match read_request(method, params, headers) {
        Ok(request) => Message::Request { id, request },
        Err(error) => Message::Invalid {
            id: Some(id),
            error,
        },
    }
}

fn read_notification<'a>(method: &str, params: Json<'a>) -> Message<'a> {
    if method == "notifications/cancelled"
        && let Some(id) = params.get("requestId")
        && is_valid_id(id)
    {
        return Message::Cancellation(id);
    }
    Message::Notification
}

fn is_valid_id(id: Json<'_>) -> bool {
    match id.kind() {
        Kind::String(_) => true,
        Kind::Number(digits) => digits
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'-')),
        _ => false,
    }
}

fn read_request<'a>(
    method: &'a str,
    params: Json<'a>,
    headers: &HeaderMap,
) -> Result<Request<'a>, RpcError> {
    let meta = params.get("_meta").unwrap_or(Json::EMPTY_OBJECT);
    let version = meta.get(META_VERSION);
    let generation = match version {
        Some(_) => ProtocolGeneration::Modern,
        None => generation_in_header(method, headers),
    };
    let is_modern = generation == ProtocolGeneration::Modern;
    let capabilities = meta.get(META_CAPABILITIES);
    let mut standard = StandardHeaders::default();
    if is_modern {
        let version = modern_version(version, capabilities, headers)?;
        standard = StandardHeaders::of(headers);
        standard.version.check(&VERSION_HEADER, version)?;
        if version != MODERN {
            return Err(unsupported_version(version));
        }
        standard.method.check(&METHOD_HEADER, method)?;
    }
    let text = |key: &str| {
        let missing =
            || RpcError::invalid_params(generation, format!("`params.{key}` must be a string"));
        params.get(key).and_then(Json::as_str).ok_or_else(missing)
    };
    let named = |key: &str| {
        let name = text(key)?;
        if is_modern {
            standard.name.check(&NAME_HEADER, name)?;
        }
        Ok::<_, RpcError>(name)
    };
    let call = |name, arguments, is_for_tool| {
        let takes_links = is_modern || !speaks_oldest(headers);
        Request::Call(Call {
            name,
            arguments,
            generation,
            takes_links,
            is_for_tool,
            params,
        })
    };
    let about_task = |method| {
        if is_modern && !declares_tasks(meta) {
            return Err(RpcError::missing_extension(TASKS_EXTENSION));
        }
        let task_id = named("taskId")?;
        Ok(Request::Task(TaskRequest {
            task_id,
            method,
            generation,
        }))
    };
    match method {
        "tools/call" => {
            let arguments = params.get("arguments").filter(|given| !given.is_null());
            Ok(call(
                named("name")?,
                arguments.unwrap_or(Json::EMPTY_OBJECT),
                true,
            ))
        }
        "tools/list" => Ok(Request::ListTools(capabilities)),
        GET_PROMPT => named("name").map(|_| call(method, params, false)),
        READ_RESOURCE => named("uri").map(|_| call(method, params, false)),
        COMPLETE => Ok(call(method, params, false)),
        "server/discover" if is_modern => Ok(Request::Discover),
        "subscriptions/listen" if is_modern => Ok(Request::Listen(
            params.get("notifications").unwrap_or(Json::EMPTY_OBJECT),
            Capabilities::read(capabilities),
        )),
        "tasks/get" => about_task(TaskMethod::Get),
        "tasks/cancel" => about_task(TaskMethod::Cancel),
        "tasks/update" if is_modern => about_task(TaskMethod::Update(
            params.get("inputResponses").unwrap_or(Json::EMPTY_OBJECT),
        )),
        "tasks/result" if !is_modern => about_task(TaskMethod::Result),
        "ping" if !is_modern => Ok(Request::Ping),
        "initialize" if !is_modern => Ok(read_initialize(params)),
        SUBSCRIBE | "resources/unsubscribe" if !is_modern => Ok(Request::Subscribe {
            uri: text("uri")?,
            is_wanted: method == SUBSCRIBE,
        }),
        "logging/setLevel" if !is_modern => LogLevel::named(text("level")?)
            .map(Request::SetLogLevel)
            .ok_or_else(|| RpcError::invalid_params(generation, "`params.level` is no log level")),
        _ => match ListKind::ALL
            .into_iter()
            .find(|kind| kind.method() == method)
        {
            Some(kind) => Ok(Request::List(kind, generation)),
            None => Err(RpcError::unknown_method(method, generation)),
        },
    }
}

fn read_initialize(params: Json<'_>) -> Request<'_> {
    let requested = params.get("protocolVersion").and_then(Json::as_str);
    let version = LEGACY
        .into_iter()
        .find(|legacy| requested == Some(legacy))
        .unwrap_or(LEGACY[0]);
    let mut capabilities = Capabilities::read(params.get("capabilities"));
    capabilities.urls &= version == LEGACY[0];
    let client = params
        .get("clientInfo")
        .and_then(|info| info.get("name")?.as_str());
    Request::Initialize {
        version,
        capabilities,
        client: client.unwrap_or_default(),
    }
}

/// An unknown version counts as modern, so that it is rejected. `initialize` negotiates the version in its
/// body, so its version header is ignored.
fn generation_in_header(method: &str, headers: &HeaderMap) -> ProtocolGeneration {
    let has_other_version = headers
        .get(VERSION_HEADER)
        .is_some_and(|header| !LEGACY.iter().any(|legacy| header == legacy));
    if has_other_version && method != "initialize" {
        ProtocolGeneration::Modern
    } else {
        ProtocolGeneration::Legacy
    }
}

fn unsupported_version(version: &str) -> RpcError {
    let data = json!({"supported": supported_versions(), "requested": truncate(version, 80)});
    RpcError::new(
        StatusCode::BAD_REQUEST,
        -32022,
        "unsupported protocol version",
    )
    .with_data(data)
}

/// The version in a modern request's `_meta`, which must also have the client's capabilities.
fn modern_version<'a>(
    version: Option<Json<'a>>,
    capabilities: Option<Json<'_>>,
    headers: &HeaderMap,
) -> Result<&'a str, RpcError> {
    let lacks = |key| {
        RpcError::invalid_params(
            ProtocolGeneration::Modern,
            format!("`params._meta` lacks `{key}`"),
        )
    };
    let Some(version) = version.and_then(Json::as_str) else {
        // A client of an older version has only the header.
        let header = headers.get(VERSION_HEADER);
        return Err(match header.and_then(|header| header.to_str().ok()) {
            Some(version) if version != MODERN => unsupported_version(version),
            _ => lacks(META_VERSION),
        });
    };
    if !capabilities.is_some_and(Json::is_object) {
        return Err(lacks(META_CAPABILITIES));
    }
    Ok(version)
}
