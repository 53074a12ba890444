//! Works out what kind of source an argument names, and how it is signed in to.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use reqwest::header::{ACCEPT, CONTENT_TYPE, WWW_AUTHENTICATE};
use reqwest::{Client, StatusCode};
use serde_json::{Value, json};
use url::{Host, Url};

use super::{Command, NewSource, auth, with_progress};
use crate::cli::config_file::{has_spec_extension, read_spec_file};
use crate::cli::import::Local;
use crate::cli::remote::http_client;
use crate::cli::serve::http_url;
use crate::cli::warn;
use crate::config::{McpServer, PRESETS, Preset, Reader, Slug, SourceKind, import};
use crate::http::collect;
use crate::json::decode_text;
use crate::openapi::{Catalog, CompileOptions, MAX_SPEC_LEN, base_urls, read_spec};

/// Where frameworks and self-hosted products publish their spec.
const USUAL_SPEC_PATHS: [&str; 5] = [
    "openapi.json",
    "swagger.v1.json",
    "swagger.json",
    "openapi.yaml",
    "v3/api-docs",
];
/// The paths at which APIs say who is calling, after any `api` and version. Any other may cost money.
const IDENTITY_PATHS: [&str; 6] = ["me", "user", "whoami", "myself", "users/me", "users/@me"];
/// Words that say nothing about which source it is.
const FILLERS: [&str; 14] = [
    "api",
    "app",
    "dist",
    "index",
    "js",
    "latest",
    "main",
    "mcp",
    "modelcontextprotocol",
    "openapi",
    "py",
    "server",
    "the",
    "www",
];
const RUNNERS: [&str; 10] = [
    "bunx", "docker", "node", "npx", "pipx", "python", "python3", "run", "uv", "uvx",
];

struct Spec {
    /// What a connection's `openapi` is set to.
    setting: Value,
    text: String,
}

impl Spec {
    fn in_file(path: &str) -> anyhow::Result<Self> {
        let text = read_spec_file(Path::new(path)).map_err(anyhow::Error::msg)?;
        Ok(Self {
            setting: json!({ "text": text }),
            text,
        })
    }
}

fn is_url(text: &str) -> bool {
    text.contains("://")
}

/// The first word of `text` that can name a source.
fn name_in(text: &str) -> Option<Slug> {
    let text = text.to_ascii_lowercase();
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric());
    words
        .filter(|word| !FILLERS.contains(word))
        .find_map(|word| word.parse().ok())
}

fn is_identity_route(route: &str) -> bool {
    let is_prefix = |segment: &&str| {
        ["api", "rest"].contains(segment) || segment.trim_start_matches('v').parse::<f32>().is_ok()
    };
    let Some(path) = route.strip_prefix("GET /") else {
        return false;
    };
    let segments = Vec::from_iter(path.split('/').skip_while(is_prefix));
    IDENTITY_PATHS.contains(&&*segments.join("/"))
}

fn origin_of(url: &Url) -> String {
    url.origin().ascii_serialization()
}

fn mcp_server(slug: Slug, config: Value) -> anyhow::Result<NewSource> {
    let (server, mistakes) = Reader::read::<McpServer>(&config, "");
    let server = server
        .with_context(|| Vec::from_iter(mistakes.iter().map(ToString::to_string)).join("; "))?;
    Ok(NewSource {
        tools: vec![format!("{}*", server.prefix(&slug))],
        slug,
        is_mcp_server: true,
        config,
        trial_tool: None,
        destination: None,
        secret_name: "its token or key",
        scheme: None,
    })
}

impl Command {
    pub(super) async fn detect(&self) -> anyhow::Result<NewSource> {
        let Some(source) = self.source.as_deref().map(str::trim) else {
            return self.of_command();
        };
        let preset = Preset::named(source);
        ensure!(
            preset.is_some() || self.spec.is_none(),
            "--spec is for a preset"
        );
        let mut new = if let Some(preset) = preset {
            self.of_preset(preset)?
        } else if is_url(source) {
            let url = http_url(source).map_err(anyhow::Error::msg)?;
            with_progress(
                &format!("Looking at {}", origin_of(&url)),
                self.of_url(&url),
            )
            .await?
        } else if Path::new(source).exists() {
            self.of_spec(Spec::in_file(source)?)?
        } else {
            let presets = PRESETS.map(|preset| preset.name).join(", ");
            bail!(
                "`{source}` is no file, no URL with http:// or https://, and no preset ({presets}); a command goes after --"
            );
        };
        if let Some(base_url) = &self.base_url {
            ensure!(
                !new.is_mcp_server,
                "--base-url is for an API, and this is no OpenAPI spec"
            );
            new.config["base_url"] = base_url.as_str().into();
        }
        Ok(new)
    }

