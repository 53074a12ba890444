//! A parsed spec, and the references inside it.

use std::cell::OnceCell;
use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::config::Diagnostic;
use crate::json::{DocumentError, DuplicateKeys, read_document, truncate};

pub const MAX_SPEC_LEN: usize = 64 << 20;
const MAX_REFERENCE_CHAIN: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum SpecError {
    #[error("the spec is larger than the limit of 64 MB")]
    TooLarge,
    #[error("this is an HTML page, not an OpenAPI document; use the link to the raw JSON or YAML")]
    Html,
    #[error("the spec is not valid YAML or JSON, or is truncated: {0}")]
    Syntax(DocumentError),
    #[error("this is not an OpenAPI document: it has no `openapi` or `swagger` key")]
    NotOpenApi,
    #[error("version {0} is not supported; Swagger 2.0 and OpenAPI 3 are")]
    Version(String),
    #[error("the spec has no `paths`; it may be truncated")]
    NoPaths,
    #[error("the spec is past the limit of {0}")]
    Limit(&'static str),
    /// The diagnostics' paths are relative to the source.
    #[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "))]
    Overrides(Vec<Diagnostic>),
}

pub fn read_spec(text: &str) -> Result<Value, SpecError> {
    if text.len() > MAX_SPEC_LEN {
        return Err(SpecError::TooLarge);
    }
    if text
        .trim_start_matches('\u{feff}')
        .trim_start()
        .starts_with('<')
    {
        return Err(SpecError::Html);
    }
    read_document(text, DuplicateKeys::LastWins).map_err(SpecError::Syntax)
}

pub struct Document<'d> {
    pub root: &'d Value,
    pub is_swagger: bool,
    /// Schemas by `$id`, and by `#` and their `$anchor`. Built lazily, because most documents never need it.
    named: OnceCell<HashMap<String, &'d Value>>,
}

impl<'d> Document<'d> {
    pub fn new(root: &'d Value) -> Result<Self, SpecError> {
        let version = root
            .get("openapi")
            .or_else(|| root.get("swagger"))
            .ok_or(SpecError::NotOpenApi)?;
        let version = version
            .as_str()
            .map_or_else(|| version.to_string(), str::to_owned);
        let is_swagger = match version.trim().split('.').next() {
            Some("2") => true,
            Some("3") => false,
            _ => return Err(SpecError::Version(truncate(&version, 20).into())),
        };
        if !root["paths"].is_object() && !root["webhooks"].is_object() {
            return Err(SpecError::NoPaths);
        }
        Ok(Self {
            root,
            is_swagger,
            named: OnceCell::new(),
        })
    }

    /// A JSON Schema that is a document of its own.
    pub fn of_schema(root: &'d Value) -> Self {
        Self {
            root,
            is_swagger: false,
            named: OnceCell::new(),
        }
    }

    /// Resolves one `$ref`. Nothing outside the document is ever opened.
    pub fn target(&self, reference: &str) -> Result<&'d Value, String> {
        let (base, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let named = |name: &str| {
            self.named
                .get_or_init(|| index_names(self.root))
                .get(name)
                .copied()
        };
        let shown = truncate(reference, 200);
        let resource = if base.is_empty() {
            Some(self.root)
        } else {
            named(base)
        };
        let resource = resource
            .ok_or_else(|| format!("`{shown}` refers to a URL or a file, which is never opened"))?;
        let found = if fragment.is_empty() || fragment.starts_with('/') {
            pointer(resource, fragment)
        } else {
            named(&format!("#{fragment}"))
        };
        found.ok_or_else(|| format!("`{shown}` refers to nothing in the document"))
    }

    /// Follows a chain of `$ref`s to its end. A value that is not a reference is returned as it is.
    pub fn follow(&self, mut value: &'d Value) -> Result<&'d Value, String> {
        for _ in 0..MAX_REFERENCE_CHAIN {
            match value["$ref"].as_str() {
                Some(reference) => value = self.target(reference)?,
                None => return Ok(value),
            }
        }
        Err("a `$ref` leads back to itself".into())
    }

    pub fn schemas(&self) -> &'d Value {
        if self.is_swagger {
            &self.root["definitions"]
        } else {
            &self.root["components"]["schemas"]
        }
    }
}

/// Resolves a JSON pointer. A fragment should be percent-encoded but often is not, so both readings are tried.
pub fn pointer<'d>(root: &'d Value, fragment: &str) -> Option<&'d Value> {
    root.pointer(fragment)
        .or_else(|| root.pointer(&percent_decode_str(fragment).decode_utf8_lossy()))
}

fn index_names(root: &Value) -> HashMap<String, &Value> {
    let mut named = HashMap::new();
    let mut pending = vec![root];
    while let Some(value) = pending.pop() {
        if let Some(id) = value["$id"].as_str() {
            named.insert(id.trim_end_matches('#').to_owned(), value);
        }
        if let Some(anchor) = value["$anchor"].as_str() {
            named.insert(format!("#{anchor}"), value);
        }
        pending.extend(members(value).map(|(_, member)| member).chain(items(value)));
    }
    named
}

/// Empty unless `value` is an object.
pub fn members(value: &Value) -> impl Iterator<Item = (&str, &Value)> + Clone {
    value
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, member)| (key.as_str(), member))
}

/// Empty unless `value` is an array.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Some generators quote their booleans.
pub fn is_true(value: &Value) -> bool {
    *value == true || *value == "true"
}
