//! A workspace's files: names and quota in PostgreSQL, bytes in an object store.

mod link;
mod replicas;
mod s3;
mod upload;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures_util::stream::BoxStream;
use http::StatusCode;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use sqlx::{Connection, PgExecutor, PgPool};
use tokio::runtime::Handle;
use url::Url;
use uuid::Uuid;

pub use link::LinkedFile;
use replicas::Replicas;
pub use upload::{NewFile, Overwrite, UPLOAD_BUFFER_LEN, UPLOAD_TIME, Uploader, content_type_of};

use crate::config::{FilePattern, WorkspaceId};
use crate::http::ApiError;
use crate::json::{replace_nul, truncate};
use crate::mcp::{Failure, FailureCode};
use crate::store::audit::{self, Actor, AuditEvent};
use crate::store::listing::{Listing, Search, like_pattern};
use crate::store::rows::from_row;
use crate::store::{BEGIN_WRITE, CallPool, Cipher, StoreError, with_timeout};

const MAX_NAME_LEN: usize = 1_000;
const MAX_FILES: i64 = 100_000;
/// While a backup holds this advisory lock, no object is deleted.
pub const SWEEP_LOCK: i64 = i64::from_be_bytes(*b"tg sweep");

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("{0}")]
    Invalid(String),
    #[error("there is no file `{0}`")]
    Missing(String),
    #[error("the file `{0}` exists; choose another name, or set `overwrite`")]
    Exists(String),
    #[error(
        "the file `{0}` was stored by someone else, and you may replace only your own; choose another name"
    )]
    NotOwn(String),
    #[error(
        "this gateway's replicas have different file stores, so the others could not read this file, and nothing was stored; \
        the operator must give them all one bucket with --files-url"
    )]
    DifferentStores,
    #[error(
        "this would take the workspace past its quota of {0} MB or {MAX_FILES} files, so nothing was stored; \
        delete files, or ask the operator for a larger `quotas.files_mb`"
    )]
    Quota(u32),
    #[error("too many large requests are in flight, so nothing was stored")]
    NoRoom,
    #[error("the file store failed: {0}")]
    Objects(#[from] std::io::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<sqlx::Error> for FileError {
    fn from(error: sqlx::Error) -> Self {
        Self::Store(error.into())
    }
}

impl From<object_store::Error> for FileError {
    fn from(error: object_store::Error) -> Self {
        Self::Objects(error.into())
    }
}

/// Logs the cause and returns a message for the client. The cause names buckets and paths, so only
/// the log may have it.
fn log_store_error(cause: &FileError) -> &'static str {
    tracing::error!(%cause, "cannot use the file store");
    match cause {
        FileError::Objects(error) if error.kind() == std::io::ErrorKind::NotFound => {
            "the file is not in this replica's file store; the operator must give all replicas the one that holds it"
        }
        _ => "the file store is unreachable or failing; try again",
    }
}

impl From<FileError> for Failure {
    fn from(error: FileError) -> Self {
        match error {
            FileError::Invalid(_) | FileError::Exists(_) | FileError::NotOwn(_) => {
                Self::invalid_arguments(error.to_string())
            }
            FileError::DifferentStores => Self::new(FailureCode::Unavailable, error.to_string()),
            FileError::Missing(_) => Self::not_found(error.to_string()),
            FileError::NoRoom => Self::new(FailureCode::Unavailable, error.to_string()),
            FileError::Quota(_) => Self::new(FailureCode::QuotaExceeded, error.to_string()),
            FileError::Objects(_) => Self::new(FailureCode::Unavailable, log_store_error(&error)),
            FileError::Store(error) => error.into(),
        }
    }
}

