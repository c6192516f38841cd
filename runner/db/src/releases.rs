//! The records of releases and their tags. A release is one layer of files on top of its parent release, and a
//! template's tag points at a release.

use hearth_model::clock::now;
use hearth_store::{ObjectRef, Written};
use hearth_templates::image::Defaults;
use sqlx::any::AnyRow;
use sqlx::{Row, query, query_as, query_scalar};

use super::build_cache::CacheEntry;
use super::{Db, Result, Transaction, json_column, to_json};

/// One layer of a template.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Release {
    /// A digest of the release's content.
    pub id: String,
    pub org: String,
    /// The object that holds this release's own layer, without its ancestors.
    pub object: ObjectRef,
    pub parent: Option<String>,
    pub defaults: Defaults,
    /// The size of the layer when it is unpacked.
    pub bytes: i64,
    pub created_at: i64,
}

/// A release to record.
pub struct NewRelease {
    pub id: String,
    pub org: String,
    pub parent: Option<String>,
    pub defaults: Defaults,
    /// The release's key in the build cache. The cache keeps the release alive until something else refers to it.
    pub key: String,
}

/// Selects the columns that [`read_release`] reads. `$columns` is empty, or lists more columns after a comma.
macro_rules! select_releases {
    ($columns:literal, $rest:literal) => {
        concat!(
            "SELECT r.*, o.digest, o.logical_bytes",
            $columns,
            " FROM releases r JOIN objects o ON o.id = r.object ",
            $rest
        )
    };
}

fn read_release(row: &AnyRow) -> Result<Release> {
    Ok(Release {
        id: row.try_get("id")?,
        org: row.try_get("org")?,
        object: ObjectRef { id: row.try_get("object")?, digest: row.try_get("digest")? },
        parent: row.try_get("parent")?,
        defaults: json_column(row, "defaults")?,
        bytes: row.try_get("logical_bytes")?,
        created_at: row.try_get("created_at")?,
    })
}

impl Db {
    pub async fn release(&self, id: &str) -> Result<Option<Release>> {
        query(select_releases!("", "WHERE r.id = $1"))
            .bind(id)
            .fetch_optional(&self.pool)
            .await?
            .as_ref()
            .map(read_release)
            .transpose()
    }

    pub async fn release_ids(&self) -> Result<Vec<String>> {
        query_scalar("SELECT id FROM releases").fetch_all(&self.pool).await
    }

    /// Returns the size of all the org's releases when they are unpacked.
    pub async fn release_bytes(&self, org: &str) -> Result<i64> {
        let sum = query_scalar(
            "SELECT CAST(COALESCE(SUM(o.logical_bytes), 0) AS BIGINT)
             FROM releases r JOIN objects o ON o.id = r.object WHERE r.org = $1",
        );
        sum.bind(org).fetch_one(&self.pool).await
    }

    /// Returns a release and its ancestors, with the bottom layer first.
    pub async fn release_chain(&self, id: &str) -> Result<Vec<Release>> {
        let mut chain = Vec::new();
        let mut next = Some(id.to_owned());
        while let Some(id) = next {
            let release = self.release(&id).await?.ok_or(sqlx::Error::RowNotFound)?;
            next = release.parent.clone();
            chain.insert(0, release);
        }
        Ok(chain)
    }

    /// Returns the template, the tag and the release of each of the org's tags, sorted by template and tag.
    pub async fn tags(&self, org: &str) -> Result<Vec<(String, String, Release)>> {
        let select = select_releases!(
            ", t.template, t.tag",
            "JOIN template_tags t ON t.release_id = r.id WHERE t.org = $1 ORDER BY t.template, t.tag"
        );
        let rows = query(select).bind(org).fetch_all(&self.pool).await?;
        rows.iter().map(|row| Ok((row.try_get("template")?, row.try_get("tag")?, read_release(row)?))).collect()
    }

    /// Returns the tags of all orgs, each after the id of its release.
    pub async fn tagged_releases(&self) -> Result<Vec<(String, String)>> {
        sqlx::query_as("SELECT DISTINCT release_id, tag FROM template_tags").fetch_all(&self.pool).await
    }

    /// Returns each tagged release whose template asks for a warm pool, with the org that has the tag.
    pub async fn releases_with_warm_pools(&self) -> Result<Vec<(String, Release)>> {
        let select = select_releases!(
            ", t.org AS tagged_by",
            "JOIN template_tags t ON t.release_id = r.id WHERE r.defaults LIKE '%\"warm\":%'"
        );
        let mut releases = Vec::new();
        for row in query(select).fetch_all(&self.pool).await? {
            let release = read_release(&row)?;
            if release.defaults.sandbox.warm.is_some_and(|warm| warm > 0) {
                releases.push((row.try_get("tagged_by")?, release));
            }
        }
        Ok(releases)
    }

    /// Returns the release that a tag points at.
    pub async fn tagged(&self, org: &str, template: &str, tag: &str) -> Result<Option<Release>> {
        let select = select_releases!(
            "",
            "JOIN template_tags t ON t.release_id = r.id WHERE t.org = $1 AND t.template = $2 AND t.tag = $3"
        );
        query(select)
            .bind(org)
            .bind(template)
            .bind(tag)
            .fetch_optional(&self.pool)
            .await?
            .as_ref()
            .map(read_release)
            .transpose()
    }

    /// Creates a tag, or moves it to another release.
    pub async fn tag(&self, org: &str, template: &str, tag: &str, release: &str) -> Result<()> {
        let upsert = query(
            "INSERT INTO template_tags (org, template, tag, release_id) VALUES ($1, $2, $3, $4)
             ON CONFLICT (org, template, tag) DO UPDATE SET release_id = excluded.release_id",
        );
        upsert.bind(org).bind(template).bind(tag).bind(release).execute(&self.writer).await.map(drop)
    }

