//! Baselines: each resource as the last applied config file had it, stored as a digest of each
//! field.

use std::collections::{BTreeMap, HashMap};

use serde_json::json;
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use super::resources::Kind;
use super::{Cipher, StoreError};

/// Keyed by the field's path in its resource.
pub type Digests = BTreeMap<String, String>;

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Baseline {
    pub fields: Digests,
    pub secrets: Digests,
}

/// The id of a resource's baseline. `workspace` is `None` for a data API. For a workspace's own
/// settings, it is that workspace's id.
pub fn id_of(workspace: Option<Uuid>, kind: Kind, slug: &str) -> Uuid {
    Uuid::new_v5(
        &workspace.unwrap_or_default(),
        format!("{}.{slug}", kind.section()).as_bytes(),
    )
}

/// Loads the baselines of `workspace`, or those of the data APIs if it is `None`.
pub async fn load(
    db: impl PgExecutor<'_>,
    cipher: &Cipher,
    workspace: Option<Uuid>,
) -> Result<HashMap<Uuid, Baseline>, StoreError> {
    let query = sqlx::query_as(
        "SELECT id, fields, secrets FROM baselines WHERE workspace_id = $1 OR ($1 IS NULL AND workspace_id IS NULL)",
    );
    let rows: Vec<(Uuid, String, Option<Vec<u8>>)> = query
        .bind(workspace)
        .persistent(false)
        .fetch_all(db)
        .await?;
    let mut baselines = HashMap::new();
    for (id, fields, sealed_secrets) in rows {
        let secrets = match sealed_secrets {
            Some(sealed) => cipher.open(id, &sealed)?,
            None => Digests::new(),
        };
        let fields = serde_json::from_str(&fields)?;
        baselines.insert(id, Baseline { fields, secrets });
    }
    Ok(baselines)
}

/// Upserts baselines, each given as `(id, workspace, baseline)`.
pub async fn put(
    db: &mut PgConnection,
    cipher: &Cipher,
    baselines: &[(Uuid, Option<Uuid>, &Baseline)],
) -> sqlx::Result<()> {
    for chunk in baselines.chunks(1_000) {
        let mut ids = Vec::with_capacity(chunk.len());
        let mut workspaces = Vec::with_capacity(chunk.len());
        let mut fields = Vec::with_capacity(chunk.len());
        let mut secrets = Vec::with_capacity(chunk.len());
        for &(id, workspace, baseline) in chunk {
            ids.push(id);
            workspaces.push(workspace);
            fields.push(json!(baseline.fields).to_string());
            if baseline.secrets.is_empty() {
                secrets.push(None);
            } else {
                secrets.push(Some(cipher.seal(id, &baseline.secrets)));
            }
        }
        sqlx::query(
            "INSERT INTO baselines (id, workspace_id, fields, secrets) SELECT * FROM unnest($1, $2, $3, $4)
            ON CONFLICT (id) DO UPDATE SET fields = excluded.fields, secrets = excluded.secrets",
        )
        .bind(ids)
        .bind(workspaces)
        .bind(fields)
        .bind(secrets)
        .execute(&mut *db)
        .await?;
    }
    Ok(())
}

pub async fn forget(db: &mut PgConnection, ids: &[Uuid]) -> sqlx::Result<()> {
    if !ids.is_empty() {
        sqlx::query("DELETE FROM baselines WHERE id = ANY($1)")
            .bind(ids)
            .execute(db)
            .await?;
    }
    Ok(())
}

/// Records that config files which name `slug` now apply to `workspace`. If they applied to another
/// workspace before, that workspace's baselines are deleted.
pub async fn claim_slug(db: &mut PgConnection, workspace: Uuid, slug: &str) -> sqlx::Result<()> {
    let previous = workspace_named(&mut *db, slug).await?;
    if let Some(previous) = previous
        && previous != workspace
    {
        forget_workspace(db, previous).await?;
    }
    let claim = sqlx::query("UPDATE baselines SET workspace_slug = $2 WHERE id = $1");
    claim
        .bind(id_of(Some(workspace), Kind::Workspace, slug))
        .bind(slug)
        .execute(db)
        .await?;
    Ok(())
}

/// The workspace to which a file that names `slug` was last applied. The workspace may have been
/// purged since.
pub async fn workspace_named(db: impl PgExecutor<'_>, slug: &str) -> sqlx::Result<Option<Uuid>> {
    sqlx::query_scalar("SELECT workspace_id FROM baselines WHERE workspace_slug = $1")
        .bind(slug)
        .fetch_optional(db)
        .await
}

pub async fn forget_workspace(db: &mut PgConnection, workspace: Uuid) -> sqlx::Result<()> {
    sqlx::query("DELETE FROM baselines WHERE workspace_id = $1")
        .bind(workspace)
        .execute(db)
        .await?;
    Ok(())
}
