//! Installs memory in a workspace's database, and brings it up to date in the background.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use uuid::Uuid;

use super::embedder::EmbedError;
use super::{Embedder, Installed, Memories};
use crate::config::WorkspaceId;
use crate::store::with_timeout;
use crate::workspace::db::{DbError, Transaction};

/// The most that pgvector can index.
const MAX_INDEXED_DIMENSIONS: usize = 4_000;
const BATCH: usize = 32;
const BATCH_TIME: Duration = Duration::from_secs(30);
/// Then it is another workspace's turn.
const TURN: Duration = Duration::from_secs(30);

/// Once released, this can only be added to.
const LAYOUT: &str = "CREATE TABLE agent_memories (
        id uuid PRIMARY KEY, agent_id uuid NOT NULL, key text, content text NOT NULL, entities text[] NOT NULL, tags text[] NOT NULL,
        words tsvector NOT NULL, model text, created_at timestamptz NOT NULL DEFAULT now(),
        updated_at timestamptz NOT NULL DEFAULT clock_timestamp());
    CREATE UNIQUE INDEX ON agent_memories (agent_id, key) WHERE key IS NOT NULL;
    CREATE INDEX ON agent_memories (agent_id, updated_at, id);
    CREATE INDEX ON agent_memories USING gin (words) WITH (fastupdate = off);
    CREATE INDEX ON agent_memories USING gin (entities) WITH (fastupdate = off)";

impl Memories {
    /// For our own upkeep, which no quota holds back.
    async fn begin_upkeep(&self, workspace: WorkspaceId) -> Result<Transaction, DbError> {
        self.begin(workspace, Some(u32::MAX), false).await
    }

    /// Runs `change` unless `is_done` is true. Replicas take turns by a lock that agents cannot take: one on our schema.
    async fn alter(
        &self,
        workspace: WorkspaceId,
        is_done: &str,
        change: &str,
    ) -> Result<(), DbError> {
        let mut transaction = self.begin_upkeep(workspace).await?;
        let guarded = format!(
            "DO $do$ BEGIN IF NOT ({is_done}) THEN COMMENT ON SCHEMA toolgate_memory IS NULL; END IF; IF NOT ({is_done}) THEN {change}; END IF; END $do$"
        );
        transaction.batch(&guarded).await?;
        transaction.commit().await
    }

    /// Gives pgvector's schema, if there is one.
    pub async fn install(&self, workspace: WorkspaceId) -> Result<Option<Arc<str>>, DbError> {
        if let Some(installed) = self.installed.get(&workspace) {
            return Ok(installed.schema.clone());
        }
        self.alter(workspace, &has_relation("agent_memories"), LAYOUT)
            .await?;
        let schema = self.databases.install_vectors(workspace).await?;
        if let Some(schema) = &schema {
            let is_done = "EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'agent_memories'::regclass AND attname = 'embedding')";
            // Its size is the embedder's to choose. Kept in the row, it costs no second read.
            let add = format!(
                "ALTER TABLE agent_memories ADD embedding {schema}.halfvec, ALTER embedding SET STORAGE MAIN"
            );
            self.alter(workspace, is_done, &add).await?;
        }
        let note =
            sqlx::query("UPDATE workspace_databases SET has_memory = true WHERE workspace_id = $1")
                .bind(workspace.0);
        with_timeout(note.execute(&self.store.pool)).await?;
        Ok(self
            .installed
            .entry(workspace)
            .or_insert(Installed {
                schema: schema.map(Into::into),
                indexed: 0,
            })
            .schema
            .clone())
    }

    /// To be called before vectors of this size are written, so that their index is made while it is empty.
    pub(super) async fn index(&self, workspace: WorkspaceId, size: usize) -> Result<(), DbError> {
        let installed = self
            .installed
            .get(&workspace)
            .map(|installed| installed.clone());
        if let Some(Installed {
            schema: Some(schema),
            indexed,
        }) = installed
            && indexed != size
            && (1..=MAX_INDEXED_DIMENSIONS).contains(&size)
        {
            let create = format!(
                "CREATE INDEX meaning_{size} ON agent_memories USING hnsw ((embedding::{schema}.halfvec({size})) {schema}.halfvec_cosine_ops)
                WHERE {schema}.vector_dims(embedding) = {size}"
            );
            self.alter(
                workspace,
                &has_relation(&format!("meaning_{size}")),
                &create,
            )
            .await?;
            self.installed.insert(
                workspace,
                Installed {
                    schema: Some(schema),
                    indexed: size,
                },
            );
        }
        Ok(())
    }

    pub(super) async fn call_janitor(
        &self,
        workspace: WorkspaceId,
        is_needed: bool,
    ) -> Result<(), DbError> {
        if is_needed {
            let call = sqlx::query(
                "UPDATE workspace_databases SET tend_at = least(tend_at, now() + interval '2 s') WHERE workspace_id = $1",
            );
            with_timeout(call.bind(workspace.0).execute(&self.store.pool)).await?;
        }
        Ok(())
    }

