//! Listeners, TLS, worker threads and the one router.
//!
//! Each worker is a thread with a runtime of its own, like an nginx worker. A connection stays on its worker, and so
//! do the upstream connections of its calls: the hot path wakes no other thread.

mod connection;
mod metrics;
mod router;
mod tls;
mod watchdog;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

pub use metrics::Metrics;
pub use router::{Control, Surface};
pub use tls::acceptor;
pub use worker::Worker;

/// Further connections wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 100_000;
const BUSY_PAUSE: Duration = Duration::from_millis(50);

/// Hands each connection to the worker that has the fewest.
pub async fn accept(listener: TcpListener, surface: Surface, tls: Option<TlsAcceptor>, workers: Arc<[Worker]>) {
    let mut was_failing = false;
    loop {
        while workers.iter().map(Worker::connections).sum::<usize>() >= MAX_CONNECTIONS {
            tokio::time::sleep(BUSY_PAUSE).await;
        }
        let accepted = listener.accept().await.and_then(|(stream, _)| stream.into_std());
        let is_new_failure = !std::mem::replace(&mut was_failing, accepted.is_err());
        match (accepted, workers.iter().min_by_key(|worker| worker.connections())) {
            (Ok(stream), Some(worker)) => worker.serve(stream, surface, tls.clone()),
            (Ok(_), None) => return,
            // Usually there is no file descriptor left, which passes as connections end.
            (Err(error), _) => {
                if is_new_failure {
                    tracing::warn!(%error, "cannot accept connections");
                }
                tokio::time::sleep(BUSY_PAUSE).await;
            }
        }
    }
}
