//! Compiles all the tools of one spec: their serialized definitions, and the plan that turns each call into a request.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;
use serde_json::Value;

use super::arguments::ArgumentValidator;
use super::credentials::{CredentialDetector, Security};
use super::definition::write_definition;
use super::document::{Document, SpecError, read_spec};
use super::inputs::InputCompiler;
use super::names::{self, AssignedName, Unnamed};
use super::operation::{RawOperation, operations};
use super::overrides::{Misfit, Overrides};
use super::request::{Location, Plan, ReservedNames};
use super::schema::{Graph, Rendered, render};
use super::servers::{default_server, operation_server};
use crate::config::{Auth, Override, Source, is_long};
use crate::json::truncate;

const MAX_OPERATIONS: usize = 50_000;
const MAX_DEFINITIONS_LEN: usize = 128 << 20;
const MAX_ROUTE_LEN: usize = 2_000;

/// Everything besides the document that determines a catalog. Sources with equal specs and options share one catalog.
#[derive(Debug, Default, Serialize)]
pub struct CompileOptions {
    pub prefix: String,
    pub overrides: BTreeMap<String, Override>,
    /// The parameters that the source's own settings send, by location and lower-case name.
    pub supplied: Vec<(&'static str, String)>,
    /// Other names that no argument may set: those in the base URL's query, and that of a bearer token in a URL or
    /// form.
    pub reserved: Vec<String>,
    /// The names that were assigned for earlier versions of the spec.
    pub pins: Vec<AssignedName>,
    /// Whether a tool has a long timeout unless its override gives it another.
    pub has_long_calls: bool,
}

impl CompileOptions {
    pub fn of(source: &Source, prefix: String, previous_names: Vec<AssignedName>) -> Self {
        let mut supplied: Vec<_> = source
            .headers
            .keys()
            .map(|name| ("header", name.to_ascii_lowercase()))
            .collect();
        if let Auth::ApiKey {
            location,
            name: Some(name),
            ..
        } = &source.auth
        {
            let location = location.map_or("header", |location| location.name());
            supplied.push((location, name.to_ascii_lowercase()));
        }
        let in_base_url = source
            .base_url
            .iter()
            .flat_map(|base| base.url.query_pairs());
        let mut reserved: Vec<_> = in_base_url.map(|(name, _)| name.into_owned()).collect();
        if matches!(source.auth, Auth::Bearer { .. } | Auth::Oauth2(_)) {
            reserved.push("access_token".to_owned());
        }
        Self {
            prefix,
            overrides: source.overrides.clone(),
            supplied,
            reserved,
            pins: previous_names,
            has_long_calls: is_long(source.timeout(&Override::default())),
        }
    }
}

pub struct Catalog {
    /// Each tool's definition for `tools/list`, preceded by a comma.
    pub definitions: Bytes,
    pub operations: Vec<Operation>,
    pub skipped: Vec<Skipped>,
    pub misfits: Vec<Misfit>,
    pub pins: Vec<AssignedName>,
    /// The document's own server comes first.
    pub servers: Vec<String>,
    pub security: Security,
}

pub struct Operation {
    pub name: Arc<str>,
    pub id: Option<String>,
    pub route: String,
    /// The key of its override, if it has one.
    override_key: Option<String>,
    pub definition: Range<usize>,
    pub repairs: BTreeSet<&'static str>,
    /// An index into [`Catalog::servers`].
    pub server: usize,
    pub settings: Override,
    pub plan: Plan,
    pub argument_validator: ArgumentValidator,
}

impl Operation {
    /// The arguments that toolgate fills in.
    pub fn presets(&self) -> Option<serde_json::Value> {
        self.plan.with_presets(crate::json::Json::EMPTY_OBJECT).ok()
    }

    /// The key that its override has, or that a new one can have. Unlike an id, a route is never shared.
    pub fn override_key(&self) -> &str {
        self.override_key.as_deref().unwrap_or(&self.route)
    }
}

#[derive(Debug, Serialize)]
pub struct Skipped {
    pub operation: String,
    pub reason: String,
}

impl Skipped {
    fn new(operation: &str, reason: String) -> Self {
        Self {
            operation: truncate(operation, 300).into_owned(),
            reason,
        }
    }
}

impl Catalog {
    pub fn compile(text: &str, compile_options: &CompileOptions) -> Result<Self, SpecError> {
        Self::from_value(&read_spec(text)?, compile_options)
    }

