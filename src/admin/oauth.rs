//! Connecting a source by OAuth: the connect link, the callback, and the source's status.

use bytes::Bytes;
use http::header::{CACHE_CONTROL, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};

use super::{Admin, Query};
use crate::config::Auth;
use crate::families::api::{Access, Blueprint, StoredSource};
use crate::http::{ApiError, Response, typed_response};
use crate::json::clip;
use crate::store::resources::{self, Resource};
use crate::upstream::oauth::{OAuthError, Registration};

impl Admin {
    async fn registration(&self, row: &Resource) -> Result<Option<Box<Registration>>, ApiError> {
        let stored = row.kind.source().map(|_| StoredSource::read(row, &self.store().cipher)).transpose()?;
        let Some(stored) = stored.filter(|stored| matches!(stored.source.auth, Auth::Oauth2(_))) else {
            return Ok(None);
        };
        let catalog = self.parts.catalogs.of(&self.store().pool, &stored).await?;
        let access = Blueprint::new(&stored, &catalog).map_err(ApiError::internal)?.access;
        Ok(if let Access::OAuth(client) = access { Some(client) } else { None })
    }

    async fn oauth_client(&self, row: &Resource) -> Result<Box<Registration>, ApiError> {
        self.registration(row)
            .await?
            .ok_or_else(|| ApiError::invalid(format!("the `auth` of `{}` is not oauth2", row.slug)))
    }

    pub(super) async fn add_oauth_status(&self, row: &Resource, view: &mut Value) -> Result<(), ApiError> {
        if let Some(client) = self.registration(row).await? {
            view["oauth"] = json!(self.parts.vault.status(row.id, &client).await?);
        }
        Ok(())
    }

    pub(super) async fn connect_link(&self, row: &Resource) -> Result<Value, ApiError> {
        let link = self.parts.vault.connect_link(row.id, &*self.oauth_client(row).await?).await?;
        let (url, expires_at) =
            link.ok_or_else(|| ApiError::invalid("client credentials need no link: the first call connects"))?;
        Ok(json!({"connect_url": url.as_str(), "expires_at": expires_at}))
    }

    pub(super) async fn disconnect(&self, row: &Resource) -> Result<Value, ApiError> {
        self.served(self.parts.vault.disconnect(row.id, &*self.oauth_client(row).await?).await?).await?;
        let mut answer = json!({"id": row.id});
        self.add_oauth_status(row, &mut answer).await?;
        Ok(answer)
    }

    /// Where the authorization server sends a person's browser. It is plain text, so nothing in it can run.
    pub async fn oauth_callback(&self, query: &Query) -> Response {
        let (status, text) = match self.finish_connecting(query).await {
            Ok(slug) => (StatusCode::OK, format!("Connected: {slug}. You can close this tab.\n")),
            Err(error) => (error.status, format!("Not connected: {error}.\n")),
        };
        let mut response =
            typed_response(status, HeaderValue::from_static("text/plain; charset=utf-8"), Bytes::from(text));
        let headers =
            [(CACHE_CONTROL, "no-store"), (REFERRER_POLICY, "no-referrer"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
        response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }

    async fn finish_connecting(&self, query: &Query) -> Result<String, ApiError> {
        let used_up = || ApiError::invalid("this link is unknown, used or expired; ask for a new one");
        let pending =
            self.parts.vault.claim(query.text("state").ok_or_else(used_up)?.as_bytes()).await?.ok_or_else(used_up)?;
        let code = query.text("code").ok_or_else(|| {
            let said =
                ["error", "error_description"].iter().filter_map(|key| query.text(key)).collect::<Vec<_>>().join(": ");
            ApiError::invalid(format!("the authorization server gave no code ({})", clip(&said, 300)))
        })?;
        let row = resources::by_id(&self.store().pool, pending.source).await?.ok_or_else(used_up)?;
        let connected = self.parts.vault.connect(&pending, &*self.oauth_client(&row).await?, code).await;
        let revision = connected.map_err(|error| match error {
            OAuthError::Unavailable(_) => ApiError::unavailable(error.to_string()),
            _ => ApiError::invalid(error.to_string()),
        })?;
        self.served(revision).await?;
        Ok(row.slug)
    }
}
