//! The host's side of a live sandbox's change log: it fetches deltas from the guest, and commits them.
//!
//! A sandbox's committed files are the change log in its last snapshot, followed by its rows in the table `deltas`.
//! Each delta builds on the one before, so they are fetched one at a time and committed in order. A small delta becomes
//! a row. A large one can only become part of a snapshot, which the sandbox's actor takes.

mod delta;
pub(super) mod rows;

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use hearth_db::SandboxRecord;
use hearth_link::changes::{DeltaRequest, Whole};
use hearth_pool::Sandbox;
use parking_lot::Mutex;
use tokio::sync::MutexGuard;

use self::delta::Delta;
use crate::error::{Code, Result};
use crate::failpoint;
use crate::services::Services;

/// The rows are folded into a snapshot each time that they have grown by this much, before compression.
const FOLD_EVERY_BYTES: u64 = 32 << 20;
/// If folding keeps failing, no more rows than this are added.
const MAX_ROW_BYTES: u64 = 8 * FOLD_EVERY_BYTES;
/// With this many deltas uncommitted, the next one is whole, and replaces them.
const MAX_UNCOMMITTED: usize = 32;

/// The change log of one set of processes.
pub(super) struct FileLog {
    services: Arc<Services>,
    sandbox: Arc<Sandbox>,
    org: String,
    id: String,
    pub epoch: i64,
    /// Whoever fetches or commits a delta holds this.
    turn: tokio::sync::Mutex<Access>,
    state: Mutex<State>,
}

#[derive(PartialEq)]
enum Access {
    Open,
    Closed,
}

struct State {
    last_number: i64,
    /// The number of the last whole delta, if no snapshot that the sandbox wakes from holds it yet.
    last_whole: Option<i64>,
    /// Whether the guest's next delta cannot build on what the host has.
    needs_whole: bool,
    /// How many notices the guest had sent before the last delta was fetched. This is `None` while one is fetched.
    fetched_notices: Option<u64>,
    /// The deltas that are neither a row nor in a snapshot that the sandbox wakes from, oldest first.
    uncommitted: Vec<Arc<Delta>>,
    /// The size of all rows that have ever been added, and of those among them that have been folded.
    added_row_bytes: u64,
    folded_row_bytes: u64,
}

/// What a commit has left for the actor to do.
pub(super) enum Remainder {
    Nothing,
    /// Everything is committed, but the rows should be folded into a snapshot.
    Fold,
    /// The deltas up to this number are committed only once a snapshot holds them.
    Snapshot(i64),
}

/// The log up to one delta, for a snapshot to hold.
pub(super) struct LogPoint {
    pub number: i64,
    /// Whether this is only the part that follows the log in the sandbox's last snapshot.
    pub continues_snapshot: bool,
    rows: RangeInclusive<i64>,
    uncommitted: Vec<Arc<Delta>>,
    added_row_bytes: u64,
}

/// The right to fetch deltas. Nothing is committed for as long as this is held.
pub(super) struct Turn<'a> {
    log: &'a FileLog,
    _guard: MutexGuard<'a, Access>,
}

impl FileLog {
    /// Returns the log of processes that have just started under `record`. `last_number` is that of the sandbox's last
    /// committed delta. `continues_log` means that the guest has come out of the last snapshot, and so knows its log.
    pub fn new(
        services: &Arc<Services>,
        sandbox: &Arc<Sandbox>,
        record: &SandboxRecord,
        last_number: i64,
        continues_log: bool,
    ) -> Arc<Self> {
        let state = State {
            last_number,
            last_whole: None,
            needs_whole: !continues_log,
            fetched_notices: None,
            uncommitted: Vec::new(),
            added_row_bytes: 0,
            folded_row_bytes: 0,
        };
        Arc::new(Self {
            services: services.clone(),
            sandbox: sandbox.clone(),
            org: record.org.clone(),
            id: record.id.clone(),
            epoch: record.epoch,
            turn: tokio::sync::Mutex::new(Access::Open),
            state: Mutex::new(state),
        })
    }

    /// Returns whether everything is committed that the guest's first `notices` stand for.
    pub fn has_committed(&self, notices: u64) -> bool {
        let state = self.state.lock();
        state.fetched_notices >= Some(notices) && state.uncommitted.is_empty()
    }

    pub fn last_number(&self) -> i64 {
        self.state.lock().last_number
    }

