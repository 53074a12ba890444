//! Runs one call of a tool that is made from an OpenAPI operation.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Response, StatusCode};
use serde_json::Value;

use super::attachments::{Attachments, require_plain_names, without_names};
use super::download;
use super::resolved::Target;
use super::response::to_output;
use crate::config::Diagnostic;
use crate::http::{offload, pin_in_place};
use crate::json::{Json, Tape};
use crate::mcp::{Failure, FailureCode, Output};
use crate::openapi::{ArgumentValidator, Catalog, Operation, UpstreamRequest};
use crate::providers::upstream_auth::{RequestCredentials, UpstreamAuth};
use crate::providers::user_accounts::UserAccounts;
use crate::tool::{Handler, Invocation};
use crate::upstream::{
    MAX_REPLY_LEN, RedirectPolicy, Redirects, ResponseBody, UpstreamError, read_reply,
};

/// What the tools of one source share.
pub struct Upstream {
    pub catalog: Arc<Catalog>,
    pub targets: Vec<Target>,
    pub auth: UpstreamAuth,
    /// If it has these, the credential of `auth` is never used.
    pub user_accounts: Option<UserAccounts<UpstreamAuth>>,
    /// See [`super::ResolvedSource::hazard`].
    pub hazard: Option<Diagnostic>,
}

pub struct ApiTool {
    pub upstream: Arc<Upstream>,
    pub operation_index: usize,
    pub timeout: Duration,
}

impl Handler for ApiTool {
    fn argument_validator(&self) -> &ArgumentValidator {
        &self.operation().argument_validator
    }

    fn operation_name(&self) -> String {
        self.operation().route.clone()
    }

    fn override_key(&self) -> Option<&str> {
        Some(self.operation().override_key())
    }

    fn timeout(&self) -> Option<Duration> {
        Some(self.timeout)
    }

    fn needs_account(&self) -> bool {
        self.upstream.user_accounts.is_some()
    }

    fn is_unstoppable(&self) -> bool {
        !self.operation().plan.method.is_safe()
    }

    fn check_request(&self, arguments: Json<'_>) -> Result<(), Failure> {
        let plan = &self.operation().plan;
        let rewritten = plan.takes_files().then(|| without_names(plan, arguments));
        let rewritten = rewritten.as_ref().map(Tape::from_value);
        self.build_request(rewritten.as_ref().map_or(arguments, Tape::root), None)?;
        Ok(())
    }

    fn as_sent(&self, arguments: Json<'_>) -> Result<Value, Failure> {
        self.operation()
            .plan
            .with_presets(arguments)
            .map_err(Failure::invalid_arguments)
    }

    fn refuse_shadowing(&self, arguments: Json<'_>) -> Result<(), Failure> {
        let plan = &self.operation().plan;
        if plan.takes_files() {
            require_plain_names(plan, arguments)?;
        }
        plan.refuse_shadowing(arguments)
            .map_err(Failure::invalid_arguments)
    }

    fn run<'a>(&'a self, invocation: Invocation<'a>) -> BoxFuture<'a, Result<Output, Failure>> {
        match &self.upstream.user_accounts {
            Some(accounts) if self.upstream.hazard.is_none() => {
                pin_in_place(|| self.call_as_user(invocation, accounts))
            }
            _ => pin_in_place(|| self.call_in_time(invocation, &self.upstream.auth)),
        }
    }
}

impl ApiTool {
    async fn call_as_user(
        &self,
        invocation: Invocation<'_>,
        accounts: &UserAccounts<UpstreamAuth>,
    ) -> Result<Output, Failure> {
        let auth = accounts
            .of_caller(&invocation, &self.upstream.auth, Arc::new)
            .await?;
        let outcome = self.call_in_time(invocation, &auth).await;
        accounts.conclude(&invocation, outcome).await
    }

    async fn call_in_time(
        &self,
        invocation: Invocation<'_>,
        auth: &UpstreamAuth,
    ) -> Result<Output, Failure> {
        let mut redirects = Redirects::default();
        let timed = offload::timeout(
            self.timeout,
            pin!(self.call(&invocation, auth, &mut redirects)),
        )
        .await;
        let outcome = match timed {
            Ok(outcome) => outcome,
            Err(_) => Err(UpstreamError::timeout(self.timeout, invocation.sent).into()),
        };
        outcome.map_err(|failure| add_redirect_context(failure, &redirects))
    }

    fn operation(&self) -> &Operation {
        &self.upstream.catalog.operations[self.operation_index]
    }

    fn target(&self) -> &Target {
        &self.upstream.targets[self.operation().server]
    }

