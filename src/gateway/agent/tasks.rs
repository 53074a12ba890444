//! A client's requests about a task: its state, its result, the answers to its questions, and its cancellation.

use std::collections::HashSet;
use std::time::Duration;

use http::StatusCode;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::reply::Reply;
use super::sender::Sender;
use crate::approvals::Approval;
use crate::gateway::detach::has_caller_left;
use crate::http::{ApiError, NO_ROOM, offload};
use crate::json::{self, Json};
use crate::mcp::{
    self, Failure, FailureCode, Output, ProtocolGeneration, RpcError, Task, TaskMethod,
    TaskRequest, TaskStatus,
};
use crate::stored_calls::{Found, StoredResult, StoredTask};
use crate::tool::{Agent, Event};

const MIN_POLL_PAUSE: Duration = Duration::from_millis(50);
const MAX_POLL_PAUSE: Duration = Duration::from_secs(1);
/// As long as any call runs.
const MAX_RESULT_WAIT: Duration = Duration::from_secs(3_600);

struct Request<'a> {
    sender: &'a Sender,
    /// The request's own.
    id: Json<'a>,
    task_id: Uuid,
    generation: ProtocolGeneration,
}

/// A task as it is now.
struct State {
    task: Task,
    /// Once it has ended, unless it was cancelled.
    result: Option<StoredResult>,
    /// Each has its address, and a `method` and `params`.
    questions: Map<String, Value>,
}

pub async fn handle(
    sender: &Sender,
    id: Json<'_>,
    task_request: TaskRequest<'_>,
) -> Result<Reply, ApiError> {
    let request = Request {
        sender,
        id,
        task_id: task_request.task_id.parse().unwrap_or_default(),
        generation: task_request.generation,
    };
    let handle = async {
        let Some(state) = request.load().await? else {
            return Ok(request.invalid("you have no task with this id, or it has expired"));
        };
        match task_request.method {
            TaskMethod::Get => Ok(request.show(state)),
            TaskMethod::Cancel => request.cancel(&state).await,
            TaskMethod::Update(answers) => request.take_answers(&state, answers).await,
            TaskMethod::Result => request.wait_for_result(state).await,
        }
    };
    sender.request_id.scope(handle).await
}

