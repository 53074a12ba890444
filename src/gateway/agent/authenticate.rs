//! Turns the key or the token of a request into its agent and its principal.

use std::sync::Arc;

use http::HeaderValue;

use super::endpoint::Endpoint;
use crate::config::Digest;
use crate::gateway::WorkerContext;
use crate::gateway::principal::Principal;
use crate::http::ApiError;
use crate::tool::Agent;
use crate::users::Access;

pub struct Caller {
    pub agent: Arc<Agent>,
    pub principal: Principal,
    pub is_token: bool,
}

/// `None` unless this replica knows the caller already. It never waits.
pub fn known_caller(worker: &WorkerContext, endpoint: Endpoint, digest: Digest) -> Option<Caller> {
    let snapshot = worker.snapshots.load();
    let agent = endpoint.agent(&snapshot)?;
    if let Some(key) = agent.key(digest)
        && !key.has_user
    {
        worker.users.key_usage.note(key);
        let principal = Principal {
            agent: agent.id,
            key: Some(digest),
            access: None,
            visitor: None,
        };
        return Some(Caller {
            agent: Arc::clone(agent),
            principal,
            is_token: false,
        });
    }
    let access = worker.users.cached(agent.id, digest)?;
    caller_with(worker, agent, digest, access)
}

/// For any other request. PostgreSQL is asked only about what toolgate has issued for this agent.
pub async fn load_caller(
    worker: &WorkerContext,
    endpoint: Endpoint,
    bearer: Option<&[u8]>,
) -> Result<Caller, ApiError> {
    let agent = endpoint.agent(&worker.snapshots.load()).cloned();
    if let (Some(agent), Some(bearer)) = (&agent, bearer) {
        let digest = Digest::of(bearer);
        if (agent.key(digest).is_some() || worker.users.has_issued(agent.id, bearer))
            && let Some(access) = worker.users.load(agent.workspace, agent.id, digest).await?
            && let Some(caller) = caller_with(worker, agent, digest, access)
        {
            return Ok(caller);
        }
    }
    Err(refusal(worker, endpoint, agent.as_deref(), bearer))
}

fn caller_with(
    worker: &WorkerContext,
    agent: &Arc<Agent>,
    digest: Digest,
    access: Arc<Access>,
) -> Option<Caller> {
    let principal = Principal {
        agent: agent.id,
        key: access.key,
        access: Some(access),
        visitor: None,
    };
    principal.check(agent, &worker.snapshots.load()).ok()?;
    if let Some(key) = principal.key.and_then(|key| agent.key(key)) {
        worker.users.key_usage.note(key);
    }
    let is_token = principal.key != Some(digest);
    Some(Caller {
        agent: Arc::clone(agent),
        principal,
        is_token,
    })
}

/// Whether `bearer` is a token that toolgate has issued for `agent`.
pub fn was_issued(worker: &WorkerContext, agent: Option<&Agent>, bearer: Option<&[u8]>) -> bool {
    agent
        .zip(bearer)
        .is_some_and(|(agent, token)| worker.users.has_issued(agent.id, token))
}

/// Only for an agent with `sign_in` does it say where to sign in (RFC 9728, section 5.1), and so that the agent exists.
fn refusal(
    worker: &WorkerContext,
    endpoint: Endpoint,
    agent: Option<&Agent>,
    bearer: Option<&[u8]>,
) -> ApiError {
    let signing_in_agent = agent.filter(|agent| agent.has_sign_in);
    let refusal = ApiError::unauthorized(match endpoint {
        Endpoint::Builder(_) => {
            "send a builder key of this workspace as `Authorization: Bearer <key>`"
        }
        _ if was_issued(worker, agent, bearer) => {
            "the token has expired or been revoked, or its user has lost access"
        }
        _ if signing_in_agent.is_some() => {
            "sign in, or send a key of this agent as `Authorization: Bearer <key>`"
        }
        _ => "send a key of this agent as `Authorization: Bearer <key>`",
    });
    let Some(agent) = signing_in_agent else {
        return refusal;
    };
    let error = if bearer.is_some() {
        r#"error="invalid_token", "#
    } else {
        ""
    };
    let challenge = format!(
        r#"Bearer {error}resource_metadata="{}/.well-known/oauth-protected-resource/runtime/agents/{}/mcp", scope="tools""#,
        worker.public_url, agent.id.0
    );
    match HeaderValue::try_from(challenge) {
        Ok(challenge) => refusal.with_challenge(challenge),
        Err(_) => refusal,
    }
}
