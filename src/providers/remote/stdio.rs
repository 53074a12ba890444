//! Runs one process of a server, from its start until it has exited or is stopped.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStderr, ChildStdout};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::McpClient;
use super::error::RequestError;
use super::inbound::Inbound;
use super::processes::History;
use super::session::{Channel, Session};
use super::stdin::Stdin;
use super::transport::Command;
use crate::http::{OwnedPermit, boxed};
use crate::mcp::LineReader;
use crate::providers::upstream_auth::RequestCredentials;
use crate::sandbox::{FAILED, REASON_PREFIX, Running};
use crate::upstream::{Client, MAX_REPLY_LEN, Redactor, UpstreamError};

const READ_LEN: usize = 64 << 10;
/// After output that nobody waits for, so that a flood of it takes little of a core.
const FLOOD_PAUSE: Duration = Duration::from_millis(2);
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long the calls of a server that has been edited or deleted may go on, unless one has a longer timeout.
const RETIREMENT_TIME: Duration = Duration::from_secs(60);
/// How long a process that has closed its output gets to say why, by exiting.
const EXIT_WAIT: Duration = Duration::from_millis(500);

struct Process {
    inbound: Inbound,
    history: Arc<Mutex<History>>,
    idle_time: Duration,
    retired: CancellationToken,
    _permit: OwnedPermit,
}

impl McpClient {
    /// Returns a session in which nothing has been agreed yet.
    pub(super) async fn start_process(
        &self,
        client: &Client,
        command: &Command,
    ) -> Result<Session, RequestError> {
        let credentials = self
            .transport
            .auth
            .credentials()
            .await
            .map_err(RequestError::Unsent)?;
        let users_secret = credentials
            .credential()
            .map(|credential| &credential.secret);
        let manager = &self.sessions;
        let background = &manager.background;
        let processes = &background.processes;
        let home_lock = Arc::clone(&manager.home_lock).lock_owned().await;
        let permit = processes
            .admit(command.workspace)
            .await
            .map_err(UpstreamError::NotSent)?;
        let secrets = command.secrets.values().chain(users_secret);
        manager.history.lock().secrets =
            Redactor::new(secrets.map(|secret| secret.expose().to_owned()));

        // The worker that runs this may stop before the process does.
        let _runtime = background.runtime.enter();
        let program = command
            .program(users_secret)
            .map_err(RequestError::Unsent)?;
        let Running {
            mut supervisor,
            stdin,
            stdout,
            stderr,
            control,
        } = processes
            .launcher
            .start(program)
            .map_err(UpstreamError::NotSent)?;
        let pipe = Arc::new(stdin);
        let stdin = Arc::new(Stdin::new(&pipe));
        let session = Arc::new(Session::on(Channel::Stdio(Arc::clone(&stdin))));
        processes.add(
            command.workspace,
            &session.in_flight,
            Arc::clone(&manager.notices.subscriptions),
        );
        let process = Process {
            inbound: self.inbound(client, &session),
            history: Arc::clone(&manager.history),
            idle_time: command.process.idle_time(),
            retired: manager.retired.clone(),
            _permit: permit,
        };
        background.tasks.spawn(boxed(async move {
            let mut stderr = AbortOnDropHandle::new(tokio::spawn(boxed(keep_stderr(stderr, Arc::clone(&process.history)))));
            let started = Instant::now();
            let in_flight = &process.inbound.session.in_flight;
            let fault = tokio::select! {
                fault = process.read(stdout) => Some(fault),
                () = process.wait_until_unused() => None,
                () = in_flight.closed.cancelled() => None,
                // If it has exited, the last of its output is still to be read.
                () = async { let _ = stdin.write_backlog(&pipe).await; sleep(EXIT_WAIT).await } => Some(None),
            };
            if let Some(fault) = fault {
                let reason = match fault {
                    Some(reason) => reason,
                    None => process.exit_reason(&mut supervisor, &mut stderr).await,
                };
                tracing::warn!(server = %process.inbound.notices.server, reason, "an MCP server's process has failed");
                process.history.lock().record_exit(started.elapsed(), &reason);
                in_flight.close(&reason);
            }
            in_flight.close("its process was stopped");
            drop((pipe, control));
            let _ = supervisor.wait().await;
            drop(home_lock);
        }));
        Ok(session.owning_channel())
    }
}

