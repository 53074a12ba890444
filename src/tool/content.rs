//! What MCP servers have besides tools: prompts, resources, and the pages of Apps. And which of that one agent has.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::{Tool, Toolset};
use crate::config::{self, Digest};
use crate::http::Rope;
use crate::mcp::{ListKind, Offers, Uris, list_rope};

/// Every definition in here has a comma before it, and has the names and URIs that clients see.
pub struct ServerContent {
    pub uris: Uris,
    pub prompts: Vec<Prompt>,
    pub resources: Bytes,
    pub templates: Bytes,
    /// By the tool's name.
    pub app_tools: HashMap<Arc<str>, AppTool>,
    /// What runs each kind of request, by method. So those are limited and logged as calls are.
    pub handlers: HashMap<&'static str, Arc<Tool>>,
}

#[derive(Clone)]
pub struct Prompt {
    pub name: String,
    pub upstream_name: String,
    pub definition: Bytes,
}

/// What a tool's `_meta.ui` says.
pub struct AppTool {
    pub page: Option<String>,
    pub is_for_model: bool,
    pub is_for_page: bool,
}

pub struct AgentContent {
    prompts: BTreeMap<String, (Arc<ServerContent>, Prompt)>,
    /// The servers whose resources it may read.
    readable: Vec<Arc<ServerContent>>,
    /// The pages of its own tools, which it may read in any case. By URI.
    pages: HashMap<String, Arc<ServerContent>>,
    /// A page calls tools by its server's own names. These are the agent's tools that have each such name.
    page_names: HashMap<String, Vec<Arc<str>>>,
    pub handlers: HashMap<Arc<str>, Arc<Tool>>,
    lists: [OnceLock<(Rope, Digest)>; 3],
}

impl AgentContent {
    /// `tools` are the agent's. `None` if it has nothing else.
    pub(super) fn new(
        config: &config::Agent,
        sources: &[&Arc<Toolset>],
        tools: &foldhash::HashMap<Arc<str>, Arc<Tool>>,
    ) -> Option<Self> {
        let mut content = Self {
            prompts: BTreeMap::new(),
            readable: Vec::new(),
            pages: HashMap::new(),
            page_names: HashMap::new(),
            handlers: HashMap::new(),
            lists: Default::default(),
        };
        let mut repeated = HashSet::new();
        for toolset in sources {
            let Some(server) = &toolset.content else {
                continue;
            };
            let selects = |name: &str, pattern: &config::NamePattern| {
                let source =
                    pattern.source_among(sources.iter().map(|source| source.prefix.as_str()));
                pattern.matches(name) && source.is_none_or(|prefix| prefix == toolset.prefix)
            };
            for prompt in &server.prompts {
                if !config
                    .prompts
                    .iter()
                    .any(|pattern| selects(&prompt.name, pattern))
                {
                    continue;
                }
                let earlier = content
                    .prompts
                    .insert(prompt.name.clone(), (Arc::clone(server), prompt.clone()));
                repeated.extend(earlier.map(|(_, prompt)| prompt.name));
            }
            if config
                .resources
                .iter()
                .any(|slug| slug.as_str() == &*server.uris.slug)
            {
                content.readable.push(Arc::clone(server));
            }
            let own_tools = toolset.tools.iter().filter(|tool| {
                tools
                    .get(&tool.name)
                    .is_some_and(|own| Arc::ptr_eq(own, tool))
            });
            content.add_app(server, own_tools);
        }
        // As with tools, a name that two servers have reaches neither.
        content.prompts.retain(|name, _| !repeated.contains(name));
        let with_prompts = content.prompts.values().map(|(server, _)| server);
        for server in with_prompts
            .chain(&content.readable)
            .chain(content.pages.values())
        {
            let handlers = server.handlers.values();
            content
                .handlers
                .extend(handlers.map(|handler| (Arc::clone(&handler.name), Arc::clone(handler))));
        }
        (!content.handlers.is_empty()).then_some(content)
    }

    fn add_app<'a>(
        &mut self,
        server: &Arc<ServerContent>,
        tools: impl Iterator<Item = &'a Arc<Tool>>,
    ) {
        if server.app_tools.is_empty() {
            return;
        }
        for tool in tools {
            let app_tool = server.app_tools.get(&tool.name);
            if let Some(page) = app_tool.and_then(|tool| tool.page.clone()) {
                self.pages.insert(page, Arc::clone(server));
            }
            if app_tool.is_none_or(|tool| tool.is_for_page)
                && let Some(own_name) = tool.handler.override_key()
            {
                self.page_names
                    .entry(own_name.to_owned())
                    .or_default()
                    .push(Arc::clone(&tool.name));
            }
        }
    }

    pub fn offers(&self) -> Offers {
        let has_resources = !self.readable.is_empty();
        Offers {
            prompts: !self.prompts.is_empty(),
            resources: has_resources || !self.pages.is_empty(),
            subscriptions: has_resources,
            completions: has_resources || !self.prompts.is_empty(),
            apps: !self.pages.is_empty(),
            ..Offers::default()
        }
    }

    /// The response up to its id, and its digest.
    pub fn list(&self, kind: ListKind) -> &(Rope, Digest) {
        self.lists[kind as usize].get_or_init(|| {
            let mut definitions: Vec<Bytes> = match kind {
                ListKind::Prompts => self
                    .prompts
                    .values()
                    .map(|(_, prompt)| prompt.definition.clone())
                    .collect(),
                ListKind::Resources => self
                    .readable
                    .iter()
                    .map(|server| server.resources.clone())
                    .collect(),
                ListKind::Templates => self
                    .readable
                    .iter()
                    .map(|server| server.templates.clone())
                    .collect(),
            };
            definitions.retain(|definition| !definition.is_empty());
            let list = list_rope(kind.key(), definitions);
            let digest = Digest::of_parts(list.pieces());
            (list, digest)
        })
    }

    /// Its server, and that server's name for it.
    pub fn prompt(&self, name: &str) -> Option<(&ServerContent, &str)> {
        let (server, prompt) = self.prompts.get(name)?;
        Some((server, &prompt.upstream_name))
    }

    /// Its server, and that server's URI for it. It need not be listed.
    pub fn resource(&self, uri: &str) -> Option<(&ServerContent, String)> {
        let mut servers = self.pages.get(uri).into_iter().chain(&self.readable);
        servers.find_map(|server| Some((&**server, server.uris.for_server(uri)?)))
    }

    /// The tools whose page that is.
    pub fn tools_with_page<'a>(&'a self, uri: &'a str) -> impl Iterator<Item = &'a str> {
        let tools = self
            .pages
            .get(uri)
            .into_iter()
            .flat_map(|server| &server.app_tools);
        tools
            .filter(move |(_, tool)| tool.page.as_deref() == Some(uri))
            .map(|(name, _)| &**name)
    }

    pub fn has_prompt(&self, pattern: &config::NamePattern) -> bool {
        self.prompts.keys().any(|name| pattern.matches(name))
    }

    pub fn reads(&self, slug: &str) -> bool {
        self.readable
            .iter()
            .any(|server| &*server.uris.slug == slug)
    }

    /// The tool that a page means by `name`, unless two Apps have one of that name.
    pub fn tool_of_page(&self, name: &str) -> Option<&str> {
        match &self.page_names.get(name)?[..] {
            [only] => Some(only),
            _ => None,
        }
    }
}
