//! Runs the embedding model all-MiniLM-L6-v2 in this process, on threads that serve no requests.

mod bert;
mod files;
mod tokenizer;

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use bert::Bert;
pub use bert::DIMENSIONS;
pub use files::ModelFiles;
use tokenizer::Tokenizer;

use super::EmbedError;
use crate::config::WorkspaceId;
use crate::http::{FairLimiter, Share, boxed};

pub const NAME: &str = "all-MiniLM-L6-v2";
const RETRY_DELAY: Duration = Duration::from_secs(60);
const LOADING: &str = "the embedding model is still being downloaded or read";
const FAILED: &str = "the embedding model could not be downloaded or read";

struct Model {
    tokenizer: Tokenizer,
    bert: Bert,
}

#[derive(Clone)]
enum State {
    Loading,
    Ready(Arc<Model>),
    /// It stays so during later attempts, so that no call waits for a hub that cannot be reached.
    Failed,
}

pub struct LocalModel {
    /// The model is loaded only when it is needed.
    needed: Arc<Notify>,
    state: watch::Receiver<State>,
    threads: Arc<FairLimiter>,
    runtime: Handle,
    _loader: AbortOnDropHandle<()>,
}

impl LocalModel {
    /// To be called on the control runtime. It embeds at most `threads` texts at once, and one of each workspace.
    pub fn new(files: ModelFiles, threads: u64) -> Self {
        let needed = Arc::new(Notify::new());
        let (sender, state) = watch::channel(State::Loading);
        let loader = tokio::spawn(boxed(load_when_needed(files, Arc::clone(&needed), sender)));
        Self {
            needed,
            state,
            threads: Arc::new(FairLimiter::new(threads, Share::Fixed(1))),
            runtime: Handle::current(),
            _loader: AbortOnDropHandle::new(loader),
        }
    }

    pub async fn embed(
        &self,
        workspace: WorkspaceId,
        texts: &[&str],
        timeout: Duration,
    ) -> Result<Vec<Vec<f32>>, EmbedError> {
        let deadline = Instant::now() + timeout;
        let model = timeout_at(deadline, self.loaded()).await;
        let model = model.map_err(|_| EmbedError::Unavailable(LOADING))?;
        let model = model.ok_or(EmbedError::Unavailable(FAILED))?;
        let mut vectors = Vec::with_capacity(texts.len());
        for text in texts {
            let embed = self.embed_one(workspace, Arc::clone(&model), (*text).to_owned());
            let vector = timeout_at(deadline, embed).await;
            vectors.push(vector.ok().flatten().ok_or(EmbedError::TimedOut)?);
        }
        Ok(vectors)
    }

    /// `None` if it cannot be loaded.
    async fn loaded(&self) -> Option<Arc<Model>> {
        self.needed.notify_one();
        let mut state = self.state.clone();
        let settled = state
            .wait_for(|state| !matches!(state, State::Loading))
            .await;
        match &*settled.ok()? {
            State::Ready(model) => Some(Arc::clone(model)),
            State::Loading | State::Failed => None,
        }
    }

    async fn embed_one(
        &self,
        workspace: WorkspaceId,
        model: Arc<Model>,
        text: String,
    ) -> Option<Vec<f32>> {
        // The thread holds the permit, because it goes on if the call gives up.
        let permit = self.threads.acquire_owned(workspace).await;
        let embed = move || {
            let _permit = permit;
            model.bert.embed(&model.tokenizer.tokens(&text))
        };
        self.runtime.spawn_blocking(embed).await.ok()
    }
}

async fn load_when_needed(files: ModelFiles, needed: Arc<Notify>, state: watch::Sender<State>) {
    loop {
        needed.notified().await;
        let error = match load(&files).await {
            Ok(model) => {
                state.send_replace(State::Ready(Arc::new(model)));
                return;
            }
            Err(error) => error,
        };
        if let State::Loading = state.send_replace(State::Failed) {
            tracing::warn!(
                error = format!("{error:#}"),
                "cannot load the embedding model, so memories are searched by their words until it can be; without a network, use --model-dir"
            );
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

async fn load(files: &ModelFiles) -> anyhow::Result<Model> {
    let vocabulary = files.read(&files::VOCABULARY).await?;
    let weights = files.read(&files::WEIGHTS).await?;
    let build = move || {
        Ok(Model {
            tokenizer: Tokenizer::new(str::from_utf8(&vocabulary)?)?,
            bert: Bert::read(&weights)?,
        })
    };
    tokio::task::spawn_blocking(build).await?
}
