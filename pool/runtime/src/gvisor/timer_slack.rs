//! Sets how late Linux may let the timers of a process's threads fire. Linux calls that the timer slack.

use std::time::Duration;
use std::{fs, io};

use rustix::process::Pid;

use crate::process_tree;

/// The most passes over the threads. A thread inherits its creator's slack, so each pass finds those that were started
/// during the previous one.
const MAX_PASSES: usize = 4;

/// Gives every thread of a process this slack. This call blocks.
pub fn set(process: Pid, slack: Duration) -> io::Result<()> {
    let mut done = Vec::new();
    for _ in 0..MAX_PASSES {
        let mut threads = process_tree::threads(process)?;
        threads.retain(|thread| !done.contains(thread));
        if threads.is_empty() {
            break;
        }

        for thread in threads {
            // The file is not in `/proc/PID/task`, but each thread also has an unlisted folder in `/proc`.
            match fs::write(format!("/proc/{thread}/timerslack_ns"), slack.as_nanos().to_string()) {
                Ok(()) => done.push(thread),
                // The thread may have ended since it was listed.
                Err(_) if !process_tree::threads(process)?.contains(&thread) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(())
}
