//! The admin API's OpenAPI document, made from its routes, the config's schema and the parts in `openapi.yaml`.

use std::collections::HashSet;
use std::sync::LazyLock;

use heck::ToSnakeCase;
use serde_json::{Value, json};

use super::routes::{RouteSpec, all_routes};
use crate::config;
use crate::json::{DuplicateKeys, read_document};

pub fn document() -> &'static Value {
    static DOCUMENT: LazyLock<Value> = LazyLock::new(|| {
        #[expect(clippy::expect_used, reason = "a test reads it")]
        let mut document = read_document(include_str!("openapi.yaml"), DuplicateKeys::Refused)
            .expect("our own YAML");
        document["info"]["version"] = env!("CARGO_PKG_VERSION").into();
        let schemas = config::schema()["$defs"]
            .to_string()
            .replace("#/$defs/", "#/components/schemas/");
        document["components"]["schemas"] = schemas.parse().unwrap_or_default();
        // The server reads no file and no variable for a caller.
        for schema in document["components"]["schemas"]
            .as_object_mut()
            .into_iter()
            .flat_map(|all| all.values_mut())
        {
            if let Some(Value::Array(forms)) = schema.get_mut("anyOf") {
                forms.retain(
                    |form| !matches!(form["$ref"].as_str(), Some(name) if name.contains("/local_")),
                );
            }
        }
        let mut ids = HashSet::new();
        for (path, route) in all_routes() {
            document["paths"][format!("/{path}")][route.method.to_lowercase()] =
                operation(&path, route, &mut ids);
        }
        document
    });
    &DOCUMENT
}

fn operation(path: &str, route: RouteSpec, ids: &mut HashSet<String>) -> Value {
    let shared = |kind: &str, name: &str| json!({"$ref": format!("#/components/{kind}/{name}")});
    let own = path.trim_start_matches("workspaces/{ws}/");
    // `GET agents/{name}/tools` is `get_agent_tools`.
    let subject = own
        .replace("s/{name}", "")
        .replace("s/{path}", "")
        .to_snake_case();
    let mut id = format!("{}_{subject}", route.method.to_lowercase());
    if !ids.insert(id.clone()) {
        id.push_str("_of_all_workspaces");
    }
    let in_path = path.split('/').filter(|segment| segment.starts_with('{'));
    let in_path = in_path.map(|segment| format!("in_path_{}", segment.trim_matches(['{', '}'])));
    let parameters = in_path
        .chain(route.parameters().map(str::to_owned))
        .map(|name| shared("parameters", &name));
    let answer = match route.method {
        "GET" if path.ends_with(".csv") => "csv",
        "GET" if path.ends_with("{path}") => "file",
        _ if route.parameters().any(|name| name == "cursor") => "page",
        _ => "object",
    };
    let section = own.split(['/', '.']).next().unwrap_or_default();
    let mut operation = json!({
        "operationId": id,
        "summary": format!("{} ({})", route.summary, section.replace('-', " ")),
        "tags": [section],
        "parameters": Value::from_iter(parameters),
        "responses": {"200": shared("responses", answer), "default": shared("responses", "error")},
    });
    match route.body {
        "" => {}
        "resource" => {
            let content = json!({"application/json": {"schema": shared("schemas", &subject)}});
            operation["requestBody"] = json!({"required": true, "content": content});
        }
        name => operation["requestBody"] = shared("requestBodies", name),
    }
    operation
}
