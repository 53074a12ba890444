//! An operation's request plan, which builds an upstream request from validated arguments.

mod as_sent;
mod body;
mod file;
mod multipart;
mod reserved;
mod stream;
mod style;
mod template;

use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, COOKIE};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use serde_json::Value;

pub use body::{BodyPlan, Encoding, Field};
pub use reserved::{
    ReservedNames, may_collide, pair_names, refuse_other_spellings, starts_differently,
};
pub use stream::BodyStream;
pub use style::{Style, encode_component};
pub use template::Template;

use crate::json::{Json, Tape, truncate};

/// Below the limit of `http::Uri`, and above what any server accepts.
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
    /// Sent when the argument is absent. An argument that an override fixes is always absent.
    pub preset: Option<Value>,
    pub is_required: bool,
    pub is_credential: bool,
    pub header: Option<HeaderName>,
}

impl Param {
    pub fn new(key: String, name: &str, location: Location, style: Style) -> Result<Self, String> {
        let header = if location == Location::Header {
            let illegal_name = |_| format!("`{}` is not a legal header name", truncate(name, 80));
            Some(HeaderName::try_from(name).map_err(illegal_name)?)
        } else {
            None
        };
        Ok(Self {
            key: key.into(),
            name: name.into(),
            location,
            style,
            preset: None,
            is_required: false,
            is_credential: false,
            header,
        })
    }

    /// The caller's value for this parameter. A caller can never set a credential.
    fn argument<'a>(&self, arguments: Json<'a>) -> Option<Json<'a>> {
        if self.is_credential {
            return None;
        }
        arguments.get(&self.key).filter(|value| !value.is_null())
    }

    /// Appends the value to send, serialized for its location. Appends nothing for no value, or for an empty list.
    fn write(&self, out: &mut String, argument: Option<Json<'_>>, credential: Option<&str>) {
        let write = |out: &mut String, value: Json<'_>| match self.location {
            Location::Path => self.style.write_path(out, &self.name, value),
            Location::Header => self.style.write_header(out, value),
            Location::Query | Location::Cookie => self.style.write_pairs(out, &self.name, value),
        };
        if let Some(value) = argument {
            write(out, value);
        } else if self.is_credential
            && let Some(secret) = credential
        {
            write(out, Tape::from_value(&secret.into()).root());
        } else if let Some(preset) = &self.preset
            && !preset.is_null()
        {
            write(out, Tape::from_value(preset).root());
        }
    }

    /// The output of [`Param::write`] and its location, if that output is encoded `name=value` pairs and not a bare
    /// value.
    fn pairs<'t>(&self, written: &'t str) -> Option<(&'t str, Location)> {
        match self.location {
            Location::Query | Location::Cookie => Some((written, self.location)),
            Location::Path if matches!(self.style, Style::Matrix { .. }) => {
                Some((written, self.location))
            }
            Location::Header if self.header == Some(COOKIE) => Some((written, Location::Cookie)),
            Location::Path | Location::Header => None,
        }
    }

    /// Reserves the names under which the preset is sent.
    pub fn reserve(&self, reserved: &mut ReservedNames) {
        reserved.add(&self.name, Some(self.location));
        let mut written = String::new();
        self.write(&mut written, None, None);
        if let Some((pairs, location)) = self.pairs(&written) {
            for name in pair_names(pairs) {
                if *name != *self.name {
                    reserved.add(&name, Some(location));
                }
            }
        }
    }

    /// Adds the output of [`Param::write`] to the request's headers, cookies or query.
    fn add_to(&self, request: &mut UpstreamRequest, written: &str) -> Result<(), String> {
        match &self.header {
            Some(name) => {
                let mut value = match HeaderValue::from_bytes(written.as_bytes()) {
                    Ok(value) if written.len() <= MAX_TARGET_LEN => value,
                    _ => {
                        return Err(format!(
                            "`{}`: expected one line of text for a header",
                            self.key
                        ));
                    }
                };
                value.set_sensitive(self.is_credential);
                if name == COOKIE {
                    request.add_cookies(written);
                } else {
                    request.headers.insert(name, value);
                }
            }
            None if self.location == Location::Cookie => {
                request.add_cookies(&written.replace('&', "; "))
            }
            None => request.add_query(written),
        }
        Ok(())
    }
}

