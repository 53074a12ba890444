//! The stages of a call that depend on its agent's config: validate, rules, approve, reserve, execute and filter.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use opentelemetry::Context;
use serde_json::Value;
use uuid::Uuid;

use super::approval::ConsumedApproval;
use super::context::{CallContext, Resumption};
use super::filter::{Filter, RESULT_DROPPED};
use super::nested::call_nested;
use super::rules::Ruling;
use crate::approvals::{Approval, ApprovalRequest};
use crate::config::Verdict;
use crate::gateway::principal::{AuthError, Principal};
use crate::http::{offload, pin_in_place};
use crate::json::{Tape, nearest, truncate};
use crate::mcp::{Call, Content, Delivery, Failure, FailureCode, Frame, Output};
use crate::snapshot::Revision;
use crate::stored_calls::large_results::ResultOwner;
use crate::tool::{Agent, CallHost, Destination, Invocation, Tool};
use crate::usage::{Amount, Payers, Reservation, sessions};

/// How often a call starts again because the config changed while it waited.
const MAX_RESTARTS: usize = 5;

/// One try of a call, under one version of its agent's config.
pub struct Attempt<'a> {
    context: CallContext<'a>,
    call: Call<'a>,
    /// The version that the call started with. All versions have the same accounts.
    first: &'a Agent,
    /// The version that was served at the last restart.
    reloaded: Option<Result<Arc<Agent>, AuthError>>,
    restarts: usize,
    /// The call's own span, if traces are on.
    trace: Option<Context>,
    /// Its handler has made a call of its own.
    has_called: AtomicBool,
}

/// A call whose tool exists, and whose arguments fit it.
pub struct Validated<'a> {
    agent: &'a Agent,
    tool: &'a Tool,
    session: &'a str,
    /// The arguments to run with, if those that came had to be coerced.
    coerced: Option<Value>,
}

impl<'a> Attempt<'a> {
    pub fn first(
        context: CallContext<'a>,
        agent: &'a Agent,
        call: Call<'a>,
        trace: Option<Context>,
    ) -> Self {
        Self {
            context,
            call,
            first: agent,
            reloaded: None,
            restarts: 0,
            trace,
            has_called: AtomicBool::new(false),
        }
    }

    /// A visitor's call does not, because its site may not offer the tool under the new config.
    pub fn may_restart_after(&self, failure: &Failure) -> bool {
        failure.is_stale && self.restarts < MAX_RESTARTS && !self.is_public()
    }

    pub fn restart(&mut self) {
        self.restarts += 1;
        self.reloaded = Some(self.context.authenticate());
    }

