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
use crate::tool::{Builtin, Family, Invocation, Toolset, page};
use crate::workspace::leads::{Filter, Leads, MergeError, Update, mapping};

pub fn family() -> Arc<Toolset> {
    Family::new("prospector", Arc::new(()))
        .with::<Lists>()
        .with::<Read>()
        .with::<Refresh>()
        .with::<ConfigTransaction>()
        .finish()
}

/// List the workspace's lists of leads, with how many leads have each status.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Lists {
    /// How many to return. The default is 25.
    #[schemars(range(min = 1, max = 100))]
    limit: Option<u16>,
    /// The `next_cursor` of the page before.
    cursor: Option<String>,
}

impl Builtin for Lists {
    const NAME: &str = "agnt_prospect_lists";
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let page = page::<String>(self.limit, self.cursor.as_deref())?;
        let (db, mut items) = (&mut *invocation.services.db.acquire().await?, Vec::new());
        let lists = Collection::of(invocation.agent.workspace.0, Kind::LeadList);
        for row in lists
            .page(
                &mut *db,
                page.after.as_deref().unwrap_or_default(),
                Some(page.wanted()),
            )
            .await?
        {
            let LeadList {
                description,
                tool,
                key,
                ..
            } = row.body()?;
            let statuses = Value::from_iter(Leads(row.id).statuses(db).await?);
            items.push(
                json!({"list": row.slug, "description": description, "tool": tool, "key_field": key, "statuses": statuses}),
            );
        }
        Ok(page.answer(items, |item: &Value| {
            item["list"].as_str().unwrap_or_default().to_owned()
        }))
    }
}

/// Read the leads of a list, in order of their keys. Filters ignore letter case, and all must hold.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Read {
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

impl Builtin for Read {
    const NAME: &str = "agnt_prospect_leads";
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let page = page::<String>(self.limit, self.cursor.as_deref())?;
        let fields = self
            .fields
            .into_iter()
            .flatten()
            .map(|(name, text)| Ok((FieldName::for_data(&name)?, text)));
        let fields = fields
            .collect::<Result<_, String>>()
            .map_err(Failure::invalid_arguments)?;
        let filter = Filter {
            status: self.status.as_deref(),
            search: self.search.as_deref(),
            fields,
        };
        let db = &mut *invocation.services.db.acquire().await?;
        let list = lookup::find(db, invocation.agent, Kind::LeadList, &self.list).await?;
        let leads = Leads(list.id)
            .page(db, &filter, page.after.as_deref(), Some(page.wanted()))
            .await?;
        Ok(page.answer(leads, |lead| lead.key.clone()))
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
        let Invocation {
            agent,
            services,
            host,
            ..
        } = invocation;
        // No connection is held during the call, which may wait for approval.
        let row = lookup::find(
            &mut *services.db.acquire().await?,
            agent,
            Kind::LeadList,
            &self.list,
        )
        .await?;
        let mut list: LeadList = row.body()?;
        let tool = list.tool.take().ok_or_else(|| {
            Failure::invalid_arguments("this list is imported, and has no tool to call")
        })?;
        let result = host
            .call(
                tool.as_str().into(),
                std::mem::take(&mut list.arguments).into(),
            )
            .await?;

        let unchanged = |cause| {
            Failure::new(
                FailureCode::UpstreamError,
                format!("the list was not changed: {cause}"),
            )
        };
        let found = tokio::task::spawn_blocking(move || mapping::leads_of(&list, &result)).await;
        let found = found
            .unwrap_or_else(|error| Err(error.to_string()))
            .map_err(unchanged)?;
        let mut db = services.db.acquire().await?;
        let mut transaction = db.begin_with(BEGIN_WRITE).await?;
        let mut merged = match Leads(row.id).merge(&mut transaction, &found.leads).await {
            Ok(merged) => json!(merged),
            Err(MergeError::Database(error)) => return Err(error.into()),
            Err(full) => return Err(unchanged(full.to_string())),
        };
        transaction.commit().await?;
        merged["skipped"] = found.skipped.into();
        Ok(merged)
    }
}

/// Set a lead's status or notes. What you leave out stays as it is.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ConfigTransaction {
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

impl Builtin for ConfigTransaction {
    const NAME: &str = "agnt_prospect_update_lead";
    const IS_READ_ONLY: bool = false;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        if self.status.is_none() && self.notes.is_none() {
            return Err(Failure::invalid_arguments("give `status` or `notes`"));
        }
        let update = Update::new(&self.key, [])
            .and_then(|update| update.marked(self.status.as_deref(), self.notes.as_deref()));
        let update =
            update.map_err(|fault| Failure::invalid_arguments(format!("the lead {fault}")))?;
        let db = &mut *invocation.services.db.acquire().await?;
        let list = lookup::find(db, invocation.agent, Kind::LeadList, &self.list).await?;
        let lead = Leads(list.id).edit(db, &update).await?;
        Ok(json!(lead.ok_or_else(|| Failure::not_found(
            "the list has no lead with that key; agnt_prospect_leads has their keys"
        ))?))
    }
}
