//! Remote MCP servers in the control plane: their health, and reviewing what they have changed.

pub(super) mod checks;
mod refresh;

use std::collections::HashMap;

use serde_json::{Value, json};
use uuid::Uuid;

pub(super) use refresh::MAX_FETCHES;

use super::apply::{ATTEMPTS, Draft, Previous, ToolChanges};
use super::{Admin, Caller, Query};
use crate::config::Event;
use crate::http::{ApiError, read_fields};
use crate::json::truncate;
use crate::providers::remote::{Accepted, Definitions, ServerState, StoredServer, change_id};
use crate::store::ConfigTransaction;
use crate::store::audit::Actor;
use crate::store::outbox::{self, OutboxEvent};
use crate::store::resources::{self, Collection, Kind, Resource};
use crate::usage::source_health;

/// All of a server that changes with no edit of its config.
#[derive(Clone, PartialEq)]
struct ServerData {
    stored: StoredServer,
    accepted: Option<Accepted>,
    waiting: Definitions,
}

impl Admin {
    /// Its row and the rest, from one database snapshot.
    async fn standing(&self, id: Uuid) -> Result<(Resource, ServerData), ApiError> {
        let db = &mut *self.store().read_only().await?;
        let row = resources::by_id(&mut *db, id)
            .await?
            .ok_or_else(|| ApiError::not_found("the server has been deleted"))?;
        let stored = StoredServer::read(&row, &self.store().cipher)?;
        let (accepted, waiting) = (
            stored.load_accepted(&mut *db).await?,
            checks::waiting(db, id).await?,
        );
        Ok((
            row,
            ServerData {
                stored,
                accepted,
                waiting,
            },
        ))
    }

    /// Stores what `change` makes of a server, and waits until it is served. It is run again if an edit gets in between.
    async fn revise(
        &self,
        actor: Actor,
        id: Uuid,
        change: impl Fn(&mut ServerData) -> Result<(), ApiError>,
    ) -> Result<(ServerData, ToolChanges), ApiError> {
        for _ in 0..ATTEMPTS {
            let (row, old) = self.standing(id).await?;
            let mut new = old.clone();
            change(&mut new)?;
            if new == old {
                return Ok((new, ToolChanges::default()));
            }
            let earlier = Previous {
                stored: old.stored,
                revision: row.revision,
            };
            let draft = tokio::task::block_in_place(|| {
                Draft::of_server(
                    Some(&earlier),
                    old.accepted.as_ref(),
                    &mut new.stored,
                    new.accepted.as_ref(),
                )
            });
            let mut edit = ConfigTransaction::begin(self.store(), actor).await?;
            if !draft.follows(resources::by_id(edit.db(), id).await?.as_ref()) {
                continue;
            }
            let collection = Collection {
                workspace: row.workspace_id,
                kind: Kind::McpServer,
            };
            draft
                .write(&mut edit, &self.store().cipher, collection, &row.slug)
                .await?;
            checks::set_waiting(edit.db(), id, &new.waiting).await?;
            if let (Actor::Gateway, Some(workspace)) = (actor, row.workspace_id)
                && old.accepted.is_some()
                && let Some(notice) = news(
                    workspace,
                    &row.slug,
                    &old.waiting,
                    &new.waiting,
                    &draft.tools,
                )
            {
                outbox::publish(edit.db(), &notice, None).await?;
            }
            // The row's revision guards what waits, too.
            edit.touch(id).await?;
            self.wait_published(edit.commit().await?).await?;
            return Ok((new, draft.tools));
        }
        Err(ApiError::conflict(
            "others keep editing the same server; try again",
        ))
    }

    pub(super) async fn add_health(
        &self,
        row: &Resource,
        view: &mut Value,
    ) -> Result<(), ApiError> {
        if row.kind == Kind::Connection {
            view["health"] = source_health::of(&self.store().pool, row.id).await?;
        }
        if row.kind == Kind::McpServer
            && let Some(mut health) = checks::health(&self.store().pool, row.id).await?
        {
            // Calls notice an outage before the next look does.
            self.parts
                .mcp_sessions
                .last_error(row.id)
                .iter()
                .for_each(|last_error| health.note(last_error));
            let ServerState {
                tools, warnings, ..
            } = row.state()?;
            view["health"] = json!(health);
            (view["health"]["tools"], view["health"]["warnings"]) = (tools.into(), warnings.into());
        }
        Ok(())
    }

    pub(super) async fn server_changes(
        &self,
        row: &Resource,
        query: &Query,
    ) -> Result<Value, ApiError> {
        let (
            page,
            (
                _,
                ServerData {
                    accepted, waiting, ..
                },
            ),
        ) = (query.page::<String>()?, self.standing(row.id).await?);
        let accepted = accepted.unwrap_or_default();
        let later = waiting
            .iter()
            .filter(|(name, _)| Some(*name) > page.after.as_ref())
            .take(page.wanted() as usize);
        let items = later
            .map(|(name, definition)| accepted.describe(name, definition))
            .collect();
        Ok(page.answer(items, |item: &Value| {
            item["tool"].as_str().unwrap_or_default().to_owned()
        }))
    }

    pub(super) async fn accept_changes(
        &self,
        caller: &Caller,
        row: &Resource,
        body: &Value,
    ) -> Result<Value, ApiError> {
        let chosen = read_fields(body, |fields| {
            match (fields.optional::<Vec<String>>("changes"), fields.or_default("all")) {
                (ids @ Some(_), false) | (ids @ None, true) => Some(ids),
                _ => fields.fail("give either `changes`, the ids of those that you have reviewed, or `all: true`"),
            }
        })?;
        let (standing, tools) = self
            .revise(caller.actor(), row.id, |ServerData { accepted, waiting, .. }| {
                let names: HashMap<_, _> =
                    waiting.iter().map(|(name, offered)| (change_id(name, offered), name.clone())).collect();
                let mut definitions = Definitions::new();
                for id in chosen.as_ref().map_or_else(|| Vec::from_iter(names.keys()), Vec::from_iter) {
                    let gone = || {
                        format!(
                            "the change `{}` is not waiting: it was accepted, or the server has changed it again",
                            truncate(id, 80)
                        )
                    };
                    definitions.extend(waiting.remove_entry(names.get(id).ok_or_else(|| ApiError::conflict(gone()))?));
                }
                if let Some(accepted) = accepted.as_mut().filter(|_| !definitions.is_empty()) {
                    accepted.accept(definitions);
                }
                Ok(())
            })
            .await?;
        Ok(
            json!({"id": row.id, "tools": tools, "pending_changes": standing.waiting.len(), "warnings": standing.stored.state.warnings}),
        )
    }
}

/// What a server has changed by itself: definitions that now wait, and tools that agents have already gained or lost.
fn news(
    workspace: Uuid,
    server: &str,
    old: &Definitions,
    new: &Definitions,
    served: &ToolChanges,
) -> Option<OutboxEvent> {
    const MAX_NAMED: usize = 100;
    let waiting: Vec<_> = new
        .iter()
        .filter(|(name, offered)| old.get(*name) != Some(offered))
        .map(|(name, _)| truncate(name, 128))
        .collect();
    let applied: Vec<_> = served.names().collect();
    let (held, taken) = (waiting.len(), applied.len());
    (held + taken > 0).then(|| OutboxEvent {
        workspace,
        event: Event::ToolsChanged,
        summary: format!("The MCP server {server} has changed its tools: {held} wait to be accepted, and {taken} took effect."),
        data: json!({"mcp_server": server, "waiting": waiting[..held.min(MAX_NAMED)], "applied": applied[..taken.min(MAX_NAMED)]}),
    })
}
