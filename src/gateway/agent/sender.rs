//! The sender of one HTTP request to an agent's endpoint.

use std::fmt::Display;
use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use tokio::sync::mpsc;

use super::refusal;
use super::reply::Reply;
use crate::config::Digest;
use crate::gateway::WorkerContext;
use crate::gateway::detach::CallState;
use crate::gateway::principal::Principal;
use crate::http::{ApiError, RequestId};
use crate::json::Json;
use crate::mcp::{
    Call, Capabilities, Offers, ProtocolGeneration, RpcError, SESSION_HEADER, accepts_events,
};
use crate::tool::{Agent, AgentContent, Event, Inbox, Peer};

/// Who sent an HTTP request, and how they can be reached while it runs.
pub struct Sender {
    pub worker: Arc<WorkerContext>,
    pub agent: Arc<Agent>,
    pub principal: Principal,
    pub request_id: RequestId,
    /// The state of the request's one call, if hanging up cancels that.
    pub cancellable: Option<Arc<CallState>>,
    pub events: Option<mpsc::Sender<Event>>,
}

impl Sender {
    pub fn log_rejection(&self, status: StatusCode, reason: &dyn Display) {
        let rejections = &self.worker.stats.rejections;
        rejections.log(self.request_id, Some(self.agent.id.0), status, reason);
    }

    pub fn reject_invalid(&self, error: &RpcError, id: Option<Json<'_>>) -> Reply {
        let reason = format_args!("it is not a valid MCP message (error {})", error.code);
        self.log_rejection(error.status, &reason);
        Reply::error(error, id)
    }

    /// Returns `error` again if it keeps its HTTP status.
    pub fn refuse(
        &self,
        error: ApiError,
        message: Json<'_>,
        headers: &HeaderMap,
    ) -> Result<Reply, ApiError> {
        let Some(reply) = refusal::reply(&error, message, headers) else {
            return Err(error);
        };
        self.log_rejection(error.status, &error);
        Ok(reply)
    }

    pub fn inbox(&self) -> Inbox {
        self.worker.inbox(&self.agent, &self.principal)
    }

    /// Identifies a legacy client's session among those of all callers. `None` if it has none.
    pub fn session_key(&self, headers: &HeaderMap) -> Option<Digest> {
        Some(
            self.inbox()
                .key("session", headers.get(SESSION_HEADER)?.as_bytes()),
        )
    }

    /// A token that is narrowed to some tools has no prompts and no resources.
    pub fn content(&self) -> Option<&AgentContent> {
        self.agent
            .table
            .content
            .as_ref()
            .filter(|_| self.principal.tools().is_none())
    }

    pub fn offers(&self) -> Offers {
        let of_agent = self
            .agent
            .table
            .content
            .as_ref()
            .map(AgentContent::offers)
            .unwrap_or_default();
        let only_pages = Offers {
            resources: of_agent.apps,
            apps: of_agent.apps,
            ..Offers::default()
        };
        let offers = if self.content().is_some() {
            of_agent
        } else {
            only_pages
        };
        Offers {
            logs: self.agent.gets_logs,
            tasks: self.agent.table.offers_tasks,
            ..offers
        }
    }

    /// `None` if nothing can be sent before the response to `call`.
    pub fn peer(&self, call: Call<'_>, headers: &HeaderMap) -> Option<Arc<Peer>> {
        let events = self.events.clone()?;
        let declared = if accepts_events(headers) {
            call.capabilities(headers)
        } else {
            Capabilities::default()
        };
        let log_level = || match call.generation {
            ProtocolGeneration::Modern => call.log_level(),
            ProtocolGeneration::Legacy => {
                let chosen = self
                    .session_key(headers)
                    .and_then(|key| self.worker.log_levels.get(&key));
                Some(chosen.unwrap_or_default())
            }
        };
        Some(Arc::new(Peer {
            log_level: self.agent.gets_logs.then(log_level).flatten(),
            ..self.new_peer(events, call.generation, declared)
        }))
    }

    /// One that gets no logs.
    pub fn new_peer(
        &self,
        events: mpsc::Sender<Event>,
        generation: ProtocolGeneration,
        declared: Capabilities,
    ) -> Peer {
        self.worker
            .peer(&self.agent, &self.principal, events, generation, declared)
    }
}
