//! What a provider of tools implements, and what its handlers may use.

mod agent;
mod builtin;
mod content;
mod destination;
mod inbox;
mod peer;
mod policies;
mod search;
mod select;
mod table;
mod waiting;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde_json::Value;

pub use agent::Agent;
pub use builtin::{Builtin, ToolsetBuilder, paging};
pub use content::{AgentContent, AppTool, Prompt, ServerContent};
pub use destination::Destination;
pub use inbox::{Inbox, Question};
pub use peer::{Event, Peer};
pub use policies::makes_calls;
pub use select::apply_select;
pub use table::{CALL_RESULT_TOOL, DEFAULT_CALL_WAIT, RESULT_READ_TOOL, ToolTable, WITHDRAW_TOOL};
pub use waiting::Waiting;

pub use crate::store::mailbox;

use crate::config::{AgentId, Money, UserId};
use crate::http::{ApiError, BufferPermit, RequestId};
use crate::json::{Json, Tape};
use crate::mcp::{Call, Failure, HeaderParam, Output};
use crate::openapi::{ArgumentValidator, Selection};
use crate::rules::{Arguments, Policy, ToolInputs};
use crate::store::{CallConnection, CallPool, Revision, Store, StoreError};
use crate::stored_calls::large_results::{LargeResults, ResultOwner};
use crate::upstream::{Client, SendFlag};
use crate::usage::WriterHandle;
use crate::users::Access;
use crate::workspace::WorkspaceServices;
use search::Index;

/// One call, and all that its handler may use.
#[derive(Clone, Copy)]
pub struct Invocation<'a> {
    /// The call's arguments have already been validated.
    pub call: Call<'a>,
    pub agent: &'a Agent,
    /// `None` for a key that has no user, and for a trial call.
    pub access: Option<&'a Access>,
    /// The caller's session id. Empty if the call has none.
    pub session: &'a str,
    pub request_id: RequestId,
    pub services: &'a Services,
    pub host: &'a dyn CallHost,
    /// The upstream client of the worker that runs the call.
    pub client: &'a Client,
    /// Counts the bytes read from an upstream against the workspace's share of the buffers.
    pub buffer_permit: &'a BufferPermit,
    /// Set as soon as the call may have had an effect. It decides whether the call's approval is consumed, and whether
    /// the call can be charged.
    pub sent: &'a SendFlag,
    /// The caller, if it can be sent anything before the response.
    pub peer: Option<&'a Arc<Peer>>,
    /// For a vendor that takes one. It is the same for every repeat of a call that has a key, and tells nothing of that key.
    pub idempotency_key: Option<uuid::Uuid>,
}

impl<'a> Invocation<'a> {
    pub fn user(&self) -> Option<UserId> {
        self.access?.user_id()
    }

    /// A connection to toolgate's own database, from the workspace's share of the pool.
    pub async fn db(&self) -> Result<CallConnection<'a>, StoreError> {
        self.services.db.acquire(self.agent.workspace).await
    }
}

/// What built-in tools read and write.
pub struct Services {
    pub db: Arc<CallPool>,
    /// Only for changing the config.
    pub store: Store,
    pub mailbox: Arc<mailbox::Mailbox>,
    pub large_results: Arc<LargeResults>,
    pub writer: WriterHandle,
    pub workspace_services: Arc<WorkspaceServices>,
}

/// What a handler may ask of the gateway that runs it.
pub trait CallHost: Sync {
    /// Calls another of the agent's tools. That call is validated, approved, priced and logged like any other.
    ///
    /// If it is held for approval, the handler must pass its failure on with [`Failure::suspending`], or else drop its
    /// `suspension`. A handler that is resumed must make that same call first.
    ///
    /// The tool may stream its result to `destination`, in place of returning it.
    fn call(
        &self,
        name: String,
        arguments: Value,
        destination: Option<Arc<Destination>>,
    ) -> BoxFuture<'_, Result<Output, Failure>>;

