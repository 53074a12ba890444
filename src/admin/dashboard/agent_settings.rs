//! The form that creates or edits an agent, with its tool picker.

use std::collections::HashSet;

use maud::{Markup, html};
use serde_json::Value;

use super::form::{self, Form, Kind, field};
use super::layout::Page;
use super::show::{empty_state, items, list, price, text};
use super::{PageContext, agent};
use crate::config::{self, NamePattern};
use crate::http::ApiError;

/// The name, label and hint of each. They are JSON fields, because an empty list and an empty field mean different things.
const FILE_FIELDS: [(&str, &str, &str); 2] = [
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

pub async fn page(context: &PageContext<'_>, name: Option<&str>) -> Result<Page, ApiError> {
    let agent = match name {
        Some(name) => context.get(&format!("agents/{name}")).await?,
        None => Value::Null,
    };
    let tools = context.get("tools").await?;
    let skills = context.get("skills?limit=1000").await?;
    let input = |name, label, kind| field(&agent, name, label, kind);
    let config = serde_json::from_value(agent.clone()).unwrap_or_default();
    let fields = html! {
        @if name.is_none() { .card.fields { (form::slug(&agent)) } }
        (tool_picker(&config, items(&tools)))
        section.card {
            h2 { "Limits" }
            .fields {
                (input("budget.cents_per_day", "Budget for a day, in cents", Kind::Number))
                (input("budget.cents_per_month", "Budget for a month, in cents", Kind::Number))
                (input("approval_wait_seconds", "Seconds that a call waits for you", Kind::Number).hint("From 0 to 45. After that, the agent is told to try again later."))
                @for (name, label, hint) in FILE_FIELDS { (input(name, label, Kind::Json).hint(hint)) }
            }
        }
        section.card {
            h2 { "Abilities" }
            .fields {
                (input("enabled", "Enabled", Kind::Switch).with_default(true).hint("A disabled agent keeps its keys, and is refused."))
                (input("tool_search", "Tool search", Kind::Switch).hint("It searches its tools, and loads only those it needs."))
                (input("memory_enabled", "Memory", Kind::Switch).hint("It keeps facts between conversations."))
                (input("workspace_db.enabled", "Database", Kind::Switch).hint("The workspace's own PostgreSQL."))
                (input("workspace_db.read_only", "Database: read only", Kind::Switch))
                (input("workspace_db.allow_apply_migration", "Database: may change the schema", Kind::Switch).with_default(true))
                (input("observability_enabled", "Observability", Kind::Switch).hint("It reads what other agents have done."))
                (input("record_payloads", "Record arguments and results", Kind::Switch))
                (input("code_execution.enabled", "Skills", Kind::Switch).hint("It runs those that are ticked below."))
            }
            .chips {
                @for skill in items(&skills) {
                    (form::list_checkbox("code_execution.skills", text(&skill["slug"]), text(&skill["slug"]), list(&agent["code_execution"]["skills"]).contains(&skill["slug"])))
                }
            }
        }
        .actions.pinned { button.primary { @if name.is_some() { "Save" } @else { "Create agent" } } }
    };
    let request = form::save_request(&context.workspace_path("agents"), &agent);
    let redirect_to = name.is_none().then_some("/dashboard/agents/{slug}/try");
    let form = Form {
        request: &request,
        redirect_to,
        class: "stack",
        ..Form::default()
    }
    .wrap(fields);
    Ok(if name.is_some() {
        agent::tabbed_page(context, &agent, "/settings", form)
    } else {
        Page::new("agents", "New agent", form)
    })
}

/// One of an agent's lists of tools, split by how the picker shows its entries.
#[derive(Default)]
struct ToolList<'a> {
    /// Exact names of existing tools, which are shown on those tools' checkboxes.
    names: HashSet<&'a str>,
    /// All other entries, which each get a checkbox of their own.
    patterns: Vec<&'a NamePattern>,
}

impl<'a> ToolList<'a> {
    fn new(entries: &'a [NamePattern], tool_names: &HashSet<&str>) -> Self {
        let mut list = Self::default();
        for entry in entries {
            if tool_names.contains(entry.as_str()) {
                list.names.insert(entry.as_str());
            } else {
                list.patterns.push(entry);
            }
        }
        list
    }

    fn matches_pattern(&self, name: &str) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(name))
    }

    fn contains(&self, name: &str) -> bool {
        self.names.contains(name) || self.matches_pattern(name)
    }
}

/// Patterns from a config file are kept. Unchecking a tool that a pattern selects adds it to `exclude_tools`.
fn tool_picker(config: &config::Agent, tools: &[Value]) -> Markup {
    let tool_names: HashSet<_> = tools.iter().map(|tool| text(&tool["name"])).collect();
    let selected = ToolList::new(&config.tools, &tool_names);
    let excluded = ToolList::new(&config.exclude_tools, &tool_names);
    let always_ask = ToolList::new(&config.always_ask, &tool_names);
    html! {
        section.card.picker {
            header { h2 { "Tools" } output aria-live="polite" {} }
            @if tools.is_empty() { (empty_state("The workspace has no tools yet", "Connect an API or enable a data API first.")) } @else {
                input type="search" placeholder="Search by name or description" aria-label="Search tools";
                ul {
                    @for tool in tools {
                        @let name = text(&tool["name"]);
                        @let is_selected_by_pattern = selected.matches_pattern(name);
                        @let is_selected = selected.contains(name) && !excluded.contains(name);
                        li {
                            label {
                                input type="checkbox" name=(if is_selected_by_pattern { "exclude_tools" } else { "tools" }) value=(name)
                                    checked[is_selected] disabled[excluded.matches_pattern(name)]
                                    data-type=(if is_selected_by_pattern { "absentee" } else { "member" }) data-tokens=(tool["tokens"]);
                                span { code { (name) } small { (text(&tool["description"])) } }
                            }
                            small { (price(&tool["price_cents"])) }
                            label.ask { input type="checkbox" name="always_ask" value=(name) data-type="member" checked[always_ask.contains(name)] disabled[always_ask.matches_pattern(name)]; "Ask first" }
                        }
                    }
                }
            }
            .chips {
                @for (key, verb, tool_list) in [("tools", "Pick", &selected), ("exclude_tools", "Exclude", &excluded), ("always_ask", "Ask for", &always_ask)] {
                    input type="hidden" name=(key) data-type="member";
                    @for pattern in &tool_list.patterns { (form::list_checkbox(key, pattern.as_str(), &format!("{verb} {}", pattern.as_str()), true)) }
                }
            }
        }
    }
}
