//! The form that creates or edits an agent, with its tool picker.

use std::collections::HashSet;

use maud::{Markup, html};
use serde_json::Value;

use super::{agent, rules};
use crate::admin::dashboard::context::PageContext;
use crate::admin::dashboard::field::{self, Field, Kind, field};
use crate::admin::dashboard::form::Form;
use crate::admin::dashboard::layout::Page;
use crate::admin::dashboard::show::{empty_state, items, list, price, text};
use crate::config::{self, NamePattern, Preset, Reader};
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
    let skills = context.all_slugs("skills").await?;
    let config = match preset_tools(context).filter(|_| name.is_none()) {
        Some(tools) => Reader::read(&serde_json::json!({ "tools": tools }), "").0,
        None => serde_json::from_value(agent.clone()).ok(),
    };
    let config = config.unwrap_or_default();
    let fields = html! {
        @if name.is_none() { .card.fields { (field::slug(&agent)) } }
        (tool_picker(context, &config, items(&tools)))
        .card.fields { (rules::writes(&agent)) }
        (results(&agent))
        (servers(&agent))
        (limits(&agent))
        (users(&agent))
        (abilities(&agent, skills))
        .actions.pinned { button.primary { @if name.is_some() { "Save" } @else { "Create agent" } } }
    };
    let form = Form::save(&context.api_path("agents"), &agent).class("stack");
    if name.is_some() {
        return Ok(agent::tabbed_page(
            context,
            &agent,
            "/settings",
            form.wrap(fields),
        ));
    }
    let form = form.then_open(context.url("agents/{slug}/try"));
    Ok(Page::new("agents", "New agent", form.wrap(fields)))
}

/// Those that a new agent starts with, if a preset's form has led here.
fn preset_tools(context: &PageContext<'_>) -> Option<Vec<String>> {
    let preset = Preset::named(context.query.text("preset")?)?;
    Some(preset.tools(&context.query.text("source")?.parse().ok()?))
}

fn results(agent: &Value) -> Markup {
    let input = |name, label, kind| field(agent, name, label, kind);
    html! {
        section.card {
            h2 { "Results" }
            .fields {
                (input("redact.fields", "Fields to mask", Kind::Lines).hint("One path on each line, such as **.email."))
                (input("redact.patterns", "Patterns to mask", Kind::WholeLines).hint("One on each line: card, email, key, or a regular expression."))
                (input("max_result_kb", "Largest result, in KB", Kind::Number).hint("The default is 100. Of a larger one, the model gets a preview and reads what it needs."))
            }
        }
    }
}

fn servers(agent: &Value) -> Markup {
    let input = |name, label, kind| field(agent, name, label, kind);
    html! {
        section.card {
            h2 { "More from MCP servers" }
            .fields {
                (input("prompts", "Prompts", Kind::List).hint("Names or patterns, such as notes_*."))
                (input("resources", "Servers whose resources it may read", Kind::List))
                (input("sampling", "Sampling", Kind::Switch).hint("Servers may use the client's model."))
                (input("logs", "Server logs", Kind::Switch).hint("The client gets what servers log about its calls."))
            }
        }
    }
}

fn limits(agent: &Value) -> Markup {
    let number = |name, label| field(agent, name, label, Kind::Number);
    html! {
        section.card {
            h2 { "Limits" }
            .fields {
                (number("budget.cents_per_day", "Budget for a day, in cents").hint("A day in UTC."))
                (number("budget.cents_per_month", "Budget for a month, in cents"))
                (number("budget.calls_per_day", "Most calls in a day").hint("Of any tool, with or without a price."))
                (number("budget.calls_per_month", "Most calls in a month"))
                (field::rate_limit(agent, "Requests a second", "On each replica. The default is 1,000."))
                (number("approval_wait_seconds", "Seconds that a call waits for you").hint("From 0 to 45, and 3 by default. After that, the agent is told that the call will run once you approve it."))
                (number("call_wait_seconds", "Seconds until a slow call says that it is still running").hint("From 1 to 55. By default 45, if any of its tools may take longer than 55."))
                (number("approval_expiry_seconds", "Seconds until an approval expires").hint("The default is a day."))
                @for (name, label, hint) in FILE_FIELDS { (field(agent, name, label, Kind::Json).hint(hint)) }
            }
        }
    }
}

fn users(agent: &Value) -> Markup {
    let input = |name, label, kind| field(agent, name, label, kind);
    html! {
        section.card {
            h2 { "Users" }
            .fields {
                (input("sign_in", "Sign-in", Kind::Switch).hint("Members can sign in to it from an MCP client."))
                (input("allow_self_approval", "Approvers may approve their own calls", Kind::Switch))
                (input("user_budget.cents_per_day", "Each user's budget for a day, in cents", Kind::Number))
                (input("user_budget.cents_per_month", "Each user's budget for a month, in cents", Kind::Number))
                (input("user_budget.calls_per_day", "Each user's most calls in a day", Kind::Number))
                (input("user_budget.calls_per_month", "Each user's most calls in a month", Kind::Number))
                (input("connect_return_url", "Your application's return URL", Kind::Text).hint("A connect link leads there first, so that the application can confirm who has opened it."))
            }
        }
    }
}

