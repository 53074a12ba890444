//! Finds an MCP server's authorization server (RFC 9728, RFC 8414), and registers with it (RFC 7591).
//!
//! Every address here is the server's to choose, so each request goes through the address policy.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use super::{Registration, TokenStore};
use crate::config::{ClientAuth, Flow, HttpUrl, OAuth, Secret};
use crate::json::truncate;
use crate::upstream::UpstreamError;

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_DOCUMENT_LEN: usize = 1 << 20;
const OFFLINE: &str = "offline_access";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Issuer {
    pub id: String,
    /// It has promised to name itself whenever it sends a person back.
    pub names_itself: bool,
}

impl Issuer {
    /// Keeps one issuer's code from being handed to another.
    pub fn sent(&self, iss: Option<&str>) -> bool {
        iss.map_or(!self.names_itself, |iss| iss == self.id)
    }
}

/// What is stored with the server.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Discovered {
    pub issuer: Issuer,
    resource: String,
    scopes: Vec<String>,
    token_url: HttpUrl,
    authorization_url: Option<HttpUrl>,
    client_id: String,
    client_auth: Option<ClientAuth>,
    /// The one that a client of our own making was registered with.
    redirect_uri: String,
}

impl Discovered {
    pub fn registration(&self, config: &OAuth, secret: Option<&Secret>) -> Registration {
        let mut config = config.clone();
        config.client_id = Some(self.client_id.clone());
        config.client_auth = config.client_auth.or(self.client_auth);
        config.scopes.clone_from(&self.scopes);
        // Without this, an OpenID provider ignores the scope and gives no refresh token.
        if self.scopes.iter().any(|scope| scope == OFFLINE) {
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
        let resource =
            Some(self.resource.clone()).filter(|_| !config.params.contains_key("resource"));
        Registration {
            resource,
            issuer: Some(self.issuer.clone()),
            ..registration
        }
    }
}

impl TokenStore {
    /// What toolgate says about itself as a client. It is also served, for issuers that take a URL as a client's id.
    pub fn client_document(&self) -> Value {
        let is_local = Url::parse(&self.redirect_uri).is_ok_and(|url| url.scheme() == "http");
        json!({
            "client_id": self.redirect_uri.replace("/oauth/callback", "/oauth/client.json"),
            "client_name": "toolgate",
            "application_type": if is_local { "native" } else { "web" },
            "redirect_uris": [self.redirect_uri],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": "none",
        })
    }

    /// `challenge` is the `WWW-Authenticate` of the server's 401. The client of `earlier` is kept while the issuer stays
    /// the same; if a new one is registered, its secret is put in `secret`.
    pub async fn discover(
        &self,
        server: &Url,
        challenge: &str,
        config: &OAuth,
        earlier: Option<&Discovered>,
        secret: &mut Option<Secret>,
    ) -> Result<Discovered, String> {
        let resource = self.resource_metadata(server, challenge).await?;
        // Servers of 2025-03-26 publish none, and are their own issuer.
        let own_origin = server.origin().ascii_serialization();
        let issuer = resource["authorization_servers"][0]
            .as_str()
            .unwrap_or(&own_origin);
        let metadata = self
            .issuer_metadata(&secure_url(issuer, server)?.url)
            .await?;
        let id = metadata["issuer"]
            .as_str()
            .filter(|id| id.trim_end_matches('/') == issuer.trim_end_matches('/'));
        let id = id.ok_or_else(|| {
            format!(
                "the metadata of {} names another issuer",
                truncate(issuer, 200)
            )
        })?;
        if let Some(earlier) =
            earlier.filter(|earlier| earlier.issuer.id != id && config.client_id.is_some())
        {
            let was = truncate(&earlier.issuer.id, 200);
            return Err(format!(
                "its issuer was {was} and is now {}; disconnect it to trust the new one",
                truncate(id, 200)
            ));
        }

        let endpoint = |key: &str, given: &Option<HttpUrl>| match (given, metadata[key].as_str()) {
            (Some(given), _) => Ok(given.clone()),
            (None, Some(snapshots)) => secure_url(snapshots, server),
            (None, None) => Err(format!("its issuer's metadata has no `{key}`")),
        };
        let needs_person = config.flow != Some(Flow::ClientCredentials);
        if needs_person && !lists(&metadata["code_challenge_methods_supported"], "S256") {
            return Err("its issuer does not offer PKCE with S256".into());
        }
        let mut scopes = config.scopes.clone();
        if scopes.is_empty() {
            let snapshots = resource["scopes_supported"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str);
            let asked = parameter(challenge, "scope")
                .map(|scopes| scopes.split_whitespace().collect::<Vec<_>>());
            scopes = asked
                .unwrap_or_else(|| snapshots.collect())
                .into_iter()
                .take(200)
                .map(str::to_owned)
                .collect();
            let may_stay = needs_person && lists(&metadata["scopes_supported"], OFFLINE);
            if may_stay && !scopes.is_empty() && !scopes.iter().any(|scope| scope == OFFLINE) {
                scopes.push(OFFLINE.into());
            }
        }
        let kept = earlier
            .filter(|earlier| earlier.issuer.id == id && earlier.redirect_uri == self.redirect_uri);
        let (client_id, client_auth) = match (&config.client_id, kept) {
            (Some(client_id), _) => (client_id.clone(), None),
            (None, Some(kept)) => (kept.client_id.clone(), kept.client_auth),
            (None, None) => self.register(&metadata, server, secret).await?,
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
            token_url: endpoint("token_endpoint", &config.token_url)?,
            authorization_url: needs_person
                .then(|| endpoint("authorization_endpoint", &config.authorization_url))
                .transpose()?,
            client_id,
            client_auth,
            redirect_uri: self.redirect_uri.clone(),
        })
    }

