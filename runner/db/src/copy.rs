//! Copies all records into an empty PostgreSQL database, or a file.

use anyhow::{Context, ensure};
use futures_util::TryStreamExt;
use hearth_store::ObjectRef;
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, Row, query, query_as, query_scalar};

use super::{Db, Result};

/// Each comes after those that it refers to.
const TABLES: [&str; 20] = [
    "nodes",
    "orgs",
    "api_keys",
    "shared_secrets",
    "authorities",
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
    "invocations",
    "messages",
    "schedules",
];
/// Parents first.
const RELEASES: &str = "(WITH RECURSIVE tree AS (SELECT *, 0 AS depth FROM releases WHERE parent IS NULL
    UNION ALL SELECT r.*, depth + 1 FROM releases r JOIN tree ON r.parent = tree.id) SELECT * FROM tree) r ORDER BY depth";

#[derive(Debug)]
enum Cell {
    Number(Option<i64>),
    Bytes(Option<Vec<u8>>),
    Text(Option<String>),
}

fn cells(row: &AnyRow, types: &[String]) -> Result<Vec<Cell>> {
    let cell = |(at, kind): (usize, &String)| match &**kind {
        "bigint" => row.try_get(at).map(Cell::Number),
        "bytea" => row.try_get(at).map(Cell::Bytes),
        _ => row.try_get(at).map(Cell::Text),
    };
    types.iter().enumerate().map(cell).collect()
}

/// Of rows in any order.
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
        (self.rows, self.sum) = (self.rows + 1, self.sum.wrapping_add(u128::from_le_bytes(digest)));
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

    /// For SQLite: writes all records, as of one instant, into a new file.
    pub async fn write_to(&self, file: &str) -> Result<()> {
        query("VACUUM INTO $1").bind(file).execute(&self.pool).await.map(drop)
    }

    /// For SQLite.
    pub async fn check_integrity(&self) -> anyhow::Result<()> {
        let verdict: String = query_scalar("PRAGMA integrity_check(1)").fetch_one(&self.pool).await?;
        ensure!(verdict == "ok", "the records are damaged: {verdict}");
        Ok(())
    }

    /// In one transaction, which commits only if every row reads back the same. Returns how many there are.
    pub async fn copy_from(&self, source: &Db) -> anyhow::Result<u64> {
        let mut transaction = self.begin().await?;
        let mut rows = 0;
        for statement in
            ["SET LOCAL idle_in_transaction_session_timeout = 0", "SET LOCAL statement_timeout = 0", "DELETE FROM orgs"]
        {
            query(statement).execute(&mut *transaction).await?;
        }
        for table in TABLES {
            let describe = query_as::<_, (String, String)>(
                "SELECT column_name::TEXT, data_type::TEXT FROM information_schema.columns
                 WHERE table_schema = current_schema() AND table_name = $1",
            );
            let (names, types): (Vec<_>, Vec<_>) =
                describe.bind(table).fetch_all(&mut *transaction).await?.into_iter().unzip();
            let places: Vec<_> = (1..=names.len()).map(|number| format!("${number}")).collect();
            let names = names.join(", ");
            let places = places.join(", ");
            let select = |from: &str| query(AssertSqlSafe(format!("SELECT {names} FROM {from}")));
            let mut read = Checksum::default();
            let mut written = Checksum::default();

            let mut originals = select(if table == "releases" { RELEASES } else { table }).fetch(&source.pool);
            while let Some(row) = originals.try_next().await? {
                let row = cells(&row, &types)?;
                read.add(&row);
                let insert = query(AssertSqlSafe(format!("INSERT INTO {table} ({names}) VALUES ({places})")));
                let insert = row.into_iter().fold(insert, |insert, cell| match cell {
                    Cell::Number(value) => insert.bind(value),
                    Cell::Bytes(value) => insert.bind(value),
                    Cell::Text(value) => insert.bind(value),
                });
                insert.execute(&mut *transaction).await.with_context(|| format!("cannot copy a row of `{table}`"))?;
            }
            let mut copies = select(table).fetch(&mut *transaction);
            while let Some(row) = copies.try_next().await? {
                written.add(&cells(&row, &types)?);
            }
            ensure!(read == written, "the table `{table}` does not read back as it was written");
            rows += read.rows;
        }
        transaction.commit().await?;
        Ok(rows)
    }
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
