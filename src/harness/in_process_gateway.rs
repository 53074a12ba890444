//! The real gateway in this process, called without a client socket, to count allocations and measure thread scaling.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::header::{AUTHORIZATION, ETAG, IF_NONE_MATCH};
use http::request::Parts;
use http::{Method, Request, StatusCode};
use http_body_util::Full;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use super::bench::{CALL, site, spec};
use crate::admin::Caller;
use crate::app::{App, Settings};
use crate::gateway::agent::{self, Endpoint};
use crate::gateway::{self, WorkerContext};
use crate::http::Response;

pub const WORKERS: usize = 2;
/// How many tools each of the test agents has.
pub const LISTS: [usize; 3] = [5, 50, 500];
const LIST: &str = r#"{"jsonrpc":"2.0","id":7,"method":"tools/list"}"#;

pub struct InProcessGateway {
    workers: Vec<Arc<WorkerContext>>,
    site_url: String,
    /// One agent for each of [`LISTS`], and then an agent whose workspace has no credits.
    agents: Vec<TestAgent>,
    app: Option<App>,
    control: Runtime,
}

struct TestAgent {
    mcp_url: String,
    authorization: String,
}

/// A request that is built in advance, so that building it is not measured.
pub struct PreparedRequest {
    head: Parts,
    body: Full<Bytes>,
}

/// Stands in for a worker thread.
pub struct TestWorker {
    context: Arc<WorkerContext>,
    runtime: Runtime,
}

impl InProcessGateway {
    pub fn start(data_dir: &Path, database_url: Option<String>) -> Self {
        let control = Runtime::new().unwrap();
        let upstream = serve_upstream();
        let settings = settings(data_dir, database_url, &upstream);
        let app = control.block_on(App::start(settings)).unwrap();
        let admin = |method, path: &str, body| {
            control
                .block_on(
                    app.control
                        .admin
                        .call_internal(&Caller::Operator, method, path, body),
                )
                .unwrap()
        };
        create_workspaces(&admin, &upstream);
        let mut agents = Vec::from(LISTS.map(|tools| create_agent(&admin, "rich", tools)));
        agents.push(create_agent(&admin, "poor", 50));
        let site_url = create_site(&admin);
        Self {
            workers: app.worker_contexts(),
            site_url,
            agents,
            app: Some(app),
            control,
        }
    }

    pub fn worker(&self, worker: usize) -> TestWorker {
        TestWorker {
            context: Arc::clone(&self.workers[worker % WORKERS]),
            runtime: Builder::new_current_thread().enable_all().build().unwrap(),
        }
    }

    /// Makes polls of the site's config. With `is_fresh`, they carry the current ETag and get a 304.
    pub fn poll(&self, is_fresh: bool) -> impl Fn() -> PreparedRequest + Sync + use<> {
        let url = self.site_url.clone();
        let (mut head, ()) = Request::get(&url).body(()).unwrap().into_parts();
        let response = gateway::site::handle(&self.workers[0], &mut head);
        let etag = if is_fresh {
            response.headers()[ETAG].to_str().unwrap().to_owned()
        } else {
            "\"old\"".to_owned()
        };
        move || {
            let request = Request::get(&url).header(IF_NONE_MATCH, &etag);
            let (head, body) = request.body(Full::default()).unwrap().into_parts();
            PreparedRequest { head, body }
        }
    }

    pub fn list(&self, tools: usize) -> PreparedRequest {
        let agent = LISTS.iter().position(|len| *len == tools).unwrap();
        self.post(agent, LIST)
    }

    /// An unpaid call comes from the workspace with no credits. It never reaches the upstream, but gets a usage row.
    pub fn call(&self, is_paid: bool) -> PreparedRequest {
        let agent = if is_paid { 0 } else { LISTS.len() };
        self.post(agent, CALL)
    }

    fn post(&self, agent: usize, body: &'static str) -> PreparedRequest {
        let agent = &self.agents[agent];
        let request = Request::post(&agent.mcp_url).header(AUTHORIZATION, &agent.authorization);
        let (head, body) = request.body(body.into()).unwrap().into_parts();
        PreparedRequest { head, body }
    }
}

