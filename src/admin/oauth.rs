//! Connecting a source by OAuth: the connect link, the callback, and the source's status.

use bytes::Bytes;
use http::header::{CACHE_CONTROL, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};

use super::{Admin, Caller, Query};
use crate::http::{ApiError, Response, typed_response};
use crate::json::truncate;
use crate::providers::AuthScheme;
use crate::providers::api::{ResolvedSource, StoredSource};
use crate::providers::remote::StoredServer;
use crate::store::resources::{self, Kind, Resource};
use crate::upstream::oauth::{OAuthError, Registration};

impl Admin {
    /// `Open` for whatever does not use OAuth.
    async fn oauth_access(&self, row: &Resource) -> Result<AuthScheme, ApiError> {
        let cipher = &self.store().cipher;
        if row.kind == Kind::McpServer {
            return StoredServer::read(row, cipher)?
                .access()
                .map_err(ApiError::internal);
        }
        let stored = row
            .kind
            .source()
            .map(|_| StoredSource::read(row, cipher))
            .transpose()?;
        let Some(stored) = stored.filter(|stored| stored.source.auth.oauth().is_some()) else {
            return Ok(AuthScheme::Open);
        };
        let catalog = self.parts.catalogs.of(&self.store().pool, &stored).await?;
        Ok(ResolvedSource::new(&stored, &catalog)
            .map_err(ApiError::internal)?
            .access)
    }

    pub(super) async fn add_oauth_status(
        &self,
        row: &Resource,
        view: &mut Value,
    ) -> Result<(), ApiError> {
        let client = match self.oauth_access(row).await? {
            AuthScheme::OAuth(client) => Some(client),
            AuthScheme::Undiscovered => None,
            AuthScheme::Open | AuthScheme::Secret(_) => return Ok(()),
        };
        view["oauth"] = json!(
            self.parts
                .token_store
                .status(row.id, client.as_deref())
                .await?
        );
        Ok(())
    }

    /// A server's metadata is read again for each link, because its issuer may have moved.
    pub(super) async fn connect_link(&self, row: &Resource) -> Result<Value, ApiError> {
        let access = match row.kind {
            Kind::McpServer => {
                let found = self
                    .discover(StoredServer::read(row, &self.store().cipher)?)
                    .await?;
                let found = found.map_err(|failure| {
                    ApiError::invalid(format!(
                        "cannot connect `{}`: {}",
                        row.slug, failure.message
                    ))
                })?;
                found.access().map_err(ApiError::internal)?
            }
            _ => self.oauth_access(row).await?,
        };
        let link = self
            .parts
            .token_store
            .connect_link(row.id, &*client_of(row, access)?)
            .await?;
        let (url, expires_at) = link.ok_or_else(|| {
            ApiError::invalid("client credentials need no link: the first call connects")
        })?;
        Ok(json!({"connect_url": url.as_str(), "expires_at": expires_at}))
    }

    pub(super) async fn disconnect(
        &self,
        caller: &Caller,
        row: &Resource,
    ) -> Result<Value, ApiError> {
        match self.oauth_access(row).await? {
            AuthScheme::Undiscovered => {}
            access => {
                self.wait_published(
                    self.parts
                        .token_store
                        .disconnect(caller.actor(), row.id, &*client_of(row, access)?)
                        .await?,
                )
                .await?
            }
        }
        let mut answer = json!({"id": row.id});
        self.add_oauth_status(row, &mut answer).await?;
        if row.kind == Kind::McpServer {
            self.forget_issuer(row.id).await?;
        }
        Ok(answer)
    }

    /// Where the authorization server sends a person's browser. It is plain text, so nothing in it can run.
    pub async fn oauth_callback(&self, query: &Query) -> Response {
        let (status, text) = match self.finish_connecting(query).await {
            Ok(slug) => (
                StatusCode::OK,
                format!("Connected: {slug}. You can close this tab.\n"),
            ),
            Err(error) => (error.status, format!("Not connected: {error}.\n")),
        };
        let mut response = typed_response(
            status,
            HeaderValue::from_static("text/plain; charset=utf-8"),
            Bytes::from(text),
        );
        let headers = [
            (CACHE_CONTROL, "no-store"),
            (REFERRER_POLICY, "no-referrer"),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        response
            .headers_mut()
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }

    async fn finish_connecting(&self, query: &Query) -> Result<String, ApiError> {
        let used_up =
            || ApiError::invalid("this link is unknown, used or expired; ask for a new one");
        let pending = self
            .parts
            .token_store
            .claim(query.text("state").ok_or_else(used_up)?.as_bytes())
            .await?
            .ok_or_else(used_up)?;
        let row = resources::by_id(&self.store().pool, pending.source)
            .await?
            .ok_or_else(used_up)?;
        let client = client_of(&row, self.oauth_access(&row).await?)?;
        if client
            .issuer
            .as_ref()
            .is_some_and(|issuer| !issuer.sent(query.text("iss")))
        {
            return Err(ApiError::invalid(
                "the answer does not name the authorization server that was asked",
            ));
        }
        let code = query.text("code").ok_or_else(|| {
            let said = ["error", "error_description"]
                .iter()
                .filter_map(|key| query.text(key))
                .collect::<Vec<_>>()
                .join(": ");
            ApiError::invalid(format!(
                "the authorization server gave no code ({})",
                truncate(&said, 300)
            ))
        })?;
        let connected = self
            .parts
            .token_store
            .connect(&pending, &client, code)
            .await;
        let revision = connected.map_err(|error| match error {
            OAuthError::Unavailable(_) => ApiError::unavailable(error.to_string()),
            _ => ApiError::invalid(error.to_string()),
        })?;
        self.wait_published(revision).await?;
        if row.kind == Kind::McpServer {
            self.refresh_server(row.id).await?;
        }
        Ok(row.slug)
    }
}

fn client_of(row: &Resource, access: AuthScheme) -> Result<Box<Registration>, ApiError> {
    match access {
        AuthScheme::OAuth(client) => Ok(client),
        AuthScheme::Undiscovered => Err(ApiError::conflict(format!(
            "`{}` was edited meanwhile; ask for a new link",
            row.slug
        ))),
        AuthScheme::Open | AuthScheme::Secret(_) => Err(ApiError::invalid(format!(
            "the `auth` of `{}` is not oauth2",
            row.slug
        ))),
    }
}
