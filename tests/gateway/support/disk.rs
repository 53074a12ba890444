//! The disk under a gateway's spool, which a test can stall and cut the power of. See `disk.c`.

use std::process::Command;

use super::Setup;

pub struct Disk(tempfile::TempDir);

impl Disk {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gateway/support/disk.c");
        let flags = [
            "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", "disk.so", source,
        ];
        assert!(
            Command::new("cc")
                .args(flags)
                .current_dir(&folder)
                .status()
                .unwrap()
                .success()
        );
        Self(folder)
    }

    pub fn under(&self, setup: Setup) -> Setup {
        setup
            .variable("LD_PRELOAD", self.0.path().join("disk.so").display())
            .variable("TEST_DISK", self.0.path().display())
    }

    /// `kind` is `stalled` or `stalled-sync`. It recovers when the result is dropped.
    pub fn stall(&self, kind: &str) -> tempfile::NamedTempFile {
        tempfile::Builder::new()
            .prefix(kind)
            .rand_bytes(0)
            .tempfile_in(&self.0)
            .unwrap()
    }

    /// Drops what was written to the spool and not synced. The gateway has run once, and is dead.
    pub fn cut_power(&self, setup: &Setup) {
        let synced = std::fs::read(self.0.path().join("synced")).unwrap_or_default();
        let files = setup.folder.path().join("spool").read_dir().unwrap();
        let [segment] = &Vec::from_iter(files.map(|entry| entry.unwrap().path()))[..] else {
            panic!("expected one segment")
        };
        std::fs::write(segment, synced).unwrap();
    }
}
