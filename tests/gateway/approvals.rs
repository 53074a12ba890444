//! Calls that need a person's approval.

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
    let defaults = json!({"tools": ["*"], "always_ask": [POST], "approval_wait_seconds": 0});
    gateway.agent("bot", with(defaults, settings)).await
}

/// Makes a call that needs approval, and returns the approval's id.
async fn request_approval(agent: &Agent, id: &str) -> String {
    let error = agent.post_item(id).await.error();
    assert_eq!(error["code"], "APPROVAL_REQUIRED");
    text(&error["approval_id"]).to_owned()
}

async fn decide(gateway: &Gateway, id: &str, verb: &str) -> u16 {
    let request = format!("POST workspaces/acme/approvals/{id}/{verb}");
    let (status, _) = gateway.request(&request, Value::Null).await;
    status
}

async fn wait_for_pending_calls(gateway: &Gateway, calls: usize) {
    eventually("an approval is stored", async || {
        !gateway.items("approvals").await.is_empty()
    })
    .await;
    gateway.wait_for_calls_in_flight(calls).await;
}

#[tokio::test]
async fn one_approval_runs_that_exact_call_once_and_survives_a_restart() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = deploy(&gateway, &upstream, json!({"tool_search": true})).await;
    // Numbers beyond a double, a NUL and serde_json's own key must all reach the approver as they are.
    let body = r#"{"n":9007199254740993,"s":"a\u0000","o":{"$serde_json::private::Number":"x"}}"#;
    let call = |agent: &Agent, arguments: String| {
        let message = format!(
            r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"{POST}","arguments":{arguments}}}}}"#
        );
        let sent = agent.post().body(message).send();
        async move {
            let (_, mut response) = read(sent.await.unwrap()).await;
            Outcome(response["result"].take())
        }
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
    let output = gateway.cli(&["approval", "list"]).await.unwrap();
    assert!(output.contains(body));
    let url = format!("{}/admin/v1/workspaces/acme/approvals/{id}", gateway.url);
    let request = gateway.client.get(url).bearer_auth(TOKEN);
    let shown = request.send().await.unwrap().text().await.unwrap();
    assert!(shown.contains(&format!(r#""arguments":{{"id":"1","body":{body}}}"#)));

    let gateway = gateway.kill_9().start().await;
    let agent = agent.at(&gateway);
    let (status, _) = gateway
        .request_as(
            &agent.key,
            &format!("POST workspaces/acme/approvals/{id}/approve"),
            Value::Null,
        )
        .await;
    assert_eq!(status, 401);
    let output = gateway
        .cli(&["approval", "approve", id, "--workspace", "acme"])
        .await
        .unwrap();
    assert_eq!(output, format!("approved {id}\n"));
    assert_eq!(decide(&gateway, id, "approve").await, 409);
    assert_eq!(decide(&gateway, id, "deny").await, 409);
    let outcome = call(&agent, reordered.replace("993", "992")).await;
    assert_eq!(outcome.error_code(), "APPROVAL_REQUIRED");
    let forwarded = json!({"name": POST, "arguments": {"id": "2", "body": {}}});
    assert_eq!(
        agent.call("agnt_tools_call", forwarded).await.error_code(),
        "APPROVAL_REQUIRED"
    );
    assert!(call(&agent, reordered.into()).await.is_success());
    assert_ne!(
        call(&agent, reordered.into()).await.error()["approval_id"],
        id
    );
    assert_eq!(upstream.count(), 1);
    assert_eq!(upstream.last().body(), body);
    assert!(agent.get_item("1").await.is_success());
    assert_eq!(gateway.usage("status=APPROVAL_REQUIRED").await.len(), 5);
}

#[tokio::test]
async fn an_approval_runs_only_one_of_the_calls_that_race_on_two_replicas() {
    let first = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = deploy(&first, &upstream, json!({})).await;
    let second = Setup::on(&first.setup.database).start().await;
    let agents = [agent.clone(), agent.at(&second)];
    let race = async |id| join_all((0..20).map(|index| agents[index % 2].post_item(id))).await;

    race("repeated").await;
    let [pending] = &first.items("approvals?status=pending").await[..] else {
        panic!("identical calls must share one approval")
    };
    assert_eq!(decide(&first, text(&pending["id"]), "approve").await, 200);
    assert_eq!(count_successes(&race("repeated").await), 1);

    // A replica serves an edit once it has responded to it, so the edit is sent to both.
    for gateway in [&first, &second] {
        gateway
            .admin(
                "PUT workspaces/acme/agents/bot",
                json!({"tools": ["*"], "always_ask": [POST], "approval_wait_seconds": 45}),
            )
            .await;
    }
    let approve = async {
        wait_for_pending_calls(&first, 10).await;
        wait_for_pending_calls(&second, 10).await;
        // Wait until every call has found the pending approval. A late call could find it consumed, and request another.
        let recent_case_queries = "pg_stat_activity WHERE datname = current_database() AND query LIKE '%cases%' AND query NOT LIKE '%ANY($1)%'
            AND pid <> pg_backend_pid() AND query_start > now() - interval '0.5 s'";
        eventually("every call has found the approval", async || {
            first.setup.database.count(recent_case_queries).await == 0
        })
        .await;
        let pending = first.items("approvals?status=pending").await;
        decide(&second, text(&pending[0]["id"]), "approve").await
    };
    let (outcomes, _) = tokio::join!(race("waiting"), approve);
    let (ran, refused): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Outcome::is_success);
    assert_eq!(ran.len(), 1);
    assert!(
        refused
            .iter()
            .all(|outcome| outcome.error_contains("used up"))
    );
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn a_denial_has_its_reason_and_an_expired_approval_runs_nothing() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = deploy(
        &gateway,
        &upstream,
        // The budget keeps the approved call from running.
        json!({"approval_expiry_seconds": 3_600, "budget": {"calls_per_day": 0}}),
    )
    .await;
    let denied = request_approval(&agent, "1").await;
    let undecided = request_approval(&agent, "2").await;
    let approved = request_approval(&agent, "3").await;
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
    let error = agent.post_item("1").await.error();
    assert_eq!(text(&error["code"]), "APPROVAL_DENIED");
    assert_eq!(text(&error["reason"]), "too much");
    assert_eq!(decide(&gateway, &approved, "approve").await, 200);
    assert_eq!(agent.post_item("3").await.error_code(), "BUDGET_EXCEEDED");

    gateway
        .setup
        .database
        .run("UPDATE cases SET expires_at = expires_at - interval '1 hour'")
        .await;
    let (status, response) = gateway
        .request(
            &format!("POST workspaces/acme/approvals/{undecided}/approve"),
            Value::Null,
        )
        .await;
    assert_eq!(status, 409, "{response}");
    assert!(response.to_string().contains("expired"), "{response}");
    assert_eq!(
        column(&gateway.items("approvals").await, "status"),
        json!(["expired", "expired", "denied"])
    );
    assert!(gateway.items("approvals?status=pending").await.is_empty());
    assert_ne!(request_approval(&agent, "1").await, denied);
    assert_ne!(request_approval(&agent, "3").await, approved);
    assert_eq!(upstream.count(), 0);
    assert_eq!(decide(&gateway, "nonsense", "approve").await, 404);
}

#[tokio::test]
async fn a_call_that_cannot_be_paid_for_keeps_its_approval() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = deploy(&gateway, &upstream, json!({})).await;
    gateway
        .admin(
            "PUT workspaces/acme/connections/api",
            with(source(&upstream.url), json!({"cost_cents": 1})),
        )
        .await;
    let approval = request_approval(&agent, "1").await;
    decide(&gateway, &approval, "approve").await;
    assert_eq!(
        agent.post_item("1").await.error_code(),
        "INSUFFICIENT_CREDITS"
    );
    gateway.top_up(1).await;
    assert!(agent.post_item("1").await.is_success());
}

