//! Gets toolgate a client id at an issuer: by dynamic registration (RFC 7591), or with a client metadata document.

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use super::TokenStore;
use super::metadata::{DEADLINE, MAX_DOCUMENT_LEN, lists, secure_url};
use crate::config::{ClientAuth, Secret};
use crate::json::truncate;

/// toolgate's client at an issuer.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Client {
    pub client_id: String,
    pub client_auth: Option<ClientAuth>,
    /// Some issuers let a client ask only for the scopes that it was registered with.
    pub client_scopes: Vec<String>,
    /// Seconds since 1970.
    pub registered_at: i64,
    pub secret_expires_at: Option<i64>,
}

impl TokenStore {
    /// toolgate's client metadata. It is also served, for issuers that take a URL as a client's id.
    pub fn client_document(&self, issuer_name: Option<&str>) -> Value {
        let is_local = Url::parse(&self.public_url).is_ok_and(|url| url.scheme() == "http");
        json!({
            "client_id": format!("{}/client.json", self.client_base_url(issuer_name)),
            "client_name": "toolgate",
            "application_type": if is_local { "native" } else { "web" },
            "redirect_uris": [self.redirect_uri_for(issuer_name)],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": "none",
        })
    }

    /// Returns the client and its secret.
    ///
    /// Dynamic registration is preferred to the URL of the client document, because an issuer often cannot reach the
    /// gateway to fetch that.
    pub(super) async fn register(
        &self,
        metadata: &Value,
        server: &Url,
        scopes: &[String],
        issuer_name: Option<&str>,
    ) -> Result<(Client, Option<Secret>), String> {
        let client = |id: &str| Client {
            client_id: id.to_owned(),
            client_scopes: scopes.to_vec(),
            registered_at: chrono::Utc::now().timestamp(),
            ..Client::default()
        };
        let mut document = self.client_document(issuer_name);
        let document_url = document
            .as_object_mut()
            .and_then(|members| members.shift_remove("client_id"))
            .unwrap_or_default();
        let Some(endpoint) = metadata["registration_endpoint"].as_str() else {
            let accepts_url = metadata["client_id_metadata_document_supported"] == true;
            let advice = "its issuer does not let clients register; set `auth.client_id` to one made by hand";
            return match document_url.as_str() {
                Some(url) if accepts_url && url.starts_with("https:") => Ok((client(url), None)),
                _ => Err(advice.into()),
            };
        };
        let supported = &metadata["token_endpoint_auth_methods_supported"];
        let method = ["none", "client_secret_basic", "client_secret_post"]
            .into_iter()
            .find(|method| lists(supported, method));
        document["token_endpoint_auth_method"] = method.unwrap_or("client_secret_basic").into();

        let url = secure_url(endpoint, server)?.url;
        if !scopes.is_empty() {
            document["scope"] = scopes.join(" ").into();
        }
        let (mut status, mut response) = self.post_registration(&url, &document).await?;
        // Some issuers grant scopes that they do not let a client register.
        if status == 400
            && let Some(members) = document.as_object_mut()
            && members.shift_remove("scope").is_some()
        {
            (status, response) = self.post_registration(&url, &document).await?;
        }
        // Others want both grant types, so this is tried last.
        if status == 400 && !lists(&metadata["grant_types_supported"], "refresh_token") {
            document["grant_types"] = json!(["authorization_code"]);
            (status, response) = self.post_registration(&url, &document).await?;
        }
        let client_id = match response["client_id"].as_str() {
            Some(client_id) if status.is_success() => client_id,
            _ => {
                let description = response["error_description"]
                    .as_str()
                    .or(response["error"].as_str())
                    .unwrap_or_default();
                return Err(format!(
                    "its issuer refused to register toolgate: {status} {}",
                    truncate(description, 300)
                ));
            }
        };
        let secret = response["client_secret"]
            .as_str()
            .filter(|secret| !secret.is_empty())
            .map(Secret::new);
        let wants_secret_in_body = response["token_endpoint_auth_method"] == "client_secret_post";
        // Zero means never.
        let expires_at = response["client_secret_expires_at"].as_i64();
        let client = Client {
            client_auth: wants_secret_in_body.then_some(ClientAuth::Body),
            secret_expires_at: expires_at.filter(|at| *at > 0 && secret.is_some()),
            ..client(client_id)
        };
        Ok((client, secret))
    }

    async fn post_registration(
        &self,
        url: &Url,
        document: &Value,
    ) -> Result<(StatusCode, Value), String> {
        let headers = [
            ("accept", "application/json"),
            ("content-type", "application/json"),
        ];
        let body = Some(document.to_string());
        let reply = self
            .egress
            .fetch(url, DEADLINE, MAX_DOCUMENT_LEN, &headers, body)
            .await
            .map_err(|error| format!("cannot register with its issuer: {error}"))?;
        Ok((
            reply.status,
            serde_json::from_slice(&reply.body).unwrap_or_default(),
        ))
    }
}
