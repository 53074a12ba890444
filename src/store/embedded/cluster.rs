//! One PostgreSQL data directory, and the processes that run on it.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, User, geteuid};

use super::{EmbeddedError, USER};

/// Long enough for crash recovery of a large log.
const START_DEADLINE: Duration = Duration::from_secs(300);
const STOP_DEADLINE: Duration = Duration::from_secs(30);
const MAX_LOG_LEN: u64 = 16 << 20;

pub struct Cluster {
    bin: PathBuf,
    folder: PathBuf,
    log: PathBuf,
    /// The user and group that the server runs as when toolgate is root.
    account: Option<(u32, u32)>,
}

/// What `postmaster.pid` says about the server.
struct ServerStatus {
    pid: Pid,
    accepts_connections: bool,
}

/// The major version of PostgreSQL that created the data directory.
pub fn version_of(folder: &Path) -> Option<u32> {
    fs::read_to_string(folder.join("PG_VERSION"))
        .ok()?
        .trim()
        .parse()
        .ok()
}

/// The port of the server that runs on the data directory.
pub fn port_of(folder: &Path) -> Option<u16> {
    let file = fs::read_to_string(folder.join("postmaster.pid")).ok()?;
    file.lines().nth(3)?.parse().ok()
}

impl Cluster {
    pub fn new(bin: PathBuf, folder: PathBuf, log: PathBuf) -> io::Result<Self> {
        let owner = fs::metadata(&folder)
            .ok()
            .map(|folder| (folder.uid(), folder.gid()));
        if owner.is_some_and(|(user, _)| user == 0) {
            let advice = "belongs to root, as after a copy without `cp -a`; `chown -R` it to the user that is to run it";
            return Err(io::Error::other(format!("{} {advice}", folder.display())));
        }
        let fallback_user = ["postgres", "nobody"]
            .into_iter()
            .find_map(|name| User::from_name(name).ok().flatten());
        let account = owner.or(fallback_user.map(|user| (user.uid.as_raw(), user.gid.as_raw())));
        if geteuid().is_root() && account.is_none() {
            return Err(io::Error::other(
                "it refuses to run as root, and there is no user `postgres` or `nobody`",
            ));
        }
        Ok(Self {
            bin,
            folder,
            log,
            account: account.filter(|_| geteuid().is_root()),
        })
    }

    /// Creates the data directory if there is none. It is built under another name and then
    /// renamed, so a directory that exists is always complete.
    pub fn initialize(&self, password: &str) -> Result<(), EmbeddedError> {
        if self.folder.exists() {
            return Ok(());
        }
        let temp_folder = self.folder.with_extension("new");
        let _ = fs::remove_dir_all(&temp_folder);
        DirBuilder::new().mode(0o700).create(&temp_folder)?;
        let (reader, mut writer) = io::pipe()?;
        writeln!(writer, "{password}")?;
        drop(writer);
        if let Some((user, group)) = self.account {
            chown(&temp_folder, Some(user), Some(group))?;
            std::os::unix::fs::fchown(&reader, Some(user), Some(group))?;
        }
        let mut initdb = self.command("initdb", &temp_folder)?;
        initdb.args([
            "--username",
            USER,
            "--auth=scram-sha-256",
            "--pwfile=/dev/stdin",
            "--encoding=UTF8",
            "--locale=C",
        ]);
        // This locale makes `lower` and ILIKE handle letters beyond ASCII.
        if cfg!(target_os = "linux") {
            initdb.arg("--lc-ctype=C.UTF-8");
        }
        let output = initdb
            .stdin(reader)
            .output()
            .map_err(|error| self.cannot_run("initdb", &error))?;
        if !output.status.success() {
            let output = String::from_utf8_lossy(&output.stderr).into_owned();
            return Err(EmbeddedError::Failed {
                action: "create its data directory",
                output,
            });
        }
        Ok(fs::rename(temp_folder, &self.folder)?)
    }

