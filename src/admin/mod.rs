//! The control plane: the admin API under `/admin/v1`.

mod access;
pub mod apply;
mod cases;
mod credits;
mod history;
mod keys;
mod leads;
mod oauth;
mod query;
mod resources;
mod routes;
mod servers;
mod usage;
mod view;

use std::sync::Arc;

use http::header::{CACHE_CONTROL, CONTENT_DISPOSITION};
use http::{HeaderValue, StatusCode};
use hyper::body::Incoming;
use serde_json::Value;

pub use access::Caller;
pub use query::Query;
pub use routes::Request;
#[cfg(feature = "harness")]
pub use routes::all_routes;

use crate::config::Digest;
use crate::http::{ApiError, Response, json_response, parse_body, read_request, typed_response};
use crate::json::decode_text;
use crate::snapshot::{Parts, Published};
use crate::store::Store;
use crate::upstream::{Client, Egress};
use crate::usage::WriterHandle;

/// Room for the largest spec as JSON text, or for a hundred thousand sites.
const MAX_BODY_LEN: usize = 256 << 20;

pub struct Admin {
    pub parts: Arc<Parts>,
    pub published: Arc<Published>,
    pub egress: Egress,
    /// For listing remote servers' tools.
    pub client: Client,
    pub writer: WriterHandle,
    pub token: Digest,
    /// Without a slash at its end.
    pub public_url: String,
}

impl Admin {
    /// Bodies are JSON, except that a path which ends in `.csv` takes or gives text.
    pub async fn serve(&self, request: http::request::Parts, body: Incoming) -> Result<Response, ApiError> {
        let caller = self.authenticate(&request.headers).await?;
        let path = request.uri.path().strip_prefix("/admin/v1/").ok_or_else(routes::no_route)?;
        let bytes = read_request(body, MAX_BODY_LEN).await?;
        let body = tokio::task::block_in_place(move || match path.ends_with(".csv") {
            true => decode_text(&bytes).map(Value::from).map_err(|error| ApiError::invalid(error.to_string())),
            false => parse_body(&bytes),
        })?;
        let query = &Query::parse(request.uri.query());
        let mut response =
            match self.handle(Request { caller: &caller, method: &request.method, path, query, body }).await? {
                Value::String(csv) => {
                    let mut file = typed_response(
                        StatusCode::OK,
                        HeaderValue::from_static("text/csv; charset=utf-8"),
                        csv.into_bytes(),
                    );
                    file.headers_mut().insert(CONTENT_DISPOSITION, HeaderValue::from_static("attachment"));
                    file
                }
                answer => json_response(StatusCode::OK, &answer),
            };
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        Ok(response)
    }

    fn store(&self) -> &Store {
        &self.parts.store
    }

    /// A write answers only once this replica serves it.
    async fn served(&self, revision: i64) -> Result<(), ApiError> {
        if self.published.reach(revision).await {
            return Ok(());
        }
        Err(ApiError::unavailable("the change is saved, but this replica does not serve it yet"))
    }

    fn builder_url(&self, workspace: uuid::Uuid) -> String {
        format!("{}/runtime/workspaces/{workspace}/builder/mcp", self.public_url)
    }

    fn mcp_url(&self, agent: uuid::Uuid) -> String {
        format!("{}/runtime/agents/{agent}/mcp", self.public_url)
    }
}
