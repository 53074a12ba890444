//! The sizes and counts of `docs/limits.md`, each at its limit and just past it.

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::*;

const KB: usize = 1 << 10;
const MB: usize = 1 << 20;

async fn holds(what: &str, limit: usize, accepts: impl AsyncFn(usize) -> bool) {
    holds_within(what, limit, 0, accepts).await;
}

/// `slack` is for a limit that also counts what wraps the value.
async fn holds_within(
    what: &str,
    limit: usize,
    slack: usize,
    accepts: impl AsyncFn(usize) -> bool,
) {
    assert!(
        accepts(limit - slack).await,
        "{what}: refused below its limit"
    );
    assert!(!accepts(limit + 1).await, "{what}: taken past its limit");
}

fn x(len: usize) -> String {
    "x".repeat(len)
}

fn keyed(count: usize, value: impl Fn(usize) -> Value) -> Value {
    (0..count).map(|n| (format!("n{n}"), value(n))).collect()
}

/// Sends an admin request's head, and asks whether to send its body.
async fn announce(gateway: &Gateway, request: &str, len: usize) -> TcpStream {
    let mut stream = TcpStream::connect(&gateway.addresses()[0]).await.unwrap();
    let headers =
        format!("authorization: Bearer {TOKEN}\r\nexpect: 100-continue\r\ncontent-length: {len}");
    stream
        .write_all(format!("{request} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())
        .await
        .unwrap();
    stream
}

/// Whether it is taken, given that a refusal is a 4xx.
async fn takes(gateway: &Gateway, request: &str, body: Value) -> bool {
    let (status, answer) = gateway
        .ask(&request.replacen(' ', " workspaces/acme/", 1), body)
        .await;
    assert!(status < 500, "{answer}");
    status == 200
}

#[tokio::test]
async fn of_an_agents_requests() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({})).await;
    let post = async |body: String| {
        agent
            .post()
            .body(body)
            .send()
            .await
            .is_ok_and(|answer| answer.status() == 200)
    };
    let ping = |value: String| format!(r#"{{"jsonrpc":"2.0","id":1,"method":"ping","x":{value}}}"#);
    holds("a request", 4 * MB, async |len| {
        post(ping(" ".repeat(len - ping("1".into()).len()) + "1")).await
    })
    .await;
    holds("nesting", 128, async |depth| {
        post(ping("[".repeat(depth - 1) + &"]".repeat(depth - 1))).await
    })
    .await;
    holds("a number", 400, async |len| {
        post(ping("0.".to_owned() + &"7".repeat(len - 2))).await
    })
    .await;
    holds("an exponent", 999, async |exponent| {
        post(ping(format!("1e-{exponent}"))).await
    })
    .await;
    holds("a size", 308, async |exponent| {
        post(ping(format!("1e{exponent}"))).await
    })
    .await;
    holds("a batch", 32, async |len| {
        post(format!("[{}]", vec![ping("1".into()); len].join(","))).await
    })
    .await;
    let with_header = async |len| {
        agent
            .legacy("ping", json!({}))
            .header("x", x(len))
            .send()
            .await
            .is_ok_and(|answer| answer.status() == 200)
    };
    holds_within("headers", 64 * KB, KB, with_header).await;
    let keeps = async |len| {
        let refused = gateway
            .client
            .post(&agent.url)
            .body(x(len))
            .send()
            .await
            .unwrap();
        !refused.headers().contains_key("connection")
    };
    holds("a refused body", 64 * KB, keeps).await;
    let bursts = async |count| {
        let limited = gateway
            .agent(
                &format!("a{count}"),
                json!({"rate_limit": {"per_second": 0.001, "burst": 5}}),
            )
            .await;
        futures_util::future::join_all((0..count).map(|_| limited.status()))
            .await
            .iter()
            .all(|status| *status == 200)
    };
    holds("a burst", 5, bursts).await;
}

#[tokio::test]
async fn of_one_http2_connection_and_of_a_sites_rate() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = gateway.connected(source(&upstream.url)).await;
    let site = gateway
        .admin(
            "PUT workspaces/acme/sites/a",
            json!({"rate_limit": {"per_second": 0.001, "burst": 1}}),
        )
        .await;
    let poll = format!("/api/sites/{}/config", text(&site["public_id"]));
    holds("a site's burst", 1, async |_| {
        gateway.get(&poll).await.status() == 200
    })
    .await;

    // The first request makes sure that the client has the server's settings.
    let client = plain_client().http2_prior_knowledge().build().unwrap();
    client
        .get(format!("{}/healthz", gateway.url))
        .send()
        .await
        .unwrap();
    let held = json!({"name": "connection_api_get", "arguments": {"id": "held"}});
    let calls = (0..257).map(|_| {
        tokio::spawn(client.execute(agent.legacy("tools/call", held.clone()).build().unwrap()))
    });
    let calls: Vec<_> = calls.collect();
    upstream.reaches(256).await;
    assert!(
        gateway
            .metrics()
            .await
            .contains("tool_calls_in_flight 256\n")
    );
    upstream.release();
    assert!(
        futures_util::future::join_all(calls)
            .await
            .into_iter()
            .all(|call| call.unwrap().unwrap().status() == 200)
    );
}

