//! `toolgate apply`: sends a config file to a running server, and prints what changes, or the plan of a dry run.

use std::collections::HashSet;
use std::fmt::{self, Write};
use std::io::IsTerminal;
use std::path::PathBuf;

use clap::Args;
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::config_file::ConfigFile;
use super::remote::{ErrorResponse, Server, list, print_warnings, text};
use super::{Exit, print, printable};
use crate::admin::apply::Kept;

/// 1 is for a failure, and 2 for invalid arguments.
const HAS_CHANGES: u8 = 3;
/// Of a longer list, a plan shows only the items that come and go.
const MAX_WHOLE_LIST: usize = 8;

#[derive(Args)]
pub struct Command {
    file: PathBuf,
    /// Print what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Exit with 3 if anything would change
    #[arg(long, requires = "dry_run")]
    exit_code: bool,
    /// Print new keys and secrets even if the output is not a terminal
    #[arg(long)]
    show_keys: bool,
    /// Delete what the file does not name, but never a workspace
    #[arg(long)]
    prune: bool,
    /// Erase what is pruned, with its data, so that it cannot be restored
    #[arg(long, requires = "prune")]
    purge: bool,
    /// Let the file win where it and a person have changed the same thing
    #[arg(long)]
    force: bool,
    /// Let the file win everywhere, also over what only a person has changed or deleted
    #[arg(long)]
    reset: bool,
    /// Fetch specs from their URLs again
    #[arg(long)]
    refresh: bool,
    #[command(flatten)]
    server: Server,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let report = self.send().await?;
        print_warnings(&report);
        let has_changes = !list(&report["changes"]).is_empty();
        let mut out = String::new();
        for change in list(&report["changes"]) {
            let fields = list(&report["fields"][text(&change["path"])]);
            write_change(&mut out, change, fields, self.dry_run)?;
        }
        for kept in list(&report["kept"]) {
            if let Ok(kept) = Kept::deserialize(kept) {
                writeln!(out, "{kept}")?;
            }
        }
        write_agent_tools(&mut out, &report)?;
        write_lifted_guards(&mut out, &report)?;
        if self.show_keys || std::io::stdout().is_terminal() {
            write_keys(&mut out, &report)?;
        } else {
            write_how_to_get_keys(&mut out, &report)?;
        }
        if !has_changes {
            out.push_str("no changes\n");
        } else if self.dry_run {
            out.push_str("dry run: nothing was changed\n");
        }
        print(&printable(&out))?;
        if self.exit_code && has_changes {
            return Err(Exit(HAS_CHANGES).into());
        }
        Ok(())
    }

    async fn send(&self) -> anyhow::Result<Value> {
        let Self {
            dry_run,
            prune,
            purge,
            force,
            reset,
            refresh,
            ..
        } = self;
        let path = format!(
            "apply?dry_run={dry_run}&prune={prune}&purge={purge}&force={force}&reset={reset}&refresh={refresh}"
        );
        let (file, document) = ConfigFile::read(&self.file)?;
        let result = self.server.send(Method::POST, &path, &document).await;
        if let Err(error) = &result
            && let Some(ErrorResponse {
                code, diagnostics, ..
            }) = error.downcast_ref()
            && !diagnostics.is_empty()
        {
            let error = file.to_error(diagnostics, "");
            return Err(error.context(format!("nothing was applied ({code})")));
        }
        result
    }
}

fn write_change(
    out: &mut String,
    change: &Value,
    fields: &[Value],
    is_dry_run: bool,
) -> fmt::Result {
    let action = text(&change["action"]);
    let tools = &change["tools"];
    write!(out, "{action} {}", text(&change["path"]))?;
    let is_unasked = is_dry_run && list(&tools["added"]).is_empty();
    if action == "create" && tools.is_object() && !is_unasked {
        write!(out, " ({} tools)", list(&tools["added"]).len())?;
    }
    out.push('\n');
    for field in fields {
        let key = text(&field["key"]);
        match action {
            "create" => writeln!(out, "  {key}: {}", shown(&field["after"]))?,
            _ => writeln!(
                out,
                "  {key}: {}",
                difference(key, &field["before"], &field["after"])
            )?,
        }
    }
    if action == "update" {
        for verb in ["added", "changed", "removed"] {
            for tool in list(&tools[verb]) {
                writeln!(out, "  {verb:7} {}", text(tool))?;
            }
        }
    }
    for (noun, count) in change["data"].as_object().into_iter().flatten() {
        writeln!(out, "  with its {noun}: {count}")?;
    }
    // A dry run lists these by agent.
    for loss in list(&tools["lost_by"]).iter().filter(|_| !is_dry_run) {
        let lost: Vec<_> = list(&loss["tools"]).iter().map(text).collect();
        writeln!(out, "  {} loses {}", text(&loss["agent"]), lost.join(", "))?;
    }
    Ok(())
}

