//! Lambda handlers, under AWS's own runtimes and under Hearth's runtime for Node.

mod invoke_api;
mod node;
mod python;

use std::path::Path;
use std::process::Command;

use hearth_harness::Shared;
use serde_json::json;

use crate::projects::Project;
use crate::*;

/// One server for all of these tests, so that it installs each language's runtime once.
static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = unstarted();
    server.set_variable("HEARTH_TRUSTED_PROXIES", "127.0.0.1").start();
    for words in [
        "the handler failed",
        "exited with code 1",
        "exited with code 3",
        "did not answer within",
        "starts the program again",
        "over 16MiB",
        "cut off",
        "has failed for good",
    ] {
        server.allow_warning(words);
    }
    server
});

/// Copies a file or a folder of this machine into a function's folder.
fn copy_into(folder: &Path, source: &Path) {
    Output::of(Command::new("cp").arg("-r").arg(source).arg(folder)).success();
}

#[test]
fn the_official_runtime_for_rust_runs_unchanged() {
    let server = SERVER.get();
    let folder = server.folder("rust", &[("hearth.toml", "protocol = 'lambda'\ncommand = ['./lambda']")]);
    copy_into(&folder, &Path::new(env!("CARGO_BIN_EXE_hearth")).with_file_name("examples/lambda"));
    server.deploy_folder(&folder).success();

    server.get("/fn/rust/fail").expect_error(502, "function_failed", "as asked");
    assert_eq!(server.get("/fn/rust/path").expect(201).json(), json!(["/path", "rust"]));
}
