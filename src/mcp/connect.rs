//! Asks a client to open a connect link, as a URL elicitation. A client that has none gets the link in a failure.

use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::request::{CONNECT_INPUT, Call};
use super::response::RpcError;
use super::{Delivery, Failure, ProtocolGeneration, Relayed};
use crate::config::random_token;

pub const URL_ELICITATION_REQUIRED: i32 = -32042;

/// Turns a failure that has a `connect_url` into an elicitation, if the client takes one. The client repeats the call by
/// itself afterwards, so that is done only if nothing was sent.
pub fn with_elicitation(failure: Failure, call: Call<'_>, headers: &HeaderMap) -> Failure {
    let Some(url) = failure
        .detail("connect_url")
        .filter(|_| failure.delivery == Delivery::NotSent)
    else {
        return failure;
    };
    let mut params = json!({"mode": "url", "url": url, "message": "Connect your own account, so that this tool can act as you."});
    let takes_urls = call.capabilities(headers).urls;
    // A person who has declined is not asked again.
    let has_declined = call
        .connect_action()
        .is_some_and(|action| action != "accept");
    let relayed = match call.generation {
        ProtocolGeneration::Modern if takes_urls && !has_declined => {
            let request = json!({"method": "elicitation/create", "params": params});
            let result =
                json!({"resultType": "input_required", "inputRequests": {CONNECT_INPUT: request}});
            Relayed::Result(result.to_string().into_bytes())
        }
        ProtocolGeneration::Legacy if takes_urls => {
            params["elicitationId"] = Value::from(random_token::<16>(""));
            let error = RpcError::new(
                StatusCode::OK,
                URL_ELICITATION_REQUIRED,
                failure.message.clone(),
            );
            Relayed::Error(error.with_data(json!({"elicitations": [params]})))
        }
        _ => return failure,
    };
    failure.relaying(relayed)
}

/// A question, with its `method` and `params`, as the request that a legacy client gets.
pub fn legacy_question(id: &str, mut question: Value) -> Value {
    let mut params = question
        .get_mut("params")
        .map(Value::take)
        .unwrap_or_default();
    if params["mode"] == "url" && params["elicitationId"].is_null() {
        params["elicitationId"] = random_token::<16>("").into();
    }
    json!({"jsonrpc": "2.0", "id": id, "method": question["method"], "params": params})
}
