//! Saves and restores everything that a sandbox has written, in the format of [`hearth_link::disk`].

mod export;
mod import;

pub use self::export::export;
pub use self::import::import;
