//! The sizes and counts of `docs/limits.md`, each at its limit and just past it.

use tokio::io::AsyncWriteExt;

use crate::support::*;

const KB: usize = 1 << 10;
const MB: usize = 1 << 20;

async fn holds(what: &str, limit: usize, accepts: impl AsyncFn(usize) -> bool) {
    holds_within(what, limit, 0, accepts).await;
}

/// `slack` is for a limit that also counts what wraps the value.
async fn holds_within(what: &str, limit: usize, slack: usize, accepts: impl AsyncFn(usize) -> bool) {
    assert!(accepts(limit - slack).await, "{what}: refused below its limit");
    assert!(!accepts(limit + 1).await, "{what}: taken past its limit");
}

fn x(len: usize) -> String {
    "x".repeat(len)
}

fn keyed(count: usize, value: impl Fn(usize) -> Value) -> Value {
    (0..count).map(|n| (format!("n{n}"), value(n))).collect()
}

/// Whether it is taken, given that a refusal is a 4xx.
async fn takes(gateway: &Gateway, request: &str, body: Value) -> bool {
    let (status, answer) = gateway.ask(&request.replacen(' ', " workspaces/acme/", 1), body).await;
    assert!(status < 500, "{answer}");
    status == 200
}

#[tokio::test]
async fn of_an_agents_requests() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({})).await;
    let post = async |body: String| agent.post().body(body).send().await.is_ok_and(|answer| answer.status() == 200);
    let ping = |value: String| format!(r#"{{"jsonrpc":"2.0","id":1,"method":"ping","x":{value}}}"#);
    holds("a request", 4 * MB, async |len| post(ping(" ".repeat(len - ping("1".into()).len()) + "1")).await).await;
    holds("nesting", 128, async |depth| post(ping("[".repeat(depth - 1) + &"]".repeat(depth - 1))).await).await;
    holds("a number", 400, async |len| post(ping("7".repeat(len))).await).await;
    holds("an exponent", 999, async |exponent| post(ping(format!("1e{exponent}"))).await).await;
    holds("a batch", 32, async |len| post(format!("[{}]", vec![ping("1".into()); len].join(","))).await).await;
    let with_header = async |len| {
        agent.legacy("ping", json!({})).header("x", x(len)).send().await.is_ok_and(|answer| answer.status() == 200)
    };
    holds_within("headers", 64 * KB, KB, with_header).await;
    let keeps = async |len| {
        let refused = gateway.client.post(&agent.url).body(x(len)).send().await.unwrap();
        !refused.headers().contains_key("connection")
    };
    holds("a refused body", 64 * KB, keeps).await;
    let bursts = async |count| {
        let limited =
            gateway.agent(&format!("a{count}"), json!({"rate_limit": {"per_second": 0.001, "burst": 5}})).await;
        futures_util::future::join_all((0..count).map(|_| limited.status())).await.iter().all(|status| *status == 200)
    };
    holds("a burst", 5, bursts).await;
}

#[tokio::test]
async fn of_upstreams() {
    let upstream = raw(async |mut stream| {
        let head = read_head(&mut stream).await;
        let (kind, size) = head["GET /items/".len()..].split(' ').next().unwrap().split_once('-').unwrap();
        let (status, headers, body) = match (kind, size.parse().unwrap_or(0)) {
            ("hops", left @ 1..) => (307, format!("location: /items/hops-{}\r\n", left - 1), 0),
            ("headers", count) => (200, "a: b\r\n".repeat(count - 2), 0),
            ("head", len) => (200, format!("a: {}\r\n", x(len)), 0),
            ("error", len) => (500, String::new(), len),
            (_, len) => (200, String::new(), len),
        };
        let answer =
            format!("HTTP/1.1 {status} X\r\nconnection: close\r\n{headers}content-length: {body}\r\n\r\n{}", x(body));
        drop(stream.write_all(answer.as_bytes()).await);
    });
    let gateway = Gateway::start().await;
    let agent = gateway.connected(source(&format!("http://{}", upstream.await))).await;
    for (kind, limit, slack) in [("hops", 5, 0), ("headers", 128, 0), ("head", 64 * KB, KB), ("body", 16 * MB, 0)] {
        holds_within(kind, limit, slack, async |size| agent.get(&format!("{kind}-{size}")).await.is_success()).await;
    }
    holds("a target", 60_000, async |len| agent.get(&format!("x-{}", x(len - "/items/x-".len()))).await.is_success())
        .await;
    holds("an error's body", 16 * KB, async |len| agent.get(&format!("error-{len}")).await.error()["body"] == x(len))
        .await;
}

