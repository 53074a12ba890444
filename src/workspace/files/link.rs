//! File downloads, and the signed links that allow a download without a key.

use chrono::{DateTime, TimeDelta, Utc};
use futures_util::StreamExt;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use super::{File, FileError, Files};
use crate::config::WorkspaceId;
use crate::http::{ApiError, Body, Response, respond};

const LINK_LIFETIME: TimeDelta = TimeDelta::minutes(15);

/// Whether no browser would run this type as a page, a script or a style sheet. All other types are
/// served as `application/octet-stream`.
fn is_inert(media_type: &str) -> bool {
    let essence = media_type.split(';').next().unwrap_or_default();
    let is_audio_or_video = essence.starts_with("audio/") || essence.starts_with("video/");
    if is_audio_or_video {
        // A suffix such as `+xml` could make a browser treat it as a document.
        return !essence.contains('+');
    }
    matches!(
        essence,
        "image/png"
            | "image/jpeg"
            | "image/gif"
            | "image/webp"
            | "application/pdf"
            | "application/json"
            | "text/plain"
            | "text/csv"
    )
}

/// The text that a link's signature covers.
fn signed_text(id: Uuid, expires: i64) -> String {
    format!("file {id} {expires}")
}

#[derive(Serialize, JsonSchema)]
pub struct LinkedFile {
    #[serde(flatten)]
    file: File,
    /// A signed link to this exact version of the file.
    url: String,
    url_expires_at: DateTime<Utc>,
}

impl Files {
    pub fn with_link(&self, file: File) -> LinkedFile {
        let id = file.id;
        let expires_at = Utc::now() + LINK_LIFETIME;
        let expires = expires_at.timestamp();
        let signature = self.cipher.derive(&signed_text(id, expires));
        let url = format!(
            "{}/files/{id}?expires={expires}&signature={signature}",
            self.public_url
        );
        LinkedFile {
            file,
            url,
            url_expires_at: expires_at,
        }
    }

    pub async fn follow_link(
        &self,
        id: &str,
        expires: Option<&str>,
        signature: Option<&str>,
    ) -> Result<Response, ApiError> {
        let Some((id, expires)) = self.verify_link(id, expires, signature) else {
            return Err(ApiError::forbidden("this link is not whole, or not ours"));
        };
        if expires < Utc::now().timestamp() {
            return Err(ApiError::forbidden(
                "this link has expired; ask for a new one",
            ));
        }
        let find = sqlx::query_as(
            "SELECT * FROM files WHERE id = $1 AND state = 'stored' AND EXISTS (SELECT FROM resources WHERE id = files.workspace_id)",
        );
        let mut db = self.pool.acquire(WorkspaceId::ANONYMOUS).await?;
        let file = find.bind(id).fetch_optional(&mut *db).await?;
        // The connection is not needed while the object store responds.
        drop(db);
        let file =
            file.ok_or_else(|| ApiError::not_found("the file has been deleted or replaced"))?;
        Ok(self.download(&file).await?)
    }

    /// Returns the file's id and the link's expiry, if the link is complete and correctly signed.
    fn verify_link(
        &self,
        id: &str,
        expires: Option<&str>,
        signature: Option<&str>,
    ) -> Option<(Uuid, i64)> {
        let id = id.parse().ok()?;
        let expires = expires?.parse().ok()?;
        let is_signed = self.cipher.derives(&signed_text(id, expires), signature?);
        is_signed.then_some((id, expires))
    }

    pub async fn download(&self, file: &File) -> Result<Response, FileError> {
        let stream = self.stream(file).await?;
        let chunks = stream.map(|chunk| chunk.map(Body::from).map_err(std::io::Error::other));
        let mut response = respond(
            StatusCode::OK,
            HeaderMap::new(),
            Body::streamed(chunks.boxed()),
        );
        let base_name = file.name.rsplit('/').next().unwrap_or_default();
        let saved_as = utf8_percent_encode(base_name, NON_ALPHANUMERIC);
        let content_type = if is_inert(&file.content_type) {
            &file.content_type
        } else {
            "application/octet-stream"
        };
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_LENGTH, &file.size.to_string()),
            (
                header::CONTENT_DISPOSITION,
                &format!("attachment; filename*=UTF-8''{saved_as}"),
            ),
            (
                header::CONTENT_SECURITY_POLICY,
                "sandbox; default-src 'none'",
            ),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "private, no-store"),
        ];
        for (name, value) in headers {
            if let Ok(value) = HeaderValue::from_str(value) {
                response.headers_mut().insert(name, value);
            }
        }
        Ok(response)
    }
}
