//! A caller's part of the mailbox, which carries questions, answers and cancellations between replicas.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use uuid::Uuid;

use crate::config::{Digest, WorkspaceId, random_token};
use crate::store::StoreError;
use crate::store::mailbox::{Entry, Mailbox, Watch};

/// How long a client has to answer.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(600);
const ADDRESS_PREFIX: &str = "toolgate-question.";

/// Nobody but the caller can read from it, or put anything into it.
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
    pub address: String,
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

    fn questions_key(&self, task: Uuid) -> Digest {
        self.key("questions", task.as_bytes())
    }

    fn cancellation_key(&self, task: Uuid) -> Digest {
        self.key("cancellation", task.as_bytes())
    }

    fn purpose(&self, unsigned: &str) -> String {
        format!("{unsigned} of {:?}", self.caller.0)
    }

    pub(super) fn new_question(&self) -> Question {
        let expires_at = (Utc::now() + ANSWER_TIME).timestamp();
        let unsigned = random_token::<16>(&format!("{ADDRESS_PREFIX}{expires_at}."));
        let signature = self.mailbox.cipher().derive(&self.purpose(&unsigned));
        Question {
            inbox: self.clone(),
            address: format!("{unsigned}.{signature}"),
        }
    }

    /// The open questions of a task, each as its address and a JSON request.
    pub async fn questions_of(&self, task: Uuid) -> Result<Vec<(String, String)>, StoreError> {
        let key = self.questions_key(task);
        let entries = self.mailbox.read(self.workspace, key).await?.into_iter();
        Ok(entries
            .filter_map(|entry| Some((entry.name, entry.value?)))
            .collect())
    }

    /// Tells the replica that runs the task.
    pub async fn cancel_task(&self, task: Uuid) -> Result<(), StoreError> {
        let entry = Entry {
            name: String::new(),
            value: Some(String::new()),
        };
        self.put(self.cancellation_key(task), entry, ANSWER_TIME)
            .await
            .map(drop)
    }

    pub async fn task_cancelled(&self, task: Uuid) {
        self.mailbox.watch(self.cancellation_key(task)).next().await;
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

    /// Lists it among the open questions of `task`, or with `None` takes it off that list.
    pub async fn list(&self, task: Uuid, request: Option<String>) -> Result<(), StoreError> {
        let key = self.inbox.questions_key(task);
        let entry = Entry {
            name: self.address.clone(),
            value: request,
        };
        self.inbox.put(key, entry, ANSWER_TIME).await.map(drop)
    }

    pub(super) fn watch_answer(&self) -> Watch {
        self.watch("answer")
    }

    pub fn watch_response(&self) -> Watch {
        self.watch("response")
    }
}
