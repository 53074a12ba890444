//! The authorization endpoint: a person signs in, and lets one client use one agent in their name.

use http::StatusCode;
use http::request::Parts;
use hyper::body::Incoming;
use maud::{Markup, html};
use url::Url;

use super::clients::{Client, document_url};
use super::login::CANCELLED_PARAMETER;
use super::page;
use super::protocol::{Error, check_resource};
use super::visitor::{Identified, Requirement, Visitor, switch_button};
use crate::admin::browser::see_other;
use crate::admin::{Admin, Query};
use crate::config::is_loopback;
use crate::http::{ApiError, Response};
use crate::store::resources;
use crate::tool::Agent;
use crate::users::grants::NewGrant;

/// The length of a SHA-256 in base64.
const CHALLENGE_LEN: usize = 43;

/// A request whose client and redirect URI are known to belong together, so that errors may be sent there.
struct Authorization<'a> {
    client: Client,
    redirect_uri: Url,
    issuer: String,
    query: &'a Query,
}

impl Authorization<'_> {
    fn response_url(&self, parameters: &[(&str, &str)]) -> Url {
        let mut url = self.redirect_uri.clone();
        let state = self.query.text("state").map(|state| ("state", state));
        url.query_pairs_mut()
            .extend_pairs(parameters)
            .extend_pairs(state)
            .append_pair("iss", &self.issuer);
        url
    }

    fn redirect(&self, parameters: &[(&str, &str)]) -> Result<Response, ApiError> {
        see_other(self.response_url(parameters).as_str())
    }

    /// Where the redirect URI leads, as a person reads it.
    fn destination(&self) -> String {
        let url = &self.redirect_uri;
        if url.scheme().starts_with("http") {
            url.authority().to_owned()
        } else {
            format!("the app {}:", url.scheme())
        }
    }

    /// The person has not signed in, so they get a link to the client in place of a redirect.
    fn cancelled_page(&self) -> Response {
        let url = self.response_url(&[
            ("error", "access_denied"),
            ("error_description", "the person did not sign in"),
        ]);
        let content = html! {
            p { "The client has been given no access." }
            p { a href=(url.as_str()) { "Return to " (self.destination()) } }
        };
        page::render(StatusCode::OK, "The sign-in was cancelled", content)
    }

    fn refuse(&self, error: &Error) -> Result<Response, ApiError> {
        self.redirect(&[
            ("error", error.code),
            ("error_description", &error.description),
        ])
    }

    /// Returns the PKCE challenge.
    fn check(&self, mcp_url: &str) -> Result<&str, Error> {
        match self.query.text("response_type") {
            Some("code") => {}
            Some(_) => {
                return Err(Error::new(
                    "unsupported_response_type",
                    "response_type must be code",
                ));
            }
            None => return Err(Error::new("invalid_request", "response_type is required")),
        }
        check_resource(self.query, mcp_url)?;
        let is_base64 = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
        let challenge = self.query.text("code_challenge").unwrap_or_default();
        if self.query.text("code_challenge_method") != Some("S256")
            || challenge.len() != CHALLENGE_LEN
            || !challenge.bytes().all(is_base64)
        {
            return Err(Error::new(
                "invalid_request",
                "a code_challenge is required, with the code_challenge_method S256",
            ));
        }
        Ok(challenge)
    }

    /// What a person can know of who gets the code.
    fn describe_client(&self) -> Markup {
        let url = &self.redirect_uri;
        let is_local = is_loopback(url) || !url.scheme().starts_with("http");
        html! {
            @match document_url(&self.client.client_id) {
                Some(document) => p.muted { "This client is published by " strong { (document.authority()) } "." },
                None => p.muted { "The client has chosen this name itself. Judge it by where you are sent back to." },
            }
            @if is_local { p.note.warn { "It runs on your own computer, where any program can claim to be it. Allow it only if you have just started this sign-in." } }
        }
    }
}

