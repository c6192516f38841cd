//! Tests of what is compiled in Go and Rust projects.

use crate::project::tests::{DEFAULTS, detect_in, error_for};
use crate::project::{Declared, Detected};

const GO_MOD: &str = "go.mod=module example.com/shop/v2\n\ngo 1.22\n";

/// Returns the command, and then the title of each step.
fn summary_with(files: &[&str], declared: &Declared<'_>) -> Vec<String> {
    let Detected { command, plan, .. } = detect_in(files, declared).unwrap();
    let steps = plan.dependencies.iter().chain(&plan.with_code).map(|step| step.title());
    command.map(|command| command.display()).into_iter().chain(steps).collect()
}

fn summary(files: &[&str]) -> Vec<String> {
    summary_with(files, &DEFAULTS)
}

#[test]
fn a_go_modules_dependencies_are_downloaded_before_its_code_is_added() {
    let found = summary(&[GO_MOD, "go.sum", "main.go=// Shop.\npackage main"]);
    assert_eq!(found, ["/app/bin/shop", "write 2 files", "go mod download", "go build -o bin/shop ./"]);
}

#[test]
fn of_several_programs_the_server_is_built() {
    let found = summary(&[GO_MOD, "lib.go=package shop", "cmd/seed/a.go=package main", "cmd/api/a.go=package main"]);
    assert_eq!(found, ["/app/bin/api", "go build -o bin/api ./cmd/api"]);
}

#[test]
fn programs_that_cannot_be_told_apart_are_refused() {
    let error = error_for(&[GO_MOD, "cmd/one/a.go=package main", "cmd/two/a.go=package main"]);
    assert!(error.contains("several programs: one, two"), "{error}");
}

#[test]
fn a_program_is_built_where_the_command_expects_it() {
    let found = summary(&[GO_MOD, "cmd/one/a.go=package main", "Procfile=web: ./one --fast"]);
    assert_eq!(found, ["./one --fast", "go build -o one ./cmd/one"]);
}

#[test]
fn an_uploaded_program_is_not_built_again() {
    assert_eq!(summary(&[GO_MOD, "main.go=package main", "shop", "Procfile=web: ./shop"]), ["./shop"]);
}

#[test]
fn an_old_local_build_does_not_stand_in_for_the_source() {
    assert_eq!(summary(&[GO_MOD, "main.go=package main", "bin/shop"]), ["/app/bin/shop", "go build -o bin/shop ./"]);
}

#[test]
fn nothing_is_compiled_in_an_image() {
    let declared = Declared { has_own_template: true, ..DEFAULTS };
    assert_eq!(summary_with(&[GO_MOD, "main.go=package main", "Procfile=web: shop"], &declared), ["shop"]);
}

#[test]
fn an_image_keeps_its_own_command() {
    let declared = Declared { has_own_template: true, ..DEFAULTS };
    assert!(summary_with(&[GO_MOD, "main.go=package main"], &declared).is_empty());
}

#[test]
fn a_workspaces_only_program_is_built_with_its_lock_file() {
    let found = summary(&[
        "Cargo.toml=workspace.members = ['crates/*']",
        "Cargo.lock",
        "crates/core/Cargo.toml=package.name = 'core'",
        "crates/site/Cargo.toml=package.name = 'site'",
        "crates/site/src/main.rs",
    ]);
    let build = "cargo build --release --bin site --locked --manifest-path=crates/site/Cargo.toml";
    assert_eq!(found, ["/app/target/release/site", build]);
}

fn toolchain_for(files: &[&str]) -> String {
    detect_in(files, &DEFAULTS).unwrap().plan.versions[0].install_step().unwrap().title()
}

#[test]
fn the_version_in_go_mod_is_only_a_minimum() {
    assert_eq!(toolchain_for(&[GO_MOD, "main.go=package main"]), "install Go 1.*");
}

#[test]
fn a_toolchain_file_pins_rust() {
    let files = ["Cargo.toml=package.name = 'a'", "src/main.rs", "rust-toolchain.toml=toolchain.channel = '1.85.1'"];
    assert_eq!(toolchain_for(&files), "install Rust ==1.85.1");
}

#[test]
fn a_nightly_rust_is_refused() {
    let error = error_for(&["Cargo.toml=package.name = 'a'", "src/main.rs", "rust-toolchain=nightly"]);
    assert!(error.contains("asks for \"nightly\""), "{error}");
}
