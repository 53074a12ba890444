//! Merges a config file with what people have changed since the last one was applied.
//!
//! Each field has three values: the last file's, this file's and the stored one. A change by one side is kept, and a
//! change by both is a conflict. Any write that is not an `apply` counts as a person's.

mod compare;
mod declaration;
mod field_changes;
mod fields;

use std::collections::{BTreeMap, HashMap};

use uuid::Uuid;

use super::Options;
use super::report::{FieldChange, Kept};
use crate::admin::{Admin, Caller};
use crate::config::{Config, Diagnostic, Digest, Login, Slug, Spec, Workspace, WorkspaceSettings};
use crate::providers::api::{SourceState, SpecOrigin};
use crate::store::baselines::{self, Baseline};
use crate::store::resources::{self, Collection, Kind, Resource};
use crate::store::{Store, StoreError};
use compare::Differences;
use declaration::{Declaration, Declared, SPEC};

#[derive(Default)]
pub struct Merged {
    pub kept: Vec<Kept>,
    pub conflicts: Vec<Diagnostic>,
    pub warnings: Vec<String>,
    /// In a dry run, by the path of their resource.
    pub field_changes: HashMap<String, Vec<FieldChange>>,
    /// The revision of each row that was compared, by its path. `None` where there was no row.
    pub revisions: HashMap<String, Option<i64>>,
    /// The baselines that have changed, and so have to be written.
    pub baselines: Vec<NewBaseline>,
    /// The baselines of what is pruned.
    pub obsolete: Vec<Uuid>,
}

/// What this file says of one resource, for the merge with the next file.
pub struct NewBaseline {
    /// `None` for a data API.
    pub workspace: Option<Slug>,
    pub kind: Kind,
    pub slug: Slug,
    pub baseline: Baseline,
}

/// What is stored of one workspace, or of the data APIs. A row and its baseline are removed when they are merged,
/// which leaves those that the file does not name.
#[derive(Default)]
struct Scope {
    workspace: Option<Slug>,
    id: Option<Uuid>,
    rows: HashMap<(Kind, String), Resource>,
    baselines: HashMap<Uuid, Baseline>,
}

impl Scope {
    fn path(&self, kind: Kind, slug: &str) -> String {
        match &self.workspace {
            Some(workspace) if kind != Kind::Workspace => {
                format!("workspaces.{workspace}.{}", kind.path_of(slug))
            }
            _ => kind.path_of(slug),
        }
    }
}

fn by_name(rows: impl IntoIterator<Item = Resource>) -> HashMap<(Kind, String), Resource> {
    rows.into_iter()
        .map(|row| ((row.kind, row.slug.clone()), row))
        .collect()
}

/// Whether a resource that the file names is to exist after the apply.
#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Exists,
    /// A person has deleted the resource, and that deletion is kept.
    StaysDeleted,
}

struct Merger<'a> {
    store: &'a Store,
    options: Options,
    merged: Merged,
}

impl Admin {
    /// Turns `config` into what is to be stored. It takes no lock, so the commit checks that no row has changed meanwhile.
    pub(super) async fn merge(
        &self,
        caller: &Caller,
        config: &mut Config,
        options: Options,
    ) -> Result<Merged, StoreError> {
        let store = self.store();
        let mut merger = Merger {
            store,
            options,
            merged: Merged::default(),
        };
        if caller.is_operator() {
            let data_apis = Collection::DATA_APIS.all(&store.pool).await?;
            let login = Collection::OPERATORS_LOGIN.all(&store.pool).await?;
            let rows = by_name(data_apis.into_iter().chain(login));
            let mut scope = Scope {
                rows,
                baselines: baselines::load(&store.pool, &store.cipher, None).await?,
                ..Scope::default()
            };
            merger
                .merge_collection(&mut scope, Kind::DataApi, &mut config.data_apis)
                .await?;
            merger.merge_login(&mut scope, &mut config.login).await?;
            merger.check_pruned(scope)?;
        }
        let workspaces = std::mem::take(&mut config.workspaces);
        for (slug, mut workspace) in workspaces {
            let presence = merger
                .merge_workspace(caller, &slug, &mut workspace)
                .await?;
            if presence == Presence::Exists {
                config.workspaces.insert(slug, workspace);
            }
        }
        Ok(merger.merged)
    }
}

