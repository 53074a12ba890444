//! The one router. The data plane's requests are handled on the worker, and the control plane's on the admin runtime.

use std::convert::Infallible;
use std::net::IpAddr;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use http::header::CONNECTION;
use http::request::Parts;
use http::{HeaderValue, Method, Request, StatusCode, Version};
use hyper::body::{Body as _, Incoming};
use serde_json::json;

use super::control_plane::is_dashboard;
use super::watchdog::Activity;
use super::worker::Worker;
use crate::admin::is_sign_in_path;
use crate::config::WorkspaceId;
use crate::gateway::agent::{self, Endpoint};
use crate::gateway::{RouteLabel, site};
use crate::http::{
    ApiError, REQUEST_ID, RequestId, Response, drain_body, json_response, pin_in_place, require_get,
};

/// Which planes a listener serves. Every listener serves the health checks.
#[derive(Clone, Copy)]
pub struct ListenerRoles {
    pub public: bool,
    pub admin: bool,
}

#[derive(Clone, Copy)]
enum Target {
    Worker(Route),
    ControlPlane(RouteLabel),
}

/// What a worker handles by itself.
#[derive(Clone, Copy)]
enum Route {
    Site(RouteLabel),
    SitePost,
    Agent(Endpoint),
    Snippet,
    Status(StatusRoute),
    NotFound,
}

/// Small JSON documents that need no key.
#[derive(Clone, Copy)]
enum StatusRoute {
    Health,
    Readiness,
    OAuthClient,
}

impl Target {
    fn of(path: &str, ListenerRoles { public, admin }: ListenerRoles) -> Self {
        if public && path.starts_with(site::PREFIX) {
            if site::is_for_posts(path) {
                return Self::Worker(Route::SitePost);
            }
            let label = if path.ends_with(".js") {
                RouteLabel::Script
            } else {
                RouteLabel::SiteConfig
            };
            return Self::Worker(Route::Site(label));
        }
        if public && let Some(endpoint) = Endpoint::parse(path) {
            return Self::Worker(Route::Agent(endpoint));
        }
        let is_admin_path = matches!(path, "/metrics" | "/openapi.json" | "/config.schema.json")
            || path.starts_with("/admin/")
            || is_dashboard(path);
        match path {
            "/healthz" => Self::Worker(Route::Status(StatusRoute::Health)),
            "/readyz" => Self::Worker(Route::Status(StatusRoute::Readiness)),
            "/oauth/client.json" if public => Self::Worker(Route::Status(StatusRoute::OAuthClient)),
            "/snippet.js" if public => Self::Worker(Route::Snippet),
            _ if public && is_sign_in_path(path) => Self::ControlPlane(RouteLabel::Admin),
            _ if public && path.starts_with("/files/") => Self::ControlPlane(RouteLabel::Other),
            _ if admin && is_admin_path => Self::ControlPlane(RouteLabel::Admin),
            _ => Self::Worker(Route::NotFound),
        }
    }

    fn responds_at_once(self) -> bool {
        !matches!(
            self,
            Self::Worker(Route::Agent(_) | Route::SitePost) | Self::ControlPlane(_)
        )
    }

    fn label(self) -> RouteLabel {
        match self {
            Self::Worker(Route::Site(label)) | Self::ControlPlane(label) => label,
            Self::Worker(Route::Agent(_)) => RouteLabel::Agent,
            Self::Worker(Route::SitePost) => RouteLabel::SitePost,
            Self::Worker(Route::Snippet) => RouteLabel::Script,
            Self::Worker(Route::Status(_) | Route::NotFound) => RouteLabel::Other,
        }
    }
}

/// Whether the client has sent all that it will send on this connection.
fn is_last_request(request: &Request<Incoming>) -> bool {
    let asks_to_close = match request.headers().get(CONNECTION) {
        Some(value) => value.as_bytes().eq_ignore_ascii_case(b"close"),
        None => request.version() == Version::HTTP_10,
    };
    asks_to_close && request.body().is_end_stream()
}

/// Each connection has one.
#[derive(Clone)]
pub struct Router {
    pub worker: Arc<Worker>,
    roles: ListenerRoles,
    peer: IpAddr,
    pub activity: Arc<Activity>,
}

impl Router {
    pub fn new(worker: Arc<Worker>, roles: ListenerRoles, peer: IpAddr) -> Self {
        Self {
            worker,
            roles,
            peer,
            activity: Arc::default(),
        }
    }

