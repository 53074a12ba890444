//! What an apply changed, or would change.

use std::collections::HashMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::store::resources::Collection;

#[derive(Default, Serialize)]
pub struct Report {
    pub dry_run: bool,
    pub changes: Vec<Change>,
    /// Where what is stored differs from the file, because a person has changed it.
    pub kept: Vec<Kept>,
    pub keys: Vec<MintedKey>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<MintedSecret>,
    pub warnings: Vec<String>,
    /// The path and id of every agent of the config, in its order.
    #[serde(skip)]
    pub(super) agents: Vec<(String, Uuid)>,
    /// The same for the remote servers whose tools are to be fetched.
    #[serde(skip)]
    pub(super) servers: Vec<(String, Uuid)>,
    /// What is pruned and holds data, each after its place in `changes`.
    #[serde(skip)]
    pub(super) pruned: Vec<(usize, Collection, Uuid)>,
}

impl Report {
    pub fn to_json(&self) -> Value {
        json!(self)
    }

    /// Adds what fetching a saved server's tools changed.
    pub(super) fn add_fetched(&mut self, path: String, fetched: ToolChanges) {
        match self
            .changes
            .iter_mut()
            .find(|change| change.path == path)
            .and_then(|change| change.tools.as_mut())
        {
            Some(tools) => {
                tools.added.extend(fetched.added);
                tools.changed.extend(fetched.changed);
                tools.removed.extend(fetched.removed);
            }
            None if fetched.names().next().is_none() => {}
            None => self
                .changes
                .push(Change::new("update", path, Some(fetched))),
        }
    }
}

#[derive(Serialize)]
pub struct Change {
    /// `create`, `update` or `delete`.
    pub action: &'static str,
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tools: Option<ToolChanges>,
    /// In a dry run, the data that would be deleted with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<Value>,
}

impl Change {
    pub(super) fn new(action: &'static str, path: String, tools: Option<ToolChanges>) -> Self {
        Self {
            action,
            path,
            tools,
            data: None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Kept {
    pub path: String,
    /// The change is that the resource was deleted.
    pub deleted: bool,
    pub lifts_guard: bool,
}

impl fmt::Display for Kept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let change = if self.deleted { "deleted" } else { "changed" };
        let warning = if self.lifts_guard {
            "; this lifts a guard"
        } else {
            ""
        };
        write!(f, "kept {} ({change} outside the file{warning})", self.path)
    }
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

/// A webhook endpoint's signing secret, where its config gave none.
#[derive(Serialize)]
pub struct MintedSecret {
    pub path: String,
    pub secret: String,
}

#[derive(Default, Serialize)]
pub struct ToolChanges {
    added: Vec<String>,
    changed: Vec<String>,
    pub(super) removed: Vec<String>,
    pub(super) lost_by: Vec<Loss>,
    /// Names that no longer stand for what they did, each with what that was.
    #[serde(skip)]
    pub(super) departed: Vec<(String, String)>,
    /// Names that stand for something new, each with what that is.
    #[serde(skip)]
    pub(super) arrived: Vec<(String, String)>,
}

#[derive(Serialize)]
pub struct Loss {
    pub agent: String,
    pub tools: Vec<String>,
}

/// A tool's name, what it stands for upstream, and its entry in `tools/list`.
type Listed<'a> = (&'a str, &'a str, &'a [u8]);

impl ToolChanges {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.added.iter().chain(&self.changed).chain(&self.removed)
    }

    pub fn between<'a>(
        old: impl Iterator<Item = Listed<'a>>,
        new: impl Iterator<Item = Listed<'a>>,
    ) -> Self {
        let mut before: HashMap<_, _> = old.map(|tool| (tool.0, tool)).collect();
        let mut changes = Self::default();
        for now @ (name, origin, _) in new {
            let then = before.remove(name);
            if then.is_none_or(|then| then.1 != origin) {
                changes.arrived.push((name.to_owned(), origin.to_owned()));
                changes
                    .departed
                    .extend(then.map(|then| (name.to_owned(), then.1.to_owned())));
            }
            match then {
                None => changes.added.push(name.to_owned()),
                Some(then) if then != now => changes.changed.push(name.to_owned()),
                Some(_) => {}
            }
        }
        changes.departed.extend(
            before
                .values()
                .map(|(name, origin, _)| ((*name).to_owned(), (*origin).to_owned())),
        );
        changes.removed = before.into_keys().map(str::to_owned).collect();
        changes.removed.sort();
        changes
    }
}
