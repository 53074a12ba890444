//! PostgreSQL as hosting services run it: on TLS, shared with others, behind a pooler, and with no superuser.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;
use crate::tls::{Authority, authority, issue, revocation_list};

/// A server with the role `plain`, which owns the database `own`.
async fn shared_server(database_options: &str) -> Server {
    let server = Server::start().await;
    server
        .database
        .run("CREATE ROLE plain LOGIN CREATEDB CREATEROLE PASSWORD 'plain'")
        .await;
    server
        .database
        .run(&format!(
            "CREATE DATABASE own OWNER plain {database_options}"
        ))
        .await;
    server
}

fn address(server: &Server) -> &str {
    server.database.url.split(['@', '/']).nth(3).unwrap()
}

fn own_database(server: &Server, role: &str, query: &str) -> Database {
    let url = format!("postgres://{role}:plain@{}/own?{query}", address(server));
    Database { url }
}

async fn write_server_file(server: &Server, name: &str, text: &str) {
    let copy = format!(
        "COPY (SELECT regexp_split_to_table('{text}', '\n')) TO PROGRAM 'umask 077; cat > {name}'"
    );
    server.database.run(&copy).await;
}

/// From then on, every role but the superuser needs TLS and a client certificate from `authority`.
async fn require_certificates(server: &Server, authority: &Authority) {
    let (certificate, key) = issue(authority);
    let rules = "host all toolgate all scram-sha-256\nhostssl all all all scram-sha-256 clientcert=verify-ca";
    for (name, text) in [
        ("server.crt", &*certificate),
        ("server.key", &key),
        ("ca.crt", &authority.pem()),
        ("pg_hba.conf", rules),
    ] {
        write_server_file(server, name, text).await;
    }
    for statement in [
        "ALTER SYSTEM SET ssl = on",
        "ALTER SYSTEM SET ssl_ca_file = 'ca.crt'",
        "SELECT pg_reload_conf()",
    ] {
        server.database.run(statement).await;
    }
}

#[tokio::test]
async fn tls_settings_mean_what_they_mean_to_libpq_and_renewed_files_need_no_restart() {
    let server = shared_server("").await;
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str| folder.path().join(name).display().to_string();
    let write_files = |authority: &Authority| {
        let (certificate, key) = issue(authority);
        for (name, text) in [
            ("root", authority.pem()),
            ("cert", certificate),
            ("key", key),
        ] {
            std::fs::write(file(name), text).unwrap();
        }
    };
    let setup = |mode: &str, root: &str| {
        let query = format!(
            "sslmode={mode}&sslrootcert={}&sslcert={}&sslkey={}",
            file(root),
            file("cert"),
            file("key")
        );
        Setup::on(&own_database(&server, "plain", &query))
    };
    let old = authority("old");
    require_certificates(&server, &old).await;
    write_files(&old);
    std::fs::write(file("other"), authority("other").pem()).unwrap();

    // The certificate is for `localhost`, and the URL has an address.
    for (mode, root, cause) in [
        ("require", "other", "UnknownIssuer"),
        ("verify-ca", "other", "UnknownIssuer"),
        ("verify-full", "root", "not valid for name"),
    ] {
        let error = setup(mode, root)
            .variable("SSL_CERT_FILE", file("root"))
            .startup_error();
        assert!(error.contains(cause), "{mode}: {error}");
    }
    std::fs::write(file("crl"), revocation_list(&old)).unwrap();
    let with_list = setup("verify-ca", "root").variable("PGSSLCRL", file("crl"));
    let error = with_list.startup_error();
    assert!(error.contains("Revoked"), "{error}");
    let with_no_list = setup("verify-ca", "root").variable("PGSSLCRL", file("root"));
    let error = with_no_list.startup_error();
    assert!(error.contains("has no revocation list"), "{error}");
    let gateway = setup("verify-ca", "root").start().await;
    let agent = gateway.dba(json!({})).await;
    assert_eq!(agent.sql_value("SELECT 1").await, 1);

    let new = authority("new");
    write_files(&new);
    require_certificates(&server, &new).await;
    let terminate =
        "SELECT pg_terminate_backend(pid) FROM pg_stat_ssl WHERE ssl AND pid <> pg_backend_pid()";
    server.database.run(terminate).await;
    eventually("both kinds of connection are opened anew", async || {
        let (status, _) = gateway.request("GET workspaces/acme", Value::Null).await;
        status == 200 && agent.sql("SELECT 1").await.is_success()
    })
    .await;
}

