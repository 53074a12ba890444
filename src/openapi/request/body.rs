//! Encodes request bodies: JSON, forms, multipart, text and bytes.

use foldhash::HashSet;
use http::HeaderValue;
use serde_json::{Map, Value};

use super::file::File;
use super::multipart::MultipartWriter;
use super::reserved::reserved_name_error;
use super::{
    ReservedNames, Style, concrete_media_type, empty_filter_error, empty_value_error,
    has_empty_list, refuse_other_spellings,
};
use crate::json::{Json, Tape};

/// The name of the part, for a multipart body whose schema names no fields.
const UNNAMED_PART: &str = "file";
const OCTET_STREAM: &str = "application/octet-stream";

/// In order of preference, for an operation that accepts several.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Encoding {
    Json,
    Form,
    Multipart,
    Text,
    Binary,
}

impl Encoding {
    pub fn is_form(self) -> bool {
        matches!(self, Self::Form | Self::Multipart)
    }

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
            .and_then(|list| concrete_media_type(list.split(',').next()?.trim()))
            .map(str::to_owned);
        Self {
            name: name.to_owned(),
            style,
            content_type,
            is_file: false,
        }
    }
}

#[derive(Debug)]
pub struct BodyPlan {
    pub encoding: Encoding,
    /// `None` where the spec gives a range, such as `image/*`.
    content_type: Option<HeaderValue>,
    fields: Vec<Field>,
    /// The whole body, when an override fixes it.
    pub preset: Option<Value>,
    /// Fields that an override fixes, as a path and a value. They replace whatever the caller sent there.
    pub fixed: Vec<(Vec<String>, Value)>,
    pub credential_field: Option<String>,
    /// The fields that the schema declares under a name that is reserved elsewhere. They stay arguments.
    pub declared: HashSet<Box<str>>,
    /// A form's required fields. A form cannot express an empty list, so an empty list would drop the field.
    pub required: Vec<String>,
    /// The body is required but none of its fields is, so one with no fields is sent if the caller gives none.
    pub defaults_to_empty: bool,
}

impl BodyPlan {
    pub fn new(media_type: &str, encoding: Encoding, fields: Vec<Field>) -> Self {
        let content_type = concrete_media_type(media_type)
            .and_then(|media_type| HeaderValue::from_str(media_type).ok());
        Self {
            encoding,
            content_type,
            fields,
            preset: None,
            fixed: Vec::new(),
            credential_field: None,
            declared: HashSet::default(),
            required: Vec::new(),
            defaults_to_empty: false,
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

    /// For a multipart body that is a file or a list of files, and not an object.
    pub fn mark_unnamed_file(&mut self) {
        self.mark_file(UNNAMED_PART);
    }

    /// Returns the content type and the bytes, or `None` if there is no body to send.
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
            let given = given.or(self.defaults_to_empty.then_some(Json::EMPTY_OBJECT));
            return given.map(|given| self.encode(given)).transpose();
        }
        let mut body = self.with_fixed(given)?;
        if let (Some(name), Some(secret)) = (&self.credential_field, credential) {
            self.set_field(&mut body, std::slice::from_ref(name), secret.into())?;
        }
        self.encode(Tape::from_value(&body).root()).map(Some)
    }

    pub(super) fn with_fixed(&self, given: Option<Json<'_>>) -> Result<Value, String> {
        let given = given.filter(|given| !given.is_null()).map(Json::to_value);
        let mut body = self
            .preset
            .clone()
            .or(given)
            .unwrap_or_else(|| Map::new().into());
        for (path, value) in &self.fixed {
            self.set_field(&mut body, path, value.clone())?;
        }
        Ok(body)
    }

