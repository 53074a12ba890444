//! Config rows: every resource of every kind is one row of `resources`.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sqlx::PgExecutor;
use uuid::Uuid;

use super::listing::{Listing, Search};
use super::rows::{from_row, stored_as_text};
use super::{Cipher, StoreError};
use crate::config::{Digest, Secrets, SourceKind, WorkspaceId};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    DataApi,
    Workspace,
    Connection,
    McpServer,
    Agent,
    Site,
    Webhook,
    LeadList,
    Skill,
    Login,
}

stored_as_text!(Kind);

impl Kind {
    pub const ALL: [Self; 10] = [
        Self::DataApi,
        Self::Workspace,
        Self::Connection,
        Self::McpServer,
        Self::Agent,
        Self::Site,
        Self::Webhook,
        Self::LeadList,
        Self::Skill,
        Self::Login,
    ];

    /// Those of which a workspace can have many.
    pub const CHILDREN: [Self; 7] = [
        Self::Connection,
        Self::McpServer,
        Self::Agent,
        Self::Site,
        Self::Webhook,
        Self::LeadList,
        Self::Skill,
    ];

    /// The key of its collection in a config file.
    pub fn section(self) -> &'static str {
        match self {
            Self::DataApi => "data_apis",
            Self::Workspace => "workspaces",
            Self::Connection => "connections",
            Self::McpServer => "mcp_servers",
            Self::Agent => "agents",
            Self::Site => "sites",
            Self::Webhook => "webhooks",
            Self::LeadList => "lead_lists",
            Self::Skill => "skills",
            Self::Login => "login",
        }
    }

    /// The path of one resource in a config file, below its workspace if it has one.
    pub fn path_of(self, slug: &str) -> String {
        match self {
            Self::Login => self.section().to_owned(),
            _ => format!("{}.{slug}", self.section()),
        }
    }

    /// Whether this kind owns data that no config file has. Such a resource can be restored after
    /// it is deleted.
    pub fn is_restorable(self) -> bool {
        matches!(self, Self::Workspace | Self::Agent | Self::LeadList)
    }

    /// The kind of source, for the resources that are compiled from a spec.
    pub fn source(self) -> Option<SourceKind> {
        match self {
            Self::DataApi => Some(SourceKind::DataApi),
            Self::Connection => Some(SourceKind::Connection),
            _ => None,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Resource {
    pub id: Uuid,
    pub kind: Kind,
    pub workspace_id: Option<Uuid>,
    pub slug: String,
    pub body: String,
    pub state: String,
    pub spec_digest: Option<[u8; 32]>,
    pub secrets: Option<Vec<u8>>,
    /// How often a person has changed its secrets.
    pub secrets_version: i32,
    pub revision: i64,
}

from_row!(
    Resource: id, kind, workspace_id, slug, body, state, spec_digest, secrets, secrets_version,
    revision
);

impl Resource {
    /// The workspace that it is in, or for a data API the operator.
    pub fn owner(&self) -> WorkspaceId {
        self.workspace_id.map_or(WorkspaceId::OPERATOR, WorkspaceId)
    }

    pub fn body<T: DeserializeOwned>(&self) -> Result<T, StoreError> {
        Ok(serde_json::from_str(&self.body)?)
    }

    pub fn state<T: DeserializeOwned>(&self) -> Result<T, StoreError> {
        Ok(serde_json::from_str(&self.state)?)
    }

    /// A hash of the parts that people edit. Nothing else changes it: not a new key, and not the
    /// tools that a remote server lists.
    pub fn version(&self) -> u64 {
        let spec = self
            .spec_digest
            .filter(|_| self.kind.source().is_some())
            .unwrap_or_default();
        let secrets_version = self.secrets_version.to_be_bytes();
        let digest = Digest::of_parts([self.body.as_bytes(), &spec, &secrets_version]);
        digest
            .0
            .first_chunk()
            .map_or(0, |start| u64::from_be_bytes(*start))
    }

    pub fn secrets(&self, cipher: &Cipher) -> Result<Secrets, StoreError> {
        match &self.secrets {
            Some(sealed) => cipher.open(self.id, sealed),
            None => Ok(Secrets::default()),
        }
    }
}

/// A query for whole [`Resource`]s. The tail must be a literal, so user input cannot reach the SQL.
macro_rules! select {
    ($tail:literal) => {
        select!(sqlx::query_as, $tail)
    };
    ($make:path, $tail:literal) => {
        $make(concat!(
            "SELECT id, kind, workspace_id, slug, body::text, state::text, spec_digest, secrets, secrets_version, revision
            FROM resources ",
            $tail
        ))
    };
}
pub(super) use select;

/// The resources of one kind in one workspace, or at the top level.
///
/// Its queries are not kept as prepared statements, so that PostgreSQL plans each one knowing
/// whether the workspace is NULL.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Collection {
    pub workspace: Option<Uuid>,
    pub kind: Kind,
}

impl Collection {
    pub const DATA_APIS: Self = Self {
        workspace: None,
        kind: Kind::DataApi,
    };
    pub const OPERATORS_LOGIN: Self = Self {
        workspace: None,
        kind: Kind::Login,
    };
    pub const WORKSPACES: Self = Self {
        workspace: None,
        kind: Kind::Workspace,
    };

    pub fn of(workspace: Uuid, kind: Kind) -> Self {
        Self {
            workspace: Some(workspace),
            kind,
        }
    }

    /// Its workspace, or for data APIs and workspaces the operator.
    pub fn owner(self) -> WorkspaceId {
        self.workspace.map_or(WorkspaceId::OPERATOR, WorkspaceId)
    }

    pub fn new_row(self, id: Uuid, slug: &str, body: String, state: String) -> Resource {
        Resource {
            id,
            kind: self.kind,
            workspace_id: self.workspace,
            slug: slug.to_owned(),
            body,
            state,
            spec_digest: None,
            secrets: None,
            secrets_version: 0,
            revision: 0,
        }
    }

    /// Finds a resource by slug or by id. A match on the slug takes precedence.
    pub async fn find(self, db: impl PgExecutor<'_>, name: &str) -> sqlx::Result<Option<Resource>> {
        // PostgreSQL rejects text that contains NUL.
        let slug = Some(name).filter(|name| !name.contains('\0'));
        select!(
            "WHERE (workspace_id = $1 OR ($1 IS NULL AND workspace_id IS NULL)) AND kind = $2
                AND (slug = $3 OR id = $4) ORDER BY slug = $3 DESC LIMIT 1"
        )
        .bind(self.workspace)
        .bind(self.kind)
        .bind(slug)
        .bind(name.parse::<Uuid>().ok())
        .persistent(false)
        .fetch_optional(db)
        .await
    }

    pub async fn named(
        self,
        db: impl PgExecutor<'_>,
        slugs: &[&str],
    ) -> sqlx::Result<Vec<Resource>> {
        select!("WHERE (workspace_id = $1 OR ($1 IS NULL AND workspace_id IS NULL)) AND kind = $2 AND slug = ANY($3)")
            .bind(self.workspace)
            .bind(self.kind)
            .bind(slugs)
            .persistent(false)
            .fetch_all(db)
            .await
    }

    /// Lists resources in order of slug.
    pub fn listing(self, search: Search<'_>, after: &str, limit: Option<i64>) -> Listing<Resource> {
        select!(
            Listing::new,
            "WHERE (workspace_id = $1 OR ($1 IS NULL AND workspace_id IS NULL)) AND kind = $2 AND slug > $3
                AND ($5 IS NULL OR slug ILIKE $5) ORDER BY slug LIMIT $4"
        )
        .bind(self.workspace)
        .bind(self.kind)
        .bind(after)
        .bind(limit)
        .bind(search.pattern())
    }

    pub async fn page(
        self,
        db: impl PgExecutor<'_>,
        after: &str,
        limit: Option<i64>,
    ) -> sqlx::Result<Vec<Resource>> {
        let listing = self.listing(Search::default(), after, limit);
        listing.fetch(db).await
    }

    pub async fn all(self, db: impl PgExecutor<'_>) -> sqlx::Result<Vec<Resource>> {
        self.page(db, "", None).await
    }
}

pub async fn by_id(db: impl PgExecutor<'_>, id: Uuid) -> sqlx::Result<Option<Resource>> {
    select!("WHERE id = $1").bind(id).fetch_optional(db).await
}

/// All resources in a workspace.
pub async fn children(db: impl PgExecutor<'_>, workspace: Uuid) -> sqlx::Result<Vec<Resource>> {
    select!("WHERE workspace_id = $1")
        .bind(workspace)
        .fetch_all(db)
        .await
}

pub async fn workspaces_enabling(
    db: impl PgExecutor<'_>,
    data_api: &str,
) -> sqlx::Result<Vec<Resource>> {
    // CASE is needed because the bodies of other kinds may contain a NUL, which jsonb rejects.
    select!("WHERE workspace_id IS NULL AND CASE WHEN kind = 'workspace' THEN body::jsonb -> 'data_apis' ? $1 END ORDER BY slug")
        .bind(data_api)
        .fetch_all(db)
        .await
}

/// They may include a site that only has that word in a schema. The index `sites_with_calls` has the same condition.
pub async fn sites_with_calls(
    db: impl PgExecutor<'_>,
    workspace: Uuid,
) -> sqlx::Result<Vec<Resource>> {
    select!(r#"WHERE workspace_id = $1 AND kind = 'site' AND strpos(body::text, '"calls":') > 0"#)
        .bind(workspace)
        .fetch_all(db)
        .await
}

pub async fn spec(db: impl PgExecutor<'_>, digest: Digest) -> Result<String, StoreError> {
    let document = sqlx::query_scalar("SELECT document FROM specs WHERE digest = $1")
        .bind(digest.0)
        .fetch_one(db)
        .await?;
    String::from_utf8(document).map_err(|error| StoreError::Unreadable(error.to_string()))
}
