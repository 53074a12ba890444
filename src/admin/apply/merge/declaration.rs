//! A resource as a flat list of fields, each of which a file or a person changes as a whole.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::config::{
    Agent, Auth, CodeExecution, Digest, HeaderSetting, LeadList, Login, McpServer, Quotas, Secret,
    Secrets, Site, Skill, Source, Spec, Webhook, WorkspaceDb, WorkspaceSettings, hex,
};
use crate::providers::api::{SourceState, SpecOrigin};
use crate::store::baselines::{Baseline, Digests};
use crate::store::resources::{Kind, Resource};
use crate::store::{Cipher, StoreError};

/// The name of the field that stands for a source's spec.
pub const SPEC: &str = "openapi";
const URL_SECRET_PATH: &str = "url";
/// Mappings whose members are merged one by one. Any other mapping, such as `auth`, is one field, because its members
/// make sense only together.
const SPLIT_MAPPINGS: [&str; 10] = [
    "budget",
    "user_budget",
    "members",
    "workspace_db",
    "code_execution",
    "files",
    "quotas",
    "headers",
    "env",
    "overrides",
];

pub struct Declaration {
    /// By `key` or `key.member`. A field that is at its default may be absent.
    pub fields: BTreeMap<String, Value>,
    secrets: Secrets,
    kind: Kind,
}

impl Declaration {
    pub fn of<T: Declared>(kind: Kind, resource: &T) -> Self {
        let spec = resource.spec().map(|spec| match spec {
            Spec::Url(url) => json!({ "url": url }),
            Spec::Inline(text) | Spec::Text(text) => hex(&Digest::of(&**text).0).into(),
        });
        let secrets = resource.secrets().cloned().unwrap_or_default();
        Self::new(kind, json!(resource), spec, secrets)
    }

    pub fn of_row(row: &Resource, cipher: &Cipher) -> Result<Self, StoreError> {
        let mut spec = None;
        if row.kind.source().is_some() {
            spec = match row.state::<SourceState>()?.spec {
                SpecOrigin::Url(url) => Some(json!({ "url": url })),
                SpecOrigin::Inline | SpecOrigin::Text => {
                    row.spec_digest.map(|digest| hex(&digest).into())
                }
            };
        }
        Ok(Self::new(row.kind, row.body()?, spec, row.secrets(cipher)?))
    }

    pub fn of_body(kind: Kind, body: Value) -> Self {
        Self::new(kind, body, None, Secrets::default())
    }

    fn new(kind: Kind, body: Value, spec: Option<Value>, secrets: Secrets) -> Self {
        // A body either omits these mappings or has all their members. The defaults make both forms compare equal.
        let defaults = match kind {
            Kind::Agent => {
                json!({"workspace_db": WorkspaceDb::default(), "code_execution": CodeExecution::default()})
            }
            Kind::Workspace => json!({"quotas": Quotas::default()}),
            _ => Value::Null,
        };
        let mut fields = BTreeMap::new();
        if let Some(spec) = spec {
            fields.insert(SPEC.to_owned(), spec);
        }
        for (key, value) in members(defaults).into_iter().chain(members(body)) {
            if SPLIT_MAPPINGS.contains(&key.as_str()) {
                for (member, value) in members(value) {
                    fields.insert(format!("{key}.{member}"), value);
                }
            } else {
                fields.insert(key, value);
            }
        }
        Self {
            fields,
            secrets,
            kind,
        }
    }

    /// The value of a field. Null stands for an absent one.
    pub fn field(&self, name: &str) -> &Value {
        self.fields.get(name).unwrap_or(&Value::Null)
    }

    pub fn digests(&self) -> Baseline {
        let fields = self
            .fields
            .iter()
            .map(|(name, value)| (name.clone(), field_digest(name, value)))
            .collect();

        let mut secrets = Digests::new();
        let mut add = |path: String, secret: &Secret| {
            secrets.insert(path, digest(&secret.expose().into()));
        };
        if let Some(secret) = &self.secrets.auth {
            add(self.auth_secret_path().to_owned(), secret);
        }
        if let Some(secret) = &self.secrets.url {
            add(URL_SECRET_PATH.to_owned(), secret);
        }
        for (header, secret) in &self.secrets.headers {
            add(header_secret_path(header), secret);
        }
        for (name, secret) in &self.secrets.env {
            add(variable_secret_path(name), secret);
        }
        Baseline { fields, secrets }
    }

