//! Properties that hold for any bytes. Each is a fuzz target, and the tests run them on mutations of the seeds.

use std::sync::LazyLock;

use http::header::IF_NONE_MATCH;
use http::{HeaderMap, HeaderValue};
use serde_json::Value;

pub use super::fuzz_guards::{results, rules};
use crate::config::{AgentId, Config, Money, Reader, WorkspaceId};
use crate::http::h1_codec::read_in_steps;
use crate::json::{self, DuplicateKeys, Tape, read_document};
use crate::mcp::{self, EventReader, Message, ProtocolGeneration, ServerMessage};
use crate::openapi::{ArgumentValidator, Catalog, CompileOptions, SchemaNormalizer};
use crate::sites::{PathPattern, Patterns};
use crate::usage::{Row, decode_all};
use crate::workspace::leads::sheet;

pub type Property = fn(&[u8]);

pub const TARGETS: [(&str, Property); 15] = [
    ("config", config),
    ("http1", http1),
    ("if_none_match", if_none_match),
    ("import", import),
    ("json_rpc", json_rpc),
    ("leads", leads),
    ("openapi", openapi),
    ("path_pattern", path_pattern),
    ("remote", remote),
    ("request", request),
    ("results", results),
    ("rules", rules),
    ("spool", spool),
    ("sse", sse),
    ("stdio", stdio),
];

/// Our parser agrees with serde_json, digit for digit, and every response is JSON that echoes the id.
pub fn json_rpc(data: &[u8]) {
    // serde_json treats its own private keys specially, and allows one level of nesting less than our parser.
    if memchr::memmem::find(data, b"serde_json").is_some()
        || data.iter().filter(|byte| b"[{".contains(byte)).count() > 120
    {
        return;
    }
    let mut scratch = Vec::new();
    let ours = Tape::parse(data, &mut scratch);
    let theirs = serde_json::from_slice::<Value>(data);
    let tape = match (ours, theirs) {
        (Ok(tape), Ok(expected)) => {
            assert_eq!(tape.root().to_value(), expected);
            assert_eq!(
                serde_json::from_str::<Value>(&tape.root().to_json()).unwrap(),
                expected
            );
            tape
        }
        (Err(_), Err(_)) | (Err(json::ParseError::Number), Ok(_)) => return,
        (ours, theirs) => unreachable!("the parsers disagree: {ours:?} and {theirs:?}"),
    };
    let modern = [
        ("mcp-protocol-version", "2026-07-28"),
        ("mcp-method", "tools/call"),
        ("mcp-name", "a"),
    ];
    let modern =
        modern.map(|(name, value)| (name.parse().unwrap(), HeaderValue::from_static(value)));
    for headers in [HeaderMap::new(), modern.into_iter().collect()] {
        let (id, response) = match mcp::read_message(tape.root(), &headers) {
            Message::Notification | Message::Cancellation(_) | Message::Response { .. } => continue,
            Message::Invalid { id, error } => (id, error.to_response(id)),
            Message::Request { id, .. } => {
                let mut response = mcp::start_response(0);
                response.extend_from_slice(b"{}");
                mcp::end_response(&mut response, id);
                (Some(id), response)
            }
        };
        let expected = id.map_or(Value::Null, |_| tape.root().to_value()["id"].take());
        assert_eq!(
            serde_json::from_slice::<Value>(&response).unwrap()["id"],
            expected
        );
    }
}

/// A pattern, a line break, and a path. The matcher agrees with a plain recursive one.
pub fn path_pattern(data: &[u8]) {
    fn reference(pattern: &[&str], path: &[&str]) -> bool {
        let decoded = |segment| percent_encoding::percent_decode_str(segment).collect::<Vec<_>>();
        let rest = |taken: usize| path.len() >= taken && reference(&pattern[1..], &path[taken..]);
        let has_one = path.first().is_some_and(|first| !first.is_empty());
        match pattern.first() {
            None => path.is_empty(),
            Some(any) if *any == "**" || (any.starts_with("[[...") && any.ends_with("]]")) => {
                (0..=path.len()).any(rest)
            }
            Some(some) if some.starts_with("[...") => has_one && (1..=path.len()).any(rest),
            Some(one) if *one == "*" || one.starts_with('[') => has_one && rest(1),
            Some(literal) => {
                path.first()
                    .is_some_and(|first| decoded(first) == decoded(literal))
                    && rest(1)
            }
        }
    }
    fn segments(text: &str) -> Vec<&str> {
        let text = text.strip_prefix('/').unwrap_or(text);
        let text = text.strip_suffix('/').unwrap_or(text);
        if text.is_empty() {
            return Vec::new();
        }
        text.split('/').collect()
    }
    let Some((pattern, path)) = std::str::from_utf8(data)
        .ok()
        .and_then(|text| text.split_once('\n'))
    else {
        return;
    };
    let Ok(parsed) = PathPattern::parse(pattern) else {
        return;
    };
    let matches = Patterns::new(&[parsed])
        .matching(path.as_bytes())
        .contains(0);
    let pattern_segments = segments(pattern.trim());
    let path_segments = segments(path.split(['?', '#']).next().unwrap());
    // The reference takes exponential time.
    if pattern_segments.len() + path_segments.len() <= 18 {
        assert_eq!(
            matches,
            pattern.trim().is_empty() || reference(&pattern_segments, &path_segments)
        );
    }
}

