//! Request bodies: JSON, forms, multipart, text and bytes.

use std::borrow::Cow;

use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};
use foldhash::HashSet;
use http::HeaderValue;
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

use super::reserved::refusal;
use super::{
    ReservedNames, Style, has_empty_list, left_out, left_out_of_write, refuse_other_spellings,
};
use crate::config::random_token;
use crate::json::{Json, Tape};

const OCTETS: &str = "application/octet-stream";
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// In order of preference, where an operation takes several.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Encoding {
    Json,
    Form,
    Multipart,
    Text,
    Binary,
}

impl Encoding {
    pub fn of(media_type: &str) -> Self {
        let essence = media_type
            .split(';')
            .next()
            .unwrap_or_default()
            .trim()
            .to_ascii_lowercase();
        let (kind, subtype) = essence.split_once('/').unwrap_or_default();
        match (kind, subtype.rsplit('+').next().unwrap_or_default()) {
            (_, "json") | ("*", _) => Self::Json,
            (_, "x-www-form-urlencoded") => Self::Form,
            ("multipart", _) => Self::Multipart,
            ("text", _)
            | (_, "xml" | "yaml" | "x-yaml" | "x-ndjson" | "jsonl" | "graphql" | "sdp" | "sql") => {
                Self::Text
            }
            _ if subtype.starts_with("x-amz-json") => Self::Json,
            _ => Self::Binary,
        }
    }
}

/// What the spec says about one field of a form.
#[derive(Debug)]
pub struct Field {
    name: String,
    style: Option<Style>,
    content_type: Option<String>,
    is_file: bool,
}

impl Field {
    pub fn new(name: &str, style: Option<Style>, content_type: Option<&str>) -> Self {
        let content_type = content_type
            .and_then(|list| concrete(list.split(',').next()?.trim()))
            .map(str::to_owned);
        Self {
            name: name.to_owned(),
            style,
            content_type,
            is_file: false,
        }
    }
}

/// A media type that can be sent as it is: no range, and nothing that would end a header.
fn concrete(media_type: &str) -> Option<&str> {
    let is_text = media_type.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    (is_text && media_type.contains('/') && !media_type.contains('*')).then_some(media_type)
}

#[derive(Debug)]
pub struct BodyPlan {
    pub encoding: Encoding,
    /// `None` where the spec gives a range, such as `image/*`.
    content_type: Option<HeaderValue>,
    fields: Vec<Field>,
    /// The whole body, when an override fixes it.
    pub preset: Option<Value>,
    /// Fields that an override fixes, each after the keys that lead to it. They replace whatever the caller sent there.
    pub fixed: Vec<(Vec<String>, Value)>,
    pub credential_field: Option<String>,
    /// The fields that the schema declares under a name that is reserved elsewhere. They stay arguments.
    pub declared: HashSet<Box<str>>,
    /// Of a form, in which an empty list cannot be spelled.
    pub required: Vec<String>,
}

impl BodyPlan {
    pub fn new(media_type: &str, encoding: Encoding, fields: Vec<Field>) -> Self {
        let content_type =
            concrete(media_type).and_then(|media_type| HeaderValue::from_str(media_type).ok());
        Self {
            encoding,
            content_type,
            fields,
            preset: None,
            fixed: Vec::new(),
            credential_field: None,
            declared: HashSet::default(),
            required: Vec::new(),
        }
    }

    pub fn adds_fields(&self) -> bool {
        !self.fixed.is_empty() || self.credential_field.is_some()
    }

    pub fn mark_file(&mut self, name: &str) {
        match self.fields.iter_mut().find(|field| field.name == name) {
            Some(field) => field.is_file = true,
            None => self.fields.push(Field {
                is_file: true,
                ..Field::new(name, None, None)
            }),
        }
    }

