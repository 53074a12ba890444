//! An agent's tab Rules: the form that edits them, and tries them on a sample call.

use maud::{Markup, html};
use serde_json::Value;

use super::agent;
use crate::admin::dashboard::context::PageContext;
use crate::admin::dashboard::field::{Field, Kind, Sent, field, keyed_rows};
use crate::admin::dashboard::form::{self, Form};
use crate::admin::dashboard::layout::Page;
use crate::admin::dashboard::show::{items, list, members, text};
use crate::http::ApiError;

const VERDICTS: [(&str, &str); 3] = [
    ("allow", "Allow"),
    ("ask", "Ask a person"),
    ("deny", "Deny"),
];

/// A new agent is offered `ask`.
pub fn writes(agent: &Value) -> Field<'static> {
    field(
        agent,
        "writes",
        "Calls that can change something",
        Kind::Choice(&VERDICTS),
    )
    .with_default(if agent.is_null() { "ask" } else { "allow" })
    .hint("Those of every tool that is not known to be read-only, unless a rule matches.")
}

pub async fn page(context: &PageContext<'_>, name: &str) -> Result<Page, ApiError> {
    let agent = context.get(&format!("agents/{name}")).await?;
    let tools = context
        .get(&format!("agents/{}/tools", text(&agent["id"])))
        .await?;
    let collection = context.api_path("agents");
    let rows = html! { @for (index, rule) in list(&agent["rules"]).iter().enumerate() { (rule_editor(&format!("rule {}", index + 1), rule)) } };
    let sample = |name, label, kind| Field::new(name, label, kind).sent(Sent::InPreview);
    let fields = html! {
        p.muted { "The first rule that matches a call decides it. If a value is missing or of another type, a rule that asks or denies matches, and one that allows does not." }
        (form::rows("rules", rows, rule_editor("", &Value::Null), "Add a rule"))
        .card.fields { (writes(&agent)) }
        section.card {
            h2 { "Try them on a call" }
            .fields {
                (sample("name", "Tool", Kind::Text).suggestions("tools"))
                (sample("user", "User (optional)", Kind::Text))
                (sample("groups", "Groups (optional)", Kind::Lines).hint("One on each line. By default the user's own."))
                (sample("arguments", "Arguments", Kind::Json).hint("The rules are tried as they stand above. Nothing is saved, and no call is made."))
            }
            datalist #tools { @for tool in items(&tools) { option value=(text(&tool["name"])) {} } }
        }
        .actions.pinned {
            button.primary { "Save" }
            button data-request={ "POST " (form::path_of(&collection, &agent)) "/decide" } data-preview { "Show the decision" }
        }
    };
    let form = Form::save(&collection, &agent).key("rules").class("stack");
    Ok(agent::tabbed_page(
        context,
        &agent,
        "/rules",
        form.wrap(fields),
    ))
}

fn rule_editor(identity: &str, rule: &Value) -> Markup {
    let input = |name, label, kind| field(rule, name, label, kind);
    let conditions = keyed_rows(
        "when",
        members(&rule["when"]),
        "Add a condition",
        |path, condition| {
            html! {
                (Field::new("key", "Argument", Kind::Key).value(path).required().hint("Such as body.amount, or $user or $groups."))
                (Field::new(".", "Test", Kind::JsonOrText).value(condition.clone()).required()
                    .hint(r#"A value, or tests such as {"gt": 500}: eq, neq, gt, gte, lt, lte, in, not_in, matches and exists."#))
            }
        },
    );
    html! {
        section.card data-row=(identity) {
            .fields {
                (input("tools", "Tools", Kind::List).required().hint("Names or patterns, such as connection_shop_*."))
                (input("then", "Decision", Kind::Choice(&VERDICTS)).with_default("ask"))
                (input("name", "Name of the rule (optional)", Kind::Text))
                (input("reason", "Reason (optional)", Kind::Text).hint("The model is told it with a denial."))
                (conditions)
            }
            details open[rule["up_to"].is_object()] {
                summary { "Allow only so much" }
                .fields {
                    (input("up_to.sum", "Argument to add up", Kind::Text))
                    (input("up_to.per_day", "Most in a day", Kind::Number))
                    (input("up_to.per_month", "Most in a month", Kind::Number))
                    (input("up_to.count", "Count calls instead", Kind::Switch).sent(Sent::IfGiven))
                    (input("up_to.per_user", "For each user", Kind::Switch).sent(Sent::IfGiven))
                }
            }
            .actions {
                button type="button" data-move="up" { "Move up" }
                button type="button" data-move="down" { "Move down" }
                button.risky type="button" data-remove { "Remove the rule" }
            }
        }
    }
}
