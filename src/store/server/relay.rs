//! A Unix socket that only this process may use, and whose connections are passed on to PostgreSQL.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::BufMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;
use uuid::Uuid;

use super::login::{
    AUTH_CLEARTEXT_PASSWORD, AUTH_OK, AUTHENTICATION, ERROR_RESPONSE, LoginError, read_body,
};
use super::{Io, Server};
use crate::http::boxed;

const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
const BUFFER_LEN: usize = 16 << 10;

/// Returns the socket's folder, as a PostgreSQL client takes it.
pub fn start(server: Arc<Server>) -> io::Result<PathBuf> {
    let folder = new_folder()?;
    let listener = UnixListener::bind(folder.join(format!(".s.PGSQL.{}", server.port)))?;
    tokio::spawn(boxed(async move {
        loop {
            match listener.accept().await {
                Ok((client, _)) if is_this_process(&client) => {
                    tokio::spawn(boxed(pass_on(client, Arc::clone(&server))));
                }
                Ok(_) => {}
                // There may be no file descriptor left.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }));
    Ok(folder)
}

/// On Linux the socket is an abstract one, which needs no writable folder.
fn new_folder() -> io::Result<PathBuf> {
    let name = format!("toolgate-{}", Uuid::new_v4().as_u64_pair().1);
    if cfg!(target_os = "linux") {
        return Ok(format!("\0{name}").into());
    }
    let folder = std::env::temp_dir().join(name);
    std::fs::create_dir(&folder)?;
    Ok(folder)
}

/// With a client certificate, reaching the server is as good as a password.
fn is_this_process(client: &UnixStream) -> bool {
    let pid = client.peer_cred().ok().and_then(|peer| peer.pid());
    pid == Some(std::process::id().cast_signed())
}

async fn pass_on(mut client: UnixStream, server: Arc<Server>) -> io::Result<()> {
    match timeout(DIAL_TIMEOUT, connect(&mut client, &server)).await? {
        Ok(mut server) => {
            copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER_LEN, BUFFER_LEN).await?;
        }
        Err(cause) => {
            client
                .write_all(&message(ERROR_RESPONSE, &error_fields(&cause)))
                .await?;
            // The client reads only after it has written.
            timeout(
                DIAL_TIMEOUT,
                tokio::io::copy(&mut client, &mut tokio::io::sink()),
            )
            .await??;
        }
    }
    Ok(())
}

/// Only whoever has the TLS session can bind a login to it. So for that, the relay asks its client for the password, and logs in itself.
async fn connect(client: &mut UnixStream, server: &Server) -> Result<Box<dyn Io>, LoginError> {
    if !server.tls.binds_channel {
        return Ok(server.dial().await?.stream);
    }
    let parameters = read_body(client).await?;
    client
        .write_all(&message(
            AUTHENTICATION,
            &AUTH_CLEARTEXT_PASSWORD.to_be_bytes(),
        ))
        .await?;
    let _kind = client.read_u8().await?;
    let password = read_body(client).await?;
    let password = password.strip_suffix(b"\0").unwrap_or(&password);
    // SCRAM takes the user's name from the startup message.
    let stream = server
        .log_in(&with_length(&parameters), "", password)
        .await?;
    client
        .write_all(&message(AUTHENTICATION, &AUTH_OK.to_be_bytes()))
        .await?;
    Ok(stream)
}

/// How a server would report `error`. The code 08001 says that no connection could be made.
fn error_fields(error: &LoginError) -> Vec<u8> {
    match error {
        LoginError::Refused(fields) => fields.to_vec(),
        LoginError::Io(cause) => format!("SFATAL\0VFATAL\0C08001\0M{cause}\0\0").into(),
    }
}

fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [vec![kind], with_length(body)].concat()
}

fn with_length(body: &[u8]) -> Vec<u8> {
    let mut framed = Vec::new();
    framed.put_u32(4 + body.len() as u32);
    framed.put_slice(body);
    framed
}
