//! Restores a backup into an empty place.
//!
//! toolgate's own database is written last, in one transaction, so a restore that breaks off leaves nothing that could be served.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use object_store::ObjectStore;
use object_store::buffered::BufWriter;
use postgres_protocol::escape::escape_identifier;
use sqlx::{AssertSqlSafe, PgConnection};
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use uuid::Uuid;

use super::programs::{Login, Programs};
use super::script::Edits;
use super::{
    FORMAT, Installation, Manifest, OBJECTS, OWN_DUMP, Progress, WORKSPACE_DUMPS, archive,
};
use crate::config::WorkspaceId;
use crate::store::embedded::Postgres;
use crate::store::{CallPool, Cipher, DataDir, SCHEMA_VERSION, Store, rekey};
use crate::workspace::db::{Databases, Role, database_name, drop_database_and_roles};
use crate::workspace::files::{Files, object_path};

/// The databases of the workspaces in `skipped` are left out.
pub async fn restore(
    path: &Path,
    into: &Installation,
    skipped: &[Uuid],
    cipher: Cipher,
    progress: &Progress,
) -> anyhow::Result<Manifest> {
    progress.begin("Checking the file")?;
    let mut manifest = read_manifest(path)?;
    manifest.workspaces.retain(|id, _| !skipped.contains(id));
    ensure!(
        rekey::has_all_keys(&cipher, &manifest.key_marks),
        "this is not the secret key that the backup's credentials are encrypted with; nothing was written"
    );

    progress.fail_if_stopped()?;
    let data_dir = DataDir::open(&into.data_dir)?;
    let mut postgres = None;
    let url = match &into.database_url {
        Some(url) => url.clone(),
        None => postgres
            .insert(Postgres::start(&data_dir, None).await?)
            .url
            .clone(),
    };
    let (store, mut db) = Store::open_unmigrated(&url, cipher).await?;
    let schema = refuse_used_place(&mut db, &manifest).await?;
    if schema.as_ref() != Some(&manifest.schema) {
        ensure!(
            postgres.is_some(),
            "the backup has its tables in the schema {:?}; create that, and put it first in the role's search_path",
            manifest.schema
        );
        use_schema(&mut db, &manifest.schema).await?;
    }

    let is_superuser = sqlx::query_scalar("SELECT current_setting('is_superuser')::boolean");
    let target = Target {
        is_superuser: is_superuser.fetch_one(&mut db).await?,
        programs: Programs::find(&progress.stop).await?,
        login: Login::of(&url)?,
        login_suffix: Arc::clone(&store.login_suffix),
        databases: Databases::new(store.clone(), Arc::new(CallPool::new(&store))),
        objects: Files::store(into.files_url.as_ref(), &data_dir.path.join(DataDir::FILES))?,
        folder: &data_dir.path,
    };
    let Err(error) = target.restore_all(path, &manifest, progress).await else {
        return Ok(manifest);
    };
    // A program that is interrupted fails with a message of its own.
    let error = progress.fail_if_stopped().err().unwrap_or(error);
    let not_cleaned_up = || format!("the restore failed ({error:#}), and so did its clean-up");
    // An interruption can come just after the last commit.
    if has_tables(&mut db, &manifest.schema)
        .await
        .with_context(not_cleaned_up)?
    {
        return Ok(manifest);
    }
    for id in manifest.workspaces.keys() {
        let dropped = drop_database_and_roles(&mut db, WorkspaceId(*id)).await;
        dropped.with_context(not_cleaned_up)?;
    }
    Err(error.context("no database was restored"))
}

async fn has_tables(db: &mut PgConnection, schema: &str) -> sqlx::Result<bool> {
    let select = sqlx::query_scalar("SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = $1)");
    select.bind(schema).fetch_one(db).await
}

fn read_manifest(path: &Path) -> anyhow::Result<Manifest> {
    let damaged = || {
        format!(
            "{} is damaged, or is no backup of toolgate's; nothing was written",
            path.display()
        )
    };
    let text = archive::verify(archive::open(path)?).with_context(damaged)?;
    let manifest: Manifest = serde_json::from_slice(&text).with_context(damaged)?;
    ensure!(
        manifest.format <= FORMAT && manifest.schema_version <= SCHEMA_VERSION,
        "a newer toolgate has made this backup; upgrade this one"
    );
    Ok(manifest)
}

