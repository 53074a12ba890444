//! A capacity that workspaces share, such as calls in flight, buffered bytes or database connections.

use std::collections::BTreeMap;
use std::ops::{Bound, Deref};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::config::WorkspaceId;

/// For [`Share::Proportional`]: how many times the free capacity one workspace may use.
const SHARE_FACTOR: u64 = 4;

/// How much of the capacity one workspace may use.
#[derive(Debug, Clone, Copy)]
pub enum Share {
    /// At most 80% of what the other workspaces leave free.
    Proportional,
    Fixed(u64),
    /// All of it. Workspaces that wait are still served in rotation.
    All,
}

pub struct FairLimiter {
    share: Share,
    // These two change only under the lock. They are atomic so that `has_room` seldom needs it.
    capacity: AtomicU64,
    total: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    in_use: HashMap<WorkspaceId, u64>,
    /// Each workspace's queue, by order of arrival. No workspace that has room has a queue.
    queues: BTreeMap<WorkspaceId, BTreeMap<u64, oneshot::Sender<()>>>,
    arrivals: u64,
    last_served: Option<WorkspaceId>,
}

/// One unit of the capacity, which is released when this is dropped.
#[must_use]
pub struct Permit<L: Deref<Target = FairLimiter>> {
    limiter: L,
    workspace: WorkspaceId,
}

pub type OwnedPermit = Permit<Arc<FairLimiter>>;

impl FairLimiter {
    pub fn new(capacity: u64, share: Share) -> Self {
        Self {
            share,
            capacity: capacity.into(),
            total: 0.into(),
            state: Mutex::default(),
        }
    }

    pub fn try_acquire(&self, workspace: WorkspaceId) -> Option<Permit<&Self>> {
        Permit::try_acquire(self, workspace)
    }

    pub fn try_acquire_owned(self: &Arc<Self>, workspace: WorkspaceId) -> Option<OwnedPermit> {
        Permit::try_acquire(Arc::clone(self), workspace)
    }

    /// Waits for room. Workspaces are served in rotation, and each one's callers in the order in which they came.
    pub async fn acquire(&self, workspace: WorkspaceId) -> Permit<&Self> {
        Permit::acquire(self, workspace).await
    }

    pub async fn acquire_owned(self: &Arc<Self>, workspace: WorkspaceId) -> OwnedPermit {
        Permit::acquire(Arc::clone(self), workspace).await
    }

    pub fn has_room(&self, workspace: WorkspaceId) -> bool {
        // No workspace uses more than the total.
        self.allows(self.total.load(Relaxed), 1) || self.has_room_for(workspace, 1)
    }

    pub fn has_room_for(&self, workspace: WorkspaceId, amount: u64) -> bool {
        self.allows(self.state.lock().in_use_by(workspace), amount)
    }

    pub fn capacity(&self) -> u64 {
        self.capacity.load(Relaxed)
    }

    pub fn in_use(&self) -> u64 {
        self.total.load(Relaxed)
    }

    /// What is in use, and what is waited for.
    pub fn demand(&self) -> u64 {
        let state = self.state.lock();
        let waiting: usize = state.queues.values().map(BTreeMap::len).sum();
        self.in_use() + waiting as u64
    }

    /// What is in use goes on counting against the new capacity.
    pub fn resize(&self, capacity: u64) {
        let mut state = self.state.lock();
        self.capacity.store(capacity, Relaxed);
        self.serve_queues(&mut state);
    }

    /// Counts `amount` whether or not there is room. The caller must release it.
    pub fn add(&self, workspace: WorkspaceId, amount: u64) {
        self.add_in(&mut self.state.lock(), workspace, amount);
    }

    /// Counts `amount` if there is room for all of it, and returns whether there was. The caller must release it.
    pub fn try_add(&self, workspace: WorkspaceId, amount: u64) -> bool {
        let mut state = self.state.lock();
        let has_room = self.allows(state.in_use_by(workspace), amount);
        if has_room {
            self.add_in(&mut state, workspace, amount);
        }
        has_room
    }

    /// Releases at most what the workspace uses.
    pub fn release(&self, workspace: WorkspaceId, amount: u64) {
        self.release_in(&mut self.state.lock(), workspace, amount);
    }

    /// Whether a workspace that uses `in_use` may take `amount` more.
    fn allows(&self, in_use: u64, amount: u64) -> bool {
        // What counts is the state in which the last unit would be taken.
        let earlier_units = amount.saturating_sub(1);
        let in_use = in_use.saturating_add(earlier_units);
        let total = self.total.load(Relaxed).saturating_add(earlier_units);
        let free = self.capacity.load(Relaxed).saturating_sub(total);
        match self.share {
            Share::Proportional => in_use < SHARE_FACTOR.saturating_mul(free),
            Share::Fixed(most) => free > 0 && in_use < most,
            Share::All => free > 0,
        }
    }

