//! What the last applied file said of each resource, as a digest of each field.

use std::collections::{BTreeMap, HashMap};

use serde_json::json;
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use super::resources::Kind;
use super::{Cipher, StoreError};

/// By the field's path in its resource.
pub type Digests = BTreeMap<String, String>;

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Baseline {
    pub fields: Digests,
    pub secrets: Digests,
}

/// `workspace` is `None` for a data API, and a workspace's own id for its settings.
pub fn id_of(workspace: Option<Uuid>, kind: Kind, slug: &str) -> Uuid {
    Uuid::new_v5(
        &workspace.unwrap_or_default(),
        format!("{}.{slug}", kind.section()).as_bytes(),
    )
}

/// A workspace's, or with none those of the data APIs.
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
    let read = |(id, fields, secrets): (Uuid, String, Option<Vec<u8>>)| {
        let secrets = secrets
            .map(|sealed| cipher.open(id, &sealed))
            .transpose()?
            .unwrap_or_default();
        Ok((
            id,
            Baseline {
                fields: serde_json::from_str(&fields)?,
                secrets,
            },
        ))
    };
    rows.into_iter().map(read).collect()
}

/// Each is after its id and its workspace.
pub async fn put(
    db: &mut PgConnection,
    cipher: &Cipher,
    baselines: &[(Uuid, Option<Uuid>, &Baseline)],
) -> sqlx::Result<()> {
    for chunk in baselines.chunks(1_000) {
        let seal =
            |id: Uuid, secrets: &Digests| (!secrets.is_empty()).then(|| cipher.seal(id, secrets));
        sqlx::query(
            "INSERT INTO baselines (id, workspace_id, fields, secrets) SELECT * FROM unnest($1, $2, $3, $4)
            ON CONFLICT (id) DO UPDATE SET fields = excluded.fields, secrets = excluded.secrets",
        )
        .bind(Vec::from_iter(chunk.iter().map(|(id, ..)| *id)))
        .bind(Vec::from_iter(chunk.iter().map(|(_, workspace, _)| *workspace)))
        .bind(Vec::from_iter(chunk.iter().map(|(.., baseline)| json!(baseline.fields).to_string())))
        .bind(Vec::from_iter(chunk.iter().map(|(id, _, baseline)| seal(*id, &baseline.secrets))))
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

/// Notes that the files which name `slug` are now applied to `workspace`, and forgets any earlier one of that name.
pub async fn claim_slug(db: &mut PgConnection, workspace: Uuid, slug: &str) -> sqlx::Result<()> {
    if let Some(earlier) = workspace_named(&mut *db, slug)
        .await?
        .filter(|earlier| *earlier != workspace)
    {
        forget_workspace(db, earlier).await?;
    }
    let claim = sqlx::query("UPDATE baselines SET workspace_slug = $2 WHERE id = $1");
    claim
        .bind(id_of(Some(workspace), Kind::Workspace, slug))
        .bind(slug)
        .execute(db)
        .await
        .map(drop)
}

/// The workspace to which a file that names `slug` was last applied. It may have been erased since.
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
        .await
        .map(drop)
}
