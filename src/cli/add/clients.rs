//! What `toolgate add` tells a person, with the settings for common MCP clients.

use serde_json::{Value, json};

use super::save::Added;

fn authorization(added: &Added) -> String {
    format!(
        "Bearer {}",
        added.key.as_deref().unwrap_or("YOUR_AGENT_KEY")
    )
}

/// Clients differ in the name of the `section`.
pub fn mcp_json(section: &str, added: &Added) -> Value {
    let entry = json!({"type": "http", "url": added.mcp_url, "headers": {"Authorization": authorization(added)}});
    json!({section: {"toolgate": entry}})
}

pub fn instructions(added: &Added) -> String {
    let Added {
        workspace,
        source,
        agent,
        tools,
        mcp_url,
        ..
    } = added;
    let mut lines = vec![match (&added.connect_url, &added.tried_with) {
        (Some(url), _) => {
            format!("Added {source}. Its tools work once you have signed in at this link:\n  {url}")
        }
        (None, Some(tool)) if let Some(warning) = &added.trial_warning => {
            format!(
                "Added {source} (tools: {tools}), but {tool} has not shown that it works: {warning}."
            )
        }
        (None, Some(tool)) => {
            format!("Added {source} (tools: {tools}). A call of {tool} has worked.")
        }
        (None, None) if added.kind == "connection" => {
            format!("Added {source} (tools: {tools}). No call has tried it yet.")
        }
        (None, None) => format!("Added {source} (tools: {tools})."),
    }];
    lines.push(format!(
        "The agent {agent} of the workspace {workspace} has {}.",
        added.agent_tools.join(", ")
    ));
    if added.tool_search {
        lines.push(
            "Its model finds them by searching, so a client lists only the search tools.".into(),
        );
    }
    lines.push(match &added.key {
        Some(key) => format!("\nIts key is shown only now.\n  url: {mcp_url}\n  key: {key}"),
        None => format!(
            "\nClients that use it need no change. For another, get a key with:\n  toolgate key add --workspace {workspace} --agent {agent}"
        ),
    });
    let authorization = authorization(added);
    lines.extend([
        format!("\nClaude Code:\n  claude mcp add --transport http toolgate {mcp_url} --header \"Authorization: {authorization}\""),
        format!("Cursor, in ~/.cursor/mcp.json:\n  {}", mcp_json("mcpServers", added)),
        format!("VS Code, in .vscode/mcp.json:\n  {}", mcp_json("servers", added)),
        format!(
            "Codex, in ~/.codex/config.toml:\n  [mcp_servers.toolgate]\n  url = \"{mcp_url}\"\n  http_headers = {{ Authorization = \"{authorization}\" }}\n"
        ),
    ]);
    lines.join("\n")
}
