//! Tokens in PostgreSQL, encrypted.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use super::issuer::{GrantType, TokenError};
use super::{OAuthError, Registration, Tokens};
use crate::config::{Digest, Secret};
use crate::http::{FairLimiter, Share};
use crate::json::replace_nul;
use crate::store::audit::Actor;
use crate::store::{BEGIN_WRITE, ConfigTransaction, Revision, Store, StoreError, resources};
use crate::upstream::Egress;

/// A renewal holds a pooled connection while it waits for the issuer, so slow issuers get only a part of the pool.
const MAX_RENEWALS: u64 = 6;
const MAX_RENEWALS_PER_WORKSPACE: u64 = 2;
const NEVER_CONNECTED: &str = "nobody has signed in through a connect link yet";
const DISCONNECTED: &str = "an admin disconnected it";

#[derive(Clone)]
pub struct TokenStore {
    pub(super) store: Store,
    pub(super) egress: Egress,
    pub(super) public_url: String,
    pub(super) renewals: Arc<FairLimiter>,
    /// Renewals run here, so that a caller who hangs up cannot lose a single-use refresh token.
    pub(super) runtime: tokio::runtime::Handle,
}

#[derive(Serialize, JsonSchema)]
pub struct ConnectionStatus {
    pub connected: bool,
    /// Why it is not connected, or why the last renewal failed.
    reason: Option<String>,
    expires_at: Option<DateTime<Utc>>,
    redirect_uri: Option<String>,
}

/// The tokens that a link has brought.
pub struct Grant(pub(super) Tokens);

impl Grant {
    /// A key that a person has pasted. It is used until it is replaced.
    pub fn of_key(key: Secret) -> Self {
        Self(Tokens {
            access: key,
            refresh: None,
            renew_at: None,
            expires_at: None,
        })
    }
}

/// Whose tokens they are.
#[derive(Clone, Copy)]
pub enum Holder {
    /// A source, all of whose callers share them. They are in `oauth_grants`.
    Source(Uuid),
    /// One user's account at a source, in `user_accounts`.
    Account(Uuid),
}

impl Holder {
    pub(super) fn id(self) -> Uuid {
        match self {
            Self::Source(id) | Self::Account(id) => id,
        }
    }

    /// The one of two statements that is for this holder's table.
    pub(super) fn choose(
        self,
        for_source: &'static str,
        for_account: &'static str,
    ) -> &'static str {
        match self {
            Self::Source(_) => for_source,
            Self::Account(_) => for_account,
        }
    }
}

#[derive(Default)]
pub(super) struct StoredGrant {
    pub tokens: Option<Tokens>,
    reason: Option<String>,
}

