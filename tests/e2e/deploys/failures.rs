//! Deploys whose program does not start.

use hearth_harness::Shared;

use super::serving_version;
use crate::*;

/// A server whose probe is at version 1, and the output of each failed attempt to deploy a version 2.
struct FailedDeploys {
    server: Server,
    crash: Output,
    missing_program: Output,
    missing_user: Output,
    out_of_memory: Output,
    failed_warmup: Output,
    failed_after_restore: Output,
}

static FAILED: Shared<FailedDeploys> = Shared::new(|| {
    let server = with_probe("");
    let deploy = |main: &str, settings: &str| {
        server.deploy_folder(&server.folder("probe", &[("main.py", main), ("hearth.toml", settings)]))
    };
    let file_server = "command = 'python3 -m http.server $PORT'\n";
    FailedDeploys {
        crash: deploy("raise SystemExit('no ' + 'luck\\x1b[2J')", ""),
        missing_program: deploy("", "command = ['missing']"),
        missing_user: deploy("", "user = 'ghost'"),
        out_of_memory: deploy("b'x' * (300 << 20)", "memory = '128MiB'\ncommand = 'python3 main.py; exit 3'"),
        failed_warmup: deploy("", &format!("{file_server}warmup = ['/absent']")),
        failed_after_restore: deploy("", &format!("{file_server}after_restore = '/'")),
        server,
    }
});

#[test]
fn a_crash_shows_the_programs_last_output_with_escapes_made_harmless() {
    FAILED.get().crash.failure(1, "exited with code 1. Its last output:\nno luck\\u{1b}[2J");
}

#[test]
fn a_missing_program_is_named() {
    FAILED.get().missing_program.failure(1, "cannot run `missing`: there is no such program");
}

#[test]
fn a_missing_user_is_named() {
    FAILED.get().missing_user.failure(1, "no user `ghost`");
}

#[test]
fn running_out_of_memory_fails_the_deploy() {
    FAILED.get().out_of_memory.failure(1, "did not start");
}

#[test]
fn a_failed_warmup_request_is_named() {
    FAILED.get().failed_warmup.failure(1, "GET /absent, from `warmup`, failed: the function answered 404");
}

#[test]
fn a_failed_after_restore_request_is_named() {
    FAILED.get().failed_after_restore.failure(1, "POST /, from `after_restore`, failed: the function answered 501");
}

#[test]
fn a_failed_deploy_leaves_the_old_version_serving() {
    assert_eq!(serving_version(&FAILED.get().server, "probe"), 1);
}

#[test]
fn a_failed_deploy_leaves_nothing_in_the_store() {
    let server = &FAILED.get().server;
    assert_eq!(server.stored("code").len(), 1);
    assert_eq!(server.stored("snapshot").len(), 1);
}

#[test]
fn a_program_that_never_listens_is_given_up_on() {
    let server = started();

    let deploy = server.deploy("timeout = '1s'\ncommand = 'echo no server; sleep 99'");

    deploy.failure(1, "did not take connections on $PORT (8080) within 30s");
    server.get("/fn/probe").expect_error(404, "not_found", "no function");
    assert_eq!(server.sandboxes(), Vec::<String>::new());
}
