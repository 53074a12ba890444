//! A result that is too large for the model: what is kept of it, and the preview that takes its place.

use base64::prelude::*;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::preview::{shape, shorten, start_within};
use crate::json::{Json, Tape};
use crate::mcp::{Content, Output, as_text, binary_block};

/// About 2,000 tokens.
const MAX_PREVIEW_LEN: usize = 8 << 10;
/// The most that models' APIs take of an image, in base64. An image's tokens do not grow with its bytes.
const MAX_IMAGE_LEN: usize = 5_000_000;
const MAX_IMAGES: usize = 20;

/// A result without its wrapping.
#[derive(Serialize, Deserialize)]
pub enum WholeResult {
    Text(String),
    Binary { media_type: String, base64: String },
}

impl WholeResult {
    pub fn of(output: &Output) -> Self {
        match output {
            Output::Content {
                body: Content::Text(bytes),
                ..
            } => Self::Text(as_text(bytes).into()),
            Output::Content { body, .. } => {
                Self::of_block(Tape::from_value(&body.to_block()).root())
            }
            Output::Relayed(result) => match Tape::parse_lossy(result, &mut Vec::new()) {
                Ok(tape) => {
                    let blocks = tape.root().get("content").into_iter().flat_map(Json::items);
                    Self::of_parts(
                        &Vec::from_iter(blocks),
                        tape.root().get("structuredContent"),
                    )
                }
                Err(_) => Self::Text(as_text(result).into()),
            },
        }
    }

    fn of_block(block: Json<'_>) -> Self {
        let inner = block.get("resource").unwrap_or(block);
        let text = |key| inner.get(key).and_then(Json::as_str);
        match (text("text"), text("blob").or(text("data"))) {
            (Some(text), _) => Self::Text(text.into()),
            (None, Some(base64)) => Self::Binary {
                media_type: text("mimeType")
                    .unwrap_or("application/octet-stream")
                    .into(),
                base64: base64.into(),
            },
            (None, None) => Self::Text(block.to_json()),
        }
    }

    fn of_parts(blocks: &[Json<'_>], structured: Option<Json<'_>>) -> Self {
        let content = || Value::from_iter(blocks.iter().map(|block| block.to_value()));
        match (blocks, structured) {
            ([], Some(structured)) => Self::Text(structured.to_json()),
            ([only], Some(structured)) if repeats(*only, structured) => Self::of_block(*only),
            ([only], None) => Self::of_block(*only),
            (_, None) => Self::Text(content().to_string()),
            (_, Some(structured)) => Self::Text(
                json!({"content": content(), "structuredContent": structured.to_value()})
                    .to_string(),
            ),
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Binary { base64, .. } => base64.trim_end_matches('=').len() * 3 / 4,
        }
    }

    /// Its bytes, and their media type if it names one.
    pub fn to_file(&self) -> Option<(Bytes, Option<&str>)> {
        Some(match self {
            Self::Text(text) => (text.clone().into(), None),
            Self::Binary { media_type, base64 } => (
                BASE64_STANDARD.decode(base64).ok()?.into(),
                Some(media_type),
            ),
        })
    }
}

/// Whether a text block says the same as the structured content. Some servers wrap a value that is no object in `result`.
fn repeats(block: Json<'_>, structured: Json<'_>) -> bool {
    let Some(text) = block.get("text").and_then(Json::as_str) else {
        return false;
    };
    let wrapped = structured
        .get("result")
        .filter(|_| structured.members().count() == 1);
    if wrapped.and_then(Json::as_str) == Some(text) {
        return true;
    }
    let parsed =
        Tape::parse_lossy(text.as_bytes(), &mut Vec::new()).map(|tape| tape.root().to_json());
    parsed.is_ok_and(|json| {
        wrapped
            .into_iter()
            .chain([structured])
            .any(|value| value.to_json() == json)
    })
}

fn is_image(block: Json<'_>) -> bool {
    let data = block.get("data").and_then(Json::as_str);
    block.get("type").and_then(Json::as_str) == Some("image")
        && data.is_some_and(|data| data.len() <= MAX_IMAGE_LEN)
}

pub struct LargeResult {
    pub whole: WholeResult,
    /// They follow the preview: its images, or its paging headers.
    blocks: Vec<Value>,
    limit: usize,
}

impl LargeResult {
    /// `None` if `output` has at most `limit` bytes besides its images.
    pub fn of(output: &Output, limit: usize) -> Option<Self> {
        let (body, headers) = match output {
            Output::Relayed(result) => return Self::of_relayed(result, limit),
            Output::Content { body, headers } => (body, headers),
        };
        let shows_image = match body {
            Content::Binary { media_type, bytes } => {
                bytes.len() <= MAX_IMAGE_LEN / 4 * 3
                    && binary_block(media_type, &bytes[..bytes.len().min(12)])["type"] == "image"
            }
            Content::Block(block) => is_image(Tape::from_value(block).root()),
            Content::Text(_) | Content::Notice(_) => false,
        };
        (!shows_image && output.size() > limit).then(|| Self {
            whole: WholeResult::of(output),
            blocks: Vec::from_iter(
                headers
                    .iter()
                    .map(|text| json!({"type": "text", "text": text})),
            ),
            limit,
        })
    }

