//! `toolgate backup` and `toolgate restore`.

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use clap::Args;
use url::Url;
use uuid::Uuid;

use super::{cancel_on_signal, print, printable, variable};
use crate::backup::{self, Installation, Manifest, Progress};
use crate::store::{Cipher, DataDir, read_text};

#[derive(Args)]
#[command(after_help = "For a PostgreSQL server of your own, set DATABASE_URL.")]
pub struct Command {
    file: PathBuf,
    /// The data folder, as for `serve` [default: the platform's data folder]
    #[arg(long, env = "TOOLGATE_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The bucket that has the files, as for `serve` [default: the data folder]
    #[arg(long, env = "TOOLGATE_FILES_URL", value_name = "URL")]
    files_url: Option<Url>,
    /// Leave out the tables and memories of the workspace with this id; repeatable
    #[arg(long, value_name = "ID")]
    skip_database: Vec<Uuid>,
}

fn progress() -> anyhow::Result<Progress> {
    Ok(Progress {
        show: |step| eprintln!("{step}…"),
        stop: cancel_on_signal()?,
    })
}

fn contents(manifest: &Manifest) -> String {
    format!(
        "workspace databases: {}, files: {}",
        manifest.workspaces.len(),
        manifest.files
    )
}

/// PostgreSQL's messages can quote what an agent has stored.
fn safe_to_print(error: anyhow::Error) -> anyhow::Error {
    anyhow!(printable(&format!("{error:#}")))
}

impl Command {
    fn installation(&self) -> Installation {
        Installation {
            data_dir: self
                .data_dir
                .clone()
                .unwrap_or_else(|| DataDir::default_path("toolgate")),
            database_url: variable("DATABASE_URL"),
            files_url: self.files_url.clone(),
        }
    }

    pub async fn back_up(self) -> anyhow::Result<()> {
        let manifest = backup::create(
            &self.installation(),
            &self.skip_database,
            &self.file,
            &progress()?,
        )
        .await
        .map_err(safe_to_print)?;
        print(&format!(
            "Wrote {} ({}).\nIt does not hold the secret key, which a restore needs. Keep a copy of that elsewhere.\n",
            self.file.display(),
            contents(&manifest)
        ))
    }

    pub async fn restore(self) -> anyhow::Result<()> {
        let installation = self.installation();
        let key_file = installation.data_dir.join(DataDir::SECRET_KEY);
        let key = variable("TOOLGATE_SECRET_KEY").or_else(|| read_text(&key_file).ok());
        let key = key.with_context(|| {
            format!("a restore needs the secret key: set TOOLGATE_SECRET_KEY, or copy the old data folder's secret-key to {}", key_file.display())
        })?;
        let cipher =
            Cipher::new(key.trim()).context("the secret key must be 32 bytes in base64")?;
        let manifest = backup::restore(
            &self.file,
            &installation,
            &self.skip_database,
            cipher,
            &progress()?,
        )
        .await
        .map_err(safe_to_print)?;
        print(&format!(
            "Restored the backup of {} ({}).\nStart `toolgate serve` with the same settings and the same secret key.\n",
            manifest.created_at.format("%F %T UTC"),
            contents(&manifest)
        ))
    }
}
