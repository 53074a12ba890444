//! Follows one session for as long as it lasts: keeps its stream of notices open, and its subscriptions in place.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderValue, StatusCode};
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::McpClient;
use super::event_stream::EventStream;
use super::inbound::Inbound;
use super::session::Session;
use super::session_manager::SessionManager;
use super::transport::{as_get, is_event_stream};
use crate::http::boxed;
use crate::mcp::{self, METHOD_HEADER, RpcRequest, SUBSCRIBE};
use crate::openapi::UpstreamRequest;

const LISTEN: &str = "subscriptions/listen";
const MIN_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(30);
/// How often the subscriptions of clients that have gone are ended.
const TIDY_INTERVAL: Duration = Duration::from_secs(10);
/// Subscriptions that are added within this time cause one new stream.
const GATHER_TIME: Duration = Duration::from_millis(50);
const OPEN_WAIT: Duration = Duration::from_secs(1);

struct Follower {
    manager: Weak<SessionManager>,
    inbound: Inbound,
    /// Dropped when the first attempt to open the stream has ended.
    opening: Option<oneshot::Sender<()>>,
    has_opened: bool,
    /// The id of the open request, on a stream that all requests share.
    listen_id: Option<u64>,
}

enum StreamEnd {
    Closed,
    NotOffered,
    SessionLost,
}

impl McpClient {
    /// Waits briefly for the stream, because a server drops what it has no stream for.
    pub(super) async fn follow(&self, session: &Arc<Session>) {
        let offers = session.offers;
        let has_more = match self.sessions.is_for_calls {
            true => session.is_legacy() && self.sessions.capabilities.can_be_asked(),
            false => offers.announces_changes,
        };
        let can_have_stream = session.id.is_some() || !session.is_legacy();
        let needs_stream = can_have_stream && (offers.subscriptions || has_more);
        if !needs_stream && !session.is_multiplexed() {
            self.sessions.state.lock().follower = None;
            return;
        }
        // With a client of its own, its attempts to reach a server that is down cannot make calls fail once that is back.
        let background = &self.sessions.background;
        let (opening, opened) = oneshot::channel();
        let follower = Follower {
            manager: Arc::downgrade(&self.sessions),
            inbound: self.inbound(&background.client, session),
            opening: Some(opening).filter(|_| needs_stream),
            has_opened: false,
            listen_id: None,
        };
        let retired = self.sessions.retired.clone();
        let task = background.runtime.spawn(boxed(async move {
            retired
                .run_until_cancelled(follower.run(needs_stream))
                .await;
        }));
        self.sessions.state.lock().follower = Some(AbortOnDropHandle::new(task));
        let _ = timeout(OPEN_WAIT, opened).await;
    }
}

impl Follower {
    async fn run(mut self, needs_stream: bool) {
        let inbound = self.inbound.clone();
        let manager = self.manager.clone();
        let listen = async {
            if needs_stream && let StreamEnd::SessionLost = self.keep_listening().await {
                return;
            }
            std::future::pending().await
        };
        tokio::select! {
            () = listen => inbound.notices.ask_for_refresh(),
            () = keep_subscriptions(&manager, &inbound) => {}
            () = inbound.session.in_flight.closed.cancelled() => {}
        }
        let Inbound {
            client,
            session,
            notices,
            ..
        } = inbound;
        drop(self);
        if let Some(manager) = manager.upgrade() {
            manager.current.compare_and_swap(&Some(session), None);
        }
        // The next session's follower takes this one's place, and subscribes again.
        let mut delay = MIN_DELAY;
        loop {
            sleep(delay).await;
            let Some(manager) = manager
                .upgrade()
                .filter(|_| notices.subscriptions.is_used())
            else {
                return;
            };
            McpClient::of(manager).reconnect(&client);
            delay = MAX_DELAY.min(2 * delay);
        }
    }

