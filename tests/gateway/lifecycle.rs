//! Starting, refusing to start, and stopping; and the embedded PostgreSQL.

use std::os::unix::process::CommandExt;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, User, geteuid};

use crate::support::*;

fn embedded_pid(setup: &Setup) -> Option<Pid> {
    let file = std::fs::read_to_string(setup.folder.path().join("postgres/postmaster.pid")).ok()?;
    Some(Pid::from_raw(file.lines().next()?.parse().ok()?))
}

#[tokio::test]
async fn sigterm_finishes_calls_in_flight_and_stores_their_rows() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    let (outcome, ()) = tokio::join!(agent.get_item("held"), async {
        upstream.wait_for_requests(1).await;
        kill(gateway.pid(), Signal::SIGTERM).unwrap();
        eventually("it stops accepting", async || {
            tokio::net::TcpStream::connect(&gateway.addresses()[0])
                .await
                .is_err()
        })
        .await;
        upstream.release();
    });
    assert!(outcome.is_success());
    let database = gateway.stop().database;
    assert_eq!(
        database.count("usage_logs WHERE status = 'success'").await,
        1
    );
}

#[tokio::test]
async fn sigterm_lets_sql_finish_on_a_connection_that_an_idle_worker_opened() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({})).await;
    agent.sql("SELECT 1").await.assert_success();
    // A new client's connection goes to the other worker, and its call takes the pooled database connection.
    let second = Agent::from(&json!({"id": agent.id, "mcp_url": agent.url, "key": agent.key}));
    let is_running =
        "pg_stat_activity WHERE wait_event = 'PgSleep' AND query LIKE '%past_sigterm%'";
    let stop = async {
        eventually("it runs", async || {
            gateway.setup.database.count(is_running).await == 1
        })
        .await;
        kill(gateway.pid(), Signal::SIGTERM).unwrap();
    };
    let (outcome, ()) = tokio::join!(second.sql("SELECT pg_sleep(3) AS past_sigterm"), stop);
    assert!(outcome.is_success(), "{outcome:?}");
}

#[test]
fn the_drain_outlasts_any_call_and_the_deployment_files_outlast_the_drain() {
    let seconds_after = |text: &str, key: &str| -> u32 {
        let (_, rest) = text.split_once(key).unwrap();
        let mut numbers = rest.split(|letter: char| !letter.is_ascii_digit());
        let digits = numbers.find(|digits| !digits.is_empty()).unwrap();
        digits.parse().unwrap()
    };
    let help =
        String::from_utf8(command().args(["serve", "--help"]).output().unwrap().stdout).unwrap();
    assert_eq!(seconds_after(&help, "--drain-seconds"), 60);
    let last_flush = 15;
    let systemd_unit = include_str!("../../deploy/toolgate.service");
    assert!(seconds_after(systemd_unit, "TimeoutStopSec") > 60 + last_flush);
    let compose_file = include_str!("../../deploy/compose.yaml");
    assert!(seconds_after(compose_file, "stop_grace_period") > 60 + last_flush);
}

#[tokio::test]
async fn a_call_past_the_drains_deadline_is_cut_off_and_still_a_row() {
    let gateway = Setup::new()
        .await
        .flags(&["--drain-seconds", "0", "--max-calls", "1"])
        .start()
        .await;
    let upstream = Upstream::ok().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    let call = || {
        tokio::spawn(
            agent
                .legacy(
                    "tools/call",
                    json!({"name": "connection_api_get", "arguments": {"id": "held"}}),
                )
                .send(),
        )
    };
    // Each of the two workers takes one call, so one of three is refused.
    let (refused, _, held) = futures_util::future::select_all([call(), call(), call()]).await;
    assert_eq!(refused.unwrap().unwrap().headers()["retry-after"], "1");
    upstream.wait_for_requests(1).await;
    let database = gateway.stop().database;
    let cut_off = futures_util::future::join_all(held)
        .await
        .into_iter()
        .filter(|call| call.as_ref().unwrap().is_err())
        .count();
    assert!(cut_off > 0);
    let cancelled = "usage_logs WHERE metadata ->> 'error_code' = 'CANCELLED'";
    assert_eq!(database.count(cancelled).await, cut_off);
}

