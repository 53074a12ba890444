//! One tool call, in stages. Agents, the Builder, skills and the dashboard's trial calls all go through [`call`].

mod admission;
mod approval;
mod attempt;
mod context;
mod nested;
mod usage_guard;

use admission::admit;
use attempt::Attempt;
pub use context::{CallContext, CallError};
use usage_guard::UsageGuard;

use crate::mcp::{Call, Output};

pub async fn call(context: CallContext<'_>, call: Call<'_>) -> Result<Output, CallError> {
    let agent = context.authenticate()?;
    let _in_flight = admit(context.worker, agent.workspace)?;
    let usage = UsageGuard::start(context, &agent, call);

    // A call can wait for a person or a permit. If its config changes meanwhile, it starts again under the new one.
    let mut attempt = Attempt::first(context, &agent, call, usage.trace());
    let outcome = loop {
        let outcome = async {
            let validated = attempt.validate().await?;
            let approval = attempt.approve(&validated).await?;
            let reservation = attempt.reserve(&validated)?;
            let output = attempt.execute(&validated, approval).await?;
            let output = attempt.filter(&validated, output).await?;
            Ok((output, reservation))
        };
        match outcome.await {
            Err(failure) if attempt.may_restart_after(&failure) => attempt.restart(),
            outcome => break outcome,
        }
    };

    let day = usage.record(&outcome).await?;
    let (output, reservation) = outcome?;
    reservation.charge(day);
    Ok(output)
}
