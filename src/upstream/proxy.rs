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

use crate::http::wire::read_head;

#[derive(Clone)]
pub struct Proxy {
    address: String,
    /// A whole header line, or nothing.
    login: String,
}

impl FromStr for Proxy {
    /// It does not repeat the URL, which can hold a password.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = Url::parse(text.trim())
            .ok()
            .filter(|url| url.scheme() == "http");
        let url = url.ok_or("expected http://[USER:PASSWORD@]HOST:PORT")?;
        let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let encoded = BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>());
        Ok(Self {
            address: format!(
                "{}:{}",
                url.host_str().unwrap_or_default(),
                url.port().unwrap_or(80)
            ),
            login: if pair == ":" {
                String::new()
            } else {
                format!("proxy-authorization: Basic {encoded}\r\n")
            },
        })
    }
}

impl Proxy {
    pub(super) async fn tunnel(&self, to: SocketAddr) -> io::Result<TcpStream> {
        self.ask(to)
            .await
            .map_err(|error| io::Error::other(format!("the gateway's proxy failed: {error}")))
    }

    async fn ask(&self, to: SocketAddr) -> io::Result<TcpStream> {
        let (mut stream, mut unread) = (TcpStream::connect(&self.address).await?, BytesMut::new());
        stream
            .write_all(
                format!("CONNECT {to} HTTP/1.1\r\nhost: {to}\r\n{}\r\n", self.login).as_bytes(),
            )
            .await?;
        while stream.read_buf(&mut unread).await? > 0 {
            // As after a HEAD, no body follows a success, whatever its headers say.
            match read_head(&mut unread, &Method::HEAD, &mut HeaderMap::new())
                .map_err(io::Error::other)?
            {
                None => {}
                Some(head) if head.status.is_success() && unread.is_empty() => return Ok(stream),
                Some(head) => return Err(io::Error::other(format!("it answered {}", head.status))),
            }
        }
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}
