//! One connection to a workspace's database, written directly on PostgreSQL's wire protocol.
//!
//! Drivers buffer whatever the server sends, and use the binary format. Agents' SQL needs the
//! opposite. Every message must be bounded, because one value or notice can be a gigabyte. Values
//! must be text in both directions, because text is the only format that every type has.

use std::io;
use std::ops::ControlFlow;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use postgres_protocol::message::frontend;
use postgres_protocol::{IsNull, Oid};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use super::DbError;
use super::error::SqlError;
use crate::store::Io;

/// The part of a message beyond this length is read and discarded.
pub const MAX_MESSAGE_LEN: usize = 1 << 20;
const PORTAL: &str = "toolgate";

/// The type bytes of the messages that the server sends.
pub mod backend {
    pub const BACKEND_KEY_DATA: u8 = b'K';
    pub const COPY_BOTH_RESPONSE: u8 = b'W';
    pub const COPY_IN_RESPONSE: u8 = b'G';
    pub const COPY_OUT_RESPONSE: u8 = b'H';
    pub const DATA_ROW: u8 = b'D';
    pub const ERROR_RESPONSE: u8 = b'E';
    pub const PARAMETER_DESCRIPTION: u8 = b't';
    pub const PORTAL_SUSPENDED: u8 = b's';
    pub const READY_FOR_QUERY: u8 = b'Z';
    pub const ROW_DESCRIPTION: u8 = b'T';
}

pub struct PgConn {
    stream: BufReader<Box<dyn Io>>,
    pub pid: i32,
    /// Statements to run before each transaction, in place of the settings that a pooler has dropped.
    pub setup: String,
    /// Whether the server has responded to everything that was sent. If it has not, the connection
    /// can only be closed.
    pub is_ready: bool,
}

/// The parameter types and result columns of a prepared statement.
#[derive(Default)]
pub struct Shape {
    pub params: Vec<Oid>,
    pub columns: Vec<(String, Oid)>,
}

#[derive(Clone, Copy)]
pub struct Caps {
    pub rows: usize,
    /// Whether to run the statement to its end, counting the rows beyond the limits. A write must
    /// do that before it can be committed.
    pub finishes: bool,
}

#[derive(Default)]
pub struct Fetched {
    pub rows: Vec<Vec<Option<Bytes>>>,
    /// The number of rows. With [`Caps::finishes`], it includes those beyond the limits.
    pub count: u64,
    pub is_cut: bool,
}

/// A message from the server, read up to [`MAX_MESSAGE_LEN`] bytes.
struct Message {
    kind: u8,
    body: Bytes,
    /// The number of bytes that follow `body` and are still to be read.
    unread_len: u64,
}

pub(super) fn malformed() -> io::Error {
    io::Error::other("the server sent something unexpected")
}

