//! The fields of a form. `body.js` reads each by its `data-type`.

use maud::{Markup, Render, html};
use serde_json::Value;

use super::form;
use super::show::{list, plain_text, text};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind<'a> {
    Text,
    /// Text that is sent even when it is empty.
    TextOrEmpty,
    Secret,
    Number,
    Date,
    /// Words with commas or spaces between them.
    List,
    /// A list with one item on each line.
    Lines,
    /// The same, for items that may have commas.
    WholeLines,
    Prose,
    Code,
    Json,
    /// JSON, or else text.
    JsonOrText,
    /// The key under which its row is sent.
    Key,
    /// A file whose content is sent as text.
    File,
    Switch,
    /// Each value with its label.
    Choice(&'a [(&'a str, &'a str)]),
    /// One of these JSON values, or none.
    JsonChoice(&'a [Value]),
}

impl Kind<'_> {
    fn data_type(self) -> Option<&'static str> {
        match self {
            Self::TextOrEmpty => Some("text-or-empty"),
            Self::List => Some("list"),
            Self::Lines => Some("lines"),
            Self::WholeLines => Some("whole-lines"),
            Self::Json | Self::JsonChoice(_) => Some("json"),
            Self::JsonOrText => Some("json-or-text"),
            Self::Key => Some("key"),
            _ => None,
        }
    }
}

/// When a field is part of its form's request.
#[derive(Clone, Copy)]
pub enum Sent {
    /// It only chooses which other fields are shown.
    Never,
    InPreview,
    /// If it is empty or off, it is left out. Any other empty field removes its key.
    IfGiven,
}

pub struct Field<'a> {
    name: String,
    label: &'a str,
    kind: Kind<'a>,
    value: Value,
    hint: &'a str,
    is_required: bool,
    shows_null: bool,
    is_confidential: bool,
    sent: Option<Sent>,
    /// The id of a `datalist`.
    suggestions: Option<&'a str>,
    pattern: Option<&'static str>,
}

/// The field at the dotted path `name` of `resource`.
pub fn field<'a>(resource: &Value, name: &str, label: &'a str, kind: Kind<'a>) -> Field<'a> {
    let value = resource.pointer(&format!("/{}", name.replace('.', "/")));
    Field::new(name, label, kind).value(value.cloned().unwrap_or_default())
}

/// Makes a key that may have dots one segment of a field's name.
pub fn segment(key: &str) -> String {
    key.replace('%', "%25").replace('.', "%2E")
}

impl<'a> Field<'a> {
    pub fn new(name: impl Into<String>, label: &'a str, kind: Kind<'a>) -> Self {
        Self {
            name: name.into(),
            label,
            kind,
            value: Value::Null,
            hint: "",
            is_required: false,
            shows_null: false,
            is_confidential: matches!(kind, Kind::Secret | Kind::File),
            sent: None,
            suggestions: None,
            pattern: None,
        }
    }

    pub fn value(self, value: impl Into<Value>) -> Self {
        Self {
            value: value.into(),
            ..self
        }
    }

    pub fn with_default(self, default: impl Into<Value>) -> Self {
        if self.value.is_null() {
            self.value(default)
        } else {
            self
        }
    }

    pub fn hint(self, hint: &'a str) -> Self {
        Self { hint, ..self }
    }

    pub fn required(self) -> Self {
        self.required_if(true)
    }

    pub fn required_if(self, is_required: bool) -> Self {
        Self {
            is_required,
            ..self
        }
    }

    pub fn sent(self, sent: Sent) -> Self {
        Self {
            sent: Some(sent),
            ..self
        }
    }

    /// What is typed is a secret, although it is shown, and so is not kept in the browser's storage.
    pub fn never_stored(self) -> Self {
        Self {
            is_confidential: true,
            ..self
        }
    }

    /// A null is its value, and does not mean that it has none.
    pub fn showing_null(self) -> Self {
        Self {
            shows_null: true,
            ..self
        }
    }

    pub fn suggestions(self, datalist: &'a str) -> Self {
        Self {
            suggestions: Some(datalist),
            ..self
        }
    }

    /// Puts its name under `parent`.
    pub fn under(self, parent: &str) -> Self {
        Self {
            name: format!("{parent}.{}", self.name),
            ..self
        }
    }

    /// Its value as a person edits it.
    fn shown(&self) -> String {
        match (self.kind, &self.value) {
            (_, Value::Null) if !self.shows_null => String::new(),
            (Kind::Json, value) => format!("{value:#}"),
            (Kind::Lines | Kind::WholeLines, value) => {
                Vec::from_iter(list(value).iter().map(text)).join("\n")
            }
            (Kind::JsonOrText, Value::String(text)) if is_plain_text(text) => text.clone(),
            (Kind::JsonOrText, value) => value.to_string(),
            (_, value) => plain_text(value),
        }
    }

