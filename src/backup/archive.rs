//! A tar archive whose last entry is a checksum of the names and contents of all others. Everything here blocks.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context as _, bail, ensure};
use aws_lc_rs::digest::{Context, SHA256};

use super::MANIFEST;
use crate::config::hex;

const CHECKSUM: &str = "sha256";
const MAX_MANIFEST_LEN: u64 = 256 << 20;

/// Passes an entry's content on to `inner`, and takes its digest.
struct Digesting<W> {
    inner: W,
    digest: Context,
}

impl<W: Write> Digesting<W> {
    fn new(inner: W) -> Self {
        Self {
            inner,
            digest: Context::new(&SHA256),
        }
    }

    fn add_to(self, checksum: &mut Context, name: &[u8]) -> W {
        checksum.update(name);
        checksum.update(self.digest.finish().as_ref());
        self.inner
    }
}

impl<W: Write> Write for Digesting<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.inner.write(bytes)?;
        self.digest.update(&bytes[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

pub struct Writer<'a> {
    tar: tar::Builder<BufWriter<&'a File>>,
    checksum: Context,
}

fn header() -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o600);
    header
}

impl<'a> Writer<'a> {
    pub fn new(file: &'a File) -> Self {
        Self {
            tar: tar::Builder::new(BufWriter::new(file)),
            checksum: Context::new(&SHA256),
        }
    }

    pub async fn add(
        &mut self,
        name: &str,
        write: impl AsyncFnOnce(&mut dyn Write) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut header = header();
        let mut entry = Digesting::new(self.tar.append_writer(&mut header, name)?);
        write(&mut entry).await?;
        Ok(entry.add_to(&mut self.checksum, name.as_bytes()).finish()?)
    }

    pub fn finish(mut self) -> io::Result<()> {
        let checksum = hex(self.checksum.finish().as_ref());
        let mut header = header();
        header.set_size(checksum.len() as u64);
        self.tar
            .append_data(&mut header, CHECKSUM, checksum.as_bytes())?;
        self.tar.into_inner()?.flush()
    }
}

pub fn open(path: &Path) -> anyhow::Result<tar::Archive<BufReader<File>>> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        file.metadata()?.is_file(),
        "{} is no regular file; a backup is read twice",
        path.display()
    );
    Ok(tar::Archive::new(BufReader::new(file)))
}

/// Reads all of it, and returns the manifest.
pub fn verify(mut archive: tar::Archive<impl Read>) -> anyhow::Result<Vec<u8>> {
    let mut checksum = Context::new(&SHA256);
    let mut manifest = Vec::new();
    let mut entries = archive.entries()?;
    while let Some(entry) = entries.next() {
        // The reader's own message may quote any bytes of the file.
        let mut entry = entry.ok().context("an entry cannot be read")?;
        let name = entry.path_bytes().into_owned();
        if name == CHECKSUM.as_bytes() {
            let recorded = io::read_to_string(entry.take(64))?;
            ensure!(
                recorded == hex(checksum.finish().as_ref()),
                "its checksum is wrong"
            );
            ensure!(entries.next().is_none(), "it goes on after its checksum");
            return Ok(manifest);
        }
        let mut sink = io::sink();
        let kept: &mut dyn Write =
            if name == MANIFEST.as_bytes() && entry.size() <= MAX_MANIFEST_LEN {
                &mut manifest
            } else {
                &mut sink
            };
        let mut content = Digesting::new(kept);
        io::copy(&mut entry, &mut content)?;
        content.add_to(&mut checksum, &name);
    }
    bail!("it ends before its checksum")
}
