//! One connection to a workspace's database, straight on PostgreSQL's protocol.
//!
//! Drivers buffer whatever the server sends, and speak binary. Agents' SQL needs the opposite: a bound on every message,
//! since one value or notice can be a gigabyte, and text both ways, which is the only form that every type has.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use postgres_protocol::message::frontend;
use postgres_protocol::{IsNull, Oid};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::DbError;
use super::error::SqlError;

/// What is past this in a message is read and thrown away.
pub const MAX_MESSAGE_LEN: usize = 1 << 20;
const PORTAL: &str = "toolgate";

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Io for T {}

pub struct PgConn {
    stream: BufReader<Box<dyn Io>>,
    pub pid: i32,
    /// Whether the server has answered all that was sent. If not, the connection is good only for ending.
    pub is_ready: bool,
}

#[derive(Default)]
pub struct Shape {
    pub params: Vec<Oid>,
    pub columns: Vec<(String, Oid)>,
}

#[derive(Clone, Copy)]
pub struct Caps {
    pub rows: usize,
    /// Reads on to the statement's end, and counts the rows past the caps. A write needs that to be committed.
    pub finishes: bool,
}

#[derive(Default)]
pub struct Fetched {
    pub rows: Vec<Vec<Option<Bytes>>>,
    /// With `finishes`, of all the statement's rows.
    pub count: u64,
    pub is_cut: bool,
}

pub(super) fn malformed() -> io::Error {
    io::Error::other("the server sent something unexpected")
}

impl PgConn {
    pub fn new(stream: Box<dyn Io>) -> Self {
        Self {
            stream: BufReader::new(stream),
            pid: 0,
            is_ready: false,
        }
    }

    pub async fn send(
        &mut self,
        write: impl FnOnce(&mut BytesMut) -> io::Result<()>,
    ) -> Result<(), DbError> {
        let mut out = BytesMut::new();
        write(&mut out)
            .map_err(|error| DbError::Invalid(format!("PostgreSQL cannot take this: {error}")))?;
        self.is_ready = false;
        self.stream.write_all(&out).await?;
        Ok(self.stream.flush().await?)
    }

    /// A message's type, its first [`MAX_MESSAGE_LEN`] bytes, and the number of those that follow them unread.
    async fn head(&mut self) -> io::Result<(u8, Bytes, u64)> {
        let (kind, len) = (
            self.stream.read_u8().await?,
            self.stream.read_u32().await?.saturating_sub(4) as usize,
        );
        let mut body = vec![0; len.min(MAX_MESSAGE_LEN)];
        self.stream.read_exact(&mut body).await?;
        Ok((
            kind,
            body.into(),
            len.saturating_sub(MAX_MESSAGE_LEN) as u64,
        ))
    }

    async fn skip(&mut self, len: u64) -> io::Result<()> {
        tokio::io::copy_buf(&mut (&mut self.stream).take(len), &mut tokio::io::sink())
            .await
            .map(drop)
    }

    pub async fn receive(&mut self) -> io::Result<(u8, Bytes)> {
        let (kind, body, rest) = self.head().await?;
        self.skip(rest).await.map(|()| (kind, body))
    }

    /// Hands each message to `take` until the server is ready, or until `take` says to read no further.
    pub async fn answers(
        &mut self,
        mut take: impl FnMut(u8, Bytes) -> io::Result<bool>,
    ) -> Result<(), DbError> {
        let mut error = None;
        loop {
            let (kind, body, rest) = match self.head().await {
                Ok(message) => message,
                // After a fatal error, the server hangs up.
                Err(broken) => return Err(error.unwrap_or(broken.into())),
            };
            match kind {
                b'Z' => {
                    self.is_ready = true;
                    return error.map_or(Ok(()), Err);
                }
                b'E' => error = error.or(Some(DbError::Sql(SqlError::read(&body)))),
                b'G' | b'H' | b'W' => {
                    return Err(DbError::Invalid(
                        "COPY cannot be used here; use SELECT or an insert".into(),
                    ));
                }
                _ if take(kind, body)? => {}
                _ => return Ok(()),
            }
            self.skip(rest).await?;
        }
    }

