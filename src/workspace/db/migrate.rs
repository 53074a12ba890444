//! Runs an agent's migration: any number of statements, applied and recorded in one transaction.

use serde_json::{Value, json};

use super::{Databases, DbError, Role, Transaction};
use crate::config::{AgentId, WorkspaceId};
use crate::store::{StoreError, with_timeout};

/// `EXECUTE` accepts several statements and rejects `COMMIT`, so PostgreSQL itself keeps them in
/// one transaction.
const RUN_MIGRATION: &str =
    "DO $$ BEGIN EXECUTE pg_catalog.current_setting('toolgate.migration'); END $$";

/// Keeps the reader role from calling `SECURITY DEFINER` functions. They run as the owner, so a
/// reader could write through them.
const RESTRICT_SECURITY_DEFINERS: &str = "SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL search_path = pg_catalog, pg_temp;
    DO $$ DECLARE name regprocedure; BEGIN
        FOR name IN SELECT oid FROM pg_proc WHERE prosecdef AND proowner = session_user::regrole
        LOOP EXECUTE format('REVOKE EXECUTE ON ROUTINE %s FROM PUBLIC, %s', name, replace(session_user, '_owner', '_reader')); END LOOP;
    END $$";

impl Databases {
    /// `transaction` must use the owner role. The same name with the same SQL is applied only once,
    /// so a call whose response was lost can be repeated.
    pub async fn migrate(
        &self,
        mut transaction: Transaction,
        workspace: WorkspaceId,
        agent: AgentId,
        name: &str,
        sql: &str,
    ) -> Result<Value, DbError> {
        let record = "INSERT INTO toolgate.migrations (name, sql, agent_id) VALUES ($1, $2, $3) ON CONFLICT (name) DO NOTHING RETURNING version";
        let params = [json!(name), json!(sql), json!(agent)];
        let inserted = transaction.query(record, &params, 1).await?;
        let Some(recorded) = inserted.rows.first() else {
            return already_applied(&mut transaction, name, sql).await;
        };
        apply(&mut transaction, sql).await?;
        transaction.commit().await?;

        // The migration may have given the owner role a password that the agent knows.
        let _ = with_timeout(self.reset_owner(workspace)).await;
        Ok(json!({"name": name, "version": recorded["version"], "already_applied": false}))
    }

    async fn reset_owner(&self, workspace: WorkspaceId) -> Result<(), StoreError> {
        let mut db = self.call_pool.acquire(workspace).await?;
        Ok(self.reset_role(&mut db, workspace, Role::Owner).await?)
    }
}

/// The result for a migration whose name is taken. It is an error unless the SQL is the same too.
async fn already_applied(
    transaction: &mut Transaction,
    name: &str,
    sql: &str,
) -> Result<Value, DbError> {
    let select = "SELECT version FROM toolgate.migrations WHERE name = $1 AND sql = $2";
    let found = transaction
        .query(select, &[json!(name), json!(sql)], 1)
        .await?;
    let Some(earlier) = found.rows.first() else {
        return Err(DbError::Invalid(
            "another migration has this name; choose a new one".into(),
        ));
    };
    Ok(json!({"name": name, "version": earlier["version"], "already_applied": true}))
}

async fn apply(transaction: &mut Transaction, sql: &str) -> Result<(), DbError> {
    // A `DO` block takes no parameters, so the SQL reaches it through a setting.
    let set_sql = "SELECT pg_catalog.set_config('toolgate.migration', $1, true) IS NULL";
    transaction.query(set_sql, &[json!(sql)], 1).await?;
    match transaction.batch(RUN_MIGRATION).await {
        Ok(()) => transaction.batch(RESTRICT_SECURITY_DEFINERS).await,
        Err(DbError::Sql(mut error)) => {
            error.unwrap_execute(sql);
            Err(DbError::Sql(error))
        }
        Err(error) => Err(error),
    }
}
