//! The command line, the examples and the demo.

use std::path::Path;
use std::process::Command;

use crate::support::*;

/// Returns standard output if the command succeeds, and standard error if it fails.
fn run(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    if output.status.success() {
        Ok(String::from_utf8(output.stdout).unwrap())
    } else {
        Err(String::from_utf8(output.stderr).unwrap())
    }
}

fn write(folder: &Path, files: &[(&str, &str)]) {
    for (name, text) in files {
        std::fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
        std::fs::write(folder.join(name), text).unwrap();
    }
}

#[test]
fn check_and_apply_report_every_error_with_its_file_line_and_key() {
    let folder = tempfile::tempdir().unwrap();
    let config = "workspaces:
  acme:
    connections:
      a: {openapi: {file: missing.yaml}}
      b:
        openapi: {file: spec.yaml}
        auth: {type: bearer, secret: {env: TOOLGATE_TEST_UNSET}}
    agents:
      bot:
        tols: []
";
    write(
        folder.path(),
        &[
            ("c.yaml", config),
            ("spec.yaml", "openapi: 3.0.0\npaths: {}"),
            ("broken.yaml", "a: [1\nb: 2"),
        ],
    );
    let check = |file| run(command().current_dir(&folder).args(["check", file])).unwrap_err();
    let expected = [
        "error: the config has 4 mistakes",
        "c.yaml:4:11: workspaces.acme.connections.a.openapi: cannot read missing.yaml",
        "c.yaml:5:7: workspaces.acme.connections.b.base_url: the spec names no server",
        "c.yaml:7:30: workspaces.acme.connections.b.auth.secret: the environment variable TOOLGATE_TEST_UNSET is not set",
        "c.yaml:10:9: workspaces.acme.agents.bot.tols: unknown key; the nearest known key is `tools`",
    ];
    let errors = run(command().current_dir(&folder).args(["apply", "c.yaml"])).unwrap_err();
    assert_eq!(errors.lines().count(), 5, "{errors}");
    for (line, start) in errors.lines().zip(expected) {
        assert!(line.starts_with(start), "{errors}");
    }
    let errors = check("c.yaml");
    assert!(
        errors.starts_with("error: the config has 3 mistakes")
            && !errors.contains("TOOLGATE_TEST_UNSET"),
        "{errors}"
    );
    assert!(check("broken.yaml").starts_with("error: broken.yaml:"));
}

#[test]
fn openapi_bundles_a_spec_that_is_split_over_files() {
    let folder = tempfile::tempdir().unwrap();
    let root = "openapi: 3.0.0\npaths:\n  /pets: {$ref: paths/pets.yaml}\n  /key: {$ref: key.pem}\ncomponents: {schemas: {Id: {type: integer}}}";
    let pets = "post: {operationId: addPet, requestBody: {content: {application/json: {schema: {$ref: '../pet.json#/Pet'}}}}}";
    let pet = r##"{"Pet": {"properties": {"id": {"$ref": "API.YAML#/components/schemas/Id"}, "tag": {"$ref": "#/Tag"}}}, "Tag": {"type": "array"}}"##;
    write(
        folder.path(),
        &[
            ("API.YAML", root),
            ("paths/pets.yaml", pets),
            ("pet.json", pet),
            ("key.pem", "get: {}"),
        ],
    );
    let show = |flags: &[&str]| {
        run(command()
            .arg("openapi")
            .arg(folder.path().join("API.YAML"))
            .args(["--slug", "zoo"])
            .args(flags))
        .unwrap()
    };
    let shown: Value = serde_json::from_str(&show(&["--json"])).unwrap();
    let fields = json!({"id": {"type": "integer"}, "tag": {"type": "array", "items": {}}});
    assert_eq!(
        shown["tools"][0]["inputSchema"]["properties"]["body"]["properties"],
        fields
    );
    assert_eq!(shown["skipped"][0]["operation"], "/key");
    let table = show(&[]);
    for part in [
        "connection_zoo_add_pet",
        "POST /pets (addPet) [1]",
        "[1] repaired: an array",
        "skipped /key",
    ] {
        assert!(table.contains(part), "{table}");
    }
}

