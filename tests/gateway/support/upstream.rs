//! A mock upstream that remembers what it was sent.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

pub type Request = http::Request<Bytes>;
pub type Response = http::Response<Full<Bytes>>;

pub fn answer(status: u16, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Response {
    let builder = headers.iter().fold(
        http::Response::builder().status(status),
        |builder, (name, value)| builder.header(*name, *value),
    );
    builder.body(Full::new(body.into())).unwrap()
}

pub struct Upstream {
    pub url: String,
    seen: Arc<Mutex<Vec<Request>>>,
    released: watch::Sender<bool>,
}

impl Upstream {
    pub async fn ok() -> Self {
        Self::start(|_| {
            answer(
                200,
                &[("content-type", "application/json")],
                r#"{"ok":true}"#,
            )
        })
        .await
    }

    pub async fn start(reply: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        Self::start_on("127.0.0.1", reply).await
    }

    /// A request whose path ends in `/held` is not answered until [`Upstream::release`].
    pub async fn start_on(
        host: &str,
        reply: impl Fn(&Request) -> Response + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind((host, 0)).await.unwrap();
        let upstream = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            seen: Arc::default(),
            released: watch::Sender::new(false),
        };
        let shared = (
            Arc::new(reply),
            Arc::clone(&upstream.seen),
            upstream.released.subscribe(),
        );
        let service = service_fn(move |request: http::Request<hyper::body::Incoming>| {
            let (reply, seen, mut released) = shared.clone();
            async move {
                let (head, body) = request.into_parts();
                let request = Request::from_parts(
                    head,
                    body.collect()
                        .await
                        .map(|body| body.to_bytes())
                        .unwrap_or_default(),
                );
                seen.lock().unwrap().push(request.clone());
                drop(
                    released
                        .wait_for(|released| *released || !request.uri().path().ends_with("/held"))
                        .await,
                );
                Ok::<_, Infallible>(reply(&request))
            }
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(
                    http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone()),
                );
            }
        });
        upstream
    }

    pub fn release(&self) {
        self.released.send_replace(true);
    }

    pub fn count(&self) -> usize {
        self.seen.lock().unwrap().len()
    }

    pub fn seen(&self) -> Vec<Request> {
        self.seen.lock().unwrap().clone()
    }

    /// The method and target of each request.
    pub fn lines(&self) -> Vec<String> {
        self.seen()
            .iter()
            .map(|request| format!("{} {}", request.method(), request.uri()))
            .collect()
    }

    pub fn last(&self) -> Request {
        self.seen().pop().unwrap()
    }

    pub async fn reaches(&self, count: usize) {
        super::eventually("the upstream has the requests", async || {
            self.count() >= count
        })
        .await;
    }
}

/// An upstream that handles each connection by hand. Gives its address.
pub async fn raw<F: Future<Output = ()> + Send + 'static>(
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream));
        }
    });
    address
}

pub async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n")
        && let Ok(byte) = stream.read_u8().await
    {
        head.push(byte);
    }
    String::from_utf8(head).unwrap()
}
