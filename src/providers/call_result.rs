//! The tool that collects the result of a call that was still running.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::mcp::Failure;
use crate::tool::{Builtin, CALL_RESULT_TOOL, Invocation, Toolset, ToolsetBuilder};

pub fn toolset() -> Arc<Toolset> {
    ToolsetBuilder::new("utility", Arc::new(()))
        .with::<CallResult>()
        .finish()
}

/// Get the result of a call that failed with STILL_RUNNING. It waits a while for that call, and may say the same again.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CallResult {
    /// The `call_id` of that failure.
    call_id: String,
}

impl Builtin for CallResult {
    const NAME: &str = CALL_RESULT_TOOL;
    const IS_READ_ONLY: bool = true;
    type State = ();

    /// A client's call of it is a repeat, which gets the earlier result before any tool runs. So only a skill gets here.
    async fn run(self, (): &(), _: Invocation<'_>) -> Result<Value, Failure> {
        Err(Failure::not_found(format!(
            "a skill cannot collect the call {}",
            self.call_id
        )))
    }
}
