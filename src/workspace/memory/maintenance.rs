//! Installs the memory table in a workspace's database, and maintains it in the background.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use uuid::Uuid;

use super::{EmbedError, Embedder, InstallState, Memories};
use crate::config::{UserId, WorkspaceId};
use crate::store::with_timeout;
use crate::workspace::db::{DbError, Transaction};

/// The most that pgvector can index.
const MAX_INDEXED_DIMENSIONS: usize = 4_000;
const BATCH_TIMEOUT: Duration = Duration::from_secs(30);
/// After this long, the janitor moves on to another workspace.
const BACKFILL_TIME_SLICE: Duration = Duration::from_secs(30);

/// Existing databases never run this again, so after a release it must not change. Add a step to
/// `install` instead.
const DELETE_OF_OWNERS: &str = "DELETE FROM agent_memories WHERE agent_id = ANY($1)";
const CREATE_TABLE: &str = "CREATE TABLE agent_memories (
        id uuid PRIMARY KEY, agent_id uuid NOT NULL, key text, content text NOT NULL, entities text[] NOT NULL, tags text[] NOT NULL,
        words tsvector NOT NULL, model text, created_at timestamptz NOT NULL DEFAULT now(),
        updated_at timestamptz NOT NULL DEFAULT clock_timestamp());
    CREATE UNIQUE INDEX ON agent_memories (agent_id, key) WHERE key IS NOT NULL;
    CREATE INDEX ON agent_memories (agent_id, updated_at, id);
    CREATE INDEX ON agent_memories USING gin (words) WITH (fastupdate = off);
    CREATE INDEX ON agent_memories USING gin (entities) WITH (fastupdate = off)";

/// Whether a round of maintenance did all that there was to do.
pub enum Progress {
    Done,
    Unfinished,
}

impl Memories {
    /// Begins a write transaction that is exempt from the workspace's quota.
    async fn begin_maintenance(&self, workspace: WorkspaceId) -> Result<Transaction, DbError> {
        self.begin(workspace, Some(u32::MAX), false).await
    }

    /// Runs the DDL `change` unless the SQL condition `is_done` is true. The `COMMENT ON SCHEMA`
    /// serializes replicas: it takes a lock on the memory schema, which agents cannot take.
    async fn alter_once(
        &self,
        workspace: WorkspaceId,
        is_done: &str,
        change: &str,
    ) -> Result<(), DbError> {
        let mut transaction = self.begin_maintenance(workspace).await?;
        let guarded = format!(
            "DO $do$ BEGIN IF NOT ({is_done}) THEN COMMENT ON SCHEMA toolgate_memory IS NULL; END IF; IF NOT ({is_done}) THEN {change}; END IF; END $do$"
        );
        transaction.batch(&guarded).await?;
        transaction.commit().await
    }

    /// Whether this replica has already found or created the workspace's memory table.
    pub fn is_installed(&self, workspace: WorkspaceId) -> bool {
        self.installed.contains_key(&workspace)
    }

    /// Creates the memory table if it is missing. Returns pgvector's schema, if it is available.
    pub async fn install(&self, workspace: WorkspaceId) -> Result<Option<Arc<str>>, DbError> {
        if let Some(installed) = self.installed.get(&workspace) {
            return Ok(installed.vector_schema.clone());
        }
        self.alter_once(workspace, &has_relation("agent_memories"), CREATE_TABLE)
            .await?;
        let schema = self.databases.install_vectors(workspace).await?;
        if let Some(schema) = &schema {
            let is_done = "EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'agent_memories'::regclass AND attname = 'embedding')";
            // The column has no fixed dimensions, because the embedder chooses them. `STORAGE MAIN`
            // keeps the vector in the row, which saves a second read.
            let add = format!(
                "ALTER TABLE agent_memories ADD embedding {schema}.halfvec, ALTER embedding SET STORAGE MAIN"
            );
            self.alter_once(workspace, is_done, &add).await?;
        }
        let set_has_memory =
            sqlx::query("UPDATE workspace_databases SET has_memory = true WHERE workspace_id = $1")
                .bind(workspace.0);
        with_timeout(set_has_memory.execute(&self.store.pool)).await?;
        let state = InstallState {
            vector_schema: schema.map(Into::into),
            indexed_dimensions: 0,
        };
        let installed = self.installed.entry(workspace).or_insert(state);
        Ok(installed.vector_schema.clone())
    }

