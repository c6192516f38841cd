//! The guest reports every failure as an `io::Error`, whose text reaches the user. This module adds context to such an
//! error, and marks the one cause that the host must tell apart and that has no `io::ErrorKind`.

use std::{fmt, io};

/// Adds the step that failed to an error.
pub trait Context<T> {
    /// Turns an error into "cannot `step`: ERROR". The error keeps its kind, and stays an [`UnknownUser`] if it is one.
    fn context(self, step: &str) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, step: &str) -> io::Result<T> {
        self.map_err(|error| {
            let error: io::Error = error.into();
            let message = format!("cannot {step}: {error}");
            if is_unknown_user(&error) {
                io::Error::other(UnknownUser(message))
            } else {
                io::Error::new(error.kind(), message)
            }
        })
    }
}

/// The error for a user or a group that the sandbox's root lacks. It holds the whole message.
#[derive(Debug)]
pub struct UnknownUser(pub String);

impl fmt::Display for UnknownUser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UnknownUser {}

pub fn is_unknown_user(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<UnknownUser>())
}
