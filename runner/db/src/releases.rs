//! Releases of templates, their tags, and the cache of builds.

use hearth_model::clock::now;
use hearth_store::{ObjectRef, Written};
use hearth_templates::image::Defaults;
use sqlx::any::AnyRow;
use sqlx::{Row, query, query_as, query_scalar};

use super::{Db, Result, Transaction, from_json, json};

/// Of each org, the newest.
const MAX_CACHED: i64 = 200;
const CACHED_FOR_MILLIS: i64 = 7 * 86_400_000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Release {
    /// A digest of its content.
    pub id: String,
    pub org: String,
    /// Its own layer.
    pub object: ObjectRef,
    pub parent: Option<String>,
    pub defaults: Defaults,
    pub bytes: i64,
    pub created_at: i64,
}

pub struct NewRelease {
    pub id: String,
    pub org: String,
    pub parent: Option<String>,
    pub defaults: Defaults,
    /// The cache keeps it until something else does.
    pub key: String,
}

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

fn read(row: &AnyRow) -> Result<Release> {
    Ok(Release {
        id: row.try_get("id")?,
        org: row.try_get("org")?,
        object: ObjectRef { id: row.try_get("object")?, digest: row.try_get("digest")? },
        parent: row.try_get("parent")?,
        defaults: from_json(row, "defaults")?,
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
            .map(read)
            .transpose()
    }

    pub async fn release_ids(&self) -> Result<Vec<String>> {
        query_scalar("SELECT id FROM releases").fetch_all(&self.pool).await
    }

    /// The size of all the org's releases when they are unpacked.
    pub async fn release_bytes(&self, org: &str) -> Result<i64> {
        let sum = query_scalar(
            "SELECT CAST(COALESCE(SUM(o.logical_bytes), 0) AS BIGINT)
             FROM releases r JOIN objects o ON o.id = r.object WHERE r.org = $1",
        );
        sum.bind(org).fetch_one(&self.pool).await
    }

    /// Drops the releases from the org's cache that were last used before this time. Those in use stay in the store.
    pub async fn uncache_releases(&self, org: &str, used_before: i64) -> Result<()> {
        let delete = query("DELETE FROM build_cache WHERE org = $1 AND used_at < $2 AND release_id IS NOT NULL");
        delete.bind(org).bind(used_before).execute(&self.writer).await.map(drop)
    }

    /// It and its ancestors, from the bottom up.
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

    /// The org's templates and tags, in order.
    pub async fn tags(&self, org: &str) -> Result<Vec<(String, String, Release)>> {
        let select = select_releases!(
            ", t.template, t.tag",
            "JOIN template_tags t ON t.release_id = r.id WHERE t.org = $1 ORDER BY t.template, t.tag"
        );
        let rows = query(select).bind(org).fetch_all(&self.pool).await?;
        rows.iter().map(|row| Ok((row.try_get("template")?, row.try_get("tag")?, read(row)?))).collect()
    }

    pub async fn tagged_releases(&self) -> Result<Vec<String>> {
        query_scalar("SELECT DISTINCT release_id FROM template_tags").fetch_all(&self.pool).await
    }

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
            .map(read)
            .transpose()
    }

    pub async fn tag(&self, org: &str, template: &str, tag: &str, release: &str) -> Result<()> {
        let upsert = query(
            "INSERT INTO template_tags (org, template, tag, release_id) VALUES ($1, $2, $3, $4)
             ON CONFLICT (org, template, tag) DO UPDATE SET release_id = excluded.release_id",
        );
        upsert.bind(org).bind(template).bind(tag).bind(release).execute(&self.writer).await.map(drop)
    }

    /// An empty `tag` means all. If that would take the last tag from a release in use, nothing changes, and this says
    /// what uses it. A built-in template's release serves all orgs, and only this org's uses of it count.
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
            let forget = "DELETE FROM build_cache
                          WHERE org = $2 AND release_id IN (SELECT id FROM releases WHERE id = $1 OR parent = $1)";
            query(forget).bind(&release).bind(org).execute(&mut *transaction).await?;
        }
        transaction.commit().await.map(|()| Vec::new())
    }

    /// A release that exists gets the new copy of its content, which mends a damaged one.
    pub async fn add_release(&self, new: &NewRelease, content: &Written) -> Result<()> {
        let mut transaction = self.begin_collecting().await?;
        self.publish(&mut transaction, content).await?;
        let condemn =
            query("UPDATE objects SET state = 'dead' WHERE id IN (SELECT object FROM releases WHERE id = $1)");
        condemn.bind(&new.id).execute(&mut *transaction).await?;
        let upsert = query(
            "INSERT INTO releases (org, id, object, parent, defaults, created_at) VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (id) DO UPDATE SET object = excluded.object",
        );
        let upsert = upsert.bind(&new.org).bind(&new.id).bind(&content.object.id).bind(&new.parent);
        upsert.bind(json(&new.defaults)?).bind(now()).execute(&mut *transaction).await?;
        Self::cache(&mut transaction, &new.org, &new.key, Some(&new.id), None).await?;
        transaction.commit().await
    }

    pub async fn add_step(&self, org: &str, key: &str, files: &Written) -> Result<()> {
        let mut transaction = self.begin_collecting().await?;
        self.publish(&mut transaction, files).await?;
        Self::cache(&mut transaction, org, key, None, Some(&files.object.id)).await?;
        transaction.commit().await
    }

    async fn cache(
        transaction: &mut Transaction,
        org: &str,
        key: &str,
        release: Option<&str>,
        object: Option<&str>,
    ) -> Result<()> {
        let delete = query_scalar::<_, Option<String>>(
            "DELETE FROM build_cache WHERE org = $1 AND (key = $2 OR key NOT IN
                 (SELECT key FROM build_cache WHERE org = $1 ORDER BY used_at DESC LIMIT $3)) RETURNING object",
        );
        for old in
            delete.bind(org).bind(key).bind(MAX_CACHED - 1).fetch_all(&mut **transaction).await?.into_iter().flatten()
        {
            Self::condemn(transaction, &old).await?;
        }
        let insert =
            query("INSERT INTO build_cache (org, key, release_id, object, used_at) VALUES ($1, $2, $3, $4, $5)");
        insert.bind(org).bind(key).bind(release).bind(object).bind(now()).execute(&mut **transaction).await.map(drop)
    }

    /// The release or the object under this key, which is then kept for longer.
    async fn use_cached(&self, org: &str, key: &str) -> Result<(Option<String>, Option<String>)> {
        let update =
            query_as("UPDATE build_cache SET used_at = $1 WHERE org = $2 AND key = $3 RETURNING release_id, object");
        Ok(update.bind(now()).bind(org).bind(key).fetch_all(&self.writer).await?.pop().unwrap_or_default())
    }

    pub async fn cached_release(&self, org: &str, key: &str) -> Result<Option<Release>> {
        self.release(&self.use_cached(org, key).await?.0.unwrap_or_default()).await
    }

    pub async fn cached_step(&self, org: &str, key: &str) -> Result<Option<ObjectRef>> {
        let select = query_as("SELECT id, digest FROM objects WHERE id = $1").bind(self.use_cached(org, key).await?.1);
        Ok(select.fetch_optional(&self.pool).await?.map(|(id, digest)| ObjectRef { id, digest }))
    }

    /// Also lets go of what has lain in the cache unused. Returns the releases' ids.
    pub async fn condemn_unused_releases(&self) -> Result<Vec<String>> {
        let mut transaction = self.begin_collecting().await?;
        let mut gone = Vec::new();
        let expire = query_scalar::<_, Option<String>>("DELETE FROM build_cache WHERE used_at < $1 RETURNING object");
        let mut objects: Vec<_> =
            expire.bind(now() - CACHED_FOR_MILLIS).fetch_all(&mut *transaction).await?.into_iter().flatten().collect();
        let delete = "DELETE FROM releases WHERE id NOT IN (SELECT id FROM (
                 SELECT release_id AS id FROM template_tags UNION SELECT release_id FROM build_cache
                 UNION SELECT release_id FROM versions UNION SELECT dependencies FROM versions UNION SELECT built FROM versions
                 UNION SELECT release_id FROM sandboxes UNION SELECT release_id FROM snapshots UNION SELECT parent FROM releases
             ) used WHERE id IS NOT NULL) RETURNING id, object";
        while let unused = query_as::<_, (String, String)>(delete).fetch_all(&mut *transaction).await?
            && !unused.is_empty()
        {
            for (id, object) in unused {
                gone.push(id);
                objects.push(object);
            }
        }
        for object in objects {
            Self::condemn(&mut transaction, &object).await?;
        }
        transaction.commit().await.map(|()| gone)
    }
}
