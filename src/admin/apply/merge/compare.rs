//! Who has changed each field of a resource since the last file was applied, and what a kept change amounts to.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::declaration::SPEC;
use crate::store::baselines::Baseline;

/// The fields that decide where a source's secrets are sent, and how.
const DESTINATION: [&str; 5] = ["base_url", "url", "allowed_hosts", "auth", SPEC];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ChangedBy {
    File,
    Person,
    Both,
}

/// Only of the fields and secrets in which the file differs from what is stored.
pub struct Differences {
    pub fields: BTreeMap<String, ChangedBy>,
    pub secrets: BTreeMap<String, ChangedBy>,
}

impl Differences {
    pub fn between(last: &Baseline, file: &Baseline, stored: &Baseline) -> Self {
        let changed_by =
            |last: Option<&String>, file: Option<&String>, stored: Option<&String>| match () {
                () if file == stored => None,
                () if stored == last => Some(ChangedBy::File),
                () if file == last => Some(ChangedBy::Person),
                () => Some(ChangedBy::Both),
            };
        let names: BTreeSet<_> = file.fields.keys().chain(stored.fields.keys()).collect();
        let fields = names.into_iter().filter_map(|name| {
            Some((
                name.clone(),
                changed_by(
                    last.fields.get(name),
                    file.fields.get(name),
                    stored.fields.get(name),
                )?,
            ))
        });
        // A file says nothing about a secret that it leaves out, and wins with one that it gives for the first time.
        let secrets = file.secrets.iter().filter_map(|(name, digest)| {
            let stored = stored.secrets.get(name);
            Some((
                name.clone(),
                changed_by(last.secrets.get(name).or(stored), Some(digest), stored)?,
            ))
        });
        let mut differences = Self {
            fields: fields.collect(),
            secrets: secrets.collect(),
        };
        differences.tie_secrets_to_destination();
        differences
    }

    /// One side's secret must not go to an address that only the other side has named.
    fn tie_secrets_to_destination(&mut self) {
        let is_from_file = |by: &ChangedBy| *by != ChangedBy::Person;
        // A new spec seldom names new hosts, and a kept secret is refused for those anyway.
        let moves = DESTINATION
            .iter()
            .filter(|name| **name != SPEC)
            .any(|name| self.fields.get(*name).is_some_and(is_from_file));
        if moves {
            self.secrets
                .values_mut()
                .filter(|by| **by == ChangedBy::Person)
                .for_each(|by| *by = ChangedBy::Both);
        }
        if self.secrets.values().any(is_from_file) {
            let kept = self.fields.iter_mut().filter(|(name, by)| {
                DESTINATION.contains(&name.as_str()) && **by == ChangedBy::Person
            });
            kept.for_each(|(_, by)| *by = ChangedBy::Both);
        }
    }
}

/// Whether agents may do or spend more with the `kept` value of the field `name` than with the file's. Null is the default.
pub fn lifts_guard(name: &str, file: &Value, kept: &Value) -> bool {
    let has_more = |more: &Value, less: &Value| {
        let known: BTreeSet<_> = items(less).iter().map(Value::to_string).collect();
        items(more)
            .iter()
            .any(|item| !known.contains(&item.to_string()))
    };
    // An absent limit is no limit.
    let is_higher = |kept: &Value, file: &Value| {
        file.as_f64()
            .is_some_and(|file| kept.as_f64().is_none_or(|kept| kept > file))
    };
    let price = |price: &Value| price.as_f64().unwrap_or_default();
    match name {
        "exclude_tools" | "always_ask" => has_more(file, kept),
        "tools"
        | "form_tools"
        | "code_execution.skills"
        | "data_apis"
        | "features"
        | "allowed_hosts"
        | "events" => has_more(kept, file),
        "files.read" => !file.is_null() && (kept.is_null() || has_more(kept, file)),
        "files.write" => kept.is_null() || has_more(kept, file),
        "enabled"
        | "workspace_db.enabled"
        | "workspace_db.allow_apply_migration"
        | "code_execution.enabled" => *kept == true,
        "observability_enabled" | "record_payloads" | "include_arguments" => *kept == true,
        "workspace_db.read_only" | "pinning" => *kept != true,
        "budget.cents_per_day" | "budget.cents_per_month" | "max_concurrency" => {
            is_higher(kept, file)
        }
        "quotas.database_mb" | "quotas.files_mb" => is_higher(kept, file),
        "rate_limit" => {
            is_higher(&kept["per_second"], &file["per_second"])
                || is_higher(&kept["burst"], &file["burst"])
        }
        "cost_cents" => price(kept) < price(file),
        _ if name.starts_with("overrides.") => {
            let frees_argument = file["arguments"].as_object().is_some_and(|fixed| {
                fixed
                    .iter()
                    .any(|(key, value)| kept["arguments"].get(key) != Some(value))
            });
            let shows_more = !file["select"].is_null()
                && (kept["select"].is_null() || has_more(&kept["select"], &file["select"]));
            let skips_check =
                kept["allow_undeclared_fields"] == true && file["allow_undeclared_fields"] != true;
            frees_argument
                || shows_more
                || skips_check
                || price(&kept["cost_cents"]) < price(&file["cost_cents"])
        }
        _ => false,
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_change_lifts_a_guard_in_one_direction_only() {
        for (name, tighter, looser) in [
            ("always_ask", json!(["a", "b"]), json!(["b"])),
            ("tools", json!(["a"]), json!(["a", "b"])),
            ("enabled", json!(false), json!(true)),
            ("budget.cents_per_day", json!(5), json!(5.5)),
            ("budget.cents_per_day", json!(5), Value::Null),
            ("files.read", json!(["a/*"]), Value::Null),
            ("cost_cents", json!(1), Value::Null),
            (
                "overrides.list",
                json!({"arguments": {"project": "a"}}),
                Value::Null,
            ),
            (
                "overrides.list",
                json!({"select": ["id"]}),
                json!({"select": ["id", "email"]}),
            ),
        ] {
            assert!(
                lifts_guard(name, &tighter, &looser) && !lifts_guard(name, &looser, &tighter),
                "{name}"
            );
        }
    }
}
