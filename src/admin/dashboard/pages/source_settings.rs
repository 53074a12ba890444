//! The form that creates or edits a data API, a connection or an MCP server.

use maud::{Markup, html};
use serde_json::Value;

use super::source_type::SourceType;
use crate::admin::dashboard::context::PageContext;
use crate::admin::dashboard::field::{self, Field, Kind, Sent, field, keyed_rows};
use crate::admin::dashboard::form::{self, Form, when};
use crate::admin::dashboard::show::members;
use crate::config::{PRESETS, Preset};

const AUTH_TYPES: [(&str, &str); 5] = [
    ("none", "Nothing"),
    ("bearer", "Bearer token"),
    ("api_key", "API key"),
    ("basic", "User and password"),
    ("oauth2", "OAuth"),
];
const API_KEY_LOCATIONS: [(&str, &str); 4] = [
    ("", "The default"),
    ("header", "A header"),
    ("query", "The query"),
    ("cookie", "A cookie"),
];
const OAUTH_FLOWS: [(&str, &str); 3] = [
    ("", "The default"),
    ("authorization_code", "A person signs in"),
    ("client_credentials", "Client credentials"),
];
const CLIENT_AUTH: [(&str, &str); 3] = [
    ("", "The default"),
    ("basic", "A Basic header"),
    ("body", "The request's body"),
];

pub fn form(context: &PageContext<'_>, source_type: SourceType, source: &Value) -> Markup {
    let mut form = Form::save(&source_type.collection(context), source).class("card");
    let preview = form.dry_run();
    if source.is_null() {
        form = form.then_open(context.url(&format!("{}/{{slug}}", source_type.segment())));
    } else {
        form = form.updating_agents().with_dry_run();
    }
    let is_server = source_type == SourceType::Server;
    let at_url = |fields| {
        if is_server {
            when("place", "url", fields)
        } else {
            fields
        }
    };
    form.wrap(html! {
        (form::secrets_marker(source))
        .fields {
            (field::slug(source))
            @if is_server { (server_fields(context, source)) } @else { (spec_fields(source)) }
            (field(source, "cost_cents", "Price of a call, in cents", Kind::Number).with_default(0).required())
        }
        .fields { (at_url(auth_fields(context, source, source_type != SourceType::DataApi))) }
        details #more {
            summary { "Limits, headers and more" }
            .fields { (limit_fields(source)) }
            .fields {
                @if is_server { (naming_fields(source)) }
                @else { (field(source, "allowed_hosts", "Other hosts that may be sent the secret", Kind::List).hint("Besides that of the base URL.")) }
                (at_url(header_fields(source)))
            }
        }
        .actions { button.primary { "Save" } @if !is_server { button data-request=(preview) { "Preview tools" } } }
    })
}

/// Links to the form of each preset.
pub fn preset_links(context: &PageContext<'_>) -> Markup {
    html! {
        p.muted {
            "Or start from "
            @for (index, preset) in PRESETS.iter().enumerate() {
                @if index > 0 { ", " }
                a href=(context.url_with("new/connection", &[("preset", preset.name)])) { (preset.title) }
            }
            "."
        }
    }
}

/// A new connection's form, filled in but for the secret. It leads on to a new agent that has the preset's tools.
pub fn preset_form(context: &PageContext<'_>, preset: &Preset) -> Markup {
    let source = preset.connection();
    let next = context.url_with("new/agent", &[("preset", preset.name)]) + "&source={slug}";
    let form = Form::save(&SourceType::Connection.collection(context), &Value::Null);
    let scheme = preset
        .scheme
        .map(|scheme| format!(", after the word {scheme} and a space"));
    form.class("card").then_open(next).wrap(html! {
        p { "As the secret, give " (preset.secret) (scheme.unwrap_or_default()) "." }
        .fields { (field::slug(&Value::Null)) (spec_fields(&source)) }
        .fields { (auth_fields(context, &source, true)) }
        details #more { summary { "Headers" } .fields { (header_fields(&source)) } }
        .actions { button.primary { "Save" } }
    })
}