    pub fn from_value(root: &Value, compile_options: &CompileOptions) -> Result<Self, SpecError> {
        let document = Document::new(root)?;
        let (raw_operations, mut skipped) = readable_operations(&document)?;
        let routes: Vec<String> = raw_operations.iter().map(RawOperation::route).collect();
        let Naming {
            unnamed,
            assigned,
            mut overrides,
        } = Naming::new(&raw_operations, &routes, compile_options);
        let names: Vec<&str> = unnamed
            .iter()
            .zip(&assigned)
            .map(|(operation, assigned)| operation.renamed.as_deref().unwrap_or(&assigned.name))
            .collect();
        overrides.check_names(&names, &routes);

        let security = Security::read(&document);
        let detector = CredentialDetector::new(
            &compile_options.supplied,
            &security,
            &document,
            &raw_operations,
        );
        let reserved = reserved_names(compile_options, &security);
        let mut graph = Graph::new(&document);
        let mut servers = ServerList::new(default_server(&document));
        let mut definitions = Vec::new();
        let mut pending = Vec::new();
        for (index, raw) in raw_operations.iter().enumerate() {
            let settings = overrides.found[index]
                .map(|(_, settings)| settings.clone())
                .unwrap_or_default();
            let mut compiler = InputCompiler {
                document: &document,
                graph: &mut graph,
                detector: &detector,
                fixed: settings.arguments.clone(),
                reserved: reserved.clone(),
                ineffective: Vec::new(),
            };
            let compiled = compile_inputs(&mut compiler, raw);
            if compiler.graph.is_exhausted() || definitions.len() > MAX_DEFINITIONS_LEN {
                return Err(SpecError::Limit(
                    "128 MB of tool definitions: its references expand too far",
                ));
            }
            let (plan, schema) = match compiled {
                Ok(compiled) => compiled,
                Err(reason) => {
                    let id = raw.id.map(|id| format!(" ({id})")).unwrap_or_default();
                    skipped.push(Skipped::new(&format!("{}{id}", routes[index]), reason));
                    continue;
                }
            };
            for key in compiler.fixed.keys() {
                overrides.add_error(
                    index,
                    &format!("arguments.{key}"),
                    "the operation has no such argument".into(),
                );
            }
            for (argument, reason) in compiler.ineffective {
                overrides.add_ineffective_argument(index, argument, &reason);
            }
            let start = definitions.len();
            let listed = schema.listed();
            let json = listed.as_ref().unwrap_or(&schema.json);
            let own_timeout = settings
                .timeout_seconds
                .map(|seconds| Duration::from_secs(seconds.into()));
            let may_be_task = own_timeout.map_or(compile_options.has_long_calls, is_long);
            let range = write_definition(
                &mut definitions,
                names[index],
                raw,
                &settings,
                json,
                may_be_task,
            );
            let enforced = match listed {
                Some(_) => EnforcedSchema::Unlisted(schema.json.into()),
                None => EnforcedSchema::Listed(range),
            };
            let server = match operation_server(raw) {
                Some(url) => servers.intern(url),
                None => 0,
            };
            let operation = Operation {
                name: names[index].into(),
                id: raw.id.map(str::to_owned),
                route: routes[index].clone(),
                override_key: overrides.found[index].map(|(key, _)| key.clone()),
                definition: start..definitions.len(),
                repairs: schema.repairs,
                server,
                settings,
                plan,
                argument_validator: ArgumentValidator::default(),
            };
            pending.push(PendingOperation {
                operation,
                enforced,
                read_only: schema.read_only,
            });
        }
        if !overrides.errors.is_empty() {
            return Err(SpecError::Overrides(overrides.errors));
        }
        let definitions = Bytes::from(definitions.into_boxed_slice());
        let operations = pending
            .into_iter()
            .map(|pending| pending.finish(&definitions))
            .collect();
        Ok(Self {
            definitions,
            operations,
            skipped,
            misfits: overrides.misfits,
            pins: assigned,
            servers: servers.urls,
            security,
        })
    }

    /// Each tool's name, its operation's route, and its definition.
    pub fn listing(&self) -> impl Iterator<Item = (&str, &str, &[u8])> {
        self.operations.iter().map(|operation| {
            (
                &*operation.name,
                &*operation.route,
                self.definition(operation),
            )
        })
    }

