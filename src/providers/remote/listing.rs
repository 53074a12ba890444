//! Fetches every page of a server's lists, within fixed limits on time, pages, items and bytes.

use std::collections::HashSet;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::error::{METHOD_NOT_FOUND, RequestError};
use super::exchange::ServerResponse;
use super::handshake::HandshakeWait;
use super::pinning::{is_tool, label};
use super::{Definitions, McpClient};
use crate::json::{self, Json, Tape};
use crate::mcp::{Capabilities, Failure, FailureCode, ListKind, RpcRequest};
use crate::upstream::{Client, UpstreamError};

const DEADLINE: Duration = Duration::from_secs(30);
/// For each list besides that of tools.
const OTHER_DEADLINE: Duration = Duration::from_secs(10);
const MAX_PAGES: usize = 1_000;
/// A list that only repeats its tools for this long has ended.
const MAX_REPEATED_PAGES: usize = 50;
const MAX_ITEMS: usize = 10_000;
const MAX_LEN: usize = 32 << 20;
const TOO_LONG: &str = "its list is past the limit of 10,000 items or 32 MB";
const MAX_NAME_LEN: usize = 512;
const MAX_URI_LEN: usize = 8 << 10;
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

/// Those of a prompt or a resource. A size or a time would change with its contents, which are not pinned.
const KEPT_TEXTS: [&str; 4] = ["name", "title", "description", "mimeType"];

#[derive(Default)]
pub struct Listing {
    pub definitions: Definitions,
    pub protocol_version: String,
    pub has_tasks: bool,
    /// How many definitions had no name, had the name of another, or were nested too deeply.
    pub unreadable: usize,
    /// The lists that could not be fetched. They cost the server's tools nothing.
    pub failed: Vec<(ListKind, Failure)>,
}

/// One list, as far as it has been fetched.
#[derive(Default)]
struct Pages {
    /// `None` for tools.
    kind: Option<ListKind>,
    definitions: Definitions,
    unreadable: usize,
    /// How many items came again unchanged, as they do when a page comes twice.
    repeats: usize,
    /// The size in bytes of the pages so far.
    total_len: usize,
}

impl Listing {
    /// What the server offers, if its failed lists still have those of the `known` definitions that belong there.
    pub fn offered<'a>(&self, known: impl Iterator<Item = (&'a String, &'a Value)>) -> Definitions {
        let is_kept = |key: &str| {
            self.failed
                .iter()
                .any(|(kind, _)| key.starts_with(label(*kind)))
        };
        let mut offered = self.definitions.clone();
        offered.extend(
            known
                .filter(|(key, _)| is_kept(key))
                .map(|(key, definition)| (key.clone(), definition.clone())),
        );
        offered
    }
}

impl McpClient {
    pub async fn list(self: &Arc<Self>, client: &Client) -> Result<Listing, Failure> {
        let mut listing = self.list_tools(client).await?;
        let session = self.session(client, HandshakeWait::Full).await?;
        let version = session
            .version
            .as_ref()
            .and_then(|version| version.to_str().ok());
        listing.protocol_version = version.unwrap_or_default().to_owned();
        listing.has_tasks = session.offers.tasks;
        for kind in ListKind::ALL {
            let is_offered = if kind == ListKind::Prompts {
                session.offers.prompts
            } else {
                session.offers.resources
            };
            if !is_offered {
                continue;
            }
            match self.fetch(client, Some(kind), OTHER_DEADLINE).await {
                Ok(pages) => {
                    listing.definitions.extend(pages.definitions);
                    listing.unreadable += pages.unreadable;
                }
                Err(failure) => listing.failed.push((kind, failure)),
            }
        }
        Ok(listing)
    }

    pub async fn list_tools(self: &Arc<Self>, client: &Client) -> Result<Listing, Failure> {
        let Pages {
            definitions,
            unreadable,
            ..
        } = self.fetch(client, None, DEADLINE).await?;
        Ok(Listing {
            definitions,
            unreadable,
            ..Listing::default()
        })
    }

