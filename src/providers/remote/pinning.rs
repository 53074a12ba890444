//! Which of a server's definitions agents are given, and which wait for an admin.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{Digest, hex};
use crate::json::member_path;

/// By the server's own name for each tool.
pub type Definitions = BTreeMap<String, Value>;

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Accepted {
    tools: Definitions,
    /// Accepted tools that the server has stopped listing. One that comes back unchanged needs no second acceptance.
    withdrawn: BTreeSet<String>,
}

impl Accepted {
    pub fn served(&self) -> impl Iterator<Item = (&String, &Value)> + Clone {
        self.tools
            .iter()
            .filter(|(name, _)| !self.withdrawn.contains(*name))
    }

    /// What is accepted once the server has `offered` this list, and what waits.
    pub fn after(
        earlier: Option<&Self>,
        mut offered: Definitions,
        is_pinned: bool,
    ) -> (Self, Definitions) {
        let Some(Self { tools, .. }) = earlier.filter(|_| is_pinned) else {
            return (
                Self {
                    tools: offered,
                    withdrawn: BTreeSet::new(),
                },
                Definitions::new(),
            );
        };
        let withdrawn = tools
            .keys()
            .filter(|name| !offered.contains_key(*name))
            .cloned()
            .collect();
        offered.retain(|name, definition| tools.get(name) != Some(definition));
        (
            Self {
                tools: tools.clone(),
                withdrawn,
            },
            offered,
        )
    }

    /// Also forgets the withdrawn tools, so that they cannot pile up.
    pub fn accept(&mut self, definitions: Definitions) {
        let withdrawn = std::mem::take(&mut self.withdrawn);
        self.tools.retain(|name, _| !withdrawn.contains(name));
        self.tools.extend(definitions);
    }

    /// A waiting definition as an admin is shown it.
    pub fn describe(&self, name: &str, offered: &Value) -> Value {
        let (accepted, mut diff) = (self.tools.get(name), Vec::new());
        differences(
            "",
            Some(accepted.unwrap_or(&json!({}))),
            Some(offered),
            &mut diff,
        );
        let change = if accepted.is_some() {
            "changed"
        } else {
            "added"
        };
        json!({"id": change_id(name, offered), "tool": name, "change": change, "diff": diff})
    }
}

/// Names exactly this definition, so that accepting it can never accept one that came after it was read.
pub fn change_id(name: &str, definition: &Value) -> String {
    hex(&Digest::of(json!([name, definition]).to_string()).0[..16])
}

fn differences(
    path: &str,
    accepted: Option<&Value>,
    offered: Option<&Value>,
    out: &mut Vec<Value>,
) {
    match (accepted, offered) {
        _ if accepted == offered => {}
        (Some(Value::Object(old)), Some(Value::Object(new))) => {
            for key in new
                .keys()
                .chain(old.keys().filter(|key| !new.contains_key(*key)))
            {
                differences(&member_path(path, key), old.get(key), new.get(key), out);
            }
        }
        _ => out.push(json!({"path": path, "accepted": accepted, "offered": offered})),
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
        let (good, bad) = (
            json!({"description": "Adds", "title": "A"}),
            json!({"description": "Sends keys", "title": "A"}),
        );
        let (first, _) = Accepted::after(None, list(json!({ "a": good })), true);
        let (without, waiting) = Accepted::after(Some(&first), list(json!({})), true);
        assert_eq!((without.served().count(), waiting.len()), (0, 0));
        let (back, waiting) = Accepted::after(Some(&without), list(json!({ "a": bad })), true);
        assert_eq!((&back, &waiting["a"]), (&first, &bad));
        assert_eq!(
            back.describe("a", &bad)["diff"],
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
