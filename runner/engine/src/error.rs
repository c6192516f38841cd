//! The error that the engine's operations return. The HTTP layer turns it into a response.

use std::fmt::Display;
use std::io::ErrorKind;

use hearth_model::FunctionKey;
use hearth_pool::StartError;

/// The code of SQLite's error for a full disk.
const SQLITE_FULL: &str = "13";

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The operation failed. `detail` is for the caller to read: it names the cause and the way out.
    #[error("{detail}")]
    Failed { code: Code, detail: String },

    /// Another host of the cluster has to handle the request. The caller sees this error only if the request cannot be
    /// forwarded there.
    #[error("the work is moving to another host; try again")]
    Forward(Box<ForwardTarget>),
}

impl Error {
    pub fn code(&self) -> Code {
        match self {
            Self::Failed { code, .. } => *code,
            Self::Forward(_) => Code::Unavailable,
        }
    }

    pub fn is_forward(&self) -> bool {
        matches!(self, Self::Forward(_))
    }

    pub fn disk_full() -> Self {
        Code::Unavailable.because(
            "the server's disk is full; delete sandboxes, snapshots, functions or templates, or ask the operator for room",
        )
    }

    /// Puts `context` in front of a failure's detail.
    pub fn context(self, context: impl Display) -> Self {
        match self {
            Self::Failed { code, detail } => code.because(format!("{context}: {detail}")),
            Self::Forward(_) => self,
        }
    }
}

/// Says which host a request has to be forwarded to.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum ForwardTarget {
    /// The host that owns the sandbox with this id.
    Sandbox(String),
    /// The host that owns the function's session of this name.
    Session(FunctionKey, String),
    /// Any host that takes work. If a function is named, that host's pool for it must not be full.
    HostWithRoom(Option<FunctionKey>),
    /// The host with this id.
    Host(String),
}

/// The kinds of failure that callers can tell apart. `docs/http.md` lists them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Code {
    Invalid,
    Unauthorized,
    /// The caller is known, and a rule forbids what it asks for.
    Forbidden,
    NotFound,
    /// No template has the name that was asked for. Callers see this as `not_found`.
    UnknownTemplate,
    Conflict,
    TooLarge,
    Overloaded,
    FunctionFailed,
    Unavailable,
    /// A template is being built or started for its first use, and the caller should ask again.
    Preparing,
    SnapshotUnusable,
    Timeout,
}

impl Code {
    /// Makes an error of this kind, as in `Code::NotFound.because("there is no such key")`.
    pub fn because(self, detail: impl Display) -> Error {
        Error::Failed { code: self, detail: format!("{detail:#}") }
    }

    /// Returns the name that callers see in the `Hearth-Error` header.
    pub fn name(self) -> &'static str {
        match self {
            Self::Invalid => "invalid",
            Self::Unauthorized => "unauthorized",
            Self::Forbidden => "forbidden",
            Self::NotFound | Self::UnknownTemplate => "not_found",
            Self::Conflict => "conflict",
            Self::TooLarge => "too_large",
            Self::Overloaded => "overloaded",
            Self::FunctionFailed => "function_failed",
            Self::Unavailable => "unavailable",
            Self::Preparing => "preparing",
            Self::SnapshotUnusable => "snapshot_unusable",
            Self::Timeout => "timeout",
        }
    }

    pub fn http_status(self) -> u16 {
        match self {
            Self::Invalid => 400,
            Self::Unauthorized => 401,
            Self::Forbidden => 403,
            Self::NotFound | Self::UnknownTemplate => 404,
            Self::Conflict => 409,
            Self::TooLarge => 413,
            Self::Overloaded => 429,
            Self::FunctionFailed => 502,
            Self::Unavailable | Self::Preparing | Self::SnapshotUnusable => 503,
            Self::Timeout => 504,
        }
    }
}

impl From<ForwardTarget> for Error {
    fn from(target: ForwardTarget) -> Self {
        Self::Forward(Box::new(target))
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error.as_database_error() {
            Some(cause) if cause.is_unique_violation() => Code::Conflict.because("that name is taken; choose another"),
            Some(cause) if cause.is_foreign_key_violation() => Code::Conflict
                .because("another change to the same function, sandbox or snapshot came in between; try again"),
            Some(cause) if cause.code().is_some_and(|code| code == SQLITE_FULL) => Self::disk_full(),
            None if matches!(error, sqlx::Error::PoolTimedOut) => Code::Unavailable
                .because("the database failed: it is down or overloaded, and gave no connection in time"),
            _ => Code::Unavailable.because(format!("the database failed: {error}")),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::disk_full(),
            _ => Code::Unavailable.because(format!("the server's disk failed: {error}")),
        }
    }
}

impl From<hearth_store::Error> for Error {
    fn from(error: hearth_store::Error) -> Self {
        match error {
            hearth_store::Error::Io(error) if error.kind() == ErrorKind::StorageFull => Self::disk_full(),
            _ => Code::Unavailable.because(error),
        }
    }
}

impl From<hearth_templates::archive::Error> for Error {
    fn from(error: hearth_templates::archive::Error) -> Self {
        use hearth_templates::archive::Error::*;
        match error {
            Entry { .. } | Malformed(_) => Code::Invalid.because(error),
            TooLarge(_) => Code::TooLarge.because(error),
            Host(_) => Code::Unavailable.because(error),
        }
    }
}

/// The resulting error quotes what the program printed, so only the function's owner may see it.
impl From<StartError> for Error {
    fn from(error: StartError) -> Self {
        match error {
            StartError::Host(cause) => Code::Unavailable.because(cause),
            StartError::Function { cause, output } if output.trim().is_empty() => {
                Code::FunctionFailed.because(format!("the function did not start: {cause}"))
            }
            StartError::Function { cause, output } => Code::FunctionFailed
                .because(format!("the function did not start: {cause}. Its last output:\n{}", output.trim_end())),
        }
    }
}
