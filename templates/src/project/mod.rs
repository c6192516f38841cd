//! What `hearth.toml` leaves out follows from the files beside it.

mod command_line;
mod handler;
mod node;
mod python;
mod steps;
mod text;

use std::collections::BTreeMap;
use std::path::{Component, Path};

pub use self::command_line::CommandLine;
use self::handler::{Handler, NODE_RUNTIME, NODE_RUNTIME_PATH};
pub use self::steps::{BuildFile, FileContent, MAX_STEPS, Step, check_steps};
pub use self::text::{ConfigError, MAX_SETTINGS_BYTES, Text, read_text};

/// For a file that is parsed or searched. Parsing takes many times the file's size in memory.
const MAX_BYTES: u64 = 1 << 20;
/// A lock file is only copied.
const MAX_LOCK_BYTES: u64 = 32 << 20;
/// Of the files or folders at one level, only this many are searched for an app or an import.
const MAX_SEARCHED: usize = 256;

pub const NOTHING_FOUND: &str = "nothing says what to run. Among the files that are not ignored, Hearth looked for a `web:` \
    line in Procfile; a `start` script or `main` in package.json; an ASGI or WSGI app in main.py, app.py, server.py, api.py, \
    asgi.py, wsgi.py or __init__.py, at the top, one folder down or in src/PACKAGE; and main.py, app.py, index.js, \
    index.mjs, server.js or app.js. Set `command` in hearth.toml, as in command = \"python3 run.py\", or for a Lambda \
    function handler = \"app.handler\"";

/// It may be an upload, so a link is never followed: that could lead to any file of the host.
#[derive(Clone, Copy)]
pub struct Folder<'a> {
    pub path: &'a Path,
    /// Its name in messages.
    pub label: &'a Path,
}

impl Folder<'_> {
    fn is_plain(&self, name: &str) -> bool {
        let mut ancestors = Path::new(name).ancestors().filter(|path| path.file_name().is_some());
        Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
            && ancestors.all(|path| !self.path.join(path).is_symlink())
    }

    fn has(&self, name: &str) -> bool {
        self.is_plain(name) && self.path.join(name).exists()
    }

    fn read(&self, name: &str) -> Result<Option<Text>, ConfigError> {
        self.read_up_to(name, MAX_BYTES)
    }

    pub fn read_up_to(&self, name: &str, max_bytes: u64) -> Result<Option<Text>, ConfigError> {
        let path = self.path.join(name);
        let label = self.label.join(name).display().to_string();
        if !self.is_plain(name) || path.exists() && !path.is_file() {
            return Err(ConfigError(format!("{label} must be a file, and not a link or a folder")));
        }
        Text::read_up_to(&path, &label, max_bytes)
    }

    /// Notepad adds `.txt`, and on Windows and macOS nobody notices a capital.
    pub fn refuse_misnamed(&self, name: &str) -> Result<(), ConfigError> {
        let stem = |name: &str| name.to_lowercase().trim_end_matches(".txt").to_owned();
        match self.names().into_iter().find(|found| {
            stem(found) == stem(name)
                && !self.path.join(name).is_symlink()
                && !self.has(name)
                && self.path.join(found).is_file()
        }) {
            Some(found) => {
                Err(ConfigError(format!("{} would not be read; rename it to {name}", self.label.join(found).display())))
            }
            None => Ok(()),
        }
    }

    /// At the top, in order.
    fn names(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.path).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }
}

/// How a function is built.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// These see none of the code, so a change to that leaves them cached.
    pub dependencies: Vec<Step>,
    pub with_code: Vec<Step>,
    /// Folders for the front of `PATH`.
    pub programs: Vec<&'static str>,
    /// For the program, and not for the build.
    pub env: BTreeMap<String, String>,
    pub installs_node_modules: bool,
}

/// What `hearth.toml` has said.
pub struct Given<'a> {
    pub command: Option<&'a CommandLine>,
    pub handler: Option<&'a str>,
    pub build: Option<&'a [String]>,
    pub is_http: bool,
}

pub struct Detected {
    pub command: Option<CommandLine>,
    pub needs_node: bool,
    pub plan: Plan,
}

pub fn detect(folder: Folder<'_>, given: &Given<'_>) -> Result<Detected, ConfigError> {
    let package = node::Package::read(folder)?;
    let installs = given.build.is_none();
    let handler = given.handler.map(|name| Handler::find(folder, name)).transpose()?;
    let mut command = match given.command.or(handler.as_ref().map(|handler| &handler.command)) {
        Some(command) => Some(command.clone()),
        None => procfile(folder)?.or_else(|| package.as_ref().and_then(|package| package.command(folder))),
    };
    // With `build = []`, nothing would install its server.
    let app = python::App::find(folder).filter(|_| command.is_none() && given.is_http && given.build != Some(&[]));
    let script = |program: &str, names: &[&str]| {
        names.iter().find(|name| folder.has(name)).map(|name| CommandLine(vec![program.into(), name.to_string()]))
    };
    command = command.or(app.as_ref().map(python::App::command)).or_else(|| script("python3", &["main.py", "app.py"]));
    command = command.or_else(|| script("node", &["index.js", "index.mjs", "server.js", "app.js"]));

    let words = command.iter().flat_map(|command| &command.0).chain(given.build.into_iter().flatten());
    let words: Vec<_> = words.flat_map(|line| line.split([' ', ';', '&', '|', '(', '\n'])).collect();
    let mut plan = Plan::default();
    if given.build != Some(&[]) {
        let needed = handler.as_ref().map_or(&[][..], |handler| &handler.packages);
        python::plan(folder, app.as_ref(), needed, &words, installs, &mut plan)?;
    }
    if handler.is_some_and(|handler| handler.is_node) {
        plan.dependencies.push(Step::Files(vec![BuildFile::text(NODE_RUNTIME_PATH.into(), NODE_RUNTIME.into())]));
    }
    if let Some(package) = &package {
        package.plan(folder, installs, &mut plan)?;
    }
    plan.with_code.extend(given.build.into_iter().flatten().cloned().map(Step::Shell));
    let needs_node = package.is_some() || words.iter().any(|word| ["node", "npm", "npx"].contains(word));
    Ok(Detected { command, needs_node, plan })
}

fn procfile(folder: Folder<'_>) -> Result<Option<CommandLine>, ConfigError> {
    folder.refuse_misnamed("Procfile")?;
    let Some(procfile) = folder.read("Procfile")? else { return Ok(None) };
    let web = procfile.content.lines().find_map(|line| line.trim().strip_prefix("web")?.trim_start().strip_prefix(':'));
    let web = web.map(str::trim).filter(|line| !line.is_empty());
    web.map(CommandLine::shell).map(Some).ok_or_else(|| procfile.mistake(0, "there is no line `web: COMMAND`"))
}