#[tokio::test]
async fn the_embedded_server_is_restarted_outlives_no_gateway_and_keeps_its_data() {
    let gateway = Setup::embedded().start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    let first = embedded_pid(&gateway.setup).unwrap();
    kill(first, Signal::SIGINT).unwrap();
    eventually("a new server runs", async || {
        embedded_pid(&gateway.setup).is_some_and(|pid| pid != first)
    })
    .await;

    assert!(agent.get_item("1").await.is_success());
    let setup = gateway.kill_9();
    if cfg!(target_os = "linux") {
        eventually("the server stops with its gateway", async || {
            embedded_pid(&setup).is_none()
        })
        .await;
    }
    let gateway = setup.start().await;
    assert!(agent.at(&gateway).get_item("1").await.is_success());
    assert_eq!(gateway.usage("").await.len(), 2);
    let setup = gateway.stop();
    assert_eq!(embedded_pid(&setup), None);
    // Only root can give the folder away, so other users skip this check.
    let given_to_root =
        std::os::unix::fs::chown(setup.folder.path().join("postgres"), Some(0), None);
    if given_to_root.is_ok() {
        assert!(setup.startup_error().contains("postgres belongs to root"));
    }
}

/// This matters only when the tests run as root. For any other user, every other test shows the same.
#[tokio::test]
async fn the_embedded_server_runs_for_an_ordinary_user() {
    let mut setup = Setup::embedded();
    let mut command = setup.command();
    if geteuid().is_root() {
        Database::fresh().await;
        let nobody = User::from_name("nobody").unwrap().unwrap();
        let binary = setup.folder.path().join("toolgate");
        // `cp` makes the copy. If this process opened the file for writing, a child that another test forks could
        // inherit the descriptor, and executing the file would fail.
        run_successfully(
            std::process::Command::new("cp")
                .arg(command.get_program())
                .arg(&binary),
        );
        std::os::unix::fs::chown(setup.folder.path(), Some(nobody.uid.as_raw()), None).unwrap();
        setup = setup.variable(
            "TOOLGATE_CACHE_DIR",
            std::env::var("TOOLGATE_CACHE_DIR").unwrap_or("/var/cache/toolgate".into()),
        );
        let as_root = setup.command();
        command = std::process::Command::new(binary);
        append_command_line(&mut command, &as_root);
        command.uid(nobody.uid.as_raw()).gid(nobody.gid.as_raw());
    }
    let gateway = setup.start_as(command).await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
}

#[tokio::test]
async fn offline_the_gateway_uses_the_systems_postgres_or_says_how_to_get_one() {
    // The download goes to a proxy that refuses it.
    let proxy = Upstream::start(|_| respond(403, &[], "")).await;
    let cache = tempfile::tempdir().unwrap();
    let offline = || {
        Setup::embedded()
            .variable("TOOLGATE_CACHE_DIR", cache.path().display())
            .variable("HTTPS_PROXY", &proxy.url)
            .variable("NO_PROXY", "")
    };
    let setup = offline();
    std::fs::create_dir(setup.folder.path().join("postgres")).unwrap();
    std::fs::write(setup.folder.path().join("postgres/PG_VERSION"), "99\n").unwrap();
    let error = tokio::task::spawn_blocking(move || setup.startup_error())
        .await
        .unwrap();
    for part in [
        "no PostgreSQL 99",
        "apt-get install postgresql",
        "DATABASE_URL",
    ] {
        assert!(error.contains(part), "{error}");
    }

    // Any installed server will do as the system's: the one that runs the other tests is put on PATH.
    let bin = Database::fresh()
        .await
        .text("SELECT setting FROM pg_config WHERE name = 'BINDIR'")
        .await;
    let gateway = offline().variable("PATH", bin).start().await;
    assert!(gateway.output().contains("using the system's PostgreSQL"));
    gateway.admin("PUT workspaces/acme", json!({})).await;
}

