//! `toolgate backup` and `toolgate restore`.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::*;

const TABLES: &str = r#"CREATE EXTENSION citext;
    CREATE FUNCTION is_unprivileged(int) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$ SELECT session_user LIKE 'tg\_%' $$;
    CREATE TABLE t (id serial PRIMARY KEY, n int CHECK (is_unprivileged(n)), name citext);
    INSERT INTO t (n, name) VALUES (7, 'Zoë');
    CREATE SCHEMA "toolgate x"; CREATE TABLE "toolgate x".u AS SELECT 8 AS n;
    CREATE FUNCTION twice(n int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN RETURN 2 * n; END $$;
    CREATE FUNCTION outer_twice(n int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN RETURN twice(n); END $$;
    CREATE DOMAIN recent AS timestamptz CHECK (VALUE >= now());
    CREATE TABLE events (n int, doubled int GENERATED ALWAYS AS (outer_twice(n)) STORED, at timestamptz CHECK (at >= now()), due recent) PARTITION BY LIST (n);
    CREATE TABLE events_1 PARTITION OF events FOR VALUES IN (1);
    INSERT INTO events (n, at, due) VALUES (1, now(), now());
    CREATE TABLE hidden (n int);
    DO $$ BEGIN EXECUTE format('REVOKE ALL ON hidden FROM %I', replace(session_user, '_owner', '_reader')); END $$"#;

/// `backup` or `restore`, on the data of `setup`.
fn command_on(action: &str, file: &Path, setup: &Setup) -> tokio::process::Command {
    let mut command = tokio::process::Command::from(command());
    command
        .arg(action)
        .arg(file)
        .arg("--data-dir")
        .arg(setup.folder.path());
    command
        .env("DATABASE_URL", &setup.database.url)
        .envs(setup.variables.clone());
    command
}

/// The error is what it prints.
async fn run(action: &str, file: &Path, setup: &Setup) -> Result<(), String> {
    let output = command_on(action, file, setup).output().await.unwrap();
    match output.status.success() {
        true => Ok(()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

fn file_request(gateway: &Gateway, method: http::Method, name: &str) -> reqwest::RequestBuilder {
    let url = format!("{}/admin/v1/workspaces/acme/files/{name}", gateway.url);
    gateway.client.request(method, url).bearer_auth(TOKEN)
}

async fn upload(gateway: &Gateway, name: &str, content: String) {
    let response = file_request(gateway, http::Method::PUT, name)
        .body(content)
        .send()
        .await
        .unwrap();
    assert_eq!(response.status(), 200);
}

async fn download(gateway: &Gateway, name: &str) -> String {
    let response = file_request(gateway, http::Method::GET, name)
        .send()
        .await
        .unwrap();
    assert_eq!(response.status(), 200);
    response.text().await.unwrap()
}

/// A database on a server of its own, whose role is no superuser, and so cannot install pgvector.
async fn hosted(server: &Server) -> Database {
    let database = &server.database;
    database
        .run("CREATE ROLE app LOGIN CREATEDB CREATEROLE PASSWORD 'p@ss'")
        .await;
    database.run("CREATE DATABASE app OWNER app").await;
    let (_, address) = database.url.split_once('@').unwrap();
    Database {
        url: format!(
            "postgres://app:p%40ss@{}",
            address.replace("/postgres?", "/app?")
        ),
    }
}

#[tokio::test]
async fn a_backup_taken_under_load_moves_everything_to_another_server_and_back() {
    let gateway = Setup::embedded().start().await;
    let upstream = Upstream::ok().await;
    let auth = json!({"cost_cents": 1, "auth": {"type": "bearer", "secret": "hush-hush"}});
    let agent = gateway.connected(with(source(&upstream.url), auth)).await;
    let dba = gateway.dba(json!({})).await;
    let keeper = gateway
        .agent("keeper", json!({"memory_enabled": true}))
        .await;
    gateway.top_up(100_000).await;
    agent.get_item("1").await.assert_success();
    let migration = json!({"name": "tables", "sql": TABLES});
    dba.db("apply_migration", migration.clone())
        .await
        .assert_success();
    keeper
        .call(
            "agnt_memory_remember",
            json!({"content": "Zoë lives in Oslo"}),
        )
        .await
        .assert_success();
    upload(&gateway, "large.txt", "ab".repeat(1_000_000)).await;
    upload(&gateway, "busy.txt", "version".into()).await;
    assert_eq!(gateway.balance().await, "99999");

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("first.tar");
    let is_done = AtomicBool::new(false);
    let load = async {
        while !is_done.load(Relaxed) {
            agent.get_item("1").await.assert_success();
            upload(&gateway, "busy.txt", "version".into()).await;
        }
    };
    let back_up = async {
        let outcome = run("backup", &file, &gateway.setup).await;
        is_done.store(true, Relaxed);
        outcome.unwrap();
    };
    tokio::join!(load, back_up);
    drop(gateway);

    let check = async |restored: &Gateway| {
        agent.at(restored).get_item("2").await.assert_success();
        assert_eq!(
            upstream.last().headers()["authorization"],
            "Bearer hush-hush"
        );
        let totals = restored
            .items("usage/totals?by=tool&tool=connection_api_get")
            .await;
        let calls = totals[0]["calls"].as_u64().unwrap();
        assert!(calls >= 2);
        assert_eq!(restored.balance().await, (100_000 - calls).to_string());
        assert_eq!(
            restored.show("replicas").await["items"]
                .as_array()
                .unwrap()
                .len(),
            1
        );
        let dba = dba.at(restored);
        assert_eq!(dba.sql_value("SELECT n FROM t WHERE name = 'ZOë'").await, 7);
        assert_eq!(dba.sql_value(r#"SELECT n FROM "toolgate x".u"#).await, 8);
        assert_eq!(dba.sql_value("SELECT doubled FROM events").await, 2);
        for column in ["at", "due"] {
            let late = dba
                .migrate(&format!(
                    "INSERT INTO events (n, {column}) VALUES (1, '2000-01-01')"
                ))
                .await;
            assert!(late.error_contains("check constraint"));
        }
        assert!(
            dba.sql("SELECT * FROM hidden")
                .await
                .error_contains("permission denied")
        );
        assert_eq!(
            dba.db("apply_migration", migration.clone()).await.json()["already_applied"],
            true
        );
        dba.migrate(&format!(
            "CREATE TABLE later{calls} AS SELECT nextval('t_id_seq') > 1 AS is_later"
        ))
        .await
        .assert_success();
        assert_eq!(
            dba.sql_value(&format!("SELECT is_later FROM later{calls}"))
                .await,
            true
        );
        let found = keeper
            .at(restored)
            .call("agnt_memory_search", json!({"query": "Oslo"}))
            .await;
        assert_eq!(found.json()["items"][0]["content"], "Zoë lives in Oslo");
        assert_eq!(
            download(restored, "large.txt").await,
            "ab".repeat(1_000_000)
        );
        assert_eq!(download(restored, "busy.txt").await, "version");
    };
    let server = Server::start().await;
    let own = Setup::on(&hosted(&server).await);
    run("restore", &file, &own).await.unwrap();
    let restored = own.start().await;
    check(&restored).await;

    let file = folder.path().join("second.tar");
    run("backup", &file, &restored.setup).await.unwrap();
    let embedded = Setup::embedded();
    run("restore", &file, &embedded).await.unwrap();
    let keyless = embedded.clone().variable("TOOLGATE_SECRET_KEY", "");
    assert!(
        keyless
            .startup_error()
            .contains("secret key that is not here")
    );
    assert!(!embedded.folder.path().join("secret-key").exists());
    check(&embedded.start().await).await;
}

#[tokio::test]
async fn a_backup_with_a_schema_of_its_own_and_a_large_object_moves_to_the_embedded_server() {
    let server = Server::start().await;
    let database = hosted(&server).await;
    database.run("CREATE SCHEMA app").await;
    let gateway = Setup::on(&database).start().await;
    let dba = gateway.dba(json!({})).await;
    let tables = "CREATE TABLE t (n int CHECK (n > 0)); INSERT INTO t VALUES (7); SELECT lo_from_bytea(0, 'x')";
    dba.migrate(tables).await.assert_success();
    assert_eq!(
        database
            .count("pg_tables WHERE schemaname = 'public'")
            .await,
        0
    );
    let file = gateway.setup.folder.path().join("backup.tar");
    run("backup", &file, &gateway.setup).await.unwrap();

    let embedded = Setup::embedded();
    run("restore", &file, &embedded).await.unwrap();
    let restored = embedded.start().await;
    assert_eq!(dba.at(&restored).sql_value("SELECT n FROM t").await, 7);
}

async fn small_backup(setup: Setup) -> (Gateway, PathBuf) {
    let gateway = setup.start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    upload(&gateway, "a.txt", "some content".into()).await;
    let file = gateway.setup.folder.path().join("backup.tar");
    run("backup", &file, &gateway.setup).await.unwrap();
    (gateway, file)
}

#[tokio::test]
async fn a_restore_writes_nothing_from_a_damaged_file_with_a_wrong_key_or_into_a_used_place() {
    let (gateway, file) = small_backup(Setup::new().await).await;
    assert!(
        run("backup", &file, &gateway.setup)
            .await
            .unwrap_err()
            .contains("exists")
    );
    let whole = std::fs::read(&file).unwrap();
    let find = |part: &[u8]| whole.windows(part.len()).position(|window| window == part);
    assert_eq!(find(&[b'A'; 43]), None);

    let empty = Setup::embedded();
    let changed = |at: usize| [&whole[..at], b"~", &whole[at + 1..]].concat();
    let damaged = [
        changed(find(b"some content").unwrap()),
        changed(find(b"key_marks").unwrap()),
        changed(3),
        whole[..whole.len() / 2].to_vec(),
        whole[..find(b"sha256\0").unwrap()].to_vec(),
        Vec::new(),
    ];
    let copy = file.with_extension("copy");
    for content in damaged {
        std::fs::write(&copy, content).unwrap();
        let error = run("restore", &copy, &empty).await.unwrap_err();
        assert!(error.contains("is damaged"), "{error}");
    }
    for (key, message) in [
        ("B".repeat(42) + "A=", "not the secret key"),
        (String::new(), "needs the secret key"),
    ] {
        let error = run(
            "restore",
            &file,
            &empty.clone().variable("TOOLGATE_SECRET_KEY", key),
        )
        .await;
        assert!(error.unwrap_err().contains(message));
    }
    assert_eq!(empty.folder.path().read_dir().unwrap().count(), 0);

    let used = Setup::on(&gateway.setup.database);
    assert!(
        run("restore", &file, &used)
            .await
            .unwrap_err()
            .contains("not empty")
    );
    assert!(
        run("backup", &copy.with_extension("new"), &empty)
            .await
            .unwrap_err()
            .contains("has no database")
    );
}

#[tokio::test]
async fn a_restore_that_fails_can_be_repeated_and_never_touches_anothers_databases() {
    let gateway = Setup::embedded().start().await;
    let dba = gateway.dba(json!({})).await;
    let unloadable = "CREATE FUNCTION once(n int) RETURNS int LANGUAGE sql IMMUTABLE AS $$ SELECT n / (current_setting('application_name') <> 'psql')::int $$;
        CREATE TABLE t AS SELECT 1 AS n; CREATE INDEX ON t (once(n))";
    dba.migrate(unloadable).await.assert_success();
    let id = gateway.show("workspaces/acme").await["id"].take();
    let stopped = gateway.stop();
    let file = stopped.folder.path().join("backup.tar");
    run("backup", &file, &stopped).await.unwrap();

    let server = Server::start().await;
    let target = Setup::on(&server.database);
    let name = format!("tg_{}", text(&id).replace('-', ""));
    server
        .database
        .run(&format!("CREATE DATABASE {name}"))
        .await;
    assert!(
        run("restore", &file, &target)
            .await
            .unwrap_err()
            .contains("already")
    );
    server.database.run(&format!("DROP DATABASE {name}")).await;

    let error = run("restore", &file, &target).await.unwrap_err();
    assert!(
        error.contains(&format!("--skip-database {}", text(&id)))
            && error.contains("division by zero"),
        "{error}"
    );
    assert_eq!(
        server
            .database
            .count("pg_database WHERE datname LIKE 'tg\\_%'")
            .await,
        0
    );
    let mut restore = command();
    restore
        .arg("restore")
        .arg(&file)
        .args(["--skip-database", text(&id), "--data-dir"])
        .arg(target.folder.path());
    run_successfully(restore.env("DATABASE_URL", &server.database.url));
    assert_eq!(
        dba.at(&target.start().await)
            .sql_value("SELECT to_regclass('t') IS NULL")
            .await,
        true
    );
}

/// Sends `signal` once one of the server's sessions matches the condition `waits`.
async fn interrupt(
    mut command: tokio::process::Command,
    signal: Signal,
    database: &Database,
    waits: &str,
) {
    command.kill_on_drop(true).stderr(Stdio::piped());
    let child = command.spawn().unwrap();
    let waiting = format!("pg_stat_activity WHERE {waits}");
    eventually("it waits", async || database.count(&waiting).await == 1).await;
    kill(Pid::from_raw(child.id().unwrap().cast_signed()), signal).unwrap();
    let output = child.wait_with_output().await.unwrap();
    let printed = String::from_utf8(output.stderr).unwrap();
    assert!(printed.ends_with("it was interrupted\n"), "{printed}");
    assert_eq!(output.status.code(), Some(1));
}

#[tokio::test]
async fn an_interrupted_backup_leaves_no_file() {
    let setup = Setup::new().await.start().await.stop();
    let mut blocker = setup.database.connect().await;
    let lock = sqlx::raw_sql("BEGIN; LOCK site_polls");
    lock.execute(&mut blocker).await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    let backup = command_on("backup", &folder.path().join("backup.tar"), &setup);
    let waits = "datname = current_database() AND application_name = 'pg_dump' AND wait_event_type = 'Lock'";
    interrupt(backup, Signal::SIGTERM, &setup.database, waits).await;
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn an_interrupted_restore_leaves_no_database() {
    let gateway = Setup::embedded().start().await;
    let dba = gateway.dba(json!({})).await;
    let slow_to_load = "CREATE FUNCTION slow(n int) RETURNS int LANGUAGE sql IMMUTABLE AS $$
            SELECT n FROM pg_sleep(600 * (current_setting('application_name') = 'psql')::int) $$;
        CREATE TABLE t AS SELECT 1 AS n; CREATE INDEX ON t (slow(n))";
    dba.migrate(slow_to_load).await.assert_success();
    let stopped = gateway.stop();
    let file = stopped.folder.path().join("backup.tar");
    run("backup", &file, &stopped).await.unwrap();

    let server = Server::start().await;
    let target = Setup::on(&server.database);
    let restore = command_on("restore", &file, &target);
    interrupt(
        restore,
        Signal::SIGINT,
        &server.database,
        "wait_event = 'PgSleep'",
    )
    .await;
    let left = server
        .database
        .count("pg_database WHERE datname LIKE 'tg\\_%'");
    assert_eq!(left.await, 0);
}

#[tokio::test]
async fn no_object_is_deleted_while_a_backup_runs() {
    let (gateway, _) = small_backup(Setup::new().await).await;
    let database = &gateway.setup.database;
    // It stops the next backup in `pg_dump`, after its snapshot.
    let mut blocker = database.connect().await;
    sqlx::raw_sql("BEGIN; LOCK site_polls")
        .execute(&mut blocker)
        .await
        .unwrap();
    let file = gateway.setup.folder.path().join("second.tar");
    let replace = async {
        let waiting = "pg_stat_activity WHERE datname = current_database() AND application_name = 'pg_dump' AND wait_event_type = 'Lock'";
        eventually("the backup waits", async || {
            database.count(waiting).await == 1
        })
        .await;
        upload(&gateway, "a.txt", "newer".into()).await;
        let overdue = "files WHERE discard_at < now() - interval '3 s'";
        eventually("the old object is overdue", async || {
            database.count(overdue).await == 1
        })
        .await;
        drop(blocker);
    };
    let (outcome, ()) = tokio::join!(run("backup", &file, &gateway.setup), replace);
    outcome.unwrap();
    eventually("the old object is deleted", async || {
        database.count("files").await == 1
    })
    .await;

    let target = Setup::new().await;
    run("restore", &file, &target).await.unwrap();
    assert_eq!(
        download(&target.start().await, "a.txt").await,
        "some content"
    );
}

#[tokio::test]
async fn memories_keep_their_vectors_or_lose_only_those() {
    let embedder = crate::agent_memory::embedder(Arc::new(AtomicBool::new(true))).await;
    let with_embedder = |setup| crate::agent_memory::with_embedder(setup, &embedder, "small");
    let gateway = with_embedder(Setup::embedded()).start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let agent = gateway.agent("bot", json!({"memory_enabled": true})).await;
    let store = json!({"store": [{"content": "a dog"}, {"content": "some tea"}]});
    agent
        .call("agnt_memory_commit", store)
        .await
        .assert_success();
    let file = gateway.setup.folder.path().join("backup.tar");
    run("backup", &file, &gateway.setup).await.unwrap();

    let server = Server::start().await;
    for (target, query, mode) in [
        (Setup::embedded(), "pet", "hybrid"),
        (Setup::on(&hosted(&server).await), "dogs", "full_text"),
    ] {
        run("restore", &file, &target).await.unwrap();
        let restored = with_embedder(target).start().await;
        let found = agent
            .at(&restored)
            .call("agnt_memory_search", json!({ "query": query }))
            .await
            .json();
        assert_eq!(
            (text(&found["mode"]), text(&found["items"][0]["content"])),
            (mode, "a dog")
        );
    }
}
