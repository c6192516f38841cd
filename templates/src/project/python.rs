//! Python projects: what to install, and which server an app needs.

use std::path::{Component, Path, PathBuf};

use hearth_pool::format_size;

use super::command_line::CommandLine;
use super::steps::{BuildFile, Step};
use super::text::ConfigError;
use super::{Folder, MAX_SEARCHED, Plan};

const REQUIREMENTS: &str = "requirements.txt";
const MAX_INCLUDES: usize = 50;
/// For `requirements.txt` and all that it includes, together.
const MAX_REQUIREMENTS_BYTES: u64 = 8 << 20;
const PROGRAMS: &str = "/opt/hearth/venv/bin";
/// A template's own virtual environment is used as it is.
const MAKE_VENV: &str = "python3 -c 'import sys; sys.exit(sys.prefix == sys.base_prefix)' || \
                         python3 -m venv --system-site-packages /opt/hearth/venv";
/// What is in /tmp is not kept.
const STAGE: &str = "/tmp/requirements";
const SOURCE_ROOT: &str = "src/";
const MODULES: [&str; 7] = ["main", "app", "server", "api", "asgi", "wsgi", "__init__"];

/// The package, the call that makes an app, and whether that is ASGI.
const FRAMEWORKS: [(&str, &str, bool); 8] = [
    ("fastapi", "FastAPI", true),
    ("starlette", "Starlette", true),
    ("quart", "Quart", true),
    ("litestar", "Litestar", true),
    ("flask", "Flask", false),
    ("bottle", "Bottle", false),
    ("django", "get_wsgi_application", false),
    ("django", "get_asgi_application", true),
];

pub struct App {
    /// From the top of the folder, without `.py`.
    file: String,
    object: String,
    is_factory: bool,
    framework: &'static str,
    is_asgi: bool,
}

fn is_identifier(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with(|c: char| c.is_ascii_digit())
        && name.chars().all(|c| c.is_alphanumeric() || c == '_')
}

impl App {
    pub fn find(folder: Folder<'_>) -> Option<Self> {
        let is_package =
            |name: &String| is_identifier(name) && !["test", "tests", "docs", "examples", "venv"].contains(&&**name);
        // Beside a script, an app further down is more likely its helper, unless the script imports it.
        let script = ["main.py", "app.py"].iter().find_map(|name| folder.read(name).ok()?).map(|text| text.content);
        let is_used = |name: &String| script.as_ref().is_none_or(|script| script.contains(&format!("from {name}")));
        let packages_in = |folder: Folder<'_>| {
            let names = folder.names().into_iter().filter(is_package);
            Vec::from_iter(names.filter(|name| folder.path.join(name).is_dir()).take(MAX_SEARCHED).filter(is_used))
        };
        let inner = packages_in(folder).into_iter().map(|name| format!("{name}/"));
        let source_root = folder.path.join(SOURCE_ROOT);
        let packages = packages_in(Folder { path: &source_root, ..folder }).into_iter();
        let inner = inner.chain(packages.map(|name| format!("{SOURCE_ROOT}{name}/")));
        let files =
            [String::new()].into_iter().chain(inner).flat_map(|place| MODULES.map(|module| format!("{place}{module}")));
        files
            .filter(|file| file != "__init__")
            .find_map(|file| Self::in_source(&folder.read(&format!("{file}.py")).ok()??.content, file))
    }

    fn in_source(source: &str, file: String) -> Option<Self> {
        let imports = |package: &str| {
            source.contains(&format!("from {package}")) || source.contains(&format!("import {package}"))
        };
        let assigned = source.lines().filter_map(|line| {
            let (name, value) = line.split_once('=')?;
            let name = name.split(':').next()?.trim_end();
            let call = value.split_once('(')?.0.trim().rsplit('.').next()?;
            is_identifier(name).then_some((name, call))
        });
        let parameters = source.lines().find_map(|line| line.strip_prefix("def create_app(")?.split([',', ')']).next());
        let is_optional = |first: &&str| first.trim().is_empty() || first.contains(['=', '*']);
        let factory = parameters.filter(is_optional).map(|_| ("create_app", ""));
        // The source is searched here and not for each assignment, which would take quadratic time.
        let imported = Vec::from_iter(FRAMEWORKS.iter().filter(|(package, ..)| imports(package)));
        let called = imported.iter().find(|(_, maker, _)| source.contains(&format!("{maker}(")));
        assigned.chain(factory).find_map(|(object, call)| {
            let &&(framework, _, is_asgi) = match call {
                "" | "create_app" => called,
                _ => imported.iter().find(|(_, maker, _)| call == *maker),
            }?;
            Some(Self { file: file.clone(), object: object.into(), is_factory: call.is_empty(), framework, is_asgi })
        })
    }

    pub fn command(&self) -> CommandLine {
        let in_package = self.file.strip_prefix(SOURCE_ROOT).filter(|rest| rest.contains('/'));
        let module = in_package.unwrap_or(&self.file).trim_end_matches("/__init__").replace('/', ".");
        let root = |flag: &str| in_package.map(|_| format!(" {flag} {SOURCE_ROOT}")).unwrap_or_default();
        let app = format!("{module}:{}", self.object);
        let is_factory = self.is_factory;
        CommandLine::shell(&match self.is_asgi {
            true => format!(
                "exec python3 -m uvicorn {app}{}{} --port $PORT --no-access-log",
                if is_factory { " --factory" } else { "" },
                root("--app-dir")
            ),
            // It must load the app before it listens, for the snapshot; and to it, a frozen worker looks like one that hangs.
            false => format!(
                "exec python3 -m gunicorn '{app}{}'{} --bind 127.0.0.1:$PORT --preload --timeout 0 --threads 16",
                if is_factory { "()" } else { "" },
                root("--pythonpath")
            ),
        })
    }
}

