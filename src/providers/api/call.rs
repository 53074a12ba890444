//! Runs one call of a tool that is made from an OpenAPI operation.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::StatusCode;

use super::reply::to_output;
use super::resolved::Target;
use crate::config::Diagnostic;
use crate::json::Json;
use crate::mcp::{Failure, FailureCode, Output};
use crate::openapi::{ArgumentValidator, Catalog, Operation, UpstreamRequest};
use crate::providers::account::{RequestCredentials, UpstreamAuth};
use crate::tool::{Handler, Invocation};
use crate::upstream::{MAX_REPLY_LEN, RedirectPolicy, Redirects, Reply, UpstreamError, read_reply};

/// What the tools of one source share.
pub struct Upstream {
    pub catalog: Arc<Catalog>,
    pub targets: Vec<Target>,
    pub account: UpstreamAuth,
    /// See [`super::ResolvedSource::hazard`].
    pub hazard: Option<Diagnostic>,
}

pub struct ApiTool {
    pub upstream: Arc<Upstream>,
    pub index: usize,
    pub timeout: Duration,
}

impl Handler for ApiTool {
    fn argument_validator(&self) -> &ArgumentValidator {
        &self.operation().argument_validator
    }

    fn operation_name(&self) -> String {
        self.operation().route.clone()
    }

    fn check_request(&self, arguments: Json<'_>) -> Result<(), Failure> {
        self.build(arguments, None).map(drop)
    }

    fn run<'a>(&'a self, invocation: Invocation<'a>) -> BoxFuture<'a, Result<Output, Failure>> {
        Box::pin(async move {
            let mut redirects = Redirects::default();
            let outcome =
                tokio::time::timeout(self.timeout, self.call(&invocation, &mut redirects)).await;
            let outcome = outcome.unwrap_or_else(|_| {
                Err(UpstreamError::timeout(self.timeout, invocation.sent).into())
            });
            outcome.map_err(|failure| after_redirects(failure, &redirects))
        })
    }
}

impl ApiTool {
    fn operation(&self) -> &Operation {
        &self.upstream.catalog.operations[self.index]
    }

    fn target(&self) -> &Target {
        &self.upstream.targets[self.operation().server]
    }

    async fn call(
        &self,
        invocation: &Invocation<'_>,
        redirects: &mut Redirects,
    ) -> Result<Output, Failure> {
        let Upstream {
            account, hazard, ..
        } = &*self.upstream;
        if let Some(hazard) = hazard {
            let message = format!(
                "this source is not used until its admin corrects it: {}",
                hazard.message
            );
            return Err(Failure::new(FailureCode::NotConnected, message));
        }
        let _slot = account.admit().await?;
        let mut credentials = if self.target().is_trusted {
            Some(account.credentials().await?)
        } else {
            None
        };
        invocation.host.confirm_config()?;
        let mut reply = self
            .send(invocation, credentials.as_ref(), redirects)
            .await?;
        if let Some(credentials) = credentials
            .as_mut()
            .filter(|_| reply.status == StatusCode::UNAUTHORIZED && redirects.had_credentials())
            && credentials.renew().await?
        {
            reply = Box::pin(self.send(invocation, Some(credentials), redirects)).await?;
        }
        to_output(
            &reply,
            &credentials
                .as_ref()
                .map(RequestCredentials::redactors)
                .unwrap_or_default(),
        )
    }

    async fn send(
        &self,
        invocation: &Invocation<'_>,
        credentials: Option<&RequestCredentials<'_>>,
        redirects: &mut Redirects,
    ) -> Result<Reply, Failure> {
        let build = || self.build(invocation.call.arguments, credentials);
        let redactors = credentials
            .map(RequestCredentials::redactors)
            .unwrap_or_default();
        let response = invocation.client.send(
            &self.target().origin,
            build,
            RedirectPolicy::Anywhere(&redactors),
            redirects,
            invocation.sent,
        );
        Ok(read_reply(response.await?, MAX_REPLY_LEN, Some(invocation.meter)).await?)
    }

    fn build(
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
        credentials
            .iter()
            .for_each(|credentials| credentials.apply(&mut request));
        Ok(request)
    }
}

/// A failure after a redirect may be neither the write's nor the source's.
fn after_redirects(mut failure: Failure, redirects: &Redirects) -> Failure {
    if redirects.has_written {
        let done =
            "the upstream accepted the request, so do not repeat it. Fetching its outcome failed: ";
        failure.message.insert_str(0, done);
        return failure
            .logged_as("the upstream accepted the request, and fetching its outcome failed");
    }
    // The other host's name may have been made from an argument.
    if !redirects.had_credentials() {
        return failure.logged_as("it failed at another host, to which the upstream redirected it");
    }
    failure
}