impl Merger<'_> {
    async fn merge_workspace(
        &mut self,
        caller: &Caller,
        slug: &Slug,
        workspace: &mut Workspace,
    ) -> Result<Presence, StoreError> {
        let Store { pool, cipher, .. } = self.store;
        let mut scope = Scope {
            workspace: Some(slug.clone()),
            ..Scope::default()
        };
        let row = Collection::WORKSPACES
            .named(pool, &[slug.as_str()])
            .await?
            .pop();
        if let Some(row) = row {
            if !caller.is_operator() {
                keep_operators_settings(workspace, row.body()?);
            }
            scope.id = Some(row.id);
            scope.baselines = baselines::load(pool, cipher, scope.id).await?;
            let children = resources::children(pool, row.id).await?;
            scope.rows = by_name(children.into_iter().chain([row]));
        } else {
            let presence = self.merge_absent_workspace(slug, workspace).await?;
            if presence == Presence::StaysDeleted {
                return Ok(presence);
            }
        }
        self.merge_contents(&mut scope, slug, workspace).await?;
        self.check_pruned(scope)?;
        Ok(Presence::Exists)
    }

    /// For a workspace that has no row, because it is new or a person has deleted it.
    ///
    /// Its deletion counts as one change, which conflicts with any change by the file to the workspace or its contents.
    async fn merge_absent_workspace(
        &mut self,
        slug: &Slug,
        workspace: &Workspace,
    ) -> Result<Presence, StoreError> {
        let Store { pool, cipher, .. } = self.store;
        let deleted_id = baselines::workspace_named(pool, slug.as_str()).await?;
        if deleted_id.is_none() || self.options.reset {
            return Ok(Presence::Exists);
        }

        // A trial merge yields a new baseline for each resource that the file has changed.
        let mut scope = Scope {
            workspace: Some(slug.clone()),
            id: deleted_id,
            rows: HashMap::new(),
            baselines: baselines::load(pool, cipher, deleted_id).await?,
        };
        let mut trial = Merger {
            store: self.store,
            options: Options::default(),
            merged: Merged::default(),
        };
        trial
            .merge_contents(&mut scope, slug, &mut workspace.clone())
            .await?;
        let is_file_changed = !trial.merged.baselines.is_empty();

        let path = scope.path(Kind::Workspace, slug.as_str());
        Ok(self.merge_deletion(path, is_file_changed))
    }

    async fn merge_contents(
        &mut self,
        scope: &mut Scope,
        slug: &Slug,
        workspace: &mut Workspace,
    ) -> Result<(), StoreError> {
        if let Some(settings) = &mut workspace.settings {
            self.merge_resource(scope, Kind::Workspace, slug, settings)
                .await?;
        }
        self.merge_login(scope, &mut workspace.login).await?;
        self.merge_collection(scope, Kind::Connection, &mut workspace.connections)
            .await?;
        self.merge_collection(scope, Kind::McpServer, &mut workspace.mcp_servers)
            .await?;
        self.merge_collection(scope, Kind::Agent, &mut workspace.agents)
            .await?;
        self.merge_collection(scope, Kind::Site, &mut workspace.sites)
            .await?;
        self.merge_collection(scope, Kind::Webhook, &mut workspace.webhooks)
            .await?;
        self.merge_collection(scope, Kind::LeadList, &mut workspace.lead_lists)
            .await?;
        self.merge_collection(scope, Kind::Skill, &mut workspace.skills)
            .await
    }

    async fn merge_login(
        &mut self,
        scope: &mut Scope,
        login: &mut Option<Login>,
    ) -> Result<(), StoreError> {
        let mut named = Login::as_collection(login.take());
        self.merge_collection(scope, Kind::Login, &mut named)
            .await?;
        *login = named.into_values().next();
        Ok(())
    }

    /// Merges each resource of `named` in place, and removes those that stay deleted.
    async fn merge_collection<T: Declared>(
        &mut self,
        scope: &mut Scope,
        kind: Kind,
        named: &mut BTreeMap<Slug, T>,
    ) -> Result<(), StoreError> {
        let resources = std::mem::take(named);
        for (slug, mut resource) in resources {
            let presence = self
                .merge_resource(scope, kind, &slug, &mut resource)
                .await?;
            if presence == Presence::Exists {
                named.insert(slug, resource);
            }
        }
        Ok(())
    }

    async fn merge_resource<T: Declared>(
        &mut self,
        scope: &mut Scope,
        kind: Kind,
        slug: &Slug,
        resource: &mut T,
    ) -> Result<Presence, StoreError> {
        let path = scope.path(kind, slug.as_str());
        let row = scope.rows.remove(&(kind, slug.to_string()));
        let revision = row.as_ref().map(|row| row.revision);
        self.merged.revisions.insert(path.clone(), revision);

        let baseline_id = baselines::id_of(scope.id, kind, slug.as_str());
        let last = scope.baselines.remove(&baseline_id);
        let file = Declaration::of(kind, resource);
        let file_digests = file.digests();
        let baseline = next_baseline(&file_digests, last.as_ref());
        let is_file_changed = last.as_ref() != Some(&baseline);
        if is_file_changed {
            self.merged.baselines.push(NewBaseline {
                workspace: scope.workspace.clone(),
                kind,
                slug: slug.clone(),
                baseline,
            });
        }

        if let Some(row) = &row {
            self.merge_with_row(&path, row, last.as_ref(), file, &file_digests, resource)
                .await?;
            return Ok(Presence::Exists);
        }
        if self.options.dry_run {
            let changes = field_changes::of_creation(kind, &file);
            self.merged.field_changes.insert(path.clone(), changes);
        }
        if last.is_some() && !self.options.reset {
            return Ok(self.merge_deletion(path, is_file_changed));
        }
        Ok(Presence::Exists)
    }

    /// Copies into `resource` the changes that people have made to its `row`. `file` is the declaration of `resource`.
    async fn merge_with_row<T: Declared>(
        &mut self,
        path: &str,
        row: &Resource,
        last: Option<&Baseline>,
        mut file: Declaration,
        file_digests: &Baseline,
        resource: &mut T,
    ) -> Result<(), StoreError> {
        let stored = Declaration::of_row(row, &self.store.cipher)?;
        let stored_digests = stored.digests();

        let kept = match last {
            _ if self.options.reset => Vec::new(),
            Some(last) => {
                let differences = Differences::between(last, file_digests, &stored_digests);
                if !self.options.force {
                    self.merged
                        .conflicts
                        .extend(fields::conflicts(path, &differences));
                }
                fields::keep_changes(path, &mut file, &stored, &differences)
            }
            None if self.options.force => Vec::new(),
            None => fields::keep_disabled(path, &mut file, &stored),
        };
        let warnings = fields::lifted_guard_warnings(path, &file, &stored, &stored_digests, last);
        self.merged.warnings.extend(warnings);
        if self.options.dry_run {
            let changes = field_changes::of_update(&stored, &file);
            self.merged.field_changes.insert(path.to_owned(), changes);
        }
        if kept.is_empty() {
            return Ok(());
        }

        let spec_path = format!("{path}.{SPEC}");
        let spec = if kept.iter().any(|kept| kept.path == spec_path) {
            Some(stored_spec(self.store, row).await?)
        } else {
            resource.spec().cloned()
        };
        *resource = file.into_resource(spec)?;
        self.merged.kept.extend(kept);
        Ok(())
    }

    /// For a resource that the last file had too, and that a person has deleted since.
    fn merge_deletion(&mut self, path: String, is_file_changed: bool) -> Presence {
        if !is_file_changed {
            self.merged.kept.push(Kept {
                path,
                deleted: true,
                lifts_guard: false,
            });
            return Presence::StaysDeleted;
        }
        if !self.options.force {
            let message = "someone has deleted this, and the file has changed it; take it out of the file, or create it anew with --force";
            self.merged.conflicts.push(Diagnostic::new(path, message));
        }
        Presence::Exists
    }

    /// For what is left in `scope`, which the file does not name. Pruning a resource counts as a change by the file, so
    /// it conflicts with a person's change to that resource.
    fn check_pruned(&mut self, scope: Scope) -> Result<(), StoreError> {
        if !self.options.prune {
            return Ok(());
        }
        let file_wins = self.options.force || self.options.reset;
        for row in scope.rows.values() {
            // The commit has its own check for these kinds: it never prunes a data API in use, or a list that has leads.
            if file_wins || matches!(row.kind, Kind::DataApi | Kind::LeadList) {
                continue;
            }
            let baseline_id = baselines::id_of(scope.id, row.kind, &row.slug);
            let Some(last) = scope.baselines.get(&baseline_id) else {
                continue;
            };
            let stored = Declaration::of_row(row, &self.store.cipher)?;
            if stored.digests().fields != last.fields {
                let path = scope.path(row.kind, &row.slug);
                let message = "the file no longer has this, and someone has changed it; put it back, or prune it with --force";
                self.merged.conflicts.push(Diagnostic::new(path, message));
            }
        }
        self.merged.obsolete.extend(scope.baselines.into_keys());
        Ok(())
    }
}

