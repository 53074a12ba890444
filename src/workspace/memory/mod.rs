//! Agents' memories, stored in their workspace's database. The table belongs to a role that never
//! runs an agent's SQL.

mod embedder;
mod embeddings_api;
mod local_model;
mod maintenance;
mod search;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

pub use embedder::Embedder;
pub use embeddings_api::EmbeddingsApi;
pub use local_model::{LocalModel, ModelFiles};
pub(super) use maintenance::Progress;

use super::db::{Databases, DbError, Role, Transaction, TransactionOptions};
use crate::config::{AgentId, UserId, WorkspaceId};
use crate::json::{replace_nul, truncate};
use crate::mcp::Failure;
use crate::store::{Store, with_timeout};

const TIMEOUT: Duration = Duration::from_secs(30);
/// A call waits this long for the embedder, and then continues without vectors.
const EMBED_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BATCH_SIZE: usize = 32;
const COLUMNS: &str = "id, key, content, entities, tags, updated_at";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fact {
    /// One fact, in words that will make sense by themselves later.
    #[schemars(length(min = 1, max = 8_000))]
    content: String,
    /// A name for it, such as "user.timezone". It replaces your memory with the same key.
    #[schemars(length(min = 1, max = 200))]
    key: Option<String>,
    /// The people, companies and things that it is about.
    #[schemars(length(max = 32), inner(length(max = 100)))]
    entities: Option<Vec<String>>,
    #[schemars(length(max = 32), inner(length(max = 100)))]
    tags: Option<Vec<String>>,
}

/// The agent and the user whose memories are accessed, and their workspace's storage quota.
#[derive(Clone, Copy)]
pub struct MemoryScope {
    pub workspace: WorkspaceId,
    pub agent: AgentId,
    pub user: Option<UserId>,
    pub quota_mb: u32,
}

impl MemoryScope {
    /// What the column `agent_id` has. For a user it is an id of the table `memory_owners`.
    fn owner(self) -> Uuid {
        self.user
            .map_or(self.agent.0, |user| user.paired_with(self.agent.0))
    }
}

/// Selects the memories that [`Memories::recall`] returns.
#[derive(Default)]
pub struct Recall<'a> {
    pub key: Option<&'a str>,
    pub entity: Option<&'a str>,
    pub tags: &'a [String],
    /// The time and id of the last memory on the previous page.
    pub before: Option<&'a (String, String)>,
}

