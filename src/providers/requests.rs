//! Config requests: an agent asks for more than it has, and a person or the Builder takes it up.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::approvals::case_store::{CaseStore, MAX_LIFETIME_SECONDS, NewCase};
use crate::approvals::{CaseKind, Status};
use crate::mcp::Failure;
use crate::tool::{Builtin, Family, Invocation, Toolset};

pub fn family() -> Arc<Toolset> {
    Family::new("config_requests", Arc::new(()))
        .with::<RequestChange>()
        .finish()
}

/// Ask for a change to your own setup, such as a tool that you lack or a larger budget. Nothing changes until a person
/// accepts. Give `request` to file it. Later, give only the `request_id` that you got, to see what was decided.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RequestChange {
    /// What you need, and what for.
    #[schemars(length(min = 1, max = 10_000))]
    request: Option<String>,
    request_id: Option<String>,
}

impl Builtin for RequestChange {
    const NAME: &str = "agnt_request_config_change";
    const IS_READ_ONLY: bool = false;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let asked = self.request.map(|request| {
            (
                format!("requests: {request}"),
                json!({ "request": request }),
            )
        });
        file_or_read(
            invocation,
            CaseKind::ConfigRequest,
            ("request", asked),
            ("request_id", self.request_id),
        )
        .await
    }
}

/// For a tool that files a summary and a detail, or reads a case of the agent's by its id. Each comes after its argument's name.
pub(super) async fn file_or_read(
    invocation: Invocation<'_>,
    topic: CaseKind,
    (new_name, new): (&str, Option<(String, Value)>),
    (id_name, id): (&str, Option<String>),
) -> Result<Value, Failure> {
    let Invocation {
        agent,
        services,
        session,
        ..
    } = invocation;
    let case_store = CaseStore {
        workspace: agent.workspace,
        topic,
    };
    let case = match (id.filter(|id| !id.is_empty()), new) {
        (Some(id), _) => {
            let found = case_store
                .find(&mut *services.db.acquire().await?, &id)
                .await?;
            let unknown =
                || Failure::not_found(format!("you have filed nothing with that `{id_name}`"));
            found
                .filter(|case| case.agent_id == agent.id.0)
                .ok_or_else(unknown)?
        }
        (None, Some((summary, mut detail))) => {
            detail["session_id"] = json!((!session.is_empty()).then_some(session));
            let filing = NewCase {
                agent: agent.id,
                summary,
                detail,
                lifetime_seconds: MAX_LIFETIME_SECONDS,
            };
            case_store
                .file(&mut *services.db.acquire().await?, filing)
                .await?
        }
        (None, None) => {
            return Err(Failure::invalid_arguments(format!(
                "give either `{new_name}` or `{id_name}`"
            )));
        }
    };
    let mut result =
        json!({id_name: case.id, "status": case.status, topic.reply_name(): case.reply});
    if case.status == Status::Pending {
        result["next"] =
            format!("A person has been asked. Call again later with this `{id_name}`.").into();
    }
    Ok(result)
}