#[tokio::test]
async fn required_channel_binding_holds_for_every_connection_and_fails_closed() {
    let server = shared_server("").await;
    let setup = |query: &str| Setup::on(&own_database(&server, "plain", query));
    let error = setup("channel_binding=require").startup_error();
    assert!(error.contains("the connection has no TLS"), "{error}");
    let error = setup("channel_binding=required").startup_error();
    assert!(error.contains("and not `required`"), "{error}");

    require_certificates(&server, &authority("root")).await;
    let let_in_by = async |method: &str| {
        let rules = format!("host all toolgate all scram-sha-256\nhostssl all all all {method}");
        write_server_file(&server, "pg_hba.conf", &rules).await;
        server
            .database
            .run("SELECT pg_reload_conf(), pg_sleep(0.3)")
            .await;
    };
    for method in ["trust", "password"] {
        let_in_by(method).await;
        let error = setup("sslmode=require&channel_binding=require").startup_error();
        assert!(
            error.contains("does not offer SCRAM with channel binding"),
            "{method}: {error}"
        );
    }
    let_in_by("scram-sha-256").await;
    let error = setup("channel_binding=require&password=wrong").startup_error();
    assert!(error.contains("password authentication failed"), "{error}");
    let gateway = setup("sslmode=allow&channel_binding=require").start().await;
    let agent = gateway.dba(json!({})).await;
    assert_eq!(agent.sql_value("SELECT 1").await, 1);
}

#[tokio::test]
async fn on_a_shared_server_other_roles_keep_their_access_and_workspaces_get_none() {
    let server =
        shared_server("ENCODING 'SQL_ASCII' LOCALE_PROVIDER libc LOCALE 'C' TEMPLATE template0")
            .await;
    server
        .database
        .run("CREATE ROLE analyst LOGIN PASSWORD 'plain'")
        .await;
    let gateway = Setup::on(&own_database(&server, "plain", "")).start().await;
    let agent = gateway.dba(json!({})).await;
    assert_eq!(
        agent
            .sql_value("SELECT has_database_privilege('own', 'CONNECT')")
            .await,
        false
    );
    own_database(&server, "analyst", "")
        .run("CREATE TEMP TABLE t ()")
        .await;
    agent
        .call("agnt_files_list", json!({}))
        .await
        .assert_success();
}

#[tokio::test]
async fn a_new_database_that_cannot_hold_all_text_is_refused() {
    let server =
        shared_server("ENCODING 'LATIN1' LOCALE_PROVIDER libc LOCALE 'C' TEMPLATE template0").await;
    let error = Setup::on(&own_database(&server, "plain", "")).startup_error();
    assert!(error.contains("encoding is LATIN1"), "{error}");
}

#[tokio::test]
async fn a_public_schema_that_cannot_be_guarded_is_reported_with_its_remedy() {
    let server = shared_server("").await;
    let template = Database {
        url: server.database.url.replace("/postgres?", "/template1?"),
    };
    // As PostgreSQL 14 makes it.
    template
        .run("ALTER SCHEMA public OWNER TO toolgate; GRANT CREATE ON SCHEMA public TO PUBLIC")
        .await;
    let gateway = Setup::on(&own_database(&server, "plain", "")).start().await;
    let agent = gateway.dba(json!({})).await;
    let remedy = r#"ALTER SCHEMA public OWNER TO "plain""#;
    assert!(agent.sql("SELECT 1").await.error_contains(remedy));
    template.run(remedy).await;
    eventually("it is made", async || {
        agent.sql("SELECT 1").await.is_success()
    })
    .await;
    agent.migrate("CREATE TABLE t ()").await.assert_success();
}

/// Reads a message's length, and then the rest of it.
async fn read_message(client: &mut (impl AsyncRead + Unpin)) -> std::io::Result<Vec<u8>> {
    let mut body = vec![0; client.read_u32().await? as usize - 4];
    client.read_exact(&mut body).await?;
    Ok(body)
}

