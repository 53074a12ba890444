//! Writes messages to a server's process. A caller writes its own if the pipe has room, so no other thread has to wake.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Weak};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use tokio::net::unix::pipe;
use tokio::sync::Notify;

use crate::mcp::join_lines;
use crate::upstream::UpstreamError;

const MAX_BACKLOG_LEN: usize = 32 << 20;

pub(super) struct Stdin {
    /// The process's own task holds it, so that it closes when that task ends.
    pipe: Weak<pipe::Sender>,
    backlog: Mutex<Backlog>,
    has_backlog: Notify,
}

#[derive(Default)]
struct Backlog {
    lines: VecDeque<Bytes>,
    len: usize,
}

impl Backlog {
    fn write(&mut self, pipe: &pipe::Sender) -> io::Result<()> {
        while let Some(line) = self.lines.front_mut() {
            let written = match pipe.try_write(line) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                outcome => outcome?,
            };
            line.advance(written);
            self.len -= written;
            self.lines.pop_front_if(|line| line.is_empty());
        }
        Ok(())
    }
}

impl Stdin {
    pub fn new(pipe: &Arc<pipe::Sender>) -> Self {
        Self {
            pipe: Arc::downgrade(pipe),
            backlog: Mutex::default(),
            has_backlog: Notify::new(),
        }
    }

    /// After an error, the process has not got the whole message.
    pub fn send(&self, mut message: Vec<u8>) -> Result<(), UpstreamError> {
        let not_read = || UpstreamError::NotSent("its process does not read its input".into());
        let pipe = self.pipe.upgrade().ok_or_else(not_read)?;
        join_lines(&mut message);
        message.push(b'\n');
        let mut backlog = self.backlog.lock();
        if backlog.len > MAX_BACKLOG_LEN {
            return Err(not_read());
        }
        backlog.len += message.len();
        backlog.lines.push_back(message.into());
        backlog.write(&pipe).map_err(|_| not_read())?;
        if backlog.len > 0 {
            self.has_backlog.notify_one();
        }
        Ok(())
    }

    /// Returns only if the process has closed its input.
    pub async fn write_backlog(&self, pipe: &pipe::Sender) -> io::Result<()> {
        loop {
            self.has_backlog.notified().await;
            while self.backlog.lock().len > 0 {
                pipe.writable().await?;
                self.backlog.lock().write(pipe)?;
            }
        }
    }
}
