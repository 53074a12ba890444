//! The client of a call, as far as it can be sent something before the response: progress, logs and questions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::config::{Digest, WorkspaceId, random_token};
use crate::mcp::{Capabilities, LogLevel, ProtocolGeneration};
use crate::store::StoreError;
use crate::store::mailbox::{Entry, Mailbox, Watch};

/// How long a client has to answer.
const ANSWER_TIME: Duration = Duration::from_secs(600);
const ADDRESS_PREFIX: &str = "toolgate-question.";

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

/// A caller's part of the mailbox. Nobody else can read from it, or put anything into it.
#[derive(Clone)]
pub struct Inbox {
    pub mailbox: Arc<Mailbox>,
    pub workspace: WorkspaceId,
    pub caller: Digest,
}

/// Where the answer to one question is put, on any replica, and where the response to that answer is.
pub struct Question {
    inbox: Inbox,
    /// It is signed for the caller, so only an answer to a real question is stored.
    address: String,
}

impl Inbox {
    pub fn key(&self, topic: &str, id: &[u8]) -> Digest {
        Digest::of_parts([&self.caller.0, topic.as_bytes(), id])
    }

    /// See [`Mailbox::put`].
    pub async fn put(
        &self,
        key: Digest,
        entry: Entry,
        lifetime: Duration,
    ) -> Result<bool, StoreError> {
        self.mailbox
            .put(self.workspace, self.caller, key, entry, lifetime)
            .await
    }

    fn purpose(&self, unsigned: &str) -> String {
        format!("{unsigned} of {:?}", self.caller.0)
    }

    fn new_question(&self) -> Question {
        let expires_at = (Utc::now() + ANSWER_TIME).timestamp();
        let unsigned = random_token::<16>(&format!("{ADDRESS_PREFIX}{expires_at}."));
        let signature = self.mailbox.cipher().derive(&self.purpose(&unsigned));
        Question {
            inbox: self.clone(),
            address: format!("{unsigned}.{signature}"),
        }
    }

    pub fn is_address(text: &str) -> bool {
        text.starts_with(ADDRESS_PREFIX)
    }

    /// `None` if the question has expired, or was not put to this caller.
    pub fn question_at(&self, address: &str) -> Option<Question> {
        let (unsigned, signature) = address.rsplit_once('.')?;
        let (expires_at, _) = unsigned.strip_prefix(ADDRESS_PREFIX)?.split_once('.')?;
        let is_open = expires_at.parse::<i64>().ok()? > Utc::now().timestamp();
        let is_signed = self
            .mailbox
            .cipher()
            .derives(&self.purpose(unsigned), signature);
        (is_open && is_signed).then(|| Question {
            inbox: self.clone(),
            address: address.to_owned(),
        })
    }
}

impl Question {
    async fn put(&self, topic: &str, text: String) -> Result<(), StoreError> {
        let key = self.inbox.key(topic, self.address.as_bytes());
        let entry = Entry {
            name: String::new(),
            value: Some(text),
        };
        self.inbox.put(key, entry, ANSWER_TIME).await.map(drop)
    }

    fn watch(&self, topic: &str) -> Watch {
        self.inbox
            .mailbox
            .watch(self.inbox.key(topic, self.address.as_bytes()))
    }

    /// A legacy client's whole message, or a modern client's `inputResponses`.
    pub async fn answer(&self, answer: String) -> Result<(), StoreError> {
        self.put("answer", answer).await
    }

    pub async fn respond(&self, response: String) -> Result<(), StoreError> {
        self.put("response", response).await
    }

    pub fn watch_response(&self) -> Watch {
        self.watch("response")
    }
}

pub struct Peer {
    pub events: mpsc::Sender<Event>,
    pub generation: ProtocolGeneration,
    /// Those that its agent allows.
    pub capabilities: Capabilities,
    /// `None` if it gets no logs.
    pub log_level: Option<LogLevel>,
    pub inbox: Inbox,
    pub draining: CancellationToken,
    pub waiting: Mutex<Waiting>,
}

/// The time that a call has spent waiting for its client, which does not count against its timeout.
#[derive(Default)]
pub struct Waiting {
    earlier: Duration,
    /// Since when any question has been open.
    since: Option<Instant>,
    open: usize,
}

impl Waiting {
    fn begin(&mut self) {
        self.open += 1;
        self.since.get_or_insert_with(Instant::now);
    }

    fn end(&mut self) {
        self.open -= 1;
        if let Some(since) = self.since.take_if(|_| self.open == 0) {
            self.earlier += since.elapsed();
        }
    }
}

impl Peer {
    /// It is dropped if the client has not read the earlier ones. Waiting for room would let a slow client push its own call
    /// into a timeout, which is not charged.
    pub async fn notify(&self, notification: Vec<u8>) {
        if self.events.capacity() == 0 {
            tokio::task::yield_now().await;
        }
        let _ = self.events.try_send(Event::Message(notification));
    }

    pub fn waited(&self) -> Duration {
        let waiting = self.waiting.lock();
        waiting.earlier
            + waiting
                .since
                .map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Each request has a `method` and `params`. Returns their results under the same keys, or why there are none.
    pub async fn ask(&self, requests: Map<String, Value>) -> Result<Value, &'static str> {
        if !requests
            .values()
            .all(|request| self.capabilities.can_answer(request))
        {
            return Err("the client cannot answer this, or its agent does not allow it");
        }
        self.waiting.lock().begin();
        let asking = async {
            match self.generation {
                ProtocolGeneration::Modern => self.ask_modern(requests).await,
                ProtocolGeneration::Legacy => self.ask_legacy(requests).await,
            }
        };
        let outcome = tokio::select! {
            answers = asking => answers.ok_or("the client gave no usable answer"),
            () = tokio::time::sleep(ANSWER_TIME) => Err("the client did not answer in time"),
            () = self.events.closed() => Err("the client has gone"),
            () = self.draining.cancelled() => Err("toolgate is stopping"),
        };
        self.waiting.lock().end();
        outcome
    }

    async fn ask_modern(&self, requests: Map<String, Value>) -> Option<Value> {
        let question = self.inbox.new_question();
        let mut answer = question.watch("answer");
        let result = json!({"resultType": "input_required", "inputRequests": requests, "requestState": question.address});
        self.events
            .send(Event::InputRequired { result, question })
            .await
            .ok()?;
        serde_json::from_str(&answer.next().await?.value?).ok()
    }

    async fn ask_legacy(&self, requests: Map<String, Value>) -> Option<Value> {
        let mut results = Map::new();
        for (key, mut request) in requests {
            let question = self.inbox.new_question();
            let mut answer = question.watch("answer");
            let mut params = request.get_mut("params")?.take();
            if params["mode"] == "url" && params["elicitationId"].is_null() {
                params["elicitationId"] = random_token::<16>("").into();
            }
            let message = json!({"jsonrpc": "2.0", "id": question.address, "method": request["method"], "params": params});
            self.events
                .send(Event::Message(message.to_string().into()))
                .await
                .ok()?;
            let mut response: Value = serde_json::from_str(&answer.next().await?.value?).ok()?;
            results.insert(key, response.get_mut("result")?.take());
        }
        Some(results.into())
    }
}
