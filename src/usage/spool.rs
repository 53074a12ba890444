//! The spool: append-only files that keep usage rows until they are stored in PostgreSQL.
//!
//! Every segment has a fresh id and every run starts a new one, so an offset in a segment never means two different
//! rows. One thread appends, and no lock is held while it waits for the disk.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;
use uuid::Uuid;

use super::record::lengths_by_workspace;
use crate::config::WorkspaceId;
use crate::http::{FairLimiter, Share};

const HEADER: &[u8] = b"toolgate spool 1\n";
const SEGMENT_LEN: u64 = 16 << 20;
/// A sync that does not have to grow its file takes less than half the time, so a file grows by this many zeros at once.
const GROWTH: usize = 256 << 10;

#[derive(Clone)]
pub struct Segment {
    pub id: Uuid,
    pub file: Arc<File>,
    pub len: u64,
}

impl Segment {
    pub const START: u64 = HEADER.len() as u64;
}

struct Files {
    /// Oldest first.
    sealed: Vec<Segment>,
    active: Segment,
}

pub struct Spool {
    folder: PathBuf,
    files: Mutex<Files>,
    /// Bytes appended in this run and not yet in PostgreSQL.
    backlog: AtomicU64,
    /// The same bytes, by workspace.
    shares: FairLimiter,
    /// The size of the active segment's file, with the zeros after its records.
    allocated: AtomicU64,
}

impl Spool {
    /// Segments of earlier runs are opened as sealed segments.
    pub fn open(folder: &Path, limit: u64) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        // After a power cut, a folder exists only if its parent was synced.
        File::open(folder.join(".."))?.sync_all()?;
        let mut sealed = Vec::new();
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            let id = path
                .file_name()
                .and_then(|name| name.to_str()?.strip_suffix(".spool")?.parse().ok());
            let Some(id) = id else { continue };
            let file = File::open(&path)?;
            let mut header = [0; HEADER.len()];
            if file.read_exact_at(&mut header, 0).is_ok()
                && header != HEADER
                && header.starts_with(b"toolgate spool")
            {
                return Err(io::Error::other(format!(
                    "{} was written by a newer toolgate",
                    path.display()
                )));
            }
            sealed.push(Segment {
                id,
                len: file.metadata()?.len(),
                file: Arc::new(file),
            });
        }
        sealed.sort_by_key(|segment| segment.id);
        let files = Mutex::new(Files {
            sealed,
            active: create_segment(folder)?,
        });
        Ok(Self {
            folder: folder.to_owned(),
            shares: FairLimiter::new(limit, Share::Proportional),
            files,
            backlog: AtomicU64::new(0),
            allocated: AtomicU64::new(0),
        })
    }

    pub(super) fn has_room(&self, workspace: WorkspaceId) -> bool {
        self.shares.has_room(workspace)
    }

    pub fn backlog(&self) -> u64 {
        self.backlog.load(Relaxed)
    }

    fn active(&self) -> Segment {
        self.files.lock().active.clone()
    }

    /// Writes and syncs `records` after the last published ones. The caller must then call
    /// [`Self::publish`] or [`Self::discard_unpublished`].
    pub(super) fn write_synced(&self, records: &[u8]) -> io::Result<()> {
        let active = self.active();
        active.file.write_all_at(records, active.len)?;
        let end = active.len + records.len() as u64;
        if end > self.allocated.load(Relaxed) {
            // Preallocation fails on a disk that is nearly full, and the records still count.
            let preallocated = active.file.write_all_at(&vec![0; GROWTH], end);
            if preallocated.is_ok() {
                self.allocated.store(end + GROWTH as u64, Relaxed);
            }
        }
        active.file.sync_data()
    }

    /// Lets the writer read what was written.
    pub(super) fn publish(&self, records: &[u8]) {
        for (workspace, len) in lengths_by_workspace(records) {
            self.shares.add(workspace, len);
        }
        let len = records.len() as u64;
        self.backlog.fetch_add(len, Relaxed);
        self.files.lock().active.len += len;
    }

    /// Truncates what was written and not published, which a replay would otherwise bill.
    pub(super) fn discard_unpublished(&self) -> io::Result<()> {
        let active = self.active();
        self.allocated.store(0, Relaxed);
        active.file.set_len(active.len)
    }

    /// Starts a new segment if this one is full. If that fails, this one stays active.
    pub(super) fn rotate_if_full(&self) {
        if self.active().len >= SEGMENT_LEN
            && let Ok(next) = create_segment(&self.folder)
        {
            let mut files = self.files.lock();
            let full = std::mem::replace(&mut files.active, next);
            files.sealed.push(full);
            self.allocated.store(0, Relaxed);
        }
    }

    /// The oldest segment, and whether it is sealed.
    pub(super) fn oldest(&self) -> (Segment, bool) {
        let files = self.files.lock();
        match files.sealed.first() {
            Some(sealed) => (sealed.clone(), true),
            None => (files.active.clone(), false),
        }
    }

    pub(super) fn record_stored(&self, bytes: u64, by_workspace: &HashMap<WorkspaceId, u64>) {
        // Bytes of earlier runs were never counted, and are all stored before this run appends any.
        let _ = self.backlog.fetch_update(Relaxed, Relaxed, |backlog| {
            Some(backlog.saturating_sub(bytes))
        });
        for (workspace, len) in by_workspace {
            self.shares.release(*workspace, *len);
        }
    }

    /// Deletes a sealed segment that is fully stored. A damaged one is renamed and kept for inspection.
    pub(super) fn retire(&self, id: Uuid, is_damaged: bool) -> io::Result<()> {
        self.files.lock().sealed.retain(|segment| segment.id != id);
        let path = self.folder.join(format!("{id}.spool"));
        if is_damaged {
            fs::rename(&path, path.with_extension("damaged"))
        } else {
            fs::remove_file(path)
        }
    }
}

fn create_segment(folder: &Path) -> io::Result<Segment> {
    let id = Uuid::now_v7();
    let mut file = File::create_new(folder.join(format!("{id}.spool")))?;
    file.write_all(HEADER)?;
    file.sync_all()?;
    File::open(folder)?.sync_all()?;
    Ok(Segment {
        id,
        file: Arc::new(file),
        len: Segment::START,
    })
}
