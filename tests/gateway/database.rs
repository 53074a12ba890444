//! The workspace database as a well-meaning agent uses it. `guards.rs` has the other kind.

use crate::support::*;

fn parsed(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}

#[tokio::test]
async fn the_structured_tools_bind_every_value_and_quote_every_name() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({})).await;
    let table = "crm.Or\"ders; --";
    agent.migrate(r#"CREATE SCHEMA crm; CREATE TABLE crm."Or""ders; --" (id serial PRIMARY KEY, "who'" text, n int DEFAULT 7, tags text[])"#).await.json();
    let run = async |tool, arguments| {
        agent
            .db(tool, with(json!({ "table": table }), arguments))
            .await
    };
    let hostile = "'); DROP TABLE x; --";
    let rows =
        json!([{"who'": hostile, "tags": ["a,b", "\"}"]}, {"who'": "Zoë", "n": "2"}, {"n": null}]);
    let inserted = run("insert", json!({ "rows": rows })).await.json();
    assert_eq!(
        inserted["rows"][0],
        json!({"id": 1, "who'": hostile, "n": 7, "tags": ["a,b", "\"}"]})
    );

    let ids = async |arguments| {
        column(
            run("select", arguments).await.json()["rows"]
                .as_array()
                .unwrap(),
            "id",
        )
    };
    for (name, op, value, expected) in [
        ("who'", "eq", json!(hostile), json!([1])),
        ("n", "eq", json!(null), json!([3])),
        ("n", "neq", json!(null), json!([1, 2])),
        ("n", "gte", json!(7), json!([1])),
        ("who'", "ilike", json!("ZOË"), json!([2])),
        ("id", "in", json!([2, 3]), json!([2, 3])),
        ("id", "not_in", json!([2, 3]), json!([1])),
        ("tags", "contains", json!(["a,b"]), json!([1])),
    ] {
        assert_eq!(
            ids(json!({"filters": [{"column": name, "op": op, "value": value}]})).await,
            expected,
            "{name} {op}"
        );
    }
    assert_eq!(
        ids(json!({"columns": ["id"], "order": [{"column": "id", "descending": true}], "limit": 2, "offset": 1})).await,
        json!([2, 1])
    );

    let one = json!([{"column": "id", "value": 1}]);
    assert_eq!(
        run(
            "upsert",
            json!({"rows": [{"id": 1, "n": 8}, {"id": 9, "n": 9}], "on_conflict": ["id"]})
        )
        .await
        .json()["rows"][0]["who'"],
        hostile
    );
    assert_eq!(
        run("update", json!({"values": {"n": 0}, "filters": one}))
            .await
            .json()["row_count"],
        1
    );
    for (tool, arguments) in [
        ("delete", json!({"filters": []})),
        ("update", json!({"values": {"n": 1}})),
        (
            "upsert",
            json!({"rows": [{"id": 1, "n": 1}, {"id": 2}], "on_conflict": ["id"]}),
        ),
    ] {
        assert_eq!(
            run(tool, arguments).await.code(),
            "INVALID_ARGUMENTS",
            "{tool}"
        );
    }
    assert_eq!(
        run("insert", json!({"rows": [{"id": 20}, {"id": 2}]}))
            .await
            .error()["sqlstate"],
        "23505"
    );
    run("delete", json!({ "filters": one })).await.json();
    assert_eq!(
        ids(json!({"order": [{"column": "id"}]})).await,
        json!([2, 3, 9])
    );

    let tables = agent.db("list_tables", json!({})).await.json()["rows"].take();
    assert_eq!(
        json!([
            tables.as_array().unwrap().len(),
            tables[0]["columns"][2],
            tables[0]["constraints"]
        ]),
        json!([1, {"name": "n", "type": "integer", "nullable": true, "default": "7"}, ["PRIMARY KEY (id)"]])
    );
    assert!(
        agent
            .db("list_extensions", json!({}))
            .await
            .text()
            .contains("pg_trgm")
    );
}

