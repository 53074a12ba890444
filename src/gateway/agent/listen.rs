//! The stream on which a client learns that its lists, or the resources that it has subscribed to, have changed.
//!
//! Lists are compared from snapshot to snapshot, so it does not matter which replica took an edit.

use std::collections::{BTreeMap, VecDeque};
use std::future::{pending, ready};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::content;
use super::sender::Sender;
use crate::config::Digest;
use crate::gateway::call::{CallContext, CallError, call};
use crate::gateway::detach::CallState;
use crate::gateway::request::ClientRequest;
use crate::gateway::sse_response::{COMMENT, KEEP_ALIVE, event_stream};
use crate::http::{ApiError, BufferPermit, FairLimiter, NO_ROOM, Permit, Response};
use crate::json::{Json, Tape};
use crate::mcp::{
    self, Call, Capabilities, FailureCode, ListKind, META_SUBSCRIPTION, ProtocolGeneration,
    SUBSCRIBE,
};
use crate::tool::mailbox::{Entry, MAX_ENTRIES_PER_KEY, Watch};
use crate::tool::{Event, Peer};

const LISTS: [&str; 3] = ["tools", "prompts", "resources"];

#[derive(Default)]
struct Subscription {
    /// A server reports the resource's changes for as long as this exists.
    peer: Option<Arc<Peer>>,
    state: SubscriptionState,
}

#[derive(Default, PartialEq)]
enum SubscriptionState {
    /// The server has to be asked.
    #[default]
    Due,
    /// It has been asked, and has agreed or refused.
    Settled,
    /// It could not be asked, which is tried again with the next keep-alive.
    Failed,
}

struct Listener {
    /// Its agent follows the snapshot.
    sender: Sender,
    /// That of a modern client's request.
    id: Option<Value>,
    /// The digest of each list that the client follows, as the client last heard of it.
    lists: Vec<(&'static str, Option<Digest>)>,
    /// By URI.
    subscriptions: BTreeMap<String, Subscription>,
    /// They choose the session with a server that the client's calls use too.
    capabilities: Capabilities,
    /// Counts the URIs.
    buffer_permit: BufferPermit,
    updates: Option<mpsc::Receiver<Event>>,
    /// A legacy session's subscriptions.
    session: Option<Watch>,
    snapshots: watch::Receiver<()>,
    unsent: VecDeque<Bytes>,
    keep_alive_at: Instant,
    has_ended: bool,
    _permit: Permit<&'static FairLimiter>,
}

/// For a legacy client's GET.
pub fn legacy_stream(sender: Sender, headers: &HeaderMap) -> Result<Response, ApiError> {
    let session = sender
        .session_key(headers)
        .filter(|_| sender.offers().subscriptions);
    let mut listener = Listener::new(sender, None, |_| true)?;
    listener.session = session.map(|key| listener.sender.worker.services.mailbox.watch(key));
    listener.capabilities = Capabilities::of_session(headers);
    listener.unsent.push_back(COMMENT);
    Ok(listener.into_response())
}

/// For `subscriptions/listen`.
pub fn modern_stream(
    sender: Sender,
    id: Json<'_>,
    wanted: Json<'_>,
    capabilities: Capabilities,
) -> Result<Response, ApiError> {
    let offers = sender.offers();
    let wanted = wanted.to_value();
    let follows = |list: &str| {
        let is_offered = list == "tools"
            || (list == "prompts" && offers.prompts)
            || (list == "resources" && offers.resources);
        is_offered && wanted[format!("{list}ListChanged")] == true
    };
    let mut listener = Listener::new(sender, Some(id.to_value()), follows)?;
    listener.capabilities = capabilities;
    let mut honoured = Value::from_iter(
        listener
            .lists
            .iter()
            .map(|(list, _)| (format!("{list}ListChanged"), true)),
    );
    let uris = wanted["resourceSubscriptions"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str);
    for uri in uris
        .filter(|uri| content::resource(&listener.sender, uri).is_some())
        .take(MAX_ENTRIES_PER_KEY)
    {
        listener
            .subscriptions
            .insert(uri.to_owned(), Subscription::default());
    }
    if !listener.has_room() {
        return Err(ApiError::unavailable(NO_ROOM));
    }
    if !listener.subscriptions.is_empty() {
        honoured["resourceSubscriptions"] = listener.subscriptions.keys().cloned().collect();
    }
    listener.notify(
        "notifications/subscriptions/acknowledged",
        json!({ "notifications": honoured }),
    );
    Ok(listener.into_response())
}

fn digest_of(sender: &Sender, list: &str) -> Option<Digest> {
    let of_kind = |kind| Some(sender.content()?.list(kind).1);
    match list {
        "tools" => Some(sender.agent.table.list_digest()),
        "prompts" => of_kind(ListKind::Prompts),
        _ => Some(Digest::of_parts([
            of_kind(ListKind::Resources)?.0,
            of_kind(ListKind::Templates)?.0,
        ])),
    }
}

impl Listener {
    fn new(
        mut sender: Sender,
        id: Option<Value>,
        follows: impl Fn(&str) -> bool,
    ) -> Result<Self, ApiError> {
        let permit = sender.worker.listeners.try_acquire(sender.agent.workspace);
        let permit =
            permit.ok_or_else(|| ApiError::unavailable("too many clients listen for changes"))?;
        let mut updates = None;
        sender.events = None;
        if sender.offers().resources {
            let (events, receiver) = mpsc::channel(MAX_ENTRIES_PER_KEY);
            sender.events = Some(events);
            updates = Some(receiver);
        }
        let mut snapshots = sender.worker.snapshots.subscribe();
        // Its agent may be from an earlier one.
        snapshots.mark_changed();
        let followed = LISTS.into_iter().filter(|list| follows(list));
        Ok(Self {
            lists: followed
                .map(|list| (list, digest_of(&sender, list)))
                .collect(),
            buffer_permit: sender.worker.buffer_permit(sender.agent.workspace),
            capabilities: Capabilities::default(),
            sender,
            id,
            subscriptions: BTreeMap::new(),
            updates,
            session: None,
            snapshots,
            unsent: VecDeque::new(),
            keep_alive_at: Instant::now() + KEEP_ALIVE,
            has_ended: false,
            _permit: permit,
        })
    }

