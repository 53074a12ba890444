//! What toolgate keeps in a browser: sign-ins, and flows that are under way at another site. Both are sealed cookies.

use base64::prelude::*;
use chrono::{TimeDelta, Utc};
use http::header::{COOKIE, HOST, LOCATION, ORIGIN, SET_COOKIE};
use http::{HeaderMap, StatusCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::PgExecutor;
use uuid::Uuid;

use crate::config::{Digest, hex, random_token};
use crate::http::{ApiError, Body, Response, respond};
use crate::store::{Cipher, dashboard_sessions};
use crate::users::Person;

const FLOW_LIFETIME: TimeDelta = TimeDelta::minutes(10);
/// Browsers drop a longer one.
const MAX_COOKIE_LEN: usize = 4_000;

pub struct Cookie {
    pub name: String,
    pub path: &'static str,
    pub is_secure: bool,
}

impl Cookie {
    /// For all of the site at `url`. Over HTTPS, its prefix keeps any other subdomain from setting it.
    pub fn of_site(name: &str, url: &str) -> Self {
        let is_secure = url.starts_with("https:");
        let prefix = if is_secure { "__Host-" } else { "" };
        Self {
            name: format!("{prefix}{name}"),
            path: "/",
            is_secure,
        }
    }

    pub fn text<'a>(&self, headers: &'a HeaderMap) -> Option<&'a str> {
        let lines = headers
            .get_all(COOKIE)
            .into_iter()
            .filter_map(|line| line.to_str().ok());
        let mut pairs = lines.flat_map(|line| line.split(';'));
        pairs.find_map(|pair| pair.trim().strip_prefix(&self.name)?.strip_prefix('='))
    }

    /// A value is sealed for its cookie's name, so that it is worthless under any other.
    fn purpose(&self) -> Uuid {
        Uuid::new_v5(&Uuid::max(), self.name.as_bytes())
    }

    pub fn read<T: DeserializeOwned>(&self, cipher: &Cipher, headers: &HeaderMap) -> Option<T> {
        let sealed = BASE64_URL_SAFE_NO_PAD.decode(self.text(headers)?).ok()?;
        cipher.open(self.purpose(), &sealed).ok()
    }

    pub fn set(
        &self,
        cipher: &Cipher,
        response: &mut Response,
        value: &impl Serialize,
        lifetime: TimeDelta,
    ) -> Result<(), ApiError> {
        let text = BASE64_URL_SAFE_NO_PAD.encode(cipher.seal(self.purpose(), value));
        if text.len() > MAX_COOKIE_LEN {
            return Err(ApiError::invalid(
                "the address of this page is too long to come back to",
            ));
        }
        self.write(response, &text, lifetime)
    }

    pub fn clear(&self, response: &mut Response) -> Result<(), ApiError> {
        self.write(response, "", TimeDelta::zero())
    }

    fn write(
        &self,
        response: &mut Response,
        text: &str,
        lifetime: TimeDelta,
    ) -> Result<(), ApiError> {
        let Self {
            name,
            path,
            is_secure,
        } = self;
        let secure = if *is_secure { "; Secure" } else { "" };
        let max_age = lifetime.num_seconds();
        let line = format!(
            "{name}={text}; Path={path}; Max-Age={max_age}; HttpOnly; SameSite=Lax{secure}"
        );
        response
            .headers_mut()
            .append(SET_COOKIE, line.parse().map_err(ApiError::internal)?);
        Ok(())
    }
}

pub fn see_other(url: &str) -> Result<Response, ApiError> {
    let mut response = respond(StatusCode::SEE_OTHER, HeaderMap::new(), Body::default());
    response
        .headers_mut()
        .insert(LOCATION, url.parse().map_err(ApiError::internal)?);
    Ok(response)
}

/// Whether a request came from a page of the same origin. `None` if it says nothing of that, as no browser's POST does.
pub fn is_same_origin(headers: &HeaderMap) -> Option<bool> {
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    if let Some(site) = header("sec-fetch-site") {
        return Some(site == "same-origin");
    }
    // Browsers send `Sec-Fetch-Site` only to secure origins.
    let host = header(ORIGIN.as_str())?
        .split_once("://")
        .map(|(_, host)| host);
    Some(host.is_some() && host == header(HOST.as_str()))
}

