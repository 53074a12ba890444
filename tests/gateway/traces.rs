//! Spans over OTLP.

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;

use crate::support::*;

#[tokio::test]
async fn a_call_continues_its_callers_trace_and_does_not_propagate_it_upstream() {
    let collector = Upstream::start(|_| respond(200, &[], "")).await;
    let upstream = Upstream::ok().await;
    let setup = Setup::new()
        .await
        .flags(&["--otlp-endpoint", &collector.url])
        .variable("NO_PROXY", "127.0.0.1");
    let gateway = setup
        .variable("OTEL_EXPORTER_OTLP_HEADERS", "x-team=tools")
        .start()
        .await;
    gateway.connected(source(&upstream.url)).await;
    let code = "export default (_, tools) => tools.call('connection_api_get', {id: 'private'})";
    gateway
        .admin(
            "PUT workspaces/acme/skills/s",
            json!({"description": "s", "source": code}),
        )
        .await;
    let agent = gateway
        .agent(
            "a",
            json!({"tools": ["*"], "code_execution": {"enabled": true, "skills": ["s"]}}),
        )
        .await;

    let parent = |byte: &str, flags| format!("00-{}-{}-{flags}", byte.repeat(16), byte.repeat(8));
    let skill = json!({"name": "agnt_typescript_run_skill", "arguments": {"skill": "s"}, "_meta": {"traceparent": parent("01", "01")}});
    let invalid = json!({"name": "connection_api_get"});
    for (params, header) in [
        (&skill, parent("09", "01")),
        (&invalid, parent("02", "01")),
        (&invalid, parent("03", "00")),
    ] {
        agent
            .legacy("tools/call", params.clone())
            .header("traceparent", header)
            .send()
            .await
            .unwrap();
    }
    assert!(!upstream.last().headers().contains_key("traceparent"));
    tokio::task::spawn_blocking(|| gateway.stop())
        .await
        .unwrap();

    let export = collector.last();
    assert_eq!(export.uri().path(), "/v1/traces");
    assert_eq!(export.headers()["x-team"], "tools");
    let exports = collector
        .requests()
        .into_iter()
        .map(|sent| ExportTraceServiceRequest::decode(sent.into_body()).unwrap());
    let scopes = exports
        .flat_map(|export| export.resource_spans)
        .flat_map(|resource| resource.scope_spans);
    let spans: Vec<_> = scopes.flat_map(|scope| scope.spans).collect();
    let [inner, outer, failed] = &spans[..] else {
        panic!("{spans:#?}")
    };
    assert_eq!(
        [&inner.name, &outer.name],
        [
            "tools/call connection_api_get",
            "tools/call agnt_typescript_run_skill"
        ]
    );
    assert_eq!(
        [&inner.trace_id, &outer.trace_id, &failed.trace_id],
        [&[1; 16], &[1; 16], &[2; 16]]
    );
    assert_eq!(inner.parent_span_id, outer.span_id);
    assert_eq!(outer.parent_span_id, [1; 8]);
    assert_eq!(failed.status.as_ref().unwrap().message, "INVALID_ARGUMENTS");
    assert!(
        inner
            .attributes
            .iter()
            .any(|attribute| attribute.key == "toolgate.request.id")
    );
    assert!(format!("{inner:?}").contains(&agent.id));
    assert!(!format!("{spans:?}").contains("private"));
}
