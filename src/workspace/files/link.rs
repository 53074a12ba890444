//! Downloads, and the signed links that allow one with no key.

use std::future::ready;

use chrono::{TimeDelta, Utc};
use futures_util::StreamExt;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{File, FileError, Files};
use crate::http::{ApiError, Body, Response, respond};

const LINK_LIFETIME: TimeDelta = TimeDelta::minutes(15);

/// Types that no browser runs, whether as a page, a script or a style. Any other is served as plain bytes.
fn is_inert(media_type: &str) -> bool {
    let essence = media_type.split(';').next().unwrap_or_default();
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
    ) || (["audio/", "video/"]
        .iter()
        .any(|kind| essence.starts_with(kind))
        && !essence.contains('+'))
}

fn purpose(id: Uuid, expires: i64) -> String {
    format!("file {id} {expires}")
}

impl Files {
    /// Its metadata, and a link to this very version.
    pub fn with_link(&self, file: &File) -> Value {
        let (mut view, until) = (json!(file), Utc::now() + LINK_LIFETIME);
        let (id, expires) = (file.id, until.timestamp());
        view["url"] = format!(
            "{}/files/{id}?expires={expires}&signature={}",
            self.public_url,
            self.cipher.derive(&purpose(id, expires))
        )
        .into();
        view["url_expires_at"] = json!(until);
        view
    }

    pub async fn follow_link(
        &self,
        id: &str,
        expires: Option<&str>,
        signature: Option<&str>,
    ) -> Result<Response, ApiError> {
        let link = id
            .parse()
            .ok()
            .zip(expires.and_then(|expires| expires.parse().ok()))
            .zip(signature);
        let link = link
            .filter(|((id, expires), given)| self.cipher.derives(&purpose(*id, *expires), given));
        let ((id, expires), _) =
            link.ok_or_else(|| ApiError::forbidden("this link is not whole, or not ours"))?;
        if expires < Utc::now().timestamp() {
            return Err(ApiError::forbidden(
                "this link has expired; ask for a new one",
            ));
        }
        let find = sqlx::query_as("SELECT * FROM files WHERE id = $1 AND state = 'stored' AND EXISTS (SELECT FROM resources WHERE id = files.workspace_id)").bind(id);
        let file = find
            .fetch_optional(&mut *self.pool.acquire().await?)
            .await?;
        Ok(self
            .download(
                &file
                    .ok_or_else(|| ApiError::not_found("the file has been deleted or replaced"))?,
            )
            .await?)
    }

    /// If the store fails half way, the answer ends short of its length, which every client notices.
    pub async fn download(&self, file: &File) -> Result<Response, FileError> {
        let chunks = self
            .stream(file)
            .await?
            .scan((), |(), chunk| ready(chunk.ok()))
            .fuse();
        let mut response = respond(
            StatusCode::OK,
            HeaderMap::new(),
            Body::streamed(chunks.boxed()),
        );
        let saved_as = utf8_percent_encode(
            file.name.rsplit('/').next().unwrap_or_default(),
            NON_ALPHANUMERIC,
        );
        let headers = [
            (
                header::CONTENT_TYPE,
                if is_inert(&file.content_type) {
                    &file.content_type
                } else {
                    "application/octet-stream"
                },
            ),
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
        response.headers_mut().extend(
            headers
                .into_iter()
                .filter_map(|(name, value)| Some((name, HeaderValue::from_str(value).ok()?))),
        );
        Ok(response)
    }
}
