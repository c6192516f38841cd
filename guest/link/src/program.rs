//! Describes a program to run, its output channels, and how it ends. Functions and commands both use these types.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The `PATH` of a program that is given none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The name of a variable whose value becomes `PATH` in login shells, where the profile would otherwise set another.
pub const LOGIN_PATH: &str = "HEARTH_LOGIN_PATH";

/// The account that may use `sudo`, in a sandbox that has it.
pub const SUDO_USER: &str = "user";

/// A program for the guest to run.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The working folder. An empty or relative path starts from the user's home. For a function's program the guest
    /// creates it and, if it is `/app`, gives it to `user`.
    pub dir: String,
    /// A name in the root's `/etc/passwd`, a built-in name such as `sandbox`, or a number. `:GROUP` may follow.
    pub user: String,
    /// Whether `/app` keeps its owner after all, because a Dockerfile has chosen that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_dir_owner: bool,
}

/// One of a program's two outputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Channel {
    Stdout,
    Stderr,
}

/// How a process ended. Its text completes a sentence such as "the program ...".
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Exit::Code(126) => write!(f, "exited with code 126, as a shell does for a file that has no run bit"),
            Exit::Code(127) => write!(f, "exited with code 127, as a shell does for a command that it cannot find"),
            Exit::Code(code) => write!(f, "exited with code {code}"),
            Exit::Signal(signal) => write!(f, "was killed by signal {signal}"),
        }
    }
}
