//! The real gateway in this process, asked with no client socket: for counting allocations, and for scaling by threads.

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
use crate::gateway::agent::{Endpoint, endpoint};
use crate::gateway::{self, WorkerContext};
use crate::http::Response;

pub const WORKERS: usize = 2;
/// The agents' numbers of tools.
pub const LISTS: [usize; 3] = [5, 50, 500];
const LIST: &str = r#"{"jsonrpc":"2.0","id":7,"method":"tools/list"}"#;

pub struct InProcessGateway {
    gateways: Vec<Arc<WorkerContext>>,
    site: String,
    /// A URL and a key for each of [`LISTS`], and then those of an agent whose workspace has no credits.
    agents: Vec<(String, String)>,
    app: Option<App>,
    control: Runtime,
}

/// A request that is ready to be answered, so that making it is not measured.
pub struct PreparedRequest(Parts, Full<Bytes>);

/// Stands in for a worker.
pub struct TestWorker(Arc<WorkerContext>, Runtime);

impl InProcessGateway {
    pub fn start(data_dir: &Path, database_url: Option<String>) -> Self {
        let (control, upstream) = (Runtime::new().unwrap(), serve_upstream());
        let settings = Settings {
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
            tls: None,
            files_url: None,
            embeddings: None,
            embeddings_key: None,
            usage_retention_days: None,
            spool_limit: 1 << 30,
            max_request_len: 1 << 20,
            max_calls: 100,
            max_buffered: 1 << 30,
            drain: Duration::ZERO,
        };
        let app = control.block_on(App::start(settings)).unwrap();
        let ask = |method, path: &str, body| {
            control
                .block_on(app.control.admin.ask(&Caller::Operator, method, path, body))
                .unwrap()
        };
        let unlimited = json!({"per_second": 1_000_000_000, "burst": 1_000_000_000});
        ask(
            Method::PUT,
            "data-apis/x",
            json!({"openapi": {"text": spec(1_000)}, "base_url": format!("http://{upstream}"), "cost_cents": 0.01}),
        );
        for workspace in ["workspaces/rich", "workspaces/poor"] {
            ask(Method::PUT, workspace, json!({"data_apis": ["x"]}));
        }
        ask(
            Method::POST,
            "workspaces/rich/credits",
            json!({"amount_cents": 1_000_000, "idempotency_key": "a"}),
        );
        let agents = LISTS
            .map(|tools| ("rich", tools))
            .into_iter()
            .chain([("poor", 50)])
            .map(|(workspace, tools)| {
                // Every other tool, so that no two are neighbours in memory.
                let table =
                    Value::from_iter((0..tools).map(|index| format!("data_x_op{}", index * 2)));
                let made = ask(
                    Method::PUT,
                    &format!("workspaces/{workspace}/agents/a{tools}"),
                    json!({"tools": table, "rate_limit": unlimited}),
                );
                (
                    made["mcp_url"].as_str().unwrap().into(),
                    format!("Bearer {}", made["key"].as_str().unwrap()),
                )
            });
        let agents = agents.collect();
        let site = ask(
            Method::PUT,
            "workspaces/rich/sites/shop",
            json!({"tools": site(10)["tools"], "rate_limit": unlimited}),
        );
        let site = format!(
            "/api/sites/{}/config?path=%2Fs0%2Fmug",
            site["public_id"].as_str().unwrap()
        );
        Self {
            gateways: app.gateways(),
            site,
            agents,
            app: Some(app),
            control,
        }
    }

    pub fn seat(&self, worker: usize) -> TestWorker {
        TestWorker(
            Arc::clone(&self.gateways[worker % WORKERS]),
            Builder::new_current_thread().enable_all().build().unwrap(),
        )
    }

    /// With `is_fresh`, it is answered 304.
    pub fn poll(&self, is_fresh: bool) -> impl Fn() -> PreparedRequest + Sync + use<> {
        let (url, bare) = (
            self.site.clone(),
            Request::get(&self.site).body(()).unwrap(),
        );
        let answer = gateway::site::site(&self.gateways[0], &mut bare.into_parts().0);
        let etag = if is_fresh {
            answer.headers()[ETAG].to_str().unwrap()
        } else {
            "\"old\""
        }
        .to_owned();
        move || {
            PreparedRequest(
                Request::get(&url)
                    .header(IF_NONE_MATCH, &etag)
                    .body(())
                    .unwrap()
                    .into_parts()
                    .0,
                Full::default(),
            )
        }
    }

    pub fn list(&self, tools: usize) -> PreparedRequest {
        self.post(LISTS.iter().position(|len| *len == tools).unwrap(), LIST)
    }

    /// One that is not paid for goes through all but the upstream, and has its usage row too.
    pub fn call(&self, is_paid: bool) -> PreparedRequest {
        self.post(if is_paid { 0 } else { LISTS.len() }, CALL)
    }

    fn post(&self, agent: usize, body: &'static str) -> PreparedRequest {
        let (url, key) = &self.agents[agent];
        let (head, body) = Request::post(url)
            .header(AUTHORIZATION, key)
            .body(body.into())
            .unwrap()
            .into_parts();
        PreparedRequest(head, body)
    }
}

impl Drop for InProcessGateway {
    fn drop(&mut self) {
        self.control
            .block_on(self.app.take().unwrap().shut_down())
            .unwrap();
    }
}

impl TestWorker {
    pub fn answer(&self, PreparedRequest(request, body): &mut PreparedRequest) -> Response {
        match Endpoint::at(request.uri.path()) {
            Some(target) => self.1.block_on(endpoint(
                &self.0,
                target,
                crate::http::RequestId::random(),
                request,
                body,
            )),
            None => gateway::site::site(&self.0, request),
        }
    }

    pub fn read(&self, mut asked: PreparedRequest) -> (StatusCode, String) {
        let (head, mut body) = self.answer(&mut asked).into_parts();
        (
            head.status,
            String::from_utf8_lossy(&body.copy_to_bytes(body.remaining())).into(),
        )
    }
}

/// Answers one connection at a time, and gives its address.
fn serve_upstream() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            while let Ok(1..) = stream.read(&mut [0; 4_096]) {
                drop(
                    stream
                        .write_all(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}"),
                );
            }
        }
    });
    address
}
