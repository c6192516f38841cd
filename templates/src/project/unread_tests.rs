//! Tests of the rule that what a project declares is honoured, refused, or named in its plan.

use super::tests::{DEFAULTS, detect_in, error_for};

const APP: &str = "app.py=import flask\napp = flask.Flask('a')";
const BACKEND_APP: &str = "backend/app.py=import flask\napp = flask.Flask('a')";
const SCRIPT: &str =
    "main.py=# /// script\r\n# requires-python = '>=3.13'\r\n#\r\n# dependencies = ['httpx']\r\n# ///\r\n";
const PYPROJECT: &str = "pyproject.toml=project.dependencies = ['httpx']";

/// Asserts that the plan has a line that begins with `expected`.
#[track_caller]
fn assert_planned(files: &[&str], expected: &str) {
    let decisions = detect_in(files, &DEFAULTS).unwrap().plan.decisions;
    let lines: Vec<_> = decisions.iter().map(|one| format!("{}: {} ({})", one.subject, one.choice, one.file)).collect();
    assert!(lines.iter().any(|line| line.starts_with(expected)), "{lines:#?}");
}

#[test]
fn a_scripts_comment_gives_its_dependencies() {
    assert_planned(&[SCRIPT], "install: uv pip install -r main.py");
}

#[test]
fn a_scripts_comment_gives_its_python() {
    assert_planned(&[SCRIPT], "Python: >=3.13 (main.py)");
}

#[test]
fn setuptools_files_give_the_python() {
    assert_planned(&[APP, "setup.cfg=[options]\npython_requires = >=3.13"], "Python: >=3.13 (setup.cfg)");
    assert_planned(&[APP, "setup.py=setup(python_requires='>=3.12, <4', a='b')"], "Python: >=3.12, <4 (setup.py)");
}

#[test]
fn the_requirements_beside_an_app_are_installed() {
    let files = [BACKEND_APP, "backend/requirements.txt=httpx"];
    assert_planned(&files, "install: uv pip install -r backend/requirements.txt");
}

#[test]
fn a_project_that_begins_one_folder_down_is_refused() {
    for file in ["backend/.python-version=3.13", &format!("backend/{PYPROJECT}"), "backend/Pipfile"] {
        assert!(error_for(&[BACKEND_APP, file]).contains("deploy the folder app/backend instead"), "{file}");
    }
}

#[test]
fn a_list_that_cannot_be_installed_is_refused() {
    for file in ["requirement.txt", "requirements.in", "environment.yaml"] {
        assert!(error_for(&[APP, file]).starts_with(&format!("{file} is not installed")), "{file}");
    }
    assert!(error_for(&[APP, PYPROJECT, "pdm.lock"]).contains("pdm export"));
}

#[test]
fn a_list_that_gives_way_to_another_is_named() {
    let requirements = "requirements.txt=flask";
    assert_planned(&[APP, requirements, PYPROJECT], "not read: the dependencies in pyproject.toml");
    assert_planned(&[SCRIPT, requirements], "not read: the dependencies in main.py");
    assert_planned(&[APP, requirements, "environment.yml"], "not read: environment.yml");
    assert_planned(&[BACKEND_APP, requirements, "backend/requirements.txt=a"], "not read: backend/requirements.txt");
}

#[test]
fn a_helper_scripts_comment_is_not_followed() {
    let plan = detect_in(&[SCRIPT, r#"package.json={"scripts": {"start": "next"}}"#], &DEFAULTS).unwrap().plan;
    assert!(plan.decisions.iter().all(|decision| decision.file != "main.py"), "{plan:?}");
}

#[test]
fn a_computed_python_requires_is_not_taken_for_a_version() {
    assert_planned(&[APP, "setup.py=setup(python_requires='>=' + OLDEST)"], "Python: the template's version");
}

#[test]
fn tools_settings_beside_an_app_are_no_project() {
    assert_planned(&[BACKEND_APP, "backend/pyproject.toml=[tool.ruff]", "backend/requirements.txt"], "command:");
}

#[test]
fn an_aptfile_is_named() {
    assert_planned(&[APP, "Aptfile"], "not read: system packages");
}

#[test]
fn the_variables_of_flasks_command_line_are_named() {
    assert_planned(&[APP, ".flaskenv=FLASK_APP=app\nFLASK_DEBUG=1"], "not set: FLASK_DEBUG,");
}

#[test]
fn a_named_app_that_does_not_exist_is_named() {
    assert_planned(&[APP, ".flaskenv=FLASK_APP=gone.py"], "not used: the app that it names");
}

#[test]
fn a_go_program_that_is_not_run_is_named() {
    assert_planned(&[APP, "go.mod=module a", "main.go=package main"], "not built: its programs");
}
