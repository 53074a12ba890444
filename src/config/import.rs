//! Reads the MCP servers in a client's config file, such as an `mcp.json`, as toolgate's own config.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::path::{Component, Path, PathBuf};

use serde_json::{Map, Value, json};

use super::is_reserved;
use crate::json::{member_path, truncate};

pub const MAX_LEN: usize = 8 << 20;
const MAX_SERVERS: usize = 100;
const MAX_SLUG_LEN: usize = 40;
/// Of all texts of one entry, with their variables filled in. Each text and each variable counts as at least `MIN_COST`.
const MAX_ENTRY_LEN: usize = 64 << 10;
const MIN_COST: usize = 16;
pub const WORKSPACE_FOLDER: &str = "workspaceFolder";
pub const USER_HOME: &str = "userHome";
pub const INPUT: &str = "input:";
/// With a path after it, this names the text of that file.
pub const ENV_FILE: &str = "envFile:";

/// What a file leaves to its surroundings.
pub trait Surroundings {
    /// `name` is an environment variable's, or is made of one of this module's constants.
    fn variable(&self, name: &str) -> Option<String>;

    fn exists(&self, path: &Path) -> bool;
}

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
    let projects = members(&file["projects"]).map(|(_, project)| project);
    let places = Vec::from_iter([&file, &file["mcp"]].into_iter().chain(projects));
    let servers = places
        .iter()
        .flat_map(|place| members(&place["mcpServers"]).chain(members(&place["servers"])));
    let servers = Vec::from_iter(servers);
    if servers.is_empty() {
        return Err("it has no server under `mcpServers` or `servers`".into());
    }
    if servers.len() > MAX_SERVERS {
        return Err(format!("it has more than {MAX_SERVERS} servers"));
    }
    let inputs = places
        .iter()
        .filter_map(|place| place["inputs"].as_array())
        .flatten();
    let defaults = HashMap::from_iter(
        inputs.filter_map(|input| input["id"].as_str().zip(input["default"].as_str())),
    );
    let mut slugs = HashSet::new();
    let mut entries = Vec::new();
    for (index, (name, entry)) in servers.iter().enumerate() {
        if servers[..index].contains(&(name, entry)) {
            continue;
        }
        let mut reader = EntryReader {
            entry,
            defaults: &defaults,
            spent: Cell::new(0),
            surroundings,
            is_writable,
            warnings: Vec::new(),
        };
        entries.push(Entry {
            name: truncate(name, 200).into(),
            slug: free_slug(name, &mut slugs),
            config: reader.config(),
            warnings: reader.warnings,
        });
    }
    let is_vs_code = places.iter().any(|place| place["servers"].is_object());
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

struct EntryReader<'a> {
    entry: &'a Value,
    /// Those of the file's inputs, by id.
    defaults: &'a HashMap<&'a str, &'a str>,
    spent: Cell<usize>,
    surroundings: &'a dyn Surroundings,
    is_writable: bool,
    warnings: Vec<String>,
}