impl PgConn {
    pub fn new(stream: Box<dyn Io>) -> Self {
        Self {
            stream: BufReader::new(stream),
            pid: 0,
            setup: String::new(),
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

    async fn read_message(&mut self) -> io::Result<Message> {
        let kind = self.stream.read_u8().await?;
        // The length includes its own four bytes.
        let len = self.stream.read_u32().await?.saturating_sub(4) as usize;
        let mut body = vec![0; len.min(MAX_MESSAGE_LEN)];
        self.stream.read_exact(&mut body).await?;
        Ok(Message {
            kind,
            body: body.into(),
            unread_len: len.saturating_sub(MAX_MESSAGE_LEN) as u64,
        })
    }

    async fn skip(&mut self, len: u64) -> io::Result<()> {
        let mut unread = (&mut self.stream).take(len);
        tokio::io::copy_buf(&mut unread, &mut tokio::io::sink()).await?;
        Ok(())
    }

    /// Passes each message to `handle` until the server is ready for a query, or until `handle`
    /// breaks. If the server reported errors on the way to being ready, returns the first.
    pub async fn read_until_ready(
        &mut self,
        mut handle: impl FnMut(u8, Bytes) -> io::Result<ControlFlow<()>>,
    ) -> Result<(), DbError> {
        let mut first_error = None;
        loop {
            let message = match self.read_message().await {
                Ok(message) => message,
                // The server closes the connection after a fatal error, which is the better cause.
                Err(io_error) => return Err(first_error.unwrap_or(io_error.into())),
            };
            match message.kind {
                backend::READY_FOR_QUERY => {
                    self.is_ready = true;
                    return match first_error {
                        Some(error) => Err(error),
                        None => Ok(()),
                    };
                }
                backend::ERROR_RESPONSE => {
                    if first_error.is_none() {
                        first_error = Some(DbError::Sql(SqlError::read(&message.body)));
                    }
                }
                backend::COPY_IN_RESPONSE
                | backend::COPY_OUT_RESPONSE
                | backend::COPY_BOTH_RESPONSE => {
                    return Err(DbError::Invalid(
                        "COPY cannot be used here; use SELECT or an insert".into(),
                    ));
                }
                kind => {
                    let flow = handle(kind, message.body)?;
                    if flow.is_break() {
                        return Ok(());
                    }
                }
            }
            self.skip(message.unread_len).await?;
        }
    }

    /// Runs any number of statements, and discards their rows. Only for toolgate's own SQL.
    pub async fn batch(&mut self, sql: &str) -> Result<(), DbError> {
        self.send(|out| frontend::query(sql, out)).await?;
        self.read_until_ready(|_, _| Ok(ControlFlow::Continue(())))
            .await
    }

    /// Prepares exactly one statement, for [`PgConn::execute`] to run.
    pub async fn prepare(&mut self, name: &str, sql: &str) -> Result<Shape, DbError> {
        self.send(|out| {
            frontend::close(b'S', name, out)?;
            frontend::parse(name, sql, [], out)?;
            frontend::describe(b'S', name, out)?;
            frontend::sync(out);
            Ok(())
        })
        .await?;
        let mut shape = Shape::default();
        self.read_until_ready(|kind, body| {
            match kind {
                backend::PARAMETER_DESCRIPTION => shape.params = parse_parameter_types(body)?,
                backend::ROW_DESCRIPTION => shape.columns = parse_columns(body)?,
                _ => {}
            }
            Ok(ControlFlow::Continue(()))
        })
        .await?;
        Ok(shape)
    }

    /// Runs a prepared statement, which must happen inside a transaction. The returned rows total at
    /// most [`MAX_MESSAGE_LEN`] bytes.
    pub async fn execute(
        &mut self,
        name: &str,
        params: &[Option<String>],
        caps: Caps,
    ) -> Result<Fetched, DbError> {
        let write_param = |param: &Option<String>, out: &mut BytesMut| match param {
            Some(text) => {
                out.put_slice(text.as_bytes());
                Ok(IsNull::No)
            }
            None => Ok(IsNull::Yes),
        };
        self.send(|out| {
            frontend::close(b'P', PORTAL, out)?;
            frontend::bind(PORTAL, name, [], params, write_param, [], out)
                .map_err(|_| io::Error::other("too many values"))?;
            // One extra row shows whether the result was truncated.
            frontend::execute(PORTAL, caps.rows as i32 + 1, out)?;
            frontend::sync(out);
            Ok(())
        })
        .await?;

        let mut fetched = Fetched::default();
        let mut bytes_left = MAX_MESSAGE_LEN;
        let mut is_suspended = false;
        self.read_until_ready(|kind, body| {
            match kind {
                backend::PORTAL_SUSPENDED => is_suspended = true,
                backend::DATA_ROW => {
                    fetched.count += 1;
                    let fits = body.len() < bytes_left;
                    bytes_left = bytes_left.saturating_sub(body.len());
                    if !fits || fetched.rows.len() == caps.rows {
                        fetched.is_cut = true;
                    }
                    if !fetched.is_cut {
                        fetched.rows.push(parse_cells(body)?);
                    }
                    if !fits && !caps.finishes {
                        return Ok(ControlFlow::Break(()));
                    }
                }
                _ => {}
            }
            Ok(ControlFlow::Continue(()))
        })
        .await?;
        if is_suspended && caps.finishes {
            fetched.count += self.skip_remaining_rows().await?;
        }
        Ok(fetched)
    }

    /// Runs the suspended statement to its end without fetching its rows, and returns their number.
    async fn skip_remaining_rows(&mut self) -> Result<u64, DbError> {
        self.send(|out| frontend::query(&format!("MOVE ALL IN {PORTAL}"), out))
            .await?;
        let mut count = 0;
        self.read_until_ready(|_, body| {
            count += parse_move_count(&body).unwrap_or_default();
            Ok(ControlFlow::Continue(()))
        })
        .await?;
        Ok(count)
    }
}

fn parse_parameter_types(mut body: Bytes) -> io::Result<Vec<Oid>> {
    let count = body.try_get_u16()?;
    let mut types = Vec::new();
    for _ in 0..count {
        types.push(body.try_get_u32()?);
    }
    Ok(types)
}

/// The name and type of each column in a `RowDescription`.
fn parse_columns(mut body: Bytes) -> io::Result<Vec<(String, Oid)>> {
    let count = body.try_get_u16()?;
    let mut columns = Vec::new();
    for _ in 0..count {
        let name_len = memchr::memchr(0, &body).ok_or_else(malformed)?;
        let name = body.split_to(name_len);
        let _nul = body.try_get_u8()?;
        let _table = body.try_get_u32()?;
        let _column_number = body.try_get_u16()?;
        let type_oid = body.try_get_u32()?;
        let _size_modifier_and_format = body.try_get_u64()?;
        columns.push((String::from_utf8_lossy(&name).into_owned(), type_oid));
    }
    Ok(columns)
}

/// The values in a `DataRow`.
fn parse_cells(mut row: Bytes) -> io::Result<Vec<Option<Bytes>>> {
    let count = row.try_get_u16()?;
    let mut cells = Vec::new();
    for _ in 0..count {
        let len = row.try_get_i32()?;
        let cell = match usize::try_from(len) {
            // A negative length means NULL.
            Err(_) => None,
            Ok(len) if len <= row.len() => Some(row.split_to(len)),
            Ok(_) => return Err(malformed()),
        };
        cells.push(cell);
    }
    Ok(cells)
}

/// The number in the command tag `MOVE n`.
fn parse_move_count(tag: &[u8]) -> Option<u64> {
    let count = str::from_utf8(tag.strip_prefix(b"MOVE ")?).ok()?;
    count.trim_end_matches('\0').parse().ok()
}
