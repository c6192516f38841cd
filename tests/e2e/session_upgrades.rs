//! Deploys reach sessions, which keep their data, and a sandbox can be rolled back.

use std::path::PathBuf;

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::*;

static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = started();
    server.allow_warnings(&["the new code has replaced", "the upgrade to version"]);
    server
});

/// Writes the probe with `settings` and more `files` into the folder of the function `name`.
fn folder(server: &Server, name: &str, settings: &str, files: &[(&str, &str)]) -> PathBuf {
    let settings = format!("pool.warm = 0\n{settings}");
    server.folder(name, &[&[("main.py", PROBE), ("hearth.toml", &settings)], files].concat())
}

fn deploy<'a>(server: &'a Server, name: &'a str, settings: &str, files: &[(&str, &str)]) -> NamedProbe<'a> {
    server.deploy_folder(&folder(server, name, settings, files)).success();
    NamedProbe::new(server, name)
}

fn shell(probe: &NamedProbe, line: &str) -> String {
    probe.in_session("a", &format!("sh({})", Value::from(line))).as_str().unwrap().into()
}

fn version(probe: &NamedProbe) -> String {
    probe.try_in_session("a", "1").expect(200).header("hearth-version").into()
}

/// A session that changed its code folder in every way, and was then upgraded to code that differs in every way.
static UPGRADED: Shared<std::sync::Arc<Server>> = Shared::new(|| {
    let server = SERVER.get();
    let old = [("both", "old"), ("seed", "old"), ("deployed", "old"), ("dropped", "old"), ("module.py", "value = 1")];
    let probe = deploy(&server, "merged", "", &old);
    shell(&probe, "printf mine | tee both seed; mkdir data; printf mine > data/notes; python3 -c 'import module'");
    let new =
        [("both", "new"), ("seed", "old"), ("deployed", "new"), ("data/schema", "new"), ("module.py", "value = 2")];
    deploy(&server, "merged", "", &new);
    server.act(&probe.session("a"), "upgrade");
    server
});

fn after_upgrade(line: &str) -> String {
    shell(&NamedProbe::new(&UPGRADED.get(), "merged"), line)
}

#[test]
fn an_upgrade_keeps_what_the_session_made_or_changed_alone() {
    assert_eq!(after_upgrade("cat data/notes seed"), "minemine");
}

#[test]
fn an_upgrade_keeps_a_durable_that_was_set_for_the_session() {
    let server = SERVER.get();
    let probe = deploy(&server, "strict", "", &[]);
    version(&probe);
    server.cli(&["sandbox", "set", "strict/a", "--durable", "memory"]).success();
    deploy(&server, "strict", "", &[("new", "")]);
    assert_eq!(server.act(&probe.session("a"), "upgrade")["durable"], "memory");
}

#[test]
fn an_upgrade_replaces_the_code() {
    assert_eq!(after_upgrade("cat deployed data/schema; ls dropped 2>/dev/null"), "newnew");
}

#[test]
fn an_upgrade_leaves_no_stale_bytecode() {
    assert_eq!(after_upgrade("python3 -c 'import module; print(module.value)'"), "2\n");
}

#[test]
fn where_both_changed_a_file_the_new_code_wins_and_the_log_says_so() {
    assert_eq!(after_upgrade("cat both"), "new");
    let log = || UPGRADED.get().cli(&["logs", "merged"]).success();
    eventually(log, |log| log.contains("what the session had changed in \"/app/both\"; "));
}

#[test]
fn the_code_of_another_user_is_replaced_without_a_conflict() {
    let server = SERVER.get();
    let probe = deploy(&server, "owned", "user = 'nobody'", &[("edition", "old"), ("dropped", "old")]);
    shell(&probe, "printf mine > notes");
    deploy(&server, "owned", "user = 'nobody'", &[("edition", "new")]);
    server.act(&probe.session("a"), "upgrade");

    assert_eq!(shell(&probe, "printf er >> edition; cat edition notes; ls dropped 2>/dev/null"), "newermine");
    assert!(!server.cli(&["logs", "owned"]).success().contains("has replaced"));
}

#[test]
fn an_upgrade_waits_for_a_request_in_flight() {
    let server = SERVER.get();
    let probe = deploy(&server, "waits", "", &[]);
    version(&probe);
    deploy(&server, "waits", "", &[]);
    let script = format!(r"{STREAM}; time.sleep(6); write(b'4\r\ndone\r\n0\r\n\r\n')");
    let mut wire = probe.script("GET", &[("Hearth-Session", "a")], &script);
    wire.head().expect(200);

    server.act(&probe.session("a"), "upgrade");
    assert_eq!(wire.chunk().unwrap(), b"done");
}

#[test]
fn an_upgrade_retries_a_stuck_invocation_at_once() {
    let server = SERVER.get();
    let settings = "retry = { backoff = '1h', max_backoff = '1h' }";
    let probe = deploy(&server, "probe", settings, &[]);
    let invocation = server.enqueue("open('fix').read()", &[("Hearth-Session", "a")]);
    eventually(|| server.get(&format!("/v1/invocations/{invocation}")).json(), |shown| shown["error"].is_string());

    deploy(&server, "probe", settings, &[("fix", "fixed")]);
    server.act(&probe.session("a"), "upgrade");
    assert_eq!(server.answer(&invocation), "fixed");
}

