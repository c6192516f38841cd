//! Finds a project's ASGI or WSGI app, and writes the command that serves it.
//!
//! The code is parsed and never run. [`values`] works out what its names stand for, and this module chooses among them.

mod frameworks;
mod syntax;
#[cfg(test)]
mod tests;
mod values;

use std::collections::HashSet;

use self::frameworks::{Framework, Interface};
use self::syntax::Statement;
use self::values::{Modules, Value};
use super::PYPROJECT;
use crate::project::command_line::CommandLine;
use crate::project::folder::Folder;
use crate::project::toml_file::TomlFile;

/// The folder that holds the packages of a project with the "src layout".
const SOURCE_ROOT: &str = "src/";
/// The modules that are searched in each folder, in this order.
const MODULES: [&str; 7] = ["main", "app", "server", "api", "asgi", "wsgi", "__init__"];
const SKIPPED_NAMES: [&str; 7] = ["conftest", "docs", "examples", "setup", "test", "tests", "venv"];
const APP_NAMES: [&str; 2] = ["app", "application"];
const FACTORY_NAMES: [&str; 6] = ["create_app", "make_app", "get_app", "get_application", "build_app", "app_factory"];
/// A module that calls one of these as it is imported would never return to the server.
const BLOCKING_CALLS: [&str; 4] = ["main", "run", "serve", "serve_forever"];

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
    /// Returns the app that the project names, or else the first in a module with a usual name: at the top of the
    /// project, one folder down, or in a package under `src/`. With `searches_all`, modules of any name come last.
    pub fn find(folder: Folder<'_>, searches_all: bool) -> Option<Self> {
        let mut search = Search { folder, modules: Modules::new(folder) };
        if let Some(app) = search.named_app() {
            return Some(app);
        }
        let prefixes = search.folders();
        let usual = prefixes.iter().flat_map(|prefix| MODULES.map(|module| format!("{prefix}{module}")));
        let others = prefixes.iter().filter(|_| searches_all).flat_map(|prefix| {
            let files = folder.names_in(prefix).into_iter();
            files.filter_map(move |file| {
                Some(format!("{prefix}{}", file.strip_suffix(".py").filter(|name| is_searched(name))?))
            })
        });
        usual.chain(others).find_map(|module_path| search.app_in(&module_path, None))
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

struct Search<'a> {
    folder: Folder<'a>,
    modules: Modules<'a>,
}

impl Search<'_> {
    /// Returns the app that the settings of FastAPI's or Flask's own command line name, as `MODULE` or `MODULE:NAME`.
    fn named_app(&mut self) -> Option<App> {
        let pyproject = TomlFile::read(self.folder, PYPROJECT).ok()?;
        let flaskenv = self.folder.read_if_possible(".flaskenv").unwrap_or_default();
        let flask_app = flaskenv.lines().find_map(|line| line.trim_start_matches("export ").strip_prefix("FLASK_APP="));
        let named = pyproject.string(&["tool", "fastapi", "entrypoint"]).or(flask_app)?.trim_matches([' ', '"', '\'']);

        let (module, name) = named.split_once(':').map_or((named, None), |(module, name)| (module, Some(name)));
        let path = module.trim_end_matches(".py").replace('.', "/");
        let name = name.map(|name| name.trim_end_matches("()"));
        // These go into a shell line.
        if !path.split('/').chain(name).all(is_identifier) {
            return None;
        }
        let candidates = ["", SOURCE_ROOT].map(|root| [format!("{root}{path}"), format!("{root}{path}/__init__")]);
        candidates.iter().flatten().find_map(|module_path| self.app_in(module_path, name))
    }

    /// Returns the folders that may hold the app, as path prefixes. The first is the top of the project.
    fn folders(&mut self) -> Vec<String> {
        // Beside a script, an app further down is more likely the script's helper, unless the script imports it.
        let script = ["main", "app"].into_iter().find(|name| self.folder.has(&format!("{name}.py")));
        let script =
            script.and_then(|name| self.modules.load(name)).map(|index| &self.modules.loaded[index].statements);
        let imports = |statement: &Statement, package: &str| match statement {
            Statement::Import { path, .. } | Statement::ImportAll(path) => path.split('.').next() == Some(package),
            _ => false,
        };

        let mut prefixes = vec![String::new()];
        for parent in ["", SOURCE_ROOT] {
            for package in self.folder.names_in(parent).into_iter().filter(|name| is_searched(name)) {
                if script.is_none_or(|statements| statements.iter().any(|statement| imports(statement, &package))) {
                    prefixes.push(format!("{parent}{package}/"));
                }
            }
        }
        prefixes
    }

    /// Returns the app or the factory in a module. With `wanted`, only that name counts.
    fn app_in(&mut self, module_path: &str, wanted: Option<&str>) -> Option<App> {
        // The top of the project is not a package, so its `__init__.py` cannot be imported by name.
        if module_path == "__init__" || !self.folder.has(&format!("{module_path}.py")) {
            return None;
        }
        let module = self.modules.load(&module_path.trim_end_matches("/__init__").replace('/', "."))?;
        let statements = self.modules.loaded[module].statements.clone();
        let mut assigned = Vec::new();
        let mut blocks = false;
        for statement in statements.iter() {
            match statement {
                Statement::Assign(name, _) if is_identifier(name) => assigned.push(name.as_str()),
                Statement::Call(name) => blocks |= BLOCKING_CALLS.contains(&name.as_str()),
                _ => {}
            }
        }

        let mut names = match wanted {
            Some(name) => vec![name],
            None => [&APP_NAMES, assigned.as_slice(), &FACTORY_NAMES].concat(),
        };
        // An app that such a module only imports is better served from where it is made.
        if blocks {
            let assigned: HashSet<_> = assigned.into_iter().collect();
            names.retain(|name| assigned.contains(name));
        }
        let values: Vec<_> = names.into_iter().map(|name| (name, self.modules.global(module, name))).collect();
        let app = |name: &str, framework, is_factory| {
            Some(App { module_path: module_path.into(), object: name.into(), is_factory, framework })
        };
        for (name, value) in &values {
            if let Value::App(framework) = value {
                return app(name, *framework, false);
            }
        }
        let is_named = wanted.is_some();
        values.into_iter().find_map(|(name, value)| match value {
            Value::Wrapper(framework) if is_named || APP_NAMES.contains(&name) => app(name, framework, false),
            factory if is_named || FACTORY_NAMES.contains(&name) => app(name, self.made_by(factory)?, true),
            _ => None,
        })
    }

    /// Returns the framework of the app that a function makes when it is called with no arguments.
    fn made_by(&mut self, factory: Value) -> Option<&'static Framework> {
        if !matches!(&factory, Value::Function(function, _) if !function.needs_arguments) {
            return None;
        }
        match self.modules.call(factory, Value::Unknown) {
            Value::App(framework) | Value::Wrapper(framework) => Some(framework),
            _ => None,
        }
    }
}

/// Returns whether a module or a package can be imported, and is not a test or the like.
fn is_searched(name: &str) -> bool {
    is_identifier(name) && !SKIPPED_NAMES.contains(&name) && !name.starts_with("test_")
}

fn is_identifier(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with(|c: char| c.is_ascii_digit())
        && name.chars().all(|c| c.is_alphanumeric() || c == '_')
}