    /// Null if there is none.
    async fn resource_metadata(&self, server: &Url, challenge: &str) -> Result<Value, String> {
        const NAME: &str = "/.well-known/oauth-protected-resource";
        let places = match parameter(challenge, "resource_metadata") {
            Some(named) => vec![secure_url(named, server)?.url],
            None => at_paths(
                server,
                [
                    format!("{NAME}{}", server.path().trim_end_matches('/')),
                    NAME.into(),
                ],
            ),
        };
        let metadata = self.first_document(places).await?;
        // A server must not be able to have a person sign in to some other resource, and then be sent that token.
        let covers = |resource: Url| {
            let (ours, theirs) = (
                format!("{}/", server.path()),
                format!("{}/", resource.path().trim_end_matches('/')),
            );
            resource.origin() == server.origin() && ours.starts_with(&theirs)
        };
        match metadata["resource"].as_str() {
            Some(resource) if !resource.parse().is_ok_and(covers) => Err(format!(
                "its metadata is that of another resource, {}",
                truncate(resource, 200)
            )),
            _ => Ok(metadata),
        }
    }

    async fn issuer_metadata(&self, issuer: &Url) -> Result<Value, String> {
        const OPENID: &str = "/.well-known/openid-configuration";
        let path = issuer.path().trim_end_matches('/');
        let paths = [
            format!("/.well-known/oauth-authorization-server{path}"),
            format!("{OPENID}{path}"),
            format!("{path}{OPENID}"),
        ];
        let metadata =
            Some(self.first_document(at_paths(issuer, paths)).await?).filter(Value::is_object);
        metadata.ok_or_else(|| {
            format!(
                "{} publishes no OAuth metadata",
                truncate(issuer.as_str(), 200)
            )
        })
    }

    async fn first_document(&self, places: Vec<Url>) -> Result<Value, String> {
        for url in places {
            match self
                .egress
                .download(&url, DEADLINE, MAX_DOCUMENT_LEN)
                .await
                .map(|bytes| serde_json::from_slice(&bytes))
            {
                Ok(Ok(document @ Value::Object(_))) => return Ok(document),
                Ok(_) | Err(UpstreamError::Unusable(_)) => {}
                Err(error) => return Err(format!("cannot read its OAuth metadata: {error}")),
            }
        }
        Ok(Value::Null)
    }

