//! The one router. The data plane is answered on the worker; the control plane is handed to the control runtime.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use http::header::CONNECTION;
use http::request::Parts;
use http::{HeaderValue, Method, Request, StatusCode};
use hyper::body::Incoming;
use serde_json::json;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::Metrics;
use super::watchdog::Activity;
use crate::admin::{self, Admin, Query, takes_file};
use crate::config::{self, WorkspaceId};
use crate::gateway::agent::Endpoint;
use crate::gateway::{self, Route, WorkerContext};
use crate::http::{
    ApiError, FairLimiter, REQUEST_ID, RequestId, Response, Share, bearer, json_response, settle,
    typed_response,
};
use crate::workspace::files::UPLOAD_TIME;

const MAX_CONTROL_REQUESTS: u64 = 256;
/// Past every wait inside an admin request, unless PostgreSQL has frozen in the middle of a statement.
const CONTROL_DEADLINE: Duration = Duration::from_secs(600);

/// Which planes a listener serves. Both always answer the health checks.
#[derive(Clone, Copy)]
pub struct ListenerRoles {
    pub public: bool,
    pub admin: bool,
}

pub struct ControlPlane {
    pub admin: Arc<Admin>,
    pub metrics: Metrics,
    pub stopping: CancellationToken,
    runtime: Handle,
    requests: FairLimiter,
}

impl ControlPlane {
    /// To be called on the control runtime.
    pub fn new(admin: Arc<Admin>, metrics: Metrics, stopping: CancellationToken) -> Self {
        Self {
            admin,
            metrics,
            stopping,
            runtime: Handle::current(),
            requests: FairLimiter::new(MAX_CONTROL_REQUESTS, Share::All),
        }
    }

    async fn answer(&self, request: Parts, body: &mut Incoming) -> Result<Response, ApiError> {
        let _permit = self
            .requests
            .try_acquire(WorkspaceId::OPERATOR)
            .ok_or_else(|| ApiError::unavailable("too many admin requests are in flight"))?;
        match request.uri.path() {
            "/metrics" => {
                let is_scraper =
                    bearer(&request.headers).is_some_and(|token| self.metrics.accepts(token));
                if !is_scraper {
                    self.admin
                        .authenticate(&request.headers)
                        .await?
                        .must_be_operator("read metrics")?;
                }
                require_get(&request.method)?;
                let content_type = HeaderValue::from_static(
                    "application/openmetrics-text; version=1.0.0; charset=utf-8",
                );
                Ok(typed_response(
                    StatusCode::OK,
                    content_type,
                    self.metrics.render().into_bytes(),
                ))
            }
            "/openapi.json" => require_get(&request.method)
                .map(|()| json_response(StatusCode::OK, admin::openapi())),
            "/config.schema.json" => require_get(&request.method)
                .map(|()| json_response(StatusCode::OK, config::schema())),
            "/oauth/callback" if request.method == Method::GET => Ok(self
                .admin
                .oauth_callback(&Query::parse(request.uri.query()))
                .await),
            "/oauth/callback" => Err(ApiError::method_not_allowed("GET")),
            path if let Some(id) = path.strip_prefix("/files/") => {
                require_get(&request.method)?;
                let query = Query::parse(request.uri.query());
                self.admin
                    .workspace_services
                    .files
                    .follow_link(id, query.text("expires"), query.text("signature"))
                    .await
            }
            path if is_dashboard(path) => self.admin.serve_dashboard(request, body).await,
            _ => self.admin.serve(request, body).await,
        }
    }
}

/// One connection's.
pub struct Router {
    gateway: Arc<WorkerContext>,
    control: Arc<ControlPlane>,
    roles: ListenerRoles,
    pub activity: Arc<Activity>,
}

impl Router {
    pub fn new(
        gateway: Arc<WorkerContext>,
        control: Arc<ControlPlane>,
        roles: ListenerRoles,
    ) -> Self {
        Self {
            gateway,
            control,
            roles,
            activity: Arc::default(),
        }
    }

