//! Decides whether a site may offer an agent's tool to the public. A save refuses what it may not, and a site stops
//! offering a tool that has changed so.

use serde_json::{Value, json};

use crate::config::{Budget, GatewayCall, SiteTool, is_built_in};

/// What a site's tool calls.
#[derive(Clone, Copy)]
pub struct ToolTraits {
    pub is_read_only: bool,
    pub needs_account: bool,
    pub has_price: bool,
    pub may_ask: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("the workspace has no such agent")]
    NoAgent,
    #[error("the agent is disabled")]
    Disabled,
    #[error("the agent has no such tool, or its source does not list it now")]
    NoTool,
    #[error(
        "a site calls only the tools of sources, because built-in ones reach the workspace's data and the agent's other tools"
    )]
    BuiltIn,
    #[error(
        "the tool is not read-only, and anyone can call it; if that is meant, add `allow_writes: true`"
    )]
    Write,
    #[error("the tool needs a user's own account, and a visitor has none")]
    NeedsAccount,
    #[error("the agent may ask a person before this tool runs, and a visitor cannot wait for that")]
    NeedsApproval,
    #[error(
        "anyone can call the tool, so the agent needs a `budget` that counts it: `calls_per_day`, or `cents_per_day` if it has a price"
    )]
    NoBudget,
}

impl Refusal {
    /// `traits` is `None` if the agent does not have the tool.
    pub fn of(call: &GatewayCall, traits: Option<ToolTraits>, budget: &Budget) -> Option<Self> {
        if is_built_in(&call.tool) {
            return Some(Self::BuiltIn);
        }
        let Some(traits) = traits else {
            return Some(Self::NoTool);
        };
        let is_counted = budget.limits_calls() || (traits.has_price && !budget.is_unlimited());
        if !traits.is_read_only && !call.allow_writes {
            Some(Self::Write)
        } else if traits.needs_account {
            Some(Self::NeedsAccount)
        } else if traits.may_ask {
            Some(Self::NeedsApproval)
        } else if !is_counted {
            Some(Self::NoBudget)
        } else {
            None
        }
    }
}

/// Makes each object in `schema` that lists its properties refuse any others, unless it says what to do with them. Whoever
/// leaves an argument out of a site's schema means to hide it.
pub fn close_objects(schema: &mut Value) {
    const OPENING_KEYWORDS: [&str; 7] = [
        "additionalProperties",
        "unevaluatedProperties",
        "patternProperties",
        "allOf",
        "anyOf",
        "oneOf",
        "$ref",
    ];
    let Some(keywords) = schema.as_object_mut() else {
        return;
    };
    keywords
        .get_mut("items")
        .into_iter()
        .for_each(close_objects);
    let Some(Value::Object(properties)) = keywords.get_mut("properties") else {
        return;
    };
    properties.values_mut().for_each(close_objects);
    if !OPENING_KEYWORDS
        .iter()
        .any(|keyword| keywords.contains_key(*keyword))
    {
        keywords.insert("additionalProperties".into(), false.into());
    }
}

/// Gives `tool` what it leaves out, from the `definition` of the tool that it calls.
pub fn fill_defaults(tool: &mut SiteTool, definition: &[u8]) {
    let called: Value = serde_json::from_slice(definition).unwrap_or_default();
    // A browser refuses an empty description.
    let texts =
        ["description", "title", "name"].map(|key| called[key].as_str().unwrap_or_default());
    let description = texts.into_iter().find(|text| !text.trim().is_empty());
    tool.description
        .get_or_insert_with(|| description.unwrap_or_default().to_owned());
    let schema = called.get("inputSchema").cloned();
    tool.input_schema
        .get_or_insert(schema.unwrap_or_else(|| json!({"type": "object"})));

    let annotations = &called["annotations"];
    let is_read_only = annotations["readOnlyHint"] == true;
    let hints = &mut tool.hints;
    // Code of the tool's own may change the page, so then only its name can say that it is read-only.
    let follows = !is_read_only || tool.execute_js.is_none();
    if follows && hints.consequential.0 != Some(true) {
        hints.read_only.0.get_or_insert(is_read_only);
    }
    if !is_read_only && annotations["destructiveHint"] == true && hints.read_only.0 != Some(true) {
        hints.consequential.0.get_or_insert(true);
    }
}