#[tokio::test]
async fn a_waiting_call_ends_when_its_agent_or_the_gateway_is_stopped() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = deploy(&gateway, &upstream, json!({"approval_wait_seconds": 45})).await;
    let config = gateway.show("workspaces/acme/agents/bot").await;
    let stop_agent = async {
        wait_for_pending_calls(&gateway, 1).await;
        gateway
            .admin(
                "PUT workspaces/acme/agents/bot",
                with(config.clone(), json!({"enabled": false})),
            )
            .await;
        let approvals = gateway.items("approvals").await;
        decide(&gateway, text(&approvals[0]["id"]), "approve").await
    };
    let (outcome, _) = tokio::join!(agent.post_item("1"), stop_agent);
    assert_eq!(outcome.error_code(), "CANCELLED");

    gateway
        .admin("PUT workspaces/acme/agents/bot", config)
        .await;
    let stop_gateway = async {
        wait_for_pending_calls(&gateway, 1).await;
        nix::sys::signal::kill(gateway.pid(), nix::sys::signal::SIGTERM).unwrap();
    };
    let (outcome, ()) = tokio::join!(agent.post_item("2"), stop_gateway);
    assert_eq!(outcome.error_code(), "APPROVAL_REQUIRED");
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn pending_approvals_are_capped_in_number_and_size() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = deploy(&gateway, &upstream, json!({})).await;
    let call_with_body_of = async |len| {
        agent
            .call(POST, json!({"id": "1", "body": "x".repeat(len)}))
            .await
    };
    assert_eq!(
        call_with_body_of(1 << 20).await.error_code(),
        "INVALID_ARGUMENTS"
    );
    let id = call_with_body_of(100_000).await.error()["approval_id"].take();
    assert_eq!(gateway.items("approvals").await[0]["abridged"], true);
    let approval = gateway
        .show(&format!("workspaces/acme/approvals/{}", text(&id)))
        .await;
    assert_eq!(text(&approval["arguments"]["body"]).len(), 100_000);

    let copies = "INSERT INTO cases (id, workspace_id, agent_id, topic, fingerprint, summary, detail, expires_at)
        SELECT gen_random_uuid(), workspace_id, agent_id, topic, '', '', '{}', expires_at FROM cases, generate_series(1, 994)";
    gateway.setup.database.run(copies).await;
    let ids: Vec<_> = (0..12).map(|id| id.to_string()).collect();
    let outcomes = join_all(ids.iter().map(|id| agent.post_item(id))).await;
    let count_of = |code: &str| {
        outcomes
            .iter()
            .filter(|outcome| outcome.error_code() == code)
            .count()
    };
    assert_eq!(count_of("APPROVAL_REQUIRED"), 5);
    assert_eq!(count_of("RATE_LIMITED"), 7);
    assert_eq!(call_with_body_of(100_000).await.error()["approval_id"], id);
}

