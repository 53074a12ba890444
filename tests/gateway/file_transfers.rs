//! A workspace's files as the arguments and the results of calls.

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::TokioIo;

use crate::support::*;

const SECRET: &str = "the-vendors-secret";

fn storage(url: &str) -> Value {
    let file = json!({"type": "string", "format": "binary"});
    let form = json!({"type": "object", "properties": {"note": {"type": "string"}, "files": {"type": "array", "items": file}}});
    let paths = json!({
        "/raw": {"put": {"operationId": "put", "requestBody": {"content": {"application/octet-stream": {"schema": file}}}}, "get": {"operationId": "get"}},
        "/form": {"post": {"operationId": "post", "requestBody": {"content": {"multipart/form-data": {"schema": form}}}}},
    });
    with(
        source_of(url, paths),
        json!({"auth": {"type": "bearer", "secret": SECRET}}),
    )
}

/// More than a result may have. The secret is echoed so often that some chunk ends inside it.
fn download(secret: &str) -> Vec<u8> {
    format!("{secret} 0123456789\n").repeat(700_000).into()
}

#[tokio::test]
async fn a_result_streams_into_a_file_and_that_into_a_request_over_both_protocols() {
    let vendor = Upstream::start(|request| {
        respond(
            200,
            &[],
            if request.method() == "GET" {
                download(SECRET)
            } else {
                b"{}".into()
            },
        )
    })
    .await;
    let certificate = Certificate::new("h2");
    let acceptor = certificate.acceptor.clone();
    let compare = hyper::service::service_fn(async |request: http::Request<Incoming>| {
        let is_same = request.into_body().collect().await?.to_bytes() == download("[masked]");
        Ok::<_, hyper::Error>(http::Response::new(Full::new(Bytes::from(
            is_same.to_string(),
        ))))
    });
    let http2 = raw_upstream(move |stream| {
        let accept = acceptor.accept(stream);
        async move {
            let server =
                hyper::server::conn::http2::Builder::new(hyper_util::rt::TokioExecutor::new());
            let _ = server
                .serve_connection(TokioIo::new(accept.await.unwrap()), compare)
                .await;
        }
    });
    let gateway = certificate.trusted_by(Setup::new().await).start().await;
    let agent = gateway.connected(storage(&vendor.url)).await;
    gateway
        .admin(
            "PUT workspaces/acme/connections/two",
            storage(&format!("https://{}", http2.await)),
        )
        .await;

    assert!(
        agent
            .call("connection_api_get", json!({}))
            .await
            .error_contains("larger than the limit")
    );
    let save = json!({"name": "dumps/all", "tool": "connection_api_get"});
    let file = agent.call("agnt_files_upload", save.clone()).await.json();
    assert_eq!(file["size"], download("[masked]").len());
    assert!(
        agent
            .call("agnt_files_upload", save)
            .await
            .error_contains("exists")
    );
    assert_eq!(vendor.count(), 2);

    agent
        .call("connection_api_put", json!({"body": "file:dumps/all"}))
        .await
        .assert_success();
    assert!(*vendor.last().body() == download("[masked]"));
    assert_eq!(
        agent
            .call("connection_two_put", json!({"body": "file:dumps/all"}))
            .await
            .text(),
        "true"
    );
}

#[tokio::test]
async fn a_form_takes_only_the_files_that_the_agent_may_read() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let owner = gateway.connected(storage(&vendor.url)).await;
    for (name, content) in [
        ("public/a \"b\".csv", "x,y"),
        ("public/empty.txt", ""),
        ("private.txt", "no"),
    ] {
        owner
            .call("agnt_files_upload", json!({"name": name, "text": content}))
            .await
            .assert_success();
    }
    let agent = gateway.agent("sender", json!({"tools": ["*"], "files": {"read": ["public/*"]}, "writes": "ask", "approval_wait_seconds": 0})).await;
    let send = async |files: Value| {
        let arguments = json!({"body": {"note": "private.txt", "files": files}});
        let held = agent
            .call("connection_api_post", arguments.clone())
            .await
            .error();
        gateway.approve(text(&held["approval_id"])).await;
        agent
            .call("agnt_call_result", json!({"call_id": held["call_id"]}))
            .await
    };
    assert_eq!(send(json!(["private.txt"])).await.error_code(), "NOT_FOUND");
    send(json!([
        "public/a \"b\".csv",
        "aGk=",
        "file:public/empty.txt"
    ]))
    .await
    .assert_success();
    let body = String::from_utf8(vendor.last().body().to_vec()).unwrap();
    for part in [
        "name=\"note\"\r\n\r\nprivate.txt\r\n",
        "filename=\"a %22b%22.csv\"\r\nContent-Type: text/csv\r\n\r\nx,y\r\n",
        "\r\n\r\nhi\r\n",
        "filename=\"empty.txt\"\r\nContent-Type: text/plain\r\n\r\n\r\n--",
    ] {
        assert!(body.contains(part), "{part}: {body}");
    }
    assert_eq!(vendor.count(), 1);
}

#[tokio::test]
async fn a_files_name_has_one_spelling_where_another_would_do_harm() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let agent = gateway.connected(storage(&vendor.url)).await;
    for name in ["Makefile", "private.txt"] {
        agent
            .call("agnt_files_upload", json!({"name": name, "text": "all"}))
            .await
            .assert_success();
    }
    let put = async |body: &str| {
        agent
            .call("connection_api_put", json!({ "body": body }))
            .await
    };
    assert!(
        put("Makefile")
            .await
            .error_contains("write `file:Makefile`")
    );
    let rule = json!({"tools": ["connection_api_put"], "when": {"body": "file:private.txt"}, "then": "deny"});
    gateway
        .admin(
            "PATCH workspaces/acme/agents/bot",
            json!({ "rules": [rule] }),
        )
        .await;
    for name in ["private.txt", "file:./private.txt"] {
        assert!(put(name).await.error_contains("write `file:private.txt`"));
    }
    let untyped = json!({"name": "out", "content_type": "json", "tool": "connection_api_get"});
    assert!(
        agent
            .call("agnt_files_upload", untyped)
            .await
            .error_contains("no media type")
    );
    assert_eq!(vendor.count(), 0);
}
