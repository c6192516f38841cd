//! The programs that install Python packages, and the steps that run them.

use crate::project::plan::{Plan, Step};

const INSTALL_SCRIPT: &str = include_str!("install.py");
/// The release of uv in the shared layer.
const SHARED_UV: &str = "uv==0.14.0";
const VENV: &str = "/opt/hearth/venv";
/// Where an installer goes if the function's own command calls it. Otherwise it goes in `/tmp`, which is not kept.
const KEPT_INSTALLER: &str = "/opt/hearth/installer";
const TEMPORARY_INSTALLER: &str = "/tmp/.hearth/installer";

/// Adds the virtual environment that every installer installs into.
pub fn add_virtual_environment(plan: &mut Plan) {
    // The template's `python3` may be in a virtual environment already, and is so if the shared step has run.
    let create = format!(
        "python3 -c 'import sys; sys.exit(sys.prefix == sys.base_prefix)' || \
         python3 -m venv --system-site-packages {VENV}"
    );
    let add_uv = format!(
        "{VENV}/bin/pip install --quiet --target /tmp/uv {SHARED_UV}; \
         mkdir -p /opt/hearth/bin; mv /tmp/uv/bin/uv /tmp/uv/bin/uvx /opt/hearth/bin"
    );
    plan.shared_tools = Some(Step::shell_script("install uv", &format!("{create}; {add_uv}"), &[]));
    plan.dependencies.push(Step::shell_script("create the virtual environment", &create, &[]));
    plan.path_folders.extend(["/opt/hearth/venv/bin", "/opt/hearth/installer/path", "/opt/hearth/bin"]);
}

/// A program that installs packages.
pub struct Installer {
    /// The requirement that installs the program itself.
    package: String,
    is_kept: bool,
}

impl Installer {
    /// Returns the installer for command lines that begin with `pip` or `uv pip`. pip stands in if uv cannot be used.
    pub fn pip() -> Self {
        Self { package: "pip".into(), is_kept: false }
    }

    /// Returns the installer that `package` provides. `is_kept` leaves it in the function's layer.
    pub fn from_package(package: impl Into<String>, is_kept: bool) -> Self {
        Self { package: package.into(), is_kept }
    }

    /// Returns the step that runs a command line, whose words are separated by spaces.
    pub fn step(&self, command: &str) -> Step {
        self.step_with_options(command, command, &[])
    }

    /// Like [`Self::step`], but the step does nothing if the environment has `module` already.
    pub fn step_unless_importable(&self, command: &str, module: &str) -> Step {
        self.step_with_options(&format!("{command}, if it is missing"), command, &["--unless-importable", module])
    }

    fn step_with_options(&self, title: &str, command: &str, options: &[&str]) -> Step {
        let folder = if self.is_kept { KEPT_INSTALLER } else { TEMPORARY_INSTALLER };
        let mut arguments = vec!["--installer", &self.package, "--installer-folder", folder];
        arguments.extend(options);
        arguments.extend(command.split(' '));
        Step::python_script(title, INSTALL_SCRIPT, &arguments)
    }
}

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
