//! Plans the build of a Python project: a virtual environment, the project's dependencies, any package that the
//! command needs but the project may not list, and Django's static files.

mod app;
mod installer;
mod managers;
mod requirements;
mod script;
mod unread;

pub use self::app::{App, Scope};
use self::installer::{InstallSteps, Installer};
use self::managers::Manager;
pub use self::script::Script;
use super::folder::Folder;
use super::plan::{Plan, Step};
use super::text::ConfigError;
use super::toml_file::TomlFile;

const PYPROJECT: &str = "pyproject.toml";
/// Each of these is installed if the command or a build step names it.
const WEB_SERVERS: [PipPackage; 2] = [
    // Without httptools, uvicorn parses HTTP in Python, and answers a third fewer quick calls.
    PipPackage { module: "uvicorn", requirements: "uvicorn websockets httptools" },
    PipPackage { module: "gunicorn", requirements: "gunicorn" },
];
/// With these variables, `uv run`, `poetry run` and `pipenv run` use the packages that the build has installed.
const MANAGER_VARIABLES: [(&str, &str); 4] = [
    ("VIRTUAL_ENV", "/opt/hearth/venv"),
    ("UV_PROJECT_ENVIRONMENT", "/opt/hearth/venv"),
    ("UV_NO_SYNC", "1"),
    ("UV_PYTHON", "/opt/hearth/venv/bin/python3"),
];
/// Django fails if it is told to collect static files for a project that has none, or has no folder for them.
const COLLECT_STATIC_FILES: &str = "
from django import apps, conf
from django.core import management
if apps.apps.is_installed('django.contrib.staticfiles') and conf.settings.STATIC_ROOT:
    management.call_command('collectstatic', interactive=False)
";

/// A package that is installed only if its module cannot be imported yet.
#[derive(Clone, Copy)]
pub struct PipPackage {
    pub module: &'static str,
    /// The arguments of `pip install`, separated by spaces.
    pub requirements: &'static str,
}

impl PipPackage {
    fn install_if_missing(self) -> Step {
        let Self { module, requirements } = self;
        Installer::pip().step_unless_importable(&format!("uv pip install {requirements}"), module)
    }
}

/// What the rest of detection has learned about a project's needs.
pub struct Needs<'a> {
    pub app: Option<&'a App>,
    /// The script that the command runs, if it declares its own needs.
    pub script: Option<&'a Script>,
    /// The packages that a Lambda handler needs.
    pub extra_packages: &'a [PipPackage],
    /// The words of the command, of the user's build steps and of the release step.
    pub words: &'a [&'a str],
    /// Whether to install the project's dependencies. This is false if the user's own build steps do that.
    pub installs_dependencies: bool,
}

/// Adds the Python steps and variables to `plan`. For a project that does not use Python, this adds nothing.
pub fn add_to_plan(folder: Folder<'_>, needs: &Needs<'_>, plan: &mut Plan) -> Result<(), ConfigError> {
    let mut steps = InstallSteps::default();
    let mut packages = Vec::new();
    if needs.installs_dependencies {
        steps = plan_install(folder, needs, plan)?;
        // A project that lists no dependencies still needs its app's framework.
        if let Some(app) = needs.app
            && steps.is_empty()
        {
            packages.push(PipPackage { module: app.framework(), requirements: app.framework() });
        }
    }
    packages.extend(WEB_SERVERS.iter().filter(|server| needs.words.contains(&server.module)));
    packages.extend(needs.extra_packages);
    for package in &packages {
        plan.record("install", format!("{}, if it is missing", package.requirements), "the command needs it");
    }
    steps.before_code.extend(packages.into_iter().map(PipPackage::install_if_missing));

    let names_any = |programs: &[&str]| needs.words.iter().any(|word| programs.contains(word));
    if !steps.is_empty() || (!needs.installs_dependencies && names_any(&["pip", "pip3", "uv"])) {
        installer::add_virtual_environment(plan);
        plan.dependencies.extend(steps.before_code);
        plan.with_code.extend(steps.with_code);
        if needs.installs_dependencies && names_any(&["uv", "poetry", "pipenv"]) {
            plan.env.extend(MANAGER_VARIABLES.map(|(name, value)| (name.into(), value.into())));
        }
    }

    if let Some(app) = needs.app {
        app.record_unread_settings(folder, plan)?;
    }
    // An app in a folder that is not a package imports its neighbours as if it were run from that folder.
    if let Some(subfolder) = needs.app.and_then(App::top_folder)
        && !folder.has(&format!("{subfolder}/__init__.py"))
    {
        plan.env.insert("PYTHONPATH".into(), format!("/app:/app/{subfolder}"));
    }
    Ok(())
}

