//! A total of spending in PostgreSQL, as one replica tracks it.

use super::amount::Amount;

/// A total only grows. A lower one comes from a copy of the database that is behind, and refunds nothing.
#[derive(Default)]
pub struct StoredTotal {
    /// What the database should hold, as far as this run knows.
    expected: Amount,
    /// Spent by other replicas and earlier runs.
    pub spent_by_others: Amount,
    pub added_here: Amount,
}

impl StoredTotal {
    /// Records that this run has added `debit` to the total.
    pub fn add_own(&mut self, debit: Amount) {
        self.expected += debit;
        self.added_here += debit;
    }

    /// Records the total that was just read. Returns what others have spent since the last read, or a
    /// negative amount if the database has lost spending.
    pub fn update(&mut self, total: Amount) -> Amount {
        let change = total - self.expected;
        self.expected = total;
        self.spent_by_others += change.at_least_zero();
        change
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_others_spend_after_a_loss_counts_in_full() {
        let both = |amount| Amount::of_each(|_| amount);
        let mut total = StoredTotal::default();
        total.add_own(both(30));
        let changes = [45, 10, 10, 12].map(|stored| total.update(both(stored)));
        assert_eq!(changes, [15, -35, 0, 2].map(both));
        assert_eq!(total.spent_by_others, both(17));
    }
}