    /// A gateway is often out of its issuers' reach, so it registers where it can, and offers its URL only otherwise.
    async fn register(
        &self,
        metadata: &Value,
        server: &Url,
        secret: &mut Option<Secret>,
    ) -> Result<(String, Option<ClientAuth>), String> {
        let mut document = self.client_document();
        let own_url = document
            .as_object_mut()
            .and_then(|members| members.shift_remove("client_id"))
            .unwrap_or_default();
        let own_url = own_url.as_str().filter(|url| url.starts_with("https:"));
        *secret = None;
        let Some(endpoint) = metadata["registration_endpoint"].as_str() else {
            let own_url =
                own_url.filter(|_| metadata["client_id_metadata_document_supported"] == true);
            let advice = "its issuer does not let clients register; set `auth.client_id` to one made by hand";
            return Ok((own_url.ok_or(advice)?.to_owned(), None));
        };
        let offered = &metadata["token_endpoint_auth_methods_supported"];
        let method = ["none", "client_secret_basic", "client_secret_post"]
            .into_iter()
            .find(|method| lists(offered, method));
        document["token_endpoint_auth_method"] = method.unwrap_or("client_secret_basic").into();

        let url = secure_url(endpoint, server)?.url;
        let headers = [
            ("accept", "application/json"),
            ("content-type", "application/json"),
        ];
        let reply = self
            .egress
            .fetch(
                &url,
                (DEADLINE, MAX_DOCUMENT_LEN),
                &headers,
                Some(document.to_string()),
            )
            .await;
        let reply = reply.map_err(|error| format!("cannot register with its issuer: {error}"))?;
        let answer: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
        let Some(client_id) = answer["client_id"]
            .as_str()
            .filter(|_| reply.status.is_success())
        else {
            let said = answer["error_description"]
                .as_str()
                .or(answer["error"].as_str())
                .unwrap_or_default();
            return Err(format!(
                "its issuer refused to register toolgate: {} {}",
                reply.status,
                truncate(said, 300)
            ));
        };
        *secret = answer["client_secret"]
            .as_str()
            .filter(|secret| !secret.is_empty())
            .map(Secret::new);
        let place = (answer["token_endpoint_auth_method"] == "client_secret_post")
            .then_some(ClientAuth::Body);
        Ok((client_id.to_owned(), place))
    }
}

fn lists(list: &Value, item: &str) -> bool {
    list.as_array()
        .is_some_and(|items| items.iter().any(|listed| listed == item))
}

fn at_paths<const N: usize>(origin: &Url, paths: [String; N]) -> Vec<Url> {
    let origin = origin.origin().ascii_serialization();
    let mut urls: Vec<_> = paths
        .iter()
        .filter_map(|path| format!("{origin}{path}").parse().ok())
        .collect();
    urls.dedup();
    urls
}

/// A server that is reached over TLS may not send any step of its flow in the clear.
fn secure_url(text: &str, server: &Url) -> Result<HttpUrl, String> {
    let url = HttpUrl::try_from(text.to_owned())
        .ok()
        .filter(|url| url.url.scheme() == "https" || server.scheme() == "http");
    url.ok_or_else(|| {
        format!(
            "its OAuth metadata names `{}`, which is not an https URL",
            truncate(text, 200)
        )
    })
}

/// A parameter of a `WWW-Authenticate` challenge.
fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    let mut rest = challenge;
    loop {
        let (before, after) = rest.split_once('=')?;
        let (value, after) = match after.trim_start().strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after
                .trim_start()
                .split_once([',', ' '])
                .unwrap_or((after.trim_start(), "")),
        };
        if before
            .trim_end()
            .rsplit([' ', ','])
            .next()
            .is_some_and(|key| key.eq_ignore_ascii_case(name))
        {
            return Some(value).filter(|value| !value.is_empty());
        }
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::parameter;

    #[test]
    fn a_challenge_is_read_quoted_or_not() {
        let challenge = r#"Bearer error_description="no scope=x, sorry",Scope="a b", resource_metadata=https://a.example/m"#;
        assert_eq!(parameter(challenge, "scope"), Some("a b"));
        assert_eq!(
            parameter(challenge, "resource_metadata"),
            Some("https://a.example/m")
        );
        assert_eq!(
            [
                parameter(challenge, "description"),
                parameter("Bearer", "scope")
            ],
            [None, None]
        );
    }
}
