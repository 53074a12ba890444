//! The embedded database: a real PostgreSQL that toolgate installs, starts, watches and stops.

mod binaries;
mod cluster;
#[cfg(feature = "download-postgres")]
mod download;

use std::net::{Ipv4Addr, TcpListener};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use cluster::Cluster;

use super::{DataDir, DataDirError};
use crate::config::random_token;

/// Written last, so that a download that was cut short is not mistaken for an installation.
const INSTALLED_MARK: &str = ".toolgate-installed";

const USER: &str = "toolgate";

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
    Io(#[from] std::io::Error),
    #[error(transparent)]
    DataDir(#[from] DataDirError),
}

/// A running server. Dropping it stops the server and waits for that.
pub struct Postgres {
    pub url: String,
    pub port: u16,
    supervisor: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Postgres {
    /// Listens on loopback, on `port` or on any free one.
    pub async fn start(data_dir: &DataDir, port: Option<u16>) -> Result<Self, EmbeddedError> {
        let password = data_dir.secret("postgres-password", || random_token::<24>(""))?;
        let folder = data_dir.path.join("postgres");
        let bin = binaries::find(cluster::version_of(&folder)).await?;
        let cluster = Cluster::new(bin, folder, data_dir.path.join("postgres.log"))?;

        let (started, outcome) = tokio::sync::oneshot::channel();
        let (stop, stopped) = mpsc::channel();
        let secret = password.clone();
        // The server is told to stop when the thread that spawned it ends, so that thread lives as long as it should.
        let thread = thread::Builder::new()
            .name("postgres".into())
            .spawn(move || match launch(&cluster, &secret, port) {
                Err(error) => drop(started.send(Err(error))),
                Ok((child, port)) => {
                    drop(started.send(Ok(port)));
                    supervise(&cluster, child, port, &stopped);
                }
            })?;
        let mut postgres = Self {
            url: String::new(),
            port: 0,
            supervisor: Some((stop, thread)),
        };
        postgres.port = outcome.await.map_err(std::io::Error::other)??;
        postgres.url = format!(
            "postgres://{USER}:{password}@127.0.0.1:{}/postgres?sslmode=disable",
            postgres.port
        );
        Ok(postgres)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.supervisor.take() {
            drop(stop);
            drop(thread.join());
        }
    }
}

fn launch(
    cluster: &Cluster,
    password: &str,
    port: Option<u16>,
) -> Result<(std::process::Child, u16), EmbeddedError> {
    cluster.initialize(password)?;
    cluster.stop_leftover();
    // Another process can take a free port before the server binds it.
    let mut attempts_left = 3;
    loop {
        let port = port.map_or_else(
            || {
                TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?
                    .local_addr()
                    .map(|at| at.port())
            },
            Ok,
        )?;
        attempts_left -= 1;
        match cluster.start(port) {
            Err(_) if attempts_left > 0 => thread::sleep(Duration::from_millis(500)),
            outcome => return outcome.map(|child| (child, port)),
        }
    }
}

fn supervise(
    cluster: &Cluster,
    mut child: std::process::Child,
    port: u16,
    stopped: &mpsc::Receiver<()>,
) {
    while stopped.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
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
