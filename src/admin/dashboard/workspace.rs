//! The workspace's files, skills, lists of leads, webhooks and keys.

use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::form::{self, Form, Kind, field};
use super::layout::{Page, tabs};
use super::show::{badge, empty, items, list, next_page, plain, size, table, text, time};
use super::{API, PageContext, deleted, no_page};
use crate::config::Event;
use crate::http::ApiError;

const VIEWS: [(&str, &str); 7] = [
    ("", "Files"),
    ("/skills", "Skills"),
    ("/lead-lists", "Leads"),
    ("/webhooks", "Webhooks"),
    ("/keys", "Keys"),
    ("/deleted", "Deleted"),
    ("/settings", "Settings"),
];

/// The operator also finds here the workspaces that can be restored, even when there is no other.
pub async fn new(visit: &PageContext<'_>) -> Result<Page, ApiError> {
    let fields = html! { .fields { (form::slug(&Value::Null)) } .actions { button.primary { "Create workspace" } } };
    let form = Form {
        request: &form::saving("workspaces", &Value::Null),
        then: Some("/dashboard?workspace={slug}"),
        class: "card",
        ..Form::default()
    };
    let body = html! { (form.around(fields)) (deleted::workspaces(visit).await?) };
    Ok(Page::new("workspace", "New workspace", body)
        .lead("A workspace holds one team's connections, agents, sites and credits."))
}

pub async fn page(visit: &PageContext<'_>, tab: &[&str]) -> Result<Page, ApiError> {
    let body = match tab {
        [] => files(visit).await?,
        ["keys"] => keys(visit).await?,
        ["deleted"] => deleted::tab(visit).await?,
        ["settings"] => settings(visit).await?,
        [section @ ("skills" | "lead-lists" | "webhooks")] => collection(visit, section).await?,
        [section @ ("skills" | "lead-lists" | "webhooks"), name] => {
            member(visit, section, name).await?
        }
        _ => return Err(no_page()),
    };
    let current = tab.first().map(|tab| format!("/{tab}")).unwrap_or_default();
    Ok(Page::new(
        "workspace",
        "Workspace",
        html! { (tabs("/dashboard/workspace", &VIEWS, &current)) (body) },
    ))
}

/// Sends a file as the request's body. `{file}` stands for its name.
fn upload(request: &str, label: &str, action: &str) -> Markup {
    let fields = html! { label.field { span { (label) } input type="file" data-type="body" required; } button.primary { (action) } };
    Form {
        request,
        class: "filters",
        ..Form::default()
    }
    .around(fields)
}

async fn files(visit: &PageContext<'_>) -> Result<Markup, ApiError> {
    let files = visit.page("files").await?;
    Ok(html! {
        .card.row {
            p.figure { span.muted { "Stored" } strong { (size(&files["used_bytes"])) } }
            (upload(&format!("PUT {}", visit.own("files/{file}")), "A file; it replaces one of the same name", "Upload"))
        }
        (table(&["Name", "Type", "Added", "Size#", ""], items(&files), empty("No files", "By default, every agent of the workspace can read what you put here."), |file| html! {
            @let path = visit.own(&format!("files/{}", utf8_percent_encode(text(&file["name"]), NON_ALPHANUMERIC)));
            td { a href={ (API) (path) } { (text(&file["name"])) } } td { (text(&file["content_type"])) } td { (time(&file["created_at"])) } td.n { (size(&file["size"])) }
            td.n { (form::delete("Delete", &path, &format!("Agents can no longer read {}, and links to it end.", text(&file["name"])), None)) }
        }))
        (next_page(visit, &files))
    })
}

