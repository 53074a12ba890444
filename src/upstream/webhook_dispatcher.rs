//! Empties the webhook outbox: signs each delivery by the Standard Webhooks scheme, sends it, and retries with backoff.
//!
//! Each endpoint has a task of its own, which holds no database connection while it waits, so a dead endpoint
//! delays no other. An endpoint gets one delivery at a time, from all replicas together.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use base64::prelude::*;
use chrono::Utc;
use http::StatusCode;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use uuid::Uuid;

use super::{Egress, Reply, webhook_body};
use crate::config::{Format, Webhook, signing_key};
use crate::http::{boxed, retry_after_seconds};
use crate::store::outbox::{self, Attempt};
use crate::store::resources::{self, Resource};
use crate::store::{Store, StoreError, webhook_endpoints, with_timeout};

/// Endpoints that one replica sends to at once.
const MAX_ENDPOINTS: usize = 1_024;
/// Between two deliveries to Slack, which allows no more, or to an endpoint that has lately answered 429.
const PACE: Duration = Duration::from_secs(1);
const SEND_DEADLINE: Duration = Duration::from_secs(15);
/// Longer than a send. If the replica that claimed a delivery dies, another replica retries it after this.
const LEASE: Duration = Duration::from_secs(20);
const MAX_RESPONSE_LEN: usize = 1 << 20;
/// The delay after each failure, in seconds: a little over three days in all.
const BACKOFF_SECONDS: [u32; 12] = [
    2, 5, 15, 60, 300, 1_800, 3_600, 7_200, 18_000, 43_200, 86_400, 108_000,
];
const MAX_PAUSE: Duration = Duration::from_secs(3_600);
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct WebhookDispatcher {
    store: Store,
    egress: Egress,
    dashboard_url: String,
    /// Makes the dispatcher poll the outbox at once.
    pub notify: Notify,
}

impl WebhookDispatcher {
    pub fn new(store: Store, egress: Egress, dashboard_url: String) -> Self {
        Self {
            store,
            egress,
            dashboard_url,
            notify: Notify::new(),
        }
    }

    pub async fn run(self: Arc<Self>) {
        let mut tasks = JoinSet::new();
        let mut endpoints_by_task = HashMap::new();
        loop {
            tokio::select! {
                () = tokio::time::sleep(POLL_INTERVAL) => {}
                () = self.notify.notified() => {}
                Some(ended) = tasks.join_next_with_id() => {
                    let task_id = match ended {
                        Ok((id, ())) => id,
                        Err(error) => error.id(),
                    };
                    endpoints_by_task.remove(&task_id);
                }
            }
            let busy: Vec<_> = endpoints_by_task.values().copied().collect();
            let capacity = MAX_ENDPOINTS - busy.len();
            let due = with_timeout(outbox::due_endpoints(&self.store.pool, &busy, capacity)).await;
            for endpoint in due.unwrap_or_default() {
                let dispatcher = Arc::clone(&self);
                let task = tasks.spawn(boxed(async move {
                    if let Err(error) = dispatcher.deliver_due(endpoint).await {
                        tracing::warn!(%error, %endpoint, "cannot deliver webhooks");
                        // The endpoint counts as busy meanwhile, so it is not retried at once.
                        tokio::time::sleep(SEND_DEADLINE).await;
                    }
                }));
                endpoints_by_task.insert(task.id(), endpoint);
            }
        }
    }

    /// Sends one endpoint's due deliveries, oldest first, until there are none or it has to pause for long.
    async fn deliver_due(&self, endpoint: Uuid) -> Result<(), StoreError> {
        while let Some(pause) = with_timeout(self.deliver_next(endpoint)).await?
            && pause <= PACE
        {
            tokio::time::sleep(pause).await;
        }
        Ok(())
    }

