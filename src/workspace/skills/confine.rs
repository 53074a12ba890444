//! What the kernel holds a skill's process to, in case a script gets out of the engine.

use std::io;

use nix::sys::resource::{Resource, setrlimit};

use super::MEMORY_MB;

/// Past any skill's deadline. It ends a process whose gateway was killed.
const CPU_SECONDS: u64 = 60;

pub fn confine() -> io::Result<()> {
    // Beside the script's heap, there are its source, its compiler and the messages on their way.
    let memory = (3 * MEMORY_MB as u64) << 20;
    let limits = [
        (Resource::RLIMIT_DATA, memory),
        (Resource::RLIMIT_CPU, CPU_SECONDS),
        (Resource::RLIMIT_CORE, 0),
        (Resource::RLIMIT_FSIZE, 0),
        (Resource::RLIMIT_NOFILE, 0),
    ];
    limits
        .into_iter()
        .try_for_each(|(resource, limit)| setrlimit(resource, limit, limit))?;
    shut_in()
}

/// It gives way to the gateway, and may use its two pipes, memory and the clock. Every other system call fails.
#[cfg(target_os = "linux")]
fn shut_in() -> io::Result<()> {
    use nix::libc::*;
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

    // SAFETY: both take only integers, and nothing in this process owns a descriptor past the first three.
    #[expect(unsafe_code, reason = "nix has no wrappers")]
    unsafe {
        nice(10);
        syscall(SYS_close_range, 3, c_uint::MAX, 0);
    }
    let allowed = [
        SYS_read,
        SYS_write,
        SYS_brk,
        SYS_mmap,
        SYS_mremap,
        SYS_munmap,
        SYS_mprotect,
        SYS_madvise,
        SYS_futex,
        SYS_sched_yield,
        SYS_getrandom,
        SYS_clock_gettime,
        SYS_gettimeofday,
        SYS_rt_sigaction,
        SYS_rt_sigprocmask,
        SYS_rt_sigreturn,
        SYS_sigaltstack,
        SYS_exit,
        SYS_exit_group,
    ];
    let (rules, machine) = (
        allowed.into_iter().map(|call| (call, Vec::new())).collect(),
        std::env::consts::ARCH.try_into(),
    );
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Errno(EPERM.cast_unsigned()),
        SeccompAction::Allow,
        machine.map_err(io::Error::other)?,
    );
    seccompiler::apply_filter(
        &filter
            .and_then(BpfProgram::try_from)
            .map_err(io::Error::other)?,
    )
    .map_err(io::Error::other)
}

#[cfg(not(target_os = "linux"))]
fn shut_in() -> io::Result<()> {
    Ok(())
}
