//! Reads the state file and the lock file that runsc keeps in a sandbox's folder.
//!
//! Their format is runsc's own. A file or a field that cannot be read is treated as absent.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;

use crate::record;

/// How often, and at what interval, [`wait_until_idle`] checks on runsc.
const IDLE_CHECKS: u32 = 500;
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// How long after a sandbox's record is written runsc may still not have taken its lock.
const TIME_TO_TAKE_LOCK: Duration = Duration::from_secs(2);

/// The contents of runsc's state file for one sandbox.
pub struct RunscState(Value);

impl RunscState {
    pub fn read(folder: &Path) -> Self {
        let json = fs::read(runsc_file(folder, "state")).unwrap_or_default();
        Self(serde_json::from_slice(&json).unwrap_or_default())
    }

    /// Returns the process ids of the sentry and then of the gofer, as far as runsc has recorded them.
    pub fn pids(&self) -> Vec<i32> {
        let sentry = &self.0["sandbox"]["pid"];
        let gofer = &self.0["goferPid"];
        [sentry, gofer].iter().filter_map(|pid| pid.as_i64()?.try_into().ok()).collect()
    }

    /// Returns the path of the sentry's control socket. runsc puts that socket outside the sandbox's folder if the
    /// folder's path is too long for a socket.
    pub fn control_socket(&self) -> Option<PathBuf> {
        self.0["sandbox"]["controlSocketPath"].as_str().map(PathBuf::from)
    }

    fn is_running(&self) -> bool {
        self.0["status"] == "running"
    }
}

/// Returns runsc's name for the sandbox in `folder`, which is the name of that folder.
pub fn container_name(folder: &Path) -> &str {
    folder.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Waits up to 10 s for a runsc that a crashed server started, and that may still be creating the sandbox.
pub async fn wait_until_idle(folder: &Path) {
    for _ in 0..IDLE_CHECKS {
        if is_idle(folder) {
            return;
        }
        tokio::time::sleep(IDLE_CHECK_INTERVAL).await;
    }
}

/// Returns whether no runsc is at work on the sandbox. runsc holds a lock while it works, but a runsc that has only
/// just started has not taken that lock yet.
fn is_idle(folder: &Path) -> bool {
    let lock_file = runsc_file(folder, "lock");
    let is_unlocked = match File::open(&lock_file) {
        Ok(lock) => lock.try_lock().is_ok(),
        Err(_) => !lock_file.exists(),
    };
    let has_just_started = record_age(folder).is_some_and(|age| age < TIME_TO_TAKE_LOCK);
    let may_lock_soon = has_just_started && !RunscState::read(folder).is_running();
    is_unlocked && !may_lock_soon
}

fn record_age(folder: &Path) -> Option<Duration> {
    let modified = fs::metadata(record::path(folder)).ok()?.modified().ok()?;
    modified.elapsed().ok()
}

fn runsc_file(folder: &Path, extension: &str) -> PathBuf {
    let name = container_name(folder);
    folder.join(format!("{name}_sandbox:{name}.{extension}"))
}
