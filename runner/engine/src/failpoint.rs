//! Named places at which a test can make a step fail, wait or crash. A release build has none.
//!
//! `HEARTH_FAIL_POINTS` names a folder. A file in it with a point's name holds `fail` or `crash`, which act once, or
//! `wait`, which becomes `waiting` and lasts until the file is removed.

use std::time::Duration;

use crate::error::Result;

#[cfg(not(debug_assertions))]
pub async fn reach(_: &str) -> Result<()> {
    Ok(())
}

#[cfg(debug_assertions)]
pub async fn reach(point: &str) -> Result<()> {
    use std::fs;
    let Some(folder) = std::env::var_os("HEARTH_FAIL_POINTS") else { return Ok(()) };
    let file = std::path::Path::new(&folder).join(point);
    match fs::read_to_string(&file).as_deref() {
        Ok("wait") => {
            fs::write(&file, "waiting")?;
            while file.exists() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        Ok("crash") if fs::remove_file(&file).is_ok() => {
            let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
        }
        Ok("fail") if fs::remove_file(&file).is_ok() => {
            return Err(crate::error::Code::Unavailable.because(format!("the fail point {point} was reached")));
        }
        _ => {}
    }
    Ok(())
}

/// The content of a file of that name, if a test has made one.
pub fn stand_in(name: &str) -> Option<Vec<u8>> {
    let folder = cfg!(debug_assertions).then(|| std::env::var_os("HEARTH_FAIL_POINTS"))??;
    std::fs::read(std::path::Path::new(&folder).join(name)).ok()
}

/// A long bound, divided by the number in the file `hurry`, so that a test need not wait it out.
pub fn hurried(bound: Duration) -> Duration {
    let shortened = |text| bound.checked_div(String::from_utf8(text).ok()?.parse().ok()?);
    stand_in("hurry").and_then(shortened).unwrap_or(bound)
}
