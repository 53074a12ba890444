//! The pages behind connect links. Each says whose account is connected to what, before the browser goes to the vendor.
//!
//! Whoever is sent another user's link must not be able to put their account under that user's name. So a member, or the
//! holder of a user's key, first shows who they are. An application's user is confirmed by the application.

use std::collections::BTreeSet;
use std::sync::Arc;

use base64::prelude::*;
use chrono::TimeDelta;
use http::request::Parts;
use http::{HeaderMap, StatusCode};
use hyper::body::Incoming;
use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use sqlx::Connection;
use url::Url;
use uuid::Uuid;

use super::page;
use super::visitor::{Identified, PageRequest, Requirement, Visitor, switch_button};
use crate::admin::accounts::AccountSetup;
use crate::admin::browser::{Cookie, Flow, see_other};
use crate::admin::oauth::AuthorizationResponse;
use crate::admin::{Admin, Query};
use crate::config::{self, AgentId, Digest, Reader, Secret, WorkspaceId};
use crate::http::{ApiError, Response};
use crate::providers::AuthScheme;
use crate::store::audit::Actor;
use crate::store::resources::{self, Resource};
use crate::store::{BEGIN_WRITE, Cipher};
use crate::tool::Agent;
use crate::upstream::Placement;
use crate::upstream::oauth::{Grant, Holder, Link, LinkStage, Registration, UserLink};
use crate::users::accounts::AccountKey;
use crate::users::rows::{self, UserRow};

const BROWSER_ID_LIFETIME: TimeDelta = TimeDelta::hours(1);
const OUTCOME_PURPOSE: Uuid = Uuid::from_u128(u128::from_be_bytes(*b"connect outcome "));

#[derive(Serialize, Deserialize)]
enum ConnectPurpose {
    /// The end of the link's URL.
    Shared(String),
    User {
        link: UserLink,
        settings: [u8; 32],
    },
}

/// What a user's link refers to.
struct UserTarget {
    agent: Arc<Agent>,
    source: Resource,
    user: UserRow,
    setup: AccountSetup,
    /// Only for an application's user.
    return_url: Option<Url>,
}

fn dead_link() -> ApiError {
    ApiError::invalid("this link is unknown, used or expired; ask for a new one")
}

/// How a link has ended. Its page has an address of its own, so reloading repeats nothing, and the address bar has no link.
#[derive(Serialize, Deserialize)]
enum Outcome {
    Connected { source: String },
    OpenedElsewhere,
}

pub(super) fn outcome_page(cipher: &Cipher, sealed: &str) -> Result<Response, ApiError> {
    let sealed = BASE64_URL_SAFE_NO_PAD
        .decode(sealed)
        .map_err(|_| dead_link())?;
    match cipher
        .open(OUTCOME_PURPOSE, &sealed)
        .map_err(|_| dead_link())?
    {
        Outcome::Connected { source } => Ok(page::render(
            StatusCode::OK,
            &format!("Connected: {source}"),
            html! { p { "You can close this tab." } },
        )),
        Outcome::OpenedElsewhere => Err(ApiError::forbidden(
            "this link was opened in another browser; to connect your own account, call the tool yourself",
        )),
    }
}

fn someone_elses_link(visitor: &Visitor) -> Response {
    let content = html! {
        p role="alert" { "You are signed in as " strong { (visitor.name) } ", and this link was made for another user. To connect your own account, call the tool yourself." }
        form method="post" { (switch_button()) }
    };
    page::render(StatusCode::FORBIDDEN, "This link is not yours", content)
}

impl Admin {
    pub(super) async fn connect_page(
        &self,
        end: &str,
        request: &Parts,
        body: &mut Incoming,
    ) -> Result<Response, ApiError> {
        match self
            .registries
            .token_store
            .read_link(end)
            .ok_or_else(dead_link)?
        {
            Link::Shared => {
                let _in_flight = self.limits.admit(WorkspaceId::ANONYMOUS)?;
                self.shared_account_page(end, &self.page_request(request, body).await?)
                    .await
            }
            Link::User(link) => {
                let agent = self.agent_of_link(&link)?;
                let _in_flight = self.sign_in.admit(agent.workspace)?;
                self.user_account_page(link, agent, &self.page_request(request, body).await?)
                    .await
            }
        }
    }

