//! Runs one call of a tool that is made from an OpenAPI operation.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{HeaderName, HeaderValue, StatusCode};
use serde_json::Value;
use smallvec::SmallVec;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::blueprint::Target;
use super::reply::write_result;
use crate::http::retry_after;
use crate::json::Json;
use crate::mcp::{Failure, FailureCode};
use crate::openapi::{Catalog, Operation, Outgoing, Selection};
use crate::tool::{Bucket, Context, Handler};
use crate::upstream::oauth::Grant;
use crate::upstream::{Credential, Mask, Reply, UpstreamError};

/// How long a call waits for one of a source's `max_concurrency` slots.
const SLOT_WAIT: Duration = Duration::from_secs(5);

pub enum Proof {
    None,
    Missing,
    Fixed(Credential),
    OAuth(Arc<Grant>),
}

/// What the tools of one source share.
pub struct Upstream {
    pub catalog: Arc<Catalog>,
    pub targets: Vec<Target>,
    pub proof: Proof,
    pub plain_headers: Vec<(HeaderName, HeaderValue)>,
    pub secret_headers: Vec<Credential>,
    pub bucket: Option<Arc<Bucket>>,
    pub slots: Option<Semaphore>,
}

pub struct ApiTool {
    pub upstream: Arc<Upstream>,
    pub index: usize,
    pub timeout: Duration,
    pub selection: Option<Selection>,
}

impl Handler for ApiTool {
    fn prepare(&self) {
        if let Err(error) = self.operation().validator() {
            tracing::error!(tool = %self.operation().name, error, "a tool's schema does not compile; its calls are refused");
        }
    }

    fn check(&self, arguments: Json<'_>) -> Result<Option<Value>, Failure> {
        self.operation().check(arguments).map_err(Failure::invalid_arguments)
    }

    fn run<'a>(
        &'a self,
        arguments: Json<'a>,
        context: &'a Context,
        out: &'a mut Vec<u8>,
    ) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(async move {
            let late = |_| UpstreamError::Timeout(self.timeout.as_secs());
            tokio::time::timeout(self.timeout, self.call(arguments, context, out)).await.map_err(late)?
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

    async fn call(&self, arguments: Json<'_>, context: &Context, out: &mut Vec<u8>) -> Result<(), Failure> {
        let _slot = self.upstream.admit().await?;
        let mut token;
        let mut credential = match &self.upstream.proof {
            _ if !self.target().is_trusted => None,
            Proof::None => None,
            Proof::Fixed(credential) => Some(credential),
            Proof::OAuth(grant) => {
                token = grant.credential().await?;
                Some(&*token)
            }
            Proof::Missing => {
                return Err(Failure::new(
                    FailureCode::NotConnected,
                    "this API has no credential yet. Ask its admin to add one",
                ));
            }
        };
        let mut reply = self.send(arguments, credential, context).await?;
        // A 401 shows that the upstream did not act, so the call may be sent once more.
        if let (StatusCode::UNAUTHORIZED, Proof::OAuth(grant), Some(refused)) =
            (reply.status, &self.upstream.proof, credential)
        {
            token = grant.replace(Some(refused.secret.clone())).await?;
            credential = Some(&token);
            reply = Box::pin(self.send(arguments, credential, context)).await?;
        }
        write_result(out, &reply, &self.masks(credential), self.selection.as_ref())
    }

    async fn send(
        &self,
        arguments: Json<'_>,
        credential: Option<&Credential>,
        context: &Context,
    ) -> Result<Reply, Failure> {
        let request = self.build(arguments, credential).map_err(Failure::invalid_arguments)?;
        let again = || self.build(arguments, credential).ok();
        Ok(context.client.send(&self.target().origin, request, again, &self.masks(credential)).await?)
    }

    fn build(&self, arguments: Json<'_>, credential: Option<&Credential>) -> Result<Outgoing, String> {
        let target = self.target();
        let secret = credential.map(|credential| credential.secret.expose());
        let mut request = self.operation().plan.build(&target.base_path, arguments, secret)?;
        request.add_query(&target.base_query);
        for (name, value) in self.upstream.plain_headers.iter().filter(|_| target.is_trusted) {
            request.headers.insert(name, value.clone());
        }
        let secret_headers = self.upstream.secret_headers.iter().filter(|_| target.is_trusted);
        secret_headers.chain(credential).for_each(|credential| credential.apply(&mut request));
        Ok(request)
    }

    fn masks<'a>(&'a self, credential: Option<&'a Credential>) -> SmallVec<[&'a Mask; 2]> {
        self.upstream.secret_headers.iter().chain(credential).map(|credential| &credential.mask).collect()
    }
}

impl Upstream {
    /// Protects the vendor's quota.
    async fn admit(&self) -> Result<Option<SemaphorePermit<'_>>, Failure> {
        let busy = |why: &str, wait: Duration| {
            let seconds = retry_after(wait);
            Failure::new(FailureCode::RateLimited, format!("{why}; nothing was sent. Retry in {seconds} s"))
                .with("retry_after", seconds)
        };
        if let Some(bucket) = &self.bucket {
            bucket.take().map_err(|wait| busy("this API's rate limit is used up", wait))?;
        }
        let Some(slots) = &self.slots else { return Ok(None) };
        let slot = tokio::time::timeout(SLOT_WAIT, slots.acquire()).await;
        slot.map(Result::ok).map_err(|_| busy("this API has too many calls in flight", Duration::ZERO))
    }
}