    fn into_response(self) -> Response {
        let frames = stream::unfold(self, |mut listener| async {
            while listener.unsent.is_empty() && !listener.has_ended {
                listener.wait().await;
            }
            let frame = listener.unsent.pop_front()?;
            Some((Ok(frame.into()), listener))
        });
        event_stream(frames.fuse().boxed())
    }

    /// Waits until anything happens, and queues what the client is to be sent.
    async fn wait(&mut self) {
        let is_due = self
            .subscriptions
            .values()
            .any(|subscription| subscription.state == SubscriptionState::Due);
        let mut updated = None;
        tokio::select! {
            () = self.sender.worker.draining.cancelled() => return self.end(),
            _ = self.snapshots.changed() => {}
            Some(Event::ResourceUpdated(uri)) = next_update(&mut self.updates) => updated = Some(uri),
            Some(Entry { name, value }) = next_entry(&mut self.session) => match value {
                Some(_) if self.subscriptions.len() < MAX_ENTRIES_PER_KEY => drop(self.subscriptions.entry(name).or_default()),
                Some(_) => {}
                None => drop(self.subscriptions.remove(&name)),
            },
            () = tokio::time::sleep_until(self.keep_alive_at) => {
                self.keep_alive_at = Instant::now() + KEEP_ALIVE;
                self.unsent.push_back(COMMENT);
                self.subscriptions.values_mut().for_each(Subscription::retry_if_lost);
            }
            () = ready(()), if is_due => Box::pin(self.subscribe_next()).await,
        }
        if !self.has_room() {
            return self.end();
        }
        self.follow_config();
        let is_wanted = |uri: &String| self.subscriptions.contains_key(uri);
        if let Some(uri) = updated.filter(|uri| !self.has_ended && is_wanted(uri)) {
            self.notify("notifications/resources/updated", json!({ "uri": uri }));
        }
    }

