//! The guest reports every failure as an `io::Error`, whose text reaches the user. This module adds context to one.

use std::io;

/// Adds the step that failed to an error.
pub trait Context<T> {
    /// Turns an error into "cannot `step`: ERROR", and keeps its kind.
    fn context(self, step: &str) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, step: &str) -> io::Result<T> {
        self.map_err(|error| {
            let error: io::Error = error.into();
            io::Error::new(error.kind(), format!("cannot {step}: {error}"))
        })
    }
}
