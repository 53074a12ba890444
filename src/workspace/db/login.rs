//! Logs in to the server that `DATABASE_URL` names, as one of a workspace's roles.

use std::ops::ControlFlow;

use bytes::{Buf, BytesMut};
use postgres_protocol::escape::escape_literal;
use postgres_protocol::message::frontend;

use super::DbError;
use super::error::{SQLSTATE, SqlError};
use super::wire::{PgConn, backend, malformed};
use crate::store::{LoginError, Server};

/// Sent at each login. Startup settings override any default that a role has set for itself.
const SETTINGS: [(&str, &str); 13] = [
    ("application_name", "toolgate workspace"),
    ("client_encoding", "UTF8"),
    ("client_min_messages", "error"),
    ("client_connection_check_interval", "1s"),
    ("DateStyle", "ISO, YMD"),
    ("IntervalStyle", "iso_8601"),
    ("TimeZone", "UTC"),
    ("bytea_output", "hex"),
    ("extra_float_digits", "1"),
    ("standard_conforming_strings", "on"),
    ("default_transaction_read_only", "off"),
    ("statement_timeout", "0"),
    // JIT compilation cannot be interrupted.
    ("jit", "off"),
];

/// With this, PgBouncer refuses settings at login.
const PROTOCOL_VIOLATION: &str = "08P01";

pub async fn log_in(
    server: &Server,
    database: &str,
    user: &str,
    password: &str,
    settings: &[(&str, &str)],
) -> Result<PgConn, DbError> {
    let settings = [&SETTINGS, settings].concat();
    let mut conn = match start(server, database, user, password, &settings).await {
        Err(DbError::Sql(error)) if error.field(SQLSTATE) == Some(PROTOCOL_VIOLATION) => {
            start(server, database, user, password, &[]).await?
        }
        outcome => outcome?,
    };
    // A pooler gives a process id of its own at login, and passes few settings on.
    let pid = backend_pid(&mut conn).await?;
    if pid != conn.pid {
        conn.pid = pid;
        let calls = settings.iter().map(|(name, value)| {
            format!(
                "pg_catalog.set_config('{name}', {}, false)",
                escape_literal(value)
            )
        });
        conn.setup = format!("SELECT {};", Vec::from_iter(calls).join(", "));
    }
    Ok(conn)
}

async fn backend_pid(conn: &mut PgConn) -> Result<i32, DbError> {
    // A row of one value starts with the number of its values and that value's length.
    const VALUE_OFFSET: usize = 6;
    conn.send(|out| frontend::query("SELECT pg_catalog.pg_backend_pid()", out))
        .await?;
    let mut pid = None;
    conn.read_until_ready(|kind, body| {
        if kind == backend::DATA_ROW {
            pid = body
                .get(VALUE_OFFSET..)
                .and_then(|text| str::from_utf8(text).ok()?.parse().ok());
        }
        Ok(ControlFlow::Continue(()))
    })
    .await?;
    Ok(pid.ok_or_else(malformed)?)
}

async fn start(
    server: &Server,
    database: &str,
    user: &str,
    password: &str,
    settings: &[(&str, &str)],
) -> Result<PgConn, DbError> {
    let parameters = [&[("user", user), ("database", database)], settings].concat();
    let mut startup = BytesMut::new();
    frontend::startup_message(parameters, &mut startup)?;
    let mut conn = match server.log_in(&startup, user, password.as_bytes()).await {
        Ok(stream) => PgConn::new(stream),
        Err(LoginError::Refused(body)) => return Err(DbError::Sql(SqlError::read(&body))),
        Err(LoginError::Io(error)) => return Err(error.into()),
    };

    let mut pid = 0;
    conn.read_until_ready(|kind, mut body| {
        if kind == backend::BACKEND_KEY_DATA {
            pid = body.try_get_i32()?;
        }
        Ok(ControlFlow::Continue(()))
    })
    .await?;
    conn.pid = pid;
    Ok(conn)
}
