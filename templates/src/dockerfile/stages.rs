//! Works out which stages a Dockerfile's target stage needs, and refuses what Hearth cannot do in them.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use parse_dockerfile::{CmdInstruction, Command, EntrypointInstruction, Flag, Instruction, Source};

use super::expand::{Expander, MAX_EXPANDED_BYTES, split_words};
use super::transfers::{Mount, check_addable, flag_value, parse_mode};
use super::{Dockerfile, Origin, lines};
use crate::image::check_reference;
use crate::project::ConfigError;

/// The most stages and images that one build may need.
const MAX_ORIGINS: usize = 32;

/// A stage that has to be built.
#[derive(Debug)]
pub struct Stage {
    /// Its position in the Dockerfile.
    pub index: usize,
    /// Its `FROM` line.
    pub title: String,
    pub base: Origin,
    /// The value of its `--platform`. Only the server can check that, because a client may have another architecture.
    pub(super) platform: Option<String>,
    /// The stages and images that it copies from, by the names that it gives them.
    pub(super) sources: BTreeMap<String, Origin>,
}

impl Stage {
    pub(super) fn origins(&self) -> impl Iterator<Item = &Origin> {
        [&self.base].into_iter().chain(self.sources.values())
    }
}

impl Dockerfile {
    /// Returns the index of the stage with this name, or of the last one.
    pub(super) fn find_target(&self, name: Option<&str>) -> Result<usize, ConfigError> {
        let parsed = self.parse()?;
        let all: Vec<_> = parsed.stages().collect();
        let Some(name) = name else { return Ok(all.len() - 1) };
        position_of(name, &all).ok_or_else(|| {
            ConfigError(format!("{} has no stage {name:?}; `target` takes the name after a `FROM ... AS`", self.name))
        })
    }

    /// Returns the target stage, after those that it needs, in the order in which to build them.
    pub fn stages(&self, architecture: &str) -> Result<Vec<Stage>, ConfigError> {
        let parsed = self.parse()?;
        let all: Vec<_> = parsed.stages().collect();
        let globals = self.global_arguments(architecture)?;

        let mut stages = Vec::new();
        let mut needed = BTreeSet::from([self.target]);
        while let Some(index) = needed.pop_last() {
            let stage = self.read_stage(&all, index, &globals)?;
            for origin in stage.origins() {
                if let Origin::Stage(earlier) = origin {
                    needed.insert(*earlier);
                }
            }
            stages.insert(0, stage);
        }
        if stages.iter().flat_map(Stage::origins).collect::<HashSet<_>>().len() > MAX_ORIGINS {
            return Err(ConfigError(format!("{} uses more than {MAX_ORIGINS} stages and images", self.name)));
        }
        Ok(stages)
    }

    /// Returns the values of the `ARG`s above the first `FROM`, and of those that describe the platform.
    pub(super) fn global_arguments(&self, architecture: &str) -> Result<Expander, ConfigError> {
        let mut globals = Expander { variables: BTreeMap::new(), escape: self.escape };
        let platform = format!("linux/{architecture}");
        for side in ["BUILD", "TARGET"] {
            for (name, value) in [("PLATFORM", &*platform), ("OS", "linux"), ("ARCH", architecture), ("VARIANT", "")] {
                globals.variables.insert(format!("{side}{name}"), value.into());
            }
        }
        for instruction in self.parse()?.global_args() {
            let at_line = |cause| self.text.error_at(instruction.arg.span.start, cause);
            for declaration in split_words(&instruction.arguments.value, self.escape) {
                let argument = self.declare_argument(declaration, &globals, &globals).map_err(at_line)?;
                globals.variables.extend(argument);
                check_total_size(&globals.variables).map_err(at_line)?;
            }
        }
        Ok(globals)
    }

    /// Returns the name and the value that `NAME` or `NAME=DEFAULT` declares, or `None` if it has no value.
    pub(super) fn declare_argument(
        &self,
        declaration: &str,
        scope: &Expander,
        globals: &Expander,
    ) -> Result<Option<(String, String)>, String> {
        let (name, default) = match declaration.split_once('=') {
            Some((name, default)) => (name, Some(scope.word(default)?)),
            None => (declaration, globals.variables.get(declaration).cloned()),
        };
        Ok(self.arguments.get(name).cloned().or(default).map(|value| (name.into(), value)))
    }

