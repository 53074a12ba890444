//! Sends an agent's request to a server, again and again while the server asks for input that toolgate has to fetch.
//!
//! A modern client can repeat its own request, and mostly does. But a call that is approved only once, and a call of a
//! legacy client, stay open here while the client is asked.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use serde_json::{Map, Value, json};

use super::McpClient;
use super::caller::{Outcome, ResultWriter, ask, capabilities, is_task, request_for, translate};
use super::error::RequestError;
use super::exchange::ServerResponse;
use super::tasks::{created_task, demands_tasks};
use crate::http::pin_in_place;
use crate::mcp::{
    Failure, FailureCode, MISSING_CLIENT_CAPABILITY, Output, ProtocolGeneration, Relayed,
    RemoteError, ResultKind, RpcRequest, URL_ELICITATION_REQUIRED,
};
use crate::tool::Invocation;

const MAX_ROUNDS: usize = 10;
/// Before a request is repeated for which the server has asked nothing.
const POLL_PAUSE: Duration = Duration::from_millis(250);

/// What a server is sent for an agent's call.
pub(super) struct Forwarded<'a, W> {
    pub method: &'static str,
    /// The members of `params`, each followed by a comma.
    pub params: &'a [u8],
    pub headers: &'a [(HeaderName, HeaderValue)],
    /// The server is known to run it only as a task.
    pub needs_task: bool,
    /// Writes the server's result as the caller gets it.
    pub write: W,
}

impl McpClient {
    pub(super) async fn forward(
        self: &Arc<Self>,
        invocation: &Invocation<'_>,
        forwarded: &Forwarded<'_, impl ResultWriter>,
    ) -> Outcome {
        let mut answers = None;
        let mut takes_task = forwarded.needs_task;
        for _ in 0..MAX_ROUNDS {
            let outcome = self
                .send_round(invocation, forwarded, answers.as_deref(), takes_task)
                .await;
            let asked = match &outcome {
                Ok((ResultKind::Task, id)) => {
                    let id = String::from_utf8_lossy(id);
                    return pin_in_place(|| self.follow_task(invocation, &id, &forwarded.write))
                        .await;
                }
                // A modern client is given that error. A legacy one has no way to meet it, so toolgate does.
                Err(RequestError::Rejected(response))
                    if !takes_task
                        && invocation.call.generation == ProtocolGeneration::Legacy
                        && demands_tasks(response) =>
                {
                    takes_task = true;
                    continue;
                }
                Ok((ResultKind::InputRequired, result)) => {
                    serde_json::from_slice(result).unwrap_or_default()
                }
                Err(RequestError::Rejected(response)) => {
                    match url_requests(invocation, response.error.as_ref()) {
                        Some(asked) => asked,
                        None => return outcome,
                    }
                }
                _ => return outcome,
            };
            let is_clients_to_repeat = invocation.call.generation == ProtocolGeneration::Modern
                && !invocation.agent.table.may_ask(invocation.call.name)
                && !is_task(invocation);
            if outcome.is_ok() && is_clients_to_repeat {
                refuse_sampling(invocation, &asked)?;
                return outcome;
            }
            let responses = pin_in_place(|| fetch_answers(invocation, &asked)).await?;
            let is_declined = responses
                .as_object()
                .into_iter()
                .flatten()
                .any(|(_, answer)| answer["action"] != "accept");
            if outcome.is_err() && is_declined {
                return outcome;
            }
            answers = Some(continuation(&asked, &responses));
        }
        Err(RequestError::unusable(format!(
            "it still asks for input after {MAX_ROUNDS} rounds"
        )))
    }

    async fn send_round(
        self: &Arc<Self>,
        invocation: &Invocation<'_>,
        forwarded: &Forwarded<'_, impl ResultWriter>,
        answers: Option<&[u8]>,
        takes_task: bool,
    ) -> Outcome {
        let request = RpcRequest {
            method: forwarded.method,
            params: forwarded.params,
            mirrored: forwarded.headers,
            wants_progress: invocation.peer.is_some() && invocation.call.progress_token().is_some(),
            answers,
            takes_task,
            ..request_for(invocation)
        };
        let translate = |response: ServerResponse<'_>| match created_task(&response.result) {
            Some(id) => Ok((ResultKind::Task, id.into_bytes())),
            None => translate(&forwarded.write, &response.result, response.credentials),
        };
        self.request(invocation.client, &request, Some(invocation), translate)
            .await
    }
}

