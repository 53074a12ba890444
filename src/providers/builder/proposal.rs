//! A proposed change to one agent, worked out so that a person can see what it would do.

use std::collections::BTreeSet;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::Subject;
use crate::approvals::CaseKind;
use crate::approvals::case_store::{CaseStore, MAX_LIFETIME_SECONDS, NewCase};
use crate::config::{self, AgentId, Diagnostic, Reader};
use crate::json::merge;
use crate::mcp::Failure;
use crate::providers::BuiltIn;
use crate::tool::{Builtin, Invocation};

/// The detail of a proposal's case.
#[derive(Serialize, Deserialize)]
pub struct Proposal {
    rationale: Option<String>,
    pub request_id: Option<Uuid>,
    patch: Value,
    tools_added: Vec<Arc<str>>,
    tools_removed: Vec<Arc<str>>,
    /// Tools that need approval now, and would not.
    approvals_lifted: Vec<Arc<str>>,
    warnings: Vec<String>,
    pub before: config::Agent,
    pub after: config::Agent,
}

/// Propose a change to an agent's config. It takes effect only if an admin accepts it while the agent is still as it is
/// now. The result shows the tools that it adds and removes: check them.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Propose {
    /// Its name or id.
    agent: String,
    /// A JSON merge patch on the `config` from get_agent. Null removes a key, and a list replaces the whole list, so
    /// repeat what should stay. Its keys: tools, exclude_tools and always_ask, which are lists of names or patterns with
    /// *; budget {cents_per_day, cents_per_month}; rate_limit {per_second, burst}; approval_wait_seconds;
    /// approval_expiry_seconds; workspace_db {enabled, read_only, allow_apply_migration}; code_execution {enabled, skills};
    /// files {read, write}; memory_enabled; tool_search; observability_enabled; record_payloads; enabled.
    patch: Map<String, Value>,
    /// Why, for the admin who decides.
    #[schemars(length(max = 10_000))]
    rationale: Option<String>,
    /// The config request that this answers. Accepting the proposal accepts it too.
    request_id: Option<String>,
}

impl Builtin for Propose {
    const NAME: &str = "propose_agent_patch";
    const IS_READ_ONLY: bool = false;
    type State = BuiltIn;

    async fn run(self, built_in: &BuiltIn, invocation: Invocation<'_>) -> Result<Value, Failure> {
        let (workspace, db) = (
            invocation.agent.workspace,
            &mut *invocation.services.db.acquire().await?,
        );
        let subject = Subject::find(db, invocation.agent, built_in, &self.agent).await?;
        let mut proposal = Proposal::new(&subject, self.patch.into(), self.rationale)?;
        if let Some(id) = self.request_id.filter(|id| !id.is_empty()) {
            let request = CaseStore {
                workspace,
                topic: CaseKind::ConfigRequest,
            }
            .find(&mut *db, &id)
            .await?;
            let request = request.filter(|request| request.agent_id == subject.row.id);
            proposal.request_id = Some(
                request
                    .ok_or_else(|| {
                        Failure::not_found("that agent has no request with this `request_id`")
                    })?
                    .id,
            );
        }
        let (agent, summary) = (AgentId(subject.row.id), proposal.summary());
        let filing = NewCase {
            agent,
            summary,
            detail: json!(proposal),
            lifetime_seconds: MAX_LIFETIME_SECONDS,
        };
        let case = CaseStore {
            workspace,
            topic: CaseKind::Proposal,
        }
        .file(db, filing)
        .await?;
        let Proposal {
            tools_added,
            tools_removed,
            approvals_lifted,
            warnings,
            ..
        } = proposal;
        Ok(json!({
            "proposal_id": case.id,
            "status": case.status,
            "tools_added": tools_added,
            "tools_removed": tools_removed,
            "approvals_lifted": approvals_lifted,
            "warnings": warnings,
        }))
    }
}

fn invalid(problems: &[Diagnostic]) -> Failure {
    Failure::invalid_arguments(Vec::from_iter(problems.iter().map(ToString::to_string)).join("\n"))
}

impl Proposal {
    fn new(
        subject: &Subject<'_>,
        patch: Value,
        rationale: Option<String>,
    ) -> Result<Self, Failure> {
        let (before, mut patched) = (subject.config.clone(), json!(subject.config));
        merge(&mut patched, &patch);
        let after = match Reader::read::<config::Agent>(&patched, "patch") {
            (Some(after), problems) if problems.is_empty() => after,
            (_, problems) => return Err(invalid(&problems)),
        };
        if after == before {
            return Err(Failure::invalid_arguments("the patch changes nothing"));
        }
        let misspelt = subject.misspelt_guards(&after);
        if !misspelt.is_empty() {
            return Err(invalid(&misspelt));
        }
        let [old, new] = [&before, &after].map(|config| subject.tools_with(config));
        let lacking =
            |these: &BTreeSet<Arc<str>>, those| these.difference(those).cloned().collect();
        Ok(Self {
            rationale,
            request_id: None,
            patch,
            tools_added: lacking(&new, &old),
            tools_removed: lacking(&old, &new),
            approvals_lifted: new
                .iter()
                .filter(|name| before.requires_approval(name) && !after.requires_approval(name))
                .cloned()
                .collect(),
            warnings: after.warnings(&new.iter().map(|name| &**name).collect()),
            before,
            after,
        })
    }

    /// The counts come first, so that a long patch cannot push them out of sight.
    fn summary(&self) -> String {
        let [added, removed, lifted] = [
            &self.tools_added,
            &self.tools_removed,
            &self.approvals_lifted,
        ]
        .map(Vec::len);
        format!(
            "would gain {added} and lose {removed} of its tools, and stop asking for {lifted}, by the patch {}",
            self.patch
        )
    }
}
