//! Which objects of the store exist: pending, then live, then dead.

use std::collections::HashSet;

use hearth_model::clock::now;
use hearth_store::Written;
use sqlx::{query, query_as, query_scalar};

use super::{Db, Result, Transaction};

impl Db {
    /// Comes before the object's first byte, so that no crash leaves bytes without a record. It also pins the packs of
    /// `parent`, if that is live and the same org's. Returns those of them that a third object uses too.
    pub async fn reserve_object(&self, org: &str, id: &str, parent: Option<&str>) -> Result<Option<Vec<String>>> {
        let mut transaction = self.begin().await?;
        let insert =
            query("INSERT INTO objects (id, org, owner, state, created_at) VALUES ($1, $2, $3, 'pending', $4)");
        insert.bind(id).bind(org).bind(&self.node).bind(now()).execute(&mut *transaction).await?;
        // Its row is locked, so that it cannot die and lose its packs before this commits.
        let lock =
            query("UPDATE objects SET state = 'live' WHERE id = $1 AND org = $2 AND state = 'live' RETURNING id");
        let mut shared = None;
        if let Some(parent) = parent
            && lock.bind(parent).bind(org).fetch_optional(&mut *transaction).await?.is_some()
        {
            let select = query_scalar(
                "SELECT pack FROM object_packs own WHERE object = $1 AND EXISTS
                     (SELECT 1 FROM object_packs other JOIN objects o ON o.id = other.object
                      WHERE other.pack = own.pack AND other.object <> $1 AND o.state = 'live')",
            );
            shared = Some(select.bind(parent).fetch_all(&mut *transaction).await?);
            let pin =
                query("INSERT INTO object_packs (object, pack) SELECT $1, pack FROM object_packs WHERE object = $2");
            pin.bind(id).bind(parent).execute(&mut *transaction).await?;
        }
        transaction.commit().await.map(|()| shared)
    }

    /// Fails unless the object is still pending, and this node's.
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
        let share = written.stored_bytes / used.difference(&pinned).count().max(1) as u64;
        for pack in used.difference(&pinned) {
            let insert = query("INSERT INTO packs (key, org, bytes) SELECT $1, org, $2 FROM objects WHERE id = $3");
            insert.bind(pack).bind(share as i64).bind(id).execute(&mut **transaction).await?;
            query("INSERT INTO object_packs (object, pack) VALUES ($1, $2)")
                .bind(id)
                .bind(pack)
                .execute(&mut **transaction)
                .await?;
        }
        for pack in pinned.difference(&used) {
            query("DELETE FROM object_packs WHERE object = $1 AND pack = $2")
                .bind(id)
                .bind(pack)
                .execute(&mut **transaction)
                .await?;
        }
        Ok(())
    }

    pub(crate) async fn condemn(transaction: &mut Transaction, id: &str) -> Result<()> {
        query("UPDATE objects SET state = 'dead' WHERE id = $1").bind(id).execute(&mut **transaction).await.map(drop)
    }

    /// Gives up a pending object. A published one is left alone, so this is safe after a commit of unknown outcome.
    pub async fn abandon_object(&self, id: &str) -> Result<()> {
        let update = query("UPDATE objects SET state = 'dead' WHERE id = $1 AND state = 'pending'");
        update.bind(id).execute(&self.writer).await.map(drop)
    }

    /// For a node's start: nothing is writing these any more.
    pub async fn abandon_own_pending_objects(&self) -> Result<()> {
        let update = query("UPDATE objects SET state = 'dead' WHERE owner = $1 AND state = 'pending'");
        update.bind(&self.node).execute(&self.writer).await.map(drop)
    }

    /// Each with whether it was ever published.
    pub async fn dead_objects(&self) -> Result<Vec<(String, bool)>> {
        let select =
            query_as::<_, (String, Option<String>)>("SELECT id, digest FROM objects WHERE state = 'dead' ORDER BY id");
        Ok(select.fetch_all(&self.pool).await?.into_iter().map(|(id, digest)| (id, digest.is_some())).collect())
    }

    /// For a dead one. Packs that only it used are dead from now on.
    pub async fn forget_object(&self, id: &str) -> Result<()> {
        let mut transaction = self.begin().await?;
        query("DELETE FROM object_packs WHERE object = $1").bind(id).execute(&mut *transaction).await?;
        query("DELETE FROM objects WHERE id = $1").bind(id).execute(&mut *transaction).await?;
        transaction.commit().await
    }

    pub async fn org_of_object(&self, id: &str) -> Result<Option<String>> {
        query_scalar("SELECT org FROM objects WHERE id = $1").bind(id).fetch_optional(&self.pool).await
    }

    pub async fn stored_bytes(&self, org: &str) -> Result<i64> {
        let sum = query_scalar("SELECT CAST(COALESCE(SUM(bytes), 0) AS BIGINT) FROM packs WHERE org = $1");
        sum.bind(org).fetch_one(&self.pool).await
    }

    pub async fn dead_packs(&self) -> Result<Vec<String>> {
        let select = query_scalar(
            "SELECT key FROM packs WHERE NOT EXISTS (SELECT 1 FROM object_packs WHERE pack = key) ORDER BY key",
        );
        select.fetch_all(&self.pool).await
    }

    pub async fn forget_pack(&self, key: &str) -> Result<()> {
        query("DELETE FROM packs WHERE key = $1").bind(key).execute(&self.writer).await.map(drop)
    }
}