/// Makes the embedded server keep toolgate's tables in `schema`, as the server did that the backup is from.
async fn use_schema(db: &mut PgConnection, schema: &str) -> sqlx::Result<()> {
    let schema = escape_identifier(schema);
    let statements = format!(
        "CREATE SCHEMA IF NOT EXISTS {schema}; ALTER ROLE CURRENT_USER IN DATABASE postgres SET search_path = {schema}"
    );
    sqlx::raw_sql(AssertSqlSafe(statements)).execute(db).await?;
    Ok(())
}

/// Returns the schema in which the place would keep toolgate's tables.
async fn refuse_used_place(
    db: &mut PgConnection,
    manifest: &Manifest,
) -> anyhow::Result<Option<String>> {
    // It keeps a second restore out until this one has ended.
    let lock = sqlx::query_scalar("SELECT pg_try_advisory_lock(hashtextextended('restore', 0))");
    let is_alone: bool = lock.fetch_one(&mut *db).await?;
    ensure!(is_alone, "another restore is writing to this database");

    let names = Vec::from_iter(
        manifest
            .workspaces
            .keys()
            .map(|id| database_name(WorkspaceId(*id))),
    );
    let select = sqlx::query_as(
        "SELECT current_schema()::text,
            ARRAY(SELECT datname::text FROM pg_database WHERE datname = ANY($1))",
    );
    let (schema, taken): (Option<String>, Vec<String>) =
        select.bind(names).fetch_one(&mut *db).await?;
    let is_used = has_tables(db, schema.as_deref().unwrap_or_default()).await?
        || has_tables(db, &manifest.schema).await?;
    ensure!(
        !is_used,
        "the database is not empty; restore into a new data folder, or a new database"
    );
    ensure!(
        taken.is_empty(),
        "this server has the workspace databases {} already; use a new data folder or another server, or drop them if no toolgate uses them",
        taken.join(", ")
    );
    Ok(schema)
}

struct Target<'a> {
    programs: Programs,
    login: Login,
    is_superuser: bool,
    login_suffix: Arc<str>,
    databases: Databases,
    objects: Arc<dyn ObjectStore>,
    /// For temporary files.
    folder: &'a Path,
}

/// What a line of a dump's contents says after its ids: the object's type, schema, name and owner.
fn description(entry: &str) -> &str {
    entry.splitn(4, ' ').last().unwrap_or_default()
}

fn is_about_large_object(entry: &str) -> bool {
    let starts = [
        "BLOB ",
        "BLOBS ",
        "ACL - LARGE OBJECT",
        "COMMENT - LARGE OBJECT",
    ];
    starts
        .iter()
        .any(|start| description(entry).starts_with(start))
}

