//! Reads a Python project's dependencies from `requirements.txt` or `pyproject.toml`, and plans their install.
//!
//! Where it can, the install runs before the code is added, so that a change to the code leaves it cached.

use std::path::{Component, Path, PathBuf};

use crate::project::folder::Folder;
use crate::project::plan::{BuildFile, Step};
use crate::project::text::{ConfigError, SizeLimit};

const REQUIREMENTS: &str = "requirements.txt";
const PYPROJECT: &str = "pyproject.toml";
const MAX_FILES: usize = 50;
/// The limit for `requirements.txt` and all that it includes, together.
const MAX_TOTAL_SIZE: SizeLimit = SizeLimit::MiB(8);
/// Where the files go for an install that runs before the code is added. A build keeps nothing in `/tmp`.
const STAGING_FOLDER: &str = "/tmp/requirements";
/// The options with which one requirements file includes another.
const INCLUDE_FLAGS: [&str; 4] = ["--requirement", "--constraint", "-r", "-c"];

/// The steps that install a project's dependencies.
#[derive(Default)]
pub struct InstallSteps {
    pub before_code: Vec<Step>,
    pub with_code: Vec<Step>,
}

impl InstallSteps {
    pub fn is_empty(&self) -> bool {
        self.before_code.is_empty() && self.with_code.is_empty()
    }
}

/// Returns the steps that install what the project lists. There are none if it lists nothing.
pub fn install_steps(folder: Folder<'_>) -> Result<InstallSteps, ConfigError> {
    folder.refuse_misnamed(REQUIREMENTS)?;
    if folder.has("Pipfile") && !folder.has(REQUIREMENTS) && !folder.has(PYPROJECT) {
        return Err(ConfigError(format!("Pipfile is not read; run `pipenv requirements > {REQUIREMENTS}`")));
    }

    let mut requirements = Requirements::default();
    if folder.has_file_or_link(REQUIREMENTS) {
        requirements.read_file(folder, REQUIREMENTS)?;
    } else {
        requirements.read_pyproject(folder)?;
    }
    Ok(requirements.into_steps())
}

/// The dependencies of a project, as files for `pip install -r`.
#[derive(Default)]
struct Requirements {
    files: Vec<RequirementsFile>,
    /// Whether pip will read other files of the project, so that the install must wait for the code.
    needs_code: bool,
    /// The shell line that installs the project itself, if it is a package.
    install_project: Option<&'static str>,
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

    /// Reads `pyproject.toml`, if there is one, and turns its dependencies into a `requirements.txt`.
    fn read_pyproject(&mut self, folder: Folder<'_>) -> Result<(), ConfigError> {
        let Some(text) = folder.read(PYPROJECT)? else { return Ok(()) };
        let document = toml::Value::Table(text.parse_toml_table()?);
        let dependencies = strings_at(&document, &["project", "dependencies"]);

        let is_dynamic = strings_at(&document, &["project", "dynamic"]).contains(&"dependencies");
        let uses_poetry = dependencies.is_empty() && value_at(&document, &["tool", "poetry", "dependencies"]).is_some();
        if is_dynamic || uses_poetry {
            // Only the project's build backend can list these dependencies.
            self.install_project = Some("python3 -m pip install .");
        } else if folder.has("src") && document.get("build-system").is_some() {
            self.install_project = Some("python3 -m pip install --no-deps .");
        }

        let content: String = dependencies.iter().map(|line| format!("{line}\n")).collect();
        self.needs_code = content.contains("file:");
        self.files.push(RequirementsFile { name: REQUIREMENTS.into(), content });
        Ok(())
    }

    fn into_steps(self) -> InstallSteps {
        let mut steps = InstallSteps::default();
        let has_requirement =
            |file: &RequirementsFile| file.content.lines().any(|line| !without_comment(line).is_empty());
        if self.files.iter().any(has_requirement) {
            if self.needs_code {
                steps.with_code = write_and_install(self.files, "/app");
            } else {
                steps.before_code = write_and_install(self.files, STAGING_FOLDER);
            }
        }
        if let Some(line) = self.install_project {
            steps.with_code.push(Step::Shell(line.into()));
        }
        steps
    }
}

/// Returns the steps that write `files` into the sandbox's folder `target`, as UTF-8, and run pip on them.
fn write_and_install(files: Vec<RequirementsFile>, target: &str) -> Vec<Step> {
    let files = files.into_iter().map(|file| BuildFile::text(format!("{target}/{}", file.name), file.content));
    vec![Step::Files(files.collect()), Step::Shell(format!("python3 -m pip install -r {target}/{REQUIREMENTS}"))]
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

fn value_at<'a>(document: &'a toml::Value, keys: &[&str]) -> Option<&'a toml::Value> {
    keys.iter().try_fold(document, |table, key| table.get(key))
}

/// Returns the strings of the array under `keys`, or none if there is no array there.
fn strings_at<'a>(document: &'a toml::Value, keys: &[&str]) -> Vec<&'a str> {
    match value_at(document, keys) {
        Some(toml::Value::Array(items)) => items.iter().filter_map(toml::Value::as_str).collect(),
        _ => Vec::new(),
    }
}
