//! Creates, repairs and drops a workspace's database and roles. Every step is idempotent.
//!
//! This code runs as toolgate's own role, so it must never touch a tenant's tables: their triggers
//! would run as that role.

use std::time::{Duration, Instant};

use postgres_protocol::escape::{escape_identifier, escape_literal};
use sqlx::{AssertSqlSafe, ConnectOptions, PgConnection};

use super::{Databases, DbError, Role, database_name};
use crate::config::WorkspaceId;
use crate::store::StoreError;

const PROVISION_TIMEOUT: Duration = Duration::from_secs(25);
/// With `rds.restrict_password_commands`, Amazon RDS lets only this role's members set passwords, and names it to others.
const RDS_PASSWORD_ROLE: &str = "rds_password";

/// Revokes the functions with which any role could write to the disk, even in a transaction that is
/// rolled back.
const REVOKE_DISK_WRITERS: &str = "DO $$ DECLARE name regprocedure; BEGIN
        FOR name IN SELECT oid FROM pg_proc WHERE pronamespace = 'pg_catalog'::regnamespace
            AND proname IN ('lo_creat', 'lo_create', 'lo_from_bytea', 'lo_put', 'lowrite', 'pg_logical_emit_message')
        LOOP EXECUTE format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', name); END LOOP;
    END $$";

/// Runs generated SQL. toolgate makes database and role names from hex digits, so they need no
/// quoting.
async fn run(db: &mut PgConnection, sql: String) -> sqlx::Result<()> {
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(db).await?;
    Ok(())
}

async fn with_timeout<T>(work: impl Future<Output = Result<T, DbError>>) -> Result<T, DbError> {
    tokio::time::timeout(PROVISION_TIMEOUT, Box::pin(work))
        .await
        .map_err(|_| StoreError::Timeout)?
}

impl Databases {
    /// Opens a connection to toolgate's own database and takes the workspace's advisory lock. The
    /// lock is released when the connection is dropped.
    async fn connect_and_lock(&self, workspace: WorkspaceId) -> Result<PgConnection, DbError> {
        let mut db = self.store.connection().await?;
        let lock = sqlx::query("SELECT pg_advisory_lock(hashtextextended($1, 0))")
            .bind(database_name(workspace));
        lock.execute(&mut db).await?;
        Ok(db)
    }

    /// Opens a connection to the workspace's database, as toolgate's own role.
    async fn connect_to_workspace(&self, workspace: WorkspaceId) -> sqlx::Result<PgConnection> {
        let options = (*self.store.pool.connect_options())
            .clone()
            .database(&database_name(workspace));
        let mut db = options.connect().await?;
        run(&mut db, "SET search_path = pg_catalog".into()).await?;
        Ok(db)
    }

    /// Creates whatever is missing. It also undoes what a role can do to itself: changing its
    /// password, and setting its own defaults.
    pub(super) async fn provision(&self, workspace: WorkspaceId) -> Result<(), DbError> {
        with_timeout(async {
            let mut db = self.connect_and_lock(workspace).await?;
            let own_role = check_grants(&mut db).await?;
            register_database(&mut db, workspace).await?;
            self.ensure_roles(&mut db, workspace, &own_role).await?;
            self.ensure_database(&mut db, workspace, &own_role).await
        })
        .await
    }

    /// Creates a database and roles for a restore to fill. toolgate's own tables need not exist yet.
    ///
    /// It has no default privileges, so each object gets only those that it had. The dump then brings the defaults.
    pub async fn provision_for_restore(&self, workspace: WorkspaceId) -> Result<(), DbError> {
        let mut db = self.connect_and_lock(workspace).await?;
        let own_role = check_grants(&mut db).await?;
        self.ensure_roles(&mut db, workspace, &own_role).await?;
        self.ensure_database(&mut db, workspace, &own_role).await?;
        let [owner, writer, reader, _] = Role::ALL.map(|role| role.name(workspace));
        let mut workspace_db = self.connect_to_workspace(workspace).await?;
        for kind in ["SCHEMAS", "TABLES", "SEQUENCES", "FUNCTIONS"] {
            let revoke = format!(
                "ALTER DEFAULT PRIVILEGES FOR ROLE {owner} REVOKE ALL ON {kind} FROM {reader}, {writer}"
            );
            run(&mut workspace_db, revoke).await?;
        }
        // Building an index takes more temporary files than it did to grow it.
        Ok(run(
            &mut db,
            format!("ALTER DATABASE {} RESET ALL", database_name(workspace)),
        )
        .await?)
    }

