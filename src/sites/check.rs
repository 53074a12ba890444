//! Validates a site when it is saved, so that browsers are never served a tool that they would reject.

use std::collections::HashSet;

use serde_json::Value;
use url::{Host, Url};

use super::pattern::PathPattern;
use super::script::{MAX_SCRIPT_LEN, syntax_error, with_parser_stack};
use super::selector::check_selector;
use crate::config::{Diagnostic, Site};
use crate::json::{Validator, check_input_schema, member_path, truncate};

const MAX_TOOLS: usize = 1_000;
const MAX_ORIGINS: usize = 100;
const MAX_SITE_LEN: usize = 4 << 20;

pub fn check(site: &Site, path: &str) -> Vec<Diagnostic> {
    if site.tools.len() + site.form_tools.len() > MAX_TOOLS {
        return vec![Diagnostic::new(
            path,
            format!("a site may have at most {MAX_TOOLS} tools and form tools"),
        )];
    }
    if serde_json::to_vec(site).is_ok_and(|bytes| bytes.len() > MAX_SITE_LEN) {
        return vec![Diagnostic::new(path, "a site's config may be at most 4 MB")];
    }
    let longest = site
        .tools
        .iter()
        .filter_map(|tool| Some(tool.execute_js.as_ref()?.len()))
        .max()
        .unwrap_or_default();
    with_parser_stack(longest, || check_tools(site, path)).unwrap_or_else(|| {
        vec![Diagnostic::new(
            path,
            "the site's scripts could not be checked; try again",
        )]
    })
}

fn check_tools(site: &Site, path: &str) -> Vec<Diagnostic> {
    let mut checker = ToolChecker {
        tool_path: path.to_owned(),
        ..ToolChecker::default()
    };
    if site.origins.len() > MAX_ORIGINS {
        checker.report("origins", format!("a site may have at most {MAX_ORIGINS}"));
    } else if site.origins.is_empty() && site.gateway_calls().next().is_some() {
        checker.report("origins", "is required when a tool has `calls`: list the origins of the site's pages, such as https://shop.example");
    }
    for (index, tool) in site.tools.iter().enumerate() {
        checker.tool_path = member_path(path, &format!("tools[{index}]"));
        checker.check_common_fields(&tool.name, tool.description.as_deref(), &tool.path);
        if let Some(schema) = &tool.input_schema {
            checker.check_input_schema(schema);
            if tool.calls.is_some()
                && tool.execute_js.is_none()
                && let Err(message) = Validator::new(schema)
            {
                checker.report("input_schema", message);
            }
        }
        if tool.calls.is_some() && matches!(tool.name.as_str(), "." | "..") {
            checker.report(
                "name",
                "cannot be part of a URL, as that of a tool with `calls` must",
            );
        }
        if let Some(code) = &tool.execute_js {
            checker.check_script(code);
        }
        checker.check_origins(&tool.exposed_to);
    }
    for (index, form) in site.form_tools.iter().enumerate() {
        checker.tool_path = member_path(path, &format!("form_tools[{index}]"));
        checker.check_common_fields(&form.name, Some(&form.description), &form.path);
        if let Err(message) = check_selector(&form.selector) {
            checker.report("selector", message);
        }
    }
    checker.diagnostics
}

#[derive(Default)]
struct ToolChecker<'a> {
    /// Where the tool that is being checked is in the config.
    tool_path: String,
    /// Tools and form tools share one namespace: removing a form's name would unregister a tool of the same name.
    names: HashSet<&'a str>,
    diagnostics: Vec<Diagnostic>,
}

impl<'a> ToolChecker<'a> {
    fn report(&mut self, key: &str, message: impl Into<String>) {
        let path = member_path(&self.tool_path, key);
        self.diagnostics.push(Diagnostic::new(path, message.into()));
    }

    fn check_common_fields(&mut self, name: &'a str, description: Option<&str>, pattern: &str) {
        self.check_name(name);
        if description.is_some_and(|text| text.trim().is_empty()) {
            self.report(
                "description",
                "must not be empty: an agent chooses a tool by it",
            );
        }
        if is_list_of_paths(pattern) {
            self.report(
                "path",
                "this is a list of paths, and a tool has one pattern; cover them with one such as /shop/**, or leave it empty for all pages",
            );
        } else if let Err(message) = PathPattern::parse(pattern) {
            self.report("path", message);
        }
    }

    fn check_name(&mut self, name: &'a str) {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
        if !(1..=128).contains(&name.len()) || !name.bytes().all(is_allowed) {
            let message = format!(
                "`{}` is not a tool name: use 1 to 128 of A-Z, a-z, 0-9, _ . -",
                truncate(name, 80)
            );
            self.report("name", message);
            return;
        }
        let is_new = self.names.insert(name);
        if !is_new {
            let message =
                format!("`{name}` is already the name of another tool or form tool of this site");
            self.report("name", message);
        }
    }

    fn check_input_schema(&mut self, schema: &Value) {
        if !schema.is_object() || schema.get("type").is_some_and(|kind| kind != "object") {
            self.report("input_schema", "expected a JSON Schema with `type: object`");
        } else if let Err(message) = check_input_schema(schema) {
            self.report("input_schema", message);
        }
    }

    fn check_script(&mut self, code: &str) {
        if code.len() > MAX_SCRIPT_LEN {
            self.report(
                "execute_js",
                "may be at most 64 KB: keep larger code in the page and call it",
            );
        } else if let Some(message) = syntax_error(code) {
            self.report("execute_js", message);
        }
    }

    fn check_origins(&mut self, origins: &[String]) {
        let advice =
            "is not an origin that browsers accept: use https://host, or http:// on loopback";
        for (index, origin) in origins.iter().enumerate() {
            if !is_trustworthy_origin(origin) {
                let message = format!("`{}` {advice}", truncate(origin, 80));
                self.report(&format!("exposed_to[{index}]"), message);
            }
        }
    }
}

/// Whether a separator comes just before a slash, as in `/cart, /checkout`.
fn is_list_of_paths(pattern: &str) -> bool {
    let is_separator = |character: char| character.is_whitespace() || ",;|".contains(character);
    let pattern = pattern.trim();
    let mut slashes = pattern.match_indices('/');
    slashes.any(|(index, _)| pattern[..index].ends_with(is_separator))
}

fn is_trustworthy_origin(origin: &str) -> bool {
    let Ok(url) = Url::parse(origin) else {
        return false;
    };
    let is_loopback = match url.host() {
        Some(Host::Domain(name)) => name == "localhost" || name.ends_with(".localhost"),
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    };
    let is_bare = url.as_str().strip_suffix('/') == Some(&url.origin().ascii_serialization());
    is_bare
        && !origin.contains('*')
        && (url.scheme() == "https" || (url.scheme() == "http" && is_loopback))
}
