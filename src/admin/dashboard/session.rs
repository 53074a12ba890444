//! Signing in and out, with a key or at a login provider. The sign-in, and the key or the membership behind it, are looked
//! up on every request, so revoking any of them ends it.

use chrono::TimeDelta;
use http::header::ORIGIN;
use http::request::Parts;
use http::{HeaderMap, StatusCode};
use hyper::body::Incoming;
use parking_lot::Mutex;

use super::{html_response, layout, redirect};
use crate::admin::browser::{Cookie, Session, SignInMethod, SignInOrigin, is_same_origin};
use crate::admin::sign_in::MemberStatus;
use crate::admin::{Admin, Caller, Query};
use crate::config::{Digest, KeyScope, RateLimit, UserId, WorkspaceId, random_token};
use crate::http::{ApiError, RateLimiter, Response, read_request};
use crate::store::audit::Actor;
use crate::store::dashboard_sessions;
use crate::store::resources::Collection;
use crate::users::Person;

const KEY_LIFETIME: TimeDelta = TimeDelta::days(7);
/// After this, the provider has to say again that the person still belongs.
const PERSON_LIFETIME: TimeDelta = TimeDelta::hours(12);
const MAX_LISTED_WORKSPACES: i64 = 100;

/// Who has signed in.
pub struct SignedIn {
    pub caller: Caller,
    /// For a person, the slugs of the workspaces that they are a member of.
    pub workspaces: Vec<String>,
}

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

fn cookie(is_secure: bool) -> Cookie {
    Cookie {
        name: "toolgate_session".into(),
        path: "/dashboard",
        is_secure,
    }
}

/// The CSRF check. SameSite alone would trust every other port and subdomain.
pub fn require_same_origin(headers: &HeaderMap) -> Result<(), ApiError> {
    if is_same_origin(headers) == Some(true) {
        return Ok(());
    }
    Err(ApiError::forbidden(
        "this request did not come from the dashboard",
    ))
}

impl Admin {
    /// Stands in for the page that was asked for, which opens after signing in.
    pub(super) async fn sign_in_page(&self, request: &Parts) -> Response {
        let target = request.uri.path_and_query().map(|target| target.as_str());
        let message = cookie(false)
            .text(&request.headers)
            .map(|_| "Your sign-in has ended.");
        self.sign_in_form(StatusCode::OK, target.unwrap_or_default(), message)
            .await
    }

    async fn sign_in_form(
        &self,
        status: StatusCode,
        next: &str,
        message: Option<&str>,
    ) -> Response {
        let workspace = self.workspace_of_page(next).await;
        let has_login = self.snapshots.load().people.login(workspace).is_some();
        let query = Query::default().with("next", Some(next)).encode();
        let login_url =
            has_login.then(|| format!("{}/sign-in/start?{query}", self.sign_in.dashboard_url));
        html_response(status, layout::sign_in(next, login_url.as_deref(), message))
    }

    /// The workspace whose login is offered. It is the operator's if the page's address names none that exists.
    async fn workspace_of_page(&self, target: &str) -> WorkspaceId {
        let query = Query::parse(target.split_once('?').map(|(_, query)| query));
        if let Some(name) = query.text("workspace")
            && let Ok(_in_flight) = self.sign_in.admit(WorkspaceId::ANONYMOUS)
            && let Ok(mut db) = self.sign_in.db(WorkspaceId::ANONYMOUS).await
            && let Ok(Some(row)) = Collection::WORKSPACES.find(&mut *db, name).await
        {
            return WorkspaceId(row.id);
        }
        WorkspaceId::OPERATOR
    }

    fn session(&self, headers: &HeaderMap) -> Option<Session> {
        cookie(false).read(&self.store().cipher, headers)
    }

