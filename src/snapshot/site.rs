//! A site as it is served, with the agents' tools that its visitors may call.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::registries::Registries;
use crate::config::{self, AgentId, GatewayCall, RateLimit, SiteTool, Slug};
use crate::http::RateLimiter;
use crate::openapi::ArgumentValidator;
use crate::sites::{CompiledSite, Refusal, ToolTraits, close_objects, fill_defaults};
use crate::store::StoreError;
use crate::store::resources::Resource;
use crate::tool::Agent;

#[derive(Serialize, Deserialize)]
pub struct SiteState {
    pub public_id: Arc<str>,
}

pub struct Site {
    pub rate_limiter: Arc<RateLimiter>,
    pub compiled: CompiledSite,
    /// `None` if none of its tools has `calls`.
    pub calls: Option<Arc<SiteCalls>>,
    /// The period in which a poll was last noted. See [`crate::usage::sites::SiteUsage::note_poll`].
    pub polled_in: AtomicU32,
}

impl Site {
    pub fn public_tool(&self, name: &str) -> Option<&PublicTool> {
        self.calls.as_ref()?.tools.get(name)
    }
}

pub struct SiteCalls {
    pub slug: Box<str>,
    pub public_id: Arc<str>,
    pub visitor_rate: RateLimit,
    /// By the name that the site gives each.
    pub tools: foldhash::HashMap<Arc<str>, PublicTool>,
    /// The enabled tools that it does not offer.
    pub withheld: Vec<Withheld>,
}

pub struct Withheld {
    pub tool: String,
    pub agent: Slug,
    pub refusal: Refusal,
}

pub struct PublicTool {
    pub agent: AgentId,
    /// The name that the agent has for it.
    pub name: String,
    pub is_read_only: bool,
    /// The page runs code around the call, so only the page knows how the tool has ended.
    pub has_code: bool,
    /// Pages are given the schema of the agent's tool.
    pub has_its_schema: bool,
    /// The site's own schema for the call's arguments.
    pub validator: Option<ArgumentValidator>,
    /// When a call last found the agent's budget spent.
    pub budget_refused_at: Mutex<Option<Instant>>,
}

pub struct ServedSite {
    pub id: Uuid,
    pub public_id: Arc<str>,
    pub site: Arc<Site>,
}

/// A workspace's agents, by slug.
pub type Agents = HashMap<Slug, Arc<Agent>>;

/// Otherwise it can be compiled without its workspace's agents.
pub fn may_have_calls(row: &Resource) -> bool {
    memchr::memmem::find(row.body.as_bytes(), br#""calls":"#).is_some()
}

pub fn compile_site(
    row: &Resource,
    agents: &Agents,
    registries: &Registries,
) -> Result<ServedSite, StoreError> {
    let SiteState { public_id } = row.state()?;
    let mut calls = None;
    let compiled = if may_have_calls(row) {
        let mut config: config::Site = row.body()?;
        calls = Some(Arc::new(resolve_calls(
            &row.slug,
            &public_id,
            &mut config,
            agents,
        )));
        registries
            .sites
            .compile(row.id, &serde_json::to_string(&config)?)?
    } else {
        registries.sites.compile(row.id, &row.body)?
    };
    let site = Site {
        rate_limiter: registries.rate_limiters.of(row.id, &compiled.template.rate),
        compiled,
        calls,
        polled_in: AtomicU32::default(),
    };
    Ok(ServedSite {
        id: row.id,
        public_id,
        site: Arc::new(site),
    })
}

/// Completes the tools of `config` that have `calls`, and removes those that it may not offer.
fn resolve_calls(
    slug: &str,
    public_id: &Arc<str>,
    config: &mut config::Site,
    agents: &Agents,
) -> SiteCalls {
    let mut calls = SiteCalls {
        slug: slug.into(),
        public_id: Arc::clone(public_id),
        visitor_rate: config.visitor_rate(),
        tools: Default::default(),
        withheld: Vec::new(),
    };
    config.tools.retain(|tool| tool.enabled);
    config.tools.retain_mut(|tool| {
        let Some(call) = tool.calls.take() else {
            return true;
        };
        match resolve(tool, &call, agents) {
            Ok(public) => {
                calls.tools.insert(tool.name.as_str().into(), public);
                true
            }
            Err(refusal) => {
                calls.withheld.push(Withheld {
                    tool: tool.name.clone(),
                    agent: call.agent,
                    refusal,
                });
                false
            }
        }
    });
    calls
}

fn resolve(
    tool: &mut SiteTool,
    call: &GatewayCall,
    agents: &Agents,
) -> Result<PublicTool, Refusal> {
    let agent = agents.get(&call.agent).ok_or(Refusal::NoAgent)?;
    if !agent.is_enabled {
        return Err(Refusal::Disabled);
    }
    let table = &agent.table;
    let is_read_only = table.is_read_only(&call.tool);
    let traits = table
        .tools
        .get(call.tool.as_str())
        .map(|called| ToolTraits {
            is_read_only,
            needs_account: called.handler.needs_account(),
            has_price: !called.price.is_zero(),
            may_ask: table.may_ask(&call.tool),
        });
    if let Some(refusal) = Refusal::of(call, traits, &agent.budget) {
        return Err(refusal);
    }
    let has_code = tool.execute_js.is_some();
    let has_its_schema = tool.input_schema.is_none();
    let own_schema = tool.input_schema.as_mut().filter(|_| !has_code);
    let validator = own_schema.map(|schema| {
        close_objects(schema);
        ArgumentValidator::new(schema.to_string().into(), Vec::new())
    });
    // Compiled now, so that no call has to.
    validator.as_ref().map(ArgumentValidator::validator);
    fill_defaults(tool, table.definition(&call.tool).unwrap_or_default());
    Ok(PublicTool {
        agent: agent.id,
        name: call.tool.clone(),
        budget_refused_at: Mutex::default(),
        is_read_only,
        has_code,
        has_its_schema,
        validator,
    })
}
