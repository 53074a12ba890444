//! The control plane: the admin API under `/admin/v1`, and the dashboard, which is a client of it.

mod access;
pub mod apply;
mod cases;
mod credits;
mod dashboard;
mod data_counts;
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
mod route;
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
use route::{Reply, Request, no_route};
#[cfg(feature = "harness")]
pub use routes::all_routes;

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
    pub registries: Arc<Registries>,
    pub snapshots: Arc<SnapshotHandle>,
    pub egress: Egress,
    /// For listing remote servers' tools.
    pub client: Client,
    pub writer: WriterHandle,
    pub workspace_services: Arc<WorkspaceServices>,
    pub invoker: Box<dyn ToolInvoker>,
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

/// A CSV file becomes one string.
fn decode_body(path: &str, bytes: &[u8]) -> Result<Value, ApiError> {
    if !path.ends_with("/leads.csv") {
        return parse_body(bytes);
    }
    let text = decode_text(bytes).map_err(|error| ApiError::invalid(error.to_string()))?;
    Ok(text.into())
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
            .ok_or_else(no_route)?;
        let buffer = BufferPermit::new(self.buffers, caller.workspace());
        let mut admin_request = Request {
            caller,
            method: &request.method,
            path,
            query: &Query::parse(request.uri.query()),
            body: Value::Null,
            stream: None,
        };
        if takes_file(&request.method, request.uri.path()) {
            admin_request.stream = Some((request.headers, body));
        } else {
            let bytes = read_request(body, MAX_BODY_LEN, Some(&buffer)).await?;
            admin_request.body = tokio::task::block_in_place(move || decode_body(path, &bytes))?;
        }
        let mut response = match self.handle(admin_request).await? {
            Reply::Json(value) => json_response(StatusCode::OK, &value),
            Reply::Other(response) => response,
        };
        response
            .headers_mut()
            .insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        Ok(response)
    }

    /// A request from inside this process. `target` is a path under `/admin/v1/`, with its query.
    pub async fn call_internal(
        &self,
        caller: &Caller,
        method: http::Method,
        target: &str,
        body: Value,
    ) -> Result<Value, ApiError> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let request = Request {
            caller,
            method: &method,
            path,
            query: &Query::parse(Some(query)),
            body,
            stream: None,
        };
        match self.handle(request).await? {
            Reply::Json(value) => Ok(value),
            Reply::Other(_) => Err(no_route()),
        }
    }

    fn store(&self) -> &Store {
        &self.registries.store
    }

    /// A write returns only once this replica serves it.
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
