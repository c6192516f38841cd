//! Connects to a database, and holds the options and the SQL that differ between SQLite and PostgreSQL.

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use reqwest::Url;
use sqlx::pool::PoolOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Connection, Database, Executor, Postgres, Sqlite};

use super::pool::Pool;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: u32 = 8;
/// How long a statement waits for SQLite's only writing connection.
const SQLITE_WRITER_TIMEOUT: Duration = Duration::from_secs(30);

/// Which database is in use.
#[derive(Clone, Copy)]
pub enum Dialect {
    Sqlite,
    Postgres,
}

impl Dialect {
    /// Returns the statements that set up a new connection. On both databases they make a commit wait for the disk.
    /// Without `temp_store`, SQLite would create a file for each statement that changes more than 16 pages.
    fn session_settings(self) -> &'static str {
        match self {
            Dialect::Sqlite => {
                "PRAGMA busy_timeout = 30000; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; \
                 PRAGMA cache_size = -8192; PRAGMA wal_autocheckpoint = 10000; PRAGMA temp_store = MEMORY"
            }
            Dialect::Postgres => {
                // A host that vanishes in a transaction must not keep its locks.
                "SET synchronous_commit = on; SET statement_timeout = '30s'; SET client_min_messages = warning; \
                 SET idle_in_transaction_session_timeout = '10s'"
            }
        }
    }

    /// Returns the statement that begins a transaction which collects unused objects. It takes a global lock, because
    /// two hosts that collected at once would miss each other's rows or deadlock.
    pub fn begin_collecting(self) -> &'static str {
        match self {
            Dialect::Sqlite => self.begin_writing(),
            Dialect::Postgres => "BEGIN; SELECT 1 FROM pg_advisory_xact_lock(7164)",
        }
    }

    /// Returns the statement that begins a transaction which writes. SQLite must take the write lock up front:
    /// otherwise a transaction that reads and then writes fails, rather than waits, if another wrote in between.
    pub fn begin_writing(self) -> &'static str {
        match self {
            Dialect::Sqlite => "BEGIN IMMEDIATE",
            Dialect::Postgres => "BEGIN",
        }
    }

    /// Returns the clause with which a `SELECT` locks its rows, and passes over those that another host has locked.
    pub fn skip_locked_rows(self) -> &'static str {
        match self {
            Dialect::Sqlite => "",
            Dialect::Postgres => "FOR UPDATE SKIP LOCKED",
        }
    }
}

/// Returns the URL that opens `file` with SQLite. Connecting to it creates the file if that is missing.
pub fn sqlite_url(file: &Path) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');
    format!("sqlite://{}?mode=rwc", percent_encode(file.as_os_str().as_encoded_bytes(), ESCAPED))
}

/// Returns the options for every connection to the PostgreSQL server at `url`.
pub fn postgres_options(url: &str) -> sqlx::Result<PgConnectOptions> {
    let options: PgConnectOptions = apply_tls_default(url, |name| std::env::var(name).ok()).parse()?;
    // PgBouncer refuses `extra_float_digits`, which only affects floats that are sent as text.
    Ok(options.extra_float_digits(None))
}

/// Adds `sslmode=verify-full` to the URL of a PostgreSQL server on another machine, unless a mode has been chosen.
/// sqlx's own default checks no certificate, and accepts plain text. `variable` reads PostgreSQL's environment
/// variables, which supply what the URL leaves out.
fn apply_tls_default(text: &str, variable: impl Fn(&str) -> Option<String>) -> String {
    // sqlx says what is wrong with a URL that does not parse.
    let Ok(mut url) = Url::parse(text) else { return text.into() };
    let parameter = |name: &str| url.query_pairs().filter(|(key, _)| key == name).last().map(|(_, it)| it.into_owned());

    let has_mode = parameter("sslmode").or(parameter("ssl-mode")).is_some()
        || variable("PGSSLMODE").is_some_and(|mode| mode.parse::<PgSslMode>().is_ok());

    let in_authority = url.host_str().map(|host| percent_decode_str(host).decode_utf8_lossy().into_owned());
    let host = parameter("host").or(in_authority).or(variable("PGHOST"));
    let address = parameter("hostaddr").or(variable("PGHOSTADDR"));
    if has_mode || [host, address].iter().flatten().all(|host| is_this_machine(host)) {
        return text.into();
    }
    url.query_pairs_mut().append_pair("sslmode", "verify-full");
    url.into()
}

