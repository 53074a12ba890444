//! Tokens and unused connect links in PostgreSQL, encrypted.

use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use serde::Serialize;
use sqlx::{PgConnection, PgExecutor};
use tokio::sync::Semaphore;
use url::Url;
use uuid::Uuid;

use super::issuer::{GrantType, TokenError};
use super::{OAuthError, Registration, Tokens};
use crate::config::{Digest, Secret, random_token};
use crate::store::audit::Actor;
use crate::store::{BEGIN_WRITE, ConfigTransaction, Store, StoreError};
use crate::upstream::Egress;

const LINK_LIFETIME: TimeDelta = TimeDelta::minutes(30);
const MAX_LINKS_PER_SOURCE: i64 = 20;
/// A renewal holds a pooled connection while it waits for the issuer, so slow issuers get only half of the pool.
const MAX_RENEWALS: usize = 8;
const NOBODY_YET: &str = "nobody has opened its connect link yet";

#[derive(Clone)]
pub struct TokenStore {
    store: Store,
    pub(super) egress: Egress,
    pub(super) redirect_uri: String,
    renewals: Arc<Semaphore>,
    /// Renewals run here, so that a caller who hangs up cannot lose a single-use refresh token.
    pub(super) runtime: tokio::runtime::Handle,
}

#[derive(Serialize)]
pub struct Status {
    connected: bool,
    /// Why it is not connected, or why the last renewal failed.
    reason: Option<String>,
    expires_at: Option<DateTime<Utc>>,
    redirect_uri: Option<String>,
}

/// A connect link that someone has come back from.
pub struct Pending {
    pub source: Uuid,
    settings: Digest,
    verifier: Secret,
}