impl Process {
    /// Returns what was wrong with the output, or `None` at its end.
    async fn read(&self, mut stdout: ChildStdout) -> Option<String> {
        let credentials = self.inbound.transport.auth.credentials().await.ok()?;
        let mut reader = LineReader::default();
        let mut buffer = vec![0; READ_LEN];
        loop {
            let len = stdout.read(&mut buffer).await.ok().filter(|len| *len > 0)?;
            let mut input = &buffer[..len];
            let mut has_messages = None;
            while let Some(line) = reader.next(&mut input) {
                let is_message = self.take_line(&line, &credentials).await;
                has_messages = has_messages.max(Some(is_message));
            }
            if reader.buffered_len() > MAX_REPLY_LEN {
                return Some(format!(
                    "its process wrote a line of more than {} MB",
                    MAX_REPLY_LEN >> 20
                ));
            }
            if has_messages == Some(false) {
                sleep(FLOOD_PAUSE).await;
            }
        }
    }

    /// Returns whether it has a message. Any other text is kept with the error output.
    async fn take_line(&self, line: &[u8], credentials: &RequestCredentials<'_>) -> bool {
        if self.inbound.dispatch(line, credentials).await {
            return true;
        }
        // Text that was printed with no line break comes just before the next message.
        let (text, rest) = line.split_at(
            memchr::memchr(b'{', line)
                .filter(|start| *start > 0)
                .unwrap_or(line.len()),
        );
        let is_message = self.inbound.dispatch(rest, credentials).await;
        let mut history = self.history.lock();
        history.add_stderr(if is_message { text } else { line });
        history.add_stderr(b"\n");
        is_message
    }

    async fn wait_until_unused(&self) {
        let in_flight = &self.inbound.session.in_flight;
        let stop_when_idle = async {
            loop {
                sleep(IDLE_POLL_INTERVAL).await;
                if self.retired.is_cancelled() {
                    in_flight.close_if_idle_for(IDLE_POLL_INTERVAL);
                } else if !self.inbound.notices.subscriptions.is_used() {
                    in_flight.close_if_idle_for(self.idle_time);
                }
            }
        };
        let retirement = async {
            self.retired.cancelled().await;
            sleep(RETIREMENT_TIME.max(in_flight.longest_timeout())).await;
        };
        tokio::select! {
            () = stop_when_idle => {}
            () = retirement => {}
        }
    }

    async fn exit_reason(
        &self,
        supervisor: &mut Child,
        stderr: &mut AbortOnDropHandle<()>,
    ) -> String {
        let Ok(Ok(status)) = timeout(EXIT_WAIT, supervisor.wait()).await else {
            return "its process has closed its input or output".into();
        };
        let _ = timeout(EXIT_WAIT, stderr).await;
        let stderr = self.history.lock().stderr();
        let last_line = stderr.lines().last().unwrap_or_default();
        match status.code() {
            Some(code)
                if code == i32::from(FAILED)
                    && let Some(reason) = last_line.strip_prefix(REASON_PREFIX) =>
            {
                reason.into()
            }
            Some(code) => format!("its process exited with status {code}"),
            None => "its process was killed".into(),
        }
    }
}

/// A process stops when its pipe is full, so this is always read.
async fn keep_stderr(mut stderr: ChildStderr, history: Arc<Mutex<History>>) {
    let mut buffer = vec![0; READ_LEN];
    while let Ok(len @ 1..) = stderr.read(&mut buffer).await {
        history.lock().add_stderr(&buffer[..len]);
        sleep(FLOOD_PAUSE).await;
    }
}
