//! The control plane: the admin API under `/admin/v1`, and the dashboard, which is a client of it.

mod access;
pub mod apply;
mod cases;
mod credits;
mod dashboard;
mod deletion;
mod files;
mod history;
mod keys;
mod leads;
mod oauth;
mod openapi;
mod query;
mod rekey;
mod resources;
mod routes;
mod servers;
mod tools;
mod usage;
mod view;

use std::sync::Arc;

use http::header::CACHE_CONTROL;
use http::{HeaderValue, StatusCode};
use hyper::body::Incoming;
use serde_json::Value;

pub use access::Caller;
pub use dashboard::LoginState;
pub use openapi::document as openapi;
pub use query::Query;
#[cfg(feature = "harness")]
pub use routes::all_routes;
use routes::{Reply, Request};

use crate::config::Digest;
use crate::http::{
    ApiError, BufferPermit, FairLimiter, Response, json_response, parse_body, read_request,
};
use crate::json::decode_text;
use crate::snapshot::{Registries, SnapshotHandle};
use crate::store::Store;
use crate::tool::ToolInvoker;
use crate::upstream::{Client, Egress};
use crate::usage::WriterHandle;
use crate::workspace::WorkspaceServices;

/// Room for the largest spec as JSON text, or for a hundred thousand sites.
const MAX_BODY_LEN: usize = 256 << 20;

pub struct Admin {
    pub parts: Arc<Registries>,
    pub snapshots: Arc<SnapshotHandle>,
    pub egress: Egress,
    /// For listing remote servers' tools.
    pub client: Client,
    pub writer: WriterHandle,
    pub workspace_services: Arc<WorkspaceServices>,
    pub runner: Box<dyn ToolInvoker>,
    pub buffers: &'static FairLimiter,
    pub login_state: LoginState,
    pub token: Digest,
    /// Without a slash at its end.
    pub public_url: String,
}

/// Whether a request's body is a file, which is streamed and may take long.
pub fn takes_file(method: &http::Method, path: &str) -> bool {
    method == http::Method::PUT && path.split('/').nth(5) == Some("files")
}

impl Admin {
    pub async fn serve(
        &self,
        request: http::request::Parts,
        body: &mut Incoming,
    ) -> Result<Response, ApiError> {
        let caller = self.authenticate(&request.headers).await?;
        self.serve_as(&caller, "/admin/v1/", request, body).await
    }

    async fn serve_as(
        &self,
        caller: &Caller,
        prefix: &str,
        request: http::request::Parts,
        body: &mut Incoming,
    ) -> Result<Response, ApiError> {
        let path = request
            .uri
            .path()
            .strip_prefix(prefix)
            .ok_or_else(routes::no_route)?;
        let meter = BufferPermit::new(self.buffers, caller.workspace());
        let (body, stream) = if takes_file(&request.method, request.uri.path()) {
            (Value::Null, Some((request.headers, body)))
        } else {
            let bytes = read_request(body, MAX_BODY_LEN, Some(&meter)).await?;
            let body = tokio::task::block_in_place(move || match path.ends_with("/leads.csv") {
                true => decode_text(&bytes)
                    .map(Value::from)
                    .map_err(|error| ApiError::invalid(error.to_string())),
                false => parse_body(&bytes),
            });
            (body?, None)
        };
        let query = &Query::parse(request.uri.query());
        let mut response = match self
            .handle(Request {
                caller,
                method: &request.method,
                path,
                query,
                body,
                stream,
            })
            .await?
        {
            Reply::Json(answer) => json_response(StatusCode::OK, &answer),
            Reply::Other(response) => response,
        };
        response
            .headers_mut()
            .insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        Ok(response)
    }

    /// A request from inside this process. `target` is a path under `/admin/v1/`, with its query.
    pub async fn ask(
        &self,
        caller: &Caller,
        method: http::Method,
        target: &str,
        body: Value,
    ) -> Result<Value, ApiError> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        match self
            .handle(Request {
                caller,
                method: &method,
                path,
                query: &Query::parse(Some(query)),
                body,
                stream: None,
            })
            .await?
        {
            Reply::Json(answer) => Ok(answer),
            Reply::Other(_) => Err(routes::no_route()),
        }
    }

    fn store(&self) -> &Store {
        &self.parts.store
    }

    /// A write answers only once this replica serves it.
    async fn wait_published(&self, revision: i64) -> Result<(), ApiError> {
        if self.snapshots.wait_for_revision(revision).await {
            return Ok(());
        }
        Err(ApiError::unavailable(
            "the change is saved, but this replica does not serve it yet",
        ))
    }

    fn builder_url(&self, workspace: uuid::Uuid) -> String {
        format!(
            "{}/runtime/workspaces/{workspace}/builder/mcp",
            self.public_url
        )
    }

    fn mcp_url(&self, agent: uuid::Uuid) -> String {
        format!("{}/runtime/agents/{agent}/mcp", self.public_url)
    }
}
