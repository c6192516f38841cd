//! The records of functions and their versions. Each deploy adds a version, and a function points at its current
//! version.

use hearth_model::FunctionKey;
use hearth_model::clock::now;
use hearth_model::config::Settings;
use hearth_store::{ObjectRef, Written};
use serde_json::json;
use sqlx::any::AnyRow;
use sqlx::{Row, query, query_as, query_scalar};

use super::sandbox_events::EventSubject;
use super::{CallbackLane, Db, EventType, Result, Transaction, json_column, to_json};

/// How many of a function's newest versions a deploy keeps. An older version stays only while a sandbox or a snapshot
/// needs it.
pub const KEPT_VERSIONS: i64 = 10;

/// One deployed version of a function.
#[derive(Debug, Clone, PartialEq)]
pub struct VersionRecord {
    pub function: FunctionKey,
    pub number: i64,
    pub settings: Settings,
    /// The id of the template's release.
    pub release: String,
    /// The id of the release that holds the installed dependencies.
    pub dependencies: Option<String>,
    /// The id of the release that holds the output of the build step.
    pub built: Option<String>,
    pub code: ObjectRef,
    /// The base snapshot, which the version's sandboxes start from.
    pub base: ObjectRef,
    pub created_at: i64,
}

/// A version to record. Its fields mean the same as those of [`VersionRecord`].
pub struct NewVersion<'a> {
    pub function: &'a FunctionKey,
    pub number: i64,
    pub settings: &'a Settings,
    pub release: &'a str,
    pub dependencies: Option<&'a str>,
    pub built: Option<&'a str>,
    pub code: &'a Written,
    pub base: &'a Written,
    /// The toolkit that the base snapshot was taken with.
    pub toolkit: &'a str,
}

/// Selects the columns that [`version_record`] reads, by position.
macro_rules! select_versions {
    ($rest:literal) => {
        concat!(
            "SELECT v.org, v.function_name, v.number, v.settings, v.created_at, v.release_id,
                    v.dependencies, v.built, code.id, code.digest, base.id, base.digest
             FROM versions v JOIN objects code ON code.id = v.code
             JOIN objects base ON base.id = v.base ",
            $rest
        )
    };
}

fn version_record(row: &AnyRow) -> Result<VersionRecord> {
    let object = |index: usize| Result::Ok(ObjectRef { id: row.try_get(index)?, digest: row.try_get(index + 1)? });
    Ok(VersionRecord {
        function: FunctionKey { org: row.try_get(0)?, name: row.try_get(1)? },
        number: row.try_get(2)?,
        settings: json_column(row, "settings")?,
        created_at: row.try_get(4)?,
        release: row.try_get(5)?,
        dependencies: row.try_get(6)?,
        built: row.try_get(7)?,
        code: object(8)?,
        base: object(10)?,
    })
}

impl Db {
    /// Returns the current version of every function.
    pub async fn current_versions(&self) -> Result<Vec<VersionRecord>> {
        let select = select_versions!(
            "JOIN functions f ON f.org = v.org AND f.name = v.function_name AND f.current_version = v.number"
        );

        query(select).fetch_all(&self.pool).await?.iter().map(version_record).collect()
    }

    /// Returns a function's versions, newest first.
    pub async fn versions(&self, function: &FunctionKey) -> Result<Vec<VersionRecord>> {
        let select = query(select_versions!("WHERE v.org = $1 AND v.function_name = $2 ORDER BY v.number DESC"));
        let rows = select.bind(&function.org).bind(&function.name).fetch_all(&self.pool).await?;
        rows.iter().map(version_record).collect()
    }

