//! Empties the webhook outbox: signs each delivery by the Standard Webhooks scheme, sends it, and retries with backoff.
//!
//! Each endpoint has a task of its own, which holds no database connection while it waits, so a dead endpoint
//! delays no other.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use base64::prelude::*;
use chrono::Utc;
use futures_util::future::join_all;
use http::StatusCode;
use http::header::RETRY_AFTER;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use uuid::Uuid;

use super::{Egress, Reply, webhook_body};
use crate::config::{Webhook, signing_key};
use crate::store::outbox::{self, Attempt};
use crate::store::{Store, StoreError, resources, with_timeout};

/// Endpoints that one replica sends to at once.
const MAX_ENDPOINTS: usize = 1_024;
const MAX_SENDS_PER_ENDPOINT: i64 = 8;
const SEND_DEADLINE: Duration = Duration::from_secs(15);
/// Longer than a send. If the replica that claimed a delivery dies, another replica retries it after this.
const LEASE_SECONDS: u32 = 20;
const MAX_RESPONSE_LEN: usize = 1 << 20;
/// The delay after each failure, in seconds: a little over three days in all.
const BACKOFF_SECONDS: [u32; 12] = [
    2, 5, 15, 60, 300, 1_800, 3_600, 7_200, 18_000, 43_200, 86_400, 108_000,
];
const MAX_RETRY_AFTER_SECONDS: u32 = 3_600;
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
                let task = tasks.spawn(async move {
                    if let Err(error) = with_timeout(dispatcher.deliver_due(endpoint)).await {
                        tracing::warn!(%error, %endpoint, "cannot deliver webhooks");
                        // The endpoint counts as busy meanwhile, so it is not retried at once.
                        tokio::time::sleep(SEND_DEADLINE).await;
                    }
                });
                endpoints_by_task.insert(task.id(), endpoint);
            }
        }
    }

    /// Sends one endpoint's oldest due deliveries, in parallel.
    async fn deliver_due(&self, endpoint: Uuid) -> Result<(), StoreError> {
        let pool = &self.store.pool;
        let Some(row) = resources::by_id(pool, endpoint).await? else {
            return Ok(());
        };
        let webhook = Webhook {
            secrets: row.secrets(&self.store.cipher)?,
            ..row.body()?
        };
        let attempts = outbox::claim(pool, endpoint, MAX_SENDS_PER_ENDPOINT, LEASE_SECONDS).await?;
        let deliveries = attempts
            .iter()
            .map(|attempt| self.deliver(attempt, &webhook));
        for result in join_all(deliveries).await {
            result?;
        }
        Ok(())
    }

    /// Sends one delivery, and records the outcome in the outbox.
    async fn deliver(&self, attempt: &Attempt, webhook: &Webhook) -> sqlx::Result<()> {
        let backoff = BACKOFF_SECONDS.get(attempt.attempts as usize - 1).copied();
        let (error, retry_in) = match self.send(attempt, webhook).await {
            Ok(reply) if reply.status.is_success() => (None, None),
            Ok(reply) => (
                Some(format!("the endpoint answered {}", reply.status)),
                retry_delay(&reply, backoff),
            ),
            Err(error) => (Some(error), backoff),
        };
        outbox::settle(&self.store.pool, attempt.id, error.as_deref(), retry_in).await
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

/// Seconds until the next attempt, or `None` to give up. `Retry-After` can lengthen the backoff, but not shorten it.
fn retry_delay(reply: &Reply, backoff: Option<u32>) -> Option<u32> {
    if reply.status == StatusCode::GONE {
        return None;
    }
    let backoff = backoff?;
    let retry_after = reply
        .headers
        .get(RETRY_AFTER)
        .and_then(|seconds| seconds.to_str().ok()?.parse::<u32>().ok())
        .unwrap_or_default();
    Some(backoff.max(retry_after.min(MAX_RETRY_AFTER_SECONDS)))
}