    /// Returns the pause before the next delivery, or `None` if there was nothing to send.
    async fn deliver_next(&self, endpoint: Uuid) -> Result<Option<Duration>, StoreError> {
        let pool = &self.store.pool;
        let Some(row) = resources::by_id(pool, endpoint).await? else {
            return Ok(None);
        };
        if webhook_endpoints::is_disabled(pool, &row).await? {
            outbox::abandon_all(pool, endpoint, webhook_endpoints::DISABLED).await?;
            return Ok(None);
        }
        let webhook = Webhook {
            secrets: row.secrets(&self.store.cipher)?,
            ..row.body()?
        };
        let Some(turn) = webhook_endpoints::take_turn(pool, &row, LEASE).await? else {
            return Ok(None);
        };
        let Some(attempt) = outbox::claim(pool, endpoint, LEASE).await? else {
            webhook_endpoints::end_turn(pool, endpoint, Duration::ZERO, false).await?;
            return Ok(None);
        };
        let outcome = self.send(&attempt, &webhook).await;
        self.record(&row, &attempt, &outcome).await?;

        let refusal = outcome.ok().filter(|reply| !reply.status.is_success());
        let was_limited = refusal
            .as_ref()
            .is_some_and(|reply| reply.status == StatusCode::TOO_MANY_REQUESTS);
        let mut pause = refusal.map_or(Duration::ZERO, |reply| requested_pause(&reply));
        if was_limited || turn.is_limited || webhook.format == Format::Slack {
            pause = pause.max(PACE);
        }
        webhook_endpoints::end_turn(pool, endpoint, pause, was_limited).await?;
        Ok(Some(pause))
    }

    async fn record(
        &self,
        endpoint: &Resource,
        attempt: &Attempt,
        outcome: &Result<Reply, String>,
    ) -> sqlx::Result<()> {
        let pool = &self.store.pool;
        let backoff = BACKOFF_SECONDS.get(attempt.attempts as usize - 1).copied();
        let (error, retry_in) = match outcome {
            Ok(reply) if reply.status.is_success() => (None, None),
            Ok(reply) if reply.status == StatusCode::GONE => {
                tracing::warn!(endpoint = %endpoint.id, "a webhook endpoint answered 410, and is disabled until it is changed");
                webhook_endpoints::disable(pool, endpoint).await?;
                (Some(webhook_endpoints::DISABLED.to_owned()), None)
            }
            // `Retry-After` can lengthen the backoff, but not shorten it.
            Ok(reply) => (
                Some(format!("the endpoint answered {}", reply.status)),
                backoff.map(|backoff| backoff.max(requested_pause(reply).as_secs() as u32)),
            ),
            Err(error) => (Some(error.clone()), backoff),
        };
        outbox::settle(pool, attempt.id, error.as_deref(), retry_in).await
    }

    async fn send(&self, attempt: &Attempt, webhook: &Webhook) -> Result<Reply, String> {
        let secrets = &webhook.secrets;
        let url = secrets
            .url
            .as_ref()
            .and_then(|url| url::Url::parse(url.expose()).ok());
        let key = secrets.auth.as_ref().and_then(signing_key);
        let (Some(url), Some(key)) = (url, key) else {
            return Err("the endpoint has no `url`".into());
        };
        let id = format!("msg_{}", attempt.id.simple());
        let now = Utc::now().timestamp().to_string();
        let body = webhook_body::render(attempt, webhook, &self.dashboard_url);
        let signature = sign(&key, &format!("{id}.{now}.{body}"));
        let headers = [
            ("content-type", "application/json"),
            ("webhook-id", &*id),
            ("webhook-timestamp", &*now),
            ("webhook-signature", &*signature),
        ];
        self.egress
            .fetch(&url, SEND_DEADLINE, MAX_RESPONSE_LEN, &headers, Some(body))
            .await
            .map_err(|error| error.to_string())
    }
}

fn sign(key: &[u8], content: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, key);
    let tag = hmac::sign(&key, content.as_bytes());
    format!("v1,{}", BASE64_STANDARD.encode(tag))
}

fn requested_pause(reply: &Reply) -> Duration {
    let seconds = retry_after_seconds(&reply.headers).unwrap_or_default();
    Duration::from_secs(seconds).min(MAX_PAUSE)
}
