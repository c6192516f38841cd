//! The versions of its languages that a project allows, and the step that installs one of them.

mod files;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::RangeInclusive;

use pep440_rs::VersionSpecifiers;

use super::folder::Folder;
use super::plan::Step;
use super::python::Script;
use super::text::ConfigError;

const INSTALL_SCRIPT: &str = include_str!("install.py");
/// No part of a real version is as high as this.
const MAX_PART: u64 = 99;
const MAX_COMPILER_MINOR: u64 = 199;
const MAX_NODE_MAJOR: u64 = 40;
/// Python 3's minor versions, in the order of preference. The oldest that a project allows is the likeliest to have
/// wheels for its packages. Those that are past their end of life come last.
const PYTHON_SERIES: [u64; 9] = [11, 12, 13, 14, 15, 16, 10, 9, 8];
/// Node's major versions, in the order of preference: the newest with long-term support comes first.
const NODE_SERIES: [u64; 14] = [26, 24, 22, 20, 18, 16, 14, 12, 25, 23, 21, 19, 17, 27];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Language {
    Python,
    Node,
    Go,
    Rust,
}

impl Language {
    pub fn name(self) -> &'static str {
        match self {
            Self::Python => "Python",
            Self::Node => "Node",
            Self::Go => "Go",
            Self::Rust => "Rust",
        }
    }

    fn is_compiled(self) -> bool {
        matches!(self, Self::Go | Self::Rust)
    }

    /// Returns a step that prints the version on `PATH`. It needs no shell, which an image may lack.
    pub fn version_step(self) -> Step {
        let argv = match self {
            Self::Python => ["python3", "--version"],
            Self::Node => ["node", "--version"],
            Self::Go => ["go", "version"],
            Self::Rust => ["rustc", "--version"],
        };
        Step::Program { title: argv.join(" "), argv: argv.map(String::from).into() }
    }

    /// Returns the step that installs the newest of `releases`, which is in conda's syntax.
    fn install_step(self, releases: &str) -> Step {
        Step::python_script(format!("install {} {releases}", self.name()), INSTALL_SCRIPT, &[self.name(), releases])
    }

    /// Returns all series that a project could mean, including the oldest and those still to come.
    fn all_series(self) -> Vec<Series> {
        match self {
            Self::Python => vec![Series { major: 3, minors: 0..=MAX_PART }],
            Self::Node => (0..=MAX_NODE_MAJOR).map(|major| Series { major, minors: 0..=MAX_PART }).collect(),
            Self::Go | Self::Rust => self.series(),
        }
    }

    /// Returns the series of releases that Hearth can install, in the order of preference.
    fn series(self) -> Vec<Series> {
        match self {
            Self::Python => PYTHON_SERIES.map(|minor| Series { major: 3, minors: minor..=minor }).into(),
            Self::Node => NODE_SERIES.map(|major| Series { major, minors: 0..=MAX_PART }).into(),
            // Each release of these compiles what the earlier ones did.
            Self::Go | Self::Rust => vec![Series { major: 1, minors: 0..=MAX_COMPILER_MINOR }],
        }
    }
}

/// Returns the step that installs the Node of the template `node`.
pub fn default_node_step() -> Step {
    Language::Node.install_step(&format!("{}.*", NODE_SERIES[0]))
}

/// A release's major, minor and patch numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Version([u64; 3]);

