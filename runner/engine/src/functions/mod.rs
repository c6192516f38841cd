//! The functions that this server serves.
//!
//! A [`Function`] has a warm pool, whose sandboxes come from the function's current [`Version`]. Each deploy adds a
//! version. [`Functions`] holds all functions in memory, so that a request needs no query.

mod build;
mod changes;
mod deploy;
mod follow;
mod registry;
mod secrets;
mod stored_snapshot;
mod turns;
mod version;

pub use self::deploy::Deployed;
pub use self::registry::{Function, Functions};
pub use self::version::Version;
