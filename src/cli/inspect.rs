//! The offline commands: `check` and `openapi`.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};

use super::config_file::{ConfigFile, LoadedConfig, MissingSecret, read_spec_file};
use super::{print, printable, warn};
use crate::admin::apply::check_offline;
use crate::config::{Slug, SourceKind};
use crate::openapi::{Catalog, CompileOptions};
use crate::tool::tokens_in;

pub async fn check(path: &Path, is_strict: bool) -> anyhow::Result<()> {
    let LoadedConfig {
        file,
        config,
        mut diagnostics,
        missing_secrets,
        ..
    } = ConfigFile::load(path, MissingSecret::Placeholder)?;
    let checked = check_offline(&config).await;
    diagnostics.extend(checked.diagnostics);
    if !diagnostics.is_empty() {
        return Err(file.to_error(&diagnostics, ""));
    }
    for warning in &checked.warnings {
        warn(warning);
    }
    ensure!(
        !is_strict || checked.warnings.is_empty(),
        "the config has warnings"
    );
    if missing_secrets > 0 {
        eprintln!(
            "secrets that are not available here, and so were not checked: {missing_secrets}"
        );
    }
    let mut connections = 0;
    let mut mcp_servers = 0;
    let mut agents = 0;
    let mut sites = 0;
    for workspace in config.workspaces.values() {
        connections += workspace.connections.len();
        mcp_servers += workspace.mcp_servers.len();
        agents += workspace.agents.len();
        sites += workspace.sites.len();
    }
    let data_apis = config.data_apis.len();
    let workspaces = config.workspaces.len();
    print(&format!(
        "valid (data APIs: {data_apis}, workspaces: {workspaces}, connections: {connections}, \
         MCP servers: {mcp_servers}, agents: {agents}, sites: {sites})\n"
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
    let mut footnotes = Vec::new();
    for operation in &catalog.operations {
        let tokens = tokens_in(operation.definition.len());
        write!(
            out,
            "{:width$}  {tokens:6}  {}",
            operation.name, operation.route
        )?;
        if let Some(id) = &operation.id {
            write!(out, " ({id})")?;
        }
        for repair in &operation.repairs {
            let index = match footnotes.iter().position(|note| note == repair) {
                Some(index) => index,
                None => {
                    footnotes.push(*repair);
                    footnotes.len() - 1
                }
            };
            write!(out, " [{}]", index + 1)?;
        }
        out.push('\n');
    }
    out.push('\n');
    for (index, repair) in footnotes.iter().enumerate() {
        writeln!(out, "[{}] repaired: {repair}", index + 1)?;
    }
    for skipped in &catalog.skipped {
        writeln!(out, "skipped {}: {}", skipped.operation, skipped.reason)?;
    }
    let tools = catalog.operations.len();
    let tokens = tokens_in(catalog.definitions.len());
    writeln!(
        out,
        "{tools} tools, about {tokens} tokens in all; {} skipped",
        catalog.skipped.len()
    )?;
    print(&printable(&out))
}