#[tokio::test]
async fn of_upstreams() {
    let upstream = raw(async |mut stream| {
        let head = read_head(&mut stream).await;
        let (kind, size) = head["GET /items/".len()..]
            .split(' ')
            .next()
            .unwrap()
            .split_once('-')
            .unwrap();
        let (status, headers, body) = match (kind, size.parse().unwrap_or(0)) {
            ("hops", left @ 1..) => (307, format!("location: /items/hops-{}\r\n", left - 1), 0),
            ("headers", count) => (200, "a: b\r\n".repeat(count - 2), 0),
            ("head", len) => (200, format!("a: {}\r\n", x(len)), 0),
            ("error", len) => (500, String::new(), len),
            (_, len) => (200, String::new(), len),
        };
        let answer = format!(
            "HTTP/1.1 {status} X\r\nconnection: close\r\n{headers}content-length: {body}\r\n\r\n{}",
            x(body)
        );
        drop(stream.write_all(answer.as_bytes()).await);
    });
    let gateway = Gateway::start().await;
    let agent = gateway
        .connected(source(&format!("http://{}", upstream.await)))
        .await;
    for (kind, limit, slack) in [
        ("hops", 5, 0),
        ("headers", 128, 0),
        ("head", 64 * KB, KB),
        ("body", 16 * MB, 0),
    ] {
        holds_within(kind, limit, slack, async |size| {
            agent.get(&format!("{kind}-{size}")).await.is_success()
        })
        .await;
    }
    holds("a target", 60_000, async |len| {
        agent
            .get(&format!("x-{}", x(len - "/items/x-".len())))
            .await
            .is_success()
    })
    .await;
    holds("an error's body", 16 * KB, async |len| {
        agent.get(&format!("error-{len}")).await.error()["body"] == x(len)
    })
    .await;
}