impl Version {
    /// Reads what `--version` prints, such as `Python 3.11.2` or `v22.1.0`.
    pub fn from_output(output: &str) -> Option<Self> {
        let mut numbers = output.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
        Some(Self([numbers.next()?, numbers.next()?, numbers.next()?]))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}

/// Releases that can replace each other, such as those of Python 3.13 or of Node 22.
struct Series {
    major: u64,
    minors: RangeInclusive<u64>,
}

impl Series {
    /// Returns every version that the series could have, from the oldest.
    fn versions(&self) -> Vec<Version> {
        let patches_of = |minor| (0..=MAX_PART).map(move |patch| Version([self.major, minor, patch]));
        self.minors.clone().flat_map(patches_of).collect()
    }
}

/// The versions that one file allows.
#[derive(Debug)]
struct Constraint {
    file: String,
    /// The constraint as the file spells it.
    text: String,
    range: Range,
}

#[derive(Debug)]
enum Range {
    /// Python's syntax, such as `>=3.10,!=3.11.1`.
    Pep440(VersionSpecifiers),
    /// npm's syntax, such as `^20.10 || 22`. Poetry's is nearly the same, and a bare `3.13` fits it too.
    Npm(nodejs_semver::Range),
}

impl Constraint {
    fn allows(&self, version: Version) -> bool {
        let [major, minor, patch] = version.0;
        match &self.range {
            Range::Pep440(specifiers) => specifiers.contains(&pep440_rs::Version::new(version.0)),
            Range::Npm(range) => range.satisfies(&(major, minor, patch).into()),
        }
    }
}

/// All that a project's files say about the version of one language.
#[derive(Debug)]
pub struct VersionRequirement {
    pub language: Language,
    constraints: Vec<Constraint>,
}

impl VersionRequirement {
    /// Reads the project's files. Returns `None` if they say nothing about the version, and fails if they
    /// contradict each other.
    pub(super) fn read(
        folder: Folder<'_>,
        language: Language,
        script: Option<&Script>,
    ) -> Result<Option<Self>, ConfigError> {
        let constraints = files::read_constraints(folder, language, script)?;
        // No built-in template has a compiler, so one is installed in any case.
        if constraints.is_empty() && !language.is_compiled() {
            return Ok(None);
        }
        let requirement = Self { language, constraints };
        // An image may have a version that Hearth could not install, so every series counts here.
        let is_possible =
            || language.all_series().iter().flat_map(Series::versions).any(|version| requirement.allows(version));
        if requirement.preferred_releases().is_none() && !is_possible() {
            return Err(ConfigError(format!("{requirement}, and no version is all of that; correct one of the files")));
        }
        Ok(Some(requirement))
    }

    pub fn allows(&self, version: Version) -> bool {
        self.constraints.iter().all(|constraint| constraint.allows(version))
    }

    /// Returns each file's name, with the constraint that it holds.
    pub(super) fn by_file(&self) -> impl Iterator<Item = (&str, &str)> {
        self.constraints.iter().map(|constraint| (constraint.file.as_str(), constraint.text.as_str()))
    }

    /// Returns the step that installs the newest allowed release of the preferred series. Projects that allow that
    /// series' newest release all get the same step, and so share its layer.
    pub fn install_step(&self) -> Result<Step, ConfigError> {
        let Some(releases) = self.preferred_releases() else {
            return Err(ConfigError(format!(
                "{self}, which Hearth cannot install; allow a current version, or set `image`"
            )));
        };
        Ok(self.language.install_step(&releases))
    }

    /// Returns whether the project rules out the newest release of the series that [`Self::install_step`] installs.
    pub fn pins_older_release(&self) -> bool {
        self.preferred_releases().is_some_and(|releases| !releases.ends_with('*'))
    }

    fn preferred_releases(&self) -> Option<String> {
        self.language.series().iter().find_map(|series| self.conda_spec(series))
    }

    /// Returns the allowed part of `series` in conda's syntax, or `None` if that is empty.
    fn conda_spec(&self, series: &Series) -> Option<String> {
        let versions = series.versions();
        let oldest = versions.iter().find(|version| self.allows(**version))?;
        let newest = versions.iter().rfind(|version| self.allows(**version))?;
        let [major, minor, _] = newest.0;
        Some(match self.language {
            _ if oldest == newest => format!("=={newest}"),
            _ if Some(newest) != versions.last() => format!(">={oldest},<={newest}"),
            Language::Python => format!("{major}.{minor}.*"),
            Language::Node | Language::Go | Language::Rust => format!("{major}.*"),
        })
    }
}

impl fmt::Display for VersionRequirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let constraints: Vec<_> = self.by_file().map(|(file, text)| format!("{text} in {file}")).collect();
        let asked = format!("{} {}", self.language.name(), constraints.join(", and "));
        write!(f, "the project asks for {}", asked.trim_end())
    }
}
