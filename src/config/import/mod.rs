//! Reads the MCP servers in a client's config file, such as an `mcp.json`, as toolgate's own config.

mod entry;
mod paths;
mod variables;

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::is_reserved;
use crate::json::truncate;
use entry::EntryReader;
use variables::Variables;
pub use variables::{ENV_FILE, INPUT, Surroundings, USER_HOME, WORKSPACE_FOLDER};

const MAX_LEN: usize = 8 << 20;
const MAX_SERVERS: usize = 100;
const MAX_SLUG_LEN: usize = 40;

pub struct ClientFile {
    /// The key under which this client has its servers.
    pub section: &'static str,
    pub entries: Vec<Entry>,
}

pub struct Entry {
    pub name: String,
    pub slug: String,
    /// The server's config, or why it has none.
    pub config: Result<Value, String>,
    pub warnings: Vec<String>,
}

/// With `is_writable`, a server may also change the paths in its arguments.
pub fn read(
    text: &str,
    surroundings: &dyn Surroundings,
    is_writable: bool,
) -> Result<ClientFile, String> {
    if text.len() > MAX_LEN {
        return Err(format!("it is larger than {} MB", MAX_LEN >> 20));
    }
    let file: Value = jsonc_parser::parse_to_serde_value(
        text.trim_start_matches('\u{feff}'),
        &Default::default(),
    )
    .map_err(|error| format!("it is not JSON: {error}"))?;
    // VS Code's settings have them under `mcp`, and Claude Code's also under each project.
    let projects = members(&file["projects"]).map(|(folder, project)| (folder.as_str(), project));
    let places = Vec::from_iter(
        [("", &file), ("", &file["mcp"])]
            .into_iter()
            .chain(projects),
    );
    let servers = Vec::from_iter(places.iter().flat_map(|(folder, place)| {
        let servers = members(&place["mcpServers"]).chain(members(&place["servers"]));
        servers.map(move |server| (server, *folder, &place["disabledMcpServers"]))
    }));
    if servers.is_empty() {
        return Err("it has no server under `mcpServers` or `servers`".into());
    }
    if servers.len() > MAX_SERVERS {
        return Err(format!("it has more than {MAX_SERVERS} servers"));
    }
    let inputs = places
        .iter()
        .filter_map(|(_, place)| place["inputs"].as_array())
        .flatten();
    let defaults = HashMap::from_iter(
        inputs.filter_map(|input| input["id"].as_str().zip(input["default"].as_str())),
    );
    let mut slugs = HashSet::new();
    let mut entries = Vec::new();
    for (index, &((name, entry), project, disabled)) in servers.iter().enumerate() {
        if servers[..index]
            .iter()
            .any(|(earlier, ..)| *earlier == (name, entry))
        {
            continue;
        }
        let variables = Variables {
            surroundings,
            defaults: &defaults,
            spent: Cell::new(0),
        };
        let mut reader = EntryReader {
            entry,
            project,
            variables,
            is_writable,
            warnings: Vec::new(),
        };
        let is_named = disabled
            .as_array()
            .is_some_and(|names| names.iter().any(|other| other == name));
        let is_disabled = is_named || entry["disabled"] == true || entry["enabled"] == false;
        entries.push(Entry {
            name: truncate(name, 200).into(),
            slug: free_slug(name, &mut slugs),
            config: if is_disabled {
                Err("it is disabled in this file".into())
            } else {
                reader.config()
            },
            warnings: reader.warnings,
        });
    }
    let is_vs_code = places.iter().any(|(_, place)| place["servers"].is_object());
    Ok(ClientFile {
        section: if is_vs_code { "servers" } else { "mcpServers" },
        entries,
    })
}

fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

fn free_slug(name: &str, taken: &mut HashSet<String>) -> String {
    let name = name.to_ascii_lowercase();
    let words =
        name.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    let mut base = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
    if !base.starts_with(|first: char| first.is_ascii_lowercase())
        || is_reserved(&format!("{}_", base.replace('-', "_")))
    {
        base.insert_str(0, "mcp-");
    }
    base.truncate(MAX_SLUG_LEN);
    let base = base.trim_end_matches('-');
    let mut slug = base.to_owned();
    let mut number = 1;
    // Tools' names have `_` for `-`.
    while !taken.insert(slug.replace('-', "_")) {
        number += 1;
        slug = format!("{base}{number}");
    }
    slug
}
