//! The workspace's file in which an agent's content, or a call's result, is to be saved.

use bytes::Bytes;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Agent, Invocation};
use crate::mcp::Failure;
use crate::workspace::files::{FileError, NewFile, Overwrite, Uploader};

pub struct Destination {
    pub name: String,
    pub content_type: Option<String>,
    pub overwrite: Overwrite,
    /// What [`Destination::save`] gave a handler that has streamed its result there.
    pub streamed: Mutex<Option<Result<Value, Failure>>>,
}

impl Destination {
    /// `media_type` is what the content's source says it is.
    pub fn new_file<'a>(
        &'a self,
        agent: &Agent,
        media_type: Option<&'a str>,
        size: Option<u64>,
    ) -> NewFile<'a> {
        let is_specific = |media_type: &&str| {
            media_type.len() <= 200
                && media_type
                    .parse::<mime_guess::Mime>()
                    .is_ok_and(|parsed| parsed.subtype() != "octet-stream")
        };
        NewFile {
            workspace: agent.workspace,
            quota_mb: agent.quotas.files_mb,
            name: &self.name,
            content_type: self
                .content_type
                .as_deref()
                .or(media_type.filter(is_specific)),
            size,
            uploader: Uploader::Agent(agent.id),
            overwrite: self.overwrite,
        }
    }

    /// Returns the file as the model is shown it.
    pub async fn save(
        &self,
        invocation: &Invocation<'_>,
        media_type: Option<&str>,
        size: Option<u64>,
        content: BoxStream<'_, Result<Bytes, FileError>>,
    ) -> Result<Value, Failure> {
        let new_file = self.new_file(invocation.agent, media_type, size);
        let file = invocation
            .services
            .workspace_services
            .files
            .put(new_file, content)
            .await?;
        Ok(json!(file))
    }
}
