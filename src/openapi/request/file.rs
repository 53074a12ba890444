//! Decodes a file argument: base64, or a data URL, which can also give the file's name and media type.

use std::borrow::Cow;

use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};
use percent_encoding::percent_decode_str;

use super::concrete_media_type;
use crate::json::Json;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

const MAX_NAME_LEN: usize = 1_000;

/// The workspace's file that `text` names: after `file:`, or by itself if it has an extension, which base64 cannot have.
pub fn name_in(text: &str) -> Option<&str> {
    let is_name = text.len() <= MAX_NAME_LEN
        && text.contains('.')
        && !text.contains('\n')
        && !text.starts_with("data:");
    text.strip_prefix("file:").or(is_name.then_some(text))
}

pub struct File<'a> {
    pub name: Option<Cow<'a, str>>,
    pub media_type: Option<&'a str>,
    pub bytes: Cow<'a, [u8]>,
}

impl<'a> File<'a> {
    /// `argument` is the name to use in an error message.
    pub fn decode(argument: &str, value: Json<'a>) -> Result<Self, String> {
        let text = value.as_str().unwrap_or_default();
        let data_url = text
            .strip_prefix("data:")
            .and_then(|rest| rest.split_once(','));
        let (head, data) = data_url.unwrap_or((";base64", text));
        let bytes = if head.ends_with(";base64") {
            let compact: Vec<u8> = data
                .bytes()
                .filter(|byte| !byte.is_ascii_whitespace())
                .collect();
            let decoded = BASE64.decode(compact).map_err(|error| {
                format!("`{argument}`: expected base64, a data URL or `file:NAME`, got other text ({error})")
            })?;
            decoded.into()
        } else {
            percent_decode_str(data).into()
        };
        let encoded_name = head
            .split(';')
            .find_map(|parameter| parameter.strip_prefix("name="));
        Ok(Self {
            name: encoded_name.map(|name| percent_decode_str(name).decode_utf8_lossy()),
            media_type: head.split(';').next().and_then(concrete_media_type),
            bytes,
        })
    }
}
