//! `sudo`, in the sandboxes of a template that asks for it.

use hearth_harness::{Shared, TemporarySandbox, eventually};
use serde_json::json;

use crate::*;

static SERVER: Shared<Server> = Shared::new(|| {
    let server = started();
    server
        .build("admin", "from = 'base'\nuser = 'user'\nsudo = true\nsteps = ['su user -c \"sudo touch /made\"']")
        .success();
    server
});

fn create(server: &Server) -> TemporarySandbox<'_> {
    server.create_temporary(json!({"template": "admin"}))
}

#[test]
fn sudo_passes_on_the_streams_the_folder_and_the_exit_code() {
    let server = SERVER.get();
    let line = "cd /tmp; echo in | sudo sh -c 'cat; id -un; pwd; echo err >&2; exit 7'";
    let outcome = server.exec(&create(&server), json!({"command": line}));
    assert_eq!([&outcome["stdout"], &outcome["stderr"]], ["in\nroot\n/tmp\n", "err\n"]);
    assert_eq!(outcome["exit_code"], 7);
}

#[test]
fn sudo_gives_the_same_root_as_naming_that_user() {
    let server = SERVER.get();
    let sandbox = create(&server);
    let rights = "grep -E '^(Cap|Uid|Gid|Groups)' /proc/self/status";
    let as_root = server.exec(&sandbox, json!({"command": rights, "user": "root"}));
    assert_eq!(server.run(&sandbox, &format!("sudo {rights}")), as_root["stdout"]);
}

#[test]
fn another_user_cannot_use_sudo() {
    let server = SERVER.get();
    let outcome = server.exec(&create(&server), json!({"command": "sudo -u nobody sudo id"}));
    assert_contains(outcome["stderr"].as_str().unwrap(), "only `user` and root may use sudo");
}

#[test]
fn a_function_has_no_sudo_whatever_its_template() {
    let server = SERVER.get();
    let settings = "template = 'admin'\nprotocol = 'stdio'\ncommand = 'sudo id -u || echo refused'";
    server.deploy_folder(&server.folder("try", &[("hearth.toml", settings)])).success();
    assert_eq!(server.get("/fn/try").expect(200).text(), "refused\n");
}

#[test]
fn a_timeout_also_kills_the_command_that_sudo_runs() {
    let server = SERVER.get();
    let sandbox = create(&server);
    server.exec(&sandbox, json!({"command": "sudo sh -c 'echo $$ > /tmp/pid; exec sleep 600'", "background": true}));
    let pid = eventually(|| server.run(&sandbox, "cat /tmp/pid || true"), |pid| !pid.is_empty());
    let command = &server.get(&format!("/v1/sandboxes/{}/processes", sandbox.0)).json()["items"][0]["pid"];

    server.api(&format!("DELETE /sandboxes/{}/processes/{command}", sandbox.0), Value::Null).expect(204);

    let exists = format!("test -e /proc/{} && echo yes || echo no", pid.trim());
    eventually(|| server.run(&sandbox, &exists), |answer| answer == "no\n");
}

#[test]
fn what_the_command_has_left_running_goes_on() {
    let server = SERVER.get();
    let sandbox = create(&server);
    server.run(&sandbox, "sudo sh -c '(sleep 0.3; touch /tmp/later) >/dev/null 2>&1 &'");
    eventually(|| server.run(&sandbox, "ls /tmp"), |names| names.contains("later"));
}

#[test]
fn sudo_works_in_a_fork_and_after_a_boot_on_saved_files() {
    let server = SERVER.get();
    let sandbox = create(&server);
    for kind in ["full", "disk"] {
        assert_eq!(server.run(&server.fork_temporary(&sandbox, json!({"kind": kind})), "sudo id -u"), "0\n");
    }
}
