//! Calls that wait for a person.

use futures_util::future::join_all;

use crate::support::*;

const POST: &str = "connection_api_post";

async fn deploy(gateway: &Gateway, upstream: &Upstream, settings: Value) -> Agent {
    gateway
        .admin(
            "PUT workspaces/acme",
            json!({"connections": {"api": source(&upstream.url)}}),
        )
        .await;
    gateway
        .agent(
            "bot",
            with(
                json!({"tools": ["*"], "always_ask": [POST], "approval_wait_seconds": 0}),
                settings,
            ),
        )
        .await
}

async fn held(agent: &Agent, id: &str) -> String {
    let error = agent.send(id).await.error();
    assert_eq!(error["code"], "APPROVAL_REQUIRED");
    text(&error["approval_id"]).to_owned()
}

async fn decide(gateway: &Gateway, id: &str, verb: &str) -> u16 {
    gateway
        .ask(
            &format!("POST workspaces/acme/approvals/{id}/{verb}"),
            Value::Null,
        )
        .await
        .0
}

async fn waiting(gateway: &Gateway, calls: usize) {
    eventually("an approval is stored", async || {
        !gateway.items("approvals").await.is_empty()
    })
    .await;
    gateway.has_in_flight(calls).await;
}

#[tokio::test]
async fn one_approval_runs_that_exact_call_once_and_survives_a_restart() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = deploy(&gateway, &upstream, json!({"tool_search": true})).await;
    // Numbers beyond a double, a NUL and serde_json's own key must all reach the approver as they are.
    let body = r#"{"n":9007199254740993,"s":"a\u0000","o":{"$serde_json::private::Number":"x"}}"#;
    let call = |agent: &Agent, arguments: String| {
        let message = format!(
            r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"{POST}","arguments":{arguments}}}}}"#
        );
        let sent = agent.post().body(message).send();
        async move { Outcome(read(sent.await.unwrap()).await.1["result"].take()) }
    };
    let first = call(&agent, format!(r#"{{"id":"1","body":{body}}}"#))
        .await
        .error();
    let reordered = r#"{"body":{"o":{"$serde_json::private::Number":"x"},"s":"a\u0000","n":9007199254740993},"id":"1"}"#;
    assert_eq!(
        call(&agent, reordered.into()).await.error()["approval_id"],
        first["approval_id"]
    );
    let id = text(&first["approval_id"]);
    assert!(
        gateway
            .cli(&["approval", "list", "--workspace", "acme"])
            .await
            .unwrap()
            .contains(body)
    );
    let shown = gateway
        .client
        .get(format!(
            "{}/admin/v1/workspaces/acme/approvals/{id}",
            gateway.url
        ))
        .bearer_auth(TOKEN);
    assert!(
        shown
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap()
            .contains(&format!(r#""arguments":{{"id":"1","body":{body}}}"#))
    );

    let gateway = gateway.kill_9().start().await;
    let agent = agent.at(&gateway);
    assert_eq!(
        gateway
            .ask_as(
                &agent.key,
                &format!("POST workspaces/acme/approvals/{id}/approve"),
                Value::Null
            )
            .await
            .0,
        401
    );
    assert_eq!(
        gateway
            .cli(&["approval", "approve", id, "--workspace", "acme"])
            .await
            .unwrap(),
        format!("approved {id}\n")
    );
    assert_eq!(
        [
            decide(&gateway, id, "approve").await,
            decide(&gateway, id, "deny").await
        ],
        [409, 409]
    );
    assert_eq!(
        call(&agent, reordered.replace("993", "992")).await.code(),
        "APPROVAL_REQUIRED"
    );
    let forwarded = json!({"name": POST, "arguments": {"id": "2", "body": {}}});
    assert_eq!(
        agent.call("agnt_tools_call", forwarded).await.code(),
        "APPROVAL_REQUIRED"
    );
    assert_eq!(upstream.count(), 0);
    assert!(call(&agent, reordered.into()).await.is_success());
    assert_ne!(
        call(&agent, reordered.into()).await.error()["approval_id"],
        id
    );
    assert_eq!(
        (upstream.count(), agent.get("1").await.is_success()),
        (1, true)
    );
    assert_eq!(gateway.usage("status=APPROVAL_REQUIRED").await.len(), 5);
}

#[tokio::test]
async fn of_calls_that_race_on_two_replicas_one_runs() {
    let (first, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = deploy(&first, &upstream, json!({})).await;
    let second = Setup::on(&first.setup.database).start().await;
    let agents = [agent.clone(), agent.at(&second)];
    let race = async |id| join_all((0..20).map(|turn| agents[turn % 2].send(id))).await;

    race("repeated").await;
    let [pending] = &first.items("approvals?status=pending").await[..] else {
        panic!("they must share one approval")
    };
    assert_eq!(decide(&first, text(&pending["id"]), "approve").await, 200);
    assert_eq!(
        race("repeated")
            .await
            .iter()
            .filter(|outcome| outcome.is_success())
            .count(),
        1
    );

    // A write is served by the replica that takes it.
    for gateway in [&first, &second] {
        gateway
            .admin(
                "PUT workspaces/acme/agents/bot",
                json!({"tools": ["*"], "always_ask": [POST], "approval_wait_seconds": 45}),
            )
            .await;
    }
    let approve = async {
        waiting(&first, 10).await;
        waiting(&second, 10).await;
        // Until both replicas have filed theirs, a late call could find the approval used and ask anew.
        let is_filing = "pg_stat_activity WHERE datname = current_database() AND query LIKE '%cases%' AND query NOT LIKE '%ANY($1)%'
            AND pid <> pg_backend_pid() AND query_start > now() - interval '0.5 s'";
        eventually("the calls are filed", async || {
            first.setup.database.count(is_filing).await == 0
        })
        .await;
        decide(
            &second,
            text(&first.items("approvals?status=pending").await[0]["id"]),
            "approve",
        )
        .await
    };
    let (outcomes, _) = tokio::join!(race("waiting"), approve);
    let (ran, refused): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Outcome::is_success);
    assert!(ran.len() == 1 && refused.iter().all(|outcome| outcome.says("used up")));
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn a_denial_has_its_reason_and_an_expired_approval_runs_nothing() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = deploy(
        &gateway,
        &upstream,
        json!({"approval_expiry_seconds": 3_600}),
    )
    .await;
    let [denied, undecided, approved] = [
        held(&agent, "1").await,
        held(&agent, "2").await,
        held(&agent, "3").await,
    ];
    gateway
        .cli(&[
            "approval",
            "deny",
            &denied,
            "--reason",
            "too much",
            "--workspace",
            "acme",
        ])
        .await
        .unwrap();
    let error = agent.send("1").await.error();
    assert_eq!(
        (text(&error["code"]), text(&error["reason"])),
        ("APPROVAL_DENIED", "too much")
    );
    assert_eq!(decide(&gateway, &approved, "approve").await, 200);

    gateway
        .setup
        .database
        .run("UPDATE cases SET expires_at = expires_at - interval '1 hour'")
        .await;
    let (status, answer) = gateway
        .ask(
            &format!("POST workspaces/acme/approvals/{undecided}/approve"),
            Value::Null,
        )
        .await;
    assert!(
        status == 409 && answer.to_string().contains("expired"),
        "{answer}"
    );
    assert_eq!(
        column(&gateway.items("approvals").await, "status"),
        json!(["expired", "expired", "denied"])
    );
    assert!(gateway.items("approvals?status=pending").await.is_empty());
    assert!(held(&agent, "1").await != denied && held(&agent, "3").await != approved);
    assert_eq!(
        (
            upstream.count(),
            decide(&gateway, "nonsense", "approve").await
        ),
        (0, 404)
    );
}

#[tokio::test]
async fn a_call_that_cannot_be_paid_for_keeps_its_approval() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = deploy(&gateway, &upstream, json!({})).await;
    gateway
        .admin(
            "PUT workspaces/acme/connections/api",
            with(source(&upstream.url), json!({"cost_cents": 1})),
        )
        .await;
    decide(&gateway, &held(&agent, "1").await, "approve").await;
    assert_eq!(agent.send("1").await.code(), "INSUFFICIENT_CREDITS");
    gateway.top_up(1).await;
    assert!(agent.send("1").await.is_success());
}

#[tokio::test]
async fn a_waiting_call_ends_when_its_agent_or_the_gateway_is_stopped() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = deploy(&gateway, &upstream, json!({"approval_wait_seconds": 45})).await;
    let config = gateway.show("workspaces/acme/agents/bot").await;
    let stop_agent = async {
        waiting(&gateway, 1).await;
        gateway
            .admin(
                "PUT workspaces/acme/agents/bot",
                with(config.clone(), json!({"enabled": false})),
            )
            .await;
        decide(
            &gateway,
            text(&gateway.items("approvals").await[0]["id"]),
            "approve",
        )
        .await
    };
    assert_eq!(
        tokio::join!(agent.send("1"), stop_agent).0.code(),
        "CANCELLED"
    );

    gateway
        .admin("PUT workspaces/acme/agents/bot", config)
        .await;
    let stop_gateway = async {
        waiting(&gateway, 1).await;
        nix::sys::signal::kill(gateway.pid(), nix::sys::signal::SIGTERM).unwrap();
    };
    assert_eq!(
        (
            tokio::join!(agent.send("2"), stop_gateway).0.code(),
            upstream.count()
        ),
        (json!("APPROVAL_REQUIRED"), 0)
    );
}

#[tokio::test]
async fn pending_approvals_are_capped_in_number_and_size() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = deploy(&gateway, &upstream, json!({})).await;
    let sized = async |len| {
        agent
            .call(POST, json!({"id": "1", "body": "x".repeat(len)}))
            .await
    };
    assert_eq!(sized(1 << 20).await.code(), "INVALID_ARGUMENTS");
    let id = sized(100_000).await.error()["approval_id"].take();
    assert_eq!(gateway.items("approvals").await[0]["abridged"], true);
    assert_eq!(
        text(
            &gateway
                .show(&format!("workspaces/acme/approvals/{}", text(&id)))
                .await["arguments"]["body"]
        )
        .len(),
        100_000
    );

    let copies = "INSERT INTO cases (id, workspace_id, agent_id, topic, fingerprint, summary, detail, expires_at)
        SELECT gen_random_uuid(), workspace_id, agent_id, topic, '', '', '{}', expires_at FROM cases, generate_series(1, 994)";
    gateway.setup.database.run(copies).await;
    let ids: Vec<_> = (0..12).map(|id| id.to_string()).collect();
    let codes: Vec<_> = join_all(ids.iter().map(|id| agent.send(id)))
        .await
        .iter()
        .map(Outcome::code)
        .collect();
    assert_eq!(
        ["APPROVAL_REQUIRED", "RATE_LIMITED"]
            .map(|code| codes.iter().filter(|got| *got == code).count()),
        [5, 7]
    );
    assert_eq!(sized(100_000).await.error()["approval_id"], id);
}

