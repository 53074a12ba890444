//! A workspace's files, streamed both ways.

use std::time::Duration;

use futures_util::StreamExt;
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use hyper::body::Body;
use serde_json::{Value, json};

use super::{Admin, Query, Request};
use crate::config::{WorkspaceId, WorkspaceSettings};
use crate::http::{ApiError, Response};
use crate::store::resources::Resource;
use crate::workspace::files::{File, FileError, NewFile, Overwrite};

const MAX_PAUSE: Duration = Duration::from_secs(30);

fn decoded(name: &str) -> Result<std::borrow::Cow<'_, str>, ApiError> {
    percent_encoding::percent_decode_str(name)
        .decode_utf8()
        .map_err(|_| ApiError::invalid("a file's name is UTF-8"))
}

impl Admin {
    pub(super) async fn list_files(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Value, ApiError> {
        let (files, id, page) = (
            &self.workspace_services.files,
            WorkspaceId(workspace.id),
            query.page::<String>()?,
        );
        let found = files
            .page(
                id,
                query.text("prefix").unwrap_or_default(),
                None,
                page.after.as_deref(),
                page.wanted(),
            )
            .await?;
        let mut answer = page.answer(found, |file| file.name.clone());
        let (_, used_bytes) = files.totals(id).await?;
        answer["used_bytes"] = used_bytes.into();
        Ok(answer)
    }

    async fn file(&self, workspace: &Resource, name: &str) -> Result<File, ApiError> {
        Ok(self
            .workspace_services
            .files
            .find(WorkspaceId(workspace.id), &decoded(name)?)
            .await?)
    }

    pub(super) async fn download(
        &self,
        workspace: &Resource,
        name: &str,
    ) -> Result<Response, ApiError> {
        Ok(self
            .workspace_services
            .files
            .download(&self.file(workspace, name).await?)
            .await?)
    }

    pub(super) async fn upload(
        &self,
        workspace: &Resource,
        name: &str,
        request: Request<'_>,
    ) -> Result<Value, ApiError> {
        let (headers, body) = request
            .stream
            .ok_or_else(|| ApiError::invalid("a file is sent as the request's body"))?;
        // Clients send these two when they have been told no type.
        let is_told = |kind: &&str| {
            !matches!(
                *kind,
                "application/x-www-form-urlencoded" | "application/octet-stream"
            )
        };
        let new = NewFile {
            workspace: WorkspaceId(workspace.id),
            quota_mb: workspace.body::<WorkspaceSettings>()?.quotas.files_mb,
            name: &decoded(name)?,
            content_type: headers
                .get(CONTENT_TYPE)
                .and_then(|kind| kind.to_str().ok())
                .filter(is_told),
            size: body.size_hint().exact(),
            agent: None,
            overwrite: Overwrite::Any,
        };
        let chunks = futures_util::stream::unfold(body.into_data_stream(), async |mut body| {
            let next = tokio::time::timeout(MAX_PAUSE, body.next())
                .await
                .map_or(Some(None), |next| next.map(Result::ok))?;
            Some((
                next.ok_or_else(|| {
                    FileError::Invalid(
                        "the body stalled or was cut short, so nothing was stored".into(),
                    )
                }),
                body,
            ))
        });
        Ok(self.workspace_services.files.with_link(
            &self
                .workspace_services
                .files
                .put(new, chunks.boxed())
                .await?,
        ))
    }

    pub(super) async fn delete_file(
        &self,
        workspace: &Resource,
        name: &str,
    ) -> Result<Value, ApiError> {
        let file = self.file(workspace, name).await?;
        self.workspace_services.files.delete(&file).await?;
        Ok(json!({"name": file.name, "deleted": true}))
    }
}
