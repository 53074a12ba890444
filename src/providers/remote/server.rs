//! One server as its calls reach it: through whose account, in which session, and within what time.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::McpClient;
use super::caller::capabilities;
use crate::http::{offload, pin_in_place};
use crate::mcp::{Failure, Output, Uris};
use crate::providers::user_accounts::UserAccounts;
use crate::tool::Invocation;
use crate::upstream::UpstreamError;

pub(super) struct Server {
    pub mcp_client: Arc<McpClient>,
    /// If it has these, each user has a client and a session of their own.
    pub user_accounts: Option<UserAccounts<McpClient>>,
    pub uris: Uris,
    /// It may make a task of any call.
    pub has_tasks: bool,
}

/// A request of an agent that goes to a server.
pub(super) trait Operation: Sync {
    fn timeout(&self) -> Duration;

    fn send(
        &self,
        invocation: &Invocation<'_>,
        mcp_client: &Arc<McpClient>,
    ) -> impl Future<Output = Result<Output, Failure>> + Send;
}

impl Server {
    async fn run_as_user(
        &self,
        operation: &impl Operation,
        invocation: Invocation<'_>,
        accounts: &UserAccounts<McpClient>,
    ) -> Result<Output, Failure> {
        let shared = &self.mcp_client;
        let account = invocation
            .user()
            .map(|user| user.paired_with(accounts.source));
        let make = |auth| shared.for_account(account.unwrap_or_default(), auth);
        let mcp_client = accounts
            .of_caller(&invocation, &shared.transport.auth, make)
            .await?;
        let outcome = run_in_time(operation, invocation, &mcp_client).await;
        accounts.conclude(&invocation, outcome).await
    }

    pub fn run<'a>(
        &'a self,
        operation: &'a impl Operation,
        invocation: Invocation<'a>,
    ) -> BoxFuture<'a, Result<Output, Failure>> {
        match &self.user_accounts {
            Some(accounts) => pin_in_place(|| self.run_as_user(operation, invocation, accounts)),
            None => pin_in_place(|| run_in_time(operation, invocation, &self.mcp_client)),
        }
    }
}

async fn run_in_time(
    operation: &impl Operation,
    invocation: Invocation<'_>,
    main: &Arc<McpClient>,
) -> Result<Output, Failure> {
    let for_caller = main.for_caller(capabilities(&invocation));
    let mcp_client = for_caller.as_ref().unwrap_or(main);
    let send = pin!(async {
        let _permit = mcp_client
            .transport
            .auth
            .admit(invocation.agent.workspace)
            .await?;
        operation.send(&invocation, mcp_client).await
    });
    within(operation.timeout(), &invocation, send)
        .await
        .unwrap_or_else(|| {
            mcp_client.mark_suspect(invocation.client);
            Err(UpstreamError::timeout(operation.timeout(), invocation.sent).into())
        })
}

/// The time in which the client is being asked does not count.
async fn within<F: Future>(
    limit: Duration,
    invocation: &Invocation<'_>,
    mut work: Pin<&mut F>,
) -> Option<F::Output> {
    let mut remaining = limit;
    let mut added = Duration::ZERO;
    while !remaining.is_zero() {
        if let Ok(outcome) = offload::timeout(remaining, work.as_mut()).await {
            return Some(outcome);
        }
        remaining = invocation.peer?.waited().saturating_sub(added);
        added += remaining;
    }
    None
}
