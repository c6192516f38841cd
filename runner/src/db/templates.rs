//! What sandboxes are made from, apart from a function's code: releases of templates, and toolkits.

use hearth_store::{ObjectRef, Written};
use sqlx::{query, query_as};

use super::{DEFAULT_ORG, Db, Result, now};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Release {
    /// A digest of its content.
    pub id: String,
    pub object: ObjectRef,
}

impl Db {
    pub async fn release(&self, org: &str, template: &str, tag: &str) -> Result<Option<Release>> {
        let row = query_as(
            "SELECT r.id, o.id, o.digest FROM template_tags t
             JOIN releases r ON r.id = t.release_id JOIN objects o ON o.id = r.object
             WHERE t.org = $1 AND t.template = $2 AND t.tag = $3",
        );
        let row = row
            .bind(if template == "base" { DEFAULT_ORG } else { org })
            .bind(template)
            .bind(tag)
            .fetch_optional(&self.pool)
            .await?;
        Ok(row.map(|(release, id, digest)| Release { id: release, object: ObjectRef { id, digest } }))
    }

    pub async fn release_by_id(&self, release: &str) -> Result<Release> {
        let select =
            query_as("SELECT o.id, o.digest FROM releases r JOIN objects o ON o.id = r.object WHERE r.id = $1");
        let (id, digest) = select.bind(release).fetch_one(&self.pool).await?;
        Ok(Release { id: release.into(), object: ObjectRef { id, digest } })
    }

    /// Tags it `latest`. A release that exists gets the new copy of its content, which mends a damaged one.
    pub async fn add_release(&self, org: &str, template: &str, id: &str, content: &Written) -> Result<()> {
        let mut transaction = self.begin().await?;
        self.publish(&mut transaction, content).await?;
        query("UPDATE objects SET state = 'dead' WHERE id IN (SELECT object FROM releases WHERE org = $1 AND id = $2)")
            .bind(org)
            .bind(id)
            .execute(&mut *transaction)
            .await?;
        query(
            "INSERT INTO releases (org, id, object, created_at) VALUES ($1, $2, $3, $4)
             ON CONFLICT (id) DO UPDATE SET object = excluded.object",
        )
        .bind(org)
        .bind(id)
        .bind(&content.object.id)
        .bind(now())
        .execute(&mut *transaction)
        .await?;
        query(
            "INSERT INTO template_tags (org, template, tag, release_id) VALUES ($1, $2, 'latest', $3)
             ON CONFLICT (org, template, tag) DO UPDATE SET release_id = excluded.release_id",
        )
        .bind(org)
        .bind(template)
        .bind(id)
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await
    }

    /// The toolkit with this digest, or else the newest.
    pub async fn toolkit(&self, build: Option<&str>) -> Result<Option<ObjectRef>> {
        let row = query_as(
            "SELECT o.id, o.digest FROM toolkits t JOIN objects o ON o.id = t.object
             WHERE $1 = '' OR t.build = $1 ORDER BY o.created_at DESC LIMIT 1",
        );
        let row = row.bind(build.unwrap_or_default()).fetch_optional(&self.pool).await?;
        Ok(row.map(|(id, digest)| ObjectRef { id, digest }))
    }

    /// Also lets go of every other toolkit that no snapshot needs.
    pub async fn add_toolkit(&self, build: &str, programs: &Written) -> Result<()> {
        let mut transaction = self.begin().await?;
        self.publish(&mut transaction, programs).await?;
        let unused: Vec<(String,)> = query_as(
            "DELETE FROM toolkits WHERE build NOT IN
                 (SELECT toolkit FROM versions UNION SELECT toolkit FROM snapshots UNION SELECT toolkit FROM sandboxes)
             RETURNING object",
        )
        .fetch_all(&mut *transaction)
        .await?;
        for (object,) in unused {
            Self::condemn(&mut transaction, &object).await?;
        }
        query("INSERT INTO toolkits (build, object) VALUES ($1, $2)")
            .bind(build)
            .bind(&programs.object.id)
            .execute(&mut *transaction)
            .await?;
        transaction.commit().await
    }
}
