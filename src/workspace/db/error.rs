//! What can go wrong in a workspace's database, and what its agent is told.

use std::collections::BTreeMap;
use std::io;

use crate::http::ApiError;
use crate::json::truncate;
use crate::mcp::{Failure, FailureCode};
use crate::store::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum DbError {
    #[error("{}", .0.field(b'M').unwrap_or_default())]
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

/// PostgreSQL's own report, by the letters of its fields.
#[derive(Debug)]
pub struct SqlError(BTreeMap<u8, String>);

impl SqlError {
    pub(super) fn read(message: &[u8]) -> Self {
        let fields = message
            .split(|byte| *byte == 0)
            .filter_map(<[u8]>::split_first);
        Self(
            fields
                .map(|(letter, text)| {
                    (
                        *letter,
                        truncate(&String::from_utf8_lossy(text), 4_000).into_owned(),
                    )
                })
                .collect(),
        )
    }

    pub fn field(&self, letter: u8) -> Option<&str> {
        self.0.get(&letter).map(String::as_str)
    }

    /// For SQL that ran inside `EXECUTE`, whose position is reported as an inner one.
    pub(super) fn unwrap_execute(&mut self, sql: &str) {
        let is_ours = self
            .0
            .remove(&b'q')
            .is_some_and(|inner| sql.starts_with(inner.trim_end_matches('…')));
        let position = self.0.remove(&b'p').filter(|_| is_ours);
        self.0.extend(position.map(|position| (b'P', position)));
        if self
            .field(b'M')
            .is_some_and(|message| message.contains("transaction commands"))
        {
            self.0.insert(
                b'H',
                "A migration is one transaction already. Leave out BEGIN and COMMIT.".into(),
            );
        }
    }
}

impl From<DbError> for Failure {
    fn from(error: DbError) -> Self {
        let message = error.to_string();
        match error {
            DbError::Sql(error) => {
                let named = [("sqlstate", b'C'), ("detail", b'D'), ("hint", b'H')];
                let texts = named
                    .into_iter()
                    .filter_map(|(key, letter)| Some((key, error.field(letter)?.into())));
                let position = error
                    .field(b'P')
                    .and_then(|position| position.parse::<u32>().ok());
                let details = texts.chain(
                    position.map(|position| ("position", serde_json::Value::from(position))),
                );
                details.fold(
                    Self::new(FailureCode::SqlError, message),
                    |failure, (key, value)| failure.with(key, value),
                )
            }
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
