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
//! [`Sandboxes`] holds the handles of all the sandboxes that this host owns.

mod actor;
mod create;
mod handle;
mod idempotency;
mod lifecycle;
mod ownership;
mod records;
mod registry;
mod requests;
mod snapshots;
mod state;
mod template;
mod timers;

pub use self::handle::{SandboxHandle, UseGuard};
pub use self::ownership::Location;
pub use self::registry::Sandboxes;
pub use self::requests::{Change, Fork, NewSandbox};
