//! All the tools of one spec: their definitions as finished bytes, and how each becomes a request.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use http::Method;
use serde::Serialize;
use serde_json::{Map, Value};

use super::arguments::ArgumentValidator;
use super::credentials::{CredentialDetector, Security};
use super::document::{Document, SpecError, read_spec};
use super::inputs::Inputs;
use super::names::{self, AssignedName, Unnamed};
use super::operation::{RawOperation, operations};
use super::overrides::{Misfit, Overrides};
use super::request::{Location, Plan, ReservedNames};
use super::schema::{Graph, render};
use super::servers::{default_server, own_server};
use crate::config::{Auth, Override, Source};
use crate::json::{self, truncate};

const MAX_OPERATIONS: usize = 50_000;
const MAX_DEFINITIONS_LEN: usize = 128 << 20;
const MAX_ROUTE_LEN: usize = 2_000;

/// Everything besides the document that decides a catalog. Sources that agree on it share one.
#[derive(Debug, Default, Serialize)]
pub struct CompileOptions {
    pub prefix: String,
    pub overrides: BTreeMap<String, Override>,
    /// The parameters that the source's own settings send, by place and lower-case name.
    pub supplied: Vec<(&'static str, String)>,
    /// Other names that no argument may set: those in the base URL's query, and that of a bearer token in a URL or form.
    pub reserved: Vec<String>,
    pub pins: Vec<AssignedName>,
}

impl CompileOptions {
    pub fn of(source: &Source, prefix: String, pins: Vec<AssignedName>) -> Self {
        let mut supplied: Vec<_> = source
            .headers
            .keys()
            .map(|name| ("header", name.to_ascii_lowercase()))
            .collect();
        if let Auth::ApiKey {
            location,
            name: Some(name),
        } = &source.auth
        {
            supplied.push((
                location.map_or("header", |location| location.name()),
                name.to_ascii_lowercase(),
            ));
        }
        let in_base_url = source
            .base_url
            .iter()
            .flat_map(|base| base.url.query_pairs());
        let mut reserved: Vec<_> = in_base_url.map(|(name, _)| name.into_owned()).collect();
        if matches!(source.auth, Auth::Bearer | Auth::Oauth2(_)) {
            reserved.push("access_token".to_owned());
        }
        Self {
            prefix,
            overrides: source.overrides.clone(),
            supplied,
            reserved,
            pins,
        }
    }
}

pub struct Catalog {
    /// Each tool's entry in `tools/list`, after a comma.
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
    pub definition: Range<usize>,
    pub repairs: BTreeSet<&'static str>,
    /// An index into [`Catalog::servers`].
    pub server: usize,
    pub settings: Override,
    pub plan: Plan,
    pub argument_validator: ArgumentValidator,
}

#[derive(Debug, Serialize)]
pub struct Skipped {
    pub operation: String,
    pub reason: String,
}

impl Catalog {
    pub fn compile(text: &str, compile_options: &CompileOptions) -> Result<Self, SpecError> {
        Self::from_value(&read_spec(text)?, compile_options)
    }

