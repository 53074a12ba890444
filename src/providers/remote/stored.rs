//! A remote MCP server's database row. Its accepted tool definitions are stored by digest, like an OpenAPI spec.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::PgExecutor;
use uuid::Uuid;

use super::Accepted;
use crate::config::{Auth, Diagnostic, Digest, KeyLocation, McpServer, OAuth, Slug, WorkspaceId};
use crate::mcp::Uris;
use crate::openapi::AssignedName;
use crate::providers::AuthScheme;
use crate::store::resources::{self, Resource};
use crate::store::{Cipher, StoreError, with_timeout};
use crate::upstream::Placement;
use crate::upstream::oauth::{Discovered, Discovery, Registration};

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServerState {
    pub names: Vec<AssignedName>,
    /// How many tools are served.
    pub tools: usize,
    /// What was left out of the served tools, and why.
    pub warnings: Vec<String>,
    pub oauth: Option<Discovered>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct StoredServer {
    pub id: Uuid,
    /// The workspace whose share of the gateway its upkeep uses.
    pub workspace: WorkspaceId,
    pub slug: Slug,
    /// Includes the decrypted secrets.
    pub config: McpServer,
    pub state: ServerState,
    /// The digest of the accepted definitions. `None` until the server's tools have been listed once.
    pub accepted: Option<Digest>,
}

impl StoredServer {
    pub fn read(row: &Resource, cipher: &Cipher) -> Result<Self, StoreError> {
        let mut config: McpServer = row.body()?;
        config.source.secrets = row.secrets(cipher)?;
        let slug = row.slug.parse().map_err(StoreError::Unreadable)?;
        Ok(Self {
            id: row.id,
            workspace: row.owner(),
            slug,
            config,
            state: row.state()?,
            accepted: row.spec_digest.map(Digest),
        })
    }

    pub async fn load_accepted(
        &self,
        db: impl PgExecutor<'_>,
    ) -> Result<Option<Accepted>, StoreError> {
        let Some(digest) = self.accepted else {
            return Ok(None);
        };
        let text = with_timeout(resources::spec(db, digest)).await?;
        Ok(Some(serde_json::from_str(&text)?))
    }

    pub fn prefix(&self) -> String {
        self.config.prefix(&self.slug)
    }

    pub(super) fn uris(&self) -> Uris {
        Uris {
            slug: self.slug.as_str().into(),
            is_prefixed: !self.prefix().is_empty(),
        }
    }

    /// The origins that the config says to send a secret to.
    pub fn hosts(&self) -> Vec<String> {
        let oauth = self.config.source.auth.oauth();
        let token_url = oauth.and_then(|oauth| oauth.token_url.as_ref());
        self.config
            .url
            .iter()
            .chain(token_url)
            .map(|url| url.url.origin().ascii_serialization())
            .collect()
    }

    /// The server's OAuth settings, if they are incomplete and so need metadata discovery.
    pub fn to_discover(&self) -> Option<&OAuth> {
        self.config
            .source
            .auth
            .oauth()
            .filter(|oauth| oauth.client_id.is_none() || oauth.token_url.is_none())
    }

    pub fn discovery(&self) -> Option<Discovery> {
        Some(Discovery {
            found: self.state.oauth.clone()?,
            secret: self.config.source.secrets.registered.clone(),
        })
    }

    /// A digest of its URL or command, and of all that decides how it is authenticated to.
    pub fn auth_digest(&self) -> Digest {
        let source = &self.config.source;
        let settings = json!([
            self.config.url,
            self.config.process,
            source.auth,
            source.headers,
            source.secrets,
            self.state.oauth
        ]);
        Digest::of(settings.to_string())
    }

    pub fn set_discovery(&mut self, discovery: Option<Discovery>) {
        let (found, secret) = discovery.map(|new| (new.found, new.secret)).unzip();
        self.state.oauth = found;
        self.config.source.secrets.registered = secret.flatten();
    }

    pub fn auth_scheme(&self) -> Result<AuthScheme, Diagnostic> {
        match &self.config.source.auth {
            Auth::None => Ok(AuthScheme::Open),
            Auth::Bearer { .. } => Ok(AuthScheme::Secret(Placement::Bearer)),
            Auth::Basic { username, .. } => Ok(AuthScheme::Secret(Placement::Basic {
                username: username.clone(),
            })),
            Auth::ApiKey { location, name, .. } => {
                let Some(name) = name else {
                    return Err(Diagnostic::new("auth", "`name` is required"));
                };
                let placement = Placement::of_key(location.unwrap_or(KeyLocation::Header), name)?;
                Ok(AuthScheme::Secret(placement))
            }
            Auth::Oauth2(oauth) => match self.oauth_registration(oauth) {
                Some(registration) => Ok(AuthScheme::OAuth(Arc::new(registration))),
                None => Ok(AuthScheme::Undiscovered),
            },
        }
    }

    /// See [`AuthScheme::account_settings`]. Servers of different owners can share a host, so the whole URL counts.
    pub fn account_settings(&self, scheme: &AuthScheme) -> Option<Digest> {
        let process = &self.config.process;
        let destination = match &self.config.url {
            Some(url) => url.url.to_string(),
            None => json!([process.command, process.users_variable()]).to_string(),
        };
        scheme.account_settings(&self.config.source, &[destination])
    }

    /// `None` if the settings need discovery, and that has not succeeded yet.
    fn oauth_registration(&self, oauth: &OAuth) -> Option<Registration> {
        let secrets = &self.config.source.secrets;
        let client_secret = if oauth.client_id.is_some() {
            secrets.auth.as_ref()
        } else {
            secrets.registered.as_ref()
        };
        if self.to_discover().is_some() {
            let discovered = self.state.oauth.as_ref()?;
            return Some(discovered.registration(oauth, client_secret));
        }

        let token_url = oauth.token_url.as_ref()?.url.clone();
        let authorization_url = oauth.authorization_url.clone().map(|url| url.url);
        let resource = self.config.url.as_ref()?.url.to_string();
        let registration = Registration::new(
            oauth,
            client_secret,
            token_url,
            authorization_url,
            std::slice::from_ref(&resource),
        );
        let has_resource_param = oauth.params.contains_key("resource");
        Some(Registration {
            resource: if has_resource_param {
                None
            } else {
                Some(resource)
            },
            ..registration
        })
    }
}
