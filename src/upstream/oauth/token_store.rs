//! Tokens and unused connect links in PostgreSQL, encrypted.

use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use sqlx::{PgConnection, PgExecutor};
use url::Url;
use uuid::Uuid;

use super::issuer::{GrantType, TokenError};
use super::{OAuthError, Registration, Tokens};
use crate::config::{Digest, Secret, random_token};
use crate::http::{FairLimiter, Share};
use crate::store::audit::Actor;
use crate::store::{BEGIN_WRITE, ConfigTransaction, Revision, Store, StoreError, resources};
use crate::upstream::Egress;

const LINK_LIFETIME: TimeDelta = TimeDelta::minutes(30);
const MAX_LINKS_PER_SOURCE: i64 = 20;
/// A renewal holds a pooled connection while it waits for the issuer, so slow issuers get only a part of the pool.
const MAX_RENEWALS: u64 = 6;
const MAX_RENEWALS_PER_WORKSPACE: u64 = 2;
const LINK_NOT_OPENED: &str = "nobody has opened its connect link yet";

#[derive(Clone)]
pub struct TokenStore {
    store: Store,
    pub(super) egress: Egress,
    pub(super) redirect_uri: String,
    pub(super) renewals: Arc<FairLimiter>,
    /// Renewals run here, so that a caller who hangs up cannot lose a single-use refresh token.
    pub(super) runtime: tokio::runtime::Handle,
}

#[derive(Serialize, JsonSchema)]
pub struct ConnectionStatus {
    connected: bool,
    /// Why it is not connected, or why the last renewal failed.
    reason: Option<String>,
    expires_at: Option<DateTime<Utc>>,
    redirect_uri: Option<String>,
}

/// An authorization whose callback has arrived, and whose code has not been exchanged yet.
pub struct PendingAuthorization {
    pub source: Uuid,
    settings: Digest,
    verifier: Secret,
}

#[derive(Default)]
pub(super) struct StoredGrant {
    pub tokens: Option<Tokens>,
    reason: Option<String>,
}

impl TokenStore {
    pub fn new(store: Store, egress: Egress, public_url: &str) -> Self {
        let redirect_uri = format!("{public_url}/oauth/callback");
        Self {
            store,
            egress,
            redirect_uri,
            renewals: Arc::new(FairLimiter::new(
                MAX_RENEWALS,
                Share::Fixed(MAX_RENEWALS_PER_WORKSPACE),
            )),
            runtime: tokio::runtime::Handle::current(),
        }
    }

    pub(super) async fn read(
        &self,
        db: impl PgExecutor<'_>,
        source: Uuid,
        registration: &Registration,
    ) -> Result<StoredGrant, StoreError> {
        let query = sqlx::query_as(
            "SELECT settings, tokens, reason FROM oauth_grants WHERE source_id = $1",
        );
        let row: Option<([u8; 32], Option<Vec<u8>>, _)> =
            query.bind(source).fetch_optional(db).await?;
        let Some((settings, sealed, reason)) = row else {
            return Ok(StoredGrant::default());
        };
        if settings != registration.digest.0 {
            let reason = sealed
                .is_some()
                .then(|| "its client, scopes or hosts have changed".into());
            return Ok(StoredGrant {
                tokens: None,
                reason,
            });
        }
        let tokens = match sealed {
            Some(sealed) => Some(self.store.cipher.open(source, &sealed)?),
            None => None,
        };
        Ok(StoredGrant { tokens, reason })
    }

    async fn write(
        &self,
        db: &mut PgConnection,
        source: Uuid,
        registration: &Registration,
        stored: &StoredGrant,
    ) -> sqlx::Result<()> {
        let sealed = stored
            .tokens
            .as_ref()
            .map(|tokens| self.store.cipher.seal(source, tokens));
        sqlx::query(
            "INSERT INTO oauth_grants VALUES ($1, $2, $3, $4)
            ON CONFLICT (source_id) DO UPDATE SET settings = $2, tokens = $3, reason = $4, updated_at = now()",
        )
        .bind(source)
        .bind(registration.digest.0)
        .bind(sealed)
        .bind(&stored.reason)
        .execute(db)
        .await?;
        Ok(())
    }

