//! Handles one JSON-RPC message to an agent's endpoint.

use http::{HeaderMap, StatusCode};
use serde_json::json;

use super::reply::{Reply, ResponseError, response_end};
use super::sender::Sender;
use super::{answers, content, tasks, tool_list};
use crate::gateway::call::{CallContext, CallError, call};
use crate::gateway::detach::CallState;
use crate::gateway::request::ClientRequest;
use crate::gateway::traces;
use crate::http::{ApiError, Body, BufferPermit, pin_in_place};
use crate::json::{Json, Tape};
use crate::mcp::{
    self, Call, FailureCode, LongText, Message, ProtocolGeneration, Request, RpcError,
    end_response, start_response,
};
use crate::providers::search;
use crate::tool::Inbox;

pub async fn handle_message(
    sender: &Sender,
    message: Message<'_>,
    headers: &HeaderMap,
) -> Result<Reply, ApiError> {
    let (id, request) = match message {
        Message::Request { id, request } => (id, request),
        Message::Invalid { id, error } => return Ok(sender.reject_invalid(&error, id)),
        Message::Notification => return Ok(Reply::accepted()),
        Message::Response { id, message } => {
            pin_in_place(|| answers::take_response(sender, id, message)).await?;
            return Ok(Reply::accepted());
        }
        Message::Cancellation(id) => {
            pin_in_place(|| sender.request_id.scope(cancel(sender, id, headers))).await?;
            return Ok(Reply::accepted());
        }
    };
    let request = match request {
        Request::Call(request) => request,
        Request::ListTools(declared) => {
            let list = pin_in_place(|| tool_list::body(sender, id, declared, headers)).await;
            return Ok(Reply::ok(list));
        }
        other => return pin_in_place(|| handle_other(sender, id, other, headers)).await,
    };
    if let Some(address) = request
        .request_state()
        .filter(|state| Inbox::is_address(state))
    {
        return pin_in_place(|| answers::continue_call(sender, id, address, request)).await;
    }
    let buffer_permit = sender.worker.buffer_permit(sender.agent.workspace);
    let written = if request.is_for_tool {
        run_call(sender, id, request, headers, &buffer_permit).await
    } else {
        pin_in_place(|| fetch(sender, id, request, headers, &buffer_permit)).await
    };
    let (mut out, long_text) = match written {
        Ok(written) => written,
        Err(ResponseError::Rpc(mut error))
            if error.status.is_server_error() && !mcp::declares_modern(headers) =>
        {
            let status = std::mem::replace(&mut error.status, StatusCode::OK);
            return Ok(Reply::error(&error, Some(id)).standing_for(status));
        }
        Err(ResponseError::Rpc(error)) => return Ok(Reply::error(&error, Some(id))),
        Err(ResponseError::Http(error)) => return Err(error),
    };
    end_response(&mut out, id);
    if let Some(long_text) = long_text {
        return Ok(Reply::ok(long_text.into_body(out, buffer_permit)));
    }
    if sender.events.is_some() {
        mcp::join_lines(&mut out);
    }
    Ok(Reply::ok(buffer_permit.until_sent(out)))
}

/// The requests that toolgate answers by itself, and that are not frequent.
async fn handle_other(
    sender: &Sender,
    id: Json<'_>,
    request: Request<'_>,
    headers: &HeaderMap,
) -> Result<Reply, ApiError> {
    let unknown =
        |method, generation| Reply::error(&RpcError::unknown_method(method, generation), Some(id));
    Ok(match request {
        Request::Initialize {
            version,
            capabilities,
            client,
        } => {
            let mut reply = Reply::result(&mcp::initialize_result(version, sender.offers()), id);
            reply.session_id = capabilities.new_session_id(client);
            reply
        }
        Request::Discover => Reply::result(&mcp::discover_result(sender.offers()), id),
        Request::List(kind, generation) => match content::list(sender, kind) {
            Some(list) => Reply::ok(Body::shared(&list, response_end(id).into())),
            None => unknown(kind.method(), generation),
        },
        Request::Subscribe { uri, is_wanted } => {
            match content::set_subscription(sender, uri, is_wanted, headers).await {
                Ok(()) => Reply::result(&json!({}), id),
                Err(ResponseError::Rpc(error)) => Reply::error(&error, Some(id)),
                Err(ResponseError::Http(error)) => return Err(error),
            }
        }
        Request::SetLogLevel(_) if !sender.agent.gets_logs => {
            unknown("logging/setLevel", ProtocolGeneration::Legacy)
        }
        Request::SetLogLevel(level) => {
            if let Some(key) = sender.session_key(headers) {
                sender.worker.log_levels.insert(key, level);
            }
            Reply::result(&json!({}), id)
        }
        Request::Task(request) => tasks::handle(sender, id, request).await?,
        Request::Listen(..) => unknown(
            "subscriptions/listen in a batch",
            ProtocolGeneration::Modern,
        ),
        Request::Ping | Request::ListTools(_) | Request::Call(_) => Reply::result(&json!({}), id),
    })
}

