//! The values that every layer of the server shares: the settings that users write, ids, and the clock.
//!
//! This is the lowest of the server's crates. It has no state and writes nothing. It reads only files and folders on
//! this machine, the environment and the clock.

pub mod clock;
pub mod config;
mod ids;
mod runtime_kind;

use hearth_templates::archive::Bounds;

pub use self::ids::{DEFAULT_ORG, FunctionKey, new_id};
pub use self::runtime_kind::RuntimeKind;

/// The most that the uploaded code of a function or a recipe may unpack to.
pub const CODE_BOUNDS: Bounds = Bounds { bytes: 1 << 30, entries: 100_000 };
