//! The admin API's routes, as a plain list.

use http::request::Parts;
use http::{Method, StatusCode};
use hyper::body::Incoming;
use serde_json::Value;

use super::apply::Options;
use super::{Admin, Caller, Query};
use crate::http::{ApiError, Response, json_response, read_request};
use crate::json::{Repeats, decode_text, read_document};
use crate::store::resources::{Collection, Kind};

/// Room for the largest spec as JSON text, or for a hundred thousand sites.
const MAX_BODY_LEN: usize = 256 << 20;

pub struct Request<'a> {
    pub caller: &'a Caller,
    pub method: &'a Method,
    /// After `/admin/v1/`.
    pub path: &'a str,
    pub query: &'a Query,
    pub body: Value,
}

impl Admin {
    pub async fn serve(&self, request: Parts, body: Incoming) -> Result<Response, ApiError> {
        let caller = self.authenticate(&request.headers).await?;
        let path = request.uri.path().strip_prefix("/admin/v1/").ok_or_else(no_route)?;
        let bytes = read_request(body, MAX_BODY_LEN).await?;
        let body = tokio::task::block_in_place(|| read_document(&decode_text(&bytes)?, Repeats::Refused));
        let body = body.map_err(|error| ApiError::invalid(format!("the body is not valid JSON or YAML: {error}")))?;
        drop(bytes);
        let query = &Query::parse(request.uri.query());
        let answer = self.handle(Request { caller: &caller, method: &request.method, path, query, body }).await?;
        let mut response = json_response(StatusCode::OK, &answer);
        response.headers_mut().insert(http::header::CACHE_CONTROL, http::HeaderValue::from_static("no-store"));
        Ok(response)
    }

    pub async fn handle(&self, request: Request<'_>) -> Result<Value, ApiError> {
        let Request { caller, method, query, .. } = request;
        let segments: Vec<_> = request.path.trim_end_matches('/').split('/').collect();
        match (method.as_str(), &segments[..]) {
            ("POST", ["apply"]) => {
                Ok(self.apply_document(caller, request.body, Options::from_query(query)?).await?.to_json())
            }
            ("GET", ["export"]) => self.export(caller, query).await,
            ("GET", ["data-apis"]) => self.list(caller, Collection::DATA_APIS, query).await,
            ("GET", ["data-apis", name]) => self.get(caller, self.find(Collection::DATA_APIS, name).await?).await,
            (_, ["data-apis", rest @ ..]) => {
                caller.must_be_operator("edit data APIs")?;
                self.collection(None, Kind::DataApi, rest, request).await
            }
            ("GET", ["workspaces"]) => self.list(caller, Collection::WORKSPACES, query).await,
            ("GET", ["workspaces", name]) => self.get(caller, self.workspace(caller, name).await?).await,
            ("PUT", ["workspaces", name]) => self.put(None, Kind::Workspace, name, request).await,
            ("DELETE", ["workspaces", name]) => {
                caller.must_be_operator("delete a workspace")?;
                self.delete(Collection::WORKSPACES, name, query).await
            }
            (_, ["workspaces", name, section, rest @ ..]) => {
                let workspace = self.workspace(caller, name).await?;
                match (method.as_str(), *section, rest) {
                    ("GET", "keys", []) => self.list_keys(&workspace, query).await,
                    ("POST", "keys", []) => self.add_key(&workspace, &request.body).await,
                    ("DELETE", "keys", [id]) => self.revoke_key(&workspace, id).await,
                    ("GET", "credits", []) => self.credits(&workspace).await,
                    ("POST", "credits", []) => self.add_credits(caller, &workspace, &request.body).await,
                    ("GET", "usage", []) => self.usage(&workspace, query).await,
                    ("GET", "usage", ["hourly"]) => self.hourly_usage(&workspace, query).await,
                    (_, "keys" | "credits", []) => Err(ApiError::method_not_allowed("GET, POST")),
                    (_, "keys", [_]) => Err(ApiError::method_not_allowed("DELETE")),
                    (_, "usage", [] | ["hourly"]) => Err(ApiError::method_not_allowed("GET")),
                    _ => {
                        let kind = Kind::CHILDREN
                            .into_iter()
                            .find(|kind| kind.section().replace('_', "-") == *section)
                            .ok_or_else(no_route)?;
                        self.collection(Some(&workspace), kind, rest, request).await
                    }
                }
            }
            (_, ["apply"]) => Err(ApiError::method_not_allowed("POST")),
            (_, ["export" | "workspaces"]) => Err(ApiError::method_not_allowed("GET")),
            (_, ["workspaces", _]) => Err(ApiError::method_not_allowed("GET, PUT, DELETE")),
            _ => Err(no_route()),
        }
    }

    async fn collection(
        &self,
        workspace: Option<&crate::store::resources::Resource>,
        kind: Kind,
        rest: &[&str],
        request: Request<'_>,
    ) -> Result<Value, ApiError> {
        let Request { caller, method, query, .. } = request;
        let collection = Collection { workspace: workspace.map(|workspace| workspace.id), kind };
        let is_server = kind == Kind::McpServer;
        match (method.as_str(), rest, is_server || kind.source().is_some()) {
            ("GET", [], _) => self.list(caller, collection, query).await,
            ("GET", [name], _) => self.get(caller, self.find(collection, name).await?).await,
            ("PUT", [name], _) => self.put(workspace, kind, name, request).await,
            ("DELETE", [name], _) => self.delete(collection, name, query).await,
            ("POST", [name, "refresh"], true) => {
                self.refresh(workspace, self.find(collection, name).await?, request).await
            }
            ("POST", [name, "connect"], true) => self.connect_link(&self.find(collection, name).await?).await,
            ("DELETE", [name, "connect"], true) => self.disconnect(&self.find(collection, name).await?).await,
            ("GET", [name, "changes"], _) if is_server => {
                self.server_changes(&self.find(collection, name).await?, query).await
            }
            ("POST", [name, "accept"], _) if is_server => {
                self.accept_changes(&self.find(collection, name).await?, &request.body).await
            }
            (_, [_, "changes"], _) if is_server => Err(ApiError::method_not_allowed("GET")),
            (_, [_, "accept"], _) if is_server => Err(ApiError::method_not_allowed("POST")),
            (_, [], _) => Err(ApiError::method_not_allowed("GET")),
            (_, [_], _) => Err(ApiError::method_not_allowed("GET, PUT, DELETE")),
            (_, [_, "refresh"], true) => Err(ApiError::method_not_allowed("POST")),
            (_, [_, "connect"], true) => Err(ApiError::method_not_allowed("POST, DELETE")),
            _ => Err(no_route()),
        }
    }
}

fn no_route() -> ApiError {
    ApiError::not_found("the admin API has no such route")
}
