//! The control plane: the admin API under `/admin/v1`, the dashboard, which is a client of it, and signing people in.

mod access;
mod accounts;
pub mod apply;
mod body;
mod browser;
mod cases;
mod content;
mod credits;
mod dashboard;
mod data_counts;
mod decide;
mod deletion;
pub mod doctor;
mod document;
mod export;
mod files;
mod history;
mod import;
mod inbox;
mod keys;
mod leads;
mod limits;
mod oauth;
mod openapi;
mod override_preview;
mod paging;
mod query;
mod rekey;
mod replicas;
mod resources;
mod roles;
mod route;
mod routes;
mod server_checks;
mod servers;
mod sign_in;
mod site_usage;
mod tools;
mod unused_tools;
mod usage;
mod users;
mod view;

use std::sync::Arc;

use bytes::Bytes;
use http::header::CACHE_CONTROL;
use http::{HeaderValue, Method, StatusCode};
use hyper::body::Incoming;
use serde_json::Value;

pub use access::Caller;
pub use dashboard::LoginState;
pub use limits::Limits;
pub use openapi::document as openapi;
pub use query::Query;
use route::{Reply, Request, no_route};
#[cfg(feature = "harness")]
pub use routes::all_routes;
pub use sign_in::{SignIn, is_sign_in_path};

use crate::config::Digest;
use crate::http::{ApiError, JSON, NO_ROOM, Response, read_request, typed_response};
use crate::snapshot::{Registries, SnapshotHandle};
use crate::store::{Revision, Store};
use crate::tool::ToolInvoker;
use crate::upstream::{Client, Egress};
use crate::usage::WriterHandle;
use crate::usage::sites::SiteUsage;
use crate::users::Directory;
use crate::workspace::WorkspaceServices;

pub struct Admin {
    pub registries: Arc<Registries>,
    pub snapshots: Arc<SnapshotHandle>,
    pub egress: Egress,
    /// For listing remote servers' tools.
    pub client: Client,
    pub writer: WriterHandle,
    pub workspace_services: Arc<WorkspaceServices>,
    pub invoker: Box<dyn ToolInvoker>,
    pub limits: Arc<Limits>,
    pub login_state: LoginState,
    pub users: Arc<Directory>,
    pub site_usage: Arc<SiteUsage>,
    pub sign_in: SignIn,
    pub token: Digest,
    /// Without a slash at its end.
    pub public_url: String,
}

/// Whether a request's body is a file, which is streamed and may take long.
pub fn takes_file(method: &Method, path: &str) -> bool {
    method == Method::PUT && path.split('/').nth(5) == Some("files")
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
        let is_revocation = request.method == Method::DELETE
            && matches!(path.split('/').nth(2), Some("keys" | "grants"));
        let _in_flight = if is_revocation {
            self.limits.admit_revocation(caller.workspace())?
        } else {
            self.limits.admit(caller.workspace())?
        };
        let mut admin_request = Request {
            caller,
            method: &request.method,
            path,
            query: &Query::parse(request.uri.query()),
            body: Value::Null,
            stream: None,
        };
        let reply = if is_revocation {
            // It waits for nothing but the config lock, not even for a body.
            self.handle(admin_request).await?
        } else if takes_file(&request.method, request.uri.path()) {
            admin_request.stream = Some((request.headers, body));
            self.handle(admin_request).await?
        } else {
            self.read_and_handle(admin_request, body).await?
        };
        let mut response = match reply {
            Reply::Json(value) => {
                let json = self.count_response(caller, &request.method, value.to_string())?;
                typed_response(StatusCode::OK, JSON, json)
            }
            Reply::Other(response) => response,
        };
        response
            .headers_mut()
            .insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        Ok(response)
    }

    async fn read_and_handle(
        &self,
        mut request: Request<'_>,
        body: &mut Incoming,
    ) -> Result<Reply, ApiError> {
        let caller = request.caller;
        let buffer_permit = self.limits.buffer_permit(caller.workspace());
        let buffer_permit = buffer_permit.as_ref();
        let bytes = read_request(body, body::max_len(caller), buffer_permit).await?;
        let body_len = bytes.len();
        let is_write = match *request.method {
            Method::GET => false,
            // A trial call has the limits of its agent's calls, and may wait for a person.
            Method::POST => !request.path.ends_with("/call"),
            _ => true,
        };
        let work = Box::pin(async move {
            // A body can take minutes to arrive, and a write can queue.
            if is_write || body_len > 0 {
                caller.actor().confirm(&self.store().pool).await?;
            }
            request.body = body::decode(request.caller, request.path, &bytes, buffer_permit)?;
            drop(bytes);
            self.handle(request).await
        });
        if is_write {
            self.limits.write(caller.workspace(), body_len, work).await
        } else {
            work.await
        }
    }

    /// Counts a response against its caller's buffers until it is sent. Only that of a read can be refused.
    fn count_response(
        &self,
        caller: &Caller,
        method: &Method,
        body: String,
    ) -> Result<Bytes, ApiError> {
        let Some(permit) = self.limits.buffer_permit(caller.workspace()) else {
            return Ok(body.into());
        };
        if method == Method::GET && !permit.allows(body.len()) {
            return Err(ApiError::unavailable(NO_ROOM));
        }
        Ok(permit.until_sent(body.into_bytes()))
    }

    /// A request from inside this process. `target` is a path under `/admin/v1/`, with its query.
    pub async fn call_internal(
        &self,
        caller: &Caller,
        method: Method,
        target: &str,
        body: Value,
    ) -> Result<Value, ApiError> {
        match self.reply_to(caller, method, target, body).await? {
            Reply::Json(value) => Ok(value),
            Reply::Other(_) => Err(no_route()),
        }
    }

    async fn reply_to(
        &self,
        caller: &Caller,
        method: Method,
        target: &str,
        body: Value,
    ) -> Result<Reply, ApiError> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let request = Request {
            caller,
            method: &method,
            path,
            query: &Query::parse(Some(query)),
            body,
            stream: None,
        };
        self.handle(request).await
    }

    fn store(&self) -> &Store {
        &self.registries.store
    }

    /// A write returns only once this replica serves it.
    async fn wait_published(&self, revision: Revision) -> Result<(), ApiError> {
        limits::end_write();
        Ok(self.snapshots.wait_for_revision(revision).await?)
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
