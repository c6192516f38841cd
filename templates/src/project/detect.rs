//! Chooses a function's command, and assembles its build plan from the parts for each language.

use super::command_line::CommandLine;
use super::compiled::CompiledProject;
use super::folder::Folder;
use super::handler::{Handler, NODE_RUNTIME, NODE_RUNTIME_PATH, Runtime};
use super::plan::{BuildFile, Plan, Step};
use super::procfile::{PROCFILE, Procfile};
use super::text::ConfigError;
use super::versions::{Language, VersionRequirement};
use super::{node, python};

/// The error for a function that has no command, even from its template.
pub const NOTHING_FOUND: &str = "nothing says what to run. Among the files that are not ignored, Hearth looked for a `web:` \
    line in Procfile; a `start` script or `main` in package.json; an ASGI or WSGI app, or a factory without arguments, at \
    the top, one folder down or in src/PACKAGE; main.py, app.py, index.js, index.mjs, server.js or app.js; go.mod or \
    Cargo.toml with a program at the top, one folder down or in cmd; and a file named Dockerfile. Set `command` in \
    hearth.toml, as in command = \"python3 run.py\", or for a Lambda function handler = \"app.handler\", or for another \
    Dockerfile dockerfile = \"docker/Dockerfile\"";

/// The scripts that are run if nothing else gives a command, each after its interpreter. The first that exists wins.
const DEFAULT_SCRIPTS: [(&str, &str); 6] = [
    ("python3", "main.py"),
    ("python3", "app.py"),
    ("node", "index.js"),
    ("node", "index.mjs"),
    ("node", "server.js"),
    ("node", "app.js"),
];

/// Other platforms install the system packages that this file lists.
const APTFILE: &str = "Aptfile";

const SETTINGS_FILE: &str = "hearth.toml";
/// A command or a build step that has one of these words needs that language.
const NODE_PROGRAMS: [&str; 5] = ["node", "npm", "npx", "pnpm", "yarn"];
const PYTHON_PROGRAMS: [&str; 2] = ["python", "python3"];

/// The settings in `hearth.toml` that affect detection.
pub struct Declared<'a> {
    pub command: Option<&'a CommandLine>,
    pub handler: Option<&'a str>,
    /// The user's own build steps. They replace the automatic install of the project's dependencies.
    pub build: Option<&'a [String]>,
    /// Whether `template` or `image` is set. That may have a command, so a last resort must not replace it.
    pub has_own_template: bool,
    /// Whether the function's protocol is HTTP. Only then is a Python web app looked for.
    pub is_http: bool,
    /// Whether `[env]` has `DISABLE_COLLECTSTATIC`.
    pub disables_collectstatic: bool,
}

/// What [`detect`] found.
pub struct Detected {
    /// `None` if the folder gives no command. The template may still have one.
    pub command: Option<CommandLine>,
    /// Whether the default template must have Node.
    pub needs_node: bool,
    pub plan: Plan,
}

/// A function's command, with the file that it comes from.
struct FoundCommand {
    command: CommandLine,
    file: String,
    /// The Python web app that the command serves, if Hearth wrote the command for one.
    app: Option<python::App>,
}

impl FoundCommand {
    fn new(command: CommandLine, file: &str) -> Self {
        Self { command, file: file.into(), app: None }
    }

    /// Returns the Python file that the command runs, if that declares its own needs.
    fn script(&self, folder: Folder<'_>) -> Result<Option<python::Script>, ConfigError> {
        let words = shell_words(self.command.0.iter().map(String::as_str));
        let named = words.into_iter().find(|word| word.ends_with(".py")).map(String::from);
        match self.app.as_ref().map(python::App::module_file).or(named) {
            Some(path) => python::Script::read(folder, &path),
            None => Ok(None),
        }
    }
}

