//! The dashboard. Pages are rendered from the admin API's responses, and their forms write through the same API.

mod agent;
mod agent_settings;
mod chart;
mod deleted;
mod form;
mod inbox;
mod layout;
mod overview;
mod session;
mod show;
mod sites;
mod sources;
mod usage;
mod workspace;

use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use hyper::body::Incoming;
use maud::{Markup, html};
use serde_json::Value;

pub use session::LoginState;

use super::{Admin, Caller, Query};
use crate::config::Slug;
use crate::http::{ApiError, Response, typed_response};
use layout::Page;
use show::{items, text};

const API_PREFIX: &str = "/dashboard/api/";
const HTML: HeaderValue = HeaderValue::from_static("text/html; charset=utf-8");
const CSP: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
/// The path, content type and content of each static file.
const ASSETS: [(&str, &str, &str); 3] = [
    (
        "/dashboard/style.css",
        "text/css; charset=utf-8",
        include_str!("style.css"),
    ),
    (
        "/dashboard/script.js",
        "text/javascript; charset=utf-8",
        include_str!("script.js"),
    ),
    (
        "/dashboard/icon.svg",
        "image/svg+xml",
        include_str!("icon.svg"),
    ),
];

/// The state of one authenticated request for a page.
struct PageContext<'a> {
    admin: &'a Admin,
    caller: &'a Caller,
    /// The slug of the selected workspace.
    workspace: String,
    query: Query,
}

impl PageContext<'_> {
    /// GETs `target`, which is relative to the root of the admin API.
    async fn get_global(&self, target: &str) -> Result<Value, ApiError> {
        self.admin
            .call_internal(self.caller, Method::GET, target, Value::Null)
            .await
    }

    /// The admin API path of `path` in the selected workspace.
    fn workspace_path(&self, path: &str) -> String {
        format!("workspaces/{}/{path}", self.workspace)
    }

    /// GETs `target`, which is relative to the selected workspace.
    async fn get(&self, target: &str) -> Result<Value, ApiError> {
        self.get_global(&self.workspace_path(target)).await
    }

    /// GETs one page of a list, starting at the request's `?cursor=`.
    async fn get_page(&self, path: &str) -> Result<Value, ApiError> {
        let query = Query::default().with("cursor", self.query.text("cursor"));
        self.get(&format!("{path}?{}", query.encode())).await
    }

    async fn route(&self, segments: &[&str]) -> Result<Page, ApiError> {
        match segments {
            [] => overview::page(self).await,
            ["apis"] => sources::data_apis(self).await,
            ["apis", name] => sources::detail_page(self, sources::DATA_API, Some(name)).await,
            ["connections"] => sources::connections(self).await,
            ["connections", name] => {
                sources::detail_page(self, sources::CONNECTION, Some(name)).await
            }
            ["servers", name] => sources::detail_page(self, sources::SERVER, Some(name)).await,
            ["agents"] => agent::list_page(self).await,
            ["agents", name] => agent::activity(self, name).await,
            ["agents", name, "settings"] => agent_settings::page(self, Some(name)).await,
            ["agents", name, "connect"] => agent::connect(self, name).await,
            ["agents", name, "try"] => agent::try_tool(self, name).await,
            ["inbox"] => inbox::page(self).await,
            ["sites"] => sites::list_page(self).await,
            ["sites", name] => sites::detail_page(self, name).await,
            ["usage", tab @ ..] => usage::page(self, tab).await,
            ["workspace", tab @ ..] => workspace::page(self, tab).await,
            ["new", "agent"] => agent_settings::page(self, None).await,
            ["new", "api"] => sources::detail_page(self, sources::DATA_API, None).await,
            ["new", "connection"] => sources::detail_page(self, sources::CONNECTION, None).await,
            ["new", "server"] => sources::detail_page(self, sources::SERVER, None).await,
            ["new", "workspace"] => workspace::new_page(self).await,
            _ => Err(page_not_found()),
        }
    }
}

fn page_not_found() -> ApiError {
    ApiError::not_found("there is no such page")
}

fn html_response(status: StatusCode, page: Markup) -> Response {
    typed_response(status, HTML, page.0.into_bytes())
}

