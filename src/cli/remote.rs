//! The commands that talk to a running server's admin API.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use clap::Args;
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use super::{print, printable, warn};
use crate::config::{Diagnostic, Slug};
use crate::json::{Tape, to_yaml};
use crate::store::{DataDir, read_text};

#[derive(Args)]
pub struct Server {
    /// The running server. Its token or a workspace key is read from TOOLGATE_ADMIN_TOKEN, or else the data folder
    #[arg(
        long = "server",
        global = true,
        env = "TOOLGATE_SERVER",
        default_value = "http://127.0.0.1:8080"
    )]
    #[arg(value_name = "URL", value_parser = super::serve::http_url)]
    url: Url,
    /// The server's data folder, where it generated its admin token
    #[arg(long, global = true, env = "TOOLGATE_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[arg(skip)]
    client: OnceLock<reqwest::Client>,
}

#[derive(Debug, thiserror::Error, Deserialize)]
#[error("{} ({code})", printable(message))]
pub struct ErrorResponse {
    pub code: String,
    message: String,
    #[serde(default, rename = "problems")]
    pub diagnostics: Vec<Diagnostic>,
}

impl ErrorResponse {
    /// Whether it is certain that nothing was changed.
    pub fn is_refusal(&self) -> bool {
        !matches!(&*self.code, "UNAVAILABLE" | "INTERNAL_ERROR")
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("-")
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn print_warnings(response: &Value) {
    for warning in list(&response["warnings"]) {
        warn(text(warning));
    }
}

pub fn is_not_found(result: &anyhow::Result<Value>) -> bool {
    let Err(error) = result else {
        return false;
    };
    error
        .downcast_ref::<ErrorResponse>()
        .is_some_and(|response| response.code == "NOT_FOUND")
}

/// `read_timeout` is how long the other side may be silent.
pub fn http_client(read_timeout: Duration) -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder()
        .user_agent(crate::http::USER_AGENT)
        .connect_timeout(Duration::from_secs(10))
        .read_timeout(read_timeout)
        .build()
}

fn unreachable_error(base: &str, error: reqwest::Error) -> anyhow::Error {
    let error = anyhow::Error::new(error.without_url());
    let advice = if error.root_cause().to_string().contains("certificate") {
        "use a name in its certificate, and for a private authority set SSL_CERT_FILE"
    } else {
        "start it, or set --server"
    };
    error.context(format!("cannot reach toolgate at {base}; {advice}"))
}

impl Server {
    fn token(&self) -> anyhow::Result<String> {
        let data_dir = self
            .data_dir
            .clone()
            .unwrap_or_else(|| DataDir::default_path("toolgate"));
        let file = data_dir.join(DataDir::ADMIN_TOKEN);
        let token = std::env::var("TOOLGATE_ADMIN_TOKEN").or_else(|_| read_text(&file));
        let token = token.map_err(|_| {
            anyhow!(
                "set TOOLGATE_ADMIN_TOKEN or --data-dir: there is no token in {}",
                file.display()
            )
        })?;
        Ok(token.trim().to_owned())
    }

    fn client(&self) -> reqwest::Result<&reqwest::Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let client = http_client(Duration::from_secs(660))?;
        Ok(self.client.get_or_init(|| client))
    }

    /// Without a slash at its end.
    pub fn base(&self) -> &str {
        self.url.as_str().trim_end_matches('/')
    }