    async fn fetch(
        self: &Arc<Self>,
        client: &Client,
        kind: Option<ListKind>,
        deadline: Duration,
    ) -> Result<Pages, Failure> {
        let mut pages = Pages {
            kind,
            ..Pages::default()
        };
        let Ok(outcome) = tokio::time::timeout(deadline, self.add_pages(client, &mut pages)).await
        else {
            self.mark_suspect(client);
            let message = format!(
                "the MCP server did not list its {} within {} s",
                pages.key(),
                deadline.as_secs()
            );
            return Err(Failure::new(FailureCode::Timeout, message));
        };
        outcome.map(|()| pages)
    }

    /// A server that has only prompts or resources may not know `tools/list`.
    fn has_content(&self) -> bool {
        let session = self.sessions.current.load();
        session
            .as_ref()
            .is_some_and(|session| session.offers.prompts || session.offers.resources)
    }

    /// Some servers end their list with the last cursor again, with an empty one, or not at all.
    async fn add_pages(
        self: &Arc<Self>,
        client: &Client,
        pages: &mut Pages,
    ) -> Result<(), Failure> {
        let mut cursor: Option<String> = None;
        let mut seen_cursors = HashSet::new();
        let mut repeated_pages = 0;
        let mut has_news = true;
        for _ in 0..MAX_PAGES {
            let params = cursor
                .as_ref()
                .map(|cursor| format!(r#""cursor":{cursor},"#));
            let request = RpcRequest {
                method: pages.kind.map_or("tools/list", ListKind::method),
                capabilities: Capabilities::ALL,
                may_sample: true,
                params: params.as_deref().unwrap_or_default().as_bytes(),
                ..RpcRequest::default()
            };
            let known_count = pages.definitions.len();
            let known_repeats = pages.repeats;
            let outcome = self
                .request(client, &request, None, |response| pages.add_page(&response))
                .await;
            let follows_empty_cursor = cursor.as_deref() == Some(r#""""#);
            let next_cursor = match outcome {
                Ok(Some(next_cursor)) => next_cursor,
                Ok(None) => return Ok(()),
                Err(RequestError::Rejected(response))
                    if follows_empty_cursor && matches!(response.status.as_u16(), 200 | 400) =>
                {
                    return Ok(());
                }
                Err(RequestError::Rejected(response))
                    if response.code() == Some(METHOD_NOT_FOUND)
                        && cursor.is_none()
                        && self.has_content() =>
                {
                    return Ok(());
                }
                Err(error) => return Err(error.into()),
            };
            has_news = pages.definitions.len() > known_count;
            if has_news {
                repeated_pages = 0;
            } else if pages.repeats > known_repeats {
                repeated_pages += 1;
            }
            let is_new_cursor = seen_cursors.insert(next_cursor.clone());
            if !has_news && !is_new_cursor && follows_empty_cursor {
                return Ok(());
            }
            if !has_news && (!is_new_cursor || repeated_pages == MAX_REPEATED_PAGES) {
                break;
            }
            cursor = Some(next_cursor);
        }
        // Taking a list with no tool and no end for an empty one would withdraw the tools that are served.
        if has_news || pages.definitions.is_empty() {
            return Err(UpstreamError::Unusable(format!(
                "its list of {} has no end within 1,000 pages",
                pages.key()
            ))
            .into());
        }
        Ok(())
    }
}

impl Pages {
    fn key(&self) -> &'static str {
        self.kind.map_or("tools", ListKind::key)
    }

    /// Returns the cursor of the next page, as JSON.
    fn add_page(&mut self, response: &ServerResponse<'_>) -> Result<Option<String>, String> {
        let result = &response.result;
        let page_len: usize = result.iter().map(|(_, value)| value.len()).sum();
        let is_first_page = self.total_len == 0;
        self.total_len += page_len;
        // Go writes an empty list as null.
        let may_be_empty = !is_first_page || result.iter().any(|(key, _)| key == self.key());
        let items: Vec<&RawValue> = result
            .get(self.key())
            .or(may_be_empty.then_some("[]"))
            .and_then(|items| serde_json::from_str(items).ok())
            .ok_or_else(|| format!("it holds no list of {}", self.key()))?;
        if self.total_len > MAX_LEN || items.len() > MAX_ITEMS {
            return Err(TOO_LONG.into());
        }

        let mut scratch = Vec::new();
        for item in items {
            let text = response.credentials.redact(item.get().as_bytes());
            match Tape::parse(&text, &mut scratch) {
                Ok(tape) if depth(tape.root()) <= MAX_DEPTH => self.add(tape.root()),
                _ => self.unreadable += 1,
            }
        }
        if self.definitions.len() + self.unreadable > MAX_ITEMS {
            return Err(TOO_LONG.into());
        }
        let is_cursor = |json: &&str| json.starts_with('"') || json.parse::<NonZeroU64>().is_ok();
        Ok(result
            .get("nextCursor")
            .filter(is_cursor)
            .map(str::to_owned))
    }

    fn add(&mut self, item: Json<'_>) {
        let read = match self.kind {
            None => read_tool(item),
            Some(kind) => read_content(kind, item),
        };
        let Some((key, definition)) = read else {
            self.unreadable += 1;
            return;
        };
        match self.definitions.get(&key) {
            Some(known) if *known == definition => self.repeats += 1,
            Some(_) => self.unreadable += 1,
            None => {
                self.definitions.insert(key, definition);
            }
        }
    }
}

fn id_of<'a>(item: Json<'a>, key: &str, max_len: usize) -> Option<&'a str> {
    item.get(key)?
        .as_str()
        .filter(|id| (1..=max_len).contains(&id.len()))
}

