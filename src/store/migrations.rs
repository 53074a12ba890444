//! The schema's migrations, embedded from `migrations/`.

use sqlx::SqlSafeStr;
use sqlx::migrate::{Migration, MigrationType, Migrator};

macro_rules! migration {
    ($name:literal) => {
        (
            $name,
            include_str!(concat!("../../migrations/", $name, ".sql")),
        )
    };
}

/// The name and SQL of each, from version 1 on.
const MIGRATIONS: &[(&str, &str)] = &[
    migration!("0001_config"),
    migration!("0002_usage"),
    migration!("0003_oauth"),
    migration!("0004_mcp_servers"),
    migration!("0005_control"),
    migration!("0006_workspace"),
    migration!("0007_safe_defaults"),
    migration!("0008_source_health"),
    migration!("0009_config_sizes"),
    migration!("0010_deferred_totals"),
    migration!("0011_oauth_links"),
    migration!("0012_webhook_endpoints"),
    migration!("0013_dashboard"),
    migration!("0014_users"),
    migration!("0015_mcp_features"),
    migration!("0016_stored_calls"),
    migration!("0017_leases"),
    migration!("0018_held_calls"),
    migration!("0019_large_results"),
    migration!("0020_site_usage"),
    migration!("0021_statistics"),
];

pub const SCHEMA_VERSION: i64 = MIGRATIONS.len() as i64;

pub fn migrator() -> Migrator {
    let migrations = (1..).zip(MIGRATIONS).map(|(version, &(name, sql))| {
        let sql = sql.into_sql_str();
        Migration::new(version, name.into(), MigrationType::Simple, sql, false)
    });
    Migrator::with_migrations(migrations.collect())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[tokio::test]
    async fn every_file_is_embedded_under_the_version_in_its_name() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("migrations");
        let on_disk = Migrator::new(folder).await.unwrap();
        let checksums = |migrator: &Migrator| -> Vec<_> {
            migrator
                .iter()
                .map(|migration| (migration.version, migration.checksum.clone()))
                .collect()
        };
        assert_eq!(checksums(&migrator()), checksums(&on_disk));
    }
}
