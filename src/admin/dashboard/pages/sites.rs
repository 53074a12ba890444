//! Sites: their tools, their snippet, and a preview of the tools that a path is served.

use maud::{Markup, html};
use serde_json::Value;

use super::site_usage;
use crate::admin::dashboard::context::{PageContext, escape};
use crate::admin::dashboard::field::{self, Kind, Sent, field};
use crate::admin::dashboard::form::{self, Form};
use crate::admin::dashboard::layout::Page;
use crate::admin::dashboard::list::List;
use crate::admin::dashboard::show::{badge, copyable, empty_state, list, text};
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
    let sites = List::new(context, "site").fetch("sites").await?;
    let when_new = empty_state(
        "No sites yet",
        "A site gives the agents in its visitors' browsers tools.",
    );
    let add =
        Form::save(&context.api_path("sites"), &Value::Null).then_open(context.url("sites/{slug}"));
    let body = html! {
        (sites.table(&["Name", "Tools#", "Form tools#"], when_new, |site| html! {
            td { a href=(context.url(&format!("sites/{}", text(&site["slug"])))) { (text(&site["slug"])) } }
            td.n { (list(&site["tools"]).len()) } td.n { (list(&site["form_tools"]).len()) }
        }))
        h2 { "Add a site" }
        (add.class("card").wrap(html! { .fields { (field::slug(&Value::Null)) } .actions { button.primary { "Add site" } } }))
    };
    Ok(Page::new("sites", "Sites", body).lead("One script tag gives a website WebMCP tools."))
}

pub async fn detail_page(context: &PageContext<'_>, name: &str) -> Result<Page, ApiError> {
    let site = context.get(&format!("sites/{name}")).await?;
    let collection = context.api_path("sites");
    let fields = html! {
        .stack data-searchable {
            .list-header { input type="search" placeholder="Search tools" aria-label="Search tools" data-search; output.muted data-count {} }
            @for (key, title, add) in [("tools", "Tools", "Add a tool"), ("form_tools", "Form tools", "Add a form tool")] {
                h2 { (title) }
                (form::rows(key, html! { @for tool in list(&site[key]) { (tool_editor(key, tool)) } }, tool_editor(key, &Value::Null), add))
            }
        }
        .card.fields {
            (field(&site, "poll_interval", "Seconds between a page's checks for edits", Kind::Number))
            (field::rate_limit(&site, "Requests a second", "From all visitors, on each replica. The default is 5,000."))
            (field(&site, "origins", "The origins of its pages", Kind::List).hint("Such as https://shop.example. Required if a tool calls an agent's tool."))
            (field(&site, "visitor_rate_limit.per_second", "Calls a second from one visitor", Kind::Number).hint("Of agents' tools. The default is 1, with a burst of 20."))
            (field(&site, "visitor_rate_limit.burst", "A visitor's burst", Kind::Number))
            (field(&site, "analytics", "Count the use of its tools", Kind::Switch).with_default(true))
        }
        .actions.pinned { button.primary { "Save" } }
    };
    let body = html! {
        .columns {
            .card { (copyable("Paste this into your pages", text(&site["snippet"]))) }
            (preview(context, &site).await?)
        }
        (site_usage::section(context, &site).await?)
        (Form::save(&collection, &site).class("stack").wrap(fields))
    };
    let consequence = "Pages that have its snippet lose their tools. It cannot be restored, and a new site gets a new snippet.";
    let delete =
        Form::delete(&collection, &site, "site", consequence).then_open(context.url("sites"));
    Ok(Page::new("sites", text(&site["slug"]), body).actions(delete.button("Delete")))
}

async fn preview(context: &PageContext<'_>, site: &Value) -> Result<Markup, ApiError> {
    let path = context.query.text("path").unwrap_or("/");
    let preview = context
        .get(&format!(
            "sites/{}/preview?path={}",
            text(&site["id"]),
            escape(path)
        ))
        .await?;
    let served: Vec<_> = list(&preview["tools"])
        .iter()
        .chain(list(&preview["formTools"]))
        .collect();
    let fields = html! { label.field { span { "What does this path get?" } input name="path" value=(path); } button data-in-place="served" { "Show" } };
    Ok(html! {
        .card.stack {
            (context.query_form(&["path"], fields))
            #served.chips.scroll tabindex="0" {
                @for tool in &served { code.chip { (text(&tool["name"])) } }
                small { @if served.is_empty() { "No tools, as the site is saved." } @else { "As the site is saved." } }
            }
        }
    })
}

/// What a saved tool's page is told. An edit can change that, so `widgets.js` removes it at the first one.
fn served_hints(tool: &Value, name: &str) -> Value {
    let mut explicit = tool["hints"].clone();
    // "Auto" stands for what this hint would be, given the others.
    if let (Some(hints), Some(key)) = (explicit.as_object_mut(), name.strip_prefix("hints.")) {
        hints.remove(key);
    }
    annotations(
        text(&tool["name"]),
        serde_json::from_value(explicit).unwrap_or_default(),
    )
    .into()
}

fn tool_editor(key: &str, tool: &Value) -> Markup {
    let input = |name, label, kind| field(tool, name, label, kind);
    let path = Some(text(&tool["path"])).filter(|path| !path.is_empty());
    html! {
        details.card data-row=(text(&tool["name"])) data-item open[tool.is_null()] {
            summary data-words {
                strong data-mirror="name" { (tool["name"].as_str().unwrap_or("New")) } " "
                span data-until-edit="(edited)" {
                    @if !tool.is_null() { code { (path.unwrap_or("all pages")) } " " }
                    @if tool["enabled"] == false { (badge("off")) " " }
                    span.muted { (tool["description"].as_str().unwrap_or(text(&tool["calls"]["tool"]))) }
                }
            }
            .fields {
                (input("name", "Name", Kind::Text).required())
                (input("path", "On pages", Kind::Text).hint("One pattern, such as /products/**. Leave empty for all."))
                (input("enabled", "Enabled", Kind::Switch).with_default(true))
                (input("description", "Description", Kind::Prose).required_if(key != "tools"))
                @if key == "tools" {
                    (input("execute_js", "JavaScript", Kind::Code).hint("The body of an async function of args, such as: return args.id"))
                    (input("calls.agent", "Or call this agent", Kind::Text).sent(Sent::IfGiven).hint("Any visitor can then make the call. The agent needs a budget."))
                    (input("calls.tool", "And its tool", Kind::Text).sent(Sent::IfGiven).hint("It gives the description, schema and hints that are left empty here."))
                    (input("calls.allow_writes", "Allow writes", Kind::Switch).sent(Sent::IfGiven))
                    (input("input_schema", "Input schema", Kind::Json))
                    @for (name, label, annotation) in HINTS {
                        @let is_on = served_hints(tool, name)[annotation] == true;
                        @let auto = if tool.is_null() || tool["calls"].is_object() { "Auto" } else if is_on { "Auto (on)" } else { "Auto (off)" };
                        (field(tool, name, label, Kind::Choice(&[("auto", auto), ("true", "On"), ("false", "Off")])))
                    }
                    (input("exposed_to", "Also offered to these origins", Kind::List))
                } @else {
                    (input("selector", "The form's CSS selector", Kind::Text).required())
                    (input("autosubmit", "Submit without asking", Kind::Switch))
                    (input("allow_sensitive", "Offer it even with password or card inputs", Kind::Switch))
                }
            }
            .actions { button.risky type="button" data-remove { "Remove" } }
        }
    }
}