/// `skills` are the workspace's.
fn abilities(agent: &Value, mut skills: Vec<String>) -> Markup {
    let switch = |name, label| field(agent, name, label, Kind::Switch);
    let given: HashSet<_> = list(&agent["code_execution"]["skills"])
        .iter()
        .map(text)
        .collect();
    // A config file may name a skill that does not exist yet.
    skills.extend(given.iter().map(|slug| (*slug).to_owned()));
    skills.sort();
    skills.dedup();
    html! {
        section.card {
            h2 { "Abilities" }
            .fields {
                (switch("enabled", "Enabled").with_default(true).hint("A disabled agent keeps its keys, and is refused."))
                (switch("tool_search", "Tool search").hint("It searches its tools, and loads only those it needs."))
                (switch("memory_enabled", "Memory").hint("It keeps facts between conversations."))
                (switch("observability_enabled", "Observability").hint("It reads what other agents have done."))
                (switch("record_payloads", "Record arguments and results").hint("They are shown under Usage."))
                (switch("code_execution.enabled", "Skills").hint("It runs those that are ticked below."))
                (switch("code_execution.scripts", "Scripts").hint("With skills on, it also runs code that the model writes."))
                .chips.wide { @for slug in &skills { (field::list_checkbox("code_execution.skills", slug, given.contains(slug.as_str()))) } }
            }
            .fields {
                (switch("workspace_db.enabled", "Database").hint("The workspace's own PostgreSQL."))
                (switch("workspace_db.read_only", "Database: read only"))
                (switch("workspace_db.allow_apply_migration", "Database: may change the schema").with_default(true))
                (field(agent, "workspace_db.timeout_seconds", "Database: timeout, in seconds", Kind::Number).hint("The default is 30."))
            }
        }
    }
}

/// One of an agent's lists of tools, split by how the picker shows its entries.
#[derive(Default)]
struct ToolList<'a> {
    /// Exact names of existing tools, which are shown on those tools' checkboxes.
    names: HashSet<&'a str>,
    /// All other entries, which are shown in a text field.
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
}

/// `picker.js` ticks the boxes.
fn tool_picker(context: &PageContext<'_>, config: &config::Agent, tools: &[Value]) -> Markup {
    let tool_names: HashSet<_> = tools.iter().map(|tool| text(&tool["name"])).collect();
    let selected = ToolList::new(&config.tools, &tool_names);
    let excluded = ToolList::new(&config.exclude_tools, &tool_names);
    let always_ask = ToolList::new(&config.always_ask, &tool_names);
    let pattern_fields = [
        (
            "tools",
            "Also pick by pattern",
            "Such as connection_shop_*. It picks tools that are added later, too.",
            &selected,
        ),
        (
            "exclude_tools",
            "Exclude by name or pattern",
            "Built-in tools too, such as agnt_files_*.",
            &excluded,
        ),
        (
            "always_ask",
            "Ask first, by name or pattern",
            "Such as *_delete_*.",
            &always_ask,
        ),
    ];
    html! {
        section.card.picker data-estimate=(context.api_path("tools/estimate")) data-searchable {
            header { h2 { "Tools" } output aria-live="polite" {} }
            @if tools.is_empty() { (empty_state("The workspace has no tools yet", "Connect an API or enable a data API first.")) } @else {
                input type="search" placeholder="Search by name or description" aria-label="Search tools" data-search;
                ul { @for tool in tools { (picker_row(tool, &selected, &excluded, &always_ask)) } }
            }
            .fields {
                @for (key, label, hint, tool_list) in pattern_fields {
                    @let patterns = Vec::from_iter(tool_list.patterns.iter().map(|pattern| pattern.as_str()));
                    (Field::new(key, label, Kind::List).value(patterns).hint(hint))
                }
            }
        }
    }
}

fn picker_row(
    tool: &Value,
    selected: &ToolList<'_>,
    excluded: &ToolList<'_>,
    always_ask: &ToolList<'_>,
) -> Markup {
    let name = text(&tool["name"]);
    let entries = [
        ("tools", "Picked by name", selected),
        ("exclude_tools", "Excluded by name", excluded),
        ("always_ask", "Ask first", always_ask),
    ];
    html! {
        li data-item data-prefix=(text(&tool["prefix"])) {
            label {
                input.pick type="checkbox" aria-label=(name);
                span data-words { code { (name) } small { (text(&tool["description"])) } }
            }
            small { (price(&tool["price_cents"])) }
            label.ask { input type="checkbox" aria-label={ "Ask first for " (name) }; "Ask first" }
            @for (key, label, tool_list) in entries {
                input type="checkbox" hidden name=(key) value=(name) data-type="member" data-label=(label) checked[tool_list.names.contains(name)];
            }
        }
    }
}
