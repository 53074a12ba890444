//! Runs a skill in a child process, which is this same program, and answers the tool calls that it makes.
//!
//! QuickJS's own limits do not hold against every script, and nor does the TypeScript parser's stack, so neither runs here.

mod confine;
mod reply;
pub mod runner;
mod typescript;

use std::process::Stdio;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use crate::config::{self, Diagnostic, Slug, WorkspaceId};
use crate::http::{FairLimiter, Share};
use crate::json::{Tape, Validator, truncate};
use crate::mcp::{Failure, FailureCode, Output};
use crate::openapi::ArgumentValidator;

/// The one argument with which the program becomes a runner.
pub const RUNNER_ARGUMENT: &str = "--run-skill";
const MEMORY_MB: usize = 128;
const MAX_RESULT_LEN: usize = 1 << 20;
const MAX_CONSOLE_LEN: usize = 64 << 10;
/// Of one message from the child, such as a tool call with its arguments.
const MAX_LINE_LEN: u64 = 8 << 20;
const MAX_RUNNING: u64 = 32;
const MAX_PER_WORKSPACE: u64 = 8;
const MAX_QUEUE_TIME: Duration = Duration::from_secs(10);
const CHECK_TIME: Duration = Duration::from_secs(10);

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
enum Report {
    Log(String),
    /// Answered with a line that holds `{"value": ...}` or `{"error": ...}`.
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
            self.lines.extend(
                (self.len >= MAX_CONSOLE_LEN)
                    .then(|| format!("[the output was cut at {} KB]", MAX_CONSOLE_LEN >> 10)),
            );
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
    /// `call` runs one of the agent's tools, and gives its MCP result.
    pub async fn run<F>(
        &self,
        workspace: WorkspaceId,
        skill: &Skill,
        input: Value,
        call: impl Fn(String, Value) -> F,
    ) -> Result<Value, Failure>
    where
        F: Future<Output = Result<Output, Failure>>,
    {
        let coerced = skill
            .argument_validator
            .as_ref()
            .map(|argument_validator| argument_validator.check(Tape::from_value(&input).root()))
            .transpose();
        let mut input = coerced
            .map_err(|faults| Failure::invalid_arguments(format!("in `input`: {faults}")))?
            .flatten()
            .unwrap_or(input);
        reply::keep_digits(&mut input);

        let permit = tokio::time::timeout(MAX_QUEUE_TIME, self.running.acquire(workspace)).await;
        let _permit = permit.map_err(|_| {
            Failure::new(
                FailureCode::RateLimited,
                "too many skills are running; try again",
            )
        })?;
        let (job, mut console) = (
            Job {
                source: skill.config.source.clone(),
                input: Some(input.to_string()),
            },
            Console::default(),
        );
        match supervise(
            &job,
            Duration::from_secs(skill.config.timeout_seconds.into()),
            &mut console,
            call,
        )
        .await
        {
            Ok(result) => Ok(Value::from_iter([
                ("result", result),
                ("console", console.lines.into()),
            ])),
            Err(failure) => Err(failure.with("console", console.lines)),
        }
    }
}

/// Compiles and loads it, and calls nothing. `path` is its place in the config.
pub async fn check(skill: &config::Skill, path: &str) -> Vec<Diagnostic> {
    let schema = skill
        .input_schema
        .as_ref()
        .and_then(|schema| Validator::new(schema).err());
    let (job, mut console) = (
        Job {
            source: skill.source.clone(),
            input: None,
        },
        Console::default(),
    );
    let loaded = supervise(&job, CHECK_TIME, &mut console, |_, _| {
        std::future::pending()
    })
    .await;
    let problems = [
        ("input_schema", schema),
        ("source", loaded.err().map(|failure| failure.message)),
    ];
    problems
        .into_iter()
        .filter_map(|(key, message)| Some(Diagnostic::new(format!("{path}.{key}"), message?)))
        .collect()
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
        Ok(Some(outcome)) => outcome,
        Ok(None) => Err(failed(format!(
            "the skill crashed: it nests too deeply, or needs more than {MEMORY_MB} MB of memory"
        ))),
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
    // This name holds even after an upgrade has replaced the file.
    let program = if cfg!(target_os = "linux") {
        "/proc/self/exe".into()
    } else {
        std::env::current_exe()?
    };
    let mut command = Command::new(program);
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

/// `None` if the child dies or stops making sense.
async fn run_ipc<F>(
    child: &mut Child,
    job: &Job,
    console: &mut Console,
    call: impl Fn(String, Value) -> F,
) -> Option<Result<Value, Failure>>
where
    F: Future<Output = Result<Output, Failure>>,
{
    let (mut input, mut output) = (child.stdin.take()?, BufReader::new(child.stdout.take()?));
    let parse = |json: &str| {
        Tape::parse(json.as_bytes(), &mut Vec::new()).map(|tape| tape.root().to_value())
    };
    input
        .write_all(format!("{}\n", json!(job)).as_bytes())
        .await
        .ok()?;
    loop {
        let mut line = Vec::new();
        if (&mut output)
            .take(MAX_LINE_LEN)
            .read_until(b'\n', &mut line)
            .await
            .ok()? as u64
            == MAX_LINE_LEN
        {
            return Some(Err(failed(format!(
                "the skill returned or sent more than {} MB at once",
                MAX_LINE_LEN >> 20
            ))));
        }
        match serde_json::from_slice(&line).ok()? {
            Report::Log(text) => console.add(&text),
            Report::Call {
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
                input
                    .write_all(format!("{}\n", reply::to_skill(outcome, wants_blocks)).as_bytes())
                    .await
                    .ok()?;
            }
            Report::Done(json) if json.len() > MAX_RESULT_LEN => {
                return Some(Err(failed(format!(
                    "the skill's result is larger than {} MB",
                    MAX_RESULT_LEN >> 20
                ))));
            }
            Report::Done(json) => {
                return Some(
                    parse(&json).map_err(|error| failed(format!("the skill's result is {error}"))),
                );
            }
            Report::Failed { message, line } => {
                let place = line
                    .map(|line| format!("line {line}: "))
                    .unwrap_or_default();
                return Some(Err(
                    failed(format!("{place}{}", truncate(&message, 4_000))).with("line", line)
                ));
            }
        }
    }
}
