//! One tool call, in stages. Agents, the Builder, skills, approvals and the dashboard's trial calls all go through [`call`].

mod admission;
mod approval;
mod attempt;
mod client_call;
mod context;
mod filter;
mod held;
mod identity;
mod nested;
mod recall;
mod resume;
mod rules;
mod stored;
mod usage_guard;

use std::pin::pin;

use admission::admit;
use attempt::Attempt;
pub use context::{CallContext, CallError};
pub use resume::resume_held_calls;
use rules::Ruling;
use stored::StoredCall;
use usage_guard::UsageGuard;

use crate::mcp::{Call, Output};
use crate::usage::Reservation;

pub async fn call(context: CallContext<'_>, call: Call<'_>) -> Result<Output, CallError> {
    let agent = context.authenticate()?;
    let _in_flight = admit(context.worker, agent.workspace)?;
    let usage = UsageGuard::start(context, &agent, call);
    let mut stored = StoredCall::new(context, &agent, call);

    // A call can wait for a person or a permit. If its config changes meanwhile, it starts again under the new one.
    let mut attempt = Attempt::first(context, &agent, call, usage.trace());
    let mut ruling;
    let mut reservation;
    let outcome = loop {
        ruling = Ruling::default();
        reservation = Reservation::default();
        let outcome = async {
            let validated = attempt.validate().await?;
            ruling = attempt.apply_rules(&validated).await?;
            if let Some(replay) = stored.recall(ruling.verdict()).await? {
                return Ok(replay);
            }
            let approval = attempt.approve(&validated, &ruling).await?;
            reservation = attempt.reserve(&validated, &ruling).await?;
            let execute = pin!(attempt.execute(&validated, approval, stored.vendors_key()));
            let outcome = stored.watch(execute).await;
            attempt.filter(&validated, outcome).await
        };
        match outcome.await {
            Err(failure) if attempt.may_restart_after(&failure) => attempt.restart(),
            outcome => break outcome,
        }
    };

    if stored.is_replay() {
        ruling = Ruling::default();
    }
    let cost = reservation.due_after(outcome.as_ref().err());
    ruling.settle(outcome.as_ref().err());
    let day = usage
        .record(&outcome, cost, &ruling, stored.is_replay())
        .await?;
    reservation.charge(cost, day);
    ruling.charge(day);
    Ok(stored.keep(outcome).await?)
}
