//! Finds the base URL of each operation from the spec's servers.

use serde_json::Value;
use url::Url;

use super::document::{Document, items, members};
use super::operation::RawOperation;

const MAX_SERVERS: usize = 100;
const MAX_URL_LEN: usize = 2_000;
const MAX_VARIABLES: usize = 32;
const MAX_VARIABLE_LEN: usize = 500;

/// The document's own server, with its variables at their defaults. It may be relative, or empty.
pub fn default_server(document: &Document<'_>) -> String {
    let root = document.root;
    if !document.is_swagger {
        return best_server(root).unwrap_or_default();
    }
    let base_path = root["basePath"].as_str().unwrap_or_default();
    let schemes = items(&root["schemes"]);
    let offers = |name: &str| schemes.iter().any(|scheme| scheme == name);
    let scheme = if offers("http") && !offers("https") {
        "http"
    } else {
        "https"
    };
    match root["host"].as_str() {
        Some(host) => format!("{scheme}://{host}{base_path}"),
        None => base_path.to_owned(),
    }
}

/// The server that the operation or its path item declares in place of the document's.
pub fn operation_server(raw: &RawOperation<'_>) -> Option<String> {
    best_server(raw.operation).or_else(|| best_server(raw.item))
}

/// The first server, unless that is plain `http` and the list has the same host on `https`. A different host is never
/// preferred, because it may be a different environment.
fn best_server(owner: &Value) -> Option<String> {
    let mut servers = items(&owner["servers"]).iter().take(MAX_SERVERS);
    let first = server_url(servers.next()?)?;
    let Some(http_url) = Url::parse(&first).ok().filter(|url| url.scheme() == "http") else {
        return Some(first);
    };
    let is_same_host_on_https = |text: &String| {
        Url::parse(text).is_ok_and(|url| url.scheme() == "https" && url.host() == http_url.host())
    };
    let https_url = servers.filter_map(server_url).find(is_same_host_on_https);
    Some(https_url.unwrap_or(first))
}

/// The server's URL with its variables substituted.
fn server_url(server: &Value) -> Option<String> {
    let template = server["url"]
        .as_str()
        .filter(|url| url.len() <= MAX_URL_LEN)?;
    let mut url = template.trim().to_owned();
    for (name, variable) in members(&server["variables"]).take(MAX_VARIABLES) {
        if let Some(value) = variable_value(variable)
            && value.len() <= MAX_VARIABLE_LEN
            && url.len() <= MAX_URL_LEN
        {
            url = url.replace(&format!("{{{name}}}"), &value);
        }
    }
    Some(url)
}

/// The variable's default or first choice, except that `https` is preferred to `http` where both are offered.
fn variable_value(variable: &Value) -> Option<String> {
    let default = variable.get("default").unwrap_or(&variable["enum"][0]);
    if default == "http"
        && items(&variable["enum"])
            .iter()
            .any(|choice| choice == "https")
    {
        return Some("https".to_owned());
    }
    match default {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

/// A base URL for each of a catalog's servers.
///
/// `base_url` replaces every server, so that nothing reaches a vendor when a source is pointed at a mock. Only
/// a relative server, such as `/v2`, adds its path to a `base_url` that has none.
pub fn base_urls(
    servers: &[String],
    base_url: Option<&Url>,
    spec_url: Option<&Url>,
) -> Result<Vec<Url>, String> {
    let mut resolved: Vec<Url> = Vec::new();
    for server in servers {
        let url = match base_url {
            Some(base_url) => apply_base_url(server, base_url),
            None => resolve_server(server, resolved.first().or(spec_url)),
        };
        let is_usable =
            |url: &Url| matches!(url.scheme(), "http" | "https") && url.username().is_empty();
        let url = url
            .filter(is_usable)
            .ok_or_else(|| unusable_server_error(server))?;
        resolved.push(url);
    }
    Ok(resolved)
}

fn is_relative(server: &str) -> bool {
    !server.contains("//")
}

fn has_unresolved_variable(server: &str) -> bool {
    server.contains('{')
}

fn apply_base_url(server: &str, base_url: &Url) -> Option<Url> {
    if is_relative(server) && base_url.path() == "/" && !has_unresolved_variable(server) {
        base_url.join(server).ok()
    } else {
        Some(base_url.clone())
    }
}

fn resolve_server(server: &str, relative_to: Option<&Url>) -> Option<Url> {
    if has_unresolved_variable(server) {
        return None;
    }
    match relative_to {
        Some(base) if server.is_empty() => base.join("/").ok(),
        Some(base) => base.join(server).ok(),
        None if is_relative(server) => None,
        None => Url::parse(server)
            .or_else(|_| Url::parse(&format!("https:{server}")))
            .ok(),
    }
}

fn unusable_server_error(server: &str) -> String {
    if server.is_empty() {
        return "the spec names no server: set `base_url`".to_owned();
    }
    format!(
        "the spec's server `{}` is not a full URL: set `base_url`",
        crate::json::truncate(server, 200)
    )
}