/// Where a sign-in began. The dashboard can be on another host, and only that host gets the flow's cookie.
#[derive(Clone, Copy)]
pub enum SignInOrigin {
    Public,
    Dashboard,
}

/// How a browser has signed in.
pub enum SignInMethod {
    Key(Digest),
    Person(Person),
}

/// What the cookie of a sign-in has.
#[derive(Serialize, Deserialize)]
pub struct Session {
    pub id: Uuid,
    key: Option<[u8; 32]>,
}

impl Session {
    pub async fn start(
        db: impl PgExecutor<'_>,
        sign_in_origin: SignInOrigin,
        sign_in_method: &SignInMethod,
        lifetime: TimeDelta,
    ) -> sqlx::Result<Self> {
        let (holder, key, person) = match sign_in_method {
            SignInMethod::Key(key) => (Digest::of(key.0), Some(key.0), None),
            SignInMethod::Person(person) => {
                let holder = Digest::of_parts([person.login.as_bytes(), person.subject.as_bytes()]);
                (holder, None, Some(json!(person)))
            }
        };
        let actor = match sign_in_origin {
            SignInOrigin::Public => {
                format!("{}{}", dashboard_sessions::VISITOR_PREFIX, hex(&holder.0))
            }
            SignInOrigin::Dashboard => hex(&holder.0),
        };
        let id = dashboard_sessions::start(db, &actor, person, lifetime).await?;
        Ok(Self { id, key })
    }

    pub fn key(&self) -> Option<Digest> {
        self.key.map(Digest)
    }

    /// `None` if the sign-in has ended.
    pub async fn sign_in_method(
        &self,
        db: impl PgExecutor<'_>,
    ) -> sqlx::Result<Option<SignInMethod>> {
        let Some(person) = dashboard_sessions::find(db, self.id).await? else {
            return Ok(None);
        };
        Ok(match self.key() {
            Some(key) => Some(SignInMethod::Key(key)),
            None => serde_json::from_value(person)
                .ok()
                .map(SignInMethod::Person),
        })
    }
}

/// A trip to an authorization server and back. Only the browser that has its cookie can finish it.
#[derive(Serialize, Deserialize)]
pub struct Flow<T> {
    pub state: String,
    /// For PKCE.
    pub verifier: String,
    expires_at: i64,
    pub purpose: T,
}

impl<T: Serialize + DeserializeOwned> Flow<T> {
    pub fn new(state_prefix: &str, purpose: T) -> Self {
        Self {
            state: random_token::<24>(state_prefix),
            verifier: random_token::<32>(""),
            expires_at: (Utc::now() + FLOW_LIFETIME).timestamp(),
            purpose,
        }
    }

    /// Each flow has its own, so that two tabs can sign in at once.
    pub fn cookie(site_url: &str, state: &str) -> Cookie {
        Cookie::of_site(
            &format!("toolgate_flow_{}", hex(&Digest::of(state).0[..8])),
            site_url,
        )
    }

    /// Sends the browser to `url`.
    pub fn start(&self, cipher: &Cipher, site_url: &str, url: &str) -> Result<Response, ApiError> {
        let mut response = see_other(url)?;
        Self::cookie(site_url, &self.state).set(cipher, &mut response, self, FLOW_LIFETIME)?;
        Ok(response)
    }

    pub fn resume(
        cipher: &Cipher,
        site_url: &str,
        headers: &HeaderMap,
        state: Option<&str>,
    ) -> Result<Self, ApiError> {
        let state = state.unwrap_or_default();
        let flow: Option<Self> = Self::cookie(site_url, state).read(cipher, headers);
        flow.filter(|flow| flow.state == state && flow.expires_at > Utc::now().timestamp())
            .ok_or_else(|| ApiError::invalid("this sign-in is used or expired, or was started in another browser; start again"))
    }
}
