//! The logs that users read with `hearth logs`: what a function prints, and what the gateway decided.
//!
//! A log is a folder of JSON lines on this host's disk. It is bounded in size and in the rate at which it grows.

mod entry;
mod log;
mod reader;
mod segments;
#[cfg(test)]
mod tests;
mod writer;

pub use self::entry::{Entry, NO_SANDBOX, NO_VERSION, Page, Position, Stream};
pub use self::log::Log;
pub use self::reader::LogReader;
pub use self::writer::flush_all;
