//! Hybrid search of memories: vector similarity combined with full-text search.
//!
//! Both halves read a bounded number of memories, so a search costs about the same among ten
//! thousand as among a million.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{COLUMNS, EMBED_TIMEOUT, EmbedError, Memories, MemoryScope, normalize_labels};
use crate::config::WorkspaceId;
use crate::json::replace_nul;
use crate::workspace::db::DbError;

/// An agent with at most this many memories gets an exact scan. The approximate index is shared by
/// all agents, and could miss a small agent's memories among the many of the others.
const MAX_EXACT_SCAN: usize = 2_000;
/// A word that occurs in more memories than this is weighted as if it occurred in this many.
const MAX_MATCHES_PER_WORD: usize = 200;
/// The number of memories that each way of searching contributes.
const CANDIDATES: usize = 60;
/// At least this many of the best candidates are reranked for diversity.
const SHORTLIST: usize = 30;
/// The penalty on the score of a memory that is identical to a better result.
const REDUNDANCY_WEIGHT: f64 = 0.3;
/// The bonus on the cosine similarity of a memory that has all of the query's words.
const WORD_WEIGHT: f64 = 0.2;

/// `IS TRUE` keeps the planner from using an index for this condition, so that it chooses the
/// full-text or the vector index.
const AGENT_FILTER: &str = "(agent_id = $1 AND tags @> $3) IS TRUE";

struct QueryEmbedding<'a> {
    /// The quoted name of pgvector's schema.
    schema: Arc<str>,
    model: &'a str,
    vector: Vec<f32>,
}

impl Memories {
    pub async fn search(
        &self,
        scope: MemoryScope,
        query: &str,
        tags: &[String],
        limit: usize,
    ) -> Result<Value, DbError> {
        let vector_schema = self.install(scope.workspace).await?;
        let embedding = self
            .embed_query(scope.workspace, vector_schema, query)
            .await;
        let mut params = vec![
            json!(scope.owner()),
            json!(replace_nul(query).to_lowercase()),
            normalize_labels(tags.iter().map(String::as_str)),
        ];
        let ranking = match &embedding {
            Ok(embedding) => {
                params.extend([json!(embedding.model), json!(embedding.vector)]);
                RankingSql::hybrid(&embedding.schema, embedding.vector.len())
            }
            Err(_) => RankingSql::full_text(),
        };
        let select = ranking.into_select(limit);
        if let Ok(query) = &embedding
            && let Err(error) = self.ensure_index(scope.workspace, query.vector.len()).await
        {
            tracing::warn!(%error, "cannot index memories by meaning, so searching them is slower");
        }

        let mut transaction = self.begin(scope.workspace, None, false).await?;
        let shortlist = transaction
            .query(&select, &params, limit.max(SHORTLIST))
            .await?;
        let items = diversify(shortlist.rows, limit);
        match embedding {
            Ok(_) => Ok(json!({"mode": "hybrid", "items": items})),
            Err(reason) => {
                let note = format!("Only words were matched, not meaning, because {reason}.");
                Ok(json!({"mode": "full_text", "note": note, "items": items}))
            }
        }
    }

    /// The error explains to the agent why the search falls back to full text.
    async fn embed_query(
        &self,
        workspace: WorkspaceId,
        vector_schema: Option<Arc<str>>,
        query: &str,
    ) -> Result<QueryEmbedding<'_>, &'static str> {
        let Some(schema) = vector_schema else {
            return Err("the database server has no pgvector");
        };
        let Some(embedder) = &self.embedder else {
            return Err("the operator has switched the embedding model off");
        };
        match embedder.embed(workspace, &[query], EMBED_TIMEOUT).await {
            Ok(mut vectors) => {
                let vector = vectors.swap_remove(0);
                Ok(QueryEmbedding {
                    schema,
                    model: embedder.model(),
                    vector,
                })
            }
            Err(EmbedError::Rejected) => Err("the embedder refused this query"),
            Err(EmbedError::TimedOut) => Err("the embedder is busy or unreachable just now"),
            Err(EmbedError::Unavailable(reason)) => Err(reason),
        }
    }
}

/// The parts of the search statement that depend on whether the query has a vector.
///
/// The parameters are the agent, the query's text and the tags. A hybrid search adds the model and
/// the query's vector. `share` is the weighted fraction of the query's words that a memory has.
struct RankingSql {
    /// `UNION` branches that add the query's nearest neighbours to the candidates.
    nearest: String,
    score: String,
    /// The similarity of the rows `best` and `other`.
    likeness: String,
}

impl RankingSql {
    fn full_text() -> Self {
        Self {
            nearest: String::new(),
            score: "share".to_owned(),
            likeness: "0".to_owned(),
        }
    }

