//! What turns texts into vectors: the operator's embeddings API, or else the model that toolgate runs itself.

use std::time::Duration;

use super::embeddings_api::EmbeddingsApi;
use super::local_model::{self, LocalModel};
use super::{EmbedError, MAX_BATCH_SIZE};
use crate::config::WorkspaceId;

pub enum Embedder {
    Api(Box<EmbeddingsApi>),
    Local(LocalModel),
}

impl Embedder {
    /// It is stored with each vector, because those of different models cannot be compared.
    pub fn model(&self) -> &str {
        match self {
            Self::Api(api) => &api.model,
            Self::Local(_) => local_model::NAME,
        }
    }

    /// Zero until they are known.
    pub fn dimensions(&self) -> usize {
        match self {
            Self::Api(api) => api.dimensions(),
            Self::Local(_) => local_model::DIMENSIONS,
        }
    }

    /// Returns one unit vector for each of `texts`, in the same order.
    pub async fn embed(
        &self,
        workspace: WorkspaceId,
        texts: &[&str],
        timeout: Duration,
    ) -> Result<Vec<Vec<f32>>, EmbedError> {
        match self {
            Self::Api(api) => api.embed(texts, timeout).await,
            Self::Local(model) => model.embed(workspace, texts, timeout).await,
        }
    }

    /// For a text that has taken too long. The local model reads only the start of any.
    pub async fn embed_start(&self, text: &str, timeout: Duration) -> Option<Vec<Vec<f32>>> {
        match self {
            Self::Api(api) => api.embed_start(text, timeout).await,
            Self::Local(_) => None,
        }
    }

    /// How many texts the backfill may embed at once. Zero while it has to pause.
    pub fn backfill_batch_size(&self) -> usize {
        match self {
            Self::Api(api) => api.backfill_batch_size(),
            Self::Local(_) => MAX_BATCH_SIZE / 2,
        }
    }
}
