//! Users: who they are, which agents they may call, and which accounts they have.
//!
//! `rows`, `grants`, `minting` and `accounts` keep that in PostgreSQL. The [`Directory`] caches what calls need of it, and
//! learns from `changes` what any replica has revoked.

mod access;
pub mod accounts;
mod changes;
mod directory;
pub mod grants;
mod minting;
pub mod rows;
mod token;
mod user;

use sqlx::PgPool;

pub use access::Access;
pub use directory::Directory;
pub use minting::TokenRequest;
pub use user::{Membership, Person, Profile, User};

/// Deletes what has expired.
pub async fn forget_old(pool: &PgPool) -> sqlx::Result<()> {
    let statements = [
        "DELETE FROM user_grants WHERE expires_at < now()
            AND NOT EXISTS (SELECT FROM stored_calls WHERE grant_id = user_grants.id AND result IS NULL)",
        "DELETE FROM user_changes WHERE created_at < now() - interval '7 days'",
        "DELETE FROM oauth_clients WHERE coalesce(used_at + interval '1 year', created_at + interval '30 days') < now()",
    ];
    for statement in statements {
        sqlx::query(statement).execute(pool).await?;
    }
    Ok(())
}