    async fn workspace_name(&self, workspace: WorkspaceId) -> Result<String, ApiError> {
        let row = resources::by_id(&mut *self.sign_in.db(workspace).await?, workspace.0).await?;
        Ok(row.map_or_else(
            || "All that enable this data API".to_owned(),
            |row| row.slug,
        ))
    }

    fn go_to_vendor(
        &self,
        registration: &Registration,
        wanted_scopes: &[String],
        purpose: ConnectPurpose,
    ) -> Result<Response, ApiError> {
        let flow = Flow::new("", purpose);
        let url = self.registries.token_store.authorization_url(
            registration,
            &flow.state,
            &flow.verifier,
            wanted_scopes,
        );
        flow.start(
            &self.store().cipher,
            &self.public_url,
            url.ok_or_else(dead_link)?.as_str(),
        )
    }

    async fn shared_account_page(
        &self,
        end: &str,
        request: &PageRequest<'_>,
    ) -> Result<Response, ApiError> {
        let pending = self
            .registries
            .token_store
            .find_shared_link(end)
            .await?
            .ok_or_else(dead_link)?;
        let (source, registration) = self.target_of(&pending).await?;
        if request.form.is_some() {
            return self.go_to_vendor(
                &registration,
                &pending.wanted_scopes,
                ConnectPurpose::Shared(end.to_owned()),
            );
        }
        let workspace = self.workspace_name(source.owner()).await?;
        let vendor = registration
            .authorization_url
            .as_ref()
            .map_or("", Url::authority);
        let facts = [
            ("Workspace", &*workspace),
            ("Source", &source.slug),
            ("User", "Shared: not one person's"),
            ("Signs in at", vendor),
        ];
        let content = html! {
            (page::facts(&facts))
            p.note.warn { "The workspace will act with the account that you sign in with, for all of its users. Go on only if you trust it with that account." }
            form method="post" { button.primary name="action" value="connect" { "Continue" } }
        };
        Ok(page::render(
            StatusCode::OK,
            "Connect a shared account",
            content,
        ))
    }

    fn agent_of_link(&self, link: &UserLink) -> Result<Arc<Agent>, ApiError> {
        self.snapshots
            .load()
            .agents
            .get(&AgentId(link.agent))
            .cloned()
            .ok_or_else(dead_link)
    }

    async fn user_target(
        &self,
        link: &UserLink,
        agent: Arc<Agent>,
    ) -> Result<UserTarget, ApiError> {
        let mut db = self.sign_in.db(agent.workspace).await?;
        let source = resources::by_id(&mut *db, link.source)
            .await?
            .ok_or_else(dead_link)?;
        let config: config::Agent = resources::by_id(&mut *db, link.agent)
            .await?
            .ok_or_else(dead_link)?
            .body()?;
        let user = rows::by_id(&mut *db, agent.workspace, link.user).await?;
        let user = user
            .filter(|user| user.removed_at.is_none())
            .ok_or_else(dead_link)?;
        drop(db);
        let return_url = config
            .connect_return_url
            .filter(|_| user.profile.is_none())
            .map(|url| url.url);
        Ok(UserTarget {
            setup: self.account_setup(&source).await?,
            agent,
            source,
            user,
            return_url,
        })
    }

