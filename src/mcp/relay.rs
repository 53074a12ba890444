//! Passes a remote server's result and progress on to the caller, changed only where the eras differ.

use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::server_message::is_id;
use super::{META_SERVER, Members, ProtocolGeneration, notification};
use crate::json::{self, Json, truncate, write_string};

#[derive(Debug, PartialEq, Eq)]
pub enum ResultKind {
    Success,
    Error,
    /// The caller has to answer something and call again.
    InputRequired,
}

/// Appends `result` for a caller of `era`, or says why it cannot be used.
pub fn write_relayed(
    out: &mut Vec<u8>,
    result: &Members<'_>,
    generation: ProtocolGeneration,
) -> Result<ResultKind, String> {
    let kind = result.get("resultType").unwrap_or(r#""complete""#);
    let ending = match kind {
        r#""complete""# if result.get("isError") == Some("true") => ResultKind::Error,
        r#""complete""# => ResultKind::Success,
        r#""input_required""# if generation == ProtocolGeneration::Modern => {
            ResultKind::InputRequired
        }
        r#""input_required""# => {
            return Err("it asks for input, which only a client of 2026-07-28 can give".into());
        }
        other => return Err(format!("its `resultType` is {}", truncate(other, 80))),
    };
    let (content, structured) = (result.get("content"), result.get("structuredContent"));
    if content.is_some_and(|content| !content.starts_with('[')) {
        return Err("its `content` is not a list".into());
    }
    let hides_structured = generation == ProtocolGeneration::Legacy
        && structured.is_some_and(|value| !value.starts_with('{'));
    let needs_content = ending != ResultKind::InputRequired
        && content.is_none_or(|content| hides_structured && content == "[]");

    out.reserve(
        result
            .iter()
            .map(|(key, value)| key.len() + value.len() + 4)
            .sum::<usize>()
            + 96,
    );
    out.extend_from_slice(br#"{"resultType":"#);
    out.extend_from_slice(kind.as_bytes());
    let mut member = |key: &str, value: &str| {
        out.push(b',');
        write_string(out, key);
        out.push(b':');
        out.extend_from_slice(value.as_bytes());
    };
    if needs_content {
        member(
            "content",
            &Value::from_iter(structured.map(|text| json!({"type": "text", "text": text})))
                .to_string(),
        );
    }
    for (key, value) in result.iter() {
        match key {
            "resultType" => {}
            "content" if needs_content => {}
            "structuredContent" if hides_structured => {}
            // Clients' schemas take these absent, and not null.
            "structuredContent" | "isError" | "_meta" if value == "null" => {}
            "_meta" => without_server(value)
                .iter()
                .for_each(|meta| member(key, meta)),
            _ => member(key, value),
        }
    }
    out.push(b'}');
    Ok(ending)
}

/// The server that the caller talks to is toolgate.
fn without_server(meta: &str) -> Option<String> {
    let members: Members<'_> = serde_json::from_str(meta).ok()?;
    let mut out = Vec::new();
    for (key, value) in members.iter().filter(|(key, _)| *key != META_SERVER) {
        out.push(if out.is_empty() { b'{' } else { b',' });
        json::write_string(&mut out, key);
        out.extend_from_slice(&[b":", value.as_bytes()].concat());
    }
    String::from_utf8(out)
        .ok()
        .filter(|kept| !kept.is_empty())
        .map(|kept| kept + "}")
}

/// The notification for the caller who gave `token`, if `params` tells of the request `id`.
pub fn progress_for(params: &RawValue, id: u64, token: Json<'_>) -> Option<Vec<u8>> {
    let params: Members<'_> = serde_json::from_str(params.get()).ok()?;
    params
        .parse::<Box<RawValue>>("progressToken")
        .filter(|given| is_id(given, id))?;
    let mut relayed = Map::from_iter([("progressToken".to_owned(), token.to_value())]);
    relayed.insert("progress".into(), Value::Number(params.parse("progress")?));
    relayed.extend(
        params
            .parse("total")
            .map(|total| ("total".into(), Value::Number(total))),
    );
    relayed.extend(
        params
            .parse("message")
            .map(|message| ("message".into(), Value::String(message))),
    );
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
        let ending = write_relayed(&mut out, &serde_json::from_str(result).unwrap(), generation)?;
        Ok((
            ending,
            String::from_utf8(out)
                .unwrap()
                .replacen(r#""resultType":"complete","#, "", 1),
        ))
    }

    #[test]
    fn a_result_keeps_its_bytes_and_its_unknown_members() {
        let result = r#"{"content":[ {"type":"new","n":1.10} ],"structuredContent":{"id":18446744073709551617},"x":"\u00e9"}"#;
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
        for result in [
            r#"{"content":"x"}"#,
            r#"{"resultType":"task"}"#,
            r#"{"resultType":"input_required"}"#,
        ] {
            assert!(
                relayed(result, ProtocolGeneration::Legacy).is_err(),
                "{result}"
            );
        }
    }
}
