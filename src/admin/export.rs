//! Streams a CSV file page by page. Between pages it holds no database connection, so a slow reader delays nobody.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream;
use sqlx::PgPool;
use tokio::sync::mpsc;

use super::content::CsvFile;
use super::limits::Limits;
use super::{Admin, Caller};
use crate::config::WorkspaceId;
use crate::http::{ApiError, RequestId, boxed, csv_response, offload};

pub trait Pages: Send + 'static {
    /// The next rows as CSV lines. They are empty after the last row.
    fn next<'a>(&'a mut self, pool: &'a PgPool) -> BoxFuture<'a, Result<Vec<u8>, ApiError>>;
}

struct Export {
    pages: Box<dyn Pages>,
    pool: PgPool,
    limits: Arc<Limits>,
    caller: WorkspaceId,
}

impl Admin {
    /// The first page is read at once, so that an error there still has a status. A later one aborts the response.
    pub(super) async fn export_csv(
        &self,
        caller: &Caller,
        mut header: Vec<u8>,
        pages: impl Pages,
    ) -> Result<CsvFile, ApiError> {
        let permit = self.limits.export(caller.workspace())?;
        let mut export = Export {
            pages: Box::new(pages),
            pool: self.store().pool.clone(),
            limits: Arc::clone(&self.limits),
            caller: caller.workspace(),
        };
        header.extend(export.pages.next(&export.pool).await?);
        let (sender, mut receiver) = mpsc::channel(1);
        tokio::spawn(boxed(RequestId::inherit(offload::blocking(async move {
            let mut page = Ok(export.count(header));
            loop {
                if page.as_ref().is_ok_and(Bytes::is_empty) {
                    break;
                }
                let has_failed = page.is_err();
                let has_reader = sender.send(page.map_err(io::Error::other)).await.is_ok();
                if has_failed || !has_reader {
                    break;
                }
                page = export.next_page().await;
            }
            drop(permit);
        }))));
        let lines = stream::poll_fn(move |context| receiver.poll_recv(context));
        Ok(CsvFile(csv_response(lines)))
    }
}

impl Export {
    async fn next_page(&mut self) -> Result<Bytes, ApiError> {
        let _permit = self.limits.read(self.caller).await?;
        let lines = self.pages.next(&self.pool).await?;
        Ok(self.count(lines))
    }

    fn count(&self, lines: Vec<u8>) -> Bytes {
        match self.limits.buffer_permit(self.caller) {
            Some(permit) => permit.until_sent(lines),
            None => lines.into(),
        }
    }
}
