//! The time that a call has spent waiting for a person, which does not count against its timeout.

use std::pin::Pin;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Default)]
pub struct Waiting(Mutex<State>);

#[derive(Default)]
struct State {
    earlier: Duration,
    /// Since when any wait has been open.
    since: Option<Instant>,
    open: usize,
}

struct OpenWait<'a>(&'a Waiting);

impl Waiting {
    /// Counts the time that `wait` takes.
    pub async fn during<T>(&self, wait: Pin<Box<impl Future<Output = T>>>) -> T {
        let _open = self.begin();
        wait.await
    }

    fn begin(&self) -> OpenWait<'_> {
        let mut state = self.0.lock();
        state.open += 1;
        state.since.get_or_insert_with(Instant::now);
        OpenWait(self)
    }

    pub fn total(&self) -> Duration {
        let state = self.0.lock();
        state.earlier + state.since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl Drop for OpenWait<'_> {
    fn drop(&mut self) {
        let state = &mut *self.0.0.lock();
        state.open -= 1;
        if let Some(since) = state.since.take_if(|_| state.open == 0) {
            state.earlier += since.elapsed();
        }
    }
}
