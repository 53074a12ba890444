//! Passes a remote server's result and progress on to the caller, changed only where the protocol generations differ.

use std::borrow::Cow;

use memchr::memmem;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::server_message::matches_id;
use super::{
    Call, META_RELATED_TASK, META_REPLAY, META_SERVER, Members, ProtocolGeneration, Uris, block,
    notification,
};
use crate::json::{self, Json, truncate, write_string};

#[derive(Debug, PartialEq, Eq)]
pub enum ResultKind {
    Success,
    Error,
    /// The caller has to supply input and call again.
    InputRequired,
    /// The server has made a task of the call. In place of a result there is that task's id.
    Task,
}

fn result_kind(result_type: &str, result: &Members<'_>) -> Result<ResultKind, String> {
    match result_type {
        r#""complete""# if result.get("isError") == Some("true") => Ok(ResultKind::Error),
        r#""complete""# => Ok(ResultKind::Success),
        r#""input_required""# => Ok(ResultKind::InputRequired),
        other => Err(format!("its `resultType` is {}", truncate(other, 80))),
    }
}

/// Appends `result` in the form that the client of `call` accepts, or returns why it cannot be relayed.
pub fn write_relayed(
    out: &mut Vec<u8>,
    result: &Members<'_>,
    call: Call<'_>,
) -> Result<ResultKind, String> {
    let generation = call.generation;
    let result_type = result.get("resultType").unwrap_or(r#""complete""#);
    let kind = result_kind(result_type, result)?;
    let content = result.get("content");
    let structured = result.get("structuredContent");
    if content.is_some_and(|content| !content.starts_with('[')) {
        return Err("its `content` is not a list".into());
    }
    // Legacy revisions allow only an object as `structuredContent`.
    let hides_structured = generation == ProtocolGeneration::Legacy
        && structured.is_some_and(|value| !value.starts_with('{'));
    // Clients require `content`, and many read nothing else. If there is none, it is made from `structuredContent`.
    let needs_content =
        kind != ResultKind::InputRequired && content.is_none_or(|content| content == "[]");

    let members_len: usize = result
        .iter()
        .map(|(key, value)| key.len() + value.len() + 4)
        .sum();
    out.reserve(members_len + 96);
    out.extend_from_slice(br#"{"resultType":"#);
    out.extend_from_slice(result_type.as_bytes());
    let mut write_member = |key: &str, value: &str| {
        out.push(b',');
        write_string(out, key);
        out.push(b':');
        out.extend_from_slice(value.as_bytes());
    };
    if needs_content {
        let block = structured.map(|text| json!({"type": "text", "text": text}));
        write_member("content", &Value::from_iter(block).to_string());
    }
    for (key, value) in result.iter() {
        match key {
            "resultType" => {}
            "content" if needs_content => {}
            "content" => {
                let replaced = with_blocks_replaced(value, call.takes_links);
                write_member(key, replaced.as_deref().unwrap_or(value));
            }
            "structuredContent" if hides_structured => {}
            // Clients' schemas allow these to be absent, but not null.
            "structuredContent" | "isError" | "_meta" if value == "null" => {}
            "_meta" => {
                if let Some(meta) = without_server_info(value) {
                    write_member(key, &meta);
                }
            }
            _ => write_member(key, value),
        }
    }
    out.push(b'}');
    Ok(kind)
}

/// Like [`write_relayed`], for the result of a prompt, a read or a completion. Nobody may cache it.
pub fn write_fetched(
    out: &mut Vec<u8>,
    result: &Members<'_>,
    uris: &Uris,
) -> Result<ResultKind, String> {
    let result_type = result.get("resultType").unwrap_or(r#""complete""#);
    let kind = result_kind(result_type, result)?;
    let mut fetched = json!({"resultType": "complete"});
    for (key, value) in result.iter() {
        let value = match key {
            "_meta" => without_server_info(value).map(Cow::Owned),
            _ => Some(Cow::Borrowed(value)),
        };
        if let Some(value) = value.filter(|value| value != "null") {
            fetched[key] = serde_json::from_str(&value).map_err(|error| error.to_string())?;
        }
    }
    if fetched.get("contents").is_some() {
        fetched["ttlMs"] = 0.into();
        fetched["cacheScope"] = "private".into();
    }
    uris.mark_result(&mut fetched);
    json::write(out, &fetched);
    Ok(kind)
}

/// `result` with the mark that it is that of an earlier call. `None` if it is not an object.
pub fn as_replay(result: &str) -> Option<Vec<u8>> {
    with_meta(result, META_REPLAY, true.into())
}

/// A result, or a question's `params`, as a legacy client gets it for a task.
pub fn relate_to_task(object: &str, task: Uuid) -> Vec<u8> {
    with_meta(object, META_RELATED_TASK, json!({ "taskId": task })).unwrap_or_else(|| object.into())
}

/// `None` if `result` is not an object.
fn with_meta(result: &str, key: &str, value: Value) -> Option<Vec<u8>> {
    let members: Members<'_> = serde_json::from_str(result).ok()?;
    let mut meta: Map<String, Value> = members.parse("_meta").unwrap_or_default();
    meta.insert(key.into(), value);
    let mut out = Vec::with_capacity(result.len() + 64);
    out.push(b'{');
    for (key, value) in members.iter().filter(|(key, _)| *key != "_meta") {
        write_string(&mut out, key);
        out.push(b':');
        out.extend_from_slice(value.as_bytes());
        out.push(b',');
    }
    out.extend_from_slice(br#""_meta":"#);
    json::write(&mut out, &meta);
    out.push(b'}');
    Some(out)
}

/// `None` if no block of `content` has to be replaced.
fn with_blocks_replaced(content: &str, takes_links: bool) -> Option<String> {
    if has_only_text(content) && !may_have_null_member(content) {
        return None;
    }
    let blocks: Vec<&RawValue> = serde_json::from_str(content).ok()?;
    let blocks = blocks.into_iter().map(|block| {
        let members = serde_json::from_str(block.get()).ok();
        match members.and_then(|members| block::replacement(&members, takes_links)) {
            Some(replacement) => Cow::Owned(replacement.to_string()),
            None => Cow::Borrowed(block.get()),
        }
    });
    Some(format!("[{}]", Vec::from_iter(blocks).join(",")))
}

/// JSON that a text block quotes has its quotes escaped, and so is not taken for a block.
fn has_only_text(content: &str) -> bool {
    const KEY: &str = r#""type""#;
    memmem::find_iter(content.as_bytes(), KEY).all(|at| {
        let value = content[at + KEY.len()..].trim_start_matches([':', ' ']);
        value.starts_with(r#""text""#)
    })
}

/// Not so for a null in JSON that a text block quotes, whose key ends in an escaped quote.
fn may_have_null_member(content: &str) -> bool {
    memmem::find_iter(content.as_bytes(), "null").any(|at| {
        let key = content[..at]
            .trim_end()
            .strip_suffix(':')
            .map(str::trim_end);
        key.is_some_and(|key| key.ends_with('"') && !key.ends_with(r#"\""#))
    })
}

/// `_meta` without the remote server's `serverInfo`, because the caller's server is toolgate. `None` if nothing is left.
fn without_server_info(meta: &str) -> Option<String> {
    let members: Members<'_> = serde_json::from_str(meta).ok()?;
    let mut out = Vec::new();
    for (key, value) in members.iter().filter(|(key, _)| *key != META_SERVER) {
        out.push(if out.is_empty() { b'{' } else { b',' });
        json::write_string(&mut out, key);
        out.push(b':');
        out.extend_from_slice(value.as_bytes());
    }
    if out.is_empty() {
        return None;
    }
    out.push(b'}');
    String::from_utf8(out).ok()
}

/// Rewrites a server's progress notification to carry the caller's `token`. `None` if it is not about request `id`.
pub fn progress_for(params: &RawValue, id: u64, token: Json<'_>) -> Option<Vec<u8>> {
    let params: Members<'_> = serde_json::from_str(params.get()).ok()?;
    let server_token: Box<RawValue> = params.parse("progressToken")?;
    if !matches_id(&server_token, id) {
        return None;
    }
    let mut relayed = Map::from_iter([("progressToken".to_owned(), token.to_value())]);
    relayed.insert("progress".into(), Value::Number(params.parse("progress")?));
    if let Some(total) = params.parse("total") {
        relayed.insert("total".into(), Value::Number(total));
    }
    if let Some(message) = params.parse("message") {
        relayed.insert("message".into(), Value::String(message));
    }
    Some(notification("notifications/progress", relayed.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relayed(
        result: &str,
        generation: ProtocolGeneration,
    ) -> Result<(ResultKind, String), String> {
        let mut out = Vec::new();
        let mut call = Call::nested("tool", Json::EMPTY_OBJECT);
        call.generation = generation;
        let kind = write_relayed(&mut out, &serde_json::from_str(result).unwrap(), call)?;
        Ok((
            kind,
            String::from_utf8(out)
                .unwrap()
                .replacen(r#""resultType":"complete","#, "", 1),
        ))
    }

    #[test]
    fn a_result_keeps_its_bytes_and_its_unknown_members() {
        let result = r#"{"content":[ {"type":"text","n":1.10} ],"structuredContent":{"id":18446744073709551617},"x":"\u00e9"}"#;
        assert_eq!(
            relayed(result, ProtocolGeneration::Legacy),
            Ok((ResultKind::Success, result.into()))
        );
        assert_eq!(
            relayed(
                r#"{"content":[],"isError":true}"#,
                ProtocolGeneration::Modern
            )
            .unwrap()
            .0,
            ResultKind::Error
        );
    }

    #[test]
    fn an_image_that_models_refuse_and_a_link_that_the_client_lacks_are_replaced() {
        let link = json!({"type": "resource_link", "uri": "a:b", "name": "n"});
        let image =
            |media_type, data| json!({"type": "image", "mimeType": media_type, "data": data});
        let content = json!([
            link,
            image("image/jpg", "/9j/4A=="),
            image("image/tiff", "SUkqAA==")
        ]);
        let replaced = |takes_links| {
            let text = with_blocks_replaced(&content.to_string(), takes_links).unwrap();
            serde_json::from_str::<Value>(&text).unwrap()
        };
        assert_eq!(replaced(true)[0], link);
        assert_eq!(replaced(true)[1], image("image/jpeg", "/9j/4A=="));
        assert_eq!(replaced(true)[2]["resource"]["blob"], "SUkqAA==");
        let text = r#"{"uri":"a:b","name":"n"}"#;
        assert_eq!(replaced(false)[0], json!({"type": "text", "text": text}));
    }

    #[test]
    fn what_would_break_a_client_is_patched() {
        let text = r#"{"content":[{"type":"text","text":"[1]"}]"#;
        for (result, generation, expected) in [
            (
                r#"{"structuredContent":[1]}"#,
                ProtocolGeneration::Modern,
                format!(r#"{text},"structuredContent":[1]}}"#),
            ),
            (
                r#"{"content":[],"structuredContent":[1]}"#,
                ProtocolGeneration::Legacy,
                format!("{text}}}"),
            ),
            (
                r#"{"content":[{"type":"text","text":null,"annotations":null}]}"#,
                ProtocolGeneration::Modern,
                r#"{"content":[{"type":"text","text":""}]}"#.into(),
            ),
            (
                r#"{"content":[],"structuredContent":[1]}"#,
                ProtocolGeneration::Modern,
                format!(r#"{text},"structuredContent":[1]}}"#),
            ),
            (
                r#"{"content":[{"type":"json","n":1}]}"#,
                ProtocolGeneration::Legacy,
                r#"{"content":[{"type":"text","text":"{\"type\":\"json\",\"n\":1}"}]}"#.into(),
            ),
            (
                r#"{"content":null,"isError":null,"_meta":null}"#,
                ProtocolGeneration::Legacy,
                r#"{"content":[]}"#.into(),
            ),
            (
                r#"{"content":[],"_meta":{"io.modelcontextprotocol/serverInfo":{},"a":1}}"#,
                ProtocolGeneration::Modern,
                r#"{"content":[],"_meta":{"a":1}}"#.into(),
            ),
        ] {
            assert_eq!(relayed(result, generation).unwrap().1, expected);
        }
        for result in [r#"{"content":"x"}"#, r#"{"resultType":"task"}"#] {
            assert!(
                relayed(result, ProtocolGeneration::Legacy).is_err(),
                "{result}"
            );
        }
    }
}
