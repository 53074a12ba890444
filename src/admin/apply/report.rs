//! What an apply changed, or would change.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::admin::data_counts::DataCounts;
use crate::config::Agent;
use crate::store::resources::{Collection, Resource};

#[derive(Default, Serialize, JsonSchema)]
#[schemars(rename = "ApplyReport")]
pub struct Report {
    pub dry_run: bool,
    pub changes: Vec<Change>,
    /// Where what is stored differs from the file, because a person has changed it.
    pub kept: Vec<Kept>,
    /// In the dry run of a file, each key that would change, by the path of its resource.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<String, Vec<FieldChange>>,
    /// In the dry run of a file, the agents whose tools would change.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub agent_tools: Vec<AgentToolChanges>,
    pub keys: Vec<MintedKey>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<MintedSecret>,
    pub warnings: Vec<String>,
    /// The path and id of every agent of the config, in its order.
    #[serde(skip)]
    pub(super) agents: Vec<(String, Uuid)>,
    /// The path and id of each MCP server whose tools are fetched after the commit.
    #[serde(skip)]
    pub(super) servers_to_fetch: Vec<(String, Uuid)>,
    #[serde(skip)]
    pub(super) pruned: Vec<Pruned>,
}

/// A pruned resource of a kind that has data.
pub(super) struct Pruned {
    /// Its index in [`Report::changes`].
    pub change_index: usize,
    pub collection: Collection,
    pub id: Uuid,
}

impl Report {
    pub fn of_dry_run() -> Self {
        Self {
            dry_run: true,
            ..Self::default()
        }
    }

    /// Adds the changes that came from fetching the tools of the saved MCP server at `path`.
    pub(super) fn add_fetched(&mut self, path: String, fetched: ToolChanges) {
        let change = self.changes.iter_mut().find(|change| change.path == path);
        if let Some(tools) = change.and_then(|change| change.tools.as_mut()) {
            tools.added.extend(fetched.added);
            tools.changed.extend(fetched.changed);
            tools.removed.extend(fetched.removed);
        } else if fetched.names().next().is_some() {
            self.changes
                .push(Change::new("update", path, Some(fetched)));
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Change {
    #[schemars(extend("enum" = ["create", "update", "delete"]))]
    pub action: &'static str,
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tools: Option<ToolChanges>,
    /// In a dry run, the data that would be deleted with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<DataCounts>,
    /// The source is connected by OAuth, and must be connected again after this change.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub voids_grant: bool,
}

impl Change {
    pub fn new(action: &'static str, path: String, tools: Option<ToolChanges>) -> Self {
        Self {
            action,
            path,
            tools,
            data: None,
            voids_grant: false,
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct FieldChange {
    /// In its resource, such as `budget.cents_per_day`.
    pub key: String,
    /// Null if it is not set. A secret that is set is `(secret)`, and a spec that is no URL is its digest.
    pub before: Value,
    pub after: Value,
    /// It lets agents do or spend more.
    pub lifts_guard: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct AgentToolChanges {
    /// Its path.
    pub agent: String,
    pub gains: Vec<String>,
    pub loses: Vec<String>,
}

/// A person's change that was kept although the file says otherwise.
#[derive(Serialize, JsonSchema, Deserialize)]
pub struct Kept {
    pub path: String,
    /// The person deleted the resource.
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

/// A new agent's first key.
#[derive(Serialize, JsonSchema)]
pub struct MintedKey {
    pub path: String,
    pub workspace: String,
    pub agent: String,
    pub id: Uuid,
    pub key: String,
    pub mcp_url: String,
}

/// A webhook endpoint's signing secret, minted because its config gave none.
#[derive(Serialize, JsonSchema)]
pub struct MintedSecret {
    pub path: String,
    pub secret: String,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct ToolChanges {
    pub(super) added: Vec<String>,
    changed: Vec<String>,
    pub(super) removed: Vec<String>,
    /// The new name of each removed tool that is among the added ones.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) renamed: BTreeMap<String, String>,
    pub(super) lost_by: Vec<Loss>,
    /// Agents' configs have been changed to follow `renamed`.
    #[serde(skip)]
    pub(super) are_agents_updated: bool,
    /// Names that are gone or now have another origin, each with the origin that it had.
    #[serde(skip)]
    pub(super) old_names: Vec<NameBinding>,
    /// Names that are new or now have another origin, each with the origin that it has.
    #[serde(skip)]
    pub(super) new_names: Vec<NameBinding>,
}

/// A tool's name and its origin, which is what the tool calls upstream.
pub(super) struct NameBinding {
    pub name: String,
    pub origin: String,
}

impl NameBinding {
    fn new(name: &str, origin: &str) -> Self {
        Self {
            name: name.to_owned(),
            origin: origin.to_owned(),
        }
    }
}

/// The removed tools that one agent selects.
#[derive(Serialize, JsonSchema)]
pub struct Loss {
    pub agent: String,
    pub tools: Vec<String>,
}

/// A tool's name, its origin, and its definition in `tools/list`.
type ListedTool<'a> = (&'a str, &'a str, &'a [u8]);

impl ToolChanges {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.added.iter().chain(&self.changed).chain(&self.removed)
    }

    /// Fills in which of `agents`, each with its path, lose which tools.
    pub fn find_losses(&mut self, agents: Vec<(String, Resource)>) {
        for (path, row) in agents {
            let Ok(agent) = row.body::<Agent>() else {
                continue;
            };
            let is_lost = |name: &&String| {
                let has_successor = self
                    .renamed
                    .get(*name)
                    .is_some_and(|new| self.are_agents_updated || agent.selects(new));
                agent.selects(name) && !has_successor
            };
            let tools: Vec<_> = self.removed.iter().filter(is_lost).cloned().collect();
            if !tools.is_empty() {
                self.lost_by.push(Loss { agent: path, tools });
            }
        }
    }

    pub fn between<'a>(
        old: impl Iterator<Item = ListedTool<'a>>,
        new: impl Iterator<Item = ListedTool<'a>>,
    ) -> Self {
        let mut unmatched: HashMap<_, _> = old
            .map(|(name, origin, definition)| (name, (origin, definition)))
            .collect();
        let mut changes = Self::default();
        for (name, origin, definition) in new {
            let previous = unmatched.remove(name);
            let Some((old_origin, old_definition)) = previous else {
                changes.added.push(name.to_owned());
                changes.new_names.push(NameBinding::new(name, origin));
                continue;
            };
            if old_origin != origin {
                changes.old_names.push(NameBinding::new(name, old_origin));
                changes.new_names.push(NameBinding::new(name, origin));
            }
            if old_origin != origin || old_definition != definition {
                changes.changed.push(name.to_owned());
            }
        }
        let new_names = changes.new_names.iter();
        let by_origin: HashMap<_, _> = new_names
            .map(|new| (new.origin.as_str(), &new.name))
            .collect();
        for (name, (origin, _)) in unmatched {
            if let Some(new_name) = by_origin.get(origin) {
                changes.renamed.insert(name.to_owned(), (*new_name).clone());
            }
            changes.removed.push(name.to_owned());
            changes.old_names.push(NameBinding::new(name, origin));
        }
        changes.removed.sort();
        changes
    }
}
