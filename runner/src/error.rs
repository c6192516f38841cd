//! Hearth's own errors, as its callers see them.

use std::fmt::Display;

use hearth_pool::StartError;

use crate::cluster::Errand;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Code {
    Invalid,
    Unauthorized,
    NotFound,
    Conflict,
    TooLarge,
    Overloaded,
    FunctionFailed,
    Unavailable,
    SnapshotUnusable,
    Timeout,
}

impl Code {
    pub fn name_and_status(self) -> (&'static str, u16) {
        match self {
            Code::Invalid => ("invalid", 400),
            Code::Unauthorized => ("unauthorized", 401),
            Code::NotFound => ("not_found", 404),
            Code::Conflict => ("conflict", 409),
            Code::TooLarge => ("too_large", 413),
            Code::Overloaded => ("overloaded", 429),
            Code::FunctionFailed => ("function_failed", 502),
            Code::Unavailable => ("unavailable", 503),
            Code::SnapshotUnusable => ("snapshot_unusable", 503),
            Code::Timeout => ("timeout", 504),
        }
    }

    pub fn because(self, detail: impl Display) -> Error {
        Error { code: self, detail: format!("{detail:#}"), errand: None }
    }
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{detail}")]
pub struct Error {
    pub code: Code,
    /// The cause, and the way out.
    pub detail: String,
    /// It is no failure if the request can be passed to another host.
    pub errand: Option<Box<Errand>>,
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<Errand> for Error {
    fn from(errand: Errand) -> Self {
        let error = Code::Unavailable.because("the work is moving to another host; try again");
        Self { errand: Some(errand.into()), ..error }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error.as_database_error() {
            Some(clash) if clash.is_unique_violation() => Code::Conflict.because("that name is taken; choose another"),
            Some(clash) if clash.is_foreign_key_violation() => Code::Conflict
                .because("another change to the same function, sandbox or snapshot came in between; try again"),
            _ => Code::Unavailable.because(format!("the database failed: {error}")),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Code::Unavailable.because(format!("the server's disk failed: {error}"))
    }
}

impl From<hearth_store::Error> for Error {
    fn from(error: hearth_store::Error) -> Self {
        Code::Unavailable.because(error)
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

/// For the function's owner alone: it shows what the program printed.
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
