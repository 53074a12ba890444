//! An agent's questions to a person.

use crate::support::*;

#[tokio::test]
async fn a_person_answers_a_question_and_only_its_agent_reads_it() {
    let gateway = Gateway::start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let agent = gateway.agent("asker", json!({})).await;
    let other = gateway.agent("other", json!({})).await;
    let escalate =
        async |agent: &Agent, arguments| agent.call("escalate_to_human", arguments).await;
    let question = json!({"question": "Refund\u{1b}[2J\nit?", "context": "Order 7"});
    let id = escalate(&agent, question).await.json()["escalation_id"].take();
    let listed = gateway
        .cli(&["escalation", "list", "--workspace", "acme"])
        .await
        .unwrap();
    assert_eq!(listed.lines().count(), 2, "{listed}");
    assert!(
        listed.ends_with("asker asks: Refund\u{fffd}[2J it?\n"),
        "{listed}"
    );
    let output = gateway
        .cli(&["escalation", "show", text(&id), "--workspace", "acme"])
        .await
        .unwrap();
    assert!(output.contains("Order 7"));
    let (status, _) = gateway
        .request(
            &format!("POST workspaces/acme/escalations/{}/answer", text(&id)),
            json!({}),
        )
        .await;
    assert_eq!(status, 400);
    let answer_command = [
        "escalation",
        "answer",
        text(&id),
        "Yes, half",
        "--workspace",
        "acme",
    ];
    gateway.cli(&answer_command).await.unwrap();
    let error = gateway.cli(&answer_command).await.unwrap_err();
    assert!(error.contains("already decided, by operator"));
    let by_id = json!({ "escalation_id": id });
    assert_eq!(
        escalate(&agent, by_id.clone()).await.json(),
        json!({"escalation_id": id, "status": "answered", "answer": "Yes, half"})
    );
    assert_eq!(escalate(&other, by_id).await.error_code(), "NOT_FOUND");
    assert_eq!(
        escalate(&agent, json!({})).await.error_code(),
        "INVALID_ARGUMENTS"
    );
}
