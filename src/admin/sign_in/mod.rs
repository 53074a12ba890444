//! What people and their clients reach on the public listener: each agent's OAuth issuer, the return from the login
//! provider, and the pages behind connect links.
//!
//! Each agent with `sign_in` is an issuer of its own, at `/oauth/agents/ID`. So a grant can be for no other agent, and a
//! client that has a static key for any other agent finds no metadata.

mod authorize;
mod clients;
mod connect;
mod login;
mod metadata;
mod page;
mod protocol;
mod token;
mod visitor;

use std::sync::Arc;

use http::Method;
use http::request::Parts;
use hyper::body::Incoming;
use uuid::Uuid;

pub(super) use visitor::MemberStatus;

use super::{Admin, Query};
use crate::config::{AgentId, WorkspaceId};
use crate::http::{ApiError, FairLimiter, Permit, RateLimiters, Response, Share};
use crate::store::{CallConnection, CallPool, Store};
use crate::tool::Agent;
use login::Providers;

const MAX_REQUESTS: u64 = 256;

/// Strangers can reach these routes, so they have limits and database connections of their own, shared among workspaces.
pub struct SignIn {
    requests: FairLimiter,
    pool: CallPool,
    /// By agent.
    registrations: RateLimiters,
    providers: Providers,
    pub(super) dashboard_url: String,
}

impl SignIn {
    pub fn new(store: &Store, dashboard_url: String) -> Self {
        Self {
            requests: FairLimiter::new(MAX_REQUESTS, Share::Proportional),
            pool: CallPool::new(store),
            registrations: RateLimiters::default(),
            providers: Providers::default(),
            dashboard_url,
        }
    }

    pub(super) fn admit(&self, workspace: WorkspaceId) -> Result<Permit<&FairLimiter>, ApiError> {
        let permit = self.requests.try_acquire(workspace);
        permit.ok_or_else(|| ApiError::unavailable("too many sign-ins are in flight; try again"))
    }

    pub(super) async fn db(&self, workspace: WorkspaceId) -> Result<CallConnection<'_>, ApiError> {
        Ok(self.pool.acquire(workspace).await?)
    }
}

pub fn is_sign_in_path(path: &str) -> bool {
    (path.starts_with("/oauth/") && path != "/oauth/client.json")
        || path.starts_with("/.well-known/")
}

fn no_route() -> ApiError {
    ApiError::not_found("there is no such route")
}

impl Admin {
    pub async fn serve_sign_in(&self, request: Parts, body: &mut Incoming) -> Response {
        let path = request.uri.path();
        let segments: Vec<_> = path.trim_end_matches('/').split('/').skip(1).collect();
        let query = Query::parse(request.uri.query());
        let page = match segments[..] {
            ["oauth", "agents", id, "authorize"] => {
                Box::pin(self.authorize(id, &request, &query, body)).await
            }
            ["oauth", "connect", link] => Box::pin(self.connect_page(link, &request, body)).await,
            ["oauth", "outcome", sealed] => connect::outcome_page(&self.store().cipher, sealed),
            ["oauth", "callback"]
            | ["oauth", "issuers", _, "callback"]
            | ["oauth", "login", .., "callback"]
                if request.method != Method::GET =>
            {
                return ApiError::method_not_allowed("GET").into_response();
            }
            ["oauth", "callback"] => {
                Box::pin(self.connect_callback(&request.headers, &query, None)).await
            }
            ["oauth", "issuers", name, "callback"] => {
                Box::pin(self.connect_callback(&request.headers, &query, Some(name))).await
            }
            ["oauth", "login", .., "callback"] => {
                Box::pin(self.login_callback(&request, &query)).await
            }
            _ => return Box::pin(self.serve_client(&segments, &request, body)).await,
        };
        page::secured(page.unwrap_or_else(|error| page::of_error(&error)))
    }

    /// The routes that a client calls by itself. They use no cookie, so any origin may read them.
    async fn serve_client(
        &self,
        segments: &[&str],
        request: &Parts,
        body: &mut Incoming,
    ) -> Response {
        let response = match segments {
            _ if request.method == Method::OPTIONS => protocol::preflight(),
            [
                "oauth",
                "agents",
                id,
                endpoint @ ("register" | "token" | "revoke"),
            ] => {
                let outcome = self.post_to_issuer(id, endpoint, request, body).await;
                outcome.unwrap_or_else(protocol::Error::into_response)
            }
            _ => self
                .metadata(segments, &request.method)
                .unwrap_or_else(ApiError::into_response),
        };
        protocol::open_to_all_origins(response)
    }

    async fn post_to_issuer(
        &self,
        id: &str,
        endpoint: &str,
        request: &Parts,
        body: &mut Incoming,
    ) -> Result<Response, protocol::Error> {
        let agent = self.signing_in_agent(id).ok_or_else(no_route)?;
        if request.method != Method::POST {
            return Err(ApiError::method_not_allowed("POST").into());
        }
        let _in_flight = self.sign_in.admit(agent.workspace)?;
        match endpoint {
            "register" => self.register_client(&agent, body).await,
            "token" => self.issue_tokens(&agent, &request.headers, body).await,
            _ => self.revoke_token(&agent, &request.headers, body).await,
        }
    }

    /// The agent with that id, if it has `sign_in`.
    fn signing_in_agent(&self, id: &str) -> Option<Arc<Agent>> {
        let snapshot = self.snapshots.load();
        let agent = snapshot.agents.get(&AgentId(id.parse().ok()?))?;
        agent.has_sign_in.then(|| Arc::clone(agent))
    }

    fn issuer_url(&self, agent: Uuid) -> String {
        format!("{}/oauth/agents/{agent}", self.public_url)
    }
}
