//! Sends a browser to a workspace's login provider, and takes it back as a person.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{SubsecRound, Utc};
use http::HeaderMap;
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::admin::browser::{Cookie, Flow, SignInOrigin};
use crate::admin::oauth::code_in;
use crate::admin::{Admin, Query};
use crate::config::{Login, WorkspaceId};
use crate::http::{ApiError, Response};
use crate::store::resources::{self, Resource};
use crate::upstream::oauth::openid::{Provider, Request};
use crate::users::{Person, Profile, rows};

const METADATA_LIFETIME: Duration = Duration::from_secs(300);
const MAX_CACHED_PROVIDERS: usize = 1_000;
pub const DASHBOARD_STATE_PREFIX: &str = "dashboard.";
pub const CANCELLED_PARAMETER: &str = "login_cancelled";

/// Providers' metadata by issuer, with the time at which it was read.
pub struct Providers(Cache<String, (Instant, Arc<Provider>)>);

impl Default for Providers {
    fn default() -> Self {
        Self(Cache::new(MAX_CACHED_PROVIDERS))
    }
}

#[derive(Serialize, Deserialize)]
struct LoginPurpose {
    login: Uuid,
    owner: Uuid,
    /// The page to come back to.
    next: String,
}

pub struct SignedIn {
    pub person: Person,
    pub next: String,
    /// It is to be cleared.
    pub flow_cookie: Cookie,
}

fn unusable(reason: String) -> ApiError {
    ApiError::new(
        http::StatusCode::BAD_GATEWAY,
        "LOGIN_FAILED",
        format!("the login provider cannot be used: {reason}"),
    )
}

/// Each login has its own, so that no provider can be sent a code that another has issued.
fn callback_path(owner: WorkspaceId) -> String {
    match owner {
        WorkspaceId::OPERATOR => "/oauth/login/callback".into(),
        WorkspaceId(id) => format!("/oauth/login/{id}/callback"),
    }
}

impl Admin {
    pub(in crate::admin) fn login_callback_url(&self, owner: WorkspaceId) -> String {
        format!("{}{}", self.public_url, callback_path(owner))
    }

    fn site_url(&self, sign_in_origin: SignInOrigin) -> &str {
        match sign_in_origin {
            SignInOrigin::Public => &self.public_url,
            SignInOrigin::Dashboard => &self.sign_in.dashboard_url,
        }
    }

    /// `workspace` is whose share of the database is used.
    async fn load_login(
        &self,
        workspace: WorkspaceId,
        id: Uuid,
    ) -> Result<(Resource, Login, Arc<Provider>), ApiError> {
        let row = resources::by_id(&mut *self.sign_in.db(workspace).await?, id).await?;
        let row = row.ok_or_else(|| ApiError::invalid("the login has been deleted meanwhile"))?;
        let mut login: Login = row.body()?;
        login.secrets = row.secrets(&self.store().cipher)?;

        let providers = &self.sign_in.providers.0;
        let issuer = login.issuer_id();
        providers.remove_if(issuer, |(read_at, _)| read_at.elapsed() > METADATA_LIFETIME);
        let discover = async {
            let provider = Provider::discover(&self.egress, &login).await?;
            Ok((Instant::now(), Arc::new(provider)))
        };
        let (_, provider) = providers
            .get_or_insert_async(issuer, discover)
            .await
            .map_err(unusable)?;
        Ok((row, login, provider))
    }

