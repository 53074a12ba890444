//! Takes a backup, whether or not toolgate is serving.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, ensure};
use futures_util::TryStreamExt;
use object_store::{ObjectStore, ObjectStoreExt};
use postgres_protocol::escape::escape_identifier;
use sqlx::types::Json;
use sqlx::{Connection, PgConnection};
use tempfile::NamedTempFile;
use uuid::Uuid;

use super::archive::Writer;
use super::programs::{Login, Programs};
use super::{
    FORMAT, Installation, MANIFEST, Manifest, OBJECTS, OWN_DUMP, Progress, WORKSPACE_DUMPS,
};
use crate::config::WorkspaceId;
use crate::store::embedded::{self, Postgres};
use crate::store::{self, BEGIN_READ, DataDir, DataDirError};
use crate::workspace::db::database_name;
use crate::workspace::files::{Files, SWEEP_LOCK, object_path};

/// Their rows are about the replicas that run now, and what those have leased.
const REPLICA_TABLES: [&str; 5] = [
    "leases",
    "replica_runs",
    "replicas",
    "source_permits",
    "source_tokens",
];

/// The file appears only when it is complete. The databases of the workspaces in `skipped` are left out.
pub async fn create(
    from: &Installation,
    skipped: &[Uuid],
    path: &Path,
    progress: &Progress,
) -> anyhow::Result<Manifest> {
    ensure!(
        path.as_os_str() != "-",
        "a backup is written to a file, and cannot go to standard output"
    );
    ensure!(
        !path.exists(),
        "{} exists; choose another name",
        path.display()
    );
    let folder = std::path::absolute(path)?.with_file_name("");
    let partial = NamedTempFile::with_prefix_in("partial-toolgate-backup-", &folder);
    let partial = partial.with_context(|| format!("cannot write in {}", folder.display()))?;
    let source = Source::open(from).await?;
    let mut archive = Writer::new(partial.as_file());
    let written = write_all(from, skipped, &source.url, &mut archive, progress).await;
    progress.fail_if_stopped()?;
    let manifest = written?;
    archive.finish()?;
    partial.as_file().sync_all()?;
    partial.persist_noclobber(path)?;
    std::fs::File::open(folder)?.sync_all()?;
    Ok(manifest)
}

struct Source {
    url: String,
    /// An embedded server that was started for the backup. It stops before its folder is unlocked.
    _started: Option<(Postgres, DataDir)>,
}

impl Source {
    async fn open(installation: &Installation) -> anyhow::Result<Self> {
        let running = |url| Self {
            url,
            _started: None,
        };
        if let Some(url) = &installation.database_url {
            return Ok(running(url.clone()));
        }
        let folder = &installation.data_dir;
        ensure!(
            embedded::exists_in(folder),
            "{} has no database, or you may not read it; set --data-dir or DATABASE_URL as for `toolgate serve`",
            folder.display()
        );
        match DataDir::open(folder) {
            Ok(data_dir) => {
                let postgres = Postgres::start(&data_dir, None).await?;
                Ok(Self {
                    url: postgres.url.clone(),
                    _started: Some((postgres, data_dir)),
                })
            }
            Err(DataDirError::InUse(_)) => {
                let url = embedded::url_of_running(folder);
                Ok(running(url.context("the toolgate in that data folder runs no embedded server; if it has a DATABASE_URL, set that")?))
            }
            Err(error) => Err(error.into()),
        }
    }
}

