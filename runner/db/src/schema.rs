//! Brings a database's schema up to date. The migrations are compiled into the program.

use anyhow::{Context, bail};
use sqlx::migrate::{MigrateError, MigrationType, Migrator};
use sqlx::{AnyPool, SqlSafeStr};

use crate::dialect::Dialect;

/// A migration's version, name and SQL. Never edit a released migration: its checksum is in users' databases.
type Migration = (i64, &'static str, &'static str);

const MIGRATIONS: &[Migration] = &[
    (1, "functions", include_str!("../migrations/0001_functions.sql")),
    (2, "sandboxes", include_str!("../migrations/0002_sandboxes.sql")),
    (3, "egress", include_str!("../migrations/0003_egress.sql")),
    (4, "builds", include_str!("../migrations/0004_builds.sql")),
    (5, "invocations", include_str!("../migrations/0005_invocations.sql")),
    (6, "hosts", include_str!("../migrations/0006_hosts.sql")),
    (8, "quotas", include_str!("../migrations/0008_quotas.sql")),
    (9, "deltas", include_str!("../migrations/0009_deltas.sql")),
    (10, "workflows", include_str!("../migrations/0010_workflows.sql")),
];

const POSTGRES_MIGRATIONS: &[Migration] = &[(7, "changes", include_str!("../migrations/0007_changes.postgres.sql"))];

/// Applies the migrations that the database lacks. Fails if a newer build has migrated the database.
pub(crate) async fn migrate(pool: &AnyPool, dialect: Dialect) -> anyhow::Result<()> {
    let mut sources = MIGRATIONS.to_vec();
    if matches!(dialect, Dialect::Postgres) {
        sources.extend(POSTGRES_MIGRATIONS);
    }
    sources.sort();

    let mut migrations = Vec::new();
    for (version, name, sql) in sources {
        let skips_transaction = false;
        let sql = sql.into_sql_str();
        migrations.push(sqlx::migrate::Migration::new(
            version,
            name.into(),
            MigrationType::Simple,
            sql,
            skips_transaction,
        ));
    }

    let mut connection = pool.acquire().await?;
    if matches!(dialect, Dialect::Postgres) {
        // Indexing a large table takes longer than any other statement may.
        connection.close_on_drop();
        sqlx::query("SET statement_timeout = 0").execute(&mut *connection).await?;
    }
    match Migrator::with_migrations(migrations).run(&mut *connection).await {
        Err(MigrateError::VersionMissing(version)) => {
            bail!("the database has schema {version}, which is newer than this build; use a newer Hearth")
        }
        outcome => outcome.context("cannot bring the database's schema up to date"),
    }
}
