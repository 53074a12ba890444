//! Who is at the browser that opens a consent page or a connect link, and how they show it.

use chrono::TimeDelta;
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode};
use hyper::body::Incoming;
use maud::{Markup, html};
use uuid::Uuid;

use super::login::DASHBOARD_STATE_PREFIX;
use super::{page, protocol};
use crate::admin::browser::{
    Cookie, Session, SignInMethod, SignInOrigin, is_same_origin, see_other,
};
use crate::admin::{Admin, Query};
use crate::config::{Digest, Role, UserId, WorkspaceId};
use crate::http::{ApiError, Response};
use crate::store::{dashboard_sessions, keys, resources};
use crate::tool::Agent;
use crate::users::Person;
use crate::users::rows::{self, UserRow};

/// The provider's own session makes signing in again a matter of two redirects.
const SESSION_LIFETIME: TimeDelta = TimeDelta::hours(1);

/// What a page accepts as proof.
#[derive(Clone, Copy, PartialEq)]
pub enum Requirement {
    /// A sign-in at the workspace's provider.
    Member,
    /// A key of the agent that has a user.
    KeyWithUser,
}

pub struct Visitor {
    pub user: UserId,
    pub name: String,
    pub key: Option<Digest>,
    session: Uuid,
}

/// What a person is to a workspace.
pub enum MemberStatus {
    Member(UserRow, Role),
    Outsider,
    /// An admin has removed them since this sign-in, which therefore no longer counts.
    RemovedSince,
}

pub enum Identified {
    Visitor(Visitor),
    /// The browser gets this first.
    NotYet(Response),
}

/// A request for one of the pages. Their forms post to their own URL.
pub struct PageRequest<'a> {
    pub headers: &'a HeaderMap,
    /// `None` for a GET.
    pub form: Option<Query>,
    url: String,
}

impl PageRequest<'_> {
    /// The value of the button that was pressed.
    pub fn action(&self) -> Option<&str> {
        self.form.as_ref()?.text("action")
    }
}

pub fn switch_button() -> Markup {
    html! { button name="action" value="switch" formnovalidate { "Sign in as someone else" } }
}

fn key_form(agent: &str, error: Option<&str>) -> Response {
    let form = html! {
        form.stack method="post" {
            label.field {
                span { "Your key" }
                input type="password" name="key" required autofocus aria-invalid=[error.map(|_| "true")];
                small { "A key of the agent " strong { (agent) } " that was made for you, with " code { "toolgate key add --user" } "." }
            }
            @if let Some(error) = error { p.mistake role="alert" { (error) } }
            button.primary name="action" value="sign-in" { "Sign in" }
        }
    };
    page::render(
        if error.is_some() {
            StatusCode::UNAUTHORIZED
        } else {
            StatusCode::OK
        },
        "Sign in",
        form,
    )
}

fn not_a_member(workspace: WorkspaceId, person: &Person) -> Response {
    tracing::info!(
        workspace = %workspace.0,
        person = person.name(),
        has_verified_address = person.profile.address.is_some(),
        groups = person.profile.groups.len(),
        "refused someone who is not a member"
    );
    let content = html! {
        p role="alert" { "You are signed in as " strong { (person.name()) } ", who is not a member of this workspace. Ask its admin to add you." }
        @if person.profile.address.is_none() { p.muted { "Your provider did not vouch for an address, so only your groups count." } }
        form method="post" { (switch_button()) }
    };
    page::render(StatusCode::FORBIDDEN, "You have no access", content)
}

