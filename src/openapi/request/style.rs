//! OpenAPI's parameter styles: how an array or an object is serialized in a path, a query, a header or a form.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode_byte, utf8_percent_encode};
use serde_json::Value;

use super::Location;
use crate::json::Json;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// Appends `text` so that it stays one component anywhere in a URL.
pub fn encode_component(out: &mut String, text: &str) {
    if text
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    {
        out.push_str(text);
    } else {
        out.extend(utf8_percent_encode(text, RESERVED));
    }
}

/// A slash that would follow an empty segment is encoded, because servers that merge slashes would drop that segment.
fn encode_segments(out: &mut String, text: &str, max_slashes: u8) {
    let mut segment = String::new();
    let mut slashes = 0;
    for (index, part) in text.split('/').enumerate() {
        if index > 0 && !segment.is_empty() && slashes < max_slashes {
            out.push_str(&segment);
            segment.clear();
            out.push('/');
            slashes += 1;
        } else if index > 0 {
            segment.push_str("%2F");
        }
        encode_component(&mut segment, part);
    }
    out.push_str(&segment);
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
    /// A path value whose slashes separate segments.
    Segments {
        /// Azure's resource ids start with a slash, which its path keys also have.
        trims_slash: bool,
        /// More would lead to another operation.
        max_slashes: u8,
    },
    /// A parameter whose `content` is JSON.
    Json,
}

impl Style {
    /// From a parameter object or an encoding object of OpenAPI 3.
    pub fn declared(object: &Value, location: Location) -> Self {
        let explode = object["explode"].as_bool();
        let explodes_by_default = matches!(location, Location::Query | Location::Cookie);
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
                explode: explode.unwrap_or(explodes_by_default),
            },
        }
    }

    /// Appends `name=value` pairs joined by `&`, after an `&` unless `out` is empty. An empty array gives none.
    pub fn write_pairs(self, out: &mut String, name: &str, value: Json<'_>) {
        match self {
            _ if value.is_null() => {}
            Self::Json => write_pair(out, name, &value.to_json()),
            _ if value.scalar_text().is_some() => write_pair(out, name, &value.text()),
            Self::DeepObject => {
                for (index, item) in value.items().enumerate() {
                    self.write_pairs(out, &format!("{name}[{index}]"), item);
                }
                for (key, member) in value.members() {
                    self.write_pairs(out, &format!("{name}[{key}]"), member);
                }
            }
            Self::Form { explode: true } => {
                for (key, entry) in non_null_entries(value) {
                    match key {
                        Some(key) if entry.is_array() => self.write_pairs(out, key, entry),
                        _ => write_pair(out, key.unwrap_or(name), &entry.text()),
                    }
                }
            }
            _ if non_null_entries(value).next().is_none() => {}
            _ => {
                start_pair(out, name);
                let separator = self.separator();
                join(out, value, separator, separator, encode_component);
            }
        }
    }

    pub fn write_path(self, out: &mut String, name: &str, value: Json<'_>) {
        match self {
            Self::Json => encode_component(out, &value.to_json()),
            Self::Segments {
                trims_slash,
                max_slashes,
            } => {
                let mut text = String::new();
                join(&mut text, value, "/", "/", String::push_str);
                let trimmed = if trims_slash {
                    text.trim_start_matches('/')
                } else {
                    &text
                };
                encode_segments(out, trimmed, max_slashes);
            }
            Self::Label { explode: true } => {
                out.push('.');
                join(out, value, ".", "=", encode_component);
            }
            Self::Label { explode: false } => {
                out.push('.');
                join(out, value, ",", ",", encode_component);
            }
            Self::Matrix { explode } => {
                let mut pairs = String::new();
                Self::Form { explode }.write_pairs(&mut pairs, name, value);
                for pair in pairs.split_terminator('&') {
                    out.push(';');
                    out.push_str(pair);
                }
            }
            Self::Form { explode: true } => join(out, value, ",", "=", encode_component),
            _ => {
                let separator = self.separator();
                join(out, value, separator, separator, encode_component);
            }
        }
    }

    pub fn write_header(self, out: &mut String, value: Json<'_>) {
        match self {
            Self::Json => out.push_str(&value.to_json()),
            Self::Delimited(byte) => {
                let separator = char::from(byte).to_string();
                join(out, value, &separator, &separator, String::push_str);
            }
            Self::Form { explode: true } => join(out, value, ",", "=", String::push_str),
            _ => join(out, value, ",", ",", String::push_str),
        }
    }

    /// The separator of items in a URL.
    fn separator(self) -> &'static str {
        if let Self::Delimited(byte) = self {
            percent_encode_byte(byte)
        } else {
            ","
        }
    }
}

fn write_pair(out: &mut String, name: &str, value: &str) {
    start_pair(out, name);
    encode_component(out, value);
}

fn start_pair(out: &mut String, name: &str) {
    if !out.is_empty() {
        out.push('&');
    }
    encode_component(out, name);
    out.push('=');
}

/// An array's items, or an object's members with their keys, without the nulls.
fn non_null_entries(value: Json<'_>) -> impl Iterator<Item = (Option<&str>, Json<'_>)> {
    let items = value.items().map(|item| (None, item));
    let members = value.members().map(|(key, member)| (Some(key), member));
    items.chain(members).filter(|(_, entry)| !entry.is_null())
}

/// Writes a scalar, or a collection with `separator` between its entries and `after_key` between a key and its value.
fn join(
    out: &mut String,
    value: Json<'_>,
    separator: &str,
    after_key: &str,
    write: fn(&mut String, &str),
) {
    write(out, value.scalar_text().unwrap_or_default());
    for (index, (key, entry)) in non_null_entries(value).enumerate() {
        if index > 0 {
            out.push_str(separator);
        }
        if let Some(key) = key {
            write(out, key);
            out.push_str(after_key);
        }
        write(out, &entry.text());
    }
}
