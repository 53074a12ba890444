//! An admin request's query.

use std::collections::HashMap;

use chrono::{DateTime, NaiveDate, NaiveTime, Utc};
use serde::de::DeserializeOwned;

use crate::http::{ApiError, Page};
use crate::json::{nearest, truncate};

const DEFAULT_PAGE: i64 = 100;
const MAX_PAGE: i64 = 1_000;

#[derive(Default)]
pub struct Query(HashMap<String, String>);

impl Query {
    pub fn parse(query: Option<&str>) -> Self {
        Self(
            url::form_urlencoded::parse(query.unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
        )
    }

    /// With `name` set to `value`, or without it.
    pub fn with(&self, name: &str, value: Option<&str>) -> Self {
        let others = self
            .0
            .clone()
            .into_iter()
            .filter(|(other, _)| other != name);
        Self(
            others
                .chain(value.map(|value| (name.to_owned(), value.to_owned())))
                .collect(),
        )
    }

    pub fn encode(&self) -> String {
        url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(&self.0)
            .finish()
    }

    /// A misspelled `dry_run` must not pass for its absence.
    pub fn allow(&self, known: &[&str]) -> Result<(), ApiError> {
        if self.0.values().any(|value| value.contains('\0')) {
            return Err(ApiError::invalid("a query parameter holds a NUL"));
        }
        let Some(name) = self.0.keys().find(|name| !known.contains(&name.as_str())) else {
            return Ok(());
        };
        let hint = nearest(name, known.iter().copied())
            .map(|known| format!("; the nearest known one is `{known}`"));
        Err(ApiError::invalid(format!(
            "unknown query parameter `{}`{}",
            truncate(name, 80),
            hint.unwrap_or_default()
        )))
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    fn parsed<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, ApiError> {
        let invalid = |text| {
            ApiError::invalid(format!(
                "`{name}`: expected {expected}, got `{}`",
                truncate(text, 80)
            ))
        };
        self.text(name)
            .map(|text| parse(text).ok_or_else(|| invalid(text)))
            .transpose()
    }

    pub fn flag(&self, name: &str) -> Result<bool, ApiError> {
        let given = self.parsed(name, "true or false", |text| {
            match text.to_ascii_lowercase().as_str() {
                "true" | "1" => Some(true),
                "false" | "0" => Some(false),
                _ => None,
            }
        });
        Ok(given?.unwrap_or(self.0.contains_key(name)))
    }

    /// A date is its midnight in UTC. An offset's `+` arrives as a space unless it was encoded.
    pub fn time(&self, name: &str) -> Result<Option<DateTime<Utc>>, ApiError> {
        self.parsed(
            name,
            "a time such as 2026-01-31T12:00:00Z, or a date",
            |text| {
                let time = text
                    .parse()
                    .or_else(|_| text.replace(' ', "+").parse())
                    .ok();
                let time = time.or_else(|| {
                    Some(
                        text.parse::<NaiveDate>()
                            .ok()?
                            .and_time(NaiveTime::MIN)
                            .and_utc(),
                    )
                });
                time.filter(|time: &DateTime<Utc>| {
                    (0..=9_999).contains(&chrono::Datelike::year(time))
                })
            },
        )
    }

    pub fn page<C: DeserializeOwned>(&self) -> Result<Page<C>, ApiError> {
        let limit = self.parsed("limit", "a number from 1 to 1000", |text| {
            text.parse().ok().filter(|n| (1..=MAX_PAGE).contains(n))
        });
        Page::new(limit?.unwrap_or(DEFAULT_PAGE), self.text("cursor")).ok_or_else(|| {
            ApiError::invalid("`cursor`: expected the `next_cursor` of an earlier page")
        })
    }
}
