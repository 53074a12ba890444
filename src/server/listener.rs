//! One worker's loop that accepts connections, or rejects them when there are too many.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use mio::net::TcpListener;
use nix::sys::resource::{Resource, getrlimit};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::bind::{BACKLOG, defer_accept};
use super::connection::{self, DRAIN_GRACE};
use super::router::Router;
use super::{Identity, ListenerRoles, Worker};
use crate::http::boxed;

const MAX_CONNECTIONS: u64 = 100_000;
/// Connections that are being sent a 503. More wait in the kernel's queue.
const MAX_REJECTIONS: usize = 16;
const BUSY_PAUSE: Duration = Duration::from_millis(50);

pub struct Listener {
    pub roles: ListenerRoles,
    pub tls: Option<Arc<Identity>>,
    /// The worker that it runs on.
    pub worker: Arc<Worker>,
    pub all_workers: Arc<[Arc<Worker>]>,
}

impl Listener {
    pub async fn run(
        self,
        socket: std::net::TcpListener,
        stopping: CancellationToken,
    ) -> io::Result<()> {
        let socket = TcpListener::from_std(socket);
        // tokio's own listener would register each socket that it accepts.
        #[expect(
            unsafe_code,
            reason = "the listener owns its descriptor, and nothing can replace that"
        )]
        let socket = unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?;
        let mut accepting = pin!(self.accept(&socket));
        // As a task, or each connection would poll the token, whose lock all workers share.
        let stopped = tokio::spawn(boxed(stopping.cancelled_owned()));
        tokio::select! {
            biased;
            _ = stopped => {}
            () = &mut accepting => {}
        }

        // Closing resets the connections that the kernel still has, and their clients could not tell whether their
        // requests ran. So those that have sent nothing get a moment to do so, and then the queue is emptied.
        defer_accept(&socket, 0)?;
        let _ = tokio::time::timeout(DRAIN_GRACE, accepting).await;
        let queued = (0..BACKLOG).map_while(|_| socket.get_ref().accept().ok());
        for (stream, peer) in queued {
            self.serve(stream.into(), peer);
        }
        Ok(())
    }

    async fn accept(&self, socket: &AsyncFd<TcpListener>) {
        // A quarter of the descriptors is kept for upstreams, PostgreSQL and the spool.
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(files, _)| files / 4 * 3);
        let limit = limit.min(MAX_CONNECTIONS) as usize;
        let mut rejections = JoinSet::new();
        let mut was_failing = false;
        loop {
            let accepted = socket
                .async_io(Interest::READABLE, TcpListener::accept)
                .await;
            let open: usize = self
                .all_workers
                .iter()
                .map(|worker| worker.connections())
                .sum();
            let is_full = open >= limit;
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
                    rejections.spawn(boxed(connection::reject(stream.into())));
                    if rejections.len() >= MAX_REJECTIONS {
                        rejections.join_next().await;
                    }
                }
                Ok((stream, peer)) => self.serve(stream.into(), peer),
                // Usually there is no file descriptor left, which passes as calls end.
                Err(_) => sleep(BUSY_PAUSE).await,
            }
        }
    }

    fn serve(&self, stream: TcpStream, peer: SocketAddr) {
        let worker = self.choose_worker();
        let router = Router::new(Arc::clone(worker), self.roles, peer.ip());
        worker.spawn_connection(connection::serve(stream, self.tls.clone(), router));
    }

    /// The kernel chooses by a hash, which spreads the few connections of a proxy unevenly. Waking another thread is
    /// costly though, so a connection moves only if this worker has an eighth more than another.
    fn choose_worker(&self) -> &Arc<Worker> {
        let workers = self.all_workers.iter();
        let idlest = workers.min_by_key(|worker| worker.connections());
        let is_far_behind = |other: &&Arc<Worker>| {
            let count = other.connections();
            count + count / 8 < self.worker.connections()
        };
        idlest.filter(is_far_behind).unwrap_or(&self.worker)
    }
}
