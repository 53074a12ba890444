//! Forms. `script.js` sends one as a JSON request to the admin API, and each field's name is its path in that JSON.

use maud::{Markup, Render, html};
use serde_json::Value;

use super::show::{plain, text};

/// A request of the admin API, in whose path `{slug}` stands for that field.
#[derive(Default)]
pub struct Form<'a> {
    pub request: &'a str,
    /// The page to open afterwards. The default is this one again.
    pub then: Option<&'a str>,
    /// Asked first.
    pub confirm: Option<&'a str>,
    pub class: &'a str,
}

impl Form<'_> {
    pub fn around(self, fields: Markup) -> Markup {
        html! {
            form class=(self.class) method="post" data-request=(self.request) data-then=[self.then] data-confirm=[self.confirm] {
                (fields)
                .outcome role="alert" {}
            }
        }
    }
}

/// Edits `resource` of `collection` unless someone else has since, or with null makes a new one.
pub fn saving(collection: &str, resource: &Value) -> String {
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
    .around(html! { button { (label) } })
}

/// `consequence` says what depends on it.
pub fn delete(label: &str, path: &str, consequence: &str, then: Option<&str>) -> Markup {
    Form {
        request: &format!("DELETE {path}"),
        then,
        confirm: Some(consequence),
        class: "inline",
    }
    .around(html! { button.risky { (label) } })
}

/// A value that the form sends as it is.
pub fn fixed(name: &str, value: &Value) -> Markup {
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
    /// Its content is sent as text.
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

/// The field at the dotted path `name` of `of`.
pub fn field<'a>(of: &Value, name: &str, label: &'a str, kind: Kind<'a>) -> Field<'a> {
    let value = of
        .pointer(&format!("/{}", name.replace('.', "/")))
        .cloned()
        .unwrap_or_default();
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

    pub fn or(self, usual: impl Into<Value>) -> Self {
        Self {
            value: if self.value.is_null() {
                usual.into()
            } else {
                self.value
            },
            ..self
        }
    }
}

/// The name of a new resource. One that exists keeps its own.
pub fn slug(of: &Value) -> Markup {
    html! { @if of.is_null() { (field(of, "slug", "Name", Kind::Text).required().hint("Lower-case letters, digits, - and _. It cannot be changed later.")) } }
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
                select name=(name) { @for (choice, label) in *choices { option value=(choice) selected[plain(value) == *choice] { (label) } } }
            },
            Kind::Prose | Kind::Code | Kind::Json => html! {
                // HTML drops a line break that comes first.
                textarea.code[*kind != Kind::Prose] name=(name) data-type=[(*kind == Kind::Json).then_some("json")] required[*is_required]
                    spellcheck=(*kind == Kind::Prose) {
                    "\n" @if *kind == Kind::Json && !value.is_null() { (format!("{value:#}")) } @else { (text(value)) }
                }
            },
            Kind::Text | Kind::Number | Kind::List => html! {
                input name=(name) value=(plain(value)) data-type=[(*kind == Kind::List).then_some("list")] required[*is_required]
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

/// A checkbox that puts `value` in the list `name`.
pub fn member(name: &str, value: &str, label: &str, is_in: bool) -> Markup {
    html! { label.chip { input type="checkbox" name=(name) value=(value) data-type="member" checked[is_in]; (label) } }
}
