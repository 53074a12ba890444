//! Streams a file into the object store. An upload reserves its share of the quota as it goes, and
//! the file becomes visible under its name only once it is complete.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use object_store::buffered::BufWriter;
use sqlx::{Connection, PgConnection};
use tokio::io::AsyncWriteExt;
use uuid::Uuid;

use super::{File, FileError, Files, MAX_FILES, checked, object_path};
use crate::config::{AgentId, WorkspaceId};
use crate::http::boxed;
use crate::store::audit::{self, Actor};
use crate::store::rows::from_row;
use crate::store::{BEGIN_WRITE, CallPool, lock};

pub const UPLOAD_TIME: Duration = Duration::from_secs(6 * 3_600);
const PART_LEN: usize = 8 << 20;
const MAX_PARTS_IN_FLIGHT: usize = 2;
/// The most that one upload holds in memory.
pub const UPLOAD_BUFFER_LEN: usize = (MAX_PARTS_IN_FLIGHT + 1) * PART_LEN;
/// S3 allows at most 10,000 parts.
const MAX_FILE_LEN: u64 = 10_000 * PART_LEN as u64;
/// An upload of unknown length reserves this much quota at a time.
const RESERVATION_STEP: u64 = 64 << 20;

pub struct NewFile<'a> {
    pub workspace: WorkspaceId,
    pub quota_mb: u32,
    pub name: &'a str,
    /// If `None`, the type is guessed from the name.
    pub content_type: Option<&'a str>,
    pub size: Option<u64>,
    pub uploader: Uploader,
    pub overwrite: Overwrite,
}

#[derive(Clone, Copy)]
pub enum Uploader {
    /// Its upload is a call, and so is in the usage log.
    Agent(AgentId),
    /// Their upload goes in the audit log.
    Admin(Actor),
}

/// By default it follows from the name.
pub fn content_type_of(name: &str, given: Option<&str>) -> Result<mime_guess::Mime, FileError> {
    match given.map(str::parse::<mime_guess::Mime>) {
        None => Ok(mime_guess::from_path(name).first_or_octet_stream()),
        Some(Ok(given)) if given.as_ref().len() <= 200 => Ok(given),
        Some(_) => Err(FileError::Invalid(
            "the content type is no media type, such as text/csv".into(),
        )),
    }
}

impl Uploader {
    fn agent_id(self) -> Option<Uuid> {
        match self {
            Self::Agent(agent) => Some(agent.0),
            Self::Admin(_) => None,
        }
    }
}

/// Which file of the same name an upload may replace.
#[derive(Clone, Copy)]
pub enum Overwrite {
    Never,
    Own,
    Any,
}

/// The stored file that has the same name as an upload.
struct ExistingFile {
    id: Uuid,
    size: i64,
    agent_id: Option<Uuid>,
}

from_row!(ExistingFile: id, size, agent_id);

impl NewFile<'_> {
    /// Finds the file that this upload would replace, and checks that it may. That stays true only
    /// while the caller has the workspace's lock.
    async fn file_to_replace(
        &self,
        db: &mut PgConnection,
    ) -> Result<Option<ExistingFile>, FileError> {
        let find = sqlx::query_as(
            "SELECT id, size, agent_id FROM files WHERE workspace_id = $1 AND name = $2 AND state = 'stored'",
        );
        let old: Option<ExistingFile> = find
            .bind(self.workspace.0)
            .bind(self.name)
            .fetch_optional(db)
            .await?;
        let Some(old) = old else {
            return Ok(None);
        };
        match self.overwrite {
            Overwrite::Never => Err(FileError::Exists(self.name.into())),
            Overwrite::Own if old.agent_id != self.uploader.agent_id() => {
                Err(FileError::NotOwn(self.name.into()))
            }
            Overwrite::Own | Overwrite::Any => Ok(Some(old)),
        }
    }
}

/// Unless the file was stored, dropping this releases its quota and removes what was written.
struct UploadGuard<'a> {
    files: &'a Files,
    workspace: WorkspaceId,
    id: Uuid,
    writer: Option<BufWriter>,
    is_stored: bool,
}

impl Drop for UploadGuard<'_> {
    fn drop(&mut self) {
        if self.is_stored {
            return;
        }
        let pool = Arc::clone(&self.files.pool);
        let writer = self.writer.take();
        self.files
            .runtime
            .spawn(boxed(abort_upload(pool, self.workspace, self.id, writer)));
    }
}

async fn abort_upload(
    pool: Arc<CallPool>,
    workspace: WorkspaceId,
    id: Uuid,
    writer: Option<BufWriter>,
) {
    if let Ok(mut db) = pool.acquire(workspace).await {
        // The state is checked because the upload may have been cancelled while its commit was in
        // flight. If that commit succeeded, the file stays.
        let discard = "UPDATE files SET state = 'discarded', discard_at = now() + interval '2 s' WHERE id = $1 AND state = 'uploading'";
        let _ = sqlx::query(discard).bind(id).execute(&mut *db).await;
    }
    if let Some(mut writer) = writer {
        let _ = writer.abort().await;
    }
}

impl Files {
    /// Fails as [`Files::put`] now would, if the name is that of a file which may not be replaced.
    pub async fn check_name(&self, new: &NewFile<'_>) -> Result<(), FileError> {
        let mut db = self.pool.acquire(new.workspace).await?;
        new.file_to_replace(&mut db).await.map(drop)
    }

