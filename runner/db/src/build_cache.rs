//! The build cache. It maps a digest of a build's inputs to the result, which is a release or the files of one step.

use hearth_model::clock::now;
use hearth_store::{ObjectRef, Written};
use sqlx::{query, query_as, query_scalar};

use super::{Db, Result, Transaction};

/// How many entries an org's cache holds. The least recently used are evicted.
const MAX_ENTRIES: i64 = 200;
/// How long an unused entry is kept: seven days.
const MAX_UNUSED_MILLIS: i64 = 7 * 86_400_000;

/// What a key maps to. A stored entry has exactly one of the two fields.
pub(crate) struct CacheEntry {
    pub release: Option<String>,
    pub object: Option<String>,
}

impl Db {
    /// Caches the files that one build step produced.
    pub async fn add_step(&self, org: &str, key: &str, files: &Written) -> Result<()> {
        let mut transaction = self.begin_collecting().await?;
        self.publish(&mut transaction, files).await?;
        let entry = CacheEntry { release: None, object: Some(files.object.id.clone()) };
        Self::add_cache_entry(&mut transaction, org, key, entry).await?;
        transaction.commit().await
    }

    /// Returns the files that [`Self::add_step`] cached under `key`. Marks the entry as used.
    pub async fn cached_step(&self, org: &str, key: &str) -> Result<Option<ObjectRef>> {
        let entry = self.use_cache_entry(org, key).await?;
        let select = query_as("SELECT id, digest FROM objects WHERE id = $1").bind(entry.object);
        Ok(select.fetch_optional(&self.pool).await?.map(|(id, digest)| ObjectRef { id, digest }))
    }

    /// Evicts the org's releases that were last used before the given time. Releases in use stay in the store.
    pub async fn uncache_releases(&self, org: &str, used_before: i64) -> Result<()> {
        let delete = query("DELETE FROM build_cache WHERE org = $1 AND used_at < $2 AND release_id IS NOT NULL");
        delete.bind(org).bind(used_before).execute(&self.writer).await.map(drop)
    }

    /// Adds or replaces the entry under `key`, and evicts the least recently used entries if the cache is full.
    pub(crate) async fn add_cache_entry(
        transaction: &mut Transaction,
        org: &str,
        key: &str,
        entry: CacheEntry,
    ) -> Result<()> {
        // This deletes any entry with the same key, and the oldest entries that leave no room for the new entry.
        let evict = query_scalar::<_, Option<String>>(
            "DELETE FROM build_cache WHERE org = $1 AND (key = $2 OR key NOT IN
                 (SELECT key FROM build_cache WHERE org = $1 ORDER BY used_at DESC LIMIT $3)) RETURNING object",
        );
        let evicted = evict.bind(org).bind(key).bind(MAX_ENTRIES - 1).fetch_all(&mut **transaction).await?;
        for object in evicted.into_iter().flatten() {
            Self::mark_dead(transaction, &object).await?;
        }

        let insert =
            query("INSERT INTO build_cache (org, key, release_id, object, used_at) VALUES ($1, $2, $3, $4, $5)");
        let insert = insert.bind(org).bind(key).bind(entry.release).bind(entry.object).bind(now());
        insert.execute(&mut **transaction).await.map(drop)
    }

    /// Returns the entry under `key`, or an empty entry. Marks the entry as used, so that it is kept for longer.
    pub(crate) async fn use_cache_entry(&self, org: &str, key: &str) -> Result<CacheEntry> {
        let update =
            query_as("UPDATE build_cache SET used_at = $1 WHERE org = $2 AND key = $3 RETURNING release_id, object");
        let mut rows = update.bind(now()).bind(org).bind(key).fetch_all(&self.writer).await?;
        let (release, object) = rows.pop().unwrap_or_default();
        Ok(CacheEntry { release, object })
    }

    /// Deletes the entries that have gone unused for too long, and returns the objects that they held.
    pub(crate) async fn expire_cache_entries(transaction: &mut Transaction) -> Result<Vec<String>> {
        let delete = query_scalar::<_, Option<String>>("DELETE FROM build_cache WHERE used_at < $1 RETURNING object");
        let objects = delete.bind(now() - MAX_UNUSED_MILLIS).fetch_all(&mut **transaction).await?;
        Ok(objects.into_iter().flatten().collect())
    }
}
