//! What it costs to turn a spec into tools, compared with parsing it: `cargo bench --bench spec [-- PATH]`.
//!
//! It also checks how the cost scales, by repeating each of the spec's paths ten times. Without `PATH`, it generates a spec.

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};
use serde_json::{Map, Value};
use toolgate::harness::bench::{compile_spec, parse_spec, spec};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const ROUNDS: usize = 7;

/// The median seconds of each piece of work. The pieces are interleaved, so that noise affects them alike.
fn medians<const N: usize>(work: [&dyn Fn(); N]) -> [f64; N] {
    let mut times = [[0.0; ROUNDS]; N];
    for round in 0..ROUNDS {
        for (work, times) in work.iter().zip(&mut times) {
            let started = Instant::now();
            work();
            times[round] = started.elapsed().as_secs_f64();
        }
    }
    times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    })
}

/// The result is always JSON, so that every size is read by the same parser.
fn with_paths_repeated(text: &str, times: usize) -> String {
    let mut document = parse_spec(text);
    let paths = document["paths"].as_object().cloned().unwrap_or_default();
    let mut copies = Map::new();
    for copy in 0..times {
        for (path, item) in &paths {
            copies.insert(format!("/{copy}{path}"), item.clone());
        }
    }
    document["paths"] = Value::Object(copies);
    document.to_string()
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with('-'));
    let text = match path {
        Some(path) => std::fs::read_to_string(path)?,
        None => spec(500),
    };
    let tools = compile_spec(&text, true);
    println!(
        "{tools} tools from {} KB; peak memory {} MB",
        text.len() >> 10,
        getrusage(UsageWho::RUSAGE_SELF)?.max_rss() >> 10
    );

    let compile = |text: &str, validators| assert!(black_box(compile_spec(text, validators)) > 0);
    let [parse, listed, callable] = medians([
        &|| drop(black_box(parse_spec(&text))),
        &|| compile(&text, false),
        &|| compile(&text, true),
    ]);
    println!("parsing: {:.0} ms", parse * 1e3);
    println!(
        "parsing and compiling: {:.0} ms, {:.2}x",
        listed * 1e3,
        listed / parse
    );
    println!(
        "with every tool's validator too: {:.0} ms, {:.2}x",
        callable * 1e3,
        callable / parse
    );

    let once = with_paths_repeated(&text, 1);
    let tenfold = with_paths_repeated(&text, 10);
    let [small, large] = medians([&|| compile(&once, false), &|| compile(&tenfold, false)]);
    println!(
        "as JSON, ten times the operations: {:.0} ms beside {:.0} ms, {:.2}x",
        large * 1e3,
        small * 1e3,
        large / small
    );
    Ok(())
}
