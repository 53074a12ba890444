//! Masks the secrets that an upstream echoes, so that a caller never sees them.

use std::borrow::Cow;

use memchr::memmem::Finder;

use crate::openapi::encode_component;

const MASKED: &[u8] = b"[masked]";
/// A shorter secret can occur inside ordinary words, so it is masked only where it stands alone.
const DISTINCTIVE_LEN: usize = 8;

/// Finds secrets in the encodings that an upstream may echo them in: as sent, in a URL, and in a JSON string.
#[derive(Default)]
pub struct Redactor(Vec<Finder<'static>>);

impl Redactor {
    pub fn new(secrets: impl IntoIterator<Item = String>) -> Self {
        let mut needles: Vec<String> = secrets
            .into_iter()
            .filter(|secret| !secret.is_empty())
            .flat_map(encodings)
            .collect();
        // Longest first, so that masking a short needle cannot break up a longer one that contains it.
        needles.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        needles.dedup();
        let finders = needles
            .iter()
            .map(|needle| Finder::new(needle).into_owned());
        Self(finders.collect())
    }

    /// The length of the longest text that it masks.
    pub fn max_match_len(&self) -> usize {
        self.0.first().map_or(0, |finder| finder.needle().len())
    }

    pub fn finds(&self, text: &[u8]) -> bool {
        self.0
            .iter()
            .any(|finder| match_offsets(finder, text).next().is_some())
    }

    /// Copies `text` only if it contains a secret.
    pub fn redact<'a>(&self, mut text: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
        for finder in &self.0 {
            let mut masked = Vec::new();
            let mut copied = 0;
            for start in match_offsets(finder, &text) {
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

/// The secret itself, and what common URL and JSON encoders make of it.
fn encodings(secret: String) -> [String; 9] {
    let in_url = percent_encoded(&secret);
    let in_form = url::form_urlencoded::byte_serialize(secret.as_bytes()).collect();
    let quoted = serde_json::Value::from(&*secret).to_string();
    let in_json = &quoted[1..quoted.len() - 1];
    [
        in_url.replace("%2F", "/"),
        in_url.replace("%20", "+"),
        with_lower_case_escapes(&in_url),
        in_url,
        in_form,
        in_json.replace('/', "\\/"),
        with_html_safe_escapes(in_json),
        in_json.to_owned(),
        secret,
    ]
}

pub(super) fn percent_encoded(text: &str) -> String {
    let mut out = String::new();
    encode_component(&mut out, text);
    out
}

fn with_lower_case_escapes(in_url: &str) -> String {
    let mut parts = in_url.split('%');
    let mut out = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (hex, rest) = part.split_at(2);
        out.push('%');
        out.push_str(&hex.to_lowercase());
        out.push_str(rest);
    }
    out
}

/// Some JSON encoders write the characters that are special in HTML as `\uXXXX`.
fn with_html_safe_escapes(in_json: &str) -> String {
    let mut out = in_json.to_owned();
    for special in "&'+<=>".chars() {
        out = out.replace(special, &format!("\\u{:04x}", special as u32));
    }
    out
}

fn match_offsets<'a>(finder: &'a Finder<'_>, text: &'a [u8]) -> impl Iterator<Item = usize> {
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
    fn every_encoding_of_an_echo_is_masked() {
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
    fn a_short_secret_is_not_masked_inside_other_words() {
        assert_eq!(
            redact("test", "latest tests ?key=test"),
            "latest tests ?key=[masked]"
        );
    }
}