    /// A panic fails this request alone.
    pub async fn handle(&self, request: Request<Incoming>) -> Result<Response, Infallible> {
        let _active = self.activity.start_request();
        let id = RequestId::random();
        let target = Target::of(request.uri().path(), self.roles);
        // A corked connection is a new one, and only that gains from closing early.
        let is_first_request = self.activity.is_corked.load(Relaxed);
        if is_first_request && target.responds_at_once() && is_last_request(&request) {
            self.activity.is_last_response.store(true, Relaxed);
        }
        let (mut request, mut body) = request.into_parts();
        let handled = match target {
            Target::Worker(route) => {
                // Pinned here, or each wrapper would copy the future.
                let dispatch = pin!(self.dispatch(route, &mut request, &mut body, id));
                AssertUnwindSafe(dispatch).catch_unwind().await
            }
            Target::ControlPlane(_) => {
                let pass_on = pin_in_place(|| self.pass_to_control_plane(request, body, id));
                AssertUnwindSafe(pass_on).catch_unwind().await
            }
        };
        let mut response = handled.unwrap_or_else(|_| {
            ApiError::internal(format!("the handler of the request {id} panicked")).into_response()
        });
        response.headers_mut().insert(REQUEST_ID, id.to_header());
        let counted_as = response.extensions().get::<agent::CountedAs>();
        let status = counted_as.map_or(response.status(), |counted_as| counted_as.0);
        self.worker
            .context
            .stats
            .count_request(target.label(), status);
        if self.activity.is_draining.load(Relaxed) {
            response
                .headers_mut()
                .insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }

    /// The handlers that wait are boxed, or hyper would copy their large futures for every request, polls too.
    async fn dispatch(
        &self,
        route: Route,
        request: &mut Parts,
        body: &mut Incoming,
        id: RequestId,
    ) -> Response {
        let context = &self.worker.context;
        let mut response = match route {
            Route::Site(_) => site::handle(context, request),
            Route::SitePost => {
                pin_in_place(|| site::handle_post(context, self.peer, id, request, &mut *body))
                    .await
            }
            Route::Agent(endpoint) => {
                pin_in_place(|| agent::handle(context, endpoint, id, request, &mut *body)).await
            }
            Route::Snippet => site::snippet(request),
            Route::Status(route) => {
                let result = self.status(route, &request.method);
                result.unwrap_or_else(ApiError::into_response)
            }
            Route::NotFound => ApiError::not_found("there is no such route").into_response(),
        };
        drain_body(body, request.version, &mut response).await;
        response
    }

    async fn pass_to_control_plane(
        &self,
        request: Parts,
        body: Incoming,
        id: RequestId,
    ) -> Response {
        let response = self.worker.control.spawn(request, body, id).await;
        let status = response.status();
        let reason = match status {
            StatusCode::UNAUTHORIZED => {
                "it has no valid admin token, metrics token or workspace key"
            }
            StatusCode::PAYLOAD_TOO_LARGE => "an admin request is past a size limit or a quota",
            StatusCode::SERVICE_UNAVAILABLE => {
                "an admin request found its share full, or PostgreSQL busy"
            }
            _ => return response,
        };
        let rejections = &self.worker.context.stats.rejections;
        rejections.log(id, None, status, &reason);
        response
    }

    fn status(&self, route: StatusRoute, method: &Method) -> Result<Response, ApiError> {
        require_get(method)?;
        let admin = &self.worker.control.admin;
        let document = match route {
            StatusRoute::Health => json!({"status": "ok"}),
            StatusRoute::OAuthClient => admin.registries.token_store.client_document(None),
            StatusRoute::Readiness => {
                if self.worker.control.stopping.is_cancelled() {
                    return Err(ApiError::unavailable("toolgate is stopping"));
                }
                // A replica without PostgreSQL still serves, so it stays ready until its spool is full.
                self.worker
                    .context
                    .recorder
                    .admit(WorkspaceId::ANONYMOUS)
                    .map_err(ApiError::unavailable)?;
                let is_failing = admin.writer.health.is_failing.load(Relaxed);
                let database = if is_failing { "unreachable" } else { "ok" };
                json!({"status": "ready", "database": database})
            }
        };
        Ok(json_response(StatusCode::OK, &document))
    }
}
