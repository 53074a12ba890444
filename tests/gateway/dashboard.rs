//! The dashboard's guards, and the edits that it makes. `tests/browser` has its pages.

use crate::support::*;

fn browser() -> reqwest::Client {
    plain_client()
        .redirect(reqwest::redirect::Policy::none())
        .build()
        .unwrap()
}

async fn sign_in(gateway: &Gateway, form: &str) -> reqwest::Response {
    browser()
        .post(format!("{}/dashboard/sign-in", gateway.url))
        .header("origin", &gateway.url)
        .body(form.to_owned())
        .send()
        .await
        .unwrap()
}

#[tokio::test]
async fn a_session_is_its_keys_and_ends_with_it() {
    let gateway = Gateway::start().await;
    gateway
        .admin("PUT workspaces/other", json!({"agents": {"secretive": {}}}))
        .await;
    let agent = gateway.dba(json!({})).await;
    let key = gateway
        .admin("POST workspaces/acme/keys", json!({"scope": "workspace"}))
        .await;
    assert_eq!(
        sign_in(&gateway, &format!("token={}", agent.key))
            .await
            .status(),
        401
    );
    let signed_in = sign_in(
        &gateway,
        &format!("token={}&next=https://elsewhere.example", text(&key["key"])),
    )
    .await;
    let cookie = signed_in.headers()["set-cookie"].to_str().unwrap();
    assert!(
        cookie.contains("HttpOnly; SameSite=Lax")
            && !cookie.contains(text(&key["key"]))
            && signed_in.headers()["location"] == "/dashboard"
    );

    let send = async |method: &str, path: &str, cookie: &str, (name, value): (&str, &str)| {
        let request = browser().request(method.parse().unwrap(), format!("{}/{path}", gateway.url));
        let response = request
            .header("cookie", cookie.split(';').next().unwrap())
            .header(name, value)
            .send()
            .await
            .unwrap();
        assert!(
            !path.starts_with("dashboard")
                || response.headers()["content-security-policy"]
                    .to_str()
                    .unwrap()
                    .starts_with("default-src 'none'")
        );
        (response.status().as_u16(), response.text().await.unwrap())
    };
    let ours = ("sec-fetch-site", "same-origin");
    let page = send("GET", "dashboard/agents?workspace=other", cookie, ours)
        .await
        .1;
    assert!(page.contains(">dba<") && !page.contains("secretive") && !page.contains(">other<"));
    assert_eq!(
        send("GET", "dashboard/api/workspaces/other/agents", cookie, ours)
            .await
            .0,
        403
    );
    assert_eq!(
        send("GET", "admin/v1/workspaces/acme", cookie, ours)
            .await
            .0,
        401
    );
    let target = "dashboard/api/workspaces/acme/agents/dba";
    for foreign in [
        ("sec-fetch-site", "same-site"),
        ("origin", "http://127.0.0.1:9"),
        ("origin", "null"),
        ("accept", "*/*"),
    ] {
        assert_eq!(
            send("DELETE", target, cookie, foreign).await.0,
            403,
            "{foreign:?}"
        );
    }
    assert_eq!(
        send("DELETE", target, cookie, ("origin", &gateway.url))
            .await
            .0,
        200
    );

    gateway
        .admin(
            &format!("DELETE workspaces/acme/keys/{}", text(&key["id"])),
            Value::Null,
        )
        .await;
    for cookie in [cookie, "toolgate_session=AAAA", "a=b"] {
        let page = send("GET", "dashboard/usage", cookie, ours).await.1;
        assert!(page.contains("Sign in") && !page.contains("acme"));
        assert_eq!(
            send("GET", "dashboard/api/workspaces/acme", cookie, ours)
                .await
                .0,
            401
        );
    }
    let attempts =
        futures_util::future::join_all((0..300).map(|_| sign_in(&gateway, "token=guess"))).await;
    assert!(attempts.iter().any(|attempt| attempt.status() == 429));
}

#[tokio::test]
async fn a_patch_keeps_the_rest_and_an_old_version_is_a_conflict() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = gateway
        .connected(with(
            source(&upstream.url),
            json!({"auth": {"type": "bearer", "secret": "kept"}, "cost_cents": 1}),
        ))
        .await;
    let path = "workspaces/acme/connections/api";
    let patch = async |version: &str, body| {
        gateway
            .ask(&format!("PATCH {path}?if_version={version}"), body)
            .await
            .0
    };
    let version = gateway.show(path).await["version"].take();
    let racing = futures_util::future::join_all((1..6).map(|n| {
        patch(
            text(&version),
            json!({"cost_cents": 0, "timeout_seconds": n}),
        )
    }))
    .await;
    assert_eq!(
        [200, 409].map(|status| racing.iter().filter(|got| **got == status).count()),
        [1, 4]
    );
    assert_eq!(
        [
            patch("none", json!({})).await,
            patch("nonsense", json!({})).await
        ],
        [409, 400]
    );
    assert!(
        agent.get("1").await.is_success()
            && upstream.last().headers()["authorization"] == "Bearer kept"
    );

    assert_eq!(
        patch(
            "",
            json!({"openapi": {"text": "openapi: 3.1.0\npaths: {/a: {get: {operationId: only}}}"}})
        )
        .await,
        200
    );
    assert_eq!(
        column(&gateway.items("tools").await, "name"),
        json!(["connection_api_only"])
    );
}
