//! The operator's OpenAI-compatible embeddings endpoint.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use url::Url;

use crate::config::Secret;
use crate::http::{USER_AGENT, collect};

/// Calls do not wait again for an endpoint that has just failed.
const REST: Duration = Duration::from_secs(2);
/// Within what hosted models take.
const MAX_TEXT_LEN: usize = 8_000;
const MAX_ANSWER_LEN: usize = 64 << 20;

pub struct Embedder {
    client: reqwest::Client,
    url: Url,
    pub model: String,
    key: Option<Secret>,
    failed_at: Mutex<Option<Instant>>,
}

#[derive(Debug, PartialEq)]
pub enum EmbedError {
    /// It will not take one of these texts.
    Refused,
    Down,
}

#[derive(Deserialize)]
struct Answer {
    data: Vec<Embedding>,
}

#[derive(Deserialize)]
struct Embedding {
    #[serde(default)]
    index: usize,
    embedding: Vec<f32>,
}

impl Embedder {
    /// `url` is the API's base, as OpenAI's clients take it, or the endpoint itself.
    pub fn new(mut url: Url, model: String, key: Option<Secret>) -> reqwest::Result<Self> {
        url.set_path(&format!(
            "{}/embeddings",
            url.path()
                .trim_end_matches('/')
                .trim_end_matches("/embeddings")
        ));
        let client = reqwest::Client::builder().user_agent(USER_AGENT).build()?;
        Ok(Self {
            client,
            url,
            model,
            key,
            failed_at: Mutex::default(),
        })
    }

    /// Vectors of length one, in the order of `texts`.
    pub async fn embed(
        &self,
        texts: &[&str],
        deadline: Duration,
    ) -> Result<Vec<Vec<f32>>, EmbedError> {
        if self.failed_at.lock().is_some_and(|at| at.elapsed() < REST) {
            return Err(EmbedError::Down);
        }
        let outcome = self.ask(texts, deadline).await;
        let was_down = std::mem::replace(
            &mut *self.failed_at.lock(),
            outcome.is_err().then(Instant::now),
        )
        .is_some();
        if let (Err(cause), false) = (&outcome, was_down) {
            tracing::warn!(
                cause,
                "the embedder fails; memories are stored without vectors until it works again"
            );
        }
        outcome
            .map_err(|_| EmbedError::Down)?
            .ok_or(EmbedError::Refused)
    }

    async fn ask(
        &self,
        texts: &[&str],
        deadline: Duration,
    ) -> Result<Option<Vec<Vec<f32>>>, String> {
        let input: Vec<_> = texts
            .iter()
            .map(|text| &text[..text.floor_char_boundary(MAX_TEXT_LEN)])
            .collect();
        let request = self
            .client
            .post(self.url.clone())
            .timeout(deadline)
            .json(&json!({"model": self.model, "input": input}));
        let request = self
            .key
            .iter()
            .fold(request, |request, key| request.bearer_auth(key.expose()));
        let response = request
            .send()
            .await
            .map_err(|error| error.without_url().to_string())?;
        match response.status().as_u16() {
            200 => {}
            400 | 413 | 422 => return Ok(None),
            status => return Err(format!("it answered {status}")),
        }
        let body = collect(
            http::Response::from(response).into_body(),
            MAX_ANSWER_LEN,
            None,
        )
        .await
        .map_err(|_| "its answer broke off")?;
        let Answer { mut data } =
            serde_json::from_slice(&body).map_err(|_| "its answer holds no embeddings")?;
        data.sort_by_key(|item| item.index);
        let dimensions = data.first().map_or(0, |item| item.embedding.len());
        let vectors = data.into_iter().map(|Embedding { embedding, .. }| {
            let length = embedding.iter().map(|part| part * part).sum::<f32>().sqrt();
            let is_sound =
                length.is_normal() && embedding.len() == dimensions && dimensions <= 16_000;
            is_sound.then(|| embedding.iter().map(|part| part / length).collect())
        });
        let vectors = vectors
            .collect::<Option<Vec<_>>>()
            .filter(|vectors| vectors.len() == texts.len());
        Ok(Some(vectors.ok_or(
            "its answer does not hold one sound vector for each text",
        )?))
    }
}
