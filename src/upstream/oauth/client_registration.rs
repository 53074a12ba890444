//! Gets toolgate a client id at an issuer: by dynamic registration (RFC 7591), or with a client metadata document.

use serde_json::{Value, json};
use url::Url;

use super::TokenStore;
use super::metadata::{DEADLINE, MAX_DOCUMENT_LEN, lists, secure_url};
use crate::config::{ClientAuth, Secret};
use crate::json::truncate;

impl TokenStore {
    /// toolgate's client metadata. It is also served, for issuers that take a URL as a client's id.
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

    /// Returns the client's id and how it authenticates, and replaces `secret` with the client's secret.
    ///
    /// Dynamic registration is preferred to the URL of the client document, because an issuer often cannot reach the
    /// gateway to fetch that.
    pub(super) async fn register(
        &self,
        metadata: &Value,
        server: &Url,
        secret: &mut Option<Secret>,
    ) -> Result<(String, Option<ClientAuth>), String> {
        let mut document = self.client_document();
        let document_url = document
            .as_object_mut()
            .and_then(|members| members.shift_remove("client_id"))
            .unwrap_or_default();
        *secret = None;
        let Some(endpoint) = metadata["registration_endpoint"].as_str() else {
            let accepts_url = metadata["client_id_metadata_document_supported"] == true;
            let advice = "its issuer does not let clients register; set `auth.client_id` to one made by hand";
            return match document_url.as_str() {
                Some(url) if accepts_url && url.starts_with("https:") => Ok((url.to_owned(), None)),
                _ => Err(advice.into()),
            };
        };
        let supported = &metadata["token_endpoint_auth_methods_supported"];
        let method = ["none", "client_secret_basic", "client_secret_post"]
            .into_iter()
            .find(|method| lists(supported, method));
        document["token_endpoint_auth_method"] = method.unwrap_or("client_secret_basic").into();

        let url = secure_url(endpoint, server)?.url;
        let headers = [
            ("accept", "application/json"),
            ("content-type", "application/json"),
        ];
        let body = Some(document.to_string());
        let reply = self
            .egress
            .fetch(&url, DEADLINE, MAX_DOCUMENT_LEN, &headers, body)
            .await
            .map_err(|error| format!("cannot register with its issuer: {error}"))?;
        let response: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
        let client_id = match response["client_id"].as_str() {
            Some(client_id) if reply.status.is_success() => client_id,
            _ => {
                let description = response["error_description"]
                    .as_str()
                    .or(response["error"].as_str())
                    .unwrap_or_default();
                return Err(format!(
                    "its issuer refused to register toolgate: {} {}",
                    reply.status,
                    truncate(description, 300)
                ));
            }
        };
        *secret = response["client_secret"]
            .as_str()
            .filter(|secret| !secret.is_empty())
            .map(Secret::new);
        let wants_secret_in_body = response["token_endpoint_auth_method"] == "client_secret_post";
        let client_auth = wants_secret_in_body.then_some(ClientAuth::Body);
        Ok((client_id.to_owned(), client_auth))
    }
}
