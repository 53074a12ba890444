//! PostgreSQL for tests, started the way toolgate starts its own.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use toolgate::harness::{DataDir, Postgres};

/// One server for all tests. It is started by the first that needs it, and removed when the process exits.
static SHARED: Mutex<Option<(Postgres, DataDir)>> = Mutex::new(None);

fn shared_server_url() -> String {
    let mut shared = SHARED.lock().unwrap();
    // On a thread of its own, because a test's thread already runs a runtime.
    let start = || std::thread::spawn(start_shared_server).join().unwrap();
    let (server, _) = shared.get_or_insert_with(start);
    server.url.clone()
}

fn start_shared_server() -> (Postgres, DataDir) {
    // Test processes that run at once each lock a folder of their own.
    let parent = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let open = |number| DataDir::open(&parent.join(format!("pg{number}"))).ok();
    let folder = (0..64).find_map(open).unwrap();
    // A run that was killed has left its databases.
    drop(std::fs::remove_dir_all(folder.path.join("postgres")));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let server = runtime.block_on(Postgres::start(&folder, None)).unwrap();
    runtime.block_on(cheapen_logins(&server.url));
    runtime.block_on(skip_syncs(&server.url));
    #[expect(unsafe_code, reason = "the test harness has no other hook at its end")]
    // SAFETY: the handler is a plain function, which does not call `exit`.
    let status = unsafe { nix::libc::atexit(remove_shared_server) };
    assert_eq!(status, 0);
    (server, folder)
}

extern "C" fn remove_shared_server() {
    if let Ok(mut shared) = SHARED.lock()
        && let Some((server, folder)) = shared.take()
    {
        drop(server);
        drop(std::fs::remove_dir_all(&folder.path));
    }
}

/// No test crashes the shared server, and its data is thrown away.
async fn skip_syncs(url: &str) {
    let server = Database {
        url: url.to_owned(),
    };
    server.run("ALTER SYSTEM SET fsync = off").await;
    server.run("SELECT pg_reload_conf()").await;
}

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
        let name = format!("test{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let server = Self {
            url: shared_server_url(),
        };
        server.run(&format!("CREATE DATABASE {name}")).await;
        Self {
            url: server.url.replace("/postgres?", &format!("/{name}?")),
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
