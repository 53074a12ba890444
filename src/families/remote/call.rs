//! Runs one call of a remote tool.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};
use smallvec::SmallVec;

use super::Server;
use super::catalog::Plan;
use super::exchange::{Answer, Fault};
use crate::json::{self, Json, Tape};
use crate::mcp::{Ask, Call, Ending, Era, Failure, FailureCode, Relayed, write_relayed};
use crate::openapi::{Checker, SelectError, Selection, refuse_other_spellings};
use crate::tool::{Handler, Invocation};
use crate::upstream::UpstreamError;

pub struct RemoteTool {
    pub server: Arc<Server>,
    pub plan: Plan,
    pub checker: Checker,
    pub timeout: Duration,
    pub selection: Option<Selection>,
}

impl Handler for RemoteTool {
    fn checker(&self) -> &Checker {
        &self.checker
    }

    /// A fixed argument's own name is overwritten. Some servers would take another spelling of it in its place.
    fn check_request(&self, arguments: Json<'_>) -> Result<(), Failure> {
        for (fixed, _) in &self.plan.fixed {
            refuse_other_spellings(arguments.members().map(|(key, _)| key), fixed)
                .map_err(Failure::invalid_arguments)?;
        }
        Ok(())
    }

    fn run<'a>(&'a self, invocation: Invocation<'a>, out: &'a mut Vec<u8>) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(async move {
            tokio::time::timeout(self.timeout, self.call(&invocation, out)).await.unwrap_or_else(|_| {
                self.server.doubt(invocation.client);
                Err(UpstreamError::timeout(self.timeout, invocation.sent).into())
            })
        })
    }
}

impl RemoteTool {
    async fn call(&self, invocation: &Invocation<'_>, out: &mut Vec<u8>) -> Result<(), Failure> {
        let (call, plan) = (invocation.call, &self.plan);
        self.check_request(call.arguments)?;
        let _slot = self.server.account.admit().await?;
        let mapped = plan.map(call.arguments);
        let mapped = mapped.as_ref().map(Tape::from_value);
        let arguments = mapped.as_ref().map_or(call.arguments, Tape::root);

        let mut params = Vec::with_capacity(512);
        params.extend_from_slice(br#""name":"#);
        json::write_string(&mut params, &plan.name);
        params.extend_from_slice(br#","arguments":"#);
        arguments.write(&mut params);
        params.push(b',');
        let mirrored = plan.mirrors.iter().filter_map(|mirror| mirror.header(arguments));
        let mirrored: SmallVec<[_; 2]> = [plan.name_header.clone()].into_iter().chain(mirrored).collect();
        let ask = Ask {
            method: "tools/call",
            params: &params,
            mirrored: &mirrored,
            call: Some(call),
            meter: Some(invocation.meter),
            wants_progress: invocation.events.is_some() && call.progress_token().is_some(),
        };

        let start = out.len();
        let ending =
            self.server.ask(invocation.client, &ask, Some(invocation), |answer| relay(out, &answer, call.era)).await;
        let (code, message) = match ending.map_err(|fault| failure_for(call, fault))? {
            Ending::Success => {
                if let Some(selection) = &self.selection {
                    let selected = apply_select(&out[start..], selection);
                    out.truncate(start);
                    json::write(out, &selected);
                }
                return Ok(());
            }
            Ending::Error => (FailureCode::UpstreamError, "the server says that the tool failed"),
            Ending::InputRequired => (FailureCode::InputRequired, "the server asks for input"),
        };
        Err(Failure::new(code, message).answered_by(Relayed::Result(out.split_off(start))))
    }
}

impl Plan {
    /// `None` when the server takes the arguments as they are.
    fn map(&self, arguments: Json<'_>) -> Option<Value> {
        if self.renamed.is_empty() && self.fixed.is_empty() {
            return None;
        }
        let own =
            |key: &str| self.renamed.iter().find(|(listed, _)| listed == key).map_or(key, |(_, own)| own).to_owned();
        let given = arguments.members().map(|(key, value)| (own(key), value.to_value()));
        Some(given.chain(self.fixed.iter().cloned()).collect())
    }
}

fn relay(out: &mut Vec<u8>, answer: &Answer<'_>, era: Era) -> Result<Ending, String> {
    let start = out.len();
    let ending = write_relayed(out, &answer.result, era)?;
    if let Cow::Owned(masked) = answer.pass.hide(&out[start..]) {
        out.truncate(start);
        serde_json::from_slice::<IgnoredAny>(&masked).map_err(|_| "it holds our credential outside any string")?;
        out.extend_from_slice(&masked);
    }
    Ok(ending)
}

/// An error about the caller's own capabilities or input goes back as one, for its client to handle.
fn failure_for(call: Call<'_>, fault: Fault) -> Failure {
    let relayed = match &fault {
        Fault::Refused(refusal) if call.era == Era::Modern => {
            let is_callers = |code| code == -32021 || call.continuation().next().is_some();
            let error = refusal.error.clone().filter(|error| error.has_id && is_callers(error.code));
            error.map(|error| Relayed::Error(error.relayed(refusal.status)))
        }
        _ => None,
    };
    relayed.into_iter().fold(fault.into(), Failure::answered_by)
}

/// `result` with only the selected fields of its JSON, wherever that stands.
fn apply_select(result: &[u8], selection: &Selection) -> Value {
    let mut scratch = Vec::new();
    let Ok(tape) = Tape::parse_lossy(result, &mut scratch) else {
        let notice = json!({"type": "text", "text": SelectError::Unreadable.to_string()});
        return json!({"resultType": "complete", "content": [notice], "isError": false});
    };
    let mut result: Map<_, _> = tape.root().members().map(|(key, value)| (key.to_owned(), value.to_value())).collect();
    let blocks = tape.root().get("content").into_iter().flat_map(Json::items);
    let mut blocks: Vec<_> = blocks.map(|block| select_in_block(block.to_value(), selection)).collect();
    if let Some(structured) = tape.root().get("structuredContent") {
        match selection.apply_to(structured) {
            Ok(kept) => result["structuredContent"] = kept.parse().unwrap_or_default(),
            Err(error) => {
                result.shift_remove("structuredContent");
                let notice = json!({"type": "text", "text": error.to_string()});
                if !blocks.contains(&notice) {
                    blocks.push(notice);
                }
            }
        }
    }
    result.insert("content".into(), blocks.into());
    result.into()
}

fn select_in_block(mut block: Value, selection: &Selection) -> Value {
    let place = match block["type"].as_str() {
        Some("image" | "audio" | "resource_link") => return block,
        Some("resource") => "/resource/text",
        _ => "/text",
    };
    let kept =
        block.pointer(place).and_then(Value::as_str).map_or(Err(SelectError::Unreadable), |text| selection.apply(text));
    match (kept, block.pointer_mut(place)) {
        (Ok(kept), Some(text)) => {
            *text = kept.into();
            block
        }
        (kept, _) => json!({"type": "text", "text": kept.unwrap_or_else(|error| error.to_string())}),
    }
}
