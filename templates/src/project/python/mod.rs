//! Plans the build of a Python project: a virtual environment, the project's requirements, and any package that the
//! command needs but the project may not list.

mod app;
mod requirements;

pub use self::app::App;
use self::requirements::InstallSteps;
use super::folder::Folder;
use super::plan::{Plan, Step};
use super::text::ConfigError;

const VENV_BIN: &str = "/opt/hearth/venv/bin";
/// Creates the virtual environment, unless the template's `python3` is in one already.
const MAKE_VENV: &str = "python3 -c 'import sys; sys.exit(sys.prefix == sys.base_prefix)' || \
                         python3 -m venv --system-site-packages /opt/hearth/venv";
/// Each of these is installed if the command or a build step names it.
const WEB_SERVERS: [PipPackage; 2] = [
    PipPackage { module: "uvicorn", install_args: "uvicorn websockets" },
    PipPackage { module: "gunicorn", install_args: "gunicorn" },
];

/// A package that is installed only if its module cannot be imported yet.
#[derive(Clone, Copy)]
pub struct PipPackage {
    pub module: &'static str,
    /// The arguments of `pip install`, quoted for the shell.
    pub install_args: &'static str,
}

impl PipPackage {
    fn install_if_missing(self) -> Step {
        let Self { module, install_args } = self;
        Step::Shell(format!("python3 -c 'import {module}' 2>/dev/null || python3 -m pip install {install_args}"))
    }
}

/// What the rest of detection has learned about a project's needs.
pub struct Needs<'a> {
    pub app: Option<&'a App>,
    /// The packages that a Lambda handler needs.
    pub extra_packages: &'a [PipPackage],
    /// The words of the command and of the user's build steps.
    pub words: &'a [&'a str],
    /// Whether to install the project's requirements. This is false if the user's own build steps do that.
    pub installs_dependencies: bool,
}

/// Adds the Python steps and variables to `plan`. For a project that does not use Python, this adds nothing.
pub fn add_to_plan(folder: Folder<'_>, needs: &Needs<'_>, plan: &mut Plan) -> Result<(), ConfigError> {
    let mut steps = InstallSteps::default();
    let mut packages = Vec::new();
    if needs.installs_dependencies {
        steps = requirements::install_steps(folder)?;
        // A project that lists no requirements still needs its app's framework.
        if let Some(app) = needs.app
            && steps.is_empty()
        {
            packages.push(PipPackage { module: app.framework(), install_args: app.framework() });
        }
    }
    packages.extend(WEB_SERVERS.iter().filter(|server| needs.words.contains(&server.module)));
    packages.extend(needs.extra_packages);
    steps.before_code.extend(packages.into_iter().map(PipPackage::install_if_missing));

    let user_runs_pip = !needs.installs_dependencies && needs.words.iter().any(|word| ["pip", "pip3"].contains(word));
    if !steps.is_empty() || user_runs_pip {
        plan.path_folders.push(VENV_BIN);
        plan.dependencies.push(Step::Shell(MAKE_VENV.into()));
        plan.dependencies.extend(steps.before_code);
        plan.with_code.extend(steps.with_code);
    }

    // An app in a folder that is not a package imports its neighbours as if it were run from that folder.
    if let Some(subfolder) = needs.app.and_then(App::top_folder)
        && !folder.has(&format!("{subfolder}/__init__.py"))
    {
        plan.env.insert("PYTHONPATH".into(), format!("/app:/app/{subfolder}"));
    }
    Ok(())
}
