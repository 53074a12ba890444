//! What a workspace keeps besides its config: a database, memories, files and leads. And the sandbox that runs its skills.

pub mod db;
pub mod files;
mod janitor;
pub mod leads;
pub mod memory;
pub mod skills;

use std::sync::Arc;

/// Shared by all workspaces, and outlives snapshots.
pub struct WorkspaceServices {
    pub databases: Arc<db::Databases>,
    pub memories: memory::Memories,
    pub files: files::Files,
    pub sandbox: skills::Sandbox,
}
