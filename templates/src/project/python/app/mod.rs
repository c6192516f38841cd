//! Finds a project's ASGI or WSGI app, and writes the command that serves it.
//!
//! The code is parsed and never run. [`values`] works out what its names stand for, and this module chooses among them.

mod frameworks;
mod named;
mod syntax;
#[cfg(test)]
mod tests;
mod values;

use std::collections::HashSet;

use self::frameworks::{Framework, Interface};
use self::named::{FLASKENV, NamedApp};
use self::syntax::Statement;
use self::values::{Modules, Value};
use crate::project::command_line::CommandLine;
use crate::project::folder::Folder;
use crate::project::plan::Plan;
use crate::project::text::ConfigError;

/// The folder that holds the packages of a project with the "src layout".
const SOURCE_ROOT: &str = "src/";
/// The modules that are searched in each folder, in this order.
const MODULES: [&str; 7] = ["main", "app", "server", "api", "asgi", "wsgi", "__init__"];
const SKIPPED_NAMES: [&str; 7] = ["conftest", "docs", "examples", "setup", "test", "tests", "venv"];
const HELPER_FOLDERS: [&str; 2] = ["scripts", "tools"];
const APP_NAMES: [&str; 2] = ["app", "application"];
const FACTORY_NAMES: [&str; 6] = ["create_app", "make_app", "get_app", "get_application", "build_app", "app_factory"];
/// A module that calls one of these as it is imported would never return to the server.
const BLOCKING_CALLS: [&str; 4] = ["main", "run", "serve", "serve_forever"];
/// gunicorn reads this file by itself, but options on its command line would override it.
const GUNICORN_SETTINGS: &str = "gunicorn.conf.py";
/// Hearth's options for gunicorn, each with the setting that replaces it.
const GUNICORN_OPTIONS: [(&str, &str); 3] = [
    // This loads the app before gunicorn listens, so that the base snapshot holds it.
    ("--preload", "preload_app"),
    // The function's own `timeout` bounds a request.
    ("--timeout 0", "timeout"),
    ("--threads 16", "threads"),
];

/// How widely a project is searched, which depends on what else it could run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Modules of any name come last.
    AllModules,
    UsualModules,
    /// The same, but not in `HELPER_FOLDERS`. This is for a project that has a program in Go or Rust.
    WithoutHelpers,
}

/// A web app that was found in a project.
pub struct App {
    /// The module's path from the top of the project, without `.py`.
    module_path: String,
    /// The name of the app in that module.
    object: String,
    /// The arguments to call `object` with, if it is a function that returns the app.
    arguments: Option<String>,
    framework: &'static Framework,
    /// The file of settings that names the app, if any does.
    named_in: Option<&'static str>,
}

impl App {
    /// Returns the app that the project names, or else the first in a module with a usual name: at the top of the
    /// project, one folder down, or in a package under `src/`.
    pub fn find(folder: Folder<'_>, scope: Scope) -> Result<Option<Self>, ConfigError> {
        let mut search = Search { folder, scope, modules: Modules::new(folder) };
        let Some(named) = NamedApp::read(folder)? else { return Ok(search.first_app()) };

        let module_path = named.module_path.as_deref();
        let seen = module_path.and_then(|path| search.app_in(path, named.object.as_deref()));
        // Flask's command line also takes a module that only sets up commands. So if the named module shows no app, any
        // other app comes first, unless the project spells a call out.
        if seen.is_none()
            && (named.arguments.is_none() || module_path.is_none())
            && let Some(other) = search.first_app()
        {
            return Ok(Some(other));
        }
        let Some(app) = seen.or_else(|| Self::as_named(&named)) else { return Ok(None) };

        let has_arguments = named.arguments.as_ref().is_some_and(|arguments| !arguments.is_empty());
        if has_arguments && matches!(app.framework.interface, Interface::Asgi) {
            let file = named.file;
            let cause = format!("uvicorn cannot give a factory the arguments in {file}; set `command` in hearth.toml");
            return Err(ConfigError(cause));
        }
        Ok(Some(Self { arguments: named.arguments.or(app.arguments), named_in: Some(named.file), ..app }))
    }

    /// Takes the project's word for an app that its code does not show, such as one that a library makes.
    fn as_named(named: &NamedApp) -> Option<Self> {
        let object = named.object.as_deref().unwrap_or(APP_NAMES[0]);
        Some(Self {
            module_path: named.module_path.clone()?,
            object: object.into(),
            arguments: FACTORY_NAMES.contains(&object).then(String::new),
            framework: named.framework,
            named_in: None,
        })
    }

