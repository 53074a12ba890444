//! Forms. `script.js` sends one as a JSON request to the admin API, and each field's name is its path in that JSON.

use maud::{Markup, Render, html};
use serde_json::Value;

use super::show::{plain_text, text};

/// A form that sends one request to the admin API.
#[derive(Default)]
pub struct Form<'a> {
    /// The method and the path. `{slug}` in the path is replaced with the value of that field.
    pub request: &'a str,
    /// The page to open on success. By default, the current page is reloaded.
    pub redirect_to: Option<&'a str>,
    /// The text of a confirmation dialog to show before sending.
    pub confirm: Option<&'a str>,
    pub class: &'a str,
}

impl Form<'_> {
    pub fn wrap(self, fields: Markup) -> Markup {
        html! {
            form class=(self.class) method="post" data-request=(self.request) data-then=[self.redirect_to] data-confirm=[self.confirm] {
                (fields)
                .outcome role="alert" {}
            }
        }
    }
}

/// Returns the request that updates `resource`, or creates one if it is null. The request fails if someone else has
/// written the resource since the page was rendered.
pub fn save_request(collection: &str, resource: &Value) -> String {
    match resource["version"].as_str() {
        Some(version) => format!(
            "PATCH {collection}/{}?if_version={version}",
            text(&resource["slug"])
        ),
        None => format!("PATCH {collection}/{{slug}}?if_version=none"),
    }
}

pub fn button(label: &str, request: &str) -> Markup {
    Form {
        request,
        class: "inline",
        ..Form::default()
    }
    .wrap(html! { button { (label) } })
}

/// A delete button, which shows `consequence` in a confirmation dialog.
pub fn delete(label: &str, path: &str, consequence: &str, redirect_to: Option<&str>) -> Markup {
    Form {
        request: &format!("DELETE {path}"),
        redirect_to,
        confirm: Some(consequence),
        class: "inline",
    }
    .wrap(html! { button.risky { (label) } })
}

/// A hidden field whose JSON value is sent unchanged.
pub fn hidden_json(name: &str, value: &Value) -> Markup {
    html! { input type="hidden" name=(name) data-type="json" value=(value); }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind<'a> {
    Text,
    Secret,
    Number,
    /// Words with commas or spaces between them.
    List,
    Prose,
    Code,
    Json,
    /// A file whose content is sent as text.
    File,
    Switch,
    Choice(&'a [(&'a str, &'a str)]),
}

pub struct Field<'a> {
    pub name: String,
    pub label: &'a str,
    pub kind: Kind<'a>,
    pub value: Value,
    pub hint: &'a str,
    pub is_required: bool,
}

/// The field at the dotted path `name` of `resource`.
pub fn field<'a>(resource: &Value, name: &str, label: &'a str, kind: Kind<'a>) -> Field<'a> {
    let pointer = format!("/{}", name.replace('.', "/"));
    let value = resource.pointer(&pointer).cloned().unwrap_or_default();
    Field {
        name: name.into(),
        label,
        kind,
        value,
        hint: "",
        is_required: false,
    }
}

impl<'a> Field<'a> {
    pub fn hint(self, hint: &'a str) -> Self {
        Self { hint, ..self }
    }

    pub fn required(self) -> Self {
        Self {
            is_required: true,
            ..self
        }
    }

    pub fn with_default(mut self, default: impl Into<Value>) -> Self {
        if self.value.is_null() {
            self.value = default.into();
        }
        self
    }
}

/// The name field of a new resource. An existing resource has none, because it cannot be renamed.
pub fn slug(resource: &Value) -> Markup {
    html! { @if resource.is_null() { (field(resource, "slug", "Name", Kind::Text).required().hint("Lower-case letters, digits, - and _. It cannot be changed later.")) } }
}

impl Render for Field<'_> {
    fn render(&self) -> Markup {
        let Self {
            name,
            label,
            kind,
            value,
            hint,
            is_required,
        } = self;
        let control = match kind {
            Kind::Switch => html! { input type="checkbox" name=(name) checked[*value == true]; },
            Kind::File => html! { input type="file" name=(name) required[*is_required]; },
            Kind::Secret => {
                html! { input type="password" name=(name) autocomplete="new-password" required[*is_required]; }
            }
            Kind::Choice(choices) => html! {
                select name=(name) { @for (choice, label) in *choices { option value=(choice) selected[plain_text(value) == *choice] { (label) } } }
            },
            Kind::Prose | Kind::Code | Kind::Json => html! {
                // HTML parsers drop a textarea's first newline, so an extra one protects the value's own.
                textarea.code[*kind != Kind::Prose] name=(name) data-type=[(*kind == Kind::Json).then_some("json")] required[*is_required]
                    spellcheck=(*kind == Kind::Prose) {
                    "\n" @if *kind == Kind::Json && !value.is_null() { (format!("{value:#}")) } @else { (text(value)) }
                }
            },
            Kind::Text | Kind::Number | Kind::List => html! {
                input name=(name) value=(plain_text(value)) data-type=[(*kind == Kind::List).then_some("list")] required[*is_required]
                    inputmode=[(*kind == Kind::Number).then_some("decimal")] autocomplete="off" autocapitalize="off" spellcheck="false";
            },
        };
        html! {
            label.field.switch[*kind == Kind::Switch].wide[matches!(kind, Kind::Prose | Kind::Code | Kind::Json)] {
                span { (label) } (control) @if !hint.is_empty() { small { (hint) } }
            }
        }
    }
}

/// A checkbox that adds `value` to the list `name`.
pub fn list_checkbox(name: &str, value: &str, label: &str, is_checked: bool) -> Markup {
    html! { label.chip { input type="checkbox" name=(name) value=(value) data-type="member" checked[is_checked]; (label) } }
}
