//! The card of one case: what an agent asks, and the decision on it.

use maud::{Markup, html};
use serde_json::{Map, Value};

use crate::admin::dashboard::context::PageContext;
use crate::admin::dashboard::field::{Field, Kind};
use crate::admin::dashboard::form::Form;
use crate::admin::dashboard::show::{self, badge, list, members, plain_text, text, time};
use crate::approvals::CaseKind;

pub fn kind_at(collection: &str) -> Option<CaseKind> {
    CaseKind::ALL
        .into_iter()
        .find(|kind| kind.section() == collection)
}

/// What completes the heading, and each decision's route and button.
fn wording(kind: CaseKind) -> (&'static str, &'static [(&'static str, &'static str)]) {
    match kind {
        CaseKind::Approval => (
            "wants to call a tool",
            &[("approve", "Approve"), ("deny", "Deny")],
        ),
        CaseKind::Escalation => ("has a question", &[("answer", "Send answer")]),
        CaseKind::ConfigRequest => (
            "asks for a change",
            &[("accept", "Mark as done"), ("reject", "Reject")],
        ),
        CaseKind::Proposal => (
            "would be changed by the Builder",
            &[("accept", "Accept"), ("reject", "Reject")],
        ),
    }
}

pub fn url(context: &PageContext<'_>, case: &Value) -> String {
    context.url_with("inbox", &[("open", text(&case["id"]))])
}

/// When the case is decided while its card is shown, only the part with the buttons is replaced.
pub fn card(context: &PageContext<'_>, kind: CaseKind, case: &Value) -> Markup {
    let (heading, decisions) = wording(kind);
    let id = text(&case["id"]);
    let agent = text(&case["agent"]);
    let path = context.api_path(&format!("{}/{id}", kind.section()));
    let is_pending = case["status"] == "pending";
    // A list abridges a large case. It must be opened, and so seen in full, before it can be decided.
    let is_abridged = case["abridged"] == true;
    let is_own = context
        .caller
        .user()
        .is_some_and(|own| case["user_id"] == own.0.to_string());
    let reply = match kind {
        CaseKind::Escalation => Field::new("answer", "Your answer", Kind::Prose).required(),
        _ => Field::new(
            "reason",
            "Reason, which the agent can read (optional)",
            Kind::Prose,
        ),
    };
    let fields = html! {
        @if is_pending && is_own && kind == CaseKind::Approval { p.note.warn { "This call is your own. Someone else has to approve it, unless its agent allows self-approval." } }
        @if is_pending && !is_abridged { (reply) }
        .actions.decision id={ "decision-" (id) } data-live {
            @if !is_pending { p { (decision(case)) " " span.muted { (text(&case[kind.reply_name()])) } } a href=(url(context, case)) { "Open" } }
            @else if is_abridged { a.button href=(url(context, case)) { "It is long: open it to decide" } }
            @else {
                @for (index, (verb, label)) in decisions.iter().enumerate() { button.primary[index == 0] data-request={ "POST " (path) "/" (verb) } { (label) } }
                @if kind == CaseKind::ConfigRequest { a.button href=(context.url(&format!("agents/{agent}/settings"))) { "Edit the agent" } }
            }
        }
    };
    html! {
        article.card.case id=(id) {
            header { h2 { a href=(context.url(&format!("agents/{agent}"))) { (agent) } " " (heading) @if let Some(user) = case["user"].as_str() { ", for " (user) } } small { (time(&case["created_at"])) } }
            @if is_abridged { p.prose { (text(&case["summary"])) } } @else { (detail(kind, case)) }
            @if let Some(reply) = case[kind.reply_name()].as_str() { p.prose { strong { "The " (kind.reply_name()) ": " } (reply) } }
            (Form::new("POST", &format!("{path}/{}", decisions[0].0)).class("decides").wrap(fields))
        }
    }
}

/// The case's status, and who decided it.
pub fn decision(case: &Value) -> Markup {
    let status = text(&case["status"]);
    html! {
        @if status == "used" { (badge("approved")) } @else { (badge(status)) }
        @if case["decided_by"].is_string() {
            @if matches!(status, "expired" | "withdrawn") { " after it was approved" }
            " by " (show::actor(&case["decided_by"], &case["decided_by_name"])) ", " (time(&case["decided_at"]))
            @if let Some(outcome) = case["outcome"].as_str() {
                ". The call: " (badge(outcome)) @if case["error_code"].is_string() { " " code { (text(&case["error_code"])) } }
            } @else if status == "used" { ", and run" }
        }
    }
}

fn detail(kind: CaseKind, case: &Value) -> Markup {
    let changed = |side: &str| -> Map<_, _> {
        members(&case[side])
            .filter(|(key, _)| case["before"][key] != case["after"][key])
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    };
    let effects = [
        ("tools_added", "Gains", "good"),
        ("tools_removed", "Loses", ""),
        ("approvals_lifted", "No longer asks", "bad"),
        ("warnings", "Warning", "warn"),
    ];
    html! {
        @for key in ["question", "context", "request", "rationale"] { @if case[key].is_string() { p.prose { (text(&case[key])) } } }
        @if kind == CaseKind::Approval {
            p { code { (text(&case["tool_name"])) } }
            @for key in ["arguments", "inputResponses"] { @if case.get(key).is_some() { (show::json(&case[key])) } }
        }
        @if kind == CaseKind::Proposal {
            @for (key, label, tone) in effects {
                @if !list(&case[key]).is_empty() { p { span.badge.(tone) { (label) } " " code { (plain_text(&case[key])) } } }
            }
            (show::diff(&changed("before").into(), &changed("after").into()))
        }
    }
}
