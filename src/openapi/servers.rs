//! Where an operation's requests go.

use serde_json::Value;
use url::Url;

use super::document::{Document, items, members};
use super::operation::RawOperation;

const MAX_SERVERS: usize = 100;

/// The document's own server, with its variables at their defaults. It may be relative, or empty.
pub fn default_server(document: &Document<'_>) -> String {
    let root = document.root;
    if !document.is_swagger {
        return best_server(root).unwrap_or_default();
    }
    let base_path = root["basePath"].as_str().unwrap_or_default();
    let schemes = items(&root["schemes"]);
    let scheme = if schemes.iter().any(|s| s == "http") && !schemes.iter().any(|s| s == "https") {
        "http"
    } else {
        "https"
    };
    root["host"].as_str().map_or_else(
        || base_path.to_owned(),
        |host| format!("{scheme}://{host}{base_path}"),
    )
}

pub fn own_server(declared: &RawOperation<'_>) -> Option<String> {
    best_server(declared.operation).or_else(|| best_server(declared.item))
}

/// The first server, unless that is plain `http` and the list has the same host on `https`. Another host may
/// be another environment.
fn best_server(owner: &Value) -> Option<String> {
    let mut servers = items(&owner["servers"]).iter().take(MAX_SERVERS);
    let first = server_url(servers.next()?)?;
    let Some(plain) = Url::parse(&first).ok().filter(|url| url.scheme() == "http") else {
        return Some(first);
    };
    let is_secure_twin = |text: &String| {
        Url::parse(text).is_ok_and(|url| url.scheme() == "https" && url.host() == plain.host())
    };
    Some(
        servers
            .filter_map(server_url)
            .find(is_secure_twin)
            .unwrap_or(first),
    )
}

fn server_url(server: &Value) -> Option<String> {
    let url = server["url"]
        .as_str()
        .filter(|url| url.len() <= 2_000)?
        .trim()
        .to_owned();
    Some(
        members(&server["variables"])
            .take(32)
            .fold(url, |url, (name, variable)| {
                let default = variable.get("default").unwrap_or(&variable["enum"][0]);
                let offers_https = default == "http"
                    && items(&variable["enum"])
                        .iter()
                        .any(|choice| choice == "https");
                let default = if offers_https {
                    &Value::from("https")
                } else {
                    default
                };
                let default = default
                    .as_str()
                    .map(str::to_owned)
                    .or_else(|| default.as_number().map(ToString::to_string));
                match default {
                    Some(default) if default.len() <= 500 && url.len() <= 2_000 => {
                        url.replace(&format!("{{{name}}}"), &default)
                    }
                    _ => url,
                }
            }),
    )
}

/// A base URL for each of a catalog's servers.
///
/// `base_url` replaces every one of them, so that nothing reaches a vendor when a source is pointed at a mock. Only
/// a relative server, such as `/v2`, adds its path to a `base_url` that has none.
pub fn base_urls(
    servers: &[String],
    base_url: Option<&Url>,
    spec_url: Option<&Url>,
) -> Result<Vec<Url>, String> {
    let mut resolved: Vec<Url> = Vec::new();
    for server in servers {
        let is_relative = !server.contains("//");
        let url = match (base_url, resolved.first().or(spec_url)) {
            (Some(base), _) if is_relative && base.path() == "/" && !server.contains('{') => {
                base.join(server).ok()
            }
            (Some(base), _) => Some(base.clone()),
            _ if server.contains('{') => None,
            (None, Some(context)) => context
                .join(if server.is_empty() { "/" } else { server })
                .ok(),
            (None, None) => Url::parse(server)
                .or_else(|_| Url::parse(&format!("https:{server}")))
                .ok()
                .filter(|_| !is_relative),
        };
        let usable =
            url.filter(|url| matches!(url.scheme(), "http" | "https") && url.username().is_empty());
        resolved.push(usable.ok_or_else(|| match server.as_str() {
            "" => "the spec names no server: set `base_url`".to_owned(),
            _ => {
                format!(
                    "the spec's server `{}` is not a full URL: set `base_url`",
                    crate::json::truncate(server, 200)
                )
            }
        })?);
    }
    Ok(resolved)
}
