//! Credits and the usage log.
//!
//! A call reserves its price in memory, and appends its row to the spool before it is answered. The writer streams
//! the spool to PostgreSQL in batches, each with its debits, its rollups and the spool's cursor in one transaction.

mod batch;
pub mod credits;
mod record;
pub mod report;
mod spool;
mod wallet;
mod writer;

pub use batch::LATENCY_BOUNDS_MS;
pub use record::Row;
pub use spool::Spool;
pub use wallet::{Reservation, Wallet, Wallets};
pub use writer::{Writer, WriterHandle, expire_rows};