    /// Returns a response that has succeeded, with its body unread.
    pub async fn request(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> anyhow::Result<reqwest::Response> {
        let base = self.base();
        let mut request = self
            .client()?
            .request(method, format!("{base}/admin/v1/{path}"));
        if !body.is_null() {
            request = request.json(body);
        }
        let response = request
            .bearer_auth(self.token()?)
            .send()
            .await
            .map_err(|error| unreachable_error(base, error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let document = self.read_json(response).await?;
        match ErrorResponse::deserialize(&document["error"]) {
            Ok(error) => Err(error.into()),
            Err(_) => bail!("{base} answered {status}"),
        }
    }

    async fn read_json(&self, response: reqwest::Response) -> anyhow::Result<Value> {
        let status = response.status();
        let bytes = response.bytes().await.unwrap_or_default();
        let document = Tape::parse(&bytes, &mut Vec::new()).map(|tape| tape.root().to_value());
        document.map_err(|_| {
            anyhow!(
                "{} answered {status}, and is not toolgate's admin API",
                self.base()
            )
        })
    }

    pub async fn send(&self, method: Method, path: &str, body: &Value) -> anyhow::Result<Value> {
        self.read_json(self.request(method, path, body).await?)
            .await
    }

    pub async fn get(&self, path: &str) -> anyhow::Result<Value> {
        self.send(Method::GET, path, &Value::Null).await
    }

    /// `None` if there is no such thing.
    pub async fn find(&self, path: &str) -> anyhow::Result<Option<Value>> {
        match self.get(path).await {
            result if is_not_found(&result) => Ok(None),
            result => result.map(Some),
        }
    }

    /// The slug of the only workspace. `None` if there is none.
    pub async fn only_workspace(&self) -> anyhow::Result<Option<Slug>> {
        let page = self.get("workspaces?limit=10").await?;
        match &Vec::from_iter(
            list(&page["items"])
                .iter()
                .map(|workspace| text(&workspace["slug"])),
        )[..]
        {
            [] => Ok(None),
            [slug] => slug.parse().map(Some).map_err(anyhow::Error::msg),
            slugs => bail!(
                "choose a workspace, such as {}, with --workspace or TOOLGATE_WORKSPACE",
                slugs.join(" or ")
            ),
        }
    }

    /// The workspace that was named, or else the only one.
    pub async fn workspace(&self, named: Option<&Slug>) -> anyhow::Result<Slug> {
        match named {
            Some(slug) => Ok(slug.clone()),
            None => {
                let only = self.only_workspace().await?;
                only.context("there is no workspace yet; `toolgate add` makes one")
            }
        }
    }

    /// Gives `visit` the items of each page. `path` must end in `?` or `&`.
    pub async fn for_each_page(
        &self,
        path: &str,
        mut visit: impl FnMut(&[Value]) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut cursor = String::new();
        loop {
            let page = self.get(&format!("{path}cursor={cursor}")).await?;
            visit(list(&page["items"]))?;
            match page["next_cursor"].as_str() {
                Some(next) => cursor = next.to_owned(),
                None => return Ok(()),
            }
        }
    }

    /// Returns the items of every page.
    pub async fn list_all(&self, path: &str) -> anyhow::Result<Vec<Value>> {
        let mut all = Vec::new();
        let collect = |items: &[Value]| {
            all.extend_from_slice(items);
            Ok(())
        };
        self.for_each_page(path, collect).await?;
        Ok(all)
    }

    pub async fn export(&self) -> anyhow::Result<()> {
        let config = self.get("export").await?;
        print(&to_yaml(&config))
    }

    pub async fn rekey(&self) -> anyhow::Result<()> {
        let response = self.send(Method::POST, "rekey", &Value::Null).await?;
        let count = &response["encrypted"];
        print(&format!(
            "Encrypted {count} values again. Only the first key is needed now.\n"
        ))
    }

    pub async fn connect(
        &self,
        workspace: &Slug,
        source: &Slug,
        is_server: bool,
    ) -> anyhow::Result<()> {
        let request_link = async |section| {
            let path = format!("workspaces/{workspace}/{section}/{source}/connect");
            self.send(Method::POST, &path, &Value::Null).await
        };
        let section = if is_server {
            "mcp-servers"
        } else {
            "connections"
        };
        let mut result = request_link(section).await;
        if is_not_found(&result) {
            let fallback = request_link("mcp-servers").await;
            if !is_not_found(&fallback) {
                result = fallback;
            }
        }
        let link = result?;
        eprintln!(
            "Open this link in a browser. It works once, until {}.",
            text(&link["expires_at"])
        );
        print(&format!("{}\n", text(&link["connect_url"])))
    }
}
