//! Reads a config file, and replaces each `{file: ...}` and `{env: ...}` reference with its content.
//!
//! That happens here and never in the server, where it would let a tenant read the server's files and environment.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use serde_json::Value;
use url::Url;

use crate::admin::apply::check_offline;
use crate::config::{Config, Diagnostic, Reader};
use crate::json::{DuplicateKeys, decode_text, locate, member_path, read_document};
use crate::openapi::{MAX_SPEC_LEN, bundle, read_spec};

const MAX_FILE_LEN: usize = 256 << 20;
/// It has the form that every kind of `auth` takes.
const PLACEHOLDER: &str = "not-checked:not-checked";

pub struct ConfigFile {
    path: PathBuf,
    text: String,
}

pub struct LoadedConfig {
    pub file: ConfigFile,
    /// The file's content, with its `{file: ...}` and `{env: ...}` references resolved.
    pub document: Value,
    pub config: Config,
    pub diagnostics: Vec<Diagnostic>,
    /// How many secrets have a placeholder.
    pub missing_secrets: usize,
}

/// What becomes of a secret whose variable or file is not there.
#[derive(Clone, Copy, PartialEq)]
pub enum MissingSecret {
    Mistake,
    /// For a config that is only checked.
    Placeholder,
}

impl ConfigFile {
    /// Returns the document to send to a server. If loading it yields a diagnostic, the error lists all that can be
    /// found offline.
    pub fn read(path: &Path) -> anyhow::Result<(Self, Value)> {
        let LoadedConfig {
            file,
            document,
            config,
            mut diagnostics,
            ..
        } = Self::load(path, MissingSecret::Mistake)?;
        if diagnostics.is_empty() {
            return Ok((file, document));
        }
        let checked = tokio::task::block_in_place(|| {
            tokio::runtime::Handle::current().block_on(check_offline(&config))
        });
        diagnostics.extend(checked.diagnostics);
        Err(file.to_error(&diagnostics, ""))
    }

    pub fn load(path: &Path, missing_secret: MissingSecret) -> anyhow::Result<LoadedConfig> {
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
            diagnostics: Vec::new(),
            missing_secret,
            missing_secrets: 0,
        };
        resolver.resolve_config(&mut document);
        let mut diagnostics = resolver.diagnostics;
        let (config, mut schema_diagnostics) = Reader::read::<Config>(&document, "");
        // An unresolved reference also has the wrong type. Report only the first of the two.
        schema_diagnostics.retain(|found| {
            !diagnostics
                .iter()
                .any(|unresolved| found.path.starts_with(&unresolved.path))
        });
        diagnostics.extend(schema_diagnostics);
        Ok(LoadedConfig {
            file: Self {
                path: path.to_owned(),
                text,
            },
            document,
            config: config.unwrap_or_default(),
            diagnostics,
            missing_secrets: resolver.missing_secrets,
        })
    }

    /// Returns an error that lists the diagnostics with their positions, in file order. If there are none, its message
    /// is `fallback`.
    pub fn to_error(&self, diagnostics: &[Diagnostic], fallback: &str) -> anyhow::Error {
        let paths: Vec<_> = diagnostics
            .iter()
            .map(|diagnostic| diagnostic.path.as_str())
            .collect();
        let mut located: Vec<_> = locate(&self.text, &paths)
            .into_iter()
            .map(|position| position.map_or((1, 1), |position| (position.line, position.column)))
            .zip(diagnostics)
            .collect();
        located.sort_by_key(|(position, _)| *position);

        let mut message = match diagnostics.len() {
            0 => fallback.to_owned(),
            1 => "the config has a mistake".to_owned(),
            count => format!("the config has {count} mistakes"),
        };
        for ((line, column), diagnostic) in located {
            message += &format!("\n{}:{line}:{column}: {diagnostic}", self.path.display());
        }
        anyhow!(super::printable(&message))
    }
}

struct Resolver<'a> {
    folder: &'a Path,
    diagnostics: Vec<Diagnostic>,
    missing_secret: MissingSecret,
    missing_secrets: usize,
}

