//! Starts a supervisor for a program, and keeps the programs' homes.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::{Child, ChildStderr, ChildStdout, Command};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::{
    CERTIFICATE_VARIABLES, CONFINED_HOME, Confinement, PLAN_VARIABLE, Plan, SUPERVISOR_ARGUMENT,
    descriptors, paths, relay,
};
use crate::config::Sandbox;
use crate::http::boxed;
use crate::upstream::Egress;

/// With those about certificates, all that a program learns of toolgate's own environment.
const INHERITED: [&str; 3] = ["PATH", "LANG", "TZ"];
const MAX_DEPTH: usize = 100;

pub struct Launcher {
    data_folder: PathBuf,
    egress: Egress,
}

/// The id of a server, or of a user's account at one.
#[derive(Clone, Copy)]
pub struct Home(pub Uuid);

pub struct Program<'a> {
    pub command: &'a str,
    pub args: &'a [String],
    pub env: BTreeMap<String, String>,
    pub cwd: Option<&'a Path>,
    pub sandbox: Option<Sandbox>,
    pub home: Home,
}

pub struct Running {
    pub supervisor: Child,
    pub stdin: pipe::Sender,
    pub stdout: ChildStdout,
    pub stderr: ChildStderr,
    /// It holds the control socket, so dropping it stops the program.
    pub control: AbortOnDropHandle<()>,
}

fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Go's module cache, for one, has folders that not even their owner may change. Links are not followed.
fn make_writable(path: &Path, depth: usize) -> io::Result<()> {
    if depth == 0 || !path.symlink_metadata()?.is_dir() {
        return Ok(());
    }
    std::fs::set_permissions(path, Permissions::from_mode(0o700))?;
    path.read_dir()?
        .try_for_each(|entry| make_writable(&entry?.path(), depth - 1))
}

impl Launcher {
    pub fn new(data_folder: PathBuf, egress: Egress) -> Self {
        Self {
            data_folder,
            egress,
        }
    }

    pub fn check(&self, sandbox: &Sandbox) -> Result<(), String> {
        paths::check(sandbox, &self.data_folder)
    }

    fn homes_folder(&self) -> PathBuf {
        self.data_folder.join("servers")
    }

    /// The ids of the homes that exist.
    pub fn homes(&self) -> Vec<Uuid> {
        let entries = self
            .homes_folder()
            .read_dir()
            .into_iter()
            .flatten()
            .flatten();
        entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect()
    }

    pub async fn erase(&self, Home(id): Home) -> io::Result<()> {
        let home = self.homes_folder().join(id.to_string());
        let erase = move || {
            make_writable(&home, MAX_DEPTH)?;
            std::fs::remove_dir_all(home)
        };
        tokio::task::spawn_blocking(erase).await?
    }

    fn plan(&self, program: Program<'_>) -> Result<Plan, String> {
        let home = self.homes_folder().join(program.home.0.to_string());
        let root = self.homes_folder().join("root");
        for folder in [&home, &root] {
            create_private(folder)
                .map_err(|error| format!("cannot make {}: {error}", folder.display()))?;
        }
        let inherited = INHERITED
            .iter()
            .chain(&CERTIFICATE_VARIABLES)
            .filter_map(|name| Some((name.to_string(), std::env::var(name).ok()?)));
        let mut env = BTreeMap::from_iter(inherited);
        env.insert("HOME".into(), home.display().to_string());
        let mut confinement = None;
        if let Some(settings) = program.sandbox {
            self.check(&settings)?;
            let mut named = settings
                .read
                .iter()
                .chain(&settings.write)
                .map(AsRef::<Path>::as_ref);
            if let Some(missing) = named.find(|path| !path.exists()) {
                return Err(format!(
                    "its sandbox has {}, which does not exist",
                    missing.display()
                ));
            }
            env.insert("HOME".into(), CONFINED_HOME.into());
            confinement = Some(Confinement {
                settings,
                data_folder: self.data_folder.clone(),
                root,
                policy: self.egress.policy().clone(),
            });
        }
        env.extend(program.env);
        Ok(Plan {
            program: paths::find_program(program.command)?,
            args: program.args.to_vec(),
            env,
            cwd: program.cwd.map(Path::to_owned),
            home,
            confinement,
        })
    }

    /// Its pipes belong to the current runtime. The error is for the operator.
    pub fn start(&self, program: Program<'_>) -> Result<Running, String> {
        let plan = self.plan(program)?;
        self.spawn(&plan)
            .map_err(|error| format!("cannot start a process: {error}"))
    }

    /// Runs `true` in a sandbox. The error is for the operator.
    pub async fn try_sandbox(&self, sandbox: Sandbox) -> Result<(), String> {
        let home = Home(Uuid::new_v4());
        let mut running = self.start(Program {
            command: "true",
            args: &[],
            env: BTreeMap::new(),
            cwd: None,
            sandbox: Some(sandbox),
            home,
        })?;
        let mut errors = String::new();
        let _ = running.stderr.read_to_string(&mut errors).await;
        let status = running.supervisor.wait().await;
        let _ = self.erase(home).await;
        match status {
            Ok(status) if status.success() => Ok(()),
            _ => Err(errors.trim().to_owned()),
        }
    }

    fn spawn(&self, plan: &Plan) -> io::Result<Running> {
        let (control, supervisors_end) = UnixStream::pair()?;
        let (programs_stdin, stdin) = io::pipe()?;
        descriptors::send(&control, 0, programs_stdin)?;
        control.set_nonblocking(true)?;
        let control = tokio::net::UnixStream::from_std(control)?;
        let mut supervisor = Command::new(crate::store::own_program()?)
            .arg(SUPERVISOR_ARGUMENT)
            .env_clear()
            .env(PLAN_VARIABLE, serde_json::to_string(plan)?)
            .current_dir("/")
            .stdin(OwnedFd::from(supervisors_end))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let outputs = supervisor.stdout.take().zip(supervisor.stderr.take());
        let (stdout, stderr) = outputs.ok_or(io::ErrorKind::BrokenPipe)?;
        let relay = tokio::spawn(boxed(relay::run(control, self.egress.clone())));
        Ok(Running {
            supervisor,
            stdin: pipe::Sender::from_owned_fd(stdin.into())?,
            stdout,
            stderr,
            control: AbortOnDropHandle::new(relay),
        })
    }
}
