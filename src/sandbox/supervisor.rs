//! The process between toolgate and a program. Its standard input is the control socket, and its outputs are the program's.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::Context;
use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{WaitStatus, wait};
use nix::unistd::{Pid, dup2_stdout, setsid};

use super::{CONFINED_HOME, FAILED, PLAN_VARIABLE, Plan, REASON_PREFIX, descriptors};

/// How long a program gets after its input has closed, and again after SIGTERM.
const GRACE: Duration = Duration::from_secs(1);

pub fn main() -> ExitCode {
    match run() {
        Ok(status) => status.into(),
        Err(error) => {
            eprintln!("{REASON_PREFIX}{error:#}");
            FAILED.into()
        }
    }
}

fn run() -> anyhow::Result<u8> {
    let plan: Plan = serde_json::from_str(&std::env::var(PLAN_VARIABLE)?)?;
    // It has no terminal then, and gets no signal that is meant for toolgate's process group.
    setsid()?;
    let mut control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (_, stdin) = descriptors::receive(&control)?;
    let mut home = plan.home.as_path();
    if plan.confinement.is_some() {
        let context =
            "it cannot be confined, so it is not started unless the operator sets `sandbox: false`";
        if let Some(first_process) = confine(&plan, &control).context(context)? {
            drop(stdin);
            dup2_stdout(io::stderr())?;
            return Ok(wait_for(first_process)?);
        }
        home = CONFINED_HOME.as_ref();
    }
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_child_subreaper(true)?;
    let folder = plan.cwd.as_deref().unwrap_or(home);
    anyhow::ensure!(
        folder.is_dir(),
        "its `cwd` {} is no folder that it can see",
        folder.display()
    );
    let child = Command::new(&plan.program)
        .args(&plan.args)
        .env_clear()
        .envs(&plan.env)
        .current_dir(folder)
        .stdin(stdin)
        .process_group(0)
        .spawn();
    let child = child.with_context(|| format!("cannot run {}", plan.program.display()))?;
    // So toolgate notices when the program closes its output.
    dup2_stdout(io::stderr())?;
    let program = Pid::from_raw(child.id().cast_signed());
    std::thread::spawn(move || {
        // toolgate sends nothing more, so this returns when it has closed the socket, or has died.
        let _ = control.read_to_end(&mut Vec::new());
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            std::thread::sleep(GRACE);
            let _ = killpg(program, signal);
            let _ = nix::sys::signal::kill(program, signal);
        }
    });
    let status = wait_for(program)?;
    let _ = killpg(program, Signal::SIGKILL);
    kill_orphans();
    Ok(status)
}

#[cfg(target_os = "linux")]
use super::confine::confine;

#[cfg(not(target_os = "linux"))]
fn confine(_: &Plan, _: &UnixStream) -> anyhow::Result<Option<Pid>> {
    anyhow::bail!("that needs Linux")
}

/// Returns its exit status as a shell gives it. Other children are reaped meanwhile.
fn wait_for(child: Pid) -> nix::Result<u8> {
    loop {
        match wait() {
            Ok(WaitStatus::Exited(pid, status)) if pid == child => return Ok(status as u8),
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid == child => {
                return Ok(128 + signal as u8);
            }
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error),
        }
    }
}

/// On Linux, descendants that have left the process group become the supervisor's children, one generation at a time.
fn kill_orphans() {
    while let Ok(children) = std::fs::read_to_string("/proc/thread-self/children")
        && !children.is_empty()
    {
        for pid in children.split_whitespace().flat_map(str::parse) {
            let _ = nix::sys::signal::kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        let _ = wait();
    }
}
