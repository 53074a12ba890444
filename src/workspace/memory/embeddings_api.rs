//! The client for the operator's OpenAI-compatible embeddings endpoint.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::{EmbedError, MAX_BATCH_SIZE};
use crate::config::Secret;
use crate::http::{USER_AGENT, collect, retry_after_seconds};
use crate::json::truncate;

const UNREACHABLE: &str = "the embedder is unreachable just now";
/// For this long after a failure, calls fail at once instead of waiting for the endpoint again.
const FAILURE_COOLDOWN: Duration = Duration::from_secs(2);
/// Texts are truncated to this many bytes, which hosted models accept.
const MAX_TEXT_LEN: usize = 8_000;
/// A text that the embedder refuses is halved until it is this short. Small models take 256 tokens.
const MIN_SHORTENED_LEN: usize = 256;
/// Azure may ask for a day.
const MAX_PAUSE: Duration = Duration::from_secs(60);
const MAX_RESPONSE_LEN: usize = 64 << 20;
const MAX_DIMENSIONS: usize = 16_000;

pub struct EmbeddingsApi {
    client: reqwest::Client,
    url: Url,
    pub model: String,
    key: Option<Secret>,
    /// Set while it fails. It is not asked before then.
    retry_at: Mutex<Option<Instant>>,
    /// Those of its last vector, or zero. A model can be replaced under its old name.
    dimensions: AtomicUsize,
    pace: Mutex<BackfillPace>,
}

/// A batch may be more than the embedder's quota for a minute, or more than it can do in time.
struct BackfillPace {
    batch_size: usize,
    paused_until: Instant,
}