impl Admin {
    pub(super) async fn page_request<'a>(
        &self,
        request: &'a Parts,
        body: &mut Incoming,
    ) -> Result<PageRequest<'a>, ApiError> {
        let form = match request.method {
            Method::GET | Method::HEAD => None,
            Method::POST if is_same_origin(&request.headers) == Some(false) => {
                return Err(ApiError::forbidden("this form was sent from another site"));
            }
            Method::POST => Some(protocol::read_form(body).await?),
            _ => return Err(ApiError::method_not_allowed("GET, POST")),
        };
        let target = request
            .uri
            .path_and_query()
            .map_or("", |target| target.as_str());
        Ok(PageRequest {
            headers: &request.headers,
            form,
            url: format!("{}{target}", self.public_url),
        })
    }

    fn visitor_cookie(&self) -> Cookie {
        Cookie::of_site("toolgate_person", &self.public_url)
    }

    /// A hidden field that only a page which was shown to this sign-in has.
    pub(super) fn form_token(&self, visitor: &Visitor) -> Markup {
        let token = self
            .store()
            .cipher
            .derive(&format!("form of {}", visitor.session));
        html! { input type="hidden" name="form_token" value=(token); }
    }

    pub(super) fn check_form_token(&self, visitor: &Visitor, form: &Query) -> Result<(), ApiError> {
        let token = form.text("form_token").unwrap_or_default();
        if self
            .store()
            .cipher
            .derives(&format!("form of {}", visitor.session), token)
        {
            return Ok(());
        }
        Err(ApiError::forbidden(
            "this page was shown to another sign-in; go back, and reload it",
        ))
    }

    pub(super) async fn identify(
        &self,
        agent: &Agent,
        requirement: Requirement,
        request: &PageRequest<'_>,
    ) -> Result<Identified, ApiError> {
        if requirement == Requirement::KeyWithUser
            && let Some(key) = request.form.as_ref().and_then(|form| form.trimmed("key"))
        {
            return Ok(Identified::NotYet(
                self.sign_in_with_key(agent, key, request).await?,
            ));
        }
        let is_switching = request.action() == Some("switch");
        let session: Option<Session> = self
            .visitor_cookie()
            .read(&self.store().cipher, request.headers);
        if let Some(session) = session {
            if is_switching {
                dashboard_sessions::end(&mut *self.sign_in.db(agent.workspace).await?, session.id)
                    .await?;
            } else if let Some(identified) =
                self.identify_session(agent, requirement, &session).await?
            {
                return Ok(identified);
            }
        }
        Ok(Identified::NotYet(match requirement {
            Requirement::Member => {
                self.start_login(
                    agent.workspace,
                    SignInOrigin::Public,
                    request.url.clone(),
                    is_switching,
                )
                .await?
            }
            Requirement::KeyWithUser => key_form(&self.agent_name(agent).await?, None),
        }))
    }

    /// `None` if the sign-in has ended, or is of no use here.
    async fn identify_session(
        &self,
        agent: &Agent,
        requirement: Requirement,
        session: &Session,
    ) -> Result<Option<Identified>, ApiError> {
        let workspace = agent.workspace;
        let sign_in_method = session
            .sign_in_method(&mut *self.sign_in.db(workspace).await?)
            .await?;
        let user = match (requirement, sign_in_method) {
            (Requirement::Member, Some(SignInMethod::Person(person)))
                if self.snapshots.load().people.accepts(workspace, &person) =>
            {
                match self.member(workspace, &person).await? {
                    MemberStatus::Member(user, _) => Some(user),
                    MemberStatus::Outsider => {
                        return Ok(Some(Identified::NotYet(not_a_member(workspace, &person))));
                    }
                    MemberStatus::RemovedSince => None,
                }
            }
            (Requirement::KeyWithUser, Some(SignInMethod::Key(key)))
                if agent.key(key).is_some() =>
            {
                let db = &mut *self.sign_in.db(workspace).await?;
                match keys::holder_of(&mut *db, key)
                    .await?
                    .and_then(|holder| holder.user_id)
                {
                    Some(user) => rows::by_id(db, workspace, UserId(user)).await?,
                    None => None,
                }
            }
            _ => None,
        };
        let visitor = user.map(|user| Visitor {
            user: UserId(user.id),
            name: user.name,
            key: session.key(),
            session: session.id,
        });
        Ok(visitor.map(Identified::Visitor))
    }

    /// Stores what the provider has said of `person`, and judges by the latest that it has said in any browser.
    pub(in crate::admin) async fn member(
        &self,
        workspace: WorkspaceId,
        person: &Person,
    ) -> Result<MemberStatus, ApiError> {
        let role_of = |profile: &_| self.snapshots.load().people.role_of(workspace, profile);
        let is_listed = role_of(&person.profile).is_some();
        let stored = rows::record_sign_in(
            &mut *self.sign_in.db(workspace).await?,
            workspace,
            person,
            is_listed,
        )
        .await?;
        let role = stored
            .as_ref()
            .and_then(|user| role_of(user.profile.as_ref()?));
        Ok(match (stored, role) {
            (Some(user), Some(role)) => MemberStatus::Member(user, role),
            (None, _) if is_listed => MemberStatus::RemovedSince,
            _ => MemberStatus::Outsider,
        })
    }

    async fn agent_name(&self, agent: &Agent) -> Result<String, ApiError> {
        let row =
            resources::by_id(&mut *self.sign_in.db(agent.workspace).await?, agent.id.0).await?;
        Ok(row.map(|row| row.slug).unwrap_or_default())
    }

    async fn sign_in_with_key(
        &self,
        agent: &Agent,
        key: &str,
        request: &PageRequest<'_>,
    ) -> Result<Response, ApiError> {
        let digest = Digest::of(key);
        if !agent.key(digest).is_some_and(|key| key.has_user) {
            let error = "That is not a key of this agent that has a user.";
            return Ok(key_form(&self.agent_name(agent).await?, Some(error)));
        }
        self.start_visit(agent.workspace, &SignInMethod::Key(digest), &request.url)
            .await
    }

    async fn start_visit(
        &self,
        workspace: WorkspaceId,
        sign_in_method: &SignInMethod,
        next: &str,
    ) -> Result<Response, ApiError> {
        let session = Session::start(
            &mut *self.sign_in.db(workspace).await?,
            SignInOrigin::Public,
            sign_in_method,
            SESSION_LIFETIME,
        )
        .await?;
        let mut response = see_other(next)?;
        self.visitor_cookie().set(
            &self.store().cipher,
            &mut response,
            &session,
            SESSION_LIFETIME,
        )?;
        Ok(response)
    }

    /// Where a provider sends the browser. One that came from the dashboard is sent on there, with the provider's answer.
    pub(super) async fn login_callback(
        &self,
        request: &Parts,
        query: &Query,
    ) -> Result<Response, ApiError> {
        let path = request.uri.path();
        if query
            .text("state")
            .is_some_and(|state| state.starts_with(DASHBOARD_STATE_PREFIX))
        {
            let query = query.with("callback", Some(path)).encode();
            return see_other(&format!(
                "{}/sign-in/finish?{query}",
                self.sign_in.dashboard_url
            ));
        }
        if let Some(url) = self.cancelled_authorization(&request.headers, query) {
            return see_other(&url);
        }
        let signed_in = self
            .finish_login(SignInOrigin::Public, &request.headers, path, query)
            .await?;
        let mut response = self
            .start_visit(
                WorkspaceId::OPERATOR,
                &SignInMethod::Person(signed_in.person),
                &signed_in.next,
            )
            .await?;
        signed_in.flow_cookie.clear(&mut response)?;
        Ok(response)
    }
}