    fn has_room_in(&self, state: &State, workspace: WorkspaceId) -> bool {
        self.allows(state.in_use_by(workspace), 1)
    }

    fn add_in(&self, state: &mut State, workspace: WorkspaceId, amount: u64) {
        *state.in_use.entry(workspace).or_default() += amount;
        self.total.fetch_add(amount, Relaxed);
    }

    fn release_in(&self, state: &mut State, workspace: WorkspaceId, amount: u64) {
        let Some(in_use) = state.in_use.get_mut(&workspace) else {
            return;
        };
        let amount = amount.min(*in_use);
        *in_use -= amount;
        if *in_use == 0 {
            state.in_use.remove(&workspace);
        }
        self.total.fetch_sub(amount, Relaxed);
        self.serve_queues(state);
    }

    fn serve_queues(&self, state: &mut State) {
        while let Some(workspace) = self.next_in_rotation(state) {
            let first = state.queues[&workspace].keys().next().copied();
            let Some(waiter) = first.and_then(|arrival| state.dequeue(workspace, arrival)) else {
                return;
            };
            self.add_in(state, workspace, 1);
            state.last_served = Some(workspace);
            // A waiter that has just been cancelled releases the unit itself, as it finds that it has left the queue.
            let _ = waiter.send(());
        }
    }

    /// The search passes only workspaces that are at their share, and the capacity has room for few of those.
    fn next_in_rotation(&self, state: &State) -> Option<WorkspaceId> {
        if state.queues.is_empty() || !self.allows(0, 1) {
            return None;
        }
        let start = state.last_served.map_or(Bound::Unbounded, Bound::Excluded);
        let after_last = state.queues.range((start, Bound::Unbounded));
        after_last
            .chain(&state.queues)
            .map(|(workspace, _)| *workspace)
            .find(|workspace| self.has_room_in(state, *workspace))
    }
}

impl State {
    fn in_use_by(&self, workspace: WorkspaceId) -> u64 {
        self.in_use.get(&workspace).copied().unwrap_or_default()
    }

    fn dequeue(&mut self, workspace: WorkspaceId, arrival: u64) -> Option<oneshot::Sender<()>> {
        let queue = self.queues.get_mut(&workspace)?;
        let waiter = queue.remove(&arrival);
        if queue.is_empty() {
            self.queues.remove(&workspace);
        }
        waiter
    }
}

impl<L: Deref<Target = FairLimiter>> Permit<L> {
    fn try_acquire(limiter: L, workspace: WorkspaceId) -> Option<Self> {
        let mut state = limiter.state.lock();
        if !limiter.has_room_in(&state, workspace) {
            return None;
        }
        limiter.add_in(&mut state, workspace, 1);
        drop(state);
        Some(Self { limiter, workspace })
    }

    async fn acquire(limiter: L, workspace: WorkspaceId) -> Self {
        if let Some(waiter) = Waiter::enqueue_unless_room(&limiter, workspace) {
            waiter.wait().await;
        }
        Self { limiter, workspace }
    }
}

impl<L: Deref<Target = FairLimiter>> Drop for Permit<L> {
    fn drop(&mut self) {
        self.limiter.release(self.workspace, 1);
    }
}

/// A caller in a queue. If it is cancelled it leaves the queue, or passes on the unit that it has been given.
struct Waiter<'a> {
    limiter: &'a FairLimiter,
    workspace: WorkspaceId,
    arrival: u64,
    served: oneshot::Receiver<()>,
    is_done: bool,
}

impl<'a> Waiter<'a> {
    /// Returns `None` if there was room, and a unit has been taken at once.
    fn enqueue_unless_room(limiter: &'a FairLimiter, workspace: WorkspaceId) -> Option<Self> {
        let mut state = limiter.state.lock();
        if limiter.has_room_in(&state, workspace) {
            limiter.add_in(&mut state, workspace, 1);
            return None;
        }
        state.arrivals += 1;
        let arrival = state.arrivals;
        let (sender, served) = oneshot::channel();
        let queue = state.queues.entry(workspace).or_default();
        queue.insert(arrival, sender);
        Some(Self {
            limiter,
            workspace,
            arrival,
            served,
            is_done: false,
        })
    }

