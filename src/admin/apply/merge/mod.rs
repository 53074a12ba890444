//! Merges a config file with what people have changed since the last one was applied.
//!
//! Each field has three values: the last file's, this file's and the stored one. A change by one side stands, and a
//! change by both is a conflict. Any write that is not an `apply` counts as a person's.

mod compare;
mod declaration;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::Value;
use uuid::Uuid;

use super::Options;
use super::report::Kept;
use crate::admin::{Admin, Caller};
use crate::config::{Config, Diagnostic, Digest, Slug, Spec, Workspace, WorkspaceSettings};
use crate::providers::api::{SourceState, SpecOrigin};
use crate::store::baselines::{self, Baseline};
use crate::store::resources::{self, Collection, Kind, Resource};
use crate::store::{Store, StoreError};
use compare::{ChangedBy, Differences, lifts_guard};
use declaration::{Declaration, Declared, SPEC, retain_secrets};

const CHANGED_BY_BOTH: &str = "the file and someone else have both changed this since the last apply; \
    make the file agree with `toolgate export`, or let it win with --force";

#[derive(Default)]
pub struct Merged {
    pub kept: Vec<Kept>,
    pub conflicts: Vec<Diagnostic>,
    pub warnings: Vec<String>,
    /// The revision of each row that was compared, by its path. `None` where there was no row.
    pub revisions: HashMap<String, Option<i64>>,
    /// Those that have to be written.
    pub baselines: Vec<NewBaseline>,
    /// The baselines of what is pruned.
    pub obsolete: Vec<Uuid>,
}

pub struct NewBaseline {
    /// `None` for a data API.
    pub workspace: Option<Slug>,
    pub kind: Kind,
    pub slug: Slug,
    pub baseline: Baseline,
}

/// What is stored of one workspace, or of the data APIs. Each part is taken out when the file names it.
#[derive(Default)]
struct Scope {
    workspace: Option<Slug>,
    id: Option<Uuid>,
    rows: HashMap<(Kind, String), Resource>,
    baselines: HashMap<Uuid, Baseline>,
}

impl Scope {
    fn path(&self, kind: Kind, slug: &str) -> String {
        match self.workspace.as_ref().filter(|_| kind != Kind::Workspace) {
            Some(workspace) => format!("workspaces.{workspace}.{}.{slug}", kind.section()),
            None => format!("{}.{slug}", kind.section()),
        }
    }
}

fn by_name(rows: impl IntoIterator<Item = Resource>) -> HashMap<(Kind, String), Resource> {
    rows.into_iter()
        .map(|row| ((row.kind, row.slug.clone()), row))
        .collect()
}

struct Merger<'a> {
    store: &'a Store,
    options: Options,
    merged: Merged,
}

impl Admin {
    /// Makes `config` what is to be stored. It holds no lock, so the commit checks that no row has changed meanwhile.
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
            let rows = by_name(Collection::DATA_APIS.all(&store.pool).await?);
            let mut scope = Scope {
                rows,
                baselines: baselines::load(&store.pool, &store.cipher, None).await?,
                ..Scope::default()
            };
            merger
                .collection(&mut scope, Kind::DataApi, &mut config.data_apis)
                .await?;
            merger.leftovers(scope)?;
        }
        for (slug, mut workspace) in std::mem::take(&mut config.workspaces) {
            if merger.workspace(caller, &slug, &mut workspace).await? {
                config.workspaces.insert(slug, workspace);
            }
        }
        Ok(merger.merged)
    }
}

