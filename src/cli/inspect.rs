//! The offline commands: `check` and `openapi`.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, anyhow};

use super::config_file::{ConfigFile, read_spec_file};
use super::{print, printable, warn};
use crate::admin::apply::check_offline;
use crate::config::{Slug, SourceKind};
use crate::openapi::{Catalog, CompileOptions};
use crate::tool::tokens_in;

pub async fn check(path: &Path) -> anyhow::Result<()> {
    let (file, _, config, mut problems) = ConfigFile::load(path)?;
    let checked = check_offline(&config).await;
    problems.extend(checked.diagnostics);
    if !problems.is_empty() {
        return Err(file.refusal(&problems, ""));
    }
    checked.warnings.iter().for_each(|warning| warn(warning));
    let mut counts = [config.data_apis.len(), config.workspaces.len(), 0, 0, 0, 0];
    for workspace in config.workspaces.values() {
        counts[2] += workspace.connections.len();
        counts[3] += workspace.mcp_servers.len();
        counts[4] += workspace.agents.len();
        counts[5] += workspace.sites.len();
    }
    let counts = [
        "data APIs",
        "workspaces",
        "connections",
        "MCP servers",
        "agents",
        "sites",
    ]
    .iter()
    .zip(counts);
    print(&format!(
        "valid ({})\n",
        counts
            .map(|(kind, count)| format!("{kind}: {count}"))
            .collect::<Vec<_>>()
            .join(", ")
    ))
}

pub fn openapi(path: &Path, slug: &Slug, as_json: bool) -> anyhow::Result<()> {
    let compile_options = CompileOptions {
        prefix: SourceKind::Connection.prefix(slug),
        ..CompileOptions::default()
    };
    let text = read_spec_file(path).map_err(|cause| anyhow!(cause))?;
    let catalog =
        Catalog::compile(&text, &compile_options).with_context(|| path.display().to_string())?;
    if as_json {
        let tools = String::from_utf8_lossy(catalog.definitions.get(1..).unwrap_or_default());
        return print(&format!(
            "{{\"tools\":[{tools}],\"skipped\":{}}}\n",
            serde_json::to_string(&catalog.skipped)?
        ));
    }

    let width = catalog
        .operations
        .iter()
        .map(|operation| operation.name.len())
        .max()
        .unwrap_or_default();
    let mut out = format!("{:width$}  TOKENS  OPERATION\n", "TOOL");
    let mut notes = BTreeMap::new();
    for operation in &catalog.operations {
        let tokens = tokens_in(operation.definition.len());
        write!(
            out,
            "{:width$}  {tokens:6}  {}",
            operation.name, operation.route
        )?;
        operation
            .id
            .iter()
            .try_for_each(|id| write!(out, " ({id})"))?;
        for repair in &operation.repairs {
            let next = notes.len() + 1;
            write!(out, " [{}]", notes.entry(*repair).or_insert(next))?;
        }
        out.push('\n');
    }
    out.push('\n');
    for (number, repair) in
        BTreeMap::from_iter(notes.into_iter().map(|(repair, number)| (number, repair)))
    {
        writeln!(out, "[{number}] repaired: {repair}")?;
    }
    for skipped in &catalog.skipped {
        writeln!(out, "skipped {}: {}", skipped.operation, skipped.reason)?;
    }
    let (tools, tokens) = (
        catalog.operations.len(),
        tokens_in(catalog.definitions.len()),
    );
    writeln!(
        out,
        "{tools} tools, about {tokens} tokens in all; {} skipped",
        catalog.skipped.len()
    )?;
    print(&printable(&out))
}
