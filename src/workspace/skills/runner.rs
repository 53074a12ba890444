//! The child process: confines itself, reads one job, and runs it in QuickJS. The engine is given no way to do I/O.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::io::{self, Write};
use std::process::ExitCode;
use std::rc::Rc;
use std::time::SystemTime;

use foldhash::quality::FixedState;
use rquickjs::convert::Coerced;
use rquickjs::runtime::RejectionTracker;
use rquickjs::{Context, Ctx, Error, Function, Module, Object, Promise, Runtime};

use super::journal::ClockReading;
use super::typescript::{self, Compiled};
use super::{ChildMessage, Job, MAX_CONSOLE_LEN, MAX_PARALLEL_CALLS, MEMORY_MB, confine};
use crate::json::{self, truncate};

const STACK_LEN: usize = 4 << 20;

/// Gives a resumed skill the readings of its earlier run, and notes new ones.
struct Clock {
    recorded: VecDeque<ClockReading>,
    new: Vec<ClockReading>,
}

impl Clock {
    fn read(&mut self) -> i64 {
        if let Some((time, count)) = self.recorded.pop_front() {
            if count > 1 {
                self.recorded.push_front((time, count - 1));
            }
            return time;
        }
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_millis() as i64;
        match self.new.last_mut() {
            Some((time, count)) if *time == now => *count += 1,
            _ => self.new.push((now, 1)),
        }
        now
    }
}

pub fn main() -> ExitCode {
    match run_job() {
        Ok(result) => send(&ChildMessage::Done(result)),
        Err(failure) => send(&failure),
    }
    ExitCode::SUCCESS
}

/// Returns the skill's result as JSON. The error is the message that reports the failure.
fn run_job() -> Result<String, ChildMessage> {
    let job = confine_and_read_job()
        .map_err(|error| failure(format!("the sandbox cannot be set up: {error}")))?;
    let skill = if job.is_script {
        typescript::compile_script(&job.source)?
    } else {
        typescript::compile(&job.source)?
    };
    run(&skill, job)
}

fn confine_and_read_job() -> io::Result<Job> {
    confine::confine()?;
    let line = receive()?;
    Ok(serde_json::from_str(&line)?)
}

fn failure(message: String) -> ChildMessage {
    ChildMessage::Failed {
        message,
        line: None,
    }
}

fn send(message: &ChildMessage) {
    let mut line = Vec::new();
    json::write(&mut line, message);
    line.push(b'\n');
    if io::stdout().write_all(&line).is_err() {
        std::process::exit(1);
    }
}

/// Reads one line from the parent. Exits if the parent has closed the pipe.
fn receive() -> io::Result<String> {
    match io::stdin().lines().next() {
        Some(line) => line,
        None => std::process::exit(1),
    }
}

fn run(skill: &Compiled, job: Job) -> Result<String, ChildMessage> {
    let engine_failure = |error: Error| failure(error.to_string());
    let runtime = Runtime::new().map_err(engine_failure)?;
    runtime.set_memory_limit(MEMORY_MB << 20);
    runtime.set_max_stack_size(STACK_LEN);
    let context = Context::full(&runtime).map_err(engine_failure)?;
    let unhandled = Rc::default();
    if job.is_script {
        runtime.set_host_promise_rejection_tracker(Some(track_rejections(Rc::clone(&unhandled))));
    }
    let outcome = context.with(|context| {
        evaluate(&context, skill, job).map_err(|error| describe_failure(&context, skill, error))
    });
    // The process is about to exit, which frees the memory faster than the destructors would.
    std::mem::forget(context);
    std::mem::forget(runtime);
    let result = outcome?;
    // Otherwise `items.forEach(async ...)` would hide the writes that have failed.
    match unhandled.take().into_values().min() {
        Some((_, reason)) => Err(failure(format!(
            "a promise that was not awaited has failed: {reason}"
        ))),
        None => Ok(result),
    }
}

/// The order and the reason of each rejection that has no handler, by the identity of its promise.
type Unhandled = Rc<RefCell<HashMap<u64, (usize, String)>>>;

fn track_rejections(unhandled: Unhandled) -> RejectionTracker {
    Box::new(move |context, promise, reason, is_handled| {
        let identity = FixedState::default().hash_one(&promise);
        if is_handled {
            unhandled.borrow_mut().remove(&identity);
            return;
        }
        let reason = thrown_text(&context, reason).unwrap_or_default();
        let mut unhandled = unhandled.borrow_mut();
        let order = unhandled.len();
        unhandled.insert(identity, (order, truncate(&reason, 1_000).into_owned()));
    })
}

