//! Finds PostgreSQL's programs: toolgate's own copy, a fresh download, or the system's.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{EmbeddedError, INSTALLED_MARK};
use crate::store::cache_dir;

/// The major version that a new data folder is created with.
const MAJOR: u32 = 18;
const OLDEST_MAJOR: u32 = 14;

/// Finds the folder that contains `postgres` and `initdb`. `required` is the major version that
/// created the data folder, if there is one: no other version can run it.
pub async fn find(required: Option<u32>) -> Result<PathBuf, EmbeddedError> {
    if let Some(bin) = std::env::var_os("TOOLGATE_POSTGRES_BIN") {
        return Ok(std::path::absolute(bin)?);
    }
    let major = required.unwrap_or(MAJOR);
    let prefix = cache_dir()?.join(format!("postgres-{major}"));
    if prefix.join(INSTALLED_MARK).exists() {
        return Ok(prefix.join("bin"));
    }
    // A data folder that the system's server created keeps using that server, because its
    // collations came from that build.
    if required.is_some()
        && let Some(bin) = find_on_system(required)
    {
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
    let bin = find_on_system(required).ok_or_else(|| EmbeddedError::NotInstalled {
        wanted,
        cause: cause.clone(),
    })?;
    tracing::warn!(bin = %bin.display(), "using the system's PostgreSQL, because {cause}");
    Ok(bin)
}

/// The newest suitable installation on `PATH` or where package managers put it.
fn find_on_system(required: Option<u32>) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&path);
    // Each is a parent folder, and the prefix of its installations' names.
    let package_folders = [
        ("/usr/lib/postgresql", ""),
        ("/usr", "pgsql-"),
        ("/opt/homebrew/opt", "postgresql"),
    ];
    let versioned = package_folders.into_iter().flat_map(|(parent, prefix)| {
        let entries = std::fs::read_dir(parent).into_iter().flatten().flatten();
        entries
            .filter(move |entry| entry.file_name().to_string_lossy().starts_with(prefix))
            .map(|entry| entry.path().join("bin"))
    });
    let found = on_path
        .chain(versioned)
        .filter_map(|bin| Some((major_of(&bin)?, bin)));
    let is_suitable = |major: u32| match required {
        Some(required) => major == required,
        None => major >= OLDEST_MAJOR,
    };
    let (_, newest) = found.filter(|(major, _)| is_suitable(*major)).max()?;
    Some(newest)
}

fn major_of(bin: &Path) -> Option<u32> {
    // It prints "postgres (PostgreSQL) 15.18 ...".
    let output = Command::new(bin.join("postgres"))
        .arg("--version")
        .output()
        .ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    let version = text.split(' ').nth(2)?;
    let major = version.split(|c: char| !c.is_ascii_digit()).next()?;
    major.parse().ok()
}
