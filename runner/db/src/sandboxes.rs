//! Queries on the records of kept sandboxes: sessions, and sandboxes that were created through the API.

use hearth_model::{FunctionKey, clock};
use sqlx::any::AnyRow;
use sqlx::{Row, query, query_scalar};

use super::sandbox_events::{EventSubject, event_of_change};
use super::sandbox_records::Statement;
use super::{
    Db, EventType, Result, SandboxRecord, SandboxSpec, SnapshotRecord, Transaction, enum_column, enum_name,
    json_column, to_json,
};

/// Selects sandboxes with their last snapshots, whose columns get the prefix `last_`. This must be one statement,
/// because another host may replace a sandbox's snapshot between two statements.
macro_rules! select_sandboxes {
    ($rest:literal) => {
        concat!(
            "SELECT b.*, s.id AS last_id, s.sandbox AS last_sandbox, s.kind AS last_kind, s.name AS last_name,
                    s.keeping AS last_keeping, s.parent AS last_parent, s.function_name AS last_function_name,
                    s.version AS last_version, s.release_id AS last_release_id, s.toolkit AS last_toolkit,
                    s.settings AS last_settings, s.created_at AS last_created_at, o.digest AS last_digest,
                    o.logical_bytes AS last_logical_bytes, o.stored_bytes AS last_stored_bytes
             FROM sandboxes b LEFT JOIN snapshots s ON s.id = b.snapshot LEFT JOIN objects o ON o.id = s.id ",
            $rest
        )
    };
}

fn read_sandbox(row: &AnyRow) -> Result<SandboxRecord> {
    let no_prefix = "";
    let has_snapshot = row.try_get::<Option<String>, _>("snapshot")?.is_some();
    let snapshot = if has_snapshot { Some(SnapshotRecord::read(row, "last_")?) } else { None };
    Ok(SandboxRecord {
        id: row.try_get("id")?,
        org: row.try_get("org")?,
        owner: row.try_get("owner")?,
        epoch: row.try_get("epoch")?,
        state: enum_column(row, "state")?,
        start: row.try_get("start")?,
        session: row.try_get("session")?,
        snapshot,
        wakes_from: enum_column(row, "wakes_from")?,
        saved_delta: row.try_get("saved_delta")?,
        before_upgrade: row.try_get("before_upgrade")?,
        spec: SandboxSpec::read(row, no_prefix)?,
        notices: json_column(row, "news")?,
        active_at: row.try_get("active_at")?,
        created_at: row.try_get("created_at")?,
    })
}