fn describe_failure(context: &Ctx<'_>, skill: &Compiled, error: Error) -> ChildMessage {
    let thrown = context.catch();
    let stack = thrown
        .as_object()
        .and_then(|thrown| thrown.get::<_, String>("stack").ok());
    let message = match (error, thrown_text(context, thrown)) {
        (Error::WouldBlock, _) => {
            "the skill waits for a promise that nothing will ever settle".into()
        }
        (Error::Exception, Some(text)) if !text.ends_with("out of memory") => {
            truncate(&text, 4_000).into_owned()
        }
        (Error::Exception | Error::Allocation, _) => {
            format!("the skill ran out of memory: it may use {MEMORY_MB} MB")
        }
        (other, _) => other.to_string(),
    };
    ChildMessage::Failed {
        message,
        line: stack.and_then(|stack| skill.line_of(&stack)),
    }
}

/// Formats a thrown value: a plain object as JSON, and anything else as JavaScript would.
fn thrown_text<'js>(context: &Ctx<'js>, thrown: rquickjs::Value<'js>) -> Option<String> {
    if thrown.is_null() {
        return None;
    }
    if thrown.is_object() && !thrown.is_error() {
        let json = context.json_stringify(thrown).ok().flatten()?;
        return json.to_string().ok();
    }
    let Coerced(text) = thrown.get::<Coerced<String>>().ok()?;
    Some(text)
}

fn evaluate(context: &Ctx<'_>, skill: &Compiled, job: Job) -> rquickjs::Result<String> {
    let logged_len = Cell::new(0);
    let log = Function::new(context.clone(), move |text: String| {
        // The parent counts in the same way: each line costs 4 bytes more than its text.
        let len_before = logged_len.get();
        logged_len.set(len_before + text.len() + 4);
        if len_before < MAX_CONSOLE_LEN {
            let line = truncate(&text, MAX_CONSOLE_LEN + 4).into_owned();
            send(&ChildMessage::Log(line));
        }
    })?;
    let clock = Rc::new(RefCell::new(Clock {
        recorded: job.clock.into(),
        new: Vec::new(),
    }));
    let read_clock = Rc::clone(&clock);
    let now = Function::new(context.clone(), move || {
        read_clock.borrow_mut().read() as f64
    })?;
    let open_calls = Rc::new(Cell::new(0));
    let count_call = Rc::clone(&open_calls);
    let send_call = Function::new(
        context.clone(),
        move |name: String, arguments: String, wants_blocks: bool| {
            count_call.set(count_call.get() + 1);
            send(&ChildMessage::Call {
                name,
                arguments,
                wants_blocks,
            });
        },
    )?;
    let prepare: Function<'_> =
        load_default_export(context, "prelude.js", include_str!("prelude.js"))?.get()?;
    let prepared: Object<'_> =
        prepare.call((log, send_call, now, job.seed.to_vec(), MAX_PARALLEL_CALLS))?;
    let run_skill: Function<'_> = prepared.get("run")?;
    let deliver: Function<'_> = prepared.get("deliver")?;
    let skill_function = load_default_export(context, typescript::FILE, &skill.code)?;
    let result: Promise<'_> = run_skill.call((skill_function, job.input))?;
    loop {
        let outcome = result.finish();
        // A call that was not awaited is still made, and so are those that follow from it.
        if outcome.is_ok() {
            run_pending_jobs(context)?;
        }
        if open_calls.get() == 0 || !matches!(outcome, Ok(_) | Err(Error::WouldBlock)) {
            return outcome;
        }
        let clock = std::mem::take(&mut clock.borrow_mut().new);
        send(&ChildMessage::Idle { clock });
        open_calls.set(open_calls.get() - 1);
        deliver.call::<_, ()>((receive()?,))?;
    }
}

fn run_pending_jobs(context: &Ctx<'_>) -> rquickjs::Result<()> {
    let (unsettled, ..) = context.promise()?;
    match unsettled.finish() {
        Err(Error::WouldBlock) => Ok(()),
        outcome => outcome,
    }
}

fn load_default_export<'js>(
    context: &Ctx<'js>,
    name: &str,
    code: &str,
) -> rquickjs::Result<rquickjs::Value<'js>> {
    let (module, evaluation) = Module::declare(context.clone(), name, code)?.eval()?;
    evaluation.finish::<()>()?;
    module.get("default")
}
