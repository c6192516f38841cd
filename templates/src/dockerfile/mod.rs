//! Reads a Dockerfile, and turns each of its stages into the steps of a build.
//!
//! [`Dockerfile::stages`] says which stages and images the target stage needs. Once a stage's base has been built,
//! [`Dockerfile::evaluate`] gives that stage's steps, which may depend on the base's variables.

mod actions;
mod evaluate;
mod expand;
mod ignore;
mod lines;
mod stages;
#[cfg(test)]
mod tests;
mod transfers;
mod uv;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use parse_dockerfile::Instruction;

pub use self::actions::{Action, Files, Origin, content_digest, tar_of_text};
pub use self::evaluate::StageState;
pub(crate) use self::expand::Expander;
use self::ignore::IgnoreRules;
use self::lines::Script;
pub use self::stages::Stage;
pub use self::uv::skip_repeated_sync;
use crate::image::own_architecture;
use crate::project::{ConfigError, Decision, Folder, MAX_SETTINGS_SIZE, Text};

/// The names under which a folder's Dockerfile is found without a setting.
const USUAL_NAMES: [&str; 3] = ["Dockerfile", "dockerfile", "Containerfile"];
const IGNORE_FILE: &str = ".dockerignore";
const MAX_INSTRUCTIONS: usize = 500;

/// A Dockerfile whose syntax has been checked. Its context is the folder that it was read from.
#[derive(Debug)]
pub struct Dockerfile {
    /// Its path in the context.
    pub name: String,
    text: Text,
    /// The text with placeholders for what the parser cannot read. All offsets are as in `text`.
    parseable: String,
    /// Each `RUN` that has a heredoc, by its offset.
    scripts: BTreeMap<usize, Script>,
    escape: char,
    /// The values that replace the defaults of `ARG`.
    arguments: BTreeMap<String, String>,
    /// The index of the stage that is the result.
    target: usize,
    ignore_file: String,
    ignore_rules: IgnoreRules,
}

impl Dockerfile {
    /// Returns the name of the folder's Dockerfile, if it has one.
    pub fn find(folder: Folder<'_>) -> Option<&'static str> {
        let names = folder.entry_names();
        USUAL_NAMES.into_iter().find(|usual| names.iter().any(|name| name == usual) && folder.has(usual))
    }

    /// Reads the Dockerfile `name` and its ignore file. Fails if it needs anything that Hearth cannot do.
    /// `target` names the stage to build in place of the last one.
    pub fn read(
        folder: Folder<'_>,
        name: &str,
        target: Option<&str>,
        arguments: BTreeMap<String, String>,
    ) -> Result<Self, ConfigError> {
        let name = name.trim_start_matches("./");
        let Some(text) = folder.read_up_to(name, MAX_SETTINGS_SIZE)? else {
            return Err(ConfigError(format!("{} is missing, or is ignored", folder.label.join(name).display())));
        };
        let escape = lines::escape_character(&text.content);
        let (parseable, scripts) = lines::make_parseable(&text.content, escape);

        let own_ignore_file = format!("{name}{IGNORE_FILE}");
        let ignore_file = if folder.has(&own_ignore_file) { own_ignore_file } else { IGNORE_FILE.into() };
        let ignore_rules = IgnoreRules::read(folder, &ignore_file)?;

        let mut dockerfile = Self {
            name: name.into(),
            text,
            parseable,
            scripts,
            escape,
            arguments,
            target: 0,
            ignore_file,
            ignore_rules,
        };
        dockerfile.target = dockerfile.find_target(target)?;
        dockerfile.stages(own_architecture())?;
        Ok(dockerfile)
    }

    /// Returns each image that the build needs, once. A client uploads them in this order.
    pub fn images(&self, architecture: &str) -> Result<Vec<String>, ConfigError> {
        let mut images = Vec::new();
        for origin in self.stages(architecture)?.iter().flat_map(Stage::origins) {
            if let Origin::Image(reference) = origin
                && !images.contains(reference)
            {
                images.push(reference.clone());
            }
        }
        Ok(images)
    }

    /// Returns what a deploy prints as its plan.
    pub fn decisions(&self) -> Result<Vec<Decision>, ConfigError> {
        let parsed = self.parse()?;
        let stages: Vec<_> = parsed.stages().collect();
        let mut decisions = Vec::new();
        let mut record = |subject, choice| decisions.push(Decision { subject, choice, file: self.name.clone() });
        for needed in self.stages(own_architecture())? {
            record("stage", needed.title.clone());
            // An argument in the `FROM` line would hide which image it is.
            if let Origin::Image(reference) = needed.base
                && !needed.title.contains(&reference)
            {
                record("image", reference);
            }
            // A misspelt stage is taken for an image.
            for origin in needed.sources.values() {
                if let Origin::Image(reference) = origin {
                    record("image", format!("{reference}, to copy from, because no stage has that name"));
                }
            }
            for instruction in stages[needed.index].instructions {
                let subject = match instruction {
                    Instruction::Run(_) => "build",
                    Instruction::Cmd(_) | Instruction::Entrypoint(_) => "command",
                    Instruction::Healthcheck(_) | Instruction::Stopsignal(_) | Instruction::Volume(_) => "no effect",
                    _ => continue,
                };
                record(subject, self.title_at(lines::offset_of(instruction)));
            }
        }
        if !decisions.iter().any(|decision| decision.subject == "command") {
            let choice = "that of the image, because there is no CMD".into();
            decisions.push(Decision { subject: "command", choice, file: self.name.clone() });
        }
        Ok(decisions)
    }

    /// Returns whether an upload can do without a file, or a folder and all that is in it.
    pub fn can_leave_out(&self, path: &Path, is_dir: bool) -> bool {
        let is_needed = [&self.name, &self.ignore_file].iter().any(|name| Path::new(name).starts_with(path));
        !is_needed && self.ignore_rules.excludes_all_of(path, is_dir)
    }

    /// Returns the files and folders in `context` that the ignore file hides from the build. This function blocks.
    pub fn ignored_paths(&self, context: &Path) -> std::io::Result<Vec<PathBuf>> {
        self.ignore_rules.excluded_paths(context)
    }

    fn parse(&self) -> Result<parse_dockerfile::Dockerfile<'_>, ConfigError> {
        let parsed = parse_dockerfile::parse(&self.parseable).map_err(|error| {
            self.text.error_at(lines::offset_of_line(&self.parseable, error.line()), format!("{error:#}"))
        })?;
        if parsed.instructions.len() > MAX_INSTRUCTIONS {
            return Err(ConfigError(format!("{} has more than {MAX_INSTRUCTIONS} instructions", self.name)));
        }
        Ok(parsed)
    }

    /// Returns the instruction at `offset` on one line, for the log.
    fn title_at(&self, offset: usize) -> String {
        lines::title(&self.text.content, offset, self.escape)
    }
}
