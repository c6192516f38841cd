//! A function's settings, from `hearth.toml` to the form that a version stores.
//!
//! `file` parses and checks `hearth.toml`. `project` adds what the other files in the folder imply, and later what the
//! template gives. The result is the [`Settings`] of a version.

mod file;
mod lambda;
mod project;
mod settings;
#[cfg(test)]
mod tests;

pub use self::project::{FUNCTION_FILE, Project};
pub use self::settings::{DEFAULT_LIMITS, Protocol, Settings};