    async fn user_account_page(
        &self,
        link: UserLink,
        agent: Arc<Agent>,
        request: &PageRequest<'_>,
    ) -> Result<Response, ApiError> {
        let target = self.user_target(&link, agent).await?;
        let mut visitor = None;
        if let Some(return_url) = &target.return_url {
            let browser = self
                .browser_cookie()
                .read(&self.store().cipher, request.headers);
            match link.stage {
                LinkStage::ConfirmedFor(confirmed) if browser == Some(confirmed) => {}
                LinkStage::ConfirmedFor(_) => return self.go_to_outcome(&Outcome::OpenedElsewhere),
                _ => return self.go_to_application(return_url, link, browser),
            }
        } else {
            let requirement = self.requirement_for(&target).await?;
            match self.identify(&target.agent, requirement, request).await? {
                Identified::NotYet(response) => return Ok(response),
                Identified::Visitor(other) if other.user != link.user => {
                    return Ok(someone_elses_link(&other));
                }
                Identified::Visitor(own) => visitor = Some(own),
            }
        }
        let Some(form) = &request.form else {
            return self
                .user_account_form(&target, visitor.as_ref(), None)
                .await;
        };
        if let Some(visitor) = &visitor {
            self.check_form_token(visitor, form)?;
        }
        let settings = target.setup.settings;
        if let AuthScheme::OAuth(registration) = &target.setup.scheme {
            let account = Holder::Account(link.user.paired_with(link.source));
            let wanted_scopes = self
                .registries
                .token_store
                .wanted_scopes(account, settings)
                .await?;
            return self.go_to_vendor(
                registration,
                &wanted_scopes,
                ConnectPurpose::User {
                    link,
                    settings: settings.0,
                },
            );
        }
        match Reader::read::<Secret>(&pasted_secret(form, &target.setup.scheme).into(), "") {
            (Some(secret), _) => self.store_account(&target, &Grant::of_key(secret)).await,
            (None, _) => {
                self.user_account_form(&target, visitor.as_ref(), Some("Paste one line of text."))
                    .await
            }
        }
    }

    fn browser_cookie(&self) -> Cookie {
        Cookie::of_site("toolgate_browser", &self.public_url)
    }

    fn go_to_application(
        &self,
        return_url: &Url,
        mut link: UserLink,
        browser: Option<Uuid>,
    ) -> Result<Response, ApiError> {
        let cipher = &self.store().cipher;
        let browser = browser.unwrap_or_else(Uuid::new_v4);
        link.stage = LinkStage::OpenedIn(browser);
        let mut url = return_url.clone();
        url.query_pairs_mut()
            .append_pair("connect_code", &link.seal(cipher));
        let mut response = see_other(url.as_str())?;
        self.browser_cookie()
            .set(cipher, &mut response, &browser, BROWSER_ID_LIFETIME)?;
        Ok(response)
    }

    fn go_to_outcome(&self, outcome: &Outcome) -> Result<Response, ApiError> {
        let sealed =
            BASE64_URL_SAFE_NO_PAD.encode(self.store().cipher.seal(OUTCOME_PURPOSE, outcome));
        see_other(&format!("{}/oauth/outcome/{sealed}", self.public_url))
    }

