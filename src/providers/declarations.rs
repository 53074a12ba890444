//! Writes a tool's definition as a member of a TypeScript interface.

use serde_json::Value;

use crate::json::truncate;

const MAX_DEPTH: usize = 8;
const MAX_TOOL_COMMENT_LEN: usize = 400;
const MAX_FIELD_COMMENT_LEN: usize = 120;

pub fn declare(definition: &[u8], output_schema: Option<&[u8]>) -> String {
    let definition: Value = serde_json::from_slice(definition).unwrap_or_default();
    let output_schema: Value = output_schema
        .and_then(|schema| serde_json::from_slice(schema).ok())
        .unwrap_or_default();
    format!(
        "  {}{}: {{ args: {}; result: {} }};\n",
        comment(&definition["description"], MAX_TOOL_COMMENT_LEN),
        definition["name"],
        type_of(&definition["inputSchema"], 0),
        type_of(&output_schema, 0)
    )
}

fn comment(description: &Value, limit: usize) -> String {
    let words = Vec::from_iter(description.as_str().unwrap_or_default().split_whitespace());
    if words.is_empty() {
        return String::new();
    }
    format!(
        "/** {} */ ",
        truncate(&words.join(" "), limit).replace("*/", "* /")
    )
}

fn union(forms: impl Iterator<Item = String>) -> String {
    let mut forms = Vec::from_iter(forms);
    forms.dedup();
    if forms.is_empty() {
        "any".into()
    } else {
        forms.join(" | ")
    }
}

fn type_of(schema: &Value, depth: usize) -> String {
    if depth > MAX_DEPTH {
        return "any".into();
    }
    if let Some(choices) = schema["enum"].as_array() {
        return union(choices.iter().map(Value::to_string));
    }
    if let Some(only) = schema.get("const") {
        return only.to_string();
    }
    let alternatives = schema["anyOf"].as_array().or(schema["oneOf"].as_array());
    let alternatives =
        alternatives.map(|schemas| union(schemas.iter().map(|schema| type_of(schema, depth + 1))));
    match (alternatives, &schema["type"]) {
        (Some(alternatives), _) if schema["properties"].is_object() => {
            format!("{} & ({alternatives})", object_type(schema, depth))
        }
        (Some(alternatives), _) => alternatives,
        (None, Value::Array(names)) => {
            union(names.iter().map(|name| named_type(name, schema, depth)))
        }
        (None, name) => named_type(name, schema, depth),
    }
}

fn named_type(name: &Value, schema: &Value, depth: usize) -> String {
    match name.as_str() {
        Some(name @ ("string" | "boolean" | "null")) => name.into(),
        Some("integer" | "number") => "number".into(),
        Some("array") => format!("Array<{}>", type_of(&schema["items"], depth + 1)),
        Some("object") => object_type(schema, depth),
        _ if schema["properties"].is_object() => object_type(schema, depth),
        _ => "any".into(),
    }
}

fn object_type(schema: &Value, depth: usize) -> String {
    let Some(properties) = schema["properties"]
        .as_object()
        .filter(|properties| !properties.is_empty())
    else {
        return match &schema["additionalProperties"] {
            Value::Bool(false) => "{}".into(),
            values => format!("Record<string, {}>", type_of(values, depth + 1)),
        };
    };
    let members = properties.iter().map(|(key, property)| {
        let is_required = schema["required"]
            .as_array()
            .is_some_and(|required| required.iter().any(|name| name == key));
        let is_identifier = key.starts_with(|first: char| first.is_ascii_alphabetic())
            && key
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        format!(
            "{}{}{}: {}",
            comment(&property["description"], MAX_FIELD_COMMENT_LEN),
            if is_identifier {
                key.clone()
            } else {
                Value::from(&**key).to_string()
            },
            if is_required { "" } else { "?" },
            type_of(property, depth + 1)
        )
    });
    format!("{{ {} }}", Vec::from_iter(members).join("; "))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_vendors_text_stays_inside_its_comment_or_string() {
        let input = json!({"type": "object", "required": ["id"], "properties": {
            "id": {"type": ["integer", "null"]},
            "x-\"a": {"type": "array", "items": {"enum": ["a", "b"]}, "description": "Ends */ here\nor not"},
        }});
        let definition = json!({"name": "t", "inputSchema": input}).to_string();
        assert_eq!(
            declare(definition.as_bytes(), Some(br#"{"type":"object"}"#)),
            "  \"t\": { args: { id: number | null; /** Ends * / here or not */ \"x-\\\"a\"?: Array<\"a\" | \"b\"> }; result: Record<string, any> };\n"
        );
    }
}
