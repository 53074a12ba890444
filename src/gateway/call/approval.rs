//! An approval that a call has consumed. It is given back if the call ends, or is cancelled, with nothing sent.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::context::CallContext;
use crate::approvals::{Approval, Gate};
use crate::http::RequestId;
use crate::mcp::Failure;
use crate::upstream::SendFlag;

pub struct ConsumedApproval<'a> {
    gate: &'a Arc<Gate>,
    /// `None` once it has been settled.
    approval: Option<Approval>,
    request_id: RequestId,
    sent: &'a SendFlag,
}

impl<'a> ConsumedApproval<'a> {
    pub async fn consume(context: CallContext<'a>, approval: Approval) -> Result<Self, Failure> {
        let gate = &context.worker.gate;
        let request_id = context.request.request_id;
        let consume = gate.consume(approval, context.request.reference());
        request_id.scope(consume).await?;
        Ok(Self {
            gate,
            approval: Some(approval),
            request_id,
            sent: &context.state.sent,
        })
    }

    /// To be awaited before the response is sent, because the caller may repeat the call at once.
    pub async fn settle(mut self) {
        if let Some(task) = self.give_back_if_unsent() {
            let _ = task.await;
        }
    }

    /// It is a task, so it goes on if the caller hangs up meanwhile.
    fn give_back_if_unsent(&mut self) -> Option<JoinHandle<()>> {
        let approval = self.approval.take()?;
        if self.sent.get() {
            return None;
        }
        let gate = Arc::clone(self.gate);
        let runtime = Handle::try_current().ok()?;
        let give_back = async move { gate.give_back(approval).await };
        Some(runtime.spawn(self.request_id.scope(give_back)))
    }
}

impl Drop for ConsumedApproval<'_> {
    fn drop(&mut self) {
        self.give_back_if_unsent();
    }
}
