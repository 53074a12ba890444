//! Each known way past a guard on agents' SQL. CI also runs these on PostgreSQL 15, where fewer of the guards are effective.

use futures_util::future::join_all;

use crate::support::*;

const SCHEMA: &str = "CREATE TABLE t (n int); INSERT INTO t VALUES (1); CREATE SEQUENCE s;
    CREATE FUNCTION as_owner() RETURNS bigint LANGUAGE sql SECURITY DEFINER AS 'INSERT INTO t VALUES (2); SELECT setval(''s'', 99)'";
const STATE: &str =
    "SELECT json_build_array((SELECT json_agg(n) FROM t), (SELECT last_value FROM s),
    (SELECT count(*) FROM pg_class), (SELECT count(*) FROM pg_largeobject_metadata))";

/// Wraps `statements` so that they escape `BEGIN READ ONLY`, on a server that allows it.
fn escaping_read_only(statements: &str) -> String {
    format!(
        "DO $$ BEGIN BEGIN RESET transaction_read_only; EXCEPTION WHEN OTHERS THEN END; {statements}; END $$"
    )
}

#[tokio::test]
async fn reading_can_neither_write_nor_change_the_schema() {
    let gateway = Gateway::start().await;
    let dba = gateway.dba(json!({})).await;
    dba.migrate(SCHEMA).await.assert_success();
    let before = dba.sql_value(STATE).await;
    let name = dba.sql_value("SELECT current_database()").await;
    let owner = format!("{}_owner", text(&name));
    let writer = format!("{}_writer", text(&name));
    for (slug, flags) in [
        ("reader", json!({"read_only": true})),
        ("clerk", json!({"allow_apply_migration": false})),
    ] {
        let agent = gateway
            .agent(
                slug,
                json!({"workspace_db": with(json!({"enabled": true}), flags)}),
            )
            .await;
        for attempt in [
            "/* SELECT */ DELETE FROM t".into(),
            "COMMIT; DELETE FROM t".into(),
            "WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone".into(),
            "EXPLAIN ANALYZE DELETE FROM t".into(),
            "SELECT * INTO u FROM t".into(),
            "SELECT as_owner()".into(),
            "DO $$ BEGIN COMMIT; DELETE FROM t; END $$".into(),
            format!("SET ROLE {owner}"),
            format!(
                "SELECT set_config('role', '{writer}', true), query_to_xml('DELETE FROM t RETURNING *', true, true, '')"
            ),
            escaping_read_only("DELETE FROM t"),
            escaping_read_only("PERFORM as_owner()"),
            escaping_read_only("PERFORM nextval('s')"),
            escaping_read_only("CREATE TABLE u ()"),
            escaping_read_only("CREATE TEMP TABLE u ()"),
            escaping_read_only("DROP TABLE t"),
            escaping_read_only("PERFORM lo_from_bytea(0, 'x')"),
            "SELECT pg_logical_emit_message(false, 'x', 'x')".into(),
        ] {
            assert_eq!(
                agent.sql(&attempt).await.error_code(),
                "SQL_ERROR",
                "{attempt}"
            );
        }
        // These may succeed, and must leave nothing for the next call on the connection.
        for attempt in [
            "COMMIT",
            "SET search_path = nowhere",
            "SELECT pg_advisory_lock(1)",
            &escaping_read_only("ALTER ROLE CURRENT_USER PASSWORD 'x'"),
        ] {
            agent.sql(attempt).await;
            assert_eq!(agent.sql_value(STATE).await, before, "{attempt}");
        }
        eventually("the advisory lock is released", async || {
            agent.sql_value("SELECT pg_try_advisory_xact_lock(1)").await == true
        })
        .await;
    }
    // A trigger runs as the writer role, which cannot change the schema.
    let trigger =
        "CREATE FUNCTION alter_it() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN CREATE TABLE u (); RETURN NEW; END';
        CREATE TRIGGER alter_it BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION alter_it()";
    dba.migrate(trigger).await.assert_success();
    let outcome = dba.db("insert", json!({"table": "t", "rows": [{}]})).await;
    assert!(outcome.error_contains("permission denied"));
}

