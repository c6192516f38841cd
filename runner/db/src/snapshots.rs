//! Snapshots of sandboxes. A version's base snapshot is not among them.

use hearth_model::FunctionKey;
use hearth_store::{ObjectRef, Written};
use serde::{Deserialize, Serialize};
use sqlx::any::AnyRow;
use sqlx::{Row, query, query_scalar};

use super::sandboxes::{from_word, word};
use super::{Db, Result, SandboxRecord, SandboxSpec, Transaction};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Memory, running programs and files
    #[default]
    Full,
    /// Files only
    Disk,
}

/// The schema says what each means.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Keeping {
    Named,
    Held,
    Automatic,
    Deleted,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SnapshotRecord {
    pub object: ObjectRef,
    pub org: String,
    /// The one that it was taken of.
    pub sandbox: String,
    pub kind: Kind,
    pub name: Option<String>,
    pub keeping: Keeping,
    pub parent: Option<String>,
    pub lineage: SandboxSpec,
    pub logical_bytes: i64,
    pub stored_bytes: i64,
    pub created_at: i64,
}

macro_rules! select_snapshots {
    ($rest:literal) => {
        concat!(
            "SELECT s.*, o.digest, o.logical_bytes, o.stored_bytes FROM snapshots s JOIN objects o ON o.id = s.id ",
            $rest
        )
    };
}

fn read(row: &AnyRow) -> Result<SnapshotRecord> {
    read_prefixed(row, "")
}

/// From columns whose names all begin with `prefix`.
pub(crate) fn read_prefixed(row: &AnyRow, prefix: &str) -> Result<SnapshotRecord> {
    let at = |column: &str| format!("{prefix}{column}");
    Ok(SnapshotRecord {
        object: ObjectRef { id: row.try_get(&*at("id"))?, digest: row.try_get(&*at("digest"))? },
        org: row.try_get("org")?,
        sandbox: row.try_get(&*at("sandbox"))?,
        kind: from_word(row, &at("kind"))?,
        name: row.try_get(&*at("name"))?,
        keeping: from_word(row, &at("keeping"))?,
        parent: row.try_get(&*at("parent"))?,
        lineage: SandboxSpec::read(row, prefix)?,
        logical_bytes: row.try_get(&*at("logical_bytes"))?,
        stored_bytes: row.try_get(&*at("stored_bytes"))?,
        created_at: row.try_get(&*at("created_at"))?,
    })
}

impl Db {
    /// Also updates its sandbox, and fails as that does.
    pub async fn add_snapshot(
        &self,
        snapshot: &SnapshotRecord,
        written: &Written,
        sandbox: &SandboxRecord,
    ) -> Result<()> {
        let mut transaction = self.begin().await?;
        if self.is_shared {
            // Another host that removes the function locks the sandbox before its version, so this must too.
            let lock = query("SELECT 1 FROM sandboxes WHERE id = $1 FOR NO KEY UPDATE").bind(&sandbox.id);
            lock.execute(&mut *transaction).await?;
        }
        self.publish(&mut transaction, written).await?;
        let insert = query(
            "INSERT INTO snapshots (function_name, version, release_id, toolkit, settings, id, org, sandbox, kind, name,
                                    keeping, parent, created_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)",
        );
        let insert =
            snapshot.lineage.bind(insert)?.bind(&snapshot.object.id).bind(&snapshot.org).bind(&snapshot.sandbox);
        let insert = insert.bind(word(snapshot.kind)).bind(&snapshot.name).bind(word(snapshot.keeping));
        insert.bind(&snapshot.parent).bind(snapshot.created_at).execute(&mut *transaction).await?;
        self.rewrite_sandbox(&mut transaction, sandbox).await?;
        transaction.commit().await
    }

    pub async fn snapshot(&self, org: &str, id_or_name: &str) -> Result<Option<SnapshotRecord>> {
        let select =
            query(select_snapshots!("WHERE s.org = $1 AND (s.id = $2 OR s.name = $2) AND s.keeping <> 'deleted'"));
        select.bind(org).bind(id_or_name).fetch_optional(&self.pool).await?.as_ref().map(read).transpose()
    }

    /// In the order of their ids. An empty `sandbox` means any.
    pub async fn snapshots(&self, org: &str, sandbox: &str, after: &str, limit: i64) -> Result<Vec<SnapshotRecord>> {
        let select = query(select_snapshots!(
            "WHERE s.org = $1 AND ($2 = '' OR s.sandbox = $2) AND s.id > $3 AND s.keeping <> 'deleted' ORDER BY s.id LIMIT $4"
        ));
        select.bind(org).bind(sandbox).bind(after).bind(limit).fetch_all(&self.pool).await?.iter().map(read).collect()
    }

    /// Those of every org that hold memory, in the order of their ids.
    pub async fn full_snapshots(&self, after: &str, limit: i64) -> Result<Vec<SnapshotRecord>> {
        let select = query(select_snapshots!("WHERE s.kind = 'full' AND s.id > $1 ORDER BY s.id LIMIT $2"));
        select.bind(after).bind(limit).fetch_all(&self.pool).await?.iter().map(read).collect()
    }

    pub async fn count_named_snapshots(&self, function: &FunctionKey) -> Result<i64> {
        let count =
            query_scalar("SELECT COUNT(*) FROM snapshots WHERE org = $1 AND function_name = $2 AND keeping = 'named'");
        count.bind(&function.org).bind(&function.name).fetch_one(&self.pool).await
    }

    /// Its name is free at once, and its bytes once no sandbox needs them.
    pub async fn delete_snapshot(&self, id: &str) -> Result<()> {
        query("UPDATE snapshots SET keeping = 'deleted', name = NULL WHERE id = $1")
            .bind(id)
            .execute(&self.writer)
            .await
            .map(drop)
    }

    /// With no id, all that this node took: for its start.
    pub async fn release_held_snapshots(&self, id: Option<&str>) -> Result<()> {
        let update = query(
            "UPDATE snapshots SET keeping = 'automatic' WHERE keeping = 'held'
             AND (id = $1 OR $1 = '' AND EXISTS (SELECT 1 FROM objects o WHERE o.id = snapshots.id AND owner = $2))",
        );
        update.bind(id.unwrap_or_default()).bind(&self.node).execute(&self.writer).await.map(drop)
    }

    /// Returns their ids.
    pub async fn condemn_unused_snapshots(&self) -> Result<Vec<String>> {
        let mut transaction = self.begin_collecting().await?;
        let ids: Vec<String> = query_scalar(
            "DELETE FROM snapshots WHERE keeping IN ('automatic', 'deleted')
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE snapshot = snapshots.id) RETURNING id",
        )
        .fetch_all(&mut *transaction)
        .await?;
        for id in &ids {
            Self::condemn(&mut transaction, id).await?;
        }
        transaction.commit().await.map(|()| ids)
    }

    pub(crate) async fn remove_snapshots_of(transaction: &mut Transaction, function: &FunctionKey) -> Result<()> {
        let delete =
            query_scalar::<_, String>("DELETE FROM snapshots WHERE org = $1 AND function_name = $2 RETURNING id");
        for id in delete.bind(&function.org).bind(&function.name).fetch_all(&mut **transaction).await? {
            Self::condemn(transaction, &id).await?;
        }
        Ok(())
    }
}
