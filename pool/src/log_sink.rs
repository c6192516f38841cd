//! This module defines where the output of a sandbox's program goes. The log itself is outside this crate.

use std::time::Duration;

use hearth_link::message::Channel;

/// A destination for the lines that programs print.
pub trait LogSink: Send + Sync {
    /// Appends lines to the log, and returns how long the caller must wait before it appends more.
    ///
    /// Each line keeps its `\n`, if it had one. `dropped` is the number of bytes that were lost just before these
    /// lines. This method may block on the disk.
    fn append(&self, sandbox: &str, channel: Channel, dropped: usize, lines: &[&[u8]]) -> Duration;
}

/// A sink that discards all output.
pub struct NullLogSink;

impl LogSink for NullLogSink {
    fn append(&self, _sandbox: &str, _channel: Channel, _dropped: usize, _lines: &[&[u8]]) -> Duration {
        Duration::ZERO
    }
}
