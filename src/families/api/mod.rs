//! Data APIs and connections: tools made from an OpenAPI document. They differ only in who owns and who pays.

mod blueprint;
mod call;
mod catalogs;
mod reply;
mod stored;

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use tokio::sync::Semaphore;

pub use blueprint::{Access, Blueprint};
pub use catalogs::Catalogs;
pub use stored::{SourceState, SpecOrigin, StoredSource};

use crate::config::HeaderSetting;
use crate::openapi::{Catalog, Selection};
use crate::tool::{Buckets, Tool, Toolset};
use crate::upstream::oauth::Grant;
use crate::upstream::{Credential, Placement};
use call::{ApiTool, Proof, Upstream};

const DEFAULT_TIMEOUT_SECONDS: u32 = 30;

/// `grant` is that of a source whose blueprint asks for OAuth.
pub fn toolset(
    stored: &StoredSource,
    catalog: &Arc<Catalog>,
    blueprint: Blueprint,
    grant: Option<Arc<Grant>>,
    buckets: &Buckets,
) -> Toolset {
    let source = &stored.source;
    let secret_headers = source
        .secrets
        .headers
        .iter()
        .filter_map(|(name, secret)| Credential::new(&Placement::Header(name.parse().ok()?), secret));
    let plain_headers = source.headers.iter().filter_map(|(name, setting)| match setting {
        HeaderSetting::Text(text) => {
            Some((name.parse::<HeaderName>().ok()?, HeaderValue::from_bytes(text.as_bytes()).ok()?))
        }
        HeaderSetting::Secret {} => None,
    });
    let proof = match (blueprint.access, grant) {
        _ if blueprint.lacks_secret => Proof::Missing,
        (Access::Open, _) => Proof::None,
        (Access::Secret(placement), _) => {
            let credential = source.secrets.auth.as_ref().and_then(|secret| Credential::new(&placement, secret));
            credential.map_or(Proof::Missing, Proof::Fixed)
        }
        (Access::OAuth(_), grant) => grant.map_or(Proof::Missing, Proof::OAuth),
    };
    let upstream = Arc::new(Upstream {
        catalog: Arc::clone(catalog),
        targets: blueprint.targets,
        proof,
        plain_headers: plain_headers.collect(),
        secret_headers: secret_headers.collect(),
        bucket: source.rate_limit.as_ref().map(|limit| buckets.of(stored.id, limit)),
        slots: source.max_concurrency.map(|calls| Semaphore::new(calls as usize)),
    });
    let provider: Arc<str> = stored.slug.as_str().into();
    let tools = catalog.operations.iter().enumerate().map(|(index, operation)| {
        let settings = &operation.settings;
        let seconds = settings.timeout_seconds.or(source.timeout_seconds).unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        let (timeout, selection) = (Duration::from_secs(seconds.into()), Selection::new(&settings.select));
        Tool {
            name: Arc::clone(&operation.name),
            provider: Arc::clone(&provider),
            price: settings.cost_cents.unwrap_or(source.cost_cents),
            definition: operation.definition.clone(),
            handler: Box::new(ApiTool { upstream: Arc::clone(&upstream), index, timeout, selection }),
        }
    });
    Toolset::new(stored.prefix(), catalog.definitions.clone(), tools)
}