/// Works out how to build and run the function in `folder`.
///
/// The command comes from the first of these that gives one: `command`, `handler`, `Procfile`, `package.json`, a
/// Python web app, a script with a usual name, and a program in Go or Rust.
pub fn detect(folder: Folder<'_>, declared: &Declared<'_>) -> Result<Detected, ConfigError> {
    let package = node::Package::read(folder)?;
    let procfile = Procfile::read(folder)?;
    let handler = declared.handler.map(|name| Handler::find(folder, name)).transpose()?;
    let build_lines = declared.build.unwrap_or_default();
    let installs_dependencies = declared.build.is_none();

    let found = match declared.command.or(handler.as_ref().map(|handler| &handler.command)) {
        Some(command) => Some(FoundCommand::new(command.clone(), SETTINGS_FILE)),
        None => find_command(folder, declared, procfile.as_ref(), package.as_ref())?,
    };
    let arguments = found.iter().flat_map(|found| &found.command.0);
    let lines = arguments.chain(build_lines).map(String::as_str);
    let words = shell_words(lines.chain(procfile.as_ref().and_then(Procfile::release_command)));

    let script = found.as_ref().map(|found| found.script(folder)).transpose()?.flatten();
    let script = script.as_ref();

    let mut plan = Plan::default();
    if declared.build != Some(&[]) {
        let app = found.as_ref().and_then(|found| found.app.as_ref());
        let extra_packages = handler.as_ref().map(Handler::python_packages).unwrap_or_default();
        let needs = python::Needs { app, script, extra_packages, words: &words, installs_dependencies };
        python::add_to_plan(folder, &needs, &mut plan)?;
    }
    let installs_python_packages = !plan.dependencies.is_empty();
    if let Some(Handler { runtime: Runtime::Node, .. }) = handler {
        let runtime = BuildFile::text(NODE_RUNTIME_PATH.into(), NODE_RUNTIME.into());
        plan.dependencies.push(Step::Files(vec![runtime]));
    }
    if let Some(package) = &package {
        node::add_environment(&mut plan);
        if installs_dependencies {
            package.add_build_steps(folder, &words, &mut plan)?;
        } else if !build_lines.is_empty() {
            package.add_manager_if_named(folder, &words, &mut plan);
        }
    }
    let compiled_language = add_compilation(folder, declared, found.as_ref(), &words, &mut plan)?;
    for line in build_lines {
        plan.with_code.push(Step::Shell(line.clone()));
        plan.record("build", line.trim(), SETTINGS_FILE);
    }
    if installs_dependencies && !declared.disables_collectstatic {
        python::add_collectstatic(folder, &mut plan);
    }
    if let Some(procfile) = &procfile {
        procfile.add_to_plan(&mut plan);
    }
    if installs_dependencies && folder.has(APTFILE) {
        plan.record("not read", "system packages, which `build` or a template can install", APTFILE);
    }
    if let Some(found) = &found {
        plan.record("command", found.command.display(), &found.file);
    }

    let needs_node = package.is_some() || words.iter().any(|word| NODE_PROGRAMS.contains(word));
    let is_python_word = |word: &&str| PYTHON_PROGRAMS.contains(word) || word.ends_with(".py");
    if installs_python_packages || words.iter().any(is_python_word) {
        add_language(folder, Language::Python, script, &mut plan)?;
    }
    if needs_node {
        add_language(folder, Language::Node, None, &mut plan)?;
    }
    if let Some(language) = compiled_language {
        add_language(folder, language, None, &mut plan)?;
    }
    Ok(Detected { command: found.map(|found| found.command), needs_node, plan })
}