    pub fn of_relayed(result: &[u8], limit: usize) -> Option<Self> {
        if result.len() <= limit {
            return None;
        }
        let mut scratch = Vec::new();
        let Ok(tape) = Tape::parse_lossy(result, &mut scratch) else {
            return Some(Self {
                whole: WholeResult::Text(as_text(result).into()),
                blocks: Vec::new(),
                limit,
            });
        };
        let mut others =
            Vec::from_iter(tape.root().get("content").into_iter().flat_map(Json::items));
        let images = Vec::from_iter(
            others
                .extract_if(.., |block| is_image(*block))
                .take(MAX_IMAGES),
        );
        let images_len: usize = images
            .iter()
            .filter_map(|image| image.get("data")?.as_str())
            .map(str::len)
            .sum();
        (result.len() - images_len > limit).then(|| Self {
            whole: WholeResult::of_parts(&others, tape.root().get("structuredContent")),
            blocks: images.into_iter().map(Json::to_value).collect(),
            limit,
        })
    }

    /// The result that the model gets in its place. `kept` is its id, or why it has none.
    pub fn preview(&self, kept: Result<Uuid, &str>, is_error: bool) -> Vec<u8> {
        let note = match (kept, &self.whole) {
            (Ok(_), WholeResult::Text(_)) => "Too large, so this is only its start. Do not repeat the call: agnt_result_read pages, picks from and searches all of it.".into(),
            (Ok(_), WholeResult::Binary { .. }) => "Too large to show. Do not repeat the call: agnt_files_upload saves it as a file, given `result_id`.".into(),
            (Err(reason), _) => format!("Too large, so this is only its start. The rest could not be kept: {reason}. The call has run."),
        };
        let mut described = json!({"truncated": true, "note": note, "result_id": kept.ok(), "size": self.whole.size()});
        let room = MAX_PREVIEW_LEN.min(self.limit / 4);
        match &self.whole {
            WholeResult::Binary { media_type, .. } => {
                described["media_type"] = start_within(media_type, 200).into()
            }
            WholeResult::Text(text) => match Tape::parse_lossy(text.as_bytes(), &mut Vec::new()) {
                Ok(tape) => {
                    described["shape"] = shape(tape.root(), room / 2).into();
                    described["preview"] = shorten(tape.root(), room);
                }
                Err(_) => {
                    described["shape"] = "text".into();
                    described["preview"] = start_within(text, room).into();
                }
            },
        }
        let mut content = vec![json!({"type": "text", "text": described.to_string()})];
        content.extend_from_slice(&self.blocks);
        json!({"resultType": "complete", "content": content, "isError": is_error})
            .to_string()
            .into()
    }
}