    /// A person may be a member of several workspaces. They call as one of `wanted`, if they are a member there.
    pub(super) async fn signed_in(
        &self,
        headers: &HeaderMap,
        wanted: Option<&str>,
    ) -> Result<Option<SignedIn>, ApiError> {
        let Some(session) = self.session(headers) else {
            return Ok(None);
        };
        let Some(key) = session.key() else {
            let sign_in_method = session
                .sign_in_method(&mut *self.sign_in.db(WorkspaceId::OPERATOR).await?)
                .await?;
            let Some(SignInMethod::Person(person)) = sign_in_method else {
                return Ok(None);
            };
            return self.signed_in_as(&person, wanted).await;
        };
        let Some(caller) = self.caller_with_digest(key).await? else {
            return Ok(None);
        };
        let _permit = self.limits.read(caller.workspace()).await?;
        let sign_in_method = session.sign_in_method(&self.store().pool).await?;
        Ok(sign_in_method.map(|_| SignedIn {
            caller,
            workspaces: Vec::new(),
        }))
    }

    async fn signed_in_as(
        &self,
        person: &Person,
        wanted: Option<&str>,
    ) -> Result<Option<SignedIn>, ApiError> {
        let ids = self.snapshots.load().people.workspaces_of(person);
        let select = sqlx::query_as(
            "SELECT id, slug FROM resources WHERE id = ANY($1) ORDER BY (slug = $2 OR id::text = $2) IS TRUE DESC, slug LIMIT $3",
        );
        let select = select
            .bind(Vec::from_iter(ids.iter().map(|id| id.0)))
            .bind(wanted.filter(|name| !name.contains('\0')))
            .bind(MAX_LISTED_WORKSPACES);
        let found: Vec<(uuid::Uuid, String)> = select
            .fetch_all(&mut *self.sign_in.db(WorkspaceId::OPERATOR).await?)
            .await?;
        for (id, slug) in &found {
            if let MemberStatus::Member(user, role) = self.member(WorkspaceId(*id), person).await? {
                let caller = Caller::Workspace {
                    id: *id,
                    slug: slug.clone(),
                    actor: Actor::User(UserId(user.id)),
                    role,
                };
                let mut workspaces = Vec::from_iter(found.iter().map(|(_, slug)| slug.clone()));
                workspaces.sort();
                return Ok(Some(SignedIn { caller, workspaces }));
            }
        }
        Ok(None)
    }

    async fn start_session(
        &self,
        caller: &Caller,
        sign_in_method: SignInMethod,
        headers: &HeaderMap,
        next: &str,
    ) -> Result<Response, ApiError> {
        let _in_flight = self.limits.admit(caller.workspace())?;
        let _permit = self.limits.read(caller.workspace()).await?;
        let lifetime = match sign_in_method {
            SignInMethod::Key(_) => KEY_LIFETIME,
            SignInMethod::Person(_) => PERSON_LIFETIME,
        };
        let session = Session::start(
            &self.store().pool,
            SignInOrigin::Dashboard,
            &sign_in_method,
            lifetime,
        )
        .await?;
        // Behind a proxy, only the browser knows that it is on HTTPS. A provider's redirect does not say.
        let is_secure = match headers.get(ORIGIN) {
            Some(origin) => origin.as_bytes().starts_with(b"https:"),
            None => {
                matches!(sign_in_method, SignInMethod::Person(_))
                    && self.sign_in.dashboard_url.starts_with("https:")
            }
        };
        let mut response = redirect(next);
        cookie(is_secure || self.login_state.is_tls).set(
            &self.store().cipher,
            &mut response,
            &session,
            lifetime,
        )?;
        Ok(response)
    }

