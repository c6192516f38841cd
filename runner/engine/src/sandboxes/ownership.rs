//! Finds the host that owns a sandbox, and keeps this host's table in agreement with the database, which decides that.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hearth_db::{RecordedState, SandboxOwner};
use tokio::time::{Instant, sleep};

use super::actor::SandboxActor;
use super::handle::SandboxHandle;
use super::records::session_key;
use super::registry::Sandboxes;
use super::requests::Change;
use crate::cluster::Cluster;
use crate::error::{Code, ForwardTarget, Result};

/// How often the database is asked about a sandbox that is between two hosts.
const POLL_EVERY: Duration = Duration::from_millis(200);

/// Where a kept sandbox is.
pub enum Location {
    Here(Arc<SandboxHandle>),
    /// The sandbox is on the host with this id.
    OtherHost(String),
    /// There is no such sandbox.
    Nowhere,
}

impl Sandboxes {
    /// Returns the sandbox or session that `target` names. Fails with `target` if another host owns it.
    pub(super) async fn find(self: &Arc<Self>, target: ForwardTarget) -> Result<Option<Arc<SandboxHandle>>> {
        let Some(cluster) = &self.services.cluster else { return Ok(self.find_here(&target)) };
        if let Some(handle) = self.find_here(&target)
            && !handle.has_left()
        {
            cluster.host_lease.check()?;
            return Ok(Some(handle));
        }
        if cluster.known_owner(&target).await.is_some() {
            return Err(target.into());
        }
        // The box keeps this rare path from enlarging the future of every request.
        match Box::pin(self.locate(cluster, &target)).await? {
            Location::Here(handle) => Ok(Some(handle)),
            Location::OtherHost(_) => Err(target.into()),
            Location::Nowhere => Ok(None),
        }
    }

    /// Asks the database where a sandbox is. If its owner's lease has ended, this host takes it over.
    pub async fn locate(self: &Arc<Self>, cluster: &Cluster, target: &ForwardTarget) -> Result<Location> {
        let db = &self.services.db;
        let began = Instant::now();
        cluster.owners.invalidate(target).await;
        while began.elapsed() < 2 * cluster.settings.lease {
            cluster.host_lease.check()?;
            let recorded = match target {
                ForwardTarget::Sandbox(id) => db.sandbox_owner(id).await?,
                ForwardTarget::Session(function, name) => db.session_owner(function, name).await?,
                ForwardTarget::HostWithRoom(_) | ForwardTarget::Host(_) => None,
            };
            let Some(SandboxOwner { sandbox, owner, has_lease }) = recorded else { return Ok(Location::Nowhere) };
            if owner != db.node && has_lease {
                cluster.owners.insert(target.clone(), owner.clone()).await;
                return Ok(Location::OtherHost(owner));
            }

            let sandboxes = self.clone();
            let may_take_over = owner != db.node && cluster.may_take_from(&owner);
            let acquire = async move {
                if may_take_over {
                    let limit = 1;
                    sandboxes.services.db.take_over(&owner, Some(&sandbox), limit).await?;
                }
                sandboxes.load_if_owned(&sandbox).await
            };
            match self.services.tasks.run_detached(acquire).await? {
                Some(handle) if !handle.has_left() => return Ok(Location::Here(handle)),
                _ => sleep(POLL_EVERY).await,
            }
        }
        Err(Code::Unavailable.because("the sandbox is passing from one host to another; try again"))
    }

    /// Returns the sandbox if the database says that it is this host's, and starts its actor if it has none yet.
    async fn load_if_owned(self: &Arc<Self>, id: &str) -> Result<Option<Arc<SandboxHandle>>> {
        let _no_registrations = self.registering.write().await;
        // An actor that gives its sandbox away changes the database first, and leaves the table afterwards. So if the
        // table lacks the sandbox, the record that is read below cannot be from before such a change.
        if let Some(handle) = self.find_here(&ForwardTarget::Sandbox(id.into())) {
            return Ok(Some(handle));
        }
        let db = &self.services.db;
        let Some(mut record) = db.sandbox(id).await?.filter(|record| record.owner == db.node) else { return Ok(None) };

        // A sandbox that is neither suspended nor known to have failed was live on a host that has vanished.
        let was_lost = record.state != RecordedState::Suspended && record.notices.failure.is_none();
        if record.state != RecordedState::Suspended {
            record.state = RecordedState::Failed;
        }
        // Queued invocations may have been waiting for the session to have an owner.
        if let Some(cluster) = &self.services.cluster
            && let Some((function, _name)) = session_key(&record)
        {
            cluster.notify_queue(&function);
        }

        let actor = SandboxActor::new(self, record);
        actor.handle.shared.lock().is_record_stale = was_lost;
        let handle = actor.spawn();
        self.continue_work(handle.clone());
        Ok(Some(handle))
    }

    /// Makes the table agree with the database. Once this returns, no request can reach a sandbox here that another
    /// host owns.
    pub(crate) async fn reconcile(self: &Arc<Self>) -> Result<()> {
        let handles = self.all_here();
        let mut recorded_epochs: HashMap<_, _> = self.services.db.own_epochs().await?.into_iter().collect();
        for handle in handles {
            // A wake raises the epoch in the database a moment before it does here, so a lead of one is normal. A lead
            // of two means that the sandbox went to another host and has come back.
            let is_current = recorded_epochs.remove(&handle.id).is_some_and(|epoch| epoch <= handle.record().epoch + 1);
            if !is_current && !handle.has_left() {
                self.services.egress.block_sandbox(&handle.id);
                handle.mark_leaving();
            }
        }
        // The sandboxes that remain were handed to this host.
        for id in recorded_epochs.keys() {
            self.load_if_owned(id).await?;
        }
        Ok(())
    }

    /// Has the actor of each sandbox that is not suspended write what it could not write while the database was out of
    /// reach.
    pub(crate) fn catch_up(&self) {
        for handle in self.all_here() {
            if handle.recorded_state() != RecordedState::Suspended {
                self.services.tasks.spawn(async move { drop(handle.change(Change::CatchUp).await) });
            }
        }
    }
}