    /// Stops a server that an earlier toolgate left running on this directory. This process has the
    /// data folder's lock, so no other toolgate can be using that server.
    pub fn stop_orphan(&self) {
        let Some(ServerStatus { pid, .. }) = self.status() else {
            return;
        };
        // After a reboot, the pid may belong to any process. The server is recognized by its
        // working directory, which is its data directory.
        let is_server =
            fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|folder| folder == self.folder);
        // Other systems have no /proc, so there any live process counts.
        if is_server || (cfg!(not(target_os = "linux")) && kill(pid, None).is_ok()) {
            let _ = kill(pid, Signal::SIGINT);
            wait_until(STOP_DEADLINE, || self.status().is_none());
        } else {
            let _ = fs::remove_file(self.folder.join("postmaster.pid"));
        }
    }

    pub fn start(&self, port: u16) -> Result<Child, EmbeddedError> {
        let log = OpenOptions::new()
            .create(true)
            .append(true)
            .open(&self.log)?;
        if log.metadata()?.len() > MAX_LOG_LEN {
            log.set_len(0)?;
        }
        let logged_before = log.metadata()?.len() as usize;
        let mut postgres = self.command("postgres", &self.folder)?;
        postgres.args([
            "-h",
            "127.0.0.1",
            "-k",
            "",
            "-N",
            "200",
            "-p",
            &port.to_string(),
        ]);
        let spawned = postgres
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn();
        let mut child = spawned.map_err(|error| self.cannot_run("postgres", &error))?;
        let pid = Pid::from_raw(child.id().cast_signed());
        wait_until(START_DEADLINE, || {
            self.is_ready(pid) || !is_running(&mut child)
        });
        if self.is_ready(pid) {
            return Ok(child);
        }
        stop(child);
        let whole_log = fs::read(&self.log)?;
        let new_lines = whole_log.get(logged_before..).unwrap_or_default();
        let output = String::from_utf8_lossy(new_lines).into_owned();
        Err(EmbeddedError::Failed {
            action: "start",
            output,
        })
    }

    fn is_ready(&self, pid: Pid) -> bool {
        self.status()
            .is_some_and(|status| status.pid == pid && status.accepts_connections)
    }

    fn status(&self) -> Option<ServerStatus> {
        let file = fs::read_to_string(self.folder.join("postmaster.pid")).ok()?;
        let pid = file.lines().next()?.parse().ok().filter(|pid| *pid > 1)?;
        let state = file.lines().nth(7).unwrap_or_default();
        Some(ServerStatus {
            pid: Pid::from_raw(pid),
            accepts_connections: state.trim() == "ready",
        })
    }

    fn cannot_run(&self, program: &str, error: &io::Error) -> EmbeddedError {
        let hint = self
            .account
            .map(|(user, _)| format!("; user {user} must be able to enter every folder above it"));
        let output = format!(
            "{}: {error}{}",
            self.bin.join(program).display(),
            hint.unwrap_or_default()
        );
        EmbeddedError::Failed {
            action: "run",
            output,
        }
    }

    /// The program gets its own process group. Otherwise Ctrl-C would stop the server before the
    /// last usage rows are stored.
    fn command(&self, program: &str, folder: &Path) -> io::Result<Command> {
        let mut command = Command::new(self.bin.join(program));
        command.env_clear().current_dir("/").process_group(0);
        if let Some((user, group)) = self.account {
            command.uid(user).gid(group);
        }
        let folder = prepare_child(&mut command, folder, self.account.is_some())?;
        command.arg("-D").arg(folder);
        Ok(command)
    }
}

/// Makes the child stop when toolgate is killed, and returns the path by which the child finds
/// `folder`. A child that runs as another user may be unable to enter the parent folders, such as
/// root's home, so it inherits `folder` as an open descriptor.
#[cfg(target_os = "linux")]
#[expect(
    unsafe_code,
    reason = "pre_exec is the only way to act between fork and exec"
)]
fn prepare_child(command: &mut Command, folder: &Path, is_other_user: bool) -> io::Result<PathBuf> {
    use std::os::fd::AsRawFd;

    use nix::fcntl::{FcntlArg, FdFlag, fcntl};

    let mut path = folder.to_owned();
    let mut inherited = None;
    if is_other_user {
        let file = File::open(folder)?;
        path = format!("/proc/self/fd/{}", file.as_raw_fd()).into();
        inherited = Some(file);
    }
    // SAFETY: the closure makes two system calls, both async-signal-safe, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            if let Some(file) = &inherited {
                // Clears close-on-exec.
                fcntl(file, FcntlArg::F_SETFD(FdFlag::empty()))?;
            }
            Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGINT)?)
        });
    }
    Ok(path)
}

#[cfg(not(target_os = "linux"))]
fn prepare_child(_: &mut Command, folder: &Path, _: bool) -> io::Result<PathBuf> {
    File::open(folder)?;
    Ok(folder.to_owned())
}

/// Sends SIGINT, which is PostgreSQL's fast, clean shutdown, and SIGKILL if that takes too long.
pub fn stop(mut child: Child) {
    let pid = Pid::from_raw(child.id().cast_signed());
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        if is_running(&mut child) {
            let _ = kill(pid, signal);
            wait_until(STOP_DEADLINE, || !is_running(&mut child));
        }
    }
}

fn is_running(child: &mut Child) -> bool {
    matches!(child.try_wait(), Ok(None))
}

fn wait_until(deadline: Duration, mut is_done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_done() && started.elapsed() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
}
