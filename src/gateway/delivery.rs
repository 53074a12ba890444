//! How an answer reaches its caller: in one piece, or as a stream of events once there is progress to tell.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_util::{Stream, StreamExt};
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use tokio::sync::mpsc::Receiver;

use crate::http::{ApiError, Body, Response, respond};
use crate::mcp::{EVENT_STREAM, event};

pub trait Work: Future<Output = Result<Response, ApiError>> + Send + 'static {}
impl<F: Future<Output = Result<Response, ApiError>> + Send + 'static> Work for F {}

/// hyper drops a request's future when its client hangs up. That cancels a modern call, but a legacy one must finish,
/// so it moves to a task of its own then, and only then.
pub struct Detachable<F: Work> {
    work: Option<Pin<Box<F>>>,
    outlives_caller: bool,
}

impl<F: Work> Detachable<F> {
    pub fn new(work: F, outlives_caller: bool) -> Self {
        Self { work: Some(Box::pin(work)), outlives_caller }
    }
}

impl<F: Work> Future for Detachable<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let Some(work) = &mut self.work else { return Poll::Pending };
        let output = ready!(work.as_mut().poll(context));
        self.work = None;
        Poll::Ready(output)
    }
}

impl<F: Work> Drop for Detachable<F> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take().filter(|_| self.outlives_caller && !std::thread::panicking())
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(work);
        }
    }
}

/// The work's own answer if it sends no notification. Otherwise a stream, which drives the work as it is read.
pub async fn with_events<F: Work>(work: Detachable<F>, events: Receiver<Vec<u8>>) -> Result<Response, ApiError> {
    let mut telling = Telling { work, events, outcome: None, is_done: false, answer: None };
    std::future::poll_fn(|context| {
        telling.advance(context);
        if telling.is_done || !telling.events.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    if let Some(outcome) = telling.outcome.take_if(|_| telling.events.is_empty()) {
        return outcome;
    }
    let mut response = respond(StatusCode::OK, HeaderMap::new(), Body::streamed(telling.boxed()));
    let headers = [
        (CONTENT_TYPE, EVENT_STREAM),
        (CACHE_CONTROL, "no-store"),
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    Ok(response)
}

/// Only the work sends events, so none can come while it is not being polled.
struct Telling<F: Work> {
    work: Detachable<F>,
    events: Receiver<Vec<u8>>,
    outcome: Option<F::Output>,
    is_done: bool,
    /// Kept until the stream is dropped, so that it counts as unsent for as long as its event does.
    answer: Option<Body>,
}

impl<F: Work> Telling<F> {
    fn advance(&mut self, context: &mut Context<'_>) {
        if let Poll::Ready(outcome) = Pin::new(&mut self.work).poll(context) {
            (self.outcome, self.is_done) = (Some(outcome), true);
        }
    }
}

impl<F: Work> Stream for Telling<F> {
    type Item = Bytes;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Bytes>> {
        self.advance(context);
        if let Ok(notification) = self.events.try_recv() {
            return Poll::Ready(Some(event(&notification)));
        }
        if !self.is_done {
            return Poll::Pending;
        }
        self.answer = self.outcome.take().and_then(Result::ok).map(Response::into_body);
        // A call's answer is one piece.
        Poll::Ready(self.answer.as_ref().map(|answer| event(answer.chunk())))
    }
}