    /// A panic costs this request alone.
    pub async fn answer(&self, request: Request<Incoming>) -> Result<Response, Infallible> {
        let _busy = self.activity.busy();
        let id = RequestId::random();
        let routed = AssertUnwindSafe(self.route(request, id))
            .catch_unwind()
            .await;
        let (route, mut response) = routed.unwrap_or_else(|_| {
            let error = ApiError::internal(format!("the handler of the request {id} panicked"));
            (Route::Other, error.into_response())
        });
        response.headers_mut().insert(REQUEST_ID, id.to_header());
        self.gateway.stats.count_request(route, response.status());
        if self.activity.is_draining.load(Relaxed) {
            response
                .headers_mut()
                .insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }

    async fn route(&self, request: Request<Incoming>, id: RequestId) -> (Route, Response) {
        let (mut request, mut body) = request.into_parts();
        let ListenerRoles { public, admin } = self.roles;
        let (path, version) = (request.uri.path(), request.version);
        let (route, outcome) = match path {
            _ if public && path.starts_with(gateway::site::PREFIX) => {
                let route = if path.ends_with(".js") {
                    Route::Script
                } else {
                    Route::SiteConfig
                };
                (route, Ok(gateway::site::site(&self.gateway, &mut request)))
            }
            _ if public && let Some(endpoint) = Endpoint::at(path) => (
                Route::Agent,
                Ok(
                    gateway::agent::endpoint(&self.gateway, endpoint, id, &mut request, &mut body)
                        .await,
                ),
            ),
            "/snippet.js" if public => (Route::Script, Ok(gateway::site::snippet(&mut request))),
            "/healthz" => (
                Route::Other,
                require_get(&request.method)
                    .map(|()| json_response(StatusCode::OK, &json!({"status": "ok"}))),
            ),
            "/readyz" => (
                Route::Other,
                require_get(&request.method).and_then(|()| self.readiness()),
            ),
            "/oauth/client.json" if public => {
                let document = || {
                    json_response(
                        StatusCode::OK,
                        &self.control.admin.parts.token_store.client_document(),
                    )
                };
                (
                    Route::Other,
                    require_get(&request.method).map(|()| document()),
                )
            }
            "/openapi.json" | "/config.schema.json" if admin => {
                return (Route::Admin, self.spawn_on_control(request, body, id).await);
            }
            "/oauth/callback" if public => {
                return (Route::Admin, self.spawn_on_control(request, body, id).await);
            }
            _ if public && path.starts_with("/files/") => {
                return (Route::Other, self.spawn_on_control(request, body, id).await);
            }
            _ if admin
                && (path == "/metrics" || path.starts_with("/admin/") || is_dashboard(path)) =>
            {
                return (Route::Admin, self.spawn_on_control(request, body, id).await);
            }
            _ => (
                Route::Other,
                Err(ApiError::not_found("there is no such route")),
            ),
        };
        let mut response = outcome.unwrap_or_else(ApiError::into_response);
        settle(&mut body, version, &mut response).await;
        (route, response)
    }

    /// A replica without PostgreSQL still serves, so it stays ready until its spool is full.
    fn readiness(&self) -> Result<Response, ApiError> {
        if self.control.stopping.is_cancelled() {
            return Err(ApiError::unavailable("toolgate is stopping"));
        }
        self.gateway
            .recorder
            .admit()
            .map_err(ApiError::unavailable)?;
        let database = if self.control.admin.writer.health.is_failing.load(Relaxed) {
            "unreachable"
        } else {
            "ok"
        };
        Ok(json_response(
            StatusCode::OK,
            &json!({"status": "ready", "database": database}),
        ))
    }

    /// The work goes on if the client hangs up, so that no write is abandoned half way.
    fn spawn_on_control(
        &self,
        request: Parts,
        mut body: Incoming,
        id: RequestId,
    ) -> impl Future<Output = Response> + use<> {
        let (control, version) = (Arc::clone(&self.control), request.version);
        let deadline = if takes_file(&request.method, request.uri.path()) {
            UPLOAD_TIME
        } else {
            CONTROL_DEADLINE
        };
        let task = self.control.runtime.spawn(async move {
            let late = |_| {
                ApiError::unavailable(format!(
                    "the request took more than {} minutes",
                    deadline.as_secs() / 60
                ))
            };
            let answer = tokio::time::timeout(
                deadline,
                Box::pin(id.scope(control.answer(request, &mut body))),
            )
            .await;
            let mut response = answer
                .map_err(late)
                .flatten()
                .unwrap_or_else(ApiError::into_response);
            settle(body, version, &mut response).await;
            response
        });
        task.map(|joined| joined.unwrap_or_else(|error| ApiError::internal(error).into_response()))
    }
}

fn is_dashboard(path: &str) -> bool {
    path == "/dashboard" || path.starts_with("/dashboard/")
}

fn require_get(method: &Method) -> Result<(), ApiError> {
    if method == Method::GET || method == Method::HEAD {
        Ok(())
    } else {
        Err(ApiError::method_not_allowed("GET, HEAD"))
    }
}
