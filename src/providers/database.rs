//! The tools of the workspace's database. Each runs as the least privileged role that can do its job.

use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::mcp::Failure;
use crate::tool::{Agent, Builtin, Invocation, Toolset, ToolsetBuilder};
use crate::workspace::db::statement::{Filter, Order, Statement};
use crate::workspace::db::{Role, Transaction, TransactionOptions};

const MAX_ROWS: usize = 1_000;
/// The default limit of a select, and the most rows that a write returns.
const DEFAULT_ROWS: usize = 100;

fn toolset_builder() -> ToolsetBuilder<()> {
    ToolsetBuilder::new("workspace_db", Arc::new(()))
}

/// `orders`, `.orders` and `public.orders` name one table.
fn normalize_table(arguments: &mut Value) {
    let table = arguments["table"].as_str().unwrap_or_default();
    if let Some(("" | "public", plain)) = table.split_once('.') {
        arguments["table"] = plain.into();
    }
}

pub fn read_toolset() -> Arc<Toolset> {
    toolset_builder()
        .with::<ListTables>()
        .with::<ListExtensions>()
        .with::<ListMigrations>()
        .with::<Select>()
        .with::<ExecuteSql>()
        .finish()
}

pub fn write_toolset() -> Arc<Toolset> {
    toolset_builder()
        .with::<Insert>()
        .with::<Update>()
        .with::<Upsert>()
        .with::<Delete>()
        .finish()
}

pub fn migration_toolset() -> Arc<Toolset> {
    toolset_builder().with::<ApplyMigration>().finish()
}

fn transaction_options(agent: &Agent, role: Role) -> TransactionOptions {
    TransactionOptions {
        workspace: agent.workspace,
        role,
        timeout: Duration::from_secs(agent.database.timeout_seconds.into()),
        quota_mb: (role != Role::Reader).then_some(agent.quotas.database_mb),
        may_free: false,
    }
}

async fn begin(
    invocation: Invocation<'_>,
    options: TransactionOptions,
) -> Result<Transaction, Failure> {
    let databases = &invocation.services.workspace_services.databases;
    let transaction = databases.begin(options).await?;
    // The agent's config may have changed during the wait for a connection.
    invocation.host.confirm_config()?;
    Ok(transaction)
}

/// Runs a query in a transaction that is never committed.
async fn read(
    invocation: Invocation<'_>,
    sql: &str,
    params: &[Value],
    max_rows: usize,
) -> Result<Value, Failure> {
    let options = transaction_options(invocation.agent, Role::Reader);
    let mut transaction = begin(invocation, options).await?;
    let rows = transaction.query(sql, params, max_rows).await?;
    Ok(rows.into_json())
}

/// What a write may do to the size of the database, which matters for its quota.
#[derive(PartialEq)]
enum SizeEffect {
    Grows,
    MayShrink,
}

async fn write(
    invocation: Invocation<'_>,
    statement: Statement,
    size_effect: SizeEffect,
) -> Result<Value, Failure> {
    let options = TransactionOptions {
        may_free: size_effect == SizeEffect::MayShrink,
        ..transaction_options(invocation.agent, Role::Writer)
    };
    let mut transaction = begin(invocation, options).await?;
    let changed = transaction
        .query(&statement.sql, &statement.params, DEFAULT_ROWS)
        .await?;
    transaction.commit().await?;
    Ok(changed.into_json())
}

/// List the tables and views of the workspace's PostgreSQL database, with their columns and constraints. Start here.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListTables {
    /// Only those of this schema.
    schema: Option<String>,
}

impl Builtin for ListTables {
    const NAME: &str = "agnt_db_list_tables";
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let sql = "SELECT nspname AS schema, relname AS name, CASE WHEN relkind IN ('v', 'm') THEN 'view' ELSE 'table' END AS kind,
                obj_description(c.oid, 'pg_class') AS comment, nullif(reltuples, -1)::bigint AS estimated_rows,
                (SELECT json_agg(json_strip_nulls(json_build_object('name', attname, 'type', format_type(atttypid, atttypmod),
                    'nullable', NOT attnotnull, 'default', CASE WHEN attidentity <> '' THEN 'identity' ELSE pg_get_expr(adbin, adrelid) END,
                    'comment', col_description(attrelid, attnum))) ORDER BY attnum)
                    FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
                    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS columns,
                to_json(ARRAY(SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = c.oid AND contype <> 'n' ORDER BY conname)) AS constraints
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition AND nspname = coalesce($1::name, nspname)
                AND nspname !~ '^(pg_|information_schema$|toolgate$|toolgate_memory$)' ORDER BY 1, 2";
        read(invocation, sql, &[self.schema.into()], MAX_ROWS).await
    }
}

/// List the database's installed extensions, and those that a migration can install with CREATE EXTENSION.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListExtensions {}

impl Builtin for ListExtensions {
    const NAME: &str = "agnt_db_list_extensions";
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let sql = "SELECT name, installed_version, available.comment FROM pg_available_extensions available
            JOIN pg_available_extension_versions USING (name) WHERE version = default_version AND (trusted OR installed_version IS NOT NULL)
            ORDER BY installed_version IS NULL, name";
        read(invocation, sql, &[], MAX_ROWS).await
    }
}

/// List the migrations that have been applied, the latest first. The table toolgate.migrations also has their SQL.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListMigrations {}

impl Builtin for ListMigrations {
    const NAME: &str = "agnt_db_list_migrations";
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let sql = "SELECT version, name, applied_at FROM toolgate.migrations ORDER BY version DESC";
        read(invocation, sql, &[], MAX_ROWS).await
    }
}

