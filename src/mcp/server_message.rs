//! Reads what a remote server sends. A result is split into its members and no further, so it is never a tree.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use http::StatusCode;
use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;
use smallvec::SmallVec;

use super::RpcError;
use crate::json::truncate;

const MAX_ERROR_LEN: usize = 16 * 1024;

#[derive(Debug)]
pub enum ServerMessage<'a> {
    Result(Members<'a>),
    Error(RemoteError),
    Progress(&'a RawValue),
    Request {
        id: &'a RawValue,
        method: String,
    },
    /// Any other notification, or the answer to another request.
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

    pub fn relayed(self, status: StatusCode) -> RpcError {
        // Any other status would say something about our endpoint or the caller's key.
        let status = if status == StatusCode::BAD_REQUEST || self.is_modern() {
            StatusCode::BAD_REQUEST
        } else {
            StatusCode::OK
        };
        let error = RpcError::new(status, self.code, self.message);
        self.data.into_iter().fold(error, RpcError::with_data)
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

/// `None` when `message` is not JSON-RPC. `id` is that of the request whose answer is awaited.
pub fn parse_server_message(message: &[u8], id: u64) -> Option<ServerMessage<'_>> {
    let text = std::str::from_utf8(message)
        .ok()?
        .trim_start_matches(['\u{feff}', ' ', '\t', '\r', '\n']);
    let envelope: Envelope<'_> = serde_json::from_str(text)
        .ok()
        .filter(|_| text.starts_with('{'))?;
    let has_id = envelope.id.is_some_and(|given| is_id(given, id));
    Some(match envelope {
        Envelope {
            method: Some(method),
            id: Some(id),
            ..
        } => ServerMessage::Request { id, method },
        Envelope {
            method: Some(method),
            params: Some(params),
            ..
        } if method == "notifications/progress" => ServerMessage::Progress(params),
        Envelope {
            method: Some(_), ..
        } => ServerMessage::Other,
        // Servers put all sorts of ids on the errors of their transport.
        Envelope {
            error: Some(error),
            id: given,
            ..
        } if has_id || given.is_none_or(|id| id.get().parse::<u64>().is_err()) => {
            ServerMessage::Error(RemoteError {
                code: error.parse("code")?,
                message: truncate(
                    &error.parse::<String>("message").unwrap_or_default(),
                    MAX_ERROR_LEN,
                )
                .into(),
                data: error
                    .get("data")
                    .filter(|data| data.len() <= MAX_ERROR_LEN)
                    .and_then(|_| error.parse("data")),
                has_id,
            })
        }
        Envelope {
            result: Some(result),
            ..
        } if has_id => ServerMessage::Result(result),
        Envelope {
            result: None,
            error: None,
            ..
        } => return None,
        _ => ServerMessage::Other,
    })
}

/// Some servers quote the number that they were given.
pub(super) fn is_id(given: &RawValue, id: u64) -> bool {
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

    /// The last of that name, which is the one that a client's parser keeps. Null counts as absent.
    pub fn get(&self, key: &str) -> Option<&'a str> {
        self.iter()
            .rfind(|(name, _)| *name == key)
            .map(|(_, value)| value)
            .filter(|value| *value != "null")
    }

    pub fn parse<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.get(key)?).ok()
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Members<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Split<'a>(PhantomData<&'a ()>);
        impl<'de: 'a, 'a> Visitor<'de> for Split<'a> {
            type Value = Members<'a>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Members<'a>, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose())
                    .collect::<Result<_, _>>()
                    .map(Members)
            }
        }
        deserializer.deserialize_map(Split(PhantomData))
    }
}
