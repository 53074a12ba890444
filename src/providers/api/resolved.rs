//! A source's settings laid over its spec: where requests go, and how they prove themselves.

use url::Url;

use super::{SpecOrigin, StoredSource};
use crate::config::{Auth, Diagnostic, Flow, HttpUrl, KeyLocation, OAuth, Source};
use crate::openapi::{Catalog, Security, base_urls};
use crate::providers::AuthScheme;
use crate::upstream::oauth::Registration;
use crate::upstream::{Origin, Placement};

pub struct Target {
    pub origin: Origin,
    /// Without a slash at its end.
    pub base_path: String,
    pub base_query: String,
    /// Whether it may be sent the credentials.
    pub is_trusted: bool,
}

pub struct ResolvedSource {
    /// One for each of the catalog's servers.
    pub targets: Vec<Target>,
    pub access: AuthScheme,
    /// The origins that are sent a secret, sorted.
    pub hosts: Vec<String>,
    pub warnings: Vec<String>,
    /// Why no request may be sent. It fails a write. A source that was stored before keeps its tools, and their calls fail.
    pub hazard: Option<Diagnostic>,
}

impl ResolvedSource {
    /// A problem's path is relative to the source.
    pub fn new(stored: &StoredSource, catalog: &Catalog) -> Result<Self, Diagnostic> {
        let source = &stored.source;
        let spec_url = if let SpecOrigin::Url(url) = &stored.state.spec {
            Some(&url.url)
        } else {
            None
        };
        let base_url = source.base_url.as_ref().map(|base| &base.url);
        let urls = base_urls(&catalog.servers, base_url, spec_url)
            .map_err(|message| Diagnostic::new("base_url", message))?;

        let has_secrets = source.auth != Auth::None || !source.secrets.headers.is_empty();
        let written: Vec<_> = base_url
            .or(spec_url)
            .into_iter()
            .map(|url| url.origin().ascii_serialization())
            .collect();
        let is_written = |origin: &str| {
            written
                .iter()
                .chain(&source.allowed_hosts)
                .any(|known| known.trim_end_matches('/').eq_ignore_ascii_case(origin))
        };
        let is_in_the_clear =
            |url: &Url| url.scheme() == "http" && !is_written(&url.origin().ascii_serialization());
        let mut hazard =
            (has_secrets && is_in_the_clear(&urls[0])).then(|| in_the_clear("base_url", &urls[0]));
        let (mut targets, mut hosts, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
        for url in &urls {
            let (origin, host) = (
                url.origin().ascii_serialization(),
                url.host_str().unwrap_or_default(),
            );
            let names_it = |allowed: &String| {
                let with_port =
                    format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
                [host, &with_port, &origin]
                    .iter()
                    .any(|name| name.eq_ignore_ascii_case(allowed.trim_end_matches('/')))
            };
            let is_named = source.allowed_hosts.iter().any(names_it) && !is_in_the_clear(url);
            let is_trusted = url.origin() == urls[0].origin() || is_named;
            if is_trusted {
                hosts.push(origin);
            } else if has_secrets {
                let entry = if is_in_the_clear(url) { &origin } else { host };
                warnings.push(format!(
                    "some operations go to {origin}, without credentials; add `{entry}` to `allowed_hosts` to send them"
                ));
            }
            targets.push(Target {
                origin: Origin::of(url).ok_or_else(|| {
                    Diagnostic::new("base_url", format!("`{host}` is not a host"))
                })?,
                base_path: url.path().trim_end_matches('/').to_owned(),
                base_query: url.query().unwrap_or_default().to_owned(),
                is_trusted,
            });
        }
        hosts.sort();
        hosts.dedup();
        warnings.dedup();

        let access = match &source.auth {
            Auth::None => AuthScheme::Open,
            Auth::Bearer => AuthScheme::Secret(Placement::Bearer),
            Auth::Basic { username } => AuthScheme::Secret(Placement::Basic {
                username: username.clone(),
            }),
            Auth::ApiKey { location, name } => AuthScheme::Secret(key_placement(
                *location,
                name.as_deref(),
                &catalog.security,
            )?),
            Auth::Oauth2(config) => {
                let registration =
                    registration(config, source, &catalog.security, &urls[0], &hosts)?;
                let endpoints = [
                    (
                        "auth.token_url",
                        &config.token_url,
                        Some(&registration.token_url),
                    ),
                    (
                        "auth.authorization_url",
                        &config.authorization_url,
                        registration.authorization_url.as_ref(),
                    ),
                ];
                for (key, given, url) in endpoints {
                    let url = url.filter(|url| given.is_none() && is_in_the_clear(url));
                    hazard = hazard.or(url.map(|url| in_the_clear(key, url)));
                }
                hosts.push(registration.token_url.origin().ascii_serialization());
                AuthScheme::OAuth(Box::new(registration))
            }
        };
        warnings.extend(access.missing_secret(source).map(str::to_owned));
        let hazard = hazard.or_else(|| moved(&stored.state.hosts, &hosts));
        Ok(Self {
            targets,
            access,
            hosts,
            warnings,
            hazard,
        })
    }
}

fn in_the_clear(key: &str, url: &Url) -> Diagnostic {
    let origin = url.origin().ascii_serialization();
    Diagnostic::new(
        key,
        format!(
            "the spec would have the credential sent unencrypted to {origin}; set `{key}`, to that URL if you mean it"
        ),
    )
}

/// A stored source goes only to the hosts that it was saved with, however this version reads its spec.
fn moved(saved: &[String], origins: &[String]) -> Option<Diagnostic> {
    let new = origins
        .iter()
        .find(|origin| !saved.is_empty() && !is_among(origin, saved))?;
    Some(Diagnostic::new(
        "base_url",
        format!("its requests would now go to {new}; set `base_url`, or save the source again"),
    ))
}

/// Whether `origin` is one of `known`, or the same host as one that is plain `http`, now on `https`.
pub fn is_among(origin: &str, known: &[String]) -> bool {
    let host_on = |scheme: &str, origin: &str| {
        Url::parse(origin)
            .ok()
            .filter(|url| url.scheme() == scheme)?
            .host_str()
            .map(str::to_owned)
    };
    let secure_host = host_on("https", origin);
    known.iter().any(|known| {
        known == origin || (secure_host.is_some() && host_on("http", known) == secure_host)
    })
}

fn key_placement(
    location: Option<KeyLocation>,
    name: Option<&str>,
    security: &Security,
) -> Result<Placement, Diagnostic> {
    let mut schemes = security.api_keys.iter().filter(|(declared_at, declared)| {
        location.is_none_or(|location| location == *declared_at)
            && name.is_none_or(|name| name.eq_ignore_ascii_case(declared))
    });
    let (location, name) = match (name, schemes.next(), schemes.next()) {
        (Some(name), scheme, _) => (
            location
                .or(scheme.map(|(location, _)| *location))
                .unwrap_or(KeyLocation::Header),
            name,
        ),
        (None, Some((location, name)), None) => (*location, name.as_str()),
        _ => {
            return Err(Diagnostic::new(
                "auth",
                "set `in` and `name`: the spec does not declare exactly one API key",
            ));
        }
    };
    Placement::of_key(location, name)
}

fn registration(
    config: &OAuth,
    source: &Source,
    security: &Security,
    base: &Url,
    hosts: &[String],
) -> Result<Registration, Diagnostic> {
    let (for_clients, for_people) = (
        security.client_credentials_token_url.as_ref(),
        security.authorization_code_urls.as_ref(),
    );
    let flow = match (
        config.flow,
        &config.authorization_url,
        for_clients,
        for_people,
    ) {
        (Some(flow), ..) => flow,
        (None, Some(_), ..) | (None, None, None, Some(_)) => Flow::AuthorizationCode,
        (None, None, _, None) => Flow::ClientCredentials,
        _ => {
            return Err(Diagnostic::new(
                "auth",
                "the spec offers two flows: set `flow` to client_credentials or authorization_code",
            ));
        }
    };
    let endpoint = |key: &str, given: &Option<HttpUrl>, declared: Option<&String>| {
        let declared = || {
            base.join(declared?)
                .ok()
                .filter(|url| Origin::of(url).is_some())
        };
        let url = given
            .as_ref()
            .map(|given| given.url.clone())
            .or_else(declared);
        url.ok_or_else(|| {
            Diagnostic::new(
                "auth",
                format!("set `{key}`: the spec does not declare one for this flow"),
            )
        })
    };
    let (declared_authorization, declared_token) = for_people
        .map(|(authorization, token)| (authorization, token))
        .unzip();
    let (authorization_url, declared_token) = match flow {
        Flow::ClientCredentials => (None, for_clients),
        Flow::AuthorizationCode => (
            Some(endpoint(
                "authorization_url",
                &config.authorization_url,
                declared_authorization,
            )?),
            declared_token,
        ),
    };
    let token_url = endpoint("token_url", &config.token_url, declared_token)?;
    Ok(Registration::new(
        config,
        source.secrets.auth.as_ref(),
        token_url,
        authorization_url,
        hosts,
    ))
}