    /// With `is_switching`, the person wants to sign in as someone else.
    pub(in crate::admin) async fn start_login(
        &self,
        workspace: WorkspaceId,
        sign_in_origin: SignInOrigin,
        next: String,
        is_switching: bool,
    ) -> Result<Response, ApiError> {
        let id = self
            .snapshots
            .load()
            .people
            .login(workspace)
            .map(|login| login.id);
        let id = id.ok_or_else(|| ApiError::invalid("this workspace has no login"))?;
        let (row, login, provider) = self.load_login(workspace, id).await?;
        let state_prefix = match sign_in_origin {
            SignInOrigin::Public => "",
            SignInOrigin::Dashboard => DASHBOARD_STATE_PREFIX,
        };
        let flow = Flow::new(
            state_prefix,
            LoginPurpose {
                login: id,
                owner: row.owner().0,
                next,
            },
        );
        let request = Request {
            login: &login,
            redirect_uri: &self.login_callback_url(row.owner()),
            state: &flow.state,
            verifier: &flow.verifier,
        };
        let url = provider
            .authorization_url(request, is_switching)
            .ok_or_else(|| ApiError::internal("a provider has no authorization URL"))?;
        flow.start(
            &self.store().cipher,
            self.site_url(sign_in_origin),
            url.as_str(),
        )
    }

    /// If the provider says that the person has cancelled a client's sign-in, this is the page that leads back to the client.
    pub(super) fn cancelled_authorization(
        &self,
        headers: &HeaderMap,
        query: &Query,
    ) -> Option<String> {
        query
            .text("error")
            .filter(|error| *error == "access_denied")?;
        let cipher = &self.store().cipher;
        let flow =
            Flow::<LoginPurpose>::resume(cipher, &self.public_url, headers, query.text("state"));
        let next = flow.ok()?.purpose.next;
        let is_for_client = next.starts_with(&format!("{}/oauth/agents/", self.public_url));
        is_for_client.then(|| format!("{next}&{CANCELLED_PARAMETER}=true"))
    }

    /// A person who has lost a group loses its role in every workspace, whichever one they are signing in to.
    async fn update_known_users(
        &self,
        owner: WorkspaceId,
        person: &Person,
    ) -> Result<(), ApiError> {
        let db = &mut *self.sign_in.db(owner).await?;
        for workspace in rows::workspaces_of(&mut *db, person).await? {
            if self.snapshots.load().people.accepts(workspace, person) {
                rows::record_sign_in(db, workspace, person, false).await?;
            }
        }
        Ok(())
    }

    /// `query` is that of the provider's redirect, and `path` is where that arrived.
    pub(in crate::admin) async fn finish_login(
        &self,
        sign_in_origin: SignInOrigin,
        headers: &HeaderMap,
        path: &str,
        query: &Query,
    ) -> Result<SignedIn, ApiError> {
        let site_url = self.site_url(sign_in_origin);
        let flow = Flow::<LoginPurpose>::resume(
            &self.store().cipher,
            site_url,
            headers,
            query.text("state"),
        )?;
        let owner = WorkspaceId(flow.purpose.owner);
        if path != callback_path(owner) {
            return Err(ApiError::invalid(
                "the answer does not come from the provider that was asked",
            ));
        }
        let _in_flight = self.sign_in.admit(owner)?;
        let code = code_in(query)?;
        let (row, login, provider) = self.load_login(owner, flow.purpose.login).await?;
        let request = Request {
            login: &login,
            redirect_uri: &self.login_callback_url(row.owner()),
            state: &flow.state,
            verifier: &flow.verifier,
        };
        let claims = provider
            .claims(&self.egress, request, code, query.text("iss"))
            .await;
        let claims = claims
            .inspect_err(|reason| {
                tracing::warn!(reason, issuer = login.issuer_id(), "a sign-in failed")
            })
            .map_err(unusable)?;
        let person = Person {
            login: row.id,
            subject: claims.subject,
            profile: Profile {
                issuer: login.issuer_id().to_owned(),
                address: claims.address,
                groups: claims.groups,
            },
            // PostgreSQL keeps no nanoseconds, and this is compared with what it has stored.
            signed_in_at: Utc::now().trunc_subsecs(6),
        };
        self.update_known_users(owner, &person).await?;
        Ok(SignedIn {
            person,
            flow_cookie: Flow::<LoginPurpose>::cookie(site_url, &flow.state),
            next: flow.purpose.next,
        })
    }
}