impl EntryReader<'_> {
    fn config(&mut self) -> Result<Value, String> {
        let entry = self.entry;
        if entry["disabled"] == true || entry["enabled"] == false {
            return Err("it is disabled in this file".into());
        }
        if !entry["command"].is_null() {
            return self.process();
        }
        let url = ["url", "serverUrl", "httpUrl"]
            .iter()
            .find_map(|key| entry.get(key));
        let url = self.shown_text("url", url.ok_or("it has neither `command` nor `url`")?)?;
        let mut headers = self.secrets("headers")?;
        headers.retain(|name, value| {
            value != ""
                && !name.eq_ignore_ascii_case("accept")
                && !name.eq_ignore_ascii_case("content-type")
        });
        Ok(json!({"url": url, "headers": headers}))
    }

    fn process(&mut self) -> Result<Value, String> {
        let entry = self.entry;
        let mut words = vec![self.shown_text("command", &entry["command"])?];
        if !entry["args"].is_null() {
            for argument in entry["args"].as_array().ok_or("`args` is not a list")? {
                words.push(self.shown_text("args", argument)?);
            }
        }
        // Cursor takes a whole command line, and files from Windows wrap the command in its shell.
        if words[0].contains(' ') && !self.surroundings.exists(words[0].as_ref()) {
            let split = shlex::split(&words[0]).ok_or("`command` has an unclosed quote")?;
            words.splice(..1, split);
        }
        if words.len() > 2 && words[0] == "cmd" && words[1].eq_ignore_ascii_case("/c") {
            words.drain(..2);
        }
        let folder = entry
            .get("cwd")
            .map(|folder| self.text("cwd", folder))
            .transpose()?;
        let words = Vec::from_iter(
            words
                .iter()
                .map(|word| self.with_absolute_path(word, folder.as_deref())),
        );
        let (command, args) = words.split_first().ok_or("`command` is empty")?;
        if command.ends_with("docker") || command.ends_with("podman") {
            self.warnings.push("a container engine is out of a sandbox's reach, so this server needs `sandbox: false`".into());
        }
        let mut env = self.env_file()?;
        env.extend(self.secrets("env")?);
        Ok(json!({"command": command, "args": args, "env": env, "sandbox": self.sandbox(args)}))
    }

    /// A server starts in a home of its own, so `~` and relative paths would mean something else there.
    fn with_absolute_path(&self, word: &str, folder: Option<&str>) -> String {
        let (flag, path) = split_flag(word);
        let variable = |name| self.surroundings.variable(name).map(PathBuf::from);
        let absolute = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => {
                variable(USER_HOME).map(|home| home.join(rest.trim_start_matches('/')))
            }
            _ if path.starts_with('/') || !path.contains(['/', '.']) => None,
            _ => {
                let joined = variable(WORKSPACE_FOLDER)
                    .unwrap_or_default()
                    .join(folder.unwrap_or_default())
                    .join(path);
                Some(joined)
                    .filter(|joined| joined.is_absolute() && self.surroundings.exists(joined))
            }
        };
        absolute.map_or_else(
            || word.to_owned(),
            |path| format!("{flag}{}", without_dots(&path).display()),
        )
    }

    fn sandbox(&mut self, args: &[String]) -> Value {
        let mut read = Vec::new();
        let mut write = Vec::new();
        let paths = args
            .iter()
            .map(|argument| Path::new(split_flag(argument).1));
        for path in paths.filter(|path| path.is_absolute()).map(without_dots) {
            let is_script = path.extension().is_some_and(|extension| {
                ["js", "mjs", "cjs", "ts", "py"]
                    .iter()
                    .any(|known| extension == *known)
            });
            if !self.surroundings.exists(&path) {
                self.warnings.push(format!(
                    "{} is no file or folder on toolgate's machine, so the server cannot read it",
                    path.display()
                ));
            } else if is_script {
                read.push(self.project_of(&path).unwrap_or(&path).to_owned());
            } else if self.is_writable {
                write.push(path);
            } else {
                self.warnings.push(format!(
                    "it can read {}, but not write there until that is in `sandbox.write`",
                    path.display()
                ));
                read.push(path);
            }
        }
        let lists = [("read", read), ("write", write)]
            .into_iter()
            .filter(|(_, paths)| !paths.is_empty());
        lists.map(|(key, paths)| (key, json!(paths))).collect()
    }

    /// The folder that has a script's own modules and its packages.
    fn project_of<'p>(&self, script: &'p Path) -> Option<&'p Path> {
        let home = self.surroundings.variable(USER_HOME).map(PathBuf::from);
        let mut folders = script
            .ancestors()
            .skip(1)
            .take(3)
            .take_while(|folder| Some(*folder) != home.as_deref());
        folders.find(|folder| {
            ["package.json", "pyproject.toml"]
                .iter()
                .any(|file| self.surroundings.exists(&folder.join(file)))
        })
    }

    fn secrets(&self, key: &str) -> Result<Map<String, Value>, String> {
        let given = &self.entry[key];
        if !given.is_object() && !given.is_null() {
            return Err(format!("`{key}` is not an object"));
        }
        let mut secrets = Map::new();
        for (name, value) in members(given).filter(|(_, value)| !value.is_null()) {
            secrets.insert(
                name.clone(),
                as_secret(&self.text(&member_path(key, name), value)?),
            );
        }
        Ok(secrets)
    }

    fn env_file(&self) -> Result<Map<String, Value>, String> {
        let Some(path) = self.entry.get("envFile") else {
            return Ok(Map::new());
        };
        let path = self.text("envFile", path)?;
        let text = self.surroundings.variable(&format!("{ENV_FILE}{path}"));
        let text = text.ok_or_else(|| format!("cannot read its `envFile` {path}"))?;
        self.spend(&text)?;
        let lines = text
            .lines()
            .map(|line| line.trim().trim_start_matches("export "))
            .filter(|line| !line.starts_with('#'));
        let variables = lines
            .filter_map(|line| line.split_once('='))
            .map(|(name, value)| {
                let value = value.trim();
                let quoted = ['"', '\'']
                    .into_iter()
                    .find_map(|quote| Some(value.strip_prefix(quote)?.rsplit_once(quote)?.0));
                let bare = value.split(" #").next().unwrap_or_default();
                (name.trim().to_owned(), as_secret(quoted.unwrap_or(bare)))
            });
        Ok(variables.collect())
    }

    /// For a key that is not stored as a secret.
    fn shown_text(&mut self, key: &str, value: &Value) -> Result<String, String> {
        let variables = value.as_str().unwrap_or_default().split("${").skip(1);
        let mut names = variables.filter_map(|rest| rest.split('}').next());
        if let Some(name) = names.find(|name| {
            ![WORKSPACE_FOLDER, USER_HOME, "/"]
                .iter()
                .any(|known| name.starts_with(known))
        }) {
            self.warnings.push(format!(
                "the value of ${{{name}}} is in `{key}`, which the workspace's admins can read"
            ));
        }
        self.text(key, value)
    }

    /// With its variables filled in.
    fn text(&self, key: &str, value: &Value) -> Result<String, String> {
        let mut rest = match value {
            Value::String(text) => text.as_str(),
            Value::Number(_) | Value::Bool(_) => &value.to_string(),
            _ => return Err(format!("`{key}` is not text")),
        };
        self.spend(rest)?;
        let mut text = String::new();
        while let Some((before, after)) = rest.split_once("${")
            && let Some((name, after)) = after.split_once('}')
        {
            let missing = || format!("`{key}` needs a value for ${{{}}}", truncate(name, 80));
            let value = self.variable(name).ok_or_else(missing)?;
            self.spend(&value)?;
            text.extend([before, &value]);
            rest = after;
        }
        Ok(text + rest)
    }

    fn spend(&self, text: &str) -> Result<(), String> {
        self.spent.set(self.spent.get() + text.len().max(MIN_COST));
        if self.spent.get() > MAX_ENTRY_LEN {
            return Err(format!(
                "it is larger than {} KB, with its variables",
                MAX_ENTRY_LEN >> 10
            ));
        }
        Ok(())
    }

    fn variable(&self, written: &str) -> Option<String> {
        let (name, default) = written
            .split_once(":-")
            .map_or((written, None), |(name, default)| (name, Some(default)));
        let default = default.or_else(|| self.defaults.get(name.strip_prefix(INPUT)?).copied());
        let value = match name {
            "/" | "pathSeparator" => Some("/".into()),
            "workspaceFolderBasename" => self
                .surroundings
                .variable(WORKSPACE_FOLDER)
                .and_then(|folder| Some(folder.rsplit('/').next()?.into())),
            _ => self
                .surroundings
                .variable(name.strip_prefix("env:").unwrap_or(name)),
        };
        value.or(default.map(str::to_owned))
    }
}

/// A secret cannot be empty.
fn as_secret(value: &str) -> Value {
    if value.trim().is_empty() {
        json!("")
    } else {
        json!({ "secret": value })
    }
}

/// Splits `--root=/srv` after its `=`.
fn split_flag(argument: &str) -> (&str, &str) {
    let end = argument.find('=').filter(|_| argument.starts_with('-'));
    argument.split_at(end.map_or(0, |end| end + 1))
}

fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(plain.pop()),
            part => plain.push(part),
        }
    }
    plain
}
