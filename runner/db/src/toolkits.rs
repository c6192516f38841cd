//! The records of toolkits. A toolkit is a runtime's programs together with the guest, and is named by its digest. A
//! snapshot can be restored only with the toolkit that took it.

use hearth_store::{ObjectRef, Written};
use sqlx::{query, query_as, query_scalar};

use super::{Db, Result};

impl Db {
    /// Returns the toolkit with the digest `build`, or the newest toolkit if `build` is `None`.
    pub async fn toolkit(&self, build: Option<&str>) -> Result<Option<ObjectRef>> {
        let row = query_as(
            "SELECT o.id, o.digest FROM toolkits t JOIN objects o ON o.id = t.object
             WHERE $1 = '' OR t.build = $1 ORDER BY o.created_at DESC LIMIT 1",
        );
        let row = row.bind(build.unwrap_or_default()).fetch_optional(&self.pool).await?;
        Ok(row.map(|(id, digest)| ObjectRef { id, digest }))
    }

    /// Returns the digest of the toolkit that this node used last, or else that of the newest toolkit.
    pub async fn last_toolkit(&self) -> Result<Option<String>> {
        let last = query_scalar(
            "SELECT t.build FROM toolkits t JOIN objects o ON o.id = t.object
             ORDER BY t.build IN (SELECT toolkit FROM nodes WHERE id = $1) DESC, o.created_at DESC LIMIT 1",
        );
        last.bind(&self.node).fetch_optional(&self.pool).await
    }

    /// Records that this node uses a toolkit, which keeps other hosts from removing it.
    pub async fn use_toolkit(&self, build: &str) -> Result<()> {
        let update = query("UPDATE nodes SET toolkit = $1 WHERE id = $2").bind(build).bind(&self.node);
        update.execute(&self.writer).await.map(drop)
    }

    /// Records a toolkit, and removes every other toolkit that no version, snapshot, sandbox or node uses.
    pub async fn add_toolkit(&self, build: &str, programs: &Written) -> Result<()> {
        let mut transaction = self.begin().await?;
        self.publish(&mut transaction, programs).await?;

        let unused: Vec<(String,)> = query_as(
            "DELETE FROM toolkits WHERE build NOT IN
                 (SELECT toolkit FROM versions UNION SELECT toolkit FROM snapshots UNION SELECT toolkit FROM sandboxes
                  UNION SELECT toolkit FROM nodes)
             RETURNING object",
        )
        .fetch_all(&mut *transaction)
        .await?;
        for (object,) in unused {
            Self::mark_dead(&mut transaction, &object).await?;
        }

        query("INSERT INTO toolkits (build, object) VALUES ($1, $2)")
            .bind(build)
            .bind(&programs.object.id)
            .execute(&mut *transaction)
            .await?;
        transaction.commit().await
    }
}
