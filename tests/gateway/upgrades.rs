//! Opening the data that an earlier or a newer release stored.

use std::path::Path;
use std::process::Command;

use crate::support::*;

/// Each folder of `tests/fixtures` was written by the script `tests/fixtures/write`, and is never changed.
#[tokio::test]
async fn the_data_of_every_earlier_release_opens_intact() {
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
        run_successfully(
            psql.args(["-X", "--set=ON_ERROR_STOP=1", &setup.database.url, "-f"])
                .arg(folder.join("database.sql")),
        );
        run_successfully(
            Command::new("cp")
                .arg("-R")
                .arg(folder.join("data/."))
                .arg(setup.folder.path()),
        );
        let gateway = setup.start().await;

        let recorded: Value =
            serde_json::from_slice(&std::fs::read(folder.join("answers.json")).unwrap()).unwrap();
        for (path, response) in recorded["admin"].as_object().unwrap() {
            assert_includes(&gateway.show(path).await, response, path);
        }
        let agent = Agent::from(&recorded["agent"]).at(&gateway);
        let outcome = agent
            .call("agnt_files_read", json!({"name": "note.txt"}))
            .await;
        assert_eq!(outcome.json()["text"], "kept");
        let poll = gateway.get(text(&recorded["site"]["path"])).await;
        assert_eq!(poll.headers()["etag"], text(&recorded["site"]["etag"]));
        assert_includes(&read(poll).await.1, &recorded["site"]["body"], "the site");
        // The file has the secrets too, so an empty diff also shows that the stored secrets still decrypt.
        let applied = gateway
            .admin(
                "POST apply",
                toolgate::harness::read_yaml(&folder.join("config.yaml")),
            )
            .await;
        assert_eq!(applied["changes"], json!([]));
        let added_column = "pg_stats WHERE tablename = 'all_resources' AND attname = 'deleted_at'";
        assert_eq!(gateway.setup.database.count(added_column).await, 1);
    }
}

/// Asserts that `actual` has everything in `expected`. A later release may add fields.
fn assert_includes(actual: &Value, expected: &Value, path: &str) {
    match expected {
        Value::Object(members) => {
            for (key, member) in members {
                assert_includes(&actual[key], member, &format!("{path} {key}"));
            }
        }
        Value::Array(items) => {
            assert_eq!(actual.as_array().map(Vec::len), Some(items.len()), "{path}");
            for (index, item) in items.iter().enumerate() {
                assert_includes(&actual[index], item, path);
            }
        }
        _ => assert_eq!(actual, expected, "{path}"),
    }
}

#[tokio::test]
async fn a_newer_releases_spool_or_database_is_refused_and_left_intact() {
    let setup = Gateway::start().await.stop();
    let segment = setup
        .folder
        .path()
        .join(format!("spool/{}.spool", uuid::Uuid::nil()));
    std::fs::write(&segment, "toolgate spool 2\nrows").unwrap();
    assert!(
        setup
            .startup_error()
            .contains("0000.spool was written by a newer toolgate")
    );
    std::fs::remove_file(segment).unwrap();
    setup
        .database
        .run("INSERT INTO _sqlx_migrations VALUES (9999, 'later', now(), true, '', 0)")
        .await;
    assert!(
        setup
            .startup_error()
            .contains("written by a newer toolgate (it has migration 9999)")
    );
}
