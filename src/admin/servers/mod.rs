//! Remote MCP servers in the control plane: their health, and reviewing what they have changed.

mod refresh;

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;
use uuid::Uuid;

pub(super) use refresh::CheckError;

use super::apply::{ATTEMPTS, Change, Draft, Previous, ToolChanges};
use super::route::FromFields;
use super::server_checks::{self, ServerHealth};
use super::{Admin, Caller, Query};
use crate::config::{Event, Fields};
use crate::http::{ApiError, Page};
use crate::json::truncate;
use crate::providers::remote::{
    Accepted, Definitions, Listing, PendingChange, ServerState, StoredServer, change_id,
};
use crate::store::ConfigTransaction;
use crate::store::audit::Actor;
use crate::store::outbox::{self, OutboxEvent};
use crate::store::resources::{self, Collection, Kind, Resource};
use crate::usage::source_health;

#[derive(JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct AcceptChanges {
    /// The ids of the changes that were reviewed.
    changes: Option<Vec<String>>,
    /// In place of `changes`.
    #[schemars(default)]
    all: bool,
    /// The `version` of the list of changes. Nothing is accepted if the list is no longer that one.
    version: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct ChangePage {
    #[serde(flatten)]
    page: Page<PendingChange>,
    /// Identifies all the changes that wait, on every page.
    version: String,
}

impl FromFields for AcceptChanges {
    fn from_fields(fields: &mut Fields<'_>) -> Option<Self> {
        let changes: Option<Vec<String>> = fields.optional("changes");
        let all = fields.or_default("all");
        let version = fields.optional("version");
        if changes.is_some() == all {
            return fields.fail(
                "give either `changes`, the ids of those that you have reviewed, or `all: true`",
            );
        }
        Some(Self {
            changes,
            all,
            version,
        })
    }
}

#[derive(Serialize, JsonSchema)]
pub struct AcceptedChanges {
    id: Uuid,
    tools: ToolChanges,
    /// How many changes still wait.
    pending_changes: usize,
    warnings: Vec<String>,
}

/// All of a server that changes with no edit of its config.
#[derive(Clone, PartialEq)]
struct ServerData {
    stored: StoredServer,
    accepted: Option<Accepted>,
    waiting: Definitions,
}

impl ServerData {
    /// Takes in what the server has listed.
    fn take_in(&mut self, listing: &Listing) {
        let served = self.accepted.iter().flat_map(Accepted::served);
        let offered = listing.offered(served.chain(&self.waiting));
        let (mut accepted, waiting) =
            Accepted::after(self.accepted.as_ref(), offered, self.stored.config.pinning);
        accepted.has_tasks = listing.has_tasks;
        self.accepted = Some(accepted);
        self.waiting = waiting;
    }

    /// The row that replaces `old`, which was read at `revision`.
    fn draft(&mut self, old: Self, revision: i64) -> Draft {
        let previous = Previous {
            stored: old.stored,
            revision,
        };
        tokio::task::block_in_place(|| {
            Draft::of_server(
                Some(&previous),
                old.accepted.as_ref(),
                &mut self.stored,
                self.accepted.as_ref(),
            )
        })
    }

    fn waiting_version(&self) -> String {
        change_id("", &json!(self.waiting))
    }

    fn accept(&mut self, request: &AcceptChanges) -> Result<(), ApiError> {
        if let Some(version) = &request.version
            && *version != self.waiting_version()
        {
            return Err(ApiError::conflict(
                "the changes that wait are no longer those that you listed; review them again",
            ));
        }
        let names_by_id: HashMap<_, _> = self
            .waiting
            .iter()
            .map(|(name, offered)| (change_id(name, offered), name.clone()))
            .collect();
        let mut definitions = Definitions::new();
        if request.all {
            definitions.append(&mut self.waiting);
        }
        for id in request.changes.iter().flatten() {
            let Some(name) = names_by_id.get(id) else {
                return Err(ApiError::conflict(format!(
                    "the change `{}` is not waiting: it was accepted, or the server has changed it again",
                    truncate(id, 80)
                )));
            };
            definitions.extend(self.waiting.remove_entry(name));
        }
        if let Some(accepted) = &mut self.accepted
            && !definitions.is_empty()
        {
            accepted.accept(definitions);
        }
        Ok(())
    }
}

impl Admin {
    /// Its row and the rest, from one database snapshot.
    async fn load_server(&self, id: Uuid) -> Result<(Resource, ServerData), ApiError> {
        let db = &mut *self.store().read_only().await?;
        let row = resources::by_id(&mut *db, id)
            .await?
            .ok_or_else(|| ApiError::not_found("the server has been deleted"))?;
        let stored = StoredServer::read(&row, &self.store().cipher)?;
        let server = ServerData {
            accepted: stored.load_accepted(&mut *db).await?,
            waiting: server_checks::waiting(db, id).await?,
            stored,
        };
        Ok((row, server))
    }