    pub(super) async fn sign_in_with_token(
        &self,
        headers: &HeaderMap,
        body: &mut Incoming,
    ) -> Result<Response, ApiError> {
        let body = read_request(body, 16 << 10, None).await?;
        let form = Query::parse(str::from_utf8(&body).ok());
        let token = form.trimmed("token").unwrap_or_default();
        let next = form.text("next").unwrap_or_default();
        let digest = Digest::of(token);
        let caller = if token.starts_with(KeyScope::Agent.prefix()) {
            self.caller_with_digest(digest).await?
        } else {
            self.caller_with_token(token.as_bytes()).await?
        };
        if let Some(caller) = caller {
            return self
                .start_session(&caller, SignInMethod::Key(digest), headers, next)
                .await;
        }
        if self.login_state.failures.take().is_err() {
            let message =
                "That key is wrong, and too many sign-ins have failed just now. Wait a moment.";
            return Ok(self
                .sign_in_form(StatusCode::TOO_MANY_REQUESTS, next, Some(message))
                .await);
        }
        let message =
            "That is neither the admin token nor a workspace key, nor a key that has a user.";
        Ok(self
            .sign_in_form(StatusCode::UNAUTHORIZED, next, Some(message))
            .await)
    }

    pub(super) async fn sign_in_with_link(
        &self,
        headers: &HeaderMap,
        query: &Query,
    ) -> Result<Response, ApiError> {
        let given = query.text("code").map(Digest::of);
        let consumed = self
            .login_state
            .link_code
            .lock()
            .take_if(|code| given == Some(*code));
        let next = format!("/dashboard?{}", query.with("code", None).encode());
        if consumed.is_none() {
            return Ok(self
                .sign_in_form(
                    StatusCode::UNAUTHORIZED,
                    &next,
                    Some("That link has been used."),
                )
                .await);
        }
        self.start_session(
            &Caller::Operator,
            SignInMethod::Key(self.token),
            headers,
            &next,
        )
        .await
    }

    pub(super) async fn go_to_provider(&self, query: &Query) -> Result<Response, ApiError> {
        let next = query.text("next").unwrap_or_default();
        let workspace = self.workspace_of_page(next).await;
        let started = async {
            let _in_flight = self.sign_in.admit(workspace)?;
            self.start_login(workspace, SignInOrigin::Dashboard, next.to_owned(), false)
                .await
        };
        self.or_sign_in_form(started.await, next).await
    }

    pub(super) async fn return_from_provider(
        &self,
        headers: &HeaderMap,
        query: &Query,
    ) -> Result<Response, ApiError> {
        let callback = query.text("callback").unwrap_or_default();
        let finished = match self
            .finish_login(SignInOrigin::Dashboard, headers, callback, query)
            .await
        {
            Ok(finished) => finished,
            Err(error) => return self.or_sign_in_form(Err(error), "/dashboard").await,
        };
        let mut response = match self.signed_in_as(&finished.person, None).await? {
            Some(SignedIn { caller, .. }) => {
                self.start_session(
                    &caller,
                    SignInMethod::Person(finished.person),
                    headers,
                    &finished.next,
                )
                .await?
            }
            None => {
                let message = format!(
                    "{} is not a member of any workspace that uses this login.",
                    finished.person.name()
                );
                self.sign_in_form(StatusCode::FORBIDDEN, &finished.next, Some(&message))
                    .await
            }
        };
        finished.flow_cookie.clear(&mut response)?;
        Ok(response)
    }

    async fn or_sign_in_form(
        &self,
        outcome: Result<Response, ApiError>,
        next: &str,
    ) -> Result<Response, ApiError> {
        match outcome {
            Ok(response) => Ok(response),
            Err(error) => Ok(self
                .sign_in_form(
                    error.status,
                    next,
                    Some(&format!("That did not work: {error}.")),
                )
                .await),
        }
    }

    /// If the database cannot be reached this fails, and the browser keeps its cookie, so that it can try again.
    pub(super) async fn sign_out(&self, headers: &HeaderMap) -> Result<Response, ApiError> {
        if let Some(session) = self.session(headers) {
            dashboard_sessions::end(
                &mut *self.sign_in.db(WorkspaceId::OPERATOR).await?,
                session.id,
            )
            .await?;
        }
        let mut response = redirect("/dashboard");
        cookie(false).clear(&mut response)?;
        Ok(response)
    }
}