    fn slug(&self, found: Option<Slug>, otherwise: &str) -> anyhow::Result<Slug> {
        match self.name.clone().or(found) {
            Some(slug) => Ok(slug),
            None => otherwise.parse().map_err(anyhow::Error::msg),
        }
    }

    fn of_preset(&self, preset: &Preset) -> anyhow::Result<NewSource> {
        let slug = self.slug(None, preset.name)?;
        let mut config = preset.connection();
        match &self.spec {
            Some(url) if is_url(url) => config["openapi"] = json!({ "url": url }),
            Some(path) => config["openapi"] = Spec::in_file(path)?.setting,
            None => {}
        }
        let tools = preset.tools(&slug);
        Ok(NewSource {
            slug,
            is_mcp_server: false,
            config,
            trial_tool: tools.first().cloned(),
            tools,
            destination: None,
            secret_name: preset.secret,
            scheme: preset.scheme,
        })
    }

    fn of_spec(&self, spec: Spec) -> anyhow::Result<NewSource> {
        let document = read_spec(&spec.text).context("it is no OpenAPI spec")?;
        let slug = self.slug(document["info"]["title"].as_str().and_then(name_in), "api")?;
        let prefix = SourceKind::Connection.prefix(&slug);
        let options = CompileOptions {
            prefix: prefix.clone(),
            ..CompileOptions::default()
        };
        let catalog = Catalog::compile(&spec.text, &options).context("it is no OpenAPI spec")?;
        let identity = catalog
            .operations
            .iter()
            .find(|operation| is_identity_route(&operation.route));
        let spec_url = spec.setting["url"].as_str().map(Url::parse).transpose()?;
        let urls = base_urls(&catalog.servers, self.base_url.as_ref(), spec_url.as_ref());
        let urls = urls.map_err(|reason| anyhow!("{reason}; that is --base-url here"))?;
        Ok(NewSource {
            slug,
            is_mcp_server: false,
            config: json!({"openapi": spec.setting, "auth": auth::of_spec(&catalog.security)}),
            tools: vec![format!("{prefix}*")],
            destination: urls.first().map(origin_of),
            trial_tool: identity.map(|operation| operation.name.to_string()),
            secret_name: "its token or key",
            scheme: None,
        })
    }

    async fn of_url(&self, url: &Url) -> anyhow::Result<NewSource> {
        let client = http_client(Duration::from_secs(30))?;
        let response = client.get(url.clone()).header(ACCEPT, "*/*").send().await;
        let response = response.map_err(|error| {
            anyhow!(
                "cannot reach {}: {}",
                origin_of(url),
                anyhow::Error::new(error).root_cause()
            )
        })?;
        let status = response.status();
        let is_stream = response
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"));
        if !is_stream {
            if let Some(spec) = spec_in(url, response).await {
                return self.of_spec(spec);
            }
            ensure!(
                !has_spec_extension(Path::new(url.path())),
                "that URL gives no OpenAPI spec (its status is {status}); if it needs a login, download the spec and give the file"
            );
            if !url.path().trim_end_matches('/').ends_with("/mcp")
                && let Some(spec) = find_spec_below(&client, url).await
            {
                return self.of_spec(spec);
            }
            // An MCP server answers a GET with a stream or a refusal. Nothing is posted to a page, or to what is not there.
            let is_refusal = status.is_client_error() && status != StatusCode::NOT_FOUND;
            ensure!(
                is_refusal
                    || url.path().contains("mcp")
                    || url.host_str().is_some_and(|host| host.starts_with("mcp.")),
                "that URL is neither an OpenAPI spec nor an MCP server (its status is {status}); give the URL of the spec itself"
            );
        }
        let host = match url.host() {
            Some(Host::Domain(domain)) if domain != "localhost" => name_in(domain),
            _ => None,
        };
        let auth = server_auth(&client, url).await;
        mcp_server(
            self.slug(host, "server")?,
            json!({"url": url.as_str(), "auth": auth}),
        )
    }

