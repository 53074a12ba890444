//! An agent as the snapshot holds it. A workspace's Builder is one too, whose id is the workspace's.

use std::sync::Arc;

use super::{Bucket, Picks};
use crate::approvals::Terms;
use crate::config::{AgentId, Budget, Digest, Quotas, WorkspaceDb, WorkspaceId};
use crate::usage::{Spending, Wallet};
use crate::workspace::skills::Skill;

pub struct Agent {
    pub id: AgentId,
    pub workspace: WorkspaceId,
    pub keys: Box<[Digest]>,
    pub is_enabled: bool,
    pub records_payloads: bool,
    pub bucket: Arc<Bucket>,
    pub wallet: Arc<Wallet>,
    pub budget: Budget,
    pub spending: Arc<Spending>,
    pub approvals: Terms,
    pub database: WorkspaceDb,
    /// Its workspace's.
    pub quotas: Quotas,
    pub skills: Vec<Arc<Skill>>,
    pub picks: Picks,
}
