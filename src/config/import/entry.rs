//! Reads one server of a client's file.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::paths::Paths;
use super::variables::{ENV_FILE, USER_HOME, Variables, WORKSPACE_FOLDER};
use crate::config::credentials::{
    is_credential_argument, is_private_url, looks_random, names_credential,
};
use crate::json::member_path;

pub(super) struct EntryReader<'a> {
    pub entry: &'a Value,
    /// The folder of the project under which the file has it, if any.
    pub project: &'a str,
    pub variables: Variables<'a>,
    pub is_writable: bool,
    pub warnings: Vec<String>,
}

impl EntryReader<'_> {
    pub fn config(&mut self) -> Result<Value, String> {
        let entry = self.entry;
        if !entry["command"].is_null() {
            return self.process();
        }
        let url = ["url", "serverUrl", "httpUrl"]
            .iter()
            .find_map(|key| entry.get(key));
        let url = self.shown_text("url", url.ok_or("it has neither `command` nor `url`")?)?;
        let is_own = |name: &str| {
            ["accept", "content-type"]
                .iter()
                .any(|own| name.eq_ignore_ascii_case(own))
        };
        let headers = self
            .texts("headers")?
            .into_iter()
            .filter(|(name, value)| !value.trim().is_empty() && !is_own(name));
        let headers =
            Map::from_iter(headers.map(|(name, value)| (name, json!({ "secret": value }))));
        Ok(json!({"url": url, "headers": headers}))
    }

    fn process(&mut self) -> Result<Value, String> {
        let cwd = self
            .entry
            .get("cwd")
            .map(|folder| self.variables.text("cwd", folder))
            .transpose()?;
        let mut paths = Paths {
            surroundings: self.variables.surroundings,
            base: self.project.into(),
        };
        let cwd = cwd
            .map(|folder| paths.with_absolute_path(&format!("{}/", folder.trim_end_matches('/'))));
        paths.base.extend(&cwd);
        let words = Vec::from_iter(
            self.command_line()?
                .iter()
                .map(|word| paths.with_absolute_path(word)),
        );
        let (command, args) = words.split_first().ok_or("`command` is empty")?;
        if command.ends_with("docker") || command.ends_with("podman") {
            self.warnings.push("a container engine is out of a sandbox's reach, so this server needs `sandbox: false`".into());
        }
        if words
            .windows(2)
            .any(|pair| is_credential_argument(&pair[0], &pair[1]))
        {
            self.warnings.push(
                "`args` seems to hold a credential, which the workspace's admins can read".into(),
            );
        }
        let mut env = Map::new();
        for (name, value) in self.env_file()?.into_iter().chain(self.texts("env")?) {
            if value.starts_with('/')
                && !value.contains(':')
                && !args
                    .iter()
                    .any(|path| path.starts_with('/') && Path::new(&value).starts_with(path))
            {
                self.warnings.push(format!("{name} is a path, which it can use only if that is in `sandbox.read` or `sandbox.write`"));
            }
            let variable = as_variable(&name, &value);
            env.insert(name, variable);
        }
        let sandbox = paths.sandbox(args, cwd.as_deref(), self.is_writable, &mut self.warnings);
        Ok(json!({"command": command, "args": args, "cwd": cwd, "env": env, "sandbox": sandbox}))
    }

    fn command_line(&mut self) -> Result<Vec<String>, String> {
        let entry = self.entry;
        let mut words = vec![self.shown_text("command", &entry["command"])?];
        if !entry["args"].is_null() {
            for argument in entry["args"].as_array().ok_or("`args` is not a list")? {
                words.push(self.shown_text("args", argument)?);
            }
        }
        // Cursor takes a whole command line, and files from Windows wrap the command in its shell.
        if words[0].contains(' ') && !self.variables.surroundings.exists(words[0].as_ref()) {
            let split = shlex::split(&words[0]).ok_or("`command` has an unclosed quote")?;
            words.splice(..1, split);
        }
        if words.len() > 2 && words[0] == "cmd" && words[1].eq_ignore_ascii_case("/c") {
            words.drain(..2);
        }
        Ok(words)
    }

    fn texts(&self, key: &str) -> Result<Vec<(String, String)>, String> {
        let given = &self.entry[key];
        if !given.is_object() && !given.is_null() {
            return Err(format!("`{key}` is not an object"));
        }
        let given = given
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null());
        given
            .map(|(name, value)| {
                Ok((
                    name.clone(),
                    self.variables.text(&member_path(key, name), value)?,
                ))
            })
            .collect()
    }

    fn env_file(&self) -> Result<Vec<(String, String)>, String> {
        let Some(path) = self.entry.get("envFile") else {
            return Ok(Vec::new());
        };
        let path = self.variables.text("envFile", path)?;
        let text = self
            .variables
            .surroundings
            .variable(&format!("{ENV_FILE}{path}"));
        let text = text.ok_or_else(|| format!("cannot read its `envFile` {path}"))?;
        self.variables.spend(&text)?;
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
                (name.trim().to_owned(), quoted.unwrap_or(bare).to_owned())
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
        self.variables.text(key, value)
    }
}

/// Every variable is stored as a secret, unless it is empty. But masking a region or a name would corrupt results.
fn as_variable(name: &str, value: &str) -> Value {
    let is_path = value.starts_with('/') && !looks_random(value);
    match value.trim() {
        "" => json!(""),
        _ if !is_path
            && (names_credential(name) || looks_random(value) || is_private_url(value)) =>
        {
            json!({ "secret": value })
        }
        _ => json!({"secret": value, "masked": false}),
    }
}
