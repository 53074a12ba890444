//! Follows a task that a server has made of a call, within that call's time.
//!
//! The server's task is never shown. A caller that takes tasks gets one of toolgate's, which any replica can answer for.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::McpClient;
use super::caller::{Outcome, ResultWriter, ask, is_task, request_for, translate};
use super::error::{ErrorResponse, RequestError};
use super::exchange::{ResponseParser, ServerResponse};
use super::transport::BACKGROUND_DEADLINE;
use crate::http::boxed;
use crate::mcp::{MISSING_CLIENT_CAPABILITY, Members, RpcRequest, TASKS_EXTENSION, mirrored_name};
use crate::tool::Invocation;
use crate::upstream::Client;

const MIN_POLL_PAUSE: Duration = Duration::from_millis(100);
const MAX_POLL_PAUSE: Duration = Duration::from_secs(10);
const DEFAULT_POLL_PAUSE: Duration = Duration::from_secs(1);
const MAX_QUESTIONS: usize = 100;

/// The id of the task, if `result` announces one.
pub(super) fn created_task(result: &Members<'_>) -> Option<String> {
    if result.get("content").is_some() {
        return None;
    }
    if result.get("resultType") == Some(r#""task""#) {
        return result.parse("taskId");
    }
    serde_json::from_str::<Members<'_>>(result.get("task")?)
        .ok()?
        .parse("taskId")
}

/// Whether a modern server has refused a call because its client takes no tasks.
pub(super) fn demands_tasks(response: &ErrorResponse) -> bool {
    let error = response
        .error
        .as_ref()
        .filter(|error| error.code == MISSING_CLIENT_CAPABILITY);
    let data = error.and_then(|error| error.data.as_ref());
    data.is_some_and(|data| !data["requiredCapabilities"]["extensions"][TASKS_EXTENSION].is_null())
}

/// It is cancelled at its server if it is dropped before its end.
struct RemoteTask<'a> {
    mcp_client: &'a Arc<McpClient>,
    invocation: &'a Invocation<'a>,
    id: &'a str,
    has_ended: bool,
}

/// What a modern server says of a task.
enum Progress {
    Working {
        pause: Duration,
        questions: Map<String, Value>,
    },
    Ended(Outcome),
}

impl McpClient {
    pub(super) async fn follow_task(
        self: &Arc<Self>,
        invocation: &Invocation<'_>,
        id: &str,
        write: &impl ResultWriter,
    ) -> Outcome {
        let mut task = RemoteTask {
            mcp_client: self,
            invocation,
            id,
            has_ended: false,
        };
        if let Some(peer) = invocation.peer.filter(|_| !is_task(invocation)) {
            peer.upstream_task.notify_one();
            // The caller is given its task now, so that the first question finds it.
            tokio::task::yield_now().await;
        }
        if self.is_modern() {
            task.poll(write).await
        } else {
            task.wait(write).await
        }
    }
}