#[tokio::test]
async fn of_the_config() {
    let gateway = Gateway::start().await;
    gateway.dba(json!({})).await;
    let put = async |path: &str, body| takes(&gateway, &format!("PUT {path}?dry_run"), body).await;
    let api = |more| with(source("http://127.0.0.1:9"), more);
    let spec = |more| api(json!({"openapi": {"inline": with(json!({"openapi": "3.1.0"}), more)}}));
    holds("a slug", 63, async |len| {
        put(&format!("agents/{}", x(len)), json!({})).await
    })
    .await;
    holds("patterns", 20_000, async |count| {
        put("agents/a", json!({"exclude_tools": vec!["agnt_*"; count]})).await
    })
    .await;
    let idle =
        |count| json!({"always_ask": Value::from_iter((0..count).map(|n| format!("later_{n}_*")))});
    holds("patterns that match nothing", 100, async |count| {
        put("agents/a", idle(count)).await
    })
    .await;
    holds("file patterns", 1_000, async |count| {
        put("agents/a", json!({"files": {"read": vec!["a"; count]}})).await
    })
    .await;
    let secret = |len| api(json!({"auth": {"type": "bearer", "secret": x(len)}}));
    holds("a secret", 16 * KB, async |len| {
        put("connections/a", secret(len)).await
    })
    .await;
    let has_its_tool = async |count: usize| {
        let parameters =
            Value::from_iter((0..count).map(|n| json!({"name": format!("p{n}"), "in": "query"})));
        let paths = json!({"/a": {"get": {"parameters": parameters}}, "/b": {"get": {}}});
        gateway
            .admin(
                "PUT workspaces/acme/connections/wide",
                spec(json!({ "paths": paths })),
            )
            .await;
        gateway.items("tools").await.len() == 2
    };
    holds("parameters", 2_000, has_its_tool).await;
    let paths = |count| Value::from_iter((0..count).map(|n| (format!("/{n}"), json!({"get": {}}))));
    holds("operations", 50_000, async |count| {
        put("connections/a", spec(json!({"paths": paths(count)}))).await
    })
    .await;

    let tool = |n: usize, more| {
        with(
            json!({"name": format!("t{n}"), "description": "d", "execute_js": "1"}),
            more,
        )
    };
    let site = async |count, more: Value| {
        put(
            "sites/a",
            json!({"tools": Value::from_iter((0..count).map(|n| tool(n, more.clone())))}),
        )
        .await
    };
    holds("a site's tools", 1_000, async |count| {
        site(count, json!({})).await
    })
    .await;
    holds("a script", 64 * KB, async |len| {
        site(1, json!({"execute_js": x(len)})).await
    })
    .await;
    holds("segments", 32, async |count| {
        site(1, json!({"path": "/a".repeat(count)})).await
    })
    .await;
    holds_within("a site", 4 * MB, 64 * KB, async |len| {
        site(128, json!({"execute_js": x(len / 128)})).await
    })
    .await;

    let code = |len: usize| format!("export default () => 1;{}", " ".repeat(len - 23));
    holds("a skill", MB, async |len| {
        put("skills/a", json!({"description": "d", "source": code(len)})).await
    })
    .await;
    let list = |count| json!({"key_field": "n0", "fields": keyed(count, |_| json!("a"))});
    holds("a list's fields", 500, async |count| {
        put("lead-lists/a", list(count)).await
    })
    .await;
}

#[tokio::test]
async fn of_the_admin_api() {
    let gateway = Gateway::start().await;
    let agent = gateway
        .dba(json!({"lead_lists": {"people": {"key_field": "id"}}}))
        .await;
    holds("a page", 1_000, async |limit| {
        takes(&gateway, &format!("GET keys?limit={limit}"), Value::Null).await
    })
    .await;
    let top_up = |len| json!({"amount_cents": 1, "idempotency_key": x(len)});
    holds("a top-up's key", 200, async |len| {
        takes(&gateway, "POST credits", top_up(len)).await
    })
    .await;
    holds("a file's name", 1_000, async |len| {
        takes(&gateway, &format!("PUT files/{}", x(len)), json!(1)).await
    })
    .await;
    let add_key = async |_| takes(&gateway, "POST keys", json!({"scope": "workspace"})).await;
    for count in 1..100 {
        assert!(add_key(count).await);
    }
    holds("keys", 100, add_key).await;

    let answers = async |len| {
        let id = agent
            .call("escalate_to_human", json!({"question": "?"}))
            .await
            .json()["escalation_id"]
            .take();
        takes(
            &gateway,
            &format!("POST escalations/{}/answer", text(&id)),
            json!({"answer": x(len)}),
        )
        .await
    };
    holds("an answer", 64 * KB, answers).await;
    let import = async |csv: String| {
        let request = gateway.client.post(format!(
            "{}/admin/v1/workspaces/acme/lead-lists/people/leads.csv?dry_run",
            gateway.url
        ));
        request
            .bearer_auth(TOKEN)
            .body(csv)
            .send()
            .await
            .unwrap()
            .status()
            == 200
    };
    holds("a lead's key", 1_000, async |len| {
        import(format!("id\n{}", x(len))).await
    })
    .await;
    holds("a lead's status", 100, async |len| {
        import(format!("id,status\na,{}", x(len))).await
    })
    .await;
    holds("a lead's notes", 64 * KB, async |len| {
        import(format!("id,notes\na,{}", x(len))).await
    })
    .await;
    holds_within("a lead's fields", 64 * KB, 64, async |len| {
        import(format!("id,more\na,{}", x(len))).await
    })
    .await;
}

