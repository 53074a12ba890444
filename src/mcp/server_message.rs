//! Reads what a remote server sends. A result is only split into its top-level members, and never parsed into a tree.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use http::StatusCode;
use serde::de::{DeserializeOwned, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;
use smallvec::SmallVec;

use super::RpcError;
use crate::json::truncate;

const LOG: &str = "notifications/message";
const MAX_ERROR_LEN: usize = 16 * 1024;

#[derive(Debug)]
pub enum ServerMessage<'a> {
    Result(Members<'a>),
    Error(RemoteError),
    Progress(&'a RawValue),
    Request {
        id: &'a RawValue,
        method: String,
        params: Option<&'a RawValue>,
    },
    Log(&'a RawValue),
    /// Any other notification, or the response to another request.
    Other,
}

#[derive(Debug, Clone)]
pub struct RemoteError {
    pub code: i32,
    pub message: String,
    pub data: Option<Value>,
    /// It has the request's id, so it comes from the server's handler and not from its transport.
    pub has_id: bool,
}

impl RemoteError {
    /// The errors that only a modern server has: a header mismatch, a missing capability, an unknown version.
    pub fn is_modern(&self) -> bool {
        (-32022..=-32020).contains(&self.code)
    }

    fn parse(error: &Members<'_>, has_id: bool) -> Option<Self> {
        let code = error.parse("code")?;
        let message: String = error.parse("message").unwrap_or_default();
        let data = match error.get("data") {
            Some(data) if data.len() <= MAX_ERROR_LEN => serde_json::from_str(data).ok(),
            _ => None,
        };
        Some(Self {
            code,
            message: truncate(&message, MAX_ERROR_LEN).into(),
            data,
            has_id,
        })
    }

    /// This error as the caller gets it. `status` is that of the server's response.
    pub fn relayed(self, status: StatusCode) -> RpcError {
        // The caller would take any other status to be about toolgate's endpoint or its own key.
        let status = if status == StatusCode::BAD_REQUEST || self.is_modern() {
            StatusCode::BAD_REQUEST
        } else {
            StatusCode::OK
        };
        let error = RpcError::new(status, self.code, self.message);
        match self.data {
            Some(data) => error.with_data(data),
            None => error,
        }
    }
}

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    method: Option<String>,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
    #[serde(borrow)]
    result: Option<Members<'a>>,
    #[serde(borrow)]
    error: Option<Members<'a>>,
}

/// The messages of a batch, or else `body` itself.
pub fn split_batch(body: &[u8]) -> SmallVec<[&[u8]; 1]> {
    if body.trim_ascii_start().starts_with(b"[")
        && let Ok(messages) = serde_json::from_slice::<Vec<&RawValue>>(body)
    {
        let messages = messages.into_iter();
        return messages.map(|message| message.get().as_bytes()).collect();
    }
    [body].into()
}

/// `None` when `message` is not JSON-RPC. `id` is that of the request whose response is awaited.
pub fn parse_server_message(message: &[u8], id: u64) -> Option<ServerMessage<'_>> {
    let text = std::str::from_utf8(message)
        .ok()?
        .trim_start_matches(['\u{feff}', ' ', '\t', '\r', '\n']);
    // serde would also read an array as an `Envelope`.
    if !text.starts_with('{') {
        return None;
    }
    let envelope: Envelope<'_> = serde_json::from_str(text).ok()?;

    if let Some(method) = envelope.method {
        return Some(match (envelope.id, envelope.params) {
            (Some(id), params) => ServerMessage::Request { id, method, params },
            (None, Some(params)) if method == LOG => ServerMessage::Log(params),
            (None, Some(params)) if method == "notifications/progress" => {
                ServerMessage::Progress(params)
            }
            (None, _) => ServerMessage::Other,
        });
    }

    let has_id = envelope.id.is_some_and(|given| matches_id(given, id));
    // Servers put all sorts of ids on transport errors, so an error is ignored only if it has another numeric id.
    let is_for_other_request = !has_id
        && envelope
            .id
            .is_some_and(|given| given.get().parse::<u64>().is_ok());
    match (envelope.error, envelope.result) {
        (Some(error), _) if !is_for_other_request => {
            RemoteError::parse(&error, has_id).map(ServerMessage::Error)
        }
        (_, Some(result)) if has_id => Some(ServerMessage::Result(result)),
        (None, None) => None,
        _ => Some(ServerMessage::Other),
    }
}

/// Whom a message is for, on a connection that many requests share.
#[derive(Debug)]
pub enum Route<'a> {
    /// These two have the id of their request.
    Response(u64),
    Progress(u64),
    Ping(&'a RawValue),
    /// Any other request. Neither it nor a log message says which call it is about.
    Question,
    Log,
    ListChanged,
    ResourceUpdated(String),
}

/// `None` for a message that is not JSON-RPC, or that nobody could use.
pub fn route_of(message: &[u8]) -> Option<Route<'_>> {
    #[derive(Deserialize)]
    struct Head<'a> {
        #[serde(borrow)]
        id: Option<&'a RawValue>,
        method: Option<String>,
        #[serde(borrow)]
        params: Option<Members<'a>>,
        /// A line that a server logs as JSON may have an `id`, but not this.
        #[serde(rename = "jsonrpc")]
        _version: IgnoredAny,
    }
    let message = message
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(message)
        .trim_ascii_start();
    if !message.starts_with(b"{") {
        return None;
    }
    let Head {
        id, method, params, ..
    } = serde_json::from_slice(message).ok()?;
    let number = |json: &str| json.trim_matches('"').parse().ok();
    match (id, method.as_deref()) {
        (Some(id), None) => number(id.get()).map(Route::Response),
        (Some(id), Some("ping")) => Some(Route::Ping(id)),
        (Some(_), Some(_)) => Some(Route::Question),
        (None, Some("notifications/progress")) => {
            number(params?.get("progressToken")?).map(Route::Progress)
        }
        (None, Some(LOG)) => Some(Route::Log),
        (None, Some("notifications/resources/updated")) => {
            params?.parse("uri").map(Route::ResourceUpdated)
        }
        (None, method) => method?
            .ends_with("/list_changed")
            .then_some(Route::ListChanged),
    }
}

