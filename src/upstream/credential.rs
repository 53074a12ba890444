//! Puts a credential on a request, and keeps an upstream's echo of it from the caller.

use std::borrow::Cow;
use std::sync::Arc;

use base64::prelude::*;
use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue};
use memchr::memmem::Finder;

use crate::config::{Diagnostic, KeyLocation, Secret, frames_the_message};
use crate::openapi::{UpstreamRequest, encode_component};

const MASKED: &[u8] = b"[masked]";
/// A shorter secret can occur inside ordinary words, so it is masked only where it stands alone.
const DISTINCTIVE_LEN: usize = 8;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Placement {
    Bearer,
    Basic { username: Option<String> },
    Header(HeaderName),
    Query(String),
    Cookie(String),
}

impl Placement {
    pub fn of_key(location: KeyLocation, name: &str) -> Result<Self, Diagnostic> {
        let header = name
            .parse::<HeaderName>()
            .ok()
            .filter(|header| !frames_the_message(header));
        match (location, header) {
            (KeyLocation::Query, _) if !name.is_empty() => Ok(Self::Query(name.to_owned())),
            (KeyLocation::Cookie, Some(_)) => Ok(Self::Cookie(name.to_owned())),
            (KeyLocation::Header, Some(header)) => Ok(Self::Header(header)),
            _ => Err(Diagnostic::new(
                "auth.name",
                format!("`{name}` cannot be the name of a {}", location.name()),
            )),
        }
    }
}

/// A credential as finished bytes.
pub struct Credential {
    form: Form,
    pub secret: Secret,
    pub redactor: Redactor,
}

enum Form {
    Header(HeaderName, HeaderValue),
    Query(Arc<str>),
    Cookie(String),
}

impl Credential {
    /// `None` for a secret that cannot stand in a header.
    pub fn new(placement: &Placement, secret: &Secret) -> Option<Self> {
        let text = secret.expose();
        let mut echoes = vec![text.to_owned()];
        let header = |name: &HeaderName, value: &str| {
            let mut value = HeaderValue::from_bytes(value.as_bytes()).ok()?;
            value.set_sensitive(true);
            Some(Form::Header(name.clone(), value))
        };
        let form = match placement {
            Placement::Bearer => header(&AUTHORIZATION, &format!("Bearer {text}"))?,
            Placement::Basic { username } => {
                let pair = match username {
                    Some(username) => format!("{username}:{text}"),
                    None if text.contains(':') => text.to_owned(),
                    None => format!("{text}:"),
                };
                echoes.extend(
                    text.split_once(':')
                        .filter(|_| username.is_none())
                        .map(|(_, password)| password.to_owned()),
                );
                let encoded = BASE64_STANDARD.encode(pair);
                echoes.push(encoded.clone());
                header(&AUTHORIZATION, &format!("Basic {encoded}"))?
            }
            Placement::Header(name) => {
                // As in `Authorization: Token abc`, where an upstream would echo the last word alone.
                echoes.extend(text.rsplit_once(' ').map(|(_, token)| token.to_owned()));
                header(name, text)?
            }
            Placement::Query(name) => {
                Form::Query(format!("{}={}", encoded(name), encoded(text)).into())
            }
            Placement::Cookie(name) => Form::Cookie(format!("{name}={text}")),
        };
        Some(Self {
            form,
            secret: secret.clone(),
            redactor: Redactor::new(echoes),
        })
    }

    pub fn apply(&self, request: &mut UpstreamRequest) {
        match &self.form {
            Form::Header(name, value) => drop(request.headers.insert(name, value.clone())),
            Form::Cookie(pair) => request.add_cookies(pair),
            Form::Query(pair) => {
                request.add_query(pair);
                request.query_credential = Some(Arc::clone(pair));
            }
        }
    }
}

fn encoded(text: &str) -> String {
    let mut out = String::new();
    encode_component(&mut out, text);
    out
}

/// Finds secrets in the spellings that an upstream echoes them in: as sent, in a URL, and in a JSON string.
#[derive(Default)]
pub struct Redactor(Vec<Finder<'static>>);

impl Redactor {
    pub fn new(secrets: impl IntoIterator<Item = String>) -> Self {
        let spellings = secrets
            .into_iter()
            .filter(|secret| !secret.is_empty())
            .flat_map(|secret| {
                let (in_url, quoted) = (
                    encoded(&secret),
                    serde_json::Value::from(&*secret).to_string(),
                );
                let in_json = &quoted[1..quoted.len() - 1];
                let mut escapes = in_url.split('%');
                let first = escapes.next().unwrap_or_default().to_owned();
                let lower_hex = escapes.fold(first, |text, part| {
                    format!("{text}%{}{}", part[..2].to_lowercase(), &part[2..])
                });
                let in_form = url::form_urlencoded::byte_serialize(secret.as_bytes()).collect();
                let html_safe = "&'+<=>".chars().fold(in_json.to_owned(), |text, c| {
                    text.replace(c, &format!("\\u{:04x}", c as u32))
                });
                let partly = [
                    in_url.replace("%2F", "/"),
                    in_url.replace("%20", "+"),
                    in_json.replace('/', "\\/"),
                ];
                partly.into_iter().chain([
                    in_json.to_owned(),
                    html_safe,
                    lower_hex,
                    in_form,
                    in_url,
                    secret,
                ])
            });
        let mut spellings: Vec<String> = spellings.collect();
        spellings.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        spellings.dedup();
        Self(
            spellings
                .iter()
                .map(|spelling| Finder::new(spelling).into_owned())
                .collect(),
        )
    }

    pub fn finds(&self, text: &[u8]) -> bool {
        self.0
            .iter()
            .any(|finder| places(finder, text).next().is_some())
    }

    /// Copies only when there is something to hide.
    pub fn redact<'a>(&self, mut text: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
        for finder in &self.0 {
            let (mut masked, mut copied) = (Vec::new(), 0);
            for start in places(finder, &text) {
                masked.extend_from_slice(&text[copied..start]);
                masked.extend_from_slice(MASKED);
                copied = start + finder.needle().len();
            }
            if copied > 0 {
                masked.extend_from_slice(&text[copied..]);
                text = Cow::Owned(masked);
            }
        }
        text
    }
}

fn places<'a>(finder: &'a Finder<'_>, text: &'a [u8]) -> impl Iterator<Item = usize> {
    let len = finder.needle().len();
    let is_word = |at: usize| text.get(at).is_some_and(u8::is_ascii_alphanumeric);
    finder.find_iter(text).filter(move |&start| {
        len >= DISTINCTIVE_LEN || !(is_word(start.wrapping_sub(1)) || is_word(start + len))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redact(secret: &str, text: &str) -> String {
        String::from_utf8(
            Redactor::new([secret.to_owned()])
                .redact(text.as_bytes().into())
                .into_owned(),
        )
        .unwrap()
    }

    #[test]
    fn every_spelling_of_an_echo_is_masked() {
        for echo in [
            "Ab/cd+ef=",
            "Ab%2Fcd%2Bef%3D",
            "Ab%2fcd%2bef%3d",
            "Ab/cd%2Bef%3D",
            r"Ab\/cd+ef=",
            r"Ab/cd\u002bef\u003d",
        ] {
            assert_eq!(
                redact("Ab/cd+ef=", &format!("?k={echo}&again={echo}")),
                "?k=[masked]&again=[masked]"
            );
        }
    }

    #[test]
    fn a_short_secret_does_not_spoil_the_words_that_hold_it() {
        assert_eq!(
            redact("test", "latest tests ?key=test"),
            "latest tests ?key=[masked]"
        );
    }
}
