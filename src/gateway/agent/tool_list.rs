//! Answers `tools/list`. Most clients get the list that is ready in the snapshot, which needs no waiting and no copy.

use std::sync::{Arc, LazyLock};

use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use memchr::memmem::Finder;

use super::reply::response_end;
use super::sender::Sender;
use crate::gateway::request::ClientRequest;
use crate::http::gzip::{self, Gzipped};
use crate::http::{Body, JSON, Response, Rope, offload, respond};
use crate::json::{Json, Tape};
use crate::mcp::{self, Capabilities, Message, Request};

/// Answers a short body that asks for the ready list. That spares it all that a request needs in order to wait.
pub fn respond_early(sender: &Sender, body: &[u8], headers: &mut HeaderMap) -> Option<Response> {
    const MAX_LEN: usize = 512;
    static METHOD: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(br#""tools/list""#));
    let has_own_list = sender.principal.tools().is_some();
    if has_own_list || body.len() > MAX_LEN || METHOD.find(body).is_none() {
        return None;
    }
    let mut scratch = Vec::with_capacity(body.len());
    let tape = Tape::parse(body, &mut scratch).ok()?;
    let message = mcp::read_message(tape.root(), headers);
    respond_if_ready(sender, &message, headers)
}

/// `None` unless `message` asks for the ready list. The response takes over the allocation of `headers`.
pub fn respond_if_ready(
    sender: &Sender,
    message: &Message<'_>,
    headers: &mut HeaderMap,
) -> Option<Response> {
    let &Message::Request {
        id,
        request: Request::ListTools(declared),
    } = message
    else {
        return None;
    };
    if !gets_ready_list(sender, declared, headers) {
        return None;
    }
    note_new_turn(sender, id, headers);
    let end = response_end(id);
    let gzipped = gzipped_list(sender, headers);
    let body = match gzipped {
        Some(list) => list.followed_by(&end),
        None => Body::shared(&sender.agent.table.list, end.into()),
    };
    let recycled = std::mem::take(headers);
    let mut response = respond(StatusCode::OK, recycled, body);
    response.headers_mut().insert(CONTENT_TYPE, JSON);
    if gzipped.is_some() {
        response.headers_mut().extend([gzip::ENCODED]);
    }
    Some(response)
}

/// The response's body, for a request in a batch or a client with a list of its own.
pub async fn body(
    sender: &Sender,
    id: Json<'_>,
    declared: Option<Json<'_>>,
    headers: &HeaderMap,
) -> Body {
    note_new_turn(sender, id, headers);
    let end = response_end(id).into();
    if gets_ready_list(sender, declared, headers) {
        return Body::shared(&sender.agent.table.list, end);
    }
    let list = custom_list(sender, shows_apps(declared, headers)).await;
    Body::shared(&list, end)
}

/// An agent's loop lists the tools at the start of each turn.
fn note_new_turn(sender: &Sender, id: Json<'_>, headers: &HeaderMap) {
    if sender.worker.stored_calls.has_lost_calls(sender.agent.id) {
        let principal = sender.principal.clone();
        let request = ClientRequest::new(principal, sender.request_id, Some((id, headers)));
        sender.worker.note_new_turn(&sender.agent, &request);
    }
}

fn shows_apps(declared: Option<Json<'_>>, headers: &HeaderMap) -> bool {
    Capabilities::read(declared).apps || Capabilities::of_session(headers).apps
}

fn gets_ready_list(sender: &Sender, declared: Option<Json<'_>>, headers: &HeaderMap) -> bool {
    sender.principal.tools().is_none()
        && !(sender.agent.table.has_tools_for_pages() && shows_apps(declared, headers))
}

async fn custom_list(sender: &Sender, shows_apps: bool) -> Rope {
    const MAX_COMPARISONS: usize = 20_000;
    let table = &sender.agent.table;
    let patterns = sender.principal.tools();
    if table.tools.len() * patterns.unwrap_or_default().len() > MAX_COMPARISONS {
        offload::leave_worker().await;
    }
    table.custom_list(patterns, shows_apps)
}

/// The first request for a large list starts its compression, and gets `None`.
fn gzipped_list<'a>(sender: &'a Sender, headers: &HeaderMap) -> Option<&'a Gzipped> {
    let Sender { worker, agent, .. } = sender;
    if agent.table.list.size() < gzip::MIN_LEN || !gzip::is_accepted(headers) {
        return None;
    }
    let gzipped = agent.table.gzipped_list.get();
    if gzipped.is_none() {
        let agent = Arc::clone(agent);
        worker.compressor.try_spawn(move || {
            let table = &agent.table;
            table
                .gzipped_list
                .get_or_init(|| Gzipped::of(table.list.pieces()));
        });
    }
    gzipped
}
