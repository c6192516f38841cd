//! Defines what the guest reports about a program before its base snapshot is taken. The host uses these findings to
//! decide whether copies of the running program would share random values.
//!
//! A *hook* is code that the guest loads into a program, to report its random draws and to reseed it after a restore.

use serde::{Deserialize, Serialize};

/// The most findings in one reply.
pub const MAX_FINDINGS: usize = 8;
/// The longest text in a finding.
pub const MAX_TEXT_CHARACTERS: usize = 300;

/// One fact that the guest has observed while the program started.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    /// Python or Node drew a random value, at this place in the code.
    Draw(String),
    /// A program of this name drew random bytes. It may have ended since.
    DrawByProgram(String),
    /// Some process read `/dev/urandom` or `/dev/random`.
    ReadRandomDevice,
    /// A running program or a loaded library of this name may have a generator that no hook reaches.
    CannotReseed(String),
    /// A Lambda handler has registered a hook that runs after each restore.
    RestoreHook,
}
