//! Finds a project's ASGI or WSGI app, and writes the command that serves it.
//!
//! The search reads the source as text, line by line. It never runs or fully parses the code.

use crate::project::command_line::CommandLine;
use crate::project::folder::{Folder, MAX_SEARCHED};

/// The folder that holds the packages of a project with the "src layout".
const SOURCE_ROOT: &str = "src/";
/// The modules that are searched in each folder, in this order.
const MODULES: [&str; 7] = ["main", "app", "server", "api", "asgi", "wsgi", "__init__"];
const SKIPPED_FOLDERS: [&str; 5] = ["test", "tests", "docs", "examples", "venv"];
/// The usual name of a function that returns an app.
const FACTORY: &str = "create_app";

/// How a web server calls an app.
#[derive(Clone, Copy)]
enum Interface {
    Asgi,
    Wsgi,
}

/// A web framework that the search recognizes.
struct Framework {
    package: &'static str,
    /// The class or function that makes an app.
    constructor: &'static str,
    interface: Interface,
}

const FRAMEWORKS: &[Framework] = &[
    Framework { package: "fastapi", constructor: "FastAPI", interface: Interface::Asgi },
    Framework { package: "starlette", constructor: "Starlette", interface: Interface::Asgi },
    Framework { package: "quart", constructor: "Quart", interface: Interface::Asgi },
    Framework { package: "litestar", constructor: "Litestar", interface: Interface::Asgi },
    Framework { package: "flask", constructor: "Flask", interface: Interface::Wsgi },
    Framework { package: "bottle", constructor: "Bottle", interface: Interface::Wsgi },
    Framework { package: "django", constructor: "get_wsgi_application", interface: Interface::Wsgi },
    Framework { package: "django", constructor: "get_asgi_application", interface: Interface::Asgi },
];

/// A web app that was found in a project.
pub struct App {
    /// The module's path from the top of the project, without `.py`.
    module_path: String,
    /// The name of the app in that module.
    object: String,
    /// Whether `object` is a function that returns the app.
    is_factory: bool,
    framework: &'static Framework,
}

impl App {
    /// Returns the first app that is at the top of the project, one folder down, or in a package under `src/`.
    pub fn find(folder: Folder<'_>) -> Option<Self> {
        for prefix in folders_to_search(folder) {
            for module in MODULES {
                let module_path = format!("{prefix}{module}");
                // The top of the project is not a package, so its `__init__.py` cannot be imported by name.
                if module_path != "__init__"
                    && let Some(source) = folder.read_if_possible(&format!("{module_path}.py"))
                    && let Some(app) = Self::find_in_source(&source, module_path)
                {
                    return Some(app);
                }
            }
        }
        None
    }

    /// Looks for a top-level assignment of an app, and then for a factory.
    fn find_in_source(source: &str, module_path: String) -> Option<Self> {
        // The whole source is searched once, here. A search for each assignment would take quadratic time.
        let imported: Vec<_> = FRAMEWORKS.iter().filter(|framework| imports(source, framework.package)).collect();
        let constructed = imported.iter().find(|framework| source.contains(&format!("{}(", framework.constructor)));

        for (variable, callee) in source.lines().filter_map(parse_call_assignment) {
            let framework = match callee {
                FACTORY => constructed,
                _ => imported.iter().find(|framework| framework.constructor == callee),
            };
            if let Some(framework) = framework {
                return Some(Self { module_path, object: variable.into(), is_factory: false, framework });
            }
        }

        let framework = constructed?;
        has_factory_without_arguments(source).then(|| Self {
            module_path,
            object: FACTORY.into(),
            is_factory: true,
            framework,
        })
    }

