//! Applies a tool's `select` to its output.

use serde_json::{Map, Value, json};

use crate::json::{Json, Tape};
use crate::mcp::{Content, Output, as_text};
use crate::openapi::{SelectError, Selection};

pub fn apply_select(output: Output, selection: &Selection) -> Output {
    match output {
        Output::Content { body, headers } => Output::Content {
            body: select_in_content(body, selection),
            headers,
        },
        Output::Relayed(result) => {
            Output::Relayed(select_in_result(&result, selection).to_string().into())
        }
    }
}

fn select_in_content(content: Content, selection: &Selection) -> Content {
    let is_media =
        |media_type: &str| media_type.starts_with("image/") || media_type.starts_with("audio/");
    let bytes = match &content {
        Content::Notice(_) => return content,
        Content::Block(block) => return Content::Block(select_in_block(block.clone(), selection)),
        Content::Binary { media_type, .. } if is_media(media_type) => return content,
        // JSON that is labelled as plain bytes has fields too.
        Content::Binary { bytes, .. } | Content::Text(bytes) => bytes,
    };
    match selection.apply(&as_text(bytes)) {
        Ok(kept) => Content::Text(kept.into()),
        Err(error) => Content::Notice(error.to_string()),
    }
}

/// Filters the JSON in an MCP result, both in its content blocks and in its `structuredContent`.
fn select_in_result(result: &[u8], selection: &Selection) -> Value {
    let mut scratch = Vec::new();
    let Ok(tape) = Tape::parse_lossy(result, &mut scratch) else {
        let notice = error_block(&SelectError::Unreadable);
        return json!({"resultType": "complete", "content": [notice], "isError": false});
    };
    let mut result: Map<_, _> = tape
        .root()
        .members()
        .map(|(key, value)| (key.to_owned(), value.to_value()))
        .collect();
    let blocks = tape.root().get("content").into_iter().flat_map(Json::items);
    let mut blocks: Vec<_> = blocks
        .map(|block| select_in_block(block.to_value(), selection))
        .collect();
    if let Some(structured) = tape.root().get("structuredContent") {
        match selection.apply_to(structured) {
            Ok(kept) => result["structuredContent"] = kept.parse().unwrap_or_default(),
            Err(error) => {
                result.shift_remove("structuredContent");
                let notice = error_block(&error);
                if !blocks.contains(&notice) {
                    blocks.push(notice);
                }
            }
        }
    }
    result.insert("content".into(), blocks.into());
    result.into()
}

fn select_in_block(mut block: Value, selection: &Selection) -> Value {
    let text_pointer = match block["type"].as_str() {
        Some("image" | "audio" | "resource_link") => return block,
        Some("resource") => "/resource/text",
        _ => "/text",
    };
    let Some(Value::String(text)) = block.pointer_mut(text_pointer) else {
        return error_block(&SelectError::Unreadable);
    };
    match selection.apply(text) {
        Ok(kept) => {
            *text = kept;
            block
        }
        Err(error) => error_block(&error),
    }
}

fn error_block(error: &SelectError) -> Value {
    json!({"type": "text", "text": error.to_string()})
}