    /// Where the handler may stream this call's result. `None` also if the result has to be filtered.
    fn destination(&self) -> Option<&Destination>;

    fn result_owner(&self) -> ResultOwner;

    /// Whether a website's visitor makes the call.
    fn is_public(&self) -> bool;

    /// The state with which the handler was suspended, if this call resumes it.
    fn resumed_state(&self) -> Option<&str>;

    /// How long the calls of this request have waited for a person.
    fn time_waited(&self) -> std::time::Duration;

    /// Fails if the config has changed since the call was validated, which restarts the call under the new config.
    /// A handler calls this after any wait, and before it has any effect.
    fn confirm_config(&self) -> Result<(), Failure>;

    /// Waits until this replica serves that revision of the config.
    fn wait_for_revision(&self, revision: Revision) -> BoxFuture<'_, Result<(), Failure>>;
}

/// Runs a call for the control plane, exactly as if the agent had made it.
pub trait ToolInvoker: Send + Sync {
    /// Returns the MCP result, which may describe a tool failure.
    fn run(
        &self,
        agent: AgentId,
        access: Option<Arc<Access>>,
        name: String,
        arguments: Value,
    ) -> BoxFuture<'_, Result<Vec<u8>, ApiError>>;
}

/// Estimates tokens at four bytes each, a common rule of thumb for JSON in English.
pub fn tokens_in(definition_len: usize) -> usize {
    definition_len.div_ceil(4)
}

/// As the annotations in a tool's `definition` say.
pub fn is_read_only(definition: &[u8]) -> bool {
    let hint = |tape: Tape<'_>| {
        Some(
            tape.root()
                .get("annotations")?
                .get("readOnlyHint")?
                .to_value(),
        )
    };
    Tape::parse(definition, &mut Vec::new()).ok().and_then(hint) == Some(Value::Bool(true))
}

pub trait Handler: Send + Sync {
    fn argument_validator(&self) -> &ArgumentValidator;

    /// The upstream operation, such as `GET /tickets/{id}`. Empty for a built-in tool.
    fn operation_name(&self) -> String {
        String::new()
    }

    /// The tool's key in its source's `overrides`. `None` for a built-in tool.
    fn override_key(&self) -> Option<&str> {
        None
    }

    /// `None` for a built-in tool.
    fn timeout(&self) -> Option<std::time::Duration> {
        None
    }

    /// Whether its call goes on at the upstream though toolgate hangs up. To cancel it would then only lose its result.
    fn is_unstoppable(&self) -> bool {
        false
    }

    /// Whether it is called with each user's own account.
    fn needs_account(&self) -> bool {
        false
    }

    /// Whether its upstream may make a task of its call.
    fn may_make_task(&self) -> bool {
        false
    }

    /// Rejects arguments that fit the schema but that `run` would reject, so that nobody is asked to approve such a call.
    fn check_request(&self, _arguments: Json<'_>) -> Result<(), Failure> {
        Ok(())
    }

    /// `arguments` as they take effect: with the defaults and the fixed values that are sent along.
    fn as_sent(&self, arguments: Json<'_>) -> Result<Value, Failure> {
        Ok(arguments.to_value())
    }

    /// Rejects arguments of which the upstream could take one for another.
    fn refuse_shadowing(&self, _arguments: Json<'_>) -> Result<(), Failure> {
        Ok(())
    }

    fn run<'a>(&'a self, invocation: Invocation<'a>) -> BoxFuture<'a, Result<Output, Failure>>;
}

pub struct Tool {
    pub name: Arc<str>,
    /// The source's slug, or the name of the built-in provider.
    pub provider: Arc<str>,
    pub price: Money,
    /// The tool's range in its toolset's `definitions`, including the leading comma.
    pub definition: Range<usize>,
    /// JSON. It is not in the definition, because only some agents are given it.
    pub output_schema: Option<Bytes>,
    /// The arguments that a modern caller must repeat in headers.
    pub header_params: Vec<HeaderParam>,
    /// The fields of the tool's output that are kept.
    pub selection: Option<Selection>,
    pub handler: Box<dyn Handler>,
}