async fn collection(visit: &PageContext<'_>, section: &str) -> Result<Markup, ApiError> {
    let (all, (noun, hint)) = (
        visit.page(section).await?,
        match section {
            "skills" => (
                "skill",
                "A skill is TypeScript that an agent can run, and that can call its tools.",
            ),
            "webhooks" => (
                "webhook",
                "A webhook tells your chat or your own service when something waits.",
            ),
            _ => (
                "list of leads",
                "A tool or a spreadsheet fills a list. Agents see it if the workspace has the prospector.",
            ),
        },
    );
    Ok(html! {
        (table(&["Name", "About"], items(&all), empty("None yet", hint), |one| html! {
            td { a href={ "/dashboard/workspace/" (section) "/" (text(&one["slug"])) } { (text(&one["slug"])) } }
            td.muted { (text(&one["description"])) (text(&one["host"])) " " (plain(&one["events"])) }
        }))
        (next_page(visit, &all))
        h2 { "Add a " (noun) }
        (editor(visit, section, &Value::Null))
    })
}

async fn member(visit: &PageContext<'_>, section: &str, name: &str) -> Result<Markup, ApiError> {
    let (path, own) = (
        format!("{section}/{name}"),
        visit.own(&format!("{section}/{name}")),
    );
    let one = visit.get(&path).await?;
    let (consequence, contents) = match section {
        "skills" => {
            let agents = visit.get("agents?limit=1000").await?;
            let users: Value = items(&agents)
                .iter()
                .filter(|agent| list(&agent["code_execution"]["skills"]).contains(&one["slug"]))
                .map(|agent| agent["slug"].clone())
                .collect();
            (
                if list(&users).is_empty() {
                    "No agent has this skill.".into()
                } else {
                    format!("These agents will lose it: {}.", plain(&users))
                },
                html! {},
            )
        }
        "webhooks" => (
            "What has not been delivered yet is dropped.".into(),
            deliveries(visit, &visit.page(&format!("{path}/deliveries")).await?),
        ),
        _ => (
            "Its leads and their notes go with it. It can be restored for seven days.".into(),
            leads(visit, &own, &visit.page(&format!("{path}/leads")).await?),
        ),
    };
    Ok(html! {
        .heading { h2 { (text(&one["slug"])) } (form::delete("Delete", &own, &consequence, Some(&format!("/dashboard/workspace/{section}")))) }
        (editor(visit, section, &one))
        (contents)
    })
}

fn editor(visit: &PageContext<'_>, section: &str, one: &Value) -> Markup {
    let at = |name, label, kind| field(one, name, label, kind);
    let fields = html! {
        .fields {
            (form::slug(one))
            @match section {
                "skills" => {
                    (at("description", "When to use it", Kind::Prose).required())
                    (at("source", "TypeScript", Kind::Code).or("export default async function (input: any, tools: any) {\n  return input;\n}\n"))
                    (at("input_schema", "Input schema (optional)", Kind::Json))
                }
                "webhooks" => {
                    (at("url", "URL", Kind::Text).hint(if one.is_null() { "It is kept secret." } else { "Leave empty to keep it." }))
                    (at("format", "Format", Kind::Choice(&[("json", "Signed JSON"), ("slack", "Slack message")])))
                    (at("include_arguments", "Include a held call's arguments", Kind::Switch).hint("Otherwise its notice has only a link."))
                    .chips.wide { @for event in Event::ALL.map(Event::name) { (form::member("events", event, event, list(&one["events"]).contains(&event.into()))) } }
                }
                _ => {
                    (at("key_field", "Key field", Kind::Text).or("email").hint("Leads with the same one are merged."))
                    (at("description", "Description", Kind::Text)) (at("tool", "Tool that fills it (optional)", Kind::Text))
                    (at("items", "Path to the leads in its result", Kind::Text))
                    (at("arguments", "Its arguments", Kind::Json)) (at("fields", "Path of each field in a lead", Kind::Json))
                }
            }
        }
        .actions { button.primary { "Save" } }
    };
    Form {
        request: &form::saving(&visit.own(section), one),
        class: "card",
        ..Form::default()
    }
    .around(fields)
}

