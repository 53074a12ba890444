//! Fills in the variables in the texts of one entry.

use std::cell::Cell;
use std::collections::HashMap;
use std::path::Path;

use serde_json::Value;

use crate::json::truncate;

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

pub(super) struct Variables<'a> {
    pub surroundings: &'a dyn Surroundings,
    /// Those of the file's inputs, by id.
    pub defaults: &'a HashMap<&'a str, &'a str>,
    pub spent: Cell<usize>,
}

impl Variables<'_> {
    /// With its variables filled in.
    pub fn text(&self, key: &str, value: &Value) -> Result<String, String> {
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

    pub fn spend(&self, text: &str) -> Result<(), String> {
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