fn spec_fields(source: &Value) -> Markup {
    let has_stored_file = !source.is_null() && source["openapi"]["url"].is_null();
    let origins = [("url", "A URL"), ("file", "A file")];
    let origin = Field::new(
        "origin",
        "Its OpenAPI document comes from",
        Kind::Choice(&origins),
    );
    let file =
        Field::new("openapi.text", "File of its OpenAPI document", Kind::File).sent(Sent::IfGiven);
    let file_hint = if has_stored_file {
        "Leave empty to keep the stored one."
    } else {
        "JSON or YAML."
    };
    let url = field(
        source,
        "openapi.url",
        "URL of its OpenAPI document",
        Kind::Text,
    )
    .sent(Sent::IfGiven);
    let url_hint = if source["slug"].is_null() {
        ""
    } else {
        "Saving and previewing use the stored copy, unless the URL is new."
    };
    html! {
        (origin.value(if has_stored_file { "file" } else { "url" }).sent(Sent::Never))
        (when("origin", "url", html! { (url.required().hint(url_hint)) }))
        (when("origin", "file", html! { (file.required_if(!has_stored_file).hint(file_hint)) }))
        (field(source, "base_url", "Base URL", Kind::Text).hint("Leave empty to use the document's own."))
    }
}

fn process_fields(source: &Value) -> Markup {
    let input = |name, label, kind| field(source, name, label, kind);
    let plain = members(&source["env"]).filter(|(_, value)| value.is_string());
    let secret = members(&source["env"]).filter(|(_, value)| value.is_object());
    let name_field = |name: &str| {
        Field::new("key", "Variable", Kind::Key)
            .value(name)
            .required()
    };
    let confinements = [
        ("on", "In a sandbox"),
        ("off", "With all of toolgate's rights"),
    ];
    let confinement = Field::new("confinement", "It runs", Kind::Choice(&confinements));
    html! {
        (input("command", "Its command", Kind::Text).required().hint("Such as npx or uvx."))
        (input("args", "Its arguments", Kind::WholeLines).hint("One on each line."))
        (input("cwd", "The folder in which it starts", Kind::Text).hint("By default its own home."))
        (input("idle_seconds", "Seconds that it runs on without a call", Kind::Number).hint("The default is 300."))
        (keyed_rows("env", plain, "Add a variable", |name, value| html! {
            (name_field(name)) (Field::new(".", "Its value", Kind::TextOrEmpty).value(value.clone()))
        }))
        (keyed_rows("env", secret, "Add a secret variable", |name, value| html! {
            (name_field(name)) (form::hidden_object("."))
            (Field::new("secret", "Its secret", Kind::Secret).hint(if value.is_null() { "It is stored encrypted." } else { "Leave empty to keep it." }))
            (field(value, "masked", "Masked in results", Kind::Switch).with_default(true))
            (field(value, "per_user", "Each user gives their own", Kind::Switch).sent(Sent::IfGiven))
        }))
        (confinement.value(if source["sandbox"] == false { "off" } else { "on" }).sent(Sent::Never))
        (when("confinement", "off", form::hidden_json("sandbox", &false.into())))
        (when("confinement", "on", html! {
            (input("sandbox.read", "Paths that it may read", Kind::WholeLines).hint("One on each line."))
            (input("sandbox.write", "Paths that it may change", Kind::WholeLines))
            (input("sandbox.network", "It may reach the network", Kind::Switch).with_default(true))
            (input("sandbox.memory_mb", "Most memory, in MB", Kind::Number).hint("The default is 1,024."))
            (input("sandbox.processes", "Most processes and threads", Kind::Number).hint("The default is 512."))
        }))
    }
}

fn server_fields(context: &PageContext<'_>, source: &Value) -> Markup {
    const PLACES: [(&str, &str); 2] = [
        ("url", "At a URL"),
        ("command", "A command that toolgate runs"),
    ];
    let is_process = source["command"].is_string();
    let is_operator = context.caller.is_operator();
    let places = match (is_operator, is_process) {
        (true, _) => &PLACES[..],
        (false, false) => &PLACES[..1],
        (false, true) => &PLACES[1..],
    };
    let place = Field::new("place", "The server is", Kind::Choice(places))
        .hint("Only the operator sets a command.");
    html! {
        (place.value(if is_process { "command" } else { "url" }).sent(Sent::Never))
        (when("place", "url", html! { (field(source, "url", "Its URL", Kind::Text).required()) }))
        @if is_operator { (when("place", "command", process_fields(source))) }
        (field(source, "pinning", "Review changes first", Kind::Switch).with_default(true).hint("New and changed tools wait for you."))
    }
}

