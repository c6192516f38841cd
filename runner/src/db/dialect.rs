//! All that differs between SQLite and PostgreSQL.

use std::path::Path;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use sqlx::AnyPool;
use sqlx::any::AnyPoolOptions;

#[derive(Clone, Copy)]
pub enum Dialect {
    Sqlite,
    Postgres,
}

impl Dialect {
    /// Both make a commit wait for the disk. Without `temp_store`, SQLite makes a file for each statement that changes
    /// more than 16 pages.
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

    pub fn own_migrations(self) -> &'static [super::Migration] {
        match self {
            Dialect::Sqlite => &[],
            Dialect::Postgres => &[(7, "changes", include_str!("../../migrations/0007_changes.postgres.sql"))],
        }
    }

    /// For transactions that let go of objects. On two hosts at once, they would miss each other's rows or deadlock.
    pub fn begin_collecting(self) -> &'static str {
        match self {
            Dialect::Sqlite => self.begin_writing(),
            Dialect::Postgres => "BEGIN; SELECT 1 FROM pg_advisory_xact_lock(7164)",
        }
    }

    /// In SQLite, a transaction that reads before it writes fails, rather than waits, if another wrote in between.
    pub fn begin_writing(self) -> &'static str {
        match self {
            Dialect::Sqlite => "BEGIN IMMEDIATE",
            Dialect::Postgres => "BEGIN",
        }
    }
}

pub fn sqlite_url(file: &Path) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');
    format!("sqlite://{}?mode=rwc", percent_encode(file.as_os_str().as_encoded_bytes(), ESCAPED))
}

/// The second pool is for writing, where that needs its own.
pub async fn connect(url: &str) -> sqlx::Result<(AnyPool, Option<AnyPool>, Dialect)> {
    sqlx::any::install_default_drivers();
    let dialect = if url.starts_with("sqlite:") { Dialect::Sqlite } else { Dialect::Postgres };
    // A pool would retry a refused connection until its timeout, and then hide the cause.
    let patience = Duration::from_secs(10);
    let first = tokio::time::timeout(patience, <sqlx::AnyConnection as sqlx::Connection>::connect(url)).await;
    let mut first = first.map_err(|_| sqlx::Error::PoolTimedOut)??;
    sqlx::raw_sql(dialect.session_settings()).execute(&mut first).await?;
    sqlx::Connection::close(first).await?;
    let options =
        AnyPoolOptions::new().max_connections(8).acquire_timeout(patience).after_connect(move |connection, _| {
            Box::pin(async move { sqlx::raw_sql(dialect.session_settings()).execute(connection).await.map(drop) })
        });
    let pool = options.clone().connect(url).await?;
    let writer = match dialect {
        // SQLite has waiting writers poll, so a busy queue would starve the rest. For one connection they wait in turn.
        Dialect::Sqlite => Some(options.max_connections(1).acquire_timeout(3 * patience).connect(url).await?),
        Dialect::Postgres => None,
    };
    Ok((pool, writer, dialect))
}
