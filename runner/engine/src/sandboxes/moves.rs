//! A sandbox's way to another host: suspended here, given away in the database, and woken there from the store.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use hearth_db::{SandboxRecord, SnapshotRecord, State, WakesFrom};
use hearth_runtime::Fingerprint;
use tokio::time::{Instant, sleep};

use super::actor::SandboxActor;
use super::{Change, Sandboxes};
use crate::cluster::Cluster;
use crate::error::{Code, ForwardTarget, Result};
use crate::storage::About;

/// After this, requests that are still in a sandbox are cut off.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(120);
/// After this, a host that stops gives up on those that could not be moved.
const GIVE_UP_AFTER: Duration = Duration::from_secs(480);
const FIRST_TIMEOUT: Duration = Duration::from_millis(500);
/// Each has its door shut meanwhile.
const MOVES_AT_ONCE: usize = 8;

impl Sandboxes {
    /// For as long as this host drains, and another takes work. A busy sandbox is passed over at first, and waited for
    /// longer in each round, so that a long request holds up others as little as it can.
    pub async fn hand_over_all(&self, cluster: &Cluster) {
        let began = Instant::now();
        let mut timeout = FIRST_TIMEOUT;
        let may_go_on = || cluster.is_draining() && cluster.host_lease.holds() && cluster.host_for(None, 0).is_some();
        while let all = self.everyone()
            && !all.is_empty()
            && may_go_on()
            && began.elapsed() < GIVE_UP_AFTER
        {
            let moves = all.into_iter().map(|kept| async move {
                let left = DRAIN_TIMEOUT.saturating_sub(began.elapsed());
                if may_go_on()
                    && let Err(error) = kept.change(Change::Move((!left.is_zero()).then_some(timeout.min(left)))).await
                    && error.code() == Code::Unavailable
                    && !error.is_forward()
                {
                    tracing::warn!(sandbox = kept.id, "not moved yet: {error}");
                }
            });
            stream::iter(moves.collect::<Vec<_>>()).buffer_unordered(MOVES_AT_ONCE).count().await;
            if !self.everyone().is_empty() {
                sleep(FIRST_TIMEOUT).await;
            }
            timeout = DRAIN_TIMEOUT.min(timeout * 2);
        }
    }
}

impl SandboxActor {
    /// With `timeout`, it stays if requests are still in it after that long.
    pub async fn move_away(&mut self, timeout: Option<Duration>) -> Result<()> {
        let Some(cluster) = self.all.services.cluster.clone() else { return Ok(()) };
        if !self.drain_within(timeout.unwrap_or_default()).await && timeout.is_some() {
            self.reopen();
            return Err(Code::Conflict.because("the sandbox is busy"));
        }
        let was_working = self.state() == State::Running && self.kept.shared.lock().life.has_commands;
        self.suspend().await?;
        let mut record = self.kept.record();
        record.news.was_working |= was_working;
        let needs = self.needs(&record).await?;
        // One that no host can restore is still better off with an owner.
        let heir = cluster.host_for(needs.as_ref(), 0).or_else(|| cluster.host_for(None, 0));
        let heir = heir.ok_or_else(|| Code::Conflict.because("no other host takes work"))?;
        self.give_to(&heir, &record).await
    }

    async fn needs(&self, record: &SandboxRecord) -> Result<Option<Fingerprint>> {
        let Some(snapshot) = record.snapshot.as_ref().filter(|_| record.wakes_from == WakesFrom::Memory) else {
            return Ok(None);
        };
        match self.all.services.storage.about(&snapshot.object).await {
            Err(error @ hearth_store::Error::Io(_)) => Err(error.into()),
            about => Ok(about.ok().and_then(|about| About::fingerprint(&about))),
        }
    }

    /// Before a wake. Fails with an errand if it has gone to a host that is better placed: one that can restore it where
    /// this one cannot, or that has room where this one has neither room nor its pages.
    pub async fn seek_better_host(&mut self, snapshot: &SnapshotRecord, bytes: u64) -> Result<()> {
        let services = self.all.services.clone();
        let Some(cluster) = services.cluster.as_ref().filter(|_| !services.storage.has_image(&snapshot.object.id))
        else {
            return Ok(());
        };
        let record = self.kept.record();
        let (used, limit) = services.host.memory();
        let Some(needs) = self.needs(&record).await? else { return Ok(()) };
        let here = Fingerprint { build: needs.build.clone(), ..services.host.runtime().fingerprint().clone() };
        let heir = match needs.mismatch(&here) {
            Some(_) => cluster.host_for(Some(&needs), 0),
            None if used + bytes > limit || cluster.is_draining() => cluster.host_for(Some(&needs), bytes),
            None => None,
        };
        let Some(heir) = heir else { return Ok(()) };
        self.give_to(&heir, &record).await?;
        Err(ForwardTarget::Sandbox(record.id).into())
    }

    /// The keeper ends whatever comes of it. If the sandbox is still this host's, it gets a new one.
    async fn give_to(&mut self, heir: &str, record: &SandboxRecord) -> Result<()> {
        let services = self.all.services.clone();
        services.db.update_sandbox(record).await?;
        let outcome = services.db.hand_over(&record.id, heir).await;
        self.kept.mark_gone();
        if let Some(snapshot) = &record.snapshot {
            services.storage.forget_image(&snapshot.object.id).await;
        }
        self.depart().await;
        if outcome.is_err() || services.db.holding(&record.id).await?.is_some_and(|now| now.owner == services.db.node) {
            self.all.reconcile().await?;
        }
        Ok(outcome?)
    }

    /// A commit whose answer was lost may have given it a newer snapshot.
    pub async fn catch_up(&self) -> Result<()> {
        let db = &self.all.services.db;
        if let Some(recorded) = db.sandbox(&self.kept.id).await?.filter(|recorded| recorded.owner == db.node) {
            let mut shared = self.kept.shared.lock();
            (shared.record.snapshot, shared.is_unrecorded) = (recorded.snapshot, true);
        }
        Ok(())
    }
}
