//! Signing in. The cookie holds its key's hash, sealed, and the key is looked up on every request: revoking it signs out.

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

const SESSION: &str = "toolgate_session";
pub const WORKSPACE: &str = "toolgate_workspace";
const LIFETIME_SECONDS: i64 = 7 * 86_400;
/// What a session is sealed for, so that no other sealed value can pass for one.
const PURPOSE: Uuid = Uuid::max();

pub struct LoginState {
    attempts: RateLimiter,
    link: Mutex<Option<Digest>>,
    is_tls: bool,
}

impl LoginState {
    pub fn new(is_tls: bool) -> Self {
        Self {
            attempts: RateLimiter::new(&RateLimit::of(10)),
            link: Mutex::default(),
            is_tls,
        }
    }

    /// A path that signs the operator in, once, on this replica.
    pub fn one_time_link(&self) -> String {
        let code = random_token::<24>("");
        *self.link.lock() = Some(Digest::of(&code));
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

/// An empty value ends it.
pub fn set_cookie(name: &str, value: &str, is_secure: bool) -> Option<(HeaderName, HeaderValue)> {
    let (age, secure) = (
        if value.is_empty() {
            0
        } else {
            LIFETIME_SECONDS
        },
        if is_secure { "; Secure" } else { "" },
    );
    Some((
        SET_COOKIE,
        format!("{name}={value}; Path=/dashboard; Max-Age={age}; HttpOnly; SameSite=Lax{secure}")
            .parse()
            .ok()?,
    ))
}

/// SameSite alone would trust every other port and subdomain. Browsers send the first header only to secure origins.
pub fn must_be_our_own(headers: &HeaderMap) -> Result<(), ApiError> {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let is_ours = match (
        text("sec-fetch-site"),
        text(ORIGIN.as_str()).and_then(|origin| origin.split_once("://")),
    ) {
        (Some(site), _) => site == "same-origin",
        (None, origin) => origin.is_some_and(|(_, host)| Some(host) == text(HOST.as_str())),
    };
    if is_ours {
        Ok(())
    } else {
        Err(ApiError::forbidden(
            "this request did not come from the dashboard",
        ))
    }
}

/// Only ever to a page of the dashboard.
fn redirect(to: &str, cookie: Option<(HeaderName, HeaderValue)>) -> Response {
    let to = Some(to)
        .filter(|to| to.starts_with("/dashboard/") && !to.contains("sign-"))
        .and_then(|to| to.parse().ok());
    let mut response = respond(StatusCode::SEE_OTHER, HeaderMap::new(), Body::default());
    response.headers_mut().extend(cookie.into_iter().chain([(
        LOCATION,
        to.unwrap_or(HeaderValue::from_static("/dashboard")),
    )]));
    response
}

pub fn sign_out() -> Response {
    redirect("", set_cookie(SESSION, "", false))
}

impl Admin {
    pub(super) async fn signed_in(&self, headers: &HeaderMap) -> Result<Option<Caller>, ApiError> {
        let sealed =
            cookie(headers, SESSION).and_then(|value| BASE64_URL_SAFE_NO_PAD.decode(value).ok());
        match sealed.and_then(|sealed| {
            self.store()
                .cipher
                .open::<([u8; 32], i64)>(PURPOSE, &sealed)
                .ok()
        }) {
            Some((key, until)) if until > Utc::now().timestamp() => {
                self.caller_with_digest(Digest(key)).await
            }
            _ => Ok(None),
        }
    }

    fn admit(&self, key: Digest, headers: &HeaderMap, next: &str) -> Response {
        let sealed = self
            .store()
            .cipher
            .seal(PURPOSE, &(key.0, Utc::now().timestamp() + LIFETIME_SECONDS));
        // Behind a proxy, only the browser knows that it is on HTTPS.
        let is_secure = self.login_state.is_tls
            || headers
                .get(ORIGIN)
                .is_some_and(|origin| origin.as_bytes().starts_with(b"https:"));
        redirect(
            next,
            set_cookie(SESSION, &BASE64_URL_SAFE_NO_PAD.encode(sealed), is_secure),
        )
    }

    pub(super) async fn sign_in(
        &self,
        headers: &HeaderMap,
        body: &mut Incoming,
    ) -> Result<Response, ApiError> {
        let form = Query::parse(str::from_utf8(&read_request(body, 16 << 10, None).await?).ok());
        let (token, next) = (
            form.text("token").unwrap_or_default().trim(),
            form.text("next").unwrap_or_default(),
        );
        let (status, why) = match self.login_state.attempts.take() {
            Err(_) => (
                StatusCode::TOO_MANY_REQUESTS,
                "Too many people have tried to sign in just now. Wait a moment.",
            ),
            Ok(()) if self.caller_with_token(token.as_bytes()).await?.is_some() => {
                return Ok(self.admit(Digest::of(token), headers, next));
            }
            Ok(()) => (
                StatusCode::UNAUTHORIZED,
                "That is neither the admin token nor a workspace key.",
            ),
        };
        Ok(html_response(status, layout::sign_in(next, Some(why))))
    }

    pub(super) fn follow_link(&self, headers: &HeaderMap, query: &Query) -> Response {
        match self
            .login_state
            .link
            .lock()
            .take_if(|link| query.text("code").map(Digest::of) == Some(*link))
        {
            Some(_) => self.admit(self.token, headers, ""),
            None => html_response(
                StatusCode::UNAUTHORIZED,
                layout::sign_in("", Some("That link has been used.")),
            ),
        }
    }
}
