//! Credits, budgets and the usage log.
//!
//! A call reserves its price in memory, and its row is synced to the spool before it is answered. The writer streams
//! the spool to PostgreSQL in batches, each with its debits, its rollups and the spool's cursor in one transaction.

mod alerts;
mod batch;
pub mod credits;
pub mod model_usage;
mod record;
mod recorder;
pub mod report;
mod reservation;
pub mod sessions;
pub mod source_health;
mod spending;
mod spool;
mod stored_total;
mod wallet;
mod writer;

pub use batch::LATENCY_BOUNDS_MS;
#[cfg(feature = "harness")]
pub use record::decode_all;
pub use record::{MAX_PAYLOAD_LEN, Row};
pub use recorder::{NotRecorded, Recorder};
pub use reservation::Reservation;
pub use spending::BudgetTracker;
pub use spool::Spool;
pub use wallet::{Wallet, Wallets};
pub use writer::{Writer, WriterHandle, expire_rows};
