//! Project detection: works out how to build and run a function from the files in its folder, wherever `hearth.toml`
//! does not say.
//!
//! [`detect`] is the entry point. It reads a [`Folder`], and returns a command and a build [`Plan`]. The steps of a
//! plan are hashed into the keys of the build cache, so a change to their text makes every such function build again.
//!
//! [`Text`] and [`ConfigError`] also serve the other files that users write, such as recipes and the server's settings.

mod command_line;
mod compiled;
mod detect;
mod folder;
mod handler;
mod node;
mod plan;
mod procfile;
mod python;
#[cfg(test)]
mod tests;
mod text;
mod toml_file;
#[cfg(test)]
mod unread_tests;
mod versions;

pub use self::command_line::CommandLine;
pub use self::detect::{Declared, Detected, NOTHING_FOUND, detect};
pub use self::folder::Folder;
pub use self::plan::{BuildFile, Decision, FileContent, Plan, Step, check_steps};
pub use self::text::{ConfigError, MAX_SETTINGS_SIZE, SizeLimit, Text, read_text};
pub use self::versions::{Language, Version, VersionRequirement, default_node_step};