fn deliveries(visit: &PageContext<'_>, all: &Value) -> Markup {
    html! {
        h2 { "Deliveries" }
        (table(&["When", "Event", "Status", "Attempts#"], items(all), empty("None yet", "Those of the last seven days are listed here."), |delivery| html! {
            td { (time(&delivery["created_at"])) } td { code { (text(&delivery["event"])) } }
            td { (badge(text(&delivery["status"]))) " " span.muted { (text(&delivery["last_error"])) } } td.n { (delivery["attempts"]) }
        }))
        (next_page(visit, all))
    }
}

fn leads(visit: &PageContext<'_>, path: &str, all: &Value) -> Markup {
    html! {
        .card.row { (upload(&format!("POST {path}/leads.csv"), "A CSV file of leads", "Import")) a.button href={ (API) (path) "/leads.csv" } download="leads.csv" { "Export CSV" } }
        (table(&["Lead", "Status", "Fields", "Notes"], items(all), empty("No leads", "Import some, or let an agent refresh the list."), |lead| html! {
            td { (text(&lead["key"])) } td { (badge(text(&lead["status"]))) }
            td.muted { (plain(&lead["fields"].as_object().into_iter().flat_map(|fields| fields.values().cloned()).collect())) } td { (text(&lead["notes"])) }
        }))
        (next_page(visit, all))
    }
}

pub fn key_table<'a>(visit: &PageContext<'_>, keys: impl Iterator<Item = &'a Value>) -> Markup {
    table(
        &["Starts with", "For", "Created", ""],
        keys,
        empty("No keys", "A key is shown once, when it is made."),
        |key| {
            html! {
                td { code { (text(&key["hint"])) "…" } } td { (text(&key["scope"])) " " (text(&key["agent"])) } td { (time(&key["created_at"])) }
                td.n { (form::delete("Revoke", &visit.own(&format!("keys/{}", text(&key["id"]))), "Whatever uses this key is refused at once, and signed out.", None)) }
            }
        },
    )
}

async fn keys(visit: &PageContext<'_>) -> Result<Markup, ApiError> {
    let keys = visit.page("keys").await?;
    let scopes = [
        ("workspace", "Managing this workspace"),
        ("builder", "The Builder, which proposes changes"),
    ];
    let fields = html! { (field(&Value::Null, "scope", "A new key for", Kind::Choice(&scopes))) button.primary { "Add a key" } };
    Ok(html! {
        (Form { request: &format!("POST {}", visit.own("keys")), class: "filters card", ..Form::default() }.around(fields))
        (key_table(visit, items(&keys).iter()))
        (next_page(visit, &keys))
    })
}

async fn settings(visit: &PageContext<'_>) -> Result<Markup, ApiError> {
    let (path, is_operator) = (
        format!("workspaces/{}", visit.workspace),
        visit.caller.is_operator(),
    );
    let workspace = visit.top(&path).await?;
    let at = |name, label| field(&workspace, name, label, Kind::Number);
    let usual = crate::config::Quotas::default();
    let fields = html! {
        .fields {
            (at("low_credits_cents", "Credits count as low below, in cents").hint("The default is 100."))
            @if is_operator {
                (at("quotas.database_mb", "Database quota, in MB").or(usual.database_mb)) (at("quotas.files_mb", "Files quota, in MB").or(usual.files_mb))
                .chips.wide { (form::member("features", "prospector", "Prospector", !list(&workspace["features"]).is_empty())) }
            }
        }
        .actions { button.primary { "Save" } }
    };
    let consequence = "Its agents, connections, sites, keys, database and files all go with it. It can be restored for seven days.";
    Ok(html! {
        (Form { request: &form::saving("workspaces", &workspace), class: "card", ..Form::default() }.around(fields))
        @if is_operator { .card.row { p { (consequence) } (form::delete("Delete workspace", &path, consequence, Some("/dashboard"))) } }
    })
}