    /// It is read as an entry of a client's file, which makes its paths absolute and lets its sandbox read them.
    fn of_command(&self) -> anyhow::Result<NewSource> {
        let (command, args) = self
            .command
            .split_first()
            .context("give a source, or a command after --")?;
        let file = json!({"mcpServers": {"server": {"command": command, "args": args}}});
        let local = Local::new(&[], std::env::current_dir()?);
        let file = import::read(&file.to_string(), &local, self.allow_write)
            .map_err(anyhow::Error::msg)?;
        let entry = file
            .entries
            .into_iter()
            .next()
            .context("the command cannot be read")?;
        entry.warnings.iter().for_each(|warning| warn(warning));
        let mut words = self
            .command
            .iter()
            .filter_map(|word| word.rsplit('/').next());
        let program = words.find(|word| !word.starts_with('-') && !RUNNERS.contains(word));
        let slug = self.slug(program.and_then(name_in), "server")?;
        mcp_server(slug, entry.config.map_err(anyhow::Error::msg)?)
    }
}

async fn spec_in(url: &Url, response: reqwest::Response) -> Option<Spec> {
    let body = http::Response::from(response.error_for_status().ok()?).into_body();
    let body = collect(body, MAX_SPEC_LEN, None).await.ok()?;
    let text = decode_text(&body).ok()?;
    let document = read_spec(&text).ok()?;
    let is_spec = document
        .get("openapi")
        .or(document.get("swagger"))
        .is_some();
    is_spec.then(|| Spec {
        setting: json!({"url": url.as_str()}),
        text: text.into(),
    })
}

async fn find_spec_below(client: &Client, base: &Url) -> Option<Spec> {
    let mut folders = vec![base.path().trim_end_matches('/')];
    // An API's own path, such as `/api/v1`, often has its spec at the root.
    folders.extend(base.path().starts_with("/api").then_some(""));
    let paths = folders
        .iter()
        .flat_map(|folder| USUAL_SPEC_PATHS.map(|name| format!("{folder}/{name}")));
    for path in paths {
        let mut url = base.clone();
        url.set_path(&path);
        let response = client
            .get(url.clone())
            .timeout(Duration::from_secs(30))
            .send()
            .await
            .ok()?;
        if let Some(spec) = spec_in(&url, response).await {
            return Some(spec);
        }
    }
    None
}

/// The `auth` that an MCP server's refusal of a ping asks for.
async fn server_auth(client: &Client, url: &Url) -> Value {
    let ping = client
        .post(url.clone())
        .header(ACCEPT, "application/json, text/event-stream");
    let response = ping
        .json(&json!({"jsonrpc": "2.0", "id": 1, "method": "ping"}))
        .send()
        .await;
    let is_refused = |response: &reqwest::Response| {
        [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&response.status())
    };
    let Some(refusal) = response.ok().filter(is_refused) else {
        return json!({"type": "none"});
    };
    let challenge = refusal
        .headers()
        .get(WWW_AUTHENTICATE)
        .and_then(|value| value.to_str().ok());
    let mut has_issuer = challenge.is_some_and(|challenge| challenge.contains("resource_metadata"));
    let origin = url.origin().ascii_serialization();
    for document in [
        &format!("oauth-protected-resource{}", url.path()),
        "oauth-protected-resource",
        "oauth-authorization-server",
    ] {
        if !has_issuer
            && let Ok(response) = client
                .get(format!("{origin}/.well-known/{document}"))
                .send()
                .await
        {
            let metadata: Value = response.json().await.unwrap_or_default();
            has_issuer = metadata
                .get("authorization_servers")
                .or(metadata.get("issuer"))
                .is_some();
        }
    }
    json!({"type": if has_issuer { "oauth2" } else { "bearer" }})
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_whole_path_says_who_is_calling() {
        for route in [
            "GET /user",
            "GET /api/v1/users/me",
            "GET /rest/api/3/myself",
        ] {
            assert!(super::is_identity_route(route), "{route}");
        }
        for route in ["GET /v1/enrich/user", "POST /me", "GET /{id}/me"] {
            assert!(!super::is_identity_route(route), "{route}");
        }
    }

    #[test]
    fn a_name_is_the_first_word_that_says_which_source_it_is() {
        for (text, name) in [
            ("Gitea API", Some("gitea")),
            ("mcp.linear.app", Some("linear")),
            ("server-filesystem@1.2", Some("filesystem")),
            ("2024 API", None),
        ] {
            assert_eq!(super::name_in(text).as_ref().map(super::Slug::as_str), name);
        }
    }
}
