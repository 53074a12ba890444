//! A worker: one thread, its runtime, and the connections on it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::control_plane::ControlPlane;
use crate::gateway::WorkerContext;
use crate::http::boxed;
use crate::http::offload::lower_thread_priority;

const STACK_SIZE: usize = 8 << 20;

pub struct Worker {
    pub runtime: Handle,
    pub context: Arc<WorkerContext>,
    pub(super) control: Arc<ControlPlane>,
    connections: TaskTracker,
    pub(super) draining: CancellationToken,
}

impl Worker {
    /// Once `draining` is cancelled, the thread finishes what is in flight, for at most `grace`, and ends. It returns the
    /// number of calls that it had to cut off; each still leaves its usage row.
    ///
    /// A pooled database connection works only while the runtime that opened it does, and any worker's call may be
    /// using it. So no thread ends before `busy`, in which each has a token, is empty.
    pub fn spawn(
        context: WorkerContext,
        control: Arc<ControlPlane>,
        draining: &CancellationToken,
        busy: &TaskTracker,
        grace: Duration,
    ) -> io::Result<(Self, JoinHandle<u64>)> {
        let runtime = Builder::new_current_thread()
            .enable_all()
            .thread_name("background")
            .thread_stack_size(STACK_SIZE)
            .on_thread_start(lower_thread_priority)
            .build()?;
        let connections = TaskTracker::new();
        let draining = draining.child_token();
        let worker = Self {
            runtime: runtime.handle().clone(),
            context: Arc::new(context),
            control,
            connections,
            draining,
        };

        let connections = worker.connections.clone();
        let draining = worker.draining.clone();
        let stats = Arc::clone(&worker.context.stats);
        let token = busy.token();
        let busy = busy.clone();
        let thread = std::thread::Builder::new()
            .name("worker".into())
            .stack_size(STACK_SIZE)
            .spawn(move || {
                runtime.block_on(async {
                    tokio::spawn(boxed(keep_timer_pending()));
                    draining.cancelled().await;
                    connections.close();
                    let drained = async {
                        connections.wait().await;
                        // Calls whose clients have hung up.
                        stats.calls_ended().await;
                        drop(token);
                        busy.wait().await;
                    };
                    let _ = tokio::time::timeout(grace, drained).await;
                });
                let cut_off = stats.calls_in_flight.load(Relaxed);
                runtime.shutdown_background();
                cut_off
            })?;
        Ok((worker, thread))
    }

    pub fn connections(&self) -> usize {
        self.connections.len()
    }

    pub(super) fn spawn_connection(&self, connection: impl Future<Output = ()> + Send + 'static) {
        self.connections.spawn_on(connection, &self.runtime);
    }
}

/// tokio makes a system call for each new timer that is due before all others. This one is always due before the
/// timeouts of connections and calls.
async fn keep_timer_pending() {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
