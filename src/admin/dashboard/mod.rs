//! The dashboard. Pages are rendered here from the admin API's own answers, and their forms write through that same API.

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
use http::{HeaderValue, Method, StatusCode, header};
use hyper::body::Incoming;
use maud::{Markup, html};
use serde_json::Value;

pub use session::LoginState;

use super::{Admin, Caller, Query};
use crate::config::Slug;
use crate::http::{ApiError, Response, typed_response};
use layout::Page;
use show::{items, text};

const API: &str = "/dashboard/api/";
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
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

/// One signed-in request for a page.
struct PageContext<'a> {
    admin: &'a Admin,
    caller: &'a Caller,
    /// The slug of the one that is shown.
    workspace: String,
    query: Query,
}

impl PageContext<'_> {
    async fn top(&self, target: &str) -> Result<Value, ApiError> {
        self.admin
            .call_internal(self.caller, Method::GET, target, Value::Null)
            .await
    }

    /// A path of the admin API, in this workspace.
    fn own(&self, path: &str) -> String {
        format!("workspaces/{}/{path}", self.workspace)
    }

    async fn get(&self, target: &str) -> Result<Value, ApiError> {
        self.top(&self.own(target)).await
    }

    /// A list, from the cursor that the page was asked for with.
    async fn page(&self, path: &str) -> Result<Value, ApiError> {
        self.get(&format!(
            "{path}?{}",
            Query::default()
                .with("cursor", self.query.text("cursor"))
                .encode()
        ))
        .await
    }

    async fn route(&self, segments: &[&str]) -> Result<Page, ApiError> {
        match segments {
            [] => overview::page(self).await,
            ["apis"] => sources::data_apis(self).await,
            ["apis", name] => sources::one(self, sources::DATA_API, Some(name)).await,
            ["connections"] => sources::connections(self).await,
            ["connections", name] => sources::one(self, sources::CONNECTION, Some(name)).await,
            ["servers", name] => sources::one(self, sources::SERVER, Some(name)).await,
            ["agents"] => agent::list_page(self).await,
            ["agents", name] => agent::activity(self, name).await,
            ["agents", name, "settings"] => agent_settings::page(self, Some(name)).await,
            ["agents", name, "connect"] => agent::connect(self, name).await,
            ["agents", name, "try"] => agent::try_out(self, name).await,
            ["inbox"] => inbox::page(self).await,
            ["sites"] => sites::list_page(self).await,
            ["sites", name] => sites::one(self, name).await,
            ["usage", tab @ ..] => usage::page(self, tab).await,
            ["workspace", tab @ ..] => workspace::page(self, tab).await,
            ["new", "agent"] => agent_settings::page(self, None).await,
            ["new", "api"] => sources::one(self, sources::DATA_API, None).await,
            ["new", "connection"] => sources::one(self, sources::CONNECTION, None).await,
            ["new", "server"] => sources::one(self, sources::SERVER, None).await,
            ["new", "workspace"] => workspace::new(self).await,
            _ => Err(no_page()),
        }
    }
}

fn no_page() -> ApiError {
    ApiError::not_found("there is no such page")
}

fn html_response(status: StatusCode, page: Markup) -> Response {
    typed_response(
        status,
        HeaderValue::from_static("text/html; charset=utf-8"),
        page.0.into_bytes(),
    )
}

