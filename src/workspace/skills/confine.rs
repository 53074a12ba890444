//! The limits that the kernel enforces on a skill's process, in case a script escapes the
//! JavaScript engine.

use std::io;

use nix::sys::resource::{Resource, setrlimit};

use super::MEMORY_MB;

/// Longer than any skill's timeout. This limit ends a process whose parent gateway was killed.
const CPU_SECONDS: u64 = 60;

pub fn confine() -> io::Result<()> {
    // Besides the script's heap, memory is needed for its source, the compiler and messages in
    // transit.
    let memory = (3 * MEMORY_MB as u64) << 20;
    let limits = [
        (Resource::RLIMIT_DATA, memory),
        (Resource::RLIMIT_CPU, CPU_SECONDS),
        (Resource::RLIMIT_CORE, 0),
        (Resource::RLIMIT_FSIZE, 0),
        (Resource::RLIMIT_NOFILE, 0),
    ];
    for (resource, limit) in limits {
        setrlimit(resource, limit, limit)?;
    }
    restrict_process()
}

/// Lowers the process's priority below the gateway's, closes inherited descriptors, and installs a
/// seccomp filter. The process may then use its two pipes, memory and the clock. Every other system
/// call fails.
#[cfg(target_os = "linux")]
fn restrict_process() -> io::Result<()> {
    use nix::libc::*;
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

    // SAFETY: both calls take only integers, and nothing in this process owns a descriptor past the
    // first three.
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
    let rules = allowed.into_iter().map(|call| (call, Vec::new())).collect();
    let architecture = std::env::consts::ARCH
        .try_into()
        .map_err(io::Error::other)?;
    let on_mismatch = SeccompAction::Errno(EPERM.cast_unsigned());
    let filter = SeccompFilter::new(rules, on_mismatch, SeccompAction::Allow, architecture)
        .map_err(io::Error::other)?;
    let program = BpfProgram::try_from(filter).map_err(io::Error::other)?;
    seccompiler::apply_filter(&program).map_err(io::Error::other)
}

#[cfg(not(target_os = "linux"))]
fn restrict_process() -> io::Result<()> {
    Ok(())
}
