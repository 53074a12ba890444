//! Runs one call of a remote tool.

use std::borrow::Cow;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use futures_util::future::BoxFuture;
use http::{HeaderName, HeaderValue};
use serde::de::IgnoredAny;
use serde_json::Value;
use smallvec::SmallVec;

use super::McpClient;
use super::catalog::CallPlan;
use super::error::{HEADER_MISMATCH, MISSING_CLIENT_CAPABILITY, RequestError};
use super::exchange::ServerResponse;
use crate::http::offload;
use crate::json::{self, Json, Tape};
use crate::mcp::{
    Call, Failure, FailureCode, HeaderParam, Output, ProtocolGeneration, Relayed, ResultKind,
    RpcRequest, write_relayed,
};
use crate::openapi::{ArgumentValidator, refuse_other_spellings};
use crate::providers::user_accounts::UserAccounts;
use crate::tool::{Handler, Invocation};
use crate::upstream::{Client, UpstreamError};

/// The least time between two listings that one tool's calls cause.
const RELIST_INTERVAL: Duration = Duration::from_secs(10);

/// The arguments that the server wants repeated in headers, if it has refused those of the accepted definition. Headers
/// tell it nothing that the body does not, and no agent sees them, so they need no admin's acceptance.
#[derive(Default)]
pub struct Relisted {
    header_params: ArcSwapOption<Vec<HeaderParam>>,
    at: tokio::sync::Mutex<Option<Instant>>,
}

pub struct RemoteTool {
    pub mcp_client: Arc<McpClient>,
    /// If it has these, each user has a client and a session of their own.
    pub user_accounts: Option<Arc<UserAccounts<McpClient>>>,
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

    /// A fixed argument overwrites a caller's argument of exactly the same name. Other spellings of that name are
    /// rejected, because some servers would use them instead of the fixed value.
    fn check_request(&self, arguments: Json<'_>) -> Result<(), Failure> {
        for (fixed_name, _) in &self.plan.fixed_arguments {
            let given_names = arguments.members().map(|(key, _)| key);
            refuse_other_spellings(given_names, fixed_name).map_err(Failure::invalid_arguments)?;
        }
        Ok(())
    }

    fn run<'a>(&'a self, invocation: Invocation<'a>) -> BoxFuture<'a, Result<Output, Failure>> {
        match &self.user_accounts {
            Some(accounts) => Box::pin(self.call_as_user(invocation, accounts)),
            None => Box::pin(self.call_in_time(invocation, &self.mcp_client)),
        }
    }
}

impl RemoteTool {
    async fn call_as_user(
        &self,
        invocation: Invocation<'_>,
        accounts: &UserAccounts<McpClient>,
    ) -> Result<Output, Failure> {
        let shared = &self.mcp_client;
        let make = |auth| shared.with_auth(auth);
        let mcp_client = accounts
            .of_caller(&invocation, &shared.transport.auth, make)
            .await?;
        let outcome = self.call_in_time(invocation, &mcp_client).await;
        accounts.conclude(&invocation, outcome).await
    }

    async fn call_in_time(
        &self,
        invocation: Invocation<'_>,
        mcp_client: &Arc<McpClient>,
    ) -> Result<Output, Failure> {
        match offload::timeout(self.timeout, pin!(self.call(&invocation, mcp_client))).await {
            Ok(outcome) => outcome,
            Err(_) => {
                mcp_client.mark_suspect(invocation.client);
                Err(UpstreamError::timeout(self.timeout, invocation.sent).into())
            }
        }
    }

