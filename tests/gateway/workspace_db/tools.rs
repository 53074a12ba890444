//! The `agnt_db_*` tools in ordinary use. `sql_guards.rs` tests hostile SQL.

use crate::support::*;

fn parsed(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}

#[tokio::test]
async fn the_structured_tools_bind_every_value_and_quote_every_name() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({})).await;
    let table = "crm.Or\"ders; --";
    agent.migrate(r#"CREATE SCHEMA crm; CREATE TABLE crm."Or""ders; --" (id serial PRIMARY KEY, "who'" text, n int DEFAULT 7, tags text[])"#).await.assert_success();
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
        let result = run("select", arguments).await.json();
        column(result["rows"].as_array().unwrap(), "id")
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
    let outcome = run(
        "upsert",
        json!({"rows": [{"id": 1, "n": 8}, {"id": 9, "n": 9}], "on_conflict": ["id"]}),
    )
    .await;
    assert_eq!(outcome.json()["rows"][0]["who'"], hostile);
    let outcome = run("update", json!({"values": {"n": 0}, "filters": one})).await;
    assert_eq!(outcome.json()["row_count"], 1);
    for (tool, arguments) in [
        ("delete", json!({"filters": []})),
        ("update", json!({"values": {"n": 1}})),
        (
            "upsert",
            json!({"rows": [{"id": 1, "n": 1}, {"id": 2}], "on_conflict": ["id"]}),
        ),
    ] {
        assert_eq!(
            run(tool, arguments).await.error_code(),
            "INVALID_ARGUMENTS",
            "{tool}"
        );
    }
    let outcome = run("insert", json!({"rows": [{"id": 20}, {"id": 2}]})).await;
    assert_eq!(outcome.error()["sqlstate"], "23505");
    run("delete", json!({ "filters": one }))
        .await
        .assert_success();
    assert_eq!(
        ids(json!({"order": [{"column": "id"}]})).await,
        json!([2, 3, 9])
    );

    let tables = agent.db("list_tables", json!({})).await.json()["rows"].take();
    assert_eq!(tables.as_array().unwrap().len(), 1);
    assert_eq!(
        tables[0]["columns"][2],
        json!({"name": "n", "type": "integer", "nullable": true, "default": "7"})
    );
    assert_eq!(tables[0]["constraints"], json!(["PRIMARY KEY (id)"]));
    let outcome = agent.db("list_extensions", json!({})).await;
    assert!(outcome.text().contains("pg_trgm"));
}

#[tokio::test]
async fn every_type_round_trips() {
    let gateway = Setup::new()
        .await
        .variable("TZ", "Asia/Tokyo")
        .start()
        .await;
    let agent = gateway.dba(json!({})).await;
    let types = "CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE pair AS (n int, s text, inner_list bool[]); CREATE DOMAIN score AS int; CREATE EXTENSION citext";
    agent.migrate(types).await.assert_success();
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
        let outcome = agent.db("execute_sql", echo).await;
        assert_eq!(outcome.json()["rows"][0]["v"].to_string(), value, "{kind}");
    }
    let odd = "SELECT 1 AS a, 2 AS a, (1, 'x') AS r, '[2:3]={7,8}'::int[] AS l, '2026-01-01 09:00+09'::timestamptz AS t; -- done";
    assert_eq!(
        agent.sql(odd).await.json()["rows"][0],
        json!({"a": 1, "a_2": 2, "r": ["1", "x"], "l": [7, 8], "t": "2026-01-01T00:00:00Z"})
    );
    assert!(text(&agent.sql_value("EXPLAIN SELECT 1").await).starts_with("Result"));
}

