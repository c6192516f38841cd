//! Tests of project detection, on small folders.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::*;

const FLASK_APP: &str = "app.py=import flask\r\nsite: flask.Flask = flask.Flask(__name__)";
const STAGED_INSTALL: &str = "/tmp/requirements/requirements.txt, pip install -r /tmp/requirements/requirements.txt";
pub(super) const DEFAULTS: Declared<'_> = Declared {
    command: None,
    handler: None,
    build: None,
    has_own_template: false,
    is_http: true,
    disables_collectstatic: false,
};

/// Runs detection on a folder. Each file is `name=content`, or only a name if it is empty.
pub(super) fn detect_in(files: &[&str], declared: &Declared<'_>) -> Result<Detected, String> {
    let folder = TempDir::new().unwrap();
    for file in files {
        let (name, content) = file.split_once('=').unwrap_or((file, ""));
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    detect(Folder { path: folder.path(), label: Path::new("app"), left_out: &[] }, declared).map_err(|error| error.0)
}

pub(super) fn error_for(files: &[&str]) -> String {
    detect_in(files, &DEFAULTS).err().unwrap()
}

fn summary(files: &[&str]) -> String {
    summary_with(files, &DEFAULTS)
}

/// Returns `TEMPLATE | COMMAND | STEPS BEFORE THE CODE | STEPS WITH THE CODE`, without the options that never vary.
fn summary_with(files: &[&str], declared: &Declared<'_>) -> String {
    let Detected { command, needs_node, plan } = detect_in(files, declared).unwrap();
    let template = if needs_node { "node" } else { "base" };
    let command = command.unwrap().0.join(" ").replace("/bin/sh -c ", "").replace("exec python3 -m ", "");
    let command = before(before(&command, " --port"), " --bind");
    [template, command, &summarize_steps(&plan.dependencies), &summarize_steps(&plan.with_code)].join(" | ")
}

fn summarize_steps(steps: &[Step]) -> String {
    let summarize = |step: &Step| match step {
        Step::Shell(line) => before(line, " --").into(),
        Step::Program { title, .. } if title.contains("virtual environment") => "venv".into(),
        Step::Program { title, .. } => before(title, ", if").replace("uv pip", "pip"),
        Step::Files(files) => files.iter().map(|file| file.path.as_str()).collect::<Vec<_>>().join(" "),
        other => other.title(),
    };
    steps.iter().map(summarize).collect::<Vec<_>>().join(", ")
}

fn before<'a>(text: &'a str, separator: &str) -> &'a str {
    text.split(separator).next().unwrap()
}

#[test]
fn a_script_with_a_usual_name_is_run() {
    assert_eq!(summary(&["index.js"]), "node | node index.js |  | ");
}

#[test]
fn a_procfile_beats_a_script() {
    assert_eq!(summary(&["app.py", "Procfile=worker: a\r\nweb: b $PORT\r\n"]), "base | b $PORT |  | ");
}

#[test]
fn a_folder_with_nothing_to_run_has_no_command() {
    assert!(detect_in(&["notes.txt"], &DEFAULTS).unwrap().command.is_none());
}

#[test]
fn an_app_under_src_is_imported_by_its_package_name() {
    assert_eq!(
        summary(&["src/svc/main.py=from fastapi import FastAPI\napp = FastAPI()", "requirements.txt=fastapi"]),
        format!(
            "base | uvicorn svc.main:app --app-dir src/ | venv, {STAGED_INSTALL}, pip install uvicorn websockets httptools | "
        )
    );
}

#[test]
fn an_app_with_no_requirements_gets_its_framework_and_a_server() {
    assert_eq!(summary(&[FLASK_APP]), "base | gunicorn 'app:site' | venv, pip install flask, pip install gunicorn | ");
}

#[test]
fn a_value_in_parentheses_is_not_taken_for_the_app() {
    let found = summary(&["app.py=import flask\nCOLOURS = ('red', 'blue')\napp = flask.Flask('a')"]);
    assert!(found.starts_with("base | gunicorn 'app:app' |"), "{found}");
}

#[test]
fn a_factory_without_arguments_is_served() {
    let app = "web/main.py=from fastapi import FastAPI\ndef create_app():\n  return FastAPI()";
    assert_eq!(
        summary(&[app, "pyproject.toml=project.dependencies = ['fastapi']"]),
        format!(
            "base | uvicorn web.main:create_app --factory | venv, {STAGED_INSTALL}, pip install uvicorn websockets httptools | "
        )
    );
}