/// A file that leaves a secret out, as an export does, has not changed it. So such a secret keeps its last digest.
fn next_baseline(file: &Baseline, last: Option<&Baseline>) -> Baseline {
    let mut baseline = file.clone();
    for (name, digest) in last.iter().flat_map(|last| &last.secrets) {
        baseline
            .secrets
            .entry(name.clone())
            .or_insert_with(|| digest.clone());
    }
    baseline
}

/// Only the operator sets features and quotas, so anyone else's file that leaves them out gets the stored ones.
fn keep_operators_settings(workspace: &mut Workspace, stored: WorkspaceSettings) {
    let Some(settings) = &mut workspace.settings else {
        return;
    };
    if !workspace.specifies_features {
        settings.features = stored.features;
    }
    if !workspace.specifies_quotas {
        settings.quotas = stored.quotas;
    }
}

async fn stored_spec(store: &Store, row: &Resource) -> Result<Spec, StoreError> {
    let digest = Digest(row.spec_digest.unwrap_or_default());
    let spec = match row.state::<SourceState>()?.spec {
        SpecOrigin::Url(url) => Spec::Url(url),
        SpecOrigin::Inline => Spec::Inline(resources::spec(&store.pool, digest).await?.into()),
        SpecOrigin::Text => Spec::Text(resources::spec(&store.pool, digest).await?.into()),
    };
    Ok(spec)
}
