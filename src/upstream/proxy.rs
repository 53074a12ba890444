//! The operator's outbound HTTP proxy. It is given an address that passed the policy, never a name to resolve for itself.

use std::io;
use std::net::SocketAddr;
use std::str::FromStr;

use base64::prelude::*;
use bytes::BytesMut;
use http::{HeaderMap, Method};
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use url::Url;

use crate::http::h1_codec::read_head;

#[derive(Clone)]
pub struct Proxy {
    address: String,
    /// The whole `proxy-authorization` line, or empty if the proxy needs no login.
    authorization_line: String,
}

impl FromStr for Proxy {
    /// The error does not quote the URL, which can contain a password.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = Url::parse(text.trim())
            .ok()
            .filter(|url| url.scheme() == "http");
        let url = url.ok_or("expected http://[USER:PASSWORD@]HOST:PORT")?;
        let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let encoded = BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>());
        let authorization_line = if pair == ":" {
            String::new()
        } else {
            format!("proxy-authorization: Basic {encoded}\r\n")
        };
        let host = url.host_str().unwrap_or_default();
        let port = url.port().unwrap_or(80);
        Ok(Self {
            address: format!("{host}:{port}"),
            authorization_line,
        })
    }
}

impl Proxy {
    pub(super) async fn tunnel(&self, to: SocketAddr) -> io::Result<TcpStream> {
        self.send_connect(to)
            .await
            .map_err(|error| io::Error::other(format!("the gateway's proxy failed: {error}")))
    }

    async fn send_connect(&self, to: SocketAddr) -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect(&self.address).await?;
        let request = format!(
            "CONNECT {to} HTTP/1.1\r\nhost: {to}\r\n{}\r\n",
            self.authorization_line
        );
        stream.write_all(request.as_bytes()).await?;

        let mut unread = BytesMut::new();
        let mut interim_count = 0;
        loop {
            let len = stream.read_buf(&mut unread).await?;
            if len == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            // Parsed like the response to a HEAD, because a successful CONNECT has no body, whatever its headers say.
            let parsed = read_head(
                &mut unread,
                &Method::HEAD,
                &mut HeaderMap::new(),
                &mut interim_count,
            );
            match parsed.map_err(io::Error::other)? {
                None => {}
                Some(head) if head.status.is_success() && unread.is_empty() => return Ok(stream),
                Some(head) => return Err(io::Error::other(format!("it answered {}", head.status))),
            }
        }
    }
}
