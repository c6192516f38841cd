//! Moves sessions to their function's current version without being asked for each: before a request under
//! `upgrade = "idle"`, and one after another after `hearth deploy --upgrade-sessions`.

use std::sync::Arc;
use std::time::Duration;

use hearth_model::FunctionKey;
use hearth_model::clock;
use hearth_model::config::Upgrade;
use tokio::sync::broadcast;

use super::handle::SandboxHandle;
use super::registry::Sandboxes;
use super::requests::Change;
use crate::error::Result;
use crate::functions::Function;

/// How many of one function's sessions are upgraded before the next function has its turn.
const SESSIONS_PER_TURN: usize = 4;
/// The wait before the sessions that were busy, or whose upgrade failed for a passing reason, are tried again.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);

impl Sandboxes {
    /// Upgrades a session that is about to get a request, if its function asks for that and it is not in use. If the
    /// upgrade fails, the session serves on its old version. This fails only if the session has gone to another host.
    pub(crate) async fn upgrade_before_request(&self, function: &Function, session: &SandboxHandle) -> Result<()> {
        let version = function.current_version();
        let settings = version.record.settings.session;
        let follows_deploys = settings.upgrade == Upgrade::Idle || settings.upgrades_all;
        if !follows_deploys || !session.shared.lock().is_due_for_upgrade(version.record.number, clock::now()) {
            return Ok(());
        }
        match session.change(Change::UpgradeIfIdle { is_wanted_now: true }).await {
            Err(error) if error.is_forward() => Err(error),
            _ => Ok(()),
        }
    }

    /// Returns a channel that gets each session once it has been upgraded.
    pub(crate) fn follow_upgrades(&self) -> broadcast::Receiver<(FunctionKey, String)> {
        self.upgraded.subscribe()
    }

    /// Upgrades this host's sessions of each function whose deploy asked for that, as they go idle. Never returns.
    pub(super) async fn upgrade_after_deploys(self: Arc<Self>) {
        let mut deploys = self.functions.follow_versions();
        let mut delay = FIRST_RETRY_DELAY;
        loop {
            let mut is_any_left = false;
            let mut has_progressed = false;
            for function in self.functions.all() {
                let outdated = self.sessions_to_upgrade(&function);
                is_any_left |= !outdated.is_empty();
                has_progressed |= upgrade_some(&function, outdated).await;
            }
            if has_progressed {
                delay = FIRST_RETRY_DELAY;
                continue;
            }
            tokio::select! {
                _ = deploys.changed() => delay = FIRST_RETRY_DELAY,
                () = tokio::time::sleep(delay), if is_any_left => delay = MAX_RETRY_DELAY.min(delay * 2),
            }
        }
    }

    fn sessions_to_upgrade(&self, function: &Function) -> Vec<Arc<SandboxHandle>> {
        let version = function.current_version();
        if !version.record.settings.session.upgrades_all {
            return Vec::new();
        }
        let mut sessions = self.sessions_here(&function.key);
        sessions.retain(|session| session.shared.lock().needs_upgrade(version.record.number));
        sessions
    }
}

/// Tries to upgrade a few of those `sessions` that are idle. Returns whether any was upgraded.
async fn upgrade_some(function: &Function, mut sessions: Vec<Arc<SandboxHandle>>) -> bool {
    let number = function.current_version().record.number;
    sessions.retain(|session| session.shared.lock().is_due_for_upgrade(number, clock::now()));
    // Sessions whose upgrade keeps failing must not always be the ones that are tried.
    rand::seq::SliceRandom::shuffle(sessions.as_mut_slice(), &mut rand::rng());

    let mut has_upgraded = false;
    for session in sessions.iter().take(SESSIONS_PER_TURN) {
        let _ = session.change(Change::UpgradeIfIdle { is_wanted_now: false }).await;
        has_upgraded |= !session.shared.lock().needs_upgrade(number);
    }
    has_upgraded
}
