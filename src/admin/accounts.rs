//! Users' own accounts at the sources that have `per_user`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use super::deletion::Deletion;
use super::route::FromFields;
use super::users::Named;
use super::{Admin, Caller, Query};
use crate::config::{Digest, Fields, Role, Secret, UserId, WorkspaceId};
use crate::http::{ApiError, Page};
use crate::providers::AuthScheme;
use crate::providers::api::{ResolvedSource, StoredSource};
use crate::providers::remote::StoredServer;
use crate::store::BEGIN_WRITE;
use crate::store::listing::Search;
use crate::store::resources::{self, Kind, Resource};
use crate::upstream::oauth::Grant;
use crate::users::accounts::{self, AccountKey, AccountRow, NewAccount};
use crate::users::rows;

#[derive(JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct AccountSecret {
    /// The user's key. For an OAuth source, a token that is sent as it is and never renewed.
    #[schemars(with = "String")]
    secret: Secret,
}

impl FromFields for AccountSecret {
    fn from_fields(fields: &mut Fields<'_>) -> Option<Self> {
        Some(Self {
            secret: fields.required("secret")?,
        })
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Account")]
pub struct AccountView {
    user: String,
    user_id: Uuid,
    /// The source's slug.
    source: String,
    source_id: Uuid,
    /// `connections` or `mcp-servers`.
    collection: String,
    connected: bool,
    /// Why it is not connected, why its last renewal failed, or when the vendor refused it.
    reason: Option<String>,
    connected_at: DateTime<Utc>,
}

/// How users connect to a source.
pub(super) struct AccountSetup {
    pub scheme: AuthScheme,
    /// See [`AuthScheme::account_settings`].
    pub settings: Digest,
    /// Where the source sends its credentials.
    pub hosts: Vec<String>,
}

fn view(account: AccountRow, source: &Resource, settings: Option<Digest>) -> AccountView {
    let is_current = settings == Some(Digest(account.settings));
    AccountView {
        user: account.user,
        user_id: account.user_id,
        source: source.slug.clone(),
        source_id: source.id,
        collection: source.kind.section().replace('_', "-"),
        connected: is_current && account.has_tokens,
        reason: if is_current {
            account.reason
        } else {
            Some("the source's hosts or `auth` have changed".into())
        },
        connected_at: account.connected_at,
    }
}

fn no_account() -> ApiError {
    ApiError::not_found("that user has no account at this source")
}

impl Admin {
    pub(super) async fn account_setup(&self, source: &Resource) -> Result<AccountSetup, ApiError> {
        let store = self.store();
        let (scheme, settings, hosts) = if source.kind == Kind::McpServer {
            let stored = StoredServer::read(source, &store.cipher)?;
            let scheme = stored
                .auth_scheme()
                .map_err(|problem| ApiError::conflict(problem.to_string()))?;
            let settings = stored.account_settings(&scheme);
            (scheme, settings, stored.hosts())
        } else {
            let stored = StoredSource::read(source, &store.cipher)?;
            let catalog = self.registries.catalogs.of(&store.pool, &stored).await?;
            let resolved = ResolvedSource::new(&stored, &catalog)
                .map_err(|problem| ApiError::conflict(problem.to_string()))?;
            let settings = resolved
                .auth_scheme
                .account_settings(&stored.source, &resolved.hosts);
            (resolved.auth_scheme, settings, resolved.hosts)
        };
        let slug = &source.slug;
        match (settings, scheme) {
            (Some(settings), scheme) => Ok(AccountSetup {
                scheme,
                settings,
                hosts,
            }),
            (None, AuthScheme::Undiscovered) => Err(ApiError::conflict(format!(
                "the issuer of `{slug}` has not been found yet; see its health"
            ))),
            (None, _) => Err(ApiError::invalid(format!(
                "`{slug}` has no `auth.per_user`, so users have no accounts there"
            ))),
        }
    }

    /// `None` for a source at which no account can work now.
    async fn account_settings(&self, source: &Resource) -> Result<Option<Digest>, ApiError> {
        match self.account_setup(source).await {
            Ok(setup) => Ok(Some(setup.settings)),
            Err(error) if error.status.is_client_error() => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) fn new_account(
        &self,
        key: AccountKey,
        settings: Digest,
        grant: &Grant,
    ) -> NewAccount {
        let tokens = self.registries.token_store.seal(key.id(), grant);
        NewAccount {
            key,
            settings,
            tokens,
        }
    }

    pub(super) async fn list_accounts(
        &self,
        caller: &Caller,
        workspace: &Resource,
        source: Option<Uuid>,
        query: &Query,
    ) -> Result<Page<AccountView>, ApiError> {
        let users = self.users_filter(caller, workspace.id, query).await?;
        let search = query.search()?;
        let listing = |after: Option<&_>, limit| {
            accounts::listing(
                WorkspaceId(workspace.id),
                source,
                users.as_deref(),
                search,
                after.copied(),
                limit,
            )
        };
        let mut page = self.page(query, listing, |account| account.id).await?;
        let mut sources = HashMap::new();
        let mut views = Vec::new();
        for account in std::mem::take(&mut page.items) {
            if let Entry::Vacant(entry) = sources.entry(account.source_id)
                && let Some(source) =
                    resources::by_id(&self.store().pool, account.source_id).await?
            {
                entry.insert((self.account_settings(&source).await?, source));
            }
            if let Some((settings, source)) = sources.get(&account.source_id) {
                views.push(view(account, source, *settings));
            }
        }
        Ok(page.with_items(views))
    }

    async fn account_view(&self, source: &Resource, user: Uuid) -> Result<AccountView, ApiError> {
        let listing = accounts::listing(
            source.owner(),
            Some(source.id),
            Some(&[user]),
            Search::default(),
            None,
            1,
        );
        let account = listing
            .fetch(&self.store().pool)
            .await?
            .pop()
            .ok_or_else(no_account)?;
        Ok(view(account, source, self.account_settings(source).await?))
    }

    pub(super) async fn read_account(
        &self,
        caller: &Caller,
        source: &Resource,
        user: &str,
    ) -> Result<AccountView, ApiError> {
        let user = self.find_user(caller, source.owner(), user).await?;
        self.account_view(source, user.id).await
    }

    pub(super) async fn put_account(
        &self,
        caller: &Caller,
        source: &Resource,
        user: &str,
        body: AccountSecret,
    ) -> Result<AccountView, ApiError> {
        let workspace = source.owner();
        let setup = self.account_setup(source).await?;
        let named = self.resolve_user(workspace, user).await?;
        let mut transaction = self.store().pool.begin_with(BEGIN_WRITE).await?;
        let user = match named {
            Named::Known(user) => UserId(user.id),
            Named::New(name) => rows::add_named(&mut transaction, workspace, &name).await?,
        };
        let key = AccountKey {
            workspace,
            source: source.id,
            user,
        };
        let account = self.new_account(key, setup.settings, &Grant::of_key(body.secret));
        account.store(&mut transaction, caller.actor()).await?;
        transaction.commit().await?;
        self.users.catch_up().await?;
        self.account_view(source, user.0).await
    }

    pub(super) async fn delete_account(
        &self,
        caller: &Caller,
        source: &Resource,
        user: &str,
    ) -> Result<Deletion, ApiError> {
        let workspace = source.owner();
        let user = UserId(self.find_user(caller, workspace, user).await?.id);
        caller.must_be_or_have(user, Role::Admin)?;
        let key = AccountKey {
            workspace,
            source: source.id,
            user,
        };
        if !key
            .delete(&mut *self.store().pool.acquire().await?, caller.actor())
            .await?
        {
            return Err(no_account());
        }
        self.users.catch_up().await?;
        Ok(Deletion::of(key.id()))
    }
}
