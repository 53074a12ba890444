//! The HTML document around every page.

use maud::{DOCTYPE, Markup, html};

pub fn document(title: &str, head: Markup, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · toolgate" }
                (head)
            }
            body { (body) }
        }
    }
}
