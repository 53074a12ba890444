//! One user's agents, accounts, clients and calls. It is all that someone with the role `user` sees.

use maud::{Markup, html};
use serde_json::Value;

use super::agent::budget_left;
use super::{people, usage};
use crate::admin::dashboard::context::PageContext;
use crate::admin::dashboard::form::Form;
use crate::admin::dashboard::layout::Page;
use crate::admin::dashboard::list::List;
use crate::admin::dashboard::show::{
    badge, copyable, count, empty_state, items, list, money, number, text, time,
};
use crate::http::ApiError;

pub async fn page(context: &PageContext<'_>, id: &str) -> Result<Page, ApiError> {
    let user = context.get(&format!("users/{id}")).await?;
    let id = text(&user["id"]);
    let name = text(&user["name"]);
    let is_own = context
        .caller
        .user()
        .is_some_and(|own| own.0.to_string() == id);
    // The style sheet shows such a form's button to every role.
    let class = if is_own { "own" } else { "" };
    let accounts = List::new(context, "account")
        .prefixed("account_")
        .fetch(&format!("accounts?user={id}"))
        .await?;
    let grants = List::new(context, "client")
        .prefixed("client_")
        .fetch(&format!("grants?user={id}"))
        .await?;
    let calls = List::new(context, "call")
        .fetch(&format!("usage?user={id}&limit=25"))
        .await?;
    let totals = context.get(&format!("usage/totals?user={id}")).await?;
    let totals = items(&totals).first().unwrap_or(&Value::Null);

    let no_accounts = empty_state(
        "No accounts",
        "A tool gives a link when it first needs one.",
    );
    let no_clients = empty_state("No clients", "A client is listed once it has signed in.");
    let body = html! {
        p { @if is_own { (name) " " } (people::role_badge(&user)) }
        h2 { "Agents" }
        @if list(&user["agents"]).is_empty() { (empty_state("No agents to sign in to", "An admin turns on Sign-in in an agent's settings.")) } @else {
            .card.stack {
                p.muted { "Paste one of these into an MCP client." }
                @for agent in list(&user["agents"]) {
                    (copyable(text(&agent["slug"]), text(&agent["mcp_url"])))
                    @for budget in list(&agent["budget_status"]) { small { "Budget left: " (budget_left(budget)) } }
                }
            }
        }
        h2 { "Accounts" }
        (accounts.table(&["Source", "Status", "Connected", ""], no_accounts, |account| account_cells(context, account, class)))
        h2 { "Clients" }
        (grants.table(&["Client", "Agent", "Signed in", "Ends", ""], no_clients, |grant| grant_cells(context, grant, class)))
        h2 { "Calls" }
        p.muted { (count(number(&totals["calls"]))) " in all, which cost " (money(&totals["cost_cents"])) }
        .one-user { (calls.rows(&usage::HEADINGS, empty_state("No calls", ""), usage::cells)) }
    };
    if is_own {
        return Ok(Page::new("me", "My access", body));
    }
    let consequence = "Their keys, clients, accounts and memories are deleted for good. Their calls stay in the log. \
        They can come back with nothing as long as they are a member, or an application names them.";
    let remove = Form::new("DELETE", &context.api_path(&format!("users/{id}")))
        .ask(format!("Remove {name}?"), consequence)
        .done(format!("Removed {name}."))
        .then_open(context.url("people"));
    Ok(Page::new("people", name, body).actions(remove.button("Remove user")))
}

fn account_cells(context: &PageContext<'_>, account: &Value, class: &'static str) -> Markup {
    let source = text(&account["source"]);
    let path = format!(
        "{}/{}/accounts/{}",
        text(&account["collection"]),
        text(&account["source_id"]),
        text(&account["user_id"])
    );
    let disconnect = Form::new("DELETE", &context.api_path(&path))
        .class(class)
        .ask(format!("Disconnect the account at {source}?"), "toolgate forgets its key or tokens. The next call there gives a link to connect again.")
        .done(format!("Disconnected the account at {source}."));
    html! {
        td { (source) }
        td { (badge(if account["connected"] == true { "connected" } else { "not_connected" })) " " span.warn { (text(&account["reason"])) } }
        td { (time(&account["connected_at"])) } td.n { (disconnect.button("Disconnect")) }
    }
}

fn grant_cells(context: &PageContext<'_>, grant: &Value, class: &'static str) -> Markup {
    let client = grant["client_name"]
        .as_str()
        .unwrap_or("A token from an application");
    let disconnect = Form::new(
        "DELETE",
        &context.api_path(&format!("grants/{}", text(&grant["id"]))),
    )
    .class(class)
    .ask(
        format!("Disconnect {client}?"),
        "Its calls are refused at once, until it signs in again.",
    )
    .done(format!("Disconnected {client}."));
    html! {
        td { (client) div.muted { (text(&grant["redirect_uri"])) } } td { (text(&grant["agent"])) }
        td { (time(&grant["created_at"])) } td { (time(&grant["expires_at"])) } td.n { (disconnect.button("Disconnect")) }
    }
}
