//! How built-in tools look up resources: always inside the calling agent's workspace.

use serde_json::{Value, json};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::config;
use crate::json::truncate;
use crate::mcp::Failure;
use crate::store::resources::{Collection, Kind, Resource};
use crate::tool::{self, Agent, Invocation};

/// By slug or id. The failure lists what there is, so that a model can correct itself.
pub async fn find(
    db: &mut PgConnection,
    caller: &Agent,
    kind: Kind,
    name: &str,
) -> Result<Resource, Failure> {
    let collection = Collection::of(caller.workspace.0, kind);
    if let Some(row) = collection.find(&mut *db, name.trim()).await? {
        return Ok(row);
    }
    let known: Vec<_> = collection
        .page(db, "", Some(50))
        .await?
        .into_iter()
        .map(|row| row.slug)
        .collect();
    let known = if known.is_empty() {
        "it has none".to_owned()
    } else {
        format!("it has {}", known.join(", "))
    };
    let section = kind.section().replace('_', " ");
    Err(Failure::not_found(format!(
        "there is no `{}` among the workspace's {section}; {known}",
        truncate(name, 80)
    )))
}

/// The id of the agent that an optional argument names.
pub async fn agent_id(
    db: &mut PgConnection,
    caller: &Agent,
    name: Option<&str>,
) -> Result<Option<Uuid>, Failure> {
    let Some(name) = name.filter(|name| !name.is_empty()) else {
        return Ok(None);
    };
    Ok(Some(find(db, caller, Kind::Agent, name).await?.id))
}

pub async fn list_agents(
    invocation: Invocation<'_>,
    limit: Option<u16>,
    cursor: Option<&str>,
) -> Result<Value, Failure> {
    let (page, mut db) = (
        tool::page::<String>(limit, cursor)?,
        invocation.services.db.acquire().await?,
    );
    let agents = Collection::of(invocation.agent.workspace.0, Kind::Agent);
    let mut items = Vec::new();
    for row in agents
        .page(
            &mut *db,
            page.after.as_deref().unwrap_or_default(),
            Some(page.wanted()),
        )
        .await?
    {
        let config::Agent {
            enabled,
            record_payloads,
            ..
        } = row.body()?;
        items.push(json!({"agent": row.slug, "id": row.id, "enabled": enabled, "record_payloads": record_payloads}));
    }
    Ok(page.answer(items, |item: &Value| {
        item["agent"].as_str().unwrap_or_default().to_owned()
    }))
}
