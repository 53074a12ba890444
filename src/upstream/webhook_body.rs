//! Renders an event as the request body for one webhook endpoint, in that endpoint's format.

use serde_json::{Map, Value, json};

use crate::config::{Event, Format, Webhook};
use crate::json::{DuplicateKeys, read_document};
use crate::store::outbox::Attempt;

/// The events about something that a person has to decide.
const PENDING_EVENTS: [Event; 4] = [
    Event::ApprovalPending,
    Event::EscalationPending,
    Event::ConfigRequestPending,
    Event::ProposalPending,
];
/// The members of an approval that contain what the model has written.
const ARGUMENT_MEMBERS: [&str; 3] = ["arguments", "inputResponses", "requestState"];

pub fn render(attempt: &Attempt, webhook: &Webhook, dashboard_url: &str) -> String {
    let Attempt {
        workspace,
        event,
        created_at,
        ..
    } = attempt;
    let mut summary = attempt.summary.clone();
    let mut data = attempt.data.clone();
    if PENDING_EVENTS.iter().any(|pending| pending.name() == event) {
        let mut case = match read_document(&data, DuplicateKeys::LastWins) {
            Ok(Value::Object(members)) => members,
            _ => Map::new(),
        };
        let id = case
            .get("id")
            .and_then(Value::as_str)
            .unwrap_or_default()
            .to_owned();
        if event == Event::ApprovalPending.name() && !webhook.include_arguments {
            // The summary is "AGENT wants to call TOOL with ARGUMENTS", and neither name has a space. So its first five
            // words leave out the arguments.
            let start = summary.split(' ').take(5).collect::<Vec<_>>().join(" ");
            summary = format!("{start} (approvals/{id})");
            case.retain(|key, _| !ARGUMENT_MEMBERS.contains(&key.as_str()));
            case.insert("summary".into(), start.into());
        }
        let link = format!("{dashboard_url}/inbox?workspace={workspace}&open={id}#{id}");
        summary = format!("{summary} {link}");
        case.insert("url".into(), link.into());
        data = Value::Object(case).to_string();
    }
    match webhook.format {
        Format::Json => {
            let event = json!(event);
            let time = json!(created_at);
            let workspace = json!(workspace);
            format!(
                r#"{{"type":{event},"timestamp":{time},"workspace":{workspace},"data":{data}}}"#
            )
        }
        // Slack reads text in angle brackets as a mention or a disguised link.
        Format::Slack => {
            let text = format!("[{workspace}] {summary}")
                .replace('&', "&amp;")
                .replace('<', "&lt;")
                .replace('>', "&gt;");
            json!({ "text": text }).to_string()
        }
    }
}
