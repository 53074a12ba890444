//! What was deleted, and can still be restored.

use maud::{Markup, html};
use serde_json::Value;

use super::show::{empty, items, next_page, table, text, time};
use super::{PageContext, form};
use crate::http::ApiError;

pub async fn tab(visit: &PageContext<'_>) -> Result<Markup, ApiError> {
    let own = visit.page("deleted").await?;
    Ok(html! { (list(&own, &visit.own(""))) (next_page(visit, &own)) (workspaces(visit).await?) })
}

/// Nothing, unless the operator has some to restore.
pub async fn workspaces(visit: &PageContext<'_>) -> Result<Markup, ApiError> {
    let all = if visit.caller.is_operator() {
        visit.top("deleted?limit=1000").await?
    } else {
        Value::Null
    };
    Ok(html! { @if !items(&all).is_empty() { h2 { "Deleted workspaces" } (list(&all, "")) } })
}

/// `within` starts the items' paths in the admin API.
fn list(all: &Value, within: &str) -> Markup {
    let none = empty(
        "Nothing to restore",
        "A deleted agent or list of leads is kept here for seven days, with its data.",
    );
    table(
        &["Name", "Among", "Deleted", "Kept until", ""],
        items(all),
        none,
        |item| {
            let (slug, collection) = (text(&item["slug"]), text(&item["collection"]));
            let path = format!("{within}{collection}/{}", text(&item["id"]));
            html! {
                td { (slug) } td { (collection.replace('-', " ")) } td { (time(&item["deleted_at"])) } td { (time(&item["restorable_until"])) }
                td.n {
                    (form::button("Restore", &format!("POST {path}/restore")))
                    (form::delete("Erase", &format!("{path}?purge"), &format!("All data of {slug} is erased now. This cannot be undone."), None))
                }
            }
        },
    )
}
