//! Sites: their tools, their snippet, and a preview of the tools that a path is served.

use maud::{Markup, html};
use serde_json::{Value, json};

use super::PageContext;
use super::form::{self, Field, Form, Kind, field};
use super::layout::Page;
use super::show::{copyable, empty_state, items, list, next_page, table, text};
use crate::admin::Query;
use crate::http::ApiError;
use crate::sites::annotations;

/// The field name, label and WebMCP annotation of each hint.
const HINTS: [(&str, &str, &str); 3] = [
    ("hints.read_only", "Read-only", "readOnlyHint"),
    ("hints.consequential", "Consequential", "consequentialHint"),
    (
        "hints.untrusted_content",
        "Untrusted content",
        "untrustedContentHint",
    ),
];

pub async fn list_page(context: &PageContext<'_>) -> Result<Page, ApiError> {
    let sites = context.get_page("sites").await?;
    let request = form::save_request(&context.workspace_path("sites"), &Value::Null);
    let body = html! {
        (table(&["Name", "Tools#", "Form tools#"], items(&sites), empty_state("No sites yet", "A site gives the agents in its visitors' browsers tools."), |site| html! {
            td { a href={ "/dashboard/sites/" (text(&site["slug"])) } { (text(&site["slug"])) } }
            td.n { (list(&site["tools"]).len()) } td.n { (list(&site["form_tools"]).len()) }
        }))
        (next_page(context, &sites))
        h2 { "Add a site" }
        (Form { request: &request, redirect_to: Some("/dashboard/sites/{slug}"), class: "card", ..Form::default() }.wrap(html! {
            .fields { (form::slug(&Value::Null)) } .actions { button.primary { "Add site" } }
        }))
    };
    Ok(Page::new("sites", "Sites", body).lead("One script tag gives a website WebMCP tools."))
}

pub async fn detail_page(context: &PageContext<'_>, name: &str) -> Result<Page, ApiError> {
    let site = context.get(&format!("sites/{name}")).await?;
    let path = context.query.text("path").unwrap_or("/");
    let query = Query::default().with("path", Some(path)).encode();
    let preview = context
        .get(&format!("sites/{name}/preview?{query}"))
        .await?;
    let served: Vec<_> = list(&preview["tools"])
        .iter()
        .chain(list(&preview["formTools"]))
        .collect();
    let fields = html! {
        @for (key, title, add) in [("tools", "Tools", "Add a tool"), ("form_tools", "Form tools", "Add a form tool")] {
            section.stack data-rows=(key) {
                h2 { (title) }
                @for tool in list(&site[key]) { (tool_editor(key, tool)) }
                template { (tool_editor(key, &Value::Null)) }
                div { button type="button" data-add { (add) } }
            }
        }
        .card.fields { (field(&site, "poll_interval", "Seconds between a page's checks for edits", Kind::Number)) }
        .actions.pinned { button.primary { "Save" } }
    };
    let body = html! {
        .columns {
            .card { (copyable("Paste this into your pages", text(&site["snippet"]))) }
            .card.stack {
                form.filters { label.field { span { "What does this path get?" } input name="path" value=(path); } button { "Show" } }
                #served.chips { @for tool in &served { code.chip { (text(&tool["name"])) } } @if served.is_empty() { span.muted { "No tools." } } }
            }
        }
        (Form { request: &form::save_request(&context.workspace_path("sites"), &site), class: "stack", ..Form::default() }.wrap(fields))
    };
    let consequence =
        "Pages that have its snippet lose their tools. A new site gets a new snippet.";
    Ok(
        Page::new("sites", text(&site["slug"]), body).actions(form::delete(
            "Delete",
            &context.workspace_path(&format!("sites/{name}")),
            consequence,
            Some("/dashboard/sites"),
        )),
    )
}

/// Field names are relative to the tool. `script.js` prefixes them with the list's key and the tool's index.
fn tool_editor(key: &str, tool: &Value) -> Markup {
    let input = |name, label, kind| field(tool, name, label, kind);
    let inferred = json!(annotations(text(&tool["name"]), <_>::default()));
    html! {
        details.card data-row open[tool.is_null()] {
            summary { strong { (tool["name"].as_str().unwrap_or("New")) } " " span.muted { (text(&tool["description"])) } }
            .fields {
                (input("name", "Name", Kind::Text))
                (input("path", "On pages", Kind::Text).hint("Such as /products/**. Leave empty for all."))
                (input("enabled", "Enabled", Kind::Switch).with_default(true))
                (input("description", "Description", Kind::Prose))
                @if key == "tools" {
                    (input("execute_js", "JavaScript", Kind::Code).hint("The body of an async function of args."))
                    (input("input_schema", "Input schema", Kind::Json))
                    @for (name, label, annotation) in HINTS {
                        @let auto = if tool.is_null() { "Auto" } else if inferred[annotation] == true { "Auto (on)" } else { "Auto (off)" };
                        (Field { kind: Kind::Choice(&[("auto", auto), ("true", "On"), ("false", "Off")]), ..field(tool, name, label, Kind::Text) })
                    }
                    (input("exposed_to", "Also offered to these origins", Kind::List))
                } @else {
                    (input("selector", "The form's CSS selector", Kind::Text))
                    (input("autosubmit", "Submit without asking", Kind::Switch))
                    (input("allow_sensitive", "Offer it even with password or card inputs", Kind::Switch))
                }
            }
            .actions { button.risky type="button" data-remove { "Remove" } }
        }
    }
}
