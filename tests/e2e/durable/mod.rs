//! A kept sandbox never forgets what it has answered.

mod files;
mod gate;
mod recovery;

use hearth_harness::Shared;

use crate::kept::{RECOVERY_WARNINGS, kill};
use crate::*;

/// A server with the probe, on which sandboxes may be killed. Only what the gate has saved survives there.
static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = with_probe("pool.warm = 1");
    server.allow_warnings(RECOVERY_WARNINGS).without_idle_saves();
    server
});

/// Returns an expression that appends a line to the session's file `notes`.
fn append(line: impl std::fmt::Display) -> String {
    format!("open('/home/sandbox/notes', 'a').write('{line}\\n')")
}

/// Returns the lines of the session's file `notes`.
fn notes(sessions: &impl Sessions, session: &str) -> Vec<String> {
    let text = sessions.in_session(session, "sh('cat /home/sandbox/notes 2>/dev/null')");
    text.as_str().unwrap().lines().map(String::from).collect()
}
