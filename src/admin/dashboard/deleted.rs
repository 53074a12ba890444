//! Deleted resources that can still be restored.

use maud::{Markup, html};
use serde_json::Value;

use super::show::{empty_state, items, next_page, table, text, time};
use super::{PageContext, form};
use crate::http::ApiError;

pub async fn tab(context: &PageContext<'_>) -> Result<Markup, ApiError> {
    let deleted = context.get_page("deleted").await?;
    Ok(
        html! { (deleted_table(&deleted, &context.workspace_path(""))) (next_page(context, &deleted)) (workspaces(context).await?) },
    )
}

/// The deleted workspaces. Empty if there are none, or if the caller is not the operator.
pub async fn workspaces(context: &PageContext<'_>) -> Result<Markup, ApiError> {
    let deleted = if context.caller.is_operator() {
        context.get_global("deleted?limit=1000").await?
    } else {
        Value::Null
    };
    Ok(
        html! { @if !items(&deleted).is_empty() { h2 { "Deleted workspaces" } (deleted_table(&deleted, "")) } },
    )
}

/// `path_prefix` is what precedes an item's collection in its admin API path.
fn deleted_table(deleted: &Value, path_prefix: &str) -> Markup {
    let if_empty = empty_state(
        "Nothing to restore",
        "A deleted agent or list of leads is kept here for seven days, with its data.",
    );
    table(
        &["Name", "Among", "Deleted", "Kept until", ""],
        items(deleted),
        if_empty,
        |item| {
            let slug = text(&item["slug"]);
            let collection = text(&item["collection"]);
            let path = format!("{path_prefix}{collection}/{}", text(&item["id"]));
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
