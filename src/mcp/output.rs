//! The output of a successful tool call, and how it is written as an MCP result.

use std::borrow::Cow;

use bytes::Bytes;
use encoding_rs::UTF_8;
use serde_json::{Value, json};

use super::{LongText, binary_block};
use crate::http::BufferPermit;
use crate::json::{self, write_string};

#[derive(Debug)]
pub enum Output {
    Content {
        body: Content,
        /// The JSON text `{status, headers}`, for an HTTP response with headers that a model needs.
        headers: Option<String>,
    },
    /// A remote MCP server's result, as unparsed JSON.
    Relayed(Vec<u8>),
}

#[derive(Debug)]
pub enum Content {
    /// Valid UTF-8, shared with the buffer that it was read into.
    Text(Bytes),
    /// A message from toolgate in place of a body. No filter applies to it.
    Notice(String),
    /// An image, audio or an embedded resource, according to its bytes and its type.
    Binary { media_type: String, bytes: Bytes },
    /// A finished content block.
    Block(Value),
}

/// Bytes that are not UTF-8 read as U+FFFD.
pub fn as_text(bytes: &[u8]) -> Cow<'_, str> {
    UTF_8.decode_without_bom_handling(bytes).0
}

impl From<Content> for Output {
    fn from(body: Content) -> Self {
        Self::Content {
            body,
            headers: None,
        }
    }
}

impl Output {
    pub fn json(value: &Value) -> Self {
        Content::Text(value.to_string().into()).into()
    }

    /// The length of its body, before that is escaped or encoded.
    pub fn size(&self) -> usize {
        match self {
            Self::Relayed(result) => result.len(),
            Self::Content { body, .. } => match body {
                Content::Text(bytes) | Content::Binary { bytes, .. } => bytes.len(),
                Content::Notice(text) => text.len(),
                Content::Block(block) => block.to_string().len(),
            },
        }
    }

    /// The most memory that its body takes until a client has read it.
    pub fn max_buffered_len(&self) -> usize {
        let Self::Content { body, .. } = self else {
            return self.size();
        };
        match body {
            // It is not counted however much it grows, so it is not measured.
            Content::Text(bytes) if bytes.len() * json::MAX_GROWTH < BufferPermit::MIN_LEN => {
                bytes.len() * json::MAX_GROWTH
            }
            Content::Text(bytes) if bytes.len() < LongText::MIN_LEN => json::escaped_len(bytes),
            Content::Text(bytes) => LongText::max_buffered_len(bytes),
            Content::Binary { bytes, .. } => bytes.len().div_ceil(3) * 4,
            Content::Notice(_) | Content::Block(_) => self.size(),
        }
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Relayed(result) => {
                out.reserve(result.len() + END_OF_RESPONSE_LEN);
                out.extend_from_slice(result);
            }
            Self::Content { body, headers } => {
                out.extend_from_slice(RESULT_START);
                body.write(out);
                end_result(out, headers.as_deref());
            }
        }
    }

    /// Like [`Self::write`], but a long text is left out, and returned.
    pub fn write_around_long_text(&self, out: &mut Vec<u8>) -> Option<LongText> {
        match self {
            Self::Content {
                body: Content::Text(text),
                headers,
            } if text.len() >= LongText::MIN_LEN => {
                out.extend_from_slice(RESULT_START);
                out.extend_from_slice(br#"{"type":"text","text":""#);
                let offset = out.len();
                out.extend_from_slice(br#""}"#);
                end_result(out, headers.as_deref());
                Some(LongText {
                    text: text.clone(),
                    offset,
                })
            }
            _ => {
                self.write(out);
                None
            }
        }
    }

    /// The first `len` bytes of what [`Self::write`] writes.
    pub fn start(&self, len: usize) -> Vec<u8> {
        let mut out = Vec::new();
        if let Some(LongText { text, offset }) = self.write_around_long_text(&mut out) {
            out.truncate(offset);
            json::write_escaped(&mut out, &text[..len.min(text.len())]);
        }
        out.truncate(len);
        out
    }
}

fn end_result(out: &mut Vec<u8>, headers: Option<&str>) {
    if let Some(headers) = headers {
        out.push(b',');
        write_text_block(out, headers);
    }
    out.extend_from_slice(br#"],"isError":false}"#);
}

impl Content {
    pub fn to_block(&self) -> Value {
        match self {
            Self::Text(bytes) => json!({"type": "text", "text": as_text(bytes)}),
            Self::Notice(text) => json!({"type": "text", "text": text}),
            Self::Binary { media_type, bytes } => binary_block(media_type, bytes),
            Self::Block(block) => block.clone(),
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Text(bytes) => write_text_block(out, &as_text(bytes)),
            Self::Block(block) => json::write(out, block),
            Self::Notice(_) | Self::Binary { .. } => json::write(out, &self.to_block()),
        }
    }
}

pub(super) const RESULT_START: &[u8] = br#"{"resultType":"complete","content":["#;
/// Spare capacity for the bytes that follow a result, so that a large buffer is not reallocated for them.
const END_OF_RESPONSE_LEN: usize = 128;

pub(super) fn write_text_block(out: &mut Vec<u8>, text: &str) {
    // JSON text usually grows by less than a quarter when its quotes are escaped.
    out.reserve(text.len() + text.len() / 4 + END_OF_RESPONSE_LEN);
    out.extend_from_slice(br#"{"type":"text","text":"#);
    write_string(out, text);
    out.push(b'}');
}