    /// `path` is the secret's key in [`Self::digests`].
    pub fn remove_secret(&mut self, path: &str) {
        if path == self.auth_secret_path() {
            self.secrets.auth = None;
        } else if path == URL_SECRET_PATH {
            self.secrets.url = None;
        } else {
            self.secrets
                .headers
                .retain(|header, _| header_secret_path(header) != path);
            self.secrets
                .env
                .retain(|name, _| variable_secret_path(name) != path);
        }
    }

    fn auth_secret_path(&self) -> &'static str {
        if matches!(self.kind, Kind::Webhook | Kind::Login) {
            "secret"
        } else {
            "auth.secret"
        }
    }

    pub fn into_resource<T: Declared>(self, spec: Option<Spec>) -> Result<T, StoreError> {
        let mut body = json!({});
        for (name, value) in self.fields.into_iter().filter(|(name, _)| name != SPEC) {
            match name.split_once('.') {
                Some((key, member)) => body[key][member] = value,
                None => body[name] = value,
            }
        }
        let mut resource: T = serde_json::from_str(&body.to_string())?;
        resource.attach(spec, self.secrets);
        Ok(resource)
    }
}

fn header_secret_path(header: &str) -> String {
    format!("headers.{header}.secret")
}

fn variable_secret_path(name: &str) -> String {
    format!("env.{name}.secret")
}

/// A program's arguments are the one list of strings whose order counts.
fn field_digest(name: &str, value: &Value) -> String {
    match name {
        "args" => digest(&value.to_string().into()),
        _ => digest(value),
    }
}

fn members(value: Value) -> Map<String, Value> {
    if let Value::Object(members) = value {
        members
    } else {
        Map::new()
    }
}

/// Ignores the order of keys, and of the strings in a list, because the dashboard preserves neither.
fn digest(value: &Value) -> String {
    let mut value = value.clone();
    value.sort_all_objects();
    if let Some(names) = value.as_array_mut()
        && names.iter().all(Value::is_string)
    {
        names.sort_by(|one, other| one.as_str().cmp(&other.as_str()));
    }
    hex(&Digest::of(value.to_string()).0[..16])
}

/// A resource that a file can declare. Its spec and its secrets are not in its serialized body, so they are read and
/// attached separately.
pub trait Declared: Serialize + DeserializeOwned {
    fn spec(&self) -> Option<&Spec> {
        None
    }

    fn secrets(&self) -> Option<&Secrets> {
        None
    }

    fn attach(&mut self, _spec: Option<Spec>, _secrets: Secrets) {}
}

impl Declared for WorkspaceSettings {}
impl Declared for Agent {}
impl Declared for Site {}
impl Declared for Skill {}
impl Declared for LeadList {}

impl Declared for Source {
    fn spec(&self) -> Option<&Spec> {
        self.openapi.as_ref()
    }

    fn secrets(&self) -> Option<&Secrets> {
        Some(&self.secrets)
    }

    /// Drops each secret whose auth scheme or header is no longer configured.
    fn attach(&mut self, spec: Option<Spec>, mut secrets: Secrets) {
        if self.auth == Auth::None {
            secrets.auth = None;
        }
        secrets
            .headers
            .retain(|name, _| self.headers.get(name) == Some(&HeaderSetting::Secret {}));
        self.openapi = spec;
        self.secrets = secrets;
    }
}

impl Declared for McpServer {
    fn secrets(&self) -> Option<&Secrets> {
        self.source.secrets()
    }

    fn attach(&mut self, _spec: Option<Spec>, mut secrets: Secrets) {
        secrets.env.retain(|name, _| self.process.has_secret(name));
        self.source.attach(None, secrets);
    }
}

impl Declared for Webhook {
    fn secrets(&self) -> Option<&Secrets> {
        Some(&self.secrets)
    }

    fn attach(&mut self, _spec: Option<Spec>, secrets: Secrets) {
        self.secrets = secrets;
    }
}

impl Declared for Login {
    fn secrets(&self) -> Option<&Secrets> {
        Some(&self.secrets)
    }

    fn attach(&mut self, _spec: Option<Spec>, secrets: Secrets) {
        self.secrets = secrets;
    }
}
