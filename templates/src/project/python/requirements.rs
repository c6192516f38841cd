//! Plans the install of a Python project that lists its dependencies as pip reads them: in requirements files, in
//! `pyproject.toml`, or for setuptools.
//!
//! Where it can, the install runs before the code is added, so that a change to the code leaves it cached.

use std::path::{Component, Path, PathBuf};

use super::installer::{InstallSteps, Installer};
use crate::project::folder::Folder;
use crate::project::plan::{BuildFile, Step};
use crate::project::text::{ConfigError, SizeLimit};
use crate::project::toml_file::TomlFile;

pub const REQUIREMENTS: &str = "requirements.txt";
/// The usual names for the requirements of production, in a project that has a file for each environment.
const PRODUCTION_REQUIREMENTS: [&str; 3] =
    ["requirements/production.txt", "requirements/prod.txt", "requirements/base.txt"];
const MAX_FILES: usize = 50;
/// The limit for `requirements.txt` and all that it includes, together.
const MAX_TOTAL_SIZE: SizeLimit = SizeLimit::MiB(8);
/// Where the files go for an install that runs before the code is added. A build keeps nothing in `/tmp`.
pub const STAGING_FOLDER: &str = "/tmp/requirements";
/// The options with which one requirements file includes another.
const INCLUDE_FLAGS: [&str; 4] = ["--requirement", "--constraint", "-r", "-c"];
/// With any other option in a requirements file, uv could install something else than pip would.
const OPTIONS_THAT_UV_SHARES: [&str; 7] = ["-r", "--requirement", "-c", "--constraint", "-e", "--editable", "--hash"];

/// Returns the steps that install the requirements file `name`. There are none if it is missing or lists nothing.
pub fn from_file(folder: Folder<'_>, name: &str) -> Result<InstallSteps, ConfigError> {
    folder.refuse_misnamed(name)?;
    let mut requirements = Requirements::default();
    if folder.has_file_or_link(name) {
        requirements.read_file(folder, name)?;
    }
    Ok(requirements.into_steps())
}

/// Returns the steps that install these requirements. There are none for an empty list.
pub fn from_list(requirements: &[&str]) -> InstallSteps {
    let content: String = requirements.iter().map(|line| format!("{line}\n")).collect();
    let needs_code = content.contains("file:");
    let file = RequirementsFile { name: REQUIREMENTS.into(), content };
    Requirements { files: vec![file], needs_code }.into_steps()
}

/// Returns the steps that install the `dependencies` of `pyproject.toml`, and the project itself if it is a package.
pub fn from_pyproject(folder: Folder<'_>, pyproject: &TomlFile) -> InstallSteps {
    let mut steps = from_list(&pyproject.strings(&["project", "dependencies"]));
    if pyproject.strings(&["project", "dynamic"]).contains(&"dependencies") {
        // Only the project's build backend can list these dependencies.
        steps.with_code.push(Installer::pip().step("uv pip install ."));
    } else if folder.has("src") && pyproject.has(&["build-system"]) {
        steps.with_code.push(Installer::pip().step("uv pip install --no-deps ."));
    }
    steps
}

/// Returns the steps for a project that lists its dependencies in a less usual place, and the name of that file.
pub fn from_other_files(folder: Folder<'_>) -> Result<Option<(InstallSteps, &'static str)>, ConfigError> {
    if let Some(name) = PRODUCTION_REQUIREMENTS.into_iter().find(|name| folder.has(name)) {
        return Ok(Some((from_file(folder, name)?, name)));
    }
    for name in ["setup.cfg", "setup.py"] {
        if folder.read_if_possible(name).is_some_and(|content| content.contains("install_requires")) {
            let with_code = vec![Installer::pip().step("uv pip install .")];
            return Ok(Some((InstallSteps { before_code: Vec::new(), with_code }, name)));
        }
    }
    Ok(None)
}

/// The dependencies of a project, as files for `pip install -r`.
#[derive(Default)]
struct Requirements {
    /// The first file includes the others.
    files: Vec<RequirementsFile>,
    /// Whether pip will read other files of the project, so that the install must wait for the code.
    needs_code: bool,
}

struct RequirementsFile {
    /// The path from the top of the project.
    name: String,
    content: String,
}

