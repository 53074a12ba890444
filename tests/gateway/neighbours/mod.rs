//! Whatever the workspace `acme` or a stranger does, the workspace `quiet` and the operator are still served.
//!
//! Slow work is made by holding a lock in PostgreSQL, so nothing here is timed. `loadtest/run neighbours` measures it.

mod admin_requests;
mod calls;
mod config_changes;

use sqlx::{AssertSqlSafe, Executor, PgConnection};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::*;

const MB: usize = 1 << 20;

struct Tenant {
    agent: Agent,
    /// Its workspace key.
    key: String,
}

struct Neighbours {
    gateway: Gateway,
    upstream: Upstream,
    noisy: Tenant,
    quiet: Tenant,
}

impl Neighbours {
    /// One worker serves both. The upstream responds to `/items/BYTE-COUNT` with that byte, that many times.
    async fn start(flags: &[&str]) -> Self {
        let upstream = Upstream::start(|request| {
            let id = request.uri().path().trim_start_matches("/items/");
            let (byte, count) = id.split_once('-').unwrap_or(("49", "1"));
            let body = vec![byte.parse::<u8>().unwrap(); count.parse().unwrap()];
            respond(200, &[("content-type", "text/plain")], body)
        })
        .await;
        let gateway = with_one_worker(Setup::new().await)
            .flags(flags)
            .start()
            .await;
        let create = async |slug: &str| {
            let agent = json!({
                "tools": ["*"],
                "workspace_db": {"enabled": true},
                "max_result_kb": 16_384,
                "rate_limit": {"per_second": 1_000_000},
            });
            let workspace = json!({
                "features": ["prospector"],
                "connections": {"api": source(&upstream.url)},
                "lead_lists": {"people": {"key_field": "id"}},
                "agents": {"bot": agent},
            });
            let created = gateway
                .admin(&format!("PUT workspaces/{slug}"), workspace)
                .await;
            let key = gateway
                .admin(
                    &format!("POST workspaces/{slug}/keys"),
                    json!({"scope": "workspace"}),
                )
                .await;
            Tenant {
                agent: Agent::from(&created["keys"][0]),
                key: text(&key["key"]).to_owned(),
            }
        };
        let noisy = create("acme").await;
        let quiet = create("quiet").await;
        Self {
            gateway,
            upstream,
            noisy,
            quiet,
        }
    }

    async fn as_noisy(&self, request: &str, body: Value) -> (u16, Value) {
        let request = request.replacen(' ', " workspaces/acme/", 1);
        self.gateway
            .request_as(&self.noisy.key, &request, body)
            .await
    }

    async fn assert_others_are_served(&self) {
        assert!(self.quiet.agent.get_item("1").await.is_success());
        assert!(self.gateway.metrics().await.contains("toolgate_agents"));
        for token in [TOKEN, &self.quiet.key] {
            let patch = json!({"record_payloads": token == TOKEN});
            for (request, body) in [
                ("GET workspaces/quiet", Value::Null),
                ("PATCH workspaces/quiet/agents/bot", patch),
            ] {
                let (status, response) = self.gateway.request_as(token, request, body).await;
                assert_eq!(status, 200, "{request}: {response}");
            }
        }
    }

    /// Sends a request's head, which announces `len` bytes, and nothing more.
    async fn announce(&self, request: &str, header: &str, len: usize) -> TcpStream {
        let mut stream = TcpStream::connect(&self.gateway.addresses()[0])
            .await
            .unwrap();
        let head = format!(
            "{request} HTTP/1.1\r\n{header}\r\nexpect: 100-continue\r\ncontent-length: {len}\r\n\r\n"
        );
        stream.write_all(head.as_bytes()).await.unwrap();
        stream
    }

    /// Runs `statement` in a transaction that lasts until the connection is dropped.
    async fn hold(&self, statement: &str) -> PgConnection {
        let mut db = self.gateway.setup.database.connect().await;
        db.execute(AssertSqlSafe(format!("BEGIN; {statement}")))
            .await
            .unwrap();
        db
    }

    async fn wait_for_blocked_statements(&self, count: usize) {
        let blocked =
            "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        let database = &self.gateway.setup.database;
        eventually("statements wait for the lock", async || {
            database.count(blocked).await == count
        })
        .await;
    }
}
