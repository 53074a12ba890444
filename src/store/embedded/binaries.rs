//! Finds PostgreSQL's programs: toolgate's own copy, a fresh download, or the system's.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{EmbeddedError, INSTALLED_MARK};

/// What a new data folder is made with.
const MAJOR: u32 = 18;
const OLDEST_MAJOR: u32 = 14;

/// The folder that holds `postgres` and `initdb`. A data folder needs the major version that made it.
pub async fn find(required: Option<u32>) -> Result<PathBuf, EmbeddedError> {
    if let Some(bin) = std::env::var_os("TOOLGATE_POSTGRES_BIN") {
        return Ok(std::path::absolute(bin)?);
    }
    let major = required.unwrap_or(MAJOR);
    let prefix = cache_dir()?.join(format!("postgres-{major}"));
    if prefix.join(INSTALLED_MARK).exists() {
        return Ok(prefix.join("bin"));
    }
    // A data folder that the system's server made stays with it: its collations came from that build.
    if let Some(bin) = required.and_then(|_| system(required)) {
        return Ok(bin);
    }
    #[cfg(feature = "download-postgres")]
    let cause = match super::download::install(major, &prefix).await {
        Ok(()) => return Ok(prefix.join("bin")),
        Err(error) => format!("downloading it from conda-forge failed: {error:#}"),
    };
    #[cfg(not(feature = "download-postgres"))]
    let cause = "this build of toolgate cannot download it".to_owned();
    let wanted = required
        .map(|major| format!(" {major}, which the data folder needs,"))
        .unwrap_or_default();
    let bin = system(required).ok_or_else(|| EmbeddedError::NotInstalled {
        wanted,
        cause: cause.clone(),
    })?;
    tracing::warn!(bin = %bin.display(), "using the system's PostgreSQL, because {cause}");
    Ok(bin)
}

/// Shared by all data folders. PostgreSQL refuses root, and the user it runs as instead cannot enter root's home.
fn cache_dir() -> std::io::Result<PathBuf> {
    let folder = if nix::unistd::geteuid().is_root() {
        Some("/var/cache".into())
    } else {
        dirs::cache_dir()
    };
    let default = || folder.unwrap_or_default().join("toolgate");
    std::path::absolute(std::env::var_os("TOOLGATE_CACHE_DIR").map_or_else(default, PathBuf::from))
}

fn system(required: Option<u32>) -> Option<PathBuf> {
    let on_path =
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
    let versioned = [
        ("/usr/lib/postgresql", ""),
        ("/usr", "pgsql-"),
        ("/opt/homebrew/opt", "postgresql"),
    ];
    let versioned = versioned.into_iter().flat_map(|(parent, prefix)| {
        let entries = std::fs::read_dir(parent).into_iter().flatten().flatten();
        entries
            .filter(move |entry| entry.file_name().to_string_lossy().starts_with(prefix))
            .map(|entry| entry.path().join("bin"))
    });
    let found = on_path
        .into_iter()
        .chain(versioned)
        .filter_map(|bin| Some((major_of(&bin)?, bin)));
    found
        .filter(|(major, _)| required.map_or(*major >= OLDEST_MAJOR, |required| *major == required))
        .max()
        .map(|(_, bin)| bin)
}

fn major_of(bin: &Path) -> Option<u32> {
    // It prints "postgres (PostgreSQL) 15.18 ...".
    let output = Command::new(bin.join("postgres"))
        .arg("--version")
        .output()
        .ok()?;
    let version = String::from_utf8(output.stdout).ok()?;
    version
        .split(' ')
        .nth(2)?
        .split(|letter: char| !letter.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}
