//! One run of a skill, as the gateway sees it: its process, its messages, and what its failure says.

use std::fmt::Display;
use std::pin::pin;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::calls::{Call, Calls, Ended};
use super::journal::{Diverged, Journal};
use super::{
    ChildMessage, Job, MAX_CONSOLE_LEN, MAX_LINE_LEN, MAX_PARALLEL_CALLS, MAX_RESULT_LEN,
    MEMORY_MB, RUNNER_ARGUMENT, SkillHost, failed, naming_writes, reply,
};
use crate::json::truncate;
use crate::mcp::{Delivery, Failure, FailureCode};

pub(super) struct Run<'a> {
    host: &'a dyn SkillHost,
    journal: Journal,
    pub console: Console,
    /// That of its last call's failure.
    connect_url: Option<Value>,
}

#[derive(Default)]
pub(super) struct Console {
    pub lines: Vec<String>,
    len: usize,
}

impl Console {
    fn add(&mut self, line: &str) {
        if self.len < MAX_CONSOLE_LEN {
            self.lines
                .push(truncate(line, MAX_CONSOLE_LEN - self.len).into_owned());
            self.len += line.len() + 4;
            if self.len >= MAX_CONSOLE_LEN {
                self.lines.push(format!(
                    "[the output was cut at {} KB]",
                    MAX_CONSOLE_LEN >> 10
                ));
            }
        }
    }
}

impl<'a> Run<'a> {
    pub fn new(host: &'a dyn SkillHost, journal: Journal) -> Self {
        Self {
            host,
            journal,
            console: Console::default(),
            connect_url: None,
        }
    }

    /// One that only loads `source`.
    pub fn job(&self, source: &str) -> Job {
        Job {
            source: source.into(),
            is_script: false,
            input: None,
            seed: self.journal.seed,
            clock: self.journal.clock.clone(),
        }
    }

    pub async fn supervise(&mut self, job: &Job, limit: Duration) -> Result<Value, Failure> {
        let mut child = spawn().map_err(|error| {
            tracing::error!(%error, "cannot start a skill's process");
            Failure::new(
                FailureCode::Unavailable,
                "the skill's process could not be started",
            )
        })?;
        let host = self.host;
        let mut remaining = limit.saturating_sub(self.journal.time_in_calls);
        let mut waited = host.time_waited();
        let mut work = pin!(self.run_to_end(&mut child, job));
        while !remaining.is_zero() {
            if let Ok(outcome) = tokio::time::timeout(remaining, work.as_mut()).await {
                return outcome;
            }
            remaining = host.time_waited() - waited;
            waited += remaining;
        }
        let message = format!(
            "the skill did not finish within {} s, and was stopped",
            limit.as_secs()
        );
        Err(Failure::new(FailureCode::Timeout, message))
    }

    /// Calls that are still running when the skill stops are waited for, so that their outcome is known. If one of them is
    /// held, the skill is suspended there, and ends in the same way once that has run.
    async fn run_to_end(&mut self, child: &mut Child, job: &Job) -> Result<Value, Failure> {
        let mut calls = Calls::new(self.host);
        let mut outcome = self.run_ipc(child, job, &mut calls).await;
        while let Some((number, reply)) = self.next_reply(&mut calls).await {
            if let Err(suspended) = reply {
                self.journal.held = Some(number);
                outcome = Err(suspended);
            }
        }
        outcome
    }

    /// Sends the job to the child, and handles its messages until it finishes.
    async fn run_ipc(
        &mut self,
        child: &mut Child,
        job: &Job,
        calls: &mut Calls<'_>,
    ) -> Result<Value, Failure> {
        let mut stdin = child.stdin.take().ok_or_else(crashed)?;
        let stdout = child.stdout.take().ok_or_else(crashed)?;
        let mut stdout = BufReader::new(stdout);
        send_line(&mut stdin, json!(job)).await?;
        loop {
            match calls.run_during(read_message(&mut stdout)).await? {
                ChildMessage::Log(text) => self.console.add(&text),
                ChildMessage::Call { .. } if calls.count() >= MAX_PARALLEL_CALLS => {
                    return Err(crashed());
                }
                ChildMessage::Call {
                    name,
                    arguments,
                    wants_blocks,
                } => {
                    if let Some(number) = self.journal.begin_call(&name, &arguments)? {
                        calls.add(Call {
                            number,
                            name,
                            arguments,
                            wants_blocks,
                        });
                    }
                }
                ChildMessage::Idle { clock } => {
                    self.journal.clock.extend(clock);
                    if let Some((number, reply)) = self.journal.replay()? {
                        send_line(&mut stdin, format!("{number} {reply}")).await?;
                        continue;
                    }
                    calls.start(&mut self.journal)?;
                    let (number, reply) = self.next_reply(calls).await.ok_or_else(crashed)?;
                    let reply = reply.inspect_err(|_| self.journal.held = Some(number))?;
                    send_line(&mut stdin, format!("{number} {reply}")).await?;
                }
                ChildMessage::Done(json) if json.len() > MAX_RESULT_LEN => {
                    return Err(failed(format!(
                        "the skill's result is larger than {} MB",
                        MAX_RESULT_LEN >> 20
                    )));
                }
                ChildMessage::Done(json) => {
                    return reply::parse_exactly(&json)
                        .map_err(|error| failed(format!("the skill's result is {error}")));
                }
                ChildMessage::Failed { message, line } => {
                    // The call that was approved had begun before. If the skill has not got that far again, it is not made.
                    let _ = calls.start_approved(&mut self.journal);
                    let location = line
                        .map(|line| format!("line {line}: "))
                        .unwrap_or_default();
                    let message = format!("{location}{}", truncate(&message, 4_000));
                    let mut failure = failed(message).with("line", line);
                    if let Some(url) = self.connect_url.take() {
                        failure = failure.with("connect_url", url);
                        // A client must not repeat the skill by itself, since its earlier calls may have acted.
                        failure.delivery = Delivery::Sent;
                    }
                    return Err(failure);
                }
            }
        }
    }

