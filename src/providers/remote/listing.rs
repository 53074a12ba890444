//! Fetches every page of a server's tools, within fixed limits on time, pages, tools and bytes.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use serde_json::value::RawValue;

use super::exchange::ServerResponse;
use super::handshake::HandshakeWait;
use super::{Definitions, McpClient};
use crate::json::{self, Json, Tape};
use crate::mcp::{Failure, FailureCode, RpcRequest};
use crate::upstream::{Client, UpstreamError};

const DEADLINE: Duration = Duration::from_secs(30);
const MAX_PAGES: usize = 1_000;
const MAX_TOOLS: usize = 10_000;
const MAX_LEN: usize = 32 << 20;
const MAX_NAME_LEN: usize = 512;
/// Leaves room for the JSON that wraps a definition when it is stored or listed.
const MAX_DEPTH: usize = json::MAX_DEPTH - 16;
/// The only fields of a definition that reach an agent, and so the only ones that pinning compares.
const KEPT_FIELDS: [&str; 6] = [
    "title",
    "description",
    "inputSchema",
    "outputSchema",
    "annotations",
    "execution",
];

#[derive(Default)]
pub struct Listing {
    pub definitions: Definitions,
    pub protocol_version: String,
    /// How many tools had no name, had a duplicate name, or were nested too deeply.
    pub unreadable: usize,
    /// The size in bytes of the pages so far.
    total_len: usize,
}

impl McpClient {
    pub async fn list(self: &Arc<Self>, client: &Client) -> Result<Listing, Failure> {
        match tokio::time::timeout(DEADLINE, self.fetch_pages(client)).await {
            Ok(outcome) => outcome,
            Err(_) => {
                self.mark_suspect(client);
                Err(Failure::new(
                    FailureCode::Timeout,
                    "the MCP server did not list its tools within 30 s",
                ))
            }
        }
    }

    async fn fetch_pages(self: &Arc<Self>, client: &Client) -> Result<Listing, Failure> {
        let endless = |reason: &str| {
            UpstreamError::Unusable(format!("its list of tools has no end: {reason}"))
        };
        let mut listing = Listing::default();
        let mut params = Vec::new();
        let mut seen_cursors = HashSet::new();
        for _ in 0..MAX_PAGES {
            let request = RpcRequest {
                method: "tools/list",
                params: &params,
                ..RpcRequest::default()
            };
            let next_cursor = self
                .request(client, &request, None, |response| {
                    listing.add_page(&response)
                })
                .await?;
            let Some(cursor) = next_cursor else {
                let session = self.session(client, HandshakeWait::Full).await?;
                let version = session
                    .version
                    .as_ref()
                    .and_then(|version| version.to_str().ok());
                listing.protocol_version = version.unwrap_or_default().to_owned();
                return Ok(listing);
            };
            params = format!(r#""cursor":{},"#, Value::from(&*cursor)).into();
            let is_new_cursor = seen_cursors.insert(cursor);
            if !is_new_cursor {
                return Err(endless("a cursor comes round again").into());
            }
        }
        Err(endless("it has more than 1,000 pages").into())
    }
}

impl Listing {
    /// Returns the cursor of the next page.
    fn add_page(&mut self, response: &ServerResponse<'_>) -> Result<Option<String>, String> {
        let result = &response.result;
        let page_len: usize = result.iter().map(|(_, value)| value.len()).sum();
        self.total_len += page_len;
        let tools: Vec<&RawValue> = result
            .get("tools")
            .and_then(|tools| serde_json::from_str(tools).ok())
            .ok_or("it holds no list of tools")?;
        let tool_count = self.definitions.len() + self.unreadable + tools.len();
        if self.total_len > MAX_LEN || tool_count > MAX_TOOLS {
            return Err("its list is past the limit of 10,000 tools or 32 MB".into());
        }

        let mut scratch = Vec::new();
        for tool in tools {
            let text = response.credentials.redact(tool.get().as_bytes());
            match Tape::parse_lossy(&text, &mut scratch) {
                Ok(tape) if depth(tape.root()) <= MAX_DEPTH => self.add_tool(tape.root()),
                _ => self.unreadable += 1,
            }
        }
        let next_cursor = result.parse::<String>("nextCursor");
        Ok(next_cursor.filter(|cursor| !cursor.is_empty()))
    }

    fn add_tool(&mut self, tool: Json<'_>) {
        let name = tool.get("name").and_then(Json::as_str).unwrap_or_default();
        if name.is_empty() || name.len() > MAX_NAME_LEN || self.definitions.contains_key(name) {
            self.unreadable += 1;
            return;
        }
        let definition = tool
            .members()
            .filter(|(key, value)| KEPT_FIELDS.contains(key) && !value.is_null())
            .map(|(key, value)| (key, value.to_value()))
            .collect();
        self.definitions.insert(name.to_owned(), definition);
    }
}

fn depth(value: Json<'_>) -> usize {
    let member_values = value.members().map(|(_, member)| member);
    let children = value.items().chain(member_values);
    1 + children.map(depth).max().unwrap_or_default()
}
