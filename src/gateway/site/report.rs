//! Receives what the snippet reports of a page's tools. Anyone can send a report, so only known names and kinds are kept.

use http::{HeaderMap, StatusCode};
use serde::Deserialize;

use super::visitors::{Action, VisitorAddress};
use crate::config::RateLimit;
use crate::gateway::WorkerContext;
use crate::gateway::agent::RequestBody;
use crate::http::{ApiError, Body, Response, read_request, respond};
use crate::snapshot::Site;
use crate::usage::sites::SiteEvent;

const MAX_LEN: usize = 32 << 10;
const MAX_EVENTS: usize = 100;
const MAX_MILLIS: u64 = 600_000;
const REPORTS_PER_SECOND: u32 = 1;
const BURST: u32 = 20;

/// The names of JavaScript's and the DOM's usual errors, and `CALL_FAILED` for one of `toolgate.call`. The first stands
/// for any other.
const CALL_ERRORS: [&str; 13] = [
    "Error",
    "TypeError",
    "ReferenceError",
    "RangeError",
    "SyntaxError",
    "AbortError",
    "TimeoutError",
    "NetworkError",
    "NotAllowedError",
    "NotFoundError",
    "SecurityError",
    "QuotaExceededError",
    "CALL_FAILED",
];
const REGISTRATION_ERRORS: [&str; 6] = [
    "REFUSED",
    "CODE_NOT_LOADED",
    "NO_FORM",
    "SENSITIVE_FORM",
    "FORM_TAKEN",
    "NAME_TAKEN",
];

#[derive(Deserialize)]
struct Reported {
    tool: String,
    /// Only a call has it.
    ms: Option<u64>,
    error: Option<String>,
}

impl Reported {
    fn to_event(&self) -> SiteEvent<'_> {
        let is_call = self.ms.is_some();
        let kinds: &[&'static str] = if is_call {
            &CALL_ERRORS
        } else {
            &REGISTRATION_ERRORS
        };
        let known = kinds
            .iter()
            .find(|kind| Some(**kind) == self.error.as_deref());
        let has_succeeded = is_call && self.error.is_none();
        SiteEvent {
            tool: &self.tool,
            is_call,
            error: if has_succeeded {
                ""
            } else {
                known.unwrap_or(&kinds[0])
            },
            millis: self.ms.unwrap_or_default().min(MAX_MILLIS),
        }
    }
}

pub async fn receive(
    worker: &WorkerContext,
    site: &Site,
    address: VisitorAddress,
    body: impl RequestBody,
) -> Result<Response, ApiError> {
    let limit = RateLimit::of(REPORTS_PER_SECOND).with_burst(BURST);
    let id = site.compiled.id;
    worker
        .visitors
        .admit(id, address, Action::Report, &limit)
        .map_err(ApiError::rate_limited)?;
    let body = read_request(body, MAX_LEN, None).await?;
    let reported = serde_json::from_slice::<Vec<Reported>>(&body).ok();
    let reported = reported
        .filter(|reported| reported.len() <= MAX_EVENTS)
        .ok_or_else(|| {
            ApiError::invalid(format!(
                "a report is a list of at most {MAX_EVENTS} objects {{tool, ms, error}}"
            ))
        })?;

    let template = &site.compiled.template;
    let is_counted_by_gateway = |event: &SiteEvent<'_>| {
        let tool = site.public_tool(event.tool);
        event.is_call && tool.is_some_and(|tool| !tool.has_code)
    };
    for event in reported.iter().map(Reported::to_event) {
        if template.has_analytics && template.has_tool(event.tool) && !is_counted_by_gateway(&event)
        {
            worker.site_usage.add(id, &event);
        }
    }
    Ok(respond(
        StatusCode::NO_CONTENT,
        HeaderMap::new(),
        Body::default(),
    ))
}
