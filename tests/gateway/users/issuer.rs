//! An agent's OAuth issuer: discovery, codes, tokens and their end.

use futures_util::future::join_all;

use super::company::*;
use super::login_provider::person;
use crate::support::*;

#[tokio::test]
async fn only_an_agent_with_sign_in_advertises_an_issuer() {
    let company = Company::start().await;
    let Company { gateway, agent, .. } = &company;
    let plain = gateway.agent("plain", json!({})).await;
    let challenge = async |agent: &Agent| {
        let response = client().post(&agent.url).send().await.unwrap();
        assert_eq!(response.status(), 401);
        response.headers()["www-authenticate"]
            .to_str()
            .unwrap()
            .to_owned()
    };
    let path = |agent: &Agent| {
        format!(
            "/.well-known/oauth-protected-resource/runtime/agents/{}/mcp",
            agent.id
        )
    };
    assert!(challenge(agent).await.contains(&format!(
        "resource_metadata=\"{}{}\"",
        gateway.url,
        path(agent)
    )));
    let (_, resource) = read(gateway.get(&path(agent)).await).await;
    assert_eq!(resource["resource"], agent.url);
    assert_eq!(
        resource["authorization_servers"],
        json!([company.client.issuer])
    );
    let issuer_path = |agent: &Agent| {
        format!(
            "/.well-known/oauth-authorization-server/oauth/agents/{}",
            agent.id
        )
    };
    let (_, issuer) = read(gateway.get(&issuer_path(agent)).await).await;
    assert_eq!(issuer["issuer"], company.client.issuer);

    assert!(!challenge(&plain).await.contains("resource_metadata"));
    for path in [
        &path(&plain),
        &issuer_path(&plain),
        "/.well-known/oauth-protected-resource",
        "/.well-known/oauth-authorization-server",
    ] {
        assert_eq!(gateway.get(path).await.status(), 404, "{path}");
    }
    assert_eq!(agent.ping_status().await, 200);
}

#[tokio::test]
async fn a_person_acts_pays_and_shows_in_the_log_and_no_token_is_kept() {
    let company = Company::start().await;
    let first = company.employee("first").await;
    first.agent.get_item("1").await.assert_success();
    company.agent.get_item("2").await.assert_success();
    let gateway = &company.gateway;
    assert_eq!(
        column(&gateway.usage("").await, "user"),
        json!([null, "first@example.com"])
    );
    assert_eq!(gateway.usage("user=first@example.com").await.len(), 1);
    assert_eq!(gateway.usage("user=nobody").await.len(), 0);
    let totals = gateway
        .items("usage/totals?by=user&user=first@example.com")
        .await;
    assert_eq!(column(&totals, "calls"), json!([1]), "{totals:?}");

    let grants = gateway.items("grants").await;
    assert_eq!(column(&grants, "user"), json!(["first@example.com"]));
    let all_rows = "SELECT string_agg(query_to_xml(format('TABLE %I.%I', schemaname, tablename), true, false, '')::text, '')
        FROM pg_tables WHERE schemaname = current_schema()";
    let kept = gateway.setup.database.text(all_rows).await + &gateway.output();
    assert!(kept.contains("first@example.com"));
    for secret in [&first.agent.key, &first.refresh_token, "the-login-secret"] {
        assert!(!kept.contains(secret), "{secret}");
    }
}

#[tokio::test]
async fn a_wrong_authorization_request_gets_the_protocols_error() {
    let company = Company::start().await;
    let browser = company.employee("first").await.browser;
    let open = async |change| {
        browser
            .open(&company.client.authorization_url(&[change]))
            .await
    };
    for uri in [
        "https://chat.example/callback/other",
        "https://chat.example:8443/callback",
        "https://other.example/callback",
    ] {
        open(("redirect_uri", uri))
            .await
            .assert_shows(400, "invalid_request");
    }
    open(("client_id", "unknown"))
        .await
        .assert_shows(400, "invalid_client");
    for (change, error) in [
        (("response_type", "token"), "unsupported_response_type"),
        (("code_challenge", ""), "invalid_request"),
        (("code_challenge_method", "plain"), "invalid_request"),
        (("resource", "https://other.example/mcp"), "invalid_target"),
    ] {
        let answer = open(change).await.parameters();
        assert_eq!((&*answer["error"], &*answer["state"]), (error, "a b&c"));
    }

    let mut consent = open(("resource", &company.agent.url)).await;
    let denied = browser.press(&consent, "deny").await.parameters();
    assert_eq!(denied["error"], "access_denied");
    assert!(!denied.contains_key("code"));
    let other = company.employee("second").await.browser;
    other
        .press(&consent, "allow")
        .await
        .assert_shows(403, "another sign-in");
    consent.text.clear();
    browser
        .press(&consent, "allow")
        .await
        .assert_shows(403, "another sign-in");
}