    fn control(&self) -> Markup {
        let Self {
            name,
            label,
            kind,
            is_required,
            ..
        } = self;
        let shown = self.shown();
        let data_type = kind.data_type();
        let sent = self.sent.map(|sent| match sent {
            Sent::Never => "never",
            Sent::InPreview => "in-preview",
            Sent::IfGiven => "if-given",
        });
        // A stored item may hold a separator, so a list that is not edited is sent as it was.
        let stored = (matches!(kind, Kind::List | Kind::Lines | Kind::WholeLines)
            && !shown.is_empty())
        .then_some(&self.value);
        let input_type = match kind {
            Kind::Secret => "password",
            Kind::File => "file",
            Kind::Date => "date",
            _ => "text",
        };
        match kind {
            Kind::Switch => {
                html! { input type="checkbox" name=(name) aria-label=(label) data-send=[sent] checked[self.value == true]; }
            }
            Kind::Choice(choices) => html! {
                select name=(name) aria-label=(label) data-send=[sent] {
                    @for (choice, label) in *choices { option value=(choice) selected[shown == *choice] { (label) } }
                }
            },
            Kind::JsonChoice(choices) => html! {
                select name=(name) aria-label=(label) data-type=[data_type] required[*is_required] {
                    option value="" { "–" }
                    @for choice in *choices { option value=(choice) { (choice.as_str().map_or(choice.to_string(), str::to_owned)) } }
                }
            },
            Kind::Prose | Kind::Lines | Kind::WholeLines | Kind::Code | Kind::Json => {
                let is_code = matches!(kind, Kind::Code | Kind::Json);
                // HTML parsers drop a textarea's first newline, so an extra one protects the value's own.
                let textarea = html! {
                    textarea name=(name) aria-label=(label) rows="1" wrap=[is_code.then_some("off")] data-type=[data_type] data-send=[sent]
                        data-stored=[stored] data-confidential[self.is_confidential] required[*is_required] spellcheck=(*kind == Kind::Prose) { "\n" (shown) }
                };
                html! { @if is_code { span.code { span.line-numbers aria-hidden="true" {} (textarea) } } @else { (textarea) } }
            }
            _ => html! {
                input type=(input_type) name=(name) aria-label=(label) value=[(!shown.is_empty()).then_some(&shown)] data-type=[data_type]
                    data-send=[sent] data-stored=[stored] required[*is_required] list=[self.suggestions] pattern=[self.pattern] data-confidential[self.is_confidential]
                    inputmode=[(*kind == Kind::Number).then_some("decimal")] autocomplete=[(*kind == Kind::Secret).then_some("new-password")]
                    autocapitalize="off" spellcheck="false";
            },
        }
    }
}

/// Whether a JSON-or-text field would read `text` back as itself.
fn is_plain_text(text: &str) -> bool {
    let is_json = serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
    let looks_like_json = text.starts_with(['{', '[', '"']);
    !is_json
        && !looks_like_json
        && !text.is_empty()
        && text.trim() == text
        && !text.contains(char::is_control)
}

impl Render for Field<'_> {
    fn render(&self) -> Markup {
        let is_wide = matches!(self.kind, Kind::Prose | Kind::Code | Kind::Json);
        html! {
            label.field.switch[self.kind == Kind::Switch].wide[is_wide] {
                span { (self.label) } (self.control()) @if !self.hint.is_empty() { small { (self.hint) } }
            }
        }
    }
}

/// The name field of a new resource. An existing resource has none, because it cannot be renamed.
pub fn slug(resource: &Value) -> Markup {
    let field = Field {
        pattern: Some(r"\s*[a-z][a-z0-9_\-]{0,62}\s*"),
        ..Field::new("slug", "Name", Kind::Text)
    };
    let hint = "A lower-case letter, then lower-case letters, digits, - and _, such as my-shop. It cannot be changed later.";
    html! { @if resource.is_null() { (field.required().sent(Sent::Never).hint(hint)) } }
}

/// A checkbox that adds `value` to the list `name`.
pub fn list_checkbox(name: &str, value: &str, is_checked: bool) -> Markup {
    html! { label.chip { input type="checkbox" name=(name) value=(value) aria-label=(value) data-type="member" checked[is_checked]; (value) } }
}

/// `default` says what applies while the rate is empty.
pub fn rate_limit(resource: &Value, label: &str, default: &str) -> Markup {
    html! {
        (field(resource, "rate_limit.per_second", label, Kind::Number).hint(default))
        (field(resource, "rate_limit.burst", "Burst", Kind::Number).hint("How many may come at once. By default two seconds' worth."))
    }
}

/// Rows for the object at `name`: one for each of `members`, with `fields` made from its key and its value.
pub fn keyed_rows<'v>(
    name: &str,
    members: impl Iterator<Item = (&'v String, &'v Value)>,
    add_label: &str,
    fields: impl Fn(&str, &Value) -> Markup,
) -> Markup {
    let rows = html! { @for (key, value) in members { (form::row(key, fields(key, value))) } };
    form::rows(
        name,
        rows,
        form::row("", fields("", &Value::Null)),
        add_label,
    )
}

/// A file that is sent as the request's whole body. `{file}` in the form's request and texts stands for its name.
pub fn upload(label: &str) -> Markup {
    html! { label.field { span { (label) } input type="file" name="file" aria-label=(label) data-type="body" data-send="never" data-confidential required; } }
}
