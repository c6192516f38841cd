//! Keeps the audit log. An entry is written before its change begins, so no change can be made without one.

use std::time::Duration;

use hearth_db::{AuditEntry, AuditFilter, Db};
use hearth_model::clock;

use crate::error::Result;

const RETENTION_MILLIS: i64 = 90 * 24 * 3_600_000;
/// Each kind has its own limit, so that many sandboxes cannot push the change of a secret out of the log.
const MAX_ENTRIES_PER_KIND: i64 = 100_000;
const PRUNE_EVERY: Duration = Duration::from_secs(600);

/// The audit log of all orgs.
#[derive(Clone)]
pub struct AuditLog {
    db: Db,
}

impl AuditLog {
    pub(crate) fn new(db: Db) -> Self {
        Self { db }
    }

    /// Writes the entry of a change that is about to begin. If this fails, the change must not be made.
    pub async fn begin(&self, entry: &AuditEntry) -> Result<()> {
        Ok(self.db.put_audit_entry(entry).await?)
    }

    /// Completes the entry of a change that has ended. If that fails, the entry's outcome stays unknown.
    pub async fn finish(&self, entry: &AuditEntry) {
        let _ = self.db.put_audit_entry(entry).await;
    }

    /// Removes the entry of a request that has changed nothing. If that fails, the entry's outcome stays unknown.
    pub async fn discard(&self, entry: &AuditEntry) {
        let _ = self.db.remove_audit_entry(&entry.id).await;
    }

    /// Returns up to `limit` of an org's entries, newest first.
    pub async fn entries(&self, org: &str, filter: &AuditFilter, limit: usize) -> Result<Vec<AuditEntry>> {
        Ok(self.db.audit_entries(org, filter, limit as i64).await?)
    }

    /// Removes the entries that are past their retention, at intervals. Never returns.
    pub(crate) async fn run_pruning(self) {
        loop {
            // The next round repeats a round that has failed.
            if let Err(error) = self.db.prune_audit_log(clock::now() - RETENTION_MILLIS, MAX_ENTRIES_PER_KIND).await {
                tracing::info!("old entries stay in the audit log for now: {error}");
            }
            tokio::time::sleep(PRUNE_EVERY).await;
        }
    }
}
