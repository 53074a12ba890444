//! Users' own accounts at sources: storing, listing and deleting them.

use chrono::{DateTime, Utc};
use serde_json::json;
use sqlx::{Connection, PgConnection, PgExecutor};
use uuid::Uuid;

use super::changes::{self, Change};
use super::rows;
use crate::config::{Digest, UserId, WorkspaceId};
use crate::http::ApiError;
use crate::store::BEGIN_WRITE;
use crate::store::audit::{self, Actor};
use crate::store::listing::{Listing, Search};
use crate::store::resources;
use crate::store::rows::from_row;

#[derive(Clone, Copy)]
pub struct AccountKey {
    pub workspace: WorkspaceId,
    pub source: Uuid,
    pub user: UserId,
}

impl AccountKey {
    pub fn id(self) -> Uuid {
        self.user.paired_with(self.source)
    }

    /// Returns the source's slug.
    async fn record_change(
        self,
        db: &mut PgConnection,
        actor: Actor,
        action: &'static str,
    ) -> sqlx::Result<String> {
        let source = resources::by_id(&mut *db, self.source)
            .await?
            .ok_or(sqlx::Error::RowNotFound)?;
        let event = rows::event(
            self.workspace,
            self.user,
            action,
            source.kind.path_of(&source.slug),
            json!({}),
        );
        audit::record(db, actor, &[event]).await?;
        changes::record(db, self.user, Change::Account(self.source)).await?;
        Ok(source.slug)
    }

    /// Returns whether there was such an account.
    pub async fn delete(self, db: &mut PgConnection, actor: Actor) -> sqlx::Result<bool> {
        let mut transaction = db.begin_with(BEGIN_WRITE).await?;
        let delete = sqlx::query("DELETE FROM user_accounts WHERE id = $1").bind(self.id());
        if delete.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        self.record_change(&mut transaction, actor, "account.disconnect")
            .await?;
        transaction.commit().await?;
        Ok(true)
    }
}

pub struct NewAccount {
    pub key: AccountKey,
    /// Says where the tokens may be sent. Under other settings they are void.
    pub settings: Digest,
    /// Sealed for the account's id.
    pub tokens: Vec<u8>,
}

impl NewAccount {
    /// To be called last in a transaction. Returns the source's slug.
    pub async fn store(&self, db: &mut PgConnection, actor: Actor) -> Result<String, ApiError> {
        if !rows::lock(db, self.key.user).await? {
            return Err(ApiError::not_found("the user has been removed"));
        }
        sqlx::query(
            "INSERT INTO user_accounts AS old (id, source_id, user_id, settings, tokens) VALUES ($1, $2, $3, $4, $5)
            ON CONFLICT (id) DO UPDATE SET settings = $4, tokens = $5, reason = NULL, connected_at = now(),
                wanted_scopes = CASE WHEN old.settings = $4 THEN old.wanted_scopes ELSE '{}' END",
        )
        .bind(self.key.id())
        .bind(self.key.source)
        .bind(self.key.user.0)
        .bind(self.settings.0)
        .bind(&self.tokens)
        .execute(&mut *db)
        .await?;
        Ok(self.key.record_change(db, actor, "account.connect").await?)
    }
}

/// Notes that the vendor has refused an account, for whoever lists it. It stays in use, as the refusal may pass.
pub async fn record_refusal(db: impl PgExecutor<'_>, account: Uuid) -> sqlx::Result<()> {
    let reason = Utc::now().format("the vendor refused it on %F at %R UTC");
    let update =
        sqlx::query("UPDATE user_accounts SET reason = $2 WHERE id = $1 AND tokens IS NOT NULL");
    update
        .bind(account)
        .bind(reason.to_string())
        .execute(db)
        .await?;
    Ok(())
}

pub async fn forget_refusal(db: impl PgExecutor<'_>, account: Uuid) -> sqlx::Result<()> {
    let update = "UPDATE user_accounts SET reason = NULL WHERE id = $1 AND tokens IS NOT NULL";
    sqlx::query(update).bind(account).execute(db).await?;
    Ok(())
}

/// Returns whether this is the code's first use. No code lasts as long as this is kept.
pub async fn use_connect_code(db: impl PgExecutor<'_>, code: &str) -> sqlx::Result<bool> {
    let insert = sqlx::query(
        "WITH old AS (DELETE FROM used_connect_codes WHERE digest = ANY(ARRAY(SELECT digest FROM used_connect_codes
            WHERE used_at < now() - interval '1 hour' FOR UPDATE SKIP LOCKED)))
        INSERT INTO used_connect_codes (digest) VALUES ($1) ON CONFLICT DO NOTHING",
    );
    let inserted = insert.bind(Digest::of(code).0).execute(db).await?;
    Ok(inserted.rows_affected() == 1)
}

pub struct AccountRow {
    pub id: Uuid,
    pub source_id: Uuid,
    pub user_id: Uuid,
    pub user: String,
    pub settings: [u8; 32],
    pub has_tokens: bool,
    pub reason: Option<String>,
    pub connected_at: DateTime<Utc>,
}

from_row!(AccountRow: id, source_id, user_id, user, settings, has_tokens, reason, connected_at);

pub fn listing(
    workspace: WorkspaceId,
    source: Option<Uuid>,
    users: Option<&[Uuid]>,
    search: Search<'_>,
    after: Option<Uuid>,
    limit: i64,
) -> Listing<AccountRow> {
    Listing::new(
        "SELECT accounts.id, source_id, user_id, users.name AS user, settings, tokens IS NOT NULL AS has_tokens, reason, connected_at
        FROM user_accounts accounts JOIN users ON users.id = user_id JOIN resources source ON source.id = source_id
        WHERE source.workspace_id = $1 AND ($2 IS NULL OR source_id = $2) AND ($3 IS NULL OR user_id = ANY($3))
            AND ($4 IS NULL OR concat_ws(' ', users.name, source.slug) ILIKE $4) AND accounts.id > $5
        ORDER BY accounts.id LIMIT $6",
    )
    .bind(workspace.0)
    .bind(source)
    .bind(users)
    .bind(search.pattern())
    .bind(after.unwrap_or_default())
    .bind(limit)
}

/// Whether any user has a working account at `source` under these settings.
pub async fn exist(db: impl PgExecutor<'_>, source: Uuid, settings: Digest) -> sqlx::Result<bool> {
    let query = sqlx::query_scalar(
        "SELECT EXISTS (SELECT FROM user_accounts WHERE source_id = $1 AND settings = $2 AND tokens IS NOT NULL)",
    );
    query.bind(source).bind(settings.0).fetch_one(db).await
}
