//! What a family implements, and what its handlers may use.

mod agent;
mod builtin;
mod concurrency;
mod rate_limiter;
mod search;
mod select;
mod table;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::sync::mpsc;

pub use agent::Agent;
pub use builtin::{Builtin, Family, page};
pub use concurrency::{ConcurrencyLimit, ConcurrencyLimits, Slot};
pub use rate_limiter::{RateLimiter, RateLimiters};
pub use select::apply_select;
pub use table::ToolTable;

use crate::config::{AgentId, Money};
use crate::http::{ApiError, BufferPermit, RequestId};
use crate::json::Json;
use crate::mcp::{Call, Failure, HeaderParam, Output};
use crate::openapi::{ArgumentValidator, Selection};
use crate::store::{CallPool, Store};
use crate::upstream::{Client, SendFlag};
use crate::usage::WriterHandle;
use crate::workspace::WorkspaceServices;
use search::Index;

/// One call, and all that its handler may use.
#[derive(Clone, Copy)]
pub struct Invocation<'a> {
    /// Its arguments have been checked.
    pub call: Call<'a>,
    pub agent: &'a Agent,
    /// Empty if the call names none.
    pub session: &'a str,
    pub request_id: RequestId,
    pub services: &'a Services,
    pub host: &'a dyn CallHost,
    /// That of the worker that the call runs on.
    pub client: &'a Client,
    /// Counts what is read from an upstream.
    pub meter: &'a BufferPermit,
    /// Set as soon as anything may have been done, on which the call's approval and its price depend.
    pub sent: &'a SendFlag,
    /// Takes notifications for a caller that can be sent some before the answer.
    pub events: Option<&'a mpsc::Sender<Vec<u8>>>,
}

/// What built-in tools read and write.
pub struct Services {
    pub db: Arc<CallPool>,
    /// Only for changing the config.
    pub store: Store,
    pub writer: WriterHandle,
    pub workspace_services: Arc<WorkspaceServices>,
}

/// What a handler may ask of the gateway that runs it.
pub trait CallHost: Sync {
    /// Another of the agent's tools, checked, approved, priced and logged like a call of its own.
    fn call(&self, name: String, arguments: Value) -> BoxFuture<'_, Result<Output, Failure>>;

    /// To be asked after a wait, and before anything is done. The failure makes the call start again under the new config.
    fn confirm_config(&self) -> Result<(), Failure>;

    /// Waits until this replica serves that revision of the config, and says whether it does.
    fn wait_for_revision(&self, revision: i64) -> BoxFuture<'_, bool>;
}

/// Runs a call for the control plane, exactly as if the agent had made it.
pub trait ToolInvoker: Send + Sync {
    /// Gives the MCP result, of a failure too.
    fn run(
        &self,
        agent: AgentId,
        name: String,
        arguments: Value,
    ) -> BoxFuture<'_, Result<Vec<u8>, ApiError>>;
}

/// By a common rule of thumb for JSON in English.
pub fn tokens_in(definition_len: usize) -> usize {
    definition_len.div_ceil(4)
}

pub trait Handler: Send + Sync {
    fn argument_validator(&self) -> &ArgumentValidator;

    /// What it asks of its upstream, such as `GET /tickets/{id}`. Empty for a built-in tool.
    fn operation_name(&self) -> String {
        String::new()
    }

    /// Finds what `run` would refuse in arguments that fit the schema, so that no person is asked to approve that.
    fn check_request(&self, _arguments: Json<'_>) -> Result<(), Failure> {
        Ok(())
    }

    fn run<'a>(&'a self, invocation: Invocation<'a>) -> BoxFuture<'a, Result<Output, Failure>>;
}

pub struct Tool {
    pub name: Arc<str>,
    /// The source's slug, or the family.
    pub provider: Arc<str>,
    pub price: Money,
    /// Its entry in its toolset's `definitions`.
    pub definition: Range<usize>,
    /// The arguments that a modern caller must repeat in headers.
    pub header_params: Vec<HeaderParam>,
    /// The fields of its output that are kept.
    pub selection: Option<Selection>,
    pub handler: Box<dyn Handler>,
}

impl Tool {
    /// `None` when the arguments are good as they came; otherwise a mended copy to run with.
    pub fn check(&self, arguments: Json<'_>) -> Result<Option<Value>, Failure> {
        self.handler
            .argument_validator()
            .check(arguments)
            .map_err(Failure::invalid_arguments)
    }
}

/// The tools of one source, or of one built-in family.
pub struct Toolset {
    /// What all their names start with.
    pub prefix: String,
    /// Their entries in `tools/list`, each after a comma.
    definitions: Bytes,
    tools: Vec<Arc<Tool>>,
    by_name: HashMap<Arc<str>, usize>,
    /// Built when an agent with tool search first picks from it.
    index: OnceLock<Index>,
}

impl Toolset {
    pub fn new(prefix: String, definitions: Bytes, tools: impl Iterator<Item = Tool>) -> Arc<Self> {
        let tools: Vec<_> = tools.map(Arc::new).collect();
        let by_name = tools
            .iter()
            .enumerate()
            .map(|(index, tool)| (Arc::clone(&tool.name), index))
            .collect();
        Arc::new(Self {
            prefix,
            definitions,
            tools,
            by_name,
            index: OnceLock::new(),
        })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.tools.iter().map(|tool| &*tool.name)
    }

    /// Each tool, with its entry in `tools/list`.
    pub fn listing(&self) -> impl Iterator<Item = (&Tool, &[u8])> {
        self.tools
            .iter()
            .enumerate()
            .map(|(place, tool)| (&**tool, self.definition(place)))
    }

    fn definition(&self, place: usize) -> &[u8] {
        &self.definitions[self.tools[place].definition.clone()][1..]
    }

    fn index(&self) -> &Index {
        self.index.get_or_init(|| {
            Index::new(
                &self.prefix,
                (0..self.tools.len()).map(|place| self.definition(place)),
            )
        })
    }
}
