//! Defines the error type that both runtimes return.

use std::io;

/// Why a runtime could not do something.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A step on the host failed. `step` completes the sentence "cannot ...".
    #[error("cannot {step}: {cause}")]
    Host { step: &'static str, cause: io::Error },
    /// A runsc command or a request to Firecracker failed.
    #[error("`{command}` failed: {output}")]
    Command { command: String, output: String },
    /// The sandbox reached a limit while it was starting.
    #[error("the sandbox passed a limit: {0:?}")]
    Breach(Breach),
}

/// A limit that a sandbox has reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Breach {
    Memory,
    /// The limit on host threads. Each process in a gVisor sandbox takes two or three of them.
    Threads,
}

impl Error {
    /// Returns a `Host` error whose cause is only a message.
    pub(crate) fn host(step: &'static str, message: impl Into<String>) -> Self {
        Self::Host { step, cause: io::Error::other(message.into()) }
    }

    /// Appends what the runtime and the guest have printed to the error's message.
    pub(crate) fn with_diagnostics(self, diagnostics: &str) -> Self {
        if diagnostics.is_empty() {
            return self;
        }
        match self {
            Self::Command { command, output } => Self::Command { command, output: format!("{output} {diagnostics}") },
            Self::Host { step, cause } => Self::host(step, format!("{cause}: {diagnostics}")),
            Self::Breach(_) => self,
        }
    }
}

/// Returns a function for `map_err` that names the step which failed.
pub(crate) fn during<E: Into<io::Error>>(step: &'static str) -> impl Fn(E) -> Error {
    move |cause| Error::Host { step, cause: cause.into() }
}
