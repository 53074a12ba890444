//! A website's WebMCP tools and form tools. `sites::check` validates their content.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};
use url::Url;

use super::schema::config_object;
use super::{Decode, RateLimit, Reader, Slug, default_true};

/// Enough for a million open tabs at the default interval, or a few thousand page views a second.
const DEFAULT_PER_SECOND: u32 = 5_000;
const DEFAULT_VISITOR_PER_SECOND: u32 = 1;
const DEFAULT_VISITOR_BURST: u32 = 20;
const DEFAULT_POLL_INTERVAL: u32 = 300;
const MAX_POLL_INTERVAL: u32 = 86_400;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = config_object, extend("type" = ["object", "null"]))]
pub struct Site {
    /// The seconds between two polls of an open page.
    #[schemars(range(min = 1, max = MAX_POLL_INTERVAL), default, extend("default" = DEFAULT_POLL_INTERVAL))]
    pub poll_interval: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate_limit: Option<RateLimit>,
    /// The origins of its pages, such as `https://shop.example`. Only they may make its tools' `calls`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("examples" = [["https://shop.example"]]))]
    pub origins: Vec<String>,
    /// For the `calls` from one address. By default one a second, with a burst of 20.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub visitor_rate_limit: Option<RateLimit>,
    /// Counts the use of its tools.
    #[serde(default = "default_true", skip_serializing_if = "is_true")]
    pub analytics: bool,
    #[serde(default)]
    pub tools: Vec<SiteTool>,
    #[serde(default)]
    pub form_tools: Vec<FormTool>,
}

impl Site {
    /// The limit that applies to a site with this `rate_limit`.
    pub fn rate(rate_limit: Option<RateLimit>) -> RateLimit {
        rate_limit.unwrap_or_else(|| RateLimit::of(DEFAULT_PER_SECOND))
    }

    pub fn visitor_rate(&self) -> RateLimit {
        let default =
            || RateLimit::of(DEFAULT_VISITOR_PER_SECOND).with_burst(DEFAULT_VISITOR_BURST);
        self.visitor_rate_limit.clone().unwrap_or_else(default)
    }

    /// The tools that have `calls`, each with its index.
    pub fn gateway_calls(&self) -> impl Iterator<Item = (usize, &SiteTool, &GatewayCall)> {
        let tools = self.tools.iter().enumerate();
        tools.filter_map(|(index, tool)| Some((index, tool, tool.calls.as_ref()?)))
    }
}

fn is_true(value: &bool) -> bool {
    *value
}

/// As a browser spells it in `Origin`.
struct Origin(String);

impl Decode for Origin {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        let url = value.as_str().and_then(|text| Url::parse(text.trim()).ok());
        let origin = url.and_then(|url| {
            let origin = url.origin().ascii_serialization();
            let is_bare = url.as_str().strip_suffix('/') == Some(&origin);
            (is_bare && origin.starts_with("http") && !origin.contains('*')).then_some(Self(origin))
        });
        origin.or_else(|| {
            reader.expected(
                "an origin such as https://shop.example, with no path and no *",
                value,
            )
        })
    }
}

impl Decode for Site {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            let origins: Vec<Origin> = fields.or_default("origins");
            Some(Self {
                origins: origins.into_iter().map(|origin| origin.0).collect(),
                visitor_rate_limit: fields.optional("visitor_rate_limit"),
                analytics: fields.never_empty("analytics").unwrap_or(true),
                poll_interval: fields
                    .integer("poll_interval", 1..=MAX_POLL_INTERVAL)
                    .unwrap_or(DEFAULT_POLL_INTERVAL),
                rate_limit: fields.optional("rate_limit"),
                tools: fields.or_default("tools"),
                form_tools: fields.or_default("form_tools"),
            })
        })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = config_object)]
pub struct SiteTool {
    pub name: String,
    /// Required without `calls`. By default that of the tool which it calls.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// The pages that have it, such as `/products/**`. By default all do.
    #[schemars(default)]
    pub path: String,
    /// By default that of the tool which it calls, or else no arguments.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<serde_json::Map<String, Value>>")]
    pub input_schema: Option<Value>,
    /// The body of an async function of `args`. Required without `calls`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub execute_js: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub calls: Option<GatewayCall>,
    /// Other origins whose frames can see the tool. This does not restrict agents.
    #[schemars(default)]
    pub exposed_to: Vec<String>,
    #[schemars(default)]
    pub hints: Hints,
    #[schemars(default = "default_true")]
    pub enabled: bool,
}

