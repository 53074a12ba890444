//! Compiles a server's accepted definitions into tools: assigns names, repairs schemas and applies overrides. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use serde_json::{Map, Value, json};

use super::content::Lists;
use super::{Accepted, StoredServer};
use crate::config::{Override, is_long, is_reserved};
use crate::json::{self, is_near_miss, truncate};
use crate::mcp::{HeaderParam, Uris, mirrored_name};
use crate::openapi::{
    ArgumentValidator, AssignedName, MAX_NAME_LEN, Misfit, SchemaNormalizer, Skipped, Unnamed,
    assign_names, sound_output,
};
use crate::rules::ToolInputs;
use crate::tool::AppTool;

const MAX_UNMATCHED_GUARDS: usize = 100;

#[derive(Default)]
pub struct Catalog {
    pub(super) definitions: Bytes,
    pub(super) tools: Vec<CompiledTool>,
    pub(super) lists: Lists,
    pub(super) app_tools: HashMap<Arc<str>, AppTool>,
    pub skipped: Vec<Skipped>,
    pub misfits: Vec<Misfit>,
    pub pins: Vec<AssignedName>,
}

pub(super) struct CompiledTool {
    pub name: Arc<str>,
    /// The tool's range in [`Catalog::definitions`].
    pub definition: Range<usize>,
    /// The header parameters of the schema that agents are given. The plan has those of the server's own schema.
    pub listed_header_params: Vec<HeaderParam>,
    pub output_schema: Option<Bytes>,
    pub settings: Override,
    pub argument_validator: ArgumentValidator,
    pub plan: CallPlan,
}

/// How an agent's call is rewritten into the call that the server expects.
pub(super) struct CallPlan {
    /// The server's name for the tool.
    pub upstream_name: String,
    pub name_header: (HeaderName, HeaderValue),
    /// Pairs of an argument's listed name and the server's name for it.
    pub renamed_arguments: Vec<(String, String)>,
    pub fixed_arguments: Vec<(String, Value)>,
    pub header_params: Vec<HeaderParam>,
    /// Its definition says that it can run as a task, or that it runs only as one.
    pub has_tasks: bool,
    pub needs_task: bool,
}

impl Catalog {
    /// A tool that cannot be served is skipped, whether its definition or its override is to blame. Neither is an error,
    /// because both can arise from a change at the server, with no edit of the config.
    pub fn compile(stored: &StoredServer, accepted: &Accepted) -> Self {
        let prefix = stored.prefix();
        let overrides = &stored.config.source.overrides;
        let unnamed = accepted.served_tools().map(|(upstream_name, _)| {
            let override_name = overrides
                .get(upstream_name)
                .and_then(|settings| settings.name.as_ref());
            Unnamed {
                route: upstream_name,
                id: Some(upstream_name),
                renamed: override_name.map(|name| format!("{prefix}{name}")),
            }
        });
        let unnamed: Vec<_> = unnamed.collect();
        let assigned_names = assign_names(&prefix, &unnamed, &stored.state.names);

        let mut name_checker = NameChecker::new(overrides, &unnamed, &assigned_names);
        let mut normalizer = SchemaNormalizer::default();
        let mut definitions = Vec::new();
        let mut tools = Vec::new();
        let mut skipped = Vec::new();
        let mut app_tools = HashMap::new();
        let uris = stored.uris();
        for (index, (upstream_name, offered)) in accepted.served_tools().enumerate() {
            let override_name = unnamed[index].renamed.as_deref();
            let name = override_name.unwrap_or(&assigned_names[index].name);
            let settings = overrides.get(upstream_name).cloned().unwrap_or_default();
            let claimed = name_checker.claim(name, &unnamed[index]);
            let compiled = claimed.and_then(|()| {
                CompiledTool::compile(
                    name,
                    upstream_name,
                    offered,
                    settings,
                    stored,
                    &mut normalizer,
                    &mut definitions,
                )
            });
            match compiled {
                Ok(tool) => {
                    app_tools
                        .extend(app_tool(offered, &uris).map(|app| (Arc::clone(&tool.name), app)));
                    tools.push(tool);
                }
                Err(reason) => skipped.push(Skipped {
                    operation: upstream_name.clone(),
                    reason,
                }),
            }
        }

        let upstream_names = || unnamed.iter().map(|tool| tool.route);
        let unused_overrides = overrides
            .keys()
            .filter(|key| !upstream_names().any(|name| name == *key));
        Self {
            definitions: definitions.into(),
            tools,
            lists: Lists::compile(&prefix, &uris, accepted),
            app_tools,
            skipped,
            misfits: Misfit::of_idle(unused_overrides, "tool", upstream_names()),
            pins: assigned_names,
        }
    }

