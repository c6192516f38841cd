//! Queries on the records of sandboxes' snapshots. A version's base snapshot is recorded with the version instead.

use hearth_model::FunctionKey;
use hearth_store::Written;
use sqlx::any::AnyRow;
use sqlx::{query, query_scalar};

use super::{Db, Result, SandboxRecord, SnapshotRecord, Transaction, enum_name};

macro_rules! select_snapshots {
    ($rest:literal) => {
        concat!(
            "SELECT s.*, o.digest, o.logical_bytes, o.stored_bytes FROM snapshots s JOIN objects o ON o.id = s.id ",
            $rest
        )
    };
}

fn read_snapshot(row: &AnyRow) -> Result<SnapshotRecord> {
    let no_prefix = "";
    SnapshotRecord::read(row, no_prefix)
}

impl Db {
    /// Records a snapshot and updates its sandbox in one transaction. Fails whenever [`Self::update_sandbox`] would.
    pub async fn add_snapshot(
        &self,
        snapshot: &SnapshotRecord,
        written: &Written,
        sandbox: &SandboxRecord,
    ) -> Result<()> {
        let mut transaction = self.begin().await?;
        if self.is_shared {
            // Another host that removes the function locks the sandbox before its version, so this transaction must
            // use the same order to avoid a deadlock.
            let lock = query("SELECT 1 FROM sandboxes WHERE id = $1 FOR NO KEY UPDATE").bind(&sandbox.id);
            lock.execute(&mut *transaction).await?;
        }
        self.publish(&mut transaction, written).await?;

        let insert = query(
            "INSERT INTO snapshots (function_name, version, release_id, toolkit, settings, id, org, sandbox, kind, name,
                                    keeping, parent, created_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)",
        );
        let insert = snapshot.spec.bind(insert)?.bind(&snapshot.object.id).bind(&snapshot.org).bind(&snapshot.sandbox);
        let insert = insert.bind(enum_name(snapshot.kind)).bind(&snapshot.name).bind(enum_name(snapshot.retention));
        insert.bind(&snapshot.parent).bind(snapshot.created_at).execute(&mut *transaction).await?;

        self.update_sandbox_in(&mut transaction, sandbox).await?;
        transaction.commit().await
    }

    /// Returns one of an org's snapshots, unless it has been marked as deleted.
    pub async fn snapshot(&self, org: &str, id_or_name: &str) -> Result<Option<SnapshotRecord>> {
        let select =
            query(select_snapshots!("WHERE s.org = $1 AND (s.id = $2 OR s.name = $2) AND s.keeping <> 'deleted'"));
        select.bind(org).bind(id_or_name).fetch_optional(&self.pool).await?.as_ref().map(read_snapshot).transpose()
    }

    /// Returns a page of an org's snapshots, sorted by id, without those that are marked as deleted. An empty `sandbox`
    /// means the snapshots of all sandboxes, and an empty `after` gives the first page.
    pub async fn snapshots(&self, org: &str, sandbox: &str, after: &str, limit: i64) -> Result<Vec<SnapshotRecord>> {
        let select = query(select_snapshots!(
            "WHERE s.org = $1 AND ($2 = '' OR s.sandbox = $2) AND s.id > $3 AND s.keeping <> 'deleted' ORDER BY s.id LIMIT $4"
        ));
        select
            .bind(org)
            .bind(sandbox)
            .bind(after)
            .bind(limit)
            .fetch_all(&self.pool)
            .await?
            .iter()
            .map(read_snapshot)
            .collect()
    }

    /// Returns a page of the snapshots that hold memory, of all orgs, sorted by id. This includes those that are marked
    /// as deleted, since a sandbox may still wake from them. An empty `after` gives the first page.
    pub async fn full_snapshots(&self, after: &str, limit: i64) -> Result<Vec<SnapshotRecord>> {
        let select = query(select_snapshots!("WHERE s.kind = 'full' AND s.id > $1 ORDER BY s.id LIMIT $2"));
        select.bind(after).bind(limit).fetch_all(&self.pool).await?.iter().map(read_snapshot).collect()
    }

    pub async fn count_named_snapshots(&self, function: &FunctionKey) -> Result<i64> {
        let count =
            query_scalar("SELECT COUNT(*) FROM snapshots WHERE org = $1 AND function_name = $2 AND keeping = 'named'");
        count.bind(&function.org).bind(&function.name).fetch_one(&self.pool).await
    }

    /// Marks a snapshot as deleted. Its name is free at once, and its bytes are freed once no sandbox needs them.
    pub async fn delete_snapshot(&self, id: &str) -> Result<()> {
        let mut transaction = self.begin().await?;
        let forget = query("UPDATE sandboxes SET before_upgrade = NULL WHERE before_upgrade = $1");
        forget.bind(id).execute(&mut *transaction).await?;
        let mark = query("UPDATE snapshots SET keeping = 'deleted', name = NULL WHERE id = $1");
        mark.bind(id).execute(&mut *transaction).await?;
        transaction.commit().await
    }

    /// Keeps an automatic snapshot from being collected until it is released.
    pub async fn hold_snapshot(&self, id: &str) -> Result<()> {
        let update = query("UPDATE snapshots SET keeping = 'held' WHERE id = $1 AND keeping = 'automatic'");
        update.bind(id).execute(&self.writer).await.map(drop)
    }

    /// Returns whether the snapshot has the state from before some session's last upgrade.
    pub async fn is_from_before_upgrade(&self, snapshot: &str) -> Result<bool> {
        let select = query("SELECT 1 FROM sandboxes WHERE before_upgrade = $1").bind(snapshot);
        Ok(select.fetch_optional(&self.pool).await?.is_some())
    }

    /// Lets a held snapshot be collected. With no id, releases all that this node holds, which a node does at startup.
    pub async fn release_held_snapshots(&self, id: Option<&str>) -> Result<()> {
        let update = query(
            "UPDATE snapshots SET keeping = 'automatic' WHERE keeping = 'held'
             AND (id = $1 OR $1 = '' AND EXISTS (SELECT 1 FROM objects o WHERE o.id = snapshots.id AND owner = $2))",
        );
        update.bind(id.unwrap_or_default()).bind(&self.node).execute(&self.writer).await.map(drop)
    }

    /// Removes the automatic and deleted snapshots that no sandbox needs, and returns their ids.
    pub async fn collect_unused_snapshots(&self) -> Result<Vec<String>> {
        let mut transaction = self.begin_collecting().await?;
        let ids: Vec<String> = query_scalar(
            "DELETE FROM snapshots WHERE keeping IN ('automatic', 'deleted')
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE snapshot = snapshots.id)
             AND (keeping = 'deleted' OR NOT EXISTS (SELECT 1 FROM sandboxes WHERE before_upgrade = snapshots.id))
             RETURNING id",
        )
        .fetch_all(&mut *transaction)
        .await?;
        for id in &ids {
            Self::mark_dead(&mut transaction, id).await?;
        }
        transaction.commit().await.map(|()| ids)
    }

    pub(crate) async fn remove_snapshots_of(transaction: &mut Transaction, function: &FunctionKey) -> Result<()> {
        let delete =
            query_scalar::<_, String>("DELETE FROM snapshots WHERE org = $1 AND function_name = $2 RETURNING id");
        for id in delete.bind(&function.org).bind(&function.name).fetch_all(&mut **transaction).await? {
            Self::mark_dead(transaction, &id).await?;
        }
        Ok(())
    }
}