#[derive(Debug, thiserror::Error)]
pub enum CommitError {
    #[error("you have no memory with the id or key `{0}`, so nothing was changed")]
    NotFound(String),
    #[error(transparent)]
    Database(#[from] DbError),
}

impl From<CommitError> for Failure {
    fn from(error: CommitError) -> Self {
        match error {
            CommitError::NotFound(_) => Self::not_found(error.to_string()),
            CommitError::Database(error) => error.into(),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum EmbedError {
    /// The embedder works, but does not accept one of the texts.
    Rejected,
    TimedOut,
    /// It has the reason that an agent is given.
    Unavailable(&'static str),
}

/// What this replica knows to be installed in a workspace's database.
#[derive(Clone)]
struct InstallState {
    /// The quoted name of pgvector's schema, or `None` without pgvector.
    vector_schema: Option<Arc<str>>,
    /// The number of dimensions for which an index is known to exist.
    indexed_dimensions: usize,
}

pub struct Memories {
    store: Store,
    databases: Arc<Databases>,
    embedder: Option<Embedder>,
    installed: DashMap<WorkspaceId, InstallState>,
}

/// Entities and tags are case-insensitive.
fn normalize_labels<'a>(labels: impl IntoIterator<Item = &'a str>) -> Value {
    labels
        .into_iter()
        .map(|label| replace_nul(label.trim()).to_lowercase())
        .filter(|label| !label.is_empty())
        .collect()
}

impl Memories {
    pub fn new(store: Store, databases: Arc<Databases>, embedder: Option<Embedder>) -> Self {
        Self {
            store,
            databases,
            embedder,
            installed: DashMap::new(),
        }
    }

    pub fn has_embedder(&self) -> bool {
        self.embedder.is_some()
    }

    /// Begins a transaction as the memory role. It is read-only if `quota_mb` is `None`.
    async fn begin(
        &self,
        workspace: WorkspaceId,
        quota_mb: Option<u32>,
        may_free: bool,
    ) -> Result<Transaction, DbError> {
        let options = TransactionOptions {
            workspace,
            role: Role::Memory,
            timeout: TIMEOUT,
            quota_mb,
            may_free,
        };
        self.databases.begin(options).await
    }

    /// Deletes the memories that `retire` names by id or key, and then stores `facts`, atomically.
    /// Returns the ids of the stored facts.
    pub async fn commit(
        &self,
        scope: MemoryScope,
        facts: &[Fact],
        retire: &[String],
    ) -> Result<Vec<Value>, CommitError> {
        let has_pgvector = self.install(scope.workspace).await?.is_some();
        self.register_owner(scope).await?;
        let embedder = self
            .embedder
            .as_ref()
            .filter(|_| has_pgvector && !facts.is_empty());
        let mut vectors = Vec::new();
        if let Some(embedder) = embedder {
            let texts: Vec<_> = facts.iter().map(|fact| fact.content.as_str()).collect();
            vectors = embedder
                .embed(scope.workspace, &texts, EMBED_TIMEOUT)
                .await
                .unwrap_or_default();
            let dimensions = vectors.first().map_or(0, Vec::len);
            self.ensure_index(scope.workspace, dimensions).await?;
        }
        // The backfill is scheduled twice: before the commit, in case this replica dies right after
        // committing, and after the commit, in case the janitor ran too early to see the rows.
        let needs_backfill = embedder.is_some() && vectors.is_empty();
        if needs_backfill {
            self.schedule_backfill(scope.workspace).await?;
        }

        let mut transaction = self
            .begin(scope.workspace, Some(scope.quota_mb), facts.is_empty())
            .await?;
        for name in BTreeSet::from_iter(retire) {
            let deleted = delete_memory(&mut transaction, scope.owner(), name).await?;
            if deleted == 0 {
                return Err(CommitError::NotFound(truncate(name, 200).into_owned()));
            }
        }
        let mut param_sets = Vec::new();
        for (index, fact) in facts.iter().enumerate() {
            let vector = vectors.get(index);
            let model = vector.and(embedder).map(Embedder::model);
            let mut params = upsert_params(scope.owner(), fact, model);
            if has_pgvector {
                params.push(json!(vector));
            }
            param_sets.push(params);
        }
        let results = transaction
            .query_each(&upsert_sql(has_pgvector), &param_sets, 1)
            .await?;
        let ids = results
            .into_iter()
            .flat_map(|result| result.rows)
            .map(|mut row| row["id"].take())
            .collect();
        transaction.commit().await?;

        if needs_backfill {
            let _ = self.schedule_backfill(scope.workspace).await;
        }
        Ok(ids)
    }

    /// The janitor deletes the memories of an owner that toolgate's own database does not know.
    async fn register_owner(&self, scope: MemoryScope) -> Result<(), DbError> {
        let Some(user) = scope.user else {
            return Ok(());
        };
        let insert = sqlx::query(
            "INSERT INTO memory_owners SELECT $1, $2, id FROM users WHERE id = $3 AND removed_at IS NULL ON CONFLICT DO NOTHING",
        );
        let insert = insert.bind(scope.owner()).bind(scope.agent.0).bind(user.0);
        with_timeout(insert.execute(&self.store.pool)).await?;
        Ok(())
    }

    /// Lists the memories that match `filter`, most recently updated first.
    pub async fn recall(
        &self,
        scope: MemoryScope,
        filter: Recall<'_>,
        limit: usize,
    ) -> Result<Vec<Value>, DbError> {
        self.install(scope.workspace).await?;
        let select = format!(
            "SELECT {COLUMNS} FROM agent_memories
            WHERE agent_id = $1 AND ($2::text IS NULL OR key = $2) AND ($3::text[] IS NULL OR entities @> $3) AND tags @> $4
                AND ($5::timestamptz IS NULL OR (updated_at, id) < ($5, $6))
            ORDER BY updated_at DESC, id DESC LIMIT {limit}"
        );
        let entity = filter.entity.map(|entity| normalize_labels([entity]));
        let (time, id) = filter.before.cloned().unzip();
        let tags = normalize_labels(filter.tags.iter().map(String::as_str));
        let params = [
            json!(scope.owner()),
            json!(filter.key.map(replace_nul)),
            json!(entity),
            tags,
            json!(time),
            json!(id),
        ];
        let mut transaction = self.begin(scope.workspace, None, false).await?;
        let found = transaction.query(&select, &params, limit).await?;
        if found.is_cut {
            return Err(DbError::Invalid(
                "these memories are too long for one result; ask for fewer".into(),
            ));
        }
        Ok(found.rows)
    }
}

/// Deletes the owner's memory whose id or key is `name`. Returns the number of deleted rows.
async fn delete_memory(
    transaction: &mut Transaction,
    owner: Uuid,
    name: &str,
) -> Result<u64, DbError> {
    let delete =
        "DELETE FROM agent_memories WHERE agent_id = $1 AND (id = $2 OR key = $3) RETURNING id";
    let params = [
        json!(owner),
        json!(name.parse::<Uuid>().ok()),
        json!(replace_nul(name)),
    ];
    let deleted = transaction.query(delete, &params, 1).await?;
    Ok(deleted.count)
}

/// The table has an `embedding` column only with pgvector. Its value is then `$9`.
fn upsert_sql(has_pgvector: bool) -> String {
    let (column, value, update) = if has_pgvector {
        (", embedding", ", $9", ", embedding = excluded.embedding")
    } else {
        ("", "", "")
    };
    format!(
        "INSERT INTO agent_memories (id, agent_id, key, content, entities, tags, words, model{column})
        VALUES ($1, $2, $3, $4, $5, $6, strip(to_tsvector('english', $7)), $8{value})
        ON CONFLICT (agent_id, key) WHERE key IS NOT NULL DO UPDATE SET content = excluded.content, entities = excluded.entities,
            tags = excluded.tags, words = excluded.words, model = excluded.model, updated_at = clock_timestamp(){update}
        RETURNING id"
    )
}

/// The parameters `$1` to `$8` of [`upsert_sql`].
fn upsert_params(owner: Uuid, fact: &Fact, model: Option<&str>) -> Vec<Value> {
    let entities = fact.entities.iter().flatten().map(String::as_str);
    let tags = fact.tags.iter().flatten().map(String::as_str);
    let searchable: Vec<_> = [fact.content.as_str()]
        .into_iter()
        .chain(fact.key.as_deref())
        .chain(entities.clone())
        .chain(tags.clone())
        .collect();
    let words = replace_nul(&searchable.join(" ")).to_lowercase();
    // One more for the vector, which the caller may add.
    let mut params = Vec::with_capacity(9);
    params.extend([
        json!(Uuid::now_v7()),
        json!(owner),
        json!(fact.key.as_deref().map(replace_nul)),
        json!(replace_nul(&fact.content)),
        normalize_labels(entities),
        normalize_labels(tags),
        json!(words),
        json!(model),
    ]);
    params
}
