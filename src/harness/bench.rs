//! The pieces that `benches/` times. Each function does the set-up and returns the work to repeat.

use std::hint::black_box;
use std::sync::Arc;

use http::HeaderMap;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::config::{self, Decode, Digest, Reader, SourceKind};
use crate::http::RateLimiters;
use crate::json::Tape;
use crate::mcp::{self, Message, Request};
use crate::openapi::{Catalog, CompileOptions, read_spec};
use crate::providers::UpstreamAuth;
use crate::providers::api::{self, ResolvedSource, SourceState, SpecOrigin, StoredSource};
use crate::results::{LargeResult, Mask};
use crate::sites::{CompiledSite, SiteCompiler};
use crate::snapshot::{Site, Snapshot};
use crate::tool::ToolTable;
use crate::usage::{Recorder, Row, Spool};

pub(super) const CALL: &str = r#"{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":"data_x_op0","arguments":{"id":"acct_1842",
    "limit":25,"dry_run":false,"body":{"note":"Leave at the door","lines":[{"sku":"A-1","price":19.99},{"sku":"B-2","price":5}]}}}}"#;

fn decode<T: Decode>(value: &Value) -> T {
    Reader::read(value, "").0.unwrap()
}

/// A spec of `operations` operations, which share their body's schema.
pub fn spec(operations: usize) -> String {
    let line = json!({"type": "object", "required": ["sku"], "properties": {"sku": {"type": "string"}, "price": {"type": "number", "minimum": 0}}});
    let order = json!({"type": "object", "properties": {"note": {"type": "string"}, "lines": {"type": "array", "items": line}}});
    let paths = (0..operations).map(|index| {
        let operation = json!({
            "operationId": format!("op{index}"),
            "parameters": [
                {"name": "limit", "in": "query", "schema": {"type": "integer", "maximum": 100}},
                {"name": "dry_run", "in": "query", "schema": {"type": "boolean"}},
            ],
            "requestBody": {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/Order"}}}},
        });
        (format!("/r{index}/{{id}}"), json!({ "post": operation }))
    });
    json!({"openapi": "3.1.0", "paths": Value::from_iter(paths), "components": {"schemas": {"Order": order}}})
        .to_string()
}

pub fn parse_spec(text: &str) -> Value {
    read_spec(text).unwrap()
}

/// Returns the number of tools. With `validators`, each tool's validator is compiled too, as if an agent had selected it.
pub fn compile_spec(text: &str, validators: bool) -> usize {
    let catalog = Catalog::compile(text, &CompileOptions::default()).unwrap();
    catalog
        .operations
        .iter()
        .filter(|operation| !validators || operation.argument_validator.validator().is_ok())
        .count()
}

/// Parses a call's JSON-RPC message. With `builds_request`, also validates its arguments and builds the upstream request.
pub fn call(builds_request: bool) -> impl Fn() {
    let catalog = Catalog::compile(&spec(1), &CompileOptions::default()).unwrap();
    let headers = HeaderMap::new();
    move || {
        let mut scratch = Vec::new();
        let tape = Tape::parse(black_box(CALL.as_bytes()), &mut scratch).unwrap();
        let Message::Request {
            request: Request::Call(call),
            ..
        } = mcp::read_message(tape.root(), &headers)
        else {
            unreachable!()
        };
        if builds_request {
            let operation = &catalog.operations[0];
            assert_eq!(operation.argument_validator.check(call.arguments), Ok(None));
            black_box(operation.plan.build("/v1", call.arguments, None).unwrap());
        }
    }
}

pub(super) fn site(tools: usize) -> Value {
    let tool = |index| json!({"name": format!("getItem{index}"), "description": "Read", "execute_js": "return 1", "path": format!("/s{index}/*")});
    json!({"tools": Value::from_iter((0..tools).map(tool))})
}

fn stored_site(tools: usize) -> String {
    serde_json::to_string(&decode::<config::Site>(&site(tools))).unwrap()
}

fn compile_site(stored: &str) -> CompiledSite {
    SiteCompiler::default()
        .compile(Uuid::nil(), stored)
        .unwrap()
}

/// Computes the ETag for a path, on a site with that many patterns.
pub fn poll(patterns: usize) -> impl Fn() {
    let compiled = compile_site(&stored_site(patterns));
    move || _ = black_box(compiled.at(black_box(b"/s0/blue-mug")).tag)
}

/// Compiles one site of ten tools, and makes the next snapshot from one that holds `sites`.
pub fn edit_site(sites: usize) -> impl Fn() {
    let stored = stored_site(10);
    let rate_limiters = RateLimiters::default();
    let compile = move || {
        let compiled = compile_site(&stored);
        let rate_limiter = rate_limiters.of(Uuid::nil(), &compiled.template.rate);
        Arc::new(Site {
            calls: None,
            polled_in: Default::default(),
            rate_limiter,
            compiled,
        })
    };
    let other = compile();
    let snapshot = Snapshot {
        sites: (0..sites)
            .map(|index| (Arc::from(index.to_string()), Arc::clone(&other)))
            .collect(),
        ..Snapshot::default()
    };
    move || {
        let mut next = snapshot.clone();
        next.sites.insert("0".into(), compile());
        black_box(next);
    }
}

/// Compiles an agent that selects 50 tools from a source of `operations`.
pub fn edit_agent(operations: usize) -> impl Fn() {
    let stored = StoredSource {
        workspace: crate::config::WorkspaceId::OPERATOR,
        id: Uuid::nil(),
        kind: SourceKind::DataApi,
        slug: "x".parse().unwrap(),
        source: decode(&json!({"openapi": {"text": ""}, "base_url": "http://api.example"})),
        state: SourceState {
            spec: SpecOrigin::Text,
            hosts: Vec::new(),
            names: Vec::new(),
        },
        spec: Digest::of(""),
    };
    let catalog = Arc::new(Catalog::compile(&spec(operations), &stored.compile_options()).unwrap());
    let targets = ResolvedSource::new(&stored, &catalog).unwrap().targets;
    let auth = UpstreamAuth::anonymous(&stored.source);
    let toolset = api::toolset(
        &stored,
        api::Upstream {
            catalog,
            targets,
            auth,
            user_accounts: None,
            hazard: None,
        },
    );
    let agent = decode(
        &json!({"tools": Value::from_iter((0..50).map(|index| format!("data_x_op{}", index * 2)))}),
    );
    move || assert_eq!(ToolTable::new(&agent, &[&toolset], &[]).tools.len(), 50)
}

/// Queues a usage row for a spool in `folder`, as the end of a call does. That takes the one lock that all workers share.
pub fn queue_row(folder: &std::path::Path) -> impl Fn() + Sync + use<> {
    let spool = Spool::open(folder, u64::MAX).unwrap();
    let recorder = Recorder::start(Arc::new(spool)).unwrap();
    let row = Row {
        id: Uuid::nil(),
        workspace: config::WorkspaceId::OPERATOR,
        agent: config::AgentId(Uuid::nil()),
        created_at: 0,
        cost: config::Money(125),
        latency_ms: 1,
        provider: "shop",
        tool: "data_shop_create_order",
        error_code: "",
        session: "",
        arguments: "",
        result: "",
        request_id: "0123456789abcdef",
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
    move || drop(recorder.append(black_box(&row)))
}

/// A megabyte of JSON, as an issue tracker lists it. Each issue has an address of email.
fn megabyte() -> String {
    let issue = |id: usize| {
        json!({
            "id": 1_000_000 + id,
            "url": format!("https://git.example/api/v1/repos/shop/orders/issues/{id}"),
            "title": format!("Order {id} is charged twice"),
            "body": "After a timeout the \"Pay\" button can be pressed again.\nBoth requests reach the bank, and neither is refunded.",
            "user": {"id": id % 97, "login": "reporter", "email": format!("reporter{}@example.com", id % 97), "is_admin": false},
            "labels": [{"name": "bug", "color": "ee0701"}, {"name": "payments", "color": "0052cc"}],
            "milestone": null,
            "state": "open",
            "comments": id % 7,
            "created_at": "2026-03-01T10:00:00Z",
        })
    };
    let count = 1_000_000 / issue(1_000).to_string().len();
    Value::from_iter((0..count).map(issue)).to_string()
}

pub fn parse_megabyte() -> impl Fn() {
    let text = megabyte();
    move || _ = black_box(Tape::parse_lossy(black_box(text.as_bytes()), &mut Vec::new()).unwrap())
}

/// `redact` is the JSON of that setting.
pub fn mask_megabyte(redact: &str) -> impl Fn() + use<> {
    let text = megabyte();
    let mask = Mask::new(&serde_json::from_str(redact).unwrap()).unwrap();
    move || _ = black_box(mask.document(black_box(&text)).unwrap())
}

pub fn preview_megabyte() -> impl Fn() {
    let output = mcp::Content::Text(megabyte().into()).into();
    move || {
        _ = black_box(
            LargeResult::of(black_box(&output), 100 << 10)
                .unwrap()
                .preview(Ok(Uuid::nil()), false),
        )
    }
}
