//! The list of workspaces, a new workspace, and a workspace's settings.

use maud::{Markup, html};
use serde_json::Value;

use super::deleted;
use crate::admin::dashboard::context::PageContext;
use crate::admin::dashboard::field::{self, Kind, field};
use crate::admin::dashboard::form::Form;
use crate::admin::dashboard::layout::{Page, workspace_link};
use crate::admin::dashboard::list::List;
use crate::admin::dashboard::show::{empty_state, list, plain_text, text};
use crate::config::Quotas;
use crate::http::ApiError;

pub async fn list_page(context: &PageContext<'_>) -> Result<Page, ApiError> {
    let workspaces = List::new(context, "workspace")
        .fetch_global("workspaces")
        .await?;
    let body = workspaces.table(&["Name", "Data APIs"], empty_state("No workspaces", ""), |workspace| html! {
        td { (workspace_link(text(&workspace["slug"]))) } td.muted { (plain_text(&workspace["data_apis"])) }
    });
    Ok(Page::new("none", "Workspaces", body))
}

/// Also lists the deleted workspaces, because no other page is reachable once the last workspace is deleted.
pub async fn new_page(context: &PageContext<'_>) -> Result<Page, ApiError> {
    context.caller.must_be_operator("create workspaces")?;
    let fields = html! { .fields { (field::slug(&Value::Null)) } .actions { button.primary { "Create workspace" } } };
    let form =
        Form::save("workspaces", &Value::Null).then_open("/dashboard/?workspace={slug}".into());
    let body = html! { (form.class("card").wrap(fields)) (deleted::workspaces(context).await?) };
    let page = Page::new("none", "New workspace", body);
    Ok(page.lead("A workspace holds one team's connections, agents, sites and credits."))
}

pub fn settings(context: &PageContext<'_>) -> Markup {
    let workspace = &context.workspace;
    let is_operator = context.caller.is_operator();
    let input = |name, label| field(workspace, name, label, Kind::Number);
    let default = Quotas::default();
    let operators_fields = html! {
        (input("quotas.database_mb", "Database quota, in MB").with_default(default.database_mb))
        (input("quotas.files_mb", "Files quota, in MB").with_default(default.files_mb))
        (input("quotas.config_mb", "Config quota, in MB").hint(&format!("The default is {}.", Quotas::DEFAULT_CONFIG_MB)))
        (input("quotas.stored_calls_mb", "Stored calls quota, in MB").hint("The default is 1,024."))
        fieldset.field.wide {
            legend { "Features" }
            .chips { (field::list_checkbox("features", "prospector", list(&workspace["features"]).contains(&"prospector".into()))) }
        }
    };
    let fields = html! {
        .fields { (input("low_credits_cents", "Credits count as low below, in cents").hint("The default is 100.")) }
        // A form leaves out what is disabled.
        fieldset.plain disabled[!is_operator] { .fields { (operators_fields) } @if !is_operator { small { "Only the operator sets quotas and features." } } }
        .actions { button.primary { "Save" } }
    };
    let consequence = "Its agents, connections, sites, keys, database and files all go with it. It can be restored for seven days.";
    let delete = Form::delete("workspaces", workspace, "workspace", consequence)
        .then_open("/dashboard".into());
    html! {
        (Form::save("workspaces", workspace).class("card").wrap(fields))
        @if is_operator { .card.row { p { (consequence) } (delete.button("Delete workspace")) } }
    }
}
