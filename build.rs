//! Links optimised builds with the linker script `hot-functions.ld`, which `docs/architecture.md` explains.

use std::env;
use std::fs;
use std::process::Command;

const SCRIPT: &str = "hot-functions.ld";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={SCRIPT}");
    // Cargo corrects a path into OUT_DIR when the target folder moves, and no other path.
    let copy = format!("{}/{SCRIPT}", env::var("OUT_DIR")?);
    fs::copy(SCRIPT, &copy)?;
    let argument = format!("-T{copy}");
    if env::var("PROFILE")? == "release" && can_link_with(&argument)? {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    Ok(())
}

/// Links an empty program. LLD and GNU ld read such a script, but mold, gold and Apple's linker do not.
fn can_link_with(argument: &str) -> Result<bool, Box<dyn std::error::Error>> {
    let folder = env::var("OUT_DIR")?;
    let source = format!("{folder}/empty.rs");
    fs::write(&source, "fn main() {}")?;
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args([&source, "--out-dir", &folder]);
    rustc.args(["--target", &env::var("TARGET")?]);
    rustc.args(env::var("CARGO_ENCODED_RUSTFLAGS")?.split_terminator('\x1f'));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc.arg(format!("-Clink-arg={argument}"));
    Ok(rustc.status()?.success())
}
