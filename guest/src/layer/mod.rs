//! Saves and restores everything that a sandbox has written, in the format of [`hearth_link::disk`].

mod batch;
mod export;
mod import;
mod summary;
pub mod upper;

pub use self::batch::BatchWriter;
pub use self::export::export;
pub use self::import::import;
pub use self::summary::summarize_paths;
