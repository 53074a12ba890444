//! Config changes that are slow to save or to compile, and the quota on config.

use futures_util::future::join_all;

use super::{MB, Neighbours};
use crate::support::*;

async fn revoke_agent_key(both: &Neighbours) {
    let keys = both.gateway.items("keys").await;
    let key = keys.iter().find(|key| key["agent"] == "bot").unwrap();
    let (status, _) = both
        .as_noisy(&format!("DELETE keys/{}", text(&key["id"])), Value::Null)
        .await;
    assert_eq!(status, 200);
    assert_eq!(both.noisy.agent.ping_status().await, 401);
}

#[tokio::test]
async fn restrictions_and_other_workspaces_changes_are_served_while_one_compiles() {
    let both = Neighbours::start(&[]).await;
    let gateway = &both.gateway;
    let disabled = gateway.agent("disabled", json!({})).await;
    let deleted = gateway.agent("deleted", json!({})).await;
    let edited = gateway.agent("edited", json!({})).await;
    // Compiling an OAuth source reads its grant.
    let lock = both.hold("LOCK oauth_grants").await;
    let url = &both.upstream.url;
    let auth = json!({"type": "oauth2", "client_id": "a", "secret": "b", "authorization_url": url, "token_url": url});
    let slow = json!({
        "connections": {"slow": with(source(url), json!({"auth": auth}))},
        "agents": {"edited": {"tools": ["*"]}, "disabled": {"tools": ["*"]}, "deleted": {"tools": ["*"]}},
    });
    let save = gateway.admin("PUT workspaces/acme", slow);
    let beside = async {
        both.wait_for_blocked_statements(1).await;
        both.assert_others_are_served().await;
        revoke_agent_key(&both).await;
        // These return at once, although more writes wait for the compiler than a workspace may make at a time.
        let waiting = (0..5).map(async |number| {
            both.as_noisy(&format!("PUT agents/new{number}"), json!({}))
                .await
        });
        tokio::join!(join_all(waiting), async {
            let saved = "resources WHERE slug LIKE 'new%'";
            eventually("they are saved", async || {
                gateway.setup.database.count(saved).await == 5
            })
            .await;
            both.as_noisy("PATCH agents/disabled", json!({"enabled": false}))
                .await;
            assert_eq!(disabled.ping_status().await, 403);
            both.as_noisy("DELETE agents/deleted", Value::Null).await;
            assert_eq!(deleted.ping_status().await, 401);
            gateway.admin("PUT data-apis/unrelated", source(url)).await;
            assert!(
                edited
                    .tools()
                    .await
                    .iter()
                    .all(|name| !name.starts_with("connection"))
            );
            drop(lock);
        });
    };
    tokio::join!(save, beside);
    assert_eq!(edited.tools().await.len(), 4);
    assert_eq!(both.noisy.agent.ping_status().await, 401);
    assert_eq!(disabled.ping_status().await, 403);
    assert_eq!(deleted.ping_status().await, 401);
}

#[tokio::test]
async fn a_slow_write_locks_only_its_workspace_and_is_served_after_others_have_overtaken_it() {
    let both = Neighbours::start(&[]).await;
    let replica = Setup::on(&both.gateway.setup.database).start().await;
    let pruned = both.gateway.agent("pruned", json!({})).await;
    let lock = both
        .hold("SELECT FROM all_resources WHERE slug = 'pruned' FOR UPDATE")
        .await;
    let write = both.gateway.admin(
        "PUT workspaces/acme?prune",
        json!({"agents": {"bot": {"enabled": false}}}),
    );
    tokio::join!(write, async {
        both.wait_for_blocked_statements(1).await;
        let (status, _) = both
            .gateway
            .request_as(&both.quiet.key, "POST apply", json!({}))
            .await;
        assert_eq!(status, 200);
        both.assert_others_are_served().await;
        drop(lock);
    });
    for gateway in [&both.gateway, &replica] {
        eventually("the write is served", async || {
            both.noisy.agent.at(gateway).ping_status().await == 403
        })
        .await;
        assert_eq!(pruned.at(gateway).ping_status().await, 401);
    }
}

#[tokio::test]
async fn switching_memory_on_holds_no_lock_while_the_workspaces_database_is_busy() {
    let both = Neighbours::start(&[]).await;
    let database = &both.gateway.setup.database;
    both.noisy.agent.sql("SELECT 1").await.assert_success();
    let id = both.gateway.show("workspaces/acme").await["id"].take();
    let sleepers = format!(
        "pg_stat_activity WHERE datname = 'tg_{}' AND wait_event = 'PgSleep'",
        text(&id).replace('-', "")
    );
    let sleeps = join_all((0..4).map(|_| both.noisy.agent.sql("SELECT pg_sleep(25)")));
    tokio::join!(sleeps, async {
        eventually("its database is busy", async || {
            database.count(&sleepers).await == 4
        })
        .await;
        let enable = both.as_noisy("PUT agents/remembers", json!({"memory_enabled": true}));
        let ((status, response), ()) = tokio::join!(enable, async {
            tokio::time::sleep(std::time::Duration::from_millis(500)).await;
            both.assert_others_are_served().await;
            revoke_agent_key(&both).await;
            database
                .run(&format!("SELECT pg_cancel_backend(pid) FROM {sleepers}"))
                .await;
        });
        // It would have failed if the others had had to wait until it gave up.
        assert_eq!(status, 200, "{response}");
    });
}

