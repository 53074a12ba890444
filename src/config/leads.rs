//! A list of leads: the tool call that fills it, and how its result maps to leads.

use std::collections::BTreeMap;
use std::fmt;

use heck::ToSnakeCase;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::schema::config_object;
use super::server::is_built_in;
use super::{Decode, NamePattern, Reader};
use crate::json::truncate;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = config_object)]
pub struct LeadList {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub description: String,
    /// The tool whose result fills the list. Without one, the list is only imported.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool: Option<NamePattern>,
    /// The arguments that the tool is called with.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub arguments: Map<String, Value>,
    /// The dotted path to the array of leads in the result. Empty for the result itself.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub items: String,
    /// The dotted path of each field in an item. By default each of an item's members is a field.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, String>")]
    pub fields: BTreeMap<FieldName, String>,
    /// The field that identifies a lead.
    #[serde(rename = "key_field")]
    #[schemars(with = "String")]
    pub key: FieldName,
    /// Skips items whose key field is missing or blank. By default such an item fails the refresh.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skip_keyless: bool,
}

impl LeadList {
    pub const MAX_FIELDS: usize = 500;
}

impl Decode for LeadList {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            let tool = fields.with("tool", |value, reader| {
                match NamePattern::decode(value, reader)? {
                    tool if tool.as_str().contains('*') => {
                        reader.fail("expected one tool's name, with no `*`")
                    }
                    // This also prevents a list from refreshing itself.
                    tool if is_built_in(tool.as_str()) => {
                        reader.fail("a built-in tool cannot fill a list")
                    }
                    tool => Some(tool),
                }
            });
            let arguments = fields.with("arguments", |value, reader| {
                value
                    .as_object()
                    .cloned()
                    .or_else(|| reader.expected("a mapping", value))
            });
            let mapping: BTreeMap<_, _> = fields
                .with("fields", |value, reader| {
                    reader.entries(value, FieldName::for_data)
                })
                .unwrap_or_default();
            let description = fields.or_default("description");
            let items = fields.or_default("items");
            let skip_keyless = fields.or_default("skip_keyless");
            let key = fields.required::<FieldName>("key_field")?;
            if !mapping.is_empty() && !mapping.contains_key(&key) {
                return fields.fail(format!("the key field `{key}` is not among `fields`"));
            }
            if mapping.len() > Self::MAX_FIELDS {
                return fields.fail(format!(
                    "a list may have at most {} fields",
                    Self::MAX_FIELDS
                ));
            }
            Some(Self {
                description,
                tool,
                arguments: arguments.unwrap_or_default(),
                items,
                fields: mapping,
                key,
                skip_keyless,
            })
        })
    }
}

/// A field's name in snake case, so that `First Name`, `firstName` and `first_name` are one field.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FieldName(String);

impl FieldName {
    /// `None` if it has no letter or digit.
    pub fn of(text: &str) -> Option<Self> {
        let name = text[..text.floor_char_boundary(256)].to_snake_case();
        if name.is_empty() {
            return None;
        }
        Some(Self(name))
    }

    /// Rejects the names of the two fields that every lead already has.
    pub fn for_data(text: &str) -> Result<Self, String> {
        match Self::of(text) {
            Some(name) if name.is_reserved() => Err(format!(
                "every lead has `{name}` already; name the field otherwise"
            )),
            Some(name) => Ok(name),
            None => Err(format!(
                "`{}` is no field name: it has no letter or digit",
                truncate(text, 80)
            )),
        }
    }

    pub fn is_reserved(&self) -> bool {
        matches!(self.as_str(), "status" | "notes")
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for FieldName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl Decode for FieldName {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.parsed(value, Self::for_data)
    }
}
