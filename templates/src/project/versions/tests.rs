//! Tests of how a project's files decide the version of its language.

use super::*;
use crate::project::tests::{DEFAULTS, detect_in, error_for};

fn requirement(files: &[&str]) -> VersionRequirement {
    detect_in(files, &DEFAULTS).unwrap().plan.versions.remove(0)
}

/// Returns the releases that would be installed for a project that has `script` and `file`.
fn installed(script: &str, file: &str) -> String {
    requirement(&[script, file]).preferred_releases().unwrap()
}

#[test]
fn each_kind_of_file_decides_pythons_version() {
    for file in [
        ".python-version=# ours\r\n3.13\r\n3.12\r\n",
        "runtime.txt=python-3.13",
        ".tool-versions=nodejs 20\npython 3.13 3.12",
        "mise.toml=tools.python = { version = '3.13' }",
        ".mise.toml=tools.python = ['3.13', '3.12']",
        "pylock.toml=requires-python = '>=3.13.2'\n[[packages]]\nrequires-python = '>=3.8'",
        "Pipfile=requires.python_version = '3.13'",
        "pyproject.toml=project.requires-python = '~=3.13.0'",
        "pyproject.toml=tool.poetry.dependencies.python = '^3.13'",
    ] {
        assert_eq!(installed("main.py", file), "3.13.*", "{file}");
    }
}

#[test]
fn each_kind_of_file_decides_nodes_version() {
    for file in [
        ".nvmrc=v22",
        ".nvmrc=lts/Jod",
        ".node-version=22.x",
        ".tool-versions=nodejs 22",
        "mise.toml=tools.node = '22'",
        r#"package.json={"engines": {"node": "^20.10 || ^22.2"}}"#,
    ] {
        assert_eq!(installed("index.js", file), "22.*", "{file}");
    }
}

#[test]
fn an_exact_release_is_installed_as_it_is() {
    assert_eq!(installed("main.py", ".python-version=3.12.4"), "==3.12.4");
}

#[test]
fn an_upper_bound_within_a_series_is_kept() {
    assert_eq!(installed("main.py", "pyproject.toml=project.requires-python = '>=3.12,<3.12.5'"), ">=3.12.0,<=3.12.4");
}

#[test]
fn only_a_bound_within_a_series_pins_an_older_release() {
    assert!(requirement(&["index.js", ".nvmrc=22.11"]).pins_older_release());
    assert!(!requirement(&["index.js", ".nvmrc=22"]).pins_older_release());
}

#[test]
fn files_that_contradict_each_other_are_both_named() {
    let files = ["main.py", ".python-version=3.11", "pyproject.toml=project.requires-python = '>=3.12'"];
    let error = error_for(&files);
    assert!(error.contains("3.11 in .python-version, and >=3.12 in pyproject.toml"), "{error}");
}

#[test]
fn another_implementation_of_python_is_refused() {
    let error = error_for(&["main.py", ".python-version=pypy3.10"]);
    assert!(error.contains("asks for \"pypy3.10\"; name a version of CPython"), "{error}");
}

#[test]
fn the_version_of_a_language_that_is_not_used_is_not_read() {
    assert!(detect_in(&["main.py", ".nvmrc=wrong"], &DEFAULTS).unwrap().plan.versions.is_empty());
}

#[test]
fn a_programs_own_report_of_its_version_is_understood() {
    assert_eq!(Version::from_output("Python 3.14.0rc1"), Some(Version([3, 14, 0])));
    assert_eq!(Version::from_output(""), None);
}
