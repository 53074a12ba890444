//! The processes of all servers on this replica: how many may run, and what is kept from one start to the next.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::in_flight::InFlight;
use super::subscriptions::Subscriptions;
use crate::config::WorkspaceId;
use crate::http::{FairLimiter, OwnedPermit, Share};
use crate::sandbox::Launcher;
use crate::upstream::Redactor;

const MAX_PROCESSES: u64 = 256;
const MAX_PER_WORKSPACE: u64 = 32;
/// Longer than a process takes to stop.
const ROOM_WAIT: Duration = Duration::from_secs(5);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(30);
/// A process that has run for this long is started again at once.
const STABLE_TIME: Duration = Duration::from_secs(30);
/// More is kept than shown, so that a secret at the start of what is shown is whole when it is masked.
const KEPT_STDERR_LEN: usize = 72 << 10;
const SHOWN_STDERR_LEN: usize = 4 << 10;

pub struct Processes {
    pub launcher: Launcher,
    limiter: Arc<FairLimiter>,
    running: Mutex<Vec<Running>>,
}

struct Running {
    workspace: WorkspaceId,
    in_flight: Weak<InFlight>,
    subscriptions: Arc<Subscriptions>,
}

impl Processes {
    pub(super) fn new(launcher: Launcher) -> Self {
        let limiter = FairLimiter::new(MAX_PROCESSES, Share::Fixed(MAX_PER_WORKSPACE));
        Self {
            launcher,
            limiter: Arc::new(limiter),
            running: Mutex::default(),
        }
    }

    /// With no room, it stops the workspace's process that has been idle the longest.
    pub(super) async fn admit(&self, workspace: WorkspaceId) -> Result<OwnedPermit, String> {
        if !self.limiter.has_room(workspace) {
            let running = self.running.lock();
            let candidates = running.iter().filter(|process| {
                process.workspace == workspace && !process.subscriptions.is_used()
            });
            let idlest = candidates
                .filter_map(|process| process.in_flight.upgrade())
                .max_by_key(|in_flight| in_flight.idle_time());
            idlest.inspect(|in_flight| in_flight.close_if_idle_for(Duration::ZERO));
        }
        let permit = tokio::time::timeout(ROOM_WAIT, self.limiter.acquire_owned(workspace)).await;
        permit.map_err(|_| format!("too many servers' processes are in use: at most {MAX_PER_WORKSPACE} for a workspace, and {MAX_PROCESSES} in all"))
    }

    pub(super) fn add(
        &self,
        workspace: WorkspaceId,
        in_flight: &Arc<InFlight>,
        subscriptions: Arc<Subscriptions>,
    ) {
        let mut running = self.running.lock();
        running.retain(|process| process.in_flight.strong_count() > 0);
        running.push(Running {
            workspace,
            in_flight: Arc::downgrade(in_flight),
            subscriptions,
        });
    }

    pub(super) fn stop_all(&self) {
        for in_flight in self
            .running
            .lock()
            .iter()
            .filter_map(|process| process.in_flight.upgrade())
        {
            in_flight.close("toolgate is stopping");
        }
    }
}

/// Of one server, or of one user's account at it.
#[derive(Default)]
pub(super) struct History {
    /// Its last process spoke only the legacy protocol. Some exit when they are asked for the modern one.
    pub is_legacy: bool,
    early_exits: u32,
    restart_at: Option<Instant>,
    pub exit_reason: String,
    stderr: Vec<u8>,
    pub secrets: Redactor,
}

impl History {
    pub fn record_exit(&mut self, run_time: Duration, reason: &str) {
        if run_time > STABLE_TIME {
            self.early_exits = 0;
        }
        let delay = Duration::from_secs((1 << self.early_exits.min(6)) / 2);
        self.restart_at = Some(Instant::now() + delay.min(MAX_RESTART_DELAY));
        self.early_exits += 1;
        reason.clone_into(&mut self.exit_reason);
    }

    pub fn restart_delay(&self) -> Duration {
        self.restart_at.map_or(Duration::ZERO, |at| {
            at.saturating_duration_since(Instant::now())
        })
    }

    pub fn add_stderr(&mut self, text: &[u8]) {
        self.stderr.extend_from_slice(text);
        if self.stderr.len() > 2 * KEPT_STDERR_LEN {
            self.stderr.drain(..self.stderr.len() - KEPT_STDERR_LEN);
        }
    }

    /// The end of what it has written there, with secrets masked.
    pub fn stderr(&self) -> String {
        let masked = self.secrets.redact(self.stderr.as_slice().into());
        let tail =
            String::from_utf8_lossy(&masked[masked.len().saturating_sub(SHOWN_STDERR_LEN)..]);
        tail.replace(
            |character: char| character.is_control() && character != '\n',
            " ",
        )
    }
}
