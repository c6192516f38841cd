//! Chooses a function's command, and assembles its build plan from the parts for each language.

use super::command_line::CommandLine;
use super::folder::Folder;
use super::handler::{Handler, NODE_RUNTIME, NODE_RUNTIME_PATH, Runtime};
use super::plan::{BuildFile, Plan, Step};
use super::text::ConfigError;
use super::{node, python};

/// The error for a function that has no command, even from its template.
pub const NOTHING_FOUND: &str = "nothing says what to run. Among the files that are not ignored, Hearth looked for a `web:` \
    line in Procfile; a `start` script or `main` in package.json; an ASGI or WSGI app in main.py, app.py, server.py, api.py, \
    asgi.py, wsgi.py or __init__.py, at the top, one folder down or in src/PACKAGE; and main.py, app.py, index.js, \
    index.mjs, server.js or app.js. Set `command` in hearth.toml, as in command = \"python3 run.py\", or for a Lambda \
    function handler = \"app.handler\"";

/// The scripts that are run if nothing else gives a command, each after its interpreter. The first that exists wins.
const DEFAULT_SCRIPTS: [(&str, &str); 6] = [
    ("python3", "main.py"),
    ("python3", "app.py"),
    ("node", "index.js"),
    ("node", "index.mjs"),
    ("node", "server.js"),
    ("node", "app.js"),
];

/// The settings in `hearth.toml` that affect detection.
pub struct Declared<'a> {
    pub command: Option<&'a CommandLine>,
    pub handler: Option<&'a str>,
    /// The user's own build steps. They replace the automatic install of the project's dependencies.
    pub build: Option<&'a [String]>,
    /// Whether the function's protocol is HTTP. Only then is a Python web app looked for.
    pub is_http: bool,
}

/// What [`detect`] found.
pub struct Detected {
    /// `None` if the folder gives no command. The template may still have one.
    pub command: Option<CommandLine>,
    /// Whether the default template must have Node.
    pub needs_node: bool,
    pub plan: Plan,
}

/// Works out how to build and run the function in `folder`.
///
/// The command comes from the first of these that gives one: `command`, `handler`, `Procfile`, `package.json`, a
/// Python web app, and a script with a usual name.
pub fn detect(folder: Folder<'_>, declared: &Declared<'_>) -> Result<Detected, ConfigError> {
    let package = node::Package::read(folder)?;
    let handler = declared.handler.map(|name| Handler::find(folder, name)).transpose()?;
    let build_lines = declared.build.unwrap_or_default();
    let installs_dependencies = declared.build.is_none();
    let is_build_disabled = declared.build == Some(&[]);

    let mut command = explicit_command(folder, declared, handler.as_ref(), package.as_ref())?;
    let mut app = None;
    // A Python app needs a web server, and with `build = []` nothing would install one.
    if command.is_none() && declared.is_http && !is_build_disabled {
        app = python::App::find(folder);
        command = app.as_ref().map(python::App::command);
    }
    if command.is_none() {
        command = default_script(folder);
    }
    let words = shell_words(command.as_ref(), build_lines);

    let mut plan = Plan::default();
    if !is_build_disabled {
        let extra_packages = handler.as_ref().map(Handler::python_packages).unwrap_or_default();
        let needs = python::Needs { app: app.as_ref(), extra_packages, words: &words, installs_dependencies };
        python::add_to_plan(folder, &needs, &mut plan)?;
    }
    if let Some(Handler { runtime: Runtime::Node, .. }) = handler {
        let runtime = BuildFile::text(NODE_RUNTIME_PATH.into(), NODE_RUNTIME.into());
        plan.dependencies.push(Step::Files(vec![runtime]));
    }
    if let Some(package) = &package {
        node::add_environment(&mut plan);
        if installs_dependencies {
            package.add_build_steps(folder, &mut plan)?;
        }
    }
    plan.with_code.extend(build_lines.iter().cloned().map(Step::Shell));

    let needs_node = package.is_some() || words.iter().any(|word| ["node", "npm", "npx"].contains(word));
    Ok(Detected { command, needs_node, plan })
}

/// Returns the command that the user wrote down in `hearth.toml`, `Procfile` or `package.json`.
fn explicit_command(
    folder: Folder<'_>,
    declared: &Declared<'_>,
    handler: Option<&Handler>,
    package: Option<&node::Package>,
) -> Result<Option<CommandLine>, ConfigError> {
    if let Some(command) = declared.command {
        return Ok(Some(command.clone()));
    }
    if let Some(handler) = handler {
        return Ok(Some(handler.command.clone()));
    }
    if let Some(command) = procfile_command(folder)? {
        return Ok(Some(command));
    }
    Ok(package.and_then(|package| package.command(folder)))
}

/// Returns the command of the `web:` line in `Procfile`, or `None` if there is no such file. A `Procfile` that lacks
/// the line is an error.
fn procfile_command(folder: Folder<'_>) -> Result<Option<CommandLine>, ConfigError> {
    folder.refuse_misnamed("Procfile")?;
    let Some(procfile) = folder.read("Procfile")? else { return Ok(None) };

    let mut processes = procfile.content.lines().filter_map(|line| line.split_once(':'));
    match processes.find(|(name, _)| name.trim() == "web") {
        Some((_, line)) if !line.trim().is_empty() => Ok(Some(CommandLine::shell(line.trim()))),
        _ => Err(procfile.error_at(0, "there is no line `web: COMMAND`")),
    }
}

fn default_script(folder: Folder<'_>) -> Option<CommandLine> {
    let (interpreter, script) = DEFAULT_SCRIPTS.into_iter().find(|(_, script)| folder.has(script))?;
    Some(CommandLine(vec![interpreter.into(), script.into()]))
}

/// Splits the command and the build steps roughly into words, which show the programs that they use.
fn shell_words<'a>(command: Option<&'a CommandLine>, build_lines: &'a [String]) -> Vec<&'a str> {
    let arguments = command.map(|command| command.0.as_slice()).unwrap_or_default();
    arguments.iter().chain(build_lines).flat_map(|line| line.split([' ', ';', '&', '|', '(', '\n'])).collect()
}
