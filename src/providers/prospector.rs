//! The prospector: lists of leads that a tool fills and an agent works through.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::Connection;

use super::lookup;
use crate::config::{FieldName, LeadList};
use crate::mcp::{Failure, FailureCode};
use crate::store::BEGIN_WRITE;
use crate::store::resources::{Collection, Kind};
use crate::tool::{Builtin, Invocation, Toolset, ToolsetBuilder, paging};
use crate::workspace::leads::{Filter, Leads, MergeError, Update, mapping};

pub fn toolset() -> Arc<Toolset> {
    ToolsetBuilder::new("prospector", Arc::new(()))
        .with::<ListLeadLists>()
        .with::<ReadLeads>()
        .with::<Refresh>()
        .with::<UpdateLead>()
        .finish()
}

/// List the workspace's lists of leads, with how many leads have each status.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListLeadLists {
    /// How many to return. The default is 25.
    #[schemars(range(min = 1, max = 100))]
    limit: Option<u16>,
    /// The `next_cursor` of the page before.
    cursor: Option<String>,
}

impl Builtin for ListLeadLists {
    const NAME: &str = "agnt_prospect_lists";
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let paging = paging::<String>(self.limit, self.cursor.as_deref())?;
        let db = &mut *invocation.db().await?;
        let lists = Collection::of(invocation.agent.workspace.0, Kind::LeadList);
        let after = paging.after.as_deref().unwrap_or_default();
        let rows = lists
            .page(&mut *db, after, Some(paging.fetch_limit()))
            .await?;
        let mut items = Vec::new();
        for row in rows {
            let LeadList {
                description,
                tool,
                key,
                ..
            } = row.body()?;
            let statuses = Leads(row.id).statuses(db).await?;
            items.push(json!({
                "list": row.slug,
                "description": description,
                "tool": tool,
                "key_field": key,
                "statuses": Value::from_iter(statuses),
            }));
        }
        let page = paging.page(items, |item: &Value| {
            item["list"].as_str().unwrap_or_default().to_owned()
        });
        Ok(json!(page))
    }
}

/// Read the leads of a list, in order of their keys. Filters ignore letter case, and all must hold.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadLeads {
    /// From agnt_prospect_lists.
    list: String,
    /// Only leads with this status. A lead starts as "new".
    status: Option<String>,
    /// Only leads with this text in a field or in their notes.
    search: Option<String>,
    /// Only leads whose fields have exactly these values, such as {"country": "Norway"}.
    fields: Option<BTreeMap<String, String>>,
    /// How many to return. The default is 25.
    #[schemars(range(min = 1, max = 100))]
    limit: Option<u16>,
    /// The `next_cursor` of the page before.
    cursor: Option<String>,
}

impl Builtin for ReadLeads {
    const NAME: &str = "agnt_prospect_leads";
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let paging = paging::<String>(self.limit, self.cursor.as_deref())?;
        let mut fields = BTreeMap::new();
        for (name, text) in self.fields.unwrap_or_default() {
            let name = FieldName::for_data(&name).map_err(Failure::invalid_arguments)?;
            fields.insert(name, text);
        }
        let filter = Filter {
            status: self.status.as_deref(),
            search: self.search.as_deref(),
            fields,
        };
        let db = &mut *invocation.db().await?;
        let list = lookup::find(db, invocation.agent, Kind::LeadList, &self.list).await?;
        let listing =
            Leads(list.id).listing(&filter, paging.after.as_deref(), paging.fetch_limit());
        let leads = listing.fetch(db).await?;
        let page = paging.page(leads, |lead| lead.key.clone());
        Ok(json!(page))
    }
}

/// Fetch a list's leads again, by calling its tool as you, at that tool's price. New leads are added, and known ones
/// keep their status and notes.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Refresh {
    /// From agnt_prospect_lists.
    list: String,
}

impl Builtin for Refresh {
    const NAME: &str = "agnt_prospect_refresh";
    const IS_READ_ONLY: bool = false;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let Invocation { agent, host, .. } = invocation;
        let mut db = invocation.db().await?;
        let row = lookup::find(&mut db, agent, Kind::LeadList, &self.list).await?;
        // Release the connection before the tool call, which may wait for approval.
        drop(db);
        let mut list: LeadList = row.body()?;
        let Some(tool) = list.tool.take() else {
            return Err(Failure::invalid_arguments(
                "this list is imported, and has no tool to call",
            ));
        };
        let arguments = std::mem::take(&mut list.arguments);
        let outcome = host
            .call(tool.as_str().into(), arguments.into(), None)
            .await;
        // Nothing has been changed so far, so it can start again from the top.
        let output = outcome.map_err(|failure| failure.suspending(Self::NAME, String::new))?;

        let unchanged = |cause| {
            Failure::new(
                FailureCode::UpstreamError,
                format!("the list was not changed: {cause}"),
            )
        };
        let mapping_task = tokio::task::spawn_blocking(move || mapping::leads_of(&list, &output));
        let mapped = mapping_task
            .await
            .map_err(|error| unchanged(error.to_string()))?;
        let found = mapped.map_err(unchanged)?;

        let mut db = invocation.db().await?;
        let mut transaction = db.begin_with(BEGIN_WRITE).await?;
        let mut merged = match Leads(row.id).merge(&mut transaction, &found.leads).await {
            Ok(merged) => json!(merged),
            Err(MergeError::Database(error)) => return Err(error.into()),
            Err(error) => return Err(unchanged(error.to_string())),
        };
        transaction.commit().await?;
        merged["skipped"] = found.skipped.into();
        Ok(merged)
    }
}

/// Set a lead's status or notes. What you leave out stays as it is.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct UpdateLead {
    /// From agnt_prospect_lists.
    list: String,
    /// The lead's `key`, from agnt_prospect_leads.
    key: String,
    /// A word or two, such as "contacted". Use those that the list already has.
    #[schemars(length(min = 1))]
    status: Option<String>,
    /// Replaces the notes, so include what should stay.
    notes: Option<String>,
}

impl Builtin for UpdateLead {
    const NAME: &str = "agnt_prospect_update_lead";
    const IS_READ_ONLY: bool = false;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        if self.status.is_none() && self.notes.is_none() {
            return Err(Failure::invalid_arguments("give `status` or `notes`"));
        }
        let update = Update::new(&self.key, [])
            .and_then(|update| update.marked(self.status.as_deref(), self.notes.as_deref()))
            .map_err(|error| Failure::invalid_arguments(format!("the lead {error}")))?;
        let db = &mut *invocation.db().await?;
        let list = lookup::find(db, invocation.agent, Kind::LeadList, &self.list).await?;
        match Leads(list.id).edit(db, &update).await? {
            Some(lead) => Ok(json!(lead)),
            None => Err(Failure::not_found(
                "the list has no lead with that key; agnt_prospect_leads has their keys",
            )),
        }
    }
}
