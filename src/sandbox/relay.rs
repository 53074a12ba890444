//! Carries a confined program's connections and DNS queries out of its network namespace, under the address policy.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::io::{Interest, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream, UdpSocket, UnixStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::{CONNECTIONS, DNS_QUERIES, descriptors};
use crate::http::boxed;
use crate::upstream::Egress;

/// Past this, the oldest is closed. The supervisor opens it again when the program next connects there.
const MAX_LISTENERS: usize = 64;
const MAX_CONNECTIONS: usize = 256;
const MAX_DNS_QUERIES: usize = 16;
const MAX_DNS_LEN: usize = 4 << 10;
const DNS_WAIT: Duration = Duration::from_secs(2);

/// Serves the sockets that the supervisor sends, until it has gone.
pub async fn run(control: UnixStream, egress: Egress) {
    let (accepted, mut to_relay) = tokio::sync::mpsc::channel(1);
    let mut listeners = VecDeque::new();
    let mut tasks = JoinSet::new();
    loop {
        tokio::select! {
            received = control.async_io(Interest::READABLE, || descriptors::receive(&control)) => match received {
                Ok((CONNECTIONS, socket)) => {
                    listeners.truncate(MAX_LISTENERS - 1);
                    listeners.push_front(AbortOnDropHandle::new(tokio::spawn(boxed(accept(socket, accepted.clone())))));
                }
                Ok((DNS_QUERIES, socket)) => drop(tasks.spawn(boxed(answer_queries(socket)))),
                _ => return,
            },
            Some(inside) = to_relay.recv() => {
                // Past the limit, the connection is closed.
                if tasks.len() <= MAX_CONNECTIONS {
                    let egress = egress.clone();
                    tasks.spawn(boxed(async move { relay(inside, &egress).await }));
                }
            }
            Some(_) = tasks.join_next() => {}
        }
    }
}

async fn accept(socket: OwnedFd, accepted: tokio::sync::mpsc::Sender<TcpStream>) -> io::Result<()> {
    let listener = std::net::TcpListener::from(socket);
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    loop {
        let (inside, _) = listener.accept().await?;
        accepted.send(inside).await.map_err(io::Error::other)?;
    }
}

/// Every address is local in the namespace, so a connection's local address is the one that the program asked for.
async fn relay(mut inside: TcpStream, egress: &Egress) -> io::Result<()> {
    let mut outside = egress
        .connect(inside.local_addr()?)
        .await
        .map_err(io::Error::other)?;
    inside.set_nodelay(true)?;
    copy_bidirectional(&mut inside, &mut outside).await?;
    Ok(())
}

async fn answer_queries(socket: OwnedFd) -> io::Result<()> {
    let socket = std::net::UdpSocket::from(socket);
    socket.set_nonblocking(true)?;
    let socket = &UdpSocket::from_std(socket)?;
    let resolvers = &resolvers(
        &tokio::fs::read_to_string("/etc/resolv.conf")
            .await
            .unwrap_or_default(),
    );
    let queries = stream::unfold((), |()| async {
        let mut query = Vec::with_capacity(MAX_DNS_LEN);
        let (_, sender) = socket.recv_buf_from(&mut query).await.ok()?;
        Some(((query, sender), ()))
    });
    let answer = |(query, sender): (Vec<u8>, SocketAddr)| async move {
        for resolver in resolvers {
            if let Ok(Ok(response)) = tokio::time::timeout(DNS_WAIT, ask(*resolver, &query)).await {
                let _ = socket.send_to(&response, sender).await;
                return;
            }
        }
    };
    queries.for_each_concurrent(MAX_DNS_QUERIES, answer).await;
    Ok(())
}

fn resolvers(config: &str) -> Vec<IpAddr> {
    let addresses = config
        .lines()
        .filter_map(|line| line.strip_prefix("nameserver"));
    addresses
        .filter_map(|address| address.trim().parse().ok())
        .collect()
}

async fn ask(resolver: IpAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let any: IpAddr = match resolver {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect((resolver, 53)).await?;
    socket.send(query).await?;
    let mut response = Vec::with_capacity(MAX_DNS_LEN);
    socket.recv_buf(&mut response).await?;
    Ok(response)
}
