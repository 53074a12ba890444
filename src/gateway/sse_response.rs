//! Sends a response in one piece, or as a stream of events once there is something to send before it.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::sync::mpsc::Receiver;
use tokio_util::task::AbortOnDropHandle;

use crate::http::{ApiError, Body, Response, boxed, json_response, respond};
use crate::mcp::{EVENT_END, EVENT_START, EVENT_STREAM, event};
use crate::tool::{Event, Question};

/// Shorter than the minute after which load balancers drop an idle connection.
pub const KEEP_ALIVE: Duration = Duration::from_secs(25);
pub const COMMENT: Bytes = Bytes::from_static(b":\n\n");

/// A request's work, which holds the sender of `events`.
struct Work {
    task: AbortOnDropHandle<Result<Response, ApiError>>,
    events: Receiver<Event>,
}

enum Next {
    Message(Vec<u8>, Work),
    Response(Result<Response, ApiError>),
}

impl Work {
    /// `id` is the request's. No event comes once the work has ended.
    async fn after(self, event: Option<Event>, id: &Value) -> Next {
        match event {
            Some(Event::Message(message)) => Next::Message(message, self),
            Some(Event::InputRequired { result, question }) => {
                tokio::spawn(boxed(self.go_on_after(question)));
                let response = json!({"jsonrpc": "2.0", "result": result, "id": id});
                Next::Response(Ok(json_response(StatusCode::OK, &response)))
            }
            Some(Event::Detached { result }) => {
                self.task.detach();
                let response = json!({"jsonrpc": "2.0", "result": result, "id": id});
                Next::Response(Ok(json_response(StatusCode::OK, &response)))
            }
            // Only a listening client is told of resources.
            Some(Event::ResourceUpdated(_)) | None => Next::Response(self.outcome().await),
        }
    }

    async fn outcome(self) -> Result<Response, ApiError> {
        self.task.await.map_err(ApiError::internal)?
    }

    /// The call outlives its request, and so is approved, paid for and logged once. Each further response goes to the
    /// request that brings the answer to the last question, on whichever replica that is.
    async fn go_on_after(mut self, mut question: Question) {
        while let Some(event) = self.events.recv().await {
            match event {
                Event::InputRequired {
                    result,
                    question: next,
                } => {
                    respond_to(&question, json!({ "result": result }).to_string()).await;
                    question = next;
                }
                Event::Detached { result } => {
                    self.task.detach();
                    return respond_to(&question, json!({ "result": result }).to_string()).await;
                }
                Event::Message(_) | Event::ResourceUpdated(_) => {}
            }
        }
        let response = self.outcome().await.unwrap_or_else(ApiError::into_response);
        if let Ok(body) = response.into_body().collect().await {
            respond_to(
                &question,
                String::from_utf8_lossy(&body.to_bytes()).into_owned(),
            )
            .await;
        }
    }
}

async fn respond_to(question: &Question, response: String) {
    if let Err(error) = question.respond(response).await {
        tracing::warn!(%error, "cannot keep the response of a call that has asked its client");
    }
}

/// The work's own response if it sends nothing before that, and otherwise a stream.
///
/// It runs as a task, so a client that stops reading does not hold it up. It is dropped when the client hangs up.
pub async fn with_events(
    work: impl Future<Output = Result<Response, ApiError>> + Send + 'static,
    mut events: Receiver<Event>,
    id: Value,
    may_stream: bool,
) -> Result<Response, ApiError> {
    let task = AbortOnDropHandle::new(tokio::spawn(work));
    let mut received = events.recv().await;
    while !may_stream && matches!(received, Some(Event::Message(_))) {
        received = events.recv().await;
    }
    let (first, work) = match (Work { task, events }).after(received, &id).await {
        Next::Message(message, work) => (message, work),
        Next::Response(outcome) => return outcome,
    };
    let rest = stream::unfold((Some(work), id), |(work, id)| async {
        let mut work = work?;
        let Ok(received) = tokio::time::timeout(KEEP_ALIVE, work.events.recv()).await else {
            return Some((stream::iter(vec![COMMENT.into()]), (Some(work), id)));
        };
        let (frames, work) = match work.after(received, &id).await {
            Next::Message(message, work) => (vec![event(&message).into()], Some(work)),
            // The response is already one line, and is not copied.
            Next::Response(outcome) => (
                vec![
                    EVENT_START.into(),
                    outcome.ok()?.into_body(),
                    EVENT_END.into(),
                ],
                None,
            ),
        };
        Some((stream::iter(frames), (work, id)))
    });
    let frames = stream::iter([Body::from(event(&first))]).chain(rest.flatten());
    Ok(event_stream(
        frames.flat_map(Body::into_frames).fuse().boxed(),
    ))
}

pub fn event_stream(frames: BoxStream<'static, io::Result<Body>>) -> Response {
    let mut response = respond(StatusCode::OK, HeaderMap::new(), Body::streamed(frames));
    let headers = [
        (CONTENT_TYPE, EVENT_STREAM),
        (CACHE_CONTROL, "no-store"),
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
