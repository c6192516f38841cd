//! Copies all records: into an empty PostgreSQL database for `hearth migrate`, or into a file for `hearth backup`.

use anyhow::{Context, ensure};
use futures_util::TryStreamExt;
use hearth_store::ObjectRef;
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, Row, query, query_as, query_scalar};

use super::{Db, Result, Transaction};

/// All tables, in an order in which each comes after the tables that it refers to.
const TABLES: [&str; 28] = [
    "nodes",
    "orgs",
    "api_keys",
    "shared_secrets",
    "authorities",
    "data_keys",
    "clear_blobs",
    "audit",
    "grants",
    "secrets",
    "objects",
    "packs",
    "object_packs",
    "toolkits",
    "releases",
    "template_tags",
    "build_cache",
    "functions",
    "versions",
    "snapshots",
    "sandboxes",
    "deltas",
    "invocations",
    "messages",
    "schedules",
    "subscriptions",
    "callbacks",
    "history",
];
/// A `FROM` clause that walks the tree of releases from its roots, so that each parent is copied before its children.
const RELEASES_PARENTS_FIRST: &str = "(WITH RECURSIVE tree AS (SELECT *, 0 AS depth FROM releases WHERE parent IS NULL
    UNION ALL SELECT r.*, depth + 1 FROM releases r JOIN tree ON r.parent = tree.id) SELECT * FROM tree) r ORDER BY depth";

/// The value of one column in one row.
#[derive(Debug)]
enum Cell {
    Number(Option<i64>),
    Bytes(Option<Vec<u8>>),
    Text(Option<String>),
}

/// Reads a row whose columns have the given PostgreSQL types.
fn read_cells(row: &AnyRow, types: &[String]) -> Result<Vec<Cell>> {
    let mut cells = Vec::new();
    for (index, column_type) in types.iter().enumerate() {
        cells.push(match column_type.as_str() {
            "bigint" => Cell::Number(row.try_get(index)?),
            "bytea" => Cell::Bytes(row.try_get(index)?),
            _ => Cell::Text(row.try_get(index)?),
        });
    }
    Ok(cells)
}

/// A checksum of a table that does not depend on the order of its rows.
#[derive(Default, PartialEq)]
struct Checksum {
    rows: u64,
    sum: u128,
}

impl Checksum {
    fn add(&mut self, row: &[Cell]) {
        let mut hasher = blake3::Hasher::new();
        for cell in row {
            match cell {
                Cell::Bytes(Some(bytes)) => hasher.update(blake3::hash(bytes).as_bytes()),
                other => hasher.update(format!("{other:?}").as_bytes()),
            };
        }
        let mut digest = [0; 16];
        hasher.finalize_xof().fill(&mut digest);
        self.rows += 1;
        self.sum = self.sum.wrapping_add(u128::from_le_bytes(digest));
    }
}

impl Db {
    pub async fn node_ids(&self) -> Result<Vec<String>> {
        query_scalar("SELECT id FROM nodes").fetch_all(&self.pool).await
    }

    pub async fn live_objects(&self) -> Result<Vec<ObjectRef>> {
        let select = query_as("SELECT id, digest FROM objects WHERE state = 'live' ORDER BY id");
        Ok(select.fetch_all(&self.pool).await?.into_iter().map(|(id, digest)| ObjectRef { id, digest }).collect())
    }

    /// Writes all records, as of one instant, into a new file. This works only on SQLite.
    pub async fn write_to(&self, file: &str) -> Result<()> {
        query("VACUUM INTO $1").bind(file).execute(&self.pool).await.map(drop)
    }

    /// Fails if the database file is damaged. This works only on SQLite.
    pub async fn check_integrity(&self) -> anyhow::Result<()> {
        let result: String = query_scalar("PRAGMA integrity_check(1)").fetch_one(&self.pool).await?;
        ensure!(result == "ok", "the records are damaged: {result}");
        Ok(())
    }

    /// Copies all of `source` into this PostgreSQL database, and returns the number of rows. The copy is one
    /// transaction, which commits only if every row reads back the same.
    pub async fn copy_from(&self, source: &Db) -> anyhow::Result<u64> {
        let mut transaction = self.begin().await?;
        // A large copy would run past the timeouts that every connection has.
        query("SET LOCAL idle_in_transaction_session_timeout = 0").execute(&mut *transaction).await?;
        query("SET LOCAL statement_timeout = 0").execute(&mut *transaction).await?;
        // The migrations create the default org, which the source has too.
        query("DELETE FROM orgs").execute(&mut *transaction).await?;

        let mut rows = 0;
        for table in TABLES {
            rows += copy_table(source, &mut transaction, table).await?;
        }
        transaction.commit().await?;
        Ok(rows)
    }
}

/// Copies one table and verifies the copy. Returns the number of rows.
async fn copy_table(source: &Db, transaction: &mut Transaction, table: &str) -> anyhow::Result<u64> {
    let describe = query_as(
        "SELECT column_name::TEXT, data_type::TEXT FROM information_schema.columns
         WHERE table_schema = current_schema() AND table_name = $1",
    );
    let columns: Vec<(String, String)> = describe.bind(table).fetch_all(&mut **transaction).await?;
    let (names, types): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
    let placeholders: Vec<_> = (1..=names.len()).map(|number| format!("${number}")).collect();
    let placeholders = placeholders.join(", ");
    let names = names.join(", ");
    let select = |from: &str| query(AssertSqlSafe(format!("SELECT {names} FROM {from}")));

    let mut source_checksum = Checksum::default();
    let from = if table == "releases" { RELEASES_PARENTS_FIRST } else { table };
    let mut originals = select(from).fetch(&source.pool);
    while let Some(row) = originals.try_next().await? {
        let cells = read_cells(&row, &types)?;
        source_checksum.add(&cells);

        let mut insert = query(AssertSqlSafe(format!("INSERT INTO {table} ({names}) VALUES ({placeholders})")));
        for cell in cells {
            insert = match cell {
                Cell::Number(value) => insert.bind(value),
                Cell::Bytes(value) => insert.bind(value),
                Cell::Text(value) => insert.bind(value),
            };
        }
        insert.execute(&mut **transaction).await.with_context(|| format!("cannot copy a row of `{table}`"))?;
    }

    let mut copy_checksum = Checksum::default();
    let mut copies = select(table).fetch(&mut **transaction);
    while let Some(row) = copies.try_next().await? {
        copy_checksum.add(&read_cells(&row, &types)?);
    }
    ensure!(source_checksum == copy_checksum, "the table `{table}` does not read back as it was written");
    Ok(source_checksum.rows)
}

#[cfg(test)]
#[tokio::test]
async fn every_table_is_copied() {
    let folder = tempfile::TempDir::new().unwrap();
    let db = Db::connect(&super::sqlite_url(&folder.path().join("test.db")), "node-a").await.unwrap();
    let select = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name <> '_sqlx_migrations' ORDER BY name";
    let mut known = TABLES;
    known.sort();
    assert_eq!(query_scalar::<_, String>(select).fetch_all(&db.pool).await.unwrap(), known);
}
