//! Runs a skill in a child process, which is this same program, and serves the tool calls that it makes.
//!
//! A script can exceed QuickJS's own limits or overflow the TypeScript parser's stack, so neither runs
//! in the gateway's process.

mod confine;
mod reply;
pub mod runner;
mod typescript;

use std::fmt::Display;
use std::process::Stdio;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::config::{self, Diagnostic, Slug, WorkspaceId};
use crate::http::{FairLimiter, Share};
use crate::json::{Tape, Validator, check_input_schema, truncate};
use crate::mcp::{Delivery, Failure, FailureCode, Output};
use crate::openapi::ArgumentValidator;

/// The one argument with which the program becomes a runner.
pub const RUNNER_ARGUMENT: &str = "--run-skill";
const MEMORY_MB: usize = 128;
const MAX_RESULT_LEN: usize = 1 << 20;
const MAX_CONSOLE_LEN: usize = 64 << 10;
/// The limit on one message from the child, such as a tool call with its arguments.
const MAX_LINE_LEN: u64 = 8 << 20;
const MAX_RUNNING: u64 = 32;
const MAX_PER_WORKSPACE: u64 = 8;
const MAX_QUEUE_TIME: Duration = Duration::from_secs(10);
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Skill {
    pub slug: Slug,
    pub config: config::Skill,
    argument_validator: Option<ArgumentValidator>,
}

impl Skill {
    pub fn new(slug: Slug, config: config::Skill) -> Self {
        let argument_validator = config
            .input_schema
            .as_ref()
            .map(|schema| ArgumentValidator::new(schema.to_string().into(), Vec::new()));
        Self {
            slug,
            config,
            argument_validator,
        }
    }
}

/// The first line that the child is sent.
#[derive(Serialize, Deserialize)]
struct Job {
    source: String,
    /// JSON. With none, the module is only loaded.
    input: Option<String>,
}

/// A line from the child. JSON inside one is text, so that it is parsed once, by whoever needs it.
#[derive(Serialize, Deserialize)]
enum ChildMessage {
    Log(String),
    /// The response is a line with `{"value": ...}` or `{"error": ...}`.
    Call {
        name: String,
        arguments: String,
        wants_blocks: bool,
    },
    Done(String),
    Failed {
        message: String,
        line: Option<u32>,
    },
}

#[derive(Default)]
struct Console {
    lines: Vec<String>,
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

pub struct Sandbox {
    running: FairLimiter,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self {
            running: FairLimiter::new(MAX_RUNNING, Share::Fixed(MAX_PER_WORKSPACE)),
        }
    }
}

impl Sandbox {
    /// `call` runs one of the agent's tools, and returns its MCP result.
    pub async fn run<F>(
        &self,
        workspace: WorkspaceId,
        skill: &Skill,
        mut input: Value,
        call: impl Fn(String, Value) -> F,
    ) -> Result<Value, Failure>
    where
        F: Future<Output = Result<Output, Failure>>,
    {
        if let Some(validator) = &skill.argument_validator {
            let coerced = validator
                .check(Tape::from_value(&input).root())
                .map_err(|errors| Failure::invalid_arguments(format!("in `input`: {errors}")))?;
            if let Some(coerced) = coerced {
                input = coerced;
            }
        }
        reply::keep_digits(&mut input);

        let permit = tokio::time::timeout(MAX_QUEUE_TIME, self.running.acquire(workspace)).await;
        let _permit = permit.map_err(|_| {
            Failure::new(
                FailureCode::RateLimited,
                "too many skills are running; try again",
            )
        })?;
        let job = Job {
            source: skill.config.source.clone(),
            input: Some(input.to_string()),
        };
        let timeout = Duration::from_secs(skill.config.timeout_seconds.into());
        let mut console = Console::default();
        match supervise(&job, timeout, &mut console, call).await {
            Ok(result) => Ok(Value::from_iter([
                ("result", result),
                ("console", console.lines.into()),
            ])),
            Err(failure) => Err(failure.with("console", console.lines)),
        }
    }

