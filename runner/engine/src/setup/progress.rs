//! Tells the user what a slow command is doing.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

/// If this is set, progress goes to the log instead of straight to stderr, because every line there must be JSON.
pub static LOGS_PROGRESS: AtomicBool = AtomicBool::new(false);

/// Prints a line on stderr. Unlike `eprintln!`, this does not panic if stderr is closed.
pub fn progress(line: &str) {
    if LOGS_PROGRESS.load(Ordering::Relaxed) {
        tracing::info!("{}", line.trim());
    } else {
        let _ = writeln!(std::io::stderr(), "{line}");
    }
}