    /// The values in `body` that are sent as files.
    pub(super) fn file_values<'a>(&self, body: &'a mut Value) -> Vec<&'a mut Value> {
        let is_file = |name: &str| {
            self.encoding == Encoding::Multipart
                && self.field(name).is_some_and(|field| field.is_file)
        };
        let fields = match body {
            Value::Object(members) => Vec::from_iter(
                members
                    .iter_mut()
                    .filter(|(name, _)| is_file(name))
                    .map(|(_, value)| value),
            ),
            whole if self.encoding == Encoding::Binary || is_file(UNNAMED_PART) => vec![whole],
            _ => Vec::new(),
        };
        let each_item = |field: &'a mut Value| match field {
            Value::Array(items) => Vec::from_iter(items),
            one => vec![one],
        };
        fields.into_iter().flat_map(each_item).collect()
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
            return Err(format!("in `body`: {}", reserved_name_error(name)));
        }
        if self.encoding == Encoding::Json || value.scalar_text().is_some() {
            return Ok(());
        }
        let style = self.style_of(name, value);
        let mut pairs = String::new();
        style.write_pairs(&mut pairs, name, value);
        if pairs.is_empty() && self.required.iter().any(|required| required == name) {
            return Err(empty_value_error(&format!("body.{name}")));
        }
        if style != Style::Json && has_empty_list(value) {
            return Err(empty_filter_error(&format!("body.{name}")));
        }
        reserved
            .check_pairs(&pairs, name, None)
            .map_err(|message| format!("in `body.{name}`: {message}"))
    }

    fn set_field(&self, body: &mut Value, path: &[String], value: Value) -> Result<(), String> {
        let mut target = body;
        for (depth, key) in path.iter().enumerate() {
            if target.is_null() {
                *target = Map::new().into();
            }
            let parent_path = || {
                path[..depth]
                    .iter()
                    .fold("body".to_owned(), |parent, key| format!("{parent}.{key}"))
            };
            let members = target
                .as_object_mut()
                .ok_or_else(|| format!("`{}`: expected object", parent_path()))?;
            let undeclared = members
                .keys()
                .map(String::as_str)
                .filter(|name| depth > 0 || !self.declared.contains(*name));
            refuse_other_spellings(undeclared, key)
                .map_err(|message| format!("in `{}`: {message}", parent_path()))?;
            target = members.entry(key).or_insert(Value::Null);
        }
        *target = value;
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
                // The spec's concrete type wins over the type in a data URL.
                let from_data_url = match self.content_type {
                    Some(_) => None,
                    None => file
                        .media_type
                        .and_then(|name| HeaderValue::from_str(name).ok()),
                };
                let content_type = from_data_url.unwrap_or_else(|| declared_or(OCTET_STREAM));
                Ok((content_type, file.bytes.into_owned()))
            }
            Encoding::Multipart if !body.is_object() && self.field(UNNAMED_PART).is_some() => {
                self.multipart([(UNNAMED_PART, body)].into_iter())
            }
            Encoding::Form | Encoding::Multipart if !body.is_object() => {
                Err("`body`: expected an object of fields".into())
            }
            Encoding::Form => Ok((
                declared_or("application/x-www-form-urlencoded"),
                self.form(body).into(),
            )),
            Encoding::Multipart => self.multipart(body.members()),
        }
    }

    fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    pub(super) fn style_of(&self, name: &str, value: Json<'_>) -> Style {
        let default_style = if value.is_object() {
            Style::Json
        } else {
            Style::Form { explode: true }
        };
        self.field(name)
            .and_then(|field| field.style)
            .unwrap_or(default_style)
    }

    fn form(&self, body: Json<'_>) -> String {
        let mut out = String::new();
        for (name, value) in body.members() {
            self.style_of(name, value)
                .write_pairs(&mut out, name, value);
        }
        out
    }

    fn multipart<'a>(
        &self,
        fields: impl Iterator<Item = (&'a str, Json<'a>)>,
    ) -> Result<(HeaderValue, Vec<u8>), String> {
        let mut writer = MultipartWriter::new();
        for (name, value) in fields {
            write_multipart_field(&mut writer, name, self.field(name), value)?;
        }
        let declared = self
            .content_type
            .as_ref()
            .and_then(|name| name.to_str().ok()?.split(';').next());
        let media_type = declared.unwrap_or("multipart/form-data");
        let content_type = format!("{media_type}; boundary={}", writer.boundary());
        let content_type = HeaderValue::try_from(content_type)
            .map_err(|_| "the spec's multipart type is not a header value")?;
        Ok((content_type, writer.finish()))
    }
}

/// An array becomes one part for each item, unless the field is declared as JSON.
fn write_multipart_field(
    writer: &mut MultipartWriter,
    name: &str,
    field: Option<&Field>,
    value: Json<'_>,
) -> Result<(), String> {
    let declared_type = field.and_then(|field| field.content_type.as_deref());
    let is_file = field.is_some_and(|field| field.is_file);
    let is_json =
        !is_file && declared_type.is_some_and(|name| Encoding::of(name) == Encoding::Json);
    let style = field.and_then(|field| field.style);
    if !is_file && style == Some(Style::DeepObject) {
        let mut pairs = String::new();
        Style::DeepObject.write_pairs(&mut pairs, name, value);
        for (key, text) in url::form_urlencoded::parse(pairs.as_bytes()) {
            writer.add_part(&key, None, None, text.as_bytes());
        }
        return Ok(());
    }
    let mut write_part = |value: Json<'_>| -> Result<(), String> {
        if value.is_null() {
            return Ok(());
        }
        if is_file && value.as_str().is_some() {
            let file = File::decode(&format!("body.{name}"), value)?;
            let file_name = file.name.as_deref().unwrap_or(name);
            let content_type = file.media_type.or(declared_type).unwrap_or(OCTET_STREAM);
            writer.add_part(name, Some(file_name), Some(content_type), &file.bytes);
        } else {
            let implied_type = value.scalar_text().is_none().then_some("application/json");
            writer.add_part(
                name,
                None,
                declared_type.or(implied_type),
                value.text().as_bytes(),
            );
        }
        Ok(())
    };
    if value.is_array() && !is_json {
        value.items().try_for_each(write_part)
    } else {
        write_part(value)
    }
}