    /// Returns the package name of the app's framework.
    pub fn framework(&self) -> &'static str {
        self.framework.package
    }

    /// Returns the path of the file that names the app, or else of the one that defines it.
    pub fn file(&self) -> String {
        self.named_in.map_or(self.module_file(), String::from)
    }

    pub fn module_file(&self) -> String {
        format!("{}.py", self.module_path)
    }

    /// Tells the user of the settings for the framework's own command line that this app is not run with.
    pub fn record_unread_settings(&self, folder: Folder<'_>, plan: &mut Plan) -> Result<(), ConfigError> {
        if self.named_in.is_none()
            && let Some(named) = NamedApp::read(folder)?
        {
            plan.record("not used", "the app that it names, because none was found there", named.file);
        }
        let flaskenv = folder.read_if_possible(FLASKENV).unwrap_or_default();
        let names: Vec<_> =
            named::variables(&flaskenv).map(|(name, _)| name).filter(|name| *name != "FLASK_APP").collect();
        if !names.is_empty() {
            plan.record("not set", format!("{}, unless under [env] in hearth.toml", names.join(", ")), FLASKENV);
        }
        Ok(())
    }

    /// Returns the top-level folder that the app is in, or `None` if it is at the top of the project.
    pub fn top_folder(&self) -> Option<&str> {
        self.module_path.split_once('/').map(|(folder, _)| folder)
    }

    /// Returns the command that serves the app on `$PORT`.
    pub fn command(&self, folder: Folder<'_>) -> CommandLine {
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
                let factory = if self.arguments.is_some() { " --factory" } else { "" };
                let import_path = import_path_option("--app-dir");
                format!("exec python3 -m uvicorn {app}{factory}{import_path} --port $PORT --no-access-log")
            }
            Interface::Wsgi => {
                let call = self.arguments.as_ref().map(|arguments| format!("({arguments})")).unwrap_or_default();
                let quoted_call = call.replace('\'', r"'\''");
                let import_path = import_path_option("--pythonpath");
                let options = gunicorn_options(folder);
                format!("exec python3 -m gunicorn '{app}{quoted_call}'{import_path} --bind 127.0.0.1:$PORT{options}")
            }
        };
        CommandLine::shell(&line)
    }
}

struct Search<'a> {
    folder: Folder<'a>,
    scope: Scope,
    modules: Modules<'a>,
}

impl Search<'_> {
    fn first_app(&mut self) -> Option<App> {
        let folder = self.folder;
        let searches_all = self.scope == Scope::AllModules;
        let prefixes = self.folders();
        let usual = prefixes.iter().flat_map(|prefix| MODULES.map(|module| format!("{prefix}{module}")));
        let others = prefixes.iter().filter(|_| searches_all).flat_map(|prefix| {
            let files = folder.names_in(prefix).into_iter();
            files.filter_map(move |file| {
                Some(format!("{prefix}{}", file.strip_suffix(".py").filter(|name| is_searched(name))?))
            })
        });
        usual.chain(others).find_map(|module_path| self.app_in(&module_path, None))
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

        let is_helper = |name: &str| self.scope == Scope::WithoutHelpers && HELPER_FOLDERS.contains(&name);
        let mut prefixes = vec![String::new()];
        for parent in ["", SOURCE_ROOT] {
            for package in self.folder.names_in(parent).into_iter().filter(|name| is_searched(name) && !is_helper(name))
            {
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
        let app = |name: &str, framework, is_factory: bool| {
            let arguments = is_factory.then(String::new);
            Some(App { module_path: module_path.into(), object: name.into(), arguments, framework, named_in: None })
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

/// Returns those of Hearth's options for gunicorn that the project's own settings leave open.
fn gunicorn_options(folder: Folder<'_>) -> String {
    let source = folder.read_if_possible(GUNICORN_SETTINGS).unwrap_or_default();
    // An indented line keeps its spaces here, so a variable inside a function does not count.
    let assigned: Vec<_> = source.lines().filter_map(|line| Some(line.split_once(['=', ':'])?.0.trim_end())).collect();
    let open = GUNICORN_OPTIONS.iter().filter(|(_, setting)| !assigned.contains(setting));
    open.map(|(option, _)| format!(" {option}")).collect()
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
