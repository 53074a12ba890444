//! PostgreSQL for tests, started the way toolgate starts its own.

use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use toolgate::harness::{DataDir, Postgres};

/// One server for all tests. It stops when the process does, and a later run wipes its folder.
static SHARED: LazyLock<(Postgres, DataDir)> = LazyLock::new(|| {
    let start = || {
        let folder = (0..64).find_map(|slot| {
            DataDir::open(&Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("pg{slot}"))).ok()
        });
        let folder = folder.unwrap();
        drop(std::fs::remove_dir_all(folder.path.join("postgres")));
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let server = runtime.block_on(Postgres::start(&folder, None)).unwrap();
        runtime.block_on(cheapen_logins(&server.url));
        (server, folder)
    };
    std::thread::spawn(start).join().unwrap()
});

/// One round of SCRAM, where the server has the setting, so that a burst of a debug build's logins ends in time.
async fn cheapen_logins(url: &str) {
    let password = url::Url::parse(url).unwrap().password().unwrap().to_owned();
    let sql = format!(
        "SELECT set_config(name, '1', false) FROM pg_settings WHERE name = 'scram_iterations';
        ALTER ROLE CURRENT_USER PASSWORD '{password}'"
    );
    Database {
        url: url.to_owned(),
    }
    .run(&sql)
    .await;
}

#[derive(Clone)]
pub struct Database {
    pub url: String,
}

impl Database {
    pub async fn fresh() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let (name, server) = (
            format!("test{}", COUNT.fetch_add(1, Ordering::Relaxed)),
            &SHARED.0.url,
        );
        Self {
            url: server.clone(),
        }
        .run(&format!("CREATE DATABASE {name}"))
        .await;
        Self {
            url: server.replace("/postgres?", &format!("/{name}?")),
        }
    }

    pub async fn connect(&self) -> PgConnection {
        PgConnection::connect(&self.url).await.unwrap()
    }

    pub async fn run(&self, sql: &str) {
        sqlx::raw_sql(AssertSqlSafe(sql))
            .execute(&mut self.connect().await)
            .await
            .unwrap();
    }

    pub async fn text(&self, query: &str) -> String {
        let query = sqlx::query_scalar(AssertSqlSafe(format!(
            "SELECT coalesce(({query})::text, '')"
        )));
        query.fetch_one(&mut self.connect().await).await.unwrap()
    }

    /// One of the server's own programs, such as `psql`.
    pub async fn program(&self, name: &str) -> std::process::Command {
        std::process::Command::new(
            self.text("SELECT setting FROM pg_config WHERE name = 'BINDIR'")
                .await
                + "/"
                + name,
        )
    }

    pub async fn count(&self, rows: &str) -> usize {
        self.text(&format!("SELECT count(*) FROM {rows}"))
            .await
            .parse()
            .unwrap()
    }
}

/// A server of one test's own, which it may stop.
pub struct Server {
    running: Option<Postgres>,
    port: u16,
    pub database: Database,
    folder: (DataDir, tempfile::TempDir),
}

impl Server {
    pub async fn start() -> Self {
        let temporary = tempfile::tempdir().unwrap();
        let folder = DataDir::open(temporary.path()).unwrap();
        let running = Postgres::start(&folder, None).await.unwrap();
        Self {
            port: running.port,
            database: Database {
                url: running.url.clone(),
            },
            running: Some(running),
            folder: (folder, temporary),
        }
    }

    pub fn stop(&mut self) {
        self.running = None;
    }

    /// Copies a folder in the data folder, such as `postgres`, over another. The server must be stopped.
    pub fn copy(&self, from: &str, to: &str) {
        let folder = &self.folder.0.path;
        drop(std::fs::remove_dir_all(folder.join(to)));
        assert!(
            std::process::Command::new("cp")
                .args(["-a", from, to])
                .current_dir(folder)
                .status()
                .unwrap()
                .success()
        );
    }

    pub async fn restart(&mut self) {
        self.running = Some(
            Postgres::start(&self.folder.0, Some(self.port))
                .await
                .unwrap(),
        );
    }
}