#[tokio::test]
async fn without_postgres_a_held_call_is_refused_even_if_approved() {
    let (mut server, upstream) = (Server::start().await, Upstream::ok().await);
    let gateway = Setup::on(&server.database).start().await;
    let agent = deploy(&gateway, &upstream, json!({})).await;
    decide(&gateway, &held(&agent, "1").await, "approve").await;
    server.stop();
    assert!(
        join_all((0..30).map(|_| agent.send("1")))
            .await
            .iter()
            .all(|outcome| outcome.code() == "UNAVAILABLE")
    );
    assert!(upstream.count() == 0 && agent.get("1").await.is_success());
    assert_eq!(
        agent.call("agnt_credits_balance", json!({})).await.json()["balance_cents"],
        0
    );
    server.restart().await;
    assert!(agent.send("1").await.is_success());
}

#[tokio::test]
async fn no_new_name_frees_a_tool_from_approval() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = deploy(&gateway, &upstream, json!({})).await;
    let renamed = |overrides| with(source(&upstream.url), json!({ "overrides": overrides }));
    let bot = |asks: Value| json!({"bot": {"tools": ["*"], "always_ask": asks, "approval_wait_seconds": 0}});
    for connections in [
        json!({"api": renamed(json!({"post": {"name": "send"}}))}),
        json!({"api": renamed(json!({"post": {"name": "get"}, "get": {"name": "post"}}))}),
        json!({"other": source(&upstream.url)}),
    ] {
        let (status, answer) = gateway
            .ask(
                "PUT workspaces/acme?prune",
                json!({"connections": connections, "agents": bot(json!([POST]))}),
            )
            .await;
        assert!(
            status == 409 && answer.to_string().contains("no longer need approval"),
            "{answer}"
        );
    }
    assert_eq!(agent.send("1").await.code(), "APPROVAL_REQUIRED");

    let both = json!({"connections": {"api": renamed(json!({"post": {"name": "send"}}))}, "agents": bot(json!([POST, "*_api_send"]))});
    let warnings = gateway.admin("PUT workspaces/acme", both).await["warnings"].take();
    assert_eq!(
        warnings,
        json!([format!(
            "workspaces.acme.agents.bot: `{POST}` in `always_ask` matches no tool"
        )])
    );
    assert_eq!(
        agent
            .call("connection_api_send", json!({"id": "1", "body": {}}))
            .await
            .code(),
        "APPROVAL_REQUIRED"
    );
}

