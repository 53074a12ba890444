//! Makes, repairs and drops a workspace's database and roles. Every step can be repeated.
//!
//! This runs as toolgate's own role, so it must never touch a tenant's tables: their triggers would run as that role.

use std::time::Duration;

use postgres_protocol::escape::{escape_identifier, escape_literal};
use sqlx::{AssertSqlSafe, ConnectOptions, PgConnection};

use super::{Databases, DbError, Role, database_name};
use crate::config::WorkspaceId;
use crate::store::StoreError;

const DEADLINE: Duration = Duration::from_secs(25);

/// Functions with which any role could write to the disk, even in a transaction that is rolled back.
const REVOKE_WRITERS: &str = "DO $$ DECLARE name regprocedure; BEGIN
        FOR name IN SELECT oid FROM pg_proc WHERE pronamespace = 'pg_catalog'::regnamespace
            AND proname IN ('lo_creat', 'lo_create', 'lo_from_bytea', 'lo_put', 'lowrite', 'pg_logical_emit_message')
        LOOP EXECUTE format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', name); END LOOP;
    END $$";

/// Names are ours, made of hex digits, so they need no quotes.
async fn run(db: &mut PgConnection, sql: String) -> sqlx::Result<()> {
    sqlx::raw_sql(AssertSqlSafe(sql))
        .execute(db)
        .await
        .map(drop)
}

async fn with_timeout<T>(work: impl Future<Output = Result<T, DbError>>) -> Result<T, DbError> {
    tokio::time::timeout(DEADLINE, Box::pin(work))
        .await
        .map_err(|_| StoreError::Timeout)?
}

impl Databases {
    /// A connection of its own, which holds the workspace's lock until it is dropped.
    async fn locked(&self, workspace: WorkspaceId) -> Result<PgConnection, DbError> {
        let mut db = self.store.connection().await?;
        let lock = sqlx::query("SELECT pg_advisory_lock(hashtextextended($1, 0))")
            .bind(database_name(workspace));
        lock.execute(&mut db).await?;
        Ok(db)
    }

    async fn inside(&self, workspace: WorkspaceId) -> sqlx::Result<PgConnection> {
        let options = (*self.store.pool.connect_options())
            .clone()
            .database(&database_name(workspace));
        let mut db = options.connect().await?;
        run(&mut db, "SET search_path = pg_catalog".into())
            .await
            .map(|()| db)
    }

    /// Also undoes what a role can do to itself: another password, and defaults of its own.
    pub(super) async fn provision(&self, workspace: WorkspaceId) -> Result<(), DbError> {
        with_timeout(async {
            let (db, name) = (&mut self.locked(workspace).await?, database_name(workspace));
            let [owner, writer, reader, memory] = Role::ALL.map(|role| role.name(workspace));
            check_grants(db).await?;
            // If the workspace's own creation is rolled back, the janitor finds this.
            let note = sqlx::query("INSERT INTO workspace_databases VALUES ($1, false, now() + interval '1 hour') ON CONFLICT DO NOTHING");
            note.bind(workspace.0).execute(&mut *db).await?;

            for role in Role::ALL {
                let name = role.name(workspace);
                let exists = sqlx::query_scalar("SELECT to_regrole($1) IS NOT NULL").bind(&name);
                if !exists.fetch_one(&mut *db).await? {
                    run(db, format!("CREATE ROLE {name}; GRANT {name} TO CURRENT_USER")).await?;
                }
                self.reset_role(db, workspace, role).await?;
            }
            let state = sqlx::query_scalar("SELECT has_database_privilege($2, oid, 'CREATE') FROM pg_database WHERE datname = $1");
            match state.bind(&name).bind(&owner).fetch_optional(&mut *db).await? {
                Some(true) => return Ok(()),
                Some(false) => {}
                None => run(db, format!("CREATE DATABASE {name}")).await?,
            }
            run(db, format!("REVOKE ALL ON DATABASE {name} FROM PUBLIC")).await?;
            close_own_databases(db).await?;
            if let Err(error) = run(db, format!("ALTER DATABASE {name} SET temp_file_limit = '1GB'")).await {
                tracing::warn!(%error, "agents' queries have no limit on temporary files; GRANT SET ON PARAMETER temp_file_limit");
            }

            // The database is toolgate's, so that the role which runs migrations cannot drop or open what is not its own.
            let layout = format!(
                "CREATE SCHEMA IF NOT EXISTS extensions;
                CREATE SCHEMA IF NOT EXISTS toolgate;
                CREATE SCHEMA IF NOT EXISTS toolgate_memory AUTHORIZATION {memory};
                CREATE TABLE IF NOT EXISTS toolgate.migrations (
                    version bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
                    name text NOT NULL UNIQUE, sql text NOT NULL, agent_id uuid NOT NULL, applied_at timestamptz NOT NULL DEFAULT now());
                REVOKE CREATE ON SCHEMA public FROM PUBLIC;
                GRANT USAGE ON SCHEMA public, extensions, toolgate TO PUBLIC;
                GRANT CREATE ON SCHEMA public TO {owner};
                GRANT SELECT ON toolgate.migrations TO {reader};
                GRANT SELECT, INSERT ON toolgate.migrations TO {owner};
                ALTER DEFAULT PRIVILEGES FOR ROLE {owner} GRANT USAGE ON SCHEMAS TO {reader}, {writer};
                ALTER DEFAULT PRIVILEGES FOR ROLE {owner} GRANT SELECT ON TABLES TO {reader};
                ALTER DEFAULT PRIVILEGES FOR ROLE {owner} GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO {writer};
                ALTER DEFAULT PRIVILEGES FOR ROLE {owner} GRANT SELECT ON SEQUENCES TO {reader};
                ALTER DEFAULT PRIVILEGES FOR ROLE {owner} GRANT USAGE ON SEQUENCES TO {writer};
                ALTER DEFAULT PRIVILEGES FOR ROLE {owner} GRANT EXECUTE ON FUNCTIONS TO {writer}"
            );
            let inside = &mut self.inside(workspace).await?;
            run(inside, layout).await?;
            // Only a superuser can.
            drop(run(inside, REVOKE_WRITERS.into()).await);
            // Last, so that a role which can log in finds everything in place.
            let open = format!(
                "GRANT CONNECT ON DATABASE {name} TO {owner}, {writer}, {reader}, {memory}; GRANT CREATE, TEMP ON DATABASE {name} TO {owner}"
            );
            Ok(run(db, open).await?)
        })
        .await
    }