#[tokio::test]
async fn every_type_goes_in_and_comes_back_unchanged() {
    let gateway = Setup::new()
        .await
        .variable("TZ", "Asia/Tokyo")
        .start()
        .await;
    let agent = gateway.dba(json!({})).await;
    let types = "CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE pair AS (n int, s text, inner_list bool[]); CREATE DOMAIN score AS int; CREATE EXTENSION citext";
    agent.migrate(types).await.json();
    for (kind, value) in [
        ("bigint", "9223372036854775807"),
        ("numeric", "123456789012345678901234567890.000000000100"),
        ("float8", "0.1"),
        ("float8", r#""NaN""#),
        ("bool", "false"),
        ("text", r#""NULL""#),
        ("citext", r#""Zoë""#),
        ("uuid", r#""a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11""#),
        ("bytea", r#""\\x00ff""#),
        ("date", r#""2026-03-29""#),
        ("time", r#""02:30:00.5""#),
        ("timestamp", r#""2026-03-29T02:30:00.000001""#),
        ("timestamptz", r#""2026-03-29T02:30:00Z""#),
        ("timestamp", r#""infinity""#),
        ("interval", r#""P1M2DT3H""#),
        ("inet", r#""192.0.2.1/24""#),
        ("int4range", r#""[1,5)""#),
        ("jsonb", r#"{"a":[1.10,9007199254740993]}"#),
        ("jsonb", r#""text""#),
        ("jsonb[]", r#"[[1],{"a":null}]"#),
        ("mood[]", r#"["ok",null]"#),
        ("score[]", "[[1,2],[3,4]]"),
        ("text[]", r#"["","NULL",null,"a \\ \"b\", {c}"]"#),
        ("int[]", "[]"),
        ("box[]", r#"["(1,1),(0,0)","(2,2),(1,1)"]"#),
        ("pair", r#"{"n":null,"s":"","inner_list":[true]}"#),
        (
            "pair[]",
            r#"[{"n":1,"s":"a\\\"(,)","inner_list":[true,null]}]"#,
        ),
    ] {
        let echo = json!({"sql": format!("SELECT $1::{kind} AS v"), "params": [parsed(value)]});
        assert_eq!(
            agent.db("execute_sql", echo).await.json()["rows"][0]["v"].to_string(),
            value,
            "{kind}"
        );
    }
    let odd = "SELECT 1 AS a, 2 AS a, (1, 'x') AS r, '[2:3]={7,8}'::int[] AS l, '2026-01-01 09:00+09'::timestamptz AS t; -- done";
    assert_eq!(
        agent.sql(odd).await.json()["rows"][0],
        json!({"a": 1, "a_2": 2, "r": ["1", "x"], "l": [7, 8], "t": "2026-01-01T00:00:00Z"})
    );
    assert!(text(&agent.value("EXPLAIN SELECT 1").await).starts_with("Result"));
}

#[tokio::test]
async fn a_migration_is_whole_or_nothing_and_errors_say_where() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({})).await;
    let first =
        json!({"name": "first", "sql": "CREATE TABLE t (name text); INSERT INTO t VALUES ('a');"});
    assert_eq!(
        agent.db("apply_migration", first.clone()).await.json()["already_applied"],
        false
    );
    assert_eq!(
        agent.db("apply_migration", first).await.json()["already_applied"],
        true
    );
    assert!(
        agent
            .db(
                "apply_migration",
                json!({"name": "first", "sql": "DROP TABLE t"})
            )
            .await
            .says("another migration")
    );

    let error = agent
        .migrate("DROP TABLE t; CREATE TABLE u (a nonsense)")
        .await
        .error();
    assert_eq!(
        json!([error["code"], error["position"]]),
        json!(["SQL_ERROR", 33])
    );
    assert!(
        text(
            &agent
                .migrate("DROP TABLE t; COMMIT; SELECT 1/0")
                .await
                .error()["hint"]
        )
        .contains("Leave out BEGIN and COMMIT")
    );
    assert_eq!(agent.value("SELECT count(*) FROM t").await, 1);
    assert_eq!(
        column(
            agent.db("list_migrations", json!({})).await.json()["rows"]
                .as_array()
                .unwrap(),
            "name"
        ),
        json!(["first"])
    );

    let error = agent.sql("SELECT nme FROM t").await.error();
    assert!(
        error["position"] == 8
            && text(&error["hint"]).contains("t.name")
            && text(&error["message"]).contains("nme"),
        "{error}"
    );
    assert!(
        agent
            .sql("SELECT $1::int")
            .await
            .says("takes 1 parameters, and 0 were given")
    );
    assert_eq!(
        [
            agent.sql("SELECT '\0'").await.code(),
            agent.sql("COPY t TO STDOUT").await.code()
        ],
        ["INVALID_ARGUMENTS"; 2]
    );
}

#[tokio::test]
async fn rows_and_bytes_are_capped_and_a_cut_result_says_so() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({})).await;
    for (sql, rows) in [
        ("SELECT generate_series(1, 1000000000)", 1_000),
        (
            "SELECT repeat('x', 300000) FROM generate_series(1, 100000)",
            3,
        ),
        ("SELECT repeat('x', 200000000)", 0),
    ] {
        let result = agent.sql(sql).await.json();
        assert!(
            result["truncated"] == true
                && result["row_count"] == rows
                && result["note"].is_string(),
            "{sql}"
        );
    }
    assert_eq!(
        agent.sql("SELECT generate_series(1, 1000)").await.json()["truncated"],
        false
    );
    let shout = "DO $$ BEGIN SET client_min_messages = notice; RAISE NOTICE '%', repeat('x', 5000000); RAISE '%', repeat('y', 5000000); END $$";
    assert!(text(&agent.sql(shout).await.error()["message"]).len() <= 4_000);

    agent.migrate("CREATE TABLE t AS SELECT n, CASE n WHEN 1 THEN repeat('x', 2000000) END AS big FROM generate_series(1, 5000) n").await.json();
    let deleted = agent
        .db(
            "delete",
            json!({"table": "t", "filters": [{"column": "n", "op": "lte", "value": 4_000}]}),
        )
        .await
        .json();
    assert_eq!(
        json!([
            deleted["row_count"],
            deleted["truncated"],
            agent.value("SELECT count(*) FROM t").await
        ]),
        json!([4_000, true, 1_000])
    );
}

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
        .json();
    for rows in [20_000, 10_000_000_000] {
        assert_eq!(agent.migrate(&fill(rows)).await.code(), "QUOTA_EXCEEDED");
        let is_small = async || {
            agent
                .value("SELECT pg_database_size(current_database()) < 20e6")
                .await
                == true
        };
        eventually("the undone rows are vacuumed away", is_small).await;
    }
    assert_eq!(agent.value("SELECT count(*) FROM t").await, 5_000);

    let key = gateway
        .admin("POST workspaces/acme/keys", json!({"scope": "workspace"}))
        .await["key"]
        .take();
    assert_eq!(
        gateway
            .ask_as(
                text(&key),
                "PUT workspaces/acme",
                json!({"quotas": {"database_mb": 99}})
            )
            .await
            .0,
        403
    );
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
    assert_eq!(insert().await.code(), "QUOTA_EXCEEDED");
    agent.migrate("TRUNCATE t").await.json();
    insert().await.json();
}

#[tokio::test]
async fn a_purged_workspace_takes_its_database_and_roles_with_it() {
    let gateway = Gateway::start().await;
    let name = gateway
        .dba(json!({}))
        .await
        .value("SELECT current_database()")
        .await;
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
    let (certificate, key) = (identity.cert.pem(), identity.signing_key.serialize_pem());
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
    let (root, marked) = (
        folder.path().join("root"),
        save(folder.path(), "marked", &certificate),
    );
    std::fs::write(&root, certificate).unwrap();
    let address = server.database.url.split(['@', '/']).nth(3).unwrap();
    let start = async |tls: &str| {
        Setup::on(&Database {
            url: format!("postgres://plain:plain@{address}/own?sslmode={tls}"),
        })
        .start()
        .await
    };

    let gateway = start("require").await;
    let agent = gateway.dba(json!({})).await;
    assert!(
        agent
            .sql("SELECT 1")
            .await
            .says(r#"ALTER ROLE "plain" CREATEDB CREATEROLE"#)
    );
    let (status, refusal) = gateway
        .ask(
            "PUT workspaces/acme/agents/dba",
            json!({"memory_enabled": true}),
        )
        .await;
    assert!(
        status == 409
            && refusal.to_string().contains("CREATEDB")
            && agent.tools().await.len() == 10,
        "{refusal}"
    );

    server
        .database
        .run("ALTER ROLE plain CREATEDB CREATEROLE")
        .await;
    agent.migrate("CREATE TABLE t (n int)").await.json();
    let verifying = start(&format!("verify-full&sslrootcert={}", root.display())).await;
    let respelled = start(&format!("verify-full&ssl-ca={marked}")).await;
    let hasty = gateway
        .agent("hasty", json!({"workspace_db": {"enabled": true, "timeout_seconds": 1}, "memory_enabled": true}))
        .await;
    for agent in [&agent, &agent.at(&verifying), &agent.at(&respelled)] {
        assert_eq!(
            agent
                .value("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
                .await,
            true
        );
        agent
            .db("insert", json!({"table": "t", "rows": [{}]}))
            .await
            .json();
    }
    assert_eq!(hasty.sql("SELECT pg_sleep(99)").await.code(), "TIMEOUT");
    assert!(
        hasty
            .call("agnt_memory_search", json!({"query": "x"}))
            .await
            .text()
            .contains("no pgvector")
    );
    gateway
        .admin("DELETE workspaces/acme?purge", Value::Null)
        .await;
    eventually("it is dropped", async || {
        server
            .database
            .count("pg_roles WHERE rolname LIKE 'tg%'")
            .await
            == 0
    })
    .await;
}

#[tokio::test]
async fn a_write_whose_filters_restrict_nothing_is_refused() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({})).await;
    agent
        .migrate("CREATE TABLE t AS SELECT n AS id, 'a' AS name, '{}'::jsonb AS data FROM generate_series(1, 3) n")
        .await
        .json();
    let filter =
        |column: &str, op: &str, value: Value| json!({"column": column, "op": op, "value": value});
    for filter in [
        filter("id", "not_in", json!([])),
        filter("name", "like", json!("%")),
        filter("data", "contains", json!({})),
    ] {
        for (tool, more) in [
            ("delete", json!({})),
            ("update", json!({"values": {"name": "b"}})),
        ] {
            let outcome = agent
                .db(
                    tool,
                    with(json!({"table": "t", "filters": [filter, filter]}), more),
                )
                .await;
            assert!(outcome.says("restrict nothing"), "{tool} {filter}");
        }
    }
    let delete = async |filters| {
        agent
            .db("delete", json!({"table": "t", "filters": filters}))
            .await
            .json()["row_count"]
            .take()
    };
    assert_eq!(
        delete(json!([
            filter("id", "not_in", json!([])),
            filter("id", "eq", json!(1))
        ]))
        .await,
        1
    );
    assert_eq!(delete(json!([filter("id", "neq", Value::Null)])).await, 2);
}
