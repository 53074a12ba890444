//! Every combination of an agent's switches: what is listed is exactly what can be called.

use std::collections::BTreeSet;

use crate::support::*;

#[tokio::test]
async fn what_is_listed_and_what_can_be_called_follow_the_switches() {
    let gateway = Gateway::start().await;
    let combinations: Vec<[bool; 7]> = (0..128)
        .map(|bits| std::array::from_fn(|bit| bits >> bit & 1 == 1))
        .collect();
    let agents =
        combinations.iter().enumerate().map(|(index, [db, read_only, migrates, code, attached, memory, observes])| {
            let config = json!({
                "workspace_db": {"enabled": db, "read_only": read_only, "allow_apply_migration": migrates},
                "code_execution": {"enabled": code, "skills": [if *attached { "one" } else { "missing" }]},
                "memory_enabled": memory,
                "observability_enabled": observes,
            });
            (format!("a{index:03}"), config)
        });
    let skills = json!({"one": {"description": "One", "source": "export default () => 1"}});
    let keys = gateway
        .admin(
            "PUT workspaces/acme",
            json!({"agents": Value::from_iter(agents), "skills": skills}),
        )
        .await["keys"]
        .take();

    let all: Vec<_> = toolgate::harness::all_built_in_tools()
        .into_iter()
        .collect();
    for (key, [db, read_only, migrates, code, attached, memory, observes]) in
        keys.as_array().unwrap().iter().zip(combinations)
    {
        let families = [
            (
                db,
                "db_",
                "list_tables list_extensions list_migrations select execute_sql",
            ),
            (db && !read_only, "db_", "insert update upsert delete"),
            (db && !read_only && migrates, "db_", "apply_migration"),
            (code && attached, "", "skill_manifest typescript_run_skill"),
            (
                memory,
                "memory_",
                "remember recall search forget recall_entity commit",
            ),
            (
                observes,
                "observability_",
                "list_agents list_sessions read_session tool_stats",
            ),
        ];
        let switched =
            families
                .iter()
                .filter(|(is_on, ..)| *is_on)
                .flat_map(|(_, prefix, names)| {
                    names
                        .split(' ')
                        .map(move |name| format!("agnt_{prefix}{name}"))
                });
        let (expected, agent) = (
            BTreeSet::from_iter(switched.chain(ALWAYS.map(String::from))),
            Agent::from(key),
        );
        assert_eq!(
            BTreeSet::from_iter(agent.all_tools().await),
            expected,
            "{}",
            key["agent"]
        );

        // A tool that the agent has refuses the argument, and one that it lacks is unknown.
        let mut callable = BTreeSet::new();
        for names in all.chunks(32) {
            let call = |name| json!({"jsonrpc": "2.0", "id": name, "method": "tools/call", "params": {"name": name, "arguments": {"bad": 1}}});
            let (_, answers) = read(
                agent
                    .post()
                    .json(&Value::from_iter(names.iter().map(call)))
                    .send()
                    .await
                    .unwrap(),
            )
            .await;
            let known = answers
                .as_array()
                .unwrap()
                .iter()
                .filter(|answer| answer["error"]["code"] != -32602);
            callable.extend(known.map(|answer| text(&answer["id"]).to_owned()));
        }
        assert_eq!(callable, expected, "{}", key["agent"]);
    }
}
