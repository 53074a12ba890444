//! Cases in PostgreSQL: creating, finding and deciding them.

use serde_json::{Value, json};
use sqlx::{Connection, PgConnection, PgExecutor};
use uuid::Uuid;

use super::{CHANNEL, Case, CaseKind, Status};
use crate::config::{AgentId, Digest, UserId, WorkspaceId};
use crate::http::ApiError;
use crate::json::{replace_nul, truncate};
use crate::mcp::{Failure, FailureCode};
use crate::store::audit::{self, Actor, AuditEvent};
use crate::store::listing::{Listing, Search};
use crate::store::outbox::{self, OutboxEvent};
use crate::store::{BEGIN_WRITE, lock};

pub const MAX_LIFETIME_SECONDS: u32 = 30 * 86_400;
const MAX_DETAIL_LEN: usize = 1 << 20;
/// Leaves room for the lists and messages that a case is sent in, within the depth that JSON parsers take.
const MAX_DETAIL_DEPTH: usize = 100;
/// Lists and webhooks leave out a larger detail.
const MAX_LISTED_LEN: i32 = 16 << 10;
const MAX_SUMMARY_LEN: usize = 1_000;

/// A query for [`Case`]s of the workspace `$1` and kind `$2`, or of any kind if that is NULL, with details of at most
/// `$3` bytes.
macro_rules! select {
    ($tail:literal) => {
        select!(sqlx::query_as, $tail)
    };
    ($make:path, $tail:literal) => {
        $make(concat!(
            "SELECT * FROM (SELECT id, agent_id, topic, fingerprint, summary, reply, created_at, expires_at,
                decided_at, decided_by, outcome, error_code, ended_at, status AS stored_status, (SELECT slug FROM resources WHERE id = agent_id) AS agent,
                CASE WHEN decided_by LIKE '%:%' THEN (SELECT name FROM names WHERE id = right(decided_by, 36)::uuid) END AS decided_by_name,
                user_id, (SELECT name FROM users WHERE id = user_id) AS user,
                CASE WHEN status IN ('pending', 'approved') AND expires_at <= now() THEN 'expired' ELSE status END AS status,
                CASE WHEN octet_length(detail) <= $3 THEN detail END AS detail
            FROM cases WHERE workspace_id = $1 AND ($2 IS NULL OR topic = $2) AND EXISTS (SELECT FROM resources WHERE id = agent_id)) cases ",
            $tail
        ))
    };
}

/// One workspace's cases of one kind. Nothing here can reach another's.
#[derive(Clone, Copy)]
pub struct CaseStore {
    pub workspace: WorkspaceId,
    pub kind: CaseKind,
}

pub struct NewCase {
    pub agent: AgentId,
    /// No other user's case is identical to theirs.
    pub user: Option<UserId>,
    /// Completes a sentence that starts with the agent's slug.
    pub summary: String,
    /// An object.
    pub detail: Value,
    pub lifetime_seconds: u32,
}

impl NewCase {
    /// The same for identical cases.
    pub(super) fn fingerprint(&self) -> Digest {
        let mut detail = self.detail.clone();
        detail.sort_all_objects();
        let user = self.user.map(|user| user.0.to_string()).unwrap_or_default();
        Digest::of_parts([detail.to_string(), user])
    }
}

impl CaseStore {
    /// Returns the identical case that is still open, or else a new one, for which an event is published.
    pub async fn create(self, db: &mut PgConnection, new_case: NewCase) -> Result<Case, Failure> {
        let NewCase {
            agent,
            user,
            ref summary,
            ref detail,
            lifetime_seconds,
        } = new_case;
        let text = detail.to_string();
        if text.len() > MAX_DETAIL_LEN || depth(detail) > MAX_DETAIL_DEPTH {
            let limits = format!(
                "at most {} MB, nested at most {MAX_DETAIL_DEPTH} deep",
                MAX_DETAIL_LEN >> 20
            );
            return Err(Failure::invalid_arguments(format!(
                "what is put before a person may be {limits}"
            )));
        }
        let fingerprint = new_case.fingerprint();
        if let Some(case) = self.find_open(&mut *db, agent, fingerprint).await? {
            return Ok(case);
        }

        // One insert at a time for each agent, on all replicas, so that no case is stored twice and the limit is exact.
        let mut transaction = db.begin_with(BEGIN_WRITE).await?;
        lock(&mut transaction, agent.0).await?;
        let inserted = sqlx::query(
            "INSERT INTO cases (id, workspace_id, agent_id, topic, fingerprint, summary, detail, expires_at, user_id)
            SELECT $1, $2, id, $4, $5, slug || coalesce((SELECT ', for ' || name || ',' FROM users WHERE id = $10), '') || ' ' || $6,
                $7, now() + make_interval(secs => $8), $10 FROM resources
            WHERE id = $3 AND workspace_id = $2
                AND NOT EXISTS (SELECT FROM cases WHERE agent_id = $3 AND fingerprint = $5 AND expires_at > now()
                    AND status IN ('pending', 'approved', 'denied'))
                AND (SELECT count(*) FROM cases WHERE agent_id = $3 AND topic = $4 AND status = 'pending' AND expires_at > now()
                    AND user_id IS NOT DISTINCT FROM $10) < $9",
        )
        .bind(Uuid::now_v7())
        .bind(self.workspace.0)
        .bind(agent.0)
        .bind(self.kind)
        .bind(fingerprint.0)
        .bind(replace_nul(&truncate(summary, MAX_SUMMARY_LEN)))
        .bind(text)
        .bind(lifetime_seconds.cast_signed())
        .bind(self.kind.max_pending())
        .bind(user.map(|user| user.0))
        .execute(&mut *transaction)
        .await?;
        let Some(case) = self
            .find_open(&mut *transaction, agent, fingerprint)
            .await?
        else {
            let most = self.kind.max_pending();
            let what = self.kind.section();
            let message = format!(
                "an agent may have {most} {what} pending; wait until a person has decided some"
            );
            return Err(Failure::new(FailureCode::RateLimited, message));
        };
        if inserted.rows_affected() > 0 {
            let summary = format!("{} ({}/{})", case.summary, self.kind.section(), case.id);
            let event = OutboxEvent {
                workspace: self.workspace.0,
                event: self.kind.event(),
                summary,
                data: json!(case.view()),
            };
            outbox::publish(&mut transaction, &event, None).await?;
        }
        transaction.commit().await?;
        Ok(case)
    }

