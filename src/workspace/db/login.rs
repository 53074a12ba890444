//! Logs in to the server that `DATABASE_URL` names, as one of a workspace's roles.

use std::io;
use std::ops::ControlFlow;

use bytes::Buf;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::escape::escape_literal;
use postgres_protocol::message::frontend;

use super::DbError;
use super::error::{SQLSTATE, SqlError};
use super::wire::{PgConn, backend, malformed};
use crate::store::Server;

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

// The requests in an authentication message.
const AUTH_OK: u32 = 0;
const AUTH_CLEARTEXT_PASSWORD: u32 = 3;
const AUTH_MD5_PASSWORD: u32 = 5;
const AUTH_SASL: u32 = 10;
const AUTH_SASL_CONTINUE: u32 = 11;
const AUTH_SASL_FINAL: u32 = 12;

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
    let mut conn = PgConn::new(server.dial().await?);
    let parameters = [&[("user", user), ("database", database)], settings].concat();
    conn.send(|out| frontend::startup_message(parameters, out))
        .await?;
    authenticate(&mut conn, user, password).await?;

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

/// Responds to the server's authentication requests until it accepts the login.
async fn authenticate(conn: &mut PgConn, user: &str, password: &str) -> Result<(), DbError> {
    let password = password.as_bytes();
    let mut scram = ScramSha256::new(password, ChannelBinding::unsupported());
    loop {
        let (kind, mut body) = conn.receive().await?;
        let request = match kind {
            backend::ERROR_RESPONSE => return Err(DbError::Sql(SqlError::read(&body))),
            backend::AUTHENTICATION => body.try_get_u32().ok(),
            _ => None,
        };
        match request {
            Some(AUTH_OK) => return Ok(()),
            Some(AUTH_CLEARTEXT_PASSWORD) => {
                conn.send(|out| frontend::password_message(password, out))
                    .await?;
            }
            Some(AUTH_MD5_PASSWORD) => {
                let salt = *body.first_chunk().ok_or_else(malformed)?;
                let hash = md5_hash(user.as_bytes(), password, salt);
                conn.send(|out| frontend::password_message(hash.as_bytes(), out))
                    .await?;
            }
            Some(AUTH_SASL) => {
                conn.send(|out| {
                    frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)
                })
                .await?;
            }
            Some(AUTH_SASL_CONTINUE) => {
                scram.update(&body)?;
                conn.send(|out| frontend::sasl_response(scram.message(), out))
                    .await?;
            }
            Some(AUTH_SASL_FINAL) => scram.finish(&body)?,
            _ => {
                let message = "the server must let the roles tg_* log in by password";
                return Err(io::Error::other(message).into());
            }
        }
    }
}
