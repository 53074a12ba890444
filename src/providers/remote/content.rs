//! A server's prompts, resources and Apps: their definitions as agents get them, and the requests for them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde_json::{Value, json};

use super::error::{METHOD_NOT_FOUND, RequestError};
use super::handshake::HandshakeWait;
use super::rounds::{Forwarded, into_output};
use super::server::{Operation, Server};
use super::{Accepted, McpClient, StoredServer};
use crate::config::{Money, Override};
use crate::json::{self, Json};
use crate::mcp::{
    COMPLETE, Failure, FailureCode, GET_PROMPT, ListKind, Members, Output, READ_RESOURCE, Relayed,
    RpcError, SUBSCRIBE, Uris, mirrored_name, write_fetched,
};
use crate::openapi::ArgumentValidator;
use crate::tool::{Handler, Invocation, Prompt, Tool};

/// The codes with which servers of either generation say that they have no such resource.
const NOT_FOUND: [i32; 2] = [-32002, -32602];

#[derive(Default)]
pub(super) struct Lists {
    pub prompts: Vec<Prompt>,
    pub resources: Bytes,
    pub templates: Bytes,
}

impl Lists {
    pub fn compile(prefix: &str, uris: &Uris, accepted: &Accepted) -> Self {
        let listed = |kind: ListKind, id: &str, definition: &Value| {
            let mut definition = definition.clone();
            definition[kind.id_key()] = id.into();
            Bytes::from(format!(",{definition}"))
        };
        let prompts = accepted
            .served_of(ListKind::Prompts)
            .map(|(own_name, definition)| {
                let name = format!("{prefix}{own_name}");
                Prompt {
                    definition: listed(ListKind::Prompts, &name, definition),
                    name,
                    upstream_name: own_name.to_owned(),
                }
            });
        let by_uri = |kind| {
            let definitions = accepted
                .served_of(kind)
                .flat_map(|(uri, definition)| listed(kind, &uris.for_client(uri), definition));
            Bytes::from_iter(definitions)
        };
        Self {
            prompts: prompts.collect(),
            resources: by_uri(ListKind::Resources),
            templates: by_uri(ListKind::Templates),
        }
    }
}

/// By method. They are free, and the usage log names each by its server and method.
pub(super) fn handlers(
    stored: &StoredServer,
    server: &Arc<Server>,
) -> impl Iterator<Item = (&'static str, Arc<Tool>)> {
    [GET_PROMPT, READ_RESOURCE, COMPLETE, SUBSCRIBE]
        .into_iter()
        .map(|method| {
            let handler = Fetch {
                server: Arc::clone(server),
                method,
                timeout: stored.config.source.timeout(&Override::default()),
                argument_validator: ArgumentValidator::new(
                    Bytes::from_static(br#"{"type":"object"}"#),
                    Vec::new(),
                ),
            };
            let tool = Tool {
                name: format!("{} {method}", stored.slug).into(),
                provider: Arc::clone(&server.uris.slug),
                price: Money::default(),
                definition: 0..0,
                output_schema: None,
                header_params: Vec::new(),
                selection: None,
                handler: Box::new(handler),
            };
            (method, Arc::new(tool))
        })
}

/// The arguments of its calls are the `params` that the server gets.
struct Fetch {
    server: Arc<Server>,
    method: &'static str,
    timeout: Duration,
    argument_validator: ArgumentValidator,
}

impl Handler for Fetch {
    fn argument_validator(&self) -> &ArgumentValidator {
        &self.argument_validator
    }

    fn operation_name(&self) -> String {
        self.method.into()
    }

    fn run<'a>(&'a self, invocation: Invocation<'a>) -> BoxFuture<'a, Result<Output, Failure>> {
        self.server.run(self, invocation)
    }
}

impl Operation for Fetch {
    fn timeout(&self) -> Duration {
        self.timeout
    }

    async fn send(
        &self,
        invocation: &Invocation<'_>,
        mcp_client: &Arc<McpClient>,
    ) -> Result<Output, Failure> {
        let call = invocation.call;
        let uris = &self.server.uris;
        let name = call
            .arguments
            .get("name")
            .or(call.arguments.get("uri"))
            .and_then(Json::as_str);
        if let (SUBSCRIBE, Some(uri), Some(peer)) = (self.method, name, invocation.peer) {
            let session = mcp_client
                .session(invocation.client, HandshakeWait::FailFast)
                .await?;
            if !session.offers.subscriptions {
                return Err(Failure::new(
                    FailureCode::UpstreamError,
                    "the server offers no subscriptions",
                )
                .loggable());
            }
            let subscriptions = &mcp_client.sessions.notices.subscriptions;
            subscriptions.add(uri, uris.for_client(uri), peer)?;
            // A modern server learns of a subscription from its session's stream.
            if !session.is_legacy() {
                return Ok(Output::Relayed(b"{}".into()));
            }
        }
        let mut params = Vec::new();
        for (key, value) in call.arguments.members() {
            json::write_string(&mut params, key);
            params.push(b':');
            value.write(&mut params);
            params.push(b',');
        }
        let forwarded = Forwarded {
            method: self.method,
            params: &params,
            headers: &Vec::from_iter(name.map(mirrored_name)),
            needs_task: false,
            write: |out: &mut Vec<u8>, result: &Members<'_>| write_fetched(out, result, uris),
        };
        let outcome = mcp_client.forward(invocation, &forwarded).await;
        let Err(RequestError::Rejected(response)) = &outcome else {
            return into_output(invocation, outcome);
        };
        // The agent offers completion for all of its servers.
        if self.method == COMPLETE && response.code() == Some(METHOD_NOT_FOUND) {
            let none = json!({"resultType": "complete", "completion": {"values": []}});
            return Ok(Output::Relayed(none.to_string().into()));
        }
        if self.method == READ_RESOURCE
            && response
                .code()
                .is_some_and(|code| NOT_FOUND.contains(&code))
        {
            let error = RpcError::unknown_resource(
                &uris.for_client(name.unwrap_or_default()),
                call.generation,
            );
            return into_output(invocation, outcome)
                .map_err(|failure| failure.relaying(Relayed::Error(error)));
        }
        into_output(invocation, outcome)
    }
}
