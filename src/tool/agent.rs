//! An agent in the snapshot. A workspace's Builder is also an agent, with the workspace's id.

use std::sync::Arc;

use super::ToolTable;
use crate::approvals::ApprovalSettings;
use crate::config::{AgentId, Budget, Digest, FileAccess, Quotas, WorkspaceDb, WorkspaceId};
use crate::http::RateLimiter;
use crate::results::Mask;
use crate::store::RuntimeKey;
use crate::usage::Account;
use crate::workspace::skills::Skill;

#[derive(Clone)]
pub struct Agent {
    pub id: AgentId,
    pub workspace: WorkspaceId,
    pub keys: Box<[RuntimeKey]>,
    pub has_sign_in: bool,
    pub is_enabled: bool,
    pub records_payloads: bool,
    pub allows_sampling: bool,
    pub gets_logs: bool,
    pub rate_limiter: Arc<RateLimiter>,
    pub budget: Budget,
    pub user_budget: Budget,
    /// What it has spent against its budget.
    pub account: Arc<Account>,
    /// What its workspace has spent against its balance.
    pub workspace_account: Arc<Account>,
    pub approvals: ApprovalSettings,
    pub database: WorkspaceDb,
    pub files: FileAccess,
    /// The workspace's quotas.
    pub quotas: Quotas,
    pub mask: Option<Arc<Mask>>,
    /// `None` if its results are never cut.
    pub max_result_len: Option<usize>,
    pub skills: Vec<Arc<Skill>>,
    pub table: Arc<ToolTable>,
}

impl Agent {
    /// Its key with that digest, unless that has expired.
    pub fn key(&self, digest: Digest) -> Option<&RuntimeKey> {
        let key = self.keys.iter().find(|key| key.digest == digest);
        key.filter(|key| !key.is_expired())
    }

    /// Whether a call of the tool `name` would be checked and run in the same way under `other`, a later config.
    pub fn has_same_config_for(&self, other: &Self, name: &str) -> bool {
        let is_same_tool = match (self.table.tools.get(name), other.table.tools.get(name)) {
            (Some(tool), Some(other_tool)) => Arc::ptr_eq(tool, other_tool),
            _ => false,
        };
        let skills = self.skills.iter().map(Arc::as_ptr);
        let other_skills = other.skills.iter().map(Arc::as_ptr);
        is_same_tool
            && self.table.policy(name) == other.table.policy(name)
            && self.mask.as_ref().map(|mask| &mask.config)
                == other.mask.as_ref().map(|mask| &mask.config)
            && self.budget == other.budget
            && self.user_budget == other.user_budget
            && self.database == other.database
            && self.files == other.files
            && self.quotas == other.quotas
            && skills.eq(other_skills)
    }
}
