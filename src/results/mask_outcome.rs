//! Applies a [`Mask`] to all that a call sends to its client: its output, its failure, and its server's notices and questions.

use std::borrow::Cow;

use base64::prelude::*;
use bytes::Bytes;
use serde_json::{Value, json};

use super::mask::{MASKED, Mask, Unmaskable};
use crate::json::Tape;
use crate::mcp::{Content, Delivery, Failure, FailureCode, Output, Relayed, as_text};

const WITHHELD: &str = "Its result is withheld: your `redact` settings cannot be applied to it, because it is binary, or has a masked field's name outside JSON.";
/// The details of a failure that toolgate writes itself, and that a client acts on.
const OWN_DETAILS: [&str; 8] = [
    "approval_id",
    "budget",
    "call_id",
    "connect_url",
    "expires_at",
    "line",
    "rule",
    "status",
];
/// The members of MCP's messages that are the protocol's own words or tokens.
const PROTOCOL_KEYS: [&str; 12] = [
    "cacheScope",
    "elicitationId",
    "isError",
    "jsonrpc",
    "level",
    "method",
    "mimeType",
    "progressToken",
    "requestState",
    "resultType",
    "role",
    "type",
];

impl Mask {
    pub fn outcome(&self, outcome: Result<Output, Failure>) -> Result<Output, Failure> {
        match outcome {
            Ok(output) => Ok(self.success(output)),
            Err(failure) => Err(self.failure(failure)),
        }
    }

    pub fn success(&self, output: Output) -> Output {
        let withheld =
            |Unmaskable| Content::Notice(format!("The call succeeded. {WITHHELD}")).into();
        self.output(output).unwrap_or_else(withheld)
    }

    fn output(&self, output: Output) -> Result<Output, Unmaskable> {
        let (body, headers) = match output {
            Output::Relayed(result) => return self.message(&result).map(Output::Relayed),
            Output::Content { body, headers } => (body, headers),
        };
        let body = match body {
            Content::Text(bytes) => Content::Text(self.text(bytes)?),
            Content::Notice(text) => Content::Notice(self.patterns_in(&text).into()),
            Content::Binary { media_type, bytes } => Content::Binary {
                media_type,
                bytes: self.text(bytes)?,
            },
            Content::Block(mut block) => {
                self.part_of_message(&mut block)?;
                Content::Block(block)
            }
        };
        let headers = headers.map(|headers| self.document(&headers).map(Cow::into_owned));
        Ok(Output::Content {
            body,
            headers: headers.transpose()?,
        })
    }

    fn text(&self, bytes: Bytes) -> Result<Bytes, Unmaskable> {
        let Cow::Borrowed(text) = as_text(&bytes) else {
            return Err(Unmaskable);
        };
        // Text in UTF-16 has these, and no pattern would match it.
        if memchr::memchr(0, &bytes).is_some() {
            return Err(Unmaskable);
        }
        Ok(match self.document(text)? {
            Cow::Borrowed(_) => bytes.clone(),
            Cow::Owned(masked) => masked.into(),
        })
    }

    /// For a result or a notification of MCP.
    pub fn message(&self, json: &[u8]) -> Result<Vec<u8>, Unmaskable> {
        let mut message = parse(json)?;
        self.part_of_message(&mut message)?;
        Ok(message.to_string().into())
    }