async fn write_all(
    from: &Installation,
    skipped: &[Uuid],
    url: &str,
    archive: &mut Writer<'_>,
    progress: &Progress,
) -> anyhow::Result<Manifest> {
    let programs = Programs::find(&progress.stop).await?;
    let login = Login::of(url)?;
    let mut db = store::connect(url).await?;
    // It is held until the connection closes, so every file of the snapshot keeps its object.
    let lock = sqlx::query("SELECT pg_advisory_lock($1)").bind(SWEEP_LOCK);
    let locked = progress
        .stop
        .run_until_cancelled(lock.execute(&mut db))
        .await;
    progress.fail_if_stopped()?;
    locked.transpose()?;

    let mut snapshot = db.begin_with(BEGIN_READ).await?;
    let export = sqlx::query_scalar("SELECT pg_export_snapshot()");
    let snapshot_id: String = export.fetch_one(&mut *snapshot).await?;
    let mut manifest = read_manifest(&mut snapshot)
        .await
        .context("this is no database of toolgate's")?;
    let files = sqlx::query_as("SELECT workspace_id, id, name FROM files WHERE state = 'stored'");
    let files: Vec<(Uuid, Uuid, String)> = files.fetch_all(&mut *snapshot).await?;
    manifest.files = files.len();
    manifest.workspaces.retain(|id, _| !skipped.contains(id));
    archive
        .add(MANIFEST, async |out| {
            Ok(serde_json::to_writer_pretty(out, &manifest)?)
        })
        .await?;

    progress.begin("Copying toolgate's database")?;
    let schema = escape_identifier(&manifest.schema);
    let mut arguments = vec![
        format!("--snapshot={snapshot_id}"),
        format!("--schema={schema}"),
        "--no-privileges".into(),
    ];
    arguments.extend(REPLICA_TABLES.map(|table| format!("--exclude-table-data={schema}.{table}")));
    archive
        .add(OWN_DUMP, async |out| programs.dump(&login, &arguments, out))
        .await?;
    snapshot.commit().await?;

    for (number, (id, slug)) in (1..).zip(&manifest.workspaces) {
        progress.begin(&format!(
            "Copying workspace database {number} of {}",
            manifest.workspaces.len()
        ))?;
        let name = database_name(WorkspaceId(*id));
        let dump = async |out: &mut dyn Write| programs.dump(&login.to_database(&name), &[], out);
        let added = archive.add(&format!("{WORKSPACE_DUMPS}{id}"), dump).await;
        added.with_context(|| format!("cannot copy the database of the workspace {slug}, which `--skip-database {id}` would leave out"))?;
    }

    if !files.is_empty() {
        progress.begin(&format!("Copying {} files", files.len()))?;
        let objects = Files::store(from.files_url.as_ref(), &from.data_dir.join(DataDir::FILES))?;
        for (workspace, id, name) in files {
            progress.fail_if_stopped()?;
            let copied = copy_object(&*objects, workspace, id, archive).await;
            copied.with_context(|| {
                format!("cannot copy the file {name:?} of the workspace {workspace}; set --data-dir or --files-url as for `toolgate serve`")
            })?;
        }
    }
    // If the connection was lost meanwhile, so was the lock, and then a missing object has failed the backup already.
    let _ = db.close().await;
    Ok(manifest)
}

async fn read_manifest(db: &mut PgConnection) -> sqlx::Result<Manifest> {
    let select = sqlx::query_as(
        "SELECT now(), (SELECT max(version) FROM _sqlx_migrations),
            (SELECT nspname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace WHERE pg_class.oid = 'config_state'::regclass),
            key_marks,
            (SELECT coalesce(json_object_agg(made.workspace_id, coalesce(slug, made.workspace_id::text)), '{}') FROM workspace_databases made
                JOIN pg_database ON datname = 'tg_' || replace(made.workspace_id::text, '-', '') LEFT JOIN resources ON id = made.workspace_id)
        FROM config_state",
    );
    let (created_at, schema_version, schema, key_marks, Json(workspaces)) =
        select.fetch_one(db).await?;
    Ok(Manifest {
        format: FORMAT,
        created_at,
        schema_version,
        schema,
        key_marks,
        workspaces,
        files: 0,
    })
}

async fn copy_object(
    objects: &dyn ObjectStore,
    workspace: Uuid,
    id: Uuid,
    archive: &mut Writer<'_>,
) -> anyhow::Result<()> {
    let path = object_path(workspace, id);
    let mut chunks = objects.get(&path).await?.into_stream();
    let copy = async |out: &mut dyn Write| {
        while let Some(chunk) = chunks.try_next().await? {
            out.write_all(&chunk)?;
        }
        Ok(())
    };
    archive.add(&format!("{OBJECTS}{path}"), copy).await
}