    /// Stores what `change` makes of a server, and waits until it is served. It is run again if an edit gets in between.
    async fn update_server(
        &self,
        actor: Actor,
        id: Uuid,
        change: impl Fn(&mut ServerData) -> Result<(), ApiError>,
    ) -> Result<(ServerData, ToolChanges), ApiError> {
        for _ in 0..ATTEMPTS {
            let (row, mut old) = self.load_server(id).await?;
            let mut new = old.clone();
            change(&mut new)?;
            if new == old {
                return Ok((new, ToolChanges::default()));
            }
            let is_servers_own_change = matches!(actor, Actor::Gateway) && old.accepted.is_some();
            let old_waiting = std::mem::take(&mut old.waiting);
            let draft = new.draft(old, row.revision);
            let mut edit = ConfigTransaction::begin(self.store(), actor, row.owner()).await?;
            let current = resources::by_id(edit.db(), id).await?;
            if !draft.follows(current.as_ref()) {
                continue;
            }
            let collection = Collection {
                workspace: row.workspace_id,
                kind: Kind::McpServer,
            };
            draft
                .write(&mut edit, &self.store().cipher, collection, &row.slug)
                .await?;
            server_checks::set_waiting(edit.db(), id, &new.waiting).await?;
            if is_servers_own_change
                && let Some(event) = changed_event(&row, &old_waiting, &new.waiting, &draft.tools)
            {
                outbox::publish(edit.db(), &event, None).await?;
            }
            // The row's revision also guards the definitions that wait.
            edit.touch(id).await?;
            self.wait_published(edit.commit().await?).await?;
            return Ok((new, draft.tools));
        }
        Err(ApiError::conflict(
            "others keep editing the same server; try again",
        ))
    }

    pub(super) async fn server_health(
        &self,
        row: &Resource,
    ) -> Result<Option<ServerHealth>, ApiError> {
        let Some(mut health) = server_checks::health(&self.store().pool, row.id).await? else {
            return Ok(None);
        };
        // Calls notice a refused credential or an outage before the next health check does.
        let latest = source_health::failure_since(&self.store().pool, row.id, health.checked_at);
        if let Some(failure) = latest.await? {
            health.record_failure(&failure);
        }
        if let Some(failure) = self.registries.mcp_sessions.last_error(row.id) {
            health.record_failure(&failure);
        }
        health.stderr = self
            .registries
            .mcp_sessions
            .stderr(row.id)
            .or(health.stderr);
        let state: ServerState = row.state()?;
        health.tools = state.tools;
        health.warnings = state.warnings;
        Ok(Some(health))
    }

    pub(super) async fn server_changes(
        &self,
        row: &Resource,
        query: &Query,
    ) -> Result<ChangePage, ApiError> {
        let paging = query.paging::<String>()?;
        let (_, server) = self.load_server(row.id).await?;
        let version = server.waiting_version();
        let accepted = server.accepted.unwrap_or_default();
        let search = query.search()?;
        let matching = server
            .waiting
            .iter()
            .filter(|(name, _)| search.matches(name));
        let total = matching.clone().count() as i64;
        let changes = matching
            .filter(|(name, _)| Some(*name) > paging.after.as_ref())
            .take(paging.fetch_limit() as usize)
            .map(|(name, definition)| accepted.describe(name, definition))
            .collect();
        let mut page = paging.page(changes, |change| change.tool.clone());
        page.total = query.flag("total")?.then_some(total);
        Ok(ChangePage { page, version })
    }

    pub(super) async fn accept_changes(
        &self,
        caller: &Caller,
        row: &Resource,
        request: AcceptChanges,
    ) -> Result<AcceptedChanges, ApiError> {
        let (server, tools) = self
            .update_server(caller.actor(), row.id, |server| server.accept(&request))
            .await?;
        Ok(AcceptedChanges {
            id: row.id,
            tools,
            pending_changes: server.waiting.len(),
            warnings: server.stored.state.warnings,
        })
    }
}

/// The entry in a report for a server whose tools were listed again. `None` if agents see no change.
pub(super) fn server_change(
    workspace: Option<&Resource>,
    server: &Resource,
    tools: ToolChanges,
) -> Option<Change> {
    tools.names().next()?;
    let path = format!("workspaces.{}.mcp_servers.{}", workspace?.slug, server.slug);
    Some(Change::new("update", path, Some(tools)))
}

/// What a server has changed by itself: definitions that now wait, and tools that agents have already gained or lost.
fn changed_event(
    row: &Resource,
    old: &Definitions,
    new: &Definitions,
    served: &ToolChanges,
) -> Option<OutboxEvent> {
    const MAX_NAMED: usize = 100;
    let mut waiting: Vec<_> = new
        .iter()
        .filter(|(name, offered)| old.get(*name) != Some(offered))
        .map(|(name, _)| truncate(name, 128))
        .collect();
    let mut applied: Vec<_> = served.names().collect();
    if waiting.is_empty() && applied.is_empty() {
        return None;
    }
    let server = &row.slug;
    let summary = format!(
        "The MCP server {server} has changed its tools: {} wait to be accepted, and {} took effect.",
        waiting.len(),
        applied.len()
    );
    waiting.truncate(MAX_NAMED);
    applied.truncate(MAX_NAMED);
    Some(OutboxEvent {
        workspace: row.workspace_id?,
        event: Event::ToolsChanged,
        summary,
        data: json!({"mcp_server": server, "waiting": waiting, "applied": applied}),
    })
}