impl Tool {
    /// Validates the arguments. Returns a coerced copy to run with, or `None` if they need no coercion.
    pub fn check(&self, arguments: Json<'_>) -> Result<Option<Value>, Failure> {
        self.handler
            .argument_validator()
            .check(arguments)
            .map_err(Failure::invalid_arguments)
    }

    /// What `policy` is to be applied to, if that differs from the validated `arguments`.
    pub fn arguments_for(
        &self,
        policy: &Policy,
        arguments: Json<'_>,
    ) -> Result<Option<Value>, Failure> {
        if policy.reads_arguments {
            self.handler.refuse_shadowing(arguments)?;
        }
        policy
            .reads_presets
            .then(|| self.handler.as_sent(arguments))
            .transpose()
    }

    /// `sent` are the arguments as they will be sent.
    pub fn for_rules<'a>(&'a self, sent: Json<'a>) -> Arguments<'a> {
        Arguments {
            root: sent,
            schema: self.handler.argument_validator().schema(),
        }
    }

    pub fn inputs(&self) -> ToolInputs {
        ToolInputs {
            name: self.name.to_string(),
            schema: self.handler.argument_validator().schema().clone(),
            presets: self.handler.as_sent(Json::EMPTY_OBJECT).ok(),
        }
    }
}

/// The tools of one source, or of one built-in provider.
pub struct Toolset {
    /// The prefix of every tool's name.
    pub prefix: String,
    /// The tools' definitions for `tools/list`, each preceded by a comma.
    definitions: Bytes,
    tools: Vec<Arc<Tool>>,
    by_name: HashMap<Arc<str>, usize>,
    /// Built when an agent with tool search first selects one of these tools.
    search_index: OnceLock<Index>,
    /// Only an MCP server has it.
    content: Option<Arc<ServerContent>>,
}

impl Toolset {
    pub fn new(prefix: String, definitions: Bytes, tools: impl Iterator<Item = Tool>) -> Arc<Self> {
        Self::with_content(prefix, definitions, tools, None)
    }

    pub fn with_content(
        prefix: String,
        definitions: Bytes,
        tools: impl Iterator<Item = Tool>,
        content: Option<ServerContent>,
    ) -> Arc<Self> {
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
            search_index: OnceLock::new(),
            content: content.map(Arc::new),
        })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.tools.iter().map(|tool| &*tool.name)
    }

    pub fn inputs(&self) -> impl Iterator<Item = ToolInputs> {
        self.tools.iter().map(|tool| tool.inputs())
    }

    /// Each tool, with its definition in `tools/list`.
    pub fn listing(&self) -> impl Iterator<Item = (&Tool, &[u8])> {
        self.tools
            .iter()
            .enumerate()
            .map(|(index, tool)| (&**tool, self.definition(index)))
    }

    fn has_page(&self, name: &str) -> bool {
        self.content
            .as_ref()
            .and_then(|content| content.app_tools.get(name))
            .is_some_and(|tool| tool.page.is_some())
    }

    /// Whether only an App's page calls that tool.
    fn is_only_for_pages(&self, name: &str) -> bool {
        let app_tool = self
            .content
            .as_ref()
            .and_then(|content| content.app_tools.get(name));
        app_tool.is_some_and(|tool| !tool.is_for_model)
    }

    fn definition(&self, index: usize) -> &[u8] {
        let with_comma = &self.definitions[self.tools[index].definition.clone()];
        &with_comma[1..]
    }

    fn is_read_only(&self, index: usize) -> bool {
        is_read_only(self.definition(index))
    }

    fn search_index(&self) -> &Index {
        self.search_index.get_or_init(|| {
            let definitions = (0..self.tools.len()).map(|index| self.definition(index));
            Index::new(&self.prefix, definitions)
        })
    }
}
