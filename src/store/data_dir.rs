//! The data folder, which is locked by one process at a time, and the secrets generated into it.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum DataDirError {
    #[error(
        "another toolgate is using the data folder {0}; stop it, or give this one its own --data-dir"
    )]
    InUse(PathBuf),
    #[error("cannot use {path}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
}

/// The path by which toolgate starts itself. On Linux it stays valid even after an upgrade has replaced the file.
pub fn own_program() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") {
        return Ok("/proc/self/exe".into());
    }
    std::env::current_exe()
}

/// The download cache, which all data folders share. For root it is outside the home folder:
/// PostgreSQL refuses to run as root, and the user that it runs as cannot enter root's home.
pub fn cache_dir() -> io::Result<PathBuf> {
    let folder = if nix::unistd::geteuid().is_root() {
        Some("/var/cache".into())
    } else {
        dirs::cache_dir()
    };
    let cache = match std::env::var_os("TOOLGATE_CACHE_DIR") {
        Some(configured) => PathBuf::from(configured),
        None => folder.unwrap_or_default().join("toolgate"),
    };
    std::path::absolute(cache)
}

pub struct DataDir {
    pub path: PathBuf,
    _lock: File,
}

impl DataDir {
    pub const ADMIN_TOKEN: &str = "admin-token";
    pub const SECRET_KEY: &str = "secret-key";
    pub const FILES: &str = "files";

    pub fn default_path(name: &str) -> PathBuf {
        let folder = if nix::unistd::geteuid().is_root() {
            Some("/var/lib".into())
        } else {
            dirs::data_local_dir()
        };
        folder.unwrap_or_default().join(name)
    }

    pub fn open(path: &Path) -> Result<Self, DataDirError> {
        let io_error = |cause| DataDirError::Io {
            path: path.to_owned(),
            cause,
        };
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .map_err(io_error)?;
        let lock = File::create(path.join("lock")).map_err(io_error)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self {
                path: path.canonicalize().map_err(io_error)?,
                _lock: lock,
            }),
            Err(TryLockError::WouldBlock) => Err(DataDirError::InUse(path.to_owned())),
            Err(TryLockError::Error(cause)) => Err(io_error(cause)),
        }
    }

    /// Reads the secret in the file `name`. The file is generated on first use, and only its owner
    /// can read it.
    pub fn secret(
        &self,
        name: &str,
        generate: impl FnOnce() -> String,
    ) -> Result<String, DataDirError> {
        let path = self.path.join(name);
        self.read_or_create(&path, generate)
            .map_err(|cause| DataDirError::Io { path, cause })
    }

    fn read_or_create(&self, path: &Path, generate: impl FnOnce() -> String) -> io::Result<String> {
        if !path.try_exists()? {
            // Write and then rename, so that a crash cannot leave a partial secret.
            let temp_path = path.with_extension("new");
            let mut file = OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&temp_path)?;
            writeln!(file, "{}", generate())?;
            file.sync_all()?;
            fs::rename(temp_path, path)?;
            File::open(&self.path)?.sync_all()?;
        }
        Ok(read_text(path)?.trim().to_owned())
    }
}

/// Reads a small text file, allowing for the byte order mark that some editors add.
pub fn read_text(path: &Path) -> io::Result<String> {
    let bytes = fs::read(path)?;
    crate::json::decode_text(&bytes)
        .map(String::from)
        .map_err(|error| io::Error::other(error.to_string()))
}
