//! A list's leads: reading, importing, exporting and deleting them.

use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use sqlx::{PgPool, Postgres, Transaction};

use super::content::CsvFile;
use super::export::Pages;
use super::{Admin, Caller, Query, Request};
use crate::config::LeadList;
use crate::http::{ApiError, Page, csv_lines};
use crate::store::BEGIN_WRITE;
use crate::store::audit::{self, AuditEvent};
use crate::store::resources::Resource;
use crate::workspace::leads::{Filter, Lead, Leads, MergeCounts, MergeError, Update, sheet};

/// A lead can take 128 KB.
const EXPORT_PAGE_SIZE: i64 = 250;

#[derive(Serialize, JsonSchema)]
pub struct DeletedLead {
    key: String,
    deleted: bool,
}

fn filter(query: &Query) -> Filter<'_> {
    Filter {
        status: query.text("status"),
        search: query.trimmed("search"),
        ..Filter::default()
    }
}

async fn commit(
    mut transaction: Transaction<'_, Postgres>,
    request: &Request<'_>,
    list: &Resource,
    action: &'static str,
    detail: Value,
) -> sqlx::Result<()> {
    let event = AuditEvent {
        workspace_id: list.workspace_id,
        action,
        target: format!("lead_lists.{}", list.slug),
        detail,
    };
    audit::record(&mut transaction, request.caller.actor(), &[event]).await?;
    transaction.commit().await
}

struct LeadPages {
    leads: Leads,
    columns: sheet::Columns,
    query: Query,
    after: Option<String>,
}

impl Pages for LeadPages {
    fn next<'a>(&'a mut self, pool: &'a PgPool) -> BoxFuture<'a, Result<Vec<u8>, ApiError>> {
        Box::pin(async move {
            let after = self.after.as_deref();
            let listing = self
                .leads
                .listing(&filter(&self.query), after, EXPORT_PAGE_SIZE);
            let page = listing.fetch(pool).await?;
            if let Some(last) = page.last() {
                self.after = Some(last.key.clone());
            }
            csv_lines(page.iter().map(|lead| self.columns.row(lead)))
        })
    }
}

impl Admin {
    pub(super) async fn leads(
        &self,
        list: &Resource,
        query: &Query,
    ) -> Result<Page<Lead>, ApiError> {
        let listing = |after: Option<&String>, limit| {
            Leads(list.id).listing(&filter(query), after.map(String::as_str), limit)
        };
        self.page(query, listing, |lead| lead.key.clone()).await
    }

    pub(super) async fn export_leads(
        &self,
        caller: &Caller,
        list: &Resource,
        query: &Query,
    ) -> Result<CsvFile, ApiError> {
        let leads = Leads(list.id);
        let names = leads
            .field_names(&mut *self.store().pool.acquire().await?)
            .await?;
        let columns = sheet::Columns::new(&list.body()?, &names);
        let header = csv_lines([columns.header()])?;
        let pages = LeadPages {
            leads,
            columns,
            query: query.clone(),
            after: None,
        };
        self.export_csv(caller, header, pages).await
    }

    pub(super) async fn import_leads(
        &self,
        list: &Resource,
        request: Request<'_>,
    ) -> Result<MergeCounts, ApiError> {
        let config: LeadList = list.body()?;
        let is_dry_run = request.query.flag("dry_run")?;
        let names = Leads(list.id)
            .field_names(&mut *self.store().pool.acquire().await?)
            .await?;
        let not_imported =
            |cause: String| ApiError::invalid(format!("nothing was imported: {cause}"));
        let text = request.body.as_str().unwrap_or_default();
        let updates = sheet::read(&config, &names, text).map_err(not_imported)?;
        let mut transaction = self.store().pool.begin_with(BEGIN_WRITE).await?;
        let merged = match Leads(list.id).merge(&mut transaction, &updates).await {
            Ok(merged) => merged,
            Err(MergeError::Database(error)) => return Err(error.into()),
            Err(full) => return Err(not_imported(full.to_string())),
        };
        if !is_dry_run {
            commit(transaction, &request, list, "leads.import", json!(merged)).await?;
        }
        Ok(merged)
    }

    pub(super) async fn delete_lead(
        &self,
        list: &Resource,
        request: Request<'_>,
    ) -> Result<DeletedLead, ApiError> {
        let key = request
            .query
            .text("key")
            .ok_or_else(|| ApiError::invalid("`key` is required"))?;
        let unknown = || ApiError::not_found("the list has no lead with that key");
        let mut transaction = self.store().pool.begin_with(BEGIN_WRITE).await?;
        let lead = Update::new(key, []).map_err(|_| unknown())?;
        let was_removed = Leads(list.id).remove(&mut transaction, &lead).await?;
        if !was_removed {
            return Err(unknown());
        }
        // Without the key, which is often a person's address.
        commit(transaction, &request, list, "leads.delete", json!({})).await?;
        Ok(DeletedLead {
            key: key.to_owned(),
            deleted: true,
        })
    }
}
