//! Finds the file that the `handler` setting names, and chooses the Lambda runtime that can run it.

use super::command_line::CommandLine;
use super::folder::{Folder, MAX_SEARCHED};
use super::python::PipPackage;
use super::text::ConfigError;

/// Hearth's own Lambda runtime for Node. AWS's client is compiled as it is installed, which would need a C++ toolchain
/// and take minutes.
pub const NODE_RUNTIME: &str = include_str!("lambda-runtime.mjs");
/// Where the build writes [`NODE_RUNTIME`] in the sandbox.
pub const NODE_RUNTIME_PATH: &str = "/opt/hearth/lambda-runtime.mjs";

const PYTHON_RUNTIME: PipPackage = PipPackage { module: "awslambdaric", requirements: "awslambdaric>=3" };
const BOTO3: PipPackage = PipPackage { module: "boto3", requirements: "boto3" };

/// A Lambda handler, with the command that runs it.
pub struct Handler {
    pub command: CommandLine,
    pub runtime: Runtime,
}

/// The language that a handler is written in.
pub enum Runtime {
    Python { uses_boto3: bool },
    Node,
}

impl Handler {
    /// Finds the handler `name`, which has the form `MODULE.FUNCTION`.
    pub fn find(folder: Folder<'_>, name: &str) -> Result<Self, ConfigError> {
        let python = python_module_path(name);
        if folder.has(&format!("{python}.py")) || folder.has(&format!("{python}/__init__.py")) {
            let command = CommandLine(["python3", "-m", "awslambdaric", name].map(String::from).into());
            return Ok(Self { command, runtime: Runtime::Python { uses_boto3: uses_boto3(folder, &python) } });
        }

        let node = node_module_path(name);
        let has_node_file = [".js", ".mjs", ".cjs"].iter().any(|extension| folder.has(&format!("{node}{extension}")));
        // A package's build script may write the file later.
        if has_node_file || folder.has("package.json") {
            let command = CommandLine(["node", NODE_RUNTIME_PATH, name].map(String::from).into());
            return Ok(Self { command, runtime: Runtime::Node });
        }

        Err(ConfigError(format!(
            "`handler` is {name:?}, and there is no {python}.py, {node}.js, {node}.mjs or {node}.cjs; for another language, set \
             `protocol = \"lambda\"` and `command`"
        )))
    }

    /// Returns the Python packages that the handler needs. Projects do not list them, because Lambda provides them.
    pub fn python_packages(&self) -> &'static [PipPackage] {
        match self.runtime {
            Runtime::Python { uses_boto3: true } => &[PYTHON_RUNTIME, BOTO3],
            Runtime::Python { uses_boto3: false } => &[PYTHON_RUNTIME],
            Runtime::Node => &[],
        }
    }
}

/// Returns the module's path as Python reads a handler's name: dots separate folders too, so `a.b.run` is in `a/b`.
fn python_module_path(handler: &str) -> String {
    let (module, _function) = handler.rsplit_once('.').unwrap_or_default();
    module.replace('.', "/")
}

/// Returns the module's path as Node reads a handler's name: the first dot after the folders ends the file's name, so
/// `a/b.c.run` is in `a/b`. The result is empty if there is no such dot.
fn node_module_path(handler: &str) -> &str {
    let last_slash = handler.rfind('/').unwrap_or(0);
    match handler[last_slash..].find('.') {
        Some(dot) => &handler[..last_slash + dot],
        None => "",
    }
}

/// Returns whether the handler's module, or a script at the top of the folder, mentions `boto3`.
fn uses_boto3(folder: Folder<'_>, module_path: &str) -> bool {
    let scripts = folder.entry_names().into_iter().filter(|name| name.ends_with(".py")).take(MAX_SEARCHED);
    let files = scripts.chain([format!("{module_path}.py")]);
    files.filter_map(|file| folder.read_if_possible(&file)).any(|source| source.contains("boto3"))
}
