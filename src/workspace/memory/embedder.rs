//! The client for the operator's OpenAI-compatible embeddings endpoint.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use url::Url;

use crate::config::Secret;
use crate::http::{USER_AGENT, collect};

/// For this long after a failure, calls fail at once instead of waiting for the endpoint again.
const FAILURE_COOLDOWN: Duration = Duration::from_secs(2);
/// Texts are truncated to this many bytes, which hosted models accept.
const MAX_TEXT_LEN: usize = 8_000;
const MAX_RESPONSE_LEN: usize = 64 << 20;
const MAX_DIMENSIONS: usize = 16_000;

pub struct Embedder {
    client: reqwest::Client,
    url: Url,
    pub model: String,
    key: Option<Secret>,
    failed_at: Mutex<Option<Instant>>,
}

#[derive(Debug, PartialEq)]
pub enum EmbedError {
    /// The endpoint works, but does not accept one of the texts.
    Rejected,
    Unavailable,
}

enum RequestError {
    Rejected,
    /// Has the cause, for the log.
    Failed(String),
}

impl RequestError {
    fn failed(cause: &str) -> Self {
        Self::Failed(cause.to_owned())
    }
}

#[derive(Deserialize)]
struct EmbeddingsResponse {
    data: Vec<Embedding>,
}

#[derive(Deserialize)]
struct Embedding {
    #[serde(default)]
    index: usize,
    embedding: Vec<f32>,
}

impl Embedder {
    /// `url` is either the API's base URL, as OpenAI's clients take it, or the endpoint's full URL.
    pub fn new(mut url: Url, model: String, key: Option<Secret>) -> reqwest::Result<Self> {
        let base_path = url
            .path()
            .trim_end_matches('/')
            .trim_end_matches("/embeddings");
        let path = format!("{base_path}/embeddings");
        url.set_path(&path);
        let client = reqwest::Client::builder().user_agent(USER_AGENT).build()?;
        Ok(Self {
            client,
            url,
            model,
            key,
            failed_at: Mutex::default(),
        })
    }

    /// Returns one unit vector for each of `texts`, in the same order.
    pub async fn embed(
        &self,
        texts: &[&str],
        timeout: Duration,
    ) -> Result<Vec<Vec<f32>>, EmbedError> {
        if self.is_cooling_down() {
            return Err(EmbedError::Unavailable);
        }
        match self.request(texts, timeout).await {
            Ok(vectors) => {
                self.mark_healthy();
                Ok(vectors)
            }
            Err(RequestError::Rejected) => {
                self.mark_healthy();
                Err(EmbedError::Rejected)
            }
            Err(RequestError::Failed(cause)) => {
                self.mark_failed(&cause);
                Err(EmbedError::Unavailable)
            }
        }
    }

    fn is_cooling_down(&self) -> bool {
        let failed_at = *self.failed_at.lock();
        failed_at.is_some_and(|at| at.elapsed() < FAILURE_COOLDOWN)
    }

    fn mark_healthy(&self) {
        *self.failed_at.lock() = None;
    }

    /// Logs only the first failure of an outage.
    fn mark_failed(&self, cause: &str) {
        let previous_failure = self.failed_at.lock().replace(Instant::now());
        if previous_failure.is_none() {
            tracing::warn!(
                cause,
                "the embedder fails; memories are stored without vectors until it works again"
            );
        }
    }

    async fn request(
        &self,
        texts: &[&str],
        timeout: Duration,
    ) -> Result<Vec<Vec<f32>>, RequestError> {
        let input: Vec<_> = texts
            .iter()
            .map(|text| &text[..text.floor_char_boundary(MAX_TEXT_LEN)])
            .collect();
        let mut request = self
            .client
            .post(self.url.clone())
            .timeout(timeout)
            .json(&json!({"model": self.model, "input": input}));
        if let Some(key) = &self.key {
            request = request.bearer_auth(key.expose());
        }
        let response = request
            .send()
            .await
            .map_err(|error| RequestError::Failed(error.without_url().to_string()))?;
        match response.status().as_u16() {
            200 => {}
            400 | 413 | 422 => return Err(RequestError::Rejected),
            status => return Err(RequestError::Failed(format!("it answered {status}"))),
        }
        let body = http::Response::from(response).into_body();
        let body = collect(body, MAX_RESPONSE_LEN, None)
            .await
            .map_err(|_| RequestError::failed("its answer broke off"))?;
        let response: EmbeddingsResponse = serde_json::from_slice(&body)
            .map_err(|_| RequestError::failed("its answer holds no embeddings"))?;
        match unit_vectors(response.data) {
            Some(vectors) if vectors.len() == texts.len() => Ok(vectors),
            _ => Err(RequestError::failed(
                "its answer does not hold one sound vector for each text",
            )),
        }
    }
}

/// Sorts and normalizes the embeddings. Returns `None` if one cannot be normalized, or if their
/// dimensions differ or are too many.
fn unit_vectors(mut embeddings: Vec<Embedding>) -> Option<Vec<Vec<f32>>> {
    embeddings.sort_by_key(|item| item.index);
    let dimensions = embeddings.first().map_or(0, |item| item.embedding.len());
    let mut vectors = Vec::with_capacity(embeddings.len());
    for Embedding { embedding, .. } in embeddings {
        let norm = embedding.iter().map(|x| x * x).sum::<f32>().sqrt();
        if !norm.is_normal() || embedding.len() != dimensions || dimensions > MAX_DIMENSIONS {
            return None;
        }
        vectors.push(embedding.iter().map(|x| x / norm).collect());
    }
    Some(vectors)
}