    pub fn from_value(root: &Value, compile_options: &CompileOptions) -> Result<Self, SpecError> {
        let document = Document::new(root)?;
        let (mut declared, unreadable) = operations(&document);
        if declared.len() + unreadable.len() > MAX_OPERATIONS {
            return Err(SpecError::Limit("50,000 operations"));
        }
        let skip = |operation: &str, reason| Skipped {
            operation: truncate(operation, 300).into_owned(),
            reason,
        };
        let mut skipped: Vec<_> = unreadable
            .into_iter()
            .map(|(route, reason)| skip(&route, reason))
            .collect();
        let oversized = declared.extract_if(.., |op| {
            op.path.len().max(op.id.map_or(0, str::len)) > MAX_ROUTE_LEN
        });
        skipped.extend(oversized.map(|op| {
            skip(
                &op.route(),
                "its path or id is longer than 2,000 bytes".into(),
            )
        }));

        let routes: Vec<String> = declared.iter().map(RawOperation::route).collect();
        let unnamed = declared
            .iter()
            .zip(&routes)
            .map(|(declared, route)| Unnamed {
                route,
                id: declared.id,
                renamed: None,
            });
        let mut unnamed: Vec<_> = unnamed.collect();
        let (earlier, _) = names::match_pins(&unnamed, &compile_options.pins);
        let mut overrides = Overrides::find(&compile_options.overrides, &unnamed, &earlier);
        for (operation, found) in unnamed.iter_mut().zip(&overrides.found) {
            let renamed = found.and_then(|(_, settings)| settings.name.as_ref());
            operation.renamed = renamed.map(|name| format!("{}{name}", compile_options.prefix));
        }
        let mut pins =
            names::assign_names(&compile_options.prefix, &unnamed, &compile_options.pins);
        for (pin, found) in pins.iter_mut().zip(&overrides.found) {
            let key = found.map(|(key, _)| key);
            pin.override_key = key
                .filter(|key| **key != pin.route && Some(*key) != pin.id.as_ref())
                .cloned();
        }
        let names: Vec<&str> = unnamed
            .iter()
            .zip(&pins)
            .map(|(op, pin)| op.renamed.as_deref().unwrap_or(&pin.name))
            .collect();
        overrides.check_names(&names, &routes);

        let security = Security::read(&document);
        let detector =
            CredentialDetector::new(&compile_options.supplied, &security, &document, &declared);
        let supplied = compile_options.supplied.iter().map(|(_, name)| name);
        let keys = security.api_keys.iter().map(|(_, name)| name);
        let reserved = ReservedNames::of(supplied.chain(keys).chain(&compile_options.reserved));
        let mut graph = Graph::new(&document);
        let mut servers = vec![default_server(&document)];
        let mut server_places = HashMap::from([(servers[0].clone(), 0)]);
        let (mut definitions, mut compiled) = (Vec::new(), Vec::new());
        for (index, declared) in declared.iter().enumerate() {
            let settings = overrides.found[index]
                .map(|(_, settings)| settings.clone())
                .unwrap_or_default();
            let fixed = settings.arguments.clone();
            let mut inputs = Inputs {
                document: &document,
                graph: &mut graph,
                detector: &detector,
                fixed,
                reserved: reserved.clone(),
                idle: Vec::new(),
            };
            let outcome = inputs.compile(declared);
            let Inputs {
                fixed: unused,
                idle,
                ..
            } = inputs;
            let outcome = outcome
                .and_then(|(plan, root)| Ok((render(&mut graph, root, plan.takes_files())?, plan)));
            if graph.is_exhausted() || definitions.len() > MAX_DEFINITIONS_LEN {
                return Err(SpecError::Limit(
                    "128 MB of tool definitions: its references expand too far",
                ));
            }
            let (schema, plan) = match outcome {
                Ok(outcome) => outcome,
                Err(reason) => {
                    let id = declared.id.map(|id| format!(" ({id})")).unwrap_or_default();
                    skipped.push(skip(&format!("{}{id}", routes[index]), reason));
                    continue;
                }
            };
            for key in unused.keys() {
                overrides.report(
                    index,
                    &format!("arguments.{key}"),
                    "the operation has no such argument".into(),
                );
            }
            for (argument, why) in idle {
                overrides.idle_argument(index, argument, &why);
            }
            let start = definitions.len();
            let schema_range = write_definition(
                &mut definitions,
                names[index],
                declared,
                &settings,
                &schema.json,
            );
            let server = own_server(declared).map_or(0, |server| {
                *server_places.entry(server).or_insert_with_key(|server| {
                    servers.push(server.clone());
                    servers.len() - 1
                })
            });
            let operation = Operation {
                name: names[index].into(),
                id: declared.id.map(str::to_owned),
                route: routes[index].clone(),
                definition: start..definitions.len(),
                repairs: schema.repairs,
                server,
                settings,
                plan,
                argument_validator: ArgumentValidator::default(),
            };
            compiled.push((operation, schema_range, schema.read_only));
        }
        if !overrides.problems.is_empty() {
            return Err(SpecError::Overrides(overrides.problems));
        }
        let definitions = Bytes::from(definitions.into_boxed_slice());
        let operations = compiled.into_iter().map(|(operation, schema, read_only)| {
            let in_path = operation
                .plan
                .params
                .iter()
                .filter(|param| param.location == Location::Path);
            let argument_validator = ArgumentValidator::new(
                definitions.slice(schema),
                in_path.map(|param| param.key.clone()).collect(),
            );
            Operation {
                argument_validator: argument_validator
                    .refusing_undeclared(&operation.settings, read_only),
                ..operation
            }
        });
        let operations = operations.collect();
        Ok(Self {
            definitions,
            operations,
            skipped,
            misfits: overrides.misfits,
            pins,
            servers,
            security,
        })
    }

    /// Each tool's name, its operation's route, and its entry in `tools/list`.
    pub fn listing(&self) -> impl Iterator<Item = (&str, &str, &[u8])> {
        self.operations.iter().map(|operation| {
            (
                &*operation.name,
                &*operation.route,
                self.definition(operation),
            )
        })
    }

    /// The tool's entry in `tools/list`.
    pub fn definition(&self, operation: &Operation) -> &[u8] {
        &self.definitions[operation.definition.start + 1..operation.definition.end]
    }
}

/// Gives the place of the schema in `out`.
fn write_definition(
    out: &mut Vec<u8>,
    name: &str,
    declared: &RawOperation<'_>,
    settings: &Override,
    schema: &[u8],
) -> Range<usize> {
    out.extend_from_slice(br#",{"name":"#);
    json::write_string(out, name);
    let title = declared.summary();
    if (1..=80).contains(&title.len()) && settings.description.is_none() {
        out.extend_from_slice(br#","title":"#);
        json::write_string(out, &title);
    }
    out.extend_from_slice(br#","description":"#);
    json::write_string(
        out,
        &settings
            .description
            .clone()
            .unwrap_or_else(|| declared.description()),
    );
    out.extend_from_slice(br#","inputSchema":"#);
    out.extend_from_slice(schema);
    let schema = out.len() - schema.len()..out.len();
    out.extend_from_slice(br#","annotations":"#);
    json::write(out, &annotations(&declared.method, settings));
    out.push(b'}');
    schema
}

/// A POST may do anything, so it keeps MCP's default, which is destructive.
fn annotations(method: &Method, settings: &Override) -> Map<String, Value> {
    let is_read_only = settings
        .annotations
        .get("read_only")
        .copied()
        .unwrap_or(method.is_safe());
    let hints = Override::HINTS.iter().filter_map(|(key, hint)| {
        let implied = match *key {
            "read_only" => Some(is_read_only),
            "destructive" => (is_read_only || method != Method::POST).then_some(!is_read_only),
            "idempotent" => Some(is_read_only || method.is_idempotent()),
            _ => None,
        };
        Some((
            (*hint).to_owned(),
            settings.annotations.get(*key).copied().or(implied)?.into(),
        ))
    });
    hints.collect()
}
