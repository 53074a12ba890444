//! What becomes of a call when nobody waits for it any more: it is cancelled, or it finishes as a task of its own.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use crate::upstream::SendFlag;

/// How far a call has got.
#[derive(Default)]
pub struct CallState {
    pub sent: SendFlag,
    pub is_priced: AtomicBool,
    /// It has ended, and waits for its usage row to reach the disk.
    pub is_recording: AtomicBool,
}

impl CallState {
    /// Only its end shows what a priced call costs, so to cancel it once it is sent would let the caller choose its price.
    fn must_finish(&self) -> bool {
        self.is_recording.load(Relaxed) || (self.is_priced.load(Relaxed) && self.sent.get())
    }
}

/// hyper drops a request's future when its client hangs up, and a skill drops its call at its deadline. Work that must
/// finish moves to a task of its own then, and only then.
pub struct Detachable<F: Future<Output: Send> + Send + 'static> {
    work: Option<Pin<Box<F>>>,
    cancellable: Option<Arc<CallState>>,
}

impl<F: Future<Output: Send> + Send + 'static> Detachable<F> {
    /// `cancellable` is the state of the call that `work` makes. With none, the work always finishes.
    pub fn new(work: F, cancellable: Option<Arc<CallState>>) -> Self {
        Self {
            work: Some(Box::pin(work)),
            cancellable,
        }
    }
}

impl<F: Future<Output: Send> + Send + 'static> Future for Detachable<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let Some(work) = &mut self.work else {
            return Poll::Pending;
        };
        let output = ready!(work.as_mut().poll(context));
        self.work = None;
        Poll::Ready(output)
    }
}

impl<F: Future<Output: Send> + Send + 'static> Drop for Detachable<F> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take()
            && self
                .cancellable
                .as_ref()
                .is_none_or(|state| state.must_finish())
            && !std::thread::panicking()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(work);
        }
    }
}