/// Adds the steps that compile the programs that `words` name. Returns the language, if the function needs its compiler.
fn add_compilation(
    folder: Folder<'_>,
    declared: &Declared<'_>,
    command: Option<&FoundCommand>,
    words: &[&str],
    plan: &mut Plan,
) -> Result<Option<Language>, ConfigError> {
    // An image may hold the program already, and gets no compiler from Hearth.
    if declared.has_own_template {
        return Ok(None);
    }
    let Some(project) = CompiledProject::read(folder)? else { return Ok(None) };
    let keeps_uploaded = command.is_some_and(|command| command.file != project.manifest);
    let compiles = declared.build.is_none() && project.add_build_steps(folder, words, keeps_uploaded, plan)?;
    let needs_compiler = compiles || project.is_tool_among(words);
    if !needs_compiler && declared.build.is_none() && !project.is_program_among(words) {
        plan.record("not built", "its programs, because the command names none", project.manifest);
    }
    Ok(needs_compiler.then_some(project.language))
}

/// Puts a language in front of what the plan has already, with the version that the project declares for it.
///
/// Python thereby comes last, as it has to: an old Python could not run the script that installs the others.
fn add_language(
    folder: Folder<'_>,
    language: Language,
    script: Option<&python::Script>,
    plan: &mut Plan,
) -> Result<(), ConfigError> {
    let later_decisions = std::mem::take(&mut plan.decisions);
    match VersionRequirement::read(folder, language, script)? {
        Some(requirement) => {
            for (file, constraint) in requirement.by_file() {
                plan.record(language.name(), constraint, file);
            }
            if plan.decisions.is_empty() {
                plan.record(language.name(), "the newest version", "no file names one");
            }
            plan.versions.insert(0, requirement);
        }
        None => plan.record(language.name(), "the template's version", "no file names one"),
    }
    plan.decisions.extend(later_decisions);
    Ok(())
}

/// Looks for the command in the project's own files.
fn find_command(
    folder: Folder<'_>,
    declared: &Declared<'_>,
    procfile: Option<&Procfile>,
    package: Option<&node::Package>,
) -> Result<Option<FoundCommand>, ConfigError> {
    if let Some(procfile) = procfile {
        return Ok(Some(FoundCommand::new(CommandLine::shell(procfile.web_command()?), PROCFILE)));
    }
    if let Some(command) = package.and_then(|package| package.command(folder, declared.build.is_none())) {
        return Ok(Some(FoundCommand::new(command, node::PACKAGE_JSON)));
    }

    let script = DEFAULT_SCRIPTS.into_iter().find(|(_, script)| folder.has(script));
    // `npm init` writes this `main` even for a package that only builds another program's styles.
    let built_main = package.and_then(node::Package::command_for_built_main);
    let has_own_main = built_main.as_ref().is_some_and(|command| command.display() != "node index.js");
    let tries_last_resorts = script.is_none() && !has_own_main && !declared.has_own_template;
    let compiled = if tries_last_resorts && declared.build.is_none() { CompiledProject::read(folder)? } else { None };

    let scope = match &compiled {
        Some(project) if project.has_programs() => python::Scope::WithoutHelpers,
        None if tries_last_resorts => python::Scope::AllModules,
        _ => python::Scope::UsualModules,
    };
    // A Python app needs a web server, and with `build = []` nothing would install one.
    if declared.is_http
        && declared.build != Some(&[])
        && let Some(app) = python::App::find(folder, scope)?
    {
        return Ok(Some(FoundCommand { command: app.command(folder), file: app.file(), app: Some(app) }));
    }

    if let Some(project) = compiled
        && let Some(command) = project.command()?
    {
        return Ok(Some(FoundCommand::new(command, project.manifest)));
    }

    let is_python = matches!(script, Some(("python3", _)));
    if !is_python && let Some(command) = built_main {
        return Ok(Some(FoundCommand::new(command, node::PACKAGE_JSON)));
    }
    Ok(script
        .map(|(interpreter, script)| FoundCommand::new(CommandLine(vec![interpreter.into(), script.into()]), script)))
}

/// Splits shell lines roughly into words, which show the programs that they use.
fn shell_words<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    lines.flat_map(|line| line.split([' ', ';', '&', '|', '(', '\n'])).collect()
}
