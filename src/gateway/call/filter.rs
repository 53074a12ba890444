//! The stage filter: `select`, the agent's masks and its limit on a result's size, in that order.

use serde_json::Value;

use super::context::CallContext;
use crate::http::{offload, pin_in_place};
use crate::json::truncate;
use crate::mcp::{Call, Content, Delivery, Failure, FailureCode, Output, Relayed};
use crate::results::LargeResult;
use crate::tool::{Agent, RESULT_READ_TOOL, Tool, apply_select};

pub const RESULT_DROPPED: &str = "The call succeeded. Its result is withheld: this workspace has too many large results in flight.";

pub struct Filter<'a> {
    pub context: &'a CallContext<'a>,
    pub call: &'a Call<'a>,
    pub agent: &'a Agent,
    pub tool: &'a Tool,
}

fn size_of(outcome: &Result<Output, Failure>) -> usize {
    outcome.as_ref().map_or_else(Failure::size, Output::size)
}

/// Such as a failed skill's `console` and `writes`.
fn shorten_list(detail: &mut Value, mut room: usize) {
    let Value::Array(items) = detail else {
        return;
    };
    let fits = |item: &&Value| {
        room.checked_sub(item.to_string().len() + 1)
            .inspect(|rest| room = *rest)
            .is_some()
    };
    let kept = items.iter().take_while(fits).count();
    let left_out = items.split_off(kept).len();
    if left_out > 0 {
        items.push(format!("[{left_out} more]").into());
    }
}

impl Filter<'_> {
    /// It also makes room for the response. That happens before the call is recorded and charged.
    pub async fn apply(&self, mut outcome: Result<Output, Failure>) -> Result<Output, Failure> {
        // They tell of the upstream's addresses and of the owner's quota there.
        if self.context.request.principal.is_public()
            && let Ok(Output::Content { headers, .. }) = &mut outcome
        {
            *headers = None;
        }
        let is_too_large = self
            .agent
            .max_result_len
            .is_some_and(|limit| size_of(&outcome) > limit);
        if is_too_large || self.tool.selection.is_some() || self.agent.mask.is_some() {
            outcome = pin_in_place(|| self.alter(outcome)).await;
        }
        let output = outcome?;
        if self.context.buffer_permit.allows(output.max_buffered_len()) {
            return Ok(output);
        }
        if !self.tool.price.is_zero() {
            return Ok(Content::Notice(RESULT_DROPPED.into()).into());
        }
        let mut failure = Failure::new(FailureCode::Unavailable, RESULT_DROPPED).loggable();
        failure.delivery = Delivery::Sent;
        Err(failure)
    }

    async fn alter(&self, mut outcome: Result<Output, Failure>) -> Result<Output, Failure> {
        offload::before_parsing(size_of(&outcome)).await;
        if let Some(selection) = &self.tool.selection {
            outcome = outcome.map(|output| apply_select(output, selection));
        }
        if let Some(mask) = &self.agent.mask {
            outcome = mask.outcome(outcome);
        }
        // A script, a page and a client that reads a resource all take any size.
        let is_for_model = self.context.depth == 0
            && self.call.is_for_tool
            && !self.agent.table.is_only_for_pages(self.call.name);
        let Some(limit) = self.agent.max_result_len.filter(|_| is_for_model) else {
            return outcome;
        };
        match outcome {
            Ok(output) => match LargeResult::of(&output, limit) {
                Some(large) => Ok(Output::Relayed(self.keep(large, false).await)),
                None => Ok(output),
            },
            Err(failure)
                if failure.code == FailureCode::InputRequired || failure.size() <= limit =>
            {
                Err(failure)
            }
            Err(failure) => Err(self.fit_failure(failure, limit).await),
        }
    }

    async fn fit_failure(&self, mut failure: Failure, limit: usize) -> Failure {
        let relayed = match failure.take_relayed() {
            None => {
                failure
                    .details_mut()
                    .for_each(|(_, detail)| shorten_list(detail, limit / 3));
                return failure;
            }
            Some(Relayed::Result(result)) => match LargeResult::of_relayed(&result, limit) {
                Some(large) => Relayed::Result(self.keep(large, true).await),
                None => Relayed::Result(result),
            },
            Some(Relayed::Error(mut error)) => {
                let (message, data) = error.parts_mut();
                *message = truncate(message, limit / 2).into_owned();
                data.into_iter()
                    .for_each(|data| *data = truncate(&data.to_string(), limit / 4).into());
                Relayed::Error(error)
            }
        };
        failure.relaying(relayed)
    }

    /// Returns its preview.
    async fn keep(&self, large: LargeResult, is_error: bool) -> Vec<u8> {
        let Self { context, agent, .. } = self;
        if context.request.principal.is_public() {
            return large.preview(Err("a website's results are not stored"), is_error);
        }
        if !agent.table.tools.contains_key(RESULT_READ_TOOL) {
            return large.preview(Err("you do not have the tool that would read it"), is_error);
        }
        let results = &context.worker.services.large_results;
        let kept = match results
            .keep(
                context.result_owner(agent),
                agent.quotas.stored_calls_mb(),
                &large.whole,
            )
            .await
        {
            Ok(Some(id)) => Ok(id),
            Ok(None) => Err("it is larger than the workspace's `quotas.stored_calls_mb`"),
            Err(error) => {
                tracing::debug!(%error, "cannot keep a large result");
                Err("toolgate's database is busy or unavailable")
            }
        };
        large.preview(kept, is_error)
    }
}
