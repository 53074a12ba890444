//! The headers in which a modern request repeats parts of its body, so that a load balancer can route on them.

use std::borrow::Cow;

use base64::prelude::*;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde_json::Value;

use super::{METHOD_HEADER_NAME, NAME_HEADER, NAME_HEADER_NAME, RpcError, VERSION_HEADER_NAME};
use crate::json::{Json, Kind, truncate};

const MAX_HEADER_PARAMS: usize = 32;

/// An argument that its schema marks with `x-mcp-header`.
#[derive(Debug, Clone)]
pub struct HeaderParam {
    header: HeaderName,
    path: Vec<String>,
}

impl HeaderParam {
    /// Finds the header parameters of a tool's input schema. The protocol says that an error makes the tool invalid.
    pub fn declared(schema: &Value) -> Result<Vec<Self>, String> {
        let mut header_params = Vec::<Self>::new();
        let mut pending = vec![(Vec::new(), schema)];
        while let Some((path, schema)) = pending.pop() {
            for (key, property) in schema["properties"].as_object().into_iter().flatten() {
                pending.push(([&path[..], &[key.as_str()]].concat(), property));
            }
            let Some(name) = schema.get("x-mcp-header") else {
                continue;
            };
            let invalid = || {
                format!(
                    "the `x-mcp-header` of `{}` is not valid",
                    truncate(&path.join("."), 80)
                )
            };
            let header = header_name(name).ok_or_else(invalid)?;
            let is_primitive = !["number", "object", "array"]
                .iter()
                .any(|other| schema["type"] == *other);
            let is_duplicate = header_params.iter().any(|known| known.header == header);
            if !is_primitive || is_duplicate || header_params.len() >= MAX_HEADER_PARAMS {
                return Err(invalid());
            }
            header_params.push(Self {
                header,
                path: path.into_iter().map(str::to_owned).collect(),
            });
        }
        Ok(header_params)
    }

    fn text<'a>(&self, arguments: Json<'a>) -> Option<&'a str> {
        let value = self
            .path
            .iter()
            .try_fold(arguments, |value, key| value.get(key))?;
        match value.kind() {
            Kind::Number(digits) => Some(digits.strip_suffix(".0").unwrap_or(digits)),
            _ => value.scalar_text(),
        }
    }

    /// `None` for an argument that is absent or null.
    pub fn header(&self, arguments: Json<'_>) -> Option<(HeaderName, HeaderValue)> {
        Some((self.header.clone(), encode_value(self.text(arguments)?)))
    }

    pub fn check(&self, arguments: Json<'_>, headers: &HeaderMap) -> Result<(), RpcError> {
        match self.text(arguments) {
            Some(text) => {
                let values = headers.get_all(&self.header).iter();
                let header = values.fold(MirroredHeader::Missing, MirroredHeader::with);
                header.check(&self.header, text)
            }
            None if headers.contains_key(&self.header) => {
                Err(mismatch(&self.header, "has no argument in the body"))
            }
            None => Ok(()),
        }
    }
}

fn header_name(annotation: &Value) -> Option<HeaderName> {
    let name = annotation.as_str().filter(|name| !name.is_empty())?;
    format!("mcp-param-{name}").parse().ok()
}

pub fn mirrored_name(tool: &str) -> (HeaderName, HeaderValue) {
    (NAME_HEADER, encode_value(tool))
}

/// What a request has under the name of a header that repeats a part of its body.
#[derive(Clone, Copy, Default)]
pub(super) enum MirroredHeader<'a> {
    #[default]
    Missing,
    Once(&'a HeaderValue),
    Repeated,
}

impl<'a> MirroredHeader<'a> {
    fn with(self, value: &'a HeaderValue) -> Self {
        match self {
            Self::Missing => Self::Once(value),
            _ => Self::Repeated,
        }
    }

    /// A load balancer may have routed on the header, so it must say exactly what the body says.
    #[inline]
    pub fn check(self, name: &HeaderName, in_body: &str) -> Result<(), RpcError> {
        match self {
            Self::Missing => Err(mismatch(name, "is missing")),
            Self::Once(value)
                if decode_value(value.as_bytes()).as_deref() == Some(in_body.as_bytes()) =>
            {
                Ok(())
            }
            _ => Err(mismatch(name, "does not match the body")),
        }
    }
}

/// The mirrored headers that the protocol itself defines.
#[derive(Default)]
pub(super) struct StandardHeaders<'a> {
    pub version: MirroredHeader<'a>,
    pub method: MirroredHeader<'a>,
    pub name: MirroredHeader<'a>,
}

impl<'a> StandardHeaders<'a> {
    /// One pass over a request's few headers is cheaper than hashing three names.
    pub fn of(headers: &'a HeaderMap) -> Self {
        let mut standard = Self::default();
        for (name, value) in headers {
            let header = match name.as_str() {
                VERSION_HEADER_NAME => &mut standard.version,
                METHOD_HEADER_NAME => &mut standard.method,
                NAME_HEADER_NAME => &mut standard.name,
                _ => continue,
            };
            *header = header.with(value);
        }
        standard
    }
}

#[cold]
fn mismatch(name: &HeaderName, reason: &str) -> RpcError {
    RpcError::new(
        StatusCode::BAD_REQUEST,
        -32020,
        format!("the header `{name}` {reason}"),
    )
}

/// Uses the protocol's base64 form for text that a header cannot carry as it is.
fn encode_value(text: &str) -> HeaderValue {
    let is_plain = text.is_ascii() && text.trim() == text && !text.starts_with("=?base64?");
    let plain = HeaderValue::from_str(text).ok().filter(|_| is_plain);
    #[expect(clippy::expect_used, reason = "base64 is a header value")]
    plain.unwrap_or_else(|| {
        format!("=?base64?{}?=", BASE64_STANDARD.encode(text))
            .try_into()
            .expect("base64")
    })
}

fn decode_value(value: &[u8]) -> Option<Cow<'_, [u8]>> {
    let encoded = value
        .strip_prefix(b"=?base64?")
        .and_then(|rest| rest.strip_suffix(b"?="));
    match encoded {
        Some(encoded) => BASE64_STANDARD.decode(encoded).ok().map(Cow::Owned),
        None => Some(Cow::Borrowed(value)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_text_survives_a_header() {
        for (text, is_plain) in [
            ("eu-1", true),
            ("", true),
            ("é", false),
            (" a", false),
            ("a\nb", false),
            ("=?base64?x?=", false),
        ] {
            assert_eq!(encode_value(text) == text, is_plain, "{text}");
            assert_eq!(
                decode_value(encode_value(text).as_bytes()).unwrap(),
                text.as_bytes()
            );
        }
    }

    #[test]
    fn an_annotation_that_breaks_the_rules_makes_the_tool_invalid() {
        let declared_with = |other| {
            HeaderParam::declared(
                &json!({"properties": {"a": {"x-mcp-header": "Zone"}, "b": {"properties": {"c": other}}}}),
            )
        };
        assert_eq!(
            declared_with(json!({"type": "integer", "x-mcp-header": "N"}))
                .unwrap()
                .len(),
            2
        );
        for name in [
            json!("zone"),
            json!(""),
            json!("a b"),
            json!("a\r\nb"),
            json!(1),
        ] {
            assert!(
                declared_with(json!({ "x-mcp-header": name })).is_err(),
                "{name}"
            );
        }
        assert!(declared_with(json!({"type": "number", "x-mcp-header": "N"})).is_err());
    }
}