    /// Records a version and makes it current. Creates the function if it is new, and removes old versions.
    pub async fn add_version(&self, version: NewVersion<'_>) -> Result<()> {
        let mut transaction = self.begin().await?;
        self.publish(&mut transaction, version.code).await?;
        self.publish(&mut transaction, version.base).await?;
        let is_rollback = false;
        Self::make_current(&mut transaction, version.function, version.number, is_rollback).await?;
        query(
            "INSERT INTO versions (org, function_name, number, settings, release_id, code, base, toolkit, created_at,
                                   dependencies, built)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)",
        )
        .bind(&version.function.org)
        .bind(&version.function.name)
        .bind(version.number)
        .bind(to_json(version.settings)?)
        .bind(version.release)
        .bind(&version.code.object.id)
        .bind(&version.base.object.id)
        .bind(version.toolkit)
        .bind(now())
        .bind(version.dependencies)
        .bind(version.built)
        .execute(&mut *transaction)
        .await?;

        Self::remove_versions(&mut transaction, version.function, version.number - KEPT_VERSIONS).await?;
        transaction.commit().await
    }

    /// Rolls a function back to a version that it has.
    pub async fn set_current_version(&self, function: &FunctionKey, number: i64) -> Result<()> {
        let mut transaction = self.begin().await?;
        let is_rollback = true;
        Self::make_current(&mut transaction, function, number, is_rollback).await?;
        transaction.commit().await
    }

    /// Gives a version a new base snapshot in place of the object `old`. Fails if no version has `old` any more.
    pub async fn replace_base(&self, old: &str, new: &Written, toolkit: &str) -> Result<()> {
        let mut transaction = self.begin().await?;
        self.publish(&mut transaction, new).await?;
        query("UPDATE versions SET base = $1, toolkit = $2 WHERE base = $3 RETURNING number")
            .bind(&new.object.id)
            .bind(toolkit)
            .bind(old)
            .fetch_one(&mut *transaction)
            .await?;
        Self::mark_dead(&mut transaction, old).await?;
        transaction.commit().await
    }

    /// Removes a function with its versions and snapshots, and returns `None`.
    ///
    /// Without `force`, a function that has unfinished or failed invocations stays, and those two counts are returned.
    /// An invocation whose callback has yet to be sent counts as unfinished.
    ///
    /// With `force`, the function's sessions are removed too, on every host.
    pub async fn remove_function(&self, function: &FunctionKey, force: bool) -> Result<Option<(i64, i64)>> {
        let mut transaction = self.begin().await?;

        // The lock keeps new invocations from being queued meanwhile.
        let lock = query_as::<_, (i64, i64)>(
            "UPDATE functions SET failed = failed WHERE org = $1 AND name = $2 RETURNING unfinished + delayed, failed",
        );
        let counts = lock.bind(&function.org).bind(&function.name).fetch_optional(&mut *transaction).await?;
        if force {
            Self::remove_sessions_of(&mut transaction, function).await?;
        } else if let Some((unfinished, failed)) = counts {
            let unfinished = unfinished + Self::count_unreported_successes(&mut transaction, function).await?;
            if unfinished + failed > 0 {
                return Ok(Some((unfinished, failed)));
            }
        }

        Self::remove_snapshots_of(&mut transaction, function).await?;
        Self::remove_versions(&mut transaction, function, i64::MAX).await?;
        Self::remove_history_of(&mut transaction, function).await?;
        let delete = query("DELETE FROM functions WHERE org = $1 AND name = $2");
        delete.bind(&function.org).bind(&function.name).execute(&mut *transaction).await?;
        transaction.commit().await.map(|()| None)
    }

    /// Counts the function's invocations that have succeeded, and whose callbacks have yet to be sent.
    async fn count_unreported_successes(transaction: &mut Transaction, function: &FunctionKey) -> Result<i64> {
        let count = query_scalar(
            "SELECT count(*) FROM callbacks c WHERE lane = $1 AND ended_at = 0 AND EXISTS
                 (SELECT 1 FROM invocations i WHERE i.id = c.invocation AND i.state = 'succeeded')",
        );
        count.bind(CallbackLane::of_function(function).0).fetch_one(&mut **transaction).await
    }

    async fn remove_sessions_of(transaction: &mut Transaction, function: &FunctionKey) -> Result<()> {
        let delete = query(
            "DELETE FROM sandboxes WHERE org = $1 AND function_name = $2 RETURNING id, org, function_name, session",
        );
        for row in delete.bind(&function.org).bind(&function.name).fetch_all(&mut **transaction).await? {
            let no_cause = None;
            EventSubject::read(&row)?.announce(transaction, EventType::SandboxDeleted, no_cause).await?;
        }
        Ok(())
    }

    async fn make_current(
        transaction: &mut Transaction,
        function: &FunctionKey,
        number: i64,
        is_rollback: bool,
    ) -> Result<()> {
        let upsert = query(
            "INSERT INTO functions (org, name, current_version) VALUES ($1, $2, $3)
             ON CONFLICT (org, name) DO UPDATE SET current_version = excluded.current_version",
        );
        upsert.bind(&function.org).bind(&function.name).bind(number).execute(&mut **transaction).await?;

        let data = json!({"function": function.name, "version": number, "rollback": is_rollback});
        transaction.add_event(&function.org, EventType::FunctionDeployed, data).await
    }

    /// Removes the versions numbered `up_to` or lower, except those that a sandbox or a snapshot still uses.
    async fn remove_versions(transaction: &mut Transaction, function: &FunctionKey, up_to: i64) -> Result<()> {
        let delete = "DELETE FROM versions WHERE org = $1 AND function_name = $2 AND number <= $3
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE org = $1 AND function_name = $2 AND version = number)
             AND NOT EXISTS (SELECT 1 FROM snapshots WHERE org = $1 AND function_name = $2 AND version = number)
             RETURNING code, base";
        let delete = query_as::<_, (String, String)>(delete).bind(&function.org).bind(&function.name).bind(up_to);
        for (code, base) in delete.fetch_all(&mut **transaction).await? {
            Self::mark_dead(transaction, &code).await?;
            Self::mark_dead(transaction, &base).await?;
        }
        Ok(())
    }
}
