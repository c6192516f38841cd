//! Brings a database's schema up to date. The migrations are compiled into the program.

use anyhow::{Context, bail};
use sqlx::migrate::{MigrateError, MigrationType, Migrator};
use sqlx::{PgPool, SqlSafeStr};

use crate::pool::Pool;

/// A migration's version, name and SQL. Never edit a released migration: its checksum is in users' databases.
type Migration = (i64, &'static str, &'static str);

/// The first schema whose data is encrypted. A host of an earlier release cannot read what is written under it.
const ENCRYPTION: i64 = 11;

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
    (ENCRYPTION, "encryption", include_str!("../migrations/0011_encryption.sql")),
    (12, "audit", include_str!("../migrations/0012_audit.sql")),
    (13, "grants", include_str!("../migrations/0013_grants.sql")),
    (14, "history", include_str!("../migrations/0014_history.sql")),
];

const POSTGRES_MIGRATIONS: &[Migration] = &[(7, "changes", include_str!("../migrations/0007_changes.postgres.sql"))];

/// Applies the migrations that the database lacks. Fails if a newer build has migrated the database.
pub(crate) async fn migrate(pool: &Pool, node: &str) -> anyhow::Result<()> {
    let outcome = match pool {
        Pool::Sqlite(pool) => migrator(MIGRATIONS.to_vec()).run(pool).await,
        Pool::Postgres(pool) => {
            refuse_hosts_without_encryption(pool, node).await?;
            // Indexing a large table takes longer than any other statement may.
            let mut connection = pool.acquire().await?;
            connection.close_on_drop();
            sqlx::query("SET statement_timeout = 0").execute(&mut *connection).await?;
            migrator([MIGRATIONS, POSTGRES_MIGRATIONS].concat()).run(&mut *connection).await
        }
    };
    match outcome {
        Err(MigrateError::VersionMissing(version)) => {
            bail!("the database has schema {version}, which is newer than this build; use a newer Hearth")
        }
        outcome => outcome.context("cannot bring the database's schema up to date"),
    }
}

fn migrator(mut sources: Vec<Migration>) -> Migrator {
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
    Migrator::with_migrations(migrations)
}

/// Fails if the cluster has a running host, other than `node`, of a release that has no encryption.
async fn refuse_hosts_without_encryption(pool: &PgPool, node: &str) -> anyhow::Result<()> {
    let has_leases = sqlx::query("SELECT 1 WHERE to_regproc('clock_millis') IS NOT NULL");
    if has_leases.fetch_optional(pool).await?.is_none() {
        return Ok(());
    }
    let select = sqlx::query_scalar::<_, String>(
        "SELECT id FROM nodes WHERE id <> $1 AND lease_until > clock_millis()
         AND (SELECT MAX(version) FROM _sqlx_migrations) < $2",
    );
    match select.bind(node).bind(ENCRYPTION).fetch_optional(pool).await? {
        Some(other) => bail!(
            "the host {other} runs an earlier release, which could not read what this one encrypts; stop all hosts, \
             and then start them with this release"
        ),
        None => Ok(()),
    }
}
