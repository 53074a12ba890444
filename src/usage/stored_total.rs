//! A total of spending in PostgreSQL, as one replica follows it.

/// A total only grows. One that has fallen comes from a copy of the database that is behind, and gives nothing back.
#[derive(Default)]
pub struct StoredTotal {
    /// What the database should hold, as far as this run knows.
    expected: i64,
    /// By other replicas and earlier runs.
    pub spent_by_others: i64,
}

impl StoredTotal {
    /// This run has added `debit` to it.
    pub fn add_own(&mut self, debit: i64) {
        self.expected += debit;
    }

    /// Takes in the total as it was just read. Gives what others have spent since, or if negative what has been lost.
    pub fn update(&mut self, total: i64) -> i64 {
        let change = total - self.expected;
        self.expected = total;
        self.spent_by_others += change.max(0);
        change
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_others_spend_after_a_loss_counts_in_full() {
        let mut total = StoredTotal::default();
        total.add_own(30);
        assert_eq!(
            [
                total.update(45),
                total.update(10),
                total.update(10),
                total.update(12)
            ],
            [15, -35, 0, 2]
        );
        assert_eq!(total.spent_by_others, 17);
    }
}
