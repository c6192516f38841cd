//! A Python project gets the version that it declares, and its own tool installs its packages.

use super::*;

/// Deploys a function that prints a Python expression, for which the modules `sys` and `six` are imported.
fn deploy_printing(project: &Project, expression: &str, files: &[(&str, &str)]) -> Output {
    let main = format!("import six, sys\nprint({expression}, end='')");
    project.deploy("protocol = 'stdio'", &[&[("main.py", &*main)], files].concat())
}

/// Has a tool write a lock file, and returns that. It is not kept in the repository, as it names the package index.
fn lock_file(project: &Project, line: &str, name: &str, files: &[(&str, &str)]) -> String {
    let settings = format!("protocol = 'stdio'\nbuild = [{line:?}]\ncommand = 'cat {name}'");
    project.deploy(&settings, files).success();
    project.get("").expect(200).text()
}

#[test]
fn a_declared_python_runs_the_function_from_a_snapshot() {
    let server = SERVER.get();
    let project = Project::new(&server, "newer");
    project.deploy("", &[("main.py", PROBE), (".python-version", "3.14\n")]).success();
    assert_eq!(project.eval("__import__('sys').version_info[:2]"), json!([3, 14]));
    project.assert_after_start();
}

#[test]
fn a_template_of_the_users_own_must_have_the_declared_python() {
    let server = SERVER.get();
    server.build("own", "from = 'base'").success();
    let deployed = Project::new(&server, "mismatched")
        .deploy("template = 'own'", &[("main.py", ""), ("runtime.txt", "python-3.9")]);
    deployed.failure(1, "Python python-3.9 in runtime.txt, and its template or image has Python 3.");
}

const WORKSPACE: &str = "[project]\nname = 'shop'\nversion = '1'\ndependencies = ['six', 'humanize']\n\
                         [tool.uv]\nworkspace.members = ['member']\nsources.humanize.workspace = true";
/// This member of the workspace has the name of a public package.
const MEMBER: [(&str, &str); 2] = [
    (
        "member/pyproject.toml",
        "[project]\nname = 'humanize'\nversion = '1'\n[build-system]\nrequires = ['uv_build']\nbuild-backend = 'uv_build'",
    ),
    ("member/src/humanize/__init__.py", "WHOSE = 'ours'"),
];

/// The answer of a locked uv workspace, and the outcome of a deploy after its dependencies had changed.
static UV_DEPLOYS: Shared<(Value, Output)> = Shared::new(|| {
    let server = SERVER.get();
    let project = Project::new(&server, "workspace");
    let files = [MEMBER[0], MEMBER[1], ("pyproject.toml", WORKSPACE)];
    let lock = lock_file(&project, "uv lock --upgrade-package six==1.15.0", "uv.lock", &files);

    let expression = "'[\"%s\", \"%s\"]' % (six.__version__, __import__('humanize').WHOSE)";
    deploy_printing(&project, expression, &[&files[..], &[("uv.lock", &lock)]].concat()).success();
    let answer = project.get("").expect(200).json();

    let changed = WORKSPACE.replace("'six'", "'six', 'idna'");
    let files = [MEMBER[0], MEMBER[1], ("pyproject.toml", &changed), ("uv.lock", &lock)];
    (answer, deploy_printing(&project, "1", &files))
});

#[test]
fn uvs_lock_file_decides_the_versions() {
    assert_eq!(UV_DEPLOYS.get().0[0], "1.15.0");
}

#[test]
fn a_member_of_a_workspace_is_not_replaced_by_a_public_package() {
    assert_eq!(UV_DEPLOYS.get().0[1], "ours");
}

#[test]
fn a_stale_lock_file_is_refused() {
    UV_DEPLOYS.get().1.failure(1, "needs to be updated");
}