    /// Returns the package name of the app's framework.
    pub fn framework(&self) -> &'static str {
        self.framework.package
    }

    /// Returns the path of the file that defines the app.
    pub fn file(&self) -> String {
        format!("{}.py", self.module_path)
    }

    /// Returns the top-level folder that the app is in, or `None` if it is at the top of the project.
    pub fn top_folder(&self) -> Option<&str> {
        self.module_path.split_once('/').map(|(folder, _)| folder)
    }

    /// Returns the command that serves the app on `$PORT`.
    pub fn command(&self) -> CommandLine {
        // A package under `src/` is imported by its own name, with `src/` on the server's import path.
        let under_source_root = self.module_path.strip_prefix(SOURCE_ROOT).filter(|rest| rest.contains('/'));
        let module = under_source_root.unwrap_or(&self.module_path).trim_end_matches("/__init__").replace('/', ".");
        let app = format!("{module}:{}", self.object);
        let import_path_option = |flag: &str| match under_source_root {
            Some(_) => format!(" {flag} {SOURCE_ROOT}"),
            None => String::new(),
        };

        let line = match self.framework.interface {
            Interface::Asgi => {
                let factory = if self.is_factory { " --factory" } else { "" };
                let import_path = import_path_option("--app-dir");
                format!("exec python3 -m uvicorn {app}{factory}{import_path} --port $PORT --no-access-log")
            }
            Interface::Wsgi => {
                let call = if self.is_factory { "()" } else { "" };
                let import_path = import_path_option("--pythonpath");
                // `--preload` loads the app before gunicorn listens, so that the base snapshot holds it.
                // `--timeout 0` keeps gunicorn from killing a frozen worker, which looks as if it hangs.
                let options = "--bind 127.0.0.1:$PORT --preload --timeout 0 --threads 16";
                format!("exec python3 -m gunicorn '{app}{call}'{import_path} {options}")
            }
        };
        CommandLine::shell(&line)
    }
}

/// Returns the folders that may hold the app, as path prefixes. The first is the top of the project.
fn folders_to_search(folder: Folder<'_>) -> Vec<String> {
    // Beside a script, an app further down is more likely the script's helper, unless the script imports it.
    let script = ["main.py", "app.py"].iter().find_map(|name| folder.read_if_possible(name));
    let is_candidate = |package: &str| script.as_ref().is_none_or(|script| script.contains(&format!("from {package}")));

    let mut prefixes = vec![String::new()];
    for parent in ["", SOURCE_ROOT] {
        let path = folder.path.join(parent);
        for package in package_folders(Folder { path: &path, ..folder }) {
            if is_candidate(&package) {
                prefixes.push(format!("{parent}{package}/"));
            }
        }
    }
    prefixes
}

/// Returns the names of the subfolders that Python could import, apart from tests and the like.
fn package_folders(folder: Folder<'_>) -> Vec<String> {
    let is_package = |name: &String| {
        is_identifier(name) && !SKIPPED_FOLDERS.contains(&name.as_str()) && folder.path.join(name).is_dir()
    };
    folder.entry_names().into_iter().filter(is_package).take(MAX_SEARCHED).collect()
}

fn imports(source: &str, package: &str) -> bool {
    source.contains(&format!("from {package}")) || source.contains(&format!("import {package}"))
}

/// Reads an unindented line such as `app: T = flask.Flask(...)`, and returns the variable and the callee: `app` and
/// `Flask`.
fn parse_call_assignment(line: &str) -> Option<(&str, &str)> {
    let (target, value) = line.split_once('=')?;
    let variable = target.split(':').next()?.trim_end();
    let (qualified_callee, _arguments) = value.split_once('(')?;
    let callee = qualified_callee.trim().rsplit('.').next()?;
    is_identifier(variable).then_some((variable, callee))
}

/// Returns whether the source defines a `create_app` that a server can call with no arguments.
fn has_factory_without_arguments(source: &str) -> bool {
    let definition = format!("def {FACTORY}(");
    let Some(parameters) = source.lines().find_map(|line| line.strip_prefix(&definition)) else { return false };
    let first = parameters.split([',', ')']).next().unwrap_or_default();
    first.trim().is_empty() || first.contains(['=', '*'])
}

fn is_identifier(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with(|c: char| c.is_ascii_digit())
        && name.chars().all(|c| c.is_alphanumeric() || c == '_')
}
