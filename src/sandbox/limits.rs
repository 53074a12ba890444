//! Caps the memory and the processes of a confined program, all of its processes together.
//!
//! Only a control group could do that exactly, and few machines give toolgate one. So the supervisor measures them.

use std::time::Duration;

use nix::libc;
use nix::sys::resource::{Resource, setrlimit};

use super::{FAILED, REASON_PREFIX};
use crate::config::Sandbox;

const INTERVAL: Duration = Duration::from_millis(200);
/// The supervisor's own.
const SUPERVISOR_THREADS: u64 = 8;

#[derive(Default)]
struct Usage {
    threads: u64,
    memory_kb: u64,
}

pub fn enforce(settings: &Sandbox) -> std::io::Result<()> {
    let max_threads = u64::from(settings.processes);
    let max_memory_mb = u64::from(settings.memory_mb);
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    // The kernel exempts root from this one. It fails if toolgate's own limit is lower, which then applies.
    let _ = setrlimit(
        Resource::RLIMIT_NPROC,
        max_threads + SUPERVISOR_THREADS,
        max_threads + SUPERVISOR_THREADS,
    );
    std::thread::spawn(move || {
        let excess = loop {
            std::thread::sleep(INTERVAL);
            // The program could cause this, by lowering the supervisor's limit of open files.
            let Ok(usage) = measure() else {
                break "its memory cannot be measured".into();
            };
            if usage.threads > max_threads {
                break format!(
                    "it had more than {max_threads} processes and threads; see `sandbox.processes`"
                );
            }
            if usage.memory_kb > max_memory_mb << 10 {
                break format!("it used more than {max_memory_mb} MB; see `sandbox.memory_mb`");
            }
        };
        eprintln!("\n{REASON_PREFIX}{excess}");
        std::process::exit(FAILED.into());
    });
    Ok(())
}

fn measure() -> std::io::Result<Usage> {
    let mut usage = Usage::default();
    for entry in std::fs::read_dir("/proc")?.flatten() {
        let pid = entry
            .file_name()
            .to_str()
            .and_then(|name| name.parse::<u32>().ok());
        if pid.is_none_or(|pid| pid == std::process::id()) {
            continue;
        }
        let status = match std::fs::read(entry.path().join("status")) {
            // It has exited meanwhile.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
                continue;
            }
            outcome => outcome?,
        };
        for line in String::from_utf8_lossy(&status).lines() {
            let mut words = line.split_whitespace();
            let total = match words.next() {
                Some("Threads:") => &mut usage.threads,
                Some("RssAnon:" | "RssShmem:" | "VmSwap:") => &mut usage.memory_kb,
                _ => continue,
            };
            *total += words
                .next()
                .and_then(|number| number.parse().ok())
                .unwrap_or(0);
        }
    }
    Ok(usage)
}