/// Returns whether `host` is a loopback address or a Unix socket, whose folder begins with a slash.
fn is_this_machine(host: &str) -> bool {
    let is_loopback = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback());
    is_loopback || host.starts_with('/') || host.eq_ignore_ascii_case("localhost")
}

/// Adds advice to the error of a connection to PostgreSQL. The host is not named, because a badly escaped URL can put
/// part of its password there.
fn explain_postgres_error(error: sqlx::Error) -> sqlx::Error {
    const TLS_ADVICE: &str = "PostgreSQL on another machine must have a certificate for the name in the URL. If its \
        authority is not a public one, add `sslrootcert=FILE` to the URL; on a network that you trust, \
        `sslmode=disable` turns TLS off";
    /// PostgreSQL's codes for an unknown user, a wrong password and an unknown database.
    const REFUSED_LOGIN_CODES: [&str; 3] = ["28000", "28P01", "3D000"];

    let (cause, advice) = match &error {
        sqlx::Error::Tls(cause) => (cause.to_string(), TLS_ADVICE),
        // rustls reports a refused certificate as invalid data.
        sqlx::Error::Io(cause) if cause.kind() == io::ErrorKind::InvalidData => (cause.to_string(), TLS_ADVICE),
        sqlx::Error::Io(cause) => (cause.to_string(), "Check that it runs, and the host and the port in the URL"),
        sqlx::Error::Database(cause) if cause.code().is_some_and(|code| REFUSED_LOGIN_CODES.contains(&&*code)) => {
            (cause.message().into(), "Check the user, the password and the database's name in the URL")
        }
        _ => return error,
    };
    sqlx::Error::InvalidArgument(format!("no connection to PostgreSQL: {cause}. {advice}"))
}

/// The connections to one database.
pub struct Pools {
    pub pool: Pool,
    /// A separate pool for writing, which only SQLite needs.
    pub writer: Option<Pool>,
    pub dialect: Dialect,
}

/// Opens the pools for a `sqlite:` URL or a PostgreSQL URL. The schema is left as it is.
pub async fn connect(url: &str) -> sqlx::Result<Pools> {
    if url.starts_with("sqlite:") { connect_to_sqlite(url).await } else { connect_to_postgres(url).await }
}

async fn connect_to_sqlite(url: &str) -> sqlx::Result<Pools> {
    let options: SqliteConnectOptions = url.parse()?;
    check_connection::<Sqlite>(&options, Dialect::Sqlite).await?;

    let pool = pool_options(Dialect::Sqlite).connect_with(options.clone()).await?;
    // SQLite makes waiting writers poll, so a busy queue would starve the others. With one connection, writers are
    // served in order.
    let writer_options = pool_options(Dialect::Sqlite).max_connections(1).acquire_timeout(SQLITE_WRITER_TIMEOUT);
    let writer = writer_options.connect_with(options).await?;
    Ok(Pools { pool: Pool::Sqlite(pool), writer: Some(Pool::Sqlite(writer)), dialect: Dialect::Sqlite })
}

async fn connect_to_postgres(url: &str) -> sqlx::Result<Pools> {
    let options = postgres_options(url)?;
    check_connection::<Postgres>(&options, Dialect::Postgres).await.map_err(explain_postgres_error)?;

    let pool = pool_options(Dialect::Postgres).connect_with(options).await?;
    Ok(Pools { pool: Pool::Postgres(pool), writer: None, dialect: Dialect::Postgres })
}

