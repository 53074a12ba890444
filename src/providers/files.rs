//! The tools of the workspace's files.

use std::sync::Arc;

use base64::prelude::*;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::FilePattern;
use crate::mcp::{Content, Failure, Output};
use crate::tool::{Builtin, Family, Invocation, Toolset, page};
use crate::workspace::files::{File, FileError, NewFile, Overwrite, checked};

const USUAL_READ_LEN: u64 = 64 << 10;
/// What models' APIs take, once it is in base64.
const MAX_IMAGE_LEN: u64 = 3_750_000;

pub fn family() -> Arc<Toolset> {
    Family::new("files", Arc::new(()))
        .with::<List>()
        .with::<Get>()
        .with::<Read>()
        .with::<Upload>()
        .finish()
}

/// A file that the agent may not read looks like one that is not there.
async fn find(
    Invocation {
        agent, services, ..
    }: Invocation<'_>,
    name: &str,
) -> Result<File, FileError> {
    let name = checked(name)?;
    if !agent.files.may_read(name) {
        return Err(FileError::Missing(name.into()));
    }
    services
        .workspace_services
        .files
        .find(agent.workspace, name)
        .await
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
        let (files, page) = (
            &invocation.services.workspace_services.files,
            page::<String>(self.limit, self.cursor.as_deref())?,
        );
        let agent = invocation.agent;
        let found = files
            .page(
                agent.workspace,
                &self.prefix.unwrap_or_default(),
                agent.files.read.as_deref(),
                page.after.as_deref(),
                page.wanted(),
            )
            .await?;
        Ok(page.answer(found, |file| file.name.clone()))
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
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        Ok(invocation
            .services
            .workspace_services
            .files
            .with_link(&find(invocation, &self.name).await?))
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
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let files = &invocation.services.workspace_services.files;
        let file = find(invocation, &self.name).await?;
        let (size, kind) = (file.size.cast_unsigned(), &file.content_type);
        let unreadable = |why: &str| {
            Failure::invalid_arguments(format!(
                "this file ({kind}, {size} bytes) {why}; agnt_files_get gives a link to it"
            ))
        };
        if matches!(
            kind.as_str(),
            "image/png" | "image/jpeg" | "image/gif" | "image/webp"
        ) {
            if size > MAX_IMAGE_LEN {
                return Err(unreadable("is too large an image to show"));
            }
            return Ok(
                json!({"type": "image", "mimeType": kind, "data": BASE64_STANDARD.encode(files.read(&file, 0..size).await?)}),
            );
        }
        let start = self.offset.unwrap_or_default().min(size);
        let end = size.min(start + self.length.unwrap_or(USUAL_READ_LEN));
        let bytes = files.read(&file, start..end).await?;
        let (skipped, text) = whole_letters(&bytes, start > 0, end < size)
            .ok_or_else(|| unreadable("is not text in UTF-8"))?;
        let (offset, next) = (
            start + skipped as u64,
            start + (skipped + text.len()) as u64,
        );
        Ok(
            json!({"name": file.name, "size": size, "offset": offset, "next_offset": (next < size).then_some(next), "text": text}),
        )
    }

    fn output(result: Value) -> Output {
        match result.get("mimeType") {
            Some(_) => Content::Block(result).into(),
            None => Output::json(&result),
        }
    }
}

/// The text of a range whose ends may each cut a letter, after the number of bytes that were passed over.
fn whole_letters(bytes: &[u8], is_cut_before: bool, is_cut_after: bool) -> Option<(usize, &str)> {
    let skipped = bytes
        .iter()
        .take(3)
        .take_while(|byte| is_cut_before && **byte & 0xc0 == 0x80)
        .count();
    let text = match str::from_utf8(&bytes[skipped..]) {
        Ok(text) => text,
        Err(cut) if is_cut_after && cut.error_len().is_none() => {
            str::from_utf8(&bytes[skipped..][..cut.valid_up_to()]).ok()?
        }
        Err(_) => return None,
    };
    (!text.contains('\0')).then_some((skipped, text))
}

/// Store a file in the workspace. Give its content as `text` or as `base64`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Upload {
    /// Such as "reports/march.csv".
    name: String,
    text: Option<String>,
    base64: Option<String>,
    /// The default follows from the name.
    content_type: Option<String>,
    /// Replace a file that has this name, if it is one that you may replace.
    overwrite: Option<bool>,
}

impl Builtin for Upload {
    const NAME: &str = "agnt_files_upload";
    const IS_READ_ONLY: bool = false;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let bytes = match (self.text, self.base64) {
            (Some(text), None) => text.into_bytes(),
            (None, Some(encoded)) => decode(&encoded).map_err(|error| {
                Failure::invalid_arguments(format!("`base64` is not base64: {error}"))
            })?,
            _ => return Err(Failure::invalid_arguments("give either `text` or `base64`")),
        };
        let Invocation {
            agent, services, ..
        } = invocation;
        let name = checked(&self.name)?;
        if !agent.files.may_write(name) {
            let allowed: Vec<_> = agent
                .files
                .write
                .iter()
                .flatten()
                .take(20)
                .map(FilePattern::as_str)
                .collect();
            return Err(Failure::invalid_arguments(format!(
                "you may not write `{name}`, but only names that match {allowed:?}"
            )));
        }
        let overwrite = match (self.overwrite.unwrap_or_default(), &agent.files.write) {
            (false, _) => Overwrite::Never,
            (true, None) => Overwrite::Own,
            (true, Some(_)) => Overwrite::Any,
        };
        let new = NewFile {
            workspace: agent.workspace,
            quota_mb: agent.quotas.files_mb,
            name,
            content_type: self.content_type.as_deref(),
            size: Some(bytes.len() as u64),
            agent: Some(agent.id),
            overwrite,
        };
        Ok(json!(
            services
                .workspace_services
                .files
                .put(new, futures_util::stream::iter([Ok(bytes.into())]))
                .await?
        ))
    }
}

/// As models write it: perhaps as a data URL, in lines, or with no padding.
fn decode(text: &str) -> Result<Vec<u8>, base64::DecodeError> {
    let text = text
        .strip_prefix("data:")
        .and_then(|url| url.split_once(";base64,"))
        .map_or(text, |(_, data)| data);
    BASE64_STANDARD_NO_PAD.decode(
        text.split_ascii_whitespace()
            .collect::<String>()
            .trim_end_matches('='),
    )
}
