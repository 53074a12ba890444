//! The redirect URIs, and the checks that keep one issuer's code from being sent to another (mix-up, RFC 9700 section 4.4).
//!
//! An issuer is told from others by the `iss` that it sends, or by a redirect URI that no other has. That URI is not below
//! the shared one, because some issuers accept any path below the one that is registered.

use url::{Position, Url};

use super::{Registration, TokenStore};

/// The name, in a redirect URI, of the host that codes are sent to.
pub(super) fn issuer_name(token_url: &Url) -> String {
    let is_kept = |letter: char| letter.is_ascii_alphanumeric() || matches!(letter, '.' | '-');
    token_url[Position::BeforeHost..Position::AfterPort].replace(|letter| !is_kept(letter), "_")
}

impl Registration {
    /// `None` if it uses the shared redirect URI.
    pub(super) fn issuer_name(&self) -> Option<String> {
        self.config
            .own_redirect_uri
            .then(|| issuer_name(&self.token_url))
    }

    /// `arrived_for` is the issuer's name in the URI at which an authorization response has arrived.
    pub fn check_sender(
        &self,
        arrived_for: Option<&str>,
        iss: Option<&str>,
    ) -> Result<(), &'static str> {
        if arrived_for != self.issuer_name().as_deref() {
            return Err(
                "the answer has come to the redirect URI of another authorization server than the one that was asked",
            );
        }
        match (&self.issuer, iss) {
            (Some(issuer), _) if !issuer.sent(iss) => {
                Err("the answer does not name the authorization server that was asked")
            }
            (None, Some(iss)) if arrived_for.is_none() && !self.has_endpoint_at(iss) => Err(
                "the answer names an authorization server on another host than the one that was asked; if that is right, an admin must set `auth.own_redirect_uri`",
            ),
            _ => Ok(()),
        }
    }

    fn has_endpoint_at(&self, issuer: &str) -> bool {
        let mut endpoints = self.authorization_url.iter().chain([&self.token_url]);
        Url::parse(issuer).is_ok_and(|issuer| endpoints.any(|url| url.origin() == issuer.origin()))
    }
}

impl TokenStore {
    /// What the client's URLs start with. `None` stands for the shared ones.
    pub(super) fn client_base_url(&self, issuer_name: Option<&str>) -> String {
        match issuer_name {
            Some(name) => format!("{}/oauth/issuers/{name}", self.public_url),
            None => format!("{}/oauth", self.public_url),
        }
    }

    pub(super) fn redirect_uri_for(&self, issuer_name: Option<&str>) -> String {
        format!("{}/callback", self.client_base_url(issuer_name))
    }

    pub(super) fn redirect_uri(&self, registration: &Registration) -> String {
        self.redirect_uri_for(registration.issuer_name().as_deref())
    }
}
