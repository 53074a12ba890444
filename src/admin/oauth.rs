//! A source's shared OAuth account: its connect link, storing what that brings, and its status.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use super::servers::CheckError;
use super::{Admin, Caller, Query};
use crate::config::McpServer;
use crate::http::ApiError;
use crate::json::truncate;
use crate::providers::AuthScheme;
use crate::providers::api::{ResolvedSource, StoredSource};
use crate::providers::remote::StoredServer;
use crate::store::resources::{self, Kind, Resource};
use crate::upstream::oauth::{
    ConnectionStatus, Grant, Holder, OAuthError, PendingAuthorization, Proposal, Registration,
};

#[derive(Serialize, JsonSchema)]
pub struct ConnectLink {
    /// A person opens it in a browser, once.
    connect_url: String,
    expires_at: DateTime<Utc>,
}

#[derive(Serialize, JsonSchema)]
pub struct Disconnected {
    id: Uuid,
    oauth: Option<ConnectionStatus>,
}

/// What a browser brings back from an issuer.
pub(super) struct AuthorizationResponse<'a> {
    pub query: &'a Query,
    /// The issuer's name in the redirect URI. `None` at the shared one.
    pub arrived_for: Option<&'a str>,
}

impl Admin {
    /// `Open` for whatever does not use OAuth.
    pub(super) async fn oauth_scheme(&self, row: &Resource) -> Result<AuthScheme, ApiError> {
        let cipher = &self.store().cipher;
        if row.kind == Kind::McpServer {
            return StoredServer::read(row, cipher)?
                .auth_scheme()
                .map_err(ApiError::internal);
        }
        let stored = row
            .kind
            .source()
            .map(|_| StoredSource::read(row, cipher))
            .transpose()?;
        let Some(stored) = stored.filter(|stored| stored.source.auth.oauth().is_some()) else {
            return Ok(AuthScheme::Open);
        };
        let catalog = self
            .registries
            .catalogs
            .of(&self.store().pool, &stored)
            .await?;
        Ok(ResolvedSource::new(&stored, &catalog)
            .map_err(ApiError::internal)?
            .auth_scheme)
    }

    /// `None` for whatever does not use OAuth.
    pub(super) async fn oauth_status(
        &self,
        row: &Resource,
    ) -> Result<Option<ConnectionStatus>, ApiError> {
        let registration = match self.oauth_scheme(row).await? {
            AuthScheme::OAuth(registration) => Some(registration),
            AuthScheme::Undiscovered => None,
            AuthScheme::Open | AuthScheme::Secret(_) => return Ok(None),
        };
        let token_store = &self.registries.token_store;
        Ok(Some(
            token_store.status(row.id, registration.as_deref()).await?,
        ))
    }

    /// A server's metadata is read again for each link, because its issuer may have moved. What has changed is stored
    /// at once only if there is no grant that this would void. Otherwise it is returned, to go with the link.
    async fn rediscover(
        &self,
        row: &Resource,
        wanted_scopes: &[String],
    ) -> Result<(AuthScheme, Option<Proposal>), ApiError> {
        let mut stored = StoredServer::read(row, &self.store().cipher)?;
        let discovery =
            self.discover(&stored, wanted_scopes)
                .await
                .map_err(|error| match error {
                    CheckError::Server(failure) => ApiError::invalid(format!(
                        "cannot connect `{}`: {}",
                        row.slug, failure.message
                    )),
                    CheckError::Internal(error) => error,
                })?;
        let mut proposal = None;
        if let Some(discovery) = discovery.filter(|new| Some(new) != stored.discovery().as_ref()) {
            let status = self.oauth_status(row).await?;
            if status.is_some_and(|status| status.connected) {
                let basis = stored.auth_digest().0;
                stored.set_discovery(Some(discovery.clone()));
                proposal = Some(Proposal { discovery, basis });
            } else {
                stored = self.store_discovery(&stored, discovery).await?;
            }
        }
        Ok((stored.auth_scheme().map_err(ApiError::internal)?, proposal))
    }

    pub(super) async fn connect_link(&self, row: &Resource) -> Result<ConnectLink, ApiError> {
        let token_store = &self.registries.token_store;
        let mut scheme = self.oauth_scheme(row).await?;
        let wanted_scopes = match &scheme {
            AuthScheme::OAuth(registration) => {
                token_store
                    .wanted_scopes(Holder::Source(row.id), registration.digest)
                    .await?
            }
            _ => Vec::new(),
        };
        let mut proposal = None;
        if row.kind == Kind::McpServer {
            (scheme, proposal) = self.rediscover(row, &wanted_scopes).await?;
        }
        let registration = registration_of(row, scheme)?;
        if registration.authorization_url.is_none() {
            return Err(ApiError::invalid(
                "client credentials need no link: the first call connects",
            ));
        }
        let link =
            token_store.shared_link(row.id, &registration, &wanted_scopes, proposal.as_ref());
        let (connect_url, expires_at) = link.await?;
        Ok(ConnectLink {
            connect_url,
            expires_at,
        })
    }