#[derive(Default)]
pub(super) struct Stored {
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
            renewals: Arc::new(Semaphore::new(MAX_RENEWALS)),
            runtime: tokio::runtime::Handle::current(),
        }
    }

    pub(super) async fn read(
        &self,
        db: impl PgExecutor<'_>,
        source: Uuid,
        client: &Registration,
    ) -> Result<Stored, StoreError> {
        let query = sqlx::query_as(
            "SELECT settings, tokens, reason FROM oauth_grants WHERE source_id = $1",
        );
        let row: Option<([u8; 32], Option<Vec<u8>>, _)> =
            query.bind(source).fetch_optional(db).await?;
        Ok(match row {
            Some((settings, sealed, reason)) if settings == client.digest.0 => Stored {
                tokens: sealed
                    .map(|sealed| self.store.cipher.open(source, &sealed))
                    .transpose()?,
                reason,
            },
            Some((_, Some(_), _)) => Stored {
                tokens: None,
                reason: Some("its client, scopes or hosts have changed".into()),
            },
            _ => Stored::default(),
        })
    }

    async fn write(
        &self,
        db: &mut PgConnection,
        source: Uuid,
        client: &Registration,
        stored: &Stored,
    ) -> sqlx::Result<()> {
        sqlx::query(
            "INSERT INTO oauth_grants VALUES ($1, $2, $3, $4)
            ON CONFLICT (source_id) DO UPDATE SET settings = $2, tokens = $3, reason = $4, updated_at = now()",
        )
        .bind(source)
        .bind(client.digest.0)
        .bind(stored.tokens.as_ref().map(|tokens| self.store.cipher.seal(source, tokens)))
        .bind(&stored.reason)
        .execute(db)
        .await
        .map(drop)
    }

    /// Tokens other than the `stale` one: those that another replica has stored meanwhile, or new ones, which are
    /// stored before they are used. If storing fails they wait in `unsaved`, because the old ones may be spent.
    pub(super) async fn renew(
        &self,
        source: Uuid,
        client: &Registration,
        stale: Option<&Secret>,
        unsaved: &mut Option<Tokens>,
    ) -> Result<Tokens, OAuthError> {
        let _turn = self.renewals.acquire().await;
        let mut transaction = self.store.pool.begin_with(BEGIN_WRITE).await?;
        let lock = sqlx::query(
            "INSERT INTO oauth_grants VALUES ($1, $2) ON CONFLICT (source_id) DO UPDATE SET source_id = $1",
        );
        lock.bind(source)
            .bind(client.digest.0)
            .execute(&mut *transaction)
            .await?;
        let mut stored = self.read(&mut *transaction, source, client).await?;
        stored.tokens = unsaved.clone().or(stored.tokens);

        let newer = stored
            .tokens
            .clone()
            .filter(|tokens| Some(&tokens.access) != stale && !tokens.is_due());
        let refresh = stored
            .tokens
            .as_ref()
            .and_then(|tokens| tokens.refresh.clone());
        let outcome = match (newer, &client.authorization_url, refresh) {
            (Some(tokens), ..) => Ok(tokens),
            (None, None, _) => {
                client
                    .request_tokens(&self.egress, &GrantType::ClientCredentials)
                    .await
            }
            (None, Some(_), Some(refresh)) => {
                client
                    .request_tokens(&self.egress, &GrantType::Refresh(&refresh))
                    .await
            }
            (None, Some(_), None) => match &stored.tokens {
                Some(tokens) if !tokens.is_expired() => return Ok(tokens.clone()),
                Some(_) => Err(TokenError::Revoked(
                    "its token has expired, and the issuer gave no refresh token".into(),
                )),
                None => {
                    return Err(OAuthError::NotConnected(
                        stored.reason.unwrap_or_else(|| NOBODY_YET.into()),
                    ));
                }
            },
        };
        let outcome = outcome.map_err(|refusal| match refusal {
            TokenError::Other(error) => error,
            TokenError::Revoked(reason) => {
                stored.tokens = None;
                OAuthError::NotConnected(reason)
            }
        });
        stored.reason = outcome.as_ref().err().map(ToString::to_string);
        if let Ok(tokens) = &outcome {
            (stored.tokens, *unsaved) = (Some(tokens.clone()), Some(tokens.clone()));
        }
        self.write(&mut transaction, source, client, &stored)
            .await?;
        transaction.commit().await?;
        *unsaved = None;
        outcome
    }

    /// An MCP server has no `client` until its issuer has been found.
    pub async fn status(
        &self,
        source: Uuid,
        client: Option<&Registration>,
    ) -> Result<Status, StoreError> {
        let Some(client) = client else {
            let (reason, redirect_uri) = (Some(NOBODY_YET.into()), Some(self.redirect_uri.clone()));
            return Ok(Status {
                connected: false,
                reason,
                expires_at: None,
                redirect_uri,
            });
        };
        let Stored { tokens, reason } = self.read(&self.store.pool, source, client).await?;
        let needs_person = client.authorization_url.is_some();
        let idle = if needs_person {
            NOBODY_YET
        } else {
            "no call has asked for a token yet"
        };
        Ok(Status {
            connected: tokens.is_some(),
            reason: reason.or_else(|| tokens.is_none().then(|| idle.into())),
            expires_at: tokens
                .and_then(|tokens| DateTime::from_timestamp_millis(tokens.expires_at?)),
            redirect_uri: needs_person.then(|| self.redirect_uri.clone()),
        })
    }

    /// A link that works once, and when it expires. `None` for client credentials, which need no person.
    pub async fn connect_link(
        &self,
        source: Uuid,
        client: &Registration,
    ) -> sqlx::Result<Option<(Url, DateTime<Utc>)>> {
        let (state, verifier) = (random_token::<24>(""), random_token::<32>(""));
        let Some(url) = client.connect_url(&self.redirect_uri, &state, &verifier) else {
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
        .bind(client.digest.0)
        .bind(self.store.cipher.seal(source, &verifier))
        .bind(expires_at)
        .bind(MAX_LINKS_PER_SOURCE)
        .execute(&self.store.pool)
        .await?;
        Ok(Some((url, expires_at)))
    }

    /// Uses up the link that `state` belongs to.
    pub async fn claim(&self, state: &[u8]) -> Result<Option<Pending>, StoreError> {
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
        Ok(Some(Pending {
            source,
            settings: Digest(settings),
            verifier: self.store.cipher.open(source, &sealed)?,
        }))
    }

    /// Trades the code for tokens. Gives the config revision from which every replica uses them.
    pub async fn connect(
        &self,
        pending: &Pending,
        client: &Registration,
        code: &str,
    ) -> Result<i64, OAuthError> {
        if pending.settings != client.digest {
            return Err(OAuthError::NotConnected(
                "its settings have changed since the link was made".into(),
            ));
        }
        let ask = GrantType::Code {
            code,
            verifier: pending.verifier.expose(),
            redirect_uri: &self.redirect_uri,
        };
        let tokens = client
            .request_tokens(&self.egress, &ask)
            .await
            .map_err(|refusal| match refusal {
                TokenError::Revoked(reason) => OAuthError::NotConnected(reason),
                TokenError::Other(error) => error,
            })?;
        Ok(self
            .replace(
                Actor::ConnectLink,
                pending.source,
                client,
                &Stored {
                    tokens: Some(tokens),
                    reason: None,
                },
            )
            .await?)
    }

    pub async fn disconnect(
        &self,
        actor: Actor,
        source: Uuid,
        client: &Registration,
    ) -> sqlx::Result<i64> {
        self.replace(
            actor,
            source,
            client,
            &Stored {
                tokens: None,
                reason: Some("an admin disconnected it".into()),
            },
        )
        .await
    }

    async fn replace(
        &self,
        actor: Actor,
        source: Uuid,
        client: &Registration,
        stored: &Stored,
    ) -> sqlx::Result<i64> {
        let mut edit = ConfigTransaction::begin(&self.store, actor).await?;
        let action = if stored.tokens.is_some() {
            "oauth.connect"
        } else {
            "oauth.disconnect"
        };
        edit.note_of(source, action, serde_json::json!({})).await?;
        self.write(edit.db(), source, client, stored).await?;
        edit.touch(source).await?;
        edit.commit().await
    }
}
