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
            compiling: FairLimiter::new(MAX_COMPILING, Share::All),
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
        mut compile_options: CompileOptions,
    ) -> Result<Arc<Catalog>, SpecError> {
        if let Some(known) = self.find(spec, &compile_options) {
            return Ok(known);
        }
        let _permit = self.compiling.acquire(workspace).await;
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
        let document = with_timeout(resources::spec(db, stored.spec)).await?;
        self.compile(stored.workspace, stored.spec, &document, compile_options)
            .await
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
    fn a_third_spec_waits_for_a_permit() {
        let catalogs = Catalogs::default();
        let workspace = WorkspaceId::OPERATOR;
        let spec = r#"{"openapi": "3.1.0", "paths": {"/a": {"get": {}}}}"#;
        let compiles_at_once = || {
            let options = CompileOptions::default();
            let compile = catalogs.compile(workspace, Digest::of(spec), spec, options);
            compile.now_or_never().is_some()
        };
        let _first = catalogs.compiling.try_acquire(workspace).unwrap();
        assert!(compiles_at_once());
        let _second = catalogs.compiling.try_acquire(workspace).unwrap();
        assert!(!compiles_at_once());
    }
}
