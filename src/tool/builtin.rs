//! Built-in tools: each is a typed argument struct, from which its schema is derived, and an async function.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Handler, Invocation, Tool, Toolset};
use crate::config::Money;
use crate::http::{Paging, offload};
use crate::json::Json;
use crate::mcp::{Delivery, Failure, FailureCode, Output};
use crate::openapi::ArgumentValidator;

/// Longer than any wait inside a built-in tool, so it is reached only if PostgreSQL freezes during a statement.
const DEADLINE: Duration = Duration::from_secs(180);
const DEFAULT_PAGE_SIZE: u16 = 25;

/// Implemented by the struct of a tool's arguments. Its doc comment is the description that the model reads.
pub trait Builtin: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &str;
    const IS_READ_ONLY: bool;
    /// Gives arguments the spelling in which `run` uses them, so that a rule sees that.
    const NORMALIZE: fn(&mut Value) = |_| {};
    /// The state that the tools of one provider share.
    type State: Send + Sync;

    /// The result is sent as JSON text, unless [`Builtin::output`] is overridden.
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
pub fn paging<C: DeserializeOwned>(
    limit: Option<u16>,
    cursor: Option<&str>,
) -> Result<Paging<C>, Failure> {
    Paging::new(limit.unwrap_or(DEFAULT_PAGE_SIZE).into(), cursor).ok_or_else(|| {
        Failure::invalid_arguments("`cursor` must be the `next_cursor` of an earlier result")
    })
}

/// Builds the toolset of a built-in provider.
pub struct ToolsetBuilder<S> {
    provider: Arc<str>,
    state: Arc<S>,
    definitions: Vec<u8>,
    tools: Vec<Tool>,
}

impl<S: Send + Sync + 'static> ToolsetBuilder<S> {
    pub fn new(name: &str, state: Arc<S>) -> Self {
        Self {
            provider: name.into(),
            state,
            definitions: Vec::new(),
            tools: Vec::new(),
        }
    }

    pub fn with<B: Builtin<State = S>>(self) -> Self {
        let schema = schema_generator().into_root_schema_for::<B>();
        self.with_tool(B::NAME, B::IS_READ_ONLY, B::NORMALIZE, schema, start::<B>)
    }

    fn with_tool(
        mut self,
        name: &str,
        is_read_only: bool,
        normalize: fn(&mut Value),
        mut schema: Schema,
        start: Start<S>,
    ) -> Self {
        let description = schema.remove("description");
        schema
            .ensure_object()
            .entry("properties")
            .or_insert(json!({}));

        let definition = json!({
            "name": name,
            "description": description,
            "inputSchema": schema,
            "annotations": {"readOnlyHint": is_read_only},
        });
        let offset = self.definitions.len();
        self.definitions.push(b',');
        crate::json::write(&mut self.definitions, &definition);

        let argument_validator =
            ArgumentValidator::new(schema.to_value().to_string().into(), Vec::new());
        self.tools.push(Tool {
            name: name.into(),
            provider: Arc::clone(&self.provider),
            price: Money::ZERO,
            definition: offset..self.definitions.len(),
            output_schema: None,
            header_params: Vec::new(),
            selection: None,
            handler: Box::new(BuiltinHandler {
                argument_validator,
                state: Arc::clone(&self.state),
                normalize,
                start,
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

fn schema_generator() -> SchemaGenerator {
    let mut settings =
        SchemaSettings::draft2020_12().with_transform(RecursiveTransform(simplify_schema));
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    settings.into_generator()
}

/// Removes what only describes the Rust type. That includes `null` as a value of an optional argument: callers leave
/// the argument out, and validation coerces a `null` to an absent argument.
fn simplify_schema(schema: &mut Schema) {
    let Some(members) = schema.as_object_mut() else {
        return;
    };
    members.retain(|key, value| match key.as_str() {
        "title" | "format" => false,
        "default" => !value.is_null(),
        _ => true,
    });
    if let Some(Value::String(text)) = members.get_mut("description") {
        *text = text.replace('\n', " ");
    }
    if let Some(Value::Object(properties)) = members.get_mut("properties") {
        for property in properties.values_mut() {
            list_types_if_unconstrained(property);
        }
    }
    if let Some(items) = members.get_mut("items") {
        list_types_if_unconstrained(items);
    }
    if let Some(Value::Array(choices)) = members.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    if let Some(types) = members.get_mut("type")
        && types[1] == "null"
    {
        *types = types[0].take();
    }
}

/// Makes a schema that accepts any value list every JSON type, because some clients reject `true` as a schema.
fn list_types_if_unconstrained(schema: &mut Value) {
    let is_unconstrained = match schema {
        Value::Bool(accepts_all) => *accepts_all,
        Value::Object(members) => members.keys().all(|key| key == "description"),
        _ => false,
    };
    if !is_unconstrained {
        return;
    }
    let types = ["string", "number", "boolean", "object", "array", "null"]
        .map(|name| json!({ "type": name }));
    let mut members = schema.as_object().cloned().unwrap_or_default();
    members.insert("anyOf".into(), json!(types));
    *schema = Value::Object(members);
}

type Running<'a> = BoxFuture<'a, Result<Output, Failure>>;

/// Reads a tool's arguments, and returns its work. This is the only code that is compiled once for each tool.
type Start<S> = for<'a> fn(&str, &'a S, Invocation<'a>) -> serde_json::Result<Running<'a>>;

fn start<'a, B: Builtin>(
    arguments: &str,
    state: &'a B::State,
    invocation: Invocation<'a>,
) -> serde_json::Result<Running<'a>> {
    let arguments: B = serde_json::from_str(arguments)?;
    Ok(Box::pin(async move {
        arguments.run(state, invocation).await.map(B::output)
    }))
}

struct BuiltinHandler<S> {
    argument_validator: ArgumentValidator,
    state: Arc<S>,
    normalize: fn(&mut Value),
    start: Start<S>,
}

impl<S: Send + Sync> Handler for BuiltinHandler<S> {
    fn argument_validator(&self) -> &ArgumentValidator {
        &self.argument_validator
    }

    fn as_sent(&self, arguments: Json<'_>) -> Result<Value, Failure> {
        let mut arguments = arguments.to_value();
        (self.normalize)(&mut arguments);
        Ok(arguments)
    }

    fn run<'a>(&'a self, invocation: Invocation<'a>) -> Running<'a> {
        Box::pin(async move {
            // Rows, files and searches all grow with what a workspace has stored.
            offload::leave_worker().await;
            let arguments = invocation.call.arguments.to_json();
            let work = (self.start)(&arguments, &self.state, invocation)
                .map_err(|error| Failure::invalid_arguments(error.to_string()))?;
            drop(arguments);
            invocation.host.confirm_config()?;
            invocation.sent.set(true);
            let work = invocation.request_id.scope(work);
            let Ok(result) = tokio::time::timeout(DEADLINE, work).await else {
                return Err(Failure::new(
                    FailureCode::Timeout,
                    "the tool did not finish in time",
                ));
            };
            // A tool that fails in one of these ways has changed nothing.
            if let Err(failure) = &result
                && failure.delivery == Delivery::NotSent
                && (failure.is_stale || failure.code.is_refusal())
            {
                invocation.sent.set(false);
            }
            result
        })
    }
}
