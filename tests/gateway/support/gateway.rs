//! A toolgate process. Unless a test kills it, it must stop cleanly and log no panic.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::admin_schema::assert_documented;
use super::{Agent, Database, Upstream, Value, client, eventually, json, read, source, with};

pub const TOKEN: &str = "the-operators-token";

/// The binary, with none of the caller's own settings.
pub fn command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_toolgate"));
    let settings = std::env::vars()
        .map(|(name, _)| name)
        .filter(|name| name.starts_with("TOOLGATE_") || name == "DATABASE_URL");
    for name in settings
        .filter(|name| !["TOOLGATE_CACHE_DIR", "TOOLGATE_POSTGRES_BIN"].contains(&name.as_str()))
    {
        command.env_remove(name);
    }
    command
        .env("TOOLGATE_ADMIN_TOKEN", TOKEN)
        .env("TOOLGATE_NO_LOCAL_MODEL", "true")
        .env("TOOLGATE_SECRET_KEY", "A".repeat(43) + "=")
        .stdin(Stdio::null());
    command
}

#[derive(Clone)]
pub struct Setup {
    /// An empty URL selects the embedded server.
    pub database: Database,
    pub folder: Arc<TempDir>,
    pub arguments: Vec<String>,
    pub variables: Vec<(&'static str, String)>,
}

impl Setup {
    /// Upstreams on 127.0.0.1 are allowed, and those on the rest of loopback are not.
    pub fn on(database: &Database) -> Self {
        let arguments = ["serve", "--workers", "2", "--allow-egress", "127.0.0.1"]
            .map(str::to_owned)
            .to_vec();
        let variables = vec![("TOOLGATE_LISTEN", "127.0.0.1:0".to_owned())];
        Self {
            database: database.clone(),
            folder: Arc::new(tempfile::tempdir().unwrap()),
            arguments,
            variables,
        }
    }

    pub async fn new() -> Self {
        Self::on(&Database::fresh().await)
    }

    pub fn embedded() -> Self {
        Self::on(&Database { url: String::new() })
    }

    pub fn flags(mut self, flags: &[&str]) -> Self {
        self.arguments
            .extend(flags.iter().map(|flag| (*flag).to_owned()));
        self
    }

    pub fn variable(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((name, value.to_string()));
        self
    }

    pub fn command(&self) -> Command {
        let mut command = command();
        command
            .args(&self.arguments)
            .arg("--data-dir")
            .arg(self.folder.path());
        command
            .env("DATABASE_URL", &self.database.url)
            .envs(self.variables.clone());
        command
    }

    /// What it prints when it refuses to start.
    pub fn startup_error(&self) -> String {
        let output = self.command().output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    }

    pub async fn start(self) -> Gateway {
        let command = self.command();
        self.start_as(command).await
    }

    pub async fn start_as(self, mut command: Command) -> Gateway {
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let output = Arc::new(Mutex::new(String::new()));
        let pipes: [Box<dyn std::io::Read + Send>; 2] = [
            Box::new(child.stdout.take().unwrap()),
            Box::new(child.stderr.take().unwrap()),
        ];
        for pipe in pipes {
            let output = Arc::clone(&output);
            std::thread::spawn(move || {
                BufReader::new(pipe)
                    .lines()
                    .map_while(Result::ok)
                    .for_each(|line| output.lock().unwrap().push_str(&(line + "\n")))
            });
        }
        let mut gateway = Gateway {
            setup: self,
            child,
            output,
            url: String::new(),
            client: client(),
        };
        eventually("toolgate listens", async || {
            assert!(
                gateway.child.try_wait().unwrap().is_none(),
                "toolgate ended"
            );
            !gateway.addresses().is_empty()
        })
        .await;
        gateway.url = format!("http://{}", gateway.addresses()[0]);
        gateway
    }
}

pub struct Gateway {
    pub setup: Setup,
    pub url: String,
    pub client: reqwest::Client,
    child: Child,
    output: Arc<Mutex<String>>,
}

impl Gateway {
    pub async fn start() -> Self {
        Setup::new().await.start().await
    }

    /// All that it has printed and logged.
    pub fn output(&self) -> String {
        self.output.lock().unwrap().clone()
    }

