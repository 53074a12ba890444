//! A proposed change to one agent, with its effects computed so that an admin can review them.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::TargetAgent;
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
    /// Tools that need approval now, and would not need it after the patch.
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
    /// *; budget {cents_per_day, cents_per_month, calls_per_day, calls_per_month}; rate_limit {per_second, burst}; approval_wait_seconds;
    /// approval_expiry_seconds; workspace_db {enabled, read_only, allow_apply_migration}; code_execution {enabled, skills, scripts};
    /// writes (allow, ask or deny); rules [{tools, when: {path: {gt: 500}}, then, reason}]; redact {fields, patterns}; max_result_kb;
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
        let workspace = invocation.agent.workspace;
        let db = &mut *invocation.db().await?;
        let target = TargetAgent::find(db, invocation.agent, built_in, &self.agent).await?;
        let mut proposal = Proposal::new(&target, self.patch.into(), self.rationale)?;
        if let Some(id) = self.request_id.filter(|id| !id.is_empty()) {
            let requests = CaseStore {
                workspace,
                kind: CaseKind::ConfigRequest,
            };
            let request = requests.find(&mut *db, &id).await?;
            let Some(request) = request.filter(|request| request.agent_id == target.row.id) else {
                return Err(Failure::not_found(
                    "that agent has no request with this `request_id`",
                ));
            };
            proposal.request_id = Some(request.id);
        }
        let new_case = NewCase {
            user: None,
            agent: AgentId(target.row.id),
            summary: proposal.summary(),
            detail: json!(proposal),
            lifetime_seconds: MAX_LIFETIME_SECONDS,
        };
        let proposals = CaseStore {
            workspace,
            kind: CaseKind::Proposal,
        };
        let case = proposals.create(db, new_case).await?;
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

fn invalid_patch(diagnostics: &[Diagnostic]) -> Failure {
    let lines: Vec<_> = diagnostics.iter().map(ToString::to_string).collect();
    Failure::invalid_arguments(lines.join("\n"))
}

impl Proposal {
    fn new(
        target: &TargetAgent<'_>,
        patch: Value,
        rationale: Option<String>,
    ) -> Result<Self, Failure> {
        let before = target.config.clone();
        let mut patched = json!(before);
        merge(&mut patched, &patch);
        let after = match Reader::read::<config::Agent>(&patched, "patch") {
            (Some(after), diagnostics) if diagnostics.is_empty() => after,
            (_, diagnostics) => return Err(invalid_patch(&diagnostics)),
        };
        if after == before {
            return Err(Failure::invalid_arguments("the patch changes nothing"));
        }
        let misspelt = target.misspelt_guards(&after);
        if !misspelt.is_empty() {
            return Err(invalid_patch(&misspelt));
        }
        let tools_before = target.tools_with(&before);
        let tools_after = target.tools_with(&after);
        let approvals_lifted = tools_after
            .iter()
            .filter(|name| before.requires_approval(name) && !after.requires_approval(name))
            .cloned()
            .collect();
        let mut warnings = after.warnings(&tools_after.iter().map(|name| &**name).collect());
        let loosened = [
            ("writes", after.writes < before.writes),
            ("rules", config::loosens_rules(&before.rules, &after.rules)),
            ("redact", !after.redact.covers(&before.redact)),
        ];
        for (key, _) in loosened.iter().filter(|(_, is_loosened)| *is_loosened) {
            warnings.insert(0, format!("it loosens `{key}`"));
        }
        Ok(Self {
            rationale,
            request_id: None,
            patch,
            tools_added: tools_after.difference(&tools_before).cloned().collect(),
            tools_removed: tools_before.difference(&tools_after).cloned().collect(),
            approvals_lifted,
            warnings,
            before,
            after,
        })
    }

    /// The counts come first, so that a long patch cannot push them out of sight.
    fn summary(&self) -> String {
        let added = self.tools_added.len();
        let removed = self.tools_removed.len();
        let lifted = self.approvals_lifted.len();
        format!(
            "would gain {added} and lose {removed} of its tools, and stop asking for {lifted}, by the patch {}",
            self.patch
        )
    }
}
