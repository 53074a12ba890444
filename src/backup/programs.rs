//! Runs PostgreSQL's `pg_dump`, `pg_restore` and `psql`. Everything here blocks.

use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Command, Stdio};

use anyhow::{Context, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tempfile::NamedTempFile;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::script::Edits;
use crate::store::embedded::client_programs;
use crate::store::tls_parameters_for_libpq;

/// A database, and who logs in to it.
#[derive(Clone)]
pub struct Login {
    /// It has no password, because any user can read a command line.
    url: Url,
    password: Option<String>,
}

impl Login {
    pub fn of(url: &str) -> anyhow::Result<Self> {
        let mut url = Url::parse(url)?;
        let in_query = url.query_pairs().find(|(key, _)| key == "password");
        let password = match in_query {
            Some((_, password)) => Some(password.into_owned()),
            None => url.password().map(|password| {
                percent_decode_str(password)
                    .decode_utf8_lossy()
                    .into_owned()
            }),
        };
        // That fails only for a URL with no host, which has no password there.
        let _ = url.set_password(None);
        let mut login = Self { url, password };
        login.set_parameter("password", None);
        for (key, value) in tls_parameters_for_libpq(&login.url)? {
            login.set_parameter(key, value.as_deref());
        }
        Ok(login)
    }

    /// For libpq a parameter wins over the rest of the URL.
    fn set_parameter(&mut self, key: &str, value: Option<&str>) {
        let prefix = format!("{key}=");
        let pairs = self.url.query().unwrap_or_default().split('&');
        let others = pairs.filter(|pair| !pair.is_empty() && !pair.starts_with(&prefix));
        let added =
            value.map(|value| format!("{prefix}{}", utf8_percent_encode(value, NON_ALPHANUMERIC)));
        let query = Vec::from_iter(others.map(str::to_owned).chain(added)).join("&");
        self.url
            .set_query(Some(&*query).filter(|query| !query.is_empty()));
    }

    pub fn to_database(&self, name: &str) -> Self {
        let mut login = self.clone();
        login.set_parameter("dbname", Some(name));
        login
    }

    pub fn as_user(&self, user: &str, password: String) -> Self {
        let mut login = self.clone();
        login.set_parameter("user", Some(user));
        login.password = Some(password);
        login
    }

    fn add_to(&self, command: &mut Command) {
        command.args(["--no-password", "--dbname", self.url.as_str()]);
        command.envs(
            self.password
                .iter()
                .map(|password| ("PGPASSWORD", password)),
        );
    }
}

pub struct Programs {
    folder: PathBuf,
    /// Interrupts the programs that run.
    stop: CancellationToken,
}

/// A program that runs. Its errors go to a file, so it cannot block on them.
struct Running {
    child: std::process::Child,
    errors: std::fs::File,
    _interrupter: AbortOnDropHandle<()>,
}

impl Running {
    fn output(&mut self) -> anyhow::Result<impl Read + use<>> {
        self.child.stdout.take().context("a program has no output")
    }

    fn wait(mut self) -> anyhow::Result<()> {
        let status = self.child.wait()?;
        let mut errors = Vec::new();
        self.errors.rewind()?;
        self.errors.take(16 << 10).read_to_end(&mut errors)?;
        ensure!(
            status.success(),
            "{} ({status})",
            String::from_utf8_lossy(&errors).trim()
        );
        Ok(())
    }
}

impl Programs {
    pub async fn find(stop: &CancellationToken) -> anyhow::Result<Self> {
        Ok(Self {
            folder: client_programs().await?,
            stop: stop.clone(),
        })
    }

    /// The program gets a process group of its own, so a Ctrl-C reaches it only after `stop` has been cancelled.
    fn start(&self, command: &mut Command) -> anyhow::Result<Running> {
        let errors = tempfile::tempfile()?;
        let child = command.process_group(0).stderr(errors.try_clone()?).spawn();
        let child =
            child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let pid = Pid::from_raw(child.id().cast_signed());
        let stop = self.stop.clone();
        let interrupter = tokio::spawn(async move {
            stop.cancelled().await;
            let _ = kill(pid, Signal::SIGINT);
        });
        Ok(Running {
            child,
            errors,
            _interrupter: AbortOnDropHandle::new(interrupter),
        })
    }

    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.folder.join(name));
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        command
    }

    pub fn dump(
        &self,
        login: &Login,
        arguments: &[String],
        out: &mut dyn Write,
    ) -> anyhow::Result<()> {
        let mut command = self.command("pg_dump");
        command
            .args(["--format=custom", "--encoding=UTF8", "--no-tablespaces"])
            .args(arguments);
        login.add_to(&mut command);
        let mut pg_dump = self.start(&mut command)?;
        io::copy(&mut pg_dump.output()?, out)?;
        pg_dump.wait()
    }

    /// The dump's table of contents. Each line ends with its object's owner, or with a space.
    pub fn contents(&self, dump: &Path) -> anyhow::Result<Vec<String>> {
        let mut pg_restore = self.start(self.command("pg_restore").arg("--list").arg(dump))?;
        let list = io::read_to_string(pg_restore.output()?)?;
        pg_restore.wait()?;
        let entries = list
            .split('\n')
            .filter(|line| line.starts_with(|first: char| first.is_ascii_digit()));
        Ok(entries.map(str::to_owned).collect())
    }

    /// Restores these lines of the contents, in one transaction unless they have large objects, for which `pg_restore`
    /// commits by itself. The objects belong to whoever logs in.
    pub fn restore<'a>(
        &self,
        login: &Login,
        dump: &Path,
        entries: impl Iterator<Item = &'a String>,
        edits: &Edits,
    ) -> anyhow::Result<()> {
        let mut list = NamedTempFile::new()?;
        for entry in entries {
            writeln!(list, "{entry}")?;
        }
        let mut command = self.command("psql");
        command.args(["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1"]);
        login.add_to(&mut command);
        let mut psql = self.start(command.stdin(Stdio::piped()).stdout(Stdio::null()))?;
        let mut input = psql.child.stdin.take().context("psql has no input")?;

        let write_sections = |sections: &[&str], input: &mut ChildStdin| {
            let mut command = self.command("pg_restore");
            command
                .args(["--file=-", "--no-owner", "--no-tablespaces"])
                .args(sections);
            let mut pg_restore =
                self.start(command.arg("--use-list").arg(list.path()).arg(dump))?;
            edits.copy(pg_restore.output()?, input)?;
            pg_restore.wait()
        };
        // A script that breaks off has no `COMMIT`, and so changes nothing.
        let mut write_script = || {
            writeln!(input, "BEGIN;")?;
            write_sections(&["--section=pre-data"], &mut input)?;
            writeln!(input, "{};", edits.before_data)?;
            write_sections(&["--section=data", "--section=post-data"], &mut input)?;
            anyhow::Ok(writeln!(input, "{}; COMMIT;", edits.at_end)?)
        };
        let written = write_script();
        drop(input);
        // If psql has failed, the other error only follows from that.
        psql.wait()?;
        written
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libpq_is_told_to_trust_what_toolgate_trusts() {
        for (given, passed) in [
            (
                "sslmode=verify-full",
                "sslmode=verify-full&sslrootcert=system",
            ),
            (
                "sslmode=verify-ca",
                "sslmode=verify-full&sslrootcert=system",
            ),
            (
                "ssl-mode=verify-ca&ssl-ca=roots",
                "sslmode=verify-ca&sslrootcert=roots",
            ),
        ] {
            let login = Login::of(&format!("postgres://u@h/db?{given}")).unwrap();
            let query = percent_decode_str(login.url.query().unwrap());
            assert_eq!(query.decode_utf8_lossy(), passed);
        }
    }

    #[test]
    fn a_password_is_taken_out_of_the_url() {
        for url in [
            "postgres://u:p%40ss@h/db?sslmode=require",
            "postgres://u@h/db?password=p%40ss&sslmode=require",
        ] {
            let login = Login::of(url).unwrap().to_database("a b");
            assert_eq!(
                login.url.as_str(),
                "postgres://u@h/db?sslmode=require&dbname=a%20b"
            );
            assert_eq!(login.password.as_deref(), Some("p@ss"));
        }
    }
}
