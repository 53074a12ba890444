//! What is found out about the server: at the start, before anything is stored, and before a connection is reused.

use sqlx::{PgConnection, Row};

use super::OpenError;

/// Uses no prepared statement, which a pooler may not carry.
async fn first_value(db: &mut PgConnection, sql: &'static str) -> sqlx::Result<String> {
    sqlx::raw_sql(sql).fetch_one(db).await?.try_get(0)
}

/// After a failover a connection can lead to a server that only reads. A new one may find its successor.
pub async fn is_writable(db: &mut PgConnection) -> sqlx::Result<bool> {
    Ok(first_value(db, "SHOW transaction_read_only").await? == "off")
}

/// A transaction pooler gives the second connection the backend that the first has just used, or else gives the first
/// another while the second holds one.
pub async fn refuse_transaction_pooler(
    first: &mut PgConnection,
    second: &mut PgConnection,
) -> Result<(), OpenError> {
    const BACKEND: &str = "SELECT pg_backend_pid()::text";
    let backend = first_value(first, BACKEND).await?;
    sqlx::raw_sql("BEGIN").execute(&mut *second).await?;
    let is_pooled = first_value(second, BACKEND).await? == backend
        || first_value(first, BACKEND).await? != backend;
    sqlx::raw_sql("ROLLBACK").execute(second).await?;
    if is_pooled {
        return Err(OpenError::TransactionPooler);
    }
    Ok(())
}

/// A database that is already in use still opens, so that its data can be reached.
pub async fn refuse_narrow_encoding(db: &mut PgConnection) -> Result<(), OpenError> {
    let encoding = first_value(db, "SHOW server_encoding").await?;
    let is_new =
        first_value(db, "SELECT (to_regclass('_sqlx_migrations') IS NULL)::text").await? == "true";
    // SQL_ASCII stores the bytes that it is given.
    if is_new && !matches!(&*encoding, "UTF8" | "SQL_ASCII") {
        return Err(OpenError::Encoding(encoding));
    }
    Ok(())
}

/// What `user` has after the role's name. Supabase's pooler finds the project by it, as in `postgres.PROJECT`.
pub async fn login_suffix(db: &mut PgConnection, user: &str) -> sqlx::Result<String> {
    let role = first_value(db, "SELECT session_user::text").await?;
    let suffix = user
        .strip_prefix(&role)
        .filter(|suffix| suffix.starts_with(['.', '@']));
    Ok(suffix.unwrap_or_default().to_owned())
}
