//! Notes on an approval how its call has ended, and sends the event `approval.ran`.

use serde_json::{Value, json};
use sqlx::{Connection, PgConnection};

use super::Approval;
use super::case::{CaseKind, Outcome};
use super::case_store::CaseStore;
use crate::config::Event;
use crate::mcp::FailureCode;
use crate::store::BEGIN_WRITE;
use crate::store::outbox::{self, OutboxEvent};

/// Nothing that the model or the upstream has written is among them.
const EVENT_MEMBERS: [&str; 9] = [
    "id",
    "agent",
    "deployed_agent_id",
    "user",
    "user_id",
    "tool_name",
    "outcome",
    "error_code",
    "ended_at",
];

/// A call that was not run is noted only on an approval that still stands.
pub(super) async fn record(
    db: &mut PgConnection,
    approval: Approval,
    outcome: Outcome,
    code: Option<FailureCode>,
) -> sqlx::Result<()> {
    let mut transaction = db.begin_with(BEGIN_WRITE).await?;
    let update = sqlx::query(
        "UPDATE cases SET outcome = $2, error_code = $3, ended_at = now()
        WHERE id = $1 AND status = CASE $2 WHEN 'not_run' THEN 'approved' ELSE 'used' END",
    );
    let code = code.map(FailureCode::as_str);
    let updated = update
        .bind(approval.id)
        .bind(outcome)
        .bind(code)
        .execute(&mut *transaction)
        .await?;
    let cases = CaseStore {
        workspace: approval.workspace,
        kind: CaseKind::Approval,
    };
    if updated.rows_affected() > 0
        && let Some(case) = cases
            .find(&mut *transaction, &approval.id.to_string())
            .await?
        && let Value::Object(mut data) = json!(case.view())
    {
        data.retain(|key, _| EVENT_MEMBERS.contains(&key.as_str()));
        let tool = data
            .get("tool_name")
            .and_then(Value::as_str)
            .unwrap_or_default();
        let ending = match outcome {
            Outcome::Succeeded => "has succeeded",
            Outcome::Failed => "has failed",
            Outcome::Unknown => "was cut off, and may have acted",
            Outcome::NotRun => "could not be run",
            Outcome::Suspended => "waits for another approval",
        };
        let cause = code
            .map(|code| format!(", with {code}"))
            .unwrap_or_default();
        let event = OutboxEvent {
            workspace: approval.workspace.0,
            event: Event::ApprovalRan,
            summary: format!(
                "The approved call of {tool} by {} {ending}{cause} (approvals/{})",
                case.agent, case.id
            ),
            data: data.into(),
        };
        outbox::publish(&mut transaction, &event, None).await?;
    }
    transaction.commit().await
}