impl Admin {
    pub async fn serve_dashboard(
        &self,
        request: Parts,
        body: &mut Incoming,
    ) -> Result<Response, ApiError> {
        let mut response = Box::pin(self.dashboard(request, body))
            .await
            .unwrap_or_else(ApiError::into_response);
        let headers = [
            (header::CONTENT_SECURITY_POLICY, POLICY),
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

    async fn dashboard(&self, request: Parts, body: &mut Incoming) -> Result<Response, ApiError> {
        let (path, query) = (request.uri.path(), Query::parse(request.uri.query()));
        if let Some((_, kind, content)) = ASSETS.iter().find(|(name, ..)| *name == path) {
            return Ok(typed_response(
                StatusCode::OK,
                HeaderValue::from_static(kind),
                bytes::Bytes::from_static(content.as_bytes()),
            ));
        }
        if request.method != Method::GET {
            session::must_be_our_own(&request.headers)?;
        }
        match (request.method.as_str(), path) {
            ("POST", "/dashboard/sign-in") => return self.sign_in(&request.headers, body).await,
            ("GET", "/dashboard/sign-in") if query.text("code").is_some() => {
                return Ok(self.follow_link(&request.headers, &query));
            }
            ("POST", "/dashboard/sign-out") => return Ok(session::sign_out()),
            _ => {}
        }
        let target = request
            .uri
            .path_and_query()
            .map_or(path, |target| target.as_str());
        match (
            self.signed_in(&request.headers).await?,
            path.starts_with(API),
        ) {
            (None, true) => Err(ApiError::unauthorized(
                "you have been signed out; sign in again in another tab, and then retry",
            )),
            (None, false) => Ok(html_response(StatusCode::OK, layout::sign_in(target, None))),
            (Some(caller), true) => self.serve_as(&caller, API, request, body).await,
            (Some(_), false) if request.method != Method::GET => {
                Err(ApiError::method_not_allowed("GET"))
            }
            (Some(caller), false) => self.render(&caller, &request, query).await,
        }
    }

    /// The operator picks a workspace with `?workspace=`, which a cookie then remembers.
    async fn render(
        &self,
        caller: &Caller,
        request: &Parts,
        query: Query,
    ) -> Result<Response, ApiError> {
        let all = self
            .call_internal(caller, Method::GET, "workspaces?limit=1000", Value::Null)
            .await?;
        let mut slugs: Vec<_> = items(&all)
            .iter()
            .map(|workspace| text(&workspace["slug"]))
            .collect();
        let picked = query
            .text("workspace")
            .and_then(|slug| slug.parse::<Slug>().ok());
        let wanted = picked.clone().or_else(|| {
            session::cookie(&request.headers, session::WORKSPACE)?
                .parse()
                .ok()
        });
        if let Some(wanted) = wanted
            .as_ref()
            .filter(|wanted| !slugs.contains(&wanted.as_str()))
            && self.workspace(caller, wanted.as_str()).await.is_ok()
        {
            slugs.push(wanted.as_str());
        }
        let shown = slugs
            .iter()
            .find(|slug| {
                wanted
                    .as_ref()
                    .is_some_and(|wanted| wanted.as_str() == **slug)
            })
            .or(slugs.first());
        let visit = PageContext {
            admin: self,
            caller,
            workspace: shown.copied().unwrap_or_default().to_owned(),
            query: query.with("workspace", None),
        };

        let segments: Vec<_> = request
            .uri
            .path()
            .split('/')
            .skip(2)
            .filter(|segment| !segment.is_empty())
            .collect();
        let page = if slugs.is_empty() {
            workspace::new(&visit).await
        } else {
            Box::pin(visit.route(&segments)).await
        };
        let status = page
            .as_ref()
            .map_or_else(|error| error.status, |_| StatusCode::OK);
        let page = page.unwrap_or_else(|error| {
            let body = html! { .empty { p { (error) } a.button href="/dashboard" { "Back to the overview" } } };
            Page::new("", status.canonical_reason().unwrap_or_default(), body)
        });
        let waiting = if slugs.is_empty() {
            0
        } else {
            inbox::waiting(&visit)
                .await?
                .iter()
                .map(|(_, list)| items(list).len())
                .sum()
        };
        let mut response = html_response(status, layout::frame(&visit, &slugs, waiting, page));
        response.headers_mut().extend(
            picked.and_then(|slug| session::set_cookie(session::WORKSPACE, slug.as_str(), false)),
        );
        Ok(response)
    }
}