    pub fn inputs(&self) -> impl Iterator<Item = ToolInputs> {
        self.tools.iter().map(|tool| ToolInputs {
            name: tool.name.to_string(),
            schema: tool.argument_validator.schema().clone(),
            presets: Some(tool.plan.fixed_arguments.iter().cloned().collect()),
        })
    }

    /// In the order of [`Self::listing`].
    pub fn settings(&self) -> impl Iterator<Item = &Override> {
        self.tools.iter().map(|tool| &tool.settings)
    }

    /// Each tool's name, the server's name for it, and its definition in `tools/list`.
    pub fn listing(&self) -> impl Iterator<Item = (&str, &str, &[u8])> {
        self.tools.iter().map(|tool| {
            let with_comma = &self.definitions[tool.definition.clone()];
            (&*tool.name, &*tool.plan.upstream_name, &with_comma[1..])
        })
    }
}

/// Decides whether a tool may be served under its name.
struct NameChecker<'a> {
    overrides: &'a BTreeMap<String, Override>,
    /// The keys of overrides that restrict a tool, with `arguments` or `select`, but name none. An override that was
    /// written while the server was down has not been checked against the server's names, so its key may be misspelt.
    unmatched_guards: Vec<&'a String>,
    taken: HashSet<&'a str>,
}

impl<'a> NameChecker<'a> {
    fn new(
        overrides: &'a BTreeMap<String, Override>,
        tools: &[Unnamed<'_>],
        assigned_names: &'a [AssignedName],
    ) -> Self {
        let is_guard =
            |settings: &Override| !settings.arguments.is_empty() || !settings.select.is_empty();
        let was_a_tool = |key: &str| assigned_names.iter().any(|assigned| assigned.route == key);
        let unmatched_guards = overrides
            .iter()
            .filter(|(key, settings)| is_guard(settings) && !was_a_tool(key))
            .map(|(key, _)| key)
            .take(MAX_UNMATCHED_GUARDS)
            .collect();
        // Assigned names are taken first, so that a name from an override never displaces one.
        let taken = tools
            .iter()
            .zip(assigned_names)
            .filter(|(tool, _)| tool.renamed.is_none())
            .map(|(_, assigned)| assigned.name.as_str())
            .collect();
        Self {
            overrides,
            unmatched_guards,
            taken,
        }
    }

    /// Takes `name` for `tool`, or returns the reason to skip the tool.
    fn claim(&mut self, name: &'a str, tool: &Unnamed<'_>) -> Result<(), String> {
        if !self.overrides.contains_key(tool.route)
            && let Some(key) = self
                .unmatched_guards
                .iter()
                .find(|key| is_near_miss(key, tool.route))
        {
            return Err(format!(
                "the override `{}` names no tool, and seems meant for this one; correct its key",
                truncate(key, 200)
            ));
        }
        if is_reserved(name) {
            return Err(format!(
                "`{name}` is reserved; give it a `name` in `overrides`"
            ));
        }
        if name.len() > MAX_NAME_LEN {
            return Err(format!(
                "its override makes a name of over {MAX_NAME_LEN} characters"
            ));
        }
        if tool.renamed.is_some() {
            let was_free = self.taken.insert(name);
            if !was_free {
                return Err(format!("`{name}` is another tool's name"));
            }
        }
        Ok(())
    }
}

impl CompiledTool {
    /// Appends the tool's definition to `definitions`, or returns the reason to skip the tool.
    fn compile(
        name: &str,
        upstream_name: &str,
        offered: &Value,
        settings: Override,
        stored: &StoredServer,
        normalizer: &mut SchemaNormalizer,
        definitions: &mut Vec<u8>,
    ) -> Result<Self, String> {
        let repair_schemas = stored.config.repair_schemas;
        let offered_input = &offered["inputSchema"];
        let header_params = HeaderParam::declared(offered_input)?;
        let hidden_arguments: Vec<_> = settings.arguments.keys().map(String::as_str).collect();
        // Calls are validated against the normalized schema even when the server's own schema is listed, because only
        // the normalized schema has a bounded validation cost.
        let normalized = normalizer.input(offered_input, &hidden_arguments, repair_schemas)?;
        let lists_normalized =
            repair_schemas || !hidden_arguments.is_empty() || !offered_input.is_object();
        let input_schema = if lists_normalized {
            let listed = normalized.listed.as_ref().unwrap_or(&normalized.schema);
            serde_json::from_slice(listed).unwrap_or_default()
        } else {
            offered_input.clone()
        };
        let output_schema = if !settings.select.is_empty() {
            // A result that `select` has filtered no longer fits the output schema.
            None
        } else if lists_normalized {
            sound_output(&offered["outputSchema"])
        } else {
            offered.get("outputSchema").cloned()
        };
        let listed_header_params = HeaderParam::declared(&input_schema)?;

        let mut definition = listed_definition(name, offered, &settings, input_schema);
        if let Some(ui) = offered.pointer("/_meta/ui") {
            definition["_meta"] = listed_ui(ui.clone(), &stored.uris());
        }
        let task_support = offered["execution"]["taskSupport"].as_str();
        let has_tasks = matches!(task_support, Some("optional" | "required"));
        // toolgate waits for a server's task itself, so no client has to take one.
        if has_tasks || is_long(stored.config.source.timeout(&settings)) {
            definition["execution"] = json!({"taskSupport": "optional"});
        }
        let start = definitions.len();
        definitions.push(b',');
        json::write(definitions, &definition);

        let argument_validator = ArgumentValidator::new(normalized.schema.into(), Vec::new())
            .refusing_undeclared(&settings, BTreeSet::new());
        let plan = CallPlan {
            upstream_name: upstream_name.to_owned(),
            name_header: mirrored_name(upstream_name),
            renamed_arguments: normalized.renamed,
            fixed_arguments: settings.arguments.clone().into_iter().collect(),
            header_params,
            has_tasks,
            needs_task: task_support == Some("required"),
        };
        Ok(Self {
            name: name.into(),
            definition: start..definitions.len(),
            output_schema: output_schema.map(|schema| schema.to_string().into()),
            listed_header_params,
            settings,
            argument_validator,
            plan,
        })
    }
}

/// The tool's definition in `tools/list`.
fn listed_definition(
    name: &str,
    offered: &Value,
    settings: &Override,
    input_schema: Value,
) -> Value {
    let offered_text = |key: &str| offered.get(key).filter(|text| text.is_string()).cloned();
    let description = match &settings.description {
        Some(description) => Some(description.as_str().into()),
        None => offered_text("description"),
    };
    let members = [
        ("name", Some(name.into())),
        ("title", offered_text("title")),
        ("description", description),
        ("inputSchema", Some(input_schema)),
        (
            "annotations",
            annotations(&offered["annotations"], settings),
        ),
    ];
    members
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)))
        .collect()
}