#[test]
fn a_factory_that_needs_an_argument_is_not_served() {
    let app = "site/app.py=import flask\ndef create_app(config): flask.Flask('a')";
    assert!(detect_in(&[app], &DEFAULTS).unwrap().command.is_none());
}

#[test]
fn an_empty_build_installs_no_server() {
    assert_eq!(summary_with(&[FLASK_APP], &Declared { build: Some(&[]), ..DEFAULTS }), "base | python3 app.py |  | ");
}

#[test]
fn build_steps_replace_the_install_of_requirements() {
    let build = ["make".to_owned()];
    assert_eq!(
        summary_with(&[FLASK_APP, "requirements.txt=flask"], &Declared { build: Some(&build), ..DEFAULTS }),
        "base | gunicorn 'app:site' | venv, pip install gunicorn | make"
    );
}

#[test]
fn a_python_handler_gets_boto3_only_if_it_mentions_it() {
    let declared = Declared { handler: Some("lib.job.run"), is_http: false, ..DEFAULTS };
    let start = "base | python3 -m awslambdaric lib.job.run | venv, pip install awslambdaric>=3";
    assert_eq!(summary_with(&["lib/job.py"], &declared), format!("{start} | "));
    assert_eq!(summary_with(&["lib/job.py=import boto3"], &declared), format!("{start}, pip install boto3 | "));
}

#[test]
fn a_node_handlers_file_name_ends_at_the_first_dot() {
    assert_eq!(
        summary_with(&["lib/job.mjs"], &Declared { handler: Some("lib/job.a.run"), is_http: false, ..DEFAULTS }),
        "node | node /opt/hearth/lambda-runtime.mjs lib/job.a.run | /opt/hearth/lambda-runtime.mjs | "
    );
}

#[test]
fn requirements_with_only_comments_install_nothing() {
    assert_eq!(summary(&["app.py", "requirements.txt=# none\r\n"]), "base | python3 app.py |  | ");
}

#[test]
fn included_requirements_are_staged_too() {
    let install = STAGED_INSTALL.replacen(",", " /tmp/requirements/more.txt,", 1);
    assert_eq!(
        summary(&["main.py", "requirements.txt=-r more.txt", "more.txt=a # b/c"]),
        format!("base | python3 main.py | venv, {install} | ")
    );
}

#[test]
fn a_local_requirement_is_installed_with_the_code() {
    assert_eq!(
        summary(&["main.py", "requirements.txt=-e ."]),
        "base | python3 main.py | venv | /app/requirements.txt, pip install -r /app/requirements.txt"
    );
}

#[test]
fn requirements_that_include_themselves_are_read_once_under_any_spelling() {
    let spellings: String = (1..50).map(|depth| format!("-r {}requirements.txt\n", ".//".repeat(depth))).collect();
    assert_eq!(
        summary(&["main.py", &format!("requirements.txt={spellings}")]),
        format!("base | python3 main.py | venv, {STAGED_INSTALL} | ")
    );
}

#[test]
fn requirements_and_their_includes_are_bounded_together() {
    let half = "#".repeat(4 << 20);
    let error = error_for(&[
        "main.py",
        "requirements.txt=-r a.txt\n-r b.txt",
        &format!("a.txt={half}"),
        &format!("b.txt={half}"),
    ]);
    assert!(error.contains("larger than 8MiB together"), "{error}");
}

#[test]
fn a_misnamed_requirements_file_is_refused() {
    assert!(error_for(&["main.py", "Requirements.txt.txt"]).contains("rename it to requirements.txt"));
}