    async fn call(
        &self,
        invocation: &Invocation<'_>,
        mcp_client: &Arc<McpClient>,
    ) -> Result<Output, Failure> {
        let call = invocation.call;
        self.check_request(call.arguments)?;
        let _permit = mcp_client
            .transport
            .auth
            .admit(invocation.agent.workspace)
            .await?;
        let rewritten = self.plan.rewrite_arguments(call.arguments);
        let rewritten = rewritten.as_ref().map(Tape::from_value);
        let arguments = rewritten.as_ref().map_or(call.arguments, Tape::root);

        let params = self.plan.params(arguments);
        let headers = self.mirrored_headers(arguments);
        let mut outcome = self.send(invocation, mcp_client, &params, &headers).await;
        // The server checks the headers before it runs a tool.
        if let Err(RequestError::Rejected(response)) = &outcome
            && response.code() == Some(HEADER_MISMATCH)
            && response.is_refused_by_transport()
            && mcp_client.is_modern()
        {
            Box::pin(self.relist(mcp_client, invocation.client)).await;
            let new_headers = self.mirrored_headers(arguments);
            if new_headers != headers {
                outcome = Box::pin(self.send(invocation, mcp_client, &params, &new_headers)).await;
            }
        }
        let (kind, result) = outcome.map_err(|error| to_failure(call, error))?;
        let (code, message) = match kind {
            ResultKind::Success => return Ok(Output::Relayed(result)),
            ResultKind::Error => (
                FailureCode::UpstreamError,
                "the server says that the tool failed",
            ),
            ResultKind::InputRequired => (FailureCode::InputRequired, "the server asks for input"),
        };
        Err(Failure::new(code, message)
            .loggable()
            .relaying(Relayed::Result(result)))
    }

    async fn send(
        &self,
        invocation: &Invocation<'_>,
        mcp_client: &Arc<McpClient>,
        params: &[u8],
        headers: &[(HeaderName, HeaderValue)],
    ) -> Result<(ResultKind, Vec<u8>), RequestError> {
        let call = invocation.call;
        let request = RpcRequest {
            method: "tools/call",
            params,
            mirrored: headers,
            call: Some(call),
            buffer_permit: Some(invocation.buffer_permit),
            wants_progress: invocation.events.is_some() && call.progress_token().is_some(),
        };
        mcp_client
            .request(invocation.client, &request, Some(invocation), |response| {
                translate_result(&response, call)
            })
            .await
    }

    async fn relist(&self, mcp_client: &Arc<McpClient>, client: &Client) {
        let mut listed_at = self.relisted.at.lock().await;
        if listed_at.is_some_and(|at| at.elapsed() < RELIST_INTERVAL) {
            return;
        }
        *listed_at = Some(Instant::now());
        if let Ok(listing) = mcp_client.list(client).await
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

/// Translates the result to the protocol version of the call's client, and redacts the source's credentials.
fn translate_result(
    response: &ServerResponse<'_>,
    call: Call<'_>,
) -> Result<(ResultKind, Vec<u8>), String> {
    let mut result = Vec::new();
    let kind = write_relayed(&mut result, &response.result, call)?;
    if let Cow::Owned(redacted) = response.credentials.redact(&result) {
        serde_json::from_slice::<IgnoredAny>(&redacted)
            .map_err(|_| "it holds our credential outside any string")?;
        result = redacted;
    }
    Ok((kind, result))
}

fn to_failure(call: Call<'_>, error: RequestError) -> Failure {
    let relayed = error_to_relay(call, &error);
    let failure = Failure::from(error);
    match relayed {
        Some(relayed) => failure.relaying(relayed),
        None => failure,
    }
}

/// An error about a modern caller's own capabilities or input is relayed as a JSON-RPC error, for its client to handle.
fn error_to_relay(call: Call<'_>, error: &RequestError) -> Option<Relayed> {
    let RequestError::Rejected(response) = error else {
        return None;
    };
    if call.generation != ProtocolGeneration::Modern {
        return None;
    }
    let error = response.error.clone()?;
    let is_continuation = call.continuation().next().is_some();
    let concerns_caller = error.code == MISSING_CLIENT_CAPABILITY || is_continuation;
    if !error.has_id || !concerns_caller {
        return None;
    }
    Some(Relayed::Error(error.relayed(response.status)))
}
