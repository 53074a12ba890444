//! The disk under a gateway's spool, which a test can stall and cut the power of. See `disk.c`.

use std::process::Command;

use super::Setup;

pub struct Disk(tempfile::TempDir);

impl Disk {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gateway/support/disk.c");
        let flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", "disk.so", source];
        assert!(Command::new("cc").args(flags).current_dir(&folder).status().unwrap().success());
        Self(folder)
    }

    pub fn under(&self, setup: Setup) -> Setup {
        setup
            .variable("LD_PRELOAD", self.0.path().join("disk.so").display())
            .variable("TEST_DISK", self.0.path().display())
    }

    /// It recovers when the result is dropped.
    pub fn stall(&self) -> tempfile::NamedTempFile {
        tempfile::Builder::new().prefix("stalled").rand_bytes(0).tempfile_in(&self.0).unwrap()
    }

    /// Drops what was written to the spool and not synced. The gateway has run once, and is dead.
    pub fn cut_power(&self, setup: &Setup) {
        let lengths = std::fs::read_to_string(self.0.path().join("synced")).unwrap_or_default();
        let synced = lengths.lines().last().map_or("toolgate spool 1\n".len() as u64, |length| length.parse().unwrap());
        let files = setup.folder.path().join("spool").read_dir().unwrap();
        let [segment] = &Vec::from_iter(files.map(|entry| entry.unwrap().path()))[..] else {
            panic!("expected one segment")
        };
        std::fs::OpenOptions::new().write(true).open(segment).unwrap().set_len(synced).unwrap();
    }
}
