//! `toolgate doctor`: has a running server check what it depends on, and checks its public URL from here.

use std::time::Duration;

use clap::Args;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::remote::{ErrorResponse, Server, http_client, text};
use super::{Exit, print, printable};
use crate::admin::doctor::{Check, CheckStatus};
use crate::config::{Slug, is_secure};

#[derive(Args)]
pub struct Command {
    /// Check only this workspace's login and sources [default: those of all]
    #[arg(long, env = "TOOLGATE_WORKSPACE")]
    workspace: Option<Slug>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: Server,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut checks = Vec::new();
        if let Err(error) = self.check_all(&mut checks).await {
            let advice = "Check that `toolgate serve` runs and what it logs, and --server, --workspace and the admin token.";
            self.add(
                &mut checks,
                Check::failed("server", format!("{error:#}"), advice),
            )?;
        }
        if self.json {
            print(&format!("{:#}\n", json!({ "items": checks })))?;
        }
        if checks
            .iter()
            .any(|check| check.status == CheckStatus::Failed)
        {
            return Err(Exit(1).into());
        }
        Ok(())
    }

    async fn check_all(&self, checks: &mut Vec<Check>) -> anyhow::Result<()> {
        match self.add_from(checks, "doctor").await {
            Ok(diagnosis) => self.add(
                checks,
                check_public_url(text(&diagnosis["public_url"])).await,
            )?,
            Err(error)
                if error
                    .downcast_ref()
                    .is_some_and(|error: &ErrorResponse| error.code == "FORBIDDEN") =>
            {
                let advice = "Use the operator's token to check the database, the file store, the sandbox and the public URL.";
                self.add(
                    checks,
                    Check::warning("installation", "this key reaches only a workspace", advice),
                )?;
            }
            Err(error) => return Err(error),
        }
        if checks
            .iter()
            .any(|check| check.name == "database" && check.status == CheckStatus::Failed)
        {
            return Ok(());
        }
        let workspaces = match &self.workspace {
            Some(slug) => vec![json!({ "slug": slug })],
            None => self.server.list_all("workspaces?").await?,
        };
        for workspace in workspaces {
            self.add_from(
                checks,
                &format!("workspaces/{}/doctor", text(&workspace["slug"])),
            )
            .await?;
        }
        Ok(())
    }

    /// Returns the server's response.
    async fn add_from(&self, checks: &mut Vec<Check>, path: &str) -> anyhow::Result<Value> {
        let response = self.server.send(Method::POST, path, &Value::Null).await?;
        for check in Vec::<Check>::deserialize(&response["items"])? {
            self.add(checks, check)?;
        }
        Ok(response)
    }

    /// A person sees each as it comes.
    fn add(&self, checks: &mut Vec<Check>, check: Check) -> anyhow::Result<()> {
        if !self.json {
            let status = match check.status {
                CheckStatus::Ok => "ok",
                CheckStatus::Warning => "warning",
                CheckStatus::Failed => "FAILED",
            };
            let mut lines = format!(
                "{status:8} {}: {}\n",
                check.name,
                check.detail.replace('\n', " ")
            );
            lines.extend(
                check
                    .advice
                    .iter()
                    .map(|advice| format!("{:8} {advice}\n", "")),
            );
            print(&printable(&lines))?;
        }
        checks.push(check);
        Ok(())
    }
}

async fn check_public_url(public_url: &str) -> Check {
    const NAME: &str = "public URL";
    const ADVICE: &str = "Set --public-url to the address at which clients reach toolgate, and check its DNS name, certificate and reverse proxy.";
    // This document names its own URL, so it shows that a toolgate with this public URL has answered.
    let url = format!("{public_url}/oauth/client.json");
    let fetch = async {
        let response = http_client(Duration::from_secs(10))?
            .get(&url)
            .send()
            .await?;
        anyhow::Ok(response.json::<Value>().await.unwrap_or_default())
    };
    match fetch.await {
        Err(error) => Check::failed(
            NAME,
            format!(
                "cannot reach {public_url} from here: {}",
                error.root_cause()
            ),
            ADVICE,
        ),
        Ok(document) if document["client_id"] != url => Check::failed(
            NAME,
            format!("{public_url} does not lead to toolgate"),
            ADVICE,
        ),
        Ok(_) if !Url::parse(public_url).is_ok_and(|url| is_secure(&url)) => Check::warning(
            NAME,
            format!("{public_url} is not https, so keys cross the network unencrypted"),
            "Use --tls-cert, or a reverse proxy with TLS.",
        ),
        Ok(_) => Check::passed(NAME, format!("{public_url} leads to toolgate")),
    }
}