    /// Each text and each piece of a server's own data is a document, at whose root the paths start.
    pub fn part_of_message(&self, part: &mut Value) -> Result<(), Unmaskable> {
        let members = match part {
            Value::Object(members) => members,
            Value::Array(items) => {
                return items
                    .iter_mut()
                    .try_for_each(|item| self.part_of_message(item));
            }
            _ => return self.data(part),
        };
        let is_media = matches!(
            members.get("type").and_then(Value::as_str),
            Some("image" | "audio")
        );
        for (key, member) in members {
            match key.as_str() {
                key if PROTOCOL_KEYS.contains(&key)
                    && !member.is_object()
                    && !member.is_array() => {}
                "data" if is_media => return Err(Unmaskable),
                "blob" => {
                    let bytes = BASE64_STANDARD
                        .decode(member.as_str().ok_or(Unmaskable)?)
                        .map_err(|_| Unmaskable)?;
                    *member = BASE64_STANDARD.encode(self.text(bytes.into())?).into();
                }
                // It describes a form, and a field's name there stands for no value.
                "requestedSchema" => {
                    *member = parse(self.patterns_in(&member.to_string()).as_bytes())?
                }
                "content" | "contents" | "messages" | "resource" | "params" => {
                    self.part_of_message(member)?
                }
                "inputRequests" => {
                    let mut requests = member.as_object_mut().ok_or(Unmaskable)?.values_mut();
                    requests.try_for_each(|request| self.part_of_message(request))?;
                }
                "structuredContent" | "text" | "data" | "message" => self.data(member)?,
                _ => self.member(key, member)?,
            }
        }
        Ok(())
    }

    fn data(&self, value: &mut Value) -> Result<(), Unmaskable> {
        let text = match &*value {
            Value::String(text) => Cow::Borrowed(&**text),
            other => other.to_string().into(),
        };
        if let Cow::Owned(masked) = self.document(&text)? {
            *value = match value {
                Value::Array(_) | Value::Object(_) => parse(masked.as_bytes())?,
                _ => masked.into(),
            };
        }
        Ok(())
    }

    /// For one whose key can be a field too.
    fn member(&self, key: &str, member: &mut Value) -> Result<(), Unmaskable> {
        let mut object = json!({ key: member.take() });
        self.data(&mut object)?;
        *member = object.get_mut(key).ok_or(Unmaskable)?.take();
        Ok(())
    }

    fn failure(&self, mut failure: Failure) -> Failure {
        // Only the message of a call that was sent can quote an upstream's data.
        failure.message = match self.document(&failure.message) {
            Ok(masked) => masked.into(),
            Err(Unmaskable)
                if failure.delivery == Delivery::NotSent || failure.suspension.is_some() =>
            {
                self.patterns_in(&failure.message).into()
            }
            Err(Unmaskable) => format!(
                "{}. Its message is withheld by your `redact` settings",
                failure.code.description()
            ),
        };
        // PostgreSQL quotes a row's values there without their columns.
        let may_quote_row = failure.code == FailureCode::SqlError && self.has_fields();
        for (key, detail) in failure.details_mut() {
            if may_quote_row && key == "detail" {
                *detail = MASKED.into();
            } else if !OWN_DETAILS.contains(&key) {
                self.detail(detail);
            }
        }
        let masked = match failure.take_relayed() {
            None => return failure,
            Some(Relayed::Result(result)) => self.message(&result).map(Relayed::Result),
            Some(Relayed::Error(mut error)) => {
                let (message, data) = error.parts_mut();
                *message = self
                    .document(message)
                    .map_or(MASKED.into(), Cow::into_owned);
                data.into_iter().for_each(|data| self.detail(data));
                Ok(Relayed::Error(error))
            }
        };
        match masked {
            Ok(relayed) => failure.relaying(relayed),
            Err(Unmaskable) => {
                let cause = if failure.code == FailureCode::InputRequired {
                    "The server asks for input"
                } else {
                    "The call failed"
                };
                failure.message = format!("{cause}. {WITHHELD}");
                failure
            }
        }
    }

    fn detail(&self, detail: &mut Value) {
        if self.data(detail).is_err() {
            *detail = MASKED.into();
        }
    }
}

fn parse(json: &[u8]) -> Result<Value, Unmaskable> {
    let mut scratch = Vec::new();
    let tape = Tape::parse_lossy(json, &mut scratch).map_err(|_| Unmaskable)?;
    Ok(tape.root().to_value())
}
