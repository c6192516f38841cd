//! Reads the wall clock, in the unit that every stored time uses, and formats such times.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Returns the milliseconds since the Unix epoch.
pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_millis() as i64)
}

/// Formats milliseconds since the Unix epoch as RFC 3339, to the second.
pub fn rfc3339(millis: i64) -> String {
    humantime::format_rfc3339_seconds(system_time(millis)).to_string()
}

/// Formats milliseconds since the Unix epoch as RFC 3339, to the millisecond.
pub fn rfc3339_with_millis(millis: i64) -> String {
    humantime::format_rfc3339_millis(system_time(millis)).to_string()
}

fn system_time(millis: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis.unsigned_abs())
}
