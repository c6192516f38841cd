//! What happens to many kept sandboxes at once: the server starts or stops, a host drains, or a function is removed.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use hearth_db::{RecordedState, SandboxRecord};
use hearth_model::FunctionKey;
use hearth_runtime::Instance;
use tokio::time::{Instant, sleep};

use super::actor::SandboxActor;
use super::handle::SandboxHandle;
use super::registry::Sandboxes;
use super::requests::Change;
use crate::builds::Builds;
use crate::cluster::Cluster;
use crate::error::{Code, Error, Result};
use crate::functions::Functions;
use crate::services::Services;

/// This long after a host has begun to drain, requests that are still in its sandboxes are cut off.
const CUT_OFF_AFTER: Duration = Duration::from_secs(120);
/// After this long, a draining host gives up on the sandboxes that it could not move.
const GIVE_UP_AFTER: Duration = Duration::from_secs(480);
/// How long the first round of moves waits for a busy sandbox. Each further round waits twice as long.
const FIRST_MOVE_TIMEOUT: Duration = Duration::from_millis(500);
const PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_millis(500);
/// A sandbox takes no requests while it moves, so only a few move at a time.
const MOVES_AT_ONCE: usize = 8;

impl Sandboxes {
    /// Starts an actor for each of this host's `records`. `orphans` holds, by id, the processes that an earlier server
    /// left running for those records.
    pub(crate) async fn open(
        services: Arc<Services>,
        functions: Arc<Functions>,
        builds: Arc<Builds>,
        logs_folder: PathBuf,
        records: Vec<SandboxRecord>,
        mut orphans: HashMap<String, Box<dyn Instance>>,
    ) -> Result<Arc<Self>> {
        // An earlier server may have died in the middle of a fork.
        services.db.release_held_snapshots(None).await?;
        let sandboxes = Arc::new(Self::new(services, functions, builds, logs_folder));

        let starts = records.into_iter().map(|record| {
            let orphan = orphans.remove(&record.id);
            sandboxes.resume_actor(record, orphan)
        });
        for outcome in join_all(starts).await {
            outcome?;
        }
        sandboxes.services.tasks.spawn_until_closing(sandboxes.clone().upgrade_after_deploys());
        sandboxes.services.tasks.spawn_until_closing(sandboxes.clone().sample_usage());
        sandboxes.follow_template_tags().await?;
        Ok(sandboxes)
    }

    /// Starts the actor of a sandbox that an earlier server left. If the sandbox was live, `orphan` is adopted first.
    async fn resume_actor(self: &Arc<Self>, record: SandboxRecord, orphan: Option<Box<dyn Instance>>) -> Result<()> {
        let mut actor = SandboxActor::new(self, record.clone());
        if record.state.is_live() {
            actor.adopt(record, orphan).await?;
        }
        self.continue_work(actor.spawn());
        Ok(())
    }

    /// Wakes a sandbox whose work a stop or a move has interrupted, so that the work goes on without a request.
    pub(super) fn continue_work(&self, handle: Arc<SandboxHandle>) {
        let mut shared = handle.shared.lock();
        if std::mem::take(&mut shared.notices.was_working) {
            shared.is_record_stale = true;
            drop(shared);
            self.services.tasks.spawn(async move { drop(handle.enter().await) });
        }
    }

    /// Suspends every sandbox, as the server stops. One that cannot be saved is left paused, for the next server to
    /// adopt.
    pub(crate) async fn suspend_all(&self) {
        let suspend = async |handle: &Arc<SandboxHandle>| {
            handle.note_interrupted_work();
            if let Err(error) = handle.change(Change::Suspend).await
                && handle.change(Change::Pause).await.is_ok()
                && handle.recorded_state() == RecordedState::Paused
            {
                tracing::warn!(sandbox = handle.id, "left paused for the next start: {error}");
            }
        };
        join_all(self.all_here().iter().map(suspend)).await;
    }

