//! Lists remote servers' tools: when one is saved or connected, on request, and as a periodic health check.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;
use uuid::Uuid;

use super::{ServerData, server_change};
use crate::admin::Admin;
use crate::admin::apply::{Report, ToolChanges, agents_that_can_use};
use crate::admin::server_checks::{self, MAX_FETCHES};
use crate::config::McpServer;
use crate::http::{ApiError, boxed, offload};
use crate::mcp::{Failure, FailureCode};
use crate::providers::remote::{Listing, McpClient, StoredServer};
use crate::sandbox::Home;
use crate::store::audit::Actor;
use crate::store::resources::{self, Collection, Resource};
use crate::store::{StoreError, with_timeout};
use crate::upstream::oauth::Discovery;

const MAX_CHECKS_PER_WORKSPACE: usize = 4;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A server that keeps announcing changes is listed at most this often.
const NOTICE_INTERVAL: Duration = Duration::from_millis(200);
const ACCOUNT_SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const HOME_SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// A server whose check failed gets the next one this soon, at the latest.
const RETRY_SECONDS: u32 = 30;

pub enum CheckError {
    /// The server or its issuer failed.
    Server(Failure),
    Internal(ApiError),
}

impl From<ApiError> for CheckError {
    fn from(error: ApiError) -> Self {
        Self::Internal(error)
    }
}

impl From<StoreError> for CheckError {
    fn from(error: StoreError) -> Self {
        Self::Internal(error.into())
    }
}

impl Admin {
    pub async fn refresh_servers(self: Arc<Self>) {
        let mut running = JoinSet::new();
        // The server and the workspace of each running check.
        let mut checked = HashMap::new();
        let mut poll = tokio::time::interval(POLL_INTERVAL);
        let mut notices = tokio::time::interval(NOTICE_INTERVAL);
        poll.set_missed_tick_behavior(MissedTickBehavior::Delay);
        notices.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut homes_sweep = tokio::time::interval(HOME_SWEEP_INTERVAL);
        let mut accounts_sweep = tokio::time::interval(ACCOUNT_SWEEP_INTERVAL);
        let sessions = &self.registries.mcp_sessions;
        loop {
            let mut changed = Vec::new();
            tokio::select! {
                _ = poll.tick() => {}
                _ = notices.tick() => {
                    let servers = Vec::from_iter(checked.values().map(|(server, _)| *server));
                    changed = sessions.changed(&servers);
                    if changed.is_empty() {
                        continue;
                    }
                }
                _ = homes_sweep.tick() => self.erase_unused_homes().await,
                _ = accounts_sweep.tick() => self.registries.server_accounts.drop_outdated(),
                Some(ended) = running.join_next_with_id() => {
                    checked.remove(&ended.map_or_else(|error| error.id(), |(task, ())| task));
                }
            }
            let busy = Vec::from_iter(checked.values().map(|(_, workspace)| *workspace));
            let claim = server_checks::claim_due(
                &self.store().pool,
                &changed,
                &busy,
                MAX_FETCHES,
                MAX_CHECKS_PER_WORKSPACE,
            );
            for (id, workspace) in with_timeout(claim).await.unwrap_or_default() {
                sessions.clear_changed(id);
                let admin = Arc::clone(&self);
                let task = running.spawn(boxed(async move {
                    if let Err(error) = offload::blocking(admin.check_server(id)).await {
                        tracing::warn!(%error, %id, "cannot store what an MCP server lists");
                    }
                }));
                checked.insert(task.id(), (id, workspace));
            }
        }
    }

    /// A process that works and has stopped is not started for this. It is listed at its next start.
    async fn check_server(&self, id: Uuid) -> Result<(), ApiError> {
        let pool = &self.store().pool;
        if !self.registries.mcp_sessions.has_session(id)
            && let Some(row) = resources::by_id(pool, id).await?
            && let config @ McpServer { url: None, .. } = row.body()?
            && !config.source.auth.is_per_user()
            && server_checks::skip_if_healthy(pool, id, config.refresh_seconds).await?
        {
            return Ok(());
        }
        self.refresh_server(id).await.map(drop)
    }

    /// Those of servers that have been purged, and of accounts that have been removed.
    async fn erase_unused_homes(&self) {
        let launcher = self.registries.mcp_sessions.launcher();
        let homes = launcher.homes();
        if homes.is_empty() {
            return;
        }
        let select = sqlx::query_scalar(
            "SELECT id FROM unnest($1) id EXCEPT SELECT id FROM all_resources WHERE id = ANY($1)
            EXCEPT SELECT id FROM user_accounts WHERE id = ANY($1)",
        );
        for id in with_timeout(select.bind(homes).fetch_all(&self.store().pool))
            .await
            .unwrap_or_default()
        {
            if let Err(error) = launcher.erase(Home(id)).await {
                tracing::warn!(%error, %id, "cannot erase the home of a server that is gone");
            }
        }
    }