impl Requirements {
    /// Reads the requirements file `name`, and the files that it includes. If it is missing, the install has to wait
    /// for the code.
    fn read_file(&mut self, folder: Folder<'_>, name: &str) -> Result<(), ConfigError> {
        let Some(text) = folder.read_up_to(name, MAX_TOTAL_SIZE)? else {
            self.needs_code = true;
            return Ok(());
        };
        let bytes_so_far: usize = self.files.iter().map(|file| file.content.len()).sum();
        if (bytes_so_far + text.content.len()) as u64 > MAX_TOTAL_SIZE.bytes() {
            return Err(ConfigError(format!(
                "{REQUIREMENTS} and the files that it includes are larger than {MAX_TOTAL_SIZE} together; shorten them, or \
                 install with `build`"
            )));
        }
        self.files.push(RequirementsFile { name: name.into(), content: text.content.clone() });

        for line in text.content.lines().map(without_comment) {
            match included_path(line) {
                // pip downloads an included URL by itself.
                Some(_) if line.contains("://") => {}
                Some(included) => self.read_included(folder, &resolve_include(name, included))?,
                None => self.needs_code |= names_local_path(line),
            }
        }
        Ok(())
    }

    fn read_included(&mut self, folder: Folder<'_>, name: &str) -> Result<(), ConfigError> {
        if self.files.iter().any(|file| file.name == name) {
            return Ok(());
        }
        if self.files.len() < MAX_FILES && folder.has(name) {
            return self.read_file(folder, name);
        }
        // The file cannot be staged, so pip has to look for it in the code.
        self.needs_code = true;
        Ok(())
    }

    fn into_steps(self) -> InstallSteps {
        let mut steps = InstallSteps::default();
        if self.lines().all(str::is_empty) {
            return steps;
        }
        if self.needs_code {
            steps.with_code = self.write_and_install("/app");
        } else {
            steps.before_code = self.write_and_install(STAGING_FOLDER);
        }
        steps
    }

    /// Returns the lines of all the files, without their comments.
    fn lines(&self) -> impl Iterator<Item = &str> {
        self.files.iter().flat_map(|file| file.content.lines()).map(without_comment)
    }

    /// Returns the steps that write the files into the sandbox's folder `target`, as UTF-8, and install them.
    fn write_and_install(self, target: &str) -> Vec<Step> {
        let words = self.lines().flat_map(|line| line.split([' ', '=']));
        let suits_uv = words.filter(|word| word.starts_with('-')).all(|word| OPTIONS_THAT_UV_SHARES.contains(&word));
        let pip = if suits_uv { "uv pip" } else { "pip" };
        let install = Installer::pip().step(&format!("{pip} install -r {target}/{}", self.files[0].name));

        let files = self.files.into_iter().map(|file| BuildFile::text(format!("{target}/{}", file.name), file.content));
        vec![Step::Files(files.collect()), install]
    }
}

fn without_comment(line: &str) -> &str {
    let line = line.split(" #").next().unwrap_or_default().trim();
    if line.starts_with('#') { "" } else { line }
}

/// Returns the path in a line such as `-r more.txt`.
fn included_path(line: &str) -> Option<&str> {
    let argument = INCLUDE_FLAGS.iter().find_map(|flag| line.strip_prefix(flag))?;
    Some(argument.trim_start_matches([' ', '=']))
}

/// Returns the path of `included` from the top of the project. It has no `.` and no `//`, so that each file has one
/// spelling.
fn resolve_include(including: &str, included: &str) -> String {
    let path = Path::new(including).with_file_name(included);
    let normalized: PathBuf = path.components().filter(|part| *part != Component::CurDir).collect();
    normalized.display().to_string()
}

/// Returns whether a requirement makes pip read a local file or folder.
fn names_local_path(line: &str) -> bool {
    let is_find_links = line.starts_with("-f") || line.starts_with("--find-links");
    if is_find_links && !line.contains("://") {
        return true;
    }
    line.split([' ', '=']).any(|word| {
        let is_relative_path = !word.contains(':') && (word.contains('/') || word.ends_with(".whl"));
        word.starts_with(['.', '/']) || word.starts_with("file:") || is_relative_path
    })
}
