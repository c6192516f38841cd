//! Lets end-to-end tests inject faults into a debug build. In a release build, all of this does nothing.
//!
//! `HEARTH_FAIL_POINTS` names a folder. To act at a point, a test writes one word to the file with that point's name:
//!
//! - `fail` makes the step return an error, once.
//! - `crash` kills the server, once.
//! - `wait` holds the step up. The server changes the word to `waiting`, and goes on when the file is removed.
//!
//! Other files in that folder replace values, such as the amount of free disk.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};

use crate::error::{Code, Result};

const POLL_EVERY: Duration = Duration::from_millis(10);

/// Returns the path of a test's file, or `None` if no test is running.
fn test_file(name: &str) -> Option<PathBuf> {
    if !cfg!(debug_assertions) {
        return None;
    }
    Some(Path::new(&std::env::var_os("HEARTH_FAIL_POINTS")?).join(name))
}

/// Marks a point at which a test can make the current step fail, crash or wait.
pub async fn reach(point: &str) -> Result<()> {
    let Some(file) = test_file(point) else { return Ok(()) };
    // Only one task can remove the file, which is what makes `crash` and `fail` act once.
    match fs::read_to_string(&file).as_deref() {
        Ok("wait") => {
            fs::write(&file, "waiting")?;
            while file.exists() {
                tokio::time::sleep(POLL_EVERY).await;
            }
        }
        Ok("crash") if fs::remove_file(&file).is_ok() => {
            let _ = kill_process(getpid(), Signal::KILL);
        }
        Ok("fail") if fs::remove_file(&file).is_ok() => {
            return Err(Code::Unavailable.because(format!("the fail point {point} was reached")));
        }
        _ => {}
    }
    Ok(())
}

/// Returns the bytes that a test wants used in place of the real `name`, if it has written any.
pub fn replacement(name: &str) -> Option<Vec<u8>> {
    fs::read(test_file(name)?).ok()
}

/// Returns the number that a test has written to the file `name`.
pub fn number<T: FromStr>(name: &str) -> Option<T> {
    fs::read_to_string(test_file(name)?).ok()?.parse().ok()
}

/// Returns `timeout`, divided by the number in the file `hurry`, so that a test need not wait out a long timeout.
pub fn hurried(timeout: Duration) -> Duration {
    number("hurry").and_then(|factor| timeout.checked_div(factor)).unwrap_or(timeout)
}
