//! One agent, ready to serve: its keys, and the table that both listing and calling read.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use crate::config::{self, AgentId, Digest, WorkspaceId};
use crate::http::Rope;
use crate::mcp::list_rope;
use crate::tool::{Bucket, Tool, Toolset};
use crate::usage::Wallet;

pub struct Agent {
    pub id: AgentId,
    pub workspace: WorkspaceId,
    pub keys: Box<[Digest]>,
    pub is_enabled: bool,
    pub bucket: Arc<Bucket>,
    pub wallet: Arc<Wallet>,
    pub picks: Picks,
}

pub struct Picks {
    pub tools: HashMap<Arc<str>, Arc<Tool>>,
    /// The `tools/list` answer up to its id, as slices of its sources' definitions.
    pub list: Rope,
}

impl Picks {
    pub fn new<'a>(config: &config::Agent, toolsets: impl Iterator<Item = &'a Toolset>) -> Self {
        let (mut tools, mut definitions) = (HashMap::default(), Vec::new());
        for toolset in toolsets {
            let mut places = BTreeSet::new();
            for pattern in config.tools.iter().filter(|pattern| pattern.may_reach(&toolset.prefix)) {
                if pattern.stem() == pattern.as_str() {
                    places.extend(toolset.position(pattern.as_str()));
                } else {
                    places
                        .extend((0..toolset.tools.len()).filter(|place| pattern.matches(&toolset.tools[*place].name)));
                }
            }
            let picked =
                places.into_iter().map(|place| &toolset.tools[place]).filter(|tool| !config.excludes(&tool.name));
            let picked: Vec<_> = picked.collect();
            definitions.extend(Rope::slices(&toolset.definitions, picked.iter().map(|tool| tool.definition.clone())));
            for tool in picked {
                tool.handler.prepare();
                tools.insert(Arc::clone(&tool.name), Arc::clone(tool));
            }
        }
        Self { tools, list: list_rope(definitions) }
    }
}