    fn principal(&self) -> &'a Principal {
        &self.context.request.principal
    }

    fn agent(&self) -> Result<&Agent, AuthError> {
        match &self.reloaded {
            None => Ok(self.first),
            Some(reloaded) => reloaded.as_deref().map_err(|error| *error),
        }
    }

    /// If the call is resumed in the middle of its handler, where that had stopped.
    fn resumed_frame(&self) -> Option<&'a Frame> {
        self.context.resumption?.suspension.frames.last()
    }

    /// An identical call could be a client's repeat of this one, unless this has a key or comes from a tool.
    fn is_distinct(&self) -> bool {
        let CallContext {
            depth,
            idempotency_key,
            resumption,
            ..
        } = self.context;
        depth > 0
            || idempotency_key.is_some()
            || resumption.is_some_and(|resumption| resumption.vendors_key.is_some())
    }

    pub async fn validate(&self) -> Result<Validated<'_>, Failure> {
        let agent = self.agent()?;
        let principal = self.principal();
        let tool = match agent.table.tool_for(self.call) {
            Some(tool) if !self.call.is_for_tool || principal.may_call(agent, self.call.name) => {
                tool
            }
            _ if self.restarts > 0 => return Err(lost_tool()),
            _ => return Err(unknown_tool(agent, principal, self.call.name)),
        };
        let session = sessions::id(self.context.session).ok_or_else(|| {
            Failure::invalid_arguments(format!(
                "a session's id is one line of at most {} bytes",
                sessions::MAX_ID_LEN
            ))
        })?;
        offload::before_validating(self.call.arguments.node_count(), tool.definition.len()).await;
        let coerced = tool.check(self.call.arguments)?;
        Ok(Validated {
            agent,
            tool,
            session,
            coerced,
        })
    }

    pub async fn apply_rules(&self, validated: &Validated<'_>) -> Result<Ruling, Failure> {
        let Validated { agent, tool, .. } = validated;
        let Some(policy) = agent.table.policy(self.call.name) else {
            return Ok(Ruling::default());
        };
        let coerced = validated.coerced.as_ref().map(Tape::from_value);
        let arguments = self.call_with(coerced.as_ref()).arguments;
        pin_in_place(|| {
            Ruling::of(
                self.context,
                agent,
                tool,
                policy,
                arguments,
                self.resumed_frame().is_some(),
            )
        })
        .await
    }

    /// Refuses a call that is denied. Waits for a person if the call needs one, and returns the approval. That is consumed only by `execute`, so
    /// a call that cannot be paid for keeps it.
    pub async fn approve(
        &self,
        validated: &Validated<'_>,
        ruling: &Ruling,
    ) -> Result<Option<Approval>, Failure> {
        ruling.enforce()?;
        let Validated { agent, tool, .. } = validated;
        let held_for = self
            .context
            .resumption
            .map(|resumption| resumption.suspension.approval);
        match self.resumed_frame() {
            Some(frame) if frame.tool == self.call.name => return Ok(None),
            None if held_for.is_none() && ruling.verdict() == Verdict::Allow => {
                return Ok(None);
            }
            _ if self.is_public() => return Err(Failure::stale()),
            _ => {}
        }
        let coerced = validated.coerced.as_ref().map(Tape::from_value);
        let call = self.call_with(coerced.as_ref());
        tool.handler.check_request(call.arguments)?;
        let request = self.context.request;
        let mut settings = agent.approvals;
        settings.wait = match self.context.may_wait {
            true => settings.wait.saturating_sub(request.approval_waits.total()),
            false => Duration::ZERO,
        };
        let wait = self.context.worker.gate.approval(ApprovalRequest {
            workspace: agent.workspace,
            agent: agent.id,
            user: self.principal().user(),
            call,
            settings,
            held_for,
            is_distinct: self.is_distinct(),
        });
        // Boxed, so that it adds nothing to the size of the calls that need no approval.
        let approval = request
            .approval_waits
            .during(pin_in_place(|| request.request_id.scope(wait)))
            .await?;
        self.confirm_config()?;
        Ok(Some(approval))
    }

    pub async fn reserve(
        &self,
        validated: &Validated<'_>,
        ruling: &Ruling,
    ) -> Result<Reservation<'a>, Failure> {
        let payers = Payers {
            agent: &self.first.account,
            workspace: &self.first.workspace_account,
            caller: self
                .principal()
                .access
                .as_ref()
                .map(|access| &access.spending),
            budget: &validated.agent.budget,
            user_budget: &validated.agent.user_budget,
        };
        let is_counted =
            payers.limit_calls() && self.call.is_for_tool && self.resumed_frame().is_none();
        let cost = Amount::new(validated.tool.price, is_counted.into());
        let ends_once_sent = !cost.is_zero()
            || ruling.debit().is_some()
            || self.context.idempotency_key.is_some()
            || validated.tool.handler.is_unstoppable();
        self.context
            .state
            .ends_once_sent
            .store(ends_once_sent, Relaxed);
        if let Some(reservation) = Reservation::try_take(cost, &payers)? {
            return Ok(reservation);
        }
        let reservation = pin_in_place(|| Reservation::take(cost, &payers)).await?;
        self.confirm_config()?;
        Ok(reservation)
    }

    pub async fn execute(
        &self,
        validated: &Validated<'_>,
        approval: Option<Approval>,
        idempotency_key: Option<Uuid>,
    ) -> Result<Output, Failure> {
        let CallContext {
            worker,
            state,
            peer,
            ..
        } = self.context;
        let Validated {
            agent,
            tool,
            session,
            ..
        } = validated;
        let approval = match approval {
            Some(approval) => Some(
                pin_in_place(|| {
                    ConsumedApproval::consume(self.context, approval, self.is_distinct())
                })
                .await?,
            ),
            None => None,
        };
        let coerced = validated.coerced.as_ref().map(Tape::from_value);
        let invocation = Invocation {
            call: self.call_with(coerced.as_ref()),
            agent,
            access: self.principal().access.as_deref(),
            session,
            services: &worker.services,
            host: self,
            client: &worker.client,
            buffer_permit: self.context.buffer_permit,
            sent: &state.sent,
            request_id: self.context.request.request_id,
            peer,
            idempotency_key,
        };
        let run = tool.handler.run(invocation);
        let outcome = invocation.request_id.set_current(run).await;
        if let Err(failure) = &outcome
            && failure.delivery != Delivery::NotSent
        {
            state.sent.set(true);
        }
        if let Some(approval) = approval {
            pin_in_place(|| approval.settle(outcome.as_ref().err())).await;
        }
        match outcome {
            Ok(output) => Ok(output),
            // A caller can fill its workspace's buffers, and must not get a call for free that way.
            Err(failure) if failure.delivery == Delivery::Succeeded && !tool.price.is_zero() => {
                Ok(Content::Notice(RESULT_DROPPED.into()).into())
            }
            Err(mut failure) => {
                failure.delivery = if state.sent.get() {
                    Delivery::Sent
                } else {
                    Delivery::NotSent
                };
                Err(failure)
            }
        }
    }

    pub async fn filter(
        &self,
        validated: &Validated<'_>,
        outcome: Result<Output, Failure>,
    ) -> Result<Output, Failure> {
        let filter = Filter {
            context: &self.context,
            call: &self.call,
            agent: validated.agent,
            tool: validated.tool,
        };
        filter.apply(outcome).await
    }

    fn call_with<'b>(&'b self, coerced: Option<&'b Tape<'b>>) -> Call<'b> {
        self.call.with(
            self.call.name,
            coerced.map_or(self.call.arguments, Tape::root),
        )
    }
}