    /// `size` is the number of dimensions of the query's vector.
    fn hybrid(schema: &str, size: usize) -> Self {
        let distance = format!("(embedding::{schema}.halfvec({size}) OPERATOR({schema}.<=>) $5)");
        let comparable = format!("model = $4 AND {schema}.vector_dims(embedding) = {size}");
        let is_small = format!(
            "(SELECT count(*) <= {MAX_EXACT_SCAN} FROM (SELECT FROM agent_memories WHERE agent_id = $1 LIMIT {MAX_EXACT_SCAN} + 1) few)"
        );
        // The `+ 0` keeps the exact scan from using the vector index.
        let nearest = format!(
            "UNION (SELECT id FROM agent_memories WHERE {is_small} AND agent_id = $1 AND tags @> $3 AND {comparable}
                ORDER BY {distance} + 0 LIMIT {CANDIDATES})
            UNION (SELECT id FROM agent_memories WHERE NOT {is_small} AND {AGENT_FILTER} AND {comparable} ORDER BY {distance} LIMIT {CANDIDATES})"
        );
        // A memory that has no vector yet is scored by its words alone.
        let score = format!(
            "CASE WHEN {comparable} THEN 1 - {distance} + {WORD_WEIGHT} * share ELSE share END"
        );
        let likeness = format!(
            "CASE WHEN best.model = $4 AND other.model = $4 AND {schema}.vector_dims(best.embedding) = {schema}.vector_dims(other.embedding)
                THEN (1 - (best.embedding OPERATOR({schema}.<=>) other.embedding))::real ELSE 0 END"
        );
        Self {
            nearest,
            score,
            likeness,
        }
    }

    fn into_select(self, limit: usize) -> String {
        let Self {
            nearest,
            score,
            likeness,
        } = self;
        format!(
            "WITH terms AS (
                SELECT term, ids, ln(1 + {MAX_MATCHES_PER_WORD} * 5.0 / greatest(cardinality(ids), 1)) AS weight
                FROM (SELECT array_to_tsvector(ARRAY[lexeme])::text::tsquery AS term
                    FROM unnest(to_tsvector('english', $2)) LIMIT 32) terms,
                LATERAL (SELECT ARRAY(SELECT id FROM agent_memories WHERE words @@ term AND {AGENT_FILTER} LIMIT {MAX_MATCHES_PER_WORD}) AS ids OFFSET 0) found
            ), candidates AS (
                (SELECT id FROM terms, unnest(ids) id GROUP BY id ORDER BY sum(weight) DESC, id DESC LIMIT {CANDIDATES})
                UNION (SELECT id FROM agent_memories WHERE words @@ (SELECT plainto_tsquery('english', $2)) AND {AGENT_FILTER} LIMIT {CANDIDATES})
                {nearest}
            ), best AS (
                SELECT *, row_number() OVER () AS place FROM (
                    SELECT agent_memories.*, {score} AS score
                    FROM agent_memories, LATERAL (SELECT coalesce(sum(weight) FILTER (WHERE words @@ term) / sum(weight), 0) AS share FROM terms) wording
                    WHERE id = ANY(ARRAY(SELECT id FROM candidates)) ORDER BY score DESC, updated_at DESC LIMIT greatest({limit}, {SHORTLIST})) ranked
            )
            SELECT {COLUMNS}, round(score::numeric, 3) AS score, to_json(ARRAY(SELECT {likeness} FROM best other ORDER BY place)) AS likeness
            FROM best ORDER BY place"
        )
    }
}

/// Chooses up to `limit` rows by maximal marginal relevance, so that many near-duplicates cannot
/// crowd out a memory that says something else. Each row has its `likeness` to every row.
fn diversify(mut rows: Vec<Value>, limit: usize) -> Vec<Value> {
    // Reversed, because `max_by` returns the last of equals, and a tie should go to the better rank.
    let mut remaining: Vec<usize> = (0..rows.len()).rev().collect();
    let mut chosen = Vec::new();
    while chosen.len() < limit {
        let relevances = remaining
            .iter()
            .map(|&index| marginal_relevance(&rows[index], &chosen));
        let best = relevances
            .enumerate()
            .max_by(|(_, a), (_, b)| a.total_cmp(b));
        let Some((position, _)) = best else {
            break;
        };
        let index = remaining.remove(position);
        chosen.push(index);
    }
    for row in rows.iter_mut().filter_map(Value::as_object_mut) {
        row.shift_remove("likeness");
    }
    chosen.into_iter().map(|index| rows[index].take()).collect()
}

/// A row's score, less a penalty for its similarity to the closest row that is already chosen.
fn marginal_relevance(row: &Value, chosen: &[usize]) -> f64 {
    let number = |value: &Value| value.as_f64().unwrap_or_default();
    let redundancy = chosen
        .iter()
        .map(|index| number(&row["likeness"][index]))
        .fold(0.0, f64::max);
    number(&row["score"]) - REDUNDANCY_WEIGHT * redundancy
}