impl Admin {
    pub async fn serve_dashboard(
        &self,
        request: Parts,
        body: &mut Incoming,
    ) -> Result<Response, ApiError> {
        let mut response = Box::pin(self.route_dashboard(request, body))
            .await
            .unwrap_or_else(ApiError::into_response);
        let headers = [
            (header::CONTENT_SECURITY_POLICY, CSP),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::REFERRER_POLICY, "same-origin"),
            (header::CACHE_CONTROL, "no-store"),
        ];
        for (name, value) in headers {
            response
                .headers_mut()
                .entry(name)
                .or_insert(HeaderValue::from_static(value));
        }
        Ok(response)
    }

    async fn route_dashboard(
        &self,
        request: Parts,
        body: &mut Incoming,
    ) -> Result<Response, ApiError> {
        let path = request.uri.path();
        let query = Query::parse(request.uri.query());
        if let Some((_, content_type, content)) = ASSETS.iter().find(|(name, ..)| *name == path) {
            return Ok(typed_response(
                StatusCode::OK,
                HeaderValue::from_static(content_type),
                bytes::Bytes::from_static(content.as_bytes()),
            ));
        }
        if request.method != Method::GET {
            session::require_same_origin(&request.headers)?;
        }
        match (request.method.as_str(), path) {
            ("POST", "/dashboard/sign-in") => return self.sign_in(&request.headers, body).await,
            ("GET", "/dashboard/sign-in") if query.text("code").is_some() => {
                return Ok(self.sign_in_with_link(&request.headers, &query));
            }
            ("POST", "/dashboard/sign-out") => return Ok(session::sign_out()),
            _ => {}
        }

        let is_api = path.starts_with(API_PREFIX);
        let Some(caller) = self.session_caller(&request.headers).await? else {
            if is_api {
                return Err(ApiError::unauthorized(
                    "you have been signed out; sign in again in another tab, and then retry",
                ));
            }
            let target = request
                .uri
                .path_and_query()
                .map_or(path, |target| target.as_str());
            return Ok(html_response(StatusCode::OK, layout::sign_in(target, None)));
        };
        if is_api {
            return self.serve_as(&caller, API_PREFIX, request, body).await;
        }
        if request.method != Method::GET {
            return Err(ApiError::method_not_allowed("GET"));
        }
        let _in_flight = self.limits.admit(caller.workspace())?;
        self.render(&caller, &request, query).await
    }

    /// The operator selects a workspace with `?workspace=`, and a cookie remembers the selection.
    async fn render(
        &self,
        caller: &Caller,
        request: &Parts,
        query: Query,
    ) -> Result<Response, ApiError> {
        let workspaces = self
            .call_internal(caller, Method::GET, "workspaces?limit=1000", Value::Null)
            .await?;
        let mut slugs: Vec<_> = items(&workspaces)
            .iter()
            .map(|workspace| text(&workspace["slug"]))
            .collect();
        let from_query = query
            .text("workspace")
            .and_then(|slug| slug.parse::<Slug>().ok());
        let requested = from_query
            .clone()
            .or_else(|| workspace_from_cookie(&request.headers));

        let mut selected = slugs.first().copied().unwrap_or_default();
        if let Some(requested) = &requested {
            let requested = requested.as_str();
            if slugs.contains(&requested) {
                selected = requested;
            } else if self.workspace(caller, requested).await.is_ok() {
                // The list above has only the first 1,000 workspaces.
                slugs.push(requested);
                selected = requested;
            }
        }
        let context = PageContext {
            admin: self,
            caller,
            workspace: selected.to_owned(),
            query: query.with("workspace", None),
        };

        let segments: Vec<_> = request
            .uri
            .path()
            .split('/')
            .skip(2)
            .filter(|segment| !segment.is_empty())
            .collect();
        let result = if slugs.is_empty() {
            workspace::new_page(&context).await
        } else {
            Box::pin(context.route(&segments)).await
        };
        let (status, page) = match result {
            Ok(page) => (StatusCode::OK, page),
            Err(error) => (error.status, error_page(&error)),
        };

        let mut pending_count = 0;
        if !slugs.is_empty() {
            for (_, cases) in inbox::pending_cases(&context).await? {
                pending_count += items(&cases).len();
            }
        }
        let document = layout::frame(&context, &slugs, pending_count, page);
        let html = self.count_response(caller, &request.method, document.0)?;
        let mut response = typed_response(status, HTML, html);
        if let Some(slug) = from_query {
            let cookie = session::set_cookie(session::WORKSPACE_COOKIE, slug.as_str(), false);
            response.headers_mut().extend(cookie);
        }
        Ok(response)
    }
}

fn workspace_from_cookie(headers: &HeaderMap) -> Option<Slug> {
    let slug = session::cookie(headers, session::WORKSPACE_COOKIE)?;
    slug.parse().ok()
}

fn error_page(error: &ApiError) -> Page {
    let title = error.status.canonical_reason().unwrap_or_default();
    let body =
        html! { .empty { p { (error) } a.button href="/dashboard" { "Back to the overview" } } };
    Page::new("", title, body)
}
