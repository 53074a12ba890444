//! Backs an installation up to one file, and restores that into an empty place.
//!
//! The file is a tar archive: the manifest, a dump of each database, the files' objects, and last a checksum of them all.

mod archive;
mod create;
mod programs;
mod restore;
mod script;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use url::Url;
use uuid::Uuid;

pub use create::create;
pub use restore::restore;

const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
const OWN_DUMP: &str = "toolgate.dump";
/// Before `WORKSPACE_ID`.
const WORKSPACE_DUMPS: &str = "workspaces/";
/// Before `WORKSPACE_ID/FILE_ID`.
const OBJECTS: &str = "files/";

/// Where an installation keeps its data.
pub struct Installation {
    pub data_dir: PathBuf,
    /// `None` for the embedded server.
    pub database_url: Option<String>,
    pub files_url: Option<Url>,
}

/// How a backup or a restore shows its steps, and is told to stop.
pub struct Progress {
    pub show: fn(&str),
    pub stop: CancellationToken,
}

impl Progress {
    fn fail_if_stopped(&self) -> anyhow::Result<()> {
        anyhow::ensure!(!self.stop.is_cancelled(), "it was interrupted");
        Ok(())
    }

    fn begin(&self, step: &str) -> anyhow::Result<()> {
        self.fail_if_stopped()?;
        (self.show)(step);
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub created_at: chrono::DateTime<chrono::Utc>,
    /// The number of toolgate's last migration.
    schema_version: i64,
    /// The PostgreSQL schema that has toolgate's tables.
    schema: String,
    /// They tell whether a secret key is the right one, and do not reveal it.
    key_marks: Vec<String>,
    /// The slugs of those that have a database. That of a deleted one is its id.
    pub workspaces: BTreeMap<Uuid, String>,
    pub files: usize,
}
