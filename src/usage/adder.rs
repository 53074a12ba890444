//! Adds up deferred totals when they are due. That runs as a task of its own, so that no debit waits for it.

use std::time::Duration;

use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::deferred::{self, Waiting};
use crate::http::boxed;
use crate::store::Store;

/// So that a client that asks for report after report leaves something to gain by deferring.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Adder {
    /// Each is dropped when the totals that were waiting have been added.
    pub reports: Vec<oneshot::Sender<()>>,
    /// An agent has a new budget, which must count the spending that has been deferred.
    pub has_new_budget: bool,
    task: Option<AbortOnDropHandle<()>>,
}

impl Adder {
    pub fn start_if_due(&mut self, store: &Store, waiting: Waiting) {
        let is_busy = self.task.as_ref().is_some_and(|task| !task.is_finished());
        if is_busy && !waiting.ids.is_empty() {
            return;
        }
        let reports = std::mem::take(&mut self.reports);
        let has_new_budget = std::mem::take(&mut self.has_new_budget);
        let is_due = waiting.is_overdue || has_new_budget || !reports.is_empty();
        if waiting.ids.is_empty() || !is_due {
            return;
        }
        let store = store.clone();
        let task = tokio::spawn(boxed(async move {
            let add_up = async { deferred::add_up(&mut store.connection().await?, &waiting).await };
            if let Err(error) = add_up.await {
                tracing::error!(%error, "cannot add up usage totals; they wait");
            }
            drop(reports);
            tokio::time::sleep(PAUSE).await;
        }));
        self.task = Some(AbortOnDropHandle::new(task));
    }
}
