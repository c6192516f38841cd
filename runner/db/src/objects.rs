//! Tracks the objects in the store, and the packs that hold their bytes.
//!
//! An object is `pending` while it is written, `live` once a record refers to it, and `dead` when it is no longer
//! needed. Objects can share packs, and a pack is dead once no object uses it.

use std::collections::HashSet;

use hearth_model::clock::now;
use hearth_store::Written;
use sqlx::{query, query_as, query_scalar};

use super::{Db, Result, Transaction};

impl Db {
    /// Records a pending object. Call this before writing its first byte, so that no crash leaves bytes without a
    /// record.
    ///
    /// The new object pins the packs of each of `parents` that is live and belongs to the same org, so that it can reuse
    /// them. For each such parent, the result lists those of its packs that a third live object uses too. For any other
    /// parent, it has `None`.
    pub async fn reserve_object(&self, org: &str, id: &str, parents: &[&str]) -> Result<Vec<Option<Vec<String>>>> {
        let mut transaction = self.begin().await?;
        let insert =
            query("INSERT INTO objects (id, org, owner, state, created_at) VALUES ($1, $2, $3, 'pending', $4)");
        insert.bind(id).bind(org).bind(&self.node).bind(now()).execute(&mut *transaction).await?;

        let mut shared_packs = Vec::new();
        for parent in parents {
            shared_packs.push(Self::pin_packs(&mut transaction, org, id, parent).await?);
        }
        transaction.commit().await.map(|()| shared_packs)
    }

    /// Does the work of [`Self::reserve_object`] for one parent.
    async fn pin_packs(
        transaction: &mut Transaction,
        org: &str,
        id: &str,
        parent: &str,
    ) -> Result<Option<Vec<String>>> {
        // This locks the parent's row, so that the parent cannot die and lose its packs before the commit.
        let lock =
            query("UPDATE objects SET state = 'live' WHERE id = $1 AND org = $2 AND state = 'live' RETURNING id");
        if lock.bind(parent).bind(org).fetch_optional(&mut **transaction).await?.is_none() {
            return Ok(None);
        }
        let select = query_scalar(
            "SELECT pack FROM object_packs own WHERE object = $1 AND EXISTS
                 (SELECT 1 FROM object_packs other JOIN objects o ON o.id = other.object
                  WHERE other.pack = own.pack AND other.object <> $1 AND o.state = 'live')",
        );
        let shared = select.bind(parent).fetch_all(&mut **transaction).await?;
        let pin = query(
            "INSERT INTO object_packs (object, pack) SELECT $1, pack FROM object_packs WHERE object = $2
             ON CONFLICT DO NOTHING",
        );
        pin.bind(id).bind(parent).execute(&mut **transaction).await?;
        Ok(Some(shared))
    }

    /// Makes a pending object live, and records the packs that it uses. Fails unless the object is still pending and
    /// belongs to this node.
    pub(crate) async fn publish(&self, transaction: &mut Transaction, written: &Written) -> Result<()> {
        query(
            "UPDATE objects SET state = 'live', digest = $1, logical_bytes = $2, stored_bytes = $3
             WHERE id = $4 AND owner = $5 AND state = 'pending' RETURNING id",
        )
        .bind(&written.object.digest)
        .bind(written.logical_bytes as i64)
        .bind(written.stored_bytes as i64)
        .bind(&written.object.id)
        .bind(&self.node)
        .fetch_one(&mut **transaction)
        .await?;

        let id = &written.object.id;
        let pinned = query_scalar::<_, String>("SELECT pack FROM object_packs WHERE object = $1").bind(id);
        let pinned: HashSet<String> = pinned.fetch_all(&mut **transaction).await?.into_iter().collect();
        let used: HashSet<String> = written.packs.iter().cloned().collect();

        // The bytes that were stored are attributed evenly to the new packs.
        let bytes_per_pack = written.stored_bytes / used.difference(&pinned).count().max(1) as u64;
        for pack in used.difference(&pinned) {
            let insert = query("INSERT INTO packs (key, org, bytes) SELECT $1, org, $2 FROM objects WHERE id = $3");
            insert.bind(pack).bind(bytes_per_pack as i64).bind(id).execute(&mut **transaction).await?;
            query("INSERT INTO object_packs (object, pack) VALUES ($1, $2)")
                .bind(id)
                .bind(pack)
                .execute(&mut **transaction)
                .await?;
        }

        // Unpin the parent's packs that the object did not reuse.
        for pack in pinned.difference(&used) {
            query("DELETE FROM object_packs WHERE object = $1 AND pack = $2")
                .bind(id)
                .bind(pack)
                .execute(&mut **transaction)
                .await?;
        }
        Ok(())
    }