#[test]
fn a_lock_file_is_installed_from_before_the_code() {
    assert_eq!(
        summary(&["a.js", r#"package.json={"main": "a.js", "dependencies": {"b": "1"}}"#, "package-lock.json"]),
        "node | node a.js | /app/package.json /app/package-lock.json, npm ci | "
    );
}

#[test]
fn a_build_script_runs_after_the_dev_dependencies_are_installed() {
    let package = r#"package.json={"scripts": {"start": "node dist", "build": "tsc"}, "devDependencies": {"c": "1"}}"#;
    assert_eq!(summary(&[package]), "node | node dist | /app/package.json, npm install | npm run build");
}

#[test]
fn a_local_node_dependency_is_installed_with_the_code() {
    assert_eq!(
        summary(&["index.js", r#"package.json={"dependencies": {"d": "file:d"}}"#]),
        "node | node index.js |  | npm install"
    );
}

#[test]
fn a_malformed_package_json_is_refused_at_its_line() {
    assert!(error_for(&["package.json={\n'a'}"]).contains("package.json, line 2: this is not a JSON object"));
}

#[test]
fn a_package_json_over_1_mib_is_not_parsed() {
    let error = error_for(&["index.js", &format!("package.json={{}}{}", " ".repeat(1 << 20))]);
    assert!(error.contains("package.json is larger than 1MiB"), "{error}");
}

/// Returns each decision as `SUBJECT: CHOICE (FILE)`.
fn decisions(files: &[&str]) -> Vec<String> {
    let plan = detect_in(files, &DEFAULTS).unwrap().plan;
    plan.decisions.iter().map(|Decision { subject, choice, file }| format!("{subject}: {choice} ({file})")).collect()
}

#[track_caller]
fn assert_decides(files: &[&str], expected: &str) {
    let decisions = decisions(files);
    assert!(decisions.iter().any(|decision| decision.starts_with(expected)), "{decisions:#?}");
}

#[test]
fn the_plan_names_the_file_behind_each_choice() {
    assert_eq!(
        decisions(&[".python-version=3.13", "pyproject.toml", "uv.lock", "Procfile=release: migrate\nweb: serve"]),
        [
            "Python: 3.13 (.python-version)",
            "install: uv sync --no-dev --inexact --locked (uv.lock)",
            "release: migrate (Procfile)",
            "command: serve (Procfile)"
        ]
    );
}

#[test]
fn the_plan_names_a_process_that_is_not_run() {
    assert_decides(&["Procfile=web: a\nworker: b"], "not run: worker");
}

#[test]
fn the_plan_names_a_lock_file_that_is_not_read() {
    assert_decides(&["main.py", "requirements.txt=a", "uv.lock"], "not read: uv.lock, because requirements.txt");
}

#[test]
fn requirements_with_an_option_that_uv_treats_differently_go_to_pip() {
    assert_decides(&["main.py", "requirements.txt=a==1 --hash=sha256:00"], "install: uv pip install");
    assert_decides(&["main.py", "requirements.txt=--prefer-binary\na"], "install: pip install");
}

#[test]
fn a_uv_lock_without_local_packages_is_installed_before_the_code() {
    assert_eq!(
        summary(&["main.py", "pyproject.toml", "uv.lock=source = { virtual = \".\" }"]),
        "base | python3 main.py | venv, /app/pyproject.toml /app/uv.lock, uv sync --no-dev --inexact --locked | "
    );
}

#[test]
fn a_uv_workspace_is_checked_with_the_code() {
    let found = summary(&["main.py", "pyproject.toml", "uv.lock=source = { editable = \"packages/a\" }"]);
    assert!(found.ends_with("--frozen --no-install-local | uv sync --no-dev --inexact --locked"), "{found}");
}

#[test]
fn uvs_sources_are_honoured_without_a_lock_file() {
    let pyproject = "pyproject.toml=project.dependencies = ['a']\ntool.uv.sources.a.workspace = true";
    assert_eq!(summary(&["main.py", pyproject]), "base | python3 main.py | venv | uv sync --no-dev --inexact");
}

#[test]
fn a_poetry_project_is_installed_as_a_package_only_if_it_has_one() {
    let files = ["main.py", "pyproject.toml=tool.poetry.name = 'My-Shop'", "poetry.lock", "my_shop/__init__.py"];
    assert!(summary(&files).ends_with("| pip install --no-deps --editable ."));
    assert!(summary(&files[..3]).ends_with("--no-root --compile | "));
}

#[test]
fn a_pyproject_with_only_tools_settings_hides_nothing() {
    let pyproject = "pyproject.toml=tool.ruff.line-length = 100";
    assert_decides(&["main.py", pyproject, "Pipfile"], "install: pipenv install (Pipfile)");
    assert_decides(
        &["main.py", pyproject, "setup.py=setup(install_requires=['a'])"],
        "install: uv pip install . (setup",
    );
    assert_decides(&["main.py", pyproject, "requirements/prod.txt=a"], "install: uv pip install -r");
}

#[test]
fn the_lock_files_of_two_python_managers_are_refused() {
    assert!(error_for(&["main.py", "uv.lock", "poetry.lock"]).contains("both uv.lock and poetry.lock"));
}

#[test]
fn a_conda_environment_alone_is_refused() {
    assert!(error_for(&["main.py", "environment.yml"]).contains("environment.yml is not installed"));
}

#[test]
fn a_django_project_collects_its_static_files_before_its_release_line() {
    let files = ["manage.py=from django.core.management import a", "Procfile=web: a\nrelease: migrate"];
    let release = detect_in(&files, &DEFAULTS).unwrap().plan.release;
    assert_eq!(summarize_steps(&release), "python3 manage.py collectstatic, migrate");
}

#[test]
fn collectstatic_can_be_disabled() {
    let files = ["manage.py=from django.core.management import a", "Procfile=web: a"];
    assert!(detect_in(&files, &Declared { disables_collectstatic: true, ..DEFAULTS }).unwrap().plan.release.is_empty());
}

#[test]
fn a_package_under_src_gets_the_dependencies_of_setup_cfg() {
    let files = ["main.py", "src/a.py", "pyproject.toml=[build-system]", "setup.cfg=install_requires = b"];
    assert_decides(&files, "install: uv pip install . (setup.cfg)");
}

#[test]
fn build_steps_that_call_the_package_manager_get_it() {
    let build = ["pnpm install".to_owned()];
    let files = ["index.js", r#"package.json={"packageManager": "pnpm@10.4.1"}"#];
    let found = summary_with(&files, &Declared { build: Some(&build), ..DEFAULTS });
    assert_eq!(found, "node | node index.js | install pnpm 10.4.1 | pnpm install");
}

#[test]
fn a_main_that_does_not_exist_gives_way_to_a_python_app() {
    let package = r#"package.json={"main": "index.js", "scripts": {"build": "tailwindcss"}}"#;
    assert!(summary(&[package, FLASK_APP]).starts_with("node | gunicorn"));
    assert!(summary(&[package]).starts_with("node | node index.js"));
}

#[test]
fn a_typescript_main_that_does_not_exist_is_not_run() {
    let package = r#"package.json={"main": "index.ts", "scripts": {"build": "tsc"}}"#;
    assert!(detect_in(&[package], &DEFAULTS).unwrap().command.is_none());
}

#[test]
fn a_misnamed_package_json_is_refused() {
    assert!(error_for(&["index.js", "package.JSON={}"]).contains("rename it to package.json"));
}

#[test]
fn package_manager_beats_a_lock_file() {
    let package = r#"package.json={"packageManager": "pnpm@10.4.1+sha512.00"}"#;
    assert_decides(&["index.js", package, "package-lock.json"], "manager: pnpm 10.4.1 (package.json)");
}

#[test]
fn a_lock_files_format_gives_its_managers_version() {
    for (lock, expected) in [
        ("pnpm-lock.yaml=lockfileVersion: 5.4", "pnpm 7"),
        ("pnpm-lock.yaml=lockfileVersion: '6.0'", "pnpm 8"),
        ("pnpm-lock.yaml=lockfileVersion: '9.0'", "pnpm 9"),
        ("pnpm-workspace.yaml=overrides:\n  a: 1", "pnpm 10"),
        ("yarn.lock=# yarn lockfile v1", "yarn 1"),
        ("yarn.lock=# generated\n\n__metadata:\n  version: 6", "yarn 3"),
    ] {
        assert_decides(&["index.js", "package.json={}", lock], &format!("manager: {expected} "));
    }
}

#[test]
fn an_unknown_package_manager_is_refused() {
    assert!(error_for(&["index.js", "package.json={}", "bun.lock"]).contains("bun.lock is for \"bun\""));
}

#[test]
fn a_package_manager_that_is_not_a_version_is_refused() {
    let package = r#"package.json={"packageManager": "pnpm@https://files.test/pnpm.tgz"}"#;
    assert!(error_for(&["index.js", package]).contains("an exact version"));
}

#[test]
fn dev_dependencies_are_installed_only_if_something_runs_them() {
    let install = |scripts: &str| {
        let package = format!(
            r#"package.json={{"scripts": {{{scripts}}}, "dependencies": {{"a": "1"}}, "devDependencies": {{"tsx": "1"}}}}"#
        );
        decisions(&["index.js", &package]).into_iter().find(|decision| decision.starts_with("install")).unwrap()
    };
    assert!(install(r#""prepare": "husky""#).contains("--omit=dev"));
    assert!(!install(r#""postinstall": "husky && patch-package""#).contains("--omit=dev"));
    assert!(!install(r#""start": "tsx main.ts""#).contains("--omit=dev"));
}

#[test]
fn a_file_that_is_left_out_of_the_upload_decides_nothing() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("main.py"), "").unwrap();
    let left_out = [folder.path().join(".python-version")];
    fs::write(&left_out[0], "my-virtualenv").unwrap();
    let folder = Folder { path: folder.path(), label: Path::new("app"), left_out: &left_out };
    assert!(detect(folder, &DEFAULTS).unwrap().plan.versions.is_empty());
}