impl TokenStore {
    pub fn new(store: Store, egress: Egress, public_url: &str) -> Self {
        Self {
            store,
            egress,
            public_url: public_url.to_owned(),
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
        holder: Holder,
        expected_settings: Digest,
    ) -> Result<StoredGrant, StoreError> {
        type Row = ([u8; 32], Option<Vec<u8>>, Option<String>);
        let query = sqlx::query_as(holder.choose(
            "SELECT settings, tokens, reason FROM oauth_grants WHERE source_id = $1",
            "SELECT settings, tokens, reason FROM user_accounts WHERE id = $1",
        ));
        let row: Option<Row> = query.bind(holder.id()).fetch_optional(db).await?;
        let Some((settings, sealed, reason)) = row else {
            return Ok(StoredGrant::default());
        };
        if settings != expected_settings.0 {
            // Why the issuer refused other settings says nothing about these.
            let reason = match sealed {
                Some(_) => Some("its client, scopes or hosts have changed".into()),
                None => reason.filter(|reason| reason == DISCONNECTED),
            };
            return Ok(StoredGrant {
                tokens: None,
                reason,
            });
        }
        let tokens = match sealed {
            Some(sealed) => Some(self.store.cipher.open(holder.id(), &sealed)?),
            None => None,
        };
        Ok(StoredGrant { tokens, reason })
    }

    /// The key that a user has pasted as their account, if they did so under these settings.
    pub async fn key_of(
        &self,
        db: &mut PgConnection,
        account: Uuid,
        settings: Digest,
    ) -> Result<Option<Secret>, StoreError> {
        let stored = self.read(db, Holder::Account(account), settings).await?;
        Ok(stored.tokens.map(|tokens| tokens.access))
    }

    /// A grant as it is stored for a user's account.
    pub fn seal(&self, account: Uuid, grant: &Grant) -> Vec<u8> {
        self.store.cipher.seal(account, &grant.0)
    }

    async fn write(
        &self,
        db: &mut PgConnection,
        holder: Holder,
        registration: &Registration,
        stored: &StoredGrant,
    ) -> sqlx::Result<()> {
        let sealed = stored
            .tokens
            .as_ref()
            .map(|tokens| self.store.cipher.seal(holder.id(), tokens));
        sqlx::query(holder.choose(
            "INSERT INTO oauth_grants VALUES ($1, $2, $3, $4)
            ON CONFLICT (source_id) DO UPDATE SET settings = $2, tokens = $3, reason = $4, updated_at = now(),
                wanted_scopes = CASE WHEN oauth_grants.settings = $2 THEN oauth_grants.wanted_scopes ELSE '{}' END",
            "UPDATE user_accounts SET tokens = $3, reason = $4 WHERE id = $1 AND settings = $2",
        ))
        .bind(holder.id())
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
        holder: Holder,
        registration: &Registration,
        stale: Option<&Secret>,
        unsaved: &mut Option<Tokens>,
    ) -> Result<Tokens, OAuthError> {
        let mut transaction = self.store.pool.begin_with(BEGIN_WRITE).await?;
        // This locks the holder's row, so that only one replica renews at a time.
        let lock = sqlx::query(holder.choose(
            "INSERT INTO oauth_grants VALUES ($1, $2) ON CONFLICT (source_id) DO UPDATE SET source_id = $1",
            "SELECT FROM user_accounts WHERE id = $1 AND settings = $2 FOR UPDATE",
        ));
        lock.bind(holder.id())
            .bind(registration.digest.0)
            .execute(&mut *transaction)
            .await?;
        let mut stored = self
            .read(&mut *transaction, holder, registration.digest)
            .await?;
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
                let reason = stored.reason.unwrap_or_else(|| NEVER_CONNECTED.into());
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
        self.write(&mut transaction, holder, registration, &stored)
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
            let query = sqlx::query_scalar(
                "SELECT reason FROM oauth_grants WHERE source_id = $1 AND reason = $2",
            );
            let query = query.bind(source).bind(DISCONNECTED);
            let reason = query.fetch_optional(&self.store.pool).await?;
            return Ok(ConnectionStatus {
                connected: false,
                reason: Some(reason.unwrap_or_else(|| NEVER_CONNECTED.into())),
                expires_at: None,
                redirect_uri: Some(self.redirect_uri_for(None)),
            });
        };
        let StoredGrant { tokens, reason } = self
            .read(
                &self.store.pool,
                Holder::Source(source),
                registration.digest,
            )
            .await?;
        let needs_person = registration.authorization_url.is_some();
        let reason = match reason {
            Some(reason) => Some(reason),
            None if tokens.is_some() => None,
            None if needs_person => Some(NEVER_CONNECTED.into()),
            None => Some("no call has asked for a token yet".into()),
        };
        let expires_at = tokens.as_ref().and_then(|tokens| tokens.expires_at);
        Ok(ConnectionStatus {
            connected: tokens.is_some(),
            reason,
            expires_at: expires_at.and_then(DateTime::from_timestamp_millis),
            redirect_uri: needs_person.then(|| self.redirect_uri(registration)),
        })
    }

    /// Stores the tokens of a link that was used. Returns the config revision from which every replica uses them.
    pub async fn connect(
        &self,
        source: Uuid,
        registration: &Registration,
        grant: Grant,
    ) -> Result<Revision, StoreError> {
        let stored = StoredGrant {
            tokens: Some(grant.0),
            reason: None,
        };
        self.replace(Actor::ConnectLink, source, registration, &stored)
            .await
    }

    /// Keeps why a person's sign-in has failed, unless the source has tokens.
    pub async fn record_failed_sign_in(
        &self,
        source: Uuid,
        registration: &Registration,
        cause: &str,
    ) -> sqlx::Result<()> {
        sqlx::query(
            "INSERT INTO oauth_grants VALUES ($1, $2, NULL, $3)
            ON CONFLICT (source_id) DO UPDATE SET settings = $2, reason = $3, updated_at = now() WHERE oauth_grants.tokens IS NULL",
        )
        .bind(source)
        .bind(registration.digest.0)
        .bind(format!("the last sign-in failed: {}", replace_nul(cause)))
        .execute(&self.store.pool)
        .await?;
        Ok(())
    }

    pub async fn disconnect(
        &self,
        actor: Actor,
        source: Uuid,
        registration: &Registration,
    ) -> Result<Revision, StoreError> {
        let stored = StoredGrant {
            tokens: None,
            reason: Some(DISCONNECTED.into()),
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
        self.write(
            transaction.db(),
            Holder::Source(source),
            registration,
            stored,
        )
        .await?;
        if stored.tokens.is_none() {
            sqlx::query("UPDATE oauth_grants SET wanted_scopes = '{}' WHERE source_id = $1")
                .bind(source)
                .execute(transaction.db())
                .await?;
        }
        // Calls with the old tokens say nothing about the source's health.
        sqlx::query("DELETE FROM source_health WHERE source_id = $1")
            .bind(source)
            .execute(transaction.db())
            .await?;
        transaction.touch(source).await?;
        transaction.commit().await
    }
}