#[tokio::test]
async fn a_startup_error_names_its_cause() {
    let gateway = Gateway::start().await;
    let setup = || Setup::on(&gateway.setup.database);
    let address = &gateway.addresses()[0];
    let closed_port = reserve_closed_port();
    let nowhere = closed_port.local_addr().unwrap();
    for (setup, cause) in [
        (
            setup().variable("TOOLGATE_LISTEN", address),
            format!("cannot listen on {address}: Address already in use"),
        ),
        (
            gateway.setup.clone(),
            "another toolgate is using the data folder".into(),
        ),
        (
            setup().variable("DATABASE_URL", format!("postgres://u:hunter2@{nowhere}/db")),
            format!("cannot reach PostgreSQL at {nowhere}"),
        ),
        (
            setup().variable("TOOLGATE_SECRET_KEY", "short"),
            "32 bytes in base64".into(),
        ),
        (
            setup().variable("TOOLGATE_SECRET_KEY", "E".repeat(43) + "="),
            "the secret key is not the one".into(),
        ),
        (
            setup().flags(&["--tls-cert", "missing.pem", "--tls-key", "missing.pem"]),
            "cannot read PEM from missing.pem".into(),
        ),
    ] {
        let error = setup.startup_error();
        assert!(error.contains(&cause), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn an_admin_listener_takes_the_admin_api_off_the_public_one() {
    let mut gateway = Setup::new()
        .await
        .flags(&[
            "--admin-listen",
            "127.0.0.1:0",
            "--public-url",
            "https://tools.example/",
        ])
        .start()
        .await;
    assert_eq!(gateway.request("GET workspaces", Value::Null).await.0, 404);
    assert_eq!(gateway.get("/metrics").await.status(), 404);
    eventually("both listen", async || gateway.addresses().len() == 2).await;
    gateway.url = format!("http://{}", gateway.addresses()[1]);
    let agent = gateway.connected(source("http://127.0.0.1:9")).await;
    assert!(
        agent
            .url
            .starts_with("https://tools.example/runtime/agents/")
    );
    assert_eq!(gateway.get("/snippet.js").await.status(), 404);
    assert_eq!(gateway.get("/readyz").await.status(), 200);
}

#[tokio::test]
async fn a_silent_http2_client_does_not_hold_up_the_drain() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let setup = Setup::new().await.flags(&["--drain-seconds", "600"]);
    let gateway = setup.start().await;
    let address = &gateway.addresses()[0];
    let mut client = tokio::net::TcpStream::connect(address).await.unwrap();
    let preface_and_settings = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    client.write_all(preface_and_settings).await.unwrap();
    client.read_exact(&mut [0; 9]).await.unwrap();

    nix::sys::signal::kill(gateway.pid(), nix::sys::signal::SIGTERM).unwrap();
    eventually("it has stopped", async || {
        gateway.output().contains("\"stopped\"")
    })
    .await;
}

#[tokio::test]
async fn a_start_reads_each_resource_once_though_postgres_has_no_statistics() {
    const AGENTS: usize = 6_000;
    let gateway = Gateway::start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    gateway.agent("bot", json!({})).await;
    let setup = gateway.stop();
    let copy_agent = format!(
        "ALTER TABLE all_resources SET (autovacuum_enabled = false);
        INSERT INTO resources (id, kind, workspace_id, slug, body, state, revision)
        SELECT gen_random_uuid(), kind, workspace_id, slug || number, body, state, revision
        FROM resources, generate_series(1, {AGENTS}) number WHERE kind = 'agent'"
    );
    setup.database.run(&copy_agent).await;

    let before = resources_read(&setup.database).await;
    let setup = setup.start().await.stop();
    let read = resources_read(&setup.database).await - before;
    assert!((AGENTS..2 * AGENTS).contains(&read), "{read} rows");
}

/// A connection has reported its counts once it has ended.
async fn resources_read(database: &Database) -> usize {
    let others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()";
    eventually("the other connections have ended", async || {
        database.count(others).await == 0
    })
    .await;
    let query = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'all_resources'";
    database.text(query).await.parse().unwrap()
}