#[tokio::test]
async fn a_code_is_good_once_for_whoever_asked_for_it() {
    let company = Company::start().await;
    let Company {
        gateway, client, ..
    } = &company;
    company.provider.vouch_for(person("first"));
    let browser = company.browser();
    let code = client.code(&browser).await;
    let other_client = Client::register(gateway, &company.agent, json!({})).await;
    for (change, error) in [
        (("code_verifier", &*VERIFIER.repeat(2)), "invalid_grant"),
        (
            ("redirect_uri", "https://chat.example/other"),
            "invalid_grant",
        ),
        (("client_id", &other_client.id), "invalid_grant"),
        (("client_id", "unknown"), "invalid_client"),
        (("resource", "https://other.example"), "invalid_target"),
        (("grant_type", "password"), "unsupported_grant_type"),
    ] {
        assert_oauth_error(client.redeem(&code, &[change]).await, error);
    }
    assert_oauth_error(client.refresh(&code).await, "invalid_grant");
    assert_eq!(
        company.agent.with_key(&json!(code)).ping_status().await,
        401
    );

    let (_, tokens) = client.redeem(&code, &[]).await;
    let signed_in = company.agent.with_key(&tokens["access_token"]);
    assert_eq!(signed_in.ping_status().await, 200);
    assert_oauth_error(client.redeem(&code, &[]).await, "invalid_grant");
    assert_eq!(signed_in.ping_status().await, 401);

    let code = client.code(&browser).await;
    let age = "UPDATE user_tokens SET expires_at = expires_at - interval '10 minutes'";
    gateway.setup.database.run(age).await;
    assert_oauth_error(client.redeem(&code, &[]).await, "invalid_grant");
}

#[tokio::test]
async fn a_token_is_good_for_one_agent_and_for_nothing_else() {
    let company = Company::start().await;
    let gateway = &company.gateway;
    let admin = company.employee("ops").await;
    let token = json!(admin.agent.key);
    let other = gateway.agent("other", json!({"sign_in": true})).await;
    assert_eq!(admin.agent.ping_status().await, 200);
    let response = other
        .with_key(&token)
        .legacy("ping", json!({}))
        .send()
        .await
        .unwrap();
    assert_eq!(response.status(), 401);
    assert!(
        response.headers()["www-authenticate"]
            .to_str()
            .unwrap()
            .contains("invalid_token")
    );
    let others_client = Client::register(gateway, &other, json!({})).await;
    assert_oauth_error(
        others_client.refresh(&admin.refresh_token).await,
        "invalid_grant",
    );

    let (status, _) = gateway
        .request_as(text(&token), "GET workspaces/acme", Value::Null)
        .await;
    assert_eq!(status, 401);
    assert_eq!(try_mint(&admin.agent, json!({})).await.0, 403);
    let with_refresh_token = admin.agent.with_key(&json!(admin.refresh_token));
    assert_eq!(with_refresh_token.ping_status().await, 401);
}

#[tokio::test]
async fn refresh_tokens_rotate_and_a_late_reuse_ends_the_grant() {
    let company = Company::start().await;
    let first = company.employee("first").await;
    let at_once = join_all((0..4).map(|_| company.client.refresh(&first.refresh_token))).await;
    let (status, tokens) = &at_once[0];
    assert_eq!(*status, 200, "{tokens}");
    assert!(at_once.iter().all(|answer| answer == &at_once[0]));
    assert_ne!(tokens["refresh_token"], first.refresh_token);
    let renewed = first.agent.with_key(&tokens["access_token"]);
    assert_eq!(renewed.ping_status().await, 200);

    let age = "UPDATE user_tokens SET used_at = used_at - interval '1 minute'";
    company.gateway.setup.database.run(age).await;
    assert_oauth_error(
        company.client.refresh(&first.refresh_token).await,
        "invalid_grant",
    );
    assert_eq!(renewed.ping_status().await, 401);
    assert_oauth_error(
        company.client.refresh(text(&tokens["refresh_token"])).await,
        "invalid_grant",
    );
}

