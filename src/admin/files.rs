//! A workspace's files, streamed both ways.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use super::content::FileContent;
use super::{Admin, Query, Request};
use crate::config::{WorkspaceId, WorkspaceSettings};
use crate::http::{ApiError, Page};
use crate::store::resources::Resource;
use crate::workspace::files::{
    File, FileError, FileFilter, LinkedFile, NewFile, Overwrite, UPLOAD_BUFFER_LEN, Uploader,
};

const MAX_PAUSE: Duration = Duration::from_secs(30);

#[derive(Serialize, JsonSchema)]
pub struct FilePage {
    #[serde(flatten)]
    page: Page<ListedFile>,
    /// The size of all of the workspace's files.
    used_bytes: i64,
}

#[derive(Serialize, JsonSchema)]
struct ListedFile {
    #[serde(flatten)]
    file: File,
    /// For `if_version`. It changes when the file is replaced.
    version: Uuid,
}

#[derive(Serialize, JsonSchema)]
pub struct DeletedFile {
    name: String,
    deleted: bool,
}

fn decode_name(name: &str) -> Result<Cow<'_, str>, ApiError> {
    percent_encoding::percent_decode_str(name)
        .decode_utf8()
        .map_err(|_| ApiError::invalid("a file's name is UTF-8"))
}

fn declared_content_type(headers: &HeaderMap) -> Option<&str> {
    let content_type = headers.get(CONTENT_TYPE)?.to_str().ok()?;
    // Clients send these two when they have been given no type.
    let defaults = [
        "application/x-www-form-urlencoded",
        "application/octet-stream",
    ];
    (!defaults.contains(&content_type)).then_some(content_type)
}

fn chunks(body: &mut Incoming) -> BoxStream<'_, Result<Bytes, FileError>> {
    let chunks = futures_util::stream::unfold(body.into_data_stream(), async |mut body| {
        let chunk = match tokio::time::timeout(MAX_PAUSE, body.next()).await {
            Ok(None) => return None,
            Ok(Some(Ok(chunk))) => Ok(chunk),
            Ok(Some(Err(_))) | Err(_) => Err(FileError::Invalid(
                "the body stalled or was cut short, so nothing was stored".into(),
            )),
        };
        Some((chunk, body))
    });
    chunks.boxed()
}

impl Admin {
    pub(super) async fn list_files(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<FilePage, ApiError> {
        let files = &self.workspace_services.files;
        let workspace = WorkspaceId(workspace.id);
        let filter = FileFilter {
            workspace,
            prefix: query.text("prefix").unwrap_or_default(),
            patterns: None,
            search: query.search()?,
        };
        let listing =
            |after: Option<&String>, limit| filter.listing(after.map(String::as_str), limit);
        let page = self.page(query, listing, |file| file.name.clone()).await?;
        let page = page.map(|file| ListedFile {
            version: file.id,
            file,
        });
        let (_, used_bytes) = files.totals(workspace).await?;
        Ok(FilePage { page, used_bytes })
    }

    async fn file(&self, workspace: &Resource, name: &str) -> Result<File, ApiError> {
        let files = &self.workspace_services.files;
        let name = decode_name(name)?;
        Ok(files.find(WorkspaceId(workspace.id), &name).await?)
    }

    pub(super) async fn download(
        &self,
        workspace: &Resource,
        name: &str,
    ) -> Result<FileContent, ApiError> {
        let file = self.file(workspace, name).await?;
        let response = self.workspace_services.files.download(&file).await?;
        Ok(FileContent(response))
    }

    pub(super) async fn upload(
        &self,
        workspace: &Resource,
        name: &str,
        request: Request<'_>,
    ) -> Result<LinkedFile, ApiError> {
        let Some((headers, body)) = request.stream else {
            return Err(ApiError::invalid("a file is sent as the request's body"));
        };
        let new = NewFile {
            workspace: WorkspaceId(workspace.id),
            quota_mb: workspace.body::<WorkspaceSettings>()?.quotas.files_mb,
            name: &decode_name(name)?,
            content_type: declared_content_type(&headers),
            size: body.size_hint().exact(),
            uploader: Uploader::Admin(request.caller.actor()),
            overwrite: match request.query.text("if_version") {
                None => Overwrite::Any,
                Some("none") => Overwrite::Never,
                Some(_) => return Err(ApiError::invalid("`if_version`: expected none")),
            },
        };
        let files = &self.workspace_services.files;
        let buffer_permit = self.limits.buffer_permit(request.caller.workspace());
        let mut len = 0;
        let counted_chunks = chunks(body).map(|chunk| {
            len += chunk.as_ref().map_or(0, Bytes::len);
            match &buffer_permit {
                Some(permit) if !permit.allows(len.min(UPLOAD_BUFFER_LEN)) => {
                    Err(FileError::NoRoom)
                }
                _ => chunk,
            }
        });
        // An upload can take long, so its key is checked again before the file is stored.
        let confirmation = request.caller.actor().confirm(&self.store().pool);
        let refusal = futures_util::stream::once(confirmation)
            .filter_map(async |confirmed| Some(Err(confirmed.err()?.into())));
        let file = files
            .put(new, counted_chunks.chain(refusal.boxed()))
            .await?;
        Ok(files.with_link(file))
    }

    pub(super) async fn delete_file(
        &self,
        workspace: &Resource,
        name: &str,
        request: Request<'_>,
    ) -> Result<DeletedFile, ApiError> {
        let file = self.file(workspace, name).await?;
        let expected = request.query.text("if_version");
        if expected.is_some_and(|version| version.parse() != Ok(file.id)) {
            return Err(ApiError::conflict(
                "the file has been replaced since you listed it",
            ));
        }
        let files = &self.workspace_services.files;
        files.delete(&file, request.caller.actor()).await?;
        Ok(DeletedFile {
            name: file.name,
            deleted: true,
        })
    }
}
