//! A workspace's files: names and quota in PostgreSQL, bytes in an object store.

mod link;
mod replicas;
mod upload;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures_util::stream::BoxStream;
use http::StatusCode;
use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use serde::Serialize;
use sqlx::{PgExecutor, PgPool};
use tokio::runtime::Handle;
use url::Url;
use uuid::Uuid;

use replicas::Replicas;
pub use upload::{NewFile, Overwrite, UPLOAD_TIME};

use crate::config::{FilePattern, WorkspaceId};
use crate::http::ApiError;
use crate::json::truncate;
use crate::mcp::{Failure, FailureCode};
use crate::store::{CallPool, Cipher, StoreError, with_timeout};

const MAX_NAME_LEN: usize = 1_000;
const MAX_FILES: i64 = 100_000;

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

/// The cause names buckets and paths, so it goes to the log alone.
fn store_failed(cause: &FileError) -> &'static str {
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
            FileError::Quota(_) => Self::new(FailureCode::QuotaExceeded, error.to_string()),
            FileError::Objects(_) => Self::new(FailureCode::Unavailable, store_failed(&error)),
            FileError::Store(error) => error.into(),
        }
    }
}

impl From<FileError> for ApiError {
    fn from(error: FileError) -> Self {
        match error {
            FileError::Invalid(_) => Self::invalid(error.to_string()),
            FileError::Exists(_) | FileError::NotOwn(_) | FileError::DifferentStores => {
                Self::conflict(error.to_string())
            }
            FileError::Missing(_) => Self::not_found(error.to_string()),
            FileError::Quota(_) => Self::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "QUOTA_EXCEEDED",
                error.to_string(),
            ),
            FileError::Objects(_) => Self::unavailable(store_failed(&error)),
            FileError::Store(error) => error.into(),
        }
    }
}

#[derive(Serialize, sqlx::FromRow)]
pub struct File {
    #[serde(skip)]
    id: Uuid,
    #[serde(skip)]
    workspace_id: Uuid,
    pub name: String,
    pub size: i64,
    pub content_type: String,
    created_at: DateTime<Utc>,
}

fn object(workspace: Uuid, id: Uuid) -> Path {
    Path::from_iter([workspace.to_string(), id.to_string()])
}

