//! The keys of a resource that an apply would change, for a reviewer to read.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use url::Url;

use super::compare::lifts_guard;
use super::declaration::Declaration;
use crate::admin::apply::report::FieldChange;
use crate::config::credentials::{
    is_credential_argument, is_private_url, looks_random, names_credential,
};
use crate::config::{Agent, Reader, WorkspaceSettings};
use crate::store::resources::Kind;

const SECRET: &str = "(secret)";

/// People also put credentials where no secret belongs, and a plan is read in CI's log.
fn shown(key: &str, value: &Value) -> Value {
    let text = value.as_str().unwrap_or_default();
    let hidden_if = |is_secret: bool, value: &Value| {
        if is_secret {
            SECRET.into()
        } else {
            value.clone()
        }
    };
    match (key, key.split_once('.')) {
        (_, Some(("headers" | "env", name))) if !text.is_empty() => hidden_if(
            names_credential(name) || looks_random(text) || is_private_url(text),
            value,
        ),
        ("url" | "base_url", _) if is_private_url(text) || looks_random(text) => {
            without_path(text).into()
        }
        ("openapi", _) => match value["url"].as_str().filter(|url| is_private_url(url)) {
            Some(url) => json!({"url": without_path(url)}),
            None => value.clone(),
        },
        ("args", _) if value.is_array() => {
            let args = || {
                value
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(Value::as_str)
            };
            let pairs = std::iter::once("").chain(args()).zip(args());
            pairs
                .map(|(before, argument)| {
                    hidden_if(
                        is_credential_argument(before, argument) || looks_random(argument),
                        &argument.into(),
                    )
                })
                .collect()
        }
        _ => value.clone(),
    }
}

fn without_path(url: &str) -> String {
    let origin = Url::parse(url).map(|url| url.origin().ascii_serialization());
    format!("{}/{SECRET}", origin.unwrap_or_default())
}

pub fn of_update(stored: &Declaration, new: &Declaration) -> Vec<FieldChange> {
    let before = stored.digests();
    let after = new.digests();
    let mut changes = Vec::new();
    for key in BTreeSet::from_iter(before.fields.keys().chain(after.fields.keys())) {
        // The secret of a new header or variable has a line of its own.
        let only_declares_secret = stored.field(key).is_null()
            && *new.field(key) == json!({})
            && after.secrets.contains_key(&format!("{key}.secret"));
        if before.fields.get(key) != after.fields.get(key) && !only_declares_secret {
            changes.push(FieldChange {
                key: key.clone(),
                before: shown(key, stored.field(key)),
                after: shown(key, new.field(key)),
                lifts_guard: lifts_guard(key, stored.field(key), new.field(key)),
            });
        }
    }
    // A secret that the file leaves out stays as it is.
    for (key, digest) in &after.secrets {
        let old = before.secrets.get(key);
        if old != Some(digest) {
            changes.push(FieldChange {
                key: key.clone(),
                before: json!(old.map(|_| SECRET)),
                after: SECRET.into(),
                lifts_guard: false,
            });
        }
    }
    changes
}

/// It leaves out what an agent or a workspace has by default. A new resource lifts no guard.
pub fn of_creation(kind: Kind, new: &Declaration) -> Vec<FieldChange> {
    let defaults = match kind {
        Kind::Agent => json!(Reader::read::<Agent>(&json!({}), "").0),
        Kind::Workspace => json!(WorkspaceSettings::default()),
        _ => Value::Null,
    };
    let mut changes = of_update(&Declaration::of_body(kind, defaults), new);
    for change in &mut changes {
        change.before = Value::Null;
        change.lifts_guard = false;
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_looks_like_a_credential_is_hidden_in_any_setting() {
        for (key, value, expected) in [
            ("headers.X-Api-Key", json!("a"), json!(SECRET)),
            (
                "headers.Notion-Version",
                json!("2025-09-03"),
                json!("2025-09-03"),
            ),
            (
                "url",
                json!("https://a.example/mcp?api_key=a"),
                json!("https://a.example/(secret)"),
            ),
            (
                "url",
                json!("https://a.example/s/a1b2c3d4e5f6g7h8/mcp"),
                json!("https://a.example/(secret)"),
            ),
            (
                "args",
                json!(["-y", "--token", "a"]),
                json!(["-y", "--token", SECRET]),
            ),
        ] {
            assert_eq!(shown(key, &value), expected);
        }
    }
}