/// Returns the path and value of each member of the object `parent[key]`.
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
    fn resolve_config(&mut self, config: &mut Value) {
        self.resolve_login("", config);
        for (path, source) in entries(config, "", "data_apis") {
            self.resolve_source(&path, source);
        }
        for (path, workspace) in entries(config, "", "workspaces") {
            self.resolve_login(&path, workspace);
            for section in ["connections", "mcp_servers"] {
                for (path, source) in entries(workspace, &path, section) {
                    self.resolve_source(&path, source);
                }
            }
            for (path, skill) in entries(workspace, &path, "skills") {
                if let Some(source) = skill.get_mut("source")
                    && let Some(file) = reference(source, "file")
                {
                    let text = read_text(&self.folder.join(file), MAX_FILE_LEN);
                    self.substitute(
                        source,
                        member_path(&path, "source"),
                        text.map(Value::String),
                    );
                }
            }
            for (path, webhook) in entries(workspace, &path, "webhooks") {
                self.resolve_secret(&path, webhook, "url", "https://example.com/");
                self.resolve_secret(
                    &path,
                    webhook,
                    "secret",
                    &format!("whsec_{}", "A".repeat(32)),
                );
            }
        }
    }

    fn resolve_login(&mut self, path: &str, owner: &mut Value) {
        if let Some(login) = owner.get_mut("login") {
            self.resolve_secret(&member_path(path, "login"), login, "secret", PLACEHOLDER);
        }
    }

    fn resolve_source(&mut self, path: &str, source: &mut Value) {
        if let Some(spec) = source.get_mut("openapi")
            && let Some(file) = reference(spec, "file")
        {
            let text = read_spec_file(&self.folder.join(file));
            let inline_spec = text.map(|text| Value::from_iter([("text", text)]));
            self.substitute(spec, format!("{path}.openapi"), inline_spec);
        }
        if let Some(auth) = source.get_mut("auth") {
            self.resolve_secret(&member_path(path, "auth"), auth, "secret", PLACEHOLDER);
        }
        for key in ["headers", "env"] {
            for (path, setting) in entries(source, path, key) {
                self.resolve_secret(&path, setting, "secret", PLACEHOLDER);
            }
        }
    }

    fn resolve_secret(&mut self, path: &str, owner: &mut Value, key: &str, placeholder: &str) {
        let Some(secret) = owner.get_mut(key) else {
            return;
        };
        let text = if let Some(name) = reference(secret, "env") {
            std::env::var(name).map_err(|_| format!("the environment variable {name} is not set"))
        } else if let Some(file) = reference(secret, "file") {
            read_text(&self.folder.join(file), 1 << 20)
        } else {
            return;
        };
        // A CI system gives a secret that it withholds as an empty variable.
        let is_missing = !text.as_ref().is_ok_and(|text| !text.trim().is_empty());
        if is_missing && self.missing_secret == MissingSecret::Placeholder {
            *secret = placeholder.into();
            self.missing_secrets += 1;
            return;
        }
        self.substitute(secret, member_path(path, key), text.map(Value::String));
    }

    fn substitute(&mut self, target: &mut Value, path: String, resolved: Result<Value, String>) {
        match resolved {
            Ok(value) => *target = value,
            Err(message) => self.diagnostics.push(Diagnostic::new(path, message)),
        }
    }
}

/// Returns `text` if `value` is exactly `{key: text}`.
fn reference<'v>(value: &'v Value, key: &str) -> Option<&'v str> {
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

/// Returns the text of an OpenAPI spec, bundled with any other local files that it refers to.
pub fn read_spec_file(path: &Path) -> Result<String, String> {
    let text = read_text(path, MAX_SPEC_LEN)?;
    // The spec is parsed again when it is compiled, so parse it here only if a `$ref` may point to another file.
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
    let mut remaining_len = MAX_SPEC_LEN;
    let is_bundled = bundle(&mut root, &location, |file| {
        let path = file.to_file_path().ok()?;
        // A vendor's spec must not be able to include other files, such as a private key.
        if !has_spec_extension(&path) {
            return None;
        }
        let part = read_text(&path, remaining_len).and_then(|text| {
            remaining_len = remaining_len.saturating_sub(text.len());
            read_spec(&text).map_err(|error| format!("{}: {error}", path.display()))
        });
        if let Err(cause) = &part {
            super::warn(cause);
        }
        part.ok()
    });
    Ok(if is_bundled { root.to_string() } else { text })
}

pub fn has_spec_extension(path: &Path) -> bool {
    let Some(extension) = path.extension() else {
        return false;
    };
    ["json", "yaml", "yml"]
        .iter()
        .any(|known| extension.eq_ignore_ascii_case(known))
}
