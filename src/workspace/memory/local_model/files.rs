//! The model's files: those in the operator's folder, or else a download from the model hub, which is kept in the cache.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;

use super::NAME;
use crate::config::{Digest, hex};
use crate::http::{USER_AGENT, collect};

const DEFAULT_HUB: &str = "https://huggingface.co";
const MAX_FILE_LEN: usize = 128 << 20;

/// Its digest is checked, so all replicas make the same vectors, whatever the hub serves later.
pub struct ModelFile {
    name: &'static str,
    sha256: &'static str,
}

pub const VOCABULARY: ModelFile = ModelFile {
    name: "vocab.txt",
    sha256: "07eced375cec144d27c900241f3e339478dec958f92fddbc551f295c992038a3",
};
pub const WEIGHTS: ModelFile = ModelFile {
    name: "model.safetensors",
    sha256: "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db",
};

impl ModelFile {
    fn is(&self, content: &[u8]) -> bool {
        tokio::task::block_in_place(|| hex(&Digest::of(content).0) == self.sha256)
    }
}

pub struct ModelFiles {
    folder: PathBuf,
    /// Where a file comes from that the folder lacks.
    hub: Option<String>,
}

impl ModelFiles {
    pub fn in_folder(folder: &Path) -> anyhow::Result<Self> {
        for ModelFile { name, .. } in [VOCABULARY, WEIGHTS] {
            ensure!(
                folder.join(name).is_file(),
                "{} has no {name}; it needs that file of the model sentence-transformers/{NAME}",
                folder.display()
            );
        }
        Ok(Self {
            folder: folder.to_owned(),
            hub: None,
        })
    }

    /// `HF_ENDPOINT` names a mirror, as it does for the hub's own clients.
    pub fn from_hub(cache: &Path) -> Self {
        let hub = std::env::var("HF_ENDPOINT").unwrap_or_else(|_| DEFAULT_HUB.into());
        Self {
            folder: cache.join("models").join(NAME),
            hub: Some(hub.trim_end_matches('/').into()),
        }
    }

    pub(super) async fn read(&self, file: &ModelFile) -> anyhow::Result<Bytes> {
        let path = self.folder.join(file.name);
        let stored = tokio::fs::read(&path).await;
        let Some(hub) = &self.hub else {
            let content = stored.with_context(|| path.display().to_string())?;
            ensure!(
                file.is(&content),
                "{} is not that of {NAME}",
                path.display()
            );
            return Ok(content.into());
        };
        if let Ok(content) = stored
            && file.is(&content)
        {
            return Ok(content.into());
        }
        tracing::info!(file = file.name, "downloading the embedding model {NAME}");
        let url = format!(
            "{hub}/sentence-transformers/{NAME}/resolve/main/{}",
            file.name
        );
        let content = download(&url).await?;
        ensure!(
            file.is(&content),
            "the hub's {} is not the expected one",
            file.name
        );
        // A file that is written only in part fails the check above, and is downloaded again.
        let write = async {
            tokio::fs::create_dir_all(&self.folder).await?;
            tokio::fs::write(&path, &content).await
        };
        if let Err(error) = write.await {
            tracing::warn!(%error, path = %path.display(), "cannot keep the embedding model, so the next start downloads it again");
        }
        Ok(content)
    }
}

async fn download(url: &str) -> anyhow::Result<Bytes> {
    let client = reqwest::Client::builder()
        .user_agent(USER_AGENT)
        .connect_timeout(Duration::from_secs(10))
        .read_timeout(Duration::from_secs(300))
        .build()?;
    let response = client
        .get(url)
        .send()
        .await
        .and_then(reqwest::Response::error_for_status);
    let response = response.map_err(reqwest::Error::without_url)?;
    let body = collect(
        http::Response::from(response).into_body(),
        MAX_FILE_LEN,
        None,
    )
    .await;
    body.ok().context("the download broke off")
}
