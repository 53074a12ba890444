//! Merges the fields of one resource. In each function, `path` is the path of that resource.

use std::collections::BTreeSet;

use serde_json::Value;

use super::compare::{ChangedBy, Differences, lifts_guard};
use super::declaration::Declaration;
use crate::admin::apply::report::Kept;
use crate::config::Diagnostic;
use crate::store::baselines::Baseline;

const CHANGED_BY_BOTH: &str = "the file and someone else have both changed this since the last apply; \
    make the file agree with `toolgate export`, or let it win with --force";

/// A conflict for each field and secret that both sides have changed.
pub fn conflicts(path: &str, differences: &Differences) -> impl Iterator<Item = Diagnostic> {
    let all = differences.fields.iter().chain(&differences.secrets);
    all.filter(|(_, changed_by)| **changed_by == ChangedBy::Both)
        .map(move |(name, _)| Diagnostic::new(format!("{path}.{name}"), CHANGED_BY_BOTH))
}

/// Gives `file` the stored value of each field and secret that only a person has changed.
pub fn keep_changes(
    path: &str,
    file: &mut Declaration,
    stored: &Declaration,
    differences: &Differences,
) -> Vec<Kept> {
    let mut kept = Vec::new();
    for (name, changed_by) in &differences.fields {
        if *changed_by != ChangedBy::Person {
            continue;
        }
        kept.push(Kept {
            path: format!("{path}.{name}"),
            deleted: false,
            lifts_guard: lifts_guard(name, file.field(name), stored.field(name)),
        });
        if let Some(value) = stored.fields.get(name) {
            file.fields.insert(name.clone(), value.clone());
        } else {
            file.fields.remove(name);
        }
    }
    for (name, changed_by) in &differences.secrets {
        if *changed_by == ChangedBy::Person {
            // A write that leaves a secret out keeps the stored one.
            file.remove_secret(name);
            kept.push(kept_change(format!("{path}.{name}")));
        }
    }
    kept
}

/// For a resource that no earlier file has named. The file wins, except that a disabled agent or site tool stays disabled.
pub fn keep_disabled(path: &str, file: &mut Declaration, stored: &Declaration) -> Vec<Kept> {
    let mut kept = Vec::new();
    if *stored.field("enabled") == false
        && let Some(enabled) = file.fields.get_mut("enabled")
        && *enabled == true
    {
        *enabled = false.into();
        kept.push(kept_change(format!("{path}.enabled")));
    }

    for list in ["tools", "form_tools"] {
        let Some(stored_tools) = stored.field(list).as_array() else {
            continue;
        };
        let Some(file_tools) = file.fields.get_mut(list).and_then(Value::as_array_mut) else {
            continue;
        };
        let disabled_names: Vec<_> = stored_tools
            .iter()
            .filter(|tool| tool["enabled"] == false)
            .map(|tool| &tool["name"])
            .collect();
        for (index, tool) in file_tools.iter_mut().enumerate() {
            if tool["enabled"] == true && disabled_names.contains(&&tool["name"]) {
                tool["enabled"] = false.into();
                kept.push(kept_change(format!("{path}.{list}[{index}].enabled")));
            }
        }
    }
    kept
}

/// A warning for each field in which `merged` overwrites a tighter value that did not come from the `last` file.
pub fn lifted_guard_warnings(
    path: &str,
    merged: &Declaration,
    stored: &Declaration,
    stored_digests: &Baseline,
    last: Option<&Baseline>,
) -> Vec<String> {
    let mut warnings = Vec::new();
    let names: BTreeSet<_> = merged.fields.keys().chain(stored.fields.keys()).collect();
    for name in names {
        let stored_digest = stored_digests.fields.get(name);
        let is_from_last_file = last.is_some_and(|last| last.fields.get(name) == stored_digest);
        let old = stored.field(name);
        let new = merged.field(name);
        if !is_from_last_file && old != new && lifts_guard(name, old, new) {
            warnings.push(format!(
                "{path}.{name}: the file overwrites a tighter setting, and so lifts a guard"
            ));
        }
    }
    warnings
}

/// A kept change that lifts no guard.
fn kept_change(path: String) -> Kept {
    Kept {
        path,
        deleted: false,
        lifts_guard: false,
    }
}
