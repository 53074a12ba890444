//! An OpenAPI source's database row.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::config::{Digest, HttpUrl, Slug, Source, SourceKind, WorkspaceId};
use crate::openapi::{AssignedName, CompileOptions};
use crate::store::resources::Resource;
use crate::store::{Cipher, StoreError};

/// How the spec was given, so that it is exported the same way.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SpecOrigin {
    Url(HttpUrl),
    Inline,
    Text,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SourceState {
    pub spec: SpecOrigin,
    /// The origins that receive the secrets.
    pub hosts: Vec<String>,
    pub names: Vec<AssignedName>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct StoredSource {
    pub id: Uuid,
    /// The workspace whose share of the gateway its upkeep uses.
    pub workspace: WorkspaceId,
    pub kind: SourceKind,
    pub slug: Slug,
    /// Includes the decrypted secrets, but not the spec.
    pub source: Source,
    pub state: SourceState,
    pub spec: Digest,
}

impl StoredSource {
    pub fn read(row: &Resource, cipher: &Cipher) -> Result<Self, StoreError> {
        let unreadable = || StoreError::Unreadable(format!("`{}` is not a source", row.slug));

        Ok(Self {
            id: row.id,
            workspace: row.owner(),
            kind: row.kind.source().ok_or_else(unreadable)?,
            slug: row.slug.parse().map_err(StoreError::Unreadable)?,
            source: Source {
                secrets: row.secrets(cipher)?,
                ..row.body()?
            },
            state: row.state()?,
            spec: Digest(row.spec_digest.ok_or_else(unreadable)?),
        })
    }

    pub fn prefix(&self) -> String {
        self.kind.prefix(&self.slug)
    }

    pub fn compile_options(&self) -> CompileOptions {
        CompileOptions::of(&self.source, self.prefix(), self.state.names.clone())
    }
}
