//! Works out an MCP server's OAuth settings: its issuer, the endpoints, the scopes and a client.
//!
//! The server chooses every address that is used here, so each request goes through the address policy.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;
use uuid::Uuid;

use super::client_registration::Client;
use super::metadata::{challenge_param, default_metadata, lists, secure_url};
use super::redirect_uri::issuer_name;
use super::{MAX_SCOPES, Registration, TokenStore, with_scopes};
use crate::config::{ClientAuth, Flow, HttpUrl, OAuth, Secret};
use crate::json::truncate;

/// Entra's endpoints for any tenant have this in their issuer's id, in place of one.
const ANY_TENANT: &str = "{tenantid}";
/// A client is registered anew if its secret ends sooner than a link does.
const MIN_SECRET_LIFE_SECONDS: i64 = 30 * 60;
/// A client this new, for which no link has been made, need not be checked with its issuer.
const NEW_CLIENT_SECONDS: i64 = 60;
const MAX_ISSUERS: usize = 5;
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
            Some(iss) => iss == self.id || is_tenant_of(&self.id, iss),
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
    #[serde(flatten)]
    client: Client,
    /// Entra finds the resource from the scopes, and refuses the parameter.
    #[serde(default)]
    is_entra: bool,
    /// The redirect URI at the time of discovery. A client that toolgate registered is valid only for that URI.
    redirect_uri: String,
    /// toolgate has registered the client with a redirect URI that no other issuer has.
    #[serde(default)]
    has_own_redirect_uri: bool,
}

/// What was discovered, with the secret of a client that toolgate has registered.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Discovery {
    pub found: Discovered,
    pub secret: Option<Secret>,
}