/// Only a header that contains the tag or a `*` gets a 304, and a tag is found after any well-formed others.
pub fn if_none_match(data: &[u8]) {
    let Ok(value) = HeaderValue::from_bytes(data) else {
        return;
    };
    let etag = HeaderValue::from_static("\"ab12\"");
    let is_fresh =
        |value| crate::http::is_fresh(&HeaderMap::from_iter([(IF_NONE_MATCH, value)]), &etag);
    assert!(
        !is_fresh(value)
            || data.contains(&b'*')
            || memchr::memmem::find(data, etag.as_bytes()).is_some()
    );
    if data.iter().filter(|byte| **byte == b'"').count() % 2 == 0 {
        assert!(is_fresh(
            HeaderValue::from_bytes(&[data, b", W/\"ab12\""].concat()).unwrap()
        ));
    }
}

/// Whatever is read can be written and read back, and every diagnostic can be looked up in the text.
pub fn config(data: &[u8]) {
    let Ok(text) = json::decode_text(data) else {
        return;
    };
    let Ok(document) = read_document(&text, DuplicateKeys::Refused) else {
        return;
    };
    assert_eq!(
        read_document(&json::to_yaml(&document), DuplicateKeys::Refused).unwrap(),
        document
    );
    let (config, diagnostics) = Reader::read::<Config>(&document, "");
    assert!(config.is_some() || !diagnostics.is_empty());
    json::locate(
        &text,
        &Vec::from_iter(
            diagnostics
                .iter()
                .map(|diagnostic| diagnostic.path.as_str()),
        ),
    );
}

/// Every tool of every document that compiles is one that clients accept, and keeps its name.
pub fn openapi(data: &[u8]) {
    let Ok(text) = std::str::from_utf8(data) else {
        return;
    };
    let compile_options = CompileOptions {
        prefix: "data_x_".into(),
        ..CompileOptions::default()
    };
    let Ok(catalog) = Catalog::compile(text, &compile_options) else {
        return;
    };
    let mut names = std::collections::HashSet::new();
    for operation in &catalog.operations {
        let mut scratch = Vec::new();
        let definition = Tape::parse(catalog.definition(operation), &mut scratch).unwrap();
        let schema = definition.root().get("inputSchema").unwrap();
        let is_legal = |name: &str, extra: fn(u8) -> bool| {
            (1..=64).contains(&name.len())
                && name
                    .bytes()
                    .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_') || extra(byte))
        };
        assert!(
            is_legal(&operation.name, |_| false) && names.insert(&operation.name),
            "{}",
            operation.name
        );
        assert!(
            schema
                .get("properties")
                .unwrap()
                .members()
                .all(|(key, _)| is_legal(key, |byte| matches!(byte, b'A'..=b'Z' | b'.' | b'-')))
        );
        assert!(schema.to_json().len() <= 32 * 1024 && schema.repeated_key().is_none());
        jsonschema::draft202012::meta::validate(&schema.to_value()).unwrap();
        operation.argument_validator.validator().unwrap();
    }
    let recompiled = Catalog::compile(
        text,
        &CompileOptions {
            pins: catalog.pins.clone(),
            ..compile_options
        },
    )
    .unwrap();
    assert_eq!(recompiled.definitions, catalog.definitions);
}

