//! Tokens that an application mints with an agent's key.

use chrono::{DateTime, SubsecRound, TimeDelta, Utc};
use serde::Serialize;
use sqlx::{Connection, PgConnection};
use uuid::Uuid;

use super::directory::Directory;
use super::{rows, token};
use crate::config::{
    AgentId, Digest, Fields, Money, NamePattern, UserId, WorkspaceId, random_token,
};
use crate::http::ApiError;
use crate::store::BEGIN_WRITE;

const DEFAULT_TTL_SECONDS: u32 = 3_600;
/// A token's spending is kept by day, for a month.
const MAX_TTL_SECONDS: u32 = 30 * 86_400;
const MAX_PATTERNS: usize = 1_000;
/// For one key and one user.
const MAX_LIVE_TOKENS: i64 = 10_000;

pub struct TokenRequest {
    user: Option<String>,
    ttl_seconds: u32,
    budget: Option<Money>,
    tools: Option<Vec<NamePattern>>,
}

impl TokenRequest {
    pub fn from_fields(fields: &mut Fields<'_>) -> Option<Self> {
        let request = Self {
            user: rows::read_name(fields),
            ttl_seconds: fields
                .integer("ttl_seconds", 1..=MAX_TTL_SECONDS)
                .unwrap_or(DEFAULT_TTL_SECONDS),
            budget: fields.never_empty("budget_cents"),
            tools: fields.never_empty("tools"),
        };
        if request
            .tools
            .as_ref()
            .is_some_and(|tools| tools.len() > MAX_PATTERNS)
        {
            return fields.fail(format!(
                "`tools` has at most {MAX_PATTERNS} names and patterns"
            ));
        }
        Some(request)
    }
}

#[derive(Serialize)]
pub struct Minted {
    token: String,
    expires_at: DateTime<Utc>,
}

impl Directory {
    pub async fn mint(
        &self,
        workspace: WorkspaceId,
        agent: AgentId,
        key: Digest,
        request: TokenRequest,
    ) -> Result<Minted, ApiError> {
        let mut db = self.pool.acquire(workspace).await?;
        let mut transaction = db.begin_with(BEGIN_WRITE).await?;
        let select = sqlx::query_as(
            "SELECT id, user_id, expires_at FROM keys WHERE hash = $1 FOR KEY SHARE",
        );
        let found: Option<(Uuid, Option<Uuid>, Option<DateTime<Utc>>)> =
            select.bind(key.0).fetch_optional(&mut *transaction).await?;
        let (key_id, keys_user, key_expiry) =
            found.ok_or_else(|| ApiError::unauthorized("this key has been revoked"))?;
        let keys_user = keys_user.map(UserId);

        let user = match &request.user {
            Some(name)
                if keys_user.is_some_and(|own| own != UserId::of_application(workspace, name)) =>
            {
                return Err(ApiError::forbidden(
                    "this key has a user, and mints tokens only for that user",
                ));
            }
            Some(name) => Some(rows::add_named(&mut transaction, workspace, name).await?),
            None => keys_user,
        };
        check_live_tokens(&mut transaction, key_id, user).await?;

        let secret = random_token::<{ token::SECRET_LEN / 2 }>("");
        let token = token::signed(&self.store.cipher, agent, &secret);
        let wanted_expiry =
            Utc::now().trunc_subsecs(3) + TimeDelta::seconds(request.ttl_seconds.into());
        let expires_at = key_expiry.map_or(wanted_expiry, |time| time.min(wanted_expiry));
        let tools = request
            .tools
            .as_ref()
            .map(|tools| Vec::from_iter(tools.iter().map(NamePattern::as_str)));
        sqlx::query(
            "WITH added AS (INSERT INTO user_grants (id, agent_id, user_id, key_id, tools, budget_cents, issued_at, expires_at)
                VALUES ($1, $2, $3, $4, $5, $6 * 0.0001, now(), $7))
            INSERT INTO user_tokens (hash, grant_id, kind, expires_at) VALUES ($8, $1, 'access', $7)",
        )
        .bind(Uuid::now_v7())
        .bind(agent.0)
        .bind(user.map(|user| user.0))
        .bind(key_id)
        .bind(tools)
        .bind(request.budget.map(|budget| budget.0))
        .bind(expires_at)
        .bind(Digest::of(&token).0)
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await?;
        Ok(Minted { token, expires_at })
    }
}

async fn check_live_tokens(
    db: &mut PgConnection,
    key: Uuid,
    user: Option<UserId>,
) -> Result<(), ApiError> {
    let count = sqlx::query_as(match user {
        Some(_) => {
            "SELECT count(*), min(expires_at) FROM user_grants WHERE key_id = $1 AND user_id = $2 AND expires_at > now()"
        }
        None => {
            "SELECT count(*), min(expires_at) FROM user_grants WHERE key_id = $1 AND user_id IS NULL AND $2::uuid IS NULL AND expires_at > now()"
        }
    });
    let (live, first_expiry): (i64, Option<DateTime<Utc>>) = count
        .bind(key)
        .bind(user.map(|user| user.0))
        .fetch_one(db)
        .await?;
    if live < MAX_LIVE_TOKENS {
        return Ok(());
    }
    let message = format!(
        "a key may have {MAX_LIVE_TOKENS} unexpired tokens for one user; reuse them, or give a shorter `ttl_seconds`"
    );
    let wait = first_expiry.and_then(|time| (time - Utc::now()).to_std().ok());
    Err(ApiError::too_many(message, wait.unwrap_or_default()))
}