    /// Returns what changed for agents, and warnings. A server that fails is a warning, and keeps its tools.
    pub(in crate::admin) async fn refresh_server(
        &self,
        id: Uuid,
    ) -> Result<(ToolChanges, Vec<String>), ApiError> {
        let pool = &self.store().pool;
        let Some(row) = resources::by_id(pool, id).await? else {
            return Ok(Default::default());
        };
        let stored = StoredServer::read(&row, &self.store().cipher)?;
        let listed = stored.config.clone();
        let interval = stored.config.refresh_seconds;
        let outcome = self.list_server(stored).await;
        let stderr = self.registries.mcp_sessions.stderr(id);
        let listing = match outcome {
            Ok(listing) => listing,
            Err(CheckError::Internal(error)) => return Err(error),
            Err(CheckError::Server(failure)) => {
                server_checks::record(pool, id, Err(&failure), stderr, interval.min(RETRY_SECONDS))
                    .await?;
                let warning = format!("cannot list its tools: {}", failure.message);
                return Ok((ToolChanges::default(), vec![warning]));
            }
        };
        let store_listing = |server: &mut ServerData| {
            // If its URL or command was edited meanwhile, these tools are another server's.
            if server.stored.config.is_same_server(&listed) {
                server.take_in(&listing);
            }
            Ok(())
        };
        let (server, tools) = self
            .update_server(Actor::Gateway, id, store_listing)
            .await?;
        server_checks::record(pool, id, Ok(&listing.protocol_version), stderr, interval).await?;

        let mut warnings = server.stored.state.warnings;
        let duplicates = self
            .duplicate_tools(&mut *pool.acquire().await?, row.owner().0)
            .await?;
        warnings.extend(
            duplicates
                .iter()
                .map(|duplicate| format!("{duplicate}. Until then neither is served")),
        );
        for (kind, failure) in &listing.failed {
            warnings.push(format!(
                "cannot list its {}: {}",
                kind.key(),
                failure.message
            ));
        }
        if listing.unreadable > 0 {
            warnings.push(format!(
                "{} of its tools have no name, repeat one or nest too deeply, and are left out",
                listing.unreadable
            ));
        }
        if !server.waiting.is_empty() {
            warnings.push(format!(
                "{} of its tools are new or changed, and wait to be accepted",
                server.waiting.len()
            ));
        }
        Ok((tools, warnings))
    }

    /// What listing a server's tools again would change for agents.
    pub(in crate::admin) async fn preview_refresh(
        &self,
        workspace: Option<&Resource>,
        row: &Resource,
    ) -> Result<Report, ApiError> {
        let (row, old) = self.load_server(row.id).await?;
        let mut report = Report::of_dry_run();
        let listing = match self.list_server(old.stored.clone()).await {
            Ok(listing) => listing,
            Err(CheckError::Internal(error)) => return Err(error),
            Err(CheckError::Server(failure)) => {
                report
                    .warnings
                    .push(format!("cannot list its tools: {}", failure.message));
                return Ok(report);
            }
        };
        let mut new = old.clone();
        new.take_in(&listing);
        let mut tools = new.draft(old, row.revision).tools;
        let collection = Collection {
            workspace: row.workspace_id,
            kind: row.kind,
        };
        let db = &mut *self.store().pool.acquire().await?;
        tools.find_losses(agents_that_can_use(db, collection, &row.slug).await?);
        report.changes.extend(server_change(workspace, &row, tools));
        Ok(report)
    }

    /// Whether the server lists its tools now. Those are not stored.
    pub(in crate::admin) async fn try_listing(&self, row: &Resource) -> Result<(), String> {
        let stored =
            StoredServer::read(row, &self.store().cipher).map_err(|error| error.to_string())?;
        match self.list_server(stored).await {
            Ok(_) => Ok(()),
            Err(CheckError::Server(failure)) => Err(failure.message),
            Err(CheckError::Internal(error)) => Err(error.to_string()),
        }
    }

    async fn list_server(&self, mut stored: StoredServer) -> Result<Listing, CheckError> {
        if stored.state.oauth.is_none()
            && let Some(discovery) = self.discover(&stored, &[]).await?
        {
            stored = self.store_discovery(&stored, discovery).await?;
        }
        let mut db = self.store().pool.acquire().await.map_err(ApiError::from)?;
        let auth = self.registries.server_auth(&stored, &mut db).await?;
        drop(db);
        let mcp_client = McpClient::for_listing(&stored, auth, &self.registries.mcp_sessions)?;
        mcp_client
            .list(&self.client)
            .await
            .map_err(CheckError::Server)
    }

    /// Finds the issuer of a server that needs one.
    pub(in crate::admin) async fn discover(
        &self,
        stored: &StoredServer,
        wanted_scopes: &[String],
    ) -> Result<Option<Discovery>, CheckError> {
        let Some((oauth, url)) = stored.to_discover().zip(stored.config.url.as_ref()) else {
            return Ok(None);
        };
        let challenge = McpClient::challenge(stored, &self.client, &self.registries.mcp_sessions)
            .await
            .map_err(CheckError::Server)?;
        let previous = stored.discovery();
        let token_store = &self.registries.token_store;
        let discovery = token_store.discover(
            stored.id,
            &url.url,
            &challenge,
            oauth,
            previous.as_ref(),
            wanted_scopes,
        );
        let discovery = discovery.await.map_err(|reason| {
            CheckError::Server(Failure::new(FailureCode::NotConnected, reason))
        })?;
        Ok(Some(discovery))
    }

    /// Stores nothing if the server is no longer as `old` has it.
    pub(in crate::admin) async fn store_discovery(
        &self,
        old: &StoredServer,
        discovery: Discovery,
    ) -> Result<StoredServer, ApiError> {
        let store = |ServerData { stored, .. }: &mut ServerData| {
            if stored.config == old.config && stored.state.oauth == old.state.oauth {
                stored.set_discovery(Some(discovery.clone()));
            }
            Ok(())
        };
        let (server, _) = self.update_server(Actor::Gateway, old.id, store).await?;
        Ok(server.stored)
    }

    /// The next check then finds the issuer anew, and registers again.
    pub(in crate::admin) async fn forget_issuer(&self, id: Uuid) -> Result<(), ApiError> {
        let forget = |ServerData { stored, .. }: &mut ServerData| {
            stored.set_discovery(None);
            Ok(())
        };
        self.update_server(Actor::Gateway, id, forget).await?;
        Ok(())
    }
}
