//! Makes copies of a sandbox. They begin as suspended sandboxes that share one snapshot.

use std::sync::Arc;

use hearth_db::{Retention, SnapshotKind, SnapshotRecord};
use hearth_model::clock;
use hearth_model::config::CopyOf;

use super::SandboxActor;
use crate::error::Result;
use crate::failpoint;
use crate::sandboxes::handle::{Command, Reply, SandboxHandle};
use crate::sandboxes::records::record_from_snapshot;
use crate::sandboxes::requests::Fork;

impl SandboxActor {
    /// Serves this fork and all others that are waiting, from one capture. That capture begins after each of them was
    /// asked for, so no copy lacks anything that its caller had seen.
    pub(super) async fn fork(&mut self, first: Fork, reply: Reply<Vec<Arc<SandboxHandle>>>) {
        let mut forks = vec![(first, reply)];
        forks.extend(self.take_matching(|command| match command {
            Command::Fork(fork, reply) => Ok((fork, reply)),
            other => Err(other),
        }));
        let needs_memory = forks.iter().any(|(fork, _)| fork.kind == SnapshotKind::Full);
        let snapshot =
            self.snapshot_for_forks(if needs_memory { SnapshotKind::Full } else { SnapshotKind::Disk }).await;

        for (fork, reply) in forks {
            let outcome = match &snapshot {
                Ok(snapshot) => self.create_forks(fork, snapshot).await,
                Err(error) => Err(error.clone()),
            };
            let _ = reply.send(outcome);
        }
        if let Ok(snapshot) = snapshot {
            // The copies' records keep the snapshot alive from here on. If this fails, the server's next start does it.
            let _ = self.services.db.release_held_snapshots(Some(&snapshot.object.id)).await;
        }
    }

    /// A new snapshot is held, which keeps it from being collected before any copy refers to it.
    async fn snapshot_for_forks(&mut self, kind: SnapshotKind) -> Result<SnapshotRecord> {
        if let Some(snapshot) = self.up_to_date_snapshot(kind) {
            return Ok(snapshot);
        }
        let capture = self.wake_and_capture(kind).await?;
        self.store_and_cache(capture, Retention::Held, None).await
    }

    async fn create_forks(&self, fork: Fork, snapshot: &SnapshotRecord) -> Result<Vec<Arc<SandboxHandle>>> {
        failpoint::reach("fork-saved").await?;
        // The settings are the source's current ones, as its timers, labels or rules may be newer than the snapshot.
        let mut settings = self.handle.record().spec.settings;
        settings.term = fork.term.map(|term| term.begun(clock::now()));
        settings.copy_of = Some(CopyOf { sandbox: self.handle.id.clone(), snapshot: snapshot.object.id.clone() });

        let mut records = Vec::new();
        for _ in 0..fork.count {
            let mut record = record_from_snapshot(&self.services.db.node, snapshot, fork.kind);
            record.session = fork.session.clone();
            record.spec.settings = settings.clone();
            records.push(record);
        }
        let copies = self.sandboxes.register_suspended(records).await?;
        let _ = failpoint::reach("fork-recorded").await;
        Ok(copies)
    }
}