impl Discovered {
    pub fn registration(&self, config: &OAuth, secret: Option<&Secret>) -> Registration {
        let mut config = config.clone();
        config.client_id = Some(self.client.client_id.clone());
        config.client_auth = config.client_auth.or(self.client.client_auth);
        config.own_redirect_uri |= self.has_own_redirect_uri;
        config.scopes.clone_from(&self.scopes);
        // Without this, an OpenID provider ignores the scope and gives no refresh token. Entra gives one, and would
        // ask for an admin's consent each time.
        if !self.is_entra && self.scopes.iter().any(|scope| scope == OFFLINE_ACCESS) {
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
        let resource = if self.is_entra || config.params.contains_key("resource") {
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
    /// `challenge` is the `WWW-Authenticate` of the server's 401. The client of `previous` is kept while it is usable.
    pub async fn discover(
        &self,
        source: Uuid,
        server: &Url,
        challenge: &str,
        config: &OAuth,
        previous: Option<&Discovery>,
        wanted_scopes: &[String],
    ) -> Result<Discovery, String> {
        let resource = self.resource_metadata(server, challenge).await?;
        let (issuer, metadata) = self.find_issuer(server, &resource).await?;
        let issuer_url = secure_url(&issuer, server)?.url;
        let id = issuer_id(&metadata, &issuer)?;
        // A configured client belongs to one issuer, and its secret must not be sent to another.
        if let Some(previous) = previous
            && previous.found.issuer.id != id
            && config.client_id.is_some()
        {
            let was = truncate(&previous.found.issuer.id, 200);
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
        let is_entra = id.contains(ANY_TENANT) || metadata["cloud_instance_name"].is_string();
        let is_cognito = issuer_url.domain().is_some_and(|host| {
            host.starts_with("cognito-idp.") && host.ends_with(".amazonaws.com")
        });
        // Those two have PKCE, but do not say so.
        let has_pkce =
            is_cognito || is_entra || lists(&metadata["code_challenge_methods_supported"], "S256");
        if needs_person && !has_pkce {
            return Err("its issuer does not offer PKCE with S256".into());
        }
        let scopes = if config.scopes.is_empty() {
            let wants_offline_access =
                needs_person && lists(&metadata["scopes_supported"], OFFLINE_ACCESS);
            default_scopes(challenge, &resource, wants_offline_access)
        } else {
            config.scopes.clone()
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
        let names_itself = metadata["authorization_response_iss_parameter_supported"] == true;
        let has_own_redirect_uri =
            config.own_redirect_uri || (config.client_id.is_none() && !names_itself);
        let issuer_name = has_own_redirect_uri.then(|| issuer_name(&token_url.url));
        let mut found = Discovered {
            issuer: Issuer {
                id: id.to_owned(),
                names_itself,
            },
            resource: resource["resource"]
                .as_str()
                .unwrap_or(server.as_str())
                .to_owned(),
            scopes,
            token_url,
            authorization_url,
            client: Client::default(),
            is_entra,
            redirect_uri: self.redirect_uri_for(issuer_name.as_deref()),
            has_own_redirect_uri,
        };
        if let Some(client_id) = &config.client_id {
            found.client = configured_client(client_id, &metadata);
            return Ok(Discovery {
                found,
                secret: None,
            });
        }
        let scopes = with_scopes(&found.scopes, wanted_scopes);
        if let Some(previous) = previous
            && previous.found.issuer.id == found.issuer.id
            && previous.found.redirect_uri == found.redirect_uri
            && covers(&previous.found.client, &scopes)
        {
            found.client = previous.found.client.clone();
            let secret = previous.secret.clone();
            let has_had_token = !wanted_scopes.is_empty();
            if self
                .is_client_known(
                    source,
                    &found,
                    &found.registration(config, secret.as_ref()),
                    has_had_token,
                )
                .await
            {
                return Ok(Discovery { found, secret });
            }
        }
        let (client, secret) = self
            .register(&metadata, server, &scopes, issuer_name.as_deref())
            .await?;
        found.client = client;
        Ok(Discovery { found, secret })
    }

    /// The first of the resource's issuers that has metadata, and that metadata.
    async fn find_issuer(&self, server: &Url, resource: &Value) -> Result<(String, Value), String> {
        let listed = resource["authorization_servers"]
            .as_array()
            .into_iter()
            .flatten();
        let mut issuers = Vec::from_iter(listed.filter_map(Value::as_str).take(MAX_ISSUERS));
        // Servers of 2025-03-26 publish no resource metadata, and are their own issuer.
        let own_origin = server.origin().ascii_serialization();
        if issuers.is_empty() {
            issuers.push(&own_origin);
        }
        for issuer in &issuers {
            let metadata = self
                .issuer_metadata(&secure_url(issuer, server)?.url)
                .await?;
            if !metadata.is_null() {
                return Ok(((*issuer).to_owned(), metadata));
            }
        }
        if !resource.is_null() {
            return Err(format!(
                "{} publishes no OAuth metadata",
                truncate(issuers[0], 200)
            ));
        }
        let metadata = default_metadata(&own_origin);
        Ok((own_origin, metadata))
    }

    /// Whether the issuer still knows a client that toolgate has registered.
    async fn is_client_known(
        &self,
        source: Uuid,
        found: &Discovered,
        registration: &Registration,
        has_had_token: bool,
    ) -> bool {
        let age = chrono::Utc::now().timestamp() - found.client.registered_at;
        let is_new = age < NEW_CLIENT_SECONDS
            && (has_had_token || matches!(self.has_had_link(source).await, Ok(false)));
        is_new
            || !registration
                .is_forgotten(&self.egress, &found.redirect_uri)
                .await
    }
}

/// Whether the client can ask for `scopes`, for as long as a link lasts.
fn covers(client: &Client, scopes: &[String]) -> bool {
    let link_end = chrono::Utc::now().timestamp() + MIN_SECRET_LIFE_SECONDS;
    client.secret_expires_at.is_none_or(|at| at > link_end)
        && scopes
            .iter()
            .all(|scope| client.client_scopes.contains(scope))
}

fn configured_client(id: &str, metadata: &Value) -> Client {
    let methods = &metadata["token_endpoint_auth_methods_supported"];
    let has_only_post =
        lists(methods, "client_secret_post") && !lists(methods, "client_secret_basic");
    Client {
        client_id: id.to_owned(),
        client_auth: has_only_post.then_some(ClientAuth::Body),
        ..Client::default()
    }
}

/// Whether `id` is `template` with one segment of its path in place of [`ANY_TENANT`].
fn is_tenant_of(template: &str, id: &str) -> bool {
    let Some((before, after)) = template.split_once(ANY_TENANT) else {
        return false;
    };
    let is_in_path = before.ends_with('/') && before.matches('/').count() >= 3;
    let tenant = id
        .strip_prefix(before)
        .and_then(|rest| rest.strip_suffix(after));
    is_in_path && tenant.is_some_and(|tenant| !tenant.is_empty() && !tenant.contains('/'))
}

/// Entra names a tenant by its UUID, also when it was asked by the tenant's domain.
fn any_tenant(id: &str) -> String {
    let segments = id.trim_end_matches('/').split('/');
    let segments = segments.map(|segment| {
        if Uuid::try_parse(segment).is_ok() {
            ANY_TENANT
        } else {
            segment
        }
    });
    Vec::from_iter(segments).join("/")
}

/// The id in an issuer's metadata, which must be that of the issuer whose metadata was requested.
fn issuer_id<'a>(metadata: &'a Value, expected: &str) -> Result<&'a str, String> {
    let expected = expected.trim_end_matches('/');
    match metadata["issuer"].as_str() {
        Some(id) if id.trim_end_matches('/') == expected => Ok(id),
        Some(id) if is_tenant_of(id.trim_end_matches('/'), expected) => Ok(id),
        Some(id)
            if metadata["cloud_instance_name"].is_string()
                && is_tenant_of(&any_tenant(id), expected) =>
        {
            Ok(id)
        }
        _ => Err(format!(
            "the metadata of {} names another issuer; to trust it all the same, set `client_id`, `token_url` and `authorization_url`",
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn entra_may_name_a_tenant_by_its_uuid_and_no_other_issuer_may() {
        let id = format!("https://a.example/{}/v2.0", Uuid::max());
        let entra = json!({"issuer": id, "cloud_instance_name": "a.example"});
        assert_eq!(
            issuer_id(&entra, "https://a.example/acme.example/v2.0"),
            Ok(&*id)
        );
        assert!(issuer_id(&entra, "https://b.example/acme.example/v2.0").is_err());
        assert!(
            issuer_id(
                &json!({ "issuer": id }),
                "https://a.example/acme.example/v2.0"
            )
            .is_err()
        );
    }

    #[test]
    fn a_tenant_stands_for_one_segment_of_the_path() {
        let template = "https://a.example/{tenantid}/v2.0";
        assert!(is_tenant_of(
            template,
            "https://a.example/organizations/v2.0"
        ));
        for other in [
            "https://b.example/x/v2.0",
            "https://a.example/x/y/v2.0",
            "https://a.example/x",
        ] {
            assert!(!is_tenant_of(template, other), "{other}");
        }
        assert!(!is_tenant_of(
            "https://{tenantid}/v2.0",
            "https://a.example/v2.0"
        ));
    }
}
