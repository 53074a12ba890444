//! Lets the calls that end together on one worker share one write to the spool.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::{Row, Spool};

pub struct Tray {
    pub spool: Arc<Spool>,
    /// Only its worker locks it.
    load: Mutex<Load>,
}

#[derive(Default)]
struct Load {
    records: Vec<u8>,
    receipt: Receipt,
}

/// Shared by the rows of one write. It is empty while they are on the tray, and then says whether the write worked.
#[derive(Clone, Default)]
pub struct Receipt(Arc<OnceLock<bool>>);

impl Tray {
    pub fn new(spool: Arc<Spool>) -> Self {
        Self { spool, load: Mutex::default() }
    }

    /// The row is safe only once its receipt has been given to [`Tray::commit`].
    pub fn put(&self, row: &Row<'_>) -> Receipt {
        let mut load = self.load.lock();
        load.records.extend_from_slice(&row.encode());
        load.receipt.clone()
    }

    /// Writes all that is on the tray, unless the receipt's row has left it. Says whether that row is in the spool.
    pub fn commit(&self, receipt: &Receipt) -> bool {
        *receipt.0.get_or_init(|| {
            let mut load = self.load.lock();
            let appended = self.spool.append(&load.records);
            load.records.clear();
            load.receipt = Receipt::default();
            appended.inspect_err(|error| tracing::error!(%error, "cannot write to the usage spool; refusing calls until it works again")).is_ok()
        })
    }
}
