//! Runs one call of a remote tool.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use futures_util::future::BoxFuture;
use http::{HeaderName, HeaderValue};
use serde_json::Value;
use smallvec::SmallVec;

use super::McpClient;
use super::caller::Outcome;
use super::catalog::CallPlan;
use super::error::{HEADER_MISMATCH, RequestError};
use super::rounds::{Forwarded, into_output};
use super::server::{Operation, Server};
use crate::http::pin_in_place;
use crate::json::{self, Json, Tape};
use crate::mcp::{CALL_TOOL, Failure, HeaderParam, Members, Output, write_relayed};
use crate::openapi::{ArgumentValidator, may_collide, refuse_other_spellings};
use crate::tool::{Handler, Invocation};
use crate::upstream::Client;

/// The least time between two listings that one tool's calls cause.
const RELIST_INTERVAL: Duration = Duration::from_secs(10);

/// The arguments that the server wants repeated in headers, if it has refused those of the accepted definition. Headers
/// tell it nothing that the body does not, and no agent sees them, so they need no admin's acceptance.
#[derive(Default)]
pub struct Relisted {
    header_params: ArcSwapOption<Vec<HeaderParam>>,
    at: tokio::sync::Mutex<Option<Instant>>,
}

pub(super) struct RemoteTool {
    pub server: Arc<Server>,
    pub plan: CallPlan,
    pub relisted: Relisted,
    pub argument_validator: ArgumentValidator,
    pub timeout: Duration,
}

impl Handler for RemoteTool {
    fn argument_validator(&self) -> &ArgumentValidator {
        &self.argument_validator
    }

    fn operation_name(&self) -> String {
        format!("tools/call {}", self.plan.upstream_name)
    }

    fn override_key(&self) -> Option<&str> {
        Some(&self.plan.upstream_name)
    }

    fn timeout(&self) -> Option<Duration> {
        Some(self.timeout)
    }

    fn needs_account(&self) -> bool {
        self.server.user_accounts.is_some()
    }

    fn may_make_task(&self) -> bool {
        self.server.has_tasks || self.plan.has_tasks
    }

    /// A fixed argument overwrites a caller's argument of exactly the same name. Other spellings of that name are
    /// rejected, because some servers would use them instead of the fixed value.
    fn check_request(&self, arguments: Json<'_>) -> Result<(), Failure> {
        for (fixed_name, _) in &self.plan.fixed_arguments {
            let given_names = arguments.members().map(|(key, _)| key);
            refuse_other_spellings(given_names, fixed_name).map_err(Failure::invalid_arguments)?;
        }
        Ok(())
    }

    fn as_sent(&self, arguments: Json<'_>) -> Result<Value, Failure> {
        let given = arguments
            .members()
            .map(|(key, value)| (key.to_owned(), value.to_value()));
        Ok(given
            .chain(self.plan.fixed_arguments.iter().cloned())
            .collect())
    }

    /// An argument that is listed under another name than the server's must not also come under the server's.
    fn refuse_shadowing(&self, arguments: Json<'_>) -> Result<(), Failure> {
        for (listed, upstream) in &self.plan.renamed_arguments {
            if arguments
                .members()
                .any(|(key, _)| key != listed && may_collide(key, upstream))
            {
                return Err(Failure::invalid_arguments(format!(
                    "give `{upstream}` only as `{listed}`"
                )));
            }
        }
        Ok(())
    }

    fn run<'a>(&'a self, invocation: Invocation<'a>) -> BoxFuture<'a, Result<Output, Failure>> {
        self.server.run(self, invocation)
    }
}

impl Operation for RemoteTool {
    fn timeout(&self) -> Duration {
        self.timeout
    }