    pub async fn put(
        &self,
        new: NewFile<'_>,
        mut body: impl Stream<Item = Result<Bytes, FileError>> + Unpin,
    ) -> Result<File, FileError> {
        let name = checked(new.name)?;
        let content_type = content_type_of(name, new.content_type)?;
        let new = NewFile {
            name,
            content_type: Some(content_type.as_ref()),
            ..new
        };
        self.replicas
            .check_same_store(&self.pool, new.workspace)
            .await?;
        let mut upload = UploadGuard {
            files: self,
            workspace: new.workspace,
            id: Uuid::now_v7(),
            writer: None,
            is_stored: false,
        };
        let mut reserved = self
            .reserve_quota(&new, upload.id, new.size.unwrap_or_default(), 0)
            .await?;

        let writer = BufWriter::with_capacity(
            Arc::clone(&self.objects),
            object_path(new.workspace.0, upload.id),
            PART_LEN,
        );
        let writer = upload
            .writer
            .insert(writer.with_max_concurrency(MAX_PARTS_IN_FLIGHT));
        let mut size = 0;
        while let Some(chunk) = body.next().await {
            let chunk = chunk?;
            size += chunk.len() as u64;
            if size > reserved {
                reserved = self
                    .reserve_quota(&new, upload.id, size, RESERVATION_STEP)
                    .await?;
            }
            writer.write_all(&chunk).await?;
        }
        // A writer cannot be aborted once it has begun to shut down.
        if let Some(mut writer) = upload.writer.take() {
            writer.shutdown().await?;
        }
        let file = self.publish(&new, upload.id, size).await?;
        upload.is_stored = true;
        Ok(file)
    }

    /// Reserves `needed` bytes in total for the upload `id`, and up to `spare` more if there is
    /// room. Returns the reserved total. The file that the upload will replace does not count
    /// against the quota.
    async fn reserve_quota(
        &self,
        new: &NewFile<'_>,
        id: Uuid,
        needed: u64,
        spare: u64,
    ) -> Result<u64, FileError> {
        if needed > MAX_FILE_LEN {
            return Err(FileError::Invalid(format!(
                "a file has at most {} MB",
                MAX_FILE_LEN >> 20
            )));
        }
        let mut db = self.pool.acquire(new.workspace).await?;
        let mut transaction = db.begin_with(BEGIN_WRITE).await?;
        lock(&mut transaction, new.workspace.0).await?;
        let others = sqlx::query_as(
            "SELECT count(*), coalesce(sum(size), 0)::bigint FROM files WHERE workspace_id = $1 AND state <> 'discarded' AND id <> $2",
        );
        let (mut count, mut used): (i64, i64) = others
            .bind(new.workspace.0)
            .bind(id)
            .fetch_one(&mut *transaction)
            .await?;
        if let Some(old) = new.file_to_replace(&mut transaction).await? {
            count -= 1;
            used -= old.size;
        }
        let quota = u64::from(new.quota_mb) << 20;
        let room = quota.saturating_sub(used.cast_unsigned());
        if needed > room || count >= MAX_FILES {
            return Err(FileError::Quota(new.quota_mb));
        }
        let reserved = room.min(needed + spare).min(MAX_FILE_LEN);
        sqlx::query(
            "INSERT INTO files VALUES ($1, $2, $3, 'uploading', $4, $5, now(), now() + make_interval(secs => $6), $7)
            ON CONFLICT (id) DO UPDATE SET size = $4, discard_at = excluded.discard_at",
        )
        .bind(id)
        .bind(new.workspace.0)
        .bind(new.name)
        .bind(reserved.cast_signed())
        .bind(new.content_type)
        .bind(UPLOAD_TIME.as_secs_f64() + 60.0)
        .bind(new.uploader.agent_id())
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await?;
        Ok(reserved)
    }

    /// Makes the uploaded file visible under its name, and discards the file that it replaces.
    async fn publish(&self, new: &NewFile<'_>, id: Uuid, size: u64) -> Result<File, FileError> {
        let mut db = self.pool.acquire(new.workspace).await?;
        let mut transaction = db.begin_with(BEGIN_WRITE).await?;
        lock(&mut transaction, new.workspace.0).await?;
        let mut action = "file.create";
        if let Some(old) = new.file_to_replace(&mut transaction).await? {
            super::discard(&mut *transaction, old.id).await?;
            action = "file.replace";
        }
        let store = sqlx::query_as(
            "UPDATE files SET state = 'stored', size = $2, created_at = now(), discard_at = NULL
            WHERE id = $1 AND state = 'uploading' AND EXISTS (SELECT FROM resources WHERE id = files.workspace_id FOR KEY SHARE) RETURNING *",
        );
        let file = store
            .bind(id)
            .bind(size.cast_signed())
            .fetch_optional(&mut *transaction)
            .await?;
        let file: File = file.ok_or_else(|| {
            FileError::Invalid("the workspace was deleted during the upload".into())
        })?;
        if let Uploader::Admin(actor) = new.uploader {
            audit::record(&mut transaction, actor, &[file.audit_event(action)]).await?;
        }
        transaction.commit().await?;
        Ok(file)
    }
}
