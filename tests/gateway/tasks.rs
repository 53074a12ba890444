//! Calls that become MCP tasks. `tests/e2e` has the tasks of remote servers, and the conformance suite.

use crate::support::*;

const POST: &str = "connection_api_post";

#[derive(Clone, Copy, PartialEq)]
enum Client {
    Legacy,
    Modern,
}

impl Client {
    async fn send(self, agent: &Agent, method: &str, params: Value) -> Value {
        let request = match self {
            Self::Legacy => agent.legacy(method, params),
            Self::Modern => agent.modern_with(
                method,
                params,
                json!({"extensions": {"io.modelcontextprotocol/tasks": {}}}),
            ),
        };
        read(request.send().await.unwrap()).await.1
    }

    /// Returns the `params` of requests about the task.
    async fn start(self, agent: &Agent, params: Value) -> Value {
        let response = self
            .send(agent, "tools/call", with(params, json!({"task": {}})))
            .await;
        let task = match self {
            Self::Legacy => &response["result"]["task"],
            Self::Modern => &response["result"],
        };
        assert_eq!(task["status"], "working", "{response}");
        json!({"taskId": task["taskId"]})
    }

    async fn status(self, agent: &Agent, task: &Value) -> Value {
        self.send(agent, "tasks/get", task.clone()).await["result"]["status"].take()
    }

    async fn result(self, agent: &Agent, task: &Value) -> Outcome {
        if self == Self::Legacy {
            let result = self.send(agent, "tasks/result", task.clone()).await["result"].take();
            assert_eq!(
                result["_meta"]["io.modelcontextprotocol/related-task"],
                *task
            );
            return Outcome(result);
        }
        eventually("it has completed", async || {
            self.status(agent, task).await == "completed"
        })
        .await;
        Outcome(self.send(agent, "tasks/get", task.clone()).await["result"]["result"].take())
    }
}

fn order(id: &str) -> Value {
    json!({"name": POST, "arguments": {"id": id, "body": {}}})
}

async fn slow_shop(cents: u32) -> (Gateway, Upstream, Agent) {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let settings = json!({"timeout_seconds": 600, "cost_cents": cents});
    let agent = gateway.connected(with(source(&vendor.url), settings)).await;
    gateway.top_up(10).await;
    (gateway, vendor, agent)
}

#[tokio::test]
async fn a_long_call_is_a_task_that_only_its_caller_can_read_on_any_replica() {
    for client in [Client::Legacy, Client::Modern] {
        let (gateway, vendor, agent) = slow_shop(1).await;
        let listed = agent.rpc("tools/list", json!({})).await.1;
        assert_eq!(
            listed["result"]["tools"][0]["execution"],
            json!({"taskSupport": "optional"})
        );
        let task = client.start(&agent, order("held")).await;
        assert_ne!(client.start(&agent, order("held")).await, task);

        let key = gateway
            .admin(
                "POST workspaces/acme/keys",
                json!({"scope": "agent", "agent": "bot"}),
            )
            .await;
        for method in ["tasks/get", "tasks/cancel"] {
            let response = client
                .send(&agent.with_key(&key["key"]), method, task.clone())
                .await;
            assert_eq!(response["error"]["code"], -32602);
        }
        let other = Setup::on(&gateway.setup.database).start().await;
        assert_eq!(client.status(&agent.at(&other), &task).await, "working");
        vendor.release();
        for _ in 0..2 {
            assert_eq!(
                client.result(&agent.at(&other), &task).await.json(),
                json!({"ok": true})
            );
        }
        eventually("each is paid once", async || gateway.balance().await == "8").await;
    }
}

#[tokio::test]
async fn a_legacy_client_gets_a_task_also_for_a_refusal_and_for_a_repeat() {
    let (_gateway, vendor, agent) = slow_shop(0).await;
    let client = Client::Legacy;
    let task = client.start(&agent, json!({ "name": POST })).await;
    assert_eq!(
        client.result(&agent, &task).await.error_code(),
        "INVALID_ARGUMENTS"
    );
    assert_eq!(client.status(&agent, &task).await, "failed");
    assert_eq!(
        client.send(&agent, "tasks/cancel", task).await["error"]["code"],
        -32602
    );

    let keyed = with(order("1"), json!({"_meta": {"Idempotency-Key": "k"}}));
    let task = client.start(&agent, keyed.clone()).await;
    client.result(&agent, &task).await.assert_success();
    assert_eq!(client.start(&agent, keyed).await, task);
    assert_eq!(vendor.count(), 1);
}

#[tokio::test]
async fn cancelling_a_task_stops_a_free_call_and_does_not_make_a_priced_one_free() {
    for (client, cents) in [(Client::Legacy, 0), (Client::Modern, 1)] {
        let (gateway, vendor, agent) = slow_shop(cents).await;
        let read = json!({"name": "connection_api_get", "arguments": {"id": "held"}});
        let task = client.start(&agent, read).await;
        vendor.wait_for_requests(1).await;
        assert!(client.send(&agent, "tasks/cancel", task.clone()).await["result"].is_object());
        if cents > 0 {
            vendor.release();
        }
        gateway.wait_for_calls_in_flight(0).await;
        assert_eq!(client.status(&agent, &task).await, "cancelled");
        assert_eq!(gateway.balance().await, (10 - cents).to_string());
    }
}

#[tokio::test]
async fn a_task_waits_for_its_approval_and_cancelling_it_withdraws_that() {
    for client in [Client::Legacy, Client::Modern] {
        let (gateway, vendor, _) = slow_shop(0).await;
        let config = json!({"tools": ["*"], "always_ask": [POST], "approval_wait_seconds": 45});
        let agent = gateway.agent("careful", config).await;
        let task = client.start(&agent, order("1")).await;
        client.send(&agent, "tasks/cancel", task).await;
        assert_eq!(gateway.items("approvals").await[0]["status"], "withdrawn");

        let task = client.start(&agent, order("2")).await;
        gateway.approve(&gateway.pending_approval().await).await;
        client.result(&agent, &task).await.assert_success();
        assert_eq!(vendor.request_lines(), ["POST /items/2"]);
    }
}
