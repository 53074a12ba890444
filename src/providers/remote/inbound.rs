//! What a server sends besides responses: progress, logs, questions, and notices of change.

use std::sync::Arc;

use dashmap::DashSet;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::in_flight::Questions;
use super::session::Session;
use super::subscriptions::Subscriptions;
use super::transport::{BACKGROUND_DEADLINE, Transport};
use crate::json::{Json, Tape, with_valid_unicode};
use crate::mcp::{self, LogLevel, Route, ServerMessage};
use crate::providers::upstream_auth::RequestCredentials;
use crate::tool::Peer;
use crate::upstream::Client;

const UNCERTAIN: &str = "toolgate cannot tell which call this request is about, because calls of several clients share this session";

/// Where a server's notices go.
#[derive(Clone)]
pub(super) struct Notices {
    pub server: Uuid,
    /// The servers that are to be listed again.
    pub changed: Arc<DashSet<Uuid>>,
    pub subscriptions: Arc<Subscriptions>,
}

impl Notices {
    pub fn ask_for_refresh(&self) {
        self.changed.insert(self.server);
    }

    pub fn take(&self, route: Option<Route<'_>>) {
        match route {
            Some(Route::ListChanged) => self.ask_for_refresh(),
            Some(Route::ResourceUpdated(uri)) => self.subscriptions.announce(&uri),
            _ => {}
        }
    }
}

/// The receiving end of one session.
#[derive(Clone)]
pub(super) struct Inbound {
    pub transport: Arc<Transport>,
    pub client: Client,
    pub session: Arc<Session>,
    pub notices: Notices,
}

impl Inbound {
    /// Handles a line or an event of a stream that all calls share. Returns whether it had a message.
    pub async fn dispatch(&self, text: &[u8], credentials: &RequestCredentials<'_>) -> bool {
        let text = with_valid_unicode(text);
        let in_flight = &self.session.in_flight;
        let mut has_message = false;
        for message in mcp::split_batch(&text) {
            let Some(route) = mcp::route_of(message) else {
                continue;
            };
            has_message = true;
            if let Route::Response(id) = route {
                in_flight.respond(id, message);
                continue;
            }
            match (route, mcp::parse_server_message(message, 0)) {
                (Route::Progress(id), Some(ServerMessage::Progress(params))) => {
                    if let Some((peer, token)) = in_flight.progress_recipient(id) {
                        forward_progress(
                            &peer,
                            params,
                            id,
                            Tape::from_value(&token).root(),
                            credentials,
                        )
                        .await;
                    }
                }
                (Route::Log, Some(ServerMessage::Log(params))) => {
                    if let Some(peer) = in_flight.log_recipient() {
                        forward_log(&peer, params, credentials).await;
                    }
                }
                (Route::Ping(id), _) => self.send(mcp::reply_to(id, Ok(json!({})))).await,
                (_, Some(ServerMessage::Request { id, method, params })) => {
                    let question = question(&method, params, credentials);
                    let asked =
                        in_flight.with_asked_call(|peer, open| self.ask(id, question, peer, open));
                    if let Err(reason) = asked.unwrap_or(Err(UNCERTAIN)) {
                        self.send(mcp::reply_to(id, Err(reason))).await;
                    }
                }
                (route, _) => self.notices.take(Some(route)),
            }
        }
        has_message
    }

    /// Puts a legacy server's question to a client, and later sends its answer. The error is for the server.
    pub fn ask(
        &self,
        id: &RawValue,
        question: Value,
        peer: Option<&Arc<Peer>>,
        open: &mut Questions,
    ) -> Result<(), &'static str> {
        let peer = peer
            .filter(|peer| peer.capabilities.can_answer(&question))
            .cloned();
        let peer = peer.ok_or("the client cannot answer this, or its agent does not allow it")?;
        if !open.has_room() {
            return Err("too many questions of this call are open");
        }
        let inbound = self.clone();
        let id = id.to_owned();
        open.spawn(async move {
            let answers = peer
                .ask(Map::from_iter([("question".into(), question)]))
                .await;
            let answer = answers.and_then(|answers| {
                answers
                    .get("question")
                    .cloned()
                    .ok_or("the client gave no answer")
            });
            inbound.send(mcp::reply_to(&id, answer)).await;
        });
        Ok(())
    }

    /// If it is lost, the server's own timeout or that of the call ends the wait.
    pub async fn send(&self, message: Vec<u8>) {
        let notify = self.transport.notify(&self.client, &self.session, message);
        let _ = tokio::time::timeout(BACKGROUND_DEADLINE, notify).await;
    }
}

fn redacted(params: &RawValue, credentials: &RequestCredentials<'_>) -> Option<Value> {
    let mut params: Map<String, Value> =
        serde_json::from_slice(&credentials.redact(params.get().as_bytes())).ok()?;
    // It may have a progress token or a task of the server's session, which mean nothing to the client.
    params.shift_remove("_meta");
    Some(params.into())
}

pub(super) fn question(
    method: &str,
    params: Option<&RawValue>,
    credentials: &RequestCredentials<'_>,
) -> Value {
    let params = params.and_then(|params| redacted(params, credentials));
    json!({"method": method, "params": params.unwrap_or(json!({}))})
}

pub(super) async fn forward_progress(
    peer: &Peer,
    params: &RawValue,
    id: u64,
    token: Json<'_>,
    credentials: &RequestCredentials<'_>,
) {
    if let Some(progress) = mcp::progress_for(params, id, token) {
        peer.notify(credentials.redact(&progress).into_owned())
            .await;
    }
}

pub(super) async fn forward_log(
    peer: &Peer,
    params: &RawValue,
    credentials: &RequestCredentials<'_>,
) {
    if let Some(least) = peer.log_level
        && let Some(params) = redacted(params, credentials)
        && params["level"].as_str().and_then(LogLevel::named) >= Some(least)
    {
        peer.notify(mcp::notification("notifications/message", params))
            .await;
    }
}
