//! Which stored secrets a write keeps when it leaves them out.

use crate::config::{Diagnostic, McpServer};
use crate::providers::api::is_among;
use crate::providers::remote::StoredServer;

/// Copies to `new` the id, state and secrets of `old` that still apply. Returns a diagnostic for each secret that has
/// to be given again.
pub fn carry_over(new: &mut StoredServer, old: &StoredServer) -> Vec<Diagnostic> {
    new.id = old.id;
    new.workspace = old.workspace;
    new.state = old.state.clone();
    new.accepted = old.accepted;
    let kept_secrets = new.config.source.keep_secrets(&old.config.source);
    let diagnostics = check_kept_secrets(kept_secrets, &old.hosts(), &new.hosts());
    let McpServer {
        process, source, ..
    } = &mut new.config;
    for (name, secret) in old
        .config
        .source
        .secrets
        .env
        .iter()
        .filter(|(name, _)| process.has_secret(name))
    {
        source
            .secrets
            .env
            .entry(name.clone())
            .or_insert_with(|| secret.clone());
    }

    if new.prefix() != old.prefix() {
        new.state.names.clear();
    }
    if new.config.url != old.config.url || new.config.source.auth != old.config.source.auth {
        new.state.oauth = None;
    }
    // The secret of a dynamically registered OAuth client lasts as long as the OAuth state that it belongs to.
    new.config.source.secrets.registered = match new.state.oauth {
        Some(_) => old.config.source.secrets.registered.clone(),
        None => None,
    };
    diagnostics
}

/// A secret that a write leaves out is kept only if it is sent to no new host. `kept` has the paths of those secrets.
pub fn check_kept_secrets(
    kept: Vec<String>,
    old_hosts: &[String],
    hosts: &[String],
) -> Vec<Diagnostic> {
    let Some(host) = hosts.iter().find(|host| !is_among(host, old_hosts)) else {
        return Vec::new();
    };
    kept.into_iter()
        .map(|path| {
            Diagnostic::new(
                path,
                format!("give the secret again: it would now be sent to {host}"),
            )
        })
        .collect()
}