fn read_tool(tool: Json<'_>) -> Option<(String, Value)> {
    let name = id_of(tool, "name", MAX_NAME_LEN).filter(|name| is_tool(name))?;
    let kept = tool
        .members()
        .filter(|(key, value)| KEPT_FIELDS.contains(key) && !value.is_null());
    let mut definition: Value = kept.map(|(key, value)| (key, value.to_value())).collect();
    keep_ui(tool, &mut definition);
    Some((name.to_owned(), definition))
}

/// Keeps only members of the right type, because one of the wrong type would make a client reject the whole list.
fn read_content(kind: ListKind, item: Json<'_>) -> Option<(String, Value)> {
    let id = id_of(item, kind.id_key(), MAX_URI_LEN)?;
    let mut definition = texts_of(item);
    if definition.get("name").is_none() {
        definition["name"] = id.into();
    }
    if let Some(arguments) = item
        .get("arguments")
        .filter(|arguments| arguments.is_array())
    {
        let named = arguments
            .items()
            .filter(|argument| id_of(*argument, "name", MAX_NAME_LEN).is_some());
        let arguments = named.map(|argument| {
            let mut kept = texts_of(argument);
            kept["required"] = argument
                .get("required")
                .is_some_and(|required| required.to_value() == true)
                .into();
            kept
        });
        definition["arguments"] = arguments.collect();
    }
    keep_ui(item, &mut definition);
    Some((format!("{}{id}", label(kind)), definition))
}

fn texts_of(item: Json<'_>) -> Value {
    KEPT_TEXTS
        .into_iter()
        .filter_map(|key| Some((key, item.get(key)?.as_str()?)))
        .collect()
}

/// Of `_meta`, only what MCP Apps put there is kept. Some servers name a page under an older key.
fn keep_ui(item: Json<'_>, definition: &mut Value) {
    let meta = |key| item.get("_meta")?.get(key);
    let mut ui = meta("ui")
        .filter(|ui| ui.is_object())
        .map(Json::to_value)
        .unwrap_or_default();
    if let Some(page) = meta("ui/resourceUri").filter(|_| ui["resourceUri"].is_null()) {
        ui["resourceUri"] = page.to_value();
    }
    if !ui.is_null() {
        definition["_meta"] = json!({ "ui": ui });
    }
}

fn depth(value: Json<'_>) -> usize {
    let member_values = value.members().map(|(_, member)| member);
    let children = value.items().chain(member_values);
    1 + children.map(depth).max().unwrap_or_default()
}
