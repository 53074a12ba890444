//! Kinds of spec and of call that are known to break gateways, each with its expected result.

mod limits;
mod names;
mod requests;
mod schemas;

use serde_json::Value;

use super::{Catalog, CompileOptions, UpstreamRequest};
use crate::json::{DuplicateKeys, Tape, read_document};

fn yaml(text: &str) -> Value {
    read_document(text, DuplicateKeys::Refused).unwrap()
}

/// `body` is an OpenAPI 3 document without its version, unless it starts with one.
fn compile_with(body: &str, compile_options: &CompileOptions) -> Catalog {
    let version = if body.starts_with("swagger") || body.starts_with("openapi") {
        ""
    } else {
        "openapi: 3.0.3\n"
    };
    let catalog = Catalog::compile(&format!("{version}{body}"), compile_options).unwrap();
    for operation in &catalog.operations {
        let tool: Value = serde_json::from_slice(catalog.definition(operation)).unwrap();
        jsonschema::draft202012::meta::validate(&tool["inputSchema"]).unwrap();
    }
    catalog
}

fn compile(body: &str) -> Catalog {
    compile_with(body, &CompileOptions::default())
}

/// A document whose one operation takes a JSON body of `schema`, beside the named `schemas`.
fn with_body(schema: &str, schemas: &str) -> Catalog {
    let body = format!("{{content: {{application/json: {{schema: {schema}}}}}}}");
    compile(&format!(
        "paths: {{/x: {{post: {{requestBody: {body}}}}}}}\ncomponents: {{schemas: {{{schemas}}}}}"
    ))
}

impl Catalog {
    fn tool(&self) -> Value {
        serde_json::from_slice(self.definition(&self.operations[0])).unwrap()
    }

    fn arguments(&self) -> Value {
        self.tool()["inputSchema"]["properties"].take()
    }

    fn keys(&self) -> Vec<String> {
        self.arguments()
            .as_object()
            .unwrap()
            .keys()
            .cloned()
            .collect()
    }

    /// Checks and builds a call of the first tool, as the gateway does.
    fn try_call(&self, arguments: &str) -> Result<UpstreamRequest, String> {
        let mut scratch = Vec::new();
        let tape = Tape::parse(arguments.as_bytes(), &mut scratch).unwrap();
        let coerced = self.operations[0].argument_validator.check(tape.root())?;
        let coerced = coerced.as_ref().map(Tape::from_value);
        self.operations[0]
            .plan
            .build("", coerced.as_ref().unwrap_or(&tape).root(), Some("SECRET"))
    }

    fn call(&self, arguments: &str) -> UpstreamRequest {
        self.try_call(arguments).unwrap()
    }

    fn sends_body(&self, body: &str) -> bool {
        self.try_call(&format!(r#"{{"body":{body}}}"#))
            .is_ok_and(|request| request.body == body)
    }
}
