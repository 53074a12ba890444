//! The lists of data APIs, connections and MCP servers, and the page of one of them.

use std::collections::HashSet;

use maud::{Markup, html};
use serde_json::{Value, json};

use super::source_settings;
use super::source_type::SourceType;
use crate::admin::dashboard::context::PageContext;
use crate::admin::dashboard::form::{self, Form};
use crate::admin::dashboard::layout::Page;
use crate::admin::dashboard::list::List;
use crate::admin::dashboard::show::{
    badge, count, empty_state, items, list, members, number, pluralize, price, text, time,
};
use crate::config::Preset;
use crate::http::ApiError;

/// How a source is doing.
struct Status<'a> {
    /// For a badge.
    name: &'a str,
    cause: &'a str,
    /// What to do about it.
    advice: &'static str,
}

impl<'a> Status<'a> {
    fn of(source: &'a Value) -> Self {
        let oauth = &source["oauth"];
        if let Some(cause) = source["problem"].as_str() {
            return Self {
                name: "broken",
                cause,
                advice: "Correct its settings below.",
            };
        }
        if needs_sign_in(source) {
            let advice = "Press Connect, and sign in at the vendor.";
            return Self {
                name: "not_connected",
                cause: text(&oauth["reason"]),
                advice,
            };
        }
        let name = source["health"]["status"].as_str().unwrap_or("unknown");
        let advice = match name {
            "not_connected" if oauth["redirect_uri"].is_string() => {
                "Disconnect it, and connect it again."
            }
            "not_connected" => "Its credential was refused. Give it a new secret below.",
            "down" if source["command"].is_string() => "Check its command and its sandbox below.",
            "down" => "Check its URL below, and whether the vendor is up.",
            "unknown" => "Nothing has been sent to it since it was saved.",
            _ => "",
        };
        Self {
            name,
            cause: text(&source["health"]["error"]),
            advice,
        }
    }
}

fn needs_sign_in(source: &Value) -> bool {
    // With `per_user`, a shared account is needed only by a server that lists its tools to nobody else.
    let needs_shared_account =
        source["auth"]["per_user"] != true || source["health"]["status"] == "not_connected";
    needs_shared_account
        && source["oauth"]["connected"] == false
        && source["oauth"]["redirect_uri"].is_string()
}

fn link(context: &PageContext<'_>, source_type: SourceType, source: &Value) -> Markup {
    html! { a href=(context.url(&source_type.page_path(source))) { (text(&source["slug"])) } }
}

fn tool_count(source: &Value) -> usize {
    number(&source["tool_count"]) as usize
}

pub async fn data_apis(context: &PageContext<'_>) -> Result<Page, ApiError> {
    let apis = List::new(context, "data API")
        .fetch_global("data-apis")
        .await?;
    let when_new = empty_state(
        "No data APIs are on offer",
        "The operator adds them. For an API with your own key, add a connection.",
    );
    let body = html! {
        (apis.header())
        @if apis.items().is_empty() { (apis.if_empty(when_new)) }
        .tiles { @for api in apis.items() { (data_api_card(context, api)) } }
        (apis.pager())
    };
    let add = html! { @if context.caller.is_operator() { a.button.primary href=(context.url("new/api")) { "Add a data API" } } };
    let page = Page::new("apis", "Data APIs", body);
    Ok(page
        .lead("They need no key of yours, and are paid for in credits.")
        .actions(add))
}

fn data_api_card(context: &PageContext<'_>, api: &Value) -> Markup {
    let name = text(&api["slug"]);
    let mut enabled = list(&context.workspace["data_apis"]).to_vec();
    let is_enabled = enabled.contains(&api["slug"]);
    let mut form = Form::save("workspaces", &context.workspace);
    if is_enabled {
        enabled.retain(|slug| slug != name);
        let question = format!("Disable {name} in {}?", context.slug());
        form = form.ask(
            question,
            "No agent of this workspace can call its tools any more.",
        );
        form = form.with_dry_run().done(format!("Disabled {name}."));
    } else {
        enabled.push(json!(name));
        form = form.done(format!("Enabled {name}."));
    }
    let status = Status::of(api).name;
    html! {
        article.card {
            header {
                h2 { (link(context, SourceType::DataApi, api)) }
                span { @if !matches!(status, "ok" | "unknown") { (badge(status)) " " } @if is_enabled { (badge("enabled")) } }
            }
            p.muted { (pluralize(tool_count(api), "tool")) " · " (price(&api["cost_cents"])) " for each call" }
            (form.wrap(html! {
                (form::hidden_json("data_apis", &json!(enabled)))
                @if is_enabled { button { "Disable" } } @else { button.primary { "Enable" } }
            }))
        }
    }
}

