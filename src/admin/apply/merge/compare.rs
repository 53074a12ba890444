//! Who has changed each field of a resource since the last file was applied, and whether a change lifts a guard.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::declaration::SPEC;
use crate::config::{
    DEFAULT_APPROVAL_EXPIRY_SECONDS, Quotas, Redact, Role, Verdict, loosens_rules,
};
use crate::store::baselines::Baseline;

/// The fields that decide where a source's secrets are sent, and how.
const DESTINATION: [&str; 8] = [
    "issuer",
    "base_url",
    "url",
    "command",
    "args",
    "allowed_hosts",
    "auth",
    SPEC,
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ChangedBy {
    File,
    Person,
    Both,
}

impl ChangedBy {
    /// Compares the three digests of a field or secret. Returns `None` if the file agrees with what is stored.
    fn of(last: Option<&String>, file: Option<&String>, stored: Option<&String>) -> Option<Self> {
        if file == stored {
            None
        } else if stored == last {
            Some(Self::File)
        } else if file == last {
            Some(Self::Person)
        } else {
            Some(Self::Both)
        }
    }

    fn includes_file(self) -> bool {
        self != Self::Person
    }
}

/// Who changed each field and secret in which the file differs from what is stored.
pub struct Differences {
    pub fields: BTreeMap<String, ChangedBy>,
    pub secrets: BTreeMap<String, ChangedBy>,
}

impl Differences {
    pub fn between(last: &Baseline, file: &Baseline, stored: &Baseline) -> Self {
        let mut fields = BTreeMap::new();
        let names: BTreeSet<_> = file.fields.keys().chain(stored.fields.keys()).collect();
        for name in names {
            let changed_by = ChangedBy::of(
                last.fields.get(name),
                file.fields.get(name),
                stored.fields.get(name),
            );
            if let Some(changed_by) = changed_by {
                fields.insert(name.clone(), changed_by);
            }
        }

        // A secret that the file leaves out is not compared.
        let mut secrets = BTreeMap::new();
        for (name, file_digest) in &file.secrets {
            let stored_digest = stored.secrets.get(name);
            // The file wins with a secret that it gives for the first time.
            let last_digest = last.secrets.get(name).or(stored_digest);
            if let Some(changed_by) = ChangedBy::of(last_digest, Some(file_digest), stored_digest) {
                secrets.insert(name.clone(), changed_by);
            }
        }

        let mut differences = Self { fields, secrets };
        differences.tie_secrets_to_destination();
        differences
    }

    /// Makes it a conflict when one side changes a secret and the other its destination. A secret must not be sent to
    /// an address that only the other side has named.
    fn tie_secrets_to_destination(&mut self) {
        // The spec is exempt: a new one seldom names new hosts, and `prepare` refuses to keep a secret if it does.
        let file_changes_destination = DESTINATION
            .iter()
            .filter(|name| **name != SPEC)
            .filter_map(|name| self.fields.get(*name))
            .any(|changed_by| changed_by.includes_file());
        if file_changes_destination {
            for changed_by in self.secrets.values_mut() {
                if *changed_by == ChangedBy::Person {
                    *changed_by = ChangedBy::Both;
                }
            }
        }

        let file_changes_secret = self
            .secrets
            .values()
            .any(|changed_by| changed_by.includes_file());
        if file_changes_secret {
            for (name, changed_by) in &mut self.fields {
                if DESTINATION.contains(&name.as_str()) && *changed_by == ChangedBy::Person {
                    *changed_by = ChangedBy::Both;
                }
            }
        }
    }
}

/// Whether changing the field `name` from `old` to `new` lets agents do or spend more. Null stands for the default.
pub fn lifts_guard(name: &str, old: &Value, new: &Value) -> bool {
    match name {
        "exclude_tools" | "always_ask" => has_extra_items(old, new),
        "writes" => read::<Verdict>(new) < read(old),
        "rules" => loosens_rules(&read::<Vec<_>>(old), &read::<Vec<_>>(new)),
        "redact" => !read::<Redact>(new).covers(&read(old)),
        "tools"
        | "prompts"
        | "resources"
        | "form_tools"
        | "origins"
        | "code_execution.skills"
        | "data_apis"
        | "features"
        | "allowed_hosts"
        | "events" => has_extra_items(new, old),
        "files.read" => widens_allowlist(old, new),
        "files.write" => new.is_null() || has_extra_items(new, old),
        "enabled"
        | "workspace_db.enabled"
        | "workspace_db.allow_apply_migration"
        | "code_execution.scripts"
        | "code_execution.enabled" => *new == true,
        "memory_enabled" | "observability_enabled" | "record_payloads" | "include_arguments" => {
            *new == true
        }
        "sign_in" | "allow_self_approval" | "sampling" | "logs" => *new == true,
        "sandbox" => widens_sandbox(old, new),
        "budget.calls_per_day" | "budget.calls_per_month" => raises_limit(old, new),
        "user_budget.calls_per_day" | "user_budget.calls_per_month" => raises_limit(old, new),
        "user_budget.cents_per_day" | "user_budget.cents_per_month" => raises_limit(old, new),
        "workspace_db.read_only" | "pinning" => *new != true,
        "budget.cents_per_day" | "budget.cents_per_month" | "max_concurrency" => {
            raises_limit(old, new)
        }
        "quotas.database_mb" | "quotas.files_mb" => raises_limit(old, new),
        "quotas.config_mb" => raises_setting(old, new, Quotas::DEFAULT_CONFIG_MB),
        "quotas.stored_calls_mb" => raises_setting(old, new, Quotas::DEFAULT_STORED_CALLS_MB),
        "approval_expiry_seconds" => raises_setting(old, new, DEFAULT_APPROVAL_EXPIRY_SECONDS),
        "rate_limit" | "visitor_rate_limit" => {
            raises_limit(&old["per_second"], &new["per_second"])
                || raises_limit(&old["burst"], &new["burst"])
        }
        "cost_cents" => lowers_price(old, new),
        _ if name.starts_with("members.") => role(new) > role(old),
        _ if name.starts_with("overrides.") => loosens_override(old, new),
        _ => false,
    }
}

fn read<T: DeserializeOwned + Default>(value: &Value) -> T {
    T::deserialize(value).unwrap_or_default()
}

fn role(value: &Value) -> Option<Role> {
    Role::ALL.into_iter().find(|role| value == role.name())
}

fn widens_sandbox(old: &Value, new: &Value) -> bool {
    let gains_paths = ["read", "write"]
        .iter()
        .any(|key| has_extra_items(&new[key], &old[key]));
    let gains_network = old["network"] == false && new["network"] != false;
    *old != false && (*new == false || gains_paths || gains_network)
}

fn loosens_override(old: &Value, new: &Value) -> bool {
    let frees_argument = old["arguments"].as_object().is_some_and(|fixed| {
        fixed
            .iter()
            .any(|(key, value)| new["arguments"].get(key) != Some(value))
    });
    let skips_check =
        new["allow_undeclared_fields"] == true && old["allow_undeclared_fields"] != true;
    frees_argument
        || skips_check
        || widens_allowlist(&old["select"], &new["select"])
        || lowers_price(&old["cost_cents"], &new["cost_cents"])
}

/// An absent list allows everything.
fn widens_allowlist(old: &Value, new: &Value) -> bool {
    !old.is_null() && (new.is_null() || has_extra_items(new, old))
}

fn raises_setting(old: &Value, new: &Value, default: u32) -> bool {
    let setting = |value: &Value| value.as_u64().unwrap_or(default.into());
    setting(new) > setting(old)
}

/// An absent limit is no limit.
fn raises_limit(old: &Value, new: &Value) -> bool {
    let Some(old) = old.as_f64() else {
        return false;
    };
    new.as_f64().is_none_or(|new| new > old)
}

/// An absent price is zero.
fn lowers_price(old: &Value, new: &Value) -> bool {
    new.as_f64().unwrap_or_default() < old.as_f64().unwrap_or_default()
}

/// Whether `list` has an item that `other` lacks.
fn has_extra_items(list: &Value, other: &Value) -> bool {
    let known: BTreeSet<_> = items(other).iter().map(Value::to_string).collect();
    items(list)
        .iter()
        .any(|item| !known.contains(&item.to_string()))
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
            ("writes", json!("deny"), json!("ask")),
            (
                "rules",
                json!([{"tools": ["a"], "then": "deny"}]),
                Value::Null,
            ),
            (
                "redact",
                json!({"fields": ["a", "b"]}),
                json!({"fields": ["b"]}),
            ),
            ("tools", json!(["a"]), json!(["a", "b"])),
            ("enabled", json!(false), json!(true)),
            ("approval_expiry_seconds", json!(60), Value::Null),
            ("budget.cents_per_day", json!(5), json!(5.5)),
            ("budget.cents_per_day", json!(5), Value::Null),
            ("budget.calls_per_month", json!(5), json!(6)),
            ("user_budget.calls_per_day", json!(5), Value::Null),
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