#[tokio::test]
async fn of_built_in_tools() {
    let (gateway, endpoint) = (Gateway::start().await, Upstream::ok().await);
    let code = "export default async ({len, calls = 0, depth = 0, heap = 0}, tools) => {
        new Uint8Array(heap);
        if (depth) await tools.call('agnt_typescript_run_skill', {skill: 's', input: {depth: depth - 1}});
        while (calls--) await tools.call('agnt_skill_manifest', {});
        return 'x'.repeat(len) }";
    let dba = gateway
        .dba(json!({"webhooks": {"ops": {"url": endpoint.url, "events": ["agent.message"]}}, "skills": {"s": {"description": "d", "source": code}}}))
        .await;
    let agent = gateway
        .agent(
            "a",
            json!({"memory_enabled": true, "code_execution": {"enabled": true, "skills": ["s"]}}),
        )
        .await;
    let works = async |tool: &str, arguments| agent.call(tool, arguments).await.is_success();

    let skill = async |input| {
        works(
            "agnt_typescript_run_skill",
            json!({"skill": "s", "input": input}),
        )
        .await
    };
    holds_within("a skill's result", MB, 64, async |len| {
        skill(json!({ "len": len })).await
    })
    .await;
    holds_within("a skill's memory", 128 * MB, 2 * MB, async |heap| {
        skill(json!({ "heap": heap })).await
    })
    .await;
    holds("their depth", 4, async |depth| {
        skill(json!({ "depth": depth })).await
    })
    .await;
    holds("a skill's calls", 1_000, async |calls| {
        skill(json!({ "calls": calls })).await
    })
    .await;
    holds("a memory", 8_000, async |len| {
        works("agnt_memory_remember", json!({"content": x(len)})).await
    })
    .await;
    holds("a commit", 200, async |count| {
        works(
            "agnt_memory_commit",
            json!({"store": vec![json!({"content": "a"}); count]}),
        )
        .await
    })
    .await;
    holds_within("a message", 64 * KB, 64, async |len| {
        works(
            "agnt_webhooks_send",
            json!({"endpoint": "ops", "text": x(len)}),
        )
        .await
    })
    .await;

    let is_whole = async |sql: String| dba.sql(&sql).await.0.to_string().contains("last");
    holds("rows", 1_000, async |count| {
        is_whole(format!(
            "SELECT CASE n WHEN {count} THEN 'last' END FROM generate_series(1, {count}) n"
        ))
        .await
    })
    .await;
    holds_within("a result", MB, KB, async |len| {
        is_whole(format!("SELECT repeat('x', {len}) || 'last'")).await
    })
    .await;
    let spills = async |megabytes| {
        let rows = format!(
            "SELECT lpad(n::text, {MB}, repeat('x', {MB})) FROM generate_series(1, {megabytes}) n"
        );
        dba.sql(&format!(
            "WITH t AS MATERIALIZED ({rows}) SELECT count(*) FROM t"
        ))
        .await
        .is_success()
    };
    holds_within("temporary files", 1_024, 8, spills).await;
    dba.migrate("CREATE TABLE t (n0 int, n1 int, n2 int, n3 int)")
        .await
        .json();
    let inserts = async |values: usize, width: usize| {
        let rows = Value::from_iter(
            vec![(); values]
                .chunks(width)
                .map(|row| keyed(row.len(), |_| json!(1))),
        );
        dba.db("insert", json!({"table": "t", "rows": rows}))
            .await
            .is_success()
    };
    holds("written rows", 10_000, async |count| {
        inserts(count, 1).await
    })
    .await;
    holds("values", 30_000, async |count| inserts(count, 4).await).await;
}

