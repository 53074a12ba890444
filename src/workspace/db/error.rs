//! Errors in a workspace's database, and how they are reported to agents and admins.

use std::collections::BTreeMap;
use std::io;

use crate::http::ApiError;
use crate::json::truncate;
use crate::mcp::{Failure, FailureCode};
use crate::store::StoreError;

// The codes of the fields of an `ErrorResponse`.
pub(super) const SQLSTATE: u8 = b'C';
const MESSAGE: u8 = b'M';
const DETAIL: u8 = b'D';
const HINT: u8 = b'H';
const POSITION: u8 = b'P';
const INTERNAL_POSITION: u8 = b'p';
const INTERNAL_QUERY: u8 = b'q';

#[derive(Debug, thiserror::Error)]
pub enum DbError {
    #[error("{}", .0.field(MESSAGE).unwrap_or_default())]
    Sql(SqlError),
    #[error("{0}")]
    Invalid(String),
    #[error("the statement did not finish within {0} s; it was stopped and undone")]
    Timeout(u64),
    #[error(
        "this would take the workspace's database past its quota of {0} MB, so it was undone; \
        delete rows or drop tables, or ask the operator for a larger `quotas.database_mb`"
    )]
    Quota(u32),
    #[error("the workspace's database is busy with other calls; try again")]
    Busy,
    #[error("workspace databases cannot be made: the operator must run `{0}`")]
    Grant(String),
    #[error("the connection to the workspace's database broke: {0}")]
    Broken(#[from] io::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<sqlx::Error> for DbError {
    fn from(error: sqlx::Error) -> Self {
        Self::Store(error.into())
    }
}

/// The fields of PostgreSQL's `ErrorResponse` message, keyed by their one-letter codes.
#[derive(Debug)]
pub struct SqlError(BTreeMap<u8, String>);

impl SqlError {
    pub(super) fn read(message: &[u8]) -> Self {
        let mut fields = BTreeMap::new();
        for field in message.split(|byte| *byte == 0) {
            if let Some((code, text)) = field.split_first() {
                let text = String::from_utf8_lossy(text);
                fields.insert(*code, truncate(&text, 4_000).into_owned());
            }
        }
        Self(fields)
    }

    pub fn field(&self, code: u8) -> Option<&str> {
        self.0.get(&code).map(String::as_str)
    }

    /// Rewrites an error from `sql`, which ran inside `EXECUTE`, as if `sql` had run directly.
    /// PostgreSQL reports a position in such SQL as an internal one.
    pub(super) fn unwrap_execute(&mut self, sql: &str) {
        let internal_query = self.0.remove(&INTERNAL_QUERY);
        let internal_position = self.0.remove(&INTERNAL_POSITION);
        // `read` may have truncated the query, which adds an ellipsis.
        let is_in_sql =
            internal_query.is_some_and(|query| sql.starts_with(query.trim_end_matches('…')));
        if is_in_sql && let Some(position) = internal_position {
            self.0.insert(POSITION, position);
        }

        let message = self.field(MESSAGE).unwrap_or_default();
        if message.contains("transaction commands") {
            let hint = "A migration is one transaction already. Leave out BEGIN and COMMIT.";
            self.0.insert(HINT, hint.into());
        }
    }

    fn to_failure(&self, message: String) -> Failure {
        let mut failure = Failure::new(FailureCode::SqlError, message);
        for (key, code) in [("sqlstate", SQLSTATE), ("detail", DETAIL), ("hint", HINT)] {
            if let Some(text) = self.field(code) {
                failure = failure.with(key, text);
            }
        }
        if let Some(position) = self.field(POSITION)
            && let Ok(position) = position.parse::<u32>()
        {
            failure = failure.with("position", position);
        }
        failure
    }
}

impl From<DbError> for Failure {
    fn from(error: DbError) -> Self {
        let message = error.to_string();
        match error {
            DbError::Sql(error) => error.to_failure(message),
            DbError::Invalid(_) => Self::invalid_arguments(message),
            DbError::Timeout(_) => Self::new(FailureCode::Timeout, message),
            DbError::Quota(_) => Self::new(FailureCode::QuotaExceeded, message),
            DbError::Busy => Self::new(FailureCode::RateLimited, message),
            DbError::Grant(_) | DbError::Broken(_) => Self::new(FailureCode::Unavailable, message),
            DbError::Store(error) => error.into(),
        }
    }
}

impl From<DbError> for ApiError {
    fn from(error: DbError) -> Self {
        match error {
            DbError::Store(error) => error.into(),
            DbError::Grant(_) | DbError::Quota(_) => Self::conflict(error.to_string()),
            other => Self::unavailable(other.to_string()),
        }
    }
}
