//! This replica's lease of one payer's limits: how much it may spend without asking, and how much it asks for next.
//!
//! For each limit, the stored spending and the leases of all replicas together never exceed its amount. A lease belongs to no
//! period, so it stays valid at midnight. It covers what is spare, what is reserved, and what is charged but not yet stored.

use chrono::{DateTime, Utc};
use tokio::sync::oneshot;

use super::amount::Amount;
use super::spending::Spending;
use super::spending_limit::LimitUse;

#[derive(Default)]
pub struct Lease {
    pub spare: Amount,
    /// It rises whenever what has been leased so far becomes void.
    pub version: u32,
    /// It is renewed once less than this is spare.
    pub low_water_mark: Amount,
    /// It is in the queue for a renewal.
    pub is_due: bool,
    /// The database may have a row for it.
    pub has_row: bool,
    /// Nobody uses its account any more, so the next renewal ends it.
    pub is_idle: bool,
    pub waiters: Vec<Waiter>,
}

/// A call for which too little is spare.
pub struct Waiter {
    pub cost: Amount,
    /// When the other replicas were asked to give back their spare amounts for it.
    pub recalled_at: Option<DateTime<Utc>>,
    pub outcome: oneshot::Sender<Result<(), Shortfall>>,
}

/// Why a cost cannot be reserved.
#[derive(Debug)]
pub enum Shortfall {
    Exceeded(LimitUse),
    /// It would fit, but for the lease of a replica that has vanished.
    Stranded(LimitUse),
    /// More has to be leased, and PostgreSQL or another replica does not answer.
    Unavailable,
}

/// The other replicas' leases of the same payer.
#[derive(Clone, Copy, Default)]
pub struct OtherLeases {
    pub total: Amount,
    /// The part of that which replicas hold that have vanished.
    pub stranded: Amount,
    /// Of those that live replicas hold and that are not empty.
    pub oldest_renewal: Option<DateTime<Utc>>,
    /// Another replica has lately asked for all spare amounts.
    pub has_recalled: bool,
    /// It still waits for this replica's answer.
    pub is_recall_open: bool,
}

/// What is to be written to the database, and what follows once that is committed.
pub struct Renewal {
    /// `None` ends the lease.
    pub total: Option<Amount>,
    pub recalls: bool,
    /// Of the lease that it was worked out for.
    pub version: u32,
    /// What becomes spare, on top of what is.
    pub added: Amount,
    /// The calls that this is enough for.
    pub served: Vec<Waiter>,
}

impl Lease {
    pub fn void(&mut self) {
        self.spare = Amount::ZERO;
        self.version = self.version.wrapping_add(1);
    }

    /// Lowers the spare amount at once, and refuses the waiters that no replica has enough for.
    ///
    /// Ahead of need, each of the live `replicas` takes an even part of half of what is left. So the calls of one that vanishes
    /// leave most of a balance free.
    pub fn renew(
        &mut self,
        spending: &Spending,
        others: OtherLeases,
        replicas: u32,
        now: DateTime<Utc>,
    ) -> Renewal {
        let remaining = spending.remaining(now.date_naive());
        let free = remaining - spending.limited_part(others.total);
        let is_overcommitted = !free.covers(Amount::ZERO);
        let mut renewal = Renewal {
            total: None,
            recalls: is_overcommitted && others.oldest_renewal.is_some() && !others.has_recalled,
            version: self.version,
            added: Amount::ZERO,
            served: Vec::new(),
        };
        let needed = self.serve_waiters(spending, others, now, &mut renewal);

        let has_ended = (self.is_idle && needed.is_zero()) || !spending.is_limited();
        let is_scarce = others.has_recalled || !self.waiters.is_empty();
        let ahead = if has_ended || is_scarce {
            Amount::ZERO
        } else {
            remaining.at_least_zero().divided_by(2 * replicas)
        };
        let spare = (needed + ahead).min(free).at_least_zero();
        self.spare = self.spare.min(spare);
        self.low_water_mark = (spare - needed).divided_by(2);
        renewal.added = spare - self.spare;
        if !has_ended {
            let committed = (spending.reserved + spending.unstored()).at_least_zero();
            renewal.total = Some(spare + spending.limited_part(committed));
            self.has_row = true;
        }
        renewal
    }