    /// For a user whom no application confirms.
    async fn requirement_for(&self, target: &UserTarget) -> Result<Requirement, ApiError> {
        if target.user.profile.is_some() {
            return Ok(Requirement::Member);
        }
        let has_key = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM keys WHERE user_id = $1 AND agent_id = $2)",
        );
        let has_key = has_key.bind(target.user.id).bind(target.agent.id.0);
        if has_key
            .fetch_one(&mut *self.sign_in.db(target.agent.workspace).await?)
            .await?
        {
            return Ok(Requirement::KeyWithUser);
        }
        Err(ApiError::conflict(
            "the application has to confirm who you are, and its agent has no `connect_return_url` for that; tell its admin",
        ))
    }

    async fn user_account_form(
        &self,
        target: &UserTarget,
        visitor: Option<&Visitor>,
        error: Option<&str>,
    ) -> Result<Response, ApiError> {
        let workspace = self.workspace_name(target.agent.workspace).await?;
        let hosts = Vec::from_iter(BTreeSet::from_iter(target.setup.hosts.clone())).join(", ");
        let facts = [
            ("Workspace", &*workspace),
            ("Source", &target.source.slug),
            ("User", &target.user.name),
            ("Used at", &hosts),
        ];
        let is_oauth = matches!(target.setup.scheme, AuthScheme::OAuth(_));
        let content = html! {
            p { "This workspace's agents will act with your account, in your own calls only." }
            (page::facts(&facts))
            @if is_oauth { p.note.warn { "If someone else is signed in there in this browser, sign them out first. That site may connect its current account without asking." } }
            form.stack method="post" {
                @if let Some(visitor) = visitor { (self.form_token(visitor)) }
                @if let AuthScheme::Secret(placement) = &target.setup.scheme { (secret_field(placement, error)) }
                button.primary name="action" value="connect" { @if is_oauth { "Continue" } @else { "Connect" } }
            }
        };
        let status = if error.is_some() {
            StatusCode::BAD_REQUEST
        } else {
            StatusCode::OK
        };
        Ok(page::render(status, "Connect your account", content))
    }

    async fn store_account(
        &self,
        target: &UserTarget,
        grant: &Grant,
    ) -> Result<Response, ApiError> {
        let workspace = target.agent.workspace;
        let key = AccountKey {
            workspace,
            source: target.source.id,
            user: config::UserId(target.user.id),
        };
        let account = self.new_account(key, target.setup.settings, grant);
        let mut db = self.sign_in.db(workspace).await?;
        let mut transaction = db.begin_with(BEGIN_WRITE).await?;
        let source = account
            .store(&mut transaction, Actor::User(key.user))
            .await?;
        transaction.commit().await?;
        drop(db);
        self.users.catch_up().await?;
        self.go_to_outcome(&Outcome::Connected { source })
    }

    /// Where a vendor's authorization server sends the browser.
    pub(super) async fn connect_callback(
        &self,
        headers: &HeaderMap,
        query: &Query,
        arrived_for: Option<&str>,
    ) -> Result<Response, ApiError> {
        let answer = AuthorizationResponse { query, arrived_for };
        let flow = Flow::resume(
            &self.store().cipher,
            &self.public_url,
            headers,
            query.text("state"),
        )?;
        let mut response = match &flow.purpose {
            ConnectPurpose::Shared(end) => {
                let _in_flight = self.limits.admit(WorkspaceId::ANONYMOUS)?;
                let pending = self
                    .registries
                    .token_store
                    .consume_shared_link(end)
                    .await?
                    .ok_or_else(dead_link)?;
                let source = self
                    .connect_shared(pending, &answer, &flow.verifier)
                    .await?;
                self.go_to_outcome(&Outcome::Connected { source })?
            }
            ConnectPurpose::User { link, settings } => {
                let agent = self.agent_of_link(link)?;
                let _in_flight = self.sign_in.admit(agent.workspace)?;
                let target = self.user_target(link, agent).await?;
                let registration = match &target.setup.scheme {
                    AuthScheme::OAuth(registration)
                        if target.setup.settings == Digest(*settings) =>
                    {
                        registration
                    }
                    _ => {
                        return Err(ApiError::invalid(
                            "the source's settings have changed meanwhile; open the link again",
                        ));
                    }
                };
                let grant = self
                    .exchange_code(&answer, &flow.verifier, registration)
                    .await?;
                self.store_account(&target, &grant).await?
            }
        };
        Flow::<ConnectPurpose>::cookie(&self.public_url, &flow.state).clear(&mut response)?;
        Ok(response)
    }
}

/// People copy a bearer token along with its header's scheme.
fn pasted_secret<'a>(form: &'a Query, scheme: &AuthScheme) -> &'a str {
    let text = form.trimmed("secret").unwrap_or_default();
    match (scheme, text.split_once(' ')) {
        (AuthScheme::Secret(Placement::Bearer), Some((word, token)))
            if word.eq_ignore_ascii_case("bearer") =>
        {
            token
        }
        _ => text,
    }
}

fn secret_field(placement: &Placement, error: Option<&str>) -> Markup {
    let label = match placement {
        Placement::Basic { username: None } => {
            "Your user name and password for it, as name:password"
        }
        _ => "Your key for it",
    };
    html! {
        label.field {
            span { (label) }
            input type="password" name="secret" required autofocus autocomplete="new-password" aria-invalid=[error.map(|_| "true")];
            small { "It is stored encrypted, and no model or client sees it." }
        }
        @if let Some(error) = error { p.mistake role="alert" { (error) } }
    }
}
