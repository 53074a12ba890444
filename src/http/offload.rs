//! Lets a request ask to continue off its worker, before work that grows with its input.
//!
//! Whatever polls the request hears of that through [`watch`], and makes all later polls on a background thread.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use super::FlagWaker;

use tokio::time::error::Elapsed;

/// Parsing this much JSON into values takes about 100 µs.
const MAX_PARSED_LEN: usize = 16 << 10;
/// So does encoding or copying this much.
const MAX_COPIED_LEN: usize = 128 << 10;
/// So does scanning this much with vector instructions.
const MAX_SCANNED_LEN: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// The code that is running is not on a worker, or cannot be moved.
    Unwatched,
    Watched,
    AskedToLeave,
}

thread_local! {
    static STATE: Cell<State> = const { Cell::new(State::Unwatched) };
    /// How long the request that is being polled has waited for background threads, in all.
    static QUEUED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

pub async fn leave_worker() {
    let mut has_asked = false;
    poll_fn(|context| {
        if has_asked || STATE.get() == State::Unwatched {
            return Poll::Ready(());
        }
        has_asked = true;
        STATE.set(State::AskedToLeave);
        // A combinator may poll only those of its futures that have been woken.
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

pub async fn before_parsing(len: usize) {
    if len > MAX_PARSED_LEN {
        leave_worker().await;
    }
}

/// Each node of a call's arguments may have to be compared with the whole schema.
pub async fn before_validating(nodes: usize, schema_len: usize) {
    const MAX_WORK: usize = 2_000_000;
    if nodes * schema_len > MAX_WORK {
        leave_worker().await;
    }
}

pub async fn before_copying(len: usize) {
    if len > MAX_COPIED_LEN {
        leave_worker().await;
    }
}

pub async fn before_scanning(len: usize) {
    if len > MAX_SCANNED_LEN {
        leave_worker().await;
    }
}

pub enum Polled<T> {
    Stays(Poll<T>),
    Leaves,
}

/// Makes one poll of a future that can be moved off the worker.
pub fn watch<T>(poll: impl FnOnce() -> Poll<T>) -> Polled<T> {
    /// Calls nest, and a poll can panic.
    struct Restore(State);
    impl Drop for Restore {
        fn drop(&mut self) {
            STATE.set(self.0);
        }
    }
    let _outer = Restore(STATE.replace(State::Watched));
    match poll() {
        Poll::Pending if STATE.get() == State::AskedToLeave => Polled::Leaves,
        polled => Polled::Stays(polled),
    }
}

/// Makes one poll of a request that has left the worker, and has waited for background threads for `queued` in all.
pub fn poll_after_queue<T>(queued: Duration, poll: impl FnOnce() -> T) -> T {
    QUEUED.set(queued);
    let polled = poll();
    QUEUED.set(Duration::ZERO);
    polled
}

/// A timeout that leaves out the time spent waiting for background threads. A timeout is free of charge, so a caller
/// must not be able to cause one by keeping its workspace's thread busy.
pub async fn timeout<F: Future>(
    limit: Duration,
    mut work: Pin<&mut F>,
) -> Result<F::Output, Elapsed> {
    const NEGLIGIBLE: Duration = Duration::from_millis(10);
    let mut remaining = limit;
    loop {
        let queued_before = QUEUED.get();
        let outcome = tokio::time::timeout(remaining, work.as_mut()).await;
        remaining = QUEUED.get().saturating_sub(queued_before);
        if outcome.is_ok() || remaining < NEGLIGIBLE {
            return outcome;
        }
    }
}

/// Runs `work`, whose polls may be long, so that they hold up no other task. It needs a runtime with several threads.
pub async fn blocking<F: Future>(work: F) -> F::Output {
    let mut work = pin!(work);
    poll_fn(|context| tokio::task::block_in_place(|| poll_past_yields(work.as_mut(), context)))
        .await
}

/// A poll off the runtime costs a change of thread, and a login to PostgreSQL yields 800 times. So a future that only
/// yields is polled again at once, for a while.
pub fn poll_past_yields<F: Future + ?Sized>(
    mut work: Pin<&mut F>,
    context: &mut Context<'_>,
) -> Poll<F::Output> {
    const TIME_SLICE: Duration = Duration::from_millis(10);
    let started = Instant::now();
    let flag = FlagWaker::new(context.waker().clone());
    let waker = Waker::from(Arc::clone(&flag));
    while flag.take() {
        let polled = work.as_mut().poll(&mut Context::from_waker(&waker));
        if polled.is_ready() || started.elapsed() > TIME_SLICE {
            return polled;
        }
    }
    Poll::Pending
}

/// Makes the calling thread yield to the workers. It keeps about a tenth of a core that a worker saturates.
pub fn lower_thread_priority() {
    // Elsewhere this would lower the whole process.
    #[cfg(target_os = "linux")]
    {
        use rustix::process::{getpid, getpriority_process, setpriority_process};
        const NICENESS: i32 = 10;
        // A new thread inherits the niceness of whichever thread started it, so this starts from the main thread's.
        let main_thread = getpriority_process(Some(getpid())).unwrap_or_default();
        let _ = setpriority_process(None, main_thread + NICENESS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_future_that_yields_needs_fewer_polls_and_one_that_waits_is_polled_once() {
        let context = &mut Context::from_waker(Waker::noop());
        let mut yielding = pin!(async {
            for _ in 0..1_000 {
                tokio::task::yield_now().await;
            }
        });
        assert!((0..500).any(|_| poll_past_yields(yielding.as_mut(), context).is_ready()));

        let mut polls = 0;
        let waiting = pin!(poll_fn(|_| {
            polls += 1;
            Poll::<()>::Pending
        }));
        assert!(poll_past_yields(waiting, context).is_pending());
        assert_eq!(polls, 1);
    }

    #[tokio::test]
    async fn a_timeout_is_extended_by_the_time_in_the_queue() {
        let limit = Duration::from_millis(1);
        for (queued, has_timed_out) in [(Duration::ZERO, true), (Duration::from_secs(60), false)] {
            let work = pin!(std::future::pending::<()>());
            let mut timed = pin!(timeout(limit, work));
            let mut poll = || timed.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            let _ = poll();
            tokio::time::sleep(5 * limit).await;
            assert_eq!(poll_after_queue(queued, poll).is_ready(), has_timed_out);
        }
    }
}