    /// Compiles and loads the skill without running it. `path` is its path in the config.
    pub async fn check(
        &self,
        workspace: WorkspaceId,
        skill: &config::Skill,
        path: &str,
    ) -> Vec<Diagnostic> {
        let mut diagnostics = Vec::new();
        if let Some(schema) = &skill.input_schema
            && let Err(message) = check_input_schema(schema).and_then(|()| Validator::new(schema))
        {
            diagnostics.push(Diagnostic::new(format!("{path}.input_schema"), message));
        }
        let job = Job {
            source: skill.source.clone(),
            input: None,
        };
        let _permit = self.running.acquire(workspace).await;
        let mut console = Console::default();
        let never_respond = |_, _| std::future::pending();
        if let Err(failure) = supervise(&job, CHECK_TIMEOUT, &mut console, never_respond).await {
            diagnostics.push(Diagnostic::new(format!("{path}.source"), failure.message));
        }
        diagnostics
    }
}

async fn supervise<F>(
    job: &Job,
    timeout: Duration,
    console: &mut Console,
    call: impl Fn(String, Value) -> F,
) -> Result<Value, Failure>
where
    F: Future<Output = Result<Output, Failure>>,
{
    let mut child = spawn().map_err(|error| {
        tracing::error!(%error, "cannot start a skill's process");
        Failure::new(
            FailureCode::Unavailable,
            "the skill's process could not be started",
        )
    })?;
    match tokio::time::timeout(timeout, run_ipc(&mut child, job, console, call)).await {
        Ok(outcome) => outcome,
        Err(_) => Err(Failure::new(
            FailureCode::Timeout,
            format!(
                "the skill did not finish within {} s, and was stopped",
                timeout.as_secs()
            ),
        )),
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

fn failed(message: String) -> Failure {
    Failure::new(FailureCode::SkillError, message)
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

/// Sends the job to the child, and handles its messages until it finishes.
async fn run_ipc<F>(
    child: &mut Child,
    job: &Job,
    console: &mut Console,
    call: impl Fn(String, Value) -> F,
) -> Result<Value, Failure>
where
    F: Future<Output = Result<Output, Failure>>,
{
    let mut stdin = child.stdin.take().ok_or_else(crashed)?;
    let stdout = child.stdout.take().ok_or_else(crashed)?;
    let mut stdout = BufReader::new(stdout);
    let parse = |json: &str| {
        Tape::parse(json.as_bytes(), &mut Vec::new()).map(|tape| tape.root().to_value())
    };
    send_line(&mut stdin, json!(job)).await?;
    let mut connect_url = None;
    loop {
        match read_message(&mut stdout).await? {
            ChildMessage::Log(text) => console.add(&text),
            ChildMessage::Call {
                name,
                arguments,
                wants_blocks,
            } => {
                let outcome = match parse(&arguments) {
                    Ok(arguments) => call(name, arguments).await,
                    Err(error) => Err(Failure::invalid_arguments(format!(
                        "the arguments are {error}"
                    ))),
                };
                let failure = outcome.as_ref().err();
                connect_url = failure
                    .and_then(|failure| failure.detail("connect_url"))
                    .cloned();
                send_line(&mut stdin, reply::to_skill(outcome, wants_blocks)).await?;
            }
            ChildMessage::Done(json) if json.len() > MAX_RESULT_LEN => {
                return Err(failed(format!(
                    "the skill's result is larger than {} MB",
                    MAX_RESULT_LEN >> 20
                )));
            }
            ChildMessage::Done(json) => {
                return parse(&json)
                    .map_err(|error| failed(format!("the skill's result is {error}")));
            }
            ChildMessage::Failed { message, line } => {
                let location = line
                    .map(|line| format!("line {line}: "))
                    .unwrap_or_default();
                let message = format!("{location}{}", truncate(&message, 4_000));
                let mut failure = failed(message).with("line", line);
                if let Some(url) = connect_url {
                    failure = failure.with("connect_url", url);
                    // A client must not repeat the skill by itself, since its earlier calls may have acted.
                    failure.delivery = Delivery::Sent;
                }
                return Err(failure);
            }
        }
    }
}