impl RemoteTask<'_> {
    /// A legacy server answers `tasks/result` at the task's end, and asks its questions meanwhile.
    async fn wait(&mut self, write: &impl ResultWriter) -> Outcome {
        let parse =
            |response: ServerResponse<'_>| translate(write, &response.result, response.credentials);
        let outcome = self.request_with_retries("tasks/result", "", parse).await;
        self.has_ended = true;
        outcome
    }

    async fn poll(&mut self, write: &impl ResultWriter) -> Outcome {
        let mut asked = HashSet::new();
        let mut backoff = MIN_POLL_PAUSE;
        loop {
            let parse = |response: ServerResponse<'_>| progress(write, &response);
            let (pause, mut questions) =
                match self.request_with_retries("tasks/get", "", parse).await? {
                    Progress::Ended(outcome) => {
                        self.has_ended = true;
                        return outcome;
                    }
                    Progress::Working { pause, questions } => (pause, questions),
                };
            questions.retain(|key, _| asked.insert(key.clone()));
            if asked.len() > MAX_QUESTIONS {
                return Err(RequestError::unusable(format!(
                    "its task asks more than {MAX_QUESTIONS} questions"
                )));
            }
            if !questions.is_empty() {
                let answers = format!(
                    r#""inputResponses":{},"#,
                    ask(self.invocation, questions).await?
                );
                self.request_with_retries("tasks/update", &answers, |_: ServerResponse<'_>| Ok(()))
                    .await?;
                backoff = MIN_POLL_PAUSE;
            }
            tokio::time::sleep(backoff.min(pause)).await;
            backoff = MAX_POLL_PAUSE.min(2 * backoff);
        }
    }

    /// None of these requests acts twice, so one that the server could not take is sent again.
    async fn request_with_retries<T: Send>(
        &self,
        method: &'static str,
        more_params: &str,
        parse: impl ResponseParser<T> + Clone,
    ) -> Result<T, RequestError> {
        let params = params(self.id) + more_params;
        let request = RpcRequest {
            method,
            params: params.as_bytes(),
            mirrored: &[mirrored_name(self.id)],
            answers: Some(b""),
            takes_task: true,
            ..request_for(self.invocation)
        };
        loop {
            let sending = self.mcp_client.request(
                self.invocation.client,
                &request,
                Some(self.invocation),
                parse.clone(),
            );
            match sending.await {
                Err(error) if error.is_transient() => tokio::time::sleep(DEFAULT_POLL_PAUSE).await,
                outcome => return outcome,
            }
        }
    }
}

impl Drop for RemoteTask<'_> {
    fn drop(&mut self) {
        if !self.has_ended
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(boxed(cancel(
                Arc::clone(self.mcp_client),
                self.invocation.client.clone(),
                self.id.to_owned(),
            )));
        }
    }
}

async fn cancel(mcp_client: Arc<McpClient>, client: Client, id: String) {
    let params = params(&id);
    let request = RpcRequest {
        method: "tasks/cancel",
        params: params.as_bytes(),
        mirrored: &[mirrored_name(&id)],
        takes_task: true,
        ..RpcRequest::default()
    };
    let cancel = mcp_client.request(&client, &request, None, |_: ServerResponse<'_>| Ok(()));
    let _ = tokio::time::timeout(BACKGROUND_DEADLINE, cancel).await;
}

fn params(id: &str) -> String {
    format!(r#""taskId":{},"#, json!(id))
}

fn progress(write: &impl ResultWriter, response: &ServerResponse<'_>) -> Result<Progress, String> {
    let ServerResponse {
        result: task,
        credentials,
        ..
    } = response;
    let status: String = task.parse("status").unwrap_or_default();
    let outcome = match status.as_str() {
        "working" | "input_required" => {
            let pause = task
                .parse("pollIntervalMs")
                .map_or(DEFAULT_POLL_PAUSE, Duration::from_millis);
            let questions = redacted(response, "inputRequests").unwrap_or_default();
            return Ok(Progress::Working {
                pause: pause.max(MIN_POLL_PAUSE),
                questions,
            });
        }
        "completed" => {
            let result = task
                .get("result")
                .and_then(|result| serde_json::from_str(result).ok());
            Ok(translate(
                write,
                &result.ok_or("its task has completed with no result")?,
                credentials,
            )?)
        }
        "failed" => {
            let message = format!(
                r#"{{"id":0,"error":{}}}"#,
                task.get("error").unwrap_or("null")
            );
            Err(ErrorResponse::new(
                StatusCode::OK,
                &HeaderMap::new(),
                message.as_bytes(),
                0,
                credentials,
            )
            .into())
        }
        "cancelled" => Err(RequestError::unusable("it has cancelled its task")),
        _ => return Err("its task has no known `status`".into()),
    };
    Ok(Progress::Ended(outcome))
}

fn redacted<T: DeserializeOwned>(response: &ServerResponse<'_>, key: &str) -> Option<T> {
    let text = response.result.get(key)?;
    serde_json::from_slice(&response.credentials.redact(text.as_bytes())).ok()
}
