//! What the operator chooses when the gateway starts.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use base64::prelude::*;

use crate::config::{Digest, Secret, random_token};
use crate::store::{Cipher, DataDir, cache_dir, pem};
use crate::upstream::{AddressPolicy, Egress, Proxy, Rule};
use crate::workspace::memory::{Embedder, EmbeddingsApi, LocalModel, ModelFiles};

pub struct Settings {
    pub listen: SocketAddr,
    pub admin_listen: Option<SocketAddr>,
    pub public_url: Option<url::Url>,
    pub data_dir: PathBuf,
    pub database_url: Option<String>,
    pub admin_token: Option<String>,
    pub metrics_token: Option<String>,
    pub secret_key: Option<String>,
    pub workers: usize,
    pub allow_egress: Vec<Rule>,
    /// A URL that can hold a password.
    pub egress_proxy: Option<String>,
    pub upstream_ca: Option<PathBuf>,
    pub otlp_endpoint: Option<url::Url>,
    pub allow_origins: Vec<String>,
    pub trusted_proxies: Vec<ipnet::IpNet>,
    /// The certificate chain and the key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub files_url: Option<url::Url>,
    /// The API and the model.
    pub embeddings: Option<(url::Url, String)>,
    pub embeddings_key: Option<String>,
    pub model_dir: Option<PathBuf>,
    pub has_local_model: bool,
    pub usage_retention_days: Option<u32>,
    pub spool_limit: u64,
    pub max_request_len: usize,
    pub max_calls: u64,
    pub max_buffered: u64,
    pub drain: Duration,
}

impl Settings {
    pub(super) fn egress(&self) -> anyhow::Result<Egress> {
        let extra_roots = match &self.upstream_ca {
            Some(file) => pem::read(file, pem::certificates)?,
            None => Vec::new(),
        };
        let proxy = self.egress_proxy.as_deref().map(str::parse::<Proxy>);
        let proxy = proxy
            .transpose()
            .map_err(|reason| anyhow!("--egress-proxy: {reason}"))?;
        let policy = AddressPolicy(self.allow_egress.clone());
        Egress::new(policy, proxy, extra_roots).context("cannot use --upstream-ca")
    }

    pub(super) fn embedder(&self) -> anyhow::Result<Option<Embedder>> {
        if let Some((url, model)) = self.embeddings.clone() {
            let key = self.embeddings_key.clone().map(Secret::new);
            let api = EmbeddingsApi::new(url, model, key)?;
            return Ok(Some(Embedder::Api(Box::new(api))));
        }
        if !self.has_local_model {
            return Ok(None);
        }
        let files = match &self.model_dir {
            Some(folder) => ModelFiles::in_folder(folder).context("--model-dir")?,
            None => ModelFiles::from_hub(&cache_dir()?),
        };
        // It leaves most of the machine to the workers.
        let threads = self.workers.div_ceil(4) as u64;
        Ok(Some(Embedder::Local(LocalModel::new(files, threads))))
    }

    /// If the operator gives no token, one is made and kept in the data folder.
    pub(super) fn admin_token(&self, data_dir: &DataDir) -> anyhow::Result<String> {
        match &self.admin_token {
            Some(token) => Ok(token.clone()),
            None => Ok(data_dir.secret(DataDir::ADMIN_TOKEN, || random_token::<24>("tgo_"))?),
        }
    }

    /// If the operator gives no key, one is made and kept in the data folder.
    pub(super) fn cipher(&self, data_dir: &DataDir) -> anyhow::Result<Cipher> {
        let new_key = || BASE64_STANDARD.encode(Digest::of(random_token::<32>("")).0);
        let secret_key = match &self.secret_key {
            Some(key) => key.clone(),
            None => data_dir.secret(DataDir::SECRET_KEY, new_key)?,
        };
        Cipher::new(&secret_key)
            .context("the secret key must be 32 bytes in base64, as from `openssl rand -base64 32`")
    }
}