/// A name is only a label, but people's programs will take it for a path.
pub fn checked(name: &str) -> Result<&str, FileError> {
    let is_plain = |part: &str| {
        !matches!(part, "" | "." | "..")
            && !part.contains(|letter: char| letter.is_control() || letter == '\\')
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

pub struct Files {
    objects: Arc<dyn ObjectStore>,
    pub replicas: Replicas,
    pool: Arc<CallPool>,
    cipher: Arc<Cipher>,
    public_url: String,
    /// Abandoned uploads are cleared away here.
    runtime: Handle,
}

impl Files {
    /// `url` is `s3://BUCKET/PREFIX`, whose other settings are the usual `AWS_*` variables.
    pub fn store(
        url: Option<&Url>,
        folder: &std::path::Path,
    ) -> Result<Arc<dyn ObjectStore>, FileError> {
        let Some(url) = url else {
            std::fs::create_dir_all(folder)?;
            return Ok(Arc::new(
                LocalFileSystem::new_with_prefix(folder)?.with_fsync(true),
            ));
        };
        let retry = RetryConfig {
            max_retries: 3,
            retry_timeout: std::time::Duration::from_secs(20),
            ..RetryConfig::default()
        };
        // The usual limit on a whole request would cut long downloads short.
        let client = |key: &str| {
            key.parse()
                .map(object_store::aws::AmazonS3ConfigKey::Client)
        };
        let bucket = AmazonS3Builder::from_env()
            .with_url(url.as_str())
            .with_retry(retry);
        let bucket = bucket
            .with_config(client("timeout")?, "24h")
            .with_config(client("read_timeout")?, "30s")
            .build()?;
        Ok(Arc::new(PrefixStore::new(bucket, url.path())))
    }

    /// To be called on the control runtime.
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
        let found = find
            .bind(workspace.0)
            .bind(name)
            .fetch_optional(&mut *self.pool.acquire().await?)
            .await?;
        found.ok_or_else(|| FileError::Missing(name.into()))
    }

    /// In order of name. With `patterns`, only those that match one.
    pub async fn page(
        &self,
        workspace: WorkspaceId,
        prefix: &str,
        patterns: Option<&[FilePattern]>,
        after: Option<&str>,
        limit: i64,
    ) -> Result<Vec<File>, FileError> {
        let page = sqlx::query_as(
            "SELECT * FROM files WHERE workspace_id = $1 AND state = 'stored' AND name > $3 AND name >= $2 AND name < $2 || chr(1114111)
                AND ($5 IS NULL OR name LIKE ANY($5))
            ORDER BY name LIMIT $4",
        );
        let page = page
            .bind(workspace.0)
            .bind(crate::json::replace_nul(prefix.trim_start_matches('/')))
            .bind(after.unwrap_or_default());
        let as_like = |pattern: &FilePattern| {
            pattern
                .as_str()
                .replace('%', r"\%")
                .replace('_', r"\_")
                .replace('*', "%")
        };
        let patterns = patterns.map(|patterns| Vec::from_iter(patterns.iter().map(as_like)));
        Ok(page
            .bind(limit)
            .bind(patterns)
            .fetch_all(&mut *self.pool.acquire().await?)
            .await?)
    }

    /// The number of files and their bytes, with uploads in progress.
    pub async fn totals(&self, workspace: WorkspaceId) -> Result<(i64, i64), FileError> {
        let sum = sqlx::query_as(
            "SELECT count(*), coalesce(sum(size), 0)::bigint FROM files WHERE workspace_id = $1 AND state <> 'discarded'",
        );
        Ok(sum
            .bind(workspace.0)
            .fetch_one(&mut *self.pool.acquire().await?)
            .await?)
    }

    pub async fn read(&self, file: &File, range: Range<u64>) -> Result<Bytes, FileError> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        Ok(self
            .objects
            .get_range(&object(file.workspace_id, file.id), range)
            .await?)
    }

    pub async fn stream(
        &self,
        file: &File,
    ) -> Result<BoxStream<'static, object_store::Result<Bytes>>, FileError> {
        Ok(self
            .objects
            .get(&object(file.workspace_id, file.id))
            .await?
            .into_stream())
    }

    pub async fn delete(&self, file: &File) -> Result<(), FileError> {
        Ok(discard(&mut *self.pool.acquire().await?, file.id).await?)
    }

    /// Deletes the objects of discarded files and of uploads that never ended, and then their rows.
    pub async fn sweep(&self, db: &PgPool) -> Result<(), FileError> {
        let claim = sqlx::query_as(
            "UPDATE files SET state = 'discarded', discard_at = now() + interval '5 minutes' WHERE id = ANY(ARRAY(
                SELECT id FROM files WHERE discard_at <= now() LIMIT 200 FOR UPDATE SKIP LOCKED)) RETURNING workspace_id, id",
        );
        for (workspace, id) in with_timeout(claim.fetch_all(db)).await? {
            match self.objects.delete(&object(workspace, id)).await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(error.into()),
            }
            with_timeout(
                sqlx::query("DELETE FROM files WHERE id = $1")
                    .bind(id)
                    .execute(db),
            )
            .await?;
        }
        Ok(())
    }
}

/// Its object stays for a moment, for whoever has just looked it up.
async fn discard(db: impl PgExecutor<'_>, id: Uuid) -> sqlx::Result<()> {
    let discard = sqlx::query(
        "UPDATE files SET state = 'discarded', discard_at = now() + interval '2 s' WHERE id = $1",
    );
    discard.bind(id).execute(db).await.map(drop)
}