#[tokio::test]
async fn every_example_checks_applies_and_exports() {
    let folder = tempfile::tempdir().unwrap();
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples");
    let configs: Vec<_> = examples
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_file())
        .collect();
    assert!(configs.len() >= 3);
    let gateway = Gateway::start().await;
    let toolgate = |arguments: &[&str]| {
        let secrets = ["TICKETS_KEY", "TICKETS_CLIENT_SECRET"].map(|name| (name, "example-secret"));
        let output = command()
            .env("TOOLGATE_SERVER", &gateway.url)
            .envs(secrets)
            .args(arguments)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        assert!(output.stderr.is_empty(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    for config in configs.iter().map(|path| path.to_str().unwrap()) {
        assert!(toolgate(&["check", config]).starts_with("valid"));
        assert!(
            toolgate(&["apply", config, "--dry-run"]).ends_with("dry run: nothing was changed\n")
        );
        assert!(toolgate(&["apply", config]).starts_with("create "));
        assert_eq!(toolgate(&["apply", config]), "no changes\n");
    }
    let exported = toolgate(&["export"]);
    assert!(!exported.contains("example-secret"));
    write(folder.path(), &[("export.yaml", &exported)]);
    assert_eq!(
        toolgate(&[
            "apply",
            "--prune",
            folder.path().join("export.yaml").to_str().unwrap()
        ]),
        "no changes\n"
    );
}

#[tokio::test]
async fn serve_applies_its_config_without_printing_keys_and_the_key_command_manages_them() {
    let setup = Setup::new().await;
    let file = setup.folder.path().join("c.yaml");
    write(
        setup.folder.path(),
        &[
            ("c.yaml", "workspaces: {acme: {agents: {bot: {}}}}"),
            ("bad.yaml", "workspaces:\n  acme:\n    data_apis: [gone]"),
        ],
    );
    let gateway = setup
        .flags(&["--config", file.to_str().unwrap()])
        .start()
        .await;
    assert!(!gateway.output().contains("tga_"));
    let toolgate = |arguments: &[&str]| {
        run(command()
            .current_dir(&*gateway.setup.folder)
            .args(arguments)
            .args(["--server", &gateway.url]))
    };

    let key = toolgate(&["key", "add", "--workspace", "acme", "--agent", "bot"]).unwrap();
    let agent = Agent::from(&with(
        gateway.show("workspaces/acme/agents/bot").await,
        json!({"key": key.trim()}),
    ));
    assert_eq!(agent.ping_status().await, 200);
    let listed = toolgate(&["key", "list", "--workspace", "acme"]).unwrap();
    let line = listed
        .lines()
        .find(|line| line.contains(&key[..10]))
        .unwrap();
    let id = line.split(' ').next().unwrap();
    toolgate(&["key", "revoke", "--workspace", "acme", id]).unwrap();
    assert_eq!(agent.ping_status().await, 401);
    assert!(
        toolgate(&["apply", "bad.yaml"])
            .unwrap_err()
            .contains("bad.yaml:3:17: workspaces.acme.data_apis[0]: there is no data API `gone`")
    );
}

#[tokio::test]
async fn the_demos_commands_work_when_pasted_and_its_keys_are_fresh() {
    let mut setup = Setup::embedded();
    setup.arguments = vec!["demo".into()];
    let demo = setup.start().await;
    eventually("the guide is printed", async || {
        demo.output().contains("Ctrl-C")
    })
    .await;
    let paste = |line: &str| {
        run(Command::new("sh")
            .env("NO_PROXY", "*")
            .env("no_proxy", "*")
            .args(["-c", line]))
        .unwrap()
    };
    let commands: Vec<_> = demo
        .output()
        .lines()
        .filter(|line| line.starts_with("curl "))
        .map(str::to_owned)
        .collect();
    let expected = [
        "data_catalog_search_products",
        "Stoneware mug",
        "connection_shop_cancel_order",
        r#""cost_cents":0.5"#,
        "996",
        "200 OK",
        "304 Not",
    ];
    assert_eq!(commands.len(), expected.len());
    for (line, part) in commands.iter().zip(expected) {
        assert!(paste(line).contains(part), "{line}");
    }

    let neighbour = Upstream::ok().await;
    let agent = demo.connected(source(&neighbour.url)).await;
    assert_eq!(agent.get_item("1").await.error_code(), "EGRESS_DENIED");
    let old_url = demo.url.clone();
    let again = demo.stop().start().await;
    assert!(paste(&commands[0].replace(&old_url, &again.url)).contains("UNAUTHORIZED"));
}

#[test]
fn check_needs_no_secrets() {
    let folder = tempfile::tempdir().unwrap();
    let unset = json!({"env": "TOOLGATE_TEST_UNSET"});
    let auth = json!({"auth": {"type": "basic", "secret": unset}, "headers": {"x-key": {"secret": {"file": "missing.key"}}}});
    let config = json!({"workspaces": {"acme": {
        "connections": {"api": with(source("https://api.example"), auth)},
        "webhooks": {"hook": {"url": unset, "secret": {"env": "TOOLGATE_TEST_EMPTY"}, "events": ["approval.pending"]}},
    }}});
    let file = save_with_bom(folder.path(), "c.json", &config.to_string());
    let output = command()
        .args(["check", &file])
        .env("TOOLGATE_TEST_EMPTY", "")
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .ends_with("were not checked: 4\n")
    );
}

#[test]
fn the_manual_has_each_command_with_its_flags() {
    let page = run(command().arg("manual")).unwrap();
    for part in [
        ".TH toolgate",
        ".SS toolgate source accept",
        r"\-\-show\-keys",
    ] {
        assert!(page.contains(part), "{part}");
    }
}

#[test]
fn a_strict_check_fails_on_a_guard_that_matches_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let agent = json!({"tools": ["*"], "exclude_tools": ["connection_api_pots"]});
    let config = json!({"workspaces": {"acme": {"connections": {"api": source("https://api.example")}, "agents": {"bot": agent}}}});
    let file = save_with_bom(folder.path(), "c.json", &config.to_string());
    assert!(run(command().args(["check", &file])).is_ok());
    assert!(
        run(command().args(["check", "--strict", &file]))
            .unwrap_err()
            .contains("connection_api_pots")
    );
}
