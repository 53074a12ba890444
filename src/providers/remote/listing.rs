//! Fetches every page of a server's tools, within bounds that a server cannot stretch.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::exchange::ServerResponse;
use super::{Definitions, McpClient};
use crate::json::{self, Json, Tape};
use crate::mcp::{Failure, RpcRequest};
use crate::upstream::{Client, UpstreamError};

const DEADLINE: Duration = Duration::from_secs(30);
const MAX_PAGES: usize = 1_000;
const MAX_TOOLS: usize = 10_000;
const MAX_LEN: usize = 32 << 20;
const MAX_NAME_LEN: usize = 512;
/// Leaves room for what a definition is wrapped in when it is stored or listed.
const MAX_DEPTH: usize = json::MAX_DEPTH - 16;
/// All that reaches an agent, and so all that pinning compares.
const KEPT: [&str; 6] = [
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
    /// How many entries had no name, had another's, or nested too deeply.
    pub unreadable: usize,
    len: usize,
}

impl McpClient {
    pub async fn list(self: &Arc<Self>, client: &Client) -> Result<Listing, Failure> {
        tokio::time::timeout(DEADLINE, self.pages(client))
            .await
            .unwrap_or_else(|_| {
                self.mark_suspect(client);
                Err(Failure::new(
                    crate::mcp::FailureCode::Timeout,
                    "the MCP server did not list its tools within 30 s",
                ))
            })
    }

    async fn pages(self: &Arc<Self>, client: &Client) -> Result<Listing, Failure> {
        let endless =
            |why: &str| UpstreamError::Unusable(format!("its list of tools has no end: {why}"));
        let (mut listing, mut params, mut cursors) =
            (Listing::default(), Vec::new(), HashSet::new());
        for _ in 0..MAX_PAGES {
            let ask = RpcRequest {
                method: "tools/list",
                params: &params,
                ..RpcRequest::default()
            };
            let Some(cursor) = self
                .request(client, &ask, None, |answer| listing.add_page(&answer))
                .await?
            else {
                let session = self.session(client, true).await?;
                listing.protocol_version = session
                    .version
                    .iter()
                    .filter_map(|version| version.to_str().ok())
                    .collect();
                return Ok(listing);
            };
            params = format!(r#""cursor":{},"#, Value::from(&*cursor)).into();
            if !cursors.insert(cursor) {
                return Err(endless("a cursor comes round again").into());
            }
        }
        Err(endless("it has more than 1,000 pages").into())
    }
}

impl Listing {
    /// Gives the cursor of the next page.
    fn add_page(&mut self, answer: &ServerResponse<'_>) -> Result<Option<String>, String> {
        self.len += answer
            .result
            .iter()
            .map(|(_, value)| value.len())
            .sum::<usize>();
        let tools = answer
            .result
            .get("tools")
            .and_then(|tools| serde_json::from_str(tools).ok());
        let tools: Vec<&serde_json::value::RawValue> = tools.ok_or("it holds no list of tools")?;
        if self.len > MAX_LEN || self.definitions.len() + self.unreadable + tools.len() > MAX_TOOLS
        {
            return Err("its list is past the limit of 10,000 tools or 32 MB".into());
        }
        let mut scratch = Vec::new();
        for tool in tools {
            let text = answer.credentials.redact(tool.get().as_bytes());
            let tape = Tape::parse_lossy(&text, &mut scratch)
                .ok()
                .filter(|tape| depth(tape.root()) <= MAX_DEPTH);
            let tool = tape.as_ref().map_or(Json::EMPTY_OBJECT, Tape::root);
            match tool.get("name").and_then(Json::as_str) {
                Some(name)
                    if (1..=MAX_NAME_LEN).contains(&name.len())
                        && !self.definitions.contains_key(name) =>
                {
                    let kept = tool
                        .members()
                        .filter(|(key, value)| KEPT.contains(key) && !value.is_null());
                    self.definitions.insert(
                        name.to_owned(),
                        kept.map(|(key, value)| (key, value.to_value())).collect(),
                    );
                }
                _ => self.unreadable += 1,
            }
        }
        Ok(answer
            .result
            .parse::<String>("nextCursor")
            .filter(|cursor| !cursor.is_empty()))
    }
}

fn depth(value: Json<'_>) -> usize {
    1 + value
        .items()
        .chain(value.members().map(|(_, member)| member))
        .map(depth)
        .max()
        .unwrap_or_default()
}
