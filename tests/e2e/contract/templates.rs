//! A sandbox sees a built template's files exactly as the build's steps left them.

use std::sync::Arc;

use hearth_harness::Shared;
use serde_json::json;

use super::SERVER;
use crate::*;

const RECIPE: &str = r#"
from = 'base'
steps = ["""
rm -r /etc/debian_version /usr/share/common-licenses; mkdir /usr/share/common-licenses; \
echo new > /usr/share/common-licenses/a; ln /usr/share/common-licenses/a /b; \
truncate -s 1M /holes; echo x >> /holes"""]
"#;

/// A sandbox of the template that [`RECIPE`] builds.
static BUILT: Shared<(Arc<Server>, Sandbox)> = Shared::new(|| {
    let server = SERVER.get();
    server.build("cut", RECIPE).success();
    let sandbox = server.create(json!({"template": "cut"}));
    (server, sandbox)
});

fn run(line: &str) -> String {
    let (server, sandbox) = &*BUILT.get();
    server.run(sandbox, line)
}

#[test]
fn a_file_that_a_step_removed_is_gone() {
    assert_eq!(run("ls /etc/debian_version 2>&- || echo gone"), "gone\n");
}

#[test]
fn a_folder_that_a_step_replaced_has_only_its_new_files() {
    assert_eq!(run("ls /usr/share/common-licenses"), "a\n");
}

#[test]
fn a_hard_link_has_its_content() {
    assert_eq!(run("cat /b"), "new\n");
}

#[test]
fn a_start_command_can_use_sudo() {
    let server = SERVER.get();
    let start = "start = { command = 'sudo id -un > who', ready = 'test -s who' }";
    server.build("started", &format!("from = 'base'\nuser = 'user'\nsudo = true\n{start}")).success();
    let sandbox = server.create_temporary(json!({"template": "started"}));
    assert_eq!(server.run(&sandbox, "cat who; sudo id -u"), "root\n0\n");
}

#[test]
fn a_sparse_file_has_its_content() {
    assert_eq!(run(r"tr -d '\0' < /holes; wc -c < /holes"), "x\n1048578\n");
}
