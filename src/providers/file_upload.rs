//! The tool that stores a file: from its arguments, from a result that was kept, or from a call of another tool.

use std::sync::Arc;

use base64::prelude::*;
use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::result_read;
use crate::config::FilePattern;
use crate::mcp::{Content, Delivery, Failure, FailureCode, Output};
use crate::results::WholeResult;
use crate::tool::{Agent, Builtin, Destination, Invocation};
use crate::workspace::files::{FileError, Overwrite, checked, content_type_of, normalize_name};

/// Store a file in the workspace. Give its content as `text` or as `base64`. Or save a tool's whole result without reading
/// it, such as a download: give a `result_id`, or the `tool` to call and its `arguments`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Upload {
    /// Such as "reports/march.csv".
    name: String,
    text: Option<String>,
    base64: Option<String>,
    result_id: Option<String>,
    tool: Option<String>,
    arguments: Option<Map<String, Value>>,
    /// The default follows from the name.
    content_type: Option<String>,
    /// Replace a file that has this name, if it is one that you may replace.
    overwrite: Option<bool>,
}

impl Builtin for Upload {
    const NAME: &str = "agnt_files_upload";
    const IS_READ_ONLY: bool = false;
    const NORMALIZE: fn(&mut Value) = normalize_name;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let destination = destination(
            invocation.agent,
            &self.name,
            self.content_type,
            self.overwrite.unwrap_or_default(),
        )?;
        match (
            self.text,
            self.base64,
            self.result_id,
            self.tool,
            self.arguments,
        ) {
            (Some(text), None, None, None, None) => {
                save(invocation, &destination, text.into(), None).await
            }
            (None, Some(encoded), None, None, None) => {
                let bytes = decode_base64(&encoded).map_err(|error| {
                    Failure::invalid_arguments(format!("`base64` is not base64: {error}"))
                })?;
                save(invocation, &destination, bytes.into(), None).await
            }
            (None, None, Some(id), None, None) => {
                save_result(
                    invocation,
                    &destination,
                    &*result_read::find(invocation, &id).await?,
                )
                .await
            }
            (None, None, None, Some(tool), arguments) => {
                save_call(
                    invocation,
                    destination,
                    tool,
                    arguments.unwrap_or_default().into(),
                )
                .await
            }
            _ => Err(Failure::invalid_arguments(
                "give either `text` or `base64`, or `result_id`, or `tool` with its `arguments`",
            )),
        }
    }
}

fn destination(
    agent: &Agent,
    name: &str,
    content_type: Option<String>,
    overwrite: bool,
) -> Result<Destination, Failure> {
    let name = checked(name)?;
    content_type_of(name, content_type.as_deref())?;
    if !agent.files.may_write(name) {
        let allowed = Vec::from_iter(
            agent
                .files
                .write
                .iter()
                .flatten()
                .take(20)
                .map(FilePattern::as_str),
        );
        return Err(Failure::invalid_arguments(format!(
            "you may not write `{name}`, but only names that match {allowed:?}"
        )));
    }
    Ok(Destination {
        name: name.into(),
        content_type,
        overwrite: match (overwrite, &agent.files.write) {
            (false, _) => Overwrite::Never,
            (true, None) => Overwrite::Own,
            (true, Some(_)) => Overwrite::Any,
        },
        streamed: Default::default(),
    })
}

async fn save(
    invocation: Invocation<'_>,
    destination: &Destination,
    bytes: Bytes,
    media_type: Option<&str>,
) -> Result<Value, Failure> {
    let size = bytes.len() as u64;
    destination
        .save(
            &invocation,
            media_type,
            Some(size),
            stream::iter([Ok(bytes)]).boxed(),
        )
        .await
}

async fn save_result(
    invocation: Invocation<'_>,
    destination: &Destination,
    result: &WholeResult,
) -> Result<Value, Failure> {
    let unusable = || {
        Failure::new(
            FailureCode::UpstreamError,
            "the result's data is not base64",
        )
    };
    let (bytes, media_type) = result.to_file().ok_or_else(unusable)?;
    save(invocation, destination, bytes, media_type).await
}

async fn save_call(
    invocation: Invocation<'_>,
    destination: Destination,
    tool: String,
    arguments: Value,
) -> Result<Value, Failure> {
    let Invocation {
        agent,
        services,
        host,
        ..
    } = invocation;
    // So that no call is made for a file that cannot be stored.
    let new_file = destination.new_file(agent, None, None);
    services
        .workspace_services
        .files
        .check_name(&new_file)
        .await?;

    let destination = Arc::new(destination);
    let called = host
        .call(tool, arguments, Some(Arc::clone(&destination)))
        .await;
    let output = called.map_err(|failure| failure.suspending(Upload::NAME, String::new))?;
    let streamed = destination.streamed.lock().take();
    let saved = match (streamed, &output) {
        (Some(saved), _) => saved,
        (
            None,
            Output::Content {
                body: Content::Notice(notice),
                ..
            },
        ) => Err(FileError::Invalid(notice.clone()).into()),
        (None, output) => save_result(invocation, &destination, &WholeResult::of(output)).await,
    };
    saved.map_err(|mut failure| {
        failure
            .message
            .insert_str(0, "the tool has run, but its result was not saved: ");
        failure.delivery = Delivery::Sent;
        failure
    })
}

/// Accepts base64 as models write it: perhaps as a data URL, split into lines, or without padding.
fn decode_base64(text: &str) -> Result<Vec<u8>, base64::DecodeError> {
    let data_url = text
        .strip_prefix("data:")
        .and_then(|url| url.split_once(";base64,"));
    let encoded = data_url.map_or(text, |(_, data)| data);
    let encoded: String = encoded.split_ascii_whitespace().collect();
    BASE64_STANDARD_NO_PAD.decode(encoded.trim_end_matches('='))
}
