//! Refuses, when a site is saved, what a browser would refuse when it is served.

use std::collections::HashSet;

use url::{Host, Url};

use super::pattern::PathPattern;
use super::script::{MAX_SCRIPT_LEN, syntax_error, with_parser_stack};
use crate::config::{Diagnostic, Site, SiteTool};
use crate::json::{member_path, truncate};

const MAX_TOOLS: usize = 1_000;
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
        .map(|tool| tool.execute_js.len())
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
    let mut problems = Vec::new();
    // One namespace: taking a form's name off would unregister a tool of the same name.
    let mut names = HashSet::new();
    let tools = site.tools.iter().enumerate().map(|(index, tool)| {
        (
            format!("tools[{index}]"),
            [&tool.name, &tool.description, &tool.path],
            tool_faults(tool),
        )
    });
    let forms = site.form_tools.iter().enumerate().map(|(index, form)| {
        let blank = form
            .selector
            .trim()
            .is_empty()
            .then(|| ("selector".to_owned(), "must not be empty".to_owned()));
        (
            format!("form_tools[{index}]"),
            [&form.name, &form.description, &form.path],
            Vec::from_iter(blank),
        )
    });
    for (place, [name, description, pattern], own_faults) in tools.chain(forms) {
        let place = member_path(path, &place);
        let mut report = |key: &str, message: String| {
            problems.push(Diagnostic::new(member_path(&place, key), message))
        };
        if !(1..=128).contains(&name.len())
            || !name
                .bytes()
                .all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b))
        {
            report(
                "name",
                format!(
                    "`{}` is not a tool name: use 1 to 128 of A-Z, a-z, 0-9, _ . -",
                    truncate(name, 80)
                ),
            );
        } else if !names.insert(name) {
            report(
                "name",
                format!("`{name}` is already the name of another tool or form tool of this site"),
            );
        }
        if description.trim().is_empty() {
            report(
                "description",
                "must not be empty: an agent chooses a tool by it".into(),
            );
        }
        if let Err(message) = PathPattern::parse(pattern) {
            report("path", message);
        }
        own_faults
            .into_iter()
            .for_each(|(key, message)| report(&key, message));
    }
    problems
}

fn tool_faults(tool: &SiteTool) -> Vec<(String, String)> {
    let schema = if !tool.input_schema.is_object()
        || tool.input_schema.get("type").is_some_and(|t| t != "object")
    {
        Some("expected a JSON Schema with `type: object`".to_owned())
    } else {
        let fault = jsonschema::draft202012::meta::validate(&tool.input_schema).err();
        fault.map(|fault| {
            format!(
                "not a JSON Schema at `{}`: {}",
                fault.instance_path(),
                truncate(&fault.to_string(), 200)
            )
        })
    };
    let script = match tool.execute_js.len() {
        0..=MAX_SCRIPT_LEN => syntax_error(&tool.execute_js),
        _ => Some("may be at most 64 KB: keep larger code in the page and call it".into()),
    };
    let origins = tool
        .exposed_to
        .iter()
        .enumerate()
        .filter(|(_, origin)| !is_trustworthy_origin(origin));
    let origins = origins.map(|(index, origin)| {
        let message =
            "is not an origin that browsers accept: use https://host, or http:// on loopback";
        (
            format!("exposed_to[{index}]"),
            format!("`{}` {message}", truncate(origin, 80)),
        )
    });
    let own = [("input_schema", schema), ("execute_js", script)];
    own.into_iter()
        .filter_map(|(key, fault)| Some((key.to_owned(), fault?)))
        .chain(origins)
        .collect()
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
