//! An approval that a call has consumed. It is given back if the call ends, or is cancelled, with nothing sent.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use uuid::Uuid;

use super::context::CallContext;
use crate::approvals::Gate;
use crate::mcp::Failure;
use crate::upstream::SendFlag;

pub struct ConsumedApproval<'a> {
    gate: &'a Arc<Gate>,
    /// `None` once it has been settled.
    id: Option<Uuid>,
    sent: &'a SendFlag,
}

impl<'a> ConsumedApproval<'a> {
    pub async fn consume(context: CallContext<'a>, id: Uuid) -> Result<Self, Failure> {
        let gate = &context.gateway.gate;
        gate.consume(id, context.request.reference()).await?;
        Ok(Self {
            gate,
            id: Some(id),
            sent: &context.state.sent,
        })
    }

    /// To be awaited before the caller is answered, because it may repeat the call at once.
    pub async fn settle(mut self) {
        if let Some(task) = self.give_back_if_unsent() {
            drop(task.await);
        }
    }

    /// It is a task, so it goes on if the caller hangs up meanwhile.
    fn give_back_if_unsent(&mut self) -> Option<JoinHandle<()>> {
        let id = self.id.take()?;
        if self.sent.get() {
            return None;
        }
        let gate = Arc::clone(self.gate);
        let runtime = Handle::try_current().ok()?;
        Some(runtime.spawn(async move { gate.give_back(id).await }))
    }
}

impl Drop for ConsumedApproval<'_> {
    fn drop(&mut self) {
        self.give_back_if_unsent();
    }
}
