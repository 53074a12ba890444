//! Runs a skill in a child process, which is this same program, and serves the tool calls that it makes.
//!
//! A script can exceed QuickJS's own limits or overflow the TypeScript parser's stack, so neither runs
//! in the gateway's process.

mod calls;
mod confine;
mod journal;
mod reply;
mod run;
pub mod runner;
mod typescript;

use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use journal::{ClockReading, Journal};
use run::Run;

use crate::config::{self, Diagnostic, Slug, WorkspaceId};
use crate::http::{FairLimiter, Share};
use crate::json::{Tape, Validator, check_input_schema};
use crate::mcp::{Failure, FailureCode, Output};
use crate::openapi::ArgumentValidator;

/// The one argument with which the program becomes a runner.
pub const RUNNER_ARGUMENT: &str = "--run-skill";
pub const RUN_SKILL_TOOL: &str = "agnt_typescript_run_skill";
pub const RUN_SCRIPT_TOOL: &str = "agnt_typescript_run";
/// How many of one run's calls are made side by side.
const MAX_PARALLEL_CALLS: usize = 8;
const MEMORY_MB: usize = 128;
const MAX_RESULT_LEN: usize = 1 << 20;
const MAX_CONSOLE_LEN: usize = 64 << 10;
/// The limit on one message from the child, such as a tool call with its arguments.
const MAX_LINE_LEN: u64 = 8 << 20;
const MAX_RUNNING: u64 = 32;
const MAX_PER_WORKSPACE: u64 = 8;
const MAX_QUEUE_TIME: Duration = Duration::from_secs(10);
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(50);
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Skill {
    pub slug: Slug,
    pub config: config::Skill,
    argument_validator: Option<ArgumentValidator>,
}

/// What is run.
pub enum Program<'a> {
    Skill {
        skill: &'a Skill,
        input: Value,
    },
    /// A model's own code: a module as a skill is, or the body of its function.
    Script(&'a str),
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

    /// As the JSON that the skill is given.
    fn checked_input(&self, mut input: Value) -> Result<String, Failure> {
        if let Some(validator) = &self.argument_validator {
            let coerced = validator
                .check(Tape::from_value(&input).root())
                .map_err(|errors| Failure::invalid_arguments(format!("in `input`: {errors}")))?;
            input = coerced.unwrap_or(input);
        }
        reply::keep_digits(&mut input);
        Ok(input.to_string())
    }
}

/// What a skill reaches of its agent.
pub trait SkillHost: Sync {
    /// Runs one of the agent's tools.
    fn call(&self, name: String, arguments: Value) -> BoxFuture<'_, Result<Output, Failure>>;

    fn is_write(&self, tool: &str) -> bool;

    /// Whether a call of that tool can wait for approval.
    fn may_be_held(&self, tool: &str) -> bool;

    /// For a person. It does not count against the skill's time limit.
    fn time_waited(&self) -> Duration;
}

/// For a skill that is only loaded.
struct NoHost;

impl SkillHost for NoHost {
    fn call(&self, _: String, _: Value) -> BoxFuture<'_, Result<Output, Failure>> {
        Box::pin(std::future::pending())
    }

    fn is_write(&self, _: &str) -> bool {
        false
    }

    fn may_be_held(&self, _: &str) -> bool {
        false
    }

    fn time_waited(&self) -> Duration {
        Duration::ZERO
    }
}

/// The first line that the child is sent.
#[derive(Serialize, Deserialize)]
struct Job {
    source: String,
    is_script: bool,
    /// JSON. With none, the module is only loaded.
    input: Option<String>,
    seed: [u32; 4],
    /// The clock gives these first.
    clock: Vec<ClockReading>,
}

/// A line from the child. JSON inside one is text, so that it is parsed once, by whoever needs it.
#[derive(Serialize, Deserialize)]
enum ChildMessage {
    Log(String),
    /// Calls are numbered from zero, in the order in which they are sent.
    Call {
        name: String,
        arguments: String,
        wants_blocks: bool,
    },
    /// The child can do nothing until a call ends. It is sent one line: that call's number, a space, and `{"value": ...}` or
    /// `{"error": ...}`.
    Idle {
        /// Those since it was last idle that were not replayed.
        clock: Vec<ClockReading>,
    },
    Done(String),
    Failed {
        message: String,
        line: Option<u32>,
    },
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
    /// With `journal`, the state in which it was suspended, it goes on from there.
    pub async fn run(
        &self,
        workspace: WorkspaceId,
        program: Program<'_>,
        host: &dyn SkillHost,
        journal: Option<&str>,
    ) -> Result<Value, Failure> {
        let journal = journal.map(serde_json::from_str).transpose();
        let journal = journal.map_err(|_| failed("the skill cannot be resumed".into()))?;
        let tool = match program {
            Program::Skill { .. } => RUN_SKILL_TOOL,
            Program::Script(_) => RUN_SCRIPT_TOOL,
        };
        let mut run = Run::new(host, journal.unwrap_or_else(Journal::new));
        match self.run_in_turn(workspace, program, &mut run).await {
            Ok(result) => Ok(Value::from_iter([
                ("result", result),
                ("console", run.console.lines.into()),
            ])),
            Err(failure) => Err(run.conclude(tool, failure)),
        }
    }

    async fn run_in_turn(
        &self,
        workspace: WorkspaceId,
        program: Program<'_>,
        run: &mut Run<'_>,
    ) -> Result<Value, Failure> {
        let (job, timeout) = match program {
            Program::Skill { skill, input } => {
                let job = Job {
                    input: Some(skill.checked_input(input)?),
                    ..run.job(&skill.config.source)
                };
                (
                    job,
                    Duration::from_secs(skill.config.timeout_seconds.into()),
                )
            }
            Program::Script(code) => (
                Job {
                    is_script: true,
                    input: Some("{}".into()),
                    ..run.job(code)
                },
                SCRIPT_TIMEOUT,
            ),
        };
        let permit = tokio::time::timeout(MAX_QUEUE_TIME, self.running.acquire(workspace)).await;
        let _permit = permit.map_err(|_| {
            Failure::new(
                FailureCode::RateLimited,
                "too many skills are running; try again",
            )
        })?;
        run.supervise(&job, timeout).await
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
        let _permit = self.running.acquire(workspace).await;
        let mut run = Run::new(&NoHost, Journal::new());
        let job = run.job(&skill.source);
        if let Err(failure) = run.supervise(&job, CHECK_TIMEOUT).await {
            diagnostics.push(Diagnostic::new(format!("{path}.source"), failure.message));
        }
        diagnostics
    }
}

/// For the failure of a skill that has made `writes`.
pub fn naming_writes(mut failure: Failure, writes: Value) -> Failure {
    const NOTE: &str =
        ". It had made the calls in `writes`, and would make them again in a new run";
    // The failure of a skill that it has called may say so already.
    if !failure.message.ends_with(NOTE) {
        failure.message.push_str(NOTE);
    }
    failure.with("writes", writes)
}

fn failed(message: String) -> Failure {
    Failure::new(FailureCode::SkillError, message)
}
