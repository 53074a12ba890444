//! A list's leads: reading, importing, exporting and deleting them.

use serde_json::{Value, json};
use sqlx::{Postgres, Transaction};

use super::{Admin, Query, Request};
use crate::config::LeadList;
use crate::http::{ApiError, Response, csv_response};
use crate::store::BEGIN_WRITE;
use crate::store::audit::{self, AuditEvent};
use crate::store::resources::Resource;
use crate::workspace::leads::{Filter, Leads, MergeError, Update, sheet};

fn filter(query: &Query) -> Filter<'_> {
    Filter {
        status: query.text("status"),
        search: query.text("search"),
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
    let deed = AuditEvent {
        workspace_id: list.workspace_id,
        action,
        target: format!("lead_lists.{}", list.slug),
        detail,
    };
    audit::record(&mut transaction, request.caller.actor(), &[deed]).await?;
    transaction.commit().await
}

impl Admin {
    pub(super) async fn leads(&self, list: &Resource, query: &Query) -> Result<Value, ApiError> {
        let (page, db) = (
            query.page::<String>()?,
            &mut *self.store().pool.acquire().await?,
        );
        let leads = Leads(list.id)
            .page(
                db,
                &filter(query),
                page.after.as_deref(),
                Some(page.wanted()),
            )
            .await?;
        Ok(page.answer(leads, |lead| lead.key.clone()))
    }

    pub(super) async fn export_leads(
        &self,
        list: &Resource,
        query: &Query,
    ) -> Result<Response, ApiError> {
        let (config, db): (LeadList, _) = (list.body()?, &mut *self.store().read_only().await?);
        let (names, leads) = (
            Leads(list.id).field_names(db).await?,
            Leads(list.id).page(db, &filter(query), None, None).await?,
        );
        tokio::task::block_in_place(|| csv_response(sheet::rows_of(&config, &names, &leads)))
    }

    pub(super) async fn import_leads(
        &self,
        list: &Resource,
        request: Request<'_>,
    ) -> Result<Value, ApiError> {
        let (config, is_dry_run): (LeadList, _) = (list.body()?, request.query.flag("dry_run")?);
        let names = Leads(list.id)
            .field_names(&mut *self.store().pool.acquire().await?)
            .await?;
        let refusal = |cause: String| ApiError::invalid(format!("nothing was imported: {cause}"));
        let text = request.body.as_str().unwrap_or_default();
        let updates =
            tokio::task::block_in_place(|| sheet::read(&config, &names, text)).map_err(refusal)?;
        let mut transaction = self.store().pool.begin_with(BEGIN_WRITE).await?;
        let merged = match Leads(list.id).merge(&mut transaction, &updates).await {
            Ok(merged) => json!(merged),
            Err(MergeError::Database(error)) => return Err(error.into()),
            Err(full) => return Err(refusal(full.to_string())),
        };
        if !is_dry_run {
            commit(transaction, &request, list, "leads.import", merged.clone()).await?;
        }
        Ok(merged)
    }

    pub(super) async fn delete_lead(
        &self,
        list: &Resource,
        request: Request<'_>,
    ) -> Result<Value, ApiError> {
        let key = request
            .query
            .text("key")
            .ok_or_else(|| ApiError::invalid("`key` is required"))?;
        let unknown = || ApiError::not_found("the list has no lead with that key");
        let mut transaction = self.store().pool.begin_with(BEGIN_WRITE).await?;
        if !Leads(list.id)
            .remove(
                &mut transaction,
                &Update::new(key, []).map_err(|_| unknown())?,
            )
            .await?
        {
            return Err(unknown());
        }
        // Without the key, which is often a person's address.
        commit(transaction, &request, list, "leads.delete", json!({})).await?;
        Ok(json!({"key": key, "deleted": true}))
    }
}