    /// Creates the index for vectors with `size` dimensions. Call it before writing such vectors,
    /// so that the index is built while it is still empty. Vectors of another size are computed again.
    pub(super) async fn ensure_index(
        &self,
        workspace: WorkspaceId,
        size: usize,
    ) -> Result<(), DbError> {
        let installed = self
            .installed
            .get(&workspace)
            .map(|installed| installed.clone());
        let Some(InstallState {
            vector_schema: Some(schema),
            indexed_dimensions,
        }) = installed
        else {
            return Ok(());
        };
        if indexed_dimensions == size || size == 0 {
            return Ok(());
        }
        let create = format!(
            "CREATE INDEX meaning_{size} ON agent_memories USING hnsw ((embedding::{schema}.halfvec({size})) {schema}.halfvec_cosine_ops)
            WHERE {schema}.vector_dims(embedding) = {size}"
        );
        let is_done = has_relation(&format!("meaning_{size}"));
        if size <= MAX_INDEXED_DIMENSIONS {
            self.alter_once(workspace, &is_done, &create).await?;
        }
        self.schedule_backfill(workspace).await?;
        let state = InstallState {
            vector_schema: Some(schema),
            indexed_dimensions: size,
        };
        self.installed.insert(workspace, state);
        Ok(())
    }

    /// Asks the janitor to compute the workspace's missing vectors soon.
    pub(super) async fn schedule_backfill(&self, workspace: WorkspaceId) -> Result<(), DbError> {
        let schedule = sqlx::query(
            "UPDATE workspace_databases SET tend_at = least(tend_at, now() + interval '2 s') WHERE workspace_id = $1",
        );
        with_timeout(schedule.bind(workspace.0).execute(&self.store.pool)).await?;
        Ok(())
    }

    /// Deletes the memories of purged agents, and computes missing vectors.
    pub async fn maintain(&self, workspace: WorkspaceId) -> Result<Progress, DbError> {
        let vector_schema = self.install(workspace).await?;
        self.delete_orphans(workspace).await?;
        match (&self.embedder, vector_schema) {
            (Some(embedder), Some(schema)) => {
                self.backfill_vectors(workspace, embedder, &schema).await
            }
            _ => Ok(Progress::Done),
        }
    }

