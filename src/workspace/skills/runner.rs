//! The child process: confines itself, reads one job, and runs it in QuickJS. The engine is given no way to do I/O.

use std::cell::Cell;
use std::io::{self, Write};
use std::process::ExitCode;

use rquickjs::convert::Coerced;
use rquickjs::{Context, Ctx, Error, Function, Module, Promise, Runtime};

use super::typescript::{self, Compiled};
use super::{Job, MAX_CONSOLE_LEN, MEMORY_MB, Report, confine};
use crate::json::{self, truncate};

const STACK_LEN: usize = 4 << 20;

pub fn main() -> ExitCode {
    let failed = |message| Report::Failed {
        message,
        line: None,
    };
    let ending = confine::confine()
        .and_then(|()| Ok(serde_json::from_str::<Job>(&receive()?)?))
        .map_err(|error| failed(format!("the sandbox cannot be set up: {error}")))
        .and_then(|job| {
            run(&typescript::compile(&job.source)?, job.input)
                .map_err(|error| failed(error.to_string()))
        });
    send(&ending.unwrap_or_else(|refusal| refusal));
    ExitCode::SUCCESS
}

fn send(report: &Report) {
    let mut line = Vec::new();
    json::write(&mut line, report);
    line.push(b'\n');
    if io::stdout().write_all(&line).is_err() {
        std::process::exit(1);
    }
}

fn receive() -> io::Result<String> {
    io::stdin()
        .lines()
        .next()
        .unwrap_or_else(|| std::process::exit(1))
}

fn run(skill: &Compiled, input: Option<String>) -> rquickjs::Result<Report> {
    let runtime = Runtime::new()?;
    runtime.set_memory_limit(MEMORY_MB << 20);
    runtime.set_max_stack_size(STACK_LEN);
    let context = Context::full(&runtime)?;
    let report = context.with(|context| {
        evaluate(&context, skill, input)
            .map(Report::Done)
            .unwrap_or_else(|error| {
                let thrown = context.catch();
                let text = |value: rquickjs::Value<'_>| {
                    value.get::<Coerced<String>>().map(|text| text.0).ok()
                };
                let stack = thrown
                    .as_object()
                    .and_then(|thrown| thrown.get::<_, String>("stack").ok());
                let shown = if thrown.is_object() && !thrown.is_error() {
                    context
                        .json_stringify(thrown)
                        .ok()
                        .flatten()
                        .and_then(|json| json.to_string().ok())
                } else {
                    Some(thrown)
                        .filter(|thrown| !thrown.is_null())
                        .and_then(text)
                };
                let message = match (error, shown) {
                    (Error::WouldBlock, _) => {
                        "the skill waits for a promise that nothing will ever settle".into()
                    }
                    (Error::Exception, Some(shown)) if !shown.ends_with("out of memory") => {
                        truncate(&shown, 4_000).into_owned()
                    }
                    (Error::Exception | Error::Allocation, _) => {
                        format!("the skill ran out of memory: it may use {MEMORY_MB} MB")
                    }
                    (other, _) => other.to_string(),
                };
                Report::Failed {
                    message,
                    line: stack.and_then(|stack| skill.line_of(&stack)),
                }
            })
    });
    // The process is about to end, which frees all of it sooner.
    std::mem::forget((context, runtime));
    Ok(report)
}

fn evaluate(
    context: &Ctx<'_>,
    skill: &Compiled,
    input: Option<String>,
) -> rquickjs::Result<String> {
    let logged = Cell::new(0);
    let log = Function::new(context.clone(), move |text: String| {
        if logged.replace(logged.get() + text.len() + 4) < MAX_CONSOLE_LEN {
            send(&Report::Log(
                truncate(&text, MAX_CONSOLE_LEN + 4).into_owned(),
            ));
        }
    })?;
    let ask = Function::new(
        context.clone(),
        |name: String, arguments: String, wants_blocks: bool| {
            send(&Report::Call {
                name,
                arguments,
                wants_blocks,
            });
            receive().unwrap_or_default()
        },
    )?;
    let load = |name: &str, code: &str| {
        let (module, loading) = Module::declare(context.clone(), name, code)?.eval()?;
        loading
            .finish::<()>()
            .and_then(|()| module.get::<_, rquickjs::Value<'_>>("default"))
    };
    let run: Function<'_> = load("prelude.js", include_str!("prelude.js"))?
        .get::<Function<'_>>()?
        .call((log, ask))?;
    run.call::<_, Promise<'_>>((load(typescript::FILE, &skill.code)?, input))?
        .finish()
}
