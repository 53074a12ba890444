//! Chooses a new source's `auth`, and gets its secret.

use std::io::{self, IsTerminal};

use anyhow::{Context, bail, ensure};
use clap::ValueEnum;
use serde_json::{Value, json};

use super::{Command, NewSource};
use crate::cli::variable;
use crate::config::KeyLocation;
use crate::openapi::Security;
use crate::store::read_text;

/// Of the schemes that a spec offers, the one that needs only a pasted secret and keeps that out of URLs.
pub fn of_spec(security: &Security) -> Value {
    let offers = |scheme: &str| {
        security
            .http_schemes
            .iter()
            .any(|offered| offered == scheme)
    };
    let keys = || security.api_keys.iter();
    let api_key = |(location, name): &(KeyLocation, String)| json!({"type": "api_key", "in": location.name(), "name": name});
    // Swagger 2 has no other way to declare a bearer token.
    let has_authorization = keys().any(|(_, name)| name.eq_ignore_ascii_case("authorization"));
    let has_oauth = security.authorization_code_urls.is_some()
        || security.client_credentials_token_url.is_some();
    let header_key = keys().find(|(location, _)| *location == KeyLocation::Header);
    match header_key {
        _ if has_authorization || (offers("bearer") && !has_oauth) => json!({"type": "bearer"}),
        Some(key) => api_key(key),
        None if offers("bearer") => json!({"type": "bearer"}),
        None if offers("basic") => json!({"type": "basic"}),
        None => keys().next().map_or(json!({"type": "none"}), api_key),
    }
}

/// `None` if there is no terminal to ask on.
fn ask(question: &str) -> anyhow::Result<Option<String>> {
    if !io::stdin().is_terminal() {
        return Ok(None);
    }
    let answer = rpassword::prompt_password(format!("{question} (it is not shown): "))?;
    Ok(Some(answer.trim().to_owned()))
}

fn in_authorization(secret: &str) -> Value {
    json!({"type": "api_key", "in": "header", "name": "Authorization", "secret": secret})
}

/// People copy a token along with the word before it.
fn with_secret(mut auth: Value, scheme: Option<&str>, secret: &str) -> Value {
    let is_bearer = auth["type"] == "bearer";
    auth["secret"] = match (secret.split_once(' '), scheme) {
        (Some((word, token)), _) if is_bearer && word.eq_ignore_ascii_case("bearer") => {
            token.trim().into()
        }
        (Some(_), _) if is_bearer => return in_authorization(secret),
        (None, Some(scheme)) if auth["name"] == "Authorization" => {
            format!("{scheme} {secret}").into()
        }
        _ => secret.into(),
    };
    auth
}

impl Command {
    pub(super) fn complete_auth(&self, source: &mut NewSource) -> anyhow::Result<()> {
        if !self.command.is_empty() {
            return self.add_variables(source);
        }
        let given = self.given_secret()?;
        let auth = self.chosen_auth(source, given.is_some());
        let kind = auth["type"].as_str().unwrap_or_default();
        if let Some(origin) = source.destination.as_ref().filter(|_| kind != "none") {
            eprintln!("Its calls, with the secret, go to {origin}.");
        }
        let secret = match (given, kind) {
            (Some(secret), _) => secret,
            (None, "none") => String::new(),
            (None, "oauth2") if self.client_id.is_none() => String::new(),
            (None, "oauth2") => {
                ask("The client's secret, or nothing if it has none")?.unwrap_or_default()
            }
            (None, _) => {
                let what = if kind == "basic" {
                    "name:password"
                } else {
                    source.secret_name
                };
                let Some(secret) = ask(&format!("For {}, enter {what}", source.slug))? else {
                    bail!(
                        "{} needs {what}; give that with --secret-env NAME or --secret-file FILE, or use --auth none",
                        source.slug
                    );
                };
                ensure!(
                    !secret.is_empty(),
                    "no secret was entered; to add it without one, use --auth none"
                );
                secret
            }
        };
        if kind == "none" {
            ensure!(secret.is_empty(), "--auth none takes no secret");
            source.trial_tool = None;
        }
        source.config["auth"] = if secret.is_empty() {
            auth
        } else {
            with_secret(auth, source.scheme, &secret)
        };
        Ok(())
    }

    fn chosen_auth(&self, source: &NewSource, has_secret: bool) -> Value {
        let detected = &source.config["auth"];
        if let Some(header) = &self.key_header {
            return json!({"type": "api_key", "in": "header", "name": header});
        }
        if let Some(client_id) = &self.client_id {
            return json!({"type": "oauth2", "client_id": client_id});
        }
        match self.auth.and_then(|kind| kind.to_possible_value()) {
            Some(kind) if detected["type"] != kind.get_name() => json!({"type": kind.get_name()}),
            // Whoever has a secret at hand means it to be sent.
            None if has_secret && (detected["type"] == "none" || detected["type"] == "oauth2") => {
                json!({"type": "bearer"})
            }
            _ => detected.clone(),
        }
    }

    fn given_secret(&self) -> anyhow::Result<Option<String>> {
        let text = match (&self.secret_env, &self.secret_file) {
            // The message does not quote the name, which may be the secret itself.
            (Some(name), _) => variable(name)
                .context("--secret-env takes the name of an environment variable that is set")?,
            (_, Some(path)) if path.as_os_str() == "-" => io::read_to_string(io::stdin())?,
            (_, Some(path)) => {
                read_text(path).with_context(|| format!("cannot read {}", path.display()))?
            }
            (None, None) => return Ok(None),
        };
        ensure!(!text.trim().is_empty(), "the secret is empty");
        Ok(Some(text.trim().to_owned()))
    }

    fn add_variables(&self, source: &mut NewSource) -> anyhow::Result<()> {
        for name in &self.env {
            ensure!(
                !name.contains('='),
                "--env takes only a name, because any user can read a command line; set the variable first"
            );
            let value = match variable(name) {
                Some(value) => value,
                None => ask(name)?
                    .with_context(|| format!("the environment variable {name} is not set"))?,
            };
            source.config["env"][name] = json!({ "secret": value });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pasted_secret_is_sent_with_one_scheme() {
        let bearer = || json!({"type": "bearer"});
        assert_eq!(
            with_secret(bearer(), None, "Bearer a"),
            json!({"type": "bearer", "secret": "a"})
        );
        assert_eq!(
            with_secret(bearer(), None, "Token a"),
            in_authorization("Token a")
        );
        for pasted in ["a", "Bot a"] {
            assert_eq!(
                with_secret(in_authorization(""), Some("Bot"), pasted),
                in_authorization("Bot a")
            );
        }
    }
}