    /// Deletes the memories of purged agents, and fills in missing vectors. Says whether it got to the end.
    pub async fn tend(&self, workspace: WorkspaceId) -> Result<bool, DbError> {
        let schema = self.install(workspace).await?;
        let mut transaction = self.begin_upkeep(workspace).await?;
        // Each step finds the next agent in the index, so this reads one entry for each agent and not one for each memory.
        let owners = "WITH RECURSIVE owners(id) AS ((SELECT agent_id FROM agent_memories ORDER BY 1 LIMIT 1)
            UNION ALL SELECT (SELECT agent_id FROM agent_memories WHERE agent_id > owners.id ORDER BY 1 LIMIT 1) FROM owners WHERE id IS NOT NULL)
            SELECT id FROM owners WHERE id IS NOT NULL";
        let owners: Vec<_> = transaction
            .query(owners, &[], 20_000)
            .await?
            .rows
            .iter()
            .filter_map(id_of)
            .collect();
        let gone = sqlx::query_scalar(
            "SELECT id FROM unnest($1) id EXCEPT SELECT id FROM all_resources WHERE id = ANY($1)",
        );
        let gone: Vec<Uuid> = with_timeout(gone.bind(owners).fetch_all(&self.store.pool)).await?;
        transaction
            .query(
                "DELETE FROM agent_memories WHERE agent_id = ANY($1)",
                &[json!(gone)],
                0,
            )
            .await?;
        transaction.commit().await?;
        match self.embedder.as_ref().filter(|_| schema.is_some()) {
            Some(embedder) => self.fill_in(workspace, embedder).await,
            None => Ok(true),
        }
    }

    /// Those of one agent, or of all. It makes no database where there is none.
    pub async fn count(&self, workspace: WorkspaceId, agent: Option<Uuid>) -> Result<u64, DbError> {
        let has_table = sqlx::query_scalar(
            "SELECT has_memory FROM workspace_databases WHERE workspace_id = $1",
        )
        .bind(workspace.0);
        if with_timeout(has_table.fetch_optional(&self.store.pool)).await? != Some(true) {
            return Ok(0);
        }
        let mut transaction = self.begin(workspace, None, false).await?;
        let count = "SELECT count(*) FROM agent_memories WHERE $1::uuid IS NULL OR agent_id = $1";
        let rows = transaction.query(count, &[json!(agent)], 1).await?.rows;
        Ok(rows
            .first()
            .and_then(|row| row["count"].as_u64())
            .unwrap_or_default())
    }

    async fn fill_in(&self, workspace: WorkspaceId, embedder: &Embedder) -> Result<bool, DbError> {
        let (started, mut after, mut batch) = (Instant::now(), Uuid::nil(), BATCH);
        while started.elapsed() < TURN {
            let lacking = format!(
                "SELECT id, content FROM agent_memories WHERE id > $1 AND model IS DISTINCT FROM $2 ORDER BY id LIMIT {batch}"
            );
            let mut reading = self.begin(workspace, None, false).await?;
            let rows = reading
                .query(&lacking, &[json!(after), json!(embedder.model)], batch)
                .await?
                .rows;
            drop(reading);
            let Some(last) = rows.last().and_then(id_of) else {
                return Ok(true);
            };
            let texts: Vec<_> = rows
                .iter()
                .map(|row| row["content"].as_str().unwrap_or_default())
                .collect();
            let vectors = match embedder.embed(&texts, BATCH_TIME).await {
                Ok(vectors) => vectors,
                Err(EmbedError::Down) => return Ok(false),
                // Halving finds the text that it will not take, which is then passed over.
                Err(EmbedError::Refused) if rows.len() > 1 => {
                    batch = rows.len() / 2;
                    continue;
                }
                Err(EmbedError::Refused) => Vec::new(),
            };
            self.index(workspace, vectors.first().map_or(0, Vec::len))
                .await?;
            let mut transaction = self.begin_upkeep(workspace).await?;
            let update = "UPDATE agent_memories SET model = $3, embedding = $4 WHERE id = $1 AND content = $2";
            let sets = rows.iter().zip(vectors).map(|(row, vector)| {
                [
                    row["id"].clone(),
                    row["content"].clone(),
                    json!(embedder.model),
                    json!(vector),
                ]
            });
            transaction
                .query_each(update, &sets.collect::<Vec<_>>(), 0)
                .await?;
            transaction.commit().await?;
            (after, batch) = (last, BATCH.min(batch * 2));
        }
        Ok(false)
    }
}

fn has_relation(name: &str) -> String {
    format!(
        "EXISTS (SELECT FROM pg_class WHERE relname = '{name}' AND relnamespace = 'toolgate_memory'::regnamespace)"
    )
}

fn id_of(row: &Value) -> Option<Uuid> {
    row["id"].as_str()?.parse().ok()
}
