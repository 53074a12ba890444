//! Sends a workspace's files as the file arguments of a request, without holding them in memory.
//!
//! The request is built with a random marker as each file's content. Its body is then cut at the markers.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use serde_json::Value;

use crate::config::random_token;
use crate::json::Json;
use crate::mcp::Failure;
use crate::openapi::{BodyStream, Plan, UpstreamRequest, encode_component};
use crate::providers::files::find;
use crate::tool::Invocation;
use crate::workspace::WorkspaceServices;
use crate::workspace::files::{File, checked};

const MAX_FILES: usize = 100;
const MAX_UNMARKED_NAME_LEN: usize = 100;

pub struct Attachments {
    /// With a data URL in place of each name.
    pub arguments: Value,
    /// Each with its marker.
    files: Vec<(String, Arc<File>)>,
    services: Arc<WorkspaceServices>,
}

#[derive(Clone)]
enum Piece {
    Bytes(Bytes),
    File(Arc<File>),
}

/// `arguments` with an empty file in place of each name, for a request that is only checked.
pub fn without_names(plan: &Plan, arguments: Json<'_>) -> Value {
    let mut arguments = arguments.to_value();
    for (_, value) in plan.named_files(&mut arguments) {
        *value = "data:,".into();
    }
    arguments
}

/// Refuses any other spelling of a file's name than `file:NAME`, so that a rule on that name cannot be passed by.
pub fn require_plain_names(plan: &Plan, arguments: Json<'_>) -> Result<(), Failure> {
    for (name, value) in plan.named_files(&mut arguments.to_value()) {
        let plain = format!("file:{}", checked(&name)?);
        if *value != plain {
            return Err(write_as(&plain));
        }
    }
    Ok(())
}

fn write_as(plain: &str) -> Failure {
    Failure::invalid_arguments(format!(
        "to send that file of the workspace, write `{plain}`"
    ))
}

/// A name such as `Makefile` is base64 too, and would be sent as a few bytes of nonsense.
async fn refuse_unmarked_names(
    plan: &Plan,
    arguments: &mut Value,
    invocation: Invocation<'_>,
) -> Result<(), Failure> {
    let texts = plan
        .file_values(arguments)
        .filter_map(|value| value.as_str());
    let may_be_name =
        |text: &&str| text.len() <= MAX_UNMARKED_NAME_LEN && !text.contains(['.', ':']);
    for text in Vec::from_iter(texts.filter(may_be_name).take(MAX_FILES)) {
        if find(invocation, text).await.is_ok() {
            return Err(write_as(&format!("file:{text}")));
        }
    }
    Ok(())
}

impl Attachments {
    /// `None` if the call names no file.
    pub async fn find(plan: &Plan, invocation: Invocation<'_>) -> Result<Option<Self>, Failure> {
        let mut arguments = invocation.call.arguments.to_value();
        if !invocation.host.is_public() {
            refuse_unmarked_names(plan, &mut arguments, invocation).await?;
        }
        let named = plan.named_files(&mut arguments);
        if !named.is_empty() && invocation.host.is_public() {
            return Err(Failure::invalid_arguments(
                "a website's visitor cannot send the workspace's files",
            ));
        }
        if named.len() > MAX_FILES {
            return Err(Failure::invalid_arguments(format!(
                "a call sends at most {MAX_FILES} of the workspace's files"
            )));
        }
        let mut files = Vec::new();
        for (name, value) in named {
            let file = find(invocation, &name).await?;
            let marker = random_token::<16>("");
            let media_type = file
                .content_type
                .split([';', ','])
                .next()
                .unwrap_or_default();
            let mut url = format!("data:{media_type};name=");
            encode_component(&mut url, file.name.rsplit('/').next().unwrap_or_default());
            *value = format!("{url},{marker}").into();
            files.push((marker, Arc::new(file)));
        }
        let services = Arc::clone(&invocation.services.workspace_services);
        Ok((!files.is_empty()).then_some(Self {
            arguments,
            files,
            services,
        }))
    }

    /// For a request that was built from [`Attachments::arguments`].
    pub fn attach_to(&self, request: &mut UpstreamRequest) {
        let mut rest = request.body.clone();
        let mut pieces = Vec::new();
        let mut len = rest.len();
        for (marker, file) in &self.files {
            // An override may have replaced it.
            let Some(offset) = memchr::memmem::find(&rest, marker.as_bytes()) else {
                continue;
            };
            pieces.push(Piece::Bytes(rest.split_to(offset)));
            pieces.push(Piece::File(Arc::clone(file)));
            rest = rest.slice(marker.len()..);
            len = len - marker.len() + file.size.cast_unsigned() as usize;
        }
        pieces.push(Piece::Bytes(rest));
        let services = Arc::clone(&self.services);
        let open = move || {
            let services = Arc::clone(&services);
            stream::iter(pieces.clone())
                .flat_map(move |piece| chunks_of(piece, Arc::clone(&services)))
                .boxed()
        };
        // An empty file is still a body.
        request
            .headers
            .insert(http::header::CONTENT_LENGTH, len.into());
        request.stream = Some(Box::new(BodyStream {
            len,
            open: Arc::new(open),
        }));
    }
}

fn chunks_of(
    piece: Piece,
    services: Arc<WorkspaceServices>,
) -> BoxStream<'static, io::Result<Bytes>> {
    let file = match piece {
        Piece::Bytes(bytes) => return stream::iter([Ok(bytes)]).boxed(),
        Piece::File(file) => file,
    };
    let opened = async move {
        services
            .files
            .stream(&file)
            .await
            .map(TryStreamExt::err_into::<crate::workspace::files::FileError>)
    };
    // The cause names buckets and paths, which a failure keeps out of its message.
    stream::once(opened)
        .try_flatten()
        .map_err(|error| io::Error::other(Failure::from(error).message))
        .boxed()
}
