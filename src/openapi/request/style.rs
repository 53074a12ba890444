//! OpenAPI's parameter styles: how an array or an object is spelled in a path, a query, a header or a form.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode_byte, utf8_percent_encode};
use serde_json::Value;

use super::Location;
use crate::json::Json;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// Appends `text` so that it stays one component wherever it stands in a URL.
pub fn encode_component(out: &mut String, text: &str) {
    out.extend(utf8_percent_encode(text, RESERVED));
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// `form` in a query or cookie, `simple` in a path or header.
    Form {
        explode: bool,
    },
    Delimited(u8),
    DeepObject,
    Label {
        explode: bool,
    },
    Matrix {
        explode: bool,
    },
    /// A parameter whose `content` is JSON.
    Json,
}

impl Style {
    /// From a parameter object or an encoding object of OpenAPI 3.
    pub fn declared(object: &Value, location: Location) -> Self {
        let explode = object["explode"].as_bool();
        let is_pairs = matches!(location, Location::Query | Location::Cookie);
        match object["style"].as_str() {
            Some("deepObject") => Self::DeepObject,
            Some("spaceDelimited") if explode != Some(true) => Self::Delimited(b' '),
            Some("pipeDelimited") if explode != Some(true) => Self::Delimited(b'|'),
            Some("label") => Self::Label {
                explode: explode == Some(true),
            },
            Some("matrix") => Self::Matrix {
                explode: explode == Some(true),
            },
            Some("simple") => Self::Form {
                explode: explode == Some(true),
            },
            _ => Self::Form {
                explode: explode.unwrap_or(is_pairs),
            },
        }
    }

    /// Appends `name=value` pairs joined by `&`, after an `&` unless `out` is empty. An empty array gives none.
    pub fn write_pairs(self, out: &mut String, name: &str, value: Json<'_>) {
        match self {
            _ if value.is_null() => {}
            Self::Json => encode_component(start_pair(out, name), &value.to_json()),
            _ if value.scalar_text().is_some() => {
                encode_component(start_pair(out, name), &value.text())
            }
            Self::DeepObject => {
                value
                    .items()
                    .enumerate()
                    .for_each(|(at, item)| self.write_pairs(out, &format!("{name}[{at}]"), item));
                value.members().for_each(|(key, member)| {
                    self.write_pairs(out, &format!("{name}[{key}]"), member)
                });
            }
            Self::Form { explode: true } => {
                present(value).for_each(|(key, part)| {
                    encode_component(start_pair(out, key.unwrap_or(name)), &part.text())
                });
            }
            _ if present(value).next().is_none() => {}
            _ => join(
                start_pair(out, name),
                value,
                self.separator(),
                ",",
                encode_component,
            ),
        }
    }

    pub fn write_path(self, out: &mut String, name: &str, value: Json<'_>) {
        let between = |explode| if explode { "=" } else { "," };
        match self {
            Self::Json => encode_component(out, &value.to_json()),
            Self::Label { explode } => {
                out.push('.');
                join(
                    out,
                    value,
                    if explode { "." } else { "," },
                    between(explode),
                    encode_component,
                );
            }
            Self::Matrix { explode } => {
                let mut pairs = String::new();
                Self::Form { explode }.write_pairs(&mut pairs, name, value);
                out.extend(pairs.split_terminator('&').flat_map(|pair| [";", pair]));
            }
            _ => join(
                out,
                value,
                self.separator(),
                between(self == Self::Form { explode: true }),
                encode_component,
            ),
        }
    }

    pub fn write_header(self, out: &mut String, value: Json<'_>) {
        match self {
            Self::Json => out.push_str(&value.to_json()),
            Self::Delimited(byte) => join(
                out,
                value,
                &char::from(byte).to_string(),
                ",",
                String::push_str,
            ),
            _ => join(
                out,
                value,
                ",",
                if self == (Self::Form { explode: true }) {
                    "="
                } else {
                    ","
                },
                String::push_str,
            ),
        }
    }

    fn separator(self) -> &'static str {
        if let Self::Delimited(byte) = self {
            percent_encode_byte(byte)
        } else {
            ","
        }
    }
}

fn start_pair<'a>(out: &'a mut String, name: &str) -> &'a mut String {
    out.push_str(if out.is_empty() { "" } else { "&" });
    encode_component(out, name);
    out.push('=');
    out
}

/// An array's items, or an object's members with their keys, without the nulls.
fn present(value: Json<'_>) -> impl Iterator<Item = (Option<&str>, Json<'_>)> {
    let parts = value
        .items()
        .map(|item| (None, item))
        .chain(value.members().map(|(key, member)| (Some(key), member)));
    parts.filter(|(_, part)| !part.is_null())
}

/// `after_key` stands between a key and its value, unless it is a comma, which stands for `separator`.
fn join(
    out: &mut String,
    value: Json<'_>,
    separator: &str,
    after_key: &str,
    write: fn(&mut String, &str),
) {
    write(out, value.scalar_text().unwrap_or_default());
    for (index, (key, part)) in present(value).enumerate() {
        out.push_str(if index > 0 { separator } else { "" });
        if let Some(key) = key {
            write(out, key);
            out.push_str(if after_key == "," {
                separator
            } else {
                after_key
            });
        }
        write(out, &part.text());
    }
}