    fn follow_config(&mut self) {
        let principal = &self.sender.principal;
        let has_expired = principal
            .access
            .as_ref()
            .is_some_and(|access| access.is_expired());
        let agent = principal.authenticate(&self.sender.worker.snapshots.load());
        let Some(agent) = agent.ok().filter(|_| !has_expired) else {
            return self.end();
        };
        let has_same_table = Arc::ptr_eq(&agent.table, &self.sender.agent.table);
        self.sender.agent = agent;
        if has_same_table {
            return;
        }
        // A server may have been replaced, or taken from the agent.
        self.subscriptions.retain(|uri, subscription| {
            subscription.state = SubscriptionState::Due;
            content::resource(&self.sender, uri).is_some()
        });
        for index in 0..self.lists.len() {
            let (list, known) = self.lists[index];
            let current = digest_of(&self.sender, list);
            if current != known {
                self.lists[index].1 = current;
                self.notify(&format!("notifications/{list}/list_changed"), json!({}));
            }
        }
    }

    fn has_room(&self) -> bool {
        self.buffer_permit
            .allows(self.subscriptions.keys().map(String::len).sum())
    }

    async fn subscribe_next(&mut self) {
        let mut subscriptions = self.subscriptions.iter_mut();
        let Some((uri, subscription)) =
            subscriptions.find(|(_, subscription)| subscription.state == SubscriptionState::Due)
        else {
            return;
        };
        *subscription = match subscribe(&self.sender, uri, self.capabilities).await {
            Ok(peer) => Subscription {
                peer: Some(peer),
                state: SubscriptionState::Settled,
            },
            Err(state) => Subscription { peer: None, state },
        };
    }

    fn notify(&mut self, method: &str, mut params: Value) {
        if let Some(id) = &self.id {
            params["_meta"] = json!({ META_SUBSCRIPTION: id });
        }
        self.unsent
            .push_back(mcp::event(&mcp::notification(method, params)));
    }

    fn end(&mut self) {
        self.has_ended = true;
        if let Some(id) = &self.id {
            let result = json!({"resultType": "complete", "_meta": { META_SUBSCRIPTION: id }});
            let response = json!({"jsonrpc": "2.0", "id": id, "result": result});
            self.unsent
                .push_back(mcp::event(response.to_string().as_bytes()));
        }
    }
}

impl Subscription {
    /// It is lost if its server's session has been ended for good, as it is when its user's account is replaced.
    fn retry_if_lost(&mut self) {
        let is_lost = self
            .peer
            .as_ref()
            .is_some_and(|peer| Arc::weak_count(peer) == 0);
        if is_lost || self.state == SubscriptionState::Failed {
            self.state = SubscriptionState::Due;
        }
    }
}

/// It is a call, and so uses the caller's own account, and is limited and logged. The client is not told if it fails.
async fn subscribe(
    sender: &Sender,
    uri: &str,
    capabilities: Capabilities,
) -> Result<Arc<Peer>, SubscriptionState> {
    let resource = content::resource(sender, uri).zip(sender.events.clone());
    let ((server, own_uri), events) = resource.ok_or(SubscriptionState::Settled)?;
    sender
        .agent
        .rate_limiter
        .take()
        .map_err(|_| SubscriptionState::Failed)?;
    let peer = Arc::new(sender.new_peer(events, ProtocolGeneration::Legacy, capabilities));
    let context = CallContext {
        worker: &sender.worker,
        request: &ClientRequest::new(sender.principal.clone(), sender.request_id, None),
        state: &CallState::default(),
        session: &[],
        is_from_client: false,
        idempotency_key: None,
        may_wait: false,
        resumption: None,
        depth: 0,
        buffer_permit: &sender.worker.buffer_permit(sender.agent.workspace),
        peer: Some(&peer),
        destination: None,
        trace: None,
    };
    let params = json!({ "uri": own_uri });
    let params = Tape::from_value(&params);
    let mut request = Call::nested(&server.handlers[SUBSCRIBE].name, params.root());
    request.is_for_tool = false;
    match call(context, request).await {
        Ok(_) => Ok(peer),
        Err(CallError::Failed(failure)) if failure.code == FailureCode::UpstreamError => {
            Err(SubscriptionState::Settled)
        }
        Err(_) => Err(SubscriptionState::Failed),
    }
}

async fn next_update(updates: &mut Option<mpsc::Receiver<Event>>) -> Option<Event> {
    match updates {
        Some(updates) => updates.recv().await,
        None => pending().await,
    }
}

async fn next_entry(session: &mut Option<Watch>) -> Option<Entry> {
    match session {
        Some(session) => session.next().await,
        None => pending().await,
    }
}