impl Request<'_> {
    fn invalid(&self, reason: &'static str) -> Reply {
        Reply::error(
            &RpcError::invalid_params(self.generation, reason),
            Some(self.id),
        )
    }

    fn acknowledge(&self) -> Reply {
        Reply::result(&json!({"resultType": "complete"}), self.id)
    }

    /// `write` appends the result.
    fn reply(&self, write: impl FnOnce(&mut Vec<u8>)) -> Reply {
        let mut out = mcp::start_response(256);
        write(&mut out);
        mcp::end_response(&mut out, self.id);
        mcp::join_lines(&mut out);
        Reply::ok(
            self.sender
                .worker
                .buffer_permit(self.sender.agent.workspace)
                .until_sent(out),
        )
    }

    async fn load(&self) -> Result<Option<State>, ApiError> {
        let Sender {
            worker,
            agent,
            principal,
            ..
        } = self.sender;
        let stored =
            worker
                .stored_calls
                .task(agent.workspace, principal.task_owner(), self.task_id);
        let Some(StoredTask {
            mut task, found, ..
        }) = stored.await?
        else {
            return Ok(None);
        };
        let mut questions = Map::new();
        let result = match found {
            _ if task.status == TaskStatus::Cancelled => None,
            Found::Held { .. } => None,
            Found::Running { .. } => {
                let open = self.sender.inbox().questions_of(task.id).await?.into_iter();
                questions.extend(open.filter_map(|(address, request)| {
                    Some((address, serde_json::from_str(&request).ok()?))
                }));
                None
            }
            Found::Ended(sealed)
                if !worker
                    .buffers
                    .has_room_for(agent.workspace, sealed.size() as u64) =>
            {
                return Err(ApiError::unavailable(NO_ROOM));
            }
            Found::Ended(sealed) => {
                offload::before_copying(sealed.size()).await;
                let result = worker.stored_calls.open(&sealed);
                Some(masked(agent, result.unwrap_or_else(outcome_unknown)))
            }
            Found::Unknown => Some(outcome_unknown()),
        };
        let is_legacy = self.generation == ProtocolGeneration::Legacy;
        task.status = match &result {
            Some(result) if result.rpc_error.is_some() || (result.is_error && is_legacy) => {
                TaskStatus::Failed
            }
            Some(_) => TaskStatus::Completed,
            None if !questions.is_empty() => TaskStatus::InputRequired,
            None => task.status,
        };
        Ok(Some(State {
            task,
            result,
            questions,
        }))
    }

    fn show(
        &self,
        State {
            task,
            result,
            questions,
        }: State,
    ) -> Reply {
        let mut shown = task.to_json(self.generation);
        match result {
            _ if self.generation == ProtocolGeneration::Legacy => {}
            Some(StoredResult {
                rpc_error: Some(error),
                ..
            }) => shown["error"] = error,
            // The result is not parsed: it becomes the last member as it is.
            Some(result) => {
                return self.reply(|out| {
                    json::write(out, &shown);
                    out.pop();
                    for part in [r#","result":"#, &result.json, "}"] {
                        out.extend_from_slice(part.as_bytes());
                    }
                });
            }
            None if !questions.is_empty() => shown["inputRequests"] = questions.into(),
            None => {}
        }
        Reply::result(&shown, self.id)
    }

    async fn cancel(&self, before: &State) -> Result<Reply, ApiError> {
        let Sender {
            worker,
            agent,
            principal,
            ..
        } = self.sender;
        let workspace = agent.workspace;
        let cancelled = worker
            .stored_calls
            .cancel_task(workspace, principal.task_owner(), self.task_id)
            .await?;
        if let Some(cancelled) = &cancelled {
            if let Some(id) = cancelled.approval {
                worker.gate.withdraw(Approval { id, workspace }).await?;
            }
            self.sender.inbox().cancel_task(self.task_id).await?;
        }
        let cancelled = cancelled.filter(|_| before.task.status != TaskStatus::Cancelled);
        Ok(match (self.generation, cancelled) {
            (ProtocolGeneration::Modern, _) => self.acknowledge(),
            (ProtocolGeneration::Legacy, Some(cancelled)) => {
                Reply::result(&cancelled.task.to_json(self.generation), self.id)
            }
            (ProtocolGeneration::Legacy, None) => self.invalid("this task has ended already"),
        })
    }

    /// An answer to anything but an open question is dropped.
    async fn take_answers(&self, state: &State, answers: Json<'_>) -> Result<Reply, ApiError> {
        for (address, answer) in answers.members() {
            if state.questions.contains_key(address)
                && let Some(question) = self.sender.inbox().question_at(address)
            {
                question
                    .answer(format!(r#"{{"result":{}}}"#, answer.to_json()))
                    .await?;
                question.list(self.task_id, None).await?;
            }
        }
        Ok(self.acknowledge())
    }

    /// Meanwhile the client is sent the task's questions.
    async fn wait_for_result(&self, mut state: State) -> Result<Reply, ApiError> {
        let Sender { worker, agent, .. } = self.sender;
        let permit = worker.listeners.try_acquire(agent.workspace);
        let deadline = Instant::now() + MAX_RESULT_WAIT;
        let mut asked = HashSet::new();
        let mut pause = MIN_POLL_PAUSE;
        loop {
            if state.task.status == TaskStatus::Cancelled {
                return Ok(self.invalid("this task was cancelled"));
            }
            if let Some(result) = state.result {
                return Ok(self.give_result(result));
            }
            if permit.is_none()
                || has_caller_left()
                || worker.draining.is_cancelled()
                || Instant::now() > deadline
            {
                let error = RpcError::refused("this task has not ended yet; ask again".into());
                return Ok(Reply::error(&error, Some(self.id)));
            }
            for (address, question) in state.questions {
                if asked.insert(address.clone()) {
                    self.ask(&address, question).await;
                }
            }
            sleep(pause).await;
            pause = MAX_POLL_PAUSE.min(2 * pause);
            self.sender
                .principal
                .authenticate(&worker.snapshots.load())?;
            state = match self.load().await? {
                Some(state) => state,
                None => return Ok(self.invalid("this task has expired")),
            };
        }
    }

    async fn ask(&self, address: &str, question: Value) {
        let mut message = mcp::legacy_question(address, question);
        let params = mcp::relate_to_task(&message["params"].to_string(), self.task_id);
        message["params"] = serde_json::from_slice(&params).unwrap_or_default();
        if let Some(events) = &self.sender.events {
            let _ = events
                .send(Event::Message(message.to_string().into()))
                .await;
        }
    }

    fn give_result(&self, result: StoredResult) -> Reply {
        let Some(mut error) = result.rpc_error else {
            return self.reply(|out| out.extend(mcp::relate_to_task(&result.json, self.task_id)));
        };
        let code = serde_json::from_value(error["code"].take()).unwrap_or_default();
        let message = error["message"].as_str().unwrap_or_default().to_owned();
        let mut rpc_error = RpcError::new(StatusCode::OK, code, message);
        if let Some(data) = error.get_mut("data") {
            rpc_error = rpc_error.with_data(data.take());
        }
        Reply::error(&rpc_error, Some(self.id))
    }
}

/// The agent may have got masks since `result` was stored.
fn masked(agent: &Agent, mut result: StoredResult) -> StoredResult {
    if let Some(mask) = &agent.mask {
        let mut json = Vec::new();
        mask.success(Output::Relayed(result.json.into()))
            .write(&mut json);
        result.json = String::from_utf8_lossy(&json).into();
    }
    result
}

fn outcome_unknown() -> StoredResult {
    let message =
        "this call was cut off, so it may have acted. Find out whether it has before you repeat it";
    let result = Failure::new(FailureCode::OutcomeUnknown, message).to_result();
    StoredResult {
        json: String::from_utf8_lossy(&result).into(),
        is_error: true,
        rpc_error: None,
    }
}
