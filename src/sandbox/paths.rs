//! Finds a program, and checks the paths that its sandbox names.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::config::Sandbox;

pub fn find_program(command: &str) -> Result<PathBuf, String> {
    let is_executable = |path: &PathBuf| {
        let is_program = |metadata: std::fs::Metadata| {
            metadata.is_file() && metadata.permissions().mode() & 0o111 != 0
        };
        path.is_absolute() && path.metadata().is_ok_and(is_program)
    };
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates = std::env::split_paths(&folders).map(|folder| folder.join(command));
    candidates.find(is_executable).ok_or_else(|| {
        let hint = if command.contains(' ') {
            "; its arguments belong in `args`"
        } else {
            ""
        };
        format!("there is no program `{command}` on toolgate's PATH{hint}")
    })
}

/// Links are followed as they are now, so this is checked again at each start.
pub fn check(sandbox: &Sandbox, data_folder: &Path) -> Result<(), String> {
    for given in sandbox.read.iter().chain(&sandbox.write) {
        let given = given.as_ref();
        let path = given.canonicalize().unwrap_or_else(|_| given.to_owned());
        if data_folder.starts_with(&path) || path.starts_with(data_folder) {
            return Err(format!(
                "{} holds toolgate's data folder, or is in it",
                given.display()
            ));
        }
        let writable = sandbox.write.iter().map(AsRef::<Path>::as_ref);
        let mut parents = writable
            .filter(|parent| given.starts_with(parent))
            .flat_map(Path::canonicalize);
        if given.exists() && parents.any(|parent| !path.starts_with(parent)) {
            return Err(format!(
                "{} is a link that leads out of a folder which the server may change",
                given.display()
            ));
        }
        if path.starts_with("/proc") || path.starts_with("/sys") || path == Path::new("/dev") {
            return Err(format!(
                "{} shows the machine's processes or devices",
                given.display()
            ));
        }
    }
    Ok(())
}
