//! Kinds of spec and of call that are known to break gateways, each with its right result.

mod limits;
mod names;
mod requests;
mod schemas;

use serde_json::Value;

use super::{Catalog, Outgoing, Shaping};
use crate::json::{Repeats, Tape, read_document};

fn yaml(text: &str) -> Value {
    read_document(text, Repeats::Refused).unwrap()
}

/// `body` is an OpenAPI 3 document without its version, unless it starts with one.
fn compile_with(body: &str, shaping: &Shaping) -> Catalog {
    let version = if body.starts_with("swagger") || body.starts_with("openapi") { "" } else { "openapi: 3.0.3\n" };
    let catalog = Catalog::compile(&format!("{version}{body}"), shaping).unwrap();
    for operation in &catalog.operations {
        let tool: Value = serde_json::from_slice(catalog.definition(operation)).unwrap();
        jsonschema::draft202012::meta::validate(&tool["inputSchema"]).unwrap();
    }
    catalog
}

fn compile(body: &str) -> Catalog {
    compile_with(body, &Shaping::default())
}

/// A document whose one operation takes a JSON body of `schema`, beside the named `schemas`.
fn with_body(schema: &str, schemas: &str) -> Catalog {
    let body = format!("{{content: {{application/json: {{schema: {schema}}}}}}}");
    compile(&format!("paths: {{/x: {{post: {{requestBody: {body}}}}}}}\ncomponents: {{schemas: {{{schemas}}}}}"))
}

impl Catalog {
    fn tool(&self) -> Value {
        serde_json::from_slice(self.definition(&self.operations[0])).unwrap()
    }

    fn arguments(&self) -> Value {
        self.tool()["inputSchema"]["properties"].take()
    }

    fn keys(&self) -> Vec<String> {
        self.arguments().as_object().unwrap().keys().cloned().collect()
    }

    /// Checks and builds a call of the first tool, as the gateway does.
    fn try_call(&self, arguments: &str) -> Result<Outgoing, String> {
        let mut scratch = Vec::new();
        let tape = Tape::parse(arguments.as_bytes(), &mut scratch).unwrap();
        let mended = self.operations[0].checker.check(tape.root())?;
        let mended = mended.as_ref().map(Tape::from_value);
        self.operations[0].plan.build("", mended.as_ref().unwrap_or(&tape).root(), Some("SECRET"))
    }

    fn call(&self, arguments: &str) -> Outgoing {
        self.try_call(arguments).unwrap()
    }

    fn sends_body(&self, body: &str) -> bool {
        self.try_call(&format!(r#"{{"body":{body}}}"#)).is_ok_and(|request| request.body == body)
    }
}
