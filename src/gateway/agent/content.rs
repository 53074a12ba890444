//! A client's requests for prompts and resources: whether it may make them, and which server each goes to.

use std::time::Duration;

use http::HeaderMap;
use serde_json::{Value, json};

use super::reply::ResponseError;
use super::sender::Sender;
use crate::http::{ApiError, Rope};
use crate::json::{Json, truncate};
use crate::mcp::{
    COMPLETE, Call, GET_PROMPT, ListKind, ProtocolGeneration, READ_RESOURCE, RpcError, SUBSCRIBE,
    list_rope,
};
use crate::tool::ServerContent;
use crate::tool::mailbox::{Entry, MAX_ENTRIES_PER_KEY};

const MAX_URI_LEN: usize = 8 << 10;
/// How long a legacy session's subscription is kept, so that it outlasts the session's streams.
const SUBSCRIPTION_LIFETIME: Duration = Duration::from_secs(7 * 86_400);

/// `None` if the agent does not offer such things.
pub fn list(sender: &Sender, kind: ListKind) -> Option<Rope> {
    let offers = sender.offers();
    let is_offered = if kind == ListKind::Prompts {
        offers.prompts
    } else {
        offers.resources
    };
    is_offered.then(|| match sender.content() {
        Some(content) => content.list(kind).0.clone(),
        None => list_rope(kind.key(), Vec::new()),
    })
}

/// The server of a resource, and its own URI for it.
pub fn resource<'a>(sender: &'a Sender, uri: &str) -> Option<(&'a ServerContent, String)> {
    let content = sender.agent.table.content.as_ref()?;
    let is_allowed = uri.len() <= MAX_URI_LEN
        && (sender.content().is_some()
            || content
                .tools_with_page(uri)
                .any(|tool| sender.principal.may_call(&sender.agent, tool)));
    content.resource(uri).filter(|_| is_allowed)
}

/// The name of the handler that runs `request`, and the `params` that its server gets.
pub fn route<'a>(sender: &'a Sender, request: Call<'_>) -> Result<(&'a str, Value), RpcError> {
    let Call {
        name: method,
        arguments: params,
        generation,
        ..
    } = request;
    let offers = sender.offers();
    let text = |owner: Option<Json<'_>>, key| {
        owner
            .and_then(|owner| Some(owner.get(key)?.as_str()?.to_owned()))
            .unwrap_or_default()
    };
    let prompt = |name: String| {
        let unknown =
            || RpcError::unknown_tool(format!("unknown prompt `{}`", truncate(&name, 128)));
        sender
            .content()
            .and_then(|content| content.prompt(&name))
            .ok_or_else(unknown)
    };
    let resource = |uri: String| {
        resource(sender, &uri).ok_or_else(|| RpcError::unknown_resource(&uri, generation))
    };
    let reference = params.get("ref");
    let (server, mut upstream) = match method {
        GET_PROMPT if offers.prompts => {
            let (server, name) = prompt(text(Some(params), "name"))?;
            (server, json!({ "name": name }))
        }
        READ_RESOURCE if offers.resources => {
            let (server, uri) = resource(text(Some(params), "uri"))?;
            (server, json!({ "uri": uri }))
        }
        COMPLETE if offers.completions && text(reference, "type") == "ref/resource" => {
            let (server, uri) = resource(text(reference, "uri"))?;
            (server, json!({"ref": {"type": "ref/resource", "uri": uri}}))
        }
        COMPLETE if offers.completions => {
            let (server, name) = prompt(text(reference, "name"))?;
            (server, json!({"ref": {"type": "ref/prompt", "name": name}}))
        }
        _ => return Err(RpcError::unknown_method(method, generation)),
    };
    for (key, value) in params
        .members()
        .filter(|(key, _)| matches!(*key, "arguments" | "argument" | "context"))
    {
        upstream[key] = value.to_value();
    }
    Ok((&server.handlers[method].name, upstream))
}

/// For a legacy client, whose stream may be on another replica.
pub async fn set_subscription(
    sender: &Sender,
    uri: &str,
    is_wanted: bool,
    headers: &HeaderMap,
) -> Result<(), ResponseError> {
    let generation = ProtocolGeneration::Legacy;
    if !sender.offers().subscriptions {
        return Err(RpcError::unknown_method(SUBSCRIBE, generation).into());
    }
    resource(sender, uri).ok_or_else(|| RpcError::unknown_resource(uri, generation))?;
    let key = sender.session_key(headers).ok_or_else(|| {
        RpcError::invalid_params(
            generation,
            "a subscription needs the `Mcp-Session-Id` that `initialize` gives",
        )
    })?;
    let entry = Entry {
        name: uri.to_owned(),
        value: is_wanted.then(String::new),
    };
    let stored = sender.inbox().put(key, entry, SUBSCRIPTION_LIFETIME).await;
    let had_room = stored.map_err(ApiError::from)?;
    if is_wanted && !had_room {
        let message = format!("a session has at most {MAX_ENTRIES_PER_KEY} subscriptions");
        return Err(RpcError::invalid_params(generation, message).into());
    }
    Ok(())
}
