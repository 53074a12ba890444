//! Finds memories by meaning and by words together.
//!
//! Both halves look at a bounded number of memories, so a search costs about the same among ten thousand as among a million.

use serde_json::{Value, json};

use super::embedder::EmbedError;
use super::{COLUMNS, EMBED_TIME, Memories, MemoryScope, labels};
use crate::json::replace_nul;
use crate::workspace::db::DbError;

/// Up to this many memories, all of an agent's are compared. The index is shared, and could lose a few among others' many.
const EXACT_UP_TO: usize = 2_000;
/// A word that is in more memories than this counts as being in this many.
const PER_WORD: usize = 200;
const CANDIDATES: usize = 60;
const SHORTLIST: usize = 30;
/// What being the same as a better result takes off a score.
const REPEAT_WEIGHT: f64 = 0.3;
/// What having all of the query's words adds to a cosine.
const WORD_WEIGHT: f64 = 0.2;

impl Memories {
    pub async fn search(
        &self,
        mind: MemoryScope,
        query: &str,
        tags: &[String],
        limit: usize,
    ) -> Result<Value, DbError> {
        let meaning = match (self.install(mind.workspace).await?, &self.embedder) {
            (None, _) => Err("the database server has no pgvector"),
            (_, None) => Err("the operator has configured no embedder"),
            (Some(schema), Some(embedder)) => match embedder.embed(&[query], EMBED_TIME).await {
                Ok(mut vectors) => Ok((schema, &embedder.model, vectors.swap_remove(0))),
                Err(EmbedError::Refused) => Err("the embedder refused this query"),
                Err(EmbedError::Down) => Err("the embedder is unreachable just now"),
            },
        };
        let mut params = vec![
            json!(mind.agent),
            json!(replace_nul(query).to_lowercase()),
            labels(tags.iter().map(String::as_str)),
        ];
        let (near, score, likeness) = match &meaning {
            Err(_) => (String::new(), "share".to_owned(), "0".to_owned()),
            Ok((schema, model, vector)) => {
                params.extend([json!(model), json!(vector)]);
                let size = vector.len();
                let distance =
                    format!("(embedding::{schema}.halfvec({size}) OPERATOR({schema}.<=>) $5)");
                let comparable = format!("model = $4 AND {schema}.vector_dims(embedding) = {size}");
                let is_small = format!(
                    "(SELECT count(*) <= {EXACT_UP_TO} FROM (SELECT FROM agent_memories WHERE agent_id = $1 LIMIT {EXACT_UP_TO} + 1) few)"
                );
                let near = format!(
                    "UNION (SELECT id FROM agent_memories WHERE {is_small} AND agent_id = $1 AND tags @> $3 AND {comparable}
                        ORDER BY {distance} + 0 LIMIT {CANDIDATES})
                    UNION (SELECT id FROM agent_memories WHERE NOT {is_small} AND {OURS} AND {comparable} ORDER BY {distance} LIMIT {CANDIDATES})"
                );
                let likeness = format!(
                    "CASE WHEN best.model = $4 AND other.model = $4 AND {schema}.vector_dims(best.embedding) = {schema}.vector_dims(other.embedding)
                        THEN (1 - (best.embedding OPERATOR({schema}.<=>) other.embedding))::real ELSE 0 END"
                );
                // One that has no vector yet is judged by its words alone.
                (
                    near,
                    format!(
                        "CASE WHEN {comparable} THEN 1 - {distance} + {WORD_WEIGHT} * share ELSE share END"
                    ),
                    likeness,
                )
            }
        };
        let select = format!(
            "WITH terms AS (
                SELECT term, ids, ln(1 + {PER_WORD} * 5.0 / greatest(cardinality(ids), 1)) AS weight
                FROM (SELECT array_to_tsvector(ARRAY[lexeme])::text::tsquery AS term
                    FROM unnest(to_tsvector('english', $2)) LIMIT 32) terms,
                LATERAL (SELECT ARRAY(SELECT id FROM agent_memories WHERE words @@ term AND {OURS} LIMIT {PER_WORD}) AS ids OFFSET 0) found
            ), candidates AS (
                (SELECT id FROM terms, unnest(ids) id GROUP BY id ORDER BY sum(weight) DESC, id DESC LIMIT {CANDIDATES})
                UNION (SELECT id FROM agent_memories WHERE words @@ (SELECT plainto_tsquery('english', $2)) AND {OURS} LIMIT {CANDIDATES})
                {near}
            ), best AS (
                SELECT *, row_number() OVER () AS place FROM (
                    SELECT agent_memories.*, {score} AS score
                    FROM agent_memories, LATERAL (SELECT coalesce(sum(weight) FILTER (WHERE words @@ term) / sum(weight), 0) AS share FROM terms) wording
                    WHERE id = ANY(ARRAY(SELECT id FROM candidates)) ORDER BY score DESC, updated_at DESC LIMIT greatest({limit}, {SHORTLIST})) ranked
            )
            SELECT {COLUMNS}, round(score::numeric, 3) AS score, to_json(ARRAY(SELECT {likeness} FROM best other ORDER BY place)) AS likeness
            FROM best ORDER BY place"
        );
        let items = varied(
            self.begin(mind.workspace, None, false)
                .await?
                .query(&select, &params, limit.max(SHORTLIST))
                .await?
                .rows,
            limit,
        );
        Ok(match meaning {
            Ok(_) => json!({"mode": "hybrid", "items": items}),
            Err(why) => {
                json!({"mode": "full_text", "note": format!("Only words were matched, not meaning, because {why}."), "items": items})
            }
        })
    }
}

/// Spelled so that no index serves it, and the planner takes the one for the words or the vectors.
const OURS: &str = "(agent_id = $1 AND tags @> $3) IS TRUE";

/// Maximal marginal relevance: many memories that say nearly the same must not crowd out one that says something else.
/// Each row has its `likeness` to every row.
fn varied(mut rows: Vec<Value>, limit: usize) -> Vec<Value> {
    let number = |value: &Value| value.as_f64().unwrap_or_default();
    let (mut left, mut chosen): (Vec<_>, Vec<usize>) =
        ((0..rows.len()).rev().collect(), Vec::new());
    while chosen.len() < limit {
        let worth = |row: &Value| {
            number(&row["score"])
                - REPEAT_WEIGHT
                    * chosen
                        .iter()
                        .map(|at| number(&row["likeness"][at]))
                        .fold(0.0, f64::max)
        };
        let Some(next) = (0..left.len())
            .max_by(|a, b| worth(&rows[left[*a]]).total_cmp(&worth(&rows[left[*b]])))
        else {
            break;
        };
        chosen.push(left.remove(next));
    }
    rows.iter_mut()
        .filter_map(Value::as_object_mut)
        .for_each(|row| drop(row.shift_remove("likeness")));
    chosen.into_iter().map(|at| rows[at].take()).collect()
}
