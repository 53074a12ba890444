//! Reads a config file, and puts the content of each `{file: ...}` and `{env: ...}` in its place.
//!
//! That happens here and never in the server, where it would let a tenant read the server's files and environment.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use serde_json::{Value, json};
use url::Url;

use crate::admin::apply::check_offline;
use crate::config::{Config, Diagnostic, Reader};
use crate::json::{DuplicateKeys, decode_text, locate, member_path, read_document};
use crate::openapi::{MAX_SPEC_LEN, bundle, read_spec};

const MAX_FILE_LEN: usize = 256 << 20;

pub struct ConfigFile {
    path: PathBuf,
    text: String,
}

impl ConfigFile {
    /// Gives the document to send to a server. If reading it finds a mistake, the error lists every one that can be
    /// found offline.
    pub fn read(path: &Path) -> anyhow::Result<(Self, Value)> {
        let (file, document, config, mut problems) = Self::load(path)?;
        if problems.is_empty() {
            return Ok((file, document));
        }
        let checked = tokio::task::block_in_place(|| {
            tokio::runtime::Handle::current().block_on(check_offline(&config))
        });
        problems.extend(checked.diagnostics);
        Err(file.refusal(&problems, ""))
    }

    pub fn load(path: &Path) -> anyhow::Result<(Self, Value, Config, Vec<Diagnostic>)> {
        let text = read_text(path, MAX_FILE_LEN).map_err(anyhow::Error::msg)?;
        let mut document =
            read_document(&text, DuplicateKeys::Refused).map_err(|error| match error.position {
                Some(at) => anyhow!(
                    "{}:{}:{}: {}",
                    path.display(),
                    at.line,
                    at.column,
                    error.message
                ),
                None => anyhow!("{}: {error}", path.display()),
            })?;
        if document.is_null() {
            anyhow::bail!("{}: the file is empty", path.display());
        }
        let mut resolver = Resolver {
            folder: path.parent().unwrap_or(Path::new("")),
            problems: Vec::new(),
        };
        resolver.config(&mut document);
        let mut problems = resolver.problems;
        let (config, more) = Reader::read::<Config>(&document, "");
        // What could not be resolved is reported once.
        let more: Vec<_> = more
            .into_iter()
            .filter(|found| {
                !problems
                    .iter()
                    .any(|known| found.path.starts_with(&known.path))
            })
            .collect();
        problems.extend(more);
        Ok((
            Self {
                path: path.to_owned(),
                text,
            },
            document,
            config.unwrap_or_default(),
            problems,
        ))
    }

    /// Each problem with its file, line and key, in the file's order; or `otherwise`, if there are none.
    pub fn refusal(&self, problems: &[Diagnostic], otherwise: &str) -> anyhow::Error {
        let positions = locate(
            &self.text,
            &Vec::from_iter(problems.iter().map(|problem| problem.path.as_str())),
        );
        let mut lines: Vec<_> = positions
            .into_iter()
            .map(|at| at.map_or((1, 1), |at| (at.line, at.column)))
            .zip(problems)
            .collect();
        lines.sort_by_key(|(at, _)| *at);
        let lines = lines.iter().map(|((line, column), problem)| {
            format!("\n{}:{line}:{column}: {problem}", self.path.display())
        });
        let message = match problems.len() {
            0 => otherwise.to_owned(),
            1 => format!("the config has a mistake{}", lines.collect::<String>()),
            count => format!(
                "the config has {count} mistakes{}",
                lines.collect::<String>()
            ),
        };
        anyhow!(super::printable(&message))
    }
}

struct Resolver<'a> {
    folder: &'a Path,
    problems: Vec<Diagnostic>,
}

