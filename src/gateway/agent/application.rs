//! What an application does with an agent's key: reporting model usage, minting tokens and confirming accounts.

use http::header::CACHE_CONTROL;
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};

use super::RequestBody;
use super::authenticate::Caller;
use super::endpoint::ApplicationRoute;
use crate::config::UserId;
use crate::gateway::WorkerContext;
use crate::http::{ApiError, Response, json_response, parse_body, read_fields, read_request};
use crate::upstream::oauth::{LinkStage, UserLink};
use crate::usage::model_usage::ModelUsage;
use crate::users::{TokenRequest, accounts, rows};

const MAX_MODEL_USAGE_LEN: usize = 16 << 10;
const MAX_BODY_LEN: usize = 128 << 10;
const MAX_CODE_LEN: usize = 1_000;

pub async fn handle(
    worker: &WorkerContext,
    route: ApplicationRoute,
    caller: &Caller,
    body: impl RequestBody,
) -> Result<Response, ApiError> {
    let agent = &caller.agent;
    let Some(key) = caller.principal.key.filter(|_| !caller.is_token) else {
        return Err(ApiError::forbidden(
            "a token only calls tools; this needs a key of the agent",
        ));
    };
    let result = match route {
        ApplicationRoute::ComputeUsage if caller.principal.user().is_some() => {
            return Err(ApiError::forbidden(
                "a key that has a user cannot report model usage",
            ));
        }
        // Also for a disabled agent, whose last conversations still cost something.
        ApplicationRoute::ComputeUsage => {
            let usage = ModelUsage::read(&read_json(body, MAX_MODEL_USAGE_LEN).await?)?;
            json!(
                usage
                    .record(&worker.services.db, agent.workspace, agent.id)
                    .await?
            )
        }
        _ if !agent.is_enabled => return Err(ApiError::forbidden("this agent is disabled")),
        ApplicationRoute::Tokens => {
            let request = read_fields(
                &read_json(body, MAX_BODY_LEN).await?,
                TokenRequest::from_fields,
            )?;
            json!(
                worker
                    .users
                    .mint(agent.workspace, agent.id, key, request)
                    .await?
            )
        }
        ApplicationRoute::ConfirmAccount => {
            confirm_account(worker, caller, &read_json(body, MAX_BODY_LEN).await?).await?
        }
    };
    let mut response = json_response(StatusCode::OK, &result);
    response
        .headers_mut()
        .insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(response)
}

async fn read_json(body: impl RequestBody, limit: usize) -> Result<Value, ApiError> {
    parse_body(&read_request(body, limit, None).await?)
}

/// `user` is whom the application has found in the browser that brought the code.
async fn confirm_account(
    worker: &WorkerContext,
    caller: &Caller,
    body: &Value,
) -> Result<Value, ApiError> {
    let agent = &caller.agent;
    let (code, name) = read_fields(body, |fields| {
        let code = fields.line("connect_code", MAX_CODE_LEN);
        let name = fields.line("user", rows::MAX_NAME_LEN);
        code.zip(name)
    })?;
    let user = UserId::of_application(agent.workspace, &name);
    if caller.principal.user().is_some_and(|own| own != user) {
        return Err(ApiError::forbidden(
            "this key has a user, and confirms only that user's accounts",
        ));
    }
    let cipher = &worker.services.store.cipher;
    let unknown = || ApiError::not_found("this code is unknown, used or expired");
    let link = UserLink::open(cipher, &code).filter(|link| link.agent == agent.id.0);
    let mut link = link.ok_or_else(unknown)?;
    let LinkStage::OpenedIn(browser) = link.stage else {
        return Err(unknown());
    };
    // A code that was brought for the wrong user is still in that browser's address bar, where its own user might learn it.
    let mut db = worker.services.db.acquire(agent.workspace).await?;
    if !accounts::use_connect_code(&mut *db, &code).await? {
        return Err(unknown());
    }
    if link.user != user {
        return Err(ApiError::forbidden("the link was made for another user"));
    }
    link.stage = LinkStage::ConfirmedFor(browser);
    Ok(json!({"continue_url": link.url(cipher, &worker.public_url)}))
}