fn app_tool(offered: &Value, uris: &Uris) -> Option<AppTool> {
    let ui = offered.pointer("/_meta/ui")?;
    let is_visible_to = |audience: &str| {
        ui["visibility"]
            .as_array()
            .is_none_or(|audiences| audiences.contains(&audience.into()))
    };
    let page = ui["resourceUri"]
        .as_str()
        .filter(|uri| uri.starts_with("ui://"));
    Some(AppTool {
        page: page.map(|uri| uris.for_client(uri)),
        is_for_model: is_visible_to("model"),
        is_for_page: is_visible_to("app"),
    })
}

/// A tool's `_meta`. Some hosts still look for its page under an older key.
fn listed_ui(mut ui: Value, uris: &Uris) -> Value {
    uris.mark(&mut ui, "resourceUri");
    match ui.get("resourceUri") {
        Some(page) => json!({"ui": ui, "ui/resourceUri": page}),
        None => json!({ "ui": ui }),
    }
}

/// Keeps only annotations of the right type, because one of the wrong type would make a client reject the whole list.
fn annotations(offered: &Value, settings: &Override) -> Option<Value> {
    let mut annotations = Map::new();
    if let Some(title) = offered["title"].as_str() {
        annotations.insert("title".to_owned(), json!(title));
    }
    for (config_key, hint) in Override::HINTS {
        let overridden = settings.annotations.get(config_key).copied();
        if let Some(value) = overridden.or(offered[hint].as_bool()) {
            annotations.insert(hint.to_owned(), json!(value));
        }
    }
    if annotations.is_empty() {
        None
    } else {
        Some(Value::Object(annotations))
    }
}