    async fn call(
        &self,
        invocation: &Invocation<'_>,
        auth: &UpstreamAuth,
        redirects: &mut Redirects,
    ) -> Result<Output, Failure> {
        if let Some(hazard) = &self.upstream.hazard {
            let message = format!(
                "this source is not used until its admin corrects it: {}",
                hazard.message
            );
            return Err(Failure::new(FailureCode::NotConnected, message));
        }
        let plan = &self.operation().plan;
        let mut attachments = None;
        if plan.takes_files() {
            attachments = pin_in_place(|| Attachments::find(plan, *invocation))
                .await?
                .map(Box::new);
        }
        let attachments = attachments.as_deref();
        let _permit = auth.admit(invocation.agent.workspace).await?;
        let mut credentials = if self.target().is_trusted {
            Some(auth.credentials().await?)
        } else {
            None
        };
        invocation.host.confirm_config()?;
        let mut response = self
            .send(invocation, attachments, credentials.as_ref(), redirects)
            .await?;
        let was_credential_rejected =
            response.status() == StatusCode::UNAUTHORIZED && redirects.had_credentials();
        if was_credential_rejected && let Some(credentials) = &mut credentials {
            let has_new_token = credentials.renew().await?;
            if has_new_token {
                response = pin_in_place(|| {
                    self.send(invocation, attachments, Some(credentials), redirects)
                })
                .await?;
            }
        }
        let redactors = credentials
            .as_ref()
            .map(RequestCredentials::redactors)
            .unwrap_or_default();
        if let Some(destination) = invocation.host.destination()
            && download::can_be_streamed(&response)
        {
            return pin_in_place(|| download::save(invocation, destination, response, &redactors))
                .await;
        }
        let reply = read_reply(response, MAX_REPLY_LEN, Some(invocation.buffer_permit)).await?;
        to_output(&reply, &redactors).await
    }

    async fn send(
        &self,
        invocation: &Invocation<'_>,
        attachments: Option<&Attachments>,
        credentials: Option<&RequestCredentials<'_>>,
        redirects: &mut Redirects,
    ) -> Result<Response<ResponseBody>, Failure> {
        let build = || {
            let rewritten = attachments.map(|attachments| Tape::from_value(&attachments.arguments));
            let arguments = rewritten
                .as_ref()
                .map_or(invocation.call.arguments, Tape::root);
            let mut request = self.build_request(arguments, credentials)?;
            if let Some(attachments) = attachments {
                attachments.attach_to(&mut request);
            }
            if let Some(key) = invocation.idempotency_key {
                self.add_idempotency_key(&mut request, key);
            }
            Ok::<_, Failure>(request)
        };
        let redactors = credentials
            .map(RequestCredentials::redactors)
            .unwrap_or_default();
        invocation
            .client
            .send(
                &self.target().origin,
                build,
                RedirectPolicy::Anywhere(&redactors),
                redirects,
                invocation.sent,
            )
            .await
    }

    /// Only if the spec declares a header for one, and no argument has filled that in.
    fn add_idempotency_key(&self, request: &mut UpstreamRequest, key: uuid::Uuid) {
        let mut headers = self
            .operation()
            .plan
            .params
            .iter()
            .filter_map(|param| param.header.as_ref());
        if let Some(name) = headers.find(|name| {
            name.as_str()
                .replace(['-', '_'], "")
                .ends_with("idempotencykey")
        }) && let Ok(value) = key.to_string().parse()
        {
            request.headers.entry(name).or_insert(value);
        }
    }

    fn build_request(
        &self,
        arguments: Json<'_>,
        credentials: Option<&RequestCredentials<'_>>,
    ) -> Result<UpstreamRequest, Failure> {
        let target = self.target();
        let secret = credentials
            .and_then(RequestCredentials::credential)
            .map(|credential| credential.secret.expose());
        let mut request = self
            .operation()
            .plan
            .build(&target.base_path, arguments, secret)
            .map_err(Failure::invalid_arguments)?;
        request.add_query(&target.base_query);
        if let Some(credentials) = credentials {
            credentials.apply(&mut request);
        }
        Ok(request)
    }
}

/// Qualifies a failure that came after a redirect: the write may have succeeded, or another host may be to blame.
fn add_redirect_context(mut failure: Failure, redirects: &Redirects) -> Failure {
    if redirects.has_written {
        let prefix =
            "the upstream accepted the request, so do not repeat it. Fetching its outcome failed: ";
        failure.message.insert_str(0, prefix);
        return failure
            .logged_as("the upstream accepted the request, and fetching its outcome failed");
    }
    // The message stays out of the log, because the other host's name may have been built from an argument.
    if !redirects.had_credentials() {
        let summary = if failure.code == FailureCode::EgressDenied {
            "the address policy refused the host to which the upstream redirected it"
        } else {
            "it failed at another host, to which the upstream redirected it"
        };
        return failure.logged_as(summary);
    }
    failure
}
