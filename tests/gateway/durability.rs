//! Usage when the power is cut, the disk stalls, or the database falls back to an older copy.

use futures_util::future::join_all;

use crate::support::*;

#[tokio::test]
async fn a_power_cut_loses_no_answered_call() {
    let (disk, upstream) = (Disk::new(), Upstream::ok().await);
    let gateway = disk.under(Setup::new().await).start().await;
    let (agent, database) = (
        gateway.priced(&upstream, 100).await,
        gateway.setup.database.clone(),
    );
    // So that only the spool has the rows.
    database
        .run("ALTER TABLE spool_cursors RENAME TO away")
        .await;
    assert!(
        join_all((0..20).map(|_| agent.get("1")))
            .await
            .iter()
            .all(Outcome::is_success)
    );
    agent.get("last").await.json();
    let setup = gateway.kill_9();
    disk.cut_power(&setup);
    database
        .run("ALTER TABLE away RENAME TO spool_cursors")
        .await;
    let gateway = setup.start().await;
    assert_eq!(
        (
            gateway.balance().await,
            gateway.output().contains("damaged")
        ),
        ("79".into(), false)
    );
}

#[tokio::test]
async fn a_stalled_disk_holds_up_only_calls_and_refuses_new_ones_unsent() {
    let (disk, upstream) = (Disk::new(), Upstream::ok().await);
    let gateway = disk.under(Setup::new().await).start().await;
    let agent = gateway.priced(&upstream, 100).await;
    let params = json!({"name": "connection_api_get", "arguments": {"id": "1"}});
    let stall = disk.stall("stalled");
    // More of them than there are workers.
    let stuck = join_all((0..8).map(|_| agent.rpc("tools/call", params.clone())));
    let meanwhile = async {
        eventually("it is not ready", async || {
            gateway.get("/readyz").await.status() == 503
        })
        .await;
        assert_eq!(
            (
                gateway.get("/healthz").await.status().as_u16(),
                agent.tools().await.len()
            ),
            (200, 2)
        );
        let sent = upstream.count();
        let (status, answer) = agent.rpc("tools/call", params.clone()).await;
        assert!(
            status == 503
                && answer.to_string().contains("nothing was run")
                && upstream.count() == sent,
            "{answer}"
        );
    };
    let (stuck, ()) = tokio::join!(stuck, meanwhile);
    let withheld = stuck
        .iter()
        .filter(|(_, answer)| answer.to_string().contains("its result is withheld"))
        .count();
    assert!(
        stuck.iter().all(|(status, _)| *status == 503) && withheld == upstream.count(),
        "{stuck:?}"
    );

    drop(stall);
    eventually("it is ready again", async || {
        gateway.get("/readyz").await.status() == 200
    })
    .await;
    agent.get("2").await.json();
    assert_eq!(
        (
            gateway.balance().await,
            gateway.usage("status=INTERNAL_ERROR").await.len()
        ),
        ("99".into(), withheld)
    );
}

#[tokio::test]
async fn a_call_whose_sync_hangs_is_charged_only_as_its_caller_was_told() {
    let (disk, upstream) = (Disk::new(), Upstream::ok().await);
    let gateway = disk.under(Setup::new().await).start().await;
    let agent = gateway.priced(&upstream, 100).await;
    let stall = disk.stall("stalled-sync");
    let (_, answer) = agent
        .rpc(
            "tools/call",
            json!({"name": "connection_api_get", "arguments": {"id": "1"}}),
        )
        .await;
    assert!(
        answer
            .to_string()
            .contains("charged only if toolgate ends before the disk answers"),
        "{answer}"
    );
    drop(stall);
    eventually("it is ready again", async || {
        gateway.get("/readyz").await.status() == 200
    })
    .await;
    assert_eq!(gateway.kill_9().start().await.balance().await, "100");
}

/// Spends 3 of 5 cents, and then puts back a copy of the database from before that.
async fn fail_over(restarts_between: bool) -> (Server, Gateway, Agent) {
    let (mut server, upstream) = (Server::start().await, Upstream::ok().await);
    let mut gateway = Setup::on(&server.database).start().await;
    let agent = gateway.priced(&upstream, 5).await;
    server.stop();
    server.copy("postgres", "behind");
    server.restart().await;
    for _ in 0..3 {
        agent.get("1").await.json();
    }
    eventually("the rows are stored", async || {
        server.database.count("usage_logs").await == 3
    })
    .await;
    if restarts_between {
        gateway = gateway.stop().start().await;
    }
    server.stop();
    server.copy("behind", "postgres");
    server.restart().await;
    eventually("the loss is logged", async || {
        gateway.output().contains(r#""lacking_cents":"3""#)
    })
    .await;
    let agent = agent.at(&gateway);
    (server, gateway, agent)
}

async fn affordable_calls(agent: &Agent) -> usize {
    join_all((0..5).map(|_| agent.get("1")))
        .await
        .into_iter()
        .filter(Outcome::is_success)
        .count()
}

#[tokio::test]
async fn after_a_failover_rows_that_the_spool_still_has_are_stored_again() {
    let (server, gateway, agent) = fail_over(false).await;
    assert_eq!(affordable_calls(&agent).await, 2);
    assert_eq!(
        (
            gateway.balance().await,
            server
                .database
                .count("usage_logs WHERE status = 'success'")
                .await
        ),
        ("0".into(), 5)
    );
}

#[tokio::test]
async fn after_a_failover_what_is_lost_for_good_stays_spent() {
    let (_server, _gateway, agent) = fail_over(true).await;
    assert_eq!(affordable_calls(&agent).await, 2);
}
