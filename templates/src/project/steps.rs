//! What a build does.

use std::path::PathBuf;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    Packages(Vec<String>),
    Files(Vec<BuildFile>),
    Shell(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BuildFile {
    /// In the sandbox.
    pub path: String,
    pub mode: u32,
    pub content: FileContent,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FileContent {
    Text(String),
    OnHost(PathBuf),
}

impl BuildFile {
    pub fn text(path: String, text: String) -> Self {
        Self { path, mode: 0o644, content: FileContent::Text(text) }
    }
}

pub const MAX_STEPS: usize = 100;

pub fn check_steps(lines: &[String]) -> Option<String> {
    let are_fit = lines.len() <= MAX_STEPS && lines.iter().all(|line| !line.trim().is_empty() && !line.contains('\0'));
    (!are_fit).then(|| format!("this is a list of up to {MAX_STEPS} shell lines, and none is empty"))
}
