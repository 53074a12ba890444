//! The keys of a resource that an apply would change, for a reviewer to read.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::compare::lifts_guard;
use super::declaration::Declaration;
use crate::admin::apply::report::FieldChange;
use crate::config::{Agent, Reader, WorkspaceSettings};
use crate::store::resources::Kind;

const SECRET: &str = "(secret)";

pub fn of_update(stored: &Declaration, new: &Declaration) -> Vec<FieldChange> {
    let before = stored.digests();
    let after = new.digests();
    let mut changes = Vec::new();
    for key in BTreeSet::from_iter(before.fields.keys().chain(after.fields.keys())) {
        if before.fields.get(key) != after.fields.get(key) {
            changes.push(FieldChange {
                key: key.clone(),
                before: stored.field(key).clone(),
                after: new.field(key).clone(),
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
