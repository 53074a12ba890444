//! The client of a call, as far as it can be sent something before the response: progress, logs and questions.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde_json::{Map, Value, json};
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::inbox::{ANSWER_TIME, Inbox, Question};
use super::waiting::Waiting;
use crate::mcp::{self, Capabilities, LogLevel, ProtocolGeneration};
use crate::results::Mask;

pub enum Event {
    /// A notification, or a request to a legacy client.
    Message(Vec<u8>),
    /// A modern client gets this result in place of the call's own, and its repeated request gets the call's next response.
    InputRequired {
        result: Value,
        question: Question,
    },
    /// The client gets this result, and the call goes on without it.
    Detached {
        result: Value,
    },
    ResourceUpdated(String),
}

pub struct Peer {
    pub events: mpsc::Sender<Event>,
    pub generation: ProtocolGeneration,
    /// Those that its agent allows.
    pub capabilities: Capabilities,
    /// `None` if it gets no logs.
    pub log_level: Option<LogLevel>,
    /// That of its agent.
    pub mask: Option<Arc<Mask>>,
    pub inbox: Inbox,
    pub draining: CancellationToken,
    pub waiting: Waiting,
    /// Set once the client has been given a task for the call. Questions then wait in that task.
    pub task: OnceLock<Uuid>,
    /// Says that the upstream has made a task of the call.
    pub upstream_task: Notify,
}

impl Peer {
    /// It is dropped if the client has not read the earlier ones. Waiting for room would let a slow client push its own call
    /// into a timeout, which is not charged.
    pub async fn notify(&self, mut notification: Vec<u8>) {
        if let Some(mask) = &self.mask {
            let Ok(masked) = mask.message(&notification) else {
                return;
            };
            notification = masked;
        }
        if self.events.capacity() == 0 {
            tokio::task::yield_now().await;
        }
        let _ = self.events.try_send(Event::Message(notification));
    }

    pub fn waited(&self) -> Duration {
        self.waiting.total()
    }

    /// Each request has a `method` and `params`. Returns their results under the same keys, or why there are none.
    pub async fn ask(&self, mut requests: Map<String, Value>) -> Result<Value, &'static str> {
        if !requests
            .values()
            .all(|request| self.capabilities.can_answer(request))
        {
            return Err("the client cannot answer this, or its agent does not allow it");
        }
        if let Some(mask) = &self.mask {
            let masked = requests
                .values_mut()
                .try_for_each(|request| mask.part_of_message(request));
            masked
                .map_err(|_| "its agent's `redact` settings cannot be applied to the question")?;
        }
        let task = self.task.get();
        let asking = Box::pin(async {
            match (task, self.generation) {
                (Some(task), _) => self.ask_in_task(*task, requests).await,
                (None, ProtocolGeneration::Modern) => self.ask_modern(requests).await,
                (None, ProtocolGeneration::Legacy) => self.ask_legacy(requests).await,
            }
        });
        tokio::select! {
            answers = self.waiting.during(asking) => answers.ok_or("the client gave no usable answer"),
            () = tokio::time::sleep(ANSWER_TIME) => Err("the client did not answer in time"),
            () = self.events.closed(), if task.is_none() => Err("the client has gone"),
            () = self.draining.cancelled() => Err("toolgate is stopping"),
        }
    }

    async fn ask_in_task(&self, task: Uuid, requests: Map<String, Value>) -> Option<Value> {
        let mut open = Vec::new();
        for (key, request) in requests {
            let question = self.inbox.new_question();
            let answer = question.watch_answer();
            question.list(task, Some(request.to_string())).await.ok()?;
            open.push((key, question, answer));
        }
        let mut results = Map::new();
        for (key, question, mut answer) in open {
            let response = answer.next().await?.value?;
            let _ = question.list(task, None).await;
            results.insert(key, result_in(&response)?);
        }
        Some(results.into())
    }

    async fn ask_modern(&self, requests: Map<String, Value>) -> Option<Value> {
        let question = self.inbox.new_question();
        let mut answer = question.watch_answer();
        let result = json!({"resultType": "input_required", "inputRequests": requests, "requestState": question.address});
        self.events
            .send(Event::InputRequired { result, question })
            .await
            .ok()?;
        serde_json::from_str(&answer.next().await?.value?).ok()
    }

    async fn ask_legacy(&self, requests: Map<String, Value>) -> Option<Value> {
        let mut results = Map::new();
        for (key, request) in requests {
            let question = self.inbox.new_question();
            let mut answer = question.watch_answer();
            let message = mcp::legacy_question(&question.address, request);
            self.events
                .send(Event::Message(message.to_string().into()))
                .await
                .ok()?;
            results.insert(key, result_in(&answer.next().await?.value?)?);
        }
        Some(results.into())
    }
}

fn result_in(response: &str) -> Option<Value> {
    let mut response: Value = serde_json::from_str(response).ok()?;
    Some(response.get_mut("result")?.take())
}