    pub fn addresses(&self) -> Vec<String> {
        let output = self.output();
        let events = output
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        events
            .filter(|event| event["message"] == "listening")
            .map(|event| event["address"].as_str().unwrap().to_owned())
            .collect()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    pub fn kill_9(mut self) -> Setup {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        self.setup.clone()
    }

    pub fn stop(self) -> Setup {
        self.setup.clone()
    }

    pub async fn get(&self, path: &str) -> reqwest::Response {
        self.client
            .get(format!("{}{path}", self.url))
            .send()
            .await
            .unwrap()
    }

    /// `request` is a method, a space, and a path under `/admin/v1/`.
    pub async fn request_as(&self, token: &str, request: &str, body: Value) -> (u16, Value) {
        let (method, path) = request.split_once(' ').unwrap();
        let request = self.client.request(
            method.parse().unwrap(),
            format!("{}/admin/v1/{path}", self.url),
        );
        let response = request.bearer_auth(token).json(&body).send().await.unwrap();
        let (status, body) = read(response).await;
        assert_documented(method, path, status, &body);
        (status, body)
    }

    pub async fn request(&self, request: &str, body: Value) -> (u16, Value) {
        self.request_as(TOKEN, request, body).await
    }

    pub async fn admin(&self, request: &str, body: Value) -> Value {
        let (status, response) = self.request(request, body).await;
        assert_eq!(status, 200, "{request}: {response}");
        response
    }

    /// The body of an error that must have this status.
    pub async fn admin_error(&self, status: u16, request: &str, body: Value) -> String {
        let (got, response) = self.request(request, body).await;
        assert_eq!(got, status, "{request}: {response}");
        response.to_string()
    }

    /// Waits until exactly this many calls are in flight.
    pub async fn wait_for_calls_in_flight(&self, calls: usize) {
        let line = format!("\ntoolgate_tool_calls_in_flight {calls}\n");
        eventually("the calls are in flight", async || {
            self.metrics().await.contains(&line)
        })
        .await;
    }

    /// Waits for a pending approval in the workspace `acme`, and returns its id.
    pub async fn pending_approval(&self) -> String {
        let pending = async || self.items("approvals?status=pending").await;
        eventually("a call waits for approval", async || {
            !pending().await.is_empty()
        })
        .await;
        super::text(&pending().await[0]["id"]).to_owned()
    }

    pub async fn approve(&self, id: &str) {
        self.admin(
            &format!("POST workspaces/acme/approvals/{id}/approve"),
            Value::Null,
        )
        .await;
    }

    pub async fn show(&self, path: &str) -> Value {
        self.admin(&format!("GET {path}"), Value::Null).await
    }

    /// Runs a command against it, with more variables.
    pub async fn cli_output(
        &self,
        arguments: &[&str],
        variables: &[(&str, &str)],
    ) -> std::process::Output {
        let mut command = tokio::process::Command::from(command());
        command
            .args(arguments)
            .env("TOOLGATE_SERVER", &self.url)
            .envs(variables.iter().copied());
        command.output().await.unwrap()
    }

    /// Runs a command that must succeed, and parses what it prints with `--json`.
    pub async fn cli_json(&self, arguments: &[&str]) -> Value {
        let printed = self.cli(&[arguments, &["--json"]].concat()).await;
        serde_json::from_str(&printed.unwrap()).unwrap()
    }

    /// Runs a command against it. Returns standard output if that succeeds, and standard error if it fails.
    pub async fn cli(&self, arguments: &[&str]) -> Result<String, String> {
        let output = self.cli_output(arguments, &[]).await;
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() {
            Ok(text(output.stdout))
        } else {
            Err(text(output.stderr))
        }
    }

    pub async fn metrics(&self) -> String {
        self.client
            .get(format!("{}/metrics", self.url))
            .bearer_auth(TOKEN)
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap()
    }

    /// Puts an agent in the workspace `acme`.
    pub async fn agent(&self, slug: &str, config: Value) -> Agent {
        Agent::from(
            &self
                .admin(&format!("PUT workspaces/acme/agents/{slug}"), config)
                .await,
        )
    }

    /// The workspace `acme` with `source` as its connection `api`, and the agent `bot`, which has all tools.
    pub async fn connected(&self, source: Value) -> Agent {
        self.admin(
            "PUT workspaces/acme",
            json!({"connections": {"api": source}}),
        )
        .await;
        self.agent(
            "bot",
            json!({"tools": ["*"], "rate_limit": {"per_second": 1_000_000}}),
        )
        .await
    }

    /// As [`Gateway::connected`], with calls that cost a cent, and a balance of `cents`.
    pub async fn priced(&self, upstream: &Upstream, cents: u64) -> Agent {
        let api = with(source(&upstream.url), json!({"cost_cents": 1}));
        let agent = self.connected(api).await;
        self.top_up(cents).await;
        agent
    }

    /// The workspace `acme` with `settings`, and the agent `dba`, which has all of its database.
    pub async fn dba(&self, settings: Value) -> Agent {
        self.admin("PUT workspaces/acme", settings).await;
        self.agent("dba", json!({"workspace_db": {"enabled": true}}))
            .await
    }

    pub async fn builder(&self) -> Agent {
        Agent::from(
            &self
                .admin("POST workspaces/acme/keys", json!({"scope": "builder"}))
                .await,
        )
    }

    /// The first page of a list in the workspace `acme`.
    pub async fn items(&self, path: &str) -> Vec<Value> {
        self.show(&format!("workspaces/acme/{path}")).await["items"]
            .as_array()
            .unwrap()
            .clone()
    }

    pub async fn top_up(&self, cents: u64) {
        self.admin(
            "POST workspaces/acme/credits",
            json!({"amount_cents": cents, "idempotency_key": cents.to_string()}),
        )
        .await;
    }

    pub async fn balance(&self) -> String {
        self.show("workspaces/acme/credits").await["balance_cents"].to_string()
    }

    pub async fn usage(&self, query: &str) -> Vec<Value> {
        self.items(&format!("usage?{query}")).await
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let status = self.child.try_wait().unwrap().is_none().then(|| {
            kill(self.pid(), Signal::SIGTERM).unwrap();
            self.child.wait().unwrap()
        });
        if std::thread::panicking() {
            eprintln!("{}", self.output());
        } else {
            assert!(
                status.is_none_or(|status| status.success()) && !self.output().contains("panicked"),
                "{}",
                self.output()
            );
        }
    }
}