#[tokio::test]
async fn a_workspaces_config_cannot_grow_past_the_quota_that_the_operator_sets() {
    let both = Neighbours::start(&[]).await;
    let set_quota = async |config_mb| {
        both.gateway
            .admin(
                "PATCH workspaces/acme",
                json!({"quotas": {"config_mb": config_mb}}),
            )
            .await;
    };
    let mut large = source(&both.upstream.url);
    large["openapi"]["inline"]["info"] = json!({"description": "x".repeat(MB * 6 / 10)});
    let status = async |request: &str, body: &Value| both.as_noisy(request, body.clone()).await.0;
    set_quota(1).await;
    assert_eq!(status("PUT connections/first", &large).await, 200);
    assert_eq!(status("PUT connections/second?dry_run", &large).await, 413);
    let (_, response) = both.as_noisy("PUT connections/second", large.clone()).await;
    assert_eq!(response["error"]["code"], "QUOTA_EXCEEDED");
    assert_eq!(status("GET connections/second", &Value::Null).await, 404);
    let raise = json!({"quotas": {"config_mb": 2}});
    assert_eq!(
        both.gateway
            .request_as(&both.noisy.key, "PATCH workspaces/acme", raise)
            .await
            .0,
        403
    );

    assert_eq!(status("DELETE connections/first", &Value::Null).await, 200);
    assert_eq!(status("PUT connections/second", &large).await, 200);
    set_quota(2).await;
    assert_eq!(status("PUT connections/first", &large).await, 200);

    // Past its quota, a workspace can still restrict and delete.
    set_quota(0).await;
    assert_eq!(status("PUT agents/new", &json!({})).await, 413);
    for restriction in [json!({"always_ask": ["*"]}), json!({"enabled": false})] {
        assert_eq!(status("PATCH agents/bot", &restriction).await, 200);
    }
    revoke_agent_key(&both).await;
    assert_eq!(status("DELETE agents/bot", &Value::Null).await, 200);

    // What can be restored counts until it is purged.
    assert_eq!(status("DELETE connections/first", &Value::Null).await, 200);
    assert_eq!(status("DELETE connections/second", &Value::Null).await, 200);
    set_quota(1).await;
    let patterns = Vec::from_iter((0..10_000).map(|number| format!("{number:060}")));
    let large = json!({ "tools": patterns });
    assert_eq!(status("PUT agents/first", &large).await, 200);
    assert_eq!(status("DELETE agents/first", &Value::Null).await, 200);
    assert_eq!(status("PUT agents/second", &large).await, 413);
    assert_eq!(status("DELETE agents/first?purge", &Value::Null).await, 200);
    assert_eq!(status("PUT agents/second", &large).await, 200);

    let wrong_sizes = "config_sizes size WHERE bytes <> (SELECT sum(config_size(kind, body, state, secrets, spec_digest))
        FROM all_resources WHERE workspace_id = size.workspace_id)";
    assert_eq!(both.gateway.setup.database.count(wrong_sizes).await, 0);
}

#[tokio::test]
async fn a_key_stays_revoked_when_its_agents_row_cannot_be_read() {
    let both = Neighbours::start(&[]).await;
    let corrupt =
        r#"UPDATE resources SET body = '{"enabled": true, "tools": 5}' WHERE kind = 'agent'"#;
    both.gateway.setup.database.run(corrupt).await;
    revoke_agent_key(&both).await;
    both.as_noisy("PUT connections/more", source(&both.upstream.url))
        .await;
    assert_eq!(both.noisy.agent.ping_status().await, 401);
}

#[tokio::test]
async fn silent_mcp_servers_take_only_their_workspaces_share_of_the_health_checks() {
    let both = Neighbours::start(&[]).await;
    let gateway = &both.gateway;
    let server = json!({"url": format!("{}/mcp", both.upstream.url)});
    let servers = Value::from_iter((0..20).map(|number| (format!("s{number}"), server.clone())));
    gateway
        .admin("PUT workspaces/acme", json!({"mcp_servers": servers}))
        .await;
    gateway
        .admin("PUT workspaces/quiet/mcp-servers/own", server)
        .await;
    let database = &gateway.setup.database;
    let silent = json!({"url": format!("{}/held", both.upstream.url)});
    let make_due = format!(
        "UPDATE resources SET body = (body::jsonb || '{silent}')::json WHERE kind = 'mcp_server' AND slug <> 'own';
        UPDATE mcp_server_checks SET due_at = now() - interval '1 hour';
        UPDATE mcp_server_checks SET due_at = now() WHERE source_id = (SELECT id FROM resources WHERE slug = 'own')"
    );
    database.run(&make_due).await;
    let due = async || {
        database
            .count("mcp_server_checks WHERE due_at <= now()")
            .await
    };
    eventually(
        "four silent servers and the other workspace's are claimed",
        async || due().await == 16,
    )
    .await;
    assert_eq!(
        database
            .count("mcp_server_checks WHERE due_at < now() - interval '30 minutes'")
            .await,
        16
    );
}
