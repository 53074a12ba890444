//! The form that makes or edits an agent, with its picker of tools.

use std::collections::HashSet;

use maud::{Markup, html};
use serde_json::Value;

use super::form::{self, Form, Kind, field};
use super::layout::Page;
use super::show::{empty, items, list, price, text};
use super::{PageContext, agent};
use crate::config::{self, NamePattern};
use crate::http::ApiError;

/// They are JSON, because an empty list and an empty field mean different things.
const FILES: [(&str, &str, &str); 2] = [
    (
        "files.read",
        "Files that it may read",
        r#"A list such as ["reports/*"]. Leave empty for all."#,
    ),
    (
        "files.write",
        "Files that it may create and replace",
        "Leave empty for new files and its own.",
    ),
];

pub async fn page(visit: &PageContext<'_>, name: Option<&str>) -> Result<Page, ApiError> {
    let agent = match name {
        Some(name) => visit.get(&format!("agents/{name}")).await?,
        None => Value::Null,
    };
    let (tools, skills) = (
        visit.get("tools").await?,
        visit.get("skills?limit=1000").await?,
    );
    let at = |name, label, kind| field(&agent, name, label, kind);
    let fields = html! {
        @if name.is_none() { .card.fields { (form::slug(&agent)) } }
        (picker(&serde_json::from_value(agent.clone()).unwrap_or_default(), items(&tools)))
        section.card {
            h2 { "Limits" }
            .fields {
                (at("budget.cents_per_day", "Budget for a day, in cents", Kind::Number))
                (at("budget.cents_per_month", "Budget for a month, in cents", Kind::Number))
                (at("approval_wait_seconds", "Seconds that a call waits for you", Kind::Number).hint("From 0 to 45. After that, the agent is told to try again later."))
                @for (name, label, hint) in FILES { (at(name, label, Kind::Json).hint(hint)) }
            }
        }
        section.card {
            h2 { "Abilities" }
            .fields {
                (at("enabled", "Enabled", Kind::Switch).or(true).hint("A disabled agent keeps its keys, and is refused."))
                (at("tool_search", "Tool search", Kind::Switch).hint("It searches its tools, and loads only those it needs."))
                (at("memory_enabled", "Memory", Kind::Switch).hint("It keeps facts between conversations."))
                (at("workspace_db.enabled", "Database", Kind::Switch).hint("The workspace's own PostgreSQL."))
                (at("workspace_db.read_only", "Database: read only", Kind::Switch))
                (at("workspace_db.allow_apply_migration", "Database: may change the schema", Kind::Switch).or(true))
                (at("observability_enabled", "Observability", Kind::Switch).hint("It reads what other agents have done."))
                (at("record_payloads", "Record arguments and results", Kind::Switch))
                (at("code_execution.enabled", "Skills", Kind::Switch).hint("It runs those that are ticked below."))
            }
            .chips {
                @for skill in items(&skills) {
                    (form::member("code_execution.skills", text(&skill["slug"]), text(&skill["slug"]), list(&agent["code_execution"]["skills"]).contains(&skill["slug"])))
                }
            }
        }
        .actions.pinned { button.primary { @if name.is_some() { "Save" } @else { "Create agent" } } }
    };
    let (request, then) = (
        form::saving(&visit.own("agents"), &agent),
        name.is_none().then_some("/dashboard/agents/{slug}/try"),
    );
    let form = Form {
        request: &request,
        then,
        class: "stack",
        ..Form::default()
    }
    .around(fields);
    Ok(if name.is_some() {
        agent::framed(visit, &agent, "/settings", form)
    } else {
        Page::new("agents", "New agent", form)
    })
}

/// Patterns from a config file are kept. Unticking a tool that one of them picks excludes it.
fn picker(config: &config::Agent, tools: &[Value]) -> Markup {
    let names: HashSet<_> = tools.iter().map(|tool| text(&tool["name"])).collect();
    let split = |patterns: &'_ [NamePattern]| -> (HashSet<String>, Vec<NamePattern>) {
        let (exact, rules): (Vec<_>, Vec<_>) = patterns
            .iter()
            .cloned()
            .partition(|pattern| names.contains(pattern.as_str()));
        (
            exact.iter().map(|name| name.as_str().to_owned()).collect(),
            rules,
        )
    };
    let [picks, excludes, asks] =
        [&config.tools, &config.exclude_tools, &config.always_ask].map(|patterns| split(patterns));
    let any = |rules: &[NamePattern], name| rules.iter().any(|rule| rule.matches(name));
    html! {
        section.card.picker {
            header { h2 { "Tools" } output aria-live="polite" {} }
            @if tools.is_empty() { (empty("The workspace has no tools yet", "Connect an API or enable a data API first.")) } @else {
                input type="search" placeholder="Search by name or description" aria-label="Search tools";
                ul {
                    @for tool in tools {
                        @let name = text(&tool["name"]);
                        @let (is_ruled_in, is_ruled_out, is_ruled_held) = (any(&picks.1, name), any(&excludes.1, name), any(&asks.1, name));
                        @let is_picked = (is_ruled_in || picks.0.contains(name)) && !is_ruled_out && !excludes.0.contains(name);
                        li {
                            label {
                                input type="checkbox" name=(if is_ruled_in { "exclude_tools" } else { "tools" }) value=(name) checked[is_picked] disabled[is_ruled_out]
                                    data-type=(if is_ruled_in { "absentee" } else { "member" }) data-tokens=(tool["tokens"]);
                                span { code { (name) } small { (text(&tool["description"])) } }
                            }
                            small { (price(&tool["price_cents"])) }
                            label.ask { input type="checkbox" name="always_ask" value=(name) data-type="member" checked[is_ruled_held || asks.0.contains(name)] disabled[is_ruled_held]; "Ask first" }
                        }
                    }
                }
            }
            .chips {
                @for (key, verb, (_, rules)) in [("tools", "Pick", &picks), ("exclude_tools", "Exclude", &excludes), ("always_ask", "Ask for", &asks)] {
                    input type="hidden" name=(key) data-type="member";
                    @for rule in rules { (form::member(key, rule.as_str(), &format!("{verb} {}", rule.as_str()), true)) }
                }
            }
        }
    }
}
