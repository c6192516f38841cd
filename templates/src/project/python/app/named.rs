//! Reads the app that a project names for FastAPI's or Flask's own command line.

use super::frameworks::Framework;
use super::{SOURCE_ROOT, is_identifier};
use crate::project::folder::Folder;
use crate::project::python::PYPROJECT;
use crate::project::text::ConfigError;
use crate::project::toml_file::TomlFile;

pub const FLASKENV: &str = ".flaskenv";

/// An app that is named as `MODULE`, `MODULE:NAME` or `MODULE:FACTORY(ARGUMENTS)`.
pub struct NamedApp {
    /// The file that names it.
    pub file: &'static str,
    pub framework: &'static Framework,
    /// The module's path from the top of the project, without `.py`. This is `None` if no such module can be imported.
    pub module_path: Option<String>,
    pub object: Option<String>,
    /// What stands between the parentheses, if there are any.
    pub arguments: Option<String>,
}

impl NamedApp {
    /// Returns `None` if the project names no app.
    pub fn read(folder: Folder<'_>) -> Result<Option<Self>, ConfigError> {
        let pyproject = TomlFile::read(folder, PYPROJECT)?;
        let flaskenv = folder.read(FLASKENV)?.map(|text| text.content).unwrap_or_default();
        let flask_app = variables(&flaskenv).find(|(name, value)| *name == "FLASK_APP" && !value.is_empty());
        let (text, file, framework) = match (pyproject.string(&["tool", "fastapi", "entrypoint"]), flask_app) {
            (Some(text), _) => (text, PYPROJECT, &Framework::FASTAPI),
            (None, Some((_, text))) => (text, FLASKENV, &Framework::FLASK),
            (None, None) => return Ok(None),
        };

        let (module, expression) = split_off(text, ':');
        let (object, arguments) = expression.map(|expression| split_off(expression, '(')).unzip();
        let arguments = arguments.flatten().map(|rest| rest.strip_suffix(')').unwrap_or(rest));
        let path = module.trim_start_matches("./").trim_end_matches(".py").trim_end_matches('/').replace('.', "/");
        // These go into a shell line as they are.
        let is_importable = path.split('/').chain(object).all(is_identifier);
        let candidates = ["", SOURCE_ROOT].map(|root| [format!("{root}{path}"), format!("{root}{path}/__init__")]);
        let module_path = candidates.into_iter().flatten().find(|path| folder.has(&format!("{path}.py")));
        Ok(Some(Self {
            file,
            framework,
            module_path: module_path.filter(|_| is_importable),
            object: object.map(String::from),
            arguments: arguments.map(String::from),
        }))
    }
}

/// Returns the names and the values in the text of a `.flaskenv`.
pub fn variables(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let lines = text.lines().map(|line| line.trim().trim_start_matches("export "));
    let pairs = lines.filter_map(|line| line.split_once('='));
    pairs.map(|(name, value)| (name.trim(), unquote(value.trim()))).filter(|(name, _)| is_identifier(name))
}

fn unquote(value: &str) -> &str {
    let quoted = ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.split(quote).next());
    quoted.unwrap_or_else(|| split_off(value, '#').0.trim())
}

fn split_off(text: &str, separator: char) -> (&str, Option<&str>) {
    match text.split_once(separator) {
        Some((before, after)) => (before, Some(after)),
        None => (text, None),
    }
}