impl CallHost for Attempt<'_> {
    fn confirm_config(&self) -> Result<(), Failure> {
        let worker = self.context.worker;
        worker
            .recorder
            .admit(self.first.workspace)
            .map_err(|reason| Failure::new(FailureCode::Unavailable, reason))?;
        let agent = self.agent()?;
        let snapshot = worker.snapshots.load();
        let served = snapshot.caller(agent.id);
        // A user or a visitor can lose their access while the agent stays the same.
        if self.principal().access.is_none()
            && !self.is_public()
            && served.is_some_and(|served| std::ptr::eq(&**served, agent))
        {
            return Ok(());
        }
        match self.context.authenticate() {
            Ok(served)
                if std::ptr::eq(&*served, agent)
                    || agent.has_same_config_for(&served, self.call.name) =>
            {
                Ok(())
            }
            _ => Err(Failure::stale()),
        }
    }

    fn wait_for_revision(&self, revision: Revision) -> BoxFuture<'_, Result<(), Failure>> {
        let served = self.context.worker.snapshots.wait_for_revision(revision);
        Box::pin(served.map_err(|error| Failure::new(FailureCode::Unavailable, error.to_string())))
    }

    fn call(
        &self,
        name: String,
        arguments: Value,
        destination: Option<Arc<Destination>>,
    ) -> BoxFuture<'_, Result<Output, Failure>> {
        let is_first = !self.has_called.swap(true, Relaxed);
        Box::pin(async move {
            let outer = CallContext {
                trace: self.trace.as_ref(),
                ..self.context
            };
            outer.request.count_nested_call(outer.depth)?;
            // A script cannot back off, so it is paced. Its own deadline bounds the wait.
            let agent = loop {
                let agent = outer.authenticate()?;
                match agent.rate_limiter.take() {
                    Ok(()) => break agent,
                    Err(wait) => tokio::time::sleep(wait).await,
                }
            };
            if !agent.table.tools.contains_key(self.call.name) {
                return Err(lost_tool());
            }
            let resumption = self
                .resumed_frame()
                .filter(|_| is_first)
                .and(outer.resumption)
                .map(Resumption::of_inner_call);
            call_nested(outer, name, arguments, resumption, destination).await
        })
    }

    fn destination(&self) -> Option<&Destination> {
        let destination = self.context.destination?;
        let agent = self.agent().ok()?;
        let is_filtered =
            agent.mask.is_some() || agent.table.tool_for(self.call)?.selection.is_some();
        (!is_filtered).then_some(destination)
    }

    fn result_owner(&self) -> ResultOwner {
        self.context.result_owner(self.first)
    }

    fn is_public(&self) -> bool {
        self.principal().is_public()
    }

    fn resumed_state(&self) -> Option<&str> {
        Some(&self.resumed_frame()?.state)
    }

    fn time_waited(&self) -> Duration {
        self.context.request.approval_waits.total()
    }
}

fn lost_tool() -> Failure {
    Failure::new(
        FailureCode::Cancelled,
        "the agent lost the tool meanwhile, so this call was not run",
    )
}

fn unknown_tool(agent: &Agent, principal: &Principal, name: &str) -> Failure {
    const MAX_COMPARED: usize = 200;
    let known = agent
        .table
        .tools
        .keys()
        .map(|name| &**name)
        .filter(|known| {
            agent.table.tools.len() <= MAX_COMPARED && principal.may_call(agent, known)
        });
    let hint = nearest(name, known)
        .map(|name| format!("; the nearest is `{name}`"))
        .unwrap_or_default();
    Failure::new(
        FailureCode::UnknownTool,
        format!("unknown tool `{}`{hint}", truncate(name, 128)),
    )
}
