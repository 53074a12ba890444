//! Simulates stalls and power cuts of the disk under a gateway's spool. See `disk.c`.

use std::process::Command;

use super::{Setup, run_successfully};

pub struct Disk(tempfile::TempDir);

impl Disk {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gateway/support/disk.c");
        let flags = [
            "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", "disk.so", source,
        ];
        run_successfully(Command::new("cc").args(flags).current_dir(&folder));
        Self(folder)
    }

    /// Puts the spool of `setup` on this disk.
    pub fn under(&self, setup: Setup) -> Setup {
        setup
            .variable("LD_PRELOAD", self.0.path().join("disk.so").display())
            .variable("TEST_DISK", self.0.path().display())
    }

    /// `kind` is `stalled` or `stalled-sync`. The disk recovers when the returned file is dropped.
    pub fn stall(&self, kind: &str) -> tempfile::NamedTempFile {
        tempfile::Builder::new()
            .prefix(kind)
            .rand_bytes(0)
            .tempfile_in(&self.0)
            .unwrap()
    }

    /// Drops what was written to the spool and not synced. The gateway must have run exactly once, and have been killed.
    pub fn cut_power(&self, setup: &Setup) {
        let synced = std::fs::read(self.0.path().join("synced")).unwrap_or_default();
        let files = setup.folder.path().join("spool").read_dir().unwrap();
        let segments: Vec<_> = files.map(|entry| entry.unwrap().path()).collect();
        let [segment] = &segments[..] else {
            panic!("expected one segment")
        };
        std::fs::write(segment, synced).unwrap();
    }
}