    /// Returns what the waiters need that it has moved to `renewal`.
    fn serve_waiters(
        &mut self,
        spending: &Spending,
        others: OtherLeases,
        now: DateTime<Utc>,
        renewal: &mut Renewal,
    ) -> Amount {
        let today = || now.date_naive();
        let mut needed = Amount::ZERO;
        for mut waiter in std::mem::take(&mut self.waiters) {
            if waiter.outcome.is_closed() {
                continue;
            }
            let exceeded_with = |leased| spending.exceeded_by(waiter.cost, needed + leased, today);
            let Some(limit) = exceeded_with(others.total) else {
                needed += spending.limited_part(waiter.cost);
                renewal.served.push(waiter);
                continue;
            };
            let have_all_answered = match (others.oldest_renewal, waiter.recalled_at) {
                (None, _) => true,
                (Some(renewed_at), Some(recalled_at)) => renewed_at > recalled_at,
                (Some(_), None) => false,
            };
            if have_all_answered {
                let shortfall = match exceeded_with(others.total - others.stranded) {
                    Some(_) => Shortfall::Exceeded(limit),
                    None => Shortfall::Stranded(limit),
                };
                let _ = waiter.outcome.send(Err(shortfall));
                continue;
            }
            renewal.recalls |= waiter.recalled_at.is_none();
            waiter.recalled_at.get_or_insert(now);
            self.waiters.push(waiter);
        }
        needed
    }
}

#[cfg(test)]
mod tests {
    use chrono::TimeDelta;

    use super::*;
    use crate::config::Money;

    fn money(units: i64) -> Amount {
        Amount::new(Money(units), 0)
    }

    fn balance(units: i64) -> Spending {
        Spending {
            credited: Some(Money(units)),
            ..Spending::default()
        }
    }

    fn wait_for(lease: &mut Lease, units: i64) -> oneshot::Receiver<Result<(), Shortfall>> {
        let (outcome, receiver) = oneshot::channel();
        lease.waiters.push(Waiter {
            cost: money(units),
            recalled_at: None,
            outcome,
        });
        receiver
    }

    #[test]
    fn a_replica_leases_its_part_of_half_and_gives_back_only_what_is_spare() {
        let mut spending = balance(620);
        spending.reserved = money(20);
        let mut lease = Lease::default();
        let renewal = lease.renew(&spending, OtherLeases::default(), 3, Utc::now());
        assert_eq!(
            (renewal.total, renewal.added),
            (Some(money(120)), money(100))
        );

        lease.spare += renewal.added;
        let others = OtherLeases {
            has_recalled: true,
            ..OtherLeases::default()
        };
        let renewal = lease.renew(&spending, others, 3, Utc::now());
        assert_eq!(
            (renewal.total, lease.spare),
            (Some(money(20)), Amount::ZERO)
        );
    }

    #[test]
    fn a_call_is_refused_only_after_the_live_replicas_have_answered_a_recall() {
        let start = Utc::now();
        let at = |seconds| start + TimeDelta::seconds(seconds);
        let held = |units, renewed_at| OtherLeases {
            total: money(units),
            oldest_renewal: Some(renewed_at),
            ..OtherLeases::default()
        };
        let mut lease = Lease::default();
        let [_first, mut second] = [6, 6].map(|units| wait_for(&mut lease, units));
        assert!(lease.renew(&balance(12), held(7, at(0)), 2, at(1)).recalls);
        assert!(!lease.renew(&balance(12), held(7, at(0)), 2, at(2)).recalls);
        assert_eq!(lease.waiters.len(), 2);

        let renewal = lease.renew(&balance(12), held(1, at(3)), 2, at(4));
        assert_eq!(renewal.served.len(), 1);
        assert!(matches!(second.try_recv(), Ok(Err(Shortfall::Exceeded(_)))));
    }

    #[test]
    fn what_a_vanished_replica_holds_counts_as_spent() {
        let others = OtherLeases {
            total: money(7),
            stranded: money(7),
            ..OtherLeases::default()
        };
        let mut lease = Lease::default();
        let mut outcome = wait_for(&mut lease, 6);
        assert_eq!(
            lease.renew(&balance(12), others, 1, Utc::now()).added,
            money(5)
        );
        assert!(matches!(
            outcome.try_recv(),
            Ok(Err(Shortfall::Stranded(_)))
        ));
    }
}