/// A legacy server names the links that must be opened in an error. This is that error as a modern server's result, if
/// the caller can open links and cannot just be given the error.
fn url_requests(invocation: &Invocation<'_>, error: Option<&RemoteError>) -> Option<Value> {
    let error = error.filter(|error| error.code == URL_ELICITATION_REQUIRED)?;
    let is_held_open = invocation.call.generation == ProtocolGeneration::Modern
        || invocation.agent.table.may_ask(invocation.call.name);
    let links = error.data.as_ref()?["elicitations"]
        .as_array()
        .filter(|links| !links.is_empty())?;
    let requests = links.iter().enumerate().map(|(index, link)| {
        let params = json!({"mode": "url", "url": link["url"], "message": link["message"]});
        (
            index.to_string(),
            json!({"method": "elicitation/create", "params": params}),
        )
    });
    (is_held_open && capabilities(invocation).urls)
        .then(|| json!({"inputRequests": Map::from_iter(requests)}))
}

fn refuse_sampling(invocation: &Invocation<'_>, asked: &Value) -> Result<(), RequestError> {
    let mut requests = asked["inputRequests"].as_object().into_iter().flatten();
    if !invocation.agent.allows_sampling
        && requests.any(|(_, request)| request["method"] == "sampling/createMessage")
    {
        return Err(RequestError::unusable(
            "it asks for sampling, which this agent does not allow",
        ));
    }
    Ok(())
}

/// Null if the server has asked nothing.
async fn fetch_answers(invocation: &Invocation<'_>, asked: &Value) -> Result<Value, RequestError> {
    let Some(requests) = asked["inputRequests"]
        .as_object()
        .filter(|requests| !requests.is_empty())
    else {
        tokio::time::sleep(POLL_PAUSE).await;
        return Ok(Value::Null);
    };
    ask(invocation, requests.clone()).await
}

fn continuation(asked: &Value, responses: &Value) -> Vec<u8> {
    let members = [
        ("inputResponses", responses),
        ("requestState", &asked["requestState"]),
    ];
    let given = members.into_iter().filter(|(_, value)| !value.is_null());
    String::from_iter(given.map(|(key, value)| format!(r#""{key}":{value},"#))).into()
}

pub(super) fn into_output(
    invocation: &Invocation<'_>,
    outcome: Outcome,
) -> Result<Output, Failure> {
    let (kind, result) = outcome.map_err(|error| to_failure(invocation, error))?;
    let (code, message) = match kind {
        ResultKind::Success => return Ok(Output::Relayed(result)),
        ResultKind::Error => (
            FailureCode::UpstreamError,
            "the server says that the tool failed",
        ),
        ResultKind::InputRequired => (FailureCode::InputRequired, "the server asks for input"),
        ResultKind::Task => {
            return Err(RequestError::unusable("its task ends in another task").into());
        }
    };
    Err(Failure::new(code, message)
        .loggable()
        .relaying(Relayed::Result(result)))
}

fn to_failure(invocation: &Invocation<'_>, error: RequestError) -> Failure {
    let relayed = error_to_relay(invocation, &error);
    let asks_for_link = matches!(&error, RequestError::Rejected(response) if response.code() == Some(URL_ELICITATION_REQUIRED));
    let mut failure = Failure::from(error);
    if asks_for_link && relayed.is_some() {
        failure.code = FailureCode::InputRequired;
    }
    match relayed {
        Some(relayed) => failure.relaying(relayed),
        None => failure,
    }
}

/// An error about a caller's own capabilities or input is relayed as a JSON-RPC error, for its client to handle. So is any
/// error of a request whose result cannot say that it has failed.
fn error_to_relay(invocation: &Invocation<'_>, error: &RequestError) -> Option<Relayed> {
    let RequestError::Rejected(response) = error else {
        return None;
    };
    let call = invocation.call;
    let error = response.error.clone().filter(|error| error.has_id)?;
    let concerns_caller = match call.generation {
        _ if error.code == URL_ELICITATION_REQUIRED => {
            call.generation == ProtocolGeneration::Legacy && capabilities(invocation).urls
        }
        ProtocolGeneration::Modern
            if error.code == MISSING_CLIENT_CAPABILITY || call.continuation().next().is_some() =>
        {
            true
        }
        _ => (!call.is_for_tool || is_task(invocation)) && !error.is_modern(),
    };
    concerns_caller.then(|| Relayed::Error(error.relayed(response.status)))
}