#[tokio::test]
async fn a_call_that_is_refused_before_anything_is_sent_keeps_its_approval() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = deploy(&gateway, &upstream, json!({})).await;
    decide(&gateway, &held(&agent, "1").await, "approve").await;
    let unlistened = tokio::net::TcpSocket::new_v4().unwrap();
    unlistened.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    for (config, code) in [
        (
            with(source(&upstream.url), json!({"auth": {"type": "bearer"}})),
            "NOT_CONNECTED",
        ),
        (source("http://127.0.0.2:9"), "EGRESS_DENIED"),
        (
            source(&format!("http://{}", unlistened.local_addr().unwrap())),
            "UPSTREAM_UNAVAILABLE",
        ),
    ] {
        gateway
            .admin("PUT workspaces/acme/connections/api", config)
            .await;
        assert_eq!(agent.send("1").await.code(), code);
    }
    gateway
        .admin("PUT workspaces/acme/connections/api", source(&upstream.url))
        .await;
    assert!(agent.send("1").await.is_success());
    assert_eq!(
        (agent.send("1").await.code(), upstream.count()),
        (json!("APPROVAL_REQUIRED"), 1)
    );
}

#[tokio::test]
async fn by_default_a_held_call_is_answered_before_one_that_waits_for_ten_seconds() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let patient = deploy(&gateway, &upstream, json!({"approval_wait_seconds": 10})).await;
    let usual = gateway
        .agent("usual", json!({"tools": ["*"], "always_ask": [POST]}))
        .await;
    tokio::select! {
        outcome = usual.send("1") => assert_eq!(outcome.code(), "APPROVAL_REQUIRED"),
        _ = patient.send("1") => panic!("the default wait is longer"),
    }
}
