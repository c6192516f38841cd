//! A Node project gets the version and the package manager that it declares.

use super::*;

const SERVER_JS: &str = "const read = (line) => require('child_process').execSync(line).toString().trim();
require('http').createServer((request, response) => response.end(JSON.stringify({
  node: process.versions.node,
  pnpm: read('pnpm --version'),
  downloaded: read('cat ~/downloaded'),
}))).listen(process.env.PORT)";

/// The answer and the snapshot of a project that declares all of these things.
static DECLARING: Shared<(Value, Value)> = Shared::new(|| {
    let server = SERVER.get();
    let project = Project::new(&server, "declaring");
    let package = json!({
        "packageManager": "pnpm@10.4.1",
        "engines": {"node": "24.x"},
        "scripts": {"postinstall": "node -p \"require('ms')(60000)\" > ~/downloaded"},
        "devDependencies": {"ms": "2.0.0"},
    });
    project.deploy("", &[("server.js", SERVER_JS), ("package.json", &package.to_string())]).success();
    (project.get("").expect(200).json(), project.snapshot())
});

#[test]
fn a_declared_node_runs_the_function_from_a_snapshot() {
    let (answer, snapshot) = &*DECLARING.get();
    assert!(answer["node"].as_str().unwrap().starts_with("24."), "{answer}");
    assert_eq!(snapshot["taken"], "after_start", "{snapshot}");
}

#[test]
fn a_release_that_does_not_exist_is_refused_with_the_way_out() {
    let server = SERVER.get();
    let project = Project::new(&server, "unreleased");
    project.deploy("", &[("server.js", SERVER_JS), (".nvmrc", "22.99.1")]).failure(1, "ask for a whole series");
}

#[test]
#[ignore = "tests/run --large runs it"]
fn a_program_that_npm_installs_globally_is_on_path() {
    let server = SERVER.get();
    let project = Project::new(&server, "global");
    let settings = "protocol = 'stdio'\nbuild = ['npm install -g semver@7']\ncommand = 'semver -i 1.2.3'";
    project.deploy(settings, &[]).success();
    assert_eq!(project.get("").expect(200).text(), "1.2.4\n");
}

#[test]
fn the_function_has_the_declared_package_manager() {
    assert_eq!(DECLARING.get().0["pnpm"], "10.4.1");
}

#[test]
fn what_an_install_script_puts_in_the_home_folder_is_there_later() {
    assert_eq!(DECLARING.get().0["downloaded"], "1m");
}

#[test]
#[ignore = "tests/run --large runs it"]
fn each_package_manager_installs_in_the_declared_version() {
    let server = SERVER.get();
    let project = Project::new(&server, "managed");
    for (manager, version) in [("yarn", "1.22.22"), ("yarn", "4.9.2"), ("npm", "10.9.2")] {
        let package = json!({
            "packageManager": format!("{manager}@{version}"),
            "scripts": {"start": format!("{manager} --version && node -p \"require('ms')(60000)\"")},
            "dependencies": {"ms": "2.0.0"},
        });
        project.deploy("protocol = 'stdio'", &[("package.json", &package.to_string())]).success();
        assert_eq!(project.get("").expect(200).text(), format!("{version}\n1m\n"));
    }
}