    /// Waits for a call to end, and returns its number and the reply to the skill. A call that is held stops the skill, which
    /// cannot catch that.
    async fn next_reply(
        &mut self,
        calls: &mut Calls<'_>,
    ) -> Option<(usize, Result<String, Failure>)> {
        let started = Instant::now();
        let waited_before = self.host.time_waited();
        let Ended {
            number,
            wants_blocks,
            outcome,
        } = calls.next_to_end().await?;
        let waited = self.host.time_waited() - waited_before;
        self.journal.time_in_calls += started.elapsed().saturating_sub(waited);
        self.journal.end_call(number, &outcome);
        let failure = outcome.as_ref().err();
        self.connect_url = failure
            .and_then(|failure| failure.detail("connect_url"))
            .cloned();
        let reply = match outcome {
            Err(failure) if failure.suspension.is_some() => return Some((number, Err(failure))),
            outcome => reply::to_skill(outcome, wants_blocks).to_string(),
        };
        self.journal.keep_reply(number, &reply);
        Some((number, Ok(reply)))
    }

    /// Adds what the skill had done by then. `tool` has run it.
    pub fn conclude(self, tool: &str, mut failure: Failure) -> Failure {
        let writes = self.journal.writes(|tool| self.host.is_write(tool));
        if failure.suspension.is_some() {
            failure.delivery = Delivery::Sent;
        }
        if failure.code == FailureCode::ApprovalRequired {
            failure.message = "the skill has stopped at a call that a person must approve, and cannot go on from there. \
                Once that is approved, it can be run again from its start".into();
        }
        if !writes.is_empty() {
            failure = naming_writes(failure, writes.into());
        }
        if !self.journal.is_complete() {
            failure.suspension = None;
        }
        let state = || serde_json::to_string(&self.journal).unwrap_or_default();
        failure
            .suspending(tool, state)
            .with("console", self.console.lines)
    }
}

impl From<Diverged> for Failure {
    fn from(Diverged: Diverged) -> Self {
        failed("the skill has changed while it waited for approval, and was stopped".into())
    }
}

fn spawn() -> std::io::Result<Child> {
    let mut command = Command::new(crate::store::own_program()?);
    // The allocator would otherwise set aside a gigabyte, which counts against the limit on memory.
    command
        .arg(RUNNER_ARGUMENT)
        .env_clear()
        .env("MIMALLOC_ARENA_RESERVE", "32MiB")
        .env("TZ", "UTC0")
        .current_dir("/")
        .process_group(0);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
}

/// The failure for a child that exits early or sends a malformed message.
fn crashed() -> Failure {
    failed(format!(
        "the skill crashed: it nests too deeply, or needs more than {MEMORY_MB} MB of memory"
    ))
}

async fn send_line(stdin: &mut ChildStdin, message: impl Display) -> Result<(), Failure> {
    let line = format!("{message}\n");
    stdin
        .write_all(line.as_bytes())
        .await
        .map_err(|_| crashed())
}

async fn read_message(stdout: &mut BufReader<ChildStdout>) -> Result<ChildMessage, Failure> {
    let mut line = Vec::new();
    let mut limited = stdout.take(MAX_LINE_LEN);
    let len = limited
        .read_until(b'\n', &mut line)
        .await
        .map_err(|_| crashed())?;
    if len as u64 == MAX_LINE_LEN {
        return Err(failed(format!(
            "the skill returned or sent more than {} MB at once",
            MAX_LINE_LEN >> 20
        )));
    }
    serde_json::from_slice(&line).map_err(|_| crashed())
}
