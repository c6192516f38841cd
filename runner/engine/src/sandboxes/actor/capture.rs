//! Captures a sandbox: gets its files, and perhaps its memory, as of one instant. `save` puts the result in the store.

use hearth_db::{RecordedState, SnapshotKind};
use hearth_link::changes::{DeltaRequest, Whole};
use hearth_model::clock;
use hearth_pool::CHANGES;
use serde_json::{Value, json};

use super::SandboxActor;
use crate::error::{Code, Result};
use crate::failpoint;
use crate::sandboxes::file_log::LogPoint;
use crate::sandboxes::state::Live;
use crate::storage::{About, Scratch};

/// How many captures are tried of a sandbox that keeps dying during them.
const MAX_CAPTURES: usize = 4;

/// What a capture is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A snapshot of this kind. The sandbox wakes from a full one in future.
    Snapshot(SnapshotKind),
    /// A commit of files that is too large for the database. It leaves `/tmp` as it was last saved. The sandbox wakes
    /// from it in future, because its last saved memory is older than these files.
    Commit,
}

/// A sandbox as of one instant, which is not in the store yet.
pub(super) struct Capture {
    pub image: Scratch,
    pub kind: SnapshotKind,
    /// Describes the host that took the capture, so that another can tell whether it can restore it.
    pub about: Value,
    /// This is `None` for a copy of a snapshot that is stored already.
    pub source: Option<Source>,
}

/// The live sandbox that a capture was taken of.
pub(super) struct Source {
    pub live: Live,
    pub taken_at: i64,
    /// Whether the sandbox should wake from this capture in future.
    pub is_restore_point: bool,
    /// The sandbox's files. An old guest has written them into the image instead.
    pub files: Option<LogPoint>,
}

impl SandboxActor {
    /// Captures a sandbox that runs on `toolkit`. The sandbox may be left halted, even after a failure, so the caller
    /// must either call `continue_after_capture` or destroy it.
    pub(super) async fn capture(&self, live: &Live, purpose: Purpose, toolkit: &str) -> Result<Capture> {
        let _permit = self.sandboxes.captures.acquire(&self.handle.record().org).await;
        let sandbox = &live.sandbox;
        let image = self.services.storage.scratch_folder()?;
        let kind = if let Purpose::Snapshot(kind) = purpose { kind } else { SnapshotKind::Disk };
        let is_full = kind == SnapshotKind::Full;
        let unavailable = |cause| Code::Unavailable.because(cause);
        if is_full {
            self.services.storage.check_room()?;
        }
        self.check_log_can_continue(live).await?;

        // The guest does the work, so it must not be frozen.
        sandbox.thaw();
        let taken_at = clock::now();
        let turn = live.files.take_turn().await?;
        let includes_tmp = purpose != Purpose::Commit;
        if !sandbox.has_old_guest() {
            // Most changes are fetched while the programs still run. For the files alone, that is enough.
            let whole = if is_full { Whole::IfLogIsLong } else { Whole::No };
            turn.fetch(DeltaRequest { includes_tmp, whole }).await?;
        }
        if is_full || sandbox.has_old_guest() {
            sandbox.halt().await.map_err(unavailable)?;
        }
        failpoint::reach("capture-halted").await?;
        if sandbox.has_old_guest() {
            sandbox.save_files(&image).await.map_err(unavailable)?;
        } else if is_full {
            turn.fetch(DeltaRequest { includes_tmp, whole: Whole::No }).await?;
        }
        failpoint::reach("capture-files-saved").await?;
        if is_full {
            sandbox.save_memory(&image).await.map_err(|cause| self.services.storage.explain(cause))?;
        }
        failpoint::reach("capture-done").await?;

        let files = if sandbox.has_old_guest() { None } else { Some(turn.point(self.handle.record().saved_delta)) };
        let is_restore_point = is_full || purpose == Purpose::Commit;
        let source = Source { live: live.clone(), taken_at, is_restore_point, files };
        let about = json!(About::new(&self.services.host, toolkit, sandbox.guest_version()));
        Ok(Capture { image, kind, about, source: Some(source) })
    }

    /// Has the change log begin anew if the part in the last snapshot is damaged, missing or too long.
    async fn check_log_can_continue(&self, live: &Live) -> Result<()> {
        if !live.files.depends_on_snapshot() {
            return Ok(());
        }
        let log_bytes = match self.handle.record().snapshot {
            Some(snapshot) => self.services.storage.intact_file_bytes(&snapshot.object, CHANGES).await?,
            None => None,
        };
        if log_bytes.is_none_or(|bytes| bytes > live.sandbox.max_saved_bytes()) {
            live.files.begin_anew();
        }
        Ok(())
    }

    /// Puts a sandbox that may be halted back as it was: running, or paused.
    pub(super) async fn continue_after_capture(&self, live: &Live) {
        live.sandbox.thaw();
        // A delta that the guest has begun while it was halted relies on its staying so.
        let turn = live.files.take_turn().await;
        live.sandbox.proceed().await;
        drop(turn);
        if self.handle.recorded_state() == RecordedState::Paused {
            live.sandbox.freeze();
        }
    }

    pub(super) async fn capture_and_continue(&self, purpose: Purpose) -> Result<Capture> {
        let live = self.live().ok_or_else(|| Code::Unavailable.because("the sandbox has ended"))?;
        let capture = self.capture(&live, purpose, &self.handle.record().spec.toolkit).await;
        self.continue_after_capture(&live).await;
        capture
    }

    /// Captures the sandbox, and wakes it first if need be. If it dies meanwhile, it is woken and captured again.
    pub(super) async fn wake_and_capture(&mut self, kind: SnapshotKind) -> Result<Capture> {
        for _ in 0..MAX_CAPTURES {
            self.check_for_death().await?;
            if self.live().is_none() {
                self.wake(None).await?;
            }
            let outcome = self.capture_and_continue(Purpose::Snapshot(kind)).await;
            if outcome.is_ok() || !self.check_for_death().await? {
                return outcome;
            }
        }
        Err(Code::Conflict.because(format!("the sandbox died and was replaced during each of {MAX_CAPTURES} captures")))
    }
}
