//! The settings that a function with a Lambda `handler` cannot have.
#![allow(clippy::unwrap_used, reason = "a panic here is a failed test")]

use std::fs;
use std::path::Path;

use hearth_model::config::{FUNCTION_FILE, Project};

/// Returns the error for a Python project whose settings have a `handler` on line 1, and `line` on line 2.
fn error_for_handler_with(line: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("app.py"), "").unwrap();
    fs::write(folder.path().join(FUNCTION_FILE), format!("handler = 'app.handler'\n{line}")).unwrap();
    match Project::read(folder.path(), Path::new("app")) {
        Ok(_) => panic!("{line:?} was accepted"),
        Err(error) => error.to_string(),
    }
}

#[test]
fn a_handler_cannot_have_a_warmup() {
    let error = error_for_handler_with("warmup = ['/']");
    assert!(error.contains("line 2: a Lambda runtime's snapshot"), "{error}");
}

#[test]
fn a_handler_cannot_have_a_command() {
    let error = error_for_handler_with("command = 'true'");
    assert!(error.contains("in place of `command`"), "{error}");
}
