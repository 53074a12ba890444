//! What outlives snapshots, such as limiters, accounts and sessions, and how a source is compiled against it.

use std::sync::Arc;

use serde_json::json;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::config::{Diagnostic, Digest, Source};
use crate::http::RateLimiters;
use crate::providers::api::{self, Catalogs, ResolvedSource, StoredSource};
use crate::providers::remote::{self, McpClient, SessionManagers, StoredServer};
use crate::providers::{AccountCache, AuthScheme, BuiltIn, UpstreamAuth, UserAccounts};
use crate::replicas::{ConcurrencyLimits, RateLimits};
use crate::sites::SiteCompiler;
use crate::store::resources::{Kind, Resource};
use crate::store::{Store, StoreError};
use crate::tool::Toolset;
use crate::upstream::oauth::TokenStore;
use crate::usage::Accounts;

pub struct Registries {
    pub store: Store,
    pub catalogs: Catalogs,
    pub sites: SiteCompiler,
    pub token_store: TokenStore,
    pub rate_limiters: RateLimiters,
    pub source_rates: RateLimits,
    pub concurrency: Arc<ConcurrencyLimits>,
    pub accounts: Arc<Accounts>,
    pub mcp_sessions: SessionManagers,
    pub api_accounts: Arc<AccountCache<UpstreamAuth>>,
    pub server_accounts: Arc<AccountCache<McpClient>>,
    pub built_in: Arc<BuiltIn>,
    pub builder: Arc<Toolset>,
}

fn unreadable(diagnostic: Diagnostic) -> StoreError {
    StoreError::Unreadable(diagnostic.to_string())
}

impl Registries {
    /// An MCP server's credentials, with no limits on its calls. With `per_user` they serve only to list its tools, which
    /// some servers do for anyone.
    pub async fn server_auth(
        &self,
        stored: &StoredServer,
        db: &mut PgConnection,
    ) -> Result<UpstreamAuth, StoreError> {
        let scheme = stored.auth_scheme().map_err(unreadable)?;
        let source = &stored.config.source;
        let auth = UpstreamAuth::open(
            stored.id,
            stored.workspace,
            source,
            scheme,
            &self.token_store,
            db,
        )
        .await?;
        let masked = source
            .secrets
            .env
            .iter()
            .filter(|(name, _)| stored.config.process.masks(name));
        let auth = auth.masking(
            masked
                .map(|(_, secret)| secret.expose().to_owned())
                .collect(),
        );
        Ok(if source.auth.is_per_user() {
            auth.or_anonymous()
        } else {
            auth
        })
    }

    /// `None` unless the source has `per_user`.
    fn user_accounts<T>(
        &self,
        id: Uuid,
        source: &Source,
        scheme: &AuthScheme,
        settings: Option<Digest>,
        cache: &Arc<AccountCache<T>>,
    ) -> Option<UserAccounts<T>> {
        if !source.auth.is_per_user() {
            return None;
        }
        let settings_bytes = settings.map(|settings| settings.0);
        let Source {
            auth,
            headers,
            secrets,
            rate_limit,
            max_concurrency,
            ..
        } = source;
        let version = json!([
            settings_bytes,
            auth,
            headers,
            secrets,
            rate_limit,
            max_concurrency
        ]);
        Some(UserAccounts {
            source: id,
            source_version: Digest::of(version.to_string()),
            scheme: scheme.clone(),
            settings,
            token_store: self.token_store.clone(),
            cache: Arc::clone(cache),
        })
    }

    /// It holds no connection while it compiles.
    pub(super) async fn toolset(&self, row: &Resource) -> Result<Arc<Toolset>, StoreError> {
        match row.kind {
            Kind::McpServer => self.server_toolset(row).await,
            _ => self.api_toolset(row).await,
        }
    }

    async fn server_toolset(&self, row: &Resource) -> Result<Arc<Toolset>, StoreError> {
        let pool = &self.store.pool;
        let stored = StoredServer::read(row, &self.store.cipher)?;
        let accepted = stored.load_accepted(pool).await?.unwrap_or_default();
        let catalog = tokio::task::block_in_place(|| remote::Catalog::compile(&stored, &accepted));
        let source = &stored.config.source;
        let auth = self
            .server_auth(&stored, &mut *pool.acquire().await?)
            .await?;
        let auth = auth.limited(stored.id, source, &self.source_rates, &self.concurrency);
        let client = McpClient::for_serving(&stored, auth, &self.mcp_sessions)?;
        let scheme = stored.auth_scheme().map_err(unreadable)?;
        let settings = stored.account_settings(&scheme);
        let mut user_accounts =
            self.user_accounts(stored.id, source, &scheme, settings, &self.server_accounts);
        if let Some(accounts) = &mut user_accounts {
            accounts.source_version = Digest::of_parts([
                &accounts.source_version.0[..],
                client.sessions_id().as_bytes(),
            ]);
        }
        Ok(remote::toolset(
            &stored,
            catalog,
            accepted.has_tasks,
            &client,
            user_accounts,
        ))
    }

    async fn api_toolset(&self, row: &Resource) -> Result<Arc<Toolset>, StoreError> {
        let pool = &self.store.pool;
        let stored = StoredSource::read(row, &self.store.cipher)?;
        let catalog = self.catalogs.of(pool, &stored).await?;
        let resolved = ResolvedSource::new(&stored, &catalog).map_err(unreadable)?;
        let StoredSource {
            id,
            workspace,
            ref source,
            ..
        } = stored;
        let scheme = &resolved.auth_scheme;
        let settings = scheme.account_settings(source, &resolved.hosts);
        let user_accounts = self.user_accounts(id, source, scheme, settings, &self.api_accounts);
        let auth = UpstreamAuth::open(
            id,
            workspace,
            source,
            resolved.auth_scheme,
            &self.token_store,
            &mut *pool.acquire().await?,
        )
        .await?;
        if let Some(hazard) = &resolved.hazard {
            tracing::error!(source = row.slug, %id, "a source's calls are refused: {hazard}");
        }
        let upstream = api::Upstream {
            catalog,
            targets: resolved.targets,
            auth: auth.limited(id, source, &self.source_rates, &self.concurrency),
            user_accounts,
            hazard: resolved.hazard,
        };
        Ok(api::toolset(&stored, upstream))
    }
}