#[tokio::test]
async fn of_what_is_fetched() {
    // It serves a token, a spec or a list of tools of the size that the path names.
    let upstream = Upstream::start(|request| {
        let (kind, size) = request.uri().path()[1..].split_once('/').unwrap();
        let (size, message): (usize, Value) = (
            size.parse().unwrap_or(0),
            serde_json::from_slice(request.body()).unwrap_or_default(),
        );
        let padded = |text: String| {
            answer(
                200,
                &[],
                " ".repeat(size.saturating_sub(text.len())) + &text,
            )
        };
        let page = text(message["params"].get("cursor").unwrap_or(&json!("1")))
            .parse::<usize>()
            .unwrap();
        let result = match kind {
            "token" | "items" => return padded(r#"{"access_token": "granted"}"#.into()),
            "spec" => return padded(source("")["openapi"]["inline"].to_string()),
            _ if message["method"] == "server/discover" => {
                json!({"supportedVersions": ["2026-07-28"]})
            }
            "tools" => {
                json!({"tools": Value::from_iter((0..size).map(|n| json!({"name": format!("t{n}"), "inputSchema": {}})))})
            }
            _ => {
                let tools = Vec::from_iter(
                    (kind == "megabytes")
                        .then(|| json!({"name": format!("t{page}"), "x": x(MB - KB)})),
                );
                json!({"tools": tools, "nextCursor": (page < size).then(|| (page + 1).to_string())})
            }
        };
        answer(
            200,
            &[],
            json!({"jsonrpc": "2.0", "id": message["id"], "result": result}).to_string(),
        )
    });
    let (gateway, url) = (Gateway::start().await, upstream.await.url);
    let agent = gateway.connected(source(&url)).await;
    let grants = async |len| {
        let auth = json!({"type": "oauth2", "flow": "client_credentials", "client_id": "a", "secret": "b", "token_url": format!("{url}/token/{len}")});
        gateway
            .admin(
                "PUT workspaces/acme/connections/api",
                with(source(&url), json!({ "auth": auth })),
            )
            .await;
        agent.get("1").await.is_success()
    };
    holds("a token's answer", MB, grants).await;
    let spec = |len| json!({"openapi": {"url": format!("{url}/spec/{len}")}, "base_url": url});
    holds("a spec", 64 * MB, async |len| {
        takes(&gateway, "PUT connections/a?dry_run", spec(len)).await
    })
    .await;
    for (kind, limit) in [("tools", 10_000), ("pages", 1_000), ("megabytes", 32)] {
        let lists = async |size| {
            let put = format!("PUT workspaces/acme/mcp-servers/{kind}{size}");
            gateway
                .admin(&put, json!({"url": format!("{url}/{kind}/{size}")}))
                .await["health"]["status"]
                == "ok"
        };
        holds(kind, limit, lists).await;
    }
}

#[tokio::test]
async fn of_a_legacy_stream_that_keeps_ending() {
    // An event's id holds the call's id, and how many more times the stream is to end early.
    let upstream = Upstream::start(|request| {
        let message: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        let reply =
            |id: &Value, result| json!({"jsonrpc": "2.0", "id": id, "result": result}).to_string();
        let (id, left): (Value, u64) = match (
            message["method"].as_str(),
            request.headers().get("last-event-id"),
        ) {
            (_, Some(last)) => serde_json::from_slice(last.as_bytes()).unwrap(),
            (Some("tools/call"), _) => (
                message["id"].clone(),
                message["params"]["arguments"]["n"].as_u64().unwrap(),
            ),
            (Some("server/discover"), _) => return answer(400, &[], ""),
            _ => {
                let result = json!({"protocolVersion": "2025-11-25", "tools": [{"name": "t", "inputSchema": {}}]});
                return answer(200, &[], reply(&message["id"], result));
            }
        };
        let event = match left.checked_sub(1) {
            Some(left) => format!("retry: 1\nid: [{id},{left}]\ndata:\n\n"),
            None => format!(
                "data: {}\n\n",
                reply(&id, json!({"content": [], "isError": false}))
            ),
        };
        answer(200, &[("content-type", "text/event-stream")], event)
    });
    let gateway = Gateway::start().await;
    gateway
        .admin(
            "PUT workspaces/acme",
            json!({"mcp_servers": {"far": {"url": upstream.await.url}}}),
        )
        .await;
    let agent = gateway.agent("a", json!({"tools": ["*"]})).await;
    let tool = &agent.tools().await[0];
    holds("resumptions", 50, async |n| {
        agent.call(tool, json!({ "n": n })).await.is_success()
    })
    .await;
}

#[tokio::test]
async fn of_what_waits_for_a_person() {
    let gateway = Gateway::start().await;
    gateway.connected(source("http://127.0.0.2:9")).await;
    let agent = gateway
        .agent(
            "a",
            json!({"tools": ["*"], "always_ask": ["*_post"], "approval_wait_seconds": 0}),
        )
        .await;
    let is_filed = async |body| {
        agent
            .call("connection_api_post", json!({"id": "1", "body": body}))
            .await
            .code()
            == "APPROVAL_REQUIRED"
    };
    holds_within("its size", MB, KB, async |len| {
        is_filed(json!({"a": x(len)})).await
    })
    .await;
    holds_within("its depth", 100, 3, async |depth| {
        is_filed((0..depth).fold(json!(1), |a, _| json!({ "a": a }))).await
    })
    .await;
    agent
        .call("escalate_to_human", json!({"question": "?"}))
        .await
        .json();
    let lifetimes = "SELECT array_agg(DISTINCT expires_at - created_at ORDER BY expires_at - created_at) FROM cases";
    assert_eq!(
        gateway.setup.database.text(lifetimes).await,
        r#"{"1 day","30 days"}"#
    );
}

#[tokio::test]
async fn of_connect_links() {
    let issuer = Upstream::start(|_| answer(200, &[], r#"{"access_token": "granted"}"#)).await;
    let (gateway, url) = (Gateway::start().await, &issuer.url);
    let auth = json!({"type": "oauth2", "client_id": "a", "secret": "b", "authorization_url": url, "token_url": url});
    gateway
        .connected(with(source(url), json!({ "auth": auth })))
        .await;
    let oldest_works = async |count, minutes_later| {
        let mut links = Vec::new();
        for _ in 0..count {
            links.push(
                gateway
                    .admin("POST workspaces/acme/connections/api/connect", Value::Null)
                    .await,
            );
        }
        let age = format!(
            "UPDATE oauth_requests SET expires_at = expires_at - interval '{minutes_later} minutes'"
        );
        gateway.setup.database.run(&age).await;
        let (_, query) = text(&links[0]["connect_url"]).split_once('?').unwrap();
        gateway
            .get(&format!("/oauth/callback?code=c&{query}"))
            .await
            .status()
            == 200
    };
    holds_within("minutes", 30, 1, async |minutes| {
        oldest_works(1, minutes).await
    })
    .await;
    holds("links", 20, async |count| oldest_works(count, 0).await).await;
}

#[tokio::test]
async fn of_a_files_size() {
    let gateway = Gateway::start().await;
    gateway.dba(json!({"quotas": {"files_mb": 200_000}})).await;
    let is_invited = async |len| {
        let mut stream = announce(&gateway, "PUT /admin/v1/workspaces/acme/files/a", len).await;
        read_head(&mut stream).await.starts_with("HTTP/1.1 100")
    };
    holds("a file", 80_000 * MB, is_invited).await;
}

/// All but the last are put in with SQL.
#[tokio::test]
async fn of_what_a_workspace_keeps() {
    let gateway = Gateway::start().await;
    let children = json!({"webhooks": {"ops": {"url": "http://127.0.0.2:9", "events": ["agent.message"]}}, "lead_lists": {"people": {"key_field": "id"}}});
    let agent = gateway.dba(children).await;
    let fill = async |insert: &str, slug: &str, count: usize| {
        let sql = format!(
            "INSERT INTO {insert} FROM resources, generate_series(1, {count} - 1) n WHERE slug = '{slug}'"
        );
        gateway.setup.database.run(&sql).await;
    };
    let works = async |tool: &str, arguments| agent.call(tool, arguments).await.is_success();

    fill(
        "files SELECT gen_random_uuid(), id, n, 'stored', 0, ''",
        "acme",
        100_000,
    )
    .await;
    holds("files", 100_000, async |n| {
        works(
            "agnt_files_upload",
            json!({"name": format!("a{n}"), "text": "x"}),
        )
        .await
    })
    .await;
    fill(
        "webhook_deliveries (endpoint_id, event, summary, data, due_at) SELECT id, '', '', '', now() + '1 day'",
        "ops",
        10_000,
    )
    .await;
    holds("undelivered", 10_000, async |_| {
        works(
            "agnt_webhooks_send",
            json!({"endpoint": "ops", "text": "x"}),
        )
        .await
    })
    .await;
    let cases =
        "cases (id, workspace_id, agent_id, topic, fingerprint, summary, detail, expires_at)
        SELECT gen_random_uuid(), workspace_id, id, 'escalation', '', '', '{}', now() + '1 day'";
    fill(cases, "dba", 100).await;
    holds("questions", 100, async |n| {
        works("escalate_to_human", json!({"question": format!("{n}?")})).await
    })
    .await;
    fill("leads SELECT id, n, '{}'", "people", 250_000).await;
    let url = format!(
        "{}/admin/v1/workspaces/acme/lead-lists/people/leads.csv",
        gateway.url
    );
    let adds = async |n| {
        gateway
            .client
            .post(&url)
            .bearer_auth(TOKEN)
            .body(format!("id\na{n}"))
            .send()
            .await
            .unwrap()
            .status()
            == 200
    };
    holds("leads", 250_000, adds).await;
    let adds_to = async |megabytes| {
        gateway.setup.database.run("TRUNCATE leads").await;
        let leads = format!(
            "leads (list_id, key, fields, notes) SELECT id, n, '{{}}', repeat('x', {MB} - 64)"
        );
        fill(&leads, "people", megabytes + 1).await;
        adds(0).await
    };
    holds("a list's text", 128, adds_to).await;
}

#[tokio::test]
async fn of_admin_requests_in_flight() {
    let gateway = Gateway::start().await;
    let begin = async |len: usize| {
        let mut stream = announce(&gateway, "POST /admin/v1/apply", len).await;
        (read_head(&mut stream).await, stream)
    };
    let mut open = Vec::new();
    for len in [256 * MB].into_iter().chain([MB].repeat(254)) {
        open.push(begin(len).await.1);
    }
    let is_served = async || gateway.ask("GET workspaces", Value::Null).await.0 == 200;
    assert!(is_served().await);
    let (head, mut larger) = begin(256 * MB + 1).await;
    assert!((head + &read_head(&mut larger).await).contains("HTTP/1.1 413"));
    open.push(begin(MB).await.1);
    assert!(!is_served().await);
}
