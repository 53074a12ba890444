//! An operation's request plan, and the building of one request from checked arguments.

mod body;
mod style;
mod template;

use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, COOKIE};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use serde_json::Value;

pub use body::{BodyPlan, Encoding, Field};
pub use style::{Style, encode_component};
pub use template::Template;

use crate::json::{Json, Tape, clip};

/// Under what `http::Uri` can hold, and over what any server takes.
const MAX_TARGET_LEN: usize = 60_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Location {
    Path,
    Query,
    Header,
    Cookie,
}

#[derive(Debug)]
pub struct Param {
    /// The argument's name.
    pub key: Box<str>,
    /// The name on the wire.
    pub name: Box<str>,
    pub location: Location,
    pub style: Style,
    /// Sent when the argument is absent, as a hidden one always is.
    pub preset: Option<Value>,
    pub is_credential: bool,
    pub header: Option<HeaderName>,
}

impl Param {
    pub fn new(key: String, name: &str, location: Location, style: Style) -> Result<Self, String> {
        let header = (location == Location::Header).then(|| HeaderName::try_from(name)).transpose();
        let header = header.map_err(|_| format!("`{}` is not a legal header name", clip(name, 80)))?;
        Ok(Self { key: key.into(), name: name.into(), location, style, preset: None, is_credential: false, header })
    }

    /// Calls `send` with the value to send, if there is one.
    fn with_value(
        &self,
        arguments: Json<'_>,
        credential: Option<&str>,
        send: impl FnOnce(Json<'_>) -> Result<(), String>,
    ) -> Result<(), String> {
        if self.is_credential {
            return credential.map_or(Ok(()), |secret| send(Tape::from_value(&secret.into()).root()));
        }
        match (arguments.get(&self.key).filter(|value| !value.is_null()), &self.preset) {
            (Some(value), _) => send(value),
            (None, Some(preset)) if !preset.is_null() => send(Tape::from_value(preset).root()),
            (None, _) => Ok(()),
        }
    }
}

#[derive(Debug)]
pub struct Plan {
    pub method: Method,
    pub template: Template,
    /// Those of the path come first, in the order of `template.names`.
    pub params: Vec<Param>,
    pub body: Option<BodyPlan>,
    pub accept: Option<HeaderValue>,
}

#[derive(Debug, Clone)]
pub struct Outgoing {
    pub method: Method,
    /// The path and the query.
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The pair of the query that is the source's credential, which a redirect within the origin has to carry on.
    pub query_credential: Option<Arc<str>>,
}

impl Outgoing {
    pub fn new(method: Method, target: String) -> Self {
        Self { method, target, headers: HeaderMap::with_capacity(12), body: Bytes::new(), query_credential: None }
    }

    /// `pairs` is already encoded.
    pub fn add_query(&mut self, pairs: &str) {
        if !pairs.is_empty() {
            self.target.push(if self.target.contains('?') { '&' } else { '?' });
            self.target.push_str(pairs);
        }
    }

    /// `pairs` is already encoded. HTTP/1.1 allows one `Cookie` header.
    pub fn add_cookies(&mut self, pairs: &str) {
        let joined = match self.headers.get(COOKIE) {
            Some(earlier) => [earlier.as_bytes(), pairs.as_bytes()].join(&b"; "[..]),
            None => pairs.into(),
        };
        if let Ok(mut cookies) = HeaderValue::try_from(joined) {
            cookies.set_sensitive(true);
            self.headers.insert(COOKIE, cookies);
        }
    }
}

impl Plan {
    pub fn takes_files(&self) -> bool {
        self.body.as_ref().is_some_and(|body| matches!(body.encoding, Encoding::Multipart | Encoding::Binary))
    }

    /// `credential` fills the parameters that are one. An error is the caller's to correct.
    pub fn build(&self, base_path: &str, arguments: Json<'_>, credential: Option<&str>) -> Result<Outgoing, String> {
        let mut target = String::with_capacity(128);
        target.push_str(base_path);
        self.template.expand(&mut target, |index, out| {
            let (param, start) = (&self.params[index], out.len());
            param.with_value(arguments, None, |value| {
                param.style.write_path(out, &param.name, value);
                Ok(())
            })?;
            let segment = out.rsplit('/').next().unwrap_or_default();
            match &out[start..] {
                "" => Err(format!("`{}`: expected a value for the path, got an empty one", param.key)),
                dots if segment == "." || segment == ".." => {
                    Err(format!("`{}`: expected a value for the path, got \"{dots}\", which would leave it", param.key))
                }
                _ => Ok(()),
            }
        })?;
        let mut request = Outgoing::new(self.method.clone(), target);
        request.headers.insert(ACCEPT, self.accept.clone().unwrap_or(HeaderValue::from_static("*/*")));
        request.add_query(&self.template.query);

        let mut text = String::new();
        for param in &self.params[self.template.names.len()..] {
            param.with_value(arguments, credential, |value| {
                text.clear();
                match &param.header {
                    Some(name) => {
                        param.style.write_header(&mut text, value);
                        let value =
                            HeaderValue::from_bytes(text.as_bytes()).ok().filter(|_| text.len() <= MAX_TARGET_LEN);
                        let mut value =
                            value.ok_or_else(|| format!("`{}`: expected one line of text for a header", param.key))?;
                        value.set_sensitive(param.is_credential);
                        request.headers.insert(name, value);
                    }
                    None => {
                        param.style.write_pairs(&mut text, &param.name, value);
                        match param.location {
                            Location::Cookie if !text.is_empty() => request.add_cookies(&text.replace('&', "; ")),
                            _ => request.add_query(&text),
                        }
                    }
                }
                Ok(())
            })?;
        }
        if request.target.len() > MAX_TARGET_LEN {
            return Err(format!(
                "the arguments make a URL of {} bytes; the limit is {MAX_TARGET_LEN}",
                request.target.len()
            ));
        }

        match self.body.as_ref().map(|plan| plan.build(arguments.get("body"), credential)).transpose()?.flatten() {
            Some((content_type, body)) => {
                request.headers.insert(CONTENT_TYPE, content_type);
                request.body = body.into();
            }
            // Some servers answer 411 without it.
            None if [Method::POST, Method::PUT, Method::PATCH].contains(&self.method) => {
                request.headers.insert(CONTENT_LENGTH, HeaderValue::from_static("0"));
            }
            None => {}
        }
        Ok(request)
    }
}
