//! `toolgate credits`: reads and tops up a workspace's balance.

use anyhow::Context;
use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Number, json};
use uuid::Uuid;

use super::remote::ErrorResponse;
use super::target::Target;

#[derive(Args)]
pub struct Command {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    target: Target,
}

#[derive(Subcommand)]
enum Action {
    /// Show the balance
    Show,
    /// Add credits
    Add {
        cents: Number,
        /// A top-up that is repeated with the same key is added once [default: a new one]
        #[arg(long, value_name = "KEY")]
        idempotency_key: Option<String>,
    },
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let Self { action, target } = self;
        let path = format!("{}/credits", target.path().await?);
        let balance = match action {
            Action::Show => target.server().get(&path).await?,
            Action::Add {
                cents,
                idempotency_key,
            } => {
                let key = idempotency_key.unwrap_or_else(|| Uuid::new_v4().to_string());
                let top_up = json!({"amount_cents": cents, "idempotency_key": key});
                let result = target.server().send(Method::POST, &path, &top_up).await;
                let is_refused = result.as_ref().is_err_and(|error| {
                    error.downcast_ref().is_some_and(ErrorResponse::is_refusal)
                });
                if is_refused {
                    result?
                } else {
                    result.with_context(|| format!("the credits may have been added; repeat this with --idempotency-key {key}"))?
                }
            }
        };
        let [left, credited, spent] =
            ["balance_cents", "credited_cents", "spent_cents"].map(|key| &balance[key]);
        target.print(
            &balance,
            &format!("balance: {left} cents ({credited} credited, {spent} spent)\n"),
        )
    }
}
