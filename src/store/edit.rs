//! A transaction that changes the config. It writes the audit log itself, so no change can go unrecorded.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use serde_json::value::RawValue;
use serde_json::{Value, json};
use sqlx::{PgConnection, Postgres, Transaction};
use uuid::Uuid;

use super::audit::{self, Actor, AuditEvent};
use super::resources::{self, Kind, Resource, select};
use super::{BEGIN_WRITE, Cipher, Store, feed};
use crate::config::Digest;

/// One change to the config. Edits run one at a time across all replicas; dropping one undoes it.
pub struct ConfigTransaction {
    transaction: Transaction<'static, Postgres>,
    revision: i64,
    is_changed: bool,
    /// Specs that a changed row used, and that nothing may use any more.
    released_specs: Vec<[u8; 32]>,
    actor: Actor,
    audit_events: Vec<AuditEvent>,
    cipher: Arc<Cipher>,
}

impl ConfigTransaction {
    pub async fn begin(store: &Store, actor: Actor) -> sqlx::Result<Self> {
        let mut transaction = store.pool.begin_with(BEGIN_WRITE).await?;
        let next = sqlx::query_scalar("SELECT revision + 1 FROM config_state FOR UPDATE");
        let revision = next.fetch_one(&mut *transaction).await?;
        let cipher = Arc::clone(&store.cipher);
        Ok(Self {
            transaction,
            revision,
            is_changed: false,
            released_specs: Vec::new(),
            actor,
            audit_events: Vec::new(),
            cipher,
        })
    }

    pub fn db(&mut self) -> &mut PgConnection {
        &mut self.transaction
    }

    /// For the audit log, of what is not a row of `resources`.
    pub fn note(&mut self, deed: AuditEvent) {
        self.audit_events.push(deed);
    }

    /// The same, of something done to a resource that does not change its row.
    pub async fn note_of(
        &mut self,
        id: Uuid,
        action: &'static str,
        detail: Value,
    ) -> sqlx::Result<()> {
        let row = resources::by_id(self.db(), id).await?;
        self.audit_events.extend(row.map(|row| {
            deed(
                action,
                (row.id, row.kind, row.workspace_id, &row.slug),
                detail,
            )
        }));
        Ok(())
    }

    pub async fn put_spec(&mut self, digest: Digest, document: &str) -> sqlx::Result<()> {
        let insert = sqlx::query("INSERT INTO specs VALUES ($1, $2) ON CONFLICT DO NOTHING");
        insert
            .bind(digest.0)
            .bind(document.as_bytes())
            .execute(self.db())
            .await
            .map(drop)
    }

    pub async fn put(&mut self, resources: &[Resource]) -> sqlx::Result<()> {
        for chunk in resources.chunks(1_000) {
            let earlier: Vec<Resource> = select!("WHERE id = ANY($1)")
                .bind(column(chunk, |row| row.id))
                .fetch_all(self.db())
                .await?;
            let earlier: HashMap<_, _> = earlier.iter().map(|row| (row.id, row)).collect();
            self.released_specs
                .extend(earlier.values().filter_map(|row| row.spec_digest));
            self.audit_events.extend(chunk.iter().map(|row| {
                let which = (row.id, row.kind, row.workspace_id, &*row.slug);
                match earlier.get(&row.id) {
                    Some(old) => deed(
                        "config.update",
                        which,
                        json!({"changed": changed_keys(old, row, &self.cipher)}),
                    ),
                    None => deed("config.create", which, json!({})),
                }
            }));
            sqlx::query(
                "INSERT INTO resources (id, kind, workspace_id, slug, body, state, spec_digest, secrets, revision)
                    SELECT *, $9 FROM unnest($1, $2, $3, $4, $5::json[], $6::json[], $7, $8)
                    ON CONFLICT (id) DO UPDATE SET body = excluded.body, state = excluded.state, revision = $9,
                        spec_digest = excluded.spec_digest, secrets = excluded.secrets, updated_at = now()",
            )
            .bind(column(chunk, |row| row.id))
            .bind(column(chunk, |row| row.kind))
            .bind(column(chunk, |row| row.workspace_id))
            .bind(column(chunk, |row| row.slug.as_str()))
            .bind(column(chunk, |row| row.body.as_str()))
            .bind(column(chunk, |row| row.state.as_str()))
            .bind(column(chunk, |row| row.spec_digest))
            .bind(column(chunk, |row| row.secrets.as_deref()))
            .bind(self.revision)
            .execute(self.db())
            .await?;
            self.is_changed = true;
        }
        Ok(())
    }

