//! The steps that a build runs, whether a user listed them or detection chose them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use super::versions::VersionRequirement;
use crate::dockerfile::{Action, Files};

const MAX_STEPS: usize = 100;

/// How a function is built, and what the build adds to its environment.
#[derive(Debug, Default)]
pub struct Plan {
    /// The versions of its languages that the project declares.
    pub versions: Vec<VersionRequirement>,
    /// A step that only makes the later ones quicker. Its result is shared by all functions on a built-in template.
    pub shared_tools: Option<Step>,
    /// The steps that run before the code is added. A change to the code leaves their results cached.
    pub dependencies: Vec<Step>,
    /// The steps that run with the code in `/app`.
    pub with_code: Vec<Step>,
    /// The steps that run last and for each deploy, with the function's own user, secrets and egress.
    pub release: Vec<Step>,
    /// Folders to put at the front of `PATH`.
    pub path_folders: Vec<&'static str>,
    /// Variables for the running function. The build does not see them.
    pub env: BTreeMap<String, String>,
    /// Whether the build installs `node_modules`, so that the project's own need not be uploaded.
    pub installs_node_modules: bool,
    /// What a deploy tells its user about this plan.
    pub decisions: Vec<Decision>,
}

impl Plan {
    pub fn record(&mut self, subject: &'static str, choice: impl Into<String>, file: impl Into<String>) {
        self.decisions.push(Decision { subject, choice: choice.into(), file: file.into() });
    }
}

/// One choice that detection has made, such as the command.
#[derive(Debug, Serialize)]
pub struct Decision {
    pub subject: &'static str,
    pub choice: String,
    /// The file that decided it.
    pub file: String,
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
    /// Runs a program with no shell in between. The log shows `title`, because an argument may be a whole script.
    Program { title: String, argv: Vec<String> },
    /// Carries out an instruction of a Dockerfile.
    Instruction { title: String, actions: Vec<Action> },
}

impl Step {
    /// Returns the step that runs one of Hearth's own Python scripts, which cannot import the project's modules.
    pub(super) fn python_script(title: impl Into<String>, script: &str, arguments: &[&str]) -> Self {
        let argv = ["python3", "-I", "-u", "-c", script].into_iter().chain(arguments.iter().copied());
        Self::Program { title: title.into(), argv: argv.map(String::from).collect() }
    }

    /// Returns the step that runs one of Hearth's own shell scripts, whose arguments begin at `$1`.
    pub(crate) fn shell_script(title: impl Into<String>, script: &str, arguments: &[&str]) -> Self {
        let argv = ["/bin/sh", "-ec", script, "sh"].into_iter().chain(arguments.iter().copied());
        Self::Program { title: title.into(), argv: argv.map(String::from).collect() }
    }

    /// Returns what the build's log and its errors call this step.
    pub fn title(&self) -> String {
        match self {
            Self::Packages(names) => format!("install {}", names.join(" ")),
            Self::Files(files) if let [file] = &files[..] => format!("write {}", file.path),
            Self::Files(files) => format!("write {} files", files.len()),
            Self::Shell(line) => line.trim().into(),
            Self::Program { title, .. } | Self::Instruction { title, .. } => title.clone(),
        }
    }

    /// Returns the files that this step takes from a Dockerfile's context, or from another stage or image.
    pub fn copied_files(&self) -> impl Iterator<Item = &Files> {
        let actions = if let Self::Instruction { actions, .. } = self { actions.as_slice() } else { &[] };
        actions.iter().filter_map(|action| if let Action::Copy(files, _) = action { Some(files) } else { None })
    }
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
