//! Two ways to box a future: one shortens the build, and the other a request.

use std::pin::Pin;

use futures_util::future::BoxFuture;

/// For a task that is not started by every request. tokio's code for a task is compiled again for each type of future,
/// and tasks that are boxed share one type.
pub fn boxed<T>(task: impl Future<Output = T> + Send + 'static) -> BoxFuture<'static, T> {
    Box::pin(task)
}

/// `Box::pin` makes a future on the stack and then copies it, with all its unused state. This makes it in its box.
#[inline(always)]
pub fn pin_in_place<F>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), make()))
}