pub async fn connections(context: &PageContext<'_>) -> Result<Page, ApiError> {
    let connections = List::new(context, "connection")
        .fetch("connections")
        .await?;
    let servers = List::new(context, "MCP server")
        .prefixed("server_")
        .fetch("mcp-servers")
        .await?;
    let no_connections = empty_state(
        "No API is connected",
        "All that you need is its OpenAPI document.",
    );
    let no_servers = empty_state(
        "No MCP server is connected",
        "A vendor's server gets the same checks and log as every other tool.",
    );
    let body = html! {
        h2 { "APIs" }
        (connections.table(&["Name", "Health", "Signs in with", "Tools#", "Price#"], no_connections, |source| html! {
            td { (link(context, SourceType::Connection, source)) } td { (badge(Status::of(source).name)) }
            td { (source["auth"]["type"].as_str().unwrap_or("none").replace('_', " ")) }
            td.n { (count(number(&source["tool_count"]))) } td.n { (price(&source["cost_cents"])) }
        }))
        h2 { "MCP servers" }
        (servers.table(&["Name", "Health", "Checked", "Tools#"], no_servers, |server| html! {
            td { (link(context, SourceType::Server, server)) }
            td { (badge(Status::of(server).name)) " " (changes_link(context, server)) }
            td { (time(&server["health"]["checked_at"])) } td.n { (count(number(&server["tool_count"]))) }
        }))
    };
    let add = html! {
        a.button href=(context.url("new/import")) { "Import mcp.json" }
        a.button href=(context.url("new/server")) { "Add an MCP server" }
        a.button.primary href=(context.url("new/connection")) { "Connect an API" }
    };
    let page = Page::new("connections", "Connections", body);
    Ok(page
        .lead("APIs and servers that are called with your own credentials.")
        .actions(add))
}

fn changes_link(context: &PageContext<'_>, server: &Value) -> Markup {
    let waiting = number(&server["health"]["pending_changes"]) as usize;
    let url = context.url(&format!("{}/changes", SourceType::Server.page_path(server)));
    html! { @if waiting > 0 { a.button href=(url) { "Review " (pluralize(waiting, "change")) } } }
}

pub fn new_page(context: &PageContext<'_>, source_type: SourceType) -> Page {
    let has_presets = source_type == SourceType::Connection;
    if let Some(preset) = context
        .query
        .text("preset")
        .and_then(Preset::named)
        .filter(|_| has_presets)
    {
        let form = source_settings::preset_form(context, preset);
        return Page::new(
            source_type.section(),
            format!("Connect {}", preset.title),
            form,
        );
    }
    let form = html! {
        @if has_presets { (source_settings::preset_links(context)) }
        (source_settings::form(context, source_type, &Value::Null))
    };
    Page::new(
        source_type.section(),
        format!("New {}", source_type.noun()),
        form,
    )
}