/// No arguments, valid or not, make a request that leaves its operation's path or is not a legal one.
pub fn request(data: &[u8]) {
    static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
        Catalog::compile(include_str!("styles.yaml"), &CompileOptions::default()).unwrap()
    });
    let mut scratch = Vec::new();
    let Ok(tape) = Tape::parse(data, &mut scratch) else {
        return;
    };
    for operation in &CATALOG.operations {
        let coerced = operation
            .argument_validator
            .check(tape.root())
            .ok()
            .flatten();
        let coerced = coerced.as_ref().map(Tape::from_value);
        let arguments = coerced.as_ref().unwrap_or(&tape).root();
        let Ok(request) = operation.plan.build("/base", arguments, Some("s")) else {
            continue;
        };
        request.target.parse::<http::uri::PathAndQuery>().unwrap();
        let url = url::Url::parse(&format!("http://host{}", request.target)).unwrap();
        assert_eq!(url.path(), request.target.split('?').next().unwrap());
        assert_eq!(
            url.path().matches('/').count(),
            1 + operation.route.matches('/').count()
        );
        assert!(
            url.fragment().is_none() && !url.path().ends_with('/') && !url.path().contains("//")
        );
    }
}

/// An upstream's response is parsed the same wherever it is cut, and ends at the same byte whatever follows it.
pub fn http1(data: &[u8]) {
    let whole = read_in_steps(data, data.len().max(1));
    for step in [1, 7] {
        assert_eq!(read_in_steps(data, step), whole);
    }
    if let Ok(Some((head, _, len))) = &whole
        && head.is_persistent
    {
        let len = *len;
        assert_eq!(read_in_steps(&[&data[..len], data].concat(), 64), whole);
        assert_eq!(read_in_steps(&data[..len - 1], 64), Ok(None));
    }
}

/// The reader agrees with a plain one that has the whole stream, wherever the stream is cut, and reads what we write.
pub fn sse(data: &[u8]) {
    let read = |stream: &[u8], size: usize| {
        let mut reader = EventReader::default();
        let mut events = Vec::new();
        for mut chunk in stream.chunks(size) {
            events.extend(std::iter::from_fn(|| reader.next(&mut chunk)));
        }
        events
    };
    let expected = reference_events(data);
    for size in [1, 2, 7, usize::MAX] {
        assert_eq!(read(data, size), expected);
    }
    if let Ok(message) = serde_json::from_slice::<Value>(data) {
        assert_eq!(
            serde_json::from_slice::<Value>(&read(&mcp::event(data), 5).concat()).unwrap(),
            message
        );
    }
}

/// A plain SSE parser that has the whole stream at once.
fn reference_events(data: &[u8]) -> Vec<Vec<u8>> {
    // Latin-1, so that each byte is one character.
    let text: String = data
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(data)
        .iter()
        .copied()
        .map(char::from)
        .collect();
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut expected = Vec::new();
    let mut lines = Vec::new();
    let mut kind = "";
    for line in text
        .split_inclusive('\n')
        .filter_map(|line| line.strip_suffix('\n'))
    {
        let (name, value) = line.split_once(':').unwrap_or((line, ""));
        let value = value.strip_prefix(' ').unwrap_or(value);
        match name {
            "data" => lines.push(value),
            "event" => kind = value,
            _ if line.is_empty() => {
                let event: Vec<_> = lines.join("\n").chars().map(|byte| byte as u8).collect();
                if matches!(kind, "" | "message") && !event.trim_ascii().is_empty() {
                    expected.push(event);
                }
                lines.clear();
                kind = "";
            }
            _ => {}
        }
    }
    expected
}

/// Whatever a remote server sends, what is relayed is JSON, and a schema that we accept is one that clients accept.
pub fn remote(data: &[u8]) {
    if let Some(ServerMessage::Result(result)) = mcp::parse_server_message(data, 1) {
        for generation in [ProtocolGeneration::Legacy, ProtocolGeneration::Modern] {
            let mut out = Vec::new();
            let mut call = mcp::Call::nested("tool", crate::json::Json::EMPTY_OBJECT);
            call.generation = generation;
            call.takes_links = generation == ProtocolGeneration::Modern;
            if mcp::write_relayed(&mut out, &result, call).is_ok() {
                serde_json::from_slice::<serde::de::IgnoredAny>(&out).unwrap();
            }
        }
    }
    let Ok(schema) = Tape::parse(data, &mut Vec::new()).map(|tape| tape.root().to_value()) else {
        return;
    };
    if let Ok(input) = SchemaNormalizer::default().input(&schema, &[], true) {
        let normalized: Value = serde_json::from_slice(&input.schema).unwrap();
        assert!(normalized["type"] == "object" && input.schema.len() <= 32 * 1024);
        jsonschema::draft202012::meta::validate(&normalized).unwrap();
        ArgumentValidator::new(input.schema.into(), Vec::new())
            .validator()
            .unwrap();
    }
}