    async fn send(
        &self,
        invocation: &Invocation<'_>,
        mcp_client: &Arc<McpClient>,
    ) -> Result<Output, Failure> {
        let call = invocation.call;
        self.check_request(call.arguments)?;
        let rewritten = self.plan.rewrite_arguments(call.arguments);
        let rewritten = rewritten.as_ref().map(Tape::from_value);
        let arguments = rewritten.as_ref().map_or(call.arguments, Tape::root);

        let params = self.plan.params(arguments);
        let headers = self.mirrored_headers(arguments);
        let mut outcome = self
            .forward(invocation, mcp_client, &params, &headers)
            .await;
        // The server checks the headers before it runs a tool.
        if let Err(RequestError::Rejected(response)) = &outcome
            && response.code() == Some(HEADER_MISMATCH)
            && response.is_refused_by_transport()
            && mcp_client.is_modern()
        {
            pin_in_place(|| self.relist(mcp_client, invocation.client)).await;
            let new_headers = self.mirrored_headers(arguments);
            if new_headers != headers {
                outcome =
                    pin_in_place(|| self.forward(invocation, mcp_client, &params, &new_headers))
                        .await;
            }
        }
        into_output(invocation, outcome)
    }
}

impl RemoteTool {
    async fn forward(
        &self,
        invocation: &Invocation<'_>,
        mcp_client: &Arc<McpClient>,
        params: &[u8],
        headers: &[(HeaderName, HeaderValue)],
    ) -> Outcome {
        let write = |out: &mut Vec<u8>, result: &Members<'_>| {
            let kind = write_relayed(out, result, invocation.call)?;
            self.mark_links(invocation, out);
            Ok(kind)
        };
        mcp_client
            .forward(
                invocation,
                &Forwarded {
                    method: CALL_TOOL,
                    params,
                    headers,
                    needs_task: self.plan.needs_task,
                    write,
                },
            )
            .await
    }

    /// So that they lead back through toolgate, if the agent may follow them.
    fn mark_links(&self, invocation: &Invocation<'_>, result: &mut Vec<u8>) {
        let uris = &self.server.uris;
        if let Some(content) = &invocation.agent.table.content
            && content.reads(&uris.slug)
            && memchr::memmem::find(result, br#""uri""#).is_some()
            && let Ok(mut parsed) = serde_json::from_slice(result)
        {
            uris.mark_result(&mut parsed);
            result.clear();
            json::write(result, &parsed);
        }
    }

    async fn relist(&self, mcp_client: &Arc<McpClient>, client: &Client) {
        let mut listed_at = self.relisted.at.lock().await;
        if listed_at.is_some_and(|at| at.elapsed() < RELIST_INTERVAL) {
            return;
        }
        *listed_at = Some(Instant::now());
        if let Ok(listing) = mcp_client.list_tools(client).await
            && let Some(definition) = listing.definitions.get(&self.plan.upstream_name)
            && let Ok(header_params) = HeaderParam::declared(&definition["inputSchema"])
        {
            self.relisted
                .header_params
                .store(Some(header_params.into()));
        }
    }

    /// The headers in which a modern server expects the tool's name and some of its arguments to be repeated.
    fn mirrored_headers(&self, arguments: Json<'_>) -> SmallVec<[(HeaderName, HeaderValue); 2]> {
        let relisted = self.relisted.header_params.load();
        let header_params = relisted.as_deref().unwrap_or(&self.plan.header_params);
        let mut headers = SmallVec::new();
        headers.push(self.plan.name_header.clone());
        headers.extend(
            header_params
                .iter()
                .filter_map(|param| param.header(arguments)),
        );
        headers
    }
}

impl CallPlan {
    /// Restores the server's argument names, and adds the fixed arguments. `None` if there is nothing to change.
    fn rewrite_arguments(&self, arguments: Json<'_>) -> Option<Value> {
        if self.renamed_arguments.is_empty() && self.fixed_arguments.is_empty() {
            return None;
        }
        let upstream_name = |key: &str| {
            let renamed = self
                .renamed_arguments
                .iter()
                .find(|(listed, _)| listed == key);
            match renamed {
                Some((_, upstream)) => upstream.clone(),
                None => key.to_owned(),
            }
        };
        let given = arguments
            .members()
            .map(|(key, value)| (upstream_name(key), value.to_value()));
        let fixed = self.fixed_arguments.iter().cloned();
        Some(given.chain(fixed).collect())
    }

    /// The members of the request's `params`, each followed by a comma.
    fn params(&self, arguments: Json<'_>) -> Vec<u8> {
        let mut params = Vec::with_capacity(512);
        params.extend_from_slice(br#""name":"#);
        json::write_string(&mut params, &self.upstream_name);
        params.extend_from_slice(br#","arguments":"#);
        arguments.write(&mut params);
        params.push(b',');
        params
    }
}