/// `needed` are modules, each with its package. `words` are those of the command and of `build`.
/// Unless `installs`, there is only an environment to install into.
pub fn plan(
    folder: Folder<'_>,
    app: Option<&App>,
    needed: &[(&'static str, &'static str)],
    words: &[&str],
    installs: bool,
    plan: &mut Plan,
) -> Result<(), ConfigError> {
    let mut before_code = Vec::new();
    let mut with_code = Vec::new();
    if installs {
        folder.refuse_misnamed(REQUIREMENTS)?;
        if folder.has("Pipfile") && !folder.has(REQUIREMENTS) && !folder.has("pyproject.toml") {
            return Err(ConfigError(format!("Pipfile is not read; run `pipenv requirements > {REQUIREMENTS}`")));
        }
        let mut files = Vec::new();
        let needs_code = match folder.has(REQUIREMENTS) || folder.path.join(REQUIREMENTS).is_symlink() {
            true => gather(folder, REQUIREMENTS, &mut files)?,
            false => from_pyproject(folder, &mut files, &mut with_code)?,
        };
        let install = |place| Step::Shell(format!("python3 -m pip install -r {place}{REQUIREMENTS}"));
        let has_lines = |(_, text): &(String, String)| text.lines().any(|line| !meaning(line).is_empty());
        let is_wanted = files.iter().any(has_lines);
        let place = if needs_code { "/app" } else { STAGE };
        let files = files.into_iter().map(|(name, text)| BuildFile::text(format!("{place}/{name}"), text));
        let steps = is_wanted.then(|| [Step::Files(files.collect()), install(format!("{place}/"))]);
        if needs_code { &mut with_code } else { &mut before_code }.splice(..0, steps.into_iter().flatten());
    }
    let lists_nothing = installs && before_code.is_empty() && with_code.is_empty();
    let servers = [("uvicorn", "uvicorn websockets"), ("gunicorn", "gunicorn")]
        .into_iter()
        .filter(|(name, _)| words.contains(name));
    for (module, packages) in app
        .filter(|_| lists_nothing)
        .map(|app| (app.framework, app.framework))
        .into_iter()
        .chain(servers)
        .chain(needed.iter().copied())
    {
        before_code.push(Step::Shell(format!(
            "python3 -c 'import {module}' 2>/dev/null || python3 -m pip install {packages}"
        )));
    }
    if !(before_code.is_empty()
        && with_code.is_empty()
        && (installs || !words.iter().any(|word| ["pip", "pip3"].contains(word))))
    {
        plan.programs.push(PROGRAMS);
        plan.dependencies.extend([Step::Shell(MAKE_VENV.into())].into_iter().chain(before_code));
        plan.with_code.extend(with_code);
    }
    // As when it is run from its own folder.
    if let Some((inner, _)) =
        app.and_then(|app| app.file.split_once('/')).filter(|(inner, _)| !folder.has(&format!("{inner}/__init__.py")))
    {
        plan.env.insert("PYTHONPATH".into(), format!("/app:/app/{inner}"));
    }
    Ok(())
}

