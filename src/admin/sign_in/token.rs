//! The token endpoint (RFC 6749, RFC 7636) and the revocation endpoint (RFC 7009).

use base64::prelude::*;
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;
use serde_json::json;
use sqlx::{Connection, PgConnection};
use url::Url;

use super::clients::{Client, document_url};
use super::protocol::{self, Error, SCOPE, check_resource, read_form};
use crate::admin::{Admin, Query};
use crate::config::{Digest, UserId};
use crate::http::Response;
use crate::store::BEGIN_WRITE;
use crate::store::audit::Actor;
use crate::tool::Agent;
use crate::users::grants::{self, ACCESS_LIFETIME, LockedGrant, Redeemed};

fn invalid_grant(description: &str) -> Error {
    Error::new("invalid_grant", description)
}

fn required<'a>(form: &'a Query, name: &str) -> Result<&'a str, Error> {
    form.text(name)
        .ok_or_else(|| Error::new("invalid_request", format!("{name} is required")))
}

fn basic_credentials(headers: &HeaderMap) -> Option<(String, String)> {
    let (scheme, encoded) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let pair = BASE64_STANDARD
        .decode(encoded.trim())
        .ok()
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let (id, secret) = str::from_utf8(&pair).ok()?.rsplit_once(':')?;
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Some((decoded(id), decoded(secret)))
}

/// Returns the client's id. A client with a metadata document is a public one, whatever else it sends.
async fn authenticate_client(
    db: &mut PgConnection,
    agent: &Agent,
    headers: &HeaderMap,
    form: &Query,
) -> Result<String, Error> {
    let (client_id, secret) = match basic_credentials(headers) {
        Some((id, secret)) => (id, Some(secret)),
        None => (
            form.text("client_id").unwrap_or_default().to_owned(),
            form.text("client_secret").map(str::to_owned),
        ),
    };
    if document_url(&client_id).is_some() {
        return Ok(client_id);
    }
    match Client::find(db, agent.id, &client_id).await? {
        Some(client) if client.accepts_secret(secret.as_deref()) => Ok(client_id),
        _ => Err(Error::new(
            "invalid_client",
            "the client is not registered here, or its secret is wrong",
        )),
    }
}

/// Whether the request comes from whoever asked for the code.
fn check_code_request(grant: &LockedGrant, form: &Query) -> Result<(), Error> {
    let verifier = required(form, "code_verifier")?;
    if !(43..=128).contains(&verifier.len())
        || BASE64_URL_SAFE_NO_PAD.encode(Digest::of(verifier).0) != grant.code_challenge
    {
        return Err(invalid_grant(
            "the code_verifier does not match the code_challenge",
        ));
    }
    let is_same =
        |given: &str| Url::parse(given).is_ok_and(|url| url.as_str() == grant.redirect_uri);
    if !form.text("redirect_uri").is_none_or(is_same) {
        return Err(invalid_grant("the code was sent to another redirect_uri"));
    }
    Ok(())
}

impl Admin {
    pub(super) async fn issue_tokens(
        &self,
        agent: &Agent,
        headers: &HeaderMap,
        body: &mut Incoming,
    ) -> Result<Response, Error> {
        let form = read_form(body).await?;
        let (kind, token) = match required(&form, "grant_type")? {
            "authorization_code" => ("code", required(&form, "code")?),
            "refresh_token" => ("refresh", required(&form, "refresh_token")?),
            _ => {
                return Err(Error::new(
                    "unsupported_grant_type",
                    "grant_type must be authorization_code or refresh_token",
                ));
            }
        };
        check_resource(&form, &self.mcp_url(agent.id.0))?;
        let mut db = self.sign_in.db(agent.workspace).await?;
        let client_id = authenticate_client(&mut db, agent, headers, &form).await?;

        let mut transaction = db.begin_with(BEGIN_WRITE).await?;
        let grant = LockedGrant::find(&mut transaction, agent.id, token).await?;
        let unknown = || invalid_grant("it is unknown, expired or revoked; sign in again");
        let grant = grant
            .filter(|grant| grant.client_id == client_id)
            .ok_or_else(unknown)?;
        if kind == "code" {
            check_code_request(&grant, &form)?;
        }
        let is_member = |profile: &_| {
            self.snapshots
                .load()
                .people
                .role_of(agent.workspace, profile)
                .is_some()
        };
        let reason = if grant.profile.as_ref().is_none_or(is_member) {
            match grant
                .redeem(&mut transaction, &self.store().cipher, kind, token)
                .await?
            {
                Redeemed::Issued(issued) => {
                    transaction.commit().await?;
                    let tokens = json!({
                        "access_token": issued.access_token,
                        "token_type": "Bearer",
                        "expires_in": ACCESS_LIFETIME.num_seconds(),
                        "refresh_token": issued.refresh_token,
                        "scope": SCOPE,
                    });
                    return Ok(protocol::json(StatusCode::OK, &tokens));
                }
                Redeemed::Invalid => return Err(unknown()),
                Redeemed::Reused => "a code or a refresh token was used twice",
            }
        } else {
            "the person is no longer a member"
        };
        grants::revoke(
            &mut transaction,
            Actor::Gateway,
            agent.workspace,
            grant.id,
            reason,
        )
        .await?;
        transaction.commit().await?;
        drop(db);
        self.users.catch_up().await?;
        Err(invalid_grant(&format!("{reason}, so the grant has ended")))
    }

    /// Either token of a grant ends all of it. A token that is unknown is no error.
    pub(super) async fn revoke_token(
        &self,
        agent: &Agent,
        headers: &HeaderMap,
        body: &mut Incoming,
    ) -> Result<Response, Error> {
        let form = read_form(body).await?;
        let token = required(&form, "token")?;
        let mut db = self.sign_in.db(agent.workspace).await?;
        let client_id = authenticate_client(&mut db, agent, headers, &form).await?;
        let mut transaction = db.begin_with(BEGIN_WRITE).await?;
        let grant = LockedGrant::find(&mut transaction, agent.id, token).await?;
        if let Some(grant) = grant {
            if grant.client_id != client_id {
                return Err(invalid_grant("the token was issued to another client"));
            }
            let actor = Actor::User(UserId(grant.user_id));
            grants::revoke(
                &mut transaction,
                actor,
                agent.workspace,
                grant.id,
                "its client revoked it",
            )
            .await?;
            transaction.commit().await?;
            self.users.catch_up().await?;
        }
        Ok(protocol::json(StatusCode::OK, &json!({})))
    }
}
