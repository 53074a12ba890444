//! Accepts connections and hands each to the worker that has the fewest, or rejects it when there are too many.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::connection::reject;
use super::{ListenerRoles, Worker};

const MAX_CONNECTIONS: u64 = 100_000;
const BACKLOG: u32 = 4_096;
/// Connections that are being sent a 503. More wait in the kernel's queue.
const MAX_REJECTIONS: usize = 16;
#[cfg(target_os = "linux")]
const MAX_UNSENT_LEN: u32 = 128 << 10;
const BUSY_PAUSE: Duration = Duration::from_millis(50);

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    // Accepted sockets inherit this. Without it, a worker copies megabytes to the kernel for each client that does not read.
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(&socket).set_tcp_notsent_lowat(MAX_UNSENT_LEN)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub struct Listener {
    pub roles: ListenerRoles,
    pub tls: Option<TlsAcceptor>,
    pub workers: Arc<[Worker]>,
}

impl Listener {
    pub async fn accept(self, socket: TcpListener, stopping: CancellationToken) {
        // A quarter of the descriptors is kept for upstreams, PostgreSQL and the spool.
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(files, _)| files / 4 * 3);
        let limit = limit.min(MAX_CONNECTIONS) as usize;
        let mut rejections = JoinSet::new();
        let mut was_failing = false;
        while let Some(accepted) = stopping.run_until_cancelled(socket.accept()).await {
            let is_full = self.workers.iter().map(Worker::connections).sum::<usize>() >= limit;
            let is_failing = is_full || accepted.is_err();
            if is_failing && !was_failing {
                let error = accepted.as_ref().err().map(tracing::field::display);
                tracing::warn!(limit, error, "cannot take more connections");
            }
            was_failing = is_failing;
            match accepted {
                // A handshake would cost more than the request that it refuses.
                Ok(_) if is_full && self.tls.is_some() => {}
                Ok((stream, _)) if is_full => {
                    rejections.spawn(reject(stream));
                    if rejections.len() >= MAX_REJECTIONS {
                        rejections.join_next().await;
                    }
                }
                Ok((stream, _)) => {
                    if let Ok(stream) = stream.into_std() {
                        self.assign_to_worker(stream);
                    }
                }
                // Usually there is no file descriptor left, which passes as calls end.
                Err(_) => tokio::time::sleep(BUSY_PAUSE).await,
            }
        }
        // Closing would reset the connections in the kernel's queue, whose clients have already sent their requests.
        let Ok(socket) = socket.into_std() else {
            return;
        };
        let queued = socket
            .incoming()
            .take(BACKLOG as usize)
            .map_while(Result::ok);
        for stream in queued {
            if stream.set_nonblocking(true).is_ok() {
                self.assign_to_worker(stream);
            }
        }
    }

    fn assign_to_worker(&self, stream: TcpStream) {
        if let Some(worker) = self
            .workers
            .iter()
            .min_by_key(|worker| worker.connections())
        {
            worker.serve(stream, self.roles, self.tls.clone());
        }
    }
}