impl From<FileError> for ApiError {
    fn from(error: FileError) -> Self {
        match error {
            FileError::Invalid(_) => Self::invalid(error.to_string()),
            FileError::Exists(name) => Self::conflict(format!("the file `{name}` exists")),
            FileError::NotOwn(_) | FileError::DifferentStores => Self::conflict(error.to_string()),
            FileError::Missing(_) => Self::not_found(error.to_string()),
            FileError::NoRoom => Self::unavailable(error.to_string()),
            FileError::Quota(_) => Self::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "QUOTA_EXCEEDED",
                error.to_string(),
            ),
            FileError::Objects(_) => Self::unavailable(log_store_error(&error)),
            FileError::Store(error) => error.into(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct File {
    /// Each upload has a new one.
    #[serde(skip)]
    pub id: Uuid,
    #[serde(skip)]
    workspace_id: Uuid,
    pub name: String,
    pub size: i64,
    pub content_type: String,
    created_at: DateTime<Utc>,
}

from_row!(File: id, workspace_id, name, size, content_type, created_at);

impl File {
    fn audit_event(&self, action: &'static str) -> AuditEvent {
        let target = format!("files.{}", self.name);
        AuditEvent::new(
            self.workspace_id,
            action,
            target,
            json!({"size": self.size}),
        )
    }
}

/// Which of a workspace's files to list.
pub struct FileFilter<'a> {
    pub workspace: WorkspaceId,
    pub prefix: &'a str,
    /// If given, a file must match one of them.
    pub patterns: Option<&'a [FilePattern]>,
    pub search: Search<'a>,
}

impl FileFilter<'_> {
    /// In order of name.
    pub fn listing(&self, after: Option<&str>, limit: i64) -> Listing<File> {
        let prefix = replace_nul(self.prefix.trim_start_matches('/'));
        // Every name with the prefix sorts before this.
        let end = format!("{prefix}{}", char::MAX);
        let patterns: Option<Vec<_>> = self.patterns.map(|patterns| {
            let patterns = patterns.iter().map(FilePattern::as_str);
            patterns.map(like_pattern).collect()
        });
        Listing::new(
            r#"SELECT * FROM files WHERE workspace_id = $1 AND state = 'stored' AND name > $3 AND name >= $2 AND name < $6
                AND ($5 IS NULL OR name LIKE ANY($5)) AND ($7 IS NULL OR name COLLATE "default" ILIKE $7)
            ORDER BY name LIMIT $4"#,
        )
        .bind(self.workspace.0)
        .bind(prefix)
        .bind(after.unwrap_or_default())
        .bind(limit)
        .bind(patterns)
        .bind(end)
        .bind(self.search.pattern())
    }
}

pub fn object_path(workspace: Uuid, id: Uuid) -> Path {
    Path::from_iter([workspace.to_string(), id.to_string()])
}

/// Validates and normalizes a file name. A name is only a label here, but client programs will use
/// it as a path.
pub fn checked(name: &str) -> Result<&str, FileError> {
    let is_plain = |part: &str| {
        !matches!(part, "" | "." | "..") && !part.contains(|c: char| c.is_control() || c == '\\')
    };
    let name = name.trim().trim_start_matches("./").trim_start_matches('/');
    if name.len() <= MAX_NAME_LEN && name.split('/').all(is_plain) {
        return Ok(name);
    }
    let rule = format!(
        "at most {MAX_NAME_LEN} bytes, such as `reports/march.csv`, with no `..`, backslash or control character"
    );
    Err(FileError::Invalid(format!(
        "{:?} is no file name: a name is {rule}",
        truncate(name, 80)
    )))
}

/// Gives the argument `name` of a tool the spelling under which its file is stored.
pub fn normalize_name(arguments: &mut Value) {
    if let Some(name) = arguments["name"]
        .as_str()
        .and_then(|name| checked(name).ok())
    {
        arguments["name"] = name.into();
    }
}

pub struct Files {
    objects: Arc<dyn ObjectStore>,
    pub replicas: Replicas,
    pool: Arc<CallPool>,
    cipher: Arc<Cipher>,
    public_url: String,
    /// The runtime that cleans up abandoned uploads.
    runtime: Handle,
}

impl Files {
    /// Opens the object store. `url` is `s3://BUCKET/PREFIX`, and the usual `AWS_*` variables give
    /// the other settings. Without a URL, objects are stored in `folder`.
    pub fn store(
        url: Option<&Url>,
        folder: &std::path::Path,
    ) -> Result<Arc<dyn ObjectStore>, FileError> {
        let Some(url) = url else {
            std::fs::create_dir_all(folder)?;
            let local = LocalFileSystem::new_with_prefix(folder)?.with_fsync(true);
            return Ok(Arc::new(local));
        };
        Ok(s3::open(url)?)
    }

    /// Must be called on the control runtime.
    pub fn new(
        objects: Arc<dyn ObjectStore>,
        pool: Arc<CallPool>,
        cipher: Arc<Cipher>,
        public_url: String,
    ) -> Self {
        Self {
            replicas: Replicas::new(Arc::clone(&objects)),
            objects,
            pool,
            cipher,
            public_url,
            runtime: Handle::current(),
        }
    }

