//! Who a login provider's answer makes a person, and the config of logins.

use super::company::*;
use super::login_provider::{LoginProvider, person};
use crate::support::*;

#[tokio::test]
async fn an_id_token_that_is_wrong_in_any_way_signs_nobody_in() {
    let company = Company::start().await;
    for mistake in [
        json!({"iss": "http://127.0.0.1:9"}),
        json!({"aud": "another-client"}),
        json!({"aud": ["toolgate", "another-client"], "azp": "another-client"}),
        json!({"exp": 1}),
        json!({"nonce": "another"}),
        json!({"sub": ""}),
        json!({"test_other_key": true}),
        json!({"test_algorithm": "none"}),
        json!({"test_algorithm": "HS256"}),
    ] {
        let page = company.first_page(with(person("first"), mistake)).await;
        page.assert_shows(502, "ID token");
    }
    assert!(company.gateway.items("users").await.is_empty());
    company
        .first_page(person("first"))
        .await
        .assert_shows(200, "first@example.com");
}

#[tokio::test]
async fn a_providers_answer_counts_only_in_the_browser_that_asked() {
    let company = Company::start().await;
    company.provider.vouch_for(person("first"));
    let starter = Browser::new(&[&company.gateway.url]);
    let at_provider = starter.open(&company.client.authorization_url(&[])).await;
    let answer = Browser::new(&[]).open(at_provider.url.as_str()).await;
    assert_eq!(
        company.browser().open(answer.url.as_str()).await.status,
        400
    );
    starter
        .open(answer.url.as_str())
        .await
        .assert_shows(200, "first@example.com");
}

#[tokio::test]
async fn a_person_is_their_subject_and_only_a_verified_address_counts() {
    let company = Company::start().await;
    let with_claims = |changes| with(person("first"), changes);
    for outsider in [
        json!({"email_verified": false}),
        json!({"email_verified": null}),
        json!({"email": "first@example.com.example"}),
        json!({"email": "first@not-example.com"}),
        json!({"email": "group:leads"}),
    ] {
        let page = company.first_page(with_claims(outsider)).await;
        page.assert_shows(403, "not a member");
    }

    let note = json!({"content": "the first one's note"});
    let first = company.employee("first").await.agent;
    first
        .call("agnt_memory_remember", note)
        .await
        .assert_success();
    let recalls = async |changes| {
        let agent = company.sign_in(with_claims(changes)).await.agent;
        let found = agent
            .call("agnt_memory_search", json!({"query": "note"}))
            .await;
        found.text().contains("the first one's note")
    };
    assert!(recalls(json!({"email": "Renamed@Example.com"})).await);
    assert!(!recalls(json!({"sub": "successor"})).await);
}

#[tokio::test]
async fn a_workspaces_own_login_replaces_the_operators() {
    let company = Company::start().await;
    let before = company.employee("first").await;
    assert_eq!(before.agent.ping_status().await, 200);
    let own = LoginProvider::start().await;
    own.vouch_for(person("first"));
    company
        .admin("PATCH ", json!({"login": own.config()}))
        .await;
    assert_eq!(before.agent.ping_status().await, 401);
    let again = before
        .browser
        .open(&company.client.authorization_url(&[]))
        .await;
    assert!(
        again.url.as_str().starts_with(&own.upstream.url),
        "{again:?}"
    );

    let browser = Browser::new(&[&company.gateway.url, &own.upstream.url]);
    company.client.sign_in(&browser).await;
    let users = company.gateway.items("users").await;
    assert_eq!(
        column(&users, "name"),
        json!(["first@example.com", "first@example.com"])
    );
}

#[tokio::test]
async fn logins_are_exported_without_their_secrets_and_only_the_operator_sets_the_shared_one() {
    let company = Company::start().await;
    let Company {
        gateway, provider, ..
    } = &company;
    company.admin("PUT login", provider.config()).await;
    let exported = gateway.show("export").await;
    assert_eq!(exported["login"]["client_id"], "toolgate");
    assert_eq!(
        exported["workspaces"]["acme"]["login"]["client_id"],
        "toolgate"
    );
    assert!(!exported.to_string().contains("the-login-secret"));
    let applied = gateway.admin("POST apply", exported).await;
    assert_eq!(applied["changes"], json!([]));

    let key = company
        .admin("POST keys", json!({"scope": "workspace"}))
        .await;
    for (request, body) in [
        ("PUT login", provider.config()),
        ("POST apply", json!({"login": provider.config()})),
    ] {
        let (status, _) = gateway.request_as(text(&key["key"]), request, body).await;
        assert_eq!(status, 403, "{request}");
    }
    let plain_http = with(provider.config(), json!({"issuer": "http://login.example"}));
    assert!(
        gateway
            .admin_error(400, "PUT login", plain_http)
            .await
            .contains("https://")
    );
}

#[tokio::test]
async fn a_person_who_cancels_at_the_provider_gets_a_link_that_tells_the_client() {
    let company = Company::start().await;
    let browser = Browser::new(&[&company.gateway.url]);
    let asked = browser
        .open(&company.client.authorization_url(&[]))
        .await
        .parameters();
    let cancelled = format!(
        "{}?error=access_denied&state={}",
        asked["redirect_uri"], asked["state"]
    );
    let answer = browser.open(&cancelled).await;
    answer.assert_shows(200, &format!("href=\"{REDIRECT_URI}?error=access_denied"));
}

#[tokio::test]
async fn a_wrong_request_sends_nobody_to_the_client_before_they_have_signed_in() {
    let company = Company::start().await;
    let browser = Browser::new(&[&company.gateway.url]);
    let changes = [("response_type", "token")];
    let wrong = company.client.authorization_url(&changes);
    let at_provider = browser.open(&wrong).await.parameters();
    assert!(at_provider["redirect_uri"].starts_with(&company.gateway.url));
}
