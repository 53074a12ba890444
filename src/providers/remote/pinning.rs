//! Pinning: which of a server's definitions are served to agents, and which wait for an admin to accept them.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{Digest, hex};
use crate::json::member_path;
use crate::mcp::ListKind;

/// A tool's key is the server's name for it. Any other key starts with its kind's [`label`].
pub type Definitions = BTreeMap<String, Value>;

pub fn label(kind: ListKind) -> &'static str {
    match kind {
        ListKind::Prompts => "(prompt) ",
        ListKind::Resources => "(resource) ",
        ListKind::Templates => "(template) ",
    }
}

pub fn is_tool(key: &str) -> bool {
    !ListKind::ALL
        .iter()
        .any(|kind| key.starts_with(label(*kind)))
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Accepted {
    tools: Definitions,
    /// Accepted tools that the server has stopped listing. One that comes back unchanged needs no second acceptance.
    withdrawn: BTreeSet<String>,
    /// Whether the server has been asked for more than its tools. Like its first tools, the first of those are accepted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_content: bool,
    /// Whether the server may make a task of any call. No agent reads that, so it needs no acceptance.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_tasks: bool,
}

impl Accepted {
    pub fn served(&self) -> impl Iterator<Item = (&String, &Value)> + Clone {
        self.tools
            .iter()
            .filter(|(name, _)| !self.withdrawn.contains(*name))
    }

    pub fn served_tools(&self) -> impl Iterator<Item = (&String, &Value)> + Clone {
        self.served().filter(|(key, _)| is_tool(key))
    }

    /// By the server's own name or URI.
    pub fn served_of(&self, kind: ListKind) -> impl Iterator<Item = (&str, &Value)> {
        self.served()
            .filter_map(move |(key, definition)| Some((key.strip_prefix(label(kind))?, definition)))
    }

    /// Returns the accepted definitions after the server has `offered` a new list, and the definitions that are pending.
    pub fn after(
        previous: Option<&Self>,
        mut offered: Definitions,
        is_pinned: bool,
    ) -> (Self, Definitions) {
        let Some(Self {
            tools, has_content, ..
        }) = previous.filter(|_| is_pinned)
        else {
            // The first list of a server is accepted whole, and so is every list of a server that is not pinned.
            let accepted = Self {
                tools: offered,
                withdrawn: BTreeSet::new(),
                has_content: true,
                has_tasks: false,
            };
            return (accepted, Definitions::new());
        };
        let withdrawn = tools
            .keys()
            .filter(|name| !offered.contains_key(*name))
            .cloned()
            .collect();
        let mut accepted = Self {
            tools: tools.clone(),
            withdrawn,
            has_content: true,
            has_tasks: false,
        };
        if !has_content {
            accepted
                .tools
                .extend(offered.extract_if(.., |key, _| !is_tool(key)));
        }
        offered.retain(|name, definition| tools.get(name) != Some(definition));
        (accepted, offered)
    }

    /// Also forgets the withdrawn tools, so that they cannot pile up.
    pub fn accept(&mut self, definitions: Definitions) {
        let withdrawn = std::mem::take(&mut self.withdrawn);
        self.tools.retain(|name, _| !withdrawn.contains(name));
        self.tools.extend(definitions);
    }

    /// Describes a pending definition for an admin, with its differences from the accepted one.
    pub fn describe(&self, name: &str, offered: &Value) -> PendingChange {
        let accepted = self.tools.get(name);
        let empty = json!({});
        let mut diff = Vec::new();
        collect_differences("", accepted.or(Some(&empty)), Some(offered), &mut diff);
        let change = if accepted.is_some() {
            "changed"
        } else {
            "added"
        };
        PendingChange {
            id: change_id(name, offered),
            tool: name.to_owned(),
            change,
            diff,
        }
    }
}

/// A tool's definition that waits to be accepted.
#[derive(Serialize, JsonSchema)]
pub struct PendingChange {
    id: String,
    pub tool: String,
    #[schemars(extend("enum" = ["added", "changed"]))]
    change: &'static str,
    diff: Vec<Difference>,
}

#[derive(Serialize, JsonSchema)]
struct Difference {
    path: String,
    accepted: Option<Value>,
    offered: Option<Value>,
}

/// Identifies exactly this definition, so that an admin cannot accept a later one that they have not seen.
pub fn change_id(name: &str, definition: &Value) -> String {
    let digest = Digest::of(json!([name, definition]).to_string());
    hex(&digest.0[..16])
}

fn collect_differences(
    path: &str,
    accepted: Option<&Value>,
    offered: Option<&Value>,
    out: &mut Vec<Difference>,
) {
    if accepted == offered {
        return;
    }
    let (Some(Value::Object(old)), Some(Value::Object(new))) = (accepted, offered) else {
        out.push(Difference {
            path: path.to_owned(),
            accepted: accepted.cloned(),
            offered: offered.cloned(),
        });
        return;
    };
    let removed_keys = old.keys().filter(|key| !new.contains_key(*key));
    for key in new.keys().chain(removed_keys) {
        collect_differences(&member_path(path, key), old.get(key), new.get(key), out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(tools: Value) -> Definitions {
        serde_json::from_value(tools).unwrap()
    }

    #[test]
    fn dropping_a_tool_and_bringing_it_back_changed_does_not_get_past_the_pin() {
        let good = json!({"description": "Adds", "title": "A"});
        let bad = json!({"description": "Sends keys", "title": "A"});
        let (first, _) = Accepted::after(None, list(json!({ "a": good })), true);
        let (without, pending) = Accepted::after(Some(&first), list(json!({})), true);
        assert_eq!(without.served().count(), 0);
        assert_eq!(pending.len(), 0);
        let (back, pending) = Accepted::after(Some(&without), list(json!({ "a": bad })), true);
        assert_eq!(back, first);
        assert_eq!(pending["a"], bad);
        assert_eq!(
            json!(back.describe("a", &bad))["diff"],
            json!([{"path": "description", "accepted": "Adds", "offered": "Sends keys"}])
        );
    }

    #[test]
    fn the_order_of_keys_is_no_change() {
        let (first, _) = Accepted::after(None, list(json!({"a": {"x": 1, "y": 2}})), true);
        assert_eq!(
            Accepted::after(Some(&first), list(json!({"a": {"y": 2, "x": 1}})), true),
            (first, Definitions::new())
        );
    }
}
