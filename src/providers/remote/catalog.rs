//! A server's accepted definitions as tools: named, repaired and shaped by its overrides. No I/O.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use serde_json::{Map, Value, json};

use super::{Accepted, StoredServer};
use crate::config::{Override, is_reserved};
use crate::json::{self, is_near_miss, truncate};
use crate::mcp::{HeaderParam, mirrored_name};
use crate::openapi::{
    ArgumentValidator, AssignedName, MAX_NAME_LEN, Misfit, SchemaNormalizer, Skipped, Unnamed,
    assign_names, sound_output,
};

#[derive(Default)]
pub struct Catalog {
    pub(super) definitions: Bytes,
    pub(super) entries: Vec<Entry>,
    pub skipped: Vec<Skipped>,
    pub misfits: Vec<Misfit>,
    pub pins: Vec<AssignedName>,
}

pub(super) struct Entry {
    pub name: Arc<str>,
    pub definition: Range<usize>,
    pub listed_header_params: Vec<HeaderParam>,
    pub settings: Override,
    pub argument_validator: ArgumentValidator,
    pub plan: Plan,
}

/// How a call becomes the server's own.
pub(super) struct Plan {
    pub name: String,
    pub name_header: (HeaderName, HeaderValue),
    /// Each argument that is listed under another name, and its own.
    pub renamed: Vec<(String, String)>,
    pub fixed: Vec<(String, Value)>,
    pub header_params: Vec<HeaderParam>,
}

impl Catalog {
    /// A tool that cannot be served is skipped, whether the fault is the server's or its override's: either can change
    /// with no edit of the config.
    pub fn compile(stored: &StoredServer, accepted: &Accepted) -> Self {
        let (prefix, overrides) = (stored.prefix(), &stored.config.source.overrides);
        let unnamed = accepted.served().map(|(own, _)| {
            let renamed = overrides
                .get(own)
                .and_then(|settings| settings.name.as_ref());
            Unnamed {
                route: own,
                id: Some(own),
                renamed: renamed.map(|name| format!("{prefix}{name}")),
            }
        });
        let unnamed: Vec<_> = unnamed.collect();
        let mut catalog = Self {
            pins: assign_names(&prefix, &unnamed, &stored.state.names),
            ..Self::default()
        };

        // A name that an override asks for never displaces a tool's own.
        let own_names = unnamed
            .iter()
            .zip(&catalog.pins)
            .filter(|(tool, _)| tool.renamed.is_none());
        let mut taken: HashSet<&str> = own_names.map(|(_, pin)| pin.name.as_str()).collect();
        // An override that was written while the server was down has not been checked against its names.
        let is_guard =
            |settings: &Override| !settings.arguments.is_empty() || !settings.select.is_empty();
        let was_a_tool = |key: &str| catalog.pins.iter().any(|pin| pin.route == key);
        let unchecked: Vec<_> = overrides
            .iter()
            .filter(|(key, settings)| is_guard(settings) && !was_a_tool(key))
            .map(|(key, _)| key)
            .take(100)
            .collect();
        let (mut normalizer, mut definitions) = (SchemaNormalizer::default(), Vec::new());
        for (((own, offered), tool), pin) in accepted.served().zip(&unnamed).zip(&catalog.pins) {
            let name = tool.renamed.as_deref().unwrap_or(&pin.name);
            let settings = overrides.get(own).cloned().unwrap_or_default();
            let entry = match () {
                () if !overrides.contains_key(own)
                    && let Some(key) = unchecked.iter().find(|key| is_near_miss(key, own)) =>
                {
                    Err(format!(
                        "the override `{}` names no tool, and seems meant for this one; correct its key",
                        truncate(key, 200)
                    ))
                }
                () if is_reserved(name) => Err(format!(
                    "`{name}` is reserved; give it a `name` in `overrides`"
                )),
                () if name.len() > MAX_NAME_LEN => Err(format!(
                    "its override makes a name of over {MAX_NAME_LEN} characters"
                )),
                () if tool.renamed.is_some() && !taken.insert(name) => {
                    Err(format!("`{name}` is another tool's name"))
                }
                () => Entry::compile(
                    name,
                    own,
                    offered,
                    settings,
                    stored.config.repair_schemas,
                    &mut normalizer,
                    &mut definitions,
                ),
            };
            match entry {
                Ok(entry) => catalog.entries.push(entry),
                Err(reason) => catalog.skipped.push(Skipped {
                    operation: own.clone(),
                    reason,
                }),
            }
        }
        let own_names = || unnamed.iter().map(|tool| tool.route);
        let idle = overrides
            .keys()
            .filter(|key| !own_names().any(|own| own == *key));
        catalog.misfits = Misfit::of_idle(idle, "tool", own_names());
        Self {
            definitions: definitions.into(),
            ..catalog
        }
    }