#[derive(Debug)]
pub struct Plan {
    pub method: Method,
    pub template: Template,
    /// Path parameters come first, in the order of `template.names`.
    pub params: Vec<Param>,
    pub body: Option<BodyPlan>,
    pub accept: Option<HeaderValue>,
    pub reserved: ReservedNames,
}

#[derive(Debug, Clone)]
pub struct UpstreamRequest {
    pub method: Method,
    /// The path and the query.
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// If there is one, it is sent in place of `body`.
    pub stream: Option<Box<BodyStream>>,
    /// The query pair that carries the source's credential. A same-origin redirect must keep it.
    pub query_credential: Option<Arc<str>>,
}

impl UpstreamRequest {
    pub fn new(method: Method, target: String) -> Self {
        Self {
            method,
            target,
            headers: HeaderMap::with_capacity(12),
            body: Bytes::new(),
            stream: None,
            query_credential: None,
        }
    }

    pub fn body_len(&self) -> usize {
        self.stream
            .as_ref()
            .map_or(self.body.len(), |stream| stream.len)
    }

    /// `pairs` is already encoded.
    pub fn add_query(&mut self, pairs: &str) {
        if !pairs.is_empty() {
            self.target
                .push(if self.target.contains('?') { '&' } else { '?' });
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
        self.body
            .as_ref()
            .is_some_and(|body| matches!(body.encoding, Encoding::Multipart | Encoding::Binary))
    }

    /// The arguments that each stand for a file.
    pub fn file_values<'a>(&self, arguments: &'a mut Value) -> impl Iterator<Item = &'a mut Value> {
        let body = self.body.iter().zip(arguments.get_mut("body"));
        body.flat_map(|(plan, body)| plan.file_values(body))
    }

    /// Those of `arguments` that name a workspace's file where a file's content is expected, each with that name.
    pub fn named_files<'a>(&self, arguments: &'a mut Value) -> Vec<(String, &'a mut Value)> {
        self.file_values(arguments)
            .filter_map(|value| Some((file::name_in(value.as_str()?)?.to_owned(), value)))
            .collect()
    }

    /// `credential` is the value of every credential parameter. An error is a message for the caller, who can correct
    /// it.
    pub fn build(
        &self,
        base_path: &str,
        arguments: Json<'_>,
        credential: Option<&str>,
    ) -> Result<UpstreamRequest, String> {
        let path = self.path(base_path, arguments)?;
        let mut request = UpstreamRequest::new(self.method.clone(), path);
        let accept = self
            .accept
            .clone()
            .unwrap_or(HeaderValue::from_static("*/*"));
        request.headers.insert(ACCEPT, accept);
        request.add_query(&self.template.query);
        self.add_parameters(&mut request, arguments, credential)?;
        if request.target.len() > MAX_TARGET_LEN {
            return Err(format!(
                "the arguments make a URL of {} bytes; the limit is {MAX_TARGET_LEN}",
                request.target.len()
            ));
        }

        let body = match &self.body {
            Some(plan) => plan.build(arguments.get("body"), credential, &self.reserved)?,
            None => None,
        };
        match body {
            Some((content_type, body)) => {
                request.headers.insert(CONTENT_TYPE, content_type);
                request.body = body.into();
            }
            // Some servers respond with 411 if `Content-Length` is missing.
            None if [Method::POST, Method::PUT, Method::PATCH].contains(&self.method) => {
                request
                    .headers
                    .insert(CONTENT_LENGTH, HeaderValue::from_static("0"));
            }
            None => {}
        }
        Ok(request)
    }

    fn path(&self, base_path: &str, arguments: Json<'_>) -> Result<String, String> {
        let mut target = String::with_capacity(128);
        target.push_str(base_path);
        self.template.expand(&mut target, |index, out| {
            let param = &self.params[index];
            let start = out.len();
            let argument = param.argument(arguments);
            param.write(out, argument, None);
            if let Some(argument) = argument {
                self.check_names(param, argument, &out[start..])?;
            }
            let written = &out[start..];
            if written.is_empty() {
                return Err(format!(
                    "`{}`: expected a value for the path, got an empty one",
                    param.key
                ));
            }
            let segment_start = out[..start].rfind('/').unwrap_or_default();
            let mut segments = out[segment_start..].split('/');
            let is_dots = |segment: &str| segment == "." || segment == "..";
            // A server that takes slashes in a value may take encoded ones too.
            let takes_slashes = matches!(param.style, Style::Segments { .. });
            let leaves = |segment: &str| {
                is_dots(segment) || (takes_slashes && segment.split("%2F").any(is_dots))
            };
            if segments.any(leaves) {
                return Err(format!(
                    "`{}`: expected a value for the path, got \"{}\", which would leave it",
                    param.key,
                    truncate(written, 80)
                ));
            }
            Ok(())
        })?;
        Ok(target)
    }

    fn add_parameters(
        &self,
        request: &mut UpstreamRequest,
        arguments: Json<'_>,
        credential: Option<&str>,
    ) -> Result<(), String> {
        let mut text = String::with_capacity(128);
        for param in &self.params[self.template.names.len()..] {
            let argument = param.argument(arguments);
            text.clear();
            param.write(&mut text, argument, credential);
            // An empty string is still a value to send. An empty list or object is not.
            let has_no_value = text.is_empty() && argument.and_then(Json::scalar_text).is_none();
            if has_no_value {
                if param.is_required {
                    return Err(empty_value_error(&param.key));
                }
                if argument.is_some() && !self.method.is_safe() {
                    return Err(empty_filter_error(&param.key));
                }
                continue;
            }
            if let Some(argument) = argument {
                let is_filter = param.is_required || !self.method.is_safe();
                if is_filter && param.style != Style::Json && has_empty_list(argument) {
                    return Err(empty_filter_error(&param.key));
                }
                self.check_names(param, argument, &text)?;
            }
            param.add_to(request, &text)?;
        }
        Ok(())
    }

    fn check_names(&self, param: &Param, argument: Json<'_>, written: &str) -> Result<(), String> {
        let has_only_own_name =
            param.location == Location::Query && argument.scalar_text().is_some();
        let checked = match param.pairs(written) {
            None => Ok(()),
            Some((_, location)) if has_only_own_name => {
                self.reserved
                    .check(&param.name, &param.name, Some(location))
            }
            Some((pairs, location)) => {
                self.reserved
                    .check_pairs(pairs, &param.name, Some(location))
            }
        };
        checked.map_err(|message| format!("in `{}`: {message}", param.key))
    }
}

fn empty_value_error(key: &str) -> String {
    format!("`{key}`: expected at least one value, got none; the request would go out without it")
}

/// An empty list means "none of them", and a write that goes out without it may mean "all of them".
fn empty_filter_error(key: &str) -> String {
    format!(
        "{}. If nothing is to be changed, do not make the call",
        empty_value_error(key)
    )
}

/// Whether `value` is or contains a list or an object with no value that could be written in a URL.
pub fn has_empty_list(value: Json<'_>) -> bool {
    let is_blank = |item: Json<'_>| item.is_null() || item.as_str() == Some("");
    if value.is_array() {
        value.items().all(is_blank) || value.items().any(has_empty_list)
    } else if value.is_object() {
        value.members().next().is_none()
            || value.members().any(|(_, member)| has_empty_list(member))
    } else {
        false
    }
}

/// The media type, if it can be sent as it is: it is not a range, and has nothing that would end a header.
fn concrete_media_type(media_type: &str) -> Option<&str> {
    let is_printable = media_type.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    (is_printable && media_type.contains('/') && !media_type.contains('*')).then_some(media_type)
}