/// Returns the steps that install what the project lists, and records in `plan` which of its files they come from.
fn plan_install(folder: Folder<'_>, needs: &Needs<'_>, plan: &mut Plan) -> Result<InstallSteps, ConfigError> {
    let app_folder = needs.app.and_then(App::top_folder);
    let (steps, file) = match install_from_top(folder, needs.words)? {
        (steps, file) if !steps.is_empty() => (steps, file.to_owned()),
        _ => install_from_beside_code(folder, needs)?,
    };
    for step in steps.before_code.iter().chain(&steps.with_code) {
        if !matches!(step, Step::Files(_)) {
            // The step installs a copy of the list, which only the build's log needs to show.
            let mut title = step.title().replace(&format!("{}/", requirements::STAGING_FOLDER), "");
            if !file.ends_with(".txt") {
                title = title.replace(requirements::REQUIREMENTS, &file);
            }
            plan.record("install", title, &file);
        }
    }

    let installed = (!steps.is_empty()).then_some(file.as_str());
    unread::check_other_lists(folder, needs, installed, plan)?;
    if let Some(app_folder) = app_folder {
        unread::check_app_folder(folder, app_folder, installed, plan)?;
    }
    Ok(steps)
}

/// Returns the steps for the first file at the top that lists any dependencies, and that file's name.
fn install_from_top(folder: Folder<'_>, words: &[&str]) -> Result<(InstallSteps, &'static str), ConfigError> {
    let from_requirements = requirements::from_file(folder, requirements::REQUIREMENTS)?;
    if !from_requirements.is_empty() {
        return Ok((from_requirements, requirements::REQUIREMENTS));
    }

    folder.refuse_misnamed(PYPROJECT)?;
    let pyproject = TomlFile::read(folder, PYPROJECT)?;
    if let Some((manager, file)) = Manager::find(folder, &pyproject)? {
        return Ok((manager.install_steps(folder, &pyproject, words)?, file));
    }
    let from_pyproject = requirements::from_pyproject(folder, &pyproject);
    if !pyproject.has(&["project", "dependencies"])
        && let Some((mut steps, file)) = requirements::from_other_files(folder)?
    {
        // These install the project itself.
        steps.with_code.extend(from_pyproject.with_code);
        return Ok((steps, file));
    }
    Ok((from_pyproject, PYPROJECT))
}

/// Returns the steps for a script's inline metadata, or for the requirements in an app's folder, and that file's path.
fn install_from_beside_code(folder: Folder<'_>, needs: &Needs<'_>) -> Result<(InstallSteps, String), ConfigError> {
    if let Some(script) = needs.script {
        return Ok((requirements::from_list(&script.metadata.strings(&["dependencies"])), script.path.clone()));
    }
    let Some(app_folder) = needs.app.and_then(App::top_folder) else { return Ok(Default::default()) };
    let path = format!("{app_folder}/{}", requirements::REQUIREMENTS);
    Ok((requirements::from_file(folder, &path)?, path))
}

/// Has a Django project collect its static files. That is a release step, because its settings may need secrets.
pub fn add_collectstatic(folder: Folder<'_>, plan: &mut Plan) {
    if folder.read_if_possible("manage.py").is_some_and(|source| source.contains("django.core.management")) {
        let title = "python3 manage.py collectstatic";
        let argv = ["python3", "manage.py", "shell", "--verbosity=0", "--command", COLLECT_STATIC_FILES];
        plan.release.push(Step::Program { title: title.into(), argv: argv.map(String::from).into() });
        plan.record("release", title, "manage.py");
    }
}