    /// Each tool's name, the server's own name for it, and its entry in `tools/list`.
    pub fn listing(&self) -> impl Iterator<Item = (&str, &str, &[u8])> {
        self.entries.iter().map(|entry| {
            (
                &*entry.name,
                &*entry.plan.name,
                &self.definitions[entry.definition.clone()],
            )
        })
    }
}

impl Entry {
    fn compile(
        name: &str,
        own: &str,
        offered: &Value,
        settings: Override,
        repairs: bool,
        normalizer: &mut SchemaNormalizer,
        definitions: &mut Vec<u8>,
    ) -> Result<Self, String> {
        if offered["execution"]["taskSupport"] == "required" {
            return Err("it runs only as a task, which toolgate does not offer".into());
        }
        let header_params = HeaderParam::declared(&offered["inputSchema"])?;
        let hidden: Vec<_> = settings.arguments.keys().map(String::as_str).collect();
        // Calls are checked against the repaired schema even when the server's own is listed: its cost has a bound.
        let input = normalizer.input(&offered["inputSchema"], &hidden, repairs)?;
        let (input_schema, output_schema) =
            match repairs || !hidden.is_empty() || !offered["inputSchema"].is_object() {
                true => (
                    serde_json::from_slice(&input.schema).unwrap_or_default(),
                    sound_output(&offered["outputSchema"]),
                ),
                false => (
                    offered["inputSchema"].clone(),
                    offered.get("outputSchema").cloned(),
                ),
            };
        let listed_header_params = HeaderParam::declared(&input_schema)?;

        let text = |key: &str| offered.get(key).filter(|text| text.is_string()).cloned();
        let members = [
            ("name", Some(name.into())),
            ("title", text("title")),
            (
                "description",
                settings
                    .description
                    .as_deref()
                    .map(Value::from)
                    .or_else(|| text("description")),
            ),
            ("inputSchema", Some(input_schema)),
            // What `select` leaves of a result no longer fits it.
            (
                "outputSchema",
                output_schema.filter(|_| settings.select.is_empty()),
            ),
            (
                "annotations",
                annotations(&offered["annotations"], &settings),
            ),
        ];
        let start = definitions.len();
        definitions.push(b',');
        json::write(
            definitions,
            &Value::from_iter(
                members
                    .into_iter()
                    .filter_map(|(key, value)| Some((key, value?))),
            ),
        );
        let fixed = settings.arguments.clone().into_iter().collect();
        Ok(Self {
            name: name.into(),
            definition: start..definitions.len(),
            listed_header_params,
            argument_validator: ArgumentValidator::new(input.schema.into(), Vec::new())
                .refusing_undeclared(&settings, BTreeSet::new()),
            settings,
            plan: Plan {
                name: own.to_owned(),
                name_header: mirrored_name(own),
                renamed: input.renamed,
                fixed,
                header_params,
            },
        })
    }
}

/// One of the wrong type would make a client refuse the whole list.
fn annotations(offered: &Value, settings: &Override) -> Option<Value> {
    let hints = Override::HINTS.iter().filter_map(|(key, hint)| {
        Some((
            (*hint).to_owned(),
            json!(
                settings
                    .annotations
                    .get(*key)
                    .copied()
                    .or(offered[hint].as_bool())?
            ),
        ))
    });
    let title = offered["title"]
        .as_str()
        .map(|title| ("title".to_owned(), json!(title)));
    Some(title.into_iter().chain(hints).collect::<Map<_, _>>())
        .filter(|all| !all.is_empty())
        .map(Value::Object)
}
