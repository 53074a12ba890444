//! Connect links, and the scopes that the next one asks for. A link opens a page of ours, which leads on to the issuer.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use url::Url;
use uuid::Uuid;

use super::issuer::GrantType;
use super::token_store::{Grant, Holder};
use super::user_link::{LINK_LIFETIME, UserLink, link_url};
use super::{Discovery, MAX_SCOPES, OAuthError, Registration, TokenStore};
use crate::config::{Digest, UserId, random_token};
use crate::store::StoreError;

const MAX_LINKS_PER_SOURCE: i64 = 20;
const SHARED_LINK_PREFIX: &str = "shared-";

/// What the end of a link's URL stands for.
pub enum Link {
    /// For a source's shared account. It has a row, and works once.
    Shared,
    User(UserLink),
}

/// What a link was made with, if that is not what its source uses yet.
#[derive(Serialize, Deserialize)]
pub struct Proposal {
    pub discovery: Discovery,
    /// A digest of the source's settings at that time. Any change to them voids the link.
    pub basis: [u8; 32],
}

/// A link for a shared account, whose code has not been exchanged yet.
pub struct PendingAuthorization {
    pub source: Uuid,
    pub proposal: Option<Proposal>,
    pub settings: Digest,
    /// The scopes that the link asks for besides the source's own.
    pub wanted_scopes: Vec<String>,
}

impl TokenStore {
    pub fn user_link(&self, agent: Uuid, source: Uuid, user: UserId) -> String {
        UserLink::new(agent, source, user).url(&self.store.cipher, &self.public_url)
    }

    /// `None` for a user's link that has expired, or that toolgate has not made.
    pub fn read_link(&self, end: &str) -> Option<Link> {
        if end.starts_with(SHARED_LINK_PREFIX) {
            return Some(Link::Shared);
        }
        UserLink::open(&self.store.cipher, end).map(Link::User)
    }

    /// Creates a link for the source's shared account, and returns it with its expiry.
    pub async fn shared_link(
        &self,
        source: Uuid,
        registration: &Registration,
        wanted_scopes: &[String],
        proposal: Option<&Proposal>,
    ) -> sqlx::Result<(String, DateTime<Utc>)> {
        let end = random_token::<24>(SHARED_LINK_PREFIX);
        let expires_at = Utc::now() + LINK_LIFETIME;
        let cipher = &self.store.cipher;
        sqlx::query(
            "WITH oldest AS (DELETE FROM oauth_requests WHERE state_hash IN
                (SELECT state_hash FROM oauth_requests WHERE source_id = $2 ORDER BY expires_at DESC OFFSET $6 - 1))
            INSERT INTO oauth_requests (state_hash, source_id, settings, expires_at, proposal, wanted_scopes) VALUES ($1, $2, $3, $4, $5, $7)",
        )
        .bind(Digest::of(&end).0)
        .bind(source)
        .bind(registration.digest.0)
        .bind(expires_at)
        .bind(proposal.map(|proposal| cipher.seal(source, proposal)))
        .bind(MAX_LINKS_PER_SOURCE)
        .bind(wanted_scopes)
        .execute(&self.store.pool)
        .await?;
        Ok((link_url(&self.public_url, &end), expires_at))
    }

    pub async fn find_shared_link(
        &self,
        end: &str,
    ) -> Result<Option<PendingAuthorization>, StoreError> {
        let select = "SELECT source_id, settings, proposal, wanted_scopes FROM oauth_requests WHERE state_hash = $1 AND expires_at > now()";
        self.pending(select, end).await
    }

    pub async fn consume_shared_link(
        &self,
        end: &str,
    ) -> Result<Option<PendingAuthorization>, StoreError> {
        let delete = "DELETE FROM oauth_requests WHERE state_hash = $1 AND expires_at > now() RETURNING source_id, settings, proposal, wanted_scopes";
        self.pending(delete, end).await
    }

    async fn pending(
        &self,
        statement: &'static str,
        end: &str,
    ) -> Result<Option<PendingAuthorization>, StoreError> {
        let query = sqlx::query_as(statement).bind(Digest::of(end).0);
        let row: Option<(_, _, Option<Vec<u8>>, _)> =
            query.fetch_optional(&self.store.pool).await?;
        let Some((source, settings, proposal, wanted_scopes)) = row else {
            return Ok(None);
        };
        let cipher = &self.store.cipher;
        let proposal = proposal.map(|sealed| cipher.open(source, &sealed));
        Ok(Some(PendingAuthorization {
            source,
            proposal: proposal.transpose()?,
            settings: Digest(settings),
            wanted_scopes,
        }))
    }

    /// Where a browser is sent to sign in. `None` for client credentials, which need no person.
    pub fn authorization_url(
        &self,
        registration: &Registration,
        state: &str,
        verifier: &str,
        wanted_scopes: &[String],
    ) -> Option<Url> {
        registration.connect_url(
            &self.redirect_uri(registration),
            state,
            verifier,
            wanted_scopes,
        )
    }

    pub async fn exchange_code(
        &self,
        registration: &Registration,
        code: &str,
        verifier: &str,
    ) -> Result<Grant, OAuthError> {
        let grant = GrantType::Code {
            code,
            verifier,
            redirect_uri: &self.redirect_uri(registration),
        };
        Ok(Grant(
            registration.request_tokens(&self.egress, &grant).await?,
        ))
    }

    pub(super) async fn has_had_link(&self, source: Uuid) -> sqlx::Result<bool> {
        let query = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM oauth_requests WHERE source_id = $1)
                OR EXISTS (SELECT FROM oauth_grants WHERE source_id = $1)
                OR EXISTS (SELECT FROM user_accounts WHERE source_id = $1)",
        );
        query.bind(source).fetch_one(&self.store.pool).await
    }

    /// The scopes that the holder's grant under these settings has been found to lack.
    pub async fn wanted_scopes(
        &self,
        holder: Holder,
        settings: Digest,
    ) -> sqlx::Result<Vec<String>> {
        let query = sqlx::query_scalar(holder.choose(
            "SELECT unnest(wanted_scopes) FROM oauth_grants WHERE source_id = $1 AND settings = $2",
            "SELECT unnest(wanted_scopes) FROM user_accounts WHERE id = $1 AND settings = $2",
        ));
        query
            .bind(holder.id())
            .bind(settings.0)
            .fetch_all(&self.store.pool)
            .await
    }

    pub(super) async fn add_wanted_scopes(
        &self,
        holder: Holder,
        scopes: &[String],
    ) -> sqlx::Result<()> {
        sqlx::query(holder.choose(
            "UPDATE oauth_grants SET wanted_scopes = ARRAY(SELECT DISTINCT unnest(wanted_scopes || $2) ORDER BY 1 LIMIT $3)
            WHERE source_id = $1",
            "UPDATE user_accounts SET wanted_scopes = ARRAY(SELECT DISTINCT unnest(wanted_scopes || $2) ORDER BY 1 LIMIT $3)
            WHERE id = $1",
        ))
        .bind(holder.id())
        .bind(scopes)
        .bind(MAX_SCOPES as i64)
        .execute(&self.store.pool)
        .await?;
        Ok(())
    }
}