    /// Moves all sandboxes to other hosts, for as long as this host drains and another takes work.
    ///
    /// It works in rounds. A busy sandbox is passed over at first and waited for longer in each round, so that one long
    /// request holds up the other sandboxes as little as possible.
    pub(crate) async fn hand_over_all(&self, cluster: &Cluster) {
        let began = Instant::now();
        let mut round_timeout = FIRST_MOVE_TIMEOUT;
        while let handles = self.all_here()
            && !handles.is_empty()
            && can_hand_over(cluster)
            && began.elapsed() < GIVE_UP_AFTER
        {
            let moves: Vec<_> =
                handles.into_iter().map(|handle| try_move(cluster, handle, began, round_timeout)).collect();
            // Counting only drives the moves to their end.
            stream::iter(moves).buffer_unordered(MOVES_AT_ONCE).count().await;
            if !self.all_here().is_empty() {
                sleep(PAUSE_BETWEEN_ROUNDS).await;
            }
            round_timeout = CUT_OFF_AFTER.min(round_timeout * 2);
        }
    }

    /// Removes a function. Its sessions and their named snapshots prevent that, unless `force` has them deleted too.
    pub(crate) async fn remove_function(&self, function: FunctionKey, force: bool) -> Result<()> {
        if !force {
            self.refuse_if_sessions_remain(&function).await?;
            return self.functions.remove(function, force).await;
        }

        // Failures are ignored: such a session is either deleted already, or its record goes with the function's.
        join_all(self.sessions_here(&function).iter().map(|session| session.change(Change::Delete))).await;
        self.functions.remove(function.clone(), force).await?;

        // Callers may have made new sessions meanwhile. Their records went with the function, so their actors must end.
        // Taking the lock for a moment waits until all of those sessions are in the table.
        drop(self.registering.write().await);
        let end_if_unrecorded = async |session: &Arc<SandboxHandle>| {
            if matches!(self.services.db.sandbox(&session.id).await, Ok(None)) {
                session.mark_leaving();
                session.commands.closed().await;
            }
        };
        join_all(self.sessions_here(&function).iter().map(end_if_unrecorded)).await;
        Ok(())
    }

    async fn refuse_if_sessions_remain(&self, function: &FunctionKey) -> Result<()> {
        let records = self.records(&function.org).await?;
        let sessions = records.iter().filter(|record| runs(record, function)).count();
        let snapshots = self.services.db.count_named_snapshots(function).await?;
        if sessions == 0 && snapshots == 0 {
            return Ok(());
        }
        Err(Code::Conflict.because(format!(
            "the function has {sessions} sessions and {snapshots} named snapshots; to delete those too, add `--force` \
             or `?force=true`"
        )))
    }

    pub(super) fn sessions_here(&self, function: &FunctionKey) -> Vec<Arc<SandboxHandle>> {
        self.list_here(&function.org).into_iter().filter(|handle| runs(&handle.record(), function)).collect()
    }
}

fn runs(record: &SandboxRecord, function: &FunctionKey) -> bool {
    record.function().is_some_and(|(key, _version)| key == *function)
}

fn can_hand_over(cluster: &Cluster) -> bool {
    let memory_needed = 0;
    cluster.is_draining() && cluster.host_lease.is_held() && cluster.host_for_sandbox(None, memory_needed).is_some()
}

/// Tries once to move a sandbox. `began` is when the host began to drain.
async fn try_move(cluster: &Cluster, handle: Arc<SandboxHandle>, began: Instant, round_timeout: Duration) {
    if !can_hand_over(cluster) {
        return;
    }
    let until_cut_off = CUT_OFF_AFTER.saturating_sub(began.elapsed());
    let timeout = if until_cut_off.is_zero() { None } else { Some(round_timeout.min(until_cut_off)) };
    // Only a failure of the store or the database is logged, and not a sandbox that is merely busy.
    if let Err(error @ Error::Failed { code: Code::Unavailable, .. }) = handle.change(Change::Move(timeout)).await {
        tracing::warn!(sandbox = handle.id, "not moved yet: {error}");
    }
}
