//! A stream of events that no single call owns: that of an HTTP+SSE server, or one with a server's notices.

use std::sync::Arc;
use std::time::Duration;

use http::{Response, StatusCode};
use http_body_util::BodyExt;

use super::McpClient;
use super::error::{ErrorResponse, RequestError};
use super::inbound::Inbound;
use super::session::{Channel, Session};
use super::transport::{as_get, is_event_stream};
use crate::http::boxed;
use crate::mcp::EventReader;
use crate::upstream::{Client, MAX_REPLY_LEN, ResponseBody, StreamDecoder, UpstreamError};

const ENDPOINT_WAIT: Duration = Duration::from_secs(5);

pub(super) struct EventStream {
    body: ResponseBody,
    decoder: StreamDecoder,
    reader: EventReader,
}

impl EventStream {
    pub fn new(response: Response<ResponseBody>) -> Result<Self, UpstreamError> {
        Ok(Self {
            decoder: StreamDecoder::new(response.headers())?,
            body: response.into_body(),
            reader: EventReader::default(),
        })
    }

    /// The messages in the next frame, which may be none.
    async fn read(&mut self) -> Result<Vec<Vec<u8>>, UpstreamError> {
        let frame = self.body.frame().await;
        let frame = frame.ok_or_else(|| UpstreamError::Broken("its stream has ended".into()))??;
        let data = self
            .decoder
            .decode(frame.into_data().unwrap_or_default(), MAX_REPLY_LEN)?;
        let mut input = &data[..];
        let messages = std::iter::from_fn(|| self.reader.next(&mut input)).collect();
        if self.reader.buffered_len() > MAX_REPLY_LEN {
            return Err(UpstreamError::TooLarge(MAX_REPLY_LEN >> 20));
        }
        Ok(messages)
    }

    /// Returns why the stream has ended.
    pub async fn dispatch_all(mut self, inbound: &Inbound) -> String {
        loop {
            let messages = match self.read().await {
                Ok(messages) => messages,
                Err(UpstreamError::Broken(cause)) => return cause,
                Err(error) => return error.to_string(),
            };
            for message in messages {
                let Ok(credentials) = inbound.transport.auth.credentials().await else {
                    return "its credential no longer works".into();
                };
                inbound.dispatch(&message, &credentials).await;
            }
            tokio::task::yield_now().await;
        }
    }

    async fn endpoint(&mut self) -> Result<Vec<u8>, UpstreamError> {
        loop {
            self.read().await?;
            if let Some(endpoint) = self.reader.endpoint.take() {
                return Ok(endpoint);
            }
        }
    }
}

impl McpClient {
    /// Returns an HTTP+SSE session in which nothing has been agreed yet, or `None` if the URL is not such a server's.
    pub(super) async fn open_sse(&self, client: &Client) -> Result<Option<Session>, RequestError> {
        let transport = &self.transport;
        let mut credentials = transport
            .auth
            .credentials()
            .await
            .map_err(RequestError::Unsent)?;
        let no_session = Session::on(Channel::StreamableHttp);
        let Ok(response) = transport
            .send(client, &no_session, &mut credentials, as_get, None)
            .await
        else {
            return Ok(None);
        };
        if response.status() == StatusCode::UNAUTHORIZED {
            return Err(ErrorResponse::new(
                response.status(),
                response.headers(),
                b"",
                0,
                &credentials,
            )
            .into());
        }
        if !is_event_stream(&response) {
            return Ok(None);
        }
        let mut stream = EventStream::new(response)?;
        let Ok(Ok(endpoint)) = tokio::time::timeout(ENDPOINT_WAIT, stream.endpoint()).await else {
            return Ok(None);
        };
        let path = transport.path_of(&String::from_utf8_lossy(&endpoint));
        let path = path.ok_or_else(|| {
            RequestError::unusable("it wants its messages sent to another origin")
        })?;
        let session = Arc::new(Session::on(Channel::Sse(path)));
        let inbound = self.inbound(client, &session);
        tokio::spawn(boxed(async move {
            let in_flight = &inbound.session.in_flight;
            let reason = in_flight
                .closed
                .run_until_cancelled(stream.dispatch_all(&inbound))
                .await;
            in_flight.close(reason.as_deref().unwrap_or("its stream was closed"));
        }));
        Ok(Some(session.owning_channel()))
    }
}
