//! The pages, and which path is which page.

mod agent;
mod agent_settings;
mod audit;
mod case;
mod chart;
mod credits;
mod deleted;
mod files;
mod import;
mod inbox;
mod keys;
mod leads;
mod overrides;
mod overview;
mod people;
mod rules;
mod schema_form;
mod server_changes;
mod site_usage;
mod sites;
mod skills;
mod source_settings;
mod source_type;
mod sources;
mod try_tool;
mod usage;
mod user;
mod webhooks;
mod workspace;

use maud::html;

pub use usage::{EXPORT_PATH, export as export_usage};

use super::context::PageContext;
use super::layout::{Page, tabs};
use crate::config::Role;
use crate::http::ApiError;
use source_type::SourceType;

const USAGE_TABS: [(&str, &str); 3] = [
    ("", "Calls"),
    ("/ledger", "Credits"),
    ("/audit", "Audit log"),
];
const WORKSPACE_TABS: [(&str, &str); 7] = [
    ("", "Files"),
    ("/skills", "Skills"),
    ("/lead-lists", "Leads"),
    ("/webhooks", "Webhooks"),
    ("/keys", "Keys"),
    ("/deleted", "Deleted"),
    ("/settings", "Settings"),
];

pub async fn render(context: &PageContext<'_>) -> Result<Page, ApiError> {
    let segments = context.path.split('/').skip(2);
    let segments: Vec<_> = segments.filter(|segment| !segment.is_empty()).collect();
    if !context.has_workspace() {
        return workspace::new_page(context).await;
    }
    if let Some(own) = context.caller.user()
        && (segments == ["me"] || context.caller.role() == Role::User)
    {
        return user::page(context, &own.0.to_string()).await;
    }
    match segments[..] {
        ["people"] => people::users(context).await,
        ["people", "members"] => Ok(people::members(context)),
        ["people", "login"] => people::login(context).await,
        ["people", "users", id] => user::page(context, id).await,
        [] => overview::page(context).await,
        ["inbox"] => inbox::waiting(context).await,
        ["inbox", collection] => inbox::history(context, collection).await,
        ["agents"] => agent::list_page(context).await,
        ["agents", name] => agent::activity(context, name).await,
        ["agents", name, "settings"] => agent_settings::page(context, Some(name)).await,
        ["agents", name, "rules"] => rules::page(context, name).await,
        ["agents", name, "connect"] => agent::connect(context, name).await,
        ["agents", name, "try"] => try_tool::page(context, name).await,
        ["apis"] => sources::data_apis(context).await,
        ["connections"] => sources::connections(context).await,
        ["servers", name, "changes"] => server_changes::page(context, name).await,
        ["sites"] => sites::list_page(context).await,
        ["sites", name] => sites::detail_page(context, name).await,
        ["usage", ref tab @ ..] => usage_page(context, tab).await,
        ["workspace", ref tab @ ..] => workspace_page(context, tab).await,
        ["workspaces"] => workspace::list_page(context).await,
        ["new", "workspace"] => workspace::new_page(context).await,
        ["new", "agent"] => agent_settings::page(context, None).await,
        ["new", "api"] => {
            context.caller.must_be_operator("edit data APIs")?;
            Ok(sources::new_page(context, SourceType::DataApi))
        }
        ["new", "connection"] => Ok(sources::new_page(context, SourceType::Connection)),
        ["new", "import"] => Ok(import::page(context)),
        ["new", "server"] => Ok(sources::new_page(context, SourceType::Server)),
        [section, name] => sources::detail_page(context, source_type(section)?, name).await,
        [section, name, "override"] => overrides::page(context, source_type(section)?, name).await,
        _ => Err(not_found()),
    }
}

fn source_type(section: &str) -> Result<SourceType, ApiError> {
    SourceType::at(section).ok_or_else(not_found)
}

async fn usage_page(context: &PageContext<'_>, tab: &[&str]) -> Result<Page, ApiError> {
    let body = match tab {
        [] => usage::tab(context).await?,
        ["ledger"] => credits::tab(context).await?,
        ["audit"] => audit::tab(context).await?,
        _ => return Err(not_found()),
    };
    let tabs = tabs(context, "usage", &USAGE_TABS, &tab_path(tab));
    Ok(Page::new("usage", "Usage", html! { (tabs) (body) }))
}

async fn workspace_page(context: &PageContext<'_>, tab: &[&str]) -> Result<Page, ApiError> {
    let body = match tab {
        [] => files::tab(context).await?,
        ["skills"] => skills::tab(context).await?,
        ["skills", name] => skills::detail(context, name).await?,
        ["lead-lists"] => leads::tab(context).await?,
        ["lead-lists", name] => leads::detail(context, name).await?,
        ["webhooks"] => webhooks::tab(context).await?,
        ["webhooks", name] => webhooks::detail(context, name).await?,
        ["keys"] => keys::tab(context).await?,
        ["deleted"] => deleted::tab(context).await?,
        ["settings"] => workspace::settings(context),
        _ => return Err(not_found()),
    };
    let tabs = tabs(context, "workspace", &WORKSPACE_TABS, &tab_path(tab));
    Ok(Page::new("workspace", "Workspace", html! { (tabs) (body) }))
}

fn tab_path(segments: &[&str]) -> String {
    segments
        .first()
        .map(|tab| format!("/{tab}"))
        .unwrap_or_default()
}

fn not_found() -> ApiError {
    ApiError::not_found("there is no such page")
}

pub fn error_page(context: &PageContext<'_>, error: &ApiError) -> Page {
    let title = error.status.canonical_reason().unwrap_or_default();
    let body =
        html! { .empty { p { (error) } a.button href=(context.url("")) { "Go to the overview" } } };
    Page::new("none", title, body)
}