#[tokio::test]
async fn of_the_config() {
    let gateway = Gateway::start().await;
    gateway.dba(json!({})).await;
    let put = async |path: &str, body| takes(&gateway, &format!("PUT {path}?dry_run"), body).await;
    let api = |more| with(source("http://127.0.0.1:9"), more);
    let spec = |more| api(json!({"openapi": {"inline": with(json!({"openapi": "3.1.0"}), more)}}));
    holds("a slug", 63, async |len| put(&format!("agents/{}", x(len)), json!({})).await).await;
    holds("patterns", 20_000, async |count| put("agents/a", json!({"exclude_tools": vec!["a"; count]})).await).await;
    let secret = |len| api(json!({"auth": {"type": "bearer", "secret": x(len)}}));
    holds("a secret", 16 * KB, async |len| put("connections/a", secret(len)).await).await;
    let has_its_tool = async |count: usize| {
        let parameters = Value::from_iter((0..count).map(|n| json!({"name": format!("p{n}"), "in": "query"})));
        let paths = json!({"/a": {"get": {"parameters": parameters}}, "/b": {"get": {}}});
        gateway.admin("PUT workspaces/acme/connections/wide", spec(json!({ "paths": paths }))).await;
        gateway.items("tools").await.len() == 2
    };
    holds("parameters", 2_000, has_its_tool).await;
    let paths = |count| Value::from_iter((0..count).map(|n| (format!("/{n}"), json!({"get": {}}))));
    holds("operations", 50_000, async |count| put("connections/a", spec(json!({"paths": paths(count)}))).await).await;

    let tool = |n: usize, more| with(json!({"name": format!("t{n}"), "description": "d", "execute_js": "1"}), more);
    let site = async |count, more: Value| {
        put("sites/a", json!({"tools": Value::from_iter((0..count).map(|n| tool(n, more.clone())))})).await
    };
    holds("a site's tools", 1_000, async |count| site(count, json!({})).await).await;
    holds("a script", 64 * KB, async |len| site(1, json!({"execute_js": x(len)})).await).await;
    holds("segments", 32, async |count| site(1, json!({"path": "/a".repeat(count)})).await).await;
    holds_within("a site", 4 * MB, 64 * KB, async |len| site(128, json!({"execute_js": x(len / 128)})).await).await;

    let code = |len: usize| format!("export default () => 1;{}", " ".repeat(len - 23));
    holds("a skill", MB, async |len| put("skills/a", json!({"description": "d", "source": code(len)})).await).await;
    let list = |count| json!({"key_field": "n0", "fields": keyed(count, |_| json!("a"))});
    holds("a list's fields", 500, async |count| put("lead-lists/a", list(count)).await).await;
}

#[tokio::test]
async fn of_the_admin_api() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({"lead_lists": {"people": {"key_field": "id"}}})).await;
    holds("a page", 1_000, async |limit| takes(&gateway, &format!("GET keys?limit={limit}"), Value::Null).await).await;
    let top_up = |len| json!({"amount_cents": 1, "idempotency_key": x(len)});
    holds("a top-up's key", 200, async |len| takes(&gateway, "POST credits", top_up(len)).await).await;
    holds("a file's name", 1_000, async |len| takes(&gateway, &format!("PUT files/{}", x(len)), json!(1)).await).await;
    let add_key = async |_| takes(&gateway, "POST keys", json!({"scope": "workspace"})).await;
    for count in 1..100 {
        assert!(add_key(count).await);
    }
    holds("keys", 100, add_key).await;

    let answers = async |len| {
        let id = agent.call("escalate_to_human", json!({"question": "?"})).await.json()["escalation_id"].take();
        takes(&gateway, &format!("POST escalations/{}/answer", text(&id)), json!({"answer": x(len)})).await
    };
    holds("an answer", 64 * KB, answers).await;
    let import = async |csv: String| {
        let request = gateway
            .client
            .post(format!("{}/admin/v1/workspaces/acme/lead-lists/people/leads.csv?dry_run", gateway.url));
        request.bearer_auth(TOKEN).body(csv).send().await.unwrap().status() == 200
    };
    holds("a lead's key", 1_000, async |len| import(format!("id\n{}", x(len))).await).await;
    holds("a lead's status", 100, async |len| import(format!("id,status\na,{}", x(len))).await).await;
    holds("a lead's notes", 64 * KB, async |len| import(format!("id,notes\na,{}", x(len))).await).await;
    holds_within("a lead's fields", 64 * KB, 64, async |len| import(format!("id,more\na,{}", x(len))).await).await;
}

#[tokio::test]
async fn of_built_in_tools() {
    let (gateway, endpoint) = (Gateway::start().await, Upstream::ok().await);
    let code = "export default async ({len, calls = 0}, tools) => {
        while (calls--) await tools.call('agnt_skill_manifest', {});
        return 'x'.repeat(len) }";
    let dba = gateway
        .dba(json!({"webhooks": {"ops": {"url": endpoint.url}}, "skills": {"s": {"description": "d", "source": code}}}))
        .await;
    let agent =
        gateway.agent("a", json!({"memory_enabled": true, "code_execution": {"enabled": true, "skills": ["s"]}})).await;
    let works = async |tool: &str, arguments| agent.call(tool, arguments).await.is_success();

    let skill = async |input| works("agnt_typescript_run_skill", json!({"skill": "s", "input": input})).await;
    holds_within("a skill's result", MB, 64, async |len| skill(json!({ "len": len })).await).await;
    holds("a skill's calls", 1_000, async |calls| skill(json!({ "calls": calls })).await).await;
    holds("a memory", 8_000, async |len| works("agnt_memory_remember", json!({"content": x(len)})).await).await;
    holds("a commit", 200, async |count| {
        works("agnt_memory_commit", json!({"store": vec![json!({"content": "a"}); count]})).await
    })
    .await;
    holds("a message", 64 * KB, async |len| {
        works("agnt_webhooks_send", json!({"endpoint": "ops", "text": x(len)})).await
    })
    .await;

    let is_whole = async |sql: String| dba.sql(&sql).await.0.to_string().contains("last");
    holds("rows", 1_000, async |count| {
        is_whole(format!("SELECT CASE n WHEN {count} THEN 'last' END FROM generate_series(1, {count}) n")).await
    })
    .await;
    holds_within("a result", MB, KB, async |len| is_whole(format!("SELECT repeat('x', {len}) || 'last'")).await).await;
    dba.migrate("CREATE TABLE t (n int)").await.json();
    holds("values", 30_000, async |count| {
        dba.db("insert", json!({"table": "t", "rows": vec![json!({"n": 1}); count]})).await.is_success()
    })
    .await;
}
