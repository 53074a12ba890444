//! The balance and the ledger, with the operator's top-ups and corrections.

use std::cmp::Reverse;

use chrono::{DateTime, Utc};
use maud::{Markup, html};
use serde_json::{Value, json};

use crate::admin::dashboard::context::PageContext;
use crate::admin::dashboard::field::{Field, Kind};
use crate::admin::dashboard::form::{self, Form};
use crate::admin::dashboard::list::List;
use crate::admin::dashboard::show::{cents, empty_state, items, money, text, time};
use crate::config::{Money, random_token};
use crate::http::ApiError;

/// It is made with the page, so that a form which is sent twice counts once.
fn idempotency_key() -> Markup {
    form::hidden_json("idempotency_key", &json!(random_token::<8>("dashboard-")))
}

/// An hour's charges are dated by their last call, so that they come after the top-up that paid for them.
fn date_of(entry: &Value) -> &Value {
    entry
        .get("last_call_at")
        .filter(|time| time.is_string())
        .unwrap_or(&entry["at"])
}

pub async fn tab(context: &PageContext<'_>) -> Result<Markup, ApiError> {
    let mut ledger = List::new(context, "entry").fetch("credits/ledger").await?;
    if let Some(entries) = ledger.response["items"].as_array_mut() {
        entries.sort_by_key(|entry| Reverse(text(date_of(entry)).parse::<DateTime<Utc>>().ok()));
    }
    let is_operator = context.caller.is_operator();
    let top_up = Form::new("POST", &context.api_path("credits"))
        .class("filters")
        .done(format!("Added {{amount_cents}} cents to {}.", context.slug()))
        .wrap(html! { (idempotency_key()) (Field::new("amount_cents", "Amount, in cents", Kind::Number).required()) button.primary { "Add credits" } });
    let when_new = empty_state(
        "No credits yet",
        "Only tools with a price need them. The operator adds them.",
    );
    Ok(html! {
        .card.row {
            p.figure { span.muted { "Balance" } strong { (money(&ledger.response["balance_cents"])) } }
            @if is_operator { (top_up) }
        }
        @if is_operator { (vanished_replicas(context).await?) }
        (ledger.table(&["When", "What", "Amount#"], when_new, |entry| html! {
            td { (time(date_of(entry))) }
            td {
                @match text(&entry["kind"]) {
                    "top_up" => { "Top-up " span.muted { (text(&entry["idempotency_key"])) } @if is_operator { (correction_form(context, entry)) } }
                    "correction" => { "Correction of " span.muted { (text(&entry["top_up"])) } ": " (text(&entry["reason"])) }
                    _ => { "Charges for calls since " (text(&entry["at"]).get(11..16).unwrap_or_default()) " UTC" }
                }
            }
            td.n { @if entry["kind"] == "top_up" { "+" } (money(&entry["amount_cents"])) }
        }))
    })
}

async fn vanished_replicas(context: &PageContext<'_>) -> Result<Markup, ApiError> {
    let replicas = context.get_global("replicas").await?;
    let release = |replica: &Value| {
        let consequence = "What it holds of balances and budgets can be spent again. If it starts again after all, its last calls are billed on top of that.";
        Form::new("DELETE", &format!("replicas/{}", text(&replica["id"])))
            .ask(
                format!(
                    "Release the replica on {} in {}?",
                    text(&replica["host"]),
                    text(&replica["folder"])
                ),
                consequence,
            )
            .done("Released the replica.")
    };
    Ok(html! {
        @for replica in items(&replicas).iter().filter(|replica| replica["live"] == false) {
            .card.row {
                p {
                    "The replica on " strong { (text(&replica["host"])) } " in " code { (text(&replica["folder"])) } " was last seen " (time(&replica["seen_at"])) ". It holds "
                    (money(&replica["leased_cents"])) " of all workspaces' credits, which count as spent until it starts again."
                }
                (release(replica).button("Release"))
            }
        }
    })
}

fn correction_form(context: &PageContext<'_>, top_up: &Value) -> Markup {
    let left = Money(cents(&top_up["amount_cents"]).0 - cents(&top_up["corrected_cents"]).0);
    let key = text(&top_up["idempotency_key"]);
    let question = format!("Take {{amount_cents}} cents back from {}?", context.slug());
    let consequence = format!(
        "The top-up of {} stays in the ledger, and the correction is added to it. If the credits are spent, the balance becomes negative.",
        money(&top_up["amount_cents"])
    );
    let target = format!(
        "credits/corrections?if_version={}",
        cents(&top_up["corrected_cents"])
    );
    let form = Form::new("POST", &context.api_path(&target))
        .key(key)
        .class("filters")
        .ask(question, &consequence)
        .done("Took {amount_cents} cents back.");
    let fields = html! {
        (idempotency_key()) (form::hidden_json("top_up", &json!(key)))
        (Field::new("amount_cents", "Cents to take back", Kind::Number).value(left.to_string()).required())
        (Field::new("reason", "Why", Kind::Text).required())
        button.risky { "Take back" }
    };
    html! { @if !left.is_zero() { details { summary { "Correct" } (form.wrap(fields)) } } }
}
