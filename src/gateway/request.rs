//! What one `tools/call` of a client shares with the calls that its tool makes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use http::{HeaderMap, HeaderValue};
use smallvec::SmallVec;

use super::principal::Principal;
use crate::config::Digest;
use crate::http::RequestId;
use crate::json::Json;
use crate::mcp::{Failure, FailureCode, SESSION_HEADER, gives_up_silently};
use crate::stored_calls::RequestRef;
use crate::tool::Waiting;

const MAX_NESTED_CALLS: u32 = 1_000;
const MAX_DEPTH: u8 = 4;

pub struct ClientRequest {
    pub principal: Principal,
    pub request_id: RequestId,
    /// The MCP session and the JSON-RPC id of a request that a notification can cancel.
    id: Option<SmallVec<[u8; 96]>>,
    pub started: Instant,
    /// How long its calls have waited for approvals.
    pub approval_waits: Waiting,
    nested_calls: AtomicU32,
}

impl ClientRequest {
    /// `cancellable` is a legacy request's id, with its headers.
    pub fn new(
        principal: Principal,
        request_id: RequestId,
        cancellable: Option<(Json<'_>, &HeaderMap)>,
    ) -> Arc<Self> {
        let id = cancellable.and_then(|(id, headers)| {
            let session = headers.get(SESSION_HEADER).map(HeaderValue::as_bytes);
            let mut joined = SmallVec::from_slice(session.unwrap_or_default());
            joined.push(b'\n');
            joined.extend_from_slice(id.scalar_text()?.as_bytes());
            Some(joined)
        });
        Arc::new(Self {
            principal,
            request_id,
            id,
            started: Instant::now(),
            approval_waits: Waiting::default(),
            nested_calls: AtomicU32::new(0),
        })
    }

    pub fn is_cancellable(&self) -> bool {
        self.id.is_some()
    }

    pub fn reference(&self) -> Option<RequestRef> {
        Some(RequestRef {
            digest: self.digest_of(self.id.as_ref()?)?,
            started: self.started,
        })
    }

    /// Whether its client neither hangs up nor cancels when it stops waiting.
    pub fn may_be_left_silently(&self) -> bool {
        self.id.as_deref().is_some_and(gives_up_silently)
    }

    /// Identifies the MCP session of such a client.
    pub fn silent_session(&self) -> Option<Digest> {
        let id = self.id.as_deref().filter(|id| gives_up_silently(id))?;
        self.digest_of(id.split(|byte| *byte == b'\n').next()?)
    }

    fn digest_of(&self, name: &[u8]) -> Option<Digest> {
        let sender = match &self.principal.access {
            Some(access) => &access.grant.as_bytes()[..],
            None => &self.principal.key.as_ref()?.0[..],
        };
        Some(Digest::of_parts([sender, name]))
    }

    /// `depth` is that of the call that makes it.
    pub fn count_nested_call(&self, depth: u8) -> Result<(), Failure> {
        let earlier_calls = self.nested_calls.fetch_add(1, Relaxed);
        if depth < MAX_DEPTH && earlier_calls < MAX_NESTED_CALLS {
            return Ok(());
        }
        let message = format!(
            "one request may lead to {MAX_NESTED_CALLS} further calls, {MAX_DEPTH} deep, and no more"
        );
        Err(Failure::new(FailureCode::RateLimited, message))
    }
}