    /// Deletes the memories whose agent has been purged, or whose user has been removed.
    async fn delete_orphans(&self, workspace: WorkspaceId) -> Result<(), DbError> {
        const PAGE_SIZE: usize = 10_000;
        // A loose index scan: each step finds the next owner in the index, so it reads one entry
        // per owner instead of one per memory.
        let select_owners = format!(
            "WITH RECURSIVE owners(id) AS ((SELECT agent_id FROM agent_memories WHERE agent_id > $1 ORDER BY 1 LIMIT 1)
            UNION ALL SELECT (SELECT agent_id FROM agent_memories WHERE agent_id > owners.id ORDER BY 1 LIMIT 1) FROM owners WHERE id IS NOT NULL)
            SELECT id FROM owners WHERE id IS NOT NULL LIMIT {PAGE_SIZE}"
        );
        let mut after = Uuid::nil();
        loop {
            let mut transaction = self.begin_maintenance(workspace).await?;
            let found = transaction
                .query(&select_owners, &[json!(after)], PAGE_SIZE)
                .await?;
            let owners: Vec<_> = found.rows.iter().filter_map(id_of).collect();
            let select_gone = sqlx::query_scalar(
                "SELECT id FROM unnest($1) id EXCEPT SELECT id FROM all_resources WHERE id = ANY($1)
                EXCEPT SELECT id FROM memory_owners WHERE id = ANY($1)",
            );
            let gone: Vec<Uuid> =
                with_timeout(select_gone.bind(&owners).fetch_all(&self.store.pool)).await?;
            transaction
                .query(DELETE_OF_OWNERS, &[json!(gone)], 0)
                .await?;
            transaction.commit().await?;
            match owners.last() {
                Some(last) if owners.len() == PAGE_SIZE => after = *last,
                _ => return Ok(()),
            }
        }
    }

    /// Deletes what a user has had each agent remember.
    pub async fn forget_user(&self, workspace: WorkspaceId, user: UserId) -> Result<(), DbError> {
        let select =
            sqlx::query_scalar("SELECT id FROM memory_owners WHERE user_id = $1").bind(user.0);
        let owners: Vec<Uuid> = with_timeout(select.fetch_all(&self.store.pool)).await?;
        if owners.is_empty() {
            return Ok(());
        }
        let mut transaction = self.begin_maintenance(workspace).await?;
        transaction
            .query(DELETE_OF_OWNERS, &[json!(owners)], 0)
            .await?;
        transaction.commit().await?;
        let delete = sqlx::query("DELETE FROM memory_owners WHERE id = ANY($1)").bind(owners);
        with_timeout(delete.execute(&self.store.pool)).await?;
        Ok(())
    }

    /// Counts the memories of `agent`, or of all agents if it is `None`. It does not create the
    /// workspace's database if there is none.
    pub async fn count(&self, workspace: WorkspaceId, agent: Option<Uuid>) -> Result<u64, DbError> {
        let query = sqlx::query_scalar(
            "SELECT has_memory FROM workspace_databases WHERE workspace_id = $1",
        )
        .bind(workspace.0);
        let has_memory = with_timeout(query.fetch_optional(&self.store.pool)).await?;
        if has_memory != Some(true) {
            return Ok(0);
        }
        let select =
            sqlx::query_scalar("SELECT id FROM memory_owners WHERE agent_id = $1").bind(agent);
        let of_users: Vec<Uuid> = with_timeout(select.fetch_all(&self.store.pool)).await?;
        let mut transaction = self.begin(workspace, None, false).await?;
        let count = "SELECT count(*) FROM agent_memories WHERE $1::uuid IS NULL OR agent_id = $1 OR agent_id = ANY($2)";
        let rows = transaction
            .query(count, &[json!(agent), json!(of_users)], 1)
            .await?
            .rows;
        Ok(rows
            .first()
            .and_then(|row| row["count"].as_u64())
            .unwrap_or_default())
    }

    /// Embeds the memories that have no vector from the embedder's current model, in batches.
    async fn backfill_vectors(
        &self,
        workspace: WorkspaceId,
        embedder: &Embedder,
        vector_schema: &str,
    ) -> Result<Progress, DbError> {
        let started = Instant::now();
        let mut after = Uuid::nil();
        let mut batch_size = usize::MAX;
        while started.elapsed() < BACKFILL_TIME_SLICE {
            batch_size = batch_size.min(embedder.backfill_batch_size());
            if batch_size == 0 {
                break;
            }
            let rows = self
                .rows_to_embed(workspace, embedder, vector_schema, after, batch_size)
                .await?;
            let Some(last) = rows.last().and_then(id_of) else {
                // Stored vectors of another size are embedded again, and only a vector shows the size.
                if embedder.dimensions() == 0
                    && embedder
                        .embed(workspace, &["hello"], BATCH_TIMEOUT)
                        .await
                        .is_ok()
                {
                    continue;
                }
                return Ok(Progress::Done);
            };
            let texts: Vec<_> = rows
                .iter()
                .map(|row| row["content"].as_str().unwrap_or_default())
                .collect();
            let vectors = match embedder.embed(workspace, &texts, BATCH_TIMEOUT).await {
                Ok(vectors) => vectors,
                Err(EmbedError::TimedOut) if texts.len() == 1 => {
                    match embedder.embed_start(texts[0], BATCH_TIMEOUT).await {
                        Some(vectors) => vectors,
                        None => return Ok(Progress::Unfinished),
                    }
                }
                Err(EmbedError::TimedOut | EmbedError::Unavailable(_)) => {
                    return Ok(Progress::Unfinished);
                }
                // Halving the batch isolates the text that the embedder rejects.
                Err(EmbedError::Rejected) if rows.len() > 1 => {
                    batch_size = rows.len() / 2;
                    continue;
                }
                // That text is skipped.
                Err(EmbedError::Rejected) => Vec::new(),
            };
            self.store_vectors(workspace, embedder.model(), &rows, vectors)
                .await?;
            after = last;
            batch_size *= 2;
        }
        Ok(Progress::Unfinished)
    }

    async fn rows_to_embed(
        &self,
        workspace: WorkspaceId,
        embedder: &Embedder,
        vector_schema: &str,
        after: Uuid,
        limit: usize,
    ) -> Result<Vec<Value>, DbError> {
        let select = format!(
            "SELECT id, content FROM agent_memories WHERE id > $1
                AND (model IS DISTINCT FROM $2 OR {vector_schema}.vector_dims(embedding) <> nullif($3, 0)) ORDER BY id LIMIT {limit}"
        );
        let mut transaction = self.begin(workspace, None, false).await?;
        let found = transaction
            .query(
                &select,
                &[
                    json!(after),
                    json!(embedder.model()),
                    json!(embedder.dimensions()),
                ],
                limit,
            )
            .await?;
        Ok(found.rows)
    }

    /// Skips any memory whose content has changed since `rows` were read.
    async fn store_vectors(
        &self,
        workspace: WorkspaceId,
        model: &str,
        rows: &[Value],
        vectors: Vec<Vec<f32>>,
    ) -> Result<(), DbError> {
        let dimensions = vectors.first().map_or(0, Vec::len);
        self.ensure_index(workspace, dimensions).await?;
        let mut transaction = self.begin_maintenance(workspace).await?;
        let update =
            "UPDATE agent_memories SET model = $3, embedding = $4 WHERE id = $1 AND content = $2";
        let mut param_sets = Vec::with_capacity(vectors.len());
        for (row, vector) in rows.iter().zip(vectors) {
            param_sets.push([
                row["id"].clone(),
                row["content"].clone(),
                json!(model),
                json!(vector),
            ]);
        }
        transaction.query_each(update, &param_sets, 0).await?;
        transaction.commit().await
    }
}

/// A SQL condition that is true if the memory schema has a table or index called `name`.
fn has_relation(name: &str) -> String {
    format!(
        "EXISTS (SELECT FROM pg_class WHERE relname = '{name}' AND relnamespace = 'toolgate_memory'::regnamespace)"
    )
}

fn id_of(row: &Value) -> Option<Uuid> {
    row["id"].as_str()?.parse().ok()
}