    /// Marks an object as no longer needed, so that the garbage collector deletes it from the store.
    pub(crate) async fn mark_dead(transaction: &mut Transaction, id: &str) -> Result<()> {
        query("UPDATE objects SET state = 'dead' WHERE id = $1").bind(id).execute(&mut **transaction).await.map(drop)
    }

    /// Marks a pending object as dead. A live object is left alone, so this is safe after a commit of unknown outcome.
    pub async fn abandon_object(&self, id: &str) -> Result<()> {
        let update = query("UPDATE objects SET state = 'dead' WHERE id = $1 AND state = 'pending'");
        update.bind(id).execute(&self.writer).await.map(drop)
    }

    /// Marks all of this node's pending objects as dead. Call this at startup, when nothing is writing them any more.
    pub async fn abandon_own_pending_objects(&self) -> Result<()> {
        let update = query("UPDATE objects SET state = 'dead' WHERE owner = $1 AND state = 'pending'");
        update.bind(&self.node).execute(&self.writer).await.map(drop)
    }

    /// Returns the id of each dead object, and whether the object was ever live.
    pub async fn dead_objects(&self) -> Result<Vec<(String, bool)>> {
        let select =
            query_as::<_, (String, Option<String>)>("SELECT id, digest FROM objects WHERE state = 'dead' ORDER BY id");
        Ok(select.fetch_all(&self.pool).await?.into_iter().map(|(id, digest)| (id, digest.is_some())).collect())
    }

    /// Removes the record of a dead object. The packs that only this object used become dead.
    pub async fn remove_object(&self, id: &str) -> Result<()> {
        let mut transaction = self.begin().await?;
        query("DELETE FROM object_packs WHERE object = $1").bind(id).execute(&mut *transaction).await?;
        query("DELETE FROM objects WHERE id = $1").bind(id).execute(&mut *transaction).await?;
        transaction.commit().await
    }

    pub async fn org_of_object(&self, id: &str) -> Result<Option<String>> {
        query_scalar("SELECT org FROM objects WHERE id = $1").bind(id).fetch_optional(&self.pool).await
    }

    /// Returns the total size of an org's packs.
    pub async fn stored_bytes(&self, org: &str) -> Result<i64> {
        let sum = query_scalar("SELECT CAST(COALESCE(SUM(bytes), 0) AS BIGINT) FROM packs WHERE org = $1");
        sum.bind(org).fetch_one(&self.pool).await
    }

    /// Returns the keys of the packs that no object uses.
    pub async fn dead_packs(&self) -> Result<Vec<String>> {
        let select = query_scalar(
            "SELECT key FROM packs WHERE NOT EXISTS (SELECT 1 FROM object_packs WHERE pack = key) ORDER BY key",
        );
        select.fetch_all(&self.pool).await
    }

    /// Removes the record of a pack that has been deleted from the store.
    pub async fn remove_pack(&self, key: &str) -> Result<()> {
        query("DELETE FROM packs WHERE key = $1").bind(key).execute(&self.writer).await.map(drop)
    }
}
