//! One page of a list, and the cursor to the next.

use base64::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub struct Page<C> {
    limit: i64,
    pub after: Option<C>,
}

impl<C: DeserializeOwned> Page<C> {
    /// `None` if `cursor` is not the `next_cursor` of an earlier page.
    pub fn new(limit: i64, cursor: Option<&str>) -> Option<Self> {
        let Some(cursor) = cursor.filter(|cursor| !cursor.is_empty()) else {
            return Some(Self { limit, after: None });
        };
        let json = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(cursor).ok()?).ok();
        Some(Self {
            limit,
            after: Some(
                serde_json::from_str(&json.filter(|json| !json.contains("\\u0000"))?).ok()?,
            ),
        })
    }
}

impl<C: Serialize> Page<C> {
    /// One more than is shown, which tells whether there is a next page.
    pub fn wanted(&self) -> i64 {
        self.limit + 1
    }

    pub fn answer<T: Serialize>(&self, items: Vec<T>, cursor: impl FnOnce(&T) -> C) -> Value {
        self.answer_with(items, cursor, |item| json!(item))
    }

    pub fn answer_with<T>(
        &self,
        mut items: Vec<T>,
        cursor: impl FnOnce(&T) -> C,
        show: impl FnMut(T) -> Value,
    ) -> Value {
        let has_more = items.len() as i64 > self.limit;
        items.truncate(self.limit as usize);
        let next = items
            .last()
            .filter(|_| has_more)
            .map(|last| BASE64_URL_SAFE_NO_PAD.encode(json!(cursor(last)).to_string()));
        Value::from_iter([
            ("items", items.into_iter().map(show).collect()),
            ("next_cursor", json!(next)),
        ])
    }
}