    pub fn build(
        &self,
        given: Option<Json<'_>>,
        credential: Option<&str>,
        reserved: &ReservedNames,
    ) -> Result<Option<(HeaderValue, Vec<u8>)>, String> {
        for (name, value) in given.into_iter().flat_map(Json::members) {
            self.check_field(name, value, reserved)?;
        }
        if self.preset.is_none() && !self.adds_fields() {
            let given = given.filter(|given| !given.is_null() || self.encoding == Encoding::Json);
            return given.map(|given| self.encode(given)).transpose();
        }
        let given = given.filter(|given| !given.is_null()).map(Json::to_value);
        let mut body = self
            .preset
            .clone()
            .or(given)
            .unwrap_or_else(|| Map::new().into());
        for (path, value) in &self.fixed {
            self.set_field(&mut body, path, value.clone())?;
        }
        if let (Some(name), Some(secret)) = (&self.credential_field, credential) {
            self.set_field(&mut body, std::slice::from_ref(name), secret.into())?;
        }
        self.encode(Tape::from_value(&body).root()).map(Some)
    }

    fn check_field(
        &self,
        name: &str,
        value: Json<'_>,
        reserved: &ReservedNames,
    ) -> Result<(), String> {
        let is_replaced = || {
            self.fixed
                .iter()
                .any(|(path, _)| path.len() == 1 && path[0] == name)
        };
        if reserved.has(name) && !self.declared.contains(name) && !is_replaced() {
            return Err(format!("in `body`: {}", refusal(name)));
        }
        if self.encoding == Encoding::Json || value.scalar_text().is_some() {
            return Ok(());
        }
        let mut pairs = String::new();
        self.style_of(name, value)
            .write_pairs(&mut pairs, name, value);
        if pairs.is_empty() && self.required.iter().any(|required| required == name) {
            return Err(left_out(&format!("body.{name}")));
        }
        if self.style_of(name, value) != Style::Json && has_empty_list(value) {
            return Err(left_out_of_write(&format!("body.{name}")));
        }
        reserved
            .check_pairs(&pairs, name, None)
            .map_err(|refusal| format!("in `body.{name}`: {refusal}"))
    }

    fn set_field(&self, body: &mut Value, path: &[String], value: Value) -> Result<(), String> {
        let mut place = body;
        for (depth, key) in path.iter().enumerate() {
            if place.is_null() {
                *place = Map::new().into();
            }
            let at = || {
                path[..depth]
                    .iter()
                    .fold("body".to_owned(), |at, key| format!("{at}.{key}"))
            };
            let members = place
                .as_object_mut()
                .ok_or_else(|| format!("`{}`: expected object", at()))?;
            let undeclared = members
                .keys()
                .map(String::as_str)
                .filter(|name| depth > 0 || !self.declared.contains(*name));
            refuse_other_spellings(undeclared, key)
                .map_err(|refusal| format!("in `{}`: {refusal}", at()))?;
            place = members.entry(key).or_insert(Value::Null);
        }
        *place = value;
        Ok(())
    }

    fn encode(&self, body: Json<'_>) -> Result<(HeaderValue, Vec<u8>), String> {
        let declared_or = |default| {
            self.content_type
                .clone()
                .unwrap_or(HeaderValue::from_static(default))
        };
        match self.encoding {
            Encoding::Json => {
                let mut out = Vec::with_capacity(512);
                body.write(&mut out);
                Ok((declared_or("application/json"), out))
            }
            Encoding::Text => Ok((
                declared_or("text/plain; charset=utf-8"),
                body.text().into_owned().into(),
            )),
            Encoding::Binary => {
                let file = File::decode("body", body)?;
                let named = file.media_type.filter(|_| self.content_type.is_none());
                let named = named.and_then(|media_type| HeaderValue::from_str(media_type).ok());
                Ok((
                    named.unwrap_or_else(|| declared_or(OCTETS)),
                    file.bytes.into_owned(),
                ))
            }
            Encoding::Form | Encoding::Multipart if !body.is_object() => {
                Err("`body`: expected an object of fields".into())
            }
            Encoding::Form => Ok((
                declared_or("application/x-www-form-urlencoded"),
                self.form(body).into(),
            )),
            Encoding::Multipart => self.multipart(body),
        }
    }

    fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    fn style_of(&self, name: &str, value: Json<'_>) -> Style {
        let unsaid = if value.is_object() {
            Style::Json
        } else {
            Style::Form { explode: true }
        };
        self.field(name)
            .and_then(|field| field.style)
            .unwrap_or(unsaid)
    }

    fn form(&self, body: Json<'_>) -> String {
        let mut out = String::new();
        for (name, value) in body.members() {
            self.style_of(name, value)
                .write_pairs(&mut out, name, value);
        }
        out
    }

