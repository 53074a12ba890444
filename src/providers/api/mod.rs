//! Data APIs and connections: tools made from an OpenAPI document. The two kinds differ only in who owns the source
//! and who pays for its calls.

mod attachments;
mod call;
mod catalogs;
mod download;
mod resolved;
mod response;
mod stored;

use std::sync::Arc;

pub use call::Upstream;
pub use catalogs::Catalogs;
pub use resolved::{ResolvedSource, is_among};
pub use stored::{SourceState, SpecOrigin, StoredSource};

use crate::openapi::Selection;
use crate::tool::{Tool, Toolset};
use call::ApiTool;

pub fn toolset(stored: &StoredSource, upstream: Upstream) -> Arc<Toolset> {
    let upstream = Arc::new(upstream);
    let catalog = &upstream.catalog;
    let provider: Arc<str> = stored.slug.as_str().into();
    let tools = catalog
        .operations
        .iter()
        .enumerate()
        .map(|(index, operation)| {
            let settings = &operation.settings;
            let timeout = stored.source.timeout(settings);
            Tool {
                name: Arc::clone(&operation.name),
                provider: Arc::clone(&provider),
                price: stored.source.price(settings),
                definition: operation.definition.clone(),
                output_schema: None,
                header_params: Vec::new(),
                selection: Selection::new(&settings.select),
                handler: Box::new(ApiTool {
                    upstream: Arc::clone(&upstream),
                    operation_index: index,
                    timeout,
                }),
            }
        });
    Toolset::new(stored.prefix(), catalog.definitions.clone(), tools)
}