async fn write_message(
    server: &mut (impl AsyncWrite + Unpin),
    kind: &[u8],
    body: &[u8],
) -> std::io::Result<()> {
    let len = (body.len() as u32 + 4).to_be_bytes();
    server.write_all(&[kind, &len, body].concat()).await
}

/// Like Supabase, it takes only users that end in `.project`, and no `TO CURRENT_USER`. It answers a hash as a password
/// with `refusal`.
async fn pass_on_as_a_hosted_service(
    mut client: impl AsyncRead + Unpin,
    mut server: impl AsyncWrite + Unpin,
    refusal: &str,
) -> std::io::Result<()> {
    const SUFFIX: &[u8] = b".project\0";
    let mut startup = read_message(&mut client).await?;
    let Some(at) = startup
        .windows(SUFFIX.len())
        .position(|bytes| bytes == SUFFIX)
    else {
        return Ok(());
    };
    startup.drain(at..at + SUFFIX.len() - 1);
    write_message(&mut server, b"", &startup).await?;
    loop {
        let kind = client.read_u8().await?;
        let mut body = read_message(&mut client).await?;
        let text = String::from_utf8_lossy(&body);
        if text.contains("TO CURRENT_USER") {
            return Ok(());
        }
        if text.contains("PASSWORD 'SCRAM-SHA-256") {
            body = format!("DO $$ BEGIN RAISE '{refusal}'; END $$\0").into_bytes();
        }
        write_message(&mut server, &[kind], &body).await?;
    }
}

async fn gateway_on_a_hosted_service(server: &Server, refusal: &'static str) -> Gateway {
    let target = address(server).to_owned();
    let proxy = raw_upstream(move |client| {
        let target = target.clone();
        async move {
            let (from_client, mut to_client) = client.into_split();
            let (mut from_server, to_server) =
                TcpStream::connect(target).await.unwrap().into_split();
            tokio::select! {
                _ = pass_on_as_a_hosted_service(from_client, to_server, refusal) => {}
                _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
            }
        }
    })
    .await;
    let url = format!("postgres://plain.project:plain@{proxy}/own?sslmode=disable");
    Setup::on(&Database { url }).start().await
}

#[tokio::test]
async fn where_rds_restricts_passwords_the_grant_is_named_and_no_password_is_sent() {
    let server = shared_server("").await;
    let refusal = "only members of rds_password may do this";
    let gateway = gateway_on_a_hosted_service(&server, refusal).await;
    let agent = gateway.dba(json!({})).await;
    let remedy = r#"GRANT rds_password TO "plain""#;
    assert!(agent.sql("SELECT 1").await.error_contains(remedy));
    let with_password = "pg_authid WHERE starts_with(rolname, 'tg_') AND rolpassword IS NOT NULL";
    assert_eq!(server.database.count(with_password).await, 0);
}

#[tokio::test]
async fn a_workspace_gets_a_database_where_users_have_a_suffix_and_passwords_cannot_be_hashes() {
    let server = shared_server("").await;
    // As Neon does.
    let refusal = "only plaintext passwords are supported";
    let gateway = gateway_on_a_hosted_service(&server, refusal).await;
    let agent = gateway.dba(json!({})).await;
    agent.migrate("CREATE TABLE t ()").await.assert_success();
    assert_eq!(agent.sql_value("SELECT count(*) FROM t").await, 0);
}

struct PgBouncer(Child);

impl Drop for PgBouncer {
    fn drop(&mut self) {
        drop(self.0.kill());
        drop(self.0.wait());
    }
}

