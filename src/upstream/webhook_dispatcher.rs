//! Empties the webhook outbox: signs each delivery by the Standard Webhooks scheme, sends it, and retries with backoff.
//!
//! Each endpoint has a task of its own, which holds no database connection while it waits, so a dead one delays no other.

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
/// Longer than a send. If the replica that claimed a delivery dies, another takes it up after this.
const LEASE_SECONDS: u32 = 20;
const MAX_ANSWER_LEN: usize = 1 << 20;
/// The pause after each failure, in seconds: a little over three days in all.
const PAUSES: [u32; 12] = [
    2, 5, 15, 60, 300, 1_800, 3_600, 7_200, 18_000, 43_200, 86_400, 108_000,
];
const TICK: Duration = Duration::from_secs(1);

pub struct WebhookDispatcher {
    store: Store,
    egress: Egress,
    dashboard_url: String,
    /// Tells it to look now.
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
        let (mut rounds, mut busy) = (JoinSet::new(), HashMap::new());
        loop {
            tokio::select! {
                () = tokio::time::sleep(TICK) => {}
                () = self.notify.notified() => {}
                Some(ended) = rounds.join_next_with_id() => drop(busy.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id))),
            }
            let except: Vec<_> = busy.values().copied().collect();
            let due = with_timeout(outbox::due_endpoints(
                &self.store.pool,
                &except,
                MAX_ENDPOINTS - busy.len(),
            ))
            .await;
            for endpoint in due.unwrap_or_default() {
                let webhook_dispatcher = Arc::clone(&self);
                let round = rounds.spawn(async move {
                    if let Err(error) = with_timeout(webhook_dispatcher.deliver_due(endpoint)).await
                    {
                        tracing::warn!(%error, %endpoint, "cannot deliver webhooks");
                        tokio::time::sleep(SEND_DEADLINE).await;
                    }
                });
                busy.insert(round.id(), endpoint);
            }
        }
    }

    /// Sends the oldest of what is due to one endpoint.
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
        let sends = attempts.iter().map(async |attempt| {
            let pause = PAUSES.get(attempt.attempts as usize - 1).copied();
            let (error, retry_in) = match self.send(attempt, &webhook).await {
                Ok(reply) if reply.status.is_success() => (None, None),
                Ok(reply) => (
                    Some(format!("the endpoint answered {}", reply.status)),
                    pause_after(&reply, pause),
                ),
                Err(error) => (Some(error), pause),
            };
            outbox::settle(pool, attempt.id, error.as_deref(), retry_in).await
        });
        Ok(join_all(sends.collect::<Vec<_>>())
            .await
            .into_iter()
            .collect::<sqlx::Result<()>>()?)
    }

    async fn send(&self, attempt: &Attempt, webhook: &Webhook) -> Result<Reply, String> {
        let secrets = &webhook.secrets;
        let url = secrets
            .url
            .as_ref()
            .and_then(|url| url::Url::parse(url.expose()).ok());
        let (url, key) = url
            .zip(secrets.auth.as_ref().and_then(signing_key))
            .ok_or("the endpoint has no `url`")?;
        let (id, now) = (
            format!("msg_{}", attempt.id.simple()),
            Utc::now().timestamp(),
        );
        let body = webhook_body::render(attempt, webhook, &self.dashboard_url);
        let signature = hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA256, &key),
            format!("{id}.{now}.{body}").as_bytes(),
        );
        let (now, signature) = (
            now.to_string(),
            format!("v1,{}", BASE64_STANDARD.encode(signature)),
        );
        let headers = [
            ("content-type", "application/json"),
            ("webhook-id", &*id),
            ("webhook-timestamp", &*now),
            ("webhook-signature", &*signature),
        ];
        let sent = self
            .egress
            .fetch(&url, (SEND_DEADLINE, MAX_ANSWER_LEN), &headers, Some(body));
        sent.await.map_err(|error| error.to_string())
    }
}

/// 410 says that the endpoint is gone for good. `Retry-After` can lengthen a pause, to an hour.
fn pause_after(reply: &Reply, usual: Option<u32>) -> Option<u32> {
    let asked = reply
        .headers
        .get(RETRY_AFTER)
        .and_then(|seconds| seconds.to_str().ok()?.parse::<u32>().ok());
    usual
        .filter(|_| reply.status != StatusCode::GONE)
        .map(|usual| usual.max(asked.unwrap_or_default().min(3_600)))
}
