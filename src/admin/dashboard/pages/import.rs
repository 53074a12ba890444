//! The form that takes a client's config file, pasted.

use maud::html;

use crate::admin::dashboard::context::PageContext;
use crate::admin::dashboard::field::{Field, Kind, Sent, keyed_rows};
use crate::admin::dashboard::form::Form;
use crate::admin::dashboard::layout::Page;

pub fn page(context: &PageContext<'_>) -> Page {
    let variables = keyed_rows("variables", [].into_iter(), "Add a variable", |name, _| {
        html! {
            (Field::new("key", "Variable", Kind::Key).value(name).required().hint("Such as API_KEY, input:token or workspaceFolder."))
            (Field::new(".", "Its value", Kind::Secret).required())
        }
    });
    let form = Form::new("POST", &context.api_path("import")).class("card").wrap(html! {
        .fields {
            (Field::new("text", "The file's text", Kind::Code).never_stored().required().hint("Its variables and headers are stored as secrets."))
            (Field::new("agent", "The agent that gets the servers", Kind::Text).value("assistant").hint("It is created if it is missing."))
            @if context.caller.is_operator() {
                (Field::new("allow_write", "Servers may change the paths in their arguments", Kind::Switch).sent(Sent::IfGiven))
            }
            (variables)
        }
        .actions { button.primary { "Import" } }
    });
    Page::new("connections", "Import MCP servers", form)
        .lead("From the mcp.json of Claude Desktop, Claude Code, Cursor or VS Code.")
}
