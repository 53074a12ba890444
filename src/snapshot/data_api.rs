//! One version of a data API. It is compiled once, by whichever workspace's job needs it first.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, OnceCell};

use super::registries::Registries;
use crate::config::Slug;
use crate::store::StoreError;
use crate::store::resources::Resource;
use crate::tool::Toolset;

pub type DataApis = imbl::HashMap<Slug, Arc<DataApi>>;

pub struct DataApi {
    pub row: Resource,
    compiled: OnceCell<Option<Arc<Toolset>>>,
    /// What is served in its place if it cannot be compiled.
    fallback: Weak<Toolset>,
    /// Compiling sets the source's limits, so all its versions share this lock, and a replaced one is not compiled.
    compiling: Arc<Mutex<()>>,
    is_replaced: AtomicBool,
}

impl DataApi {
    pub fn new(row: Resource, previous: Option<&Self>, served: Option<&Arc<Toolset>>) -> Self {
        let mut compiling = Arc::default();
        if let Some(previous) = previous {
            previous.is_replaced.store(true, Relaxed);
            compiling = Arc::clone(&previous.compiling);
        }
        Self {
            row,
            compiled: OnceCell::new(),
            fallback: served.map(Arc::downgrade).unwrap_or_default(),
            compiling,
            is_replaced: false.into(),
        }
    }

    pub async fn toolset(
        &self,
        registries: &Registries,
    ) -> Result<Option<Arc<Toolset>>, StoreError> {
        let compiled = self.compiled.get_or_try_init(|| self.compile(registries));
        compiled.await.cloned()
    }

    async fn compile(&self, registries: &Registries) -> Result<Option<Arc<Toolset>>, StoreError> {
        let _compiling = self.compiling.lock().await;
        if self.is_replaced.load(Relaxed) {
            return Err(sqlx::Error::RowNotFound.into());
        }
        match registries.toolset(&self.row).await {
            Ok(toolset) => Ok(Some(toolset)),
            Err(error) => {
                super::skip_if_unreadable(&self.row, error)?;
                Ok(self.fallback.upgrade())
            }
        }
    }
}
