//! What a finished program printed, with assertions on how it ended.

use std::process::Command;

/// The exit code and the output of a program.
#[derive(Debug)]
pub struct Output {
    /// The exit code, or -1 if a signal ended the program.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Runs `command` to its end.
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    /// Asserts that the program succeeded, and returns its stdout.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.stdout
    }

    /// Asserts that the program exited with `code`, and that its stderr contains `words`.
    #[track_caller]
    pub fn failure(&self, code: i32, words: &str) {
        assert!(
            self.code == code && self.stderr.contains(words),
            "expected exit code {code} and {words:?}, got {self:?}"
        );
    }
}
