//! Plans the install of a project that uv, Poetry or Pipenv manages, or that has a `pylock.toml`.
//!
//! The project's own tool does the work, and refuses a stale lock file. Unless the lock file names a folder of the
//! project, the packages are installed before the code is added, so that a change to the code leaves them cached.

use super::PYPROJECT;
use super::installer::{InstallSteps, Installer};
use crate::project::folder::{Folder, MAX_LOCK_FILE_SIZE};
use crate::project::plan::Step;
use crate::project::text::ConfigError;
use crate::project::toml_file::TomlFile;

const POETRY: &str = "poetry==2.5.4";
const PIPENV: &str = "pipenv==2026.14.2";
/// `--inexact` keeps the packages that Hearth adds, such as pip and the web server.
const UV_SYNC: &str = "uv sync --no-dev --inexact";
/// The keys of `[tool.uv]` that change what is installed.
const UV_SETTINGS: [&str; 7] = [
    "constraint-dependencies",
    "extra-index-url",
    "index",
    "index-url",
    "override-dependencies",
    "sources",
    "workspace",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manager {
    Uv,
    Poetry,
    Pipenv,
    Pylock,
}

impl Manager {
    pub const ALL: [Self; 4] = [Self::Uv, Self::Poetry, Self::Pipenv, Self::Pylock];

    pub fn lock_file(self) -> &'static str {
        match self {
            Self::Uv => "uv.lock",
            Self::Poetry => "poetry.lock",
            Self::Pipenv => "Pipfile.lock",
            Self::Pylock => "pylock.toml",
        }
    }

    /// Returns the project's manager, with the file that shows it. Fails if it has the lock files of several.
    pub fn find(folder: Folder<'_>, pyproject: &TomlFile) -> Result<Option<(Self, &'static str)>, ConfigError> {
        let mut locked = Vec::new();
        for manager in Self::ALL {
            folder.refuse_misnamed(manager.lock_file())?;
            // A `pylock.toml` beside another lock file was exported from that.
            let is_export = manager == Self::Pylock && !locked.is_empty();
            if folder.has_file_or_link(manager.lock_file()) && !is_export {
                locked.push(manager);
            }
        }

        let has_uv_file = folder.has("uv.toml") && pyproject.has(&["project"]);
        let has_uv_setting = |key| pyproject.has(&["tool", "uv", key]);
        let has_poetry_setting = |key| pyproject.has(&["tool", "poetry", key]);
        match locked[..] {
            [manager] => Ok(Some((manager, manager.lock_file()))),
            [first, second, ..] => Err(ConfigError(format!(
                "there are both {} and {}; delete the one that is out of date, or list it in .hearthignore",
                first.lock_file(),
                second.lock_file()
            ))),
            [] if folder.has("Pipfile") && !pyproject.has(&["project", "dependencies"]) => {
                Ok(Some((Self::Pipenv, "Pipfile")))
            }
            [] if ["dependencies", "source"].into_iter().any(has_poetry_setting) => Ok(Some((Self::Poetry, PYPROJECT))),
            [] if has_uv_file || UV_SETTINGS.into_iter().any(has_uv_setting) => Ok(Some((Self::Uv, PYPROJECT))),
            [] => Ok(None),
        }
    }

    /// Returns the steps that install the project. `words` are those of the commands that may call the manager later.
    pub fn install_steps(
        self,
        folder: Folder<'_>,
        pyproject: &TomlFile,
        words: &[&str],
    ) -> Result<InstallSteps, ConfigError> {
        // A lock file is large and written by a program, so it is searched and not parsed.
        let lock = folder.read_up_to(self.lock_file(), MAX_LOCK_FILE_SIZE)?.map(|text| text.content);
        let project = ManagedProject { folder, pyproject, lock, words };
        match self {
            Self::Uv => project.install_with_uv(),
            Self::Poetry => project.install_with_poetry(),
            Self::Pipenv => project.install_with_pipenv(),
            Self::Pylock => project.install_pylock(),
        }
    }
}

struct ManagedProject<'a> {
    folder: Folder<'a>,
    pyproject: &'a TomlFile,
    /// The content of the lock file.
    lock: Option<String>,
    words: &'a [&'a str],
}