pub async fn detail_page(
    context: &PageContext<'_>,
    source_type: SourceType,
    name: &str,
) -> Result<Page, ApiError> {
    let collection = source_type.collection(context);
    let source = context
        .get_global(&format!("{collection}/{name}?brief"))
        .await?;
    let path = form::path_of(&collection, &source);
    let tools = context.get_global(&format!("{path}/tools")).await?;
    let may_edit = source_type.may_edit(context);
    let body = html! {
        @if may_edit { (status_card(context, source_type, &path, &source)) }
        h2 { "Tools" }
        (tool_table(context, source_type, &source, items(&tools)))
        @if may_edit { h2 { "Settings" } (source_settings::form(context, source_type, &source)) }
    };
    let name = text(&source["slug"]);
    let refresh = Form::new("POST", &format!("{path}/refresh"))
        .with_dry_run()
        .done(format!("Fetched {name} again."));
    let consequence = "Its tools and its credentials are gone at once, and cannot be restored. \
        Agents keep their lists of tools, and so would get those of a new source with this name.";
    let delete = Form::delete(&collection, &source, source_type.noun(), consequence)
        .then_open(context.url(source_type.section()));
    let actions = html! {
        @if may_edit {
            @if source_type == SourceType::Server || source["openapi"]["url"].is_string() { (refresh.button("Fetch again")) }
            (delete.button("Delete"))
        }
    };
    Ok(Page::new(source_type.section(), name, body).actions(actions))
}

fn status_card(
    context: &PageContext<'_>,
    source_type: SourceType,
    path: &str,
    source: &Value,
) -> Markup {
    let status = Status::of(source);
    let name = text(&source["slug"]);
    let connect = format!("{path}/connect");
    let mut disconnect = Form::new("DELETE", &connect)
        .ask(
            format!("Disconnect {name}?"),
            "Its calls fail until someone connects it again.",
        )
        .done(format!("Disconnected {name}."));
    if source_type != SourceType::DataApi {
        // The agents that would lose its tools are those that depend on its grant.
        disconnect = disconnect.with_check(format!("DELETE {path}?dry_run"));
    }
    html! {
        #status.card.row.broken[matches!(status.name, "broken" | "not_connected" | "down")] data-live {
            div {
                p { strong { "Health " } (badge(status.name)) @if source["oauth"]["connected"] == true { " " strong { "OAuth " } (badge("connected")) } }
                @if !status.cause.is_empty() { p.prose { (status.cause) } }
                @if !status.advice.is_empty() { p.muted { (status.advice) } }
                @for warning in list(&source["health"]["warnings"]) { p.warn.prose { (text(warning)) } }
                @if let Some(stderr) = source["health"]["stderr"].as_str() {
                    details #stderr open[status.name == "down"] { summary { "The end of its error output" } pre tabindex="0" { (stderr) } }
                }
            }
            .actions {
                (changes_link(context, source))
                @if source["oauth"]["connected"] == true { (disconnect.button("Disconnect")) }
                @else if needs_sign_in(source) { (Form::new("POST", &connect).class("actions").button("Connect")) }
            }
        }
    }
}

fn tool_table(
    context: &PageContext<'_>,
    source_type: SourceType,
    source: &Value,
    tools: &[Value],
) -> Markup {
    let override_url = |key: &str| {
        context.url_with(
            &format!("{}/override", source_type.page_path(source)),
            &[("key", key)],
        )
    };
    let keys_in_use: HashSet<_> = tools
        .iter()
        .map(|tool| text(&tool["override_key"]))
        .collect();
    let overridden = members(&source["overrides"]).map(|(key, _)| key.as_str());
    let idle_keys: Vec<_> = overridden
        .filter(|key| !keys_in_use.contains(key))
        .collect();
    let tools = List::new(context, "tool").of_tools(tools, 10);
    let when_new = empty_state("It has no tools yet", "They appear once it can be reached.");
    let rows = tools.rows(&["Tool", "Does", "Tokens#", "Price#", ""], when_new, |tool| html! {
        @let key = text(&tool["override_key"]);
        td { code { (text(&tool["name"])) } @if source["overrides"].get(key).is_some() { " " (badge("customized")) } }
        td.muted { (text(&tool["description"])) }
        td.n { (count(number(&tool["tokens"]))) } td.n { (price(&tool["price_cents"])) }
        td.n {
            @if source_type.may_edit(context) {
                a href=(override_url(key)) aria-label={ "Customize " (text(&tool["name"])) } { "Customize" }
            }
        }
    });
    html! {
        .list-header { (tools.search_box()) #count data-live { (tools.total()) } }
        #tools.stack data-live {
            (rows)
            @for key in idle_keys { p.note.warn { "No tool is served for the override " a href=(override_url(key)) { (key) } "." } }
        }
    }
}