/// As JSON, so that no value can pass for a line of the plan.
fn shown(value: &Value) -> String {
    match value {
        Value::Null => "(not set)".into(),
        _ => value.to_string(),
    }
}

fn difference(key: &str, before: &Value, after: &Value) -> String {
    // The order of rules and of a command's arguments counts. Other lists of texts are sets.
    let is_set = key != "args" && list(after).iter().all(Value::is_string);
    let is_long = list(before).len().min(list(after).len()) > MAX_WHOLE_LIST;
    if is_long && is_set {
        let removed = items_not_in(before, after);
        let added = items_not_in(after, before);
        if removed != added {
            return format!("without {removed}, with {added}");
        }
    }
    format!("{} -> {}", shown(before), shown(after))
}

fn items_not_in(one: &Value, other: &Value) -> Value {
    let known: HashSet<&Value> = list(other).iter().collect();
    let missing = list(one).iter().filter(|item| !known.contains(item));
    missing.cloned().collect()
}

fn write_agent_tools(out: &mut String, report: &Value) -> fmt::Result {
    for agent in list(&report["agent_tools"]) {
        for verb in ["gains", "loses"] {
            let tools = Vec::from_iter(list(&agent[verb]).iter().map(text));
            if !tools.is_empty() {
                writeln!(out, "{} {verb} {}", text(&agent["agent"]), tools.join(", "))?;
            }
        }
    }
    Ok(())
}

fn write_lifted_guards(out: &mut String, report: &Value) -> fmt::Result {
    for (path, fields) in report["fields"].as_object().into_iter().flatten() {
        for field in list(fields)
            .iter()
            .filter(|field| field["lifts_guard"] == true)
        {
            writeln!(out, "lifts a guard: {path}.{}", text(&field["key"]))?;
        }
    }
    Ok(())
}

fn write_keys(out: &mut String, report: &Value) -> fmt::Result {
    for key in list(&report["keys"]) {
        let [path, url, key] = ["path", "mcp_url", "key"].map(|name| text(&key[name]));
        writeln!(
            out,
            "\n{path} (the key is shown only now)\n  url: {url}\n  key: {key}"
        )?;
    }
    for minted in list(&report["secrets"]) {
        let [path, secret] = ["path", "secret"].map(|name| text(&minted[name]));
        writeln!(
            out,
            "\n{path} (the secret is shown only now)\n  secret: {secret}"
        )?;
    }
    Ok(())
}

fn write_how_to_get_keys(out: &mut String, report: &Value) -> fmt::Result {
    for key in list(&report["keys"]) {
        let [path, url, workspace, agent] =
            ["path", "mcp_url", "workspace", "agent"].map(|name| text(&key[name]));
        writeln!(
            out,
            "\n{path} (its key is printed only on a terminal, or with --show-keys)\n  url: {url}"
        )?;
        writeln!(
            out,
            "  for a key, run: toolgate key add --workspace {workspace} --agent {agent}"
        )?;
    }
    for minted in list(&report["secrets"]) {
        let path = text(&minted["path"]);
        writeln!(
            out,
            "\n{path} (its secret is printed only on a terminal, or with --show-keys)"
        )?;
        writeln!(
            out,
            "  to verify its deliveries, give it a `secret` of your own"
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::difference;

    #[test]
    fn a_long_set_shows_what_comes_and_goes_and_long_arguments_are_shown_whole() {
        let before = json!(["a", "b", "c", "d", "e", "f", "g", "h", "i"]);
        let after = json!(["b", "a", "c", "d", "e", "f", "g", "h", "j"]);
        assert_eq!(
            difference("tools", &before, &after),
            r#"without ["i"], with ["j"]"#
        );
        assert_eq!(
            difference("args", &before, &after),
            format!("{before} -> {after}")
        );
    }
}