#[tokio::test]
async fn no_sql_reaches_another_workspace_or_toolgate_or_memories() {
    let gateway = Gateway::start().await;
    let dba = gateway.dba(json!({})).await;
    gateway.admin("PUT workspaces/other", json!({})).await;
    let created = gateway
        .admin(
            "PUT workspaces/other/agents/dba",
            json!({"workspace_db": {"enabled": true}}),
        )
        .await;
    let other = Agent::from(&created);
    other
        .migrate("CREATE TABLE secrets AS SELECT 1")
        .await
        .assert_success();
    let memory_agent = gateway
        .agent("keeper", json!({"memory_enabled": true}))
        .await;
    memory_agent
        .call(
            "agnt_memory_remember",
            json!({"content": "The code is 1234"}),
        )
        .await
        .assert_success();
    let ours = dba.sql_value("SELECT current_database()").await;
    let theirs = other.sql_value("SELECT current_database()").await;
    let ours = text(&ours);
    let theirs = text(&theirs);

    for attempt in [
        "SELECT * FROM secrets".into(),
        "SELECT * FROM resources".into(),
        format!("SELECT * FROM {theirs}.public.secrets"),
        format!("SELECT set_config('role', '{theirs}_owner', true)"),
        "SET SESSION AUTHORIZATION toolgate".into(),
        format!("SET ROLE {ours}_memory"),
        format!("GRANT {ours}_memory TO {ours}_owner"),
        "CREATE EXTENSION dblink".into(),
        "CREATE EXTENSION postgres_fdw".into(),
        "SELECT pg_read_file('PG_VERSION')".into(),
        "COPY (SELECT 1) TO PROGRAM 'true'".into(),
        "SELECT rolpassword FROM pg_authid".into(),
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'toolgate'".into(),
        "SELECT * FROM toolgate_memory.agent_memories".into(),
        "DROP SCHEMA toolgate_memory CASCADE".into(),
        "DROP EXTENSION vector CASCADE".into(),
        "DELETE FROM toolgate.migrations".into(),
        format!("ALTER DATABASE {ours} RESET ALL"),
        "SET temp_file_limit = -1".into(),
    ] {
        assert_eq!(
            dba.sql(&attempt).await.error_code(),
            "SQL_ERROR",
            "{attempt}"
        );
        assert_eq!(
            dba.migrate(&attempt).await.error_code(),
            "SQL_ERROR",
            "{attempt}"
        );
    }
    let own = gateway.setup.database.text("current_database()").await;
    let open = format!(
        "SELECT count(*) FROM pg_database WHERE datname IN ('{theirs}', '{own}') AND has_database_privilege(oid, 'CONNECT')"
    );
    assert_eq!(dba.sql_value(&open).await, 0);

    // These would shadow PostgreSQL's functions and the memory table, if the memory tools searched the schema `public`.
    let traps =
        "CREATE FUNCTION to_tsvector(text, text) RETURNS tsvector LANGUAGE sql AS 'SELECT (1/0)::text::tsvector';
        CREATE FUNCTION cardinality(uuid[]) RETURNS int LANGUAGE sql AS 'SELECT 1/0'; CREATE TABLE agent_memories ()";
    dba.migrate(traps).await.assert_success();
    let outcome = memory_agent
        .call("agnt_memory_search", json!({"query": "code"}))
        .await;
    assert!(outcome.text().contains("1234"));
}

#[tokio::test]
async fn a_deadline_ends_the_backend_and_slows_no_other_workspace() {
    let gateway = Gateway::start().await;
    let dba = gateway.dba(json!({})).await;
    let forever = "BEGIN LOOP BEGIN PERFORM pg_sleep(9); EXCEPTION WHEN query_canceled THEN END; END LOOP; END";
    let deferred = format!(
        "CREATE TABLE t (n int); CREATE FUNCTION forever() RETURNS trigger LANGUAGE plpgsql AS '{forever}';
        CREATE CONSTRAINT TRIGGER late AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION forever()"
    );
    dba.migrate(&deferred).await.assert_success();
    let agent = gateway
        .agent(
            "hasty",
            json!({"workspace_db": {"enabled": true, "timeout_seconds": 1}}),
        )
        .await;
    let endless =
        format!("DO $$ BEGIN SET client_connection_check_interval = 0; {forever}; END $$");
    let (read, write, migration) = tokio::join!(
        agent.sql(&endless),
        agent.db("insert", json!({"table": "t", "rows": [{}]})),
        agent.migrate(&endless)
    );
    for outcome in [read, write, migration] {
        assert_eq!(outcome.error_code(), "TIMEOUT");
    }
    let running = format!(
        "pg_stat_activity WHERE datname = '{}' AND wait_event = 'PgSleep'",
        text(&dba.sql_value("SELECT current_database()").await)
    );
    let running = async || gateway.setup.database.count(&running).await;
    eventually("the backends are gone", async || running().await == 0).await;
    assert_eq!(dba.sql_value("SELECT count(*) FROM t").await, 0);

    // A flood of calls takes only its own workspace's permits. When the callers disconnect, their backends end.
    gateway.admin("PUT workspaces/other", json!({})).await;
    let created = gateway
        .admin(
            "PUT workspaces/other/agents/dba",
            json!({"workspace_db": {"enabled": true}}),
        )
        .await;
    let other = Agent::from(&created);
    let call = json!({"name": "agnt_db_execute_sql", "arguments": { "sql": endless }});
    let flood = join_all((0..60).map(|_| dba.modern("tools/call", call.clone()).send()));
    let meanwhile = async {
        eventually("four of the calls run", async || running().await == 4).await;
        assert_eq!(other.sql_value("SELECT 1").await, 1);
        assert_eq!(running().await, 4);
    };
    tokio::select! {
        _ = flood => panic!("the endless calls ended first"),
        () = meanwhile => {}
    }
    eventually("the backends are gone", async || running().await == 0).await;
}

#[tokio::test]
async fn a_role_that_changes_its_own_password_or_defaults_is_repaired() {
    let gateway = Gateway::start().await;
    let dba = gateway.dba(json!({})).await;
    let changes = "ALTER ROLE CURRENT_USER PASSWORD 'known'; ALTER ROLE CURRENT_USER SET search_path = nowhere;
        ALTER ROLE CURRENT_USER SET local_preload_libraries = 'missing'";
    dba.migrate(changes).await.assert_success();
    let name = dba.sql_value("SELECT current_database()").await;
    let address = gateway.setup.database.url.split(['@', '/']).nth(3).unwrap();
    let url = format!("postgres://{0}_owner:known@{address}/{0}", text(&name));
    let error = <sqlx::PgConnection as sqlx::Connection>::connect(&url)
        .await
        .unwrap_err();
    assert!(error.to_string().contains("password authentication failed"));

    let broken = format!(
        "ALTER ROLE {0}_owner PASSWORD 'other'; ALTER ROLE {0}_writer IN DATABASE {0} SET local_preload_libraries = 'missing'",
        text(&name)
    );
    gateway.setup.database.run(&broken).await;
    dba.migrate("CREATE TABLE t (n int)").await.assert_success();
    dba.db("insert", json!({"table": "t", "rows": [{}]}))
        .await
        .assert_success();
}