/// A process's output has the same lines however it is cut, a message reaches only the request that it names, and a marked
/// URI leads back to its own server alone.
pub fn stdio(data: &[u8]) {
    let mut expected = Vec::from_iter(data.split(|byte| *byte == b'\n'));
    expected.pop();
    let mut reader = mcp::LineReader::default();
    let mut lines = Vec::new();
    for mut chunk in data.chunks(1 + data.len() % 7) {
        lines.extend(std::iter::from_fn(|| reader.next(&mut chunk)));
    }
    assert_eq!(lines, expected);
    for message in lines.iter().flat_map(|line| mcp::split_batch(line)) {
        let uri = String::from_utf8_lossy(message);
        for is_prefixed in [true, false] {
            let [own, other] = ["a", "b"].map(|slug| mcp::Uris {
                slug: slug.into(),
                is_prefixed,
            });
            assert_eq!(
                own.for_server(&own.for_client(&uri)).as_deref(),
                Some(&*uri)
            );
            assert!(!is_prefixed || other.for_server(&own.for_client(&uri)).is_none());
        }
        let Some(ServerMessage::Result(result)) = mcp::parse_server_message(message, 1) else {
            continue;
        };
        assert!(matches!(
            mcp::route_of(message),
            None | Some(mcp::Route::Response(1))
        ));
        let mut out = Vec::new();
        let uris = mcp::Uris {
            slug: "a".into(),
            is_prefixed: true,
        };
        if mcp::write_fetched(&mut out, &result, &uris).is_ok() {
            serde_json::from_slice::<serde::de::IgnoredAny>(&out).unwrap();
        }
    }
}

/// A client's file is read or refused. Each server gets a valid slug of its own, and may write nowhere.
pub fn import(data: &[u8]) {
    struct Everything;
    impl crate::config::import::Surroundings for Everything {
        fn variable(&self, name: &str) -> Option<String> {
            Some(format!("/{name}"))
        }

        fn exists(&self, _: &std::path::Path) -> bool {
            true
        }
    }
    let Ok(file) = crate::config::import::read(&String::from_utf8_lossy(data), &Everything, false)
    else {
        return;
    };
    let mut slugs = std::collections::HashSet::new();
    for entry in file.entries {
        assert!(slugs.insert(entry.slug.parse::<crate::config::Slug>().unwrap()));
        assert!(entry.config.unwrap_or_default()["sandbox"]["write"].is_null());
    }
}

/// A leads file is read or refused with a cause, and reads the same with Windows' line ends.
pub fn leads(data: &[u8]) {
    let Ok(text) = json::decode_text(data) else {
        return;
    };
    let list = serde_json::from_str(r#"{"key_field": "email"}"#).unwrap();
    let read = sheet::read(&list, &[], &text);
    if !text.contains(['"', '\r']) {
        assert_eq!(sheet::read(&list, &[], &text.replace('\n', "\r\n")), read);
    }
}

/// Two records are both read whatever bytes lie between them, even bytes with a valid checksum, and wherever the file
/// is cut.
pub fn spool(data: &[u8]) {
    let text = String::from_utf8_lossy(&data[..data.len().min(2_000)]);
    let [id, workspace, agent] = [1, 2, 3].map(uuid::Uuid::from_u128);
    let row = Row {
        id,
        workspace: WorkspaceId(workspace),
        agent: AgentId(agent),
        created_at: 4,
        cost: Money(5),
        latency_ms: 6,
        provider: "",
        tool: &text[..text.floor_char_boundary(128)],
        error_code: "",
        session: "",
        arguments: &text,
        result: "",
        request_id: "",
        upstream_status: "",
        error_message: "",
        user: None,
        token: None,
        is_counted: false,
        is_replay: false,
        rule: "",
        rule_debit: None,
        site: "",
    };
    let record = row.encode();
    let checksummed = [
        &(data.len() as u16).to_le_bytes()[..],
        &crc32fast::hash(data).to_le_bytes(),
        data,
    ]
    .concat();
    for between in [data, &checksummed, &record[..data.len() % record.len()]] {
        let file = [&record, between, &record].concat();
        let whole = decode_all(&file, true);
        assert_eq!(
            (whole.rows.first(), whole.rows.last(), whole.consumed),
            (Some(&row), Some(&row), file.len())
        );
        assert!(whole.rows.len() >= 2 && whole.damaged <= between.len());
        let cut = crc32fast::hash(data) as usize % file.len();
        let start = decode_all(&file[..cut], false);
        assert_eq!(
            [start.rows, decode_all(&file[start.consumed..], true).rows].concat(),
            whole.rows
        );
    }
}
