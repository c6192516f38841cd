//! The protocol between a sandbox's guest and its host.
//!
//! A [`Link`] carries many [`Stream`]s over one socket. It outlives that socket, so streams survive a snapshot, for
//! which the socket must be closed. The protocol has four levels, from the bottom up:
//!
//! 1. In the [`handshake`] on each new socket, the two ends agree on a version, and on whether the link continues.
//! 2. The journal is one sequence of bytes in each direction. Each end keeps what the other has not acknowledged, and
//!    sends it again on the next socket.
//! 3. Frames in that sequence open streams, carry their data, and end them. Each stream has its own window.
//! 4. A [`message`] says what a stream is for, and further messages are the replies on that stream.
//!
//! Neither end trusts the other: whatever arrives, a link holds a bounded amount of memory.
//!
//! The wire format is also a stored format, because a suspended sandbox holds its guest in its memory. The tests in
//! `tests/wire_format.rs` pin it.

pub mod changes;
mod codec;
pub mod copy;
pub mod disk;
mod error;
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
mod program;
mod stream;
#[cfg(test)]
mod tests;

pub use error::{ResetKind, StreamReset, Violation};
pub use link::Link;
pub use mux::{MAX_STREAMS, Side};
pub use stream::{Stream, StreamHandle};

/// The most processes and threads in one sandbox.
pub const MAX_PROCESSES: u32 = 1024;
/// The most open files in each process of a sandbox.
pub const MAX_OPEN_FILES: u32 = 16_384;

/// The loopback port of the guest's HTTP proxy.
pub const PROXY_PORT: u16 = 1023;
/// The loopback port to which the guest redirects the connections of programs that ignore the proxy.
pub const REDIRECT_PORT: u16 = 1022;
/// The loopback port on which the guest serves Lambda's Runtime API.
pub const RUNTIME_API_PORT: u16 = 1021;
/// Every TCP port that the guest itself listens on. They were chosen because programs are unlikely to want them.
pub const OWN_PORTS: [u16; 3] = [PROXY_PORT, REDIRECT_PORT, RUNTIME_API_PORT];

/// On gVisor, the name of the host's socket for the link.
pub const LINK_SOCKET: &str = "socket";

/// The largest bundle of root certificates that a guest is asked to trust.
pub const MAX_ROOTS_BYTES: usize = 1 << 20;