impl Drop for InProcessGateway {
    fn drop(&mut self) {
        let app = self.app.take().unwrap();
        self.control.block_on(app.shut_down()).unwrap();
    }
}

impl TestWorker {
    pub fn handle(&self, prepared: &mut PreparedRequest) -> Response {
        let PreparedRequest {
            head: request,
            body,
        } = prepared;
        match Endpoint::parse(request.uri.path()) {
            Some(target) => self.runtime.block_on(agent::handle(
                &self.context,
                target,
                crate::http::RequestId::random(),
                request,
                body,
            )),
            None => gateway::site::handle(&self.context, request),
        }
    }

    pub fn read(&self, mut request: PreparedRequest) -> (StatusCode, String) {
        let (head, mut body) = self.handle(&mut request).into_parts();
        let body = body.copy_to_bytes(body.remaining());
        (head.status, String::from_utf8_lossy(&body).into())
    }
}

fn settings(data_dir: &Path, database_url: Option<String>, upstream: &str) -> Settings {
    Settings {
        listen: ([127, 0, 0, 1], 0).into(),
        admin_listen: None,
        public_url: None,
        data_dir: data_dir.into(),
        database_url,
        admin_token: None,
        metrics_token: None,
        secret_key: None,
        workers: WORKERS,
        allow_egress: vec![upstream.parse().unwrap()],
        egress_proxy: None,
        upstream_ca: None,
        otlp_endpoint: None,
        allow_origins: Vec::new(),
        trusted_proxies: Vec::new(),
        tls: None,
        files_url: None,
        embeddings: None,
        embeddings_key: None,
        model_dir: None,
        has_local_model: false,
        usage_retention_days: None,
        spool_limit: 1 << 30,
        max_request_len: 1 << 20,
        max_calls: 100,
        max_buffered: 1 << 30,
        drain: Duration::ZERO,
    }
}

/// Calls the admin API with a method, a path and a body.
type AdminCall<'a> = &'a dyn Fn(Method, &str, Value) -> Value;

fn unlimited_rate() -> Value {
    json!({"per_second": 1_000_000_000, "burst": 1_000_000_000})
}

/// Creates a priced data API, and two workspaces that use it. Only `rich` has credits.
fn create_workspaces(admin: AdminCall<'_>, upstream: &str) {
    let data_api = json!({
        "openapi": {"text": spec(1_000)},
        "base_url": format!("http://{upstream}"),
        "cost_cents": 0.01,
    });
    admin(Method::PUT, "data-apis/x", data_api);
    for workspace in ["workspaces/rich", "workspaces/poor"] {
        admin(Method::PUT, workspace, json!({"data_apis": ["x"]}));
    }
    let credits = json!({"amount_cents": 1_000_000, "idempotency_key": "a"});
    admin(Method::POST, "workspaces/rich/credits", credits);
}

fn create_agent(admin: AdminCall<'_>, workspace: &str, tools: usize) -> TestAgent {
    // Every other tool, so that no two are neighbours in memory.
    let names = Value::from_iter((0..tools).map(|index| format!("data_x_op{}", index * 2)));
    let path = format!("workspaces/{workspace}/agents/a{tools}");
    let config = json!({"tools": names, "rate_limit": unlimited_rate()});
    let agent = admin(Method::PUT, &path, config);
    TestAgent {
        mcp_url: agent["mcp_url"].as_str().unwrap().into(),
        authorization: format!("Bearer {}", agent["key"].as_str().unwrap()),
    }
}

/// Returns the config URL for one of the site's pages.
fn create_site(admin: AdminCall<'_>) -> String {
    let config = json!({"tools": site(10)["tools"], "rate_limit": unlimited_rate()});
    let site = admin(Method::PUT, "workspaces/rich/sites/shop", config);
    let public_id = site["public_id"].as_str().unwrap();
    format!("/api/sites/{public_id}/config?path=%2Fs0%2Fmug")
}

/// Starts a mock upstream that serves one connection at a time, and returns its address.
fn serve_upstream() -> String {
    const RESPONSE: &[u8] =
        b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}";
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            while let Ok(1..) = stream.read(&mut [0; 4_096]) {
                let _ = stream.write_all(RESPONSE);
            }
        }
    });
    address
}
