//! A resource as a flat list of fields, each of which a file or a person changes as a whole.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::config::{
    Agent, Auth, CodeExecution, Digest, HeaderSetting, LeadList, McpServer, Quotas, Secret,
    Secrets, Site, Skill, Source, Spec, Webhook, WorkspaceDb, WorkspaceSettings, hex,
};
use crate::providers::api::{SourceState, SpecOrigin};
use crate::store::baselines::{Baseline, Digests};
use crate::store::resources::{Kind, Resource};
use crate::store::{Cipher, StoreError};

pub const SPEC: &str = "openapi";
/// Mappings whose members are fields of their own. The parts of any other, such as `auth`, make sense only together.
const SPLIT: [&str; 7] = [
    "budget",
    "workspace_db",
    "code_execution",
    "files",
    "quotas",
    "headers",
    "overrides",
];

pub struct Declaration {
    /// By `key` or `key.member`. A field that is at its default may be absent.
    pub fields: BTreeMap<String, Value>,
    pub secrets: Secrets,
    pub kind: Kind,
}

impl Declaration {
    pub fn of<T: Declared>(kind: Kind, resource: &T) -> Self {
        let spec = resource.spec().map(|spec| match spec {
            Spec::Url(url) => json!({ "url": url }),
            Spec::Inline(text) | Spec::Text(text) => hex(&Digest::of(&**text).0).into(),
        });
        Self::new(
            kind,
            json!(resource),
            spec,
            resource.secrets().cloned().unwrap_or_default(),
        )
    }

    pub fn of_row(row: &Resource, cipher: &Cipher) -> Result<Self, StoreError> {
        let spec = match row
            .kind
            .source()
            .map(|_| row.state::<SourceState>())
            .transpose()?
        {
            Some(SourceState {
                spec: SpecOrigin::Url(url),
                ..
            }) => Some(json!({ "url": url })),
            Some(_) => row.spec_digest.map(|digest| hex(&digest).into()),
            None => None,
        };
        Ok(Self::new(row.kind, row.body()?, spec, row.secrets(cipher)?))
    }

    fn new(kind: Kind, body: Value, spec: Option<Value>, secrets: Secrets) -> Self {
        // These are left out of a body as a whole, or written with all their members.
        let defaults = match kind {
            Kind::Agent => {
                json!({"workspace_db": WorkspaceDb::default(), "code_execution": CodeExecution::default()})
            }
            Kind::Workspace => json!({"quotas": Quotas::default()}),
            _ => Value::Null,
        };
        let mut fields = BTreeMap::from_iter(spec.map(|spec| (SPEC.to_owned(), spec)));
        for (key, value) in members(defaults).into_iter().chain(members(body)) {
            if SPLIT.contains(&key.as_str()) {
                fields.extend(
                    members(value)
                        .into_iter()
                        .map(|(member, value)| (format!("{key}.{member}"), value)),
                );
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

    pub fn digests(&self) -> Baseline {
        let mut secrets = Digests::new();
        retain_secrets(&mut self.secrets.clone(), self.kind, |name, secret| {
            secrets.insert(name.to_owned(), digest(&secret.expose().into()));
            true
        });
        Baseline {
            fields: self
                .fields
                .iter()
                .map(|(name, value)| (name.clone(), digest(value)))
                .collect(),
            secrets,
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

fn members(value: Value) -> Map<String, Value> {
    if let Value::Object(members) = value {
        members
    } else {
        Map::new()
    }
}

/// The order of keys, and of the names in a list, is no change. The dashboard does not keep either.
fn digest(value: &Value) -> String {
    let mut value = value.clone();
    value.sort_all_objects();
    if let Some(names) = value
        .as_array_mut()
        .filter(|items| items.iter().all(Value::is_string))
    {
        names.sort_by(|one, other| one.as_str().cmp(&other.as_str()));
    }
    hex(&Digest::of(value.to_string()).0[..16])
}

/// Keeps those for which `keep` holds, given each one's path in its resource.
pub fn retain_secrets(
    secrets: &mut Secrets,
    kind: Kind,
    mut keep: impl FnMut(&str, &Secret) -> bool,
) {
    secrets.auth.take_if(|secret| {
        !keep(
            if kind == Kind::Webhook {
                "secret"
            } else {
                "auth.secret"
            },
            secret,
        )
    });
    secrets.url.take_if(|secret| !keep("url", secret));
    secrets
        .headers
        .retain(|name, secret| keep(&format!("headers.{name}.secret"), secret));
}

/// A kind of resource. Its spec and its secrets are not in its body.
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

    /// A secret goes when what it was for has gone.
    fn attach(&mut self, spec: Option<Spec>, mut secrets: Secrets) {
        secrets.auth.take_if(|_| self.auth == Auth::None);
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

    fn attach(&mut self, _spec: Option<Spec>, secrets: Secrets) {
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
