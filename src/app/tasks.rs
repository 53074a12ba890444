//! The background tasks. None of them ends unless something is badly wrong.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::Settings;
use super::shared::Shared;
use crate::approvals::{self, case_store};
use crate::gateway::{WorkerContext, resume_held_calls};
use crate::http::boxed;
use crate::replicas;
use crate::store::{Store, feed, mailbox, outbox};
use crate::stored_calls;
use crate::upstream::WebhookDispatcher;
use crate::usage::{self, Accounts};
use crate::users;

/// `resumer` runs the calls that have been approved.
pub fn spawn(
    shared: &Shared,
    settings: &Settings,
    dashboard_url: &str,
    resumer: WorkerContext,
) -> JoinSet<()> {
    let store = &shared.store;
    let services = &shared.workspace_services;
    let accounts = Arc::clone(&shared.registries.accounts);
    let webhooks =
        WebhookDispatcher::new(store.clone(), shared.egress.clone(), dashboard_url.into());
    let webhooks = Arc::new(webhooks);

    let mut tasks = JoinSet::new();
    tasks.spawn(boxed(Arc::clone(&shared.recorder).watch()));
    tasks.spawn(boxed(
        Arc::clone(&shared.replica).keep_registered(store.pool.clone()),
    ));
    tasks.spawn(boxed(
        Arc::clone(&shared.registries.concurrency).keep_divided(store.pool.clone()),
    ));
    tasks.spawn(boxed(Arc::clone(&shared.gate).watch(store.clone())));
    tasks.spawn(boxed(Arc::clone(&shared.users).watch()));
    tasks.spawn(boxed(Arc::clone(&shared.users).keep_tidy()));
    tasks.spawn(boxed(Arc::clone(&services.databases).close_idle()));
    tasks.spawn(boxed(Arc::clone(services).keep_tidy(store.clone())));
    tasks.spawn(boxed(Arc::clone(&webhooks).run()));
    tasks.spawn(boxed(Arc::clone(&shared.mailbox).run()));
    tasks.spawn(boxed(Arc::clone(&shared.stored_calls).watch()));
    tasks.spawn(boxed(
        Arc::clone(&shared.site_usage).keep_stored(store.pool.clone()),
    ));
    let decided = Arc::<Notify>::default();
    tasks.spawn(boxed(resume_held_calls(
        Arc::new(resumer),
        Arc::clone(&decided),
    )));
    tasks.spawn(boxed(expire_every_hour(
        store.clone(),
        accounts,
        settings.usage_retention_days,
    )));

    let store = store.clone();
    let snapshots = Arc::clone(&shared.snapshots);
    let gate = Arc::clone(&shared.gate);
    let calls = Arc::clone(&shared.stored_calls);
    let replica = Arc::clone(&shared.replica);
    let registries = Arc::clone(&shared.registries);
    tasks.spawn(boxed(async move {
        let channels = [
            (feed::CHANNEL, &snapshots.notify),
            (approvals::CHANNEL, &gate.notify),
            (approvals::CHANNEL, &*decided),
            (stored_calls::CHANNEL, &calls.notify),
            (replicas::CHANNEL, &replica.notify),
            (replicas::PERMITS_CHANNEL, &*registries.concurrency.notify),
            (usage::LEASES_CHANNEL, &registries.accounts.renewals.notify),
            (outbox::CHANNEL, &webhooks.notify),
        ];
        feed::listen(&store, &channels).await;
    }));
    tasks
}

async fn expire_every_hour(
    store: Store,
    accounts: Arc<Accounts>,
    usage_retention_days: Option<u32>,
) {
    const HOUR: Duration = Duration::from_secs(3_600);
    loop {
        accounts.forget_unused();
        let expire = async {
            if let Some(days) = usage_retention_days {
                usage::expire_rows(&store, days).await?;
            }
            usage::caller_spending::forget_old(&store.pool).await?;
            usage::sites::forget_old(&store.pool).await?;
            replicas::runs::forget_old(&store.pool).await?;
            users::forget_old(&store.pool).await?;
            mailbox::forget_old(&store.pool).await?;
            stored_calls::forget_old(&store.pool).await?;
            stored_calls::large_results::forget_old(&store.pool).await?;
            outbox::forget_old(&store.pool).await?;
            case_store::forget_old(&store.pool).await
        };
        if let Ok(Err(error)) = tokio::time::timeout(HOUR, expire).await {
            tracing::warn!(%error, "cannot delete old rows; trying again in an hour");
        }
        tokio::time::sleep(HOUR).await;
    }
}