#[tokio::test]
async fn without_postgres_a_call_that_needs_approval_is_refused_even_if_approved() {
    let mut server = Server::start().await;
    let upstream = Upstream::ok().await;
    let gateway = Setup::on(&server.database).start().await;
    let agent = deploy(&gateway, &upstream, json!({})).await;
    let approval = request_approval(&agent, "1").await;
    decide(&gateway, &approval, "approve").await;
    server.stop();
    for outcome in join_all((0..30).map(|_| agent.post_item("1"))).await {
        assert_eq!(outcome.error_code(), "UNAVAILABLE");
    }
    assert_eq!(upstream.count(), 0);
    assert!(agent.get_item("1").await.is_success());
    let outcome = agent.call("agnt_credits_balance", json!({})).await;
    assert_eq!(outcome.json()["balance_cents"], 0);
    server.restart().await;
    assert!(agent.post_item("1").await.is_success());
}

#[tokio::test]
async fn a_rename_that_would_bypass_approval_is_refused() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = deploy(&gateway, &upstream, json!({})).await;
    let renamed = |overrides| with(source(&upstream.url), json!({ "overrides": overrides }));
    let bot = |always_ask: Value| json!({"bot": {"tools": ["*"], "always_ask": always_ask, "approval_wait_seconds": 0}});
    for connections in [
        json!({"api": renamed(json!({"post": {"name": "send"}}))}),
        json!({"api": renamed(json!({"post": {"name": "get"}, "get": {"name": "post"}}))}),
        json!({"other": source(&upstream.url)}),
    ] {
        let (status, response) = gateway
            .request(
                "PUT workspaces/acme?prune",
                json!({"connections": connections, "agents": bot(json!([POST]))}),
            )
            .await;
        assert_eq!(status, 409, "{response}");
        assert!(
            response.to_string().contains("no longer need approval"),
            "{response}"
        );
    }
    assert_eq!(agent.post_item("1").await.error_code(), "APPROVAL_REQUIRED");

    let both = json!({"connections": {"api": renamed(json!({"post": {"name": "send"}}))}, "agents": bot(json!([POST, "*_api_send"]))});
    let warnings = gateway.admin("PUT workspaces/acme", both).await["warnings"].take();
    assert_eq!(
        warnings,
        json!([format!(
            "workspaces.acme.agents.bot: `{POST}` in `always_ask` matches no tool"
        )])
    );
    let outcome = agent
        .call("connection_api_send", json!({"id": "1", "body": {}}))
        .await;
    assert_eq!(outcome.error_code(), "APPROVAL_REQUIRED");
}

#[tokio::test]
async fn a_call_that_is_refused_before_anything_is_sent_keeps_its_approval() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = deploy(&gateway, &upstream, json!({})).await;
    let approval = request_approval(&agent, "1").await;
    let closed_port = reserve_closed_port();
    for (config, code) in [
        (
            with(source(&upstream.url), json!({"auth": {"type": "bearer"}})),
            "NOT_CONNECTED",
        ),
        (source("http://127.0.0.2:9"), "EGRESS_DENIED"),
        (
            source(&format!("http://{}", closed_port.local_addr().unwrap())),
            "UPSTREAM_UNAVAILABLE",
        ),
    ] {
        gateway
            .admin("PUT workspaces/acme/connections/api", config)
            .await;
        // Only the first time is it still pending.
        decide(&gateway, &approval, "approve").await;
        assert_eq!(agent.post_item("1").await.error_code(), code);
    }
    gateway
        .admin("PUT workspaces/acme/connections/api", source(&upstream.url))
        .await;
    assert!(agent.post_item("1").await.is_success());
    assert_eq!(agent.post_item("1").await.error_code(), "APPROVAL_REQUIRED");
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn the_default_approval_wait_is_shorter_than_ten_seconds() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let ten_second_agent = deploy(&gateway, &upstream, json!({"approval_wait_seconds": 10})).await;
    let default_agent = gateway
        .agent("usual", json!({"tools": ["*"], "always_ask": [POST]}))
        .await;
    tokio::select! {
        outcome = default_agent.post_item("1") => assert_eq!(outcome.error_code(), "APPROVAL_REQUIRED"),
        _ = ten_second_agent.post_item("1") => panic!("the default wait is longer"),
    }
}