    /// Our own statements, any number of them. Their rows are dropped.
    pub async fn batch(&mut self, sql: &str) -> Result<(), DbError> {
        self.send(|out| frontend::query(sql, out)).await?;
        self.answers(|_, _| Ok(true)).await
    }

    /// Exactly one statement, which [`PgConn::execute`] then runs.
    pub async fn prepare(&mut self, name: &str, sql: &str) -> Result<Shape, DbError> {
        self.send(|out| {
            frontend::close(b'S', name, out)?;
            frontend::parse(name, sql, [], out)?;
            frontend::describe(b'S', name, out).map(|()| frontend::sync(out))
        })
        .await?;
        let mut shape = Shape::default();
        self.answers(|kind, mut body| {
            for _ in 0..if matches!(kind, b't' | b'T') {
                body.try_get_u16()?
            } else {
                0
            } {
                if kind == b't' {
                    shape.params.push(body.try_get_u32()?);
                    continue;
                }
                let name = body.split_to(memchr::memchr(0, &body).ok_or_else(malformed)?);
                // A NUL, the table and its column; the type; then its size, its modifier and the format.
                let (_, _, _, kind) = (
                    body.try_get_u8()?,
                    body.try_get_u32()?,
                    body.try_get_u16()?,
                    body.try_get_u32()?,
                );
                body.try_get_u64()?;
                shape
                    .columns
                    .push((String::from_utf8_lossy(&name).into_owned(), kind));
            }
            Ok(true)
        })
        .await?;
        Ok(shape)
    }

    /// Inside a transaction. The rows that it gives are at most [`MAX_MESSAGE_LEN`] bytes together.
    pub async fn execute(
        &mut self,
        name: &str,
        params: &[Option<String>],
        caps: Caps,
    ) -> Result<Fetched, DbError> {
        let as_text = |param: &Option<String>, out: &mut BytesMut| {
            Ok(param.as_ref().map_or(IsNull::Yes, |text| {
                out.put_slice(text.as_bytes());
                IsNull::No
            }))
        };
        self.send(|out| {
            frontend::close(b'P', PORTAL, out)?;
            frontend::bind(PORTAL, name, [], params, as_text, [], out)
                .map_err(|_| io::Error::other("too many values"))?;
            frontend::execute(PORTAL, caps.rows as i32 + 1, out).map(|()| frontend::sync(out))
        })
        .await?;
        let (mut fetched, mut room, mut is_suspended) =
            (Fetched::default(), MAX_MESSAGE_LEN, false);
        self.answers(|kind, body| {
            is_suspended |= kind == b's';
            if kind == b'D' {
                fetched.count += 1;
                let fits = body.len() < room;
                room = room.saturating_sub(body.len());
                fetched.is_cut |= !fits || fetched.rows.len() == caps.rows;
                if !fetched.is_cut {
                    fetched.rows.push(cells(body)?);
                }
                return Ok(fits || caps.finishes);
            }
            Ok(true)
        })
        .await?;
        if is_suspended && caps.finishes {
            self.send(|out| frontend::query(&format!("MOVE ALL IN {PORTAL}"), out))
                .await?;
            self.answers(|_, tag| {
                let moved = tag.strip_prefix(b"MOVE ").and_then(|count| {
                    str::from_utf8(count)
                        .ok()?
                        .trim_end_matches('\0')
                        .parse::<u64>()
                        .ok()
                });
                fetched.count += moved.unwrap_or_default();
                Ok(true)
            })
            .await?;
        }
        Ok(fetched)
    }
}

fn cells(mut row: Bytes) -> io::Result<Vec<Option<Bytes>>> {
    let cell = |row: &mut Bytes| match usize::try_from(row.try_get_i32()?) {
        Err(_) => Ok(None),
        Ok(len) if len <= row.len() => Ok(Some(row.split_to(len))),
        Ok(_) => Err(malformed()),
    };
    (0..row.try_get_u16()?).map(|_| cell(&mut row)).collect()
}
