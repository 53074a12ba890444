//! The layout that all pages share: the sidebar and the heading.

use maud::{Markup, html};

use super::context::PageContext;
use crate::admin::document::document;
use crate::config::Role;

/// The URL segment, name and icon (as SVG path data) of each section.
const SECTIONS: [(&str, &str, &str); 9] = [
    ("", "Overview", "M3 13V8M8 13V3M13 13V6"),
    ("inbox", "Inbox", "M2 9l2-6h8l2 6v4H2zM2 9h4l1 2h2l1-2h4"),
    ("agents", "Agents", "M3 5h10v8H3zM8 5V2M6 9v.5M10 9v.5"),
    (
        "connections",
        "Connections",
        "M6 2v3M10 2v3M4 5h8v3a4 4 0 01-8 0zM8 12v2",
    ),
    (
        "apis",
        "Data APIs",
        "M8 2l6 3-6 3-6-3zM2 8l6 3 6-3M2 11l6 3 6-3",
    ),
    ("sites", "Sites", "M2 3h12v10H2zM2 6h12"),
    (
        "people",
        "People",
        "M8 8a2.500 2.500 0 100-5 2.500 2.500 0 000 5zM3 14c0-2.500 2-4 5-4s5 1.500 5 4",
    ),
    ("usage", "Usage", "M3 4h10M3 8h10M3 12h6"),
    ("workspace", "Workspace", "M2 4h4l1.500 2H14v7H2z"),
];
const MY_ACCESS_ICON: &str = "M8 7a2.5 2.5 0 100-5 2.5 2.5 0 000 5M3 14a5 5 0 0110 0";

pub struct Page {
    section: &'static str,
    title: String,
    /// The sentence under the title.
    lead: &'static str,
    actions: Markup,
    body: Markup,
}

impl Page {
    pub fn new(section: &'static str, title: impl Into<String>, body: Markup) -> Self {
        Self {
            section,
            title: title.into(),
            lead: "",
            actions: html! {},
            body,
        }
    }

    pub fn lead(self, lead: &'static str) -> Self {
        Self { lead, ..self }
    }

    pub fn actions(self, actions: Markup) -> Self {
        Self { actions, ..self }
    }
}

fn assets() -> Markup {
    html! {
        link rel="stylesheet" href="/dashboard/assets/style.css";
        link rel="icon" href="/dashboard/assets/icon.svg";
        // Blocks rendering, so that no form can be submitted before its handler has loaded.
        script type="module" blocking="render" src="/dashboard/assets/main.js" {}
    }
}

fn brand() -> Markup {
    html! { .brand { img src="/dashboard/assets/icon.svg" alt="" width="24" height="24"; "toolgate" } }
}

/// `login_url` starts a sign-in at the login provider, if there is one.
pub fn sign_in(next: &str, login_url: Option<&str>, error: Option<&str>) -> Markup {
    let form = html! {
        main.entrance {
            (brand())
            form.card method="post" action="/dashboard/sign-in" {
                h1 { "Sign in" }
                @if let Some(url) = login_url { a.button.primary href=(url) { "Sign in with your company's login" } p.muted { "Or, with a key:" } }
                input type="hidden" name="next" value=(next);
                label.field {
                    span { "Admin token or workspace key" }
                    input type="password" name="token" required autofocus[login_url.is_none()] aria-invalid=[error.map(|_| "true")];
                    small { "The admin token is in the file " code { "admin-token" } " in the data folder. An agent's key that has a user works too." }
                }
                @if let Some(error) = error { p.mistake role="alert" { (error) } }
                button.primary[login_url.is_none()] { "Sign in" }
            }
        }
    };
    document("Sign in", assets(), form)
}

/// `workspaces` are the slugs that the switcher offers, and `waiting` is the number on the Inbox's badge.
pub fn frame(context: &PageContext<'_>, workspaces: &[String], waiting: u64, page: Page) -> Markup {
    let role = context.caller.role();
    let body = html! {
        aside.side {
            (brand())
            (switcher(context, workspaces))
            @if context.has_workspace() {
                nav aria-label="Sections" {
                    @if context.caller.user().is_some() {
                        a href=(context.url("me")) aria-current=[(page.section == "me").then_some("page")] {
                            svg viewBox="0 0 16 16" aria-hidden="true" { path d=(MY_ACCESS_ICON) {} }
                            "My access"
                        }
                    }
                    @for (path, name, icon) in SECTIONS.into_iter().filter(|_| role >= Role::Viewer) {
                        a href=(context.url(path)) aria-current=[(path == page.section).then_some("page")] {
                            svg viewBox="0 0 16 16" aria-hidden="true" { path d=(icon) {} }
                            (name)
                            @if path == "inbox" {
                                span #waiting .count data-source=(context.api_path("inbox?limit=1")) hidden[waiting == 0] { (waiting) }
                            }
                        }
                    }
                }
            }
            form #sign-out method="post" action="/dashboard/sign-out" { button { "Sign out" } }
        }
        main data-actor=(context.caller.actor()) data-role=(role.name()) {
            header.heading {
                div { h1 { (page.title) } @if !page.lead.is_empty() { p.muted { (page.lead) } } }
                .actions { (page.actions) }
            }
            @if page.section != "me" && role == Role::Viewer { p.muted { "As a viewer you can look, and change nothing." } }
            @if !matches!(page.section, "me" | "inbox") && role == Role::Approver { p.muted { "As an approver you decide what waits in the Inbox, and change nothing else." } }
            (page.body)
        }
        section #messages aria-label="Messages" { #connection role="alert" {} #flash role="status" tabindex="-1" {} }
        dialog aria-labelledby="dialog-title" {
            form method="dialog" { h2 #dialog-title {} .content tabindex="0" {} .actions { button value="" autofocus { "Close" } button.danger value="yes" {} } }
        }
    };
    let title = [page.title.as_str(), context.slug()];
    document(title.join(" · ").trim_end_matches(" · "), assets(), body)
}

fn switcher(context: &PageContext<'_>, workspaces: &[String]) -> Markup {
    let current = html! { span.muted { "Workspace" } strong { @if context.has_workspace() { (context.slug()) } @else { "None" } } };
    html! {
        details.switcher {
            summary { (current) }
            div {
                @for slug in workspaces { (workspace_link(slug)) }
                @if context.caller.is_operator() {
                    a href=(context.url("workspaces")) { "All workspaces" }
                    a href=(context.url("new/workspace")) { "+ New workspace" }
                }
            }
        }
    }
}

pub fn workspace_link(slug: &str) -> Markup {
    html! { a href={ "/dashboard/?workspace=" (slug) } { (slug) } }
}

/// A tab bar. Each tab is a path under `base` and a label, and `current` is the path of the active tab.
pub fn tabs(context: &PageContext<'_>, base: &str, tabs: &[(&str, &str)], current: &str) -> Markup {
    html! {
        nav.tabs aria-label="Views" {
            @for (path, name) in tabs {
                a href=(context.url(&format!("{base}{path}"))) aria-current=[(*path == current).then_some("page")] { (name) }
            }
        }
    }
}
