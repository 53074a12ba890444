//! Compiled specs, shared by everything that would compile the same one: an edit and the reload that follows it, a
//! source before and after its key changes, and the workspaces that connect one vendor.

use std::sync::{Arc, Weak};

use dashmap::DashMap;
use sqlx::PgExecutor;

use super::StoredSource;
use crate::config::{Digest, WorkspaceId};
use crate::http::{FairLimiter, Share};
use crate::openapi::{Catalog, CompileOptions, SpecError};
use crate::store::{StoreError, resources, with_timeout};

/// A large spec takes a core and hundreds of megabytes while it compiles.
const MAX_COMPILING: u64 = 2;

pub struct Catalogs {
    in_use: DashMap<Digest, Weak<Catalog>>,
    compiling: FairLimiter,
}

impl Default for Catalogs {
    fn default() -> Self {
        Self {
            in_use: DashMap::new(),
            compiling: FairLimiter::new(MAX_COMPILING, Share::Fixed(1)),
        }
    }
}

impl Catalogs {
    fn find(&self, spec: Digest, compile_options: &CompileOptions) -> Option<Arc<Catalog>> {
        self.in_use.get(&key(spec, compile_options))?.upgrade()
    }

    pub async fn compile(
        &self,
        workspace: WorkspaceId,
        spec: Digest,
        document: &str,
        compile_options: CompileOptions,
    ) -> Result<Arc<Catalog>, SpecError> {
        if let Some(known) = self.find(spec, &compile_options) {
            return Ok(known);
        }
        let _permit = self.compiling.acquire(workspace).await;
        self.compile_with_permit(spec, document, compile_options)
    }

    fn compile_with_permit(
        &self,
        spec: Digest,
        document: &str,
        mut compile_options: CompileOptions,
    ) -> Result<Arc<Catalog>, SpecError> {
        // It may have been compiled during the wait for the permit.
        if let Some(known) = self.find(spec, &compile_options) {
            return Ok(known);
        }
        let catalog = Arc::new(tokio::task::block_in_place(|| {
            Catalog::compile(document, &compile_options)
        })?);
        // The source is stored with the names that were just given, and will be looked up by them.
        compile_options.pins.clone_from(&catalog.pins);
        self.in_use.retain(|_, catalog| catalog.strong_count() > 0);
        Ok(self.find(spec, &compile_options).unwrap_or_else(|| {
            self.in_use
                .insert(key(spec, &compile_options), Arc::downgrade(&catalog));
            catalog
        }))
    }

    pub async fn of(
        &self,
        db: impl PgExecutor<'_>,
        stored: &StoredSource,
    ) -> Result<Arc<Catalog>, StoreError> {
        let compile_options = stored.compile_options();
        if let Some(known) = self.find(stored.spec, &compile_options) {
            return Ok(known);
        }
        // The permit comes first, so that only the specs being compiled are in memory.
        let _permit = self.compiling.acquire(stored.workspace).await;
        let document = with_timeout(resources::spec(db, stored.spec)).await?;
        self.compile_with_permit(stored.spec, &document, compile_options)
            .map_err(|error| StoreError::Unreadable(error.to_string()))
    }
}

fn key(spec: Digest, compile_options: &CompileOptions) -> Digest {
    let mut bytes = spec.0.to_vec();
    crate::json::write(&mut bytes, compile_options);
    Digest::of(bytes)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_workspaces_second_spec_and_anyones_third_wait_for_a_permit() {
        let catalogs = Catalogs::default();
        let [first, second, third] = [1, 2, 3].map(|id| WorkspaceId(uuid::Uuid::from_u128(id)));
        let spec = r#"{"openapi": "3.1.0", "paths": {"/a": {"get": {}}}}"#;
        let compiles_at_once = |workspace| {
            let options = CompileOptions::default();
            let compile = catalogs.compile(workspace, Digest::of(spec), spec, options);
            compile.now_or_never().is_some()
        };
        let _first = catalogs.compiling.try_acquire(first).unwrap();
        assert!(!compiles_at_once(first));
        assert!(compiles_at_once(third));
        let _second = catalogs.compiling.try_acquire(second).unwrap();
        assert!(!compiles_at_once(third));
    }
}
