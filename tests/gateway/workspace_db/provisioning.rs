//! Creating and dropping a workspace's database, and its size quota.

use crate::support::*;

#[tokio::test]
async fn a_full_database_refuses_growth_and_can_be_emptied() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({"quotas": {"database_mb": 24}})).await;
    let fill = |rows: u64| {
        format!("INSERT INTO t SELECT repeat('x', 1000) FROM (SELECT generate_series(1, {rows})) n")
    };
    agent
        .migrate(&format!("CREATE TABLE t (a text); {}", fill(5_000)))
        .await
        .assert_success();
    for rows in [20_000, 10_000_000_000] {
        assert_eq!(
            agent.migrate(&fill(rows)).await.error_code(),
            "QUOTA_EXCEEDED"
        );
        let is_small = async || {
            agent
                .sql_value("SELECT pg_database_size(current_database()) < 20e6")
                .await
                == true
        };
        eventually("the undone rows are vacuumed away", is_small).await;
    }
    assert_eq!(agent.sql_value("SELECT count(*) FROM t").await, 5_000);

    let key = gateway
        .admin("POST workspaces/acme/keys", json!({"scope": "workspace"}))
        .await["key"]
        .take();
    let (status, _) = gateway
        .request_as(
            text(&key),
            "PUT workspaces/acme",
            json!({"quotas": {"database_mb": 99}}),
        )
        .await;
    assert_eq!(status, 403);
    gateway
        .admin(
            "PUT workspaces/acme",
            json!({"quotas": {"database_mb": 10}}),
        )
        .await;
    let insert = async || {
        agent
            .db(
                "insert",
                json!({"table": "t", "rows": vec![json!({"a": "y".repeat(1_000)}); 100]}),
            )
            .await
    };
    assert_eq!(insert().await.error_code(), "QUOTA_EXCEEDED");
    agent.migrate("TRUNCATE t").await.assert_success();
    insert().await.assert_success();
}

#[tokio::test]
async fn purging_a_workspace_drops_its_database_and_roles() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({})).await;
    let name = agent.sql_value("SELECT current_database()").await;
    gateway
        .admin("DELETE workspaces/acme?purge", Value::Null)
        .await;
    let left = format!(
        "(SELECT datname FROM pg_database UNION SELECT rolname FROM pg_roles) names WHERE starts_with(datname, '{}')",
        text(&name)
    );
    eventually("they are dropped", async || {
        gateway.setup.database.count(&left).await == 0
    })
    .await;
}

#[tokio::test]
async fn an_external_server_over_tls_says_which_grant_is_missing() {
    let server = Server::start().await;
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let certificate = identity.cert.pem();
    let key = identity.signing_key.serialize_pem();
    for statement in [
        &format!(
            "COPY (SELECT regexp_split_to_table('{certificate}', '\n')) TO PROGRAM 'cat > server.crt'"
        ),
        &format!(
            "COPY (SELECT regexp_split_to_table('{key}', '\n')) TO PROGRAM 'umask 077; cat > server.key'"
        ),
        "ALTER SYSTEM SET ssl = on",
        "SELECT pg_reload_conf()",
        "CREATE ROLE plain LOGIN PASSWORD 'plain'",
        "CREATE DATABASE own OWNER plain",
    ] {
        server.database.run(statement).await;
    }
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("root");
    let root_with_bom = save_with_bom(folder.path(), "marked", &certificate);
    std::fs::write(&root, certificate).unwrap();
    let address = server.database.url.split(['@', '/']).nth(3).unwrap();
    let start = async |tls: &str| {
        let url = format!("postgres://plain:plain@{address}/own?sslmode={tls}");
        Setup::on(&Database { url }).start().await
    };

    let gateway = start("require").await;
    let agent = gateway.dba(json!({})).await;
    let outcome = agent.sql("SELECT 1").await;
    assert!(outcome.error_contains(r#"ALTER ROLE "plain" CREATEDB CREATEROLE"#));
    let (status, error) = gateway
        .request(
            "PUT workspaces/acme/agents/dba",
            json!({"memory_enabled": true}),
        )
        .await;
    assert_eq!(status, 409, "{error}");
    assert!(error.to_string().contains("CREATEDB"), "{error}");
    assert_eq!(agent.tools().await.len(), 10, "{error}");

    server
        .database
        .run("ALTER ROLE plain CREATEDB CREATEROLE")
        .await;
    agent
        .migrate("CREATE TABLE t (n int)")
        .await
        .assert_success();
    let verifying = start(&format!("verify-full&sslrootcert={}", root.display())).await;
    let respelled = start(&format!("verify-full&ssl-ca={root_with_bom}")).await;
    let short_timeout_agent = gateway
        .agent("hasty", json!({"workspace_db": {"enabled": true, "timeout_seconds": 1}, "memory_enabled": true}))
        .await;
    for agent in [&agent, &agent.at(&verifying), &agent.at(&respelled)] {
        assert_eq!(
            agent
                .sql_value("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
                .await,
            true
        );
        agent
            .db("insert", json!({"table": "t", "rows": [{}]}))
            .await
            .assert_success();
    }
    let outcome = short_timeout_agent.sql("SELECT pg_sleep(99)").await;
    assert_eq!(outcome.error_code(), "TIMEOUT");
    let outcome = short_timeout_agent
        .call("agnt_memory_search", json!({"query": "x"}))
        .await;
    assert!(outcome.text().contains("no pgvector"));
    gateway
        .admin("DELETE workspaces/acme?purge", Value::Null)
        .await;
    eventually("the workspace's roles are dropped", async || {
        let roles = server
            .database
            .count("pg_roles WHERE rolname LIKE 'tg%'")
            .await;
        roles == 0
    })
    .await;
}
