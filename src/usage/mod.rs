//! Credits, budgets and the usage log.
//!
//! A call reserves its cost in memory, from what its replica has leased, and its row is synced to the spool before it is answered. The writer streams
//! the spool to PostgreSQL in batches, each with its debits, its rollups and the spool's cursor in one transaction.

mod account;
mod accounts;
mod adder;
mod alerts;
mod amount;
mod balances;
mod batch;
pub mod caller_spending;
pub mod credits;
mod deferred;
mod lease;
mod leasing;
pub mod model_usage;
mod payer;
mod record;
mod recorder;
pub mod report;
mod reservation;
mod rule_reservation;
pub mod sessions;
pub mod sites;
pub mod source_health;
mod spending;
mod spending_limit;
mod spool;
mod stored_total;
mod totals;
mod writer;

pub use account::Account;
pub use accounts::Accounts;
pub use alerts::alert_if_credits_low;
pub use amount::Amount;
pub use deferred::has_deferred_totals;
pub use leasing::CHANNEL as LEASES_CHANNEL;
pub use payer::Payer;
#[cfg(feature = "harness")]
pub use record::decode_all;
pub use record::{MAX_PAYLOAD_LEN, NO_USER_ACCOUNT, ProviderKind, Row, RuleDebit};
pub use recorder::{NotRecorded, Recorder};
pub use reservation::{CallerAccounts, Payers, Reservation};
pub use rule_reservation::RuleReservation;
pub use spending_limit::BudgetStatus;
pub use spool::Spool;
pub use totals::LATENCY_BOUNDS_MS;
pub use writer::{Writer, WriterHandle, expire_rows};
