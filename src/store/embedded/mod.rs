//! The embedded database: a real PostgreSQL that toolgate installs, starts, watches and stops.

mod binaries;
mod cluster;
#[cfg(feature = "download-postgres")]
mod download;

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use cluster::Cluster;

use super::{DataDir, DataDirError, read_text};
use crate::config::random_token;

/// This file is written last, so that an interrupted download is not mistaken for an installation.
const INSTALLED_MARK: &str = ".toolgate-installed";

const USER: &str = "toolgate";
const FOLDER: &str = "postgres";
const PASSWORD_FILE: &str = "postgres-password";

#[derive(Debug, thiserror::Error)]
pub enum EmbeddedError {
    #[error(
        "no PostgreSQL{wanted} is installed, and {cause}.\nConnect to the network and start again, or install the \
        server (on Debian or Ubuntu: apt-get install postgresql), or set DATABASE_URL to a server of your own."
    )]
    NotInstalled { wanted: String, cause: String },
    #[error("the embedded PostgreSQL failed to {action}:\n{output}")]
    Failed {
        action: &'static str,
        output: String,
    },
    #[error("cannot run the embedded PostgreSQL: {0}")]
    Io(#[from] io::Error),
    #[error(transparent)]
    DataDir(#[from] DataDirError),
}

/// A running server. Dropping it stops the server and waits for it to exit.
pub struct Postgres {
    pub url: String,
    pub port: u16,
    supervisor: Option<Supervisor>,
}

/// The thread that starts the server and restarts it when it exits.
struct Supervisor {
    /// Dropping this makes the thread stop the server.
    stop: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

impl Postgres {
    /// Listens on loopback, on `port` or on any free one.
    pub async fn start(data_dir: &DataDir, port: Option<u16>) -> Result<Self, EmbeddedError> {
        let password = data_dir.secret(PASSWORD_FILE, || random_token::<24>(""))?;
        let folder = data_dir.path.join(FOLDER);
        let bin = binaries::find(cluster::version_of(&folder)).await?;
        let cluster = Cluster::new(bin, folder, data_dir.path.join("postgres.log"))?;

        let (started_tx, started_rx) = tokio::sync::oneshot::channel();
        let (stop_tx, stop_rx) = mpsc::channel();
        let thread_password = password.clone();
        // The kernel signals the server to stop when the thread that spawned it ends. So the server
        // is spawned on its own thread, which lives for as long as the server should.
        let run = move || match launch(&cluster, &thread_password, port) {
            Err(error) => {
                let _ = started_tx.send(Err(error));
            }
            Ok((child, port)) => {
                let _ = started_tx.send(Ok(port));
                supervise(&cluster, child, port, &stop_rx);
            }
        };
        let thread = thread::Builder::new().name("postgres".into()).spawn(run)?;
        // Built before the wait, so that `Drop` stops the server if this future is cancelled.
        let mut postgres = Self {
            url: String::new(),
            port: 0,
            supervisor: Some(Supervisor {
                stop: stop_tx,
                thread,
            }),
        };
        let launched = started_rx.await.map_err(io::Error::other)?;
        postgres.port = launched?;
        postgres.url = url_of(&password, postgres.port);
        Ok(postgres)
    }
}

fn url_of(password: &str, port: u16) -> String {
    format!("postgres://{USER}:{password}@127.0.0.1:{port}/postgres?sslmode=disable")
}

/// Whether an embedded server has ever run in this data folder.
pub fn exists_in(data_folder: &Path) -> bool {
    cluster::version_of(&data_folder.join(FOLDER)).is_some()
}

/// The URL of the server that another toolgate is running in this data folder.
pub fn url_of_running(data_folder: &Path) -> io::Result<String> {
    let password = read_text(&data_folder.join(PASSWORD_FILE))?;
    let port = cluster::port_of(&data_folder.join(FOLDER)).ok_or(io::ErrorKind::NotFound)?;
    Ok(url_of(password.trim(), port))
}

/// The folder of PostgreSQL's client programs. They can read a server of their own version, or of an older one.
pub async fn client_programs() -> Result<PathBuf, EmbeddedError> {
    binaries::find(None).await
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if let Some(supervisor) = self.supervisor.take() {
            drop(supervisor.stop);
            let _ = supervisor.thread.join();
        }
    }
}

fn launch(
    cluster: &Cluster,
    password: &str,
    port: Option<u16>,
) -> Result<(Child, u16), EmbeddedError> {
    cluster.initialize(password)?;
    cluster.stop_orphan();
    // Another process can take a free port before the server binds it.
    let mut attempts_left = 3;
    loop {
        let port = match port {
            Some(port) => port,
            None => free_port()?,
        };
        attempts_left -= 1;
        match cluster.start(port) {
            Err(_) if attempts_left > 0 => thread::sleep(Duration::from_millis(500)),
            outcome => return outcome.map(|child| (child, port)),
        }
    }
}

fn free_port() -> io::Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    Ok(listener.local_addr()?.port())
}

/// Restarts the server whenever it exits. Stops it once the sender of `stop_rx` is dropped.
fn supervise(cluster: &Cluster, mut child: Child, port: u16, stop_rx: &mpsc::Receiver<()>) {
    while stop_rx.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
        if let Ok(Some(status)) = child.try_wait() {
            tracing::warn!(%status, "the embedded PostgreSQL ended; starting it again");
            match cluster.start(port) {
                Ok(next) => child = next,
                Err(error) => tracing::error!(%error, "the embedded PostgreSQL did not start"),
            }
        }
    }
    cluster::stop(child);
}