fn pool_options<D: Database>(dialect: Dialect) -> PoolOptions<D>
where
    for<'c> &'c mut D::Connection: Executor<'c>,
{
    let options = PoolOptions::<D>::new().max_connections(MAX_CONNECTIONS).acquire_timeout(CONNECT_TIMEOUT);
    options.after_connect(move |connection, _| {
        Box::pin(async move { connection.execute(dialect.session_settings()).await.map(drop) })
    })
}

/// Connects once without a pool. A pool would retry a refused connection until its timeout, and then hide the cause.
async fn check_connection<D: Database>(
    options: &<D::Connection as Connection>::Options,
    dialect: Dialect,
) -> sqlx::Result<()>
where
    for<'c> &'c mut D::Connection: Executor<'c>,
{
    let attempt = tokio::time::timeout(CONNECT_TIMEOUT, options.connect()).await;
    let mut connection = attempt.map_err(|_| io::Error::from(io::ErrorKind::TimedOut))??;
    connection.execute(dialect.session_settings()).await?;
    connection.close().await
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_changed(url: &str) -> bool {
        apply_tls_default(url, |_| None) != url
    }

    #[test]
    fn a_server_on_another_machine_is_verified() {
        for url in [
            "postgres://hearth:p%40ss@db.internal/hearth",
            "postgresql://10.0.0.7:5433/hearth?sslrootcert=/etc/ca.pem",
            "postgres://[2001:db8::1]/hearth",
            "postgres://localhost.example.com/hearth",
            "postgres://localhost/hearth?host=db.internal",
            "postgres://localhost/hearth?hostaddr=10.0.0.7",
        ] {
            let options: PgConnectOptions = apply_tls_default(url, |_| None).parse().unwrap();
            assert!(matches!(options.get_ssl_mode(), PgSslMode::VerifyFull), "{url}");
        }
    }

    #[test]
    fn a_server_that_only_pghost_names_is_verified() {
        let variable = |name: &str| (name == "PGHOST").then(|| "db.internal".into());
        assert_eq!(apply_tls_default("postgres:///hearth", variable), "postgres:///hearth?sslmode=verify-full");
    }

    #[test]
    fn a_database_on_this_machine_needs_no_certificate() {
        for url in [
            "postgres://hearth@localhost/hearth",
            "postgres://127.0.0.1:5433/hearth",
            "postgres://[::1]/hearth",
            "postgres:///hearth",
            "postgres:///hearth?host=/run/postgresql",
            "postgres://%2Frun%2Fpostgresql/hearth",
        ] {
            assert!(!is_changed(url), "{url}");
        }
    }

    #[test]
    fn a_chosen_mode_is_kept() {
        assert!(!is_changed("postgres://db.internal/hearth?sslmode=disable"));
        assert!(!is_changed("postgres://db.internal/hearth?ssl-mode=require"));
        let url = "postgres://db.internal/hearth";
        assert_eq!(apply_tls_default(url, |name| (name == "PGSSLMODE").then(|| "require".into())), url);
    }

    #[tokio::test]
    async fn postgres_only_a_server_without_tls_is_refused_with_advice() {
        // The name stands for another machine, and `hostaddr` keeps the connection on this one.
        let url = hearth_harness::fresh_postgres_database().replace("@127.0.0.1", "@db.test") + "?hostaddr=127.0.0.1";
        let error = connect(&url).await.err().unwrap().to_string();
        assert!(error.contains("does not support TLS") && error.contains("`sslmode=disable`"), "{error}");
        connect(&format!("{url}&sslmode=disable")).await.unwrap();
    }

    #[tokio::test]
    async fn a_refused_connection_says_what_to_check() {
        let error = connect("postgres://hearth:secret@127.0.0.1:1/hearth").await.err().unwrap().to_string();
        assert!(error.contains("Connection refused") && error.contains("the host and the port"), "{error}");
    }

    #[tokio::test]
    async fn postgres_only_a_refused_login_says_what_to_check() {
        let url = hearth_harness::fresh_postgres_database() + "?user=nobody";
        let error = connect(&url).await.err().unwrap().to_string();
        assert!(error.contains("\"nobody\"") && error.contains("Check the user, the password"), "{error}");
    }
}
