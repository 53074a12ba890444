//! Streams a file into the store. It gets its name only once it is whole, and holds its share of the quota meanwhile.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use object_store::buffered::BufWriter;
use sqlx::{Connection, PgConnection};
use tokio::io::AsyncWriteExt;
use uuid::Uuid;

use super::{File, FileError, Files, MAX_FILES, checked, object};
use crate::config::{AgentId, WorkspaceId};
use crate::store::{BEGIN_WRITE, lock};

pub const UPLOAD_TIME: Duration = Duration::from_secs(6 * 3_600);
const PART_LEN: usize = 8 << 20;
/// S3 takes 10,000 parts.
const MAX_FILE_LEN: u64 = 10_000 * PART_LEN as u64;
/// An upload of unknown length claims its quota this much at a time.
const CLAIM_STEP: u64 = 64 << 20;

pub struct NewFile<'a> {
    pub workspace: WorkspaceId,
    pub quota_mb: u32,
    pub name: &'a str,
    /// The default follows from the name.
    pub content_type: Option<&'a str>,
    pub size: Option<u64>,
    /// `None` for an admin.
    pub agent: Option<AgentId>,
    pub overwrite: Overwrite,
}

/// Which file of the same name an upload may replace.
#[derive(Clone, Copy)]
pub enum Overwrite {
    Never,
    Own,
    Any,
}

/// The id, size and agent of a stored file.
type Stored = (Uuid, i64, Option<Uuid>);

impl NewFile<'_> {
    /// The file that it would replace. To be called under the workspace's lock.
    async fn replaced(&self, db: &mut PgConnection) -> Result<Option<Stored>, FileError> {
        let find = sqlx::query_as(
            "SELECT id, size, agent_id FROM files WHERE workspace_id = $1 AND name = $2 AND state = 'stored'",
        );
        let old: Option<Stored> = find
            .bind(self.workspace.0)
            .bind(self.name)
            .fetch_optional(db)
            .await?;
        match (old, self.overwrite) {
            (Some(_), Overwrite::Never) => Err(FileError::Exists(self.name.into())),
            (Some((.., owner)), Overwrite::Own) if owner.map(AgentId) != self.agent => {
                Err(FileError::NotOwn(self.name.into()))
            }
            _ => Ok(old),
        }
    }
}

/// Unless it was kept, dropping it gives back its quota and clears away what was written.
struct Upload<'a> {
    files: &'a Files,
    id: Uuid,
    writer: Option<BufWriter>,
    is_kept: bool,
}

impl Drop for Upload<'_> {
    fn drop(&mut self) {
        let (pool, id, writer) = (Arc::clone(&self.files.pool), self.id, self.writer.take());
        if !self.is_kept {
            self.files.runtime.spawn(async move {
                if let Ok(mut db) = pool.acquire().await {
                    // Not if it was stored by a commit whose answer we did not wait for.
                    let discard = "UPDATE files SET state = 'discarded', discard_at = now() + interval '2 s' WHERE id = $1 AND state = 'uploading'";
                    drop(sqlx::query(discard).bind(id).execute(&mut *db).await);
                }
                if let Some(mut writer) = writer {
                    drop(writer.abort().await);
                }
            });
        }
    }
}

impl Files {
    pub async fn put(
        &self,
        new: NewFile<'_>,
        mut body: impl Stream<Item = Result<Bytes, FileError>> + Unpin,
    ) -> Result<File, FileError> {
        let name = checked(new.name)?;
        let content_type = match new.content_type.map(str::parse::<mime_guess::Mime>) {
            None => mime_guess::from_path(name).first_or_octet_stream(),
            Some(Ok(given)) if given.as_ref().len() <= 200 => given,
            Some(_) => {
                return Err(FileError::Invalid(
                    "the content type is no media type, such as text/csv".into(),
                ));
            }
        };
        let new = NewFile {
            name,
            content_type: Some(content_type.as_ref()),
            ..new
        };
        self.replicas.check_same_store(&self.pool).await?;
        let mut upload = Upload {
            files: self,
            id: Uuid::now_v7(),
            writer: None,
            is_kept: false,
        };
        let mut claimed = self
            .claim(&new, upload.id, new.size.unwrap_or_default(), 0)
            .await?;

        let writer = BufWriter::with_capacity(
            Arc::clone(&self.objects),
            object(new.workspace.0, upload.id),
            PART_LEN,
        );
        let (writer, mut size) = (upload.writer.insert(writer.with_max_concurrency(2)), 0);
        while let Some(chunk) = body.next().await.transpose()? {
            size += chunk.len() as u64;
            if size > claimed {
                claimed = self.claim(&new, upload.id, size, CLAIM_STEP).await?;
            }
            writer.write_all(&chunk).await?;
        }
        // A writer cannot be aborted once it has begun to shut down.
        if let Some(mut writer) = upload.writer.take() {
            writer.shutdown().await?;
        }
        let file = self.name(&new, upload.id, size).await?;
        upload.is_kept = true;
        Ok(file)
    }

    /// Claims `needed` bytes in all, and up to `spare` more. The file that it will replace does not count against it.
    async fn claim(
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
        let mut db = self.pool.acquire().await?;
        let mut transaction = db.begin_with(BEGIN_WRITE).await?;
        lock(&mut transaction, new.workspace.0).await?;
        let others = sqlx::query_as(
            "SELECT count(*), coalesce(sum(size), 0)::bigint FROM files WHERE workspace_id = $1 AND state <> 'discarded' AND id <> $2",
        );
        let (count, used): (i64, i64) = others
            .bind(new.workspace.0)
            .bind(id)
            .fetch_one(&mut *transaction)
            .await?;
        let replaced = new
            .replaced(&mut transaction)
            .await?
            .map(|(_, size, _)| size);
        let room = (u64::from(new.quota_mb) << 20)
            .saturating_sub((used - replaced.unwrap_or_default()).cast_unsigned());
        if needed > room || count - i64::from(replaced.is_some()) >= MAX_FILES {
            return Err(FileError::Quota(new.quota_mb));
        }
        let claimed = room.min(needed + spare).min(MAX_FILE_LEN);
        sqlx::query(
            "INSERT INTO files VALUES ($1, $2, $3, 'uploading', $4, $5, now(), now() + make_interval(secs => $6), $7)
            ON CONFLICT (id) DO UPDATE SET size = $4, discard_at = excluded.discard_at",
        )
        .bind(id)
        .bind(new.workspace.0)
        .bind(new.name)
        .bind(claimed.cast_signed())
        .bind(new.content_type)
        .bind(UPLOAD_TIME.as_secs_f64() + 60.0)
        .bind(new.agent.map(|agent| agent.0))
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await?;
        Ok(claimed)
    }

    async fn name(&self, new: &NewFile<'_>, id: Uuid, size: u64) -> Result<File, FileError> {
        let mut db = self.pool.acquire().await?;
        let mut transaction = db.begin_with(BEGIN_WRITE).await?;
        lock(&mut transaction, new.workspace.0).await?;
        if let Some((old, ..)) = new.replaced(&mut transaction).await? {
            super::discard(&mut *transaction, old).await?;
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
        let file = file.ok_or_else(|| {
            FileError::Invalid("the workspace was deleted during the upload".into())
        })?;
        transaction.commit().await?;
        Ok(file)
    }
}