    pub async fn finish_restore(&self, workspace: WorkspaceId) -> Result<(), DbError> {
        limit_temp_files(
            &mut self.store.connection().await?,
            &database_name(workspace),
        )
        .await;
        Ok(())
    }

    /// Whether toolgate's role can make workspaces' databases.
    pub async fn check_rights(&self) -> Result<(), DbError> {
        let mut db = self.store.connection().await?;
        check_grants(&mut db).await.map(drop)
    }

    async fn ensure_roles(
        &self,
        db: &mut PgConnection,
        workspace: WorkspaceId,
        own_role: &str,
    ) -> Result<(), DbError> {
        for role in Role::ALL {
            let name = role.name(workspace);
            let query = sqlx::query_scalar("SELECT to_regrole($1) IS NOT NULL").bind(&name);
            let exists: bool = query.fetch_one(&mut *db).await?;
            if !exists {
                // `TO CURRENT_USER` crashes some of Supabase's servers.
                let create = format!("CREATE ROLE {name}; GRANT {name} TO {own_role}");
                run(db, create).await?;
            }
            match self.reset_role(db, workspace, role).await {
                Err(sqlx::Error::Database(error))
                    if error.message().contains(RDS_PASSWORD_ROLE) =>
                {
                    let grant = format!("GRANT {RDS_PASSWORD_ROLE} TO {own_role}");
                    return Err(DbError::Grant(grant));
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    async fn ensure_database(
        &self,
        db: &mut PgConnection,
        workspace: WorkspaceId,
        own_role: &str,
    ) -> Result<(), DbError> {
        let name = database_name(workspace);
        let [owner, writer, reader, memory] = Role::ALL.map(|role| role.name(workspace));
        // The owner's CREATE privilege is granted last, so it shows that the setup was completed.
        let query = sqlx::query_scalar(
            "SELECT has_database_privilege($2, oid, 'CREATE') FROM pg_database WHERE datname = $1",
        );
        let is_complete: Option<bool> = query
            .bind(&name)
            .bind(&owner)
            .fetch_optional(&mut *db)
            .await?;
        match is_complete {
            Some(true) => return Ok(()),
            Some(false) => {}
            None if self.has_unguarded_template() => return Err(unguarded("template1", own_role)),
            None => run(db, format!("CREATE DATABASE {name}")).await?,
        }
        run(db, format!("REVOKE ALL ON DATABASE {name} FROM PUBLIC")).await?;
        revoke_public_access(db).await?;
        limit_temp_files(db, &name).await;

        let mut workspace_db = self.connect_to_workspace(workspace).await?;
        run(
            &mut workspace_db,
            schema_sql(&owner, &writer, &reader, &memory),
        )
        .await?;
        if !is_public_schema_guarded(&mut workspace_db, &owner).await? {
            if is_complete.is_some() {
                return Err(unguarded(&name, own_role));
            }
            // A database that is only just made is dropped, so that the next is made from the corrected template.
            run(db, format!("DROP DATABASE {name} WITH (FORCE)")).await?;
            *self.template_refused_at.lock() = Some(Instant::now());
            return Err(unguarded("template1", own_role));
        }
        // This fails unless toolgate's role is a superuser.
        let _ = run(&mut workspace_db, REVOKE_DISK_WRITERS.into()).await;

        // Access is granted last, so that a role which can log in finds everything in place.
        let grant_access = format!(
            "GRANT CONNECT ON DATABASE {name} TO {owner}, {writer}, {reader}, {memory}; GRANT CREATE, TEMP ON DATABASE {name} TO {owner}"
        );
        run(db, grant_access).await?;
        Ok(())
    }

    /// Making and dropping a database is too costly to repeat for each call.
    fn has_unguarded_template(&self) -> bool {
        let refused_at = *self.template_refused_at.lock();
        refused_at.is_some_and(|at| at.elapsed() < Duration::from_secs(10))
    }

    /// Resets every role's password after a key rotation, because passwords are derived from the
    /// secret key. A failed login does that too, but an idle role would keep its old password.
    pub async fn renew_passwords(&self) -> Result<(), DbError> {
        let all = sqlx::query_scalar(
            "SELECT id FROM all_resources JOIN workspace_databases ON workspace_databases.workspace_id = id",
        );
        for workspace in all.fetch_all(&self.store.pool).await? {
            self.provision(WorkspaceId(workspace)).await?;
        }
        Ok(())
    }

    /// Restores the role's derived password, and clears all of its settings.
    pub(super) async fn reset_role(
        &self,
        db: &mut PgConnection,
        workspace: WorkspaceId,
        role: Role,
    ) -> sqlx::Result<()> {
        let name = role.name(workspace);
        let password = self.password(workspace, role);
        let set_password =
            |text: &str| format!("ALTER ROLE {name} LOGIN PASSWORD {}", escape_literal(text));
        // The password is hashed here, so that it cannot appear in a statement log.
        let verifier = postgres_protocol::password::scram_sha_256(password.as_bytes());
        match run(db, set_password(&verifier)).await {
            // Neon takes only the password itself.
            Err(sqlx::Error::Database(error)) if is_about_password(error.message()) => {
                run(db, set_password(&password)).await?
            }
            outcome => outcome?,
        }
        let resets = format!(
            "ALTER ROLE {name} RESET ALL;
            DO $$ DECLARE place name; BEGIN
                FOR place IN SELECT datname FROM pg_db_role_setting JOIN pg_database ON oid = setdatabase WHERE setrole = '{name}'::regrole
                LOOP EXECUTE format('ALTER ROLE {name} IN DATABASE %I RESET ALL', place); END LOOP;
            END $$"
        );
        run(db, resets).await
    }

    /// Installs pgvector if the server allows it, and returns the quoted name of its schema.
    /// Returns `None` if pgvector is missing or too old, or if a tenant could drop it.
    pub async fn install_vectors(&self, workspace: WorkspaceId) -> Result<Option<String>, DbError> {
        with_timeout(async {
            let _lock = self.connect_and_lock(workspace).await?;
            let mut workspace_db = self.connect_to_workspace(workspace).await?;
            let create = "CREATE EXTENSION IF NOT EXISTS vector SCHEMA extensions";
            if let Err(error) = run(&mut workspace_db, create.into()).await {
                tracing::info!(%error, workspace = %workspace.0, "no pgvector, so memories are searched by their words alone");
            }
            Ok(pgvector_schema(&mut workspace_db, workspace).await?)
        })
        .await
    }

    /// Drops the workspace's database and roles.
    pub async fn drop_all_of(&self, workspace: WorkspaceId) -> Result<(), DbError> {
        with_timeout(async {
            let mut db = self.connect_and_lock(workspace).await?;
            drop_database_and_roles(&mut db, workspace).await?;
            sqlx::query("DELETE FROM workspace_databases WHERE workspace_id = $1")
                .bind(workspace.0)
                .execute(&mut db)
                .await?;
            Ok(())
        })
        .await
    }
}

async fn limit_temp_files(db: &mut PgConnection, database: &str) {
    if let Err(error) = run(
        db,
        format!("ALTER DATABASE {database} SET temp_file_limit = '1GB'"),
    )
    .await
    {
        tracing::warn!(%error, "agents' queries have no limit on temporary files; GRANT SET ON PARAMETER temp_file_limit");
    }
}

pub async fn drop_database_and_roles(
    db: &mut PgConnection,
    workspace: WorkspaceId,
) -> sqlx::Result<()> {
    let database = database_name(workspace);
    run(
        db,
        format!("DROP DATABASE IF EXISTS {database} WITH (FORCE)"),
    )
    .await?;
    let roles = Role::ALL.map(|role| role.name(workspace)).join(", ");
    run(db, format!("DROP ROLE IF EXISTS {roles}")).await
}

/// Whether a refusal may be of the password's form. Its code says nothing: Neon's is that of an internal error.
fn is_about_password(message: &str) -> bool {
    let message = message.to_lowercase();
    let words = ["password", "plaintext", "control plane"];
    words.iter().any(|word| message.contains(word)) && !message.contains(RDS_PASSWORD_ROLE)
}

fn unguarded(database: &str, own_role: &str) -> DbError {
    DbError::Grant(format!(
        "psql -d {database} -c 'ALTER SCHEMA public OWNER TO {own_role}'"
    ))
}

/// Up to PostgreSQL 14 a superuser owns the schema, and any other role's `REVOKE` or `GRANT` on it only warns.
async fn is_public_schema_guarded(db: &mut PgConnection, owner: &str) -> sqlx::Result<bool> {
    let query = sqlx::query_scalar(
        "SELECT has_schema_privilege($1, 'public', 'CREATE') AND NOT has_schema_privilege('public', 'public', 'CREATE')",
    );
    query.bind(owner).fetch_one(db).await
}

/// Schedules a check by the janitor, which drops the database if the workspace's own creation was
/// rolled back.
async fn register_database(db: &mut PgConnection, workspace: WorkspaceId) -> sqlx::Result<()> {
    let insert = sqlx::query(
        "INSERT INTO workspace_databases VALUES ($1, false, now() + interval '1 hour') ON CONFLICT DO NOTHING",
    );
    insert.bind(workspace.0).execute(db).await?;
    Ok(())
}

/// The schemas and privileges of a new database. toolgate's role owns the database, so the role that
/// runs migrations cannot drop or grant access to objects that it did not create.
fn schema_sql(owner: &str, writer: &str, reader: &str, memory: &str) -> String {
    format!(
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
    )
}

async fn pgvector_schema(
    db: &mut PgConnection,
    workspace: WorkspaceId,
) -> sqlx::Result<Option<String>> {
    let query = sqlx::query_scalar(
        "SELECT nspname::text FROM pg_extension JOIN pg_namespace ON pg_namespace.oid = extnamespace
        WHERE extname = 'vector' AND extversion !~ '^0\\.[0-6]\\.' AND $1::regrole::oid NOT IN (extowner, nspowner)",
    );
    let schema: Option<String> = query
        .bind(Role::Owner.name(workspace))
        .fetch_optional(db)
        .await?;
    Ok(schema.as_deref().map(escape_identifier))
}

/// Checks that toolgate's role can create databases and roles, and returns its quoted name.
async fn check_grants(db: &mut PgConnection) -> Result<String, DbError> {
    let rights = sqlx::query_as(
        "SELECT rolname::text, rolsuper OR rolcreatedb, rolsuper OR rolcreaterole FROM pg_roles WHERE rolname = current_user",
    );
    let (user, can_create_databases, can_create_roles): (String, bool, bool) =
        rights.fetch_one(db).await?;
    let user = escape_identifier(&user);
    let missing = match (can_create_databases, can_create_roles) {
        (true, true) => return Ok(user),
        (false, true) => "CREATEDB",
        (true, false) => "CREATEROLE",
        (false, false) => "CREATEDB CREATEROLE",
    };
    Err(DbError::Grant(format!("ALTER ROLE {user} {missing}")))
}

/// By default, any role may connect to a database. This revokes that for toolgate's main database
/// and for `template1`, if toolgate's role owns them. The roles that can log in now, other than
/// workspaces', are granted what they lose.
async fn revoke_public_access(db: &mut PgConnection) -> sqlx::Result<()> {
    let revoke = "DO $$ DECLARE name name; other name; BEGIN
        PERFORM pg_advisory_xact_lock(hashtextextended('close databases', 0));
        FOR name IN SELECT datname FROM pg_database WHERE datname IN (current_database(), 'template1')
            AND pg_has_role(datdba, 'USAGE') AND has_database_privilege('public', oid, 'CONNECT')
        LOOP
            FOR other IN SELECT rolname FROM pg_roles WHERE rolcanlogin AND NOT rolsuper AND rolname !~ '^tg_[0-9a-f]{32}_' LOOP
                EXECUTE format('GRANT CONNECT ON DATABASE %I TO %I', name, other);
                IF has_database_privilege('public', name, 'TEMP') THEN EXECUTE format('GRANT TEMP ON DATABASE %I TO %I', name, other); END IF;
            END LOOP;
            EXECUTE format('REVOKE CONNECT, TEMP ON DATABASE %I FROM PUBLIC', name);
        END LOOP;
    EXCEPTION WHEN internal_error THEN NULL; -- Another gateway on this server has just done the same.
    END $$";
    run(db, revoke.into()).await
}
