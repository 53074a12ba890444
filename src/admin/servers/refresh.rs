//! Looks at remote servers: when one is saved or connected, on request, and on a timer.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use uuid::Uuid;

use super::{ServerData, checks};
use crate::admin::Admin;
use crate::admin::apply::ToolChanges;
use crate::http::ApiError;
use crate::mcp::{Failure, FailureCode};
use crate::providers::remote::{Accepted, McpClient, StoredServer};
use crate::store::audit::Actor;
use crate::store::{resources, with_timeout};

/// Looks at once, by the timer or by one apply.
pub const MAX_FETCHES: usize = 16;
const TICK: Duration = Duration::from_secs(1);
/// A server whose look failed gets the next one this soon, at the latest.
const RETRY_SECONDS: u32 = 30;

impl Admin {
    pub async fn refresh_servers(self: Arc<Self>) {
        let mut looks = JoinSet::new();
        loop {
            tokio::select! {
                () = tokio::time::sleep(TICK) => {}
                Some(_) = looks.join_next() => {}
            }
            for id in with_timeout(checks::claim_due(
                &self.store().pool,
                MAX_FETCHES - looks.len(),
            ))
            .await
            .unwrap_or_default()
            {
                let admin = Arc::clone(&self);
                looks.spawn(async move {
                    if let Err(error) = admin.refresh_server(id).await {
                        tracing::warn!(%error, %id, "cannot store what an MCP server lists");
                    }
                });
            }
        }
    }

    /// Gives what changed for agents, and warnings. A server that fails is a warning, and keeps its tools.
    pub(in crate::admin) async fn refresh_server(
        &self,
        id: Uuid,
    ) -> Result<(ToolChanges, Vec<String>), ApiError> {
        let pool = &self.store().pool;
        let Some(row) = resources::by_id(pool, id).await? else {
            return Ok(Default::default());
        };
        let stored = StoredServer::read(&row, &self.store().cipher)?;
        let (url, interval) = (stored.config.url.clone(), stored.config.refresh_seconds);
        let stored = if stored.state.oauth.is_none() {
            self.discover(stored).await?
        } else {
            Ok(stored)
        };
        let listing = match stored {
            Ok(stored) => {
                let account = self
                    .parts
                    .server_account(&stored, &mut *pool.acquire().await?)
                    .await?;
                McpClient::new(&stored, account, &self.parts.mcp_sessions)?
                    .list(&self.client)
                    .await
            }
            Err(failure) => Err(failure),
        };
        let listing = match listing {
            Ok(listing) => listing,
            Err(failure) => {
                checks::record(pool, id, Err(&failure), interval.min(RETRY_SECONDS)).await?;
                return Ok((
                    ToolChanges::default(),
                    vec![format!("cannot list its tools: {}", failure.message)],
                ));
            }
        };
        let take_in = |server: &mut ServerData| {
            if server.stored.config.url == url {
                let is_pinned = server.stored.config.pinning;
                let (accepted, waiting) = Accepted::after(
                    server.accepted.as_ref(),
                    listing.definitions.clone(),
                    is_pinned,
                );
                (server.accepted, server.waiting) = (Some(accepted), waiting);
            }
            Ok(())
        };
        let (
            ServerData {
                stored, waiting, ..
            },
            tools,
        ) = self.revise(Actor::Gateway, id, take_in).await?;
        checks::record(pool, id, Ok(&listing.protocol_version), interval).await?;
        let counts = [
            (
                listing.unreadable,
                "of its tools have no name, repeat one or nest too deeply, and are left out",
            ),
            (
                waiting.len(),
                "of its tools are new or changed, and wait to be accepted",
            ),
        ];
        let counts = counts
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{count} {what}"));
        Ok((
            tools,
            stored.state.warnings.into_iter().chain(counts).collect(),
        ))
    }

    /// Finds and stores the issuer of a server that needs one. The inner error is the server's or the issuer's.
    pub(in crate::admin) async fn discover(
        &self,
        old: StoredServer,
    ) -> Result<Result<StoredServer, Failure>, ApiError> {
        let Some(oauth) = old.to_discover() else {
            return Ok(Ok(old));
        };
        let challenge = match McpClient::challenge(&old, &self.client).await {
            Ok(challenge) => challenge,
            Err(failure) => return Ok(Err(failure)),
        };
        let mut secret = old.config.source.secrets.registered.clone();
        let found = self
            .parts
            .token_store
            .discover(
                &old.config.url.url,
                &challenge,
                oauth,
                old.state.oauth.as_ref(),
                &mut secret,
            )
            .await;
        let found = match found {
            Ok(found) => found,
            Err(why) => return Ok(Err(Failure::new(FailureCode::NotConnected, why))),
        };
        let keep = |ServerData { stored, .. }: &mut ServerData| {
            if (&stored.config, &stored.state.oauth) == (&old.config, &old.state.oauth) {
                (stored.state.oauth, stored.config.source.secrets.registered) =
                    (Some(found.clone()), secret.clone());
            }
            Ok(())
        };
        Ok(Ok(self
            .revise(Actor::Gateway, old.id, keep)
            .await?
            .0
            .stored))
    }

    /// The next look then finds the issuer anew, and registers again.
    pub(in crate::admin) async fn forget_issuer(&self, id: Uuid) -> Result<(), ApiError> {
        let forget = |ServerData { stored, .. }: &mut ServerData| {
            (stored.state.oauth, stored.config.source.secrets.registered) = (None, None);
            Ok(())
        };
        self.revise(Actor::Gateway, id, forget).await.map(drop)
    }
}