impl Merger<'_> {
    /// Says whether it is to exist.
    async fn workspace(
        &mut self,
        caller: &Caller,
        slug: &Slug,
        workspace: &mut Workspace,
    ) -> Result<bool, StoreError> {
        let Store { pool, cipher, .. } = self.store;
        let mut scope = Scope {
            workspace: Some(slug.clone()),
            ..Scope::default()
        };
        match Collection::WORKSPACES
            .named(pool, &[slug.as_str()])
            .await?
            .pop()
        {
            Some(row) => {
                if !caller.is_operator() {
                    keep_operators_settings(workspace, row.body()?);
                }
                scope.id = Some(row.id);
                scope.baselines = baselines::load(pool, cipher, scope.id).await?;
                scope.rows = by_name(
                    resources::children(pool, row.id)
                        .await?
                        .into_iter()
                        .chain([row]),
                );
            }
            None if self.stays_deleted(slug, workspace).await? => return Ok(false),
            None => {}
        }
        self.contents(&mut scope, slug, workspace).await?;
        self.leftovers(scope)?;
        Ok(true)
    }

    /// A deleted workspace is one change. It conflicts with any that the file has made to it or in it.
    async fn stays_deleted(
        &mut self,
        slug: &Slug,
        workspace: &Workspace,
    ) -> Result<bool, StoreError> {
        let Store { pool, cipher, .. } = self.store;
        let gone = baselines::workspace_named(pool, slug.as_str()).await?;
        if gone.is_none() || self.options.reset {
            return Ok(false);
        }
        let last = baselines::load(pool, cipher, gone).await?;
        let mut trial = Merger {
            store: self.store,
            options: Options::default(),
            merged: Merged::default(),
        };
        let mut scope = Scope {
            workspace: Some(slug.clone()),
            id: gone,
            rows: HashMap::new(),
            baselines: last,
        };
        trial
            .contents(&mut scope, slug, &mut workspace.clone())
            .await?;
        let by = if trial.merged.baselines.is_empty() {
            ChangedBy::Person
        } else {
            ChangedBy::Both
        };
        Ok(self.keeps_deletion(scope.path(Kind::Workspace, slug.as_str()), by))
    }

    async fn contents(
        &mut self,
        scope: &mut Scope,
        slug: &Slug,
        workspace: &mut Workspace,
    ) -> Result<(), StoreError> {
        if let Some(settings) = &mut workspace.settings {
            self.resource(scope, Kind::Workspace, slug, settings)
                .await?;
        }
        self.collection(scope, Kind::Connection, &mut workspace.connections)
            .await?;
        self.collection(scope, Kind::McpServer, &mut workspace.mcp_servers)
            .await?;
        self.collection(scope, Kind::Agent, &mut workspace.agents)
            .await?;
        self.collection(scope, Kind::Site, &mut workspace.sites)
            .await?;
        self.collection(scope, Kind::Webhook, &mut workspace.webhooks)
            .await?;
        self.collection(scope, Kind::LeadList, &mut workspace.lead_lists)
            .await?;
        self.collection(scope, Kind::Skill, &mut workspace.skills)
            .await
    }

    async fn collection<T: Declared>(
        &mut self,
        scope: &mut Scope,
        kind: Kind,
        named: &mut BTreeMap<Slug, T>,
    ) -> Result<(), StoreError> {
        for (slug, mut resource) in std::mem::take(named) {
            if self.resource(scope, kind, &slug, &mut resource).await? {
                named.insert(slug, resource);
            }
        }
        Ok(())
    }

    /// Says whether it is to exist.
    async fn resource<T: Declared>(
        &mut self,
        scope: &mut Scope,
        kind: Kind,
        slug: &Slug,
        resource: &mut T,
    ) -> Result<bool, StoreError> {
        let path = scope.path(kind, slug.as_str());
        let row = scope.rows.remove(&(kind, slug.to_string()));
        let last = scope
            .baselines
            .remove(&baselines::id_of(scope.id, kind, slug.as_str()));
        let mut file = Declaration::of(kind, resource);
        let file_digests = file.digests();
        // A file says nothing about a secret that it leaves out, as an export does.
        let mut baseline = file_digests.clone();
        for (name, digest) in last.iter().flat_map(|last| &last.secrets) {
            baseline
                .secrets
                .entry(name.clone())
                .or_insert_with(|| digest.clone());
        }
        let is_file_changed = last.as_ref() != Some(&baseline);
        self.merged
            .revisions
            .insert(path.clone(), row.as_ref().map(|row| row.revision));

        let mut exists = true;
        match (&row, &last) {
            (Some(row), _) if self.options.reset => {
                self.name_lifted_guards(
                    &path,
                    &file,
                    &Declaration::of_row(row, &self.store.cipher)?,
                    last.as_ref(),
                );
            }
            _ if self.options.reset => {}
            (None, None) => {}
            (None, Some(_)) => {
                exists = !self.keeps_deletion(
                    path,
                    if is_file_changed {
                        ChangedBy::Both
                    } else {
                        ChangedBy::Person
                    },
                )
            }
            (Some(row), last) => {
                let stored = Declaration::of_row(row, &self.store.cipher)?;
                let kept_before = self.merged.kept.len();
                let mut spec = resource.spec().cloned();
                match last {
                    Some(last) => {
                        let differences =
                            Differences::between(last, &file_digests, &stored.digests());
                        self.keep_changes(&path, &mut file, &stored, &differences);
                    }
                    None if self.options.force => {}
                    None => self.keep_disabled(&path, &mut file, &stored),
                }
                self.name_lifted_guards(&path, &file, &stored, last.as_ref());
                let kept = &self.merged.kept[kept_before..];
                if kept
                    .iter()
                    .any(|kept| kept.path == format!("{path}.{SPEC}"))
                {
                    spec = Some(stored_spec(self.store, row).await?);
                }
                if !kept.is_empty() {
                    *resource = file.into_resource(spec)?;
                }
            }
        }
        if is_file_changed {
            self.merged.baselines.push(NewBaseline {
                workspace: scope.workspace.clone(),
                kind,
                slug: slug.clone(),
                baseline,
            });
        }
        Ok(exists)
    }

    /// Says whether the stored state stands, and notes a conflict if it must.
    fn stands(&mut self, path: &str, by: ChangedBy) -> bool {
        if by == ChangedBy::Both && !self.options.force {
            self.merged
                .conflicts
                .push(Diagnostic::new(path, CHANGED_BY_BOTH));
        }
        by == ChangedBy::Person
    }

    fn keeps_deletion(&mut self, path: String, by: ChangedBy) -> bool {
        if by == ChangedBy::Both && !self.options.force {
            let message = "someone has deleted this, and the file has changed it; take it out of the file, or create it anew with --force";
            self.merged.conflicts.push(Diagnostic::new(path, message));
        } else if by == ChangedBy::Person {
            self.merged.kept.push(Kept {
                path,
                deleted: true,
                lifts_guard: false,
            });
        }
        by == ChangedBy::Person
    }

    fn keep_changes(
        &mut self,
        path: &str,
        file: &mut Declaration,
        stored: &Declaration,
        differences: &Differences,
    ) {
        for (name, by) in &differences.fields {
            let path = format!("{path}.{name}");
            if self.stands(&path, *by) {
                let kept = stored.fields.get(name);
                let given = file.fields.remove(name).unwrap_or_default();
                file.fields
                    .extend(kept.map(|kept| (name.clone(), kept.clone())));
                self.merged.kept.push(Kept {
                    path,
                    deleted: false,
                    lifts_guard: lifts_guard(name, &given, kept.unwrap_or(&Value::Null)),
                });
            }
        }
        for (name, by) in &differences.secrets {
            let path = format!("{path}.{name}");
            if self.stands(&path, *by) {
                // A write that leaves a secret out keeps the stored one.
                retain_secrets(&mut file.secrets, file.kind, |other, _| other != name);
                self.merged.kept.push(Kept {
                    path,
                    deleted: false,
                    lifts_guard: false,
                });
            }
        }
    }

    /// Warns where `merged` overwrites a tighter value that did not come from the `last` file.
    fn name_lifted_guards(
        &mut self,
        path: &str,
        merged: &Declaration,
        stored: &Declaration,
        last: Option<&Baseline>,
    ) {
        let digests = stored.digests();
        for name in BTreeSet::from_iter(merged.fields.keys().chain(stored.fields.keys())) {
            let is_from_file =
                last.is_some_and(|last| last.fields.get(name) == digests.fields.get(name));
            let [old, new] =
                [stored, merged].map(|each| each.fields.get(name).unwrap_or(&Value::Null));
            if !is_from_file && old != new && lifts_guard(name, old, new) {
                self.merged.warnings.push(format!(
                    "{path}.{name}: the file overwrites a tighter setting, and so lifts a guard"
                ));
            }
        }
    }

    /// With no earlier file the file wins, but an agent or a site's tool that is disabled stays so.
    fn keep_disabled(&mut self, path: &str, file: &mut Declaration, stored: &Declaration) {
        let mut disable = |switch: Option<&mut Value>, key: String| {
            if let Some(switch) = switch.filter(|switch| **switch == true) {
                *switch = false.into();
                self.merged.kept.push(Kept {
                    path: format!("{path}.{key}"),
                    deleted: false,
                    lifts_guard: false,
                });
            }
        };
        if stored.fields.get("enabled") == Some(&Value::Bool(false)) {
            disable(file.fields.get_mut("enabled"), "enabled".into());
        }
        for list in ["tools", "form_tools"] {
            let tools = stored
                .fields
                .get(list)
                .and_then(Value::as_array)
                .into_iter()
                .flatten();
            let disabled: Vec<_> = tools
                .filter(|tool| tool["enabled"] == false)
                .map(|tool| &tool["name"])
                .collect();
            let tools = file
                .fields
                .get_mut(list)
                .and_then(Value::as_array_mut)
                .into_iter()
                .flatten();
            for (index, tool) in tools
                .enumerate()
                .filter(|(_, tool)| disabled.contains(&&tool["name"]))
            {
                disable(tool.get_mut("enabled"), format!("{list}[{index}].enabled"));
            }
        }
    }

    /// What the file no longer names. To prune it is a change by the file.
    fn leftovers(&mut self, scope: Scope) -> Result<(), StoreError> {
        if !self.options.prune {
            return Ok(());
        }
        // A data API that is in use and a list that has leads are never pruned.
        let prunable = scope
            .rows
            .values()
            .filter(|row| !matches!(row.kind, Kind::DataApi | Kind::LeadList));
        for row in prunable.filter(|_| !self.options.force && !self.options.reset) {
            if let Some(last) = scope
                .baselines
                .get(&baselines::id_of(scope.id, row.kind, &row.slug))
                && Declaration::of_row(row, &self.store.cipher)?
                    .digests()
                    .fields
                    != last.fields
            {
                let message = "the file no longer has this, and someone has changed it; put it back, or prune it with --force";
                self.merged
                    .conflicts
                    .push(Diagnostic::new(scope.path(row.kind, &row.slug), message));
            }
        }
        self.merged.obsolete.extend(scope.baselines.into_keys());
        Ok(())
    }
}

/// Only the operator sets features and quotas, so anyone else's file that does not name them agrees with them.
fn keep_operators_settings(workspace: &mut Workspace, stored: WorkspaceSettings) {
    let Some(settings) = &mut workspace.settings else {
        return;
    };
    if !workspace.names_features {
        settings.features = stored.features;
    }
    if !workspace.names_quotas {
        settings.quotas = stored.quotas;
    }
}

async fn stored_spec(store: &Store, row: &Resource) -> Result<Spec, StoreError> {
    let text =
        async || resources::spec(&store.pool, Digest(row.spec_digest.unwrap_or_default())).await;
    Ok(match row.state::<SourceState>()?.spec {
        SpecOrigin::Url(url) => Spec::Url(url),
        SpecOrigin::Inline => Spec::Inline(text().await?.into()),
        SpecOrigin::Text => Spec::Text(text().await?.into()),
    })
}
