//! Sign-in and sessions. The session cookie holds the encrypted hash of a key. The key is looked up on every request,
//! so revoking it ends the session.

use base64::prelude::*;
use chrono::Utc;
use http::header::{COOKIE, HOST, LOCATION, ORIGIN, SET_COOKIE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use hyper::body::Incoming;
use parking_lot::Mutex;
use uuid::Uuid;

use super::{html_response, layout};
use crate::admin::{Admin, Caller, Query};
use crate::config::{Digest, RateLimit, random_token};
use crate::http::{ApiError, Body, Response, read_request, respond};
use crate::tool::RateLimiter;

const SESSION_COOKIE: &str = "toolgate_session";
pub const WORKSPACE_COOKIE: &str = "toolgate_workspace";
const LIFETIME_SECONDS: i64 = 7 * 86_400;
/// Authenticated along with the cookie, so that no other encrypted value is accepted as a session.
const SEAL_PURPOSE: Uuid = Uuid::max();

pub struct LoginState {
    /// Only failures count, or a stranger could keep everyone from signing in.
    failures: RateLimiter,
    /// The hash of the code in the one-time sign-in link, until it is used.
    link_code: Mutex<Option<Digest>>,
    is_tls: bool,
}

impl LoginState {
    pub fn new(is_tls: bool) -> Self {
        Self {
            failures: RateLimiter::new(&RateLimit::of(10)),
            link_code: Mutex::default(),
            is_tls,
        }
    }

    /// Returns a path that signs the operator in. It works once, and only on this replica.
    pub fn one_time_link(&self) -> String {
        let code = random_token::<24>("");
        *self.link_code.lock() = Some(Digest::of(&code));
        format!("/dashboard/sign-in?code={code}")
    }
}

pub fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let mut pairs = headers
        .get_all(COOKIE)
        .into_iter()
        .filter_map(|line| line.to_str().ok())
        .flat_map(|line| line.split(';'));
    pairs.find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix('='))
}

/// Returns a `Set-Cookie` header. An empty value deletes the cookie.
pub fn set_cookie(name: &str, value: &str, is_secure: bool) -> Option<(HeaderName, HeaderValue)> {
    let max_age = if value.is_empty() {
        0
    } else {
        LIFETIME_SECONDS
    };
    let secure = if is_secure { "; Secure" } else { "" };
    let cookie = format!(
        "{name}={value}; Path=/dashboard; Max-Age={max_age}; HttpOnly; SameSite=Lax{secure}"
    );
    Some((SET_COOKIE, cookie.parse().ok()?))
}

/// The CSRF check. SameSite alone would trust every other port and subdomain.
pub fn require_same_origin(headers: &HeaderMap) -> Result<(), ApiError> {
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let is_same_origin = match header("sec-fetch-site") {
        Some(site) => site == "same-origin",
        // Browsers send `Sec-Fetch-Site` only to secure origins.
        None => header(ORIGIN.as_str())
            .and_then(|origin| origin.split_once("://"))
            .is_some_and(|(_, host)| Some(host) == header(HOST.as_str())),
    };
    if !is_same_origin {
        return Err(ApiError::forbidden(
            "this request did not come from the dashboard",
        ));
    }
    Ok(())
}

/// Any target outside the dashboard is replaced with the overview, so that this is not an open redirect.
fn redirect(target: &str, cookie: Option<(HeaderName, HeaderValue)>) -> Response {
    let is_allowed = target.starts_with("/dashboard/") && !target.contains("sign-");
    let location = match target.parse() {
        Ok(location) if is_allowed => location,
        _ => HeaderValue::from_static("/dashboard"),
    };
    let mut response = respond(StatusCode::SEE_OTHER, HeaderMap::new(), Body::default());
    response.headers_mut().extend(cookie);
    response.headers_mut().insert(LOCATION, location);
    response
}

pub fn sign_out() -> Response {
    redirect("", set_cookie(SESSION_COOKIE, "", false))
}

impl Admin {
    pub(super) async fn session_caller(
        &self,
        headers: &HeaderMap,
    ) -> Result<Option<Caller>, ApiError> {
        let Some(encoded) = cookie(headers, SESSION_COOKIE) else {
            return Ok(None);
        };
        let Ok(sealed) = BASE64_URL_SAFE_NO_PAD.decode(encoded) else {
            return Ok(None);
        };
        let cipher = &self.store().cipher;
        match cipher.open::<([u8; 32], i64)>(SEAL_PURPOSE, &sealed) {
            Ok((key, expires_at)) if expires_at > Utc::now().timestamp() => {
                self.caller_with_digest(Digest(key)).await
            }
            _ => Ok(None),
        }
    }

    fn start_session(&self, key: Digest, headers: &HeaderMap, next: &str) -> Response {
        let expires_at = Utc::now().timestamp() + LIFETIME_SECONDS;
        let sealed = self.store().cipher.seal(SEAL_PURPOSE, &(key.0, expires_at));
        // Behind a proxy, only the browser knows that it is on HTTPS.
        let is_secure = self.login_state.is_tls
            || headers
                .get(ORIGIN)
                .is_some_and(|origin| origin.as_bytes().starts_with(b"https:"));
        let encoded = BASE64_URL_SAFE_NO_PAD.encode(sealed);
        redirect(next, set_cookie(SESSION_COOKIE, &encoded, is_secure))
    }

    pub(super) async fn sign_in(
        &self,
        headers: &HeaderMap,
        body: &mut Incoming,
    ) -> Result<Response, ApiError> {
        let body = read_request(body, 16 << 10, None).await?;
        let form = Query::parse(str::from_utf8(&body).ok());
        let token = form.text("token").unwrap_or_default().trim();
        let next = form.text("next").unwrap_or_default();
        if self.caller_with_token(token.as_bytes()).await?.is_some() {
            return Ok(self.start_session(Digest::of(token), headers, next));
        }
        if self.login_state.failures.take().is_err() {
            let message =
                "That key is wrong, and too many sign-ins have failed just now. Wait a moment.";
            return Ok(sign_in_error(StatusCode::TOO_MANY_REQUESTS, next, message));
        }
        let message = "That is neither the admin token nor a workspace key.";
        Ok(sign_in_error(StatusCode::UNAUTHORIZED, next, message))
    }

    pub(super) fn sign_in_with_link(&self, headers: &HeaderMap, query: &Query) -> Response {
        let given = query.text("code").map(Digest::of);
        let consumed = self
            .login_state
            .link_code
            .lock()
            .take_if(|code| given == Some(*code));
        match consumed {
            Some(_) => self.start_session(self.token, headers, ""),
            None => sign_in_error(StatusCode::UNAUTHORIZED, "", "That link has been used."),
        }
    }
}

fn sign_in_error(status: StatusCode, next: &str, message: &str) -> Response {
    html_response(status, layout::sign_in(next, Some(message)))
}
