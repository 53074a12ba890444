//! Content blocks that are not text, in forms that clients and models accept.

use base64::prelude::*;
use serde_json::{Map, Value, json};

use super::Members;

/// The images that every model's API takes. It refuses the whole conversation for any other, or for one whose bytes are
/// not of its declared type.
const MODEL_IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];
/// Enough base64 for the 12 bytes that tell images apart.
const SIGNATURE_LEN: usize = 16;

pub fn is_model_image_type(media_type: &str) -> bool {
    MODEL_IMAGE_TYPES.contains(&media_type)
}

fn image_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', ..] => Some("image/gif"),
        [
            b'R',
            b'I',
            b'F',
            b'F',
            _,
            _,
            _,
            _,
            b'W',
            b'E',
            b'B',
            b'P',
            ..,
        ] => Some("image/webp"),
        _ => None,
    }
}

pub fn binary_block(declared_type: &str, bytes: &[u8]) -> Value {
    let data = BASE64_STANDARD.encode(bytes);
    if let Some(media_type) = image_type(bytes) {
        return json!({"type": "image", "mimeType": media_type, "data": data});
    }
    let declared_type = declared_type.to_ascii_lowercase();
    if declared_type.starts_with("audio/") {
        return json!({"type": "audio", "mimeType": declared_type, "data": data});
    }
    // Some clients would make an image of a resource with such a type.
    if is_model_image_type(&declared_type) {
        return resource_block("application/octet-stream", &data);
    }
    resource_block(&declared_type, &data)
}

fn resource_block(media_type: &str, blob: &str) -> Value {
    let resource = json!({"uri": "toolgate:result", "mimeType": media_type, "blob": blob});
    json!({"type": "resource", "resource": resource})
}

/// What a remote server's block has to be replaced with, if anything. Revision 2025-03-26 has no links.
pub(super) fn replacement(block: &Members<'_>, takes_links: bool) -> Option<Value> {
    match block.get("type")? {
        r#""image""# => replace_image(block).or_else(|| without_nulls(block)),
        r#""text""# | r#""audio""# | r#""resource""# => without_nulls(block),
        r#""resource_link""# if takes_links => without_nulls(block),
        r#""resource_link""# => {
            let mut link = members_with_values(block);
            link.shift_remove("type");
            Some(as_text(link))
        }
        // Clients reject the whole result for a type that they do not know.
        _ => Some(as_text(members_with_values(block))),
    }
}

fn as_text(members: Map<String, Value>) -> Value {
    json!({"type": "text", "text": Value::Object(members).to_string()})
}

fn members_with_values(block: &Members<'_>) -> Map<String, Value> {
    let members = block.iter().filter(|(_, value)| *value != "null");
    let members = members
        .filter_map(|(key, value)| Some((key.to_owned(), serde_json::from_str(value).ok()?)));
    members.collect()
}

/// Clients' schemas allow a block's optional members to be absent, but not null.
fn without_nulls(block: &Members<'_>) -> Option<Value> {
    block.iter().find(|(_, value)| *value == "null")?;
    let mut members = members_with_values(block);
    if block.get("type") == Some(r#""text""#) {
        members.entry("text").or_insert("".into());
    }
    Some(members.into())
}

fn replace_image(block: &Members<'_>) -> Option<Value> {
    let declared_type: String = block.parse("mimeType").unwrap_or_default();
    let data: String = block.parse("data")?;
    let signature = BASE64_STANDARD.decode(data.get(..SIGNATURE_LEN).unwrap_or(&data));
    match image_type(&signature.unwrap_or_default()) {
        Some(media_type) if media_type != declared_type => {
            Some(json!({"type": "image", "mimeType": media_type, "data": data}))
        }
        _ if is_model_image_type(&declared_type) => None,
        _ => Some(resource_block(&declared_type, &data)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_models_take_is_an_image_and_it_has_the_type_of_its_bytes() {
        for (declared, bytes, kind, media_type) in [
            ("image/png", &b"\xff\xd8\xff\xe0"[..], "image", "image/jpeg"),
            (
                "application/octet-stream",
                b"RIFF1234WEBP",
                "image",
                "image/webp",
            ),
            ("image/tiff", b"II*\0", "resource", "image/tiff"),
            (
                "image/png",
                b"II*\0",
                "resource",
                "application/octet-stream",
            ),
            ("Audio/Wav", b"RIFF1234WAVE", "audio", "audio/wav"),
        ] {
            let block = binary_block(declared, bytes);
            assert_eq!(block["type"], kind);
            assert_eq!(
                block.get("resource").unwrap_or(&block)["mimeType"],
                media_type
            );
        }
    }
}