impl Admin {
    pub(super) async fn authorize(
        &self,
        id: &str,
        request: &Parts,
        query: &Query,
        body: &mut Incoming,
    ) -> Result<Response, ApiError> {
        let agent = self.signing_in_agent(id).ok_or_else(|| {
            ApiError::not_found("there is no agent to sign in to at this address")
        })?;
        let _in_flight = self.sign_in.admit(agent.workspace)?;
        let request = self.page_request(request, body).await?;
        let client = self
            .find_client(&agent, query.text("client_id").unwrap_or_default())
            .await?;
        let Some(redirect_uri) = client.redirect_uri(query.text("redirect_uri")) else {
            return Err(ApiError::invalid(
                "the client has not registered this redirect_uri (invalid_request)",
            ));
        };
        let authorization = Authorization {
            client,
            redirect_uri,
            issuer: self.issuer_url(agent.id.0),
            query,
        };
        if query.text(CANCELLED_PARAMETER).is_some() {
            return Ok(authorization.cancelled_page());
        }

        let has_login = self
            .snapshots
            .load()
            .people
            .login(agent.workspace)
            .is_some();
        let requirement = if has_login {
            Requirement::Member
        } else {
            Requirement::KeyWithUser
        };
        let visitor = match self.identify(&agent, requirement, &request).await? {
            Identified::Visitor(visitor) => visitor,
            Identified::NotYet(response) => return Ok(response),
        };
        // Anyone can register a redirect URI, so not even an error is sent there before the person has signed in.
        let code_challenge = match authorization.check(&self.mcp_url(agent.id.0)) {
            Ok(challenge) => challenge,
            Err(error) => return authorization.refuse(&error),
        };
        let Some(form) = &request.form else {
            return self.consent_page(&agent, &authorization, &visitor).await;
        };
        self.check_form_token(&visitor, form)?;
        if request.action() != Some("allow") {
            return authorization
                .refuse(&Error::new("access_denied", "the person did not allow it"));
        }

        let client = &authorization.client;
        let grant = NewGrant {
            workspace: agent.workspace,
            agent: agent.id,
            user: visitor.user,
            key: visitor.key,
            client_id: &client.client_id,
            client_name: &client.name,
            redirect_uri: authorization.redirect_uri.as_str(),
            code_challenge,
        };
        let db = &mut *self.sign_in.db(agent.workspace).await?;
        client.mark_used(&mut *db, agent.id).await?;
        match grant.store(db).await? {
            Some(code) => authorization.redirect(&[("code", &code)]),
            None => authorization.refuse(&Error::new(
                "access_denied",
                "the person's access has ended",
            )),
        }
    }

    async fn consent_page(
        &self,
        agent: &Agent,
        authorization: &Authorization<'_>,
        visitor: &Visitor,
    ) -> Result<Response, ApiError> {
        let db = &mut *self.sign_in.db(agent.workspace).await?;
        let slug = |row: Option<resources::Resource>| row.map(|row| row.slug).unwrap_or_default();
        let agent_name = slug(resources::by_id(&mut *db, agent.id.0).await?);
        let workspace_name = slug(resources::by_id(db, agent.workspace.0).await?);
        let destination = authorization.destination();
        let facts = [
            ("Client", authorization.client.name.as_str()),
            ("Returns to", &destination),
            ("Agent", &agent_name),
            ("Workspace", &workspace_name),
            ("You", &visitor.name),
        ];
        let content = html! {
            p { "It can then call all of this agent's tools in your name, with the accounts that you connect, for up to 30 days." }
            (page::facts(&facts))
            (authorization.describe_client())
            form.actions method="post" {
                (self.form_token(visitor))
                button.primary name="action" value="allow" { "Allow" }
                button name="action" value="deny" { "Deny" }
                (switch_button())
            }
        };
        Ok(page::render(
            StatusCode::OK,
            "Let this client act as you?",
            content,
        ))
    }
}
