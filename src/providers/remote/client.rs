//! The client of one remote MCP server, and the HTTP requests that carry its messages.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderValue, Method, Response, StatusCode};
use http_body_util::BodyExt;
use url::Position;

use super::error::RequestError;
use super::session::{Session, SessionManager};
use super::{SessionManagers, StoredServer};
use crate::http::{JSON, collect};
use crate::openapi::UpstreamRequest;
use crate::providers::upstream_auth::{RequestCredentials, UpstreamAuth};
use crate::store::StoreError;
use crate::upstream::{Client, Origin, RedirectPolicy, Redirects, ResponseBody, SendFlag};

/// Limits work that no call waits for: sending a notification, or draining a stream after its response.
pub(super) const BACKGROUND_DEADLINE: Duration = Duration::from_secs(2);
const MAX_DRAINED_LEN: usize = 64 * 1024;

pub struct McpClient {
    origin: Origin,
    path_and_query: String,
    pub(super) auth: UpstreamAuth,
    pub(super) sessions: Arc<SessionManager>,
}

impl McpClient {
    pub fn new(
        stored: &StoredServer,
        auth: UpstreamAuth,
        session_managers: &SessionManagers,
    ) -> Result<Arc<Self>, StoreError> {
        let url = &stored.config.url.url;
        let origin = Origin::of(url)
            .ok_or_else(|| StoreError::Unreadable("its `url` has no usable host".into()))?;
        Ok(Arc::new(Self {
            origin,
            path_and_query: url[Position::BeforePath..Position::AfterQuery].to_owned(),
            auth,
            sessions: session_managers.for_server(stored),
        }))
    }

    /// Sends one HTTP request: an empty POST in `session`, as changed by `customize`. After a 401 it renews the OAuth
    /// token, if there is one, and retries once.
    pub(super) async fn send(
        &self,
        client: &Client,
        session: &Session,
        credentials: &mut RequestCredentials<'_>,
        customize: impl Fn(&mut UpstreamRequest),
        sent: Option<&SendFlag>,
    ) -> Result<Response<ResponseBody>, RequestError> {
        let mut is_retry = false;
        let mut redirects = Redirects::default();
        let unused_flag = SendFlag::default();
        let sent = sent.unwrap_or(&unused_flag);
        loop {
            let build = || {
                let mut request = self.base_request(session, credentials);
                customize(&mut request);
                Ok::<_, RequestError>(request)
            };
            let response = client
                .send(
                    &self.origin,
                    build,
                    RedirectPolicy::SameOrigin,
                    &mut redirects,
                    sent,
                )
                .await?;
            if response.status() != StatusCode::UNAUTHORIZED || is_retry {
                return Ok(response);
            }
            let has_new_token = credentials.renew().await.map_err(RequestError::Unsent)?;
            if !has_new_token {
                return Ok(response);
            }
            is_retry = true;
        }
    }

    fn base_request(
        &self,
        session: &Session,
        credentials: &RequestCredentials<'_>,
    ) -> UpstreamRequest {
        let mut request = UpstreamRequest::new(Method::POST, self.path_and_query.clone());
        credentials.apply(&mut request);
        request.headers.insert(CONTENT_TYPE, JSON);
        request.headers.insert(
            ACCEPT,
            HeaderValue::from_static("application/json, text/event-stream"),
        );
        session.set_headers(&mut request.headers);
        request
    }

    /// Sends a JSON-RPC message that expects no response.
    pub(super) async fn notify(
        &self,
        client: &Client,
        session: &Session,
        message: Vec<u8>,
    ) -> Result<(), RequestError> {
        let mut credentials = self
            .auth
            .credentials()
            .await
            .map_err(RequestError::Unsent)?;
        let message = Bytes::from(message);
        let set_body = |request: &mut UpstreamRequest| request.body = message.clone();
        let response = self
            .send(client, session, &mut credentials, set_body, None)
            .await?;
        drain_in_background(response.into_body());
        Ok(())
    }
}

/// Reads a body to its end, because dropping an unfinished body would close its connection.
pub(super) fn drain_in_background(mut body: ResponseBody) {
    let next_frame = body.frame().now_or_never();
    let has_ended = matches!(next_frame, Some(None));
    if !has_ended {
        let drain = collect(body, MAX_DRAINED_LEN, None);
        tokio::spawn(tokio::time::timeout(BACKGROUND_DEADLINE, drain));
    }
}