fn entries<'v>(
    parent: &'v mut Value,
    path: &str,
    key: &str,
) -> impl Iterator<Item = (String, &'v mut Value)> + use<'v> {
    let path = member_path(path, key);
    let members = parent
        .get_mut(key)
        .and_then(Value::as_object_mut)
        .into_iter()
        .flatten();
    members.map(move |(name, value)| (member_path(&path, name), value))
}

impl Resolver<'_> {
    fn config(&mut self, config: &mut Value) {
        entries(config, "", "data_apis").for_each(|(path, source)| self.source(&path, source));
        for (path, workspace) in entries(config, "", "workspaces") {
            for section in ["connections", "mcp_servers"] {
                entries(workspace, &path, section)
                    .for_each(|(path, source)| self.source(&path, source));
            }
            for (path, skill) in entries(workspace, &path, "skills") {
                let Some(source) = skill.get_mut("source") else {
                    continue;
                };
                let text = only(source, "file")
                    .map(|file| Ok(json!(read_text(&self.folder.join(file), MAX_FILE_LEN)?)));
                self.put(source, member_path(&path, "source"), text);
            }
            for (path, webhook) in entries(workspace, &path, "webhooks") {
                ["url", "secret"]
                    .into_iter()
                    .for_each(|key| self.secret(&path, webhook, key));
            }
        }
    }

    fn source(&mut self, path: &str, source: &mut Value) {
        if let Some(spec) = source.get_mut("openapi") {
            let text = only(spec, "file").map(|file| read_spec_file(&self.folder.join(file)));
            self.put(
                spec,
                format!("{path}.openapi"),
                text.map(|text| Ok(Value::from_iter([("text", text?)]))),
            );
        }
        if let Some(auth) = source.get_mut("auth") {
            self.secret(&member_path(path, "auth"), auth, "secret");
        }
        entries(source, path, "headers")
            .for_each(|(path, header)| self.secret(&path, header, "secret"));
    }

    fn secret(&mut self, path: &str, owner: &mut Value, key: &str) {
        let Some(secret) = owner.get_mut(key) else {
            return;
        };
        let variable = |name| {
            std::env::var(name).map_err(|_| format!("the environment variable {name} is not set"))
        };
        let file = |name| read_text(&self.folder.join(name), 1 << 20);
        let text = only(secret, "env")
            .map(variable)
            .or_else(|| only(secret, "file").map(file));
        self.put(
            secret,
            member_path(path, key),
            text.map(|text| Ok(json!(text?))),
        );
    }

    fn put(&mut self, place: &mut Value, path: String, resolved: Option<Result<Value, String>>) {
        match resolved {
            Some(Ok(value)) => *place = value,
            Some(Err(message)) => self.problems.push(Diagnostic::new(path, message)),
            None => {}
        }
    }
}

/// The text of `{key: text}`.
fn only<'v>(value: &'v Value, key: &str) -> Option<&'v str> {
    value
        .as_object()
        .filter(|members| members.len() == 1)?
        .get(key)?
        .as_str()
}

fn read_text(path: &Path, limit: usize) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes));
    match read {
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
        Ok(len) if len > limit => Err(format!(
            "{} is larger than the limit of {} MB",
            path.display(),
            limit >> 20
        )),
        Ok(_) => decode_text(&bytes)
            .map(Into::into)
            .map_err(|error| format!("{}: {error}", path.display())),
    }
}

/// The file's own text, unless it refers to other local files, which are then bundled with it.
pub fn read_spec_file(path: &Path) -> Result<String, String> {
    let text = read_text(path, MAX_SPEC_LEN)?;
    // Whoever compiles the spec parses it, so that is done here only if some reference may leave the file.
    let is_local = |(at, _)| {
        text[at..]["$ref".len()..]
            .trim_start_matches(['"', '\'', ':', ' '])
            .starts_with('#')
    };
    if text.match_indices("$ref").all(is_local) {
        return Ok(text);
    }
    let mut root = read_spec(&text).map_err(|error| format!("{}: {error}", path.display()))?;
    let Some(location) = path
        .canonicalize()
        .ok()
        .and_then(|path| Url::from_file_path(path).ok())
    else {
        return Ok(text);
    };
    let mut budget = MAX_SPEC_LEN;
    let is_bundled = bundle(&mut root, &location, |file| {
        // A vendor's spec must not be able to pull in, say, a key file, so only spec files are read.
        let is_spec = |end: &std::ffi::OsStr| {
            ["json", "yaml", "yml"]
                .iter()
                .any(|known| end.eq_ignore_ascii_case(known))
        };
        let path = file
            .to_file_path()
            .ok()
            .filter(|path| path.extension().is_some_and(is_spec))?;
        let part = read_text(&path, budget).and_then(|text| {
            budget = budget.saturating_sub(text.len());
            read_spec(&text).map_err(|error| format!("{}: {error}", path.display()))
        });
        part.map_err(|cause| super::warn(&cause)).ok()
    });
    Ok(if is_bundled { root.to_string() } else { text })
}
