//! All that waits for a person. New items appear by themselves.

use maud::{Markup, html};
use serde_json::{Map, Value};

use super::PageContext;
use super::form::{Form, Kind, field};
use super::layout::Page;
use super::show::{self, empty, items, list, plain, text, time};
use crate::approvals::CaseKind;
use crate::http::ApiError;

/// The latest hundred of each.
pub async fn waiting(visit: &PageContext<'_>) -> Result<Vec<(CaseKind, Value)>, ApiError> {
    let mut lists = Vec::new();
    for topic in CaseKind::ALL {
        lists.push((
            topic,
            visit
                .get(&format!("{}?status=pending", topic.section()))
                .await?,
        ));
    }
    Ok(lists)
}

pub async fn page(visit: &PageContext<'_>) -> Result<Page, ApiError> {
    let mut cards = Vec::new();
    for (topic, cases) in waiting(visit).await? {
        for case in items(&cases) {
            let path = format!("{}/{}", topic.section(), text(&case["id"]));
            // Nothing can be decided unseen, and a page of large ones would be too large.
            let is_opened = visit.query.text("open") == Some(text(&case["id"]));
            cards.push(card(
                visit,
                topic,
                &path,
                &if is_opened {
                    visit.get(&path).await?
                } else {
                    case.clone()
                },
            ));
        }
    }
    let body = html! {
        #cases.stack data-live {
            @for card in &cards { (card) }
            @if cards.is_empty() { #nothing { (empty("Nothing waits for you", "Held calls, questions and proposals appear here by themselves.")) } }
        }
    };
    Ok(Page::new("inbox", "Inbox", body).lead("Agents wait for these decisions."))
}

fn card(visit: &PageContext<'_>, topic: CaseKind, path: &str, case: &Value) -> Markup {
    let (kind, verbs): (_, &[_]) = match topic {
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
    };
    let request = |verb| format!("POST {}/{verb}", visit.own(path));
    let decision = html! {
        @if topic == CaseKind::Escalation { (field(case, "answer", "Your answer", Kind::Prose).required()) }
        @else { (field(case, "reason", "Reason, which the agent can read (optional)", Kind::Prose)) }
        .actions {
            @for (place, (verb, label)) in verbs.iter().enumerate() { button.primary[place == 0] data-request=(request(verb)) { (label) } }
            @if topic == CaseKind::ConfigRequest { a.button href={ "/dashboard/agents/" (text(&case["agent"])) "/settings" } { "Edit the agent" } }
        }
    };
    html! {
        article.card.case id=(text(&case["id"])) {
            header { h2 { a href={ "/dashboard/agents/" (text(&case["agent"])) } { (text(&case["agent"])) } " " (kind) } small { (time(&case["created_at"])) } }
            @if case["abridged"] == true {
                p.prose { (text(&case["summary"])) }
                p { a.button href={ "?open=" (text(&case["id"])) } { "It is long: open it to decide" } }
            } @else {
                (detail(topic, case))
                (Form { request: &request(&verbs[0].0), ..Form::default() }.around(decision))
            }
        }
    }
}

fn detail(topic: CaseKind, case: &Value) -> Markup {
    let changed = |side: &str| -> Map<_, _> {
        let members = case[side].as_object().into_iter().flatten();
        members
            .filter(|(key, _)| case["before"][key] != case["after"][key])
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    };
    html! {
        @for key in ["question", "context", "request", "rationale"] { @if case[key].is_string() { p.prose { (text(&case[key])) } } }
        @if topic == CaseKind::Approval {
            p { code { (text(&case["tool_name"])) } }
            @for key in ["arguments", "inputResponses"] { @if case.get(key).is_some() { (show::json(&case[key])) } }
        }
        @if topic == CaseKind::Proposal {
            @for (key, label, tone) in [("tools_added", "Gains", "good"), ("tools_removed", "Loses", ""), ("approvals_lifted", "No longer asks", "bad"), ("warnings", "Warning", "warn")] {
                @if !list(&case[key]).is_empty() { p { span.badge.(tone) { (label) } " " code { (plain(&case[key])) } } }
            }
            (difference(&changed("before").into(), &changed("after").into()))
        }
    }
}

pub fn difference(before: &Value, after: &Value) -> Markup {
    html! { .diff { .before { small { "Now" } (show::json(before)) } .after { small { "Would be" } (show::json(after)) } } }
}
