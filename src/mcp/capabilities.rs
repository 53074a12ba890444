//! What a client can do, and what a server offers.

use http::{HeaderMap, HeaderValue};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{ProtocolGeneration, SESSION_HEADER, TASKS_EXTENSION};
use crate::config::random_token;
use crate::json::Json;

pub(super) const APPS_EXTENSION: &str = "io.modelcontextprotocol/ui";
/// A legacy client declares its capabilities only once. toolgate keeps no sessions, so it notes them in the session id that
/// the client sends back, one letter for each. A forged id changes only what the forger is sent.
const LETTERS: [u8; 4] = *b"fusa";
/// For a client that [`gives_up_silently`].
const SILENT_LETTER: char = 'q';
const PYTHON_SDK: &str = "mcp";
const SESSION_PREFIX: &str = "toolgate.";

/// Those of a client.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Capabilities {
    /// Elicitation with a form, and with a URL.
    pub forms: bool,
    pub urls: bool,
    pub sampling: bool,
    pub apps: bool,
}

impl Capabilities {
    pub const ALL: Self = Self {
        forms: true,
        urls: true,
        sampling: true,
        apps: true,
    };

    pub fn read(declared: Option<Json<'_>>) -> Self {
        let get = |key| declared?.get(key);
        let mode = |key| get("elicitation")?.get(key);
        Self {
            forms: get("elicitation").is_some()
                && (mode("form").is_some() || mode("url").is_none()),
            urls: mode("url").is_some(),
            sampling: get("sampling").is_some(),
            apps: get("extensions")
                .is_some_and(|extensions| extensions.get(APPS_EXTENSION).is_some()),
        }
    }

    pub fn of_session(headers: &HeaderMap) -> Self {
        let letters = letters_of(
            headers
                .get(SESSION_HEADER)
                .map_or(&[], HeaderValue::as_bytes),
        );
        let [forms, urls, sampling, apps] = LETTERS.map(|letter| letters.contains(&letter));
        Self {
            forms,
            urls,
            sampling,
            apps,
        }
    }

    /// `client` is the name in its `clientInfo`.
    pub fn new_session_id(self, client: &str) -> Option<HeaderValue> {
        let flags = [self.forms, self.urls, self.sampling, self.apps];
        let letters = LETTERS.into_iter().zip(flags).filter(|(_, is_set)| *is_set);
        let mut letters = String::from_iter(letters.map(|(letter, _)| char::from(letter)));
        letters.extend((client == PYTHON_SDK).then_some(SILENT_LETTER));
        random_token::<16>(&format!("{SESSION_PREFIX}{letters}."))
            .parse()
            .ok()
    }

    pub fn can_be_asked(self) -> bool {
        self.forms || self.urls || self.sampling
    }

    /// `request` has a `method` and `params`.
    pub fn can_answer(self, request: &Value) -> bool {
        match request["method"].as_str() {
            Some("elicitation/create") if request["params"]["mode"] == "url" => self.urls,
            Some("elicitation/create") => self.forms,
            Some("sampling/createMessage") => self.sampling,
            _ => false,
        }
    }

    pub fn to_json(self) -> Map<String, Value> {
        let mut declared = Map::new();
        for (mode, is_set) in [("form", self.forms), ("url", self.urls)] {
            if is_set {
                declared.entry("elicitation").or_insert(json!({}))[mode] = json!({});
            }
        }
        if self.sampling {
            declared.insert("sampling".into(), json!({}));
        }
        if self.apps {
            let apps = json!({APPS_EXTENSION: {"mimeTypes": ["text/html;profile=mcp-app"]}});
            declared.insert("extensions".into(), apps);
        }
        declared
    }
}

fn letters_of(session_id: &[u8]) -> &[u8] {
    let rest = session_id
        .strip_prefix(SESSION_PREFIX.as_bytes())
        .unwrap_or_default();
    rest.split(|byte| *byte == b'.').next().unwrap_or_default()
}

/// At its timeout, the legacy Python SDK neither hangs up nor cancels. The OpenAI Agents SDK runs it with one of five seconds.
pub fn gives_up_silently(session_id: &[u8]) -> bool {
    letters_of(session_id).contains(&(SILENT_LETTER as u8))
}

/// What a server offers besides tools.
#[derive(Debug, Default, Clone, Copy)]
pub struct Offers {
    pub prompts: bool,
    pub resources: bool,
    pub subscriptions: bool,
    pub completions: bool,
    pub logs: bool,
    pub apps: bool,
    pub tasks: bool,
    /// It says when one of its lists changes.
    pub announces_changes: bool,
}

impl Offers {
    pub fn read(declared: &Value) -> Self {
        Self {
            prompts: declared["prompts"].is_object(),
            resources: declared["resources"].is_object(),
            subscriptions: declared["resources"]["subscribe"] == true,
            completions: declared["completions"].is_object(),
            logs: declared["logging"].is_object(),
            apps: declared["extensions"][APPS_EXTENSION].is_object(),
            tasks: declared["extensions"][TASKS_EXTENSION].is_object(),
            announces_changes: ["tools", "prompts", "resources"]
                .iter()
                .any(|list| declared[list]["listChanged"] == true),
        }
    }

    pub(super) fn to_json(self, generation: ProtocolGeneration) -> Value {
        let optional = [
            (self.prompts, "prompts", json!({"listChanged": true})),
            (
                self.resources,
                "resources",
                json!({"listChanged": true, "subscribe": self.subscriptions}),
            ),
            (self.completions, "completions", json!({})),
            (self.logs, "logging", json!({})),
            (self.apps, "extensions", json!({APPS_EXTENSION: {}})),
        ];
        let offered = optional.into_iter().filter(|(is_offered, ..)| *is_offered);
        let tools = ("tools", json!({"listChanged": true}));
        let mut declared: Value = [tools]
            .into_iter()
            .chain(offered.map(|(_, key, value)| (key, value)))
            .collect();
        match generation {
            _ if !self.tasks => {}
            ProtocolGeneration::Modern => declared["extensions"][TASKS_EXTENSION] = json!({}),
            ProtocolGeneration::Legacy => {
                declared["tasks"] = json!({"cancel": {}, "requests": {"tools": {"call": {}}}})
            }
        }
        declared
    }
}
