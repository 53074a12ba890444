//! The tools of the workspace's files.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::mcp::{self, Content, Failure, Output};
use crate::store::listing::Search;
use crate::tool::{Builtin, Invocation, Toolset, ToolsetBuilder, paging};
use crate::workspace::files::{File, FileError, FileFilter, checked, normalize_name};

const DEFAULT_READ_LEN: u64 = 64 << 10;
/// In base64 this is 5 MB, the most that models' APIs accept.
const MAX_IMAGE_LEN: u64 = 3_750_000;

pub fn toolset() -> Arc<Toolset> {
    ToolsetBuilder::new("files", Arc::new(()))
        .with::<List>()
        .with::<Get>()
        .with::<Read>()
        .with::<super::file_upload::Upload>()
        .finish()
}

/// A file that the agent may not read is reported as missing.
pub(super) async fn find(invocation: Invocation<'_>, name: &str) -> Result<File, FileError> {
    let agent = invocation.agent;
    let name = checked(name)?;
    if !agent.files.may_read(name) {
        return Err(FileError::Missing(name.into()));
    }
    let files = &invocation.services.workspace_services.files;
    files.find(agent.workspace, name).await
}

/// List the workspace's files, in order of name. Its people and its other agents share them.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct List {
    /// Only names that start with this, such as "reports/".
    prefix: Option<String>,
    /// How many to return. The default is 25.
    #[schemars(range(min = 1, max = 100))]
    limit: Option<u16>,
    /// The `next_cursor` of the page before.
    cursor: Option<String>,
}

impl Builtin for List {
    const NAME: &str = "agnt_files_list";
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let paging = paging::<String>(self.limit, self.cursor.as_deref())?;
        let filter = FileFilter {
            workspace: invocation.agent.workspace,
            prefix: &self.prefix.unwrap_or_default(),
            patterns: invocation.agent.files.read.as_deref(),
            search: Search::default(),
        };
        let listing = filter.listing(paging.after.as_deref(), paging.fetch_limit());
        let found = listing.fetch(&mut *invocation.db().await?).await?;
        let page = paging.page(found, |file| file.name.clone());
        Ok(json!(page))
    }
}

/// Get a file's size and type, and a link with which anyone can download it for 15 minutes.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Get {
    name: String,
}

impl Builtin for Get {
    const NAME: &str = "agnt_files_get";
    const NORMALIZE: fn(&mut Value) = normalize_name;
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let files = &invocation.services.workspace_services.files;
        let file = find(invocation, &self.name).await?;
        Ok(json!(files.with_link(file)))
    }
}

/// Read a text file, a part at a time, or look at an image.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Read {
    name: String,
    /// In bytes: the `next_offset` of the part before.
    offset: Option<u64>,
    /// In bytes. The default is 65536.
    #[schemars(range(min = 4, max = 1_048_576))]
    length: Option<u64>,
}

impl Builtin for Read {
    const NAME: &str = "agnt_files_read";
    const NORMALIZE: fn(&mut Value) = normalize_name;
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let files = &invocation.services.workspace_services.files;
        let file = find(invocation, &self.name).await?;
        let size = file.size.cast_unsigned();
        let content_type = &file.content_type;
        let unreadable = |reason: &str| {
            Failure::invalid_arguments(format!(
                "this file ({content_type}, {size} bytes) {reason}; agnt_files_get gives a link to it"
            ))
        };
        if mcp::is_model_image_type(content_type) {
            if size > MAX_IMAGE_LEN {
                return Err(unreadable("is too large an image to show"));
            }
            let bytes = files.read(&file, 0..size).await?;
            return Ok(mcp::binary_block(content_type, &bytes));
        }

        let start = self.offset.unwrap_or_default().min(size);
        let end = size.min(start + self.length.unwrap_or(DEFAULT_READ_LEN));
        let bytes = files.read(&file, start..end).await?;
        let Some((skipped, text)) = whole_characters(&bytes, start > 0, end < size) else {
            return Err(unreadable("is not text in UTF-8"));
        };
        let text_start = start + skipped as u64;
        let text_end = text_start + text.len() as u64;
        let next_offset = (text_end < size).then_some(text_end);
        Ok(json!({
            "name": file.name,
            "size": size,
            "offset": text_start,
            "next_offset": next_offset,
            "text": text,
        }))
    }

    fn output(result: Value) -> Output {
        match result.get("type") {
            Some(_) => Content::Block(result).into(),
            None => Output::json(&result),
        }
    }
}

/// Decodes a byte range whose ends may each split a UTF-8 character. Returns the number of leading bytes that were
/// skipped and the whole characters after them, or `None` if the range is not text.
fn whole_characters(
    bytes: &[u8],
    is_cut_before: bool,
    is_cut_after: bool,
) -> Option<(usize, &str)> {
    let is_continuation_byte = |byte: &&u8| **byte & 0xc0 == 0x80;
    let skipped = if is_cut_before {
        bytes
            .iter()
            .take(3)
            .take_while(is_continuation_byte)
            .count()
    } else {
        0
    };
    let bytes = &bytes[skipped..];
    let text = match str::from_utf8(bytes) {
        Ok(text) => text,
        // An error with no length means that the input ends inside a character.
        Err(error) if is_cut_after && error.error_len().is_none() => {
            str::from_utf8(&bytes[..error.valid_up_to()]).ok()?
        }
        Err(_) => return None,
    };
    if text.contains('\0') {
        return None;
    }
    Some((skipped, text))
}