impl Target<'_> {
    async fn restore_all(
        &self,
        path: &Path,
        manifest: &Manifest,
        progress: &Progress,
    ) -> anyhow::Result<()> {
        let mut own_dump = None;
        let mut databases = 0;
        let mut has_begun_files = false;
        for entry in archive::open(path)?.entries()? {
            let entry = entry?;
            let name = String::from_utf8(entry.path_bytes().into_owned())?;
            if name == OWN_DUMP {
                own_dump = Some(self.extract(entry)?);
            } else if let Some(id) = name.strip_prefix(WORKSPACE_DUMPS) {
                let id = id.parse()?;
                let Some(slug) = manifest.workspaces.get(&id) else {
                    continue;
                };
                databases += 1;
                progress.begin(&format!(
                    "Restoring workspace database {databases} of {}",
                    manifest.workspaces.len()
                ))?;
                let dump = self.extract(entry)?;
                let restored = self.restore_workspace(WorkspaceId(id), dump.path()).await;
                restored.with_context(|| format!("cannot restore the database of the workspace {slug}, which `--skip-database {id}` would leave out"))?;
            } else if let Some(object) = name.strip_prefix(OBJECTS) {
                if !has_begun_files {
                    progress.begin(&format!("Restoring {} files", manifest.files))?;
                    has_begun_files = true;
                }
                progress.fail_if_stopped()?;
                self.restore_object(object, entry).await?;
            }
        }
        progress.begin("Restoring toolgate's database")?;
        let dump = own_dump.context("the backup has no database")?;
        let contents = self.programs.contents(dump.path())?;
        let is_about_schema = |entry: &str| {
            ["SCHEMA - ", "COMMENT - SCHEMA "]
                .iter()
                .any(|start| description(entry).starts_with(start))
        };
        let entries = contents.iter().filter(|entry| !is_about_schema(entry));
        self.programs
            .restore(&self.login, dump.path(), entries, &Edits::NONE)
    }

    fn extract(&self, mut entry: impl Read) -> io::Result<NamedTempFile> {
        let mut file = NamedTempFile::new_in(self.folder)?;
        io::copy(&mut entry, &mut file)?;
        Ok(file)
    }

    /// Loading a table runs the functions of its checks and indexes. So each role logs in and restores its own objects, and
    /// nothing that an agent has written runs with toolgate's rights.
    async fn restore_workspace(&self, workspace: WorkspaceId, dump: &Path) -> anyhow::Result<()> {
        let login = self.login.to_database(&database_name(workspace));
        let contents = self.programs.contents(dump)?;
        let described = |text: &'static str| {
            contents
                .iter()
                .filter(move |entry| description(entry).starts_with(text))
        };
        self.databases.provision_for_restore(workspace).await?;
        let has_vectors = described("EXTENSION - vector ").next().is_some();
        let loses_vectors =
            has_vectors && self.databases.install_vectors(workspace).await?.is_none();

        // An agent can name a schema so that its own entries start in this way too.
        let agents_role = Role::Owner.name(workspace);
        let history = described("TABLE DATA toolgate ").chain(described("SEQUENCE SET toolgate "));
        let history = history.filter(|entry| !entry.ends_with(&agents_role));
        // A superuser's agents may not use large objects, so toolgate's own role keeps those. They hold only data.
        let is_kept_for_agents = |entry: &str| self.is_superuser && is_about_large_object(entry);
        let large_objects = contents.iter().filter(|entry| is_kept_for_agents(entry));
        self.programs
            .restore(&login, dump, history.chain(large_objects), &Edits::NONE)?;
        for role in [Role::Memory, Role::Owner] {
            let name = role.name(workspace);
            let is_its_own = |entry: &&String| match entry.rsplit_once(' ') {
                _ if role == Role::Memory && description(entry).starts_with("SCHEMA - ") => false,
                _ if is_kept_for_agents(entry) => false,
                _ if description(entry).starts_with("COMMENT - EXTENSION ") => false,
                _ if description(entry).starts_with("EXTENSION - vector ") => false,
                _ if loses_vectors
                    && description(entry).starts_with("INDEX toolgate_memory meaning_") =>
                {
                    false
                }
                // Extensions and casts have no owner.
                Some((_, "")) => role == Role::Owner,
                Some((_, owner)) => owner == name,
                None => false,
            };
            let user = format!("{name}{}", self.login_suffix);
            let login = login.as_user(&user, self.databases.password(workspace, role));
            let edits = match role {
                Role::Owner => Edits::FOR_AGENTS_TABLES,
                _ if loses_vectors => Edits::WITHOUT_VECTORS,
                _ => Edits::NONE,
            };
            self.programs
                .restore(&login, dump, contents.iter().filter(is_its_own), &edits)?;
        }
        Ok(self.databases.finish_restore(workspace).await?)
    }

    /// `name` is `WORKSPACE_ID/FILE_ID`.
    async fn restore_object(&self, name: &str, mut content: impl Read) -> anyhow::Result<()> {
        let (workspace, id) = name.split_once('/').context("a file has no workspace")?;
        let path = object_path(workspace.parse()?, id.parse()?);
        let mut object = BufWriter::new(Arc::clone(&self.objects), path);
        let mut chunk = vec![0; 256 << 10];
        loop {
            let len = content.read(&mut chunk)?;
            if len == 0 {
                return Ok(object.shutdown().await?);
            }
            object.write_all(&chunk[..len]).await?;
        }
    }
}
