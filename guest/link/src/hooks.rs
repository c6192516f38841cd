//! What the guest finds out about a program before its base snapshot is taken.

use serde::{Deserialize, Serialize};

pub const MAX_FINDINGS: usize = 8;
pub const MAX_TEXT_CHARACTERS: usize = 300;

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
