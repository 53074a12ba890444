//! The admin API's OpenAPI document, made from its routes and from the types that they take and return.

mod parameters;

use std::collections::HashSet;
use std::sync::LazyLock;

use heck::ToSnakeCase;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::content::Documented;
use super::content::ResourceConfig;
use super::route::{RouteSpec, collection_kind};
use super::routes::all_routes;
use super::view::ResourceView;
use crate::config::{self, LOCAL_FORMS};
use crate::http::ErrorBody;
use crate::store::resources::Kind;

pub fn document() -> &'static Value {
    static DOCUMENT: LazyLock<Value> = LazyLock::new(build);
    &DOCUMENT
}

fn build() -> Value {
    let mut builder = Builder::new();
    let mut paths = json!({});
    for (path, route) in all_routes() {
        let operation = builder.operation(&path, route);
        paths[format!("/{path}")][route.method.to_lowercase()] = operation;
    }
    let error =
        json!({"description": "An error", "content": ErrorBody::content(&mut builder.responses)});
    let token = json!({"type": "http", "scheme": "bearer", "description": "The admin token, or a workspace key"});
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "toolgate admin API",
            "description": "A resource's JSON is its part of the config file. A write returns once this replica serves the change.",
            "version": env!("CARGO_PKG_VERSION"),
        },
        "servers": [{"url": "/admin/v1"}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": token},
            "responses": {"Error": error},
            "schemas": builder.into_schemas(),
        },
    })
}

/// Requests and responses have a generator each, since a key that has a default is optional only in a request.
struct Builder {
    requests: SchemaGenerator,
    responses: SchemaGenerator,
    operation_ids: HashSet<String>,
}

impl Builder {
    fn new() -> Self {
        let settings = SchemaSettings::draft2020_12()
            .with(|settings| settings.definitions_path = "/components/schemas".into());
        Self {
            requests: settings.clone().for_deserialize().into_generator(),
            responses: settings.for_serialize().into_generator(),
            operation_ids: HashSet::new(),
        }
    }

    fn operation(&mut self, path: &str, route: RouteSpec) -> Value {
        let local_path = path.trim_start_matches("workspaces/{ws}/");
        let section = local_path.split(['/', '.']).next().unwrap_or_default();
        let mut operation = json!({
            "operationId": self.operation_id(route.method, local_path),
            "summary": format!("{} ({})", route.summary, section.replace('-', " ")),
            "tags": [section],
            "parameters": parameters::of(path, route),
        });
        if let Some(request) = route.request {
            let content = (request.content)(&mut self.requests);
            operation["requestBody"] = json!({"required": request.is_required, "content": content});
        }
        operation["responses"] = json!({
            "200": {"description": "Success", "content": (route.response)(&mut self.responses)},
            "default": {"$ref": "#/components/responses/Error"},
        });
        // One handler serves all kinds of resource, but each kind has its own schemas.
        if let Some(kind) = collection_kind(section) {
            let config = config_schema_name(kind);
            redirect_refs(&mut operation, &ResourceConfig::schema_name(), &config);
            redirect_refs(
                &mut operation,
                &ResourceView::schema_name(),
                &view_schema_name(kind),
            );
        }
        operation
    }

    /// `GET agents/{name}/tools` is `get_agent_tools`.
    fn operation_id(&mut self, method: &str, local_path: &str) -> String {
        let singular = local_path
            .replace("s/{name}", "")
            .replace("s/{path}", "")
            .replace("s/{user}", "");
        let mut id = format!("{}_{}", method.to_lowercase(), singular.to_snake_case());
        let is_new = self.operation_ids.insert(id.clone());
        if !is_new {
            id.push_str("_of_all_workspaces");
        }
        id
    }

    fn into_schemas(mut self) -> Map<String, Value> {
        let mut schemas = self.responses.take_definitions(true);
        // An exported config is described as the config that is applied.
        schemas.extend(self.requests.take_definitions(true));
        schemas.shift_remove(&*ResourceConfig::schema_name());
        remove_local_forms(&mut schemas);
        for kind in Kind::ALL {
            let config = &schemas[&config_schema_name(kind)];
            let mut view = schemas[&*ResourceView::schema_name()].clone();
            crate::json::merge(&mut view["properties"], &config["properties"]);
            schemas.insert(view_schema_name(kind), view);
        }
        schemas.shift_remove(&*ResourceView::schema_name());
        schemas.sort_keys();
        schemas
    }
}

fn config_schema_name(kind: Kind) -> String {
    let name = match kind {
        Kind::DataApi | Kind::Connection => config::Source::schema_name(),
        Kind::Workspace => config::Workspace::schema_name(),
        Kind::McpServer => config::McpServer::schema_name(),
        Kind::Agent => config::Agent::schema_name(),
        Kind::Site => config::Site::schema_name(),
        Kind::Webhook => config::Webhook::schema_name(),
        Kind::LeadList => config::LeadList::schema_name(),
        Kind::Skill => config::Skill::schema_name(),
        Kind::Login => config::Login::schema_name(),
    };
    name.into_owned()
}

fn view_schema_name(kind: Kind) -> String {
    format!("{}View", config_schema_name(kind))
}

fn reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn redirect_refs(value: &mut Value, from: &str, to: &str) {
    visit_objects(value, &mut |object| {
        if object.get("$ref") == reference(from).get("$ref") {
            object["$ref"] = reference(to)["$ref"].take();
        }
    });
}

fn remove_local_forms(schemas: &mut Map<String, Value>) {
    for name in LOCAL_FORMS {
        schemas.shift_remove(name);
    }
    let local_forms = LOCAL_FORMS.map(reference);
    for schema in schemas.values_mut() {
        visit_objects(schema, &mut |object| {
            if let Some(Value::Array(forms)) = object.get_mut("anyOf") {
                forms.retain(|form| !local_forms.contains(form));
            }
        });
    }
}

fn visit_objects(value: &mut Value, visit: &mut impl FnMut(&mut Map<String, Value>)) {
    match value {
        Value::Object(members) => {
            visit(members);
            for member in members.values_mut() {
                visit_objects(member, visit);
            }
        }
        Value::Array(items) => {
            for item in items {
                visit_objects(item, visit);
            }
        }
        _ => {}
    }
}
