//! How versions are numbered, rolled back and removed.

use std::process::{Child, Stdio};

use hearth_harness::{Shared, at_once, eventually};
use serde_json::json;

use super::{SERVER, serving_version};
use crate::*;

/// What happened to a function that was deployed three times at once, rolled back to its first version, and then
/// deployed again. Each number is the version that served after that step.
struct History {
    after_three_deploys: u32,
    rollback: Output,
    after_rollback: u32,
    after_rollback_to_1: u32,
    rollback_from_1: Output,
    rollback_to_9: Output,
    after_next_deploy: u32,
}

static HISTORY: Shared<History> = Shared::new(|| {
    let server = SERVER.get();
    let roll_back = |flags: &[&str]| server.cli(&[&["function", "rollback", "busy"], flags].concat());

    at_once(3, |number| {
        let folder = server.folder(&format!("copy-{number}"), &[("main.py", PROBE)]);
        server.cli(&["deploy", folder.to_str().unwrap(), "--name", "busy"]).success()
    });
    let after_three_deploys = serving_version(&server, "busy");

    let rollback = roll_back(&[]);
    let after_rollback = serving_version(&server, "busy");

    roll_back(&["--to", "1"]).success();
    let after_rollback_to_1 = serving_version(&server, "busy");
    let rollback_from_1 = roll_back(&[]);
    let rollback_to_9 = roll_back(&["--to", "9"]);

    NamedProbe::deployed(&server, "busy", "pool.warm = 0");
    History {
        after_three_deploys,
        rollback,
        after_rollback,
        after_rollback_to_1,
        rollback_from_1,
        rollback_to_9,
        after_next_deploy: serving_version(&server, "busy"),
    }
});

#[test]
fn deploys_at_the_same_time_each_get_a_version() {
    assert_eq!(HISTORY.get().after_three_deploys, 3);
}

#[test]
fn a_rollback_goes_to_the_previous_version() {
    let history = HISTORY.get();
    assert_eq!(history.rollback.code, 0);
    assert_eq!(history.rollback.stdout, "busy is at version 2\n");
    assert_eq!(history.after_rollback, 2);
}

#[test]
fn a_rollback_can_name_its_version() {
    assert_eq!(HISTORY.get().after_rollback_to_1, 1);
}

#[test]
fn a_rollback_from_the_first_version_is_refused() {
    HISTORY.get().rollback_from_1.failure(1, "no version before 1");
}

#[test]
fn a_rollback_to_a_missing_version_is_refused() {
    HISTORY.get().rollback_to_9.failure(1, "no version 9");
}

#[test]
fn a_deploy_after_a_rollback_gets_a_new_number() {
    assert_eq!(HISTORY.get().after_next_deploy, 4);
}

/// Starts a request whose response goes on until the caller sends the last chunk of its body.
fn start_request(function: &impl Probe) -> Wire {
    let script = format!(r"{STREAM}; read(5); write(b'0\r\n\r\n')");
    let mut wire = function.script("POST", &[("Transfer-Encoding", "chunked")], &script);
    wire.head().expect(200);
    wire
}

/// Ends a request of [`start_request`], and asserts that its response ends properly.
fn finish_request(mut wire: Wire) {
    assert_eq!(wire.write(b"0\r\n\r\n").chunk().unwrap(), b"");
}

#[test]
fn a_removed_function_finishes_only_the_requests_that_it_has() {
    let server = SERVER.get();
    let function = NamedProbe::deployed(&server, "removed", "pool.warm = 0");
    let in_flight = start_request(&function);

    server.cli(&["function", "rm", "removed"]).success();

    function.call().expect_error(404, "not_found", "no function");
    finish_request(in_flight);
}

#[test]
fn a_removed_function_leaves_nothing_of_any_version() {
    let server = with_probe("");
    server.deploy("").success();
    let in_flight = start_request(&server);

    server.cli(&["function", "rm", "probe"]).success();
    finish_request(in_flight);

    eventually(|| server.sandboxes(), Vec::is_empty);
    assert_eq!(server.stored("code").len(), 0);
    assert_eq!(server.stored("snapshot").len(), 0);
    assert_eq!(server.get("/v1/functions").json(), json!({"items": [], "next": null}));
}

/// Starts a `hearth deploy` of a program that never listens, and waits until that program runs.
fn start_hanging_deploy(server: &Server, function: &str) -> Child {
    let folder = server.folder(function, &[("hearth.toml", "timeout = '1h'\ncommand = 'echo hanging; sleep 3600'")]);
    let deploy = server.command(&["deploy", folder.to_str().unwrap()]).stderr(Stdio::piped()).spawn().unwrap();
    eventually(|| server.cli(&["logs", function]).success(), |log| log.contains("hanging"));
    deploy
}

#[test]
fn a_rollback_cancels_a_deploy_that_hangs() {
    let server = SERVER.get();
    let function = NamedProbe::deployed(&server, "stuck", "pool.warm = 0");
    function.deploy("pool.warm = 0").success();
    let hanging = start_hanging_deploy(&server, "stuck");

    server.cli(&["function", "rollback", "stuck"]).success();

    assert_contains(&String::from_utf8_lossy(&hanging.wait_with_output().unwrap().stderr), "this one was given up");
}

#[test]
fn an_abandoned_deploy_does_not_hold_up_the_next() {
    let server = SERVER.get();
    let function = NamedProbe::deployed(&server, "abandoned", "pool.warm = 0");
    let mut hanging = start_hanging_deploy(&server, "abandoned");

    hanging.kill().unwrap();
    hanging.wait().unwrap();

    assert_contains(&function.deploy("pool.warm = 0").success(), "version 2");
}
