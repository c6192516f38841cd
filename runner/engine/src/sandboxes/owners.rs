//! Which host has a sandbox. The table holds this host's own, and the database decides which those are.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hearth_db::{Holding, SandboxRecord, State};
use tokio::time::{Instant, sleep};

use super::{Change, SandboxHandle, Sandboxes, session_key};
use crate::cluster::Cluster;
use crate::error::{Code, ForwardTarget, Result};

const ASK_EVERY: Duration = Duration::from_millis(200);

pub enum Place {
    Here(Arc<SandboxHandle>),
    There(String),
    Nowhere,
}

impl Sandboxes {
    pub(super) fn own(&self, target: &ForwardTarget) -> Option<Arc<SandboxHandle>> {
        let table = self.table.lock();
        match target {
            ForwardTarget::Sandbox(id) => table.by_id.get(id).cloned(),
            ForwardTarget::Session(function, name) => table.sessions.get(&(function.clone(), name.clone())).cloned(),
            ForwardTarget::HostWithRoom(_) | ForwardTarget::Host(_) => None,
        }
    }

    /// Fails with the errand if another host has the sandbox.
    pub(super) async fn find(self: &Arc<Self>, target: ForwardTarget) -> Result<Option<Arc<SandboxHandle>>> {
        let Some(cluster) = &self.services.cluster else { return Ok(self.own(&target)) };
        if let Some(kept) = self.own(&target).filter(|kept| !kept.has_gone()) {
            return cluster.host_lease.check().map(|()| Some(kept));
        } else if cluster.known_owner(&target).await.is_some() {
            return Err(target.into());
        }
        match Box::pin(self.locate(cluster, &target)).await? {
            Place::Here(kept) => Ok(Some(kept)),
            Place::There(_) => Err(target.into()),
            Place::Nowhere => Ok(None),
        }
    }

    /// Asks the database, and takes the sandbox over if its owner's lease has ended.
    pub async fn locate(self: &Arc<Self>, cluster: &Cluster, target: &ForwardTarget) -> Result<Place> {
        let db = &self.services.db;
        let began = Instant::now();
        cluster.owners.invalidate(target).await;
        while began.elapsed() < 2 * cluster.settings.lease {
            cluster.host_lease.check()?;
            let holding = match target {
                ForwardTarget::Sandbox(id) => db.holding(id).await?,
                ForwardTarget::Session(function, name) => db.holding_of_session(function, name).await?,
                ForwardTarget::HostWithRoom(_) | ForwardTarget::Host(_) => None,
            };
            let Some(Holding { sandbox, owner, has_lease }) = holding else { return Ok(Place::Nowhere) };
            if owner != db.node && has_lease {
                cluster.owners.insert(target.clone(), owner.clone()).await;
                return Ok(Place::There(owner));
            }
            let all = self.clone();
            let may_take = owner != db.node && cluster.may_take_from(&owner);
            let fetch = async move {
                if may_take {
                    all.services.db.take_over(&owner, &sandbox, 1).await?;
                }
                all.take_up(&sandbox).await
            };
            match self.services.tasks.run_detached(fetch).await? {
                Some(kept) if !kept.has_gone() => return Ok(Place::Here(kept)),
                _ => sleep(ASK_EVERY).await,
            }
        }
        Err(Code::Unavailable.because("the sandbox is passing from one host to another; try again"))
    }

    /// Gives a keeper to a sandbox that the database says is this host's.
    async fn take_up(self: &Arc<Self>, id: &str) -> Result<Option<Arc<SandboxHandle>>> {
        let _alone = self.arriving.write().await;
        // A keeper changes the database before it leaves the table, so what is read after this is not from before that.
        if let Some(kept) = self.own(&ForwardTarget::Sandbox(id.into())) {
            return Ok(Some(kept));
        }
        let db = &self.services.db;
        let Some(mut record) = db.sandbox(id).await?.filter(|record| record.owner == db.node) else { return Ok(None) };
        let is_lost = record.state != State::Suspended && record.news.failure.is_none();
        if is_lost {
            (record.state, record.news.failure) = (State::Failed, Some("its host was lost".into()));
        }
        let was_working = record.news.was_working;
        if let Some((cluster, (function, _))) = self.services.cluster.as_ref().zip(session_key(&record)) {
            cluster.ring_for(&function);
        }
        let keeper = self.keeper(record);
        keeper.kept.shared.lock().news.was_working = false;
        keeper.kept.shared.lock().is_unrecorded = is_lost;
        let kept = self.launch(keeper);
        if was_working {
            let kept = kept.clone();
            self.services.tasks.spawn(async move { drop(kept.enter().await) });
        }
        Ok(Some(kept))
    }

    /// Makes the table agree with the database. Once it returns, no sandbox that is another's can be reached here.
    pub async fn reconcile(self: &Arc<Self>) -> Result<()> {
        let before = self.everyone();
        let mut epochs: HashMap<_, _> = self.services.db.own_epochs().await?.into_iter().collect();
        for kept in before {
            // A wake raises the epoch in the database first. To have left and come back raises it twice.
            if epochs.remove(&kept.id).is_none_or(|epoch| epoch > kept.record().epoch + 1) && !kept.has_gone() {
                self.services.egress.bar_sandbox(&kept.id);
                kept.mark_gone();
            }
        }
        for id in epochs.keys() {
            self.take_up(id).await?;
        }
        Ok(())
    }

    /// After the database was out of reach: has each keeper record what it could not.
    pub fn catch_up(&self) {
        for kept in self.everyone().into_iter().filter(|kept| kept.record().state != State::Suspended) {
            self.services.tasks.spawn(async move { drop(kept.change(Change::CatchUp).await) });
        }
    }

    /// All of an org's, on every host, in the order of their ids.
    pub async fn records(&self, org: &str) -> Result<Vec<SandboxRecord>> {
        let mut records: Vec<_> = self.list(org).iter().map(|kept| kept.record()).collect();
        if self.services.cluster.is_some() {
            records.splice(..0, self.services.db.others_sandboxes(org).await?);
            records.sort_by(|one, other| one.id.cmp(&other.id));
            records.dedup_by(|one, other| one.id == other.id);
        }
        Ok(records)
    }
}