    pub(super) async fn disconnect(
        &self,
        caller: &Caller,
        row: &Resource,
    ) -> Result<Disconnected, ApiError> {
        let scheme = self.oauth_scheme(row).await?;
        if !matches!(scheme, AuthScheme::Undiscovered) {
            let registration = registration_of(row, scheme)?;
            let token_store = &self.registries.token_store;
            let revision = token_store
                .disconnect(caller.actor(), row.id, &registration)
                .await?;
            self.wait_published(revision).await?;
        }
        let oauth = self.oauth_status(row).await?;
        // Users' accounts are tied to the client that is registered.
        if row.kind == Kind::McpServer && !row.body::<McpServer>()?.source.auth.is_per_user() {
            self.forget_issuer(row.id).await?;
        }
        Ok(Disconnected { id: row.id, oauth })
    }

    /// The scheme that a server will have once `proposal` is stored.
    fn scheme_after(&self, row: &Resource, proposal: &Proposal) -> Result<AuthScheme, ApiError> {
        let mut stored = StoredServer::read(row, &self.store().cipher)?;
        if stored.auth_digest().0 != proposal.basis {
            return Err(ApiError::invalid(
                "its settings have changed since the link was made",
            ));
        }
        stored.set_discovery(Some(proposal.discovery.clone()));
        stored.auth_scheme().map_err(ApiError::internal)
    }

    /// The source of a shared link, and the settings that the link was made for.
    pub(super) async fn target_of(
        &self,
        pending: &PendingAuthorization,
    ) -> Result<(Resource, Arc<Registration>), ApiError> {
        let row = resources::by_id(&self.store().pool, pending.source).await?;
        let row = row.ok_or_else(|| ApiError::invalid("its source has been deleted"))?;
        let scheme = match &pending.proposal {
            Some(proposal) => self.scheme_after(&row, proposal)?,
            None => self.oauth_scheme(&row).await?,
        };
        let registration = registration_of(&row, scheme)?;
        if pending.settings != registration.digest {
            return Err(ApiError::invalid(
                "its settings have changed since the link was made",
            ));
        }
        Ok((row, registration))
    }

    /// Returns the source's slug.
    pub(super) async fn connect_shared(
        &self,
        pending: PendingAuthorization,
        response: &AuthorizationResponse<'_>,
        verifier: &str,
    ) -> Result<String, ApiError> {
        let (row, registration) = self.target_of(&pending).await?;
        let token_store = &self.registries.token_store;
        let grant = match self.exchange_code(response, verifier, &registration).await {
            Ok(grant) => grant,
            Err(error) => {
                token_store
                    .record_failed_sign_in(row.id, &registration, &error.to_string())
                    .await?;
                return Err(error);
            }
        };
        if let Some(Proposal { discovery, .. }) = pending.proposal {
            let stored = StoredServer::read(&row, &self.store().cipher)?;
            self.store_discovery(&stored, discovery).await?;
        }
        let revision = token_store.connect(row.id, &registration, grant).await?;
        self.wait_published(revision).await?;
        if row.kind == Kind::McpServer {
            self.refresh_server(row.id).await?;
        }
        Ok(row.slug)
    }

    pub(super) async fn exchange_code(
        &self,
        response: &AuthorizationResponse<'_>,
        verifier: &str,
        registration: &Registration,
    ) -> Result<Grant, ApiError> {
        registration
            .check_sender(response.arrived_for, response.query.text("iss"))
            .map_err(ApiError::invalid)?;
        let code = code_in(response.query)?;
        let token_store = &self.registries.token_store;
        let exchanged = token_store.exchange_code(registration, code, verifier);
        exchanged.await.map_err(|error| match error {
            OAuthError::Unavailable(_) | OAuthError::RateLimited(_) => {
                ApiError::unavailable(error.to_string())
            }
            _ => ApiError::invalid(error.to_string()),
        })
    }
}

/// The code in the query of an authorization server's redirect.
pub(super) fn code_in(query: &Query) -> Result<&str, ApiError> {
    query.text("code").ok_or_else(|| {
        if query.text("error") == Some("access_denied") {
            return ApiError::invalid("it was cancelled or not allowed (access_denied), so nothing has changed; you can start again");
        }
        let reason = Vec::from_iter(
            ["error", "error_description"]
                .iter()
                .filter_map(|key| query.text(key)),
        )
        .join(": ");
        ApiError::invalid(format!(
            "the authorization server gave no code ({})",
            truncate(&reason, 300)
        ))
    })
}

fn registration_of(row: &Resource, scheme: AuthScheme) -> Result<Arc<Registration>, ApiError> {
    match scheme {
        AuthScheme::OAuth(registration) => Ok(registration),
        AuthScheme::Undiscovered => Err(ApiError::conflict(format!(
            "`{}` was edited meanwhile; ask for a new link",
            row.slug
        ))),
        AuthScheme::Open | AuthScheme::Secret(_) => Err(ApiError::invalid(format!(
            "the `auth` of `{}` is not oauth2",
            row.slug
        ))),
    }
}