    /// The roles' passwords come from the secret key. A login repairs its own, but an idle role would keep the old one.
    pub async fn renew_passwords(&self) -> Result<(), DbError> {
        let all = sqlx::query_scalar(
            "SELECT id FROM all_resources JOIN workspace_databases ON workspace_databases.workspace_id = id",
        );
        for workspace in all.fetch_all(&self.store.pool).await? {
            self.provision(WorkspaceId(workspace)).await?;
        }
        Ok(())
    }

    pub(super) async fn reset_role(
        &self,
        db: &mut PgConnection,
        workspace: WorkspaceId,
        role: Role,
    ) -> sqlx::Result<()> {
        // Hashed here, so that no statement log can hold it.
        let verifier =
            postgres_protocol::password::scram_sha_256(self.password(workspace, role).as_bytes());
        let (name, verifier) = (role.name(workspace), escape_literal(&verifier));
        let resets = format!(
            "ALTER ROLE {name} LOGIN PASSWORD {verifier}; ALTER ROLE {name} RESET ALL;
            DO $$ DECLARE place name; BEGIN
                FOR place IN SELECT datname FROM pg_db_role_setting JOIN pg_database ON oid = setdatabase WHERE setrole = '{name}'::regrole
                LOOP EXECUTE format('ALTER ROLE {name} IN DATABASE %I RESET ALL', place); END LOOP;
            END $$"
        );
        run(db, resets).await
    }

    /// Installs pgvector if the server lets us. Gives its schema, quoted, unless a tenant could drop it or it is too old.
    pub async fn install_vectors(&self, workspace: WorkspaceId) -> Result<Option<String>, DbError> {
        with_timeout(async {
            let (_lock, inside) = (self.locked(workspace).await?, &mut self.inside(workspace).await?);
            if let Err(error) = run(inside, "CREATE EXTENSION IF NOT EXISTS vector SCHEMA extensions".into()).await {
                tracing::info!(%error, workspace = %workspace.0, "no pgvector, so memories are searched by their words alone");
            }
            let schema = sqlx::query_scalar(
                "SELECT nspname::text FROM pg_extension JOIN pg_namespace ON pg_namespace.oid = extnamespace
                WHERE extname = 'vector' AND extversion !~ '^0\\.[0-6]\\.' AND $1::regrole::oid NOT IN (extowner, nspowner)",
            );
            let schema: Option<String> = schema.bind(Role::Owner.name(workspace)).fetch_optional(inside).await?;
            Ok(schema.as_deref().map(escape_identifier))
        })
        .await
    }

    pub async fn drop_all_of(&self, workspace: WorkspaceId) -> Result<(), DbError> {
        with_timeout(async {
            let db = &mut self.locked(workspace).await?;
            run(
                db,
                format!(
                    "DROP DATABASE IF EXISTS {} WITH (FORCE)",
                    database_name(workspace)
                ),
            )
            .await?;
            run(
                db,
                format!(
                    "DROP ROLE IF EXISTS {}",
                    Role::ALL.map(|role| role.name(workspace)).join(", ")
                ),
            )
            .await?;
            sqlx::query("DELETE FROM workspace_databases WHERE workspace_id = $1")
                .bind(workspace.0)
                .execute(db)
                .await?;
            self.turns.remove(&workspace);
            Ok(())
        })
        .await
    }
}

async fn check_grants(db: &mut PgConnection) -> Result<(), DbError> {
    let rights = sqlx::query_as(
        "SELECT rolname::text, rolsuper OR rolcreatedb, rolsuper OR rolcreaterole FROM pg_roles WHERE rolname = current_user",
    );
    let (user, makes_databases, makes_roles): (String, bool, bool) = rights.fetch_one(db).await?;
    let missing = [(makes_databases, " CREATEDB"), (makes_roles, " CREATEROLE")]
        .into_iter()
        .filter(|(has, _)| !has);
    let missing: String = missing.map(|(_, right)| right).collect();
    if missing.is_empty() {
        Ok(())
    } else {
        Err(DbError::Grant(format!(
            "ALTER ROLE {}{missing}",
            escape_identifier(&user)
        )))
    }
}

/// Any role may connect to a new database. We close those that are ours.
async fn close_own_databases(db: &mut PgConnection) -> sqlx::Result<()> {
    let close = "DO $$ DECLARE name name; BEGIN
        PERFORM pg_advisory_xact_lock(hashtextextended('close databases', 0));
        FOR name IN SELECT datname FROM pg_database WHERE datname IN (current_database(), 'template1')
            AND datdba = (SELECT oid FROM pg_roles WHERE rolname = current_user) AND has_database_privilege('public', oid, 'CONNECT')
        LOOP EXECUTE format('REVOKE ALL ON DATABASE %I FROM PUBLIC', name); END LOOP;
    EXCEPTION WHEN internal_error THEN NULL; -- Another gateway on this server has just done the same.
    END $$";
    run(db, close.into()).await
}