    /// Removes a template's tag, or all of its tags if `tag` is empty.
    ///
    /// If that would take the last tag from a release in use, nothing changes, and the result describes up to five
    /// users of the release. A built-in template's release serves all orgs, but only this org's uses count.
    pub async fn untag(&self, org: &str, template: &str, tag: &str) -> Result<Vec<String>> {
        let mut transaction = self.begin().await?;
        let delete = query_scalar::<_, String>(
            "DELETE FROM template_tags WHERE org = $1 AND template = $2 AND ($3 = '' OR tag = $3) RETURNING release_id",
        );
        for release in delete.bind(org).bind(template).bind(tag).fetch_all(&mut *transaction).await? {
            let other_tag = query("SELECT 1 FROM template_tags WHERE release_id = $1").bind(&release);
            if other_tag.fetch_optional(&mut *transaction).await?.is_some() {
                continue;
            }

            let select = query_scalar(
                "SELECT 'the function ' || function_name FROM versions WHERE release_id = $1 AND org = $2
                 UNION SELECT 'the sandbox ' || id FROM sandboxes WHERE release_id = $1 AND org = $2
                 UNION SELECT 'the snapshot ' || id FROM snapshots
                     WHERE release_id = $1 AND org = $2 AND keeping = 'named'
                 UNION SELECT 'the template ' || template FROM template_tags t JOIN releases r ON r.id = t.release_id
                     WHERE r.parent = $1 AND t.org = $2
                 ORDER BY 1 LIMIT 5",
            );
            let users: Vec<String> = select.bind(&release).bind(org).fetch_all(&mut *transaction).await?;
            if !users.is_empty() {
                return Ok(users);
            }

            // The cache would otherwise keep the release and its children alive.
            let evict = "DELETE FROM build_cache
                          WHERE org = $2 AND release_id IN (SELECT id FROM releases WHERE id = $1 OR parent = $1)";
            query(evict).bind(&release).bind(org).execute(&mut *transaction).await?;
        }
        transaction.commit().await.map(|()| Vec::new())
    }

    /// Records a release and caches it. If the release exists, `content` replaces its object, which repairs a damaged
    /// copy.
    pub async fn add_release(&self, new: &NewRelease, content: &Written) -> Result<()> {
        let mut transaction = self.begin_collecting().await?;
        self.publish(&mut transaction, content).await?;

        let discard_old =
            query("UPDATE objects SET state = 'dead' WHERE id IN (SELECT object FROM releases WHERE id = $1)");
        discard_old.bind(&new.id).execute(&mut *transaction).await?;
        let upsert = query(
            "INSERT INTO releases (org, id, object, parent, defaults, created_at) VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (id) DO UPDATE SET object = excluded.object",
        );
        let upsert = upsert.bind(&new.org).bind(&new.id).bind(&content.object.id).bind(&new.parent);
        upsert.bind(to_json(&new.defaults)?).bind(now()).execute(&mut *transaction).await?;

        Self::keep_replaced_release(&mut transaction, new).await?;
        let entry = CacheEntry { release: Some(new.id.clone()), object: None };
        Self::add_cache_entry(&mut transaction, &new.org, &new.key, entry).await?;
        transaction.commit().await
    }

    /// Gives the release that `new` replaces in the cache an entry of its own, which expires like any other. Two deploys
    /// may build the same layer at once, and nothing else refers to the first one's release until that deploy ends.
    async fn keep_replaced_release(transaction: &mut Transaction, new: &NewRelease) -> Result<()> {
        let select =
            query_scalar("SELECT release_id FROM build_cache WHERE org = $1 AND key = $2 AND release_id <> $3");
        let select = select.bind(&new.org).bind(&new.key).bind(&new.id);
        let replaced: Option<String> = select.fetch_optional(&mut **transaction).await?;
        let Some(replaced) = replaced else { return Ok(()) };
        let key = format!("replaced {replaced}");
        Self::add_cache_entry(transaction, &new.org, &key, CacheEntry { release: Some(replaced), object: None }).await
    }

    /// Returns the release that the build cache has under `key`. Marks the entry as used.
    pub async fn cached_release(&self, org: &str, key: &str) -> Result<Option<Release>> {
        let entry = self.use_cache_entry(org, key).await?;
        // No release has an empty id, so a miss in the cache gives `None`.
        self.release(&entry.release.unwrap_or_default()).await
    }

    /// Expires old entries of the build cache, and removes the releases that nothing refers to. Returns their ids.
    pub async fn collect_unused_releases(&self) -> Result<Vec<String>> {
        let mut transaction = self.begin_collecting().await?;
        let mut objects = Self::expire_cache_entries(&mut transaction).await?;

        // Removing a release can leave its parent unused, so the statement is repeated until it finds nothing.
        let mut removed = Vec::new();
        let delete = "DELETE FROM releases WHERE id NOT IN (SELECT id FROM (
                 SELECT release_id AS id FROM template_tags UNION SELECT release_id FROM build_cache
                 UNION SELECT release_id FROM versions UNION SELECT dependencies FROM versions UNION SELECT built FROM versions
                 UNION SELECT release_id FROM sandboxes UNION SELECT release_id FROM snapshots UNION SELECT parent FROM releases
             ) used WHERE id IS NOT NULL) RETURNING id, object";
        while let unused = query_as::<_, (String, String)>(delete).fetch_all(&mut *transaction).await?
            && !unused.is_empty()
        {
            for (id, object) in unused {
                removed.push(id);
                objects.push(object);
            }
        }

        for object in objects {
            Self::mark_dead(&mut transaction, &object).await?;
        }
        transaction.commit().await.map(|()| removed)
    }
}