    /// Waits until nobody else is fetching or committing.
    pub async fn take_turn(&self) -> Result<Turn<'_>> {
        let access = self.turn.lock().await;
        if *access == Access::Closed {
            return Err(Code::Unavailable.because("the sandbox has ended"));
        }
        Ok(Turn { log: self, _guard: access })
    }

    /// Waits for a commit that is under way, and refuses any later one. Whoever then wakes the sandbox sees all rows.
    pub async fn close(&self) {
        *self.turn.lock().await = Access::Closed;
    }

    /// Commits what the guest's first `notices` stand for. Those who wait for the same turn share one commit. The
    /// commit goes on if the caller stops waiting.
    pub async fn commit_detached(self: &Arc<Self>, notices: u64) -> Result<Remainder> {
        let log = self.clone();
        self.services.tasks.run_detached(async move { log.commit(notices).await }).await
    }

    /// Fetches the next delta without committing it, and returns whether any delta is uncommitted. The fetch goes on if
    /// the caller stops waiting.
    pub async fn fetch_detached(self: &Arc<Self>) -> Result<bool> {
        let log = self.clone();
        let fetch = async move {
            log.take_turn().await?.fetch(DeltaRequest { includes_tmp: false, whole: Whole::No }).await?;
            Ok(log.oldest_uncommitted().is_some())
        };
        self.services.tasks.run_detached(fetch).await
    }

    async fn commit(&self, notices: u64) -> Result<Remainder> {
        let turn = self.take_turn().await?;
        if self.state.lock().fetched_notices < Some(notices) {
            turn.fetch(DeltaRequest { includes_tmp: false, whole: Whole::No }).await?;
            failpoint::reach("commit-fetched").await?;
        }

        let mut remainder = Remainder::Nothing;
        while let Some(delta) = self.oldest_uncommitted() {
            let row_bytes = self.unfolded_row_bytes();
            let Some(content) = delta.row_content().filter(|_| row_bytes < MAX_ROW_BYTES) else {
                return Ok(Remainder::Snapshot(self.state.lock().last_number));
            };
            self.services.db.add_delta(&self.org, &self.id, self.epoch, delta.number, content).await?;
            failpoint::reach("commit-written").await?;
            // Without this, a sandbox that keeps dying before its first snapshot would gather rows without limit.
            if delta.is_whole && delta.number > 1 {
                self.services.db.remove_deltas_before(&self.id, delta.number).await?;
            }

            let mut state = self.state.lock();
            state.uncommitted.retain(|other| other.number > delta.number);
            state.added_row_bytes += delta.bytes;
            if (row_bytes + delta.bytes) / FOLD_EVERY_BYTES > row_bytes / FOLD_EVERY_BYTES {
                remainder = Remainder::Fold;
            }
        }
        Ok(remainder)
    }

    fn oldest_uncommitted(&self) -> Option<Arc<Delta>> {
        self.state.lock().uncommitted.first().cloned()
    }

    fn unfolded_row_bytes(&self) -> u64 {
        let state = self.state.lock();
        state.added_row_bytes - state.folded_row_bytes
    }

    /// Returns whether the next snapshot would have to continue the log in the last one.
    pub fn depends_on_snapshot(&self) -> bool {
        let state = self.state.lock();
        !state.needs_whole && state.last_whole.is_none()
    }

    /// Makes the next delta whole, because the earlier ones cannot be built on.
    pub fn begin_anew(&self) {
        self.state.lock().needs_whole = true;
    }

    /// Writes the deltas of `point` into the new file `path`.
    pub async fn write(&self, point: &LogPoint, path: &Path) -> Result<()> {
        let count = rows::append(&self.services.db, &self.id, point.rows.clone(), path).await?;
        if count != point.rows.clone().count() {
            // A snapshot holds these rows already, and only the answer to its commit was lost.
            self.begin_anew();
            return Err(Code::Unavailable.because("the database lost track of the last snapshot; try again"));
        }
        let deltas = point.uncommitted.clone();
        let path = path.to_owned();
        Ok(crate::blocking(move || deltas.iter().try_for_each(|delta| delta.append_to(&path))).await?)
    }

    /// Notes that the sandbox now wakes from a snapshot that holds `point`.
    pub fn on_saved(&self, point: &LogPoint) {
        let mut state = self.state.lock();
        state.uncommitted.retain(|delta| delta.number > point.number);
        state.last_whole.take_if(|number| *number <= point.number);
        state.folded_row_bytes = point.added_row_bytes;
    }
}

impl Turn<'_> {
    /// Fetches the guest's next delta, and adds it to the uncommitted ones unless it is empty. This is not cancel safe.
    pub async fn fetch(&self, mut request: DeltaRequest) -> Result<()> {
        let FileLog { services, sandbox, state, .. } = self.log;
        let notices = sandbox.change_notices();
        let number = {
            let mut state = state.lock();
            let uncommitted_bytes: u64 = state.uncommitted.iter().map(|delta| delta.bytes).sum();
            let has_too_much =
                state.uncommitted.len() >= MAX_UNCOMMITTED || uncommitted_bytes > sandbox.max_saved_bytes();
            if state.needs_whole || has_too_much {
                request.whole = Whole::Yes;
            }
            // These stay as they are if the delta is lost on its way.
            state.needs_whole = true;
            state.fetched_notices = None;
            state.last_number + 1
        };

        let delta = Delta::fetch(sandbox, &services.storage, request, number).await?;

        let mut state = state.lock();
        state.needs_whole = false;
        state.fetched_notices = Some(notices);
        if delta.is_whole {
            state.uncommitted.clear();
            state.last_whole = Some(number);
        }
        if delta.bytes > 0 {
            state.last_number = number;
            state.uncommitted.push(Arc::new(delta));
        }
        Ok(())
    }

    /// Returns the log as far as it has been fetched. The sandbox's last snapshot holds it up to `saved_delta`.
    pub fn point(&self, saved_delta: i64) -> LogPoint {
        let state = self.log.state.lock();
        let first_row = state.last_whole.unwrap_or(saved_delta + 1);
        let last_row = state.uncommitted.first().map_or(state.last_number, |delta| delta.number - 1);
        LogPoint {
            number: state.last_number,
            continues_snapshot: state.last_whole.is_none(),
            rows: first_row..=last_row,
            uncommitted: state.uncommitted.clone(),
            added_row_bytes: state.added_row_bytes,
        }
    }
}
