//! What an apply changed, or would change.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::openapi::Catalog;

#[derive(Default, Serialize)]
pub struct Report {
    pub dry_run: bool,
    pub changes: Vec<Change>,
    pub keys: Vec<MintedKey>,
    pub warnings: Vec<String>,
    /// The path and id of every agent of the config, in its order.
    #[serde(skip)]
    pub(super) agents: Vec<(String, Uuid)>,
}

impl Report {
    pub fn to_json(&self) -> Value {
        json!(self)
    }
}

#[derive(Serialize)]
pub struct Change {
    /// `create`, `update` or `delete`.
    pub action: &'static str,
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tools: Option<ToolChanges>,
}

#[derive(Serialize)]
pub struct MintedKey {
    pub path: String,
    pub workspace: String,
    pub agent: String,
    pub id: Uuid,
    pub key: String,
    pub mcp_url: String,
}

#[derive(Default, Serialize)]
pub struct ToolChanges {
    added: Vec<String>,
    changed: Vec<String>,
    pub(super) removed: Vec<String>,
    pub(super) lost_by: Vec<Loss>,
}

#[derive(Serialize)]
pub struct Loss {
    pub agent: String,
    pub tools: Vec<String>,
}

impl ToolChanges {
    pub fn between(old: Option<&Catalog>, new: Option<&Catalog>) -> Self {
        fn entries(catalog: Option<&Catalog>) -> Vec<(&str, (&str, &[u8]))> {
            let operations =
                catalog.into_iter().flat_map(|catalog| catalog.operations.iter().map(move |op| (catalog, op)));
            operations.map(|(catalog, op)| (&*op.name, (op.route.as_str(), catalog.definition(op)))).collect()
        }
        let mut before: HashMap<_, _> = entries(old).into_iter().collect();
        let mut changes = Self::default();
        for (name, now) in entries(new) {
            match before.remove(name) {
                None => changes.added.push(name.to_owned()),
                Some(then) if then != now => changes.changed.push(name.to_owned()),
                Some(_) => {}
            }
        }
        changes.removed = before.into_keys().map(str::to_owned).collect();
        changes.removed.sort();
        changes
    }
}