#[tokio::test]
async fn a_client_is_told_that_it_cannot_revoke_another_clients_token() {
    let company = Company::start().await;
    let first = company.employee("first").await;
    let other = Client::register(&company.gateway, &company.agent, json!({})).await;
    let fields = [("token", first.refresh_token.as_str())];
    assert_oauth_error(other.post("revoke", &fields).await, "invalid_grant");
    assert_eq!(first.agent.ping_status().await, 200);
    assert_eq!(other.post("revoke", &[("token", "unknown")]).await.0, 200);
}

#[tokio::test]
async fn every_way_to_end_access_reaches_every_replica() {
    let company = Company::start().await;
    let replica = Setup::on(&company.gateway.setup.database).start().await;
    let bystander = company.employee("bystander").await.agent.at(&replica);
    let warm = async |claims| {
        let mut employee = company.sign_in(claims).await;
        employee.agent = employee.agent.at(&replica);
        assert_eq!(employee.agent.ping_status().await, 200);
        employee
    };
    let assert_ended = async |employee: Employee| {
        wait_until_refused(&employee.agent).await;
        assert_oauth_error(
            company.client.refresh(&employee.refresh_token).await,
            "invalid_grant",
        );
        assert_eq!(bystander.ping_status().await, 200);
    };

    let employee = warm(person("revoking")).await;
    let revoked = company
        .client
        .post("revoke", &[("token", &employee.refresh_token)])
        .await;
    assert_eq!(revoked.0, 200);
    assert_ended(employee).await;

    let employee = warm(person("revoked")).await;
    let grants = company
        .gateway
        .items("grants?user=revoked@example.com")
        .await;
    company
        .admin(
            &format!("DELETE grants/{}", text(&grants[0]["id"])),
            Value::Null,
        )
        .await;
    assert_ended(employee).await;

    let employee = warm(person("removed")).await;
    company
        .admin("DELETE users/removed@example.com", Value::Null)
        .await;
    assert_ended(employee).await;

    let lead = |groups: &[&str]| json!({"sub": "lead", "groups": groups});
    let employee = warm(lead(&["leads"])).await;
    company
        .first_page(lead(&[]))
        .await
        .assert_shows(403, "not a member");
    assert_ended(employee).await;

    let employee = warm(lead(&["leads"])).await;
    company
        .admin("PATCH ", json!({"members": {"group:leads": null}}))
        .await;
    assert_ended(employee).await;

    company
        .admin("PATCH agents/assistant", json!({"sign_in": false}))
        .await;
    wait_until_refused(&bystander).await;
    assert_eq!(company.agent.at(&replica).ping_status().await, 200);
}

#[tokio::test]
async fn known_users_go_on_through_an_outage_and_others_are_told_to_retry() {
    let mut server = Server::start().await;
    let company = Company::on(Setup::on(&server.database)).await;
    let known = company.employee("known").await.agent;
    let unseen = company.employee("unseen").await.agent;
    known.get_item("1").await.assert_success();
    server.stop();
    known.get_item("2").await.assert_success();
    assert_eq!(unseen.ping_status().await, 503);
    let forged = format!("{}0", &unseen.key[..unseen.key.len() - 2]);
    assert_eq!(unseen.with_key(&json!(forged)).ping_status().await, 401);
    server.restart().await;
    eventually("the other user is let in", async || {
        unseen.ping_status().await == 200
    })
    .await;
    eventually("both calls are logged", async || {
        company.gateway.usage("user=known@example.com").await.len() == 2
    })
    .await;
}

#[tokio::test]
async fn with_no_login_the_page_takes_a_key_that_has_a_user() {
    let gateway = Gateway::start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let agent = gateway.agent("bot", json!({"sign_in": true})).await;
    let key = json!({"scope": "agent", "agent": "bot", "user": "laptop"});
    let key = gateway.admin("POST workspaces/acme/keys", key).await;
    let client = Client::register(&gateway, &agent, json!({})).await;
    let browser = Browser::new(&[&gateway.url]);
    let form = browser.open(&client.authorization_url(&[])).await;
    let refused = browser.submit(&form, &[("key", &agent.key)]).await;
    refused.assert_shows(401, "that has a user");
    let consent = browser.submit(&form, &[("key", text(&key["key"]))]).await;
    consent.assert_shows(200, "laptop");

    let signed_in = agent.with_key(&client.sign_in(&browser).await["access_token"]);
    signed_in
        .call("agnt_credits_balance", json!({}))
        .await
        .assert_success();
    assert_eq!(gateway.usage("").await[0]["user"], "laptop");
    gateway
        .admin(
            &format!("DELETE workspaces/acme/keys/{}", text(&key["id"])),
            Value::Null,
        )
        .await;
    assert_eq!(signed_in.ping_status().await, 401);
}
