//! The protocol between a sandbox's guest and its host.
//!
//! A [`Link`] carries many [`Stream`]s over one socket, and outlives that socket. From the bottom up:
//!
//! 1. [`handshake`]: on each new socket, the ends agree on a version, and on whether the link goes on.
//! 2. The journal: one sequence of bytes each way. Each end keeps what the other has not acknowledged,
//!    and sends it again on the next socket.
//! 3. Frames in that sequence open, feed and end streams. Each stream has its own window.
//! 4. [`message`]: what a stream is for, and the replies on it.
//!
//! Neither end trusts the other: whatever arrives, a link holds a bounded amount of memory.

pub mod disk;
pub mod exec;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
pub mod handshake;
pub mod hooks;
mod journal;
pub mod lambda;
mod link;
pub mod message;
mod mux;
pub mod paths;
mod stream;

pub use link::Link;
pub use mux::{MAX_STREAMS, Side};
pub use stream::{Handle, Stream, StreamReset};

/// Processes and threads in one sandbox.
pub const MAX_PROCESSES: u32 = 1024;
/// For each of them.
pub const MAX_OPEN_FILES: u32 = 16_384;

/// The guest's own, on loopback. Nothing else is likely to want them.
pub const PROXY_PORT: u16 = 1023;
pub const REDIRECT_PORT: u16 = 1022;
pub const RUNTIME_API_PORT: u16 = 1021;
pub const OWN_PORTS: [u16; 3] = [PROXY_PORT, REDIRECT_PORT, RUNTIME_API_PORT];

/// Of the certificates that a guest is told to trust.
pub const MAX_ROOTS_BYTES: usize = 1 << 20;

/// The peer broke the protocol. The link cannot go on.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the other end of the link {0}")]
pub struct Violation(pub(crate) &'static str);

#[cfg(test)]
mod tests;