    /// Returns tokens to replace the `stale` access token: those that another replica has stored meanwhile, or new ones.
    ///
    /// New tokens are stored before they are used. If storing fails, they stay in `unsaved` for the next attempt,
    /// because the old refresh token may already be spent.
    pub(super) async fn renew(
        &self,
        source: Uuid,
        registration: &Registration,
        stale: Option<&Secret>,
        unsaved: &mut Option<Tokens>,
    ) -> Result<Tokens, OAuthError> {
        let mut transaction = self.store.pool.begin_with(BEGIN_WRITE).await?;
        // The upsert locks the source's row, so that only one replica renews at a time.
        let lock = sqlx::query(
            "INSERT INTO oauth_grants VALUES ($1, $2) ON CONFLICT (source_id) DO UPDATE SET source_id = $1",
        );
        lock.bind(source)
            .bind(registration.digest.0)
            .execute(&mut *transaction)
            .await?;
        let mut stored = self.read(&mut *transaction, source, registration).await?;
        if let Some(tokens) = unsaved {
            stored.tokens = Some(tokens.clone());
        }

        let newer = stored
            .tokens
            .as_ref()
            .filter(|tokens| Some(&tokens.access) != stale && !tokens.needs_renewal());
        let result = if let Some(tokens) = newer {
            Ok(tokens.clone())
        } else if registration.authorization_url.is_none() {
            registration
                .request_tokens(&self.egress, &GrantType::ClientCredentials)
                .await
        } else {
            let Some(tokens) = &stored.tokens else {
                let reason = stored.reason.unwrap_or_else(|| LINK_NOT_OPENED.into());
                return Err(OAuthError::NotConnected(reason));
            };
            match &tokens.refresh {
                Some(refresh) => {
                    registration
                        .request_tokens(&self.egress, &GrantType::Refresh(refresh))
                        .await
                }
                None if !tokens.is_expired() => return Ok(tokens.clone()),
                None => Err(TokenError::Revoked(
                    "its token has expired, and the issuer gave no refresh token".into(),
                )),
            }
        };

        if matches!(result, Err(TokenError::Revoked(_))) {
            stored.tokens = None;
        }
        let result = result.map_err(OAuthError::from);
        match &result {
            Ok(tokens) => {
                stored.tokens = Some(tokens.clone());
                stored.reason = None;
                *unsaved = Some(tokens.clone());
            }
            Err(error) => stored.reason = Some(error.to_string()),
        }
        self.write(&mut transaction, source, registration, &stored)
            .await?;
        transaction.commit().await?;
        *unsaved = None;
        result
    }

    /// An MCP server has no `registration` until its issuer has been found.
    pub async fn status(
        &self,
        source: Uuid,
        registration: Option<&Registration>,
    ) -> Result<ConnectionStatus, StoreError> {
        let Some(registration) = registration else {
            return Ok(ConnectionStatus {
                connected: false,
                reason: Some(LINK_NOT_OPENED.into()),
                expires_at: None,
                redirect_uri: Some(self.redirect_uri.clone()),
            });
        };
        let StoredGrant { tokens, reason } =
            self.read(&self.store.pool, source, registration).await?;
        let needs_person = registration.authorization_url.is_some();
        let reason = match reason {
            Some(reason) => Some(reason),
            None if tokens.is_some() => None,
            None if needs_person => Some(LINK_NOT_OPENED.into()),
            None => Some("no call has asked for a token yet".into()),
        };
        let expires_at = tokens.as_ref().and_then(|tokens| tokens.expires_at);
        Ok(ConnectionStatus {
            connected: tokens.is_some(),
            reason,
            expires_at: expires_at.and_then(DateTime::from_timestamp_millis),
            redirect_uri: needs_person.then(|| self.redirect_uri.clone()),
        })
    }

