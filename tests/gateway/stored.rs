//! What users have stored: an earlier release's files, a newer one's, a backup, and all of it under a new secret key.

use std::path::Path;
use std::process::Command;

use crate::support::*;

fn succeeds(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

/// Each folder of `tests/fixtures` was written by `write` there, and is never changed.
#[tokio::test]
async fn what_each_release_stored_opens_whole() {
    let folders = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures")
        .read_dir()
        .unwrap();
    let folders: Vec<_> = folders
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_dir())
        .collect();
    assert!(!folders.is_empty());
    for folder in folders {
        let setup = Setup::new().await;
        let mut psql = setup.database.program("psql").await;
        succeeds(
            psql.args(["-X", "--set=ON_ERROR_STOP=1", &setup.database.url, "-f"])
                .arg(folder.join("database.sql")),
        );
        succeeds(
            Command::new("cp")
                .arg("-R")
                .arg(folder.join("data/."))
                .arg(setup.folder.path()),
        );
        let gateway = setup.start().await;

        let then: Value =
            serde_json::from_slice(&std::fs::read(folder.join("answers.json")).unwrap()).unwrap();
        for (path, answer) in then["admin"].as_object().unwrap() {
            assert_holds(&gateway.show(path).await, answer, path);
        }
        let agent = Agent::from(&then["agent"]).at(&gateway);
        assert_eq!(
            agent
                .call("agnt_files_read", json!({"name": "note.txt"}))
                .await
                .json()["text"],
            "kept"
        );
        let poll = gateway.get(text(&then["site"]["path"])).await;
        assert_eq!(poll.headers()["etag"], text(&then["site"]["etag"]));
        assert_holds(&read(poll).await.1, &then["site"]["body"], "the site");
        // With its secrets, so this also shows that they decrypt to what they were.
        let applied = gateway
            .admin(
                "POST apply",
                toolgate::harness::read_yaml(&folder.join("config.yaml")),
            )
            .await;
        assert_eq!(applied["changes"], json!([]));
    }
}