#[test]
#[ignore = "tests/run --large runs it"]
fn poetry_installs_a_project_that_is_not_a_package() {
    let server = SERVER.get();
    let project = Project::new(&server, "poem");
    let pyproject = "[tool.poetry]\npackage-mode = false\ndependencies = { python = '^3.11', six = '1.14.0' }";
    deploy_printing(&project, "six.__version__", &[("pyproject.toml", pyproject)]).success();
    assert_eq!(project.get("").expect(200).text(), "1.14.0");
}

#[test]
#[ignore = "tests/run --large runs it"]
fn a_package_is_compiled_and_the_compiler_is_not_kept() {
    let server = SERVER.get();
    let project = Project::new(&server, "compiled");
    let expression = "__import__('psycopg2').__name__, __import__('shutil').which('gcc')";
    deploy_printing(&project, expression, &[("requirements.txt", "six\npsycopg2")]).success();
    assert_eq!(project.get("").expect(200).text(), "psycopg2 None");
}

/// Locks `six` at 1.15.0 with `line`, and returns the version that a function with that lock file then has.
fn locked_version(name: &str, line: &str, lock_name: &str, files: &[(&str, &str)]) -> String {
    let server = SERVER.get();
    let project = Project::new(&server, name);
    let lock = lock_file(&project, line, lock_name, files);
    deploy_printing(&project, "six.__version__", &[files, &[(lock_name, &lock)]].concat()).success();
    project.get("").expect(200).text()
}

#[test]
fn installed_modules_are_compiled() {
    let server = SERVER.get();
    let project = Project::new(&server, "compiled");
    let settings = "protocol = 'stdio'\ncommand = 'ls /opt/hearth/venv/lib/*/site-packages/__pycache__'";
    project.deploy(settings, &[("requirements.txt", "six")]).success();
    assert_contains(&project.get("").expect(200).text(), "six.cpython-");
}

#[test]
#[ignore = "tests/run --large runs it"]
fn a_pylock_file_is_installed() {
    let line = "echo six==1.15.0 | uv pip compile - -o pylock.toml";
    assert_eq!(locked_version("pylock", line, "pylock.toml", &[]), "1.15.0");
}

#[test]
#[ignore = "tests/run --large runs it"]
fn the_lock_files_of_new_and_old_pipenvs_are_installed() {
    // The two hash a name with a capital letter in different ways.
    let files = [("Pipfile", "[packages]\nSix = '==1.15.0'")];
    for pipenv in ["pipenv", "pipenv==2024.4.1"] {
        let line = format!("pip install {pipenv} && pipenv lock");
        assert_eq!(locked_version("pipenv", &line, "Pipfile.lock", &files), "1.15.0");
    }
}

#[test]
#[ignore = "tests/run --large runs it"]
fn poetry_installs_a_locked_project_with_its_own_package() {
    let pyproject = "[tool.poetry]\nname = 'verse'\nversion = '1'\ndependencies = { python = '^3.11', six = '1.15.0' }\n\
                     [build-system]\nrequires = ['poetry-core']\nbuild-backend = 'poetry.core.masonry.api'";
    let files = [("pyproject.toml", pyproject), ("src/verse/__init__.py", "")];
    let server = SERVER.get();
    let project = Project::new(&server, "verse");
    let lock = lock_file(&project, "pip install poetry && poetry lock", "poetry.lock", &files);
    let files = [files[0], files[1], ("poetry.lock", &lock)];
    deploy_printing(&project, "six.__version__, __import__('verse').__name__", &files).success();
    assert_eq!(project.get("").expect(200).text(), "1.15.0 verse");
}

#[test]
fn the_usual_locale_exists() {
    let server = SERVER.get();
    let project = Project::new(&server, "priced");
    let main = "import locale\nlocale.setlocale(locale.LC_ALL, 'en_US.UTF-8')\nprint(locale.currency(5))";
    project.deploy("protocol = 'stdio'", &[("main.py", main)]).success();
    assert_eq!(project.get("").expect(200).text(), "$5.00\n");
}
