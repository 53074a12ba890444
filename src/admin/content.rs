//! How the OpenAPI document describes a request's or a response's body.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use crate::http::Response;

pub trait Documented {
    /// OpenAPI's `content`: a schema for each media type.
    fn content(generator: &mut SchemaGenerator) -> Value;
}

impl<T: JsonSchema> Documented for T {
    fn content(generator: &mut SchemaGenerator) -> Value {
        json_content(generator.subschema_for::<T>())
    }
}

#[inline(never)]
fn json_content(schema: Schema) -> Value {
    json!({"application/json": {"schema": schema}})
}

/// The config of the kind of resource that the route's path names.
#[derive(JsonSchema)]
pub struct ResourceConfig;

/// A JSON merge patch.
#[derive(JsonSchema)]
#[schemars(inline)]
#[expect(dead_code, reason = "it is only described")]
pub struct MergePatch(Map<String, Value>);

pub struct CsvFile(pub Response);

impl Documented for CsvFile {
    fn content(generator: &mut SchemaGenerator) -> Value {
        let is_response = generator.contract().is_serialize();
        let media_type = if is_response {
            "text/csv"
        } else {
            "text/plain"
        };
        json!({media_type: {"schema": {"type": "string", "description": "CSV with a header row"}}})
    }
}

pub struct FileContent(pub Response);

impl Documented for FileContent {
    fn content(generator: &mut SchemaGenerator) -> Value {
        let is_response = generator.contract().is_serialize();
        let media_type = if is_response {
            "*/*"
        } else {
            "application/octet-stream"
        };
        json!({media_type: {"schema": {"type": "string", "format": "binary"}}})
    }
}
