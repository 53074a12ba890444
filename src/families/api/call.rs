//! Runs one call of a tool that is made from an OpenAPI operation.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::StatusCode;

use super::blueprint::Target;
use super::reply::to_output;
use crate::config::Problem;
use crate::families::account::{Account, Pass};
use crate::json::Json;
use crate::mcp::{Failure, FailureCode, Output};
use crate::openapi::{Catalog, Checker, Operation, Outgoing};
use crate::tool::{Handler, Invocation};
use crate::upstream::{Follow, MAX_REPLY_LEN, Redirects, Reply, UpstreamError, read_reply};

/// What the tools of one source share.
pub struct Upstream {
    pub catalog: Arc<Catalog>,
    pub targets: Vec<Target>,
    pub account: Account,
    /// See [`super::Blueprint::hazard`].
    pub hazard: Option<Problem>,
}

pub struct ApiTool {
    pub upstream: Arc<Upstream>,
    pub index: usize,
    pub timeout: Duration,
}

impl Handler for ApiTool {
    fn checker(&self) -> &Checker {
        &self.operation().checker
    }

    fn check_request(&self, arguments: Json<'_>) -> Result<(), Failure> {
        self.build(arguments, None).map(drop)
    }

    fn run<'a>(&'a self, invocation: Invocation<'a>) -> BoxFuture<'a, Result<Output, Failure>> {
        Box::pin(async move {
            let mut redirects = Redirects::default();
            let outcome = tokio::time::timeout(self.timeout, self.call(&invocation, &mut redirects)).await;
            let outcome = outcome.unwrap_or_else(|_| Err(UpstreamError::timeout(self.timeout, invocation.sent).into()));
            outcome.map_err(|mut failure| {
                if redirects.has_written {
                    let done = "the upstream accepted the request, so do not repeat it. Fetching its outcome failed: ";
                    failure.message.insert_str(0, done);
                }
                failure
            })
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

    async fn call(&self, invocation: &Invocation<'_>, redirects: &mut Redirects) -> Result<Output, Failure> {
        let Upstream { account, hazard, .. } = &*self.upstream;
        if let Some(hazard) = hazard {
            let message = format!("this source is not used until its admin corrects it: {}", hazard.message);
            return Err(Failure::new(FailureCode::NotConnected, message));
        }
        let _slot = account.admit().await?;
        let mut pass = if self.target().is_trusted { Some(account.pass().await?) } else { None };
        invocation.host.confirm_config()?;
        let mut reply = self.send(invocation, pass.as_ref(), redirects).await?;
        if let Some(pass) =
            pass.as_mut().filter(|_| reply.status == StatusCode::UNAUTHORIZED && redirects.had_credentials())
            && pass.renew().await?
        {
            reply = Box::pin(self.send(invocation, Some(pass), redirects)).await?;
        }
        to_output(&reply, &pass.as_ref().map(Pass::masks).unwrap_or_default())
    }

    async fn send(
        &self,
        invocation: &Invocation<'_>,
        pass: Option<&Pass<'_>>,
        redirects: &mut Redirects,
    ) -> Result<Reply, Failure> {
        let build = || self.build(invocation.call.arguments, pass);
        let masks = pass.map(Pass::masks).unwrap_or_default();
        let response =
            invocation.client.send(&self.target().origin, build, Follow::Anywhere(&masks), redirects, invocation.sent);
        Ok(read_reply(response.await?, MAX_REPLY_LEN, Some(invocation.meter)).await?)
    }

    fn build(&self, arguments: Json<'_>, pass: Option<&Pass<'_>>) -> Result<Outgoing, Failure> {
        let target = self.target();
        let secret = pass.and_then(Pass::credential).map(|credential| credential.secret.expose());
        let mut request =
            self.operation().plan.build(&target.base_path, arguments, secret).map_err(Failure::invalid_arguments)?;
        request.add_query(&target.base_query);
        pass.iter().for_each(|pass| pass.sign(&mut request));
        Ok(request)
    }
}
