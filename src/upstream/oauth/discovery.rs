//! Works out an MCP server's OAuth settings: its issuer, the endpoints, the scopes and a client.
//!
//! The server chooses every address that is used here, so each request goes through the address policy.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;

use super::metadata::{challenge_param, lists, secure_url};
use super::{Registration, TokenStore};
use crate::config::{ClientAuth, Flow, HttpUrl, OAuth, Secret};
use crate::json::truncate;

const MAX_SCOPES: usize = 200;
const OFFLINE_ACCESS: &str = "offline_access";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Issuer {
    pub id: String,
    /// Its metadata promises an `iss` parameter in every authorization response (RFC 9207).
    pub names_itself: bool,
}

impl Issuer {
    /// Whether an authorization response with this `iss` comes from this issuer. The check keeps one issuer's code from
    /// being sent to another.
    pub fn sent(&self, iss: Option<&str>) -> bool {
        match iss {
            Some(iss) => iss == self.id,
            None => !self.names_itself,
        }
    }
}

/// The result of discovery, which is stored with the MCP server.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Discovered {
    pub issuer: Issuer,
    resource: String,
    scopes: Vec<String>,
    token_url: HttpUrl,
    authorization_url: Option<HttpUrl>,
    client_id: String,
    client_auth: Option<ClientAuth>,
    /// The redirect URI at the time of discovery. A client that toolgate registered is valid only for that URI.
    redirect_uri: String,
}

impl Discovered {
    pub fn registration(&self, config: &OAuth, secret: Option<&Secret>) -> Registration {
        let mut config = config.clone();
        config.client_id = Some(self.client_id.clone());
        config.client_auth = config.client_auth.or(self.client_auth);
        config.scopes.clone_from(&self.scopes);
        // Without this, an OpenID provider ignores the scope and gives no refresh token.
        if self.scopes.iter().any(|scope| scope == OFFLINE_ACCESS) {
            config
                .params
                .entry("prompt".into())
                .or_insert("consent".into());
        }
        let authorization_url = self.authorization_url.as_ref().map(|url| url.url.clone());
        let hosts = std::slice::from_ref(&self.resource);
        let registration = Registration::new(
            &config,
            secret,
            self.token_url.url.clone(),
            authorization_url,
            hosts,
        );
        let resource = if config.params.contains_key("resource") {
            None
        } else {
            Some(self.resource.clone())
        };
        Registration {
            resource,
            issuer: Some(self.issuer.clone()),
            ..registration
        }
    }
}

impl TokenStore {
    /// `challenge` is the `WWW-Authenticate` of the server's 401. The client of `previous` is kept while the issuer
    /// stays the same. If a new client is registered, its secret is put in `secret`.
    pub async fn discover(
        &self,
        server: &Url,
        challenge: &str,
        config: &OAuth,
        previous: Option<&Discovered>,
        secret: &mut Option<Secret>,
    ) -> Result<Discovered, String> {
        let resource = self.resource_metadata(server, challenge).await?;
        // Servers of 2025-03-26 publish no resource metadata, and are their own issuer.
        let own_origin = server.origin().ascii_serialization();
        let issuer = resource["authorization_servers"][0]
            .as_str()
            .unwrap_or(&own_origin);
        let issuer_url = secure_url(issuer, server)?.url;
        let metadata = self.issuer_metadata(&issuer_url).await?;
        let id = issuer_id(&metadata, issuer)?;
        // A configured client belongs to one issuer, and its secret must not be sent to another.
        if let Some(previous) = previous
            && previous.issuer.id != id
            && config.client_id.is_some()
        {
            let was = truncate(&previous.issuer.id, 200);
            return Err(format!(
                "its issuer was {was} and is now {}; disconnect it to trust the new one",
                truncate(id, 200)
            ));
        }

        let endpoint =
            |key: &str, configured: &Option<HttpUrl>| match (configured, metadata[key].as_str()) {
                (Some(configured), _) => Ok(configured.clone()),
                (None, Some(published)) => secure_url(published, server),
                (None, None) => Err(format!("its issuer's metadata has no `{key}`")),
            };
        let needs_person = config.flow != Some(Flow::ClientCredentials);
        if needs_person && !lists(&metadata["code_challenge_methods_supported"], "S256") {
            return Err("its issuer does not offer PKCE with S256".into());
        }
        let scopes = if config.scopes.is_empty() {
            let wants_offline_access =
                needs_person && lists(&metadata["scopes_supported"], OFFLINE_ACCESS);
            default_scopes(challenge, &resource, wants_offline_access)
        } else {
            config.scopes.clone()
        };
        let reusable = previous.filter(|previous| {
            previous.issuer.id == id && previous.redirect_uri == self.redirect_uri
        });
        let (client_id, client_auth) = match (&config.client_id, reusable) {
            (Some(client_id), _) => (client_id.clone(), None),
            (None, Some(reusable)) => (reusable.client_id.clone(), reusable.client_auth),
            (None, None) => self.register(&metadata, server, secret).await?,
        };
        let token_url = endpoint("token_endpoint", &config.token_url)?;
        let authorization_url = if needs_person {
            Some(endpoint(
                "authorization_endpoint",
                &config.authorization_url,
            )?)
        } else {
            None
        };
        Ok(Discovered {
            issuer: Issuer {
                id: id.to_owned(),
                names_itself: metadata["authorization_response_iss_parameter_supported"] == true,
            },
            resource: resource["resource"]
                .as_str()
                .unwrap_or(server.as_str())
                .to_owned(),
            scopes,
            token_url,
            authorization_url,
            client_id,
            client_auth,
            redirect_uri: self.redirect_uri.clone(),
        })
    }
}

/// The id in an issuer's metadata, which must be that of the issuer whose metadata was requested.
fn issuer_id<'a>(metadata: &'a Value, expected: &str) -> Result<&'a str, String> {
    match metadata["issuer"].as_str() {
        Some(id) if id.trim_end_matches('/') == expected.trim_end_matches('/') => Ok(id),
        _ => Err(format!(
            "the metadata of {} names another issuer",
            truncate(expected, 200)
        )),
    }
}

/// The scopes to request when the config names none: those of the challenge, or else all that the resource supports.
fn default_scopes(challenge: &str, resource: &Value, wants_offline_access: bool) -> Vec<String> {
    let names: Vec<&str> = match challenge_param(challenge, "scope") {
        Some(scopes) => scopes.split_whitespace().collect(),
        None => {
            let supported = resource["scopes_supported"]
                .as_array()
                .into_iter()
                .flatten();
            supported.filter_map(Value::as_str).collect()
        }
    };
    let mut scopes: Vec<_> = names
        .into_iter()
        .take(MAX_SCOPES)
        .map(str::to_owned)
        .collect();
    if wants_offline_access
        && !scopes.is_empty()
        && !scopes.iter().any(|scope| scope == OFFLINE_ACCESS)
    {
        scopes.push(OFFLINE_ACCESS.into());
    }
    scopes
}
