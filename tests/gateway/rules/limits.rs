use futures_util::future::join_all;

use super::{REFUND, deploy, refund, verdict};
use crate::support::*;
use crate::users::company::mint;

fn up_to(limit: Value) -> Value {
    json!([{"name": "daily", "tools": [REFUND], "then": "allow", "up_to": limit}])
}

#[tokio::test]
async fn a_sum_is_exact_gives_nothing_back_and_outlasts_edits_and_crashes() {
    let vendor = Upstream::ok().await;
    let (gateway, agent) = deploy(
        &vendor,
        json!({"rules": up_to(json!({"sum": "body.amount", "per_day": 100}))}),
    )
    .await;
    for (amount, expected) in [
        (json!(60.25), "allow"),
        (json!(-500), "allow"),
        (json!(39.76), "ask"),
        (json!(1e300), "ask"),
        (json!("39.7"), "allow"),
    ] {
        assert_eq!(refund(&agent, amount.clone()).await, expected, "{amount}");
    }
    assert_eq!(verdict(&agent, REFUND, json!({"body": {}})).await, "ask");

    let gateway = gateway.kill_9().start().await;
    let agent = agent.at(&gateway);
    let edited =
        json!({"writes": "deny", "rules": up_to(json!({"sum": "body.amount", "per_day": 101}))});
    gateway
        .admin("PATCH workspaces/acme/agents/support", edited)
        .await;
    assert_eq!(
        [
            refund(&agent, 1.06).await,
            refund(&agent, 1.05).await,
            refund(&agent, 1e-9).await
        ],
        ["deny", "allow", "deny"]
    );
}

#[tokio::test]
async fn a_call_counts_unless_the_vendor_has_refused_it_and_a_replay_never_does() {
    let vendor = Upstream::start(|request| {
        respond(
            request
                .uri()
                .query()
                .map_or(200, |query| query[6..].parse().unwrap()),
            &[],
            "{}",
        )
    })
    .await;
    let (_gateway, agent) = deploy(
        &vendor,
        json!({"writes": "deny", "rules": up_to(json!({"count": true, "per_month": 2}))}),
    )
    .await;
    for status in [422, 422, 422, 503] {
        assert_eq!(
            verdict(&agent, REFUND, json!({ "limit": status })).await,
            "UPSTREAM_ERROR"
        );
    }
    for _ in 0..3 {
        let keyed = json!({"name": REFUND, "_meta": {"Idempotency-Key": "once"}});
        assert_eq!(
            agent.rpc("tools/call", keyed).await.1["result"]["isError"],
            false
        );
    }
    assert_eq!(
        (refund(&agent, 1).await, vendor.count()),
        ("deny".into(), 5)
    );
}

#[tokio::test]
async fn three_replicas_allow_exactly_the_limit_for_each_user() {
    let vendor = Upstream::ok().await;
    let limit = json!({"sum": "body.amount", "per_day": 75, "per_user": true});
    let (first, agent) = deploy(&vendor, json!({"writes": "deny", "rules": up_to(limit)})).await;
    let others = [
        Setup::on(&first.setup.database).start().await,
        Setup::on(&first.setup.database).start().await,
    ];
    let replicas = [&first, &others[0], &others[1]];
    for user in ["one", "two"] {
        let token = mint(&agent, json!({ "user": user })).await;
        let callers = replicas.map(|replica| token.at(replica));
        let verdicts = join_all((0..60).map(|index| refund(&callers[index % 3], 2.5))).await;
        let count = |wanted: &str| verdicts.iter().filter(|verdict| *verdict == wanted).count();
        assert_eq!([count("allow"), count("deny")], [30, 30], "{verdicts:?}");
    }
    assert_eq!(
        (refund(&agent, 1).await, vendor.count()),
        ("deny".into(), 60)
    );
}