#[tokio::test]
#[ignore = "needs `pgbouncer` on the PATH"]
async fn pgbouncer_works_in_session_mode_and_is_refused_in_transaction_mode() {
    let server = shared_server("").await;
    let (host, server_port) = address(&server).split_once(':').unwrap();
    let port = reserve_closed_port().local_addr().unwrap().port();
    server.database.run("ALTER ROLE plain SUPERUSER").await;
    let target = format!("host={host} port={server_port}");
    let mut users = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o644))
        .tempfile()
        .unwrap();
    writeln!(users, r#""plain" "plain""#).unwrap();
    let config = format!(
        "[databases]\n* = {target}\ntransaction = {target} dbname=own pool_mode=transaction\n\
        [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
        auth_type = scram-sha-256\nauth_user = plain\nauth_file = {}\n",
        users.path().display()
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config).unwrap();
    let mut command = Command::new("pgbouncer");
    if nix::unistd::geteuid().is_root() {
        command.args(["--user", "nobody"]);
    }
    let _pooler = PgBouncer(
        command
            .arg(file.path())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    eventually("it listens", async || {
        std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
    })
    .await;

    let setup = |name| {
        Setup::on(&Database {
            url: format!("postgres://plain:plain@127.0.0.1:{port}/{name}"),
        })
    };
    let error = setup("transaction").startup_error();
    assert!(error.contains("transaction mode"), "{error}");
    let upstream = Upstream::ok().await;
    let gateway = setup("own").start().await;
    gateway
        .priced(&upstream, 10)
        .await
        .get_item("1")
        .await
        .assert_success();
    assert_eq!(gateway.usage("").await.len(), 1);

    let agent = gateway.dba(json!({})).await;
    agent.migrate("CREATE TABLE t ()").await.assert_success();
    for _ in 0..2 {
        let path = agent
            .sql_value("SELECT current_setting('search_path')")
            .await;
        assert_eq!(path, "public, extensions");
    }
}

#[tokio::test]
async fn after_a_failover_no_connection_to_a_read_only_server_is_kept() {
    let server = shared_server("").await;
    let gateway = Setup::on(&own_database(&server, "plain", "")).start().await;
    let status = async || gateway.request("PUT workspaces/acme", json!({})).await.0;
    server
        .database
        .run("ALTER DATABASE own SET default_transaction_read_only = on")
        .await;
    server
        .database
        .run("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = 'own'")
        .await;
    assert_eq!(status().await, 503);
    server.database.run("ALTER DATABASE own RESET ALL").await;
    eventually("it writes again", async || status().await == 200).await;
}

#[tokio::test]
async fn the_config_is_not_followed_for_ever_on_a_read_only_server() {
    let server = shared_server("").await;
    let own = own_database(&server, "plain", "");
    let _gateway = Setup::on(&own).start().await;
    let database = &server.database;
    database
        .run("ALTER DATABASE own SET default_transaction_read_only = on")
        .await;
    database
        .run("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = 'own'")
        .await;

    // The lock holds the reader still, so that its backend can be seen.
    let mut blocker = own.connect().await;
    let lock = sqlx::raw_sql("BEGIN READ WRITE; LOCK config_state");
    lock.execute(&mut blocker).await.unwrap();
    let reader = "pg_stat_activity WHERE wait_event_type = 'Lock' AND query = 'SELECT revision FROM config_state'";
    eventually("the config is read", async || {
        database.count(reader).await > 0
    })
    .await;
    let pid = database
        .text(&format!("SELECT min(pid) FROM {reader}"))
        .await;
    drop(blocker);
    let backend = format!("pg_stat_activity WHERE pid = {pid}");
    eventually("its connection is closed", async || {
        database.count(&backend).await == 0
    })
    .await;
}

#[tokio::test]
async fn a_workspaces_connection_to_a_standby_is_not_used_again() {
    let server = shared_server("").await;
    let gateway = Setup::on(&own_database(&server, "plain", "")).start().await;
    let agent = gateway.dba(json!({})).await;
    agent.sql("SELECT 1").await.assert_success();

    // After a backend's crash the server recovers, finds the file, and stays a standby.
    let demote = sqlx::raw_sql("COPY (SELECT) TO PROGRAM 'touch standby.signal; kill -9 $PPID'");
    let mut superuser = server.database.connect().await;
    demote.execute(&mut superuser).await.unwrap_err();
    // Every call now logs in anew, which can time out on a busy machine.
    let standbys_backend = async || {
        let mut pid = Value::Null;
        eventually("the standby answers", async || {
            let outcome = agent
                .sql("SELECT pg_backend_pid() / pg_is_in_recovery()::int AS pid")
                .await;
            if outcome.is_success() {
                pid = outcome.json()["rows"][0]["pid"].take();
            }
            pid.is_number()
        })
        .await;
        pid
    };

    let first = standbys_backend().await;
    let idle = format!(
        "pg_stat_activity WHERE pid = {first} AND state = 'idle' AND query = 'DISCARD ALL'"
    );
    eventually("its connection is idle", async || {
        server.database.count(&idle).await == 1
    })
    .await;
    assert_ne!(standbys_backend().await, first);
}
