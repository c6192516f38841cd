//! Go and Rust projects are compiled. Each test installs a compiler.

use super::*;

#[test]
#[ignore = "tests/run --large runs it"]
fn a_go_module_that_calls_c_is_compiled() {
    let server = SERVER.get();
    let project = Project::new(&server, "gopher");
    let main = "package main\n// int answer() { return 42; }\nimport \"C\"\nfunc main() { println(C.answer()) }";
    let files = [("go.mod", "module example.com/a\ngo 1.22"), ("cmd/answer/main.go", main)];
    project.deploy("protocol = 'stdio'\ncommand = 'answer 2>&1'", &files).success();
    assert_eq!(project.get("").expect(200).text(), "42\n");
}

#[test]
#[ignore = "tests/run --large runs it"]
fn a_cargo_package_is_compiled_with_its_dependencies() {
    let server = SERVER.get();
    let project = Project::new(&server, "crab");
    let manifest = "[package]\nname = 'answer'\nedition = '2021'\n[dependencies]\nitoa = '1'";
    let main = "fn main() { print!(\"{}\", itoa::Buffer::new().format(42)) }";
    project.deploy("protocol = 'stdio'", &[("Cargo.toml", manifest), ("src/main.rs", main)]).success();
    assert_eq!(project.get("").expect(200).text(), "42");
}
