//! Where an MCP server is, and how a message is sent there.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderValue, Method, Response, StatusCode};
use http_body_util::BodyExt;
use url::{Position, Url};

use super::StoredServer;
use super::error::RequestError;
use super::session::{Channel, Session};
use crate::config::{Process, Secret, Variable, WorkspaceId};
use crate::http::{JSON, collect};
use crate::mcp::{EVENT_STREAM, Failure, FailureCode};
use crate::openapi::UpstreamRequest;
use crate::providers::upstream_auth::{RequestCredentials, UpstreamAuth};
use crate::sandbox::{Home, Program};
use crate::upstream::{Client, Origin, RedirectPolicy, Redirects, ResponseBody, SendFlag};

/// Limits work that no call waits for: sending a notification, ending a session, or draining a stream.
pub(super) const BACKGROUND_DEADLINE: Duration = Duration::from_secs(2);
const MAX_DRAINED_LEN: usize = 64 * 1024;

pub(super) struct Transport {
    pub endpoint: Endpoint,
    pub auth: UpstreamAuth,
}

#[derive(Clone)]
pub(super) enum Endpoint {
    Url(Url, Origin),
    Command(Command),
}

#[derive(Clone)]
pub(super) struct Command {
    pub workspace: WorkspaceId,
    pub home: Home,
    pub process: Process,
    pub secrets: BTreeMap<String, Secret>,
}

impl Command {
    /// With no `users_secret`, a user's variable has the config's secret or is left out. That serves to list the tools.
    pub fn program(&self, users_secret: Option<&Secret>) -> Result<Program<'_>, Failure> {
        let mut env = BTreeMap::new();
        for (name, variable) in &self.process.env {
            let secret = self.secrets.get(name);
            let text = match variable {
                Variable::Text(text) => Some(text.as_str()),
                Variable::Secret { per_user: true, .. } => {
                    users_secret.or(secret).map(Secret::expose)
                }
                Variable::Secret {
                    per_user: false, ..
                } if secret.is_none() => {
                    let message = format!(
                        "this server's variable {name} has no secret yet. Ask the operator to add one"
                    );
                    return Err(Failure::new(FailureCode::NotConnected, message));
                }
                Variable::Secret {
                    per_user: false, ..
                } => secret.map(Secret::expose),
            };
            env.extend(text.map(|text| (name.clone(), text.to_owned())));
        }
        Ok(Program {
            command: self.process.command.as_deref().unwrap_or_default(),
            args: &self.process.args,
            env,
            cwd: self.process.cwd.as_ref().map(AsRef::as_ref),
            sandbox: self.process.sandbox.settings(),
            home: self.home,
        })
    }
}

impl Transport {
    /// `None` if its URL has no usable host.
    pub fn new(stored: &StoredServer, auth: UpstreamAuth) -> Option<Self> {
        let config = &stored.config;
        let endpoint = match &config.url {
            Some(url) => Endpoint::Url(url.url.clone(), Origin::of(&url.url)?),
            None => Endpoint::Command(Command {
                workspace: stored.workspace,
                home: Home(stored.id),
                process: config.process.clone(),
                secrets: config.source.secrets.env.clone(),
            }),
        };
        Some(Self { endpoint, auth })
    }

    /// To the same server, for a user's account.
    pub fn for_account(&self, account: uuid::Uuid, auth: UpstreamAuth) -> Self {
        let mut endpoint = self.endpoint.clone();
        if let Endpoint::Command(command) = &mut endpoint {
            command.home = Home(account);
        }
        Self { endpoint, auth }
    }

    /// The path and query of a URL that the server has named. `None` if that is at another origin.
    pub fn path_of(&self, reference: &str) -> Option<String> {
        let Endpoint::Url(url, _) = &self.endpoint else {
            return None;
        };
        let named = url
            .join(reference.trim())
            .ok()
            .filter(|named| named.origin() == url.origin())?;
        Some(path_and_query(&named).to_owned())
    }

    /// Sends one HTTP request: an empty POST in `session`, as changed by `customize`. After a 401 it renews the OAuth
    /// token, if there is one, and retries once.
    pub async fn send(
        &self,
        client: &Client,
        session: &Session,
        credentials: &mut RequestCredentials<'_>,
        customize: impl Fn(&mut UpstreamRequest),
        sent: Option<&SendFlag>,
    ) -> Result<Response<ResponseBody>, RequestError> {
        let Endpoint::Url(url, origin) = &self.endpoint else {
            return Err(RequestError::unusable("it has no URL"));
        };
        let mut is_retry = false;
        let mut redirects = Redirects::default();
        let unused_flag = SendFlag::default();
        let sent = sent.unwrap_or(&unused_flag);
        loop {
            let build = || {
                let mut request = Self::base_request(url, session, credentials);
                customize(&mut request);
                Ok::<_, RequestError>(request)
            };
            let response = client
                .send(
                    origin,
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
        url: &Url,
        session: &Session,
        credentials: &RequestCredentials<'_>,
    ) -> UpstreamRequest {
        let path = match &session.channel {
            Channel::Sse(path) => path,
            _ => path_and_query(url),
        };
        let mut request = UpstreamRequest::new(Method::POST, path.to_owned());
        credentials.apply(&mut request);
        request.headers.insert(CONTENT_TYPE, JSON);
        request.headers.insert(
            ACCEPT,
            HeaderValue::from_static("application/json, text/event-stream"),
        );
        session.set_headers(&mut request.headers);
        if !session.cookies.is_empty() {
            request.add_cookies(&session.cookies);
        }
        request
    }

    /// Sends a JSON-RPC message that expects no response.
    pub async fn notify(
        &self,
        client: &Client,
        session: &Session,
        message: Vec<u8>,
    ) -> Result<(), RequestError> {
        if let Channel::Stdio(stdin) = &session.channel {
            return Ok(stdin.send(message)?);
        }
        let message = Bytes::from(message);
        let set_body = |request: &mut UpstreamRequest| request.body = message.clone();
        self.send_and_discard(client, session, set_body).await
    }

    /// Tells the server that it can forget `session`.
    pub async fn end_session(
        &self,
        client: &Client,
        session: &Session,
    ) -> Result<(), RequestError> {
        let make_delete = |request: &mut UpstreamRequest| {
            request.method = Method::DELETE;
            request.headers.remove(CONTENT_TYPE);
        };
        self.send_and_discard(client, session, make_delete).await
    }

    async fn send_and_discard(
        &self,
        client: &Client,
        session: &Session,
        customize: impl Fn(&mut UpstreamRequest),
    ) -> Result<(), RequestError> {
        let mut credentials = self
            .auth
            .credentials()
            .await
            .map_err(RequestError::Unsent)?;
        let response = self
            .send(client, session, &mut credentials, customize, None)
            .await?;
        drain_in_background(response.into_body());
        Ok(())
    }
}

fn path_and_query(url: &Url) -> &str {
    &url[Position::BeforePath..Position::AfterQuery]
}

/// Makes it a request for a stream of events.
pub(super) fn as_get(request: &mut UpstreamRequest) {
    request.method = Method::GET;
    request.headers.remove(CONTENT_TYPE);
}

pub(super) fn is_event_stream(response: &Response<ResponseBody>) -> bool {
    let media_type = response
        .headers()
        .get(CONTENT_TYPE)
        .and_then(|value| value.as_bytes().get(..EVENT_STREAM.len()));
    response.status().is_success()
        && media_type
            .is_some_and(|media_type| media_type.eq_ignore_ascii_case(EVENT_STREAM.as_bytes()))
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