    pub async fn find(&self, workspace: WorkspaceId, name: &str) -> Result<File, FileError> {
        let name = checked(name)?;
        let find = sqlx::query_as(
            "SELECT * FROM files WHERE workspace_id = $1 AND name = $2 AND state = 'stored'",
        );
        let mut db = self.pool.acquire(workspace).await?;
        let found = find
            .bind(workspace.0)
            .bind(name)
            .fetch_optional(&mut *db)
            .await?;
        found.ok_or_else(|| FileError::Missing(name.into()))
    }

    /// The number of files and their total bytes, including uploads in progress.
    pub async fn totals(&self, workspace: WorkspaceId) -> Result<(i64, i64), FileError> {
        let sum = sqlx::query_as(
            "SELECT count(*), coalesce(sum(size), 0)::bigint FROM files WHERE workspace_id = $1 AND state <> 'discarded'",
        );
        let mut db = self.pool.acquire(workspace).await?;
        Ok(sum.bind(workspace.0).fetch_one(&mut *db).await?)
    }

    pub async fn read(&self, file: &File, range: Range<u64>) -> Result<Bytes, FileError> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let path = object_path(file.workspace_id, file.id);
        Ok(self.objects.get_range(&path, range).await?)
    }

    pub async fn stream(
        &self,
        file: &File,
    ) -> Result<BoxStream<'static, object_store::Result<Bytes>>, FileError> {
        let path = object_path(file.workspace_id, file.id);
        let object = self.objects.get(&path).await?;
        Ok(object.into_stream())
    }

    pub async fn delete(&self, file: &File, actor: Actor) -> Result<(), FileError> {
        let mut db = self.pool.acquire(WorkspaceId(file.workspace_id)).await?;
        let mut transaction = db.begin_with(BEGIN_WRITE).await?;
        discard(&mut *transaction, file.id).await?;
        audit::record(&mut transaction, actor, &[file.audit_event("file.delete")]).await?;
        transaction.commit().await?;
        Ok(())
    }

    /// Writes, reads and deletes an object that is no file.
    pub async fn try_store(&self) -> object_store::Result<()> {
        let path = Path::from_iter(["checks".to_owned(), Uuid::new_v4().to_string()]);
        self.objects.put(&path, "check".into()).await?;
        let read = self.objects.get(&path).await;
        self.objects.delete(&path).await?;
        read.map(drop)
    }

    /// Deletes the objects of discarded files and of abandoned uploads, and then their rows.
    pub async fn sweep(&self, db: &PgPool) -> Result<(), FileError> {
        let claim = sqlx::query_as(
            "UPDATE files SET state = 'discarded', discard_at = now() + interval '5 minutes' WHERE id = ANY(ARRAY(
                SELECT id FROM files WHERE discard_at <= now() AND (SELECT pg_try_advisory_xact_lock_shared($1))
                LIMIT 200 FOR UPDATE SKIP LOCKED)) RETURNING workspace_id, id",
        );
        let due: Vec<(Uuid, Uuid)> = with_timeout(claim.bind(SWEEP_LOCK).fetch_all(db)).await?;
        let mut refused = Vec::new();
        let started = Instant::now();
        for (workspace, id) in due {
            // A store that stalls is reported without waiting for every delete.
            if !refused.is_empty() && started.elapsed() > Duration::from_secs(60) {
                break;
            }
            match self.objects.delete(&object_path(workspace, id)).await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => {
                    refused.push(error);
                    continue;
                }
            }
            let delete = sqlx::query("DELETE FROM files WHERE id = $1").bind(id);
            with_timeout(delete.execute(db)).await?;
        }
        if let Some(error) = refused.first() {
            tracing::warn!(%error, files = refused.len(), "the file store does not delete discarded files; trying again in five minutes");
        }
        Ok(())
    }
}

/// Marks a file as deleted. Its object is kept for a moment, for any reader that has just looked
/// the file up.
async fn discard(db: impl PgExecutor<'_>, id: Uuid) -> sqlx::Result<()> {
    let discard = sqlx::query(
        "UPDATE files SET state = 'discarded', discard_at = now() + interval '2 s' WHERE id = $1",
    );
    discard.bind(id).execute(db).await?;
    Ok(())
}