/// Some servers quote the number that they were given.
pub(super) fn matches_id(given: &RawValue, id: u64) -> bool {
    given.get().trim_matches('"').parse() == Ok(id)
}

/// An object's members, each as the JSON that was sent.
#[derive(Debug)]
pub struct Members<'a>(SmallVec<[(Key<'a>, &'a RawValue); 4]>);

#[derive(Debug, Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Members<'a> {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, &'a str)> {
        self.0.iter().map(|(key, value)| (&*key.0, value.get()))
    }

    /// The last member of that name, which is the one that a client's parser keeps. Null counts as absent.
    pub fn get(&self, key: &str) -> Option<&'a str> {
        let (_, value) = self.iter().rfind(|(name, _)| *name == key)?;
        (value != "null").then_some(value)
    }

    pub fn parse<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.get(key)?).ok()
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Members<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct MembersVisitor<'a>(PhantomData<&'a ()>);
        impl<'de: 'a, 'a> Visitor<'de> for MembersVisitor<'a> {
            type Value = Members<'a>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Members<'a>, A::Error> {
                let mut members = SmallVec::new();
                while let Some(member) = map.next_entry()? {
                    members.push(member);
                }
                Ok(Members(members))
            }

            /// PHP writes an empty object as `[]`.
            fn visit_seq<A: SeqAccess<'de>>(self, _: A) -> Result<Members<'a>, A::Error> {
                Ok(Members(SmallVec::new()))
            }
        }
        deserializer.deserialize_any(MembersVisitor(PhantomData))
    }
}