impl Db {
    /// Binds the parameters `$1` to `$16`, which the statements that insert and update a sandbox have in common.
    fn bind_sandbox<'a>(&'a self, statement: Statement<'a>, record: &'a SandboxRecord) -> Result<Statement<'a>> {
        let statement = record.spec.bind(statement)?.bind(&record.id).bind(&self.node).bind(record.epoch);
        let statement = statement.bind(enum_name(record.state)).bind(&record.start).bind(enum_name(record.wakes_from));
        let snapshot = record.snapshot.as_ref().map(|snapshot| snapshot.object.id.clone());
        let statement = statement.bind(snapshot).bind(record.active_at).bind(to_json(&record.notices)?);
        Ok(statement.bind(record.saved_delta).bind(&record.before_upgrade))
    }

    /// Records new sandboxes as owned by this node. Either all are added or none is.
    pub async fn add_sandboxes(&self, records: &[SandboxRecord]) -> Result<()> {
        let mut transaction = self.begin().await?;
        for record in records {
            let insert = query(
                "INSERT INTO sandboxes (function_name, version, release_id, toolkit, settings, id, owner, epoch, state,
                                        start, wakes_from, snapshot, active_at, news, saved_delta, before_upgrade, org,
                                        session, created_at)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19)",
            );
            let insert =
                self.bind_sandbox(insert, record)?.bind(&record.org).bind(&record.session).bind(record.created_at);
            insert.execute(&mut *transaction).await?;
        }
        transaction.commit().await
    }

    /// Stores a changed record. Fails if another node owns the sandbox, or if the stored epoch is later than the
    /// record's.
    ///
    /// A stored snapshot with later deltas than the record's stays. The writer may have missed the answer to its commit,
    /// and the rows of those deltas are gone.
    pub async fn update_sandbox(&self, record: &SandboxRecord) -> Result<()> {
        let mut transaction = self.begin().await?;
        self.update_sandbox_in(&mut transaction, record).await?;
        transaction.commit().await
    }

    /// Does the work of [`Self::update_sandbox`] as part of a larger transaction.
    pub(crate) async fn update_sandbox_in(&self, transaction: &mut Transaction, record: &SandboxRecord) -> Result<()> {
        Self::announce_change(transaction, record).await?;
        let update = query(
            "UPDATE sandboxes SET function_name = $1, version = $2, release_id = $3, toolkit = $4, settings = $5,
                                  epoch = $8, state = $9, start = $10, active_at = $13, news = $14, before_upgrade = $16,
                                  wakes_from = CASE WHEN saved_delta > $15 THEN wakes_from ELSE $11 END,
                                  snapshot = CASE WHEN saved_delta > $15 THEN snapshot ELSE $12 END,
                                  saved_delta = CASE WHEN saved_delta > $15 THEN saved_delta ELSE $15 END
             WHERE id = $6 AND owner = $7 AND epoch <= $8 RETURNING id",
        );
        self.bind_sandbox(update, record)?.fetch_one(&mut **transaction).await?;

        let delete = query("DELETE FROM deltas WHERE sandbox = $1 AND number <= $2");
        delete.bind(&record.id).bind(record.saved_delta).execute(&mut **transaction).await.map(drop)
    }

    /// Adds the event, if any, that leads from the stored state of a sandbox to that of `record`.
    async fn announce_change(transaction: &mut Transaction, record: &SandboxRecord) -> Result<()> {
        let select = query("SELECT state, epoch FROM sandboxes WHERE id = $1").bind(&record.id);
        let stored = select.fetch_one(&mut **transaction).await?;
        let Some(event) = event_of_change(enum_column(&stored, "state")?, record.state) else { return Ok(()) };

        // A copy is first recorded as suspended on another sandbox's snapshot, so its first start is no wake.
        // Each start raises the epoch, which begins at 1.
        let is_on_foreign_snapshot = record.snapshot.as_ref().is_some_and(|snapshot| snapshot.sandbox != record.id);
        if is_on_foreign_snapshot && stored.try_get::<i64, _>("epoch")? == 1 {
            return Ok(());
        }
        EventSubject::of(record).announce(transaction, event, record.notices.failure.as_deref()).await
    }

    /// Removes a sandbox's record. Fails unless this node owns the sandbox. A session's alarms go with it, because they
    /// would only create it again, empty.
    pub async fn remove_sandbox(&self, record: &SandboxRecord) -> Result<()> {
        let Some(((function, _version), session)) = record.function().zip(record.session.as_deref()) else {
            let mut transaction = self.begin().await?;
            self.remove_sandbox_in(&mut transaction, record).await?;
            return transaction.commit().await;
        };
        let mut queue = self.queue(&function, clock::now).await?.ok_or(sqlx::Error::RowNotFound)?;
        queue.remove_alarms(session).await?;
        self.remove_sandbox_in(&mut queue.transaction, record).await?;
        queue.commit().await
    }

    async fn remove_sandbox_in(&self, transaction: &mut Transaction, record: &SandboxRecord) -> Result<()> {
        let delete = query("DELETE FROM sandboxes WHERE id = $1 AND owner = $2 RETURNING id");
        delete.bind(&record.id).bind(&self.node).fetch_one(&mut **transaction).await?;
        let no_cause = None;
        EventSubject::of(record).announce(transaction, EventType::SandboxDeleted, no_cause).await
    }

    pub async fn sandbox(&self, id: &str) -> Result<Option<SandboxRecord>> {
        let select = query(select_sandboxes!("WHERE b.id = $1")).bind(id);
        select.fetch_optional(&self.pool).await?.as_ref().map(read_sandbox).transpose()
    }

    pub async fn own_sandboxes(&self) -> Result<Vec<SandboxRecord>> {
        let select = query(select_sandboxes!("WHERE b.owner = $1")).bind(&self.node);
        select.fetch_all(&self.pool).await?.iter().map(read_sandbox).collect()
    }

    /// Counts the function's sessions that run any other version than `version`.
    pub async fn count_sessions_not_on(&self, function: &FunctionKey, version: i64) -> Result<i64> {
        let count =
            query_scalar("SELECT COUNT(*) FROM sandboxes WHERE org = $1 AND function_name = $2 AND version <> $3");
        count.bind(&function.org).bind(&function.name).bind(version).fetch_one(&self.pool).await
    }

    pub async fn sandboxes_on_other_nodes(&self, org: &str) -> Result<Vec<SandboxRecord>> {
        let select = query(select_sandboxes!("WHERE b.org = $1 AND b.owner <> $2")).bind(org).bind(&self.node);
        select.fetch_all(&self.pool).await?.iter().map(read_sandbox).collect()
    }

    /// Returns the ids of the code objects, and the toolkits as `toolkit-DIGEST`, of the sandboxes that an earlier
    /// server on this node may have left running.
    pub async fn layers_in_use(&self) -> Result<Vec<String>> {
        query_scalar(
            "SELECT v.code FROM sandboxes s JOIN versions v
                 ON v.org = s.org AND v.function_name = s.function_name AND v.number = s.version
                 WHERE s.owner = $1 AND s.state IN ('running', 'paused')
             UNION SELECT 'toolkit-' || toolkit FROM sandboxes WHERE owner = $1 AND state IN ('running', 'paused')",
        )
        .bind(&self.node)
        .fetch_all(&self.pool)
        .await
    }
}
