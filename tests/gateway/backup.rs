//! Backing up and restoring, with the commands that `docs/operating.md` gives.

use std::process::Command;

use crate::support::*;

#[tokio::test]
async fn a_backup_of_a_running_gateway_restores_on_another_server() {
    let gateway = Setup::embedded().start().await;
    let upstream = Upstream::ok().await;
    let server = Server::start().await;
    let auth = json!({"cost_cents": 1, "auth": {"type": "bearer", "secret": "hush-hush"}});
    let agent = gateway.connected(with(source(&upstream.url), auth)).await;
    let dba = gateway.dba(json!({})).await;
    gateway.top_up(10).await;
    agent.get_item("1").await.assert_success();
    dba.migrate("CREATE TABLE t AS SELECT 7 AS n")
        .await
        .assert_success();
    assert_eq!(gateway.balance().await, "9");

    let manual = include_str!("../../docs/operating.md");
    let script = manual
        .split("```")
        .filter_map(|block| block.strip_prefix("sh"))
        .filter(|block| block.contains("toolgate.sql"));
    // With an empty name, the program's path is the folder of PostgreSQL's programs.
    let unnamed_program = server.database.program("").await;
    let programs = unnamed_program.get_program().to_str().unwrap();
    let folder = gateway.setup.folder.path();
    let path = format!("{programs}:{}", std::env::var("PATH").unwrap());
    let variables = [
        ("DATA_DIR", folder.to_str().unwrap()),
        ("DATABASE_URL", &server.database.url),
        ("PATH", &path),
    ];
    run_successfully(
        Command::new("sh")
            .arg("-ec")
            .arg(script.collect::<String>())
            .current_dir(folder)
            .envs(variables),
    );

    let restored = Setup::on(&server.database).start().await;
    agent.at(&restored).get_item("2").await.assert_success();
    assert_eq!(
        upstream.last().headers()["authorization"],
        "Bearer hush-hush"
    );
    assert_eq!(restored.balance().await, "8");
    assert_eq!(restored.usage("tool=connection_api_get").await.len(), 2);
    assert_eq!(dba.at(&restored).sql_value("SELECT n FROM t").await, 7);
}
