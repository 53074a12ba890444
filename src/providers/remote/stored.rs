//! A remote server as its row holds it. Its accepted definitions are stored as a spec is.

use serde::{Deserialize, Serialize};
use sqlx::PgExecutor;
use uuid::Uuid;

use super::Accepted;
use crate::config::{Auth, Diagnostic, Digest, KeyLocation, McpServer, OAuth, Slug};
use crate::openapi::AssignedName;
use crate::providers::AuthScheme;
use crate::store::resources::{self, Resource};
use crate::store::{Cipher, StoreError, with_timeout};
use crate::upstream::Placement;
use crate::upstream::oauth::{Discovered, Registration};

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServerState {
    pub names: Vec<AssignedName>,
    /// How many tools are served.
    pub tools: usize,
    /// What was left out of them, and why.
    pub warnings: Vec<String>,
    pub oauth: Option<Discovered>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct StoredServer {
    pub id: Uuid,
    pub slug: Slug,
    /// With its secrets.
    pub config: McpServer,
    pub state: ServerState,
    /// `None` until its tools have been listed once.
    pub accepted: Option<Digest>,
}

impl StoredServer {
    pub fn read(row: &Resource, cipher: &Cipher) -> Result<Self, StoreError> {
        let mut config: McpServer = row.body()?;
        config.source.secrets = row.secrets(cipher)?;
        let slug = row.slug.parse().map_err(StoreError::Unreadable)?;
        Ok(Self {
            id: row.id,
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
        Ok(Some(serde_json::from_str(
            &with_timeout(resources::spec(db, digest)).await?,
        )?))
    }

    pub fn prefix(&self) -> String {
        self.config.prefix(&self.slug)
    }

    /// The origins that the config says to send a secret to.
    pub fn hosts(&self) -> Vec<String> {
        let token_url = self
            .config
            .source
            .auth
            .oauth()
            .and_then(|oauth| oauth.token_url.as_ref());
        [&self.config.url]
            .into_iter()
            .chain(token_url)
            .map(|url| url.url.origin().ascii_serialization())
            .collect()
    }

    /// Its OAuth settings, unless they say all that its metadata would.
    pub fn to_discover(&self) -> Option<&OAuth> {
        self.config
            .source
            .auth
            .oauth()
            .filter(|oauth| oauth.client_id.is_none() || oauth.token_url.is_none())
    }

    pub fn access(&self) -> Result<AuthScheme, Diagnostic> {
        let source = &self.config.source;
        let oauth = match &source.auth {
            Auth::None => return Ok(AuthScheme::Open),
            Auth::Bearer => return Ok(AuthScheme::Secret(Placement::Bearer)),
            Auth::Basic { username } => {
                return Ok(AuthScheme::Secret(Placement::Basic {
                    username: username.clone(),
                }));
            }
            Auth::ApiKey { location, name } => {
                let name = name
                    .as_ref()
                    .ok_or_else(|| Diagnostic::new("auth", "`name` is required"))?;
                return Placement::of_key(location.unwrap_or(KeyLocation::Header), name)
                    .map(AuthScheme::Secret);
            }
            Auth::Oauth2(oauth) => oauth,
        };
        let secret = if oauth.client_id.is_some() {
            &source.secrets.auth
        } else {
            &source.secrets.registered
        };
        let registration = match (self.to_discover(), &self.state.oauth, &oauth.token_url) {
            (Some(_), Some(discovered), _) => discovered.registration(oauth, secret.as_ref()),
            (None, _, Some(token_url)) => {
                let (resource, people) = (
                    self.config.url.url.to_string(),
                    oauth.authorization_url.clone().map(|url| url.url),
                );
                let given = Registration::new(
                    oauth,
                    secret.as_ref(),
                    token_url.url.clone(),
                    people,
                    std::slice::from_ref(&resource),
                );
                Registration {
                    resource: (!oauth.params.contains_key("resource")).then_some(resource),
                    ..given
                }
            }
            _ => return Ok(AuthScheme::Undiscovered),
        };
        Ok(AuthScheme::OAuth(Box::new(registration)))
    }
}