#[tokio::test]
async fn a_migration_is_atomic_and_errors_have_a_position() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({})).await;
    let first =
        json!({"name": "first", "sql": "CREATE TABLE t (name text); INSERT INTO t VALUES ('a');"});
    let outcome = agent.db("apply_migration", first.clone()).await;
    assert_eq!(outcome.json()["already_applied"], false);
    let outcome = agent.db("apply_migration", first).await;
    assert_eq!(outcome.json()["already_applied"], true);
    let outcome = agent
        .db(
            "apply_migration",
            json!({"name": "first", "sql": "DROP TABLE t"}),
        )
        .await;
    assert!(outcome.error_contains("another migration"));

    let error = agent
        .migrate("DROP TABLE t; CREATE TABLE u (a nonsense)")
        .await
        .error();
    assert_eq!(error["code"], "SQL_ERROR");
    assert_eq!(error["position"], 33);
    let error = agent
        .migrate("DROP TABLE t; COMMIT; SELECT 1/0")
        .await
        .error();
    assert!(text(&error["hint"]).contains("Leave out BEGIN and COMMIT"));
    assert_eq!(agent.sql_value("SELECT count(*) FROM t").await, 1);
    let migrations = agent.db("list_migrations", json!({})).await.json();
    assert_eq!(
        column(migrations["rows"].as_array().unwrap(), "name"),
        json!(["first"])
    );

    let error = agent.sql("SELECT nme FROM t").await.error();
    assert_eq!(error["position"], 8, "{error}");
    assert!(text(&error["hint"]).contains("t.name"), "{error}");
    assert!(text(&error["message"]).contains("nme"), "{error}");
    let outcome = agent.sql("SELECT $1::int").await;
    assert!(outcome.error_contains("takes 1 parameters, and 0 were given"));
    assert_eq!(
        agent.sql("SELECT '\0'").await.error_code(),
        "INVALID_ARGUMENTS"
    );
    assert_eq!(
        agent.sql("COPY t TO STDOUT").await.error_code(),
        "INVALID_ARGUMENTS"
    );
}

#[tokio::test]
async fn rows_and_bytes_are_capped_and_a_truncated_result_is_marked() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({})).await;
    let agent = agent.with_whole_results(&gateway).await;
    for (sql, rows) in [
        ("SELECT generate_series(1, 1000000000)", 1_000),
        (
            "SELECT repeat('x', 300000) FROM generate_series(1, 100000)",
            3,
        ),
        ("SELECT repeat('x', 200000000)", 0),
    ] {
        let result = agent.sql(sql).await.json();
        assert_eq!(result["truncated"], true, "{sql}");
        assert_eq!(result["row_count"], rows, "{sql}");
        assert!(result["note"].is_string(), "{sql}");
    }
    let outcome = agent.sql("SELECT generate_series(1, 1000)").await;
    assert_eq!(outcome.json()["truncated"], false);
    let huge_messages = "DO $$ BEGIN SET client_min_messages = notice; RAISE NOTICE '%', repeat('x', 5000000); RAISE '%', repeat('y', 5000000); END $$";
    assert!(text(&agent.sql(huge_messages).await.error()["message"]).len() <= 4_000);

    agent.migrate("CREATE TABLE t AS SELECT n, CASE n WHEN 1 THEN repeat('x', 2000000) END AS big FROM generate_series(1, 5000) n").await.assert_success();
    let deleted = agent
        .db(
            "delete",
            json!({"table": "t", "filters": [{"column": "n", "op": "lte", "value": 4_000}]}),
        )
        .await
        .json();
    assert_eq!(deleted["row_count"], 4_000);
    assert_eq!(deleted["truncated"], json!(true));
    assert_eq!(agent.sql_value("SELECT count(*) FROM t").await, 1_000);
}

#[tokio::test]
async fn a_write_whose_filters_restrict_nothing_is_refused() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({})).await;
    agent
        .migrate("CREATE TABLE t AS SELECT n AS id, 'a' AS name, '{}'::jsonb AS data FROM generate_series(1, 3) n")
        .await
        .assert_success();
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
            assert!(
                outcome.error_contains("restrict nothing"),
                "{tool} {filter}"
            );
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
