//! Tests of project detection, on small folders.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::*;

const FLASK_APP: &str = "app.py=import flask\r\nsite: flask.Flask = flask.Flask(__name__)";
const STAGED_INSTALL: &str = "/tmp/requirements/requirements.txt, pip install -r /tmp/requirements/requirements.txt";
const DEFAULTS: Declared<'_> = Declared { command: None, handler: None, build: None, is_http: true };

/// Runs detection on a folder. Each file is `name=content`, or only a name if it is empty.
fn detect_in(files: &[&str], declared: &Declared<'_>) -> Result<Detected, String> {
    let folder = TempDir::new().unwrap();
    for file in files {
        let (name, content) = file.split_once('=').unwrap_or((file, ""));
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    detect(Folder { path: folder.path(), label: Path::new("app") }, declared).map_err(|error| error.0)
}

fn error_for(files: &[&str]) -> String {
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
        Step::Shell(line) => {
            let last_command = line.rsplit("|| ").next().unwrap();
            before(last_command, " --").replace("python3 -m ", "")
        }
        Step::Files(files) => files.iter().map(|file| file.path.as_str()).collect::<Vec<_>>().join(" "),
        Step::Packages(names) => names.join(" "),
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
            "base | uvicorn svc.main:app --app-dir src/ | venv, {STAGED_INSTALL}, pip install uvicorn websockets | "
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
            "base | uvicorn web.main:create_app --factory | venv, {STAGED_INSTALL}, pip install uvicorn websockets | "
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
    let start = "base | python3 -m awslambdaric lib.job.run | venv, pip install 'awslambdaric>=3'";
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
fn a_poetry_project_is_installed_as_a_package() {
    assert_eq!(
        summary(&["main.py", "pyproject.toml=tool.poetry.dependencies.a = '1'"]),
        "base | python3 main.py | venv | pip install ."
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
fn a_pipfile_alone_is_refused() {
    assert!(error_for(&["main.py", "Pipfile"]).contains("Pipfile is not read"));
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
