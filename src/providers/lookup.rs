//! How built-in tools look up resources: always inside the calling agent's workspace.

use serde_json::{Value, json};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::config;
use crate::json::truncate;
use crate::mcp::Failure;
use crate::store::resources::{Collection, Kind, Resource};
use crate::tool::{self, Agent, Invocation};

const MAX_SUGGESTIONS: i64 = 50;

/// Finds a resource by slug or id. The failure lists the existing slugs, so that a model can correct itself.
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
    let rows = collection.page(db, "", Some(MAX_SUGGESTIONS)).await?;
    let slugs: Vec<_> = rows.into_iter().map(|row| row.slug).collect();
    let known = if slugs.is_empty() {
        "it has none".to_owned()
    } else {
        format!("it has {}", slugs.join(", "))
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
    let agent = find(db, caller, Kind::Agent, name).await?;
    Ok(Some(agent.id))
}

pub async fn list_agents(
    invocation: Invocation<'_>,
    limit: Option<u16>,
    cursor: Option<&str>,
) -> Result<Value, Failure> {
    let paging = tool::paging::<String>(limit, cursor)?;
    let mut db = invocation.db().await?;
    let agents = Collection::of(invocation.agent.workspace.0, Kind::Agent);
    let after = paging.after.as_deref().unwrap_or_default();
    let rows = agents
        .page(&mut *db, after, Some(paging.fetch_limit()))
        .await?;
    let mut items = Vec::new();
    for row in rows {
        let config::Agent {
            enabled,
            record_payloads,
            ..
        } = row.body()?;
        items.push(json!({
            "agent": row.slug,
            "id": row.id,
            "enabled": enabled,
            "record_payloads": record_payloads,
        }));
    }
    let page = paging.page(items, |item: &Value| {
        item["agent"].as_str().unwrap_or_default().to_owned()
    });
    Ok(json!(page))
}