    async fn keep_listening(&mut self) -> StreamEnd {
        let subscriptions = Arc::clone(&self.inbound.notices.subscriptions);
        let is_modern = !self.inbound.session.is_legacy();
        let mut delay = MIN_DELAY;
        loop {
            let started = Instant::now();
            let end = tokio::select! {
                end = self.listen() => end,
                () = subscriptions.added.notified(), if is_modern => {
                    sleep(GATHER_TIME).await;
                    continue;
                }
            };
            self.opening = None;
            let StreamEnd::Closed = end else { return end };
            if started.elapsed() > MAX_DELAY {
                delay = MIN_DELAY;
            }
            sleep(delay).await;
            delay = MAX_DELAY.min(2 * delay);
        }
    }

    async fn listen(&mut self) -> StreamEnd {
        let Some(manager) = self.manager.upgrade() else {
            return StreamEnd::NotOffered;
        };
        // An edit may have brought a fresher token.
        self.inbound.transport = manager.transport.load_full();
        let id = manager.next_request_id();
        drop(manager);
        let Inbound {
            transport,
            client,
            session,
            notices,
        } = &self.inbound;
        let wanted = json!({
            "toolsListChanged": true,
            "promptsListChanged": true,
            "resourcesListChanged": true,
            "resourceSubscriptions": notices.subscriptions.uris(),
        });
        let params = format!(r#""notifications":{wanted},"#);
        let request = RpcRequest {
            method: LISTEN,
            params: params.as_bytes(),
            ..RpcRequest::default()
        };
        let body = request.body(id, session.generation);
        if session.is_multiplexed() {
            self.inbound.send(body).await;
            if let Some(earlier) = self.listen_id.replace(id) {
                self.inbound.send(mcp::cancellation(earlier)).await;
            }
            self.opening = None;
            return std::future::pending().await;
        }
        let body = Bytes::from(body);
        let customize = |request: &mut UpstreamRequest| {
            if session.is_legacy() {
                return as_get(request);
            }
            request.body = body.clone();
            request
                .headers
                .insert(METHOD_HEADER, HeaderValue::from_static(LISTEN));
        };
        let Ok(mut credentials) = transport.auth.credentials().await else {
            return StreamEnd::Closed;
        };
        let Ok(response) = transport
            .send(client, session, &mut credentials, customize, None)
            .await
        else {
            return StreamEnd::Closed;
        };
        self.opening = None;
        match response.status() {
            _ if is_event_stream(&response) => {}
            StatusCode::CONFLICT | StatusCode::TOO_MANY_REQUESTS => return StreamEnd::Closed,
            status if status.is_server_error() => return StreamEnd::Closed,
            _ if self.has_opened => return StreamEnd::SessionLost,
            _ => return StreamEnd::NotOffered,
        }
        self.has_opened = true;
        if let Ok(stream) = EventStream::new(response) {
            stream.dispatch_all(&self.inbound).await;
        }
        StreamEnd::Closed
    }
}

/// A legacy server is told of each subscription. Nobody waits for its responses.
async fn keep_subscriptions(manager: &Weak<SessionManager>, inbound: &Inbound) {
    let subscriptions = &inbound.notices.subscriptions;
    let send = async |method, uris: Vec<String>| {
        for uri in uris.into_iter().filter(|_| inbound.session.is_legacy()) {
            let Some(id) = manager.upgrade().map(|manager| manager.next_request_id()) else {
                return;
            };
            let params = format!(r#""uri":{},"#, json!(uri));
            let request = RpcRequest {
                method,
                params: params.as_bytes(),
                ..RpcRequest::default()
            };
            inbound
                .send(request.body(id, inbound.session.generation))
                .await;
        }
    };
    subscriptions.remove_unused();
    send(SUBSCRIBE, subscriptions.uris()).await;
    loop {
        sleep(TIDY_INTERVAL).await;
        send("resources/unsubscribe", subscriptions.remove_unused()).await;
    }
}
