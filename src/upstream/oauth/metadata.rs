//! Fetches and reads the OAuth metadata of an MCP server (RFC 9728) and of its issuer (RFC 8414).

use std::time::Duration;

use serde_json::{Value, json};
use url::Url;

use super::TokenStore;
use crate::config::HttpUrl;
use crate::json::truncate;
use crate::upstream::UpstreamError;

pub(super) const DEADLINE: Duration = Duration::from_secs(10);
pub(super) const MAX_DOCUMENT_LEN: usize = 1 << 20;

impl TokenStore {
    /// Null if the server publishes none.
    pub(super) async fn resource_metadata(
        &self,
        server: &Url,
        challenge: &str,
    ) -> Result<Value, String> {
        let candidates = match challenge_param(challenge, "resource_metadata") {
            Some(url) => vec![secure_url(url, server)?.url],
            None => resource_metadata_urls(server),
        };
        let metadata = self.first_document(candidates).await?;
        // Otherwise a server could have a person sign in to another resource, and would then be sent that token.
        if let Some(resource) = metadata["resource"].as_str()
            && !covers(resource, server)
        {
            return Err(format!(
                "its metadata is that of another resource, {}",
                truncate(resource, 200)
            ));
        }
        Ok(metadata)
    }

    /// Null if the issuer publishes none.
    pub(super) async fn issuer_metadata(&self, issuer: &Url) -> Result<Value, String> {
        const OPENID: &str = "/.well-known/openid-configuration";
        let path = issuer.path().trim_end_matches('/');
        let paths = [
            format!("/.well-known/oauth-authorization-server{path}"),
            format!("{OPENID}{path}"),
            format!("{path}{OPENID}"),
        ];
        self.first_document(at_paths(issuer, paths)).await
    }

    /// The first JSON object that one of `candidates` serves, or null.
    async fn first_document(&self, candidates: Vec<Url>) -> Result<Value, String> {
        let mut when_none = Ok(Value::Null);
        for url in candidates {
            let body = match self.egress.get(&url, DEADLINE, MAX_DOCUMENT_LEN).await {
                Ok(reply) if reply.status.is_success() => reply.body,
                // An outage must not pass for a server that publishes nothing, whose own origin would become its issuer.
                Ok(reply) if matches!(reply.status.as_u16(), 408 | 429 | 500 | 502..=504) => {
                    when_none = Err(format!(
                        "cannot read its OAuth metadata: its status is {}",
                        reply.status
                    ));
                    continue;
                }
                Ok(_) => continue,
                Err(UpstreamError::Unusable(_) | UpstreamError::TooManyRedirects(_)) => continue,
                Err(error) => return Err(format!("cannot read its OAuth metadata: {error}")),
            };
            if let Ok(document @ Value::Object(_)) = serde_json::from_slice(&body) {
                return Ok(document);
            }
        }
        when_none
    }
}

/// The endpoints that revision 2025-03-26 prescribes for a server that publishes no metadata.
pub(super) fn default_metadata(origin: &str) -> Value {
    json!({
        "issuer": origin,
        "authorization_endpoint": format!("{origin}/authorize"),
        "token_endpoint": format!("{origin}/token"),
        "registration_endpoint": format!("{origin}/register"),
        "code_challenge_methods_supported": ["S256"],
        "token_endpoint_auth_methods_supported": ["none"],
    })
}

/// The first is that of RFC 9728, section 3.1, which keeps the query, and a slash at the end of a path.
fn resource_metadata_urls(server: &Url) -> Vec<Url> {
    const WELL_KNOWN: &str = "/.well-known/oauth-protected-resource";
    let path = match server.path() {
        "/" => "",
        path => path,
    };
    let query = server.query().map(|query| format!("?{query}"));
    let paths = [
        format!("{WELL_KNOWN}{path}{}", query.unwrap_or_default()),
        format!("{WELL_KNOWN}{}", path.trim_end_matches('/')),
        WELL_KNOWN.to_owned(),
    ];
    at_paths(server, paths)
}

/// Whether `server` is at or below the URL `resource`.
fn covers(resource: &str, server: &Url) -> bool {
    let Ok(resource) = Url::parse(resource) else {
        return false;
    };
    let server_path = format!("{}/", server.path());
    let resource_path = format!("{}/", resource.path().trim_end_matches('/'));
    resource.origin() == server.origin() && server_path.starts_with(&resource_path)
}

pub(super) fn lists(list: &Value, item: &str) -> bool {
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

/// Parses a URL from metadata. If the MCP server is reached over TLS, every step of its OAuth flow must use TLS too.
pub(super) fn secure_url(text: &str, server: &Url) -> Result<HttpUrl, String> {
    match HttpUrl::try_from(text.to_owned()) {
        Ok(url) if url.url.scheme() == "https" || server.scheme() == "http" => Ok(url),
        _ => Err(format!(
            "its OAuth metadata names `{}`, which is not an https URL",
            truncate(text, 200)
        )),
    }
}

/// A parameter of a `WWW-Authenticate` challenge.
pub(super) fn challenge_param<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    let mut rest = challenge;
    loop {
        let (before, after) = rest.split_once('=')?;
        let key = before.trim_end().rsplit([' ', ',']).next()?;
        let after = after.trim_start();
        let (value, after_value) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_once([',', ' ']).unwrap_or((after, "")),
        };
        if key.eq_ignore_ascii_case(name) {
            return (!value.is_empty()).then_some(value);
        }
        rest = after_value;
    }
}

#[cfg(test)]
mod tests {
    use super::{challenge_param, resource_metadata_urls};

    #[test]
    fn metadata_is_first_sought_with_the_whole_path_and_query() {
        let well_known = "https://a.example/.well-known/oauth-protected-resource";
        for (path, endings) in [
            ("/", vec![""]),
            ("/mcp", vec!["/mcp", ""]),
            ("/mcp/", vec!["/mcp/", "/mcp", ""]),
            ("/mcp?team=1", vec!["/mcp?team=1", "/mcp", ""]),
        ] {
            let server = url::Url::parse(&format!("https://a.example{path}")).unwrap();
            let urls = resource_metadata_urls(&server);
            let found = urls.iter().map(|url| &url.as_str()[well_known.len()..]);
            assert_eq!(Vec::from_iter(found), endings, "{path}");
        }
    }

    #[test]
    fn a_challenge_is_read_quoted_or_not() {
        let challenge = r#"Bearer error_description="no scope=x, sorry",Scope="a b", resource_metadata=https://a.example/m"#;
        assert_eq!(challenge_param(challenge, "scope"), Some("a b"));
        assert_eq!(
            challenge_param(challenge, "resource_metadata"),
            Some("https://a.example/m")
        );
        assert_eq!(
            [
                challenge_param(challenge, "description"),
                challenge_param("Bearer", "scope")
            ],
            [None, None]
        );
    }
}