impl Decode for SiteTool {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            let name = fields.required("name");
            let has_calls = fields.has("calls");
            let calls = fields.optional("calls");
            let mut required_without_calls = |key| match has_calls {
                true => fields.optional(key),
                false => fields.required(key),
            };
            let description = required_without_calls("description");
            let execute_js = required_without_calls("execute_js");
            let path = fields.or_default("path");
            let no_arguments = || (!has_calls).then(|| json!({"type": "object", "properties": {}}));
            let input_schema = fields.optional("input_schema").or_else(no_arguments);
            let exposed_to = fields.or_default("exposed_to");
            let hints = fields.or_default("hints");
            let enabled = fields.never_empty("enabled").unwrap_or(true);
            if calls.is_none() && (description.is_none() || execute_js.is_none()) {
                return None;
            }
            Some(Self {
                name: name?,
                description,
                path,
                input_schema,
                execute_js,
                calls,
                exposed_to,
                hints,
                enabled,
            })
        })
    }
}

/// The tool of an agent that a site's tool calls. Any visitor can make that call.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = config_object)]
pub struct GatewayCall {
    pub agent: Slug,
    pub tool: String,
    /// Required for a tool that is not read-only.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_writes: bool,
}

impl Decode for GatewayCall {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            let agent = fields.required("agent");
            let tool = fields.required("tool");
            let allow_writes = fields.or_default("allow_writes");
            Some(Self {
                agent: agent?,
                tool: tool?,
                allow_writes,
            })
        })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = config_object)]
pub struct FormTool {
    pub name: String,
    pub description: String,
    /// A CSS selector of the form.
    pub selector: String,
    /// Submits the form with no click by the visitor.
    #[schemars(default)]
    pub autosubmit: bool,
    /// Offers the form even if it asks for a password or a card.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_sensitive: bool,
    /// The pages that have it, such as `/products/**`. By default all do.
    #[schemars(default)]
    pub path: String,
    #[schemars(default = "default_true")]
    pub enabled: bool,
}

impl Decode for FormTool {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            let name = fields.required("name");
            let description = fields.required("description");
            let selector = fields.required("selector");
            let autosubmit = fields.or_default("autosubmit");
            let path = fields.or_default("path");
            let enabled = fields.never_empty("enabled").unwrap_or(true);
            let allow_sensitive = fields.or_default("allow_sensitive");
            Some(Self {
                name: name?,
                description: description?,
                selector: selector?,
                autosubmit,
                allow_sensitive,
                path,
                enabled,
            })
        })
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = config_object)]
pub struct Hints {
    pub read_only: Hint,
    pub consequential: Hint,
    pub untrusted_content: Hint,
}

impl Decode for Hints {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            Some(Self {
                read_only: fields.or_default("read_only"),
                consequential: fields.or_default("consequential"),
                untrusted_content: fields.or_default("untrusted_content"),
            })
        })
    }
}

/// `true`, `false`, or `auto` (`None`), which is inferred from the tool's name, or from the tool that it calls.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "Value")]
pub struct Hint(pub Option<bool>);

impl From<Value> for Hint {
    fn from(value: Value) -> Self {
        Self(value.as_bool())
    }
}

impl Serialize for Hint {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Some(set) => serializer.serialize_bool(set),
            None => serializer.serialize_str("auto"),
        }
    }
}

impl JsonSchema for Hint {
    fn schema_name() -> Cow<'static, str> {
        "Hint".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"enum": ["auto", true, false], "description": "With `auto` it is inferred from the tool's name."})
    }
}

impl Decode for Hint {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        if value
            .as_str()
            .is_some_and(|text| text.eq_ignore_ascii_case("auto"))
        {
            return Some(Self(None));
        }
        match Reader::read::<bool>(value, "") {
            (Some(hint), _) => Some(Self(Some(hint))),
            (None, _) => reader.expected("auto, true or false", value),
        }
    }
}
