//! An agent's migration: many statements, one transaction, recorded.

use serde_json::{Value, json};

use super::{Databases, DbError, Role, Transaction};
use crate::config::{AgentId, WorkspaceId};

/// `EXECUTE` takes many statements and refuses `COMMIT`, so the engine itself keeps them in one transaction.
const RUN: &str = "DO $$ BEGIN EXECUTE pg_catalog.current_setting('toolgate.migration'); END $$";

/// Such a function runs as the owner, so through it a reader could write.
const GUARD_DEFINERS: &str = "SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL search_path = pg_catalog, pg_temp;
    DO $$ DECLARE name regprocedure; BEGIN
        FOR name IN SELECT oid FROM pg_proc WHERE prosecdef AND proowner = session_user::regrole
        LOOP EXECUTE format('REVOKE EXECUTE ON ROUTINE %s FROM PUBLIC, %s', name, replace(session_user, '_owner', '_reader')); END LOOP;
    END $$";

impl Databases {
    /// `transaction` is the owner's. The same name with the same SQL is applied once, so a call whose answer was lost can be repeated.
    pub async fn migrate(
        &self,
        mut transaction: Transaction,
        workspace: WorkspaceId,
        agent: AgentId,
        name: &str,
        sql: &str,
    ) -> Result<Value, DbError> {
        let record = "INSERT INTO toolgate.migrations (name, sql, agent_id) VALUES ($1, $2, $3) ON CONFLICT (name) DO NOTHING RETURNING version";
        let Some(recorded) = transaction
            .query(record, &[json!(name), json!(sql), json!(agent)], 1)
            .await?
            .rows
            .pop()
        else {
            let same = "SELECT version FROM toolgate.migrations WHERE name = $1 AND sql = $2";
            let earlier = transaction
                .query(same, &[json!(name), json!(sql)], 1)
                .await?
                .rows
                .pop();
            let taken =
                || DbError::Invalid("another migration has this name; choose a new one".into());
            return Ok(
                json!({"name": name, "version": earlier.ok_or_else(taken)?["version"], "already_applied": true}),
            );
        };
        transaction
            .query(
                "SELECT pg_catalog.set_config('toolgate.migration', $1, true) IS NULL",
                &[json!(sql)],
                1,
            )
            .await?;
        transaction.batch(RUN).await.map_err(|mut error| {
            if let DbError::Sql(error) = &mut error {
                error.unwrap_execute(sql);
            }
            error
        })?;
        transaction.batch(GUARD_DEFINERS).await?;
        transaction.commit().await?;

        // A migration can give its role a password that the agent knows.
        let reset = async {
            self.reset_role(
                &mut *self.store.pool.acquire().await?,
                workspace,
                Role::Owner,
            )
            .await
        };
        drop(crate::store::with_timeout(reset).await);
        Ok(json!({"name": name, "version": recorded["version"], "already_applied": false}))
    }
}
