//! What a workspace has besides its config: a database, memories, files, leads, and the sandbox
//! that runs its skills.

pub mod db;
pub mod files;
mod janitor;
pub mod leads;
pub mod memory;
pub mod skills;

use std::sync::Arc;

/// The services that all workspaces share. They outlive config snapshots.
pub struct WorkspaceServices {
    pub databases: Arc<db::Databases>,
    pub memories: memory::Memories,
    pub files: files::Files,
    pub sandbox: skills::Sandbox,
}