#[test]
fn a_deploy_says_how_many_sessions_run_older_code() {
    let server = SERVER.get();
    let probe = deploy(&server, "counted", "", &[]);
    probe.in_session("a", "1");
    probe.in_session("b", "1");
    let deployed = server.deploy_folder(&folder(&server, "counted", "", &[]));
    assert_contains(&deployed.stderr, "2 sessions run older code");
}

#[test]
fn the_list_of_sandboxes_shows_their_versions() {
    let server = SERVER.get();
    version(&deploy(&server, "listed", "", &[]));
    let list = server.cli(&["sandbox", "list", "--function", "listed"]).success();
    assert_contains(&list.split_whitespace().collect::<Vec<_>>().join(" "), " listed 1 a ");
}

#[test]
fn upgrade_sessions_moves_sessions_without_a_request_and_leaves_suspended_ones_suspended() {
    let server = SERVER.get();
    let probe = deploy(&server, "all", "", &[]);
    shell(&probe, "printf mine > notes");
    probe.in_session("b", "1");
    server.act(&probe.session("a"), "suspend");

    server.cli(&["deploy", "--upgrade-sessions", folder(&server, "all", "", &[]).to_str().unwrap()]).success();
    let show = |name| server.show(&probe.session(name));
    eventually(|| show("a"), |shown| shown["version"] == 2);
    // An upgrade is committed a moment before its new processes run.
    eventually(|| show("b"), |shown| shown["version"] == 2 && shown["state"] == "running");
    assert_eq!(show("a")["state"], "suspended");
    assert_eq!(shell(&probe, "cat notes"), "mine");
}

const IDLE: &str = "session.upgrade = 'idle'";

#[test]
fn a_session_that_follows_deploys_is_not_upgraded_while_it_is_in_use() {
    let server = SERVER.get();
    let probe = deploy(&server, "busy", IDLE, &[]);
    let mut wire = probe.script("GET", &[("Hearth-Session", "a")], &format!("{STREAM}; time.sleep(600)"));
    wire.head().expect(200);
    deploy(&server, "busy", IDLE, &[]);
    assert_eq!(version(&probe), "1");

    drop(wire);
    eventually(|| version(&probe), |version| version == "2");
}

#[test]
fn a_session_whose_automatic_upgrade_fails_serves_on_its_old_version() {
    let server = SERVER.get();
    let probe = deploy(&server, "fails", IDLE, &[]);
    shell(&probe, "touch poison");
    let picky = format!("import os\nassert not os.path.exists('poison')\n{PROBE}");
    deploy(&server, "fails", IDLE, &[("main.py", &picky)]);

    assert_eq!([version(&probe), version(&probe)], ["1", "1"]);
    let log = || server.cli(&["logs", "fails"]).success().matches("the upgrade to version 2 failed").count();
    assert_eq!(eventually(log, |&count| count > 0), 1);
}

#[test]
fn a_session_can_be_rolled_back_to_before_its_upgrade_and_stays_there() {
    let server = SERVER.get();
    let probe = deploy(&server, "undone", IDLE, &[]);
    probe.in_session("a", "next(counter)");
    deploy(&server, "undone", IDLE, &[]);
    shell(&probe, "touch later");
    let session = probe.session("a");
    let before = server.show(&session)["before_upgrade"].take();

    server.cli(&["sandbox", "rollback", "undone/a", before.as_str().unwrap()]).success();
    assert_eq!(probe.in_session("a", "[next(counter), os.path.exists('later')]"), json!([1, false]));
    assert_eq!(version(&probe), "1");
}

#[test]
fn a_rollback_survives_a_death() {
    let mut server = started();
    let sandbox = server.allow_warnings(kept::RECOVERY_WARNINGS).create(json!({}));
    server.run(&sandbox, "touch early");
    server.try_act(&sandbox, "snapshots", json!({"kind": "disk", "name": "early"})).expect(201);
    server.run(&sandbox, "touch late");
    kept::kill(&server, &sandbox);

    server.try_act(&sandbox, "rollback", json!({"snapshot": "early"})).expect(200);
    kept::kill(&server, &sandbox);
    assert_eq!(server.run(&sandbox, "ls"), "early\n");
}

#[test]
fn a_sandbox_cannot_be_rolled_back_to_anothers_snapshot() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    let other = server.create_temporary(json!({}));
    let snapshot = server.try_act(&other, "snapshots", json!({"kind": "disk"})).expect(201).json()["id"].take();
    server.try_act(&sandbox, "rollback", json!({"snapshot": snapshot})).expect_error(400, "invalid", &other.0);
}

#[test]
fn a_crash_during_an_upgrade_leaves_the_session_as_it_was() {
    let mut server = with_probe("pool.warm = 0");
    server.in_session("a", "next(counter)");
    server.deploy("pool.warm = 0").success();
    let route = format!("POST /v1/sandboxes/{}/upgrade", server.session("a").0);
    server.remember_processes();
    server.arm("upgrade-booted", "crash");
    let mut wire = server.wire();
    wire.send_head(&route, &[("X-API-Key", &server.key)]);
    assert!(!server.wait());

    assert_eq!(server.start().in_session("a", "next(counter)"), 1);
}