/// Each has its cause, for the log.
enum RequestError {
    Rejected(String),
    /// It is rate limited or slow, and asks for this pause.
    Busy(String, Duration),
    /// One of the texts may still be to blame: several servers answer 500 to one that is too long.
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

impl EmbeddingsApi {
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
            retry_at: Mutex::default(),
            dimensions: AtomicUsize::new(0),
            pace: Mutex::new(BackfillPace {
                batch_size: MAX_BATCH_SIZE,
                paused_until: Instant::now(),
            }),
        })
    }

    /// Returns one unit vector for each of `texts`, in the same order.
    pub async fn embed(
        &self,
        texts: &[&str],
        timeout: Duration,
    ) -> Result<Vec<Vec<f32>>, EmbedError> {
        if self.is_cooling_down() {
            return Err(EmbedError::Unavailable(UNREACHABLE));
        }
        let outcome = tokio::time::timeout(timeout, self.request_shortened(texts)).await;
        let has_timed_out = outcome.is_err();
        match outcome.unwrap_or_else(|_| {
            Err(RequestError::Busy(
                "it did not answer in time".into(),
                Duration::ZERO,
            ))
        }) {
            Ok(vectors) => {
                self.mark_healthy();
                let mut pace = self.pace.lock();
                pace.batch_size = pace.batch_size.max(texts.len() + 1).min(MAX_BATCH_SIZE);
                Ok(vectors)
            }
            Err(RequestError::Busy(cause, pause)) => {
                let mut pace = self.pace.lock();
                pace.paused_until = Instant::now() + pause.min(MAX_PAUSE);
                match texts.len() {
                    1 => self.mark_failed(&cause, pause.min(MAX_PAUSE)),
                    count => pace.batch_size = pace.batch_size.min(count / 2),
                }
                Err(if has_timed_out {
                    EmbedError::TimedOut
                } else {
                    EmbedError::Unavailable(UNREACHABLE)
                })
            }
            Err(RequestError::Rejected(cause)) => {
                self.mark_healthy();
                if let [text] = texts {
                    tracing::warn!(
                        cause,
                        bytes = text.len(),
                        "the embedder refuses a text, so only its words are searched"
                    );
                }
                Err(EmbedError::Rejected)
            }
            Err(RequestError::Failed(cause)) => {
                self.mark_failed(&cause, Duration::ZERO);
                Err(EmbedError::Unavailable(UNREACHABLE))
            }
        }
    }

    /// For a text that takes the embedder too long. `None` if its start does too.
    pub async fn embed_start(&self, text: &str, timeout: Duration) -> Option<Vec<Vec<f32>>> {
        let texts = [text];
        let request = tokio::time::timeout(timeout, self.request(&texts, MIN_SHORTENED_LEN));
        let vectors = request.await.ok()?.ok()?;
        self.mark_healthy();
        // The embedder may only have been slow for a moment.
        let whole = tokio::time::timeout(timeout / 6, self.request(&texts, MAX_TEXT_LEN));
        if let Ok(Ok(vectors)) = whole.await {
            return Some(vectors);
        }
        tracing::info!(
            bytes = text.len(),
            "the embedder takes too long over a text, so only its start is embedded"
        );
        Some(vectors)
    }

    /// A single text that is refused is tried shorter. With several, the caller has to find out which is to blame.
    async fn request_shortened(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>, RequestError> {
        let (cause, may_pass) = match self.request(texts, MAX_TEXT_LEN).await {
            Err(RequestError::Rejected(cause)) => (cause, false),
            Err(RequestError::Failed(cause)) => (cause, true),
            outcome => return outcome,
        };
        // The texts are to blame only if a harmless one is taken. A wrong model, say, makes every request fail.
        match self.request(&["hello"], MAX_TEXT_LEN).await {
            Ok(_) => {}
            Err(RequestError::Rejected(cause)) => return Err(RequestError::Failed(cause)),
            Err(error) => return Err(error),
        }
        if may_pass && let Ok(vectors) = self.request(texts, MAX_TEXT_LEN).await {
            return Ok(vectors);
        }
        let [text] = texts else {
            return Err(RequestError::Rejected(cause));
        };
        let mut len = text.len().min(MAX_TEXT_LEN);
        while len > MIN_SHORTENED_LEN {
            len /= 2;
            match self.request(texts, len).await {
                Ok(vectors) => {
                    tracing::info!(
                        cause,
                        bytes = len,
                        "the embedder refuses a long text, so only its start is embedded"
                    );
                    return Ok(vectors);
                }
                Err(RequestError::Rejected(_) | RequestError::Failed(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Err(RequestError::Rejected(cause))
    }

    /// How many texts the backfill may send at once. Zero while it has to pause.
    pub fn backfill_batch_size(&self) -> usize {
        let pace = self.pace.lock();
        if Instant::now() < pace.paused_until {
            0
        } else {
            pace.batch_size
        }
    }

    pub fn dimensions(&self) -> usize {
        self.dimensions.load(Relaxed)
    }

    fn is_cooling_down(&self) -> bool {
        *self.retry_at.lock() > Some(Instant::now())
    }

    fn mark_healthy(&self) {
        *self.retry_at.lock() = None;
    }

    /// Logs only the first failure of an outage.
    fn mark_failed(&self, cause: &str, pause: Duration) {
        let retry_at = Instant::now() + pause.max(FAILURE_COOLDOWN);
        let previous_failure = self.retry_at.lock().replace(retry_at);
        if previous_failure.is_none() {
            tracing::warn!(
                cause,
                "the embedder fails; memories are stored without vectors until it works again"
            );
        }
    }

    async fn request(&self, texts: &[&str], max_len: usize) -> Result<Vec<Vec<f32>>, RequestError> {
        let input: Vec<_> = texts
            .iter()
            .map(|text| &text[..text.floor_char_boundary(max_len)])
            .collect();
        let mut request = self
            .client
            .post(self.url.clone())
            .json(&json!({"model": self.model, "input": input}));
        if let Some(key) = &self.key {
            request = request.bearer_auth(key.expose());
            // Azure's deployments take only Entra's tokens as bearer tokens.
            if self.url.path().contains("/openai/deployments/") {
                request = request.header("api-key", key.expose());
            }
        }
        let response = request
            .send()
            .await
            .map_err(|error| RequestError::Failed(error.without_url().to_string()))?;
        let status = response.status().as_u16();
        let pause = retry_after_seconds(response.headers()).unwrap_or_default();
        let body = http::Response::from(response).into_body();
        let body = collect(body, MAX_RESPONSE_LEN, None)
            .await
            .map_err(|_| RequestError::failed("its answer broke off"))?;
        let cause = || describe_refusal(status, &body);
        match status {
            200 => {}
            400 | 413 | 422 => return Err(RequestError::Rejected(cause())),
            429 => return Err(RequestError::Busy(cause(), Duration::from_secs(pause))),
            _ => return Err(RequestError::Failed(cause())),
        }
        let response: EmbeddingsResponse = serde_json::from_slice(&body)
            .map_err(|_| RequestError::failed("its answer holds no embeddings"))?;
        match unit_vectors(response.data) {
            Some(vectors) if vectors.len() == texts.len() => {
                self.dimensions.store(vectors[0].len(), Relaxed);
                Ok(vectors)
            }
            _ => Err(RequestError::failed(
                "its answer does not hold one sound vector for each text",
            )),
        }
    }
}

/// It has the error's code, and not its message, which may quote a memory or the key.
fn describe_refusal(status: u16, body: &[u8]) -> String {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let code = body["error"]["code"].as_str().unwrap_or_default();
    format!("it answered {status} {}", truncate(code, 80))
        .trim_end()
        .to_owned()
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
