//! Gets what a server needs and a machine may lack: a runtime's programs, and the `base` template.
//!
//! Whatever has to be fetched or built goes into the cache folder, which all data dirs of an account share. Each data
//! dir then copies it into its own store.

mod cache_dir;
pub mod choice;
mod download;
mod firecracker;
mod programs;
mod progress;
mod runsc;
mod search;
mod toolkit;

pub use self::cache_dir::CacheDir;
pub use self::choice::Choice;
pub use self::programs::{GUEST, RuntimePrograms, digest, open_runtime};
pub use self::progress::{LOGS_PROGRESS, progress};
pub use self::search::ProgramSearch;