    fn multipart(&self, body: Json<'_>) -> Result<(HeaderValue, Vec<u8>), String> {
        let boundary = random_token::<16>("");
        let mut out = Vec::new();
        let mut part =
            |name: &str, file_name: Option<&str>, content_type: Option<&str>, bytes: &[u8]| {
                let quoted = |text: &str| {
                    text.replace('"', "%22")
                        .replace('\r', "%0D")
                        .replace('\n', "%0A")
                        .replace('\\', "%5C")
                };
                let file_name = file_name
                    .map(|name| format!("; filename=\"{}\"", quoted(name)))
                    .unwrap_or_default();
                let content_type = content_type
                    .map(|name| format!("Content-Type: {name}\r\n"))
                    .unwrap_or_default();
                let head = format!(
                    "Content-Disposition: form-data; name=\"{}\"{file_name}\r\n{content_type}",
                    quoted(name)
                );
                out.extend_from_slice(format!("--{boundary}\r\n{head}\r\n").as_bytes());
                out.extend_from_slice(bytes);
                out.extend_from_slice(b"\r\n");
            };
        for (name, value) in body.members() {
            let field = self.field(name);
            let declared = field.and_then(|field| field.content_type.as_deref());
            let is_file = field.is_some_and(|field| field.is_file);
            let is_json =
                !is_file && declared.is_some_and(|name| Encoding::of(name) == Encoding::Json);
            if let Some(style @ Style::DeepObject) =
                field.and_then(|field| field.style).filter(|_| !is_file)
            {
                let mut pairs = String::new();
                style.write_pairs(&mut pairs, name, value);
                url::form_urlencoded::parse(pairs.as_bytes())
                    .for_each(|(key, text)| part(&key, None, None, text.as_bytes()));
                continue;
            }
            let whole = (is_json || !value.is_array()).then_some(value);
            for value in whole
                .into_iter()
                .chain(value.items().filter(|_| !is_json))
                .filter(|value| !value.is_null())
            {
                if is_file && value.as_str().is_some() {
                    let file = File::decode(&format!("body.{name}"), value)?;
                    let content_type = file.media_type.or(declared).unwrap_or(OCTETS);
                    part(
                        name,
                        Some(file.name.as_deref().unwrap_or(name)),
                        Some(content_type),
                        &file.bytes,
                    );
                } else {
                    let structured = value.scalar_text().is_none().then_some("application/json");
                    part(name, None, declared.or(structured), value.text().as_bytes());
                }
            }
        }
        out.extend_from_slice(format!("--{boundary}--\r\n").as_bytes());
        let declared = self
            .content_type
            .as_ref()
            .and_then(|name| name.to_str().ok()?.split(';').next());
        let content_type = format!(
            "{}; boundary={boundary}",
            declared.unwrap_or("multipart/form-data")
        );
        Ok((
            content_type
                .try_into()
                .map_err(|_| "the spec's multipart type is not a header value")?,
            out,
        ))
    }
}

/// A file as an argument: base64, or a data URL, which can also name it.
struct File<'a> {
    name: Option<Cow<'a, str>>,
    media_type: Option<&'a str>,
    bytes: Cow<'a, [u8]>,
}

impl<'a> File<'a> {
    fn decode(argument: &str, value: Json<'a>) -> Result<Self, String> {
        let text = value.as_str().unwrap_or_default();
        let data_url = text
            .strip_prefix("data:")
            .and_then(|rest| rest.split_once(','));
        let (head, data) = data_url.unwrap_or((";base64", text));
        let bytes = if head.ends_with(";base64") {
            let compact: Vec<u8> = data
                .bytes()
                .filter(|byte| !byte.is_ascii_whitespace())
                .collect();
            let fault = |error| {
                format!("`{argument}`: expected base64 or a data URL, got other text ({error})")
            };
            BASE64.decode(compact).map_err(fault)?.into()
        } else {
            percent_decode_str(data).into()
        };
        let name = head
            .split(';')
            .find_map(|parameter| parameter.strip_prefix("name="));
        let name = name.map(|name| percent_decode_str(name).decode_utf8_lossy());
        Ok(Self {
            name,
            media_type: head.split(';').next().and_then(concrete),
            bytes,
        })
    }
}