impl ManagedProject<'_> {
    fn install_with_uv(&self) -> Result<InstallSteps, ConfigError> {
        let required_version = self.pyproject.string(&["tool", "uv", "required-version"]).unwrap_or_default();
        let operator = if required_version.starts_with(|c: char| c.is_ascii_digit()) { "==" } else { "" };
        let uv = Installer::from_package(format!("uv{operator}{required_version}"), self.words.contains(&"uv"));
        let Some(lock) = &self.lock else { return Ok(after_code(uv.step(UV_SYNC))) };

        let files = [PYPROJECT, "uv.lock", "uv.toml"];
        let locked_sync = uv.step(&format!("{UV_SYNC} --locked"));
        if !lock.lines().any(is_local_uv_source) {
            return self.before_code(&files, locked_sync);
        }
        // The lock file can be checked only once all of the workspace is there.
        let steps = self.before_code(&files, uv.step(&format!("{UV_SYNC} --frozen --no-install-local")))?;
        Ok(InstallSteps { with_code: vec![locked_sync], ..steps })
    }

    fn install_with_poetry(&self) -> Result<InstallSteps, ConfigError> {
        let poetry = Installer::from_package(POETRY, self.words.contains(&"poetry"));
        let install = poetry.step("poetry install --only main --no-root --compile");
        let needs_code = self.lock.is_none() || self.lock_mentions(&["type = \"directory\"", "type = \"file\""]);
        let mut steps = if needs_code {
            after_code(install)
        } else {
            self.before_code(&[PYPROJECT, "poetry.lock", "poetry.toml"], install)?
        };
        if self.has_poetry_package() {
            steps.with_code.push(Installer::pip().step("uv pip install --no-deps --editable ."));
        }
        Ok(steps)
    }

    /// Returns whether the project has a package of its own. Many leave Poetry in package mode without having one.
    fn has_poetry_package(&self) -> bool {
        let setting = |key| self.pyproject.get(&["tool", "poetry", key]);
        if setting("package-mode").and_then(toml::Value::as_bool) == Some(false) {
            return false;
        }
        let name = self.pyproject.get(&["project", "name"]).or(setting("name")).and_then(toml::Value::as_str);
        let has_module = name.is_some_and(|name| {
            let module = name.to_lowercase().replace(['-', '.'], "_");
            let paths = [format!("{module}.py"), format!("src/{module}.py"), format!("src/{module}"), module];
            paths.iter().any(|path| self.folder.has(path))
        });
        has_module || setting("packages").is_some()
    }

    fn install_with_pipenv(&self) -> Result<InstallSteps, ConfigError> {
        let pipenv = Installer::from_package(PIPENV, self.words.contains(&"pipenv"));
        if self.lock.is_none() {
            return Ok(after_code(pipenv.step("pipenv install")));
        }
        let install = pipenv.step("pipenv install --deploy");
        if self.lock_mentions(&["\"path\":", "\"file\":"]) {
            return Ok(after_code(install));
        }
        self.before_code(&["Pipfile", "Pipfile.lock"], install)
    }

    fn install_pylock(&self) -> Result<InstallSteps, ConfigError> {
        let uv = Installer::from_package("uv", self.words.contains(&"uv"));
        let install = uv.step("uv pip install -r pylock.toml");
        if self.lock_mentions(&["path ="]) {
            return Ok(after_code(install));
        }
        self.before_code(&["pylock.toml"], install)
    }

    fn lock_mentions(&self, phrases: &[&str]) -> bool {
        self.lock.as_ref().is_some_and(|lock| phrases.iter().any(|phrase| lock.contains(phrase)))
    }

    /// Returns the steps that run `install` before the code is added, on those of `files` that exist.
    fn before_code(&self, files: &[&str], install: Step) -> Result<InstallSteps, ConfigError> {
        let copies = Step::Files(self.folder.copies_of(files)?);
        Ok(InstallSteps { before_code: vec![copies, install], with_code: Vec::new() })
    }
}

fn after_code(install: Step) -> InstallSteps {
    InstallSteps { before_code: Vec::new(), with_code: vec![install] }
}

/// Returns whether a line of `uv.lock` gives a package's source as a path in the project. The project itself is the
/// "virtual" source `.` if it is not a package.
fn is_local_uv_source(line: &str) -> bool {
    let Some(source) = line.strip_prefix("source = { ") else { return false };
    let is_local = ["editable", "directory", "path", "virtual"].iter().any(|kind| source.starts_with(kind));
    is_local && source != "virtual = \".\" }"
}
