//! Built-in tools: each is a typed argument struct, from which its schema is derived, and an async function.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Handler, Invocation, Tool, Toolset};
use crate::config::Money;
use crate::http::Page;
use crate::mcp::{Failure, FailureCode, Output};
use crate::openapi::ArgumentValidator;

/// Past every wait inside one, unless PostgreSQL has frozen in the middle of a statement.
const DEADLINE: Duration = Duration::from_secs(180);
const DEFAULT_PAGE: u16 = 25;

/// Implemented by the struct of a tool's arguments. Its doc comment is the description that the model reads.
pub trait Builtin: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &str;
    const IS_READ_ONLY: bool;
    /// What the tools of its family share.
    type State: Send + Sync;

    /// What it gives is sent as JSON text.
    fn run(
        self,
        state: &Self::State,
        invocation: Invocation<'_>,
    ) -> impl Future<Output = Result<Value, Failure>> + Send;

    fn output(result: Value) -> Output {
        Output::json(&result)
    }
}

/// The page that a tool's `limit` and `cursor` ask for.
pub fn page<C: DeserializeOwned>(
    limit: Option<u16>,
    cursor: Option<&str>,
) -> Result<Page<C>, Failure> {
    Page::new(limit.unwrap_or(DEFAULT_PAGE).into(), cursor).ok_or_else(|| {
        Failure::invalid_arguments("`cursor` must be the `next_cursor` of an earlier result")
    })
}

pub struct Family<S> {
    provider: Arc<str>,
    state: Arc<S>,
    definitions: Vec<u8>,
    tools: Vec<Tool>,
}

impl<S: Send + Sync + 'static> Family<S> {
    pub fn new(name: &str, state: Arc<S>) -> Self {
        Self {
            provider: name.into(),
            state,
            definitions: Vec::new(),
            tools: Vec::new(),
        }
    }

    pub fn with<B: Builtin<State = S>>(mut self) -> Self {
        let mut settings = SchemaSettings::draft2020_12().with_transform(RecursiveTransform(plain));
        (settings.inline_subschemas, settings.meta_schema) = (true, None);
        let mut schema = settings.into_generator().into_root_schema_for::<B>();
        let description = schema.remove("description");
        schema
            .ensure_object()
            .entry("properties")
            .or_insert(json!({}));

        let start = self.definitions.len();
        let annotations = json!({"readOnlyHint": B::IS_READ_ONLY});
        self.definitions.push(b',');
        let definition = json!({"name": B::NAME, "description": description, "inputSchema": schema, "annotations": annotations});
        crate::json::write(&mut self.definitions, &definition);
        let argument_validator =
            ArgumentValidator::new(schema.to_value().to_string().into(), Vec::new());
        self.tools.push(Tool {
            name: B::NAME.into(),
            provider: Arc::clone(&self.provider),
            price: Money::ZERO,
            definition: start..self.definitions.len(),
            header_params: Vec::new(),
            selection: None,
            handler: Box::new(Typed::<B> {
                argument_validator,
                state: Arc::clone(&self.state),
            }),
        });
        self
    }

    pub fn finish(self) -> Arc<Toolset> {
        Toolset::new(
            String::new(),
            Bytes::from(self.definitions),
            self.tools.into_iter(),
        )
    }
}

/// Takes out what only Rust needs to know. An optional argument is one to leave out; a null is mended to that.
fn plain(schema: &mut Schema) {
    let Some(members) = schema.as_object_mut() else {
        return;
    };
    members.retain(|key, value| {
        !(matches!(key.as_str(), "title" | "format") || (key == "default" && value.is_null()))
    });
    if let Some(Value::String(text)) = members.get_mut("description") {
        *text = text.replace('\n', " ");
    }
    // Some clients refuse `true` as a schema.
    let inner = members
        .iter_mut()
        .flat_map(|(key, value)| match (key.as_str(), value) {
            ("properties", Value::Object(properties)) => properties.values_mut().collect(),
            ("items", items) => vec![items],
            _ => Vec::new(),
        });
    for any in inner.filter(|inner| {
        **inner == true
            || inner
                .as_object()
                .is_some_and(|inner| inner.keys().all(|key| key == "description"))
    }) {
        let kinds = ["string", "number", "boolean", "object", "array", "null"]
            .map(|kind| json!({ "type": kind }));
        *any = any
            .as_object()
            .cloned()
            .unwrap_or_default()
            .into_iter()
            .chain([("anyOf".into(), json!(kinds))])
            .collect();
    }
    if let Some(Value::Array(choices)) = members.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    if let Some(types) = members.get_mut("type").filter(|types| types[1] == "null") {
        *types = types[0].take();
    }
}

struct Typed<B: Builtin> {
    argument_validator: ArgumentValidator,
    state: Arc<B::State>,
}

impl<B: Builtin> Handler for Typed<B> {
    fn argument_validator(&self) -> &ArgumentValidator {
        &self.argument_validator
    }

    fn run<'a>(&'a self, invocation: Invocation<'a>) -> BoxFuture<'a, Result<Output, Failure>> {
        Box::pin(async move {
            let arguments: Result<B, _> =
                serde_json::from_str(&invocation.call.arguments.to_json());
            let arguments =
                arguments.map_err(|error| Failure::invalid_arguments(error.to_string()))?;
            invocation.host.confirm_config()?;
            invocation.sent.set(true);
            let work = invocation
                .request_id
                .scope(arguments.run(&self.state, invocation));
            let result = tokio::time::timeout(DEADLINE, work).await;
            let result = result.map_err(|_| {
                Failure::new(FailureCode::Timeout, "the tool did not finish in time")
            })?;
            if result
                .as_ref()
                .is_err_and(|failure| failure.is_stale || failure.code.is_refusal())
            {
                invocation.sent.set(false);
            }
            result.map(B::output)
        })
    }
}
