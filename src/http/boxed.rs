//! Two ways to box a future: one shortens the build, and the other a request.

use std::pin::Pin;

use futures_util::future::BoxFuture;

/// For a task that is not started by every request. tokio's code for a task is compiled again for each type of future,
/// and tasks that are boxed share one type.
pub fn boxed<T>(task: impl Future<Output = T> + Send + 'static) -> BoxFuture<'static, T> {
    Box::pin(task)
}

/// For the functions that every request passes through. `Box::pin` makes a future on its caller's stack and then copies it.
/// Even in a branch that is never taken, that adds the future's size to the stack frame, and each poll touches every page of that.
#[inline(never)]
pub fn pin_in_place<F>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), make()))
}