fn meaning(line: &str) -> &str {
    Some(line.split(" #").next().unwrap_or_default().trim()).filter(|line| !line.starts_with('#')).unwrap_or_default()
}

/// The path of `included` from the top of the project. It has no `.` and no `//`, so that each file has one spelling.
fn resolve_include(including: &str, included: &str) -> String {
    let path = Path::new(including).with_file_name(included);
    PathBuf::from_iter(path.components().filter(|part| *part != Component::CurDir)).display().to_string()
}

/// Reads a file of requirements and those that it includes, as UTF-8. Returns whether one names a path in the project.
fn gather(folder: Folder<'_>, name: &str, files: &mut Vec<(String, String)>) -> Result<bool, ConfigError> {
    let Some(text) = folder.read_up_to(name, MAX_REQUIREMENTS_BYTES)? else { return Ok(true) };
    let total = text.content.len() + files.iter().map(|(_, content)| content.len()).sum::<usize>();
    if total as u64 > MAX_REQUIREMENTS_BYTES {
        return Err(ConfigError(format!(
            "{REQUIREMENTS} and the files that it includes are larger than {} together; shorten them, or \
             install with `build`",
            format_size(MAX_REQUIREMENTS_BYTES)
        )));
    }
    files.push((name.into(), text.content.clone()));
    let mut needs_code = false;
    for line in text.content.lines().map(meaning) {
        let included = ["--requirement", "--constraint", "-r", "-c"].iter().find_map(|flag| line.strip_prefix(flag));
        let included = included.map(|path| path.trim_start_matches([' ', '=']));
        let is_local = |word: &str| {
            word.starts_with(['.', '/'])
                || word.starts_with("file:")
                || !word.contains(':') && (word.contains('/') || word.ends_with(".whl"))
        };
        needs_code |= match included.map(|path| resolve_include(name, path)) {
            Some(_) if line.contains("://") => false,
            Some(path) if files.iter().any(|(known, _)| *known == path) => false,
            Some(path) if files.len() < MAX_INCLUDES && folder.has(&path) => gather(folder, &path, files)?,
            Some(_) => true,
            None => {
                line.split([' ', '=']).any(is_local)
                    || (line.starts_with("-f") || line.starts_with("--find-links")) && !line.contains("://")
            }
        };
    }
    Ok(needs_code)
}

/// Returns whether a dependency is a path in the project.
fn from_pyproject(
    folder: Folder<'_>,
    files: &mut Vec<(String, String)>,
    with_code: &mut Vec<Step>,
) -> Result<bool, ConfigError> {
    let Some(text) = folder.read("pyproject.toml")? else { return Ok(false) };
    let document = toml::Value::Table(text.parse_toml_table()?);
    let at = |path: &[&str]| path.iter().try_fold(&document, |table, key| table.get(key));
    let listed = |path| at(path).and_then(toml::Value::as_array).into_iter().flatten().filter_map(toml::Value::as_str);
    let lines: String = listed(&["project", "dependencies"]).map(|line| format!("{line}\n")).collect();
    let is_for_its_backend = listed(&["project", "dynamic"]).any(|field| field == "dependencies")
        || lines.is_empty() && at(&["tool", "poetry", "dependencies"]).is_some();
    if is_for_its_backend {
        with_code.push(Step::Shell("python3 -m pip install .".into()));
    } else if folder.has("src") && at(&["build-system"]).is_some() {
        with_code.push(Step::Shell("python3 -m pip install --no-deps .".into()));
    }
    let needs_code = lines.contains("file:");
    files.push((REQUIREMENTS.into(), lines));
    Ok(needs_code)
}
