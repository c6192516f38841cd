//! Reads a `Procfile`, whose lines each give a type of process and its command.

use super::folder::Folder;
use super::plan::{Plan, Step};
use super::text::{ConfigError, Text};

pub const PROCFILE: &str = "Procfile";
/// The plan names at most this many of the processes that are not run.
const MAX_NAMED_PROCESSES: usize = 10;

pub struct Procfile(Text);

impl Procfile {
    /// Returns `None` if the folder has no `Procfile`.
    pub fn read(folder: Folder<'_>) -> Result<Option<Self>, ConfigError> {
        folder.refuse_misnamed(PROCFILE)?;
        Ok(folder.read(PROCFILE)?.map(Self))
    }

    /// Returns the command of the `web:` line, and fails if there is none.
    pub fn web_command(&self) -> Result<&str, ConfigError> {
        self.command_of("web").ok_or_else(|| self.0.error_at(0, "there is no line `web: COMMAND`"))
    }

    pub fn release_command(&self) -> Option<&str> {
        self.command_of("release")
    }

    /// Adds the `release:` line as a step, and names the processes that Hearth does not run.
    pub fn add_to_plan(&self, plan: &mut Plan) {
        if let Some(command) = self.release_command() {
            plan.release.push(Step::Shell(command.into()));
            plan.record("release", command, PROCFILE);
        }
        let others = self.processes().filter(|(name, _)| !["web", "release"].contains(name));
        for (name, _) in others.take(MAX_NAMED_PROCESSES) {
            plan.record("not run", format!("{name}, because a function has one command"), PROCFILE);
        }
    }

    fn command_of(&self, process: &str) -> Option<&str> {
        self.processes().find(|(name, _)| *name == process).map(|(_, command)| command)
    }

    /// Returns the name and the command of each process.
    fn processes(&self) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.0.content.lines().filter_map(|line| line.split_once(':'));
        let trimmed = pairs.map(|(name, command)| (name.trim(), command.trim()));
        trimmed.filter(|(name, command)| !name.starts_with('#') && !command.is_empty())
    }
}