    /// Creates a single-use link, and returns it with its expiry. `None` for client credentials, which need no person.
    pub async fn connect_link(
        &self,
        source: Uuid,
        registration: &Registration,
    ) -> sqlx::Result<Option<(Url, DateTime<Utc>)>> {
        let state = random_token::<24>("");
        let verifier = random_token::<32>("");
        let Some(url) = registration.connect_url(&self.redirect_uri, &state, &verifier) else {
            return Ok(None);
        };
        let expires_at = Utc::now() + LINK_LIFETIME;
        sqlx::query(
            "WITH oldest AS (DELETE FROM oauth_requests WHERE state_hash IN
                (SELECT state_hash FROM oauth_requests WHERE source_id = $2 ORDER BY expires_at DESC OFFSET $6 - 1))
            INSERT INTO oauth_requests VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(Digest::of(&state).0)
        .bind(source)
        .bind(registration.digest.0)
        .bind(self.store.cipher.seal(source, &verifier))
        .bind(expires_at)
        .bind(MAX_LINKS_PER_SOURCE)
        .execute(&self.store.pool)
        .await?;
        Ok(Some((url, expires_at)))
    }

    /// Consumes the link that `state` belongs to.
    pub async fn claim(&self, state: &[u8]) -> Result<Option<PendingAuthorization>, StoreError> {
        let claim = sqlx::query_as(
            "DELETE FROM oauth_requests WHERE state_hash = $1 AND expires_at > now() RETURNING source_id, settings, verifier",
        );
        let row: Option<(Uuid, [u8; 32], Vec<u8>)> = claim
            .bind(Digest::of(state).0)
            .fetch_optional(&self.store.pool)
            .await?;
        let Some((source, settings, sealed)) = row else {
            return Ok(None);
        };
        Ok(Some(PendingAuthorization {
            source,
            settings: Digest(settings),
            verifier: self.store.cipher.open(source, &sealed)?,
        }))
    }

    /// Exchanges the code for tokens. Returns the config revision from which every replica uses them.
    pub async fn connect(
        &self,
        pending: &PendingAuthorization,
        registration: &Registration,
        code: &str,
    ) -> Result<Revision, OAuthError> {
        if pending.settings != registration.digest {
            return Err(OAuthError::NotConnected(
                "its settings have changed since the link was made".into(),
            ));
        }
        let grant = GrantType::Code {
            code,
            verifier: pending.verifier.expose(),
            redirect_uri: &self.redirect_uri,
        };
        let tokens = registration.request_tokens(&self.egress, &grant).await?;
        let stored = StoredGrant {
            tokens: Some(tokens),
            reason: None,
        };
        let revision = self
            .replace(Actor::ConnectLink, pending.source, registration, &stored)
            .await?;
        Ok(revision)
    }

    pub async fn disconnect(
        &self,
        actor: Actor,
        source: Uuid,
        registration: &Registration,
    ) -> Result<Revision, StoreError> {
        let stored = StoredGrant {
            tokens: None,
            reason: Some("an admin disconnected it".into()),
        };
        self.replace(actor, source, registration, &stored).await
    }

    async fn replace(
        &self,
        actor: Actor,
        source: Uuid,
        registration: &Registration,
        stored: &StoredGrant,
    ) -> Result<Revision, StoreError> {
        let row = resources::by_id(&self.store.pool, source).await?;
        let owner = row.map(|row| row.owner()).unwrap_or_default();
        let mut transaction = ConfigTransaction::begin(&self.store, actor, owner).await?;
        let action = if stored.tokens.is_some() {
            "oauth.connect"
        } else {
            "oauth.disconnect"
        };
        transaction
            .note_of(source, action, serde_json::json!({}))
            .await?;
        self.write(transaction.db(), source, registration, stored)
            .await?;
        transaction.touch(source).await?;
        transaction.commit().await
    }
}
