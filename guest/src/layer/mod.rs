//! Saves and restores all that a sandbox has written, in the format of [`hearth_link::disk`].

mod export;
mod import;

pub use self::export::export;
pub use self::import::import;

/// These are mounted, so what the layer has in their place is never seen.
const MOUNTED: [&str; 4] = ["dev", "proc", "run/hearth", "sys"];
