//! Deploys, good and bad, and what becomes of versions.

use std::fs;
use std::process::Command;

use hearth_harness::{at_once, eventually};
use serde_json::json;

use crate::*;

#[test]
fn a_version_that_does_not_start_says_why_and_leaves_the_old_one_serving() {
    let server = with_probe("");
    let try_deploy = |main: &str, settings: &str| {
        server.deploy_folder(&server.folder("probe", &[("main.py", main), ("hearth.toml", settings)]))
    };
    let crashed = try_deploy("raise SystemExit('no ' + 'luck\\x1b[2J')", "");
    crashed.failure(1, "exited with code 1. Its last output:\nno luck\\u{1b}[2J");
    try_deploy("", "command = ['missing']").failure(1, "cannot run `missing`: there is no such program");
    try_deploy("", "user = 'ghost'").failure(1, "no user `ghost`");
    try_deploy("b'x' * (300 << 20)", "memory = '128MiB'\ncommand = 'python3 main.py; exit 3'")
        .failure(1, "did not start");
    let files = "command = 'python3 -m http.server $PORT'\n";
    try_deploy("", &format!("{files}warmup = ['/absent']"))
        .failure(1, "GET /absent, from `warmup`, failed: the function answered 404");
    try_deploy("", &format!("{files}after_restore = '/'"))
        .failure(1, "POST /, from `after_restore`, failed: the function answered 501");

    assert_eq!(server.get("/fn/probe").expect(200).header("hearth-version"), "1");
    assert_eq!((server.stored("code").len(), server.stored("snapshot").len()), (1, 1));
}

#[test]
fn a_program_that_never_listens_is_given_up_on() {
    let server = started();
    server
        .deploy("timeout = '1s'\ncommand = 'echo no server; sleep 99'")
        .failure(1, "did not take connections on $PORT (8080) within 30s");
    server.get("/fn/probe").expect_error(404, "not_found", "no function");
    assert_eq!(server.sandboxes(), [""; 0]);
}

#[test]
fn the_api_takes_any_tar_and_refuses_one_that_climbs_out_or_is_too_large() {
    let mut server = unstarted();
    server.set_variable("HEARTH_LIMITS__BODY", "2MiB").start();
    let folder = server.folder("raw", &[("main.py", PROBE), ("lib/data", "kept")]);
    let put = |name: &str, tar_options: &str| {
        let archive = Command::new("sh")
            .args(["-c", &format!("tar -c {tar_options}")])
            .current_dir(&folder)
            .output()
            .unwrap()
            .stdout;
        server.send(&format!("PUT /v1/functions/{name}"), &[], &archive)
    };
    assert_eq!(put("probe", ".").expect(200).json()["version"], 1);
    assert_eq!(put("probe", "-z --format=pax main.py lib/data").expect(200).json()["version"], 2);
    assert_eq!(server.shell("cat lib/data"), "kept");

    put("probe", "-P ../raw/main.py").expect_error(400, "invalid", "\"../raw/main.py\" climbs out");
    put("probe", "lib").expect_error(400, "invalid", "nothing says what to run");
    put("Probe", ".").expect_error(400, "invalid", "lower-case");
    fs::write(folder.join("hearth.toml"), "\nmemroy = 1").unwrap();
    put("probe", ".").expect_error(400, "invalid", "hearth.toml, line 2");
    fs::File::create(folder.join("huge")).unwrap().set_len((1 << 30) + 1).unwrap();
    put("probe", "--sparse huge").expect_error(413, "too_large", "more than 1.0 GiB");
    server.deploy_folder(&server.folder("other", &[("notes", "")])).failure(1, "nothing says what to run");
    let mut wire = server.wire();
    wire.send_head("PUT /v1/functions/probe", &[("X-API-Key", &server.key), ("Content-Length", "2097153")]);
    wire.reply().expect_error(413, "too_large", "2MiB");
    assert_eq!(server.get("/fn/probe").expect(200).header("hearth-version"), "2");
}

#[test]
fn deploys_take_turns_and_versions_can_be_rolled_back_and_removed() {
    let server = started();
    at_once(3, |number| {
        let folder = server.folder(&format!("copy-{number}"), &[("main.py", PROBE)]);
        server.cli(&["deploy", folder.to_str().unwrap(), "--name", "probe"]).success()
    });
    let served = || server.get("/fn/probe").expect(200).header("hearth-version").to_owned();
    assert_eq!(served(), "3");
    assert_eq!(server.cli(&["function", "rollback", "probe"]).success(), "probe is at version 2\n");
    assert_eq!(served(), "2");
    server.cli(&["function", "rollback", "probe", "--to", "1"]).success();
    server.cli(&["function", "rollback", "probe"]).failure(1, "no version before 1");
    server.cli(&["function", "rollback", "probe", "--to", "9"]).failure(1, "no version 9");
    server.deploy("").success();
    assert_eq!(served(), "4");

    let mut in_flight =
        server.script("POST", &[("Transfer-Encoding", "chunked")], &format!(r"{STREAM}; read(5); write(b'0\r\n\r\n')"));
    in_flight.head().expect(200);
    server.cli(&["function", "rm", "probe"]).success();
    server.get("/fn/probe").expect_error(404, "not_found", "no function");
    assert_eq!(in_flight.write(b"0\r\n\r\n").chunk().unwrap(), b"");
    eventually(|| server.sandboxes(), Vec::is_empty);
    assert_eq!((server.stored("code").len(), server.stored("snapshot").len()), (0, 0));
    assert_eq!(server.get("/v1/functions").json(), json!({"items": [], "next": null}));
}

#[test]
fn a_deploy_that_hangs_gives_way_to_a_rollback_and_once_abandoned_to_a_deploy() {
    let server = with_probe("pool.warm = 0");
    server.deploy("pool.warm = 0").success();
    let hang = |mark: &str| {
        let folder =
            server.folder(mark, &[("hearth.toml", &format!("timeout = '1h'\ncommand = 'echo {mark}; sleep 3600'"))]);
        let mut command = server.command(&["deploy", folder.to_str().unwrap(), "--name", "probe"]);
        let deploy = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
        eventually(|| server.cli(&["logs", "probe"]).success(), |log| log.contains(mark));
        deploy
    };
    let waiting = hang("first");
    server.cli(&["function", "rollback", "probe"]).success();
    assert!(String::from_utf8_lossy(&waiting.wait_with_output().unwrap().stderr).contains("this one was given up"));

    let mut abandoned = hang("second");
    abandoned.kill().and_then(|()| abandoned.wait()).unwrap();
    assert!(server.deploy("").success().contains("version 3"));
}