    async fn wait(mut self) {
        // The sender leaves the queue only to send, so this cannot fail.
        let _ = (&mut self.served).await;
        self.is_done = true;
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.is_done {
            return;
        }
        let mut state = self.limiter.state.lock();
        let was_served = state.dequeue(self.workspace, self.arrival).is_none();
        if was_served {
            self.limiter.release_in(&mut state, self.workspace, 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn workspace(number: u128) -> WorkspaceId {
        WorkspaceId(uuid::Uuid::from_u128(number))
    }

    fn take_all(limiter: &FairLimiter, number: u128) -> Vec<Permit<&FairLimiter>> {
        std::iter::from_fn(|| limiter.try_acquire(workspace(number))).collect()
    }

    #[test]
    fn each_greedy_workspace_leaves_a_fifth_of_what_it_found() {
        let limiter = FairLimiter::new(1_000, Share::Proportional);
        let mut permits = [1, 2, 3, 4, 5, 6].map(|number| take_all(&limiter, number));
        assert_eq!(permits.each_ref().map(Vec::len), [800, 160, 32, 7, 1, 0]);
        permits[0].clear();
        assert_eq!(take_all(&limiter, 6).len(), 640);
    }

    #[test]
    fn an_amount_is_taken_whole_or_not_at_all() {
        let limiter = FairLimiter::new(1_000, Share::Proportional);
        assert!(!limiter.try_add(workspace(1), 801));
        assert!(limiter.try_add(workspace(1), 800));
        assert!(!limiter.try_add(workspace(2), 161));
        assert!(limiter.try_add(workspace(2), 160));
        limiter.release(workspace(2), u64::MAX);
        assert_eq!(limiter.total.load(Relaxed), 800);
    }

    #[test]
    fn a_fixed_share_ends_at_the_capacity() {
        let limiter = FairLimiter::new(10, Share::Fixed(4));
        let permits = [1, 2, 3, 4].map(|number| take_all(&limiter, number));
        assert_eq!(permits.each_ref().map(Vec::len), [4, 4, 2, 0]);
    }

    #[test]
    fn workspaces_that_wait_are_served_in_rotation() {
        let limiter = FairLimiter::new(1, Share::All);
        let mut permit = limiter.try_acquire(workspace(1)).unwrap();
        let callers = [(1, "a"), (1, "b"), (1, "c"), (2, "d"), (3, "e"), (2, "f")];
        let mut waiting = Vec::new();
        for (number, name) in callers {
            let mut acquire = Box::pin(limiter.acquire(workspace(number)));
            assert!((&mut acquire).now_or_never().is_none());
            waiting.push((name, acquire));
        }
        let mut order = String::new();
        while !waiting.is_empty() {
            drop(permit);
            let mut polls = waiting.iter_mut().enumerate();
            let served =
                polls.find_map(|(index, (_, acquire))| Some((index, acquire.now_or_never()?)));
            let (index, next) = served.unwrap();
            order.push_str(waiting.remove(index).0);
            permit = next;
        }
        assert_eq!(order, "adebfc");
    }

    #[test]
    fn a_workspace_at_its_share_does_not_block_the_queue() {
        let limiter = FairLimiter::new(3, Share::Fixed(2));
        let _first = take_all(&limiter, 1);
        let second = take_all(&limiter, 2);
        let mut waiting = [1, 3].map(|number| Box::pin(limiter.acquire(workspace(number))));
        let mut poll = || waiting.each_mut().map(|acquire| acquire.now_or_never());
        assert!(matches!(poll(), [None, None]));
        drop(second);
        assert!(matches!(poll(), [None, Some(_)]));
    }

    #[test]
    fn a_cancelled_waiter_leaves_nothing_behind_even_after_it_was_served() {
        for is_served in [false, true] {
            let limiter = FairLimiter::new(1, Share::All);
            let mut permits = take_all(&limiter, 1);
            let mut acquire = Box::pin(limiter.acquire(workspace(2)));
            assert!((&mut acquire).now_or_never().is_none());
            if is_served {
                permits.clear();
            }
            drop(acquire);
            permits.clear();
            let state = limiter.state.lock();
            assert!(state.queues.is_empty() && state.in_use.is_empty());
            assert_eq!(limiter.total.load(Relaxed), 0);
        }
    }

    #[test]
    fn permits_in_use_count_against_a_lower_and_a_higher_capacity() {
        let limiter = FairLimiter::new(3, Share::All);
        let mut permits = take_all(&limiter, 1);
        assert_eq!(permits.len(), 3);
        limiter.resize(1);
        permits.truncate(2);
        assert_eq!(take_all(&limiter, 1).len(), 0);
        let mut acquire = Box::pin(limiter.acquire(workspace(1)));
        assert!((&mut acquire).now_or_never().is_none());
        limiter.resize(4);
        assert!(acquire.now_or_never().is_some());
        assert_eq!(take_all(&limiter, 1).len(), 2);
        limiter.resize(1);
        permits.clear();
        assert_eq!(take_all(&limiter, 1).len(), 1);
    }
}
