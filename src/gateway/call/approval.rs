//! An approval that a call has consumed. It is given back if the call ends, or is cancelled, with nothing sent. Otherwise
//! it is told how the call has ended.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::context::CallContext;
use crate::approvals::{Approval, Gate, Outcome};
use crate::http::{RequestId, boxed};
use crate::mcp::{Failure, FailureCode};
use crate::upstream::SendFlag;

const SETTLE_WAIT: Duration = Duration::from_secs(2);

pub struct ConsumedApproval<'a> {
    gate: &'a Arc<Gate>,
    /// `None` once it has been settled.
    approval: Option<Approval>,
    request_id: RequestId,
    sent: &'a SendFlag,
}

impl<'a> ConsumedApproval<'a> {
    pub async fn consume(
        context: CallContext<'a>,
        approval: Approval,
        is_distinct: bool,
    ) -> Result<Self, Failure> {
        let gate = &context.worker.gate;
        let request_id = context.request.request_id;
        let consume = gate.consume(approval, context.request.reference(), is_distinct);
        request_id.scope(consume).await?;
        Ok(Self {
            gate,
            approval: Some(approval),
            request_id,
            sent: &context.state.sent,
        })
    }

    /// To be awaited before the response is sent, because the caller may repeat the call at once.
    pub async fn settle(mut self, failure: Option<&Failure>) {
        let task = match failure {
            None => self.settle_in_background(Outcome::Succeeded, None),
            Some(failure) if failure.suspension.is_some() => {
                self.settle_in_background(Outcome::Suspended, None)
            }
            Some(failure) => self.settle_in_background(Outcome::Failed, Some(failure.code)),
        };
        if let Some(task) = task {
            let _ = tokio::time::timeout(SETTLE_WAIT, task).await;
        }
    }

    /// It is a task, so it goes on if the caller hangs up meanwhile.
    fn settle_in_background(
        &mut self,
        outcome: Outcome,
        code: Option<FailureCode>,
    ) -> Option<JoinHandle<()>> {
        let approval = self.approval.take()?;
        let is_sent = self.sent.get();
        let gate = Arc::clone(self.gate);
        let settle = async move {
            if is_sent {
                gate.record_outcome(approval, outcome, code).await;
            } else {
                gate.give_back(approval).await;
            }
        };
        Some(
            Handle::try_current()
                .ok()?
                .spawn(boxed(self.request_id.scope(settle))),
        )
    }
}

impl Drop for ConsumedApproval<'_> {
    fn drop(&mut self) {
        self.settle_in_background(Outcome::Unknown, None);
    }
}
