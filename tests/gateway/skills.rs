//! Skills, and the sandbox that they run in.

use crate::support::*;

fn skill(source: &str) -> Value {
    json!({"description": "Does a job", "source": source})
}

/// Starts a gateway whose agent `bot` has `skills` and `settings`. The connection `api` costs a cent and has three pages.
async fn deploy(skills: Value, settings: Value) -> (Gateway, Agent) {
    let upstream = Upstream::start(|request| {
        let id = request.uri().path().trim_start_matches("/items/");
        let Ok(page) = id.parse::<u8>() else {
            return respond(404, &[], "gone");
        };
        let more = page < 3;
        let body = format!(r#"{{"id":9007199254740993,"amount":{page},"more":{more}}}"#);
        respond(200, &[("content-type", "application/json")], body)
    })
    .await;
    let gateway = Gateway::start().await;
    let api = with(source(&upstream.url), json!({"cost_cents": 1}));
    gateway
        .admin(
            "PUT workspaces/acme",
            json!({"connections": { "api": api }, "skills": skills}),
        )
        .await;
    gateway.top_up(100).await;
    let attached: Vec<_> = skills
        .as_object()
        .unwrap()
        .keys()
        .filter(|name| *name != "unattached")
        .collect();
    let config =
        json!({"tools": ["*_get"], "code_execution": {"enabled": true, "skills": attached}});
    let agent = gateway.agent("bot", with(config, settings)).await;
    (gateway, agent)
}

async fn run(agent: &Agent, skill: &str, input: Value) -> Outcome {
    agent
        .call(
            "agnt_typescript_run_skill",
            json!({"skill": skill, "input": input}),
        )
        .await
}

#[tokio::test]
async fn a_skill_pages_through_an_api_as_its_agent() {
    let total = r#"
        import type { Never } from "./types";
        interface Page { id: string; amount: number; more: boolean }
        enum Unit { Cents = "cents" }
        class Sum { constructor(public value: number) {} }
        export default async function (input: { from: number }, tools: any) {
          const sum = new Sum(0);
          for (let page = input.from; ; page++) {
            const { id, amount, more } = (await tools.call("connection_api_get", { id: page })) as Page;
            console.log("page", page, { amount });
            sum.value += amount;
            if (!more) return { id, total: sum.value, unit: Unit.Cents, big: 2n ** 64n };
          }
        }"#;
    let schema = json!({"type": "object", "required": ["from"], "properties": {"from": {"type": "integer"}}});
    let tries = "export default (calls, tools) => Promise.all(calls.map(([name, args]) => tools.call(name, args).catch((error) => error.code)))";
    let skills = json!({"total": with(skill(total), json!({ "input_schema": schema })), "tries": skill(tries), "unattached": skill(tries)});
    let (gateway, agent) = deploy(
        skills,
        json!({"always_ask": ["agnt_files_list"], "approval_wait_seconds": 0, "budget": {"cents_per_day": 3}}),
    )
    .await;
    let manifest = agent.call("agnt_skill_manifest", json!({})).await.json()["skills"].take();
    assert_eq!(
        column(manifest.as_array().unwrap(), "name"),
        json!(["total", "tries"])
    );
    assert_eq!(manifest[0]["input_schema"], schema);

    let result = json!({"id": "9007199254740993", "total": 5, "unit": "cents", "big": "18446744073709551616"});
    let console = [r#"page 2 {"amount":2}"#, r#"page 3 {"amount":3}"#];
    assert_eq!(
        run(&agent, "total", json!({"from": 2})).await.json(),
        json!({"result": result, "console": console})
    );
    assert_eq!(
        column(&gateway.usage("").await, "provider_id"),
        json!(["skills", "api", "api", "skills"])
    );
    assert_eq!(gateway.balance().await, "98");
    assert!(run(&agent, "total", json!({})).await.error_contains("from"));
    assert_eq!(
        run(&agent, "unattached", json!([])).await.error_code(),
        "NOT_FOUND"
    );

    let calls = json!([["connection_api_post", {"id": "1"}], ["connection_api_get", {}], ["connection_api_get", {"id": "x"}]]);
    assert_eq!(
        run(&agent, "tries", calls).await.json()["result"],
        json!(["NOT_FOUND", "INVALID_ARGUMENTS", "UPSTREAM_ERROR"])
    );
    let held = run(&agent, "tries", json!([["agnt_files_list", {}]])).await;
    assert_eq!(held.error_code(), "APPROVAL_REQUIRED");
    let error = run(&agent, "total", json!({"from": 1})).await.error();
    assert!(
        text(&error["message"]).starts_with("line 9: Error: connection_api_get: BUDGET_EXCEEDED"),
        "{error}"
    );
    assert!(error["console"][0].is_string(), "{error}");

    gateway
        .admin(
            "PUT workspaces/acme/skills/tries",
            skill("export default () => 'edited'"),
        )
        .await;
    assert_eq!(
        run(&agent, "tries", json!([])).await.json()["result"],
        "edited"
    );
    gateway
        .admin("DELETE workspaces/acme/skills/tries", Value::Null)
        .await;
    assert_eq!(
        run(&agent, "tries", json!([])).await.error_code(),
        "NOT_FOUND"
    );
}

#[tokio::test]
async fn a_skill_that_misbehaves_gets_a_clear_error() {
    let cases = [
        ("() => { for (;;); }", "within 1 s"),
        ("() => /(a+)+$/.test('a'.repeat(99) + 'b')", "within 1 s"),
        (
            "() => Array.prototype.indexOf.call({ length: 2 ** 53 - 1 }, 1)",
            "within 1 s",
        ),
        (
            "() => { for (const all = []; ; ) all.push('x'.repeat(1e6) + all.length); }",
            "128 MB",
        ),
        ("() => new Uint8Array(1e9)", "128 MB"),
        ("function again(): number { return again() + 1; }", "stack"),
        ("() => eval('('.repeat(300000))", "stack"),
        ("() => 'x'.repeat(2e6)", "larger than 1 MB"),
        ("() => 'x'.repeat(2e7)", "more than 8 MB"),
        ("() => new Promise(() => {})", "nothing will ever settle"),
        (
            "() => { const a: any = {}; a.a = a; return a; }",
            "circular",
        ),
        ("() => { throw { why: 1 }; }", r#"{"why":1}"#),
        ("() => import('os')", "os"),
        (
            "(input: any) => {\n\n  type A = 1;\n\n  return input.b.c;\n}",
            "line 5: TypeError",
        ),
        (
            "async (_, tools) => { for (;;) await tools.call('agnt_credits_balance'); }",
            "1000 further calls",
        ),
        (
            "(_, tools) => tools.call('agnt_typescript_run_skill', { skill: 's15' })",
            "4 deep",
        ),
    ];
    let limited = |code: &str, cause: &str| {
        with(
            skill(&format!("export default {code}")),
            json!({"timeout_seconds": if cause == "within 1 s" { 1 } else { 55 }}),
        )
    };
    let skills = cases
        .iter()
        .enumerate()
        .map(|(index, (code, cause))| (format!("s{index}"), limited(code, cause)));
    let bare = "export default () => { for (let n = 0; n < 1e5; n++) console.log(n);
        return ['fetch', 'require', 'process', 'Deno', 'std', 'os', 'WebSocket'].filter((name) => name in globalThis); }";
    let (_gateway, agent) = deploy(
        skills.chain([("bare".into(), skill(bare))]).collect(),
        json!({}),
    )
    .await;
    for (index, (code, cause)) in cases.into_iter().enumerate() {
        let outcome = run(&agent, &format!("s{index}"), json!({})).await;
        assert!(
            outcome.error_contains(cause),
            "{code}: {}",
            outcome.error()["message"]
        );
    }
    let outcome = run(&agent, "bare", json!({})).await.json();
    assert_eq!(outcome["result"], json!([]));
    let last_line = outcome["console"].as_array().unwrap().last().unwrap();
    assert_eq!(last_line, "[the output was cut at 64 KB]");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_kernel_confines_a_skills_process() {
    let waits = "export default (_, tools) => tools.call('agnt_files_list')";
    let (gateway, agent) = deploy(
        json!({"waits": skill(waits)}),
        json!({"always_ask": ["agnt_files_list"], "approval_wait_seconds": 20}),
    )
    .await;
    let inspect = async {
        eventually("it waits", async || {
            !gateway.items("approvals").await.is_empty()
        })
        .await;
        let processes = std::fs::read_dir("/proc")
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let status = |process: &std::path::Path| {
            std::fs::read_to_string(process.join("status")).unwrap_or_default()
        };
        let child = processes
            .into_iter()
            .find(|process| status(process).contains(&format!("\nPPid:\t{}\n", gateway.pid())))
            .unwrap();
        assert!(
            status(&child).contains("\nSeccomp:\t2\n"),
            "{}",
            status(&child)
        );
        let limits = std::fs::read_to_string(child.join("limits")).unwrap();
        assert!(limits.contains(&format!(" {} ", 384 << 20)));
        assert_eq!(child.join("fd").read_dir().unwrap().count(), 3);
        assert_eq!(
            std::fs::read(child.join("environ")).unwrap(),
            b"MIMALLOC_ARENA_RESERVE=32MiB\0TZ=UTC0\0"
        );
        let approvals = gateway.items("approvals").await;
        gateway.approve(text(&approvals[0]["id"])).await;
    };
    let (outcome, ()) = tokio::join!(run(&agent, "waits", json!({})), inspect);
    assert_eq!(outcome.json()["result"]["items"], json!([]));
}

#[tokio::test]
async fn a_skill_is_checked_when_it_is_saved() {
    let (gateway, agent) = deploy(
        json!({"job": skill("\u{feff}export default () => 'good'\r\n")}),
        json!({}),
    )
    .await;
    for (bad, cause) in [
        (
            skill("export default () => {\r\n  let a: = 1;\r\n}"),
            "source: line 2:",
        ),
        (
            skill("\nimport fs from 'node:fs';\nexport default () => fs"),
            "line 2: a skill is one file",
        ),
        (
            skill("export const run = () => 1"),
            "default export must be a function",
        ),
        (
            skill("\n\nthrow new Error('early'); export default () => 1"),
            "line 3: Error: early",
        ),
        (skill(&"(".repeat(200_000)), "nests too deeply"),
        (
            with(
                skill("export default () => 1"),
                json!({"input_schema": {"type": "thing"}}),
            ),
            "input_schema",
        ),
        (
            json!({"description": "x", "source": {"file": "/etc/passwd"}}),
            "`file` is resolved by",
        ),
    ] {
        let (status, response) = gateway.request("PUT workspaces/acme/skills/job", bad).await;
        assert_eq!(status, 400, "{cause}: {response}");
        assert!(
            text(&response["error"]["message"]).contains(cause),
            "{cause}: {response}"
        );
    }
    assert_eq!(run(&agent, "job", json!({})).await.json()["result"], "good");
}

#[tokio::test]
async fn call_returns_only_the_body_and_call_all_adds_the_headers() {
    let upstream = Upstream::start(|_| respond(200, &[("link", "</items/2>")], "[1]")).await;
    let code = "export default async (_, tools) => [await tools.call('connection_api_get', {id: 1}), await tools.callAll('connection_api_get', {id: 1})]";
    let (gateway, agent) = deploy(json!({"page": skill(code)}), json!({})).await;
    gateway
        .admin("PUT workspaces/acme/connections/api", source(&upstream.url))
        .await;
    assert_eq!(
        run(&agent, "page", json!({})).await.json()["result"],
        json!([[1], [[1], {"status": 200, "headers": {"link": "</items/2>"}}]])
    );
}
