//! The tools that collect and withdraw a caller's stored calls.
//!
//! A client's call of either ends at the stage recall, before any tool runs. So only a skill gets to these handlers.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::mcp::Failure;
use crate::tool::{Builtin, CALL_RESULT_TOOL, Invocation, Toolset, ToolsetBuilder, WITHDRAW_TOOL};

pub fn toolset() -> Arc<Toolset> {
    ToolsetBuilder::new("utility", Arc::new(()))
        .with::<CallResult>()
        .with::<Withdraw>()
        .finish()
}

/// Get the result of a call that failed with STILL_RUNNING or APPROVAL_REQUIRED. It waits a while for that call, and may say the same again.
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

    async fn run(self, (): &(), _: Invocation<'_>) -> Result<Value, Failure> {
        Err(Failure::not_found(format!(
            "a skill cannot collect the call {}",
            self.call_id
        )))
    }
}

/// Withdraw a call that failed with APPROVAL_REQUIRED and is no longer wanted. Otherwise it runs once a person approves it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Withdraw {
    /// The `call_id` of that failure.
    call_id: String,
}

impl Builtin for Withdraw {
    const NAME: &str = WITHDRAW_TOOL;
    const IS_READ_ONLY: bool = false;
    type State = ();

    async fn run(self, (): &(), _: Invocation<'_>) -> Result<Value, Failure> {
        Err(Failure::not_found(format!(
            "a skill cannot withdraw the call {}",
            self.call_id
        )))
    }
}
