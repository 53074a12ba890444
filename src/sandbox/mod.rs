//! Runs other people's programs, confined.
//!
//! toolgate starts itself again as a `supervisor`, which confines itself, starts the program, and ends all that it has
//! started when its control socket closes. `launcher` and `relay` run in toolgate, and the other files in the supervisor.

#[cfg(target_os = "linux")]
mod confine;
mod descriptors;
mod launcher;
#[cfg(target_os = "linux")]
mod limits;
#[cfg(target_os = "linux")]
mod mounts;
#[cfg(target_os = "linux")]
mod network;
mod paths;
mod relay;
pub mod supervisor;
#[cfg(target_os = "linux")]
mod system_calls;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use launcher::{Home, Launcher, Program, Running};

use crate::config::Sandbox;
use crate::upstream::AddressPolicy;

pub const SUPERVISOR_ARGUMENT: &str = "supervise-server";
/// The supervisor exits with this if it could not start the program, or has ended it for going over a limit.
pub const FAILED: u8 = 125;
/// Its last line on standard error then has this, and the reason. A program may exit with the same status.
pub const REASON_PREFIX: &str = "toolgate: ";
/// The variable in which the supervisor gets its [`Plan`].
const PLAN_VARIABLE: &str = "TOOLGATE_PLAN";
/// A program inherits these, and may read the root certificates that they name.
const CERTIFICATE_VARIABLES: [&str; 4] = [
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
];
/// Where a confined program finds its home.
const CONFINED_HOME: &str = "/home/server";

#[derive(Serialize, Deserialize)]
struct Plan {
    program: PathBuf,
    args: Vec<String>,
    env: BTreeMap<String, String>,
    cwd: Option<PathBuf>,
    home: PathBuf,
    confinement: Option<Confinement>,
}

#[derive(Serialize, Deserialize)]
struct Confinement {
    settings: Sandbox,
    data_folder: PathBuf,
    /// An empty folder, on which the program's root is built.
    root: PathBuf,
    policy: AddressPolicy,
}

/// What a socket that the supervisor sends to toolgate is for.
const CONNECTIONS: u8 = b'c';
const DNS_QUERIES: u8 = b'd';
