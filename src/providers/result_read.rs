//! The tool that reads a result which was too large for the model.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::mcp::Failure;
use crate::results::{Part, WholeResult};
use crate::tool::{Builtin, Invocation, RESULT_READ_TOOL, Toolset, ToolsetBuilder};

pub fn toolset() -> Arc<Toolset> {
    ToolsetBuilder::new("utility", Arc::new(()))
        .with::<Read>()
        .finish()
}

pub(super) async fn find(
    invocation: Invocation<'_>,
    id: &str,
) -> Result<Arc<WholeResult>, Failure> {
    let missing = || {
        Failure::not_found(
            "you have no result with this `result_id`; one is kept for an hour at most",
        )
    };
    let id = id.trim().parse().map_err(|_| missing())?;
    let found = invocation
        .services
        .large_results
        .find(invocation.host.result_owner(), id);
    found.await?.ok_or_else(missing)
}

/// Read, pick from or search a result that was too large to show, without calling its tool again.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Read {
    result_id: String,
    /// Where in its JSON, such as "items" or "items[3].body".
    path: Option<String>,
    /// Only these fields of what is there, such as ["id", "user.name"].
    #[schemars(length(max = 100))]
    fields: Option<Vec<String>>,
    /// Only what contains this text.
    #[schemars(length(max = 1000))]
    search: Option<String>,
    /// The `next_offset` of the part before.
    offset: Option<usize>,
    /// How many items, or bytes of a text.
    #[schemars(range(min = 1))]
    limit: Option<usize>,
}

impl Builtin for Read {
    const NAME: &str = RESULT_READ_TOOL;
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let result = find(invocation, &self.result_id).await?;
        let part = Part {
            path: self.path.as_deref().unwrap_or_default(),
            fields: self.fields.as_deref().unwrap_or_default(),
            search: self.search.as_deref(),
            offset: self.offset.unwrap_or_default(),
            limit: self.limit,
            // The rest is for what is said about the part.
            room: invocation.agent.max_result_len.unwrap_or(usize::MAX) / 4 * 3,
        };
        part.of(&result).map_err(Failure::invalid_arguments)
    }
}
