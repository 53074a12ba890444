//! One tool call, in stages. Agents, the Builder, skills and the dashboard's trial calls all go through [`call`].

mod admission;
mod approval;
mod attempt;
mod context;
mod identity;
mod nested;
mod stored;
mod usage_guard;

use std::pin::pin;

use admission::admit;
use attempt::Attempt;
pub use context::{CallContext, CallError};
use stored::StoredCall;
use usage_guard::UsageGuard;

use crate::mcp::{Call, Output};

pub async fn call(context: CallContext<'_>, call: Call<'_>) -> Result<Output, CallError> {
    let agent = context.authenticate()?;
    let _in_flight = admit(context.worker, agent.workspace)?;
    let usage = UsageGuard::start(context, &agent, call);
    let mut stored = StoredCall::new(context, &agent, call);

    // A call can wait for a person or a permit. If its config changes meanwhile, it starts again under the new one.
    let mut attempt = Attempt::first(context, &agent, call, usage.trace());
    let outcome = loop {
        let outcome = async {
            let validated = attempt.validate().await?;
            if let Some(replay) = stored.recall().await? {
                return Ok((replay, attempt.reserve_nothing()?));
            }
            let approval = attempt.approve(&validated).await?;
            let reservation = attempt.reserve(&validated)?;
            let execute = pin!(attempt.execute(&validated, approval, stored.vendors_key()));
            let output = stored.watch(execute).await?;
            let output = attempt.filter(&validated, output).await?;
            Ok((output, reservation))
        };
        match outcome.await {
            Err(failure) if attempt.may_restart_after(&failure) => attempt.restart(),
            outcome => break outcome,
        }
    };

    let day = usage.record(&outcome).await?;
    let outcome = outcome.map(|(output, reservation)| {
        reservation.charge(day);
        output
    });
    stored.keep(outcome.as_ref()).await;
    Ok(outcome?)
}