/// Read rows of one table. For joins and aggregates, use agnt_db_execute_sql.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Select {
    /// Its name, or "schema.name".
    table: String,
    /// The default is all.
    columns: Option<Vec<String>>,
    /// All must hold.
    #[schemars(length(max = 100))]
    filters: Option<Vec<Filter>>,
    /// Give one when you page.
    order: Option<Vec<Order>>,
    /// The default is 100.
    #[schemars(range(min = 1, max = 1_000))]
    limit: Option<usize>,
    offset: Option<u64>,
}

impl Builtin for Select {
    const NAME: &str = "agnt_db_select";
    const NORMALIZE: fn(&mut Value) = normalize_table;
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let columns = self.columns.unwrap_or_default();
        let order = self.order.unwrap_or_default();
        let limit = self.limit.unwrap_or(DEFAULT_ROWS);
        // One extra row shows whether there are more.
        let statement = Statement::select(
            &self.table,
            &columns,
            self.filters.unwrap_or_default(),
            &order,
            limit + 1,
            self.offset.unwrap_or_default(),
        );
        let Statement { sql, params } = statement.map_err(Failure::invalid_arguments)?;
        read(invocation, &sql, &params, limit).await
    }
}

/// Run one read-only PostgreSQL statement, and get up to 1,000 rows. It can change nothing.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ExecuteSql {
    /// One statement. Write $1, $2 and so on for values.
    #[schemars(length(min = 1))]
    sql: String,
    /// The values, in order.
    #[schemars(length(max = 30_000))]
    params: Option<Vec<Value>>,
}

impl Builtin for ExecuteSql {
    const NAME: &str = "agnt_db_execute_sql";
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let params = self.params.unwrap_or_default();
        read(invocation, &self.sql, &params, MAX_ROWS).await
    }
}

/// Add rows to a table, all or none, and get them back as stored.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Insert {
    /// Its name, or "schema.name".
    table: String,
    /// Values by column. A column that is left out gets its default.
    #[schemars(length(min = 1, max = 10_000))]
    rows: Vec<Map<String, Value>>,
}

impl Builtin for Insert {
    const NAME: &str = "agnt_db_insert";
    const NORMALIZE: fn(&mut Value) = normalize_table;
    const IS_READ_ONLY: bool = false;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let statement =
            Statement::insert(&self.table, self.rows, &[]).map_err(Failure::invalid_arguments)?;
        write(invocation, statement, SizeEffect::Grows).await
    }
}

/// Change the rows that match the filters.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Update {
    /// Its name, or "schema.name".
    table: String,
    /// The new values, by column.
    #[schemars(extend("minProperties" = 1))]
    values: Map<String, Value>,
    /// All must hold. At least one is required, so that no call changes every row by accident.
    #[schemars(length(min = 1, max = 100))]
    filters: Vec<Filter>,
}

impl Builtin for Update {
    const NAME: &str = "agnt_db_update";
    const NORMALIZE: fn(&mut Value) = normalize_table;
    const IS_READ_ONLY: bool = false;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let statement = Statement::update(&self.table, self.values, self.filters)
            .map_err(Failure::invalid_arguments)?;
        write(invocation, statement, SizeEffect::Grows).await
    }
}

/// Add rows, and where one with the same key exists, update its other columns instead.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Upsert {
    /// Its name, or "schema.name".
    table: String,
    /// Values by column, the same columns in each.
    #[schemars(length(min = 1, max = 10_000))]
    rows: Vec<Map<String, Value>>,
    /// The columns of the primary key or of a unique constraint.
    #[schemars(length(min = 1, max = 32))]
    on_conflict: Vec<String>,
}

impl Builtin for Upsert {
    const NAME: &str = "agnt_db_upsert";
    const NORMALIZE: fn(&mut Value) = normalize_table;
    const IS_READ_ONLY: bool = false;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let statement = Statement::insert(&self.table, self.rows, &self.on_conflict)
            .map_err(Failure::invalid_arguments)?;
        write(invocation, statement, SizeEffect::Grows).await
    }
}

/// Delete the rows that match the filters.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Delete {
    /// Its name, or "schema.name".
    table: String,
    /// All must hold. At least one is required, so that no call changes every row by accident.
    #[schemars(length(min = 1, max = 100))]
    filters: Vec<Filter>,
}

impl Builtin for Delete {
    const NAME: &str = "agnt_db_delete";
    const NORMALIZE: fn(&mut Value) = normalize_table;
    const IS_READ_ONLY: bool = false;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let statement =
            Statement::delete(&self.table, self.filters).map_err(Failure::invalid_arguments)?;
        write(invocation, statement, SizeEffect::MayShrink).await
    }
}

/// Change the schema. The statements run in one transaction, so a failure changes nothing, and are recorded under a name.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ApplyMigration {
    /// New for each change, such as "create_orders".
    #[schemars(length(min = 1, max = 200))]
    name: String,
    /// Any number of PostgreSQL statements, with no BEGIN or COMMIT.
    #[schemars(length(min = 1))]
    sql: String,
}

impl Builtin for ApplyMigration {
    const NAME: &str = "agnt_db_apply_migration";
    const IS_READ_ONLY: bool = false;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let Invocation {
            agent, services, ..
        } = invocation;
        let options = TransactionOptions {
            may_free: true,
            ..transaction_options(agent, Role::Owner)
        };
        let transaction = begin(invocation, options).await?;
        let databases = &services.workspace_services.databases;
        let applied = databases
            .migrate(
                transaction,
                agent.workspace,
                agent.id,
                &self.name,
                &self.sql,
            )
            .await?;
        Ok(applied)
    }
}
