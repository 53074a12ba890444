//! Where a request's work runs. It starts in its connection's task, and moves to a task of its own when it must outlive
//! its caller, or when it asks to leave the worker.

use std::cell::Cell;
use std::future::poll_fn;
use std::ops::ControlFlow;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::task::{JoinError, JoinHandle, spawn_blocking};

use crate::config::WorkspaceId;
use crate::http::FairLimiter;
use crate::http::offload::{self, Polled};
use crate::upstream::SendFlag;

thread_local! {
    static HAS_CALLER_LEFT: Cell<bool> = const { Cell::new(false) };
}

/// Whether nobody waits for the work that is being polled. That work is polled again as soon as this changes.
pub fn has_caller_left() -> bool {
    HAS_CALLER_LEFT.get()
}

fn poll_with_caller<T>(has_left: bool, poll: impl FnOnce() -> T) -> T {
    /// So that a panic does not leave the flag set for other requests.
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            HAS_CALLER_LEFT.set(self.0);
        }
    }
    let _restore = Restore(HAS_CALLER_LEFT.replace(has_left));
    poll()
}

/// How far a call has got.
#[derive(Default)]
pub struct CallState {
    pub sent: SendFlag,
    /// It has a price or an idempotency key, counts against a budget of calls, or is a write to an API.
    pub ends_once_sent: AtomicBool,
    /// It waits for PostgreSQL to store it, or to hand over an earlier call's result.
    pub is_recalling: AtomicBool,
    /// It has ended, and waits for its usage row to reach the disk.
    pub is_recording: AtomicBool,
}

impl CallState {
    /// Only its end shows what a priced call costs, so to cancel it once it is sent would let the caller choose its price.
    pub fn must_finish(&self) -> bool {
        self.is_recording.load(Relaxed)
            || self.is_recalling.load(Relaxed)
            || (self.ends_once_sent.load(Relaxed) && self.sent.get())
    }
}

/// How a request's work is scheduled once it has left its connection's task.
#[derive(Clone)]
pub struct Scheduling {
    pub workspace: WorkspaceId,
    /// The worker's background threads.
    pub threads: &'static FairLimiter,
    /// The state of the call that the work makes. With none, the work always finishes.
    pub cancellable: Option<Arc<CallState>>,
}

impl Scheduling {
    fn must_finish(&self) -> bool {
        self.cancellable
            .as_ref()
            .is_none_or(|state| state.must_finish())
    }
}

/// hyper drops a request's future when its client hangs up, and a skill drops its call at its deadline. Work that must
/// finish moves to a task of its own then.
pub struct Detachable<F: Future<Output: Send> + Send + 'static> {
    /// `None` once it has ended, or left the worker.
    work: Option<Pin<Box<F>>>,
    offloaded: Option<Offloaded<F::Output>>,
    scheduling: Scheduling,
}

impl<F: Future<Output: Send> + Send + 'static> Detachable<F> {
    pub fn new(work: Pin<Box<F>>, scheduling: Scheduling) -> Self {
        Self {
            work: Some(work),
            offloaded: None,
            scheduling,
        }
    }
}

impl<F: Future<Output: Send> + Send + 'static> Future for Detachable<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        if let Some(mut work) = self.work.take() {
            match offload::watch(|| work.as_mut().poll(context)) {
                Polled::Stays(Poll::Ready(output)) => return Poll::Ready(output),
                Polled::Stays(Poll::Pending) => self.work = Some(work),
                Polled::Leaves => {
                    self.offloaded = Some(Offloaded::spawn(work, self.scheduling.clone()))
                }
            }
        }
        let Some(offloaded) = &mut self.offloaded else {
            return Poll::Pending;
        };
        let joined = ready!(Pin::new(&mut offloaded.task).poll(context));
        self.offloaded = None;
        propagate_panic(joined)
            .flatten()
            .map_or(Poll::Pending, Poll::Ready)
    }
}

impl<F: Future<Output: Send> + Send + 'static> Drop for Detachable<F> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take()
            && self.scheduling.must_finish()
            && !std::thread::panicking()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            // The wrapper is made in the task, or a runtime that drops the task unstarted would spawn it for ever.
            let scheduling = self.scheduling.clone();
            runtime.spawn(async move {
                let mut work = Self::new(work, scheduling);
                poll_fn(|context| poll_with_caller(true, || Pin::new(&mut work).poll(context)))
                    .await
            });
        }
    }
}

/// Work that is polled on background threads. Dropping this tells it that its caller has left.
struct Offloaded<T> {
    task: JoinHandle<Option<T>>,
    signals: Arc<Signals>,
}

#[derive(Default)]
struct Signals {
    woken: Notify,
    has_caller_left: AtomicBool,
}

impl Wake for Signals {
    fn wake(self: Arc<Self>) {
        self.woken.notify_one();
    }
}

impl<T: Send + 'static> Offloaded<T> {
    fn spawn(work: Pin<Box<dyn Future<Output = T> + Send>>, scheduling: Scheduling) -> Self {
        let signals = Arc::<Signals>::default();
        let had_left = has_caller_left();
        let task = tokio::spawn(poll_in_background(
            work,
            scheduling,
            Arc::clone(&signals),
            had_left,
        ));
        Self { task, signals }
    }
}

impl<T> Drop for Offloaded<T> {
    fn drop(&mut self) {
        self.signals.has_caller_left.store(true, Relaxed);
        self.signals.woken.notify_one();
    }
}

/// Returns `None` if the work is cancelled. That is decided between polls, when it cannot be sending its request.
async fn poll_in_background<T: Send + 'static>(
    mut work: Pin<Box<dyn Future<Output = T> + Send>>,
    scheduling: Scheduling,
    signals: Arc<Signals>,
    had_left: bool,
) -> Option<T> {
    let mut queued = Duration::ZERO;
    loop {
        let queued_at = Instant::now();
        let permit = scheduling.threads.acquire(scheduling.workspace).await;
        queued += queued_at.elapsed();
        if signals.has_caller_left.load(Relaxed) && !scheduling.must_finish() {
            return None;
        }
        let waker = Waker::from(Arc::clone(&signals));
        let has_left = had_left || signals.has_caller_left.load(Relaxed);
        let poll = spawn_blocking(move || {
            let poll = || {
                poll_with_caller(has_left, || {
                    offload::poll_past_yields(work.as_mut(), &mut Context::from_waker(&waker))
                })
            };
            match offload::poll_after_queue(queued, poll) {
                Poll::Ready(output) => ControlFlow::Break(output),
                Poll::Pending => ControlFlow::Continue(work),
            }
        });
        work = match propagate_panic(poll.await)? {
            ControlFlow::Break(output) => return Some(output),
            ControlFlow::Continue(work) => work,
        };
        drop(permit);
        signals.woken.notified().await;
    }
}

/// Returns `None` if the runtime is shutting down.
fn propagate_panic<T>(joined: Result<T, JoinError>) -> Option<T> {
    match joined {
        Ok(output) => Some(output),
        Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
        Err(_) => None,
    }
}