/// A later release may add fields.
fn assert_holds(now: &Value, then: &Value, path: &str) {
    match then {
        Value::Object(members) => members
            .iter()
            .for_each(|(key, then)| assert_holds(&now[key], then, &format!("{path} {key}"))),
        Value::Array(items) => {
            assert_eq!(now.as_array().map(Vec::len), Some(items.len()), "{path}");
            items
                .iter()
                .enumerate()
                .for_each(|(at, then)| assert_holds(&now[at], then, path));
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

#[tokio::test]
async fn a_newer_releases_spool_or_database_is_refused_by_name_and_left_alone() {
    let setup = Gateway::start().await.stop();
    let segment = setup
        .folder
        .path()
        .join(format!("spool/{}.spool", uuid::Uuid::nil()));
    std::fs::write(&segment, "toolgate spool 2\nrows").unwrap();
    assert!(
        setup
            .refusal()
            .contains("0000.spool was written by a newer toolgate")
    );
    std::fs::remove_file(segment).unwrap();
    setup
        .database
        .run("INSERT INTO _sqlx_migrations VALUES (9999, 'later', now(), true, '', 0)")
        .await;
    assert!(
        setup
            .refusal()
            .contains("written by a newer toolgate (it has migration 9999)")
    );
}

/// The commands are those of the manual.
#[tokio::test]
async fn a_backup_of_a_running_gateway_restores_on_another_server() {
    let (gateway, upstream, server) = (
        Setup::embedded().start().await,
        Upstream::ok().await,
        Server::start().await,
    );
    let auth = json!({"cost_cents": 1, "auth": {"type": "bearer", "secret": "hush-hush"}});
    let (agent, dba) = (
        gateway.connected(with(source(&upstream.url), auth)).await,
        gateway.dba(json!({})).await,
    );
    gateway.top_up(10).await;
    agent.get("1").await.json();
    dba.migrate("CREATE TABLE t AS SELECT 7 AS n").await.json();
    assert_eq!(gateway.balance().await, "9");

    let manual = include_str!("../../docs/operating.md");
    let script = manual
        .split("```")
        .filter_map(|block| block.strip_prefix("sh"))
        .filter(|block| block.contains("toolgate.sql"));
    let programs = server
        .database
        .program("")
        .await
        .get_program()
        .to_str()
        .unwrap()
        .to_owned();
    let (folder, path) = (
        gateway.setup.folder.path(),
        format!("{programs}:{}", std::env::var("PATH").unwrap()),
    );
    let variables = [
        ("DATA_DIR", folder.to_str().unwrap()),
        ("DATABASE_URL", &server.database.url),
        ("PATH", &path),
    ];
    succeeds(
        Command::new("sh")
            .arg("-ec")
            .arg(script.collect::<String>())
            .current_dir(folder)
            .envs(variables),
    );

    let restored = Setup::on(&server.database).start().await;
    agent.at(&restored).get("2").await.json();
    assert_eq!(
        upstream.last().headers()["authorization"],
        "Bearer hush-hush"
    );
    assert_eq!(
        (
            restored.balance().await,
            restored.usage("tool=connection_api_get").await.len()
        ),
        ("8".into(), 2)
    );
    assert_eq!(dba.at(&restored).value("SELECT n FROM t").await, 7);
}

#[tokio::test]
async fn the_secret_key_rotates_one_replica_at_a_time() {
    let upstream = Upstream::start(|_| {
        answer(
            200,
            &[],
            r#"{"access_token": "granted-once", "token_type": "Bearer"}"#,
        )
    })
    .await;
    let ([old, new], database) = (
        ["A", "E"].map(|digit| digit.repeat(43) + "="),
        Database::fresh().await,
    );
    let with_keys =
        |keys: &[&str]| Setup::on(&database).variable("TOOLGATE_SECRET_KEY", keys.join(","));
    let oauth = json!({"type": "oauth2", "flow": "client_credentials", "client_id": "a", "secret": "hush-hush", "token_url": upstream.url});
    let first = with_keys(&[&old, &new]).start().await;
    let agent = first
        .connected(with(
            source(&upstream.url),
            json!({"auth": oauth, "headers": {"x-key": {"secret": "hidden"}}}),
        ))
        .await;
    let dba = first.dba(json!({})).await;
    agent.get("1").await.json();
    dba.migrate("CREATE TABLE t AS SELECT 7 AS n").await.json();
    agent
        .call("agnt_files_upload", json!({"name": "a", "text": "x"}))
        .await
        .json();

    let second = with_keys(&[&new, &old]).start().await;
    second
        .admin(
            "PUT workspaces/acme/webhooks/ops",
            json!({"url": upstream.url}),
        )
        .await;
    first.show("workspaces/acme/webhooks/ops").await;
    let link = agent
        .at(&second)
        .call("agnt_files_get", json!({"name": "a"}))
        .await
        .json()["url"]
        .take();
    assert_eq!(
        first
            .get(text(&link).strip_prefix(&second.url).unwrap())
            .await
            .status(),
        200
    );
    drop(first);
    [&old, &new]
        .iter()
        .for_each(|only| assert!(with_keys(&[only]).refusal().contains("toolgate rekey")));

    let id = text(&second.show("workspaces/acme").await["id"]).replace('-', "");
    let password = format!("SELECT rolpassword FROM pg_authid WHERE rolname = 'tg_{id}_owner'");
    let before = database.text(&password).await;
    assert!(
        second
            .cli(&["rekey"])
            .await
            .unwrap()
            .starts_with("Encrypted 3 values")
    );
    assert_ne!(database.text(&password).await, before);
    assert!(
        with_keys(&[&old])
            .refusal()
            .contains("the secret key is not the one")
    );
    let third = with_keys(&[]);
    std::fs::write(
        third.folder.path().join("secret-key"),
        format!("\u{feff}{new}\r\n"),
    )
    .unwrap();
    let third = third.start().await;
    agent.at(&third).get("2").await.json();
    assert_eq!(
        (
            upstream.count(),
            upstream.last().headers()["x-key"].as_bytes()
        ),
        (3, &b"hidden"[..])
    );
    assert_eq!(dba.at(&third).value("SELECT n FROM t").await, 7);
}
