//! Mock upstreams on loopback.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;

pub type Request = http::Request<Bytes>;
pub type Response = http::Response<Full<Bytes>>;

pub fn respond(status: u16, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Response {
    let mut builder = http::Response::builder().status(status);
    for (name, value) in headers {
        builder = builder.header(*name, *value);
    }
    builder.body(Full::new(body.into())).unwrap()
}

/// An HTTP/1.1 server that records every request.
pub struct Upstream {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
    released: watch::Sender<bool>,
}

impl Upstream {
    pub async fn ok() -> Self {
        Self::start(|_| {
            respond(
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

    /// A request whose path ends in `/held` gets no response until [`Upstream::release`].
    pub async fn start_on(
        host: &str,
        reply: impl Fn(&Request) -> Response + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind((host, 0)).await.unwrap();
        let requests = Arc::new(Mutex::new(Vec::new()));
        let (release, released) = watch::channel(false);
        let upstream = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            requests: Arc::clone(&requests),
            released: release,
        };
        let reply = Arc::new(reply);
        let service = service_fn(move |request: http::Request<hyper::body::Incoming>| {
            let reply = Arc::clone(&reply);
            let requests = Arc::clone(&requests);
            let mut released = released.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect().await.map(|body| body.to_bytes());
                let request = Request::from_parts(head, body.unwrap_or_default());
                requests.lock().unwrap().push(request.clone());
                if request.uri().path().ends_with("/held") {
                    // An error means that the `Upstream` was dropped, which also releases the request.
                    let _ = released.wait_for(|released| *released).await;
                }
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
        self.requests.lock().unwrap().len()
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    /// The method and target of each request.
    pub fn request_lines(&self) -> Vec<String> {
        self.requests()
            .iter()
            .map(|request| format!("{} {}", request.method(), request.uri()))
            .collect()
    }

    pub fn last(&self) -> Request {
        self.requests().pop().unwrap()
    }

    pub async fn wait_for_requests(&self, count: usize) {
        super::eventually("the upstream has the requests", async || {
            self.count() >= count
        })
        .await;
    }
}

/// An upstream that reads each request's head, counts it, and closes the connection.
pub struct FlakyUpstream {
    pub url: String,
    count: Arc<AtomicUsize>,
}

impl FlakyUpstream {
    pub async fn never_responding() -> Self {
        Self::start(None).await
    }

    /// Only the request with this number, counted from 1, gets a response. Its body is `ok`.
    pub async fn responding_to_request(number: usize) -> Self {
        Self::start(Some(number)).await
    }

    async fn start(responds_to: Option<usize>) -> Self {
        let count = Arc::new(AtomicUsize::new(0));
        let shared = Arc::clone(&count);
        let address = raw_upstream(move |mut stream| {
            let count = Arc::clone(&shared);
            async move {
                read_head(&mut stream).await;
                let number = count.fetch_add(1, SeqCst) + 1;
                if responds_to == Some(number) {
                    let response = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";
                    stream.write_all(response).await.unwrap();
                }
            }
        })
        .await;
        Self {
            url: format!("http://{address}"),
            count,
        }
    }

    pub fn count(&self) -> usize {
        self.count.load(SeqCst)
    }
}

/// Binds a port without listening on it. Connections to it are refused, and no other test can take it.
pub fn reserve_closed_port() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    socket
}

/// Starts a TCP server that passes each connection to `serve`. Returns its address.
pub async fn raw_upstream<F: Future<Output = ()> + Send + 'static>(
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

/// A proxy for `upstream` that passes on no request for which `drops` is true. It then hangs up if `hangs_up`, and
/// otherwise stays silent. Returns its URL.
pub async fn dropping_proxy(
    upstream: &Upstream,
    hangs_up: bool,
    drops: impl Fn(&str) -> bool + Send + Sync + 'static,
) -> String {
    let target = upstream.url.replace("http://", "");
    let drops = Arc::new(drops);
    let address = raw_upstream(move |client| {
        let target = target.clone();
        let drops = Arc::clone(&drops);
        async move {
            let (mut from_client, mut to_client) = client.into_split();
            let (mut from_server, mut to_server) =
                TcpStream::connect(target).await.unwrap().into_split();
            let requests = async {
                let mut buffer = vec![0; 1 << 16];
                while let Ok(len @ 1..) = from_client.read(&mut buffer).await {
                    if !drops(&String::from_utf8_lossy(&buffer[..len])) {
                        drop(to_server.write_all(&buffer[..len]).await);
                    } else if hangs_up {
                        break;
                    } else {
                        drop(tokio::io::copy(&mut from_client, &mut tokio::io::sink()).await);
                    }
                }
            };
            tokio::select! {
                () = requests => {}
                _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
            }
        }
    })
    .await;
    format!("http://{address}")
}

/// Reads an HTTP/1.1 head, or as much of one as arrives before the connection ends.
pub async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n")
        && let Ok(byte) = stream.read_u8().await
    {
        head.push(byte);
    }
    String::from_utf8(head).unwrap()
}