fn naming_fields(source: &Value) -> Markup {
    let namings = [("name", "The server's name"), ("prefix", "A prefix")];
    let naming = Field::new(
        "naming",
        "Its tools' names start with",
        Kind::Choice(&namings),
    );
    html! {
        (naming.value(if source["prefix"].is_string() { "prefix" } else { "name" }).sent(Sent::Never))
        (when("naming", "prefix", html! { (field(source, "prefix", "Prefix", Kind::TextOrEmpty).hint("It may be empty.")) }))
        (field(source, "refresh_seconds", "Seconds between checks of its tools", Kind::Number).hint("The default is 300."))
        (field(source, "repair_schemas", "Repair schemas", Kind::Switch).with_default(true).hint("Where clients would refuse the server's own."))
    }
}

fn auth_fields(context: &PageContext<'_>, source: &Value, may_be_per_user: bool) -> Markup {
    let input = |name, label, kind| field(source, name, label, kind);
    let callback = format!(
        "Register {}/oauth/callback with the vendor.",
        context.admin.public_url
    );
    let own_callback = format!(
        "It keeps other issuers from being sent this one's codes. Register {}/oauth/issuers/HOST/callback, with the token URL's host.",
        context.admin.public_url
    );
    let secret_hint = if source["secrets_version"].is_null() {
        "It is stored encrypted, and never shown again."
    } else {
        "Leave empty to keep it."
    };
    let parameters = keyed_rows(
        "auth.params",
        members(&source["auth"]["params"]),
        "Add a sign-in parameter",
        |name, value| {
            html! {
                (Field::new("key", "Parameter", Kind::Key).value(name).required().hint("Such as audience."))
                (Field::new(".", "Its value", Kind::TextOrEmpty).value(value.clone()))
            }
        },
    );
    html! {
        (input("auth.type", "Signs in with", Kind::Choice(&AUTH_TYPES)))
        (when("auth.type", "basic", html! { (input("auth.username", "User", Kind::Text)) }))
        (when("auth.type", "oauth2", html! { (input("auth.client_id", "Client id", Kind::Text).hint(&callback)) }))
        (when("auth.type", "bearer api_key basic oauth2", html! { (input("auth.secret", "Secret", Kind::Secret).hint(secret_hint)) }))
        @if may_be_per_user {
            (when("auth.type", "bearer api_key basic oauth2", html! {
                (input("auth.per_user", "Each user has their own account", Kind::Switch).sent(Sent::IfGiven).hint("They connect it when a tool first needs it."))
            }))
        }
        (when("auth.type", "api_key", html! {
            (input("auth.in", "Sent in", Kind::Choice(&API_KEY_LOCATIONS)))
            (input("auth.name", "Under the name", Kind::Text).hint("An OpenAPI document may give it."))
        }))
        (when("auth.type", "oauth2", html! {
            (input("auth.scopes", "Scopes", Kind::List))
            (input("auth.flow", "Flow", Kind::Choice(&OAUTH_FLOWS)))
            (input("auth.authorization_url", "Authorization URL", Kind::Text).hint("Leave empty if the document or the server gives it."))
            (input("auth.token_url", "Token URL", Kind::Text))
            (input("auth.client_auth", "The client's password goes in", Kind::Choice(&CLIENT_AUTH)))
            (input("auth.own_redirect_uri", "Use a redirect URI of its own", Kind::Switch).sent(Sent::IfGiven).hint(&own_callback))
            (parameters)
        }))
    }
}

fn limit_fields(source: &Value) -> Markup {
    html! {
        (field(source, "timeout_seconds", "Timeout, in seconds", Kind::Number).hint("From 1 to 3,600, and 30 by default."))
        (field(source, "max_concurrency", "Most calls at once", Kind::Number).hint("For all replicas together. By default there is no limit."))
        (field::rate_limit(source, "Calls a second", "For all replicas together. It may be a fraction. By default there is no limit."))
    }
}

fn header_fields(source: &Value) -> Markup {
    let plain = members(&source["headers"]).filter(|(_, value)| value.is_string());
    let secret = members(&source["headers"]).filter(|(_, value)| value.is_object());
    let name_field = |name: &str| {
        Field::new("key", "Header", Kind::Key)
            .value(name)
            .required()
    };
    html! {
        (keyed_rows("headers", plain, "Add a header", |name, value| html! {
            (name_field(name)) (Field::new(".", "Its value", Kind::TextOrEmpty).value(value.clone()))
        }))
        (keyed_rows("headers", secret, "Add a hidden header", |name, value| html! {
            (name_field(name)) (form::hidden_object("."))
            @let hint = if value.is_null() { "It is stored encrypted." } else { "Leave empty to keep it." };
            (Field::new("secret", "Its hidden value", Kind::Secret).required_if(value.is_null()).hint(hint))
        }))
    }
}
