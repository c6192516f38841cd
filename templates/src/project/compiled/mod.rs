//! Detects the programs of a Go or Rust project, and plans their compilation.

mod go;
mod rust;
#[cfg(test)]
mod tests;

use super::command_line::CommandLine;
use super::folder::Folder;
use super::plan::Plan;
use super::text::ConfigError;
use super::versions::Language;

/// Of several programs, the one with such a name is taken to be the server.
const SERVER_NAMES: [&str; 4] = ["server", "api", "web", "app"];
/// An error lists at most this many programs.
const MAX_NAMED_PROGRAMS: usize = 10;

/// A program that a project can be compiled into.
struct Binary {
    name: String,
    /// The folder of its package, which is empty for the top of the project.
    package: String,
}

impl Binary {
    /// Returns the first of these words of a command that names the program.
    fn path_among<'a>(&self, words: &[&'a str]) -> Option<&'a str> {
        words.iter().copied().find(|word| word.rsplit('/').next() == Some(&self.name))
    }
}

pub struct CompiledProject {
    pub language: Language,
    /// The file that shows the language.
    pub manifest: &'static str,
    /// The program that compiles the project.
    tool: &'static str,
    /// Where a program goes, unless the command has it elsewhere.
    output_folder: &'static str,
    binaries: Vec<Binary>,
    /// The name of the program that the project itself puts first.
    default_name: Option<String>,
}

impl CompiledProject {
    /// Returns `None` if the folder has neither a `go.mod` nor a `Cargo.toml`.
    pub fn read(folder: Folder<'_>) -> Result<Option<Self>, ConfigError> {
        match go::read(folder)? {
            Some(project) => Ok(Some(project)),
            None => rust::read(folder),
        }
    }

    /// Returns the command that runs the project's server, or `None` if the project is only a library.
    pub fn command(&self) -> Result<Option<CommandLine>, ConfigError> {
        let named = |name: &str| self.binaries.iter().find(|binary| binary.name == name);
        let preferred = self.default_name.as_deref().into_iter().chain(SERVER_NAMES).find_map(named);
        match (preferred, self.binaries.as_slice()) {
            (Some(binary), _) | (None, [binary]) => Ok(Some(CommandLine(vec![self.usual_path(binary)]))),
            (None, []) => Ok(None),
            (None, several) => {
                let names: Vec<_> = several.iter().take(MAX_NAMED_PROGRAMS).map(|binary| &*binary.name).collect();
                Err(ConfigError(format!(
                    "the project has several programs: {}; name one in hearth.toml, as in command = \"{}\"",
                    names.join(", "),
                    names[0]
                )))
            }
        }
    }

    pub fn has_programs(&self) -> bool {
        !self.binaries.is_empty()
    }

    /// Returns whether one of these words of a command is the compiler.
    pub fn is_tool_among(&self, words: &[&str]) -> bool {
        words.contains(&self.tool)
    }

    /// Returns whether one of these words of a command is one of the project's programs.
    pub fn is_program_among(&self, words: &[&str]) -> bool {
        self.binaries.iter().any(|binary| binary.path_among(words).is_some())
    }

    /// Adds the steps that compile each program that `words` name, and returns whether there are any. With
    /// `keeps_uploaded`, a program that is among the project's files is left as it is.
    pub fn add_build_steps(
        &self,
        folder: Folder<'_>,
        words: &[&str],
        keeps_uploaded: bool,
        plan: &mut Plan,
    ) -> Result<bool, ConfigError> {
        let mut outputs = Vec::new();
        for binary in &self.binaries {
            let Some(word) = binary.path_among(words) else { continue };
            let path = if word.contains('/') { word.to_string() } else { self.usual_path(binary) };
            let path = path.trim_start_matches("/app/").trim_start_matches("./");
            if keeps_uploaded && folder.has(path) {
                plan.record("not built", format!("{path}, because it is uploaded"), self.manifest);
            } else if !path.starts_with('/') {
                outputs.push((binary, path.to_owned()));
            }
        }
        if outputs.is_empty() {
            return Ok(false);
        }

        if self.language == Language::Go {
            go::add_download(folder, plan)?;
        } else {
            rust::record_unread_settings(folder, plan)?;
        }
        for (binary, path) in outputs {
            let step = match self.language {
                Language::Go => go::build_step(binary, &path),
                _ => rust::build_step(folder, binary, &path),
            };
            plan.record("build", step.title(), self.manifest);
            plan.with_code.push(step);
        }
        plan.path_folders.push(self.output_folder);
        Ok(true)
    }

    fn usual_path(&self, binary: &Binary) -> String {
        format!("{}/{}", self.output_folder, binary.name)
    }
}
