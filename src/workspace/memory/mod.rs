//! Agents' memories, in their workspace's database. The table belongs to a role that runs no agent's SQL.

mod embedder;
mod search;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

pub use embedder::Embedder;

use super::db::{Databases, DbError, Role, Transaction, TransactionOptions};
use crate::config::{AgentId, WorkspaceId};
use crate::json::{replace_nul, truncate};
use crate::store::Store;

const TIMEOUT: Duration = Duration::from_secs(30);
/// A call waits this long for the embedder, and then goes on without it.
const EMBED_TIME: Duration = Duration::from_secs(5);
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

/// Whose memories, and how much their workspace may store.
#[derive(Clone, Copy)]
pub struct MemoryScope {
    pub workspace: WorkspaceId,
    pub agent: AgentId,
    pub quota_mb: u32,
}

#[derive(Default)]
pub struct Recall<'a> {
    pub key: Option<&'a str>,
    pub entity: Option<&'a str>,
    pub tags: &'a [String],
    /// The time and id of the last one of the page before.
    pub before: Option<&'a (String, String)>,
}

#[derive(Clone)]
struct Installed {
    /// pgvector's, quoted.
    schema: Option<Arc<str>>,
    /// The size of vector that is known to have its index.
    indexed: usize,
}

pub struct Memories {
    store: Store,
    databases: Arc<Databases>,
    embedder: Option<Embedder>,
    installed: DashMap<WorkspaceId, Installed>,
}

/// Entities and tags are the same in any letter case.
fn labels<'a>(labels: impl IntoIterator<Item = &'a str>) -> Value {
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

    /// With no `quota_mb`, for reading.
    async fn begin(
        &self,
        workspace: WorkspaceId,
        quota_mb: Option<u32>,
        may_free: bool,
    ) -> Result<Transaction, DbError> {
        self.databases
            .begin(TransactionOptions {
                workspace,
                role: Role::Memory,
                timeout: TIMEOUT,
                quota_mb,
                may_free,
            })
            .await
    }

    /// Retires memories by id or key, and then stores `facts`: all of it, or nothing. Gives the ids that were stored,
    /// or a name in `retire` that is no memory's.
    pub async fn commit(
        &self,
        mind: MemoryScope,
        facts: &[Fact],
        retire: &[String],
    ) -> Result<Result<Vec<Value>, String>, DbError> {
        let schema = self.install(mind.workspace).await?;
        let embedder = self
            .embedder
            .as_ref()
            .filter(|_| schema.is_some() && !facts.is_empty());
        let mut vectors = Vec::new();
        if let Some(embedder) = embedder {
            let texts: Vec<_> = facts.iter().map(|fact| fact.content.as_str()).collect();
            vectors = embedder.embed(&texts, EMBED_TIME).await.unwrap_or_default();
            self.index(mind.workspace, vectors.first().map_or(0, Vec::len))
                .await?;
        }
        // Before, in case we die after the commit, and after, in case the janitor comes before it.
        let is_lacking = embedder.is_some() && vectors.is_empty();
        self.call_janitor(mind.workspace, is_lacking).await?;

        let mut transaction = self
            .begin(mind.workspace, Some(mind.quota_mb), facts.is_empty())
            .await?;
        for name in std::collections::BTreeSet::from_iter(retire) {
            let delete = "DELETE FROM agent_memories WHERE agent_id = $1 AND (id = $2 OR key = $3) RETURNING id";
            if transaction
                .query(
                    delete,
                    &[
                        json!(mind.agent),
                        json!(name.parse::<Uuid>().ok()),
                        json!(replace_nul(name)),
                    ],
                    1,
                )
                .await?
                .count
                == 0
            {
                return Ok(Err(truncate(name, 200).into_owned()));
            }
        }
        let (column, value, update) = if schema.is_some() {
            (", embedding", ", $9", ", embedding = excluded.embedding")
        } else {
            ("", "", "")
        };
        let insert = format!(
            "INSERT INTO agent_memories (id, agent_id, key, content, entities, tags, words, model{column})
            VALUES ($1, $2, $3, $4, $5, $6, strip(to_tsvector('english', $7)), $8{value})
            ON CONFLICT (agent_id, key) WHERE key IS NOT NULL DO UPDATE SET content = excluded.content, entities = excluded.entities,
                tags = excluded.tags, words = excluded.words, model = excluded.model, updated_at = clock_timestamp(){update}
            RETURNING id"
        );
        let mut sets = Vec::new();
        for (
            place,
            Fact {
                content,
                key,
                entities,
                tags,
            },
        ) in facts.iter().enumerate()
        {
            let [entities, tags] =
                [entities, tags].map(|given| given.iter().flatten().map(String::as_str));
            let words: Vec<_> = [content.as_str()]
                .into_iter()
                .chain(key.as_deref())
                .chain(entities.clone())
                .chain(tags.clone())
                .collect();
            let (vector, words) = (
                vectors.get(place),
                replace_nul(&words.join(" ")).to_lowercase(),
            );
            let model = vector.and(embedder).map(|embedder| &embedder.model);
            let params = [
                json!(Uuid::now_v7()),
                json!(mind.agent),
                json!(key.as_deref().map(replace_nul)),
                json!(replace_nul(content)),
                labels(entities),
                labels(tags),
                json!(words),
                json!(model),
                json!(vector),
            ];
            sets.push(Vec::from_iter(
                params.into_iter().take(8 + usize::from(schema.is_some())),
            ));
        }
        let stored = transaction.query_each(&insert, &sets, 1).await?;
        let ids = stored
            .into_iter()
            .flat_map(|stored| stored.rows)
            .map(|mut row| row["id"].take())
            .collect();
        transaction.commit().await?;
        drop(self.call_janitor(mind.workspace, is_lacking).await);
        Ok(Ok(ids))
    }

    /// The latest first.
    pub async fn recall(
        &self,
        mind: MemoryScope,
        which: Recall<'_>,
        limit: usize,
    ) -> Result<Vec<Value>, DbError> {
        self.install(mind.workspace).await?;
        let select = format!(
            "SELECT {COLUMNS} FROM agent_memories
            WHERE agent_id = $1 AND ($2::text IS NULL OR key = $2) AND ($3::text[] IS NULL OR entities @> $3) AND tags @> $4
                AND ($5::timestamptz IS NULL OR (updated_at, id) < ($5, $6))
            ORDER BY updated_at DESC, id DESC LIMIT {limit}"
        );
        let (entity, (time, id)) = (
            which.entity.map(|entity| labels([entity])),
            which.before.cloned().unzip(),
        );
        let tags = labels(which.tags.iter().map(String::as_str));
        let params = [
            json!(mind.agent),
            json!(which.key.map(replace_nul)),
            json!(entity),
            tags,
            json!(time),
            json!(id),
        ];
        let found = self
            .begin(mind.workspace, None, false)
            .await?
            .query(&select, &params, limit)
            .await?;
        if found.is_cut {
            return Err(DbError::Invalid(
                "these memories are too long for one result; ask for fewer".into(),
            ));
        }
        Ok(found.rows)
    }
}
