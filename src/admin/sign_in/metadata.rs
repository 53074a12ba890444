//! The documents by which a client finds an agent's issuer (RFC 9728) and that issuer's endpoints (RFC 8414), and the one
//! by which a vendor's issuer knows toolgate.

use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::no_route;
use super::protocol::SCOPE;
use crate::admin::Admin;
use crate::http::{ApiError, Response, json_response, require_get};

pub const AUTH_METHODS: [&str; 3] = ["none", "client_secret_basic", "client_secret_post"];

impl Admin {
    /// If the public URL has a path, clients put it after the well-known part.
    pub(super) fn metadata(
        &self,
        segments: &[&str],
        method: &Method,
    ) -> Result<Response, ApiError> {
        let agent = |id: &str| {
            self.signing_in_agent(id)
                .map(|agent| agent.id.0)
                .ok_or_else(no_route)
        };
        let document = match segments {
            ["oauth", "issuers", name, "client.json"] => {
                self.registries.token_store.client_document(Some(name))
            }
            [
                ".well-known",
                "oauth-protected-resource",
                ..,
                "runtime",
                "agents",
                id,
                "mcp",
            ] => {
                let agent = agent(id)?;
                json!({
                    "resource": self.mcp_url(agent),
                    "authorization_servers": [self.issuer_url(agent)],
                    "scopes_supported": [SCOPE],
                    "bearer_methods_supported": ["header"],
                })
            }
            [
                ".well-known",
                "oauth-authorization-server",
                ..,
                "oauth",
                "agents",
                id,
            ]
            | [
                "oauth",
                "agents",
                id,
                ".well-known",
                "oauth-authorization-server",
            ] => issuer_metadata(&self.issuer_url(agent(id)?)),
            _ => return Err(no_route()),
        };
        require_get(method)?;
        Ok(json_response(StatusCode::OK, &document))
    }
}

fn issuer_metadata(issuer: &str) -> Value {
    json!({
        "issuer": issuer,
        "authorization_endpoint": format!("{issuer}/authorize"),
        "token_endpoint": format!("{issuer}/token"),
        "registration_endpoint": format!("{issuer}/register"),
        "revocation_endpoint": format!("{issuer}/revoke"),
        "scopes_supported": [SCOPE],
        "response_types_supported": ["code"],
        "response_modes_supported": ["query"],
        "grant_types_supported": ["authorization_code", "refresh_token"],
        "code_challenge_methods_supported": ["S256"],
        "token_endpoint_auth_methods_supported": AUTH_METHODS,
        "revocation_endpoint_auth_methods_supported": AUTH_METHODS,
        "client_id_metadata_document_supported": true,
        "authorization_response_iss_parameter_supported": true,
    })
}