    /// The tool's definition for `tools/list`, without the comma.
    pub fn definition(&self, operation: &Operation) -> &[u8] {
        &self.definitions[operation.definition.start + 1..operation.definition.end]
    }
}

/// Returns the operations that can be read, and the reasons for skipping the others.
fn readable_operations<'d>(
    document: &Document<'d>,
) -> Result<(Vec<RawOperation<'d>>, Vec<Skipped>), SpecError> {
    let (mut readable, unreadable) = operations(document);
    if readable.len() + unreadable.len() > MAX_OPERATIONS {
        return Err(SpecError::Limit("50,000 operations"));
    }
    let mut skipped: Vec<_> = unreadable
        .into_iter()
        .map(|(route, reason)| Skipped::new(&route, reason))
        .collect();
    let oversized = readable.extract_if(.., |raw| {
        raw.path.len() > MAX_ROUTE_LEN || raw.id.is_some_and(|id| id.len() > MAX_ROUTE_LEN)
    });
    for raw in oversized {
        let reason = "its path or id is longer than 2,000 bytes";
        skipped.push(Skipped::new(&raw.route(), reason.into()));
    }
    Ok((readable, skipped))
}

/// Each operation's name and override. They are found together, because an override can rename its operation, and an
/// operation's previous name leads to its override after the vendor has changed its id or route.
struct Naming<'a> {
    unnamed: Vec<Unnamed<'a>>,
    assigned: Vec<AssignedName>,
    overrides: Overrides<'a>,
}

impl<'a> Naming<'a> {
    fn new(
        raw_operations: &[RawOperation<'a>],
        routes: &'a [String],
        options: &'a CompileOptions,
    ) -> Self {
        let mut unnamed: Vec<_> = raw_operations
            .iter()
            .zip(routes)
            .map(|(raw, route)| Unnamed {
                route,
                id: raw.id,
                renamed: None,
            })
            .collect();
        let (previous, _) = names::match_previous_names(&unnamed, &options.pins);
        let overrides = Overrides::find(&options.overrides, &unnamed, &previous);
        for (operation, found) in unnamed.iter_mut().zip(&overrides.found) {
            let new_name = found.and_then(|(_, settings)| settings.name.as_ref());
            operation.renamed = new_name.map(|name| format!("{}{name}", options.prefix));
        }
        let mut assigned = names::assign_names(&options.prefix, &unnamed, &options.pins);
        for (name, found) in assigned.iter_mut().zip(&overrides.found) {
            let key = found.map(|(key, _)| key);
            let outdated_key =
                key.filter(|key| **key != name.route && Some(*key) != name.id.as_ref());
            name.override_key = outdated_key.cloned();
        }
        Self {
            unnamed,
            assigned,
            overrides,
        }
    }
}

/// The names that no argument of any operation may set.
fn reserved_names(options: &CompileOptions, security: &Security) -> ReservedNames {
    let supplied = options.supplied.iter().map(|(_, name)| name);
    let api_keys = security.api_keys.iter().map(|(_, name)| name);
    ReservedNames::of(supplied.chain(api_keys).chain(&options.reserved))
}

fn compile_inputs<'d>(
    compiler: &mut InputCompiler<'_, 'd>,
    raw: &RawOperation<'d>,
) -> Result<(Plan, Rendered), String> {
    let (plan, root) = compiler.compile(raw)?;
    let schema = render(compiler.graph, root, plan.takes_files())?;
    Ok((plan, schema))
}

/// The distinct server URLs of a spec.
struct ServerList {
    urls: Vec<String>,
    indices: HashMap<String, usize>,
}

impl ServerList {
    fn new(default_url: String) -> Self {
        Self {
            urls: vec![default_url.clone()],
            indices: HashMap::from([(default_url, 0)]),
        }
    }

    /// The index of `url`, which is added if it is new.
    fn intern(&mut self, url: String) -> usize {
        if let Some(index) = self.indices.get(&url) {
            return *index;
        }
        let index = self.urls.len();
        self.urls.push(url.clone());
        self.indices.insert(url, index);
        index
    }
}

/// An operation without its validator. The validator shares the buffer of definitions, which must be complete first.
struct PendingOperation {
    operation: Operation,
    enforced: EnforcedSchema,
    read_only: BTreeSet<String>,
}

enum EnforcedSchema {
    /// Its range in the definitions.
    Listed(Range<usize>),
    Unlisted(Bytes),
}

impl PendingOperation {
    fn finish(self, definitions: &Bytes) -> Operation {
        let mut operation = self.operation;
        let path_keys = operation
            .plan
            .params
            .iter()
            .filter(|param| param.location == Location::Path)
            .map(|param| param.key.clone())
            .collect();
        let schema = match self.enforced {
            EnforcedSchema::Listed(range) => definitions.slice(range),
            EnforcedSchema::Unlisted(schema) => schema,
        };
        let validator = ArgumentValidator::new(schema, path_keys);
        operation.argument_validator =
            validator.refusing_undeclared(&operation.settings, self.read_only);
        operation
    }
}
