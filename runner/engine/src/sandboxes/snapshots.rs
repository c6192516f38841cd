//! Looks up and deletes the snapshots of kept sandboxes. Their actors take them.

use hearth_db::{Retention, SnapshotRecord};

use super::registry::Sandboxes;
use crate::error::{Code, Result};

impl Sandboxes {
    pub async fn snapshot(&self, org: &str, id_or_name: &str) -> Result<SnapshotRecord> {
        self.services.db.snapshot(org, id_or_name).await?.ok_or_else(|| {
            Code::NotFound.because(format!("there is no snapshot {id_or_name:?}; `hearth snapshot list` shows them"))
        })
    }

    /// Returns up to `limit` of the org's snapshots whose ids come after `after`. An empty `sandbox` means any, and an
    /// empty `after` starts at the first.
    pub async fn snapshots(&self, org: &str, sandbox: &str, after: &str, limit: i64) -> Result<Vec<SnapshotRecord>> {
        Ok(self.services.db.snapshots(org, sandbox, after, limit).await?)
    }

    /// Deletes a snapshot that a user took, or one from before an upgrade. Its data stays in the store for as long as
    /// a sandbox would wake from it.
    pub async fn delete_snapshot(&self, org: &str, id_or_name: &str) -> Result<()> {
        let snapshot = self.snapshot(org, id_or_name).await?;
        let db = &self.services.db;
        if snapshot.retention != Retention::Named && !db.is_from_before_upgrade(&snapshot.object.id).await? {
            return Err(Code::Conflict.because("Hearth took this snapshot, and deletes it once no sandbox needs it"));
        }
        db.delete_snapshot(&snapshot.object.id).await?;

        // Each sandbox holds a copy of its last snapshot's record.
        for handle in self.list_here(org) {
            let record = &mut handle.shared.lock().record;
            record.before_upgrade.take_if(|id| *id == snapshot.object.id);
            if let Some(last) = &mut record.snapshot
                && last.object == snapshot.object
            {
                last.name = None;
                last.retention = Retention::Deleted;
            }
        }
        self.services.storage.collect_soon();
        Ok(())
    }
}
