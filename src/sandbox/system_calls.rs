//! The seccomp filters of a confined program. Each applies to the thread that sets it, and to all that this starts.

use std::collections::BTreeMap;
use std::io::{self, IoSliceMut};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// Denies what no namespace separates, and what takes memory that no process is charged for. They seem not to exist, so programs do without them.
pub fn deny_risky() -> anyhow::Result<()> {
    let denied = [
        libc::SYS_add_key,
        libc::SYS_bpf,
        libc::SYS_io_uring_setup,
        libc::SYS_keyctl,
        libc::SYS_memfd_create,
        libc::SYS_memfd_secret,
        libc::SYS_msgget,
        libc::SYS_perf_event_open,
        libc::SYS_request_key,
        libc::SYS_shmget,
        libc::SYS_syslog,
        libc::SYS_userfaultfd,
    ];
    let mut rules = BTreeMap::from_iter(denied.map(|call| (call, Vec::new())));
    let is_vsock = SeccompCondition::new(
        0,
        SeccompCmpArgLen::Dword,
        SeccompCmpOp::Eq,
        libc::AF_VSOCK as u64,
    )?;
    rules.insert(libc::SYS_socket, vec![SeccompRule::new(vec![is_vsock])?]);
    let missing = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        missing,
        std::env::consts::ARCH.try_into()?,
    )?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

/// The `connect` calls of the program. It guards nothing: a program that gets past it finds no listener.
pub struct Connects(OwnedFd);

#[expect(
    unsafe_code,
    reason = "neither nix nor seccompiler has seccomp's notifications"
)]
impl Connects {
    /// From now on, `prepare` runs on a thread of its own before each connection to an IPv4 address.
    pub fn watch(prepare: impl Fn(SocketAddr) + Send + 'static) -> io::Result<()> {
        let connects = Self::intercept()?;
        std::thread::spawn(move || {
            loop {
                match connects.next() {
                    Ok(call) => {
                        address_of(&call).into_iter().for_each(&prepare);
                        connects.resume(&call);
                    }
                    // The caller has gone meanwhile.
                    Err(Errno::ENOENT | Errno::EINTR) => {}
                    Err(_) => return,
                }
            }
        });
        Ok(())
    }

    fn intercept() -> io::Result<Self> {
        let instruction = |code: u32, k: u32, jf| libc::sock_filter {
            code: code as u16,
            jt: 0,
            jf,
            k,
        };
        let mut instructions = [
            instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            instruction(
                libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K,
                libc::SYS_connect as u32,
                1,
            ),
            instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0),
            instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        ];
        let program = libc::sock_fprog {
            len: instructions.len() as u16,
            filter: instructions.as_mut_ptr(),
        };
        nix::sys::prctl::set_no_new_privs()?;
        // SAFETY: `program` points to `len` instructions, and the call returns a descriptor that nothing else owns.
        unsafe {
            let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
            let descriptor = libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                flags,
                &raw const program,
            );
            Ok(Self(
                OwnedFd::from_raw_fd(Errno::result(descriptor)? as i32),
            ))
        }
    }

    fn next(&self) -> nix::Result<libc::seccomp_notif> {
        // SAFETY: the struct has only integers, and is the one that this request fills.
        unsafe {
            let mut call: libc::seccomp_notif = std::mem::zeroed();
            Errno::result(libc::ioctl(
                self.0.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_RECV,
                &raw mut call,
            ))?;
            Ok(call)
        }
    }

    fn resume(&self, call: &libc::seccomp_notif) {
        let response = libc::seccomp_notif_resp {
            id: call.id,
            val: 0,
            error: 0,
            flags: libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
        };
        // SAFETY: the struct is the one that this request reads. It fails only if the caller has gone.
        unsafe {
            libc::ioctl(
                self.0.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SEND,
                &raw const response,
            )
        };
    }
}

fn address_of(call: &libc::seccomp_notif) -> Option<SocketAddr> {
    let mut bytes = [0; size_of::<libc::sockaddr_in6>()];
    let [_, pointer, len, ..] = call.data.args;
    let remote = RemoteIoVec {
        base: pointer as usize,
        len: bytes.len().min(len as u32 as usize),
    };
    process_vm_readv(
        Pid::from_raw(call.pid.cast_signed()),
        &mut [IoSliceMut::new(&mut bytes)],
        &[remote],
    )
    .ok()?;
    let family = u16::from_ne_bytes(*bytes.first_chunk()?);
    let port = u16::from_be_bytes(*bytes[2..].first_chunk()?);
    let ip = match family.into() {
        libc::AF_INET => Ipv4Addr::from(*bytes[4..].first_chunk::<4>()?),
        libc::AF_INET6 => Ipv6Addr::from(*bytes[8..].first_chunk::<16>()?).to_ipv4_mapped()?,
        _ => return None,
    };
    Some((ip, port).into())
}