    async fn find_open(
        self,
        db: impl PgExecutor<'_>,
        agent: AgentId,
        fingerprint: Digest,
    ) -> sqlx::Result<Option<Case>> {
        select!("WHERE agent_id = $4 AND fingerprint = $5 AND expires_at > now() AND stored_status IN ('pending', 'approved', 'denied') ORDER BY stored_status = 'pending', id DESC")
            .bind(self.workspace.0)
            .bind(self.kind)
            .bind(MAX_LISTED_LEN)
            .bind(agent.0)
            .bind(fingerprint.0)
            .fetch_optional(db)
            .await
    }

    /// With all of its detail.
    pub async fn find(self, db: impl PgExecutor<'_>, id: &str) -> sqlx::Result<Option<Case>> {
        let query = select!("WHERE id = $4")
            .bind(self.workspace.0)
            .bind(self.kind)
            .bind(i32::MAX);
        query
            .bind(id.trim().parse::<Uuid>().ok())
            .fetch_optional(db)
            .await
    }

    /// Newest first.
    pub fn listing(
        self,
        agent: Option<Uuid>,
        users: Option<&[Uuid]>,
        status: Option<Status>,
        search: Search<'_>,
        before: Option<Uuid>,
        limit: i64,
    ) -> Listing<Case> {
        select!(
            Listing::new,
            "WHERE ($4 IS NULL OR agent_id = $4) AND ($5 IS NULL OR (status = $5 AND ($5 = 'expired' OR stored_status = $5)))
                AND ($8 IS NULL OR summary ILIKE $8) AND ($9 IS NULL OR user_id = ANY($9)) AND id < $6 ORDER BY id DESC LIMIT $7"
        )
        .bind(self.workspace.0)
        .bind(self.kind)
        .bind(MAX_LISTED_LEN)
        .bind(agent)
        .bind(status)
        .bind(before.unwrap_or(Uuid::max()))
        .bind(limit)
        .bind(search.pattern())
        .bind(users)
    }

    pub fn missing(self) -> ApiError {
        ApiError::not_found(format!(
            "there is none with that id among the {}",
            self.kind.section()
        ))
    }

    /// To be called in a transaction. Only the first decision counts.
    ///
    /// An approval or a denial then stands for as long as the case could have waited.
    pub async fn decide(
        self,
        db: &mut PgConnection,
        actor: Actor,
        id: &str,
        decision: Status,
        reply: Option<&str>,
    ) -> Result<Case, ApiError> {
        let decided = sqlx::query(
            "UPDATE cases SET status = $4, reply = $5, decided_at = now(), decided_by = $6, expires_at = now() + (expires_at - created_at)
            WHERE workspace_id = $1 AND topic = $2 AND id = $3 AND status = 'pending' AND expires_at > now()
            RETURNING pg_notify($7, '')",
        )
        .bind(self.workspace.0)
        .bind(self.kind)
        .bind(id.trim().parse::<Uuid>().ok())
        .bind(decision)
        .bind(reply.map(replace_nul))
        .bind(actor.to_string())
        .bind(CHANNEL)
        .execute(&mut *db)
        .await?;
        let case = self
            .find(&mut *db, id)
            .await?
            .ok_or_else(|| self.missing())?;
        if decided.rows_affected() == 0 {
            return Err(ApiError::conflict(match case.decider() {
                Some(who) => format!(
                    "it was already decided, by {who}, and is now {}",
                    case.status.name()
                ),
                None if case.status == Status::Withdrawn => "its caller has withdrawn it".into(),
                None => format!(
                    "it expired undecided at {}",
                    case.expires_at.format("%F %T UTC")
                ),
            }));
        }
        let mut detail = json!({"agent": case.agent});
        if let Some(tool) = case.detail().unwrap_or_default().remove("tool_name") {
            detail["tool_name"] = tool;
        }
        if let Some(user) = case.user_id {
            detail["user_id"] = json!(user);
        }
        let target = format!("{}.{}", self.kind.section().replace('-', "_"), case.id);
        audit::record(
            db,
            actor,
            &[AuditEvent::new(
                self.workspace.0,
                decision.audit_action(),
                target,
                detail,
            )],
        )
        .await?;
        Ok(case)
    }
}

/// A workspace's cases with these ids, of any kind, as a list has them.
pub fn with_ids(workspace: WorkspaceId, ids: &[Uuid]) -> Listing<Case> {
    select!(Listing::new, "WHERE id = ANY($4)")
        .bind(workspace.0)
        .bind(None::<CaseKind>)
        .bind(MAX_LISTED_LEN)
        .bind(ids)
}

/// The audit log keeps the decisions.
pub async fn forget_old(db: impl PgExecutor<'_>) -> sqlx::Result<()> {
    sqlx::query("DELETE FROM cases WHERE expires_at < now() - interval '90 days'")
        .execute(db)
        .await
        .map(drop)
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or_default(),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or_default(),
        _ => 0,
    }
}
