//! The steps that a build runs, whether a user listed them or detection chose them.

use std::collections::BTreeMap;
use std::path::PathBuf;

const MAX_STEPS: usize = 100;

/// How a function is built, and what the build adds to its environment.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// The steps that run before the code is added. A change to the code leaves their results cached.
    pub dependencies: Vec<Step>,
    /// The steps that run with the code in `/app`.
    pub with_code: Vec<Step>,
    /// Folders to put at the front of `PATH`.
    pub path_folders: Vec<&'static str>,
    /// Variables for the running function. The build does not see them.
    pub env: BTreeMap<String, String>,
    /// Whether the build installs `node_modules`, so that the project's own need not be uploaded.
    pub installs_node_modules: bool,
}

/// One step of a build.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    /// Installs system packages.
    Packages(Vec<String>),
    /// Writes files into the sandbox.
    Files(Vec<BuildFile>),
    /// Runs a shell line.
    Shell(String),
}

/// A file that a build writes into its sandbox.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BuildFile {
    /// The absolute path in the sandbox.
    pub path: String,
    pub mode: u32,
    pub content: FileContent,
}

/// Where the content of a [`BuildFile`] comes from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FileContent {
    Text(String),
    OnHost(PathBuf),
}

impl BuildFile {
    /// Returns a file that holds `text` and is not executable.
    pub fn text(path: String, text: String) -> Self {
        Self { path, mode: 0o644, content: FileContent::Text(text) }
    }
}

/// Checks a list of shell lines that a user wrote.
pub fn check_steps(lines: &[String]) -> Result<(), String> {
    let has_invalid_line = lines.iter().any(|line| line.trim().is_empty() || line.contains('\0'));
    if lines.len() > MAX_STEPS || has_invalid_line {
        return Err(format!("this is a list of up to {MAX_STEPS} shell lines, and none is empty"));
    }
    Ok(())
}
