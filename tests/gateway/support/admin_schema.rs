//! Holds every admin response of every test against the admin API's OpenAPI document.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use jsonschema::Validator;

use super::{Value, json};

static VALIDATORS: LazyLock<Mutex<HashMap<String, Arc<Validator>>>> = LazyLock::new(Mutex::default);

/// `target` is a path under `/admin/v1/`, perhaps with a query.
pub fn assert_documented(method: &str, target: &str, status: u16, body: &Value) {
    let document = toolgate::harness::admin_openapi();
    let response = if status == 200 {
        let operation = operation(document, method, target);
        &operation.unwrap_or_else(|| panic!("{method} {target} is not documented"))["responses"]["200"]
    } else {
        &document["components"]["responses"]["Error"]
    };
    let Some(content) = response["content"].get("application/json") else {
        return;
    };
    let schema = &content["schema"];
    let compile = || {
        let root = json!({"allOf": [schema], "components": document["components"]});
        Arc::new(jsonschema::draft202012::new(&root).unwrap())
    };
    let mut validators = VALIDATORS.lock().unwrap();
    let validator = Arc::clone(validators.entry(schema.to_string()).or_insert_with(compile));
    drop(validators);
    if let Err(error) = validator.validate(body) {
        panic!(
            "{method} {target} differs from its schema at {}: {error}",
            error.instance_path()
        );
    }
}

fn operation<'a>(document: &'a Value, method: &str, target: &str) -> Option<&'a Value> {
    let path = target.split('?').next().unwrap().trim_end_matches('/');
    let matches = |template: &str| {
        let patterns: Vec<_> = template[1..].split('/').collect();
        let mut segments: Vec<_> = path.split('/').collect();
        if template.ends_with("{path}") {
            segments.truncate(patterns.len());
        }
        let mut pairs = patterns.iter().zip(&segments);
        patterns.len() == segments.len()
            && pairs.all(|(pattern, segment)| pattern.starts_with('{') || pattern == segment)
    };
    let paths = document["paths"].as_object().unwrap();
    let (_, item) = paths.iter().find(|(template, _)| matches(template))?;
    item.get(method.to_lowercase())
}
