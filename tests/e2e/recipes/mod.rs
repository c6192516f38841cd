//! Recipes, the cache of their steps, and releases.

mod indexes;
mod releases;
mod steps;

use std::fs;

use hearth_harness::Shared;
use serde_json::json;

use crate::*;

/// Runs a shell line in a new sandbox of a template, and returns what it prints.
fn run_in_template(server: &Server, template: &str, line: &str) -> String {
    server.run(&server.create_temporary(json!({"template": template})), line)
}

/// Runs `hearth` in the server's folder with another org's key.
fn cli_with_key(server: &Server, key: &str, arguments: &[&str]) -> Output {
    Output::of(server.command(arguments).env("HEARTH_API_KEY", key.trim()))
}
