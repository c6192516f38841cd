//! Kept sandboxes: sessions, and sandboxes made through the API. Unlike a pooled sandbox, a kept one has a record in
//! the database, and keeps its memory and files until it is deleted.
//!
//! Each kept sandbox has three parts:
//!
//! - Its `state` says whether it is running, paused, suspended and so on. Start reading there.
//! - Its `actor` is a task that makes every change to that state, one at a time.
//! - Its `handle` is what everyone else holds. It sends commands to the actor, and lets a request use a running sandbox
//!   without waiting for the actor.
//!
//! An answer reaches its caller only through the `gate`, which first has the `file_log` commit what the sandbox wrote.
//!
//! [`Sandboxes`] holds the handles of all the sandboxes that this host owns.

mod actor;
mod create;
mod file_log;
mod gate;
mod handle;
mod idempotency;
mod lifecycle;
mod losses;
mod ownership;
mod preparation;
mod records;
mod registry;
mod requests;
mod snapshots;
mod state;
mod template;
mod template_cache;
mod timers;
mod upgrades;
mod usage;

pub use self::gate::OutputGate;
pub use self::handle::{SandboxHandle, UseGuard};
pub use self::losses::Audience;
pub use self::ownership::Location;
pub use self::registry::Sandboxes;
pub use self::requests::{Change, Fork, NewSandbox};
pub use self::template::default_limits;
pub use self::usage::UsageSample;