/// Gets a prompt, reads a resource or completes an argument, as a call.
async fn fetch(
    sender: &Sender,
    id: Json<'_>,
    request: Call<'_>,
    headers: &HeaderMap,
    buffer_permit: &BufferPermit,
) -> Result<(Vec<u8>, Option<LongText>), ResponseError> {
    let (handler, params) = content::route(sender, request)?;
    let params = Tape::from_value(&params);
    run_call(
        sender,
        id,
        request.with(handler, params.root()),
        headers,
        buffer_permit,
    )
    .await
}

/// It stops a call that waits for approval. One that is running goes on, and its result is kept for a repeat.
async fn cancel(sender: &Sender, id: Json<'_>, headers: &HeaderMap) -> Result<(), ApiError> {
    let Sender { worker, agent, .. } = sender;
    let request = ClientRequest::new(
        sender.principal.clone(),
        sender.request_id,
        Some((id, headers)),
    );
    let Some(request) = request.reference() else {
        return Ok(());
    };
    worker
        .stored_calls
        .cancellations
        .add(agent.id, request.digest, request.started);
    match worker
        .gate
        .cancel(agent.workspace, agent.id, request.digest)
        .await
    {
        Err(error) if agent.table.has_held_calls => Err(error.into()),
        _ => Ok(()),
    }
}

/// Returns the response without its end, and apart from that any long text in it.
async fn run_call<'a>(
    sender: &'a Sender,
    id: Json<'_>,
    mut request: Call<'a>,
    headers: &HeaderMap,
    buffer_permit: &BufferPermit,
) -> Result<(Vec<u8>, Option<LongText>), ResponseError> {
    let Sender { worker, agent, .. } = sender;
    if let Some(content) = &agent.table.content
        && agent.table.tool_for(request).is_none()
        && let Some(name) = content.tool_of_page(request.name)
    {
        request.name = name;
    }
    let is_modern = request.generation == ProtocolGeneration::Modern;
    if is_modern && let Some(tool) = agent.table.tools.get(request.name) {
        for header_param in &tool.header_params {
            let checked = header_param.check(request.arguments, headers);
            checked.inspect_err(|error| {
                sender.log_rejection(error.status, &"a header differs from its argument")
            })?;
        }
    }
    let forwarded = search::forwarded(request, &agent.table);
    let trace = worker
        .traces
        .is_some()
        .then(|| traces::of_caller(request, headers));
    let cancellable_id = (!is_modern).then_some((id, headers));
    let own_state = CallState::default();
    let peer = sender.peer(request, headers);
    let context = CallContext {
        worker,
        request: &ClientRequest::new(sender.principal.clone(), sender.request_id, cancellable_id),
        state: sender.cancellable.as_deref().unwrap_or(&own_state),
        session: request.session(headers),
        is_from_client: true,
        idempotency_key: request.idempotency_key(headers),
        may_wait: peer.is_none() || request.task_use().is_none(),
        resumption: None,
        depth: 0,
        buffer_permit,
        peer: peer.as_ref(),
        destination: None,
        trace: trace.as_ref(),
    };
    let outcome = call(context, forwarded.unwrap_or(request)).await;

    let mut out = start_response(2_048);
    let mut long_text = None;
    match outcome {
        Ok(output) => long_text = output.write_around_long_text(&mut out),
        // A name inside the arguments is the model's to correct, so that comes back as a result.
        Err(CallError::Failed(failure))
            if failure.code == FailureCode::UnknownTool && forwarded.is_none() =>
        {
            return Err(RpcError::unknown_tool(failure.message).into());
        }
        Err(CallError::Failed(failure)) if !request.is_for_tool => {
            out.extend(mcp::with_elicitation(failure, request, headers).into_response()?);
        }
        Err(CallError::Failed(failure)) => {
            let failure = mcp::with_elicitation(failure, request, headers);
            mcp::write_failure(&mut out, failure)?
        }
        Err(CallError::Unauthenticated(error)) => return Err(ResponseError::Http(error.into())),
        Err(CallError::Rejected(reason)) => {
            return Err(ResponseError::Http(ApiError::unavailable(reason)));
        }
        // The response may have begun as a stream, whose HTTP status has been sent.
        Err(CallError::NotRecorded(error)) => {
            return Err(RpcError::withheld(error.to_string()).into());
        }
    }
    Ok((out, long_text))
}