    /// What holds data stops being served, and can be restored. Anything else is erased.
    pub async fn delete(&mut self, rows: &[Resource]) -> sqlx::Result<()> {
        let (restorable, others): (Vec<_>, Vec<_>) =
            rows.iter().partition(|row| row.kind.is_restorable());
        self.purge(&Vec::from_iter(others.iter().map(|row| row.id)))
            .await?;
        if restorable.is_empty() {
            return Ok(());
        }
        let hide = sqlx::query_as(
            "WITH gone AS (
                UPDATE all_resources SET deleted_at = now(), deleted_with = CASE WHEN id = ANY($1) THEN id ELSE workspace_id END
                WHERE (id = ANY($1) OR workspace_id = ANY($1)) AND deleted_at IS NULL RETURNING id, kind, workspace_id, slug),
                noted AS (INSERT INTO deleted_resources SELECT $2, id FROM gone)
            SELECT * FROM gone",
        );
        let ids = Vec::from_iter(restorable.iter().map(|row| row.id));
        let gone = hide
            .bind(ids)
            .bind(self.revision)
            .fetch_all(self.db())
            .await?;
        self.note_all("config.delete", gone);
        Ok(())
    }

    /// Erases them with their data, whether or not they were deleted before. A workspace takes its children with it.
    pub async fn purge(&mut self, ids: &[Uuid]) -> sqlx::Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        type Gone = (Uuid, Kind, Option<Uuid>, String, Option<[u8; 32]>, bool);
        let delete = sqlx::query_as(
            "WITH gone AS (DELETE FROM all_resources WHERE id = ANY($1) OR workspace_id = ANY($1)
                    RETURNING id, kind, workspace_id, slug, spec_digest, deleted_at IS NULL AS was_served),
                noted AS (INSERT INTO deleted_resources SELECT $2, id FROM gone WHERE was_served)
            SELECT * FROM gone",
        );
        let gone: Vec<Gone> = delete
            .bind(ids)
            .bind(self.revision)
            .fetch_all(self.db())
            .await?;
        for (id, kind, workspace, slug, spec, was_served) in gone {
            self.released_specs.extend(spec);
            if was_served {
                self.audit_events.push(deed(
                    "config.delete",
                    (id, kind, workspace, &slug),
                    json!({}),
                ));
            }
            if kind.is_restorable() && ids.contains(&id) {
                self.audit_events.push(deed(
                    "config.purge",
                    (id, kind, workspace, &slug),
                    json!({}),
                ));
            }
        }
        self.is_changed = true;
        Ok(())
    }

    /// Brings back what was deleted together with `id`. Its slug must be free.
    pub async fn restore(&mut self, id: Uuid) -> sqlx::Result<()> {
        let restore = sqlx::query_as(
            "UPDATE all_resources SET deleted_at = NULL, deleted_with = NULL, revision = $2
            WHERE (id = $1 OR workspace_id = $1) AND deleted_with = $1 RETURNING id, kind, workspace_id, slug",
        );
        let restored = restore
            .bind(id)
            .bind(self.revision)
            .fetch_all(self.db())
            .await?;
        self.note_all("config.restore", restored);
        Ok(())
    }

    fn note_all(&mut self, action: &'static str, rows: Vec<(Uuid, Kind, Option<Uuid>, String)>) {
        self.is_changed = true;
        for (id, kind, workspace, slug) in rows {
            self.audit_events
                .push(deed(action, (id, kind, workspace, &slug), json!({})));
        }
    }

    /// Makes every replica read a resource again, because something that is loaded with it has changed.
    pub async fn touch(&mut self, id: Uuid) -> sqlx::Result<()> {
        self.is_changed = true;
        let touch = sqlx::query("UPDATE resources SET revision = $2 WHERE id = $1");
        touch
            .bind(id)
            .bind(self.revision)
            .execute(self.db())
            .await
            .map(drop)
    }

    /// Gives the revision that holds the edit.
    pub async fn commit(mut self) -> sqlx::Result<i64> {
        audit::record(&mut self.transaction, self.actor, &self.audit_events).await?;
        if self.is_changed {
            sqlx::query(
                "WITH swept AS (
                    DELETE FROM specs WHERE digest = ANY($3) AND NOT EXISTS (SELECT FROM all_resources WHERE spec_digest = digest))
                UPDATE config_state SET revision = $1 RETURNING pg_notify($2, '')",
            )
            .bind(self.revision)
            .bind(feed::CHANNEL)
            .bind(&self.released_specs)
            .execute(&mut *self.transaction)
            .await?;
        }
        self.transaction.commit().await?;
        Ok(self.revision - i64::from(!self.is_changed))
    }
}

fn column<'a, T>(rows: &'a [Resource], cell: impl Fn(&'a Resource) -> T) -> Vec<T> {
    rows.iter().map(cell).collect()
}

fn deed(
    action: &'static str,
    (id, kind, workspace, slug): (Uuid, Kind, Option<Uuid>, &str),
    detail: Value,
) -> AuditEvent {
    let workspace_id = workspace.or((kind == Kind::Workspace).then_some(id));
    AuditEvent {
        workspace_id,
        action,
        target: format!("{}.{slug}", kind.section()),
        detail,
    }
}

/// The names of what differs between two versions of a row.
fn changed_keys(old: &Resource, new: &Resource, cipher: &Cipher) -> BTreeSet<String> {
    let [before, after] = [old, new].map(|row| {
        serde_json::from_str::<HashMap<String, &RawValue>>(&row.body).unwrap_or_default()
    });
    let differs = |key: &&String| {
        before.get(*key).map(|value| value.get()) != after.get(*key).map(|value| value.get())
    };
    let apart = [
        (
            if new.kind == Kind::McpServer {
                "tools"
            } else {
                "openapi"
            },
            old.spec_digest != new.spec_digest,
        ),
        (
            "secrets",
            old.secrets(cipher).ok() != new.secrets(cipher).ok(),
        ),
    ];
    let apart = apart
        .into_iter()
        .filter(|(_, differs)| *differs)
        .map(|(name, _)| name.to_owned());
    before
        .keys()
        .chain(after.keys())
        .filter(differs)
        .cloned()
        .chain(apart)
        .collect()
}
