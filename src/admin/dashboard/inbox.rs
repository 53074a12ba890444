//! The cases that wait for a person's decision. The page refreshes the list without a reload.

use maud::{Markup, html};
use serde_json::{Map, Value};

use super::PageContext;
use super::form::{Form, Kind, field};
use super::layout::Page;
use super::show::{self, empty_state, items, list, plain_text, text, time};
use crate::approvals::CaseKind;
use crate::http::ApiError;

/// Returns the latest 100 pending cases of each kind.
pub async fn pending_cases(context: &PageContext<'_>) -> Result<Vec<(CaseKind, Value)>, ApiError> {
    let mut lists = Vec::new();
    for case_kind in CaseKind::ALL {
        let target = format!("{}?status=pending", case_kind.section());
        let cases = context.get(&target).await?;
        lists.push((case_kind, cases));
    }
    Ok(lists)
}

pub async fn page(context: &PageContext<'_>) -> Result<Page, ApiError> {
    let mut cards = Vec::new();
    for (case_kind, cases) in pending_cases(context).await? {
        for case in items(&cases) {
            let path = format!("{}/{}", case_kind.section(), text(&case["id"]));
            // The list abridges large cases. Such a case must be opened, and so seen in full, before it can be decided.
            let is_opened = context.query.text("open") == Some(text(&case["id"]));
            let case = if is_opened {
                context.get(&path).await?
            } else {
                case.clone()
            };
            cards.push(card(context, case_kind, &path, &case));
        }
    }
    let body = html! {
        #cases.stack data-live {
            @for card in &cards { (card) }
            @if cards.is_empty() { #nothing { (empty_state("Nothing waits for you", "Held calls, questions and proposals appear here by themselves.")) } }
        }
    };
    Ok(Page::new("inbox", "Inbox", body).lead("Agents wait for these decisions."))
}

fn card(context: &PageContext<'_>, case_kind: CaseKind, path: &str, case: &Value) -> Markup {
    let (heading, decisions): (_, &[_]) = match case_kind {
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
    let request = |verb| format!("POST {}/{verb}", context.workspace_path(path));
    let fields = html! {
        @if case_kind == CaseKind::Escalation { (field(case, "answer", "Your answer", Kind::Prose).required()) }
        @else { (field(case, "reason", "Reason, which the agent can read (optional)", Kind::Prose)) }
        .actions {
            @for (index, (verb, label)) in decisions.iter().enumerate() { button.primary[index == 0] data-request=(request(verb)) { (label) } }
            @if case_kind == CaseKind::ConfigRequest { a.button href={ "/dashboard/agents/" (text(&case["agent"])) "/settings" } { "Edit the agent" } }
        }
    };
    html! {
        article.card.case id=(text(&case["id"])) {
            header { h2 { a href={ "/dashboard/agents/" (text(&case["agent"])) } { (text(&case["agent"])) } " " (heading) } small { (time(&case["created_at"])) } }
            @if case["abridged"] == true {
                p.prose { (text(&case["summary"])) }
                p { a.button href={ "?open=" (text(&case["id"])) } { "It is long: open it to decide" } }
            } @else {
                (detail(case_kind, case))
                (Form { request: &request(&decisions[0].0), ..Form::default() }.wrap(fields))
            }
        }
    }
}

fn detail(case_kind: CaseKind, case: &Value) -> Markup {
    let changed = |side: &str| -> Map<_, _> {
        let members = case[side].as_object().into_iter().flatten();
        members
            .filter(|(key, _)| case["before"][key] != case["after"][key])
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    };
    html! {
        @for key in ["question", "context", "request", "rationale"] { @if case[key].is_string() { p.prose { (text(&case[key])) } } }
        @if case_kind == CaseKind::Approval {
            p { code { (text(&case["tool_name"])) } }
            @for key in ["arguments", "inputResponses"] { @if case.get(key).is_some() { (show::json(&case[key])) } }
        }
        @if case_kind == CaseKind::Proposal {
            @for (key, label, tone) in [("tools_added", "Gains", "good"), ("tools_removed", "Loses", ""), ("approvals_lifted", "No longer asks", "bad"), ("warnings", "Warning", "warn")] {
                @if !list(&case[key]).is_empty() { p { span.badge.(tone) { (label) } " " code { (plain_text(&case[key])) } } }
            }
            (diff(&changed("before").into(), &changed("after").into()))
        }
    }
}

pub fn diff(before: &Value, after: &Value) -> Markup {
    html! { .diff { .before { small { "Now" } (show::json(before)) } .after { small { "Would be" } (show::json(after)) } } }
}
