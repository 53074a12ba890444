//! What a family implements, and what its handlers may use.

mod bucket;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde_json::Value;

pub use bucket::{Bucket, Buckets};

use crate::config::Cents;
use crate::json::Json;
use crate::mcp::Failure;
use crate::upstream::Client;

/// What belongs to the worker that a call runs on.
pub struct Context {
    pub client: Client,
}

pub trait Handler: Send + Sync {
    /// Does the slow part of getting ready, off the call path. It is called when an agent picks the tool.
    fn prepare(&self);

    /// `None` when the arguments are good as they came; otherwise a mended copy to run with.
    fn check(&self, arguments: Json<'_>) -> Result<Option<Value>, Failure>;

    /// On success, appends the MCP result to `out`; on failure, leaves it alone.
    fn run<'a>(
        &'a self,
        arguments: Json<'a>,
        context: &'a Context,
        out: &'a mut Vec<u8>,
    ) -> BoxFuture<'a, Result<(), Failure>>;
}

pub struct Tool {
    pub name: Arc<str>,
    /// The source's slug, or the family.
    pub provider: Arc<str>,
    pub price: Cents,
    /// Its entry in its toolset's `definitions`.
    pub definition: Range<usize>,
    pub handler: Box<dyn Handler>,
}

/// The tools of one source.
pub struct Toolset {
    /// What all their names start with.
    pub prefix: String,
    /// Their entries in `tools/list`, each after a comma.
    pub definitions: Bytes,
    pub tools: Vec<Arc<Tool>>,
    by_name: HashMap<Arc<str>, usize>,
}

impl Toolset {
    pub fn new(prefix: String, definitions: Bytes, tools: impl Iterator<Item = Tool>) -> Self {
        let tools: Vec<_> = tools.map(Arc::new).collect();
        let by_name = tools.iter().enumerate().map(|(index, tool)| (Arc::clone(&tool.name), index)).collect();
        Self { prefix, definitions, tools, by_name }
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }
}
