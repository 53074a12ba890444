//! A source's next row, worked out with no lock held.

use std::sync::Arc;

use serde_json::json;
use uuid::Uuid;

use super::report::ToolChanges;
use crate::config::{Digest, Secrets};
use crate::openapi::{Catalog, Misfit, Skipped};
use crate::providers::api::StoredSource;
use crate::providers::remote::{self, Accepted, StoredServer};
use crate::store::resources::{Collection, Resource};
use crate::store::{Cipher, ConfigTransaction};

const MAX_SKIP_WARNINGS: usize = 100;

/// What a draft replaces, and the revision of its row.
pub struct Previous<T> {
    pub stored: T,
    pub revision: i64,
}

pub struct Draft {
    pub id: Uuid,
    earlier_revision: Option<i64>,
    /// `None` when nothing changes.
    row: Option<Row>,
    pub tools: ToolChanges,
    /// A spec's tools, kept alive until the reloader has taken them over.
    pub catalog: Option<Arc<Catalog>>,
}

struct Row {
    body: String,
    state: String,
    secrets: Secrets,
    digest: Option<Digest>,
    /// `None` when it is already stored.
    document: Option<Arc<str>>,
}

impl Draft {
    pub fn of_source(
        earlier: Option<&Previous<StoredSource>>,
        old_catalog: Option<&Catalog>,
        stored: &StoredSource,
        catalog: Arc<Catalog>,
        document: Arc<str>,
    ) -> Self {
        let old = earlier.map(|earlier| &earlier.stored);
        let row = (old != Some(stored)).then(|| Row {
            body: json!(stored.source).to_string(),
            state: json!(stored.state).to_string(),
            secrets: stored.source.secrets.clone(),
            digest: Some(stored.spec),
            document: old
                .is_none_or(|old| old.spec != stored.spec)
                .then_some(document),
        });
        let tools = ToolChanges::between(
            old_catalog.into_iter().flat_map(Catalog::listing),
            catalog.listing(),
        );
        Self {
            id: stored.id,
            earlier_revision: earlier.map(|earlier| earlier.revision),
            row,
            tools,
            catalog: Some(catalog),
        }
    }

    /// Brings `stored`'s state level with `accepted`. It compiles both versions, so it blocks.
    pub fn of_server(
        earlier: Option<&Previous<StoredServer>>,
        old_accepted: Option<&Accepted>,
        stored: &mut StoredServer,
        accepted: Option<&Accepted>,
    ) -> Self {
        let (old, earlier_revision) = earlier
            .map(|earlier| (&earlier.stored, earlier.revision))
            .unzip();
        let unchanged = Self {
            id: stored.id,
            earlier_revision,
            row: None,
            tools: ToolChanges::default(),
            catalog: None,
        };
        if old == Some(stored) && old_accepted == accepted {
            return unchanged;
        }
        let document: Option<Arc<str>> =
            accepted.map(|accepted| json!(accepted).to_string().into());
        stored.accepted = document.as_deref().map(Digest::of);
        let catalog = accepted
            .map(|accepted| remote::Catalog::compile(stored, accepted))
            .unwrap_or_default();
        let old_catalog = old
            .zip(old_accepted)
            .map(|(old, accepted)| remote::Catalog::compile(old, accepted));
        let tools = ToolChanges::between(
            old_catalog.iter().flat_map(remote::Catalog::listing),
            catalog.listing(),
        );
        stored.state.tools = catalog.listing().count();
        stored.state.warnings = skip_warnings(&catalog.skipped)
            .chain(Misfit::warnings(&catalog.misfits))
            .collect();
        stored.state.names = catalog.pins;
        let row = Row {
            body: json!(stored.config).to_string(),
            state: json!(stored.state).to_string(),
            secrets: stored.config.source.secrets.clone(),
            digest: stored.accepted,
            document: document.filter(|_| old.is_none_or(|old| old.accepted != stored.accepted)),
        };
        Self {
            row: Some(row),
            tools,
            ..unchanged
        }
    }

    /// Whether `row`, as it stands under the config lock, is still the one that this was worked out from.
    pub fn follows(&self, row: Option<&Resource>) -> bool {
        row.map(|row| (row.id, row.revision))
            == self.earlier_revision.map(|revision| (self.id, revision))
    }

    /// Says whether there was anything to write.
    pub async fn write(
        &self,
        edit: &mut ConfigTransaction,
        cipher: &Cipher,
        collection: Collection,
        slug: &str,
    ) -> sqlx::Result<bool> {
        let Some(row) = &self.row else {
            return Ok(false);
        };
        if let Some((digest, document)) = row.digest.zip(row.document.as_deref()) {
            edit.put_spec(digest, document).await?;
        }
        let secrets =
            (row.secrets != Secrets::default()).then(|| cipher.seal(self.id, &row.secrets));
        let plain = collection.new_row(self.id, slug, row.body.clone(), row.state.clone());
        edit.put(&[Resource {
            spec_digest: row.digest.map(|digest| digest.0),
            secrets,
            ..plain
        }])
        .await
        .map(|()| true)
    }
}

pub fn skip_warnings(skipped: &[Skipped]) -> impl Iterator<Item = String> {
    let first = skipped
        .iter()
        .take(MAX_SKIP_WARNINGS)
        .map(|skip| format!("skipped {}: {}", skip.operation, skip.reason));
    first.chain(
        skipped
            .len()
            .checked_sub(MAX_SKIP_WARNINGS + 1)
            .map(|more| format!("skipped {} more", more + 1)),
    )
}