    fn read_stage(
        &self,
        all: &[parse_dockerfile::Stage<'_, '_>],
        index: usize,
        globals: &Expander,
    ) -> Result<Stage, ConfigError> {
        let from = all[index].from;
        let offset = from.from.span.start;
        let mut platform = None;
        let mut find_base = || {
            check_flags("FROM", &from.options, &["platform"])?;
            platform = flag_value(&from.options, "platform").map(|value| globals.word(value)).transpose()?;
            find_origin(&globals.word(&from.image.value)?, &all[..index])
        };
        let base = find_base().map_err(|cause| self.text.error_at(offset, cause))?;

        let mut sources = BTreeMap::new();
        for instruction in all[index].instructions {
            let at_line = |cause| self.text.error_at(lines::offset_of(instruction), cause);
            for name in check_and_list_sources(instruction).map_err(at_line)? {
                if name.parse() == Ok(index) || position_of(&name, &all[index..]).is_some() {
                    return Err(at_line(format!("the stage {name} has to come before this one")));
                }
                let origin = globals.word(&name).and_then(|name| find_origin(&name, &all[..index]));
                sources.insert(name, origin.map_err(at_line)?);
            }
        }
        Ok(Stage { index, title: self.title_at(offset), base, platform, sources })
    }
}

pub(super) fn check_total_size(variables: &BTreeMap<String, String>) -> Result<(), String> {
    if variables.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_EXPANDED_BYTES {
        return Err(format!("the variables take more than {}KiB together", MAX_EXPANDED_BYTES >> 10));
    }
    Ok(())
}

/// Returns what `name` stands for: one of the `earlier` stages, `scratch`, or an image.
fn find_origin(name: &str, earlier: &[parse_dockerfile::Stage<'_, '_>]) -> Result<Origin, String> {
    let by_number = name.parse().ok().filter(|index| *index < earlier.len());
    match position_of(name, earlier).or(by_number) {
        Some(index) => Ok(Origin::Stage(index)),
        None if name == "scratch" => Ok(Origin::Scratch),
        None => check_reference(name).map(|()| Origin::Image(name.into())),
    }
}

fn position_of(name: &str, stages: &[parse_dockerfile::Stage<'_, '_>]) -> Option<usize> {
    stages.iter().position(|stage| stage.from.as_.as_ref().is_some_and(|(_, own)| own.value.eq_ignore_ascii_case(name)))
}

/// Fails if Hearth cannot carry an instruction out. Returns the names of the stages and images that it reads.
fn check_and_list_sources(instruction: &Instruction<'_>) -> Result<Vec<String>, String> {
    match instruction {
        Instruction::Onbuild(_) => Err("ONBUILD is not supported; write the instruction in the later stage".into()),
        Instruction::Add(add) => {
            check_flags("ADD", &add.options, &["chmod", "chown", "link"])?;
            check_literal_mode(&add.options)?;
            for source in &add.src {
                if let Source::Path(path) = source {
                    check_addable(&path.value)?;
                }
            }
            Ok(Vec::new())
        }
        Instruction::Cmd(CmdInstruction { arguments, .. })
        | Instruction::Entrypoint(EntrypointInstruction { arguments, .. })
            if matches!(arguments, Command::Shell(line) if line.value.replace(' ', "").starts_with("['")) =>
        {
            Err("a list needs double quotes, as in [\"python3\", \"main.py\"]".into())
        }
        Instruction::Copy(copy) => {
            check_flags("COPY", &copy.options, &["chmod", "chown", "from", "link"])?;
            check_literal_mode(&copy.options)?;
            Ok(flag_value(&copy.options, "from").map(String::from).into_iter().collect())
        }
        Instruction::Run(run) => {
            check_flags("RUN", &run.options, &["mount"])?;
            Ok(Mount::parse_all(&run.options)?.iter().filter_map(|mount| mount.from().map(String::from)).collect())
        }
        _ => Ok(Vec::new()),
    }
}

/// Checks a `--chmod` that has no variable. The others are checked once their values are known.
fn check_literal_mode(flags: &[Flag<'_>]) -> Result<(), String> {
    match flag_value(flags, "chmod") {
        Some(mode) if !mode.contains(['$', '"', '\'']) => parse_mode(mode).map(drop),
        _ => Ok(()),
    }
}

fn check_flags(keyword: &str, flags: &[Flag<'_>], supported: &[&str]) -> Result<(), String> {
    match flags.iter().find(|flag| !supported.contains(&&*flag.name.value)) {
        Some(flag) => {
            Err(format!("`{keyword} --{}` is not supported, only --{}", flag.name.value, supported.join(", --")))
        }
        None => Ok(()),
    }
}
