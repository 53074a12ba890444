//! An operation's request plan, and the building of one request from checked arguments.

mod body;
mod reserved;
mod style;
mod template;

use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, COOKIE};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use serde_json::Value;

pub use body::{BodyPlan, Encoding, Field};
pub use reserved::{ReservedNames, pair_names, refuse_other_spellings};
pub use style::{Style, encode_component};
pub use template::Template;

use crate::json::{Json, Tape, truncate};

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
    pub is_required: bool,
    pub is_credential: bool,
    pub header: Option<HeaderName>,
}

impl Param {
    pub fn new(key: String, name: &str, location: Location, style: Style) -> Result<Self, String> {
        let header = (location == Location::Header)
            .then(|| HeaderName::try_from(name))
            .transpose();
        let header =
            header.map_err(|_| format!("`{}` is not a legal header name", truncate(name, 80)))?;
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

    /// What the caller gave for it.
    fn argument<'a>(&self, arguments: Json<'a>) -> Option<Json<'a>> {
        arguments
            .get(&self.key)
            .filter(|value| !value.is_null() && !self.is_credential)
    }

    /// Appends the value to send, as its place spells it. Nothing is appended for no value, or for an empty list.
    fn write(&self, out: &mut String, argument: Option<Json<'_>>, credential: Option<&str>) {
        let write = |out: &mut String, value: Json<'_>| match self.location {
            Location::Path => self.style.write_path(out, &self.name, value),
            Location::Header => self.style.write_header(out, value),
            Location::Query | Location::Cookie => self.style.write_pairs(out, &self.name, value),
        };
        match (
            argument,
            credential.filter(|_| self.is_credential),
            &self.preset,
        ) {
            (Some(value), ..) => write(out, value),
            (None, Some(secret), _) => write(out, Tape::from_value(&secret.into()).root()),
            (None, None, Some(preset)) if !preset.is_null() => {
                write(out, Tape::from_value(preset).root())
            }
            _ => {}
        }
    }

    /// The names in what [`Param::write`] gave, as encoded pairs. `None` where that is a value with no names.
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

    /// Adds the names under which its preset is sent.
    pub fn reserve(&self, reserved: &mut ReservedNames) {
        reserved.add(&self.name, Some(self.location));
        let mut written = String::new();
        self.write(&mut written, None, None);
        if let Some((pairs, location)) = self.pairs(&written) {
            pair_names(pairs)
                .filter(|name| **name != *self.name)
                .for_each(|name| reserved.add(&name, Some(location)));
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
    pub reserved: ReservedNames,
}

#[derive(Debug, Clone)]
pub struct UpstreamRequest {
    pub method: Method,
    /// The path and the query.
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The pair of the query that is the source's credential, which a redirect within the origin has to carry on.
    pub query_credential: Option<Arc<str>>,
}

impl UpstreamRequest {
    pub fn new(method: Method, target: String) -> Self {
        Self {
            method,
            target,
            headers: HeaderMap::with_capacity(12),
            body: Bytes::new(),
            query_credential: None,
        }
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

    /// `credential` fills the parameters that are one. An error is the caller's to correct.
    pub fn build(
        &self,
        base_path: &str,
        arguments: Json<'_>,
        credential: Option<&str>,
    ) -> Result<UpstreamRequest, String> {
        let mut request =
            UpstreamRequest::new(self.method.clone(), self.path(base_path, arguments)?);
        request.headers.insert(
            ACCEPT,
            self.accept
                .clone()
                .unwrap_or(HeaderValue::from_static("*/*")),
        );
        request.add_query(&self.template.query);
        self.add_parameters(&mut request, arguments, credential)?;
        if request.target.len() > MAX_TARGET_LEN {
            return Err(format!(
                "the arguments make a URL of {} bytes; the limit is {MAX_TARGET_LEN}",
                request.target.len()
            ));
        }

        match self
            .body
            .as_ref()
            .map(|plan| plan.build(arguments.get("body"), credential, &self.reserved))
            .transpose()?
            .flatten()
        {
            Some((content_type, body)) => {
                request.headers.insert(CONTENT_TYPE, content_type);
                request.body = body.into();
            }
            // Some servers answer 411 without it.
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
            let (param, start) = (&self.params[index], out.len());
            let argument = param.argument(arguments);
            param.write(out, argument, None);
            if argument.is_some() {
                self.check_names(param, &out[start..])?;
            }
            let segment = out.rsplit('/').next().unwrap_or_default();
            match &out[start..] {
                "" => Err(format!(
                    "`{}`: expected a value for the path, got an empty one",
                    param.key
                )),
                dots if segment == "." || segment == ".." => Err(format!(
                    "`{}`: expected a value for the path, got \"{dots}\", which would leave it",
                    param.key
                )),
                _ => Ok(()),
            }
        })?;
        Ok(target)
    }

    fn add_parameters(
        &self,
        request: &mut UpstreamRequest,
        arguments: Json<'_>,
        credential: Option<&str>,
    ) -> Result<(), String> {
        let mut text = String::new();
        for param in &self.params[self.template.names.len()..] {
            let argument = param.argument(arguments);
            text.clear();
            param.write(&mut text, argument, credential);
            if text.is_empty() && argument.and_then(Json::scalar_text).is_none() {
                if param.is_required {
                    return Err(left_out(&param.key));
                }
                if argument.is_some() && !self.method.is_safe() {
                    return Err(left_out_of_write(&param.key));
                }
                continue;
            }
            if let Some(argument) = argument {
                let is_filter = param.is_required || !self.method.is_safe();
                if is_filter && param.style != Style::Json && has_empty_list(argument) {
                    return Err(left_out_of_write(&param.key));
                }
                self.check_names(param, &text)?;
            }
            match &param.header {
                Some(name) => {
                    let value = HeaderValue::from_bytes(text.as_bytes())
                        .ok()
                        .filter(|_| text.len() <= MAX_TARGET_LEN);
                    let mut value = value.ok_or_else(|| {
                        format!("`{}`: expected one line of text for a header", param.key)
                    })?;
                    value.set_sensitive(param.is_credential);
                    if name == COOKIE {
                        request.add_cookies(&text);
                    } else {
                        request.headers.insert(name, value);
                    }
                }
                None if param.location == Location::Cookie => {
                    request.add_cookies(&text.replace('&', "; "))
                }
                None => request.add_query(&text),
            }
        }
        Ok(())
    }

    fn check_names(&self, param: &Param, written: &str) -> Result<(), String> {
        let Some((pairs, location)) = param.pairs(written) else {
            return Ok(());
        };
        self.reserved
            .check_pairs(pairs, &param.name, Some(location))
            .map_err(|refusal| format!("in `{}`: {refusal}", param.key))
    }
}

fn left_out(key: &str) -> String {
    format!("`{key}`: expected at least one value, got none; the request would go out without it")
}

/// An empty list means "none of them", and a write that goes out without it may mean "all of them".
fn left_out_of_write(key: &str) -> String {
    format!(
        "{}. If nothing is to be changed, do not make the call",
        left_out(key)
    )
}

/// Whether it is, or has inside it, a list or an object with no value that a URL could spell.
pub fn has_empty_list(value: Json<'_>) -> bool {
    let mut inner = value
        .items()
        .chain(value.members().map(|(_, member)| member));
    let is_blank = |item: Json<'_>| item.is_null() || item.as_str() == Some("");
    match value.is_array() {
        true => value.items().all(is_blank) || inner.any(has_empty_list),
        false => {
            (value.is_object() && value.members().next().is_none()) || inner.any(has_empty_list)
        }
    }
}
