//! Moves the supervisor into namespaces of its own, as their first process. When that ends, the kernel ends all others.

use std::fs;
use std::os::unix::net::UnixStream;

use anyhow::Context;
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{ForkResult, Pid, fork, getegid, geteuid};

use super::{Plan, limits, mounts, network, system_calls};

/// It is not 0, so the program loses all capabilities when it starts.
const USER_ID: u32 = 1_000;

/// It forks. The process that stays outside gets the id of the one that is confined, and that one gets `None`.
pub fn confine(plan: &Plan, control: &UnixStream) -> anyhow::Result<Option<Pid>> {
    let confinement = plan.confinement.as_ref().context("it has no sandbox")?;
    fs::write("/proc/self/oom_score_adj", "1000")?;
    enter_namespaces().context("cannot make a user namespace")?;
    // SAFETY: the process has one thread. Nothing in it owns a descriptor that was inherited, past the first three.
    #[expect(unsafe_code, reason = "only a new process can enter a PID namespace")]
    let forked = unsafe {
        use nix::libc::{CLOSE_RANGE_CLOEXEC, SYS_close_range, c_uint, syscall};
        syscall(SYS_close_range, 3, c_uint::MAX, CLOSE_RANGE_CLOEXEC);
        fork()?
    };
    if let ForkResult::Parent { child } = forked {
        return Ok(Some(child));
    }
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    mounts::enter_root(plan, confinement, USER_ID).context("cannot build its file system")?;
    // So the program cannot read this process, or take its descriptors.
    prctl::set_dumpable(false)?;
    limits::enforce(&confinement.settings)?;
    network::start_loopback().context("cannot build its network")?;
    if confinement.settings.network {
        network::open(&confinement.policy, control).context("cannot build its network")?;
    }
    system_calls::deny_risky().context("cannot filter its system calls")?;
    Ok(None)
}

fn enter_namespaces() -> anyhow::Result<()> {
    let user = geteuid();
    let group = getegid();
    unshare(
        CloneFlags::CLONE_NEWUSER
            | CloneFlags::CLONE_NEWNS
            | CloneFlags::CLONE_NEWPID
            | CloneFlags::CLONE_NEWNET
            | CloneFlags::CLONE_NEWIPC
            | CloneFlags::CLONE_NEWUTS,
    )?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{USER_ID} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{USER_ID} {group} 1"))?;
    // This setting belongs to the new namespace. In a further one, the program would have capabilities again.
    fs::write("/proc/sys/user/max_user_namespaces", "0")?;
    Ok(())
}
