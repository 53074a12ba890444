//! Runs one call of a tool that is made from an OpenAPI operation.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::StatusCode;

use super::blueprint::Target;
use super::reply::write_result;
use crate::families::account::{Account, Pass};
use crate::json::Json;
use crate::mcp::Failure;
use crate::openapi::{Catalog, Checker, Operation, Outgoing, Selection};
use crate::tool::{Handler, Invocation};
use crate::upstream::{Follow, MAX_REPLY_LEN, Reply, UpstreamError, read_reply};

/// What the tools of one source share.
pub struct Upstream {
    pub catalog: Arc<Catalog>,
    pub targets: Vec<Target>,
    pub account: Account,
}

pub struct ApiTool {
    pub upstream: Arc<Upstream>,
    pub index: usize,
    pub timeout: Duration,
    pub selection: Option<Selection>,
}

impl Handler for ApiTool {
    fn checker(&self) -> &Checker {
        &self.operation().checker
    }

    fn run<'a>(&'a self, invocation: Invocation<'a>, out: &'a mut Vec<u8>) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(async move {
            let late = |_| UpstreamError::Timeout(self.timeout.as_secs());
            tokio::time::timeout(self.timeout, self.call(&invocation, out)).await.map_err(late)?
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

    async fn call(&self, invocation: &Invocation<'_>, out: &mut Vec<u8>) -> Result<(), Failure> {
        let account = &self.upstream.account;
        let _slot = account.admit().await?;
        let mut pass = if self.target().is_trusted { Some(account.pass().await?) } else { None };
        let mut reply = self.send(invocation, pass.as_ref()).await?;
        if let Some(pass) = pass.as_mut().filter(|_| reply.status == StatusCode::UNAUTHORIZED)
            && pass.renew().await?
        {
            reply = Box::pin(self.send(invocation, Some(pass))).await?;
        }
        write_result(out, &reply, &pass.as_ref().map(Pass::masks).unwrap_or_default(), self.selection.as_ref())
    }

    async fn send(&self, invocation: &Invocation<'_>, pass: Option<&Pass<'_>>) -> Result<Reply, Failure> {
        let build = || self.build(invocation.call.arguments, pass);
        let (request, masks) =
            (build().map_err(Failure::invalid_arguments)?, pass.map(Pass::masks).unwrap_or_default());
        let response =
            invocation.client.send(&self.target().origin, request, || build().ok(), Follow::Anywhere(&masks));
        Ok(read_reply(response.await?, MAX_REPLY_LEN, Some(invocation.meter)).await?)
    }

    fn build(&self, arguments: Json<'_>, pass: Option<&Pass<'_>>) -> Result<Outgoing, String> {
        let target = self.target();
        let secret = pass.and_then(Pass::credential).map(|credential| credential.secret.expose());
        let mut request = self.operation().plan.build(&target.base_path, arguments, secret)?;
        request.add_query(&target.base_query);
        pass.iter().for_each(|pass| pass.sign(&mut request));
        Ok(request)
    }
}
