//! When the base snapshot is taken: with the program running, or before it starts.

use std::collections::HashSet;

use hearth_harness::eventually;
use serde_json::{Value, json};

use crate::*;

/// Deploys the probe with `first_line` above its own code.
fn deploy_probe(server: &Server, first_line: &str, settings: &str) -> Output {
    let program = format!("{first_line}\n{PROBE}");
    let settings = format!("pool.warm = 0\n{UNUSED}{settings}");
    server.deploy_folder(&server.folder("probe", &[("main.py", &program), ("hearth.toml", &settings)]))
}

fn snapshot(server: &Server, function: &str) -> Value {
    server.get(&format!("/v1/functions/{function}")).expect(200).json()["snapshot"].take()
}

#[track_caller]
fn assert_before_start(server: &Server, function: &str, words: &str) {
    let snapshot = snapshot(server, function);
    assert!(snapshot["taken"] == "before_start" && snapshot["reason"].as_str().unwrap().contains(words), "{snapshot}");
}

const KEEPS_AN_ID: &str = "import uuid; ID = uuid.uuid4().hex";

#[test]
fn an_id_that_is_drawn_at_import_differs_in_each_sandbox() {
    let server = started();
    deploy_probe(&server, KEEPS_AN_ID, "").success();
    assert_ne!(server.eval("ID"), server.eval("ID"));
}

#[test]
fn the_deploy_says_what_it_chose_with_the_place_and_the_way_out() {
    let deployed = deploy_probe(&started(), KEEPS_AN_ID, "");
    for words in ["is before_start", "main.py:1", "snapshot = \"after_start\""] {
        assert!(deployed.stderr.contains(words), "{deployed:?}");
    }
}

#[test]
fn after_start_shares_such_an_id_on_purpose() {
    let server = started();
    deploy_probe(&server, KEEPS_AN_ID, "snapshot = 'after_start'").success();
    assert_eq!(server.eval("ID"), server.eval("ID"));
}

#[test]
fn under_before_start_each_sandbox_gets_warmup_and_after_restore() {
    let server = started();
    deploy_probe(&server, "", "snapshot = 'before_start'\nwarmup = ['/a']\nafter_restore = '/b'").success();
    let [first, second] = [(); 2].map(|()| server.eval("[BIRTH, calls]"));
    assert_ne!(first[0], second[0]);
    assert_eq!(first[1], json!(["GET /a", "POST /b", "POST /eval"]));
}

#[test]
fn the_choice_outlasts_a_restart() {
    let mut server = started();
    deploy_probe(&server, KEEPS_AN_ID, "").success();
    server.stop().start();
    assert_before_start(&server, "probe", "main.py:1");
    assert_eq!(server.try_eval("ID").expect(200).header("hearth-start"), "restore");
}

#[test]
fn a_draw_by_any_other_way_is_found() {
    let server = started();
    deploy_probe(&server, "ID = open('/dev/urandom', 'rb').read(8)", "").success();
    assert_before_start(&server, "probe", "/dev/urandom");
    deploy_probe(&server, "", "command = 'ID=$(openssl rand -hex 8) python3 main.py'").success();
    assert_before_start(&server, "probe", "`openssl` drew");
}

#[test]
fn nodes_resolver_is_no_draw_but_a_read_of_the_same_device_after_it_is() {
    let server = started();
    let listens = "require('http').createServer().listen(process.env.PORT, '0.0.0.0');";
    server.deploy_files("pool.warm = 0", &[("index.js", listens)]).success();
    assert_eq!(snapshot(&server, "app")["taken"], "after_start");
    let reads = "const fs = require('fs'); fs.readSync(fs.openSync('/dev/urandom'), Buffer.alloc(8));";
    server.deploy_files("pool.warm = 0", &[("index.js", &format!("{reads}{listens}"))]).success();
    assert_before_start(&server, "app", "/dev/urandom");
}

#[test]
fn a_program_that_runs_without_the_hook_is_started_in_each_sandbox() {
    let server = started();
    deploy_probe(&server, "", "command = 'python3 -I main.py'").success();
    assert_before_start(&server, "probe", "cannot reseed the random generators of `python3");
    deploy_probe(&server, "", "command = 'perl -e sleep & exec python3 main.py'").success();
    assert_before_start(&server, "probe", "cannot reseed the random generators of `perl`");
}

#[test]
fn a_node_library_that_seeds_itself_from_the_clock_is_started_in_each_sandbox() {
    let server = started();
    let package = json!({"dependencies": {"mersenne-twister": "^1"}}).to_string();
    let program = "import 'mersenne-twister'; (await import('http')).createServer().listen(process.env.PORT);";
    let settings = "pool.warm = 0\ncommand = 'node index.mjs'";
    server.deploy_files(settings, &[("index.mjs", program), ("package.json", &package)]).success();
    assert_before_start(&server, "app", "`mersenne-twister`");
}

#[test]
fn a_pool_that_warmup_fills_differs_in_each_sandbox() {
    let program = "let pool, used = 0;\n\
                   const next = () => (pool ??= require('crypto').randomBytes(800)).toString('hex', used, used += 8);\n\
                   require('http').createServer((_, response) => response.end(next())).listen(process.env.PORT);";
    let server = started();
    server.deploy_files("warmup = ['/']\npool.warm = 0", &[("index.js", program)]).success();
    assert_before_start(&server, "app", "index.js:2");
    let ids: HashSet<_> = ["a", "b"].map(|session| server.call_session(session).expect(200).text()).into();
    assert_eq!(ids.len(), 2);
}

#[test]
fn a_lambda_handler_that_keeps_an_id_is_started_in_each_sandbox() {
    let server = started();
    let handler = "const id = require('crypto').randomUUID(); exports.handler = async () => id";
    server.deploy_files("handler = 'index.handler'\npool.warm = 0", &[("index.js", handler)]).success();
    assert_ne!(server.call_session("a").expect(200).text(), server.call_session("b").expect(200).text());
}

#[test]
fn a_base_snapshot_that_is_rebuilt_is_judged_again() {
    let server = started();
    let set_mode = |mode: &str| server.api("PUT /secrets/mode", json!({"value": mode})).expect(200);
    set_mode("plain");
    let first_line = "import os; ID = os.environ['MODE'] == 'draws' and os.urandom(8).hex()";
    deploy_probe(&server, first_line, "secret_env.MODE = 'mode'").success();
    assert_eq!(snapshot(&server, "probe")["taken"], "after_start");
    set_mode("draws");
    eventually(|| snapshot(&server, "probe"), |snapshot| snapshot["taken"] == "before_start");
    assert_ne!(server.eval("ID"), server.eval("ID"));
}

#[test]
fn a_rotation_during_the_rebuild_for_another_ends_in_a_snapshot_with_the_last_value() {
    let mut server = started();
    let rotate = |server: &Server, value: &str| server.api("PUT /secrets/key", json!({"value": value})).expect(200);
    rotate(&server, "first");
    deploy_probe(&server, "", "secret_env.KEY = 'key'").success();
    let storing = server.arm("store-written", "wait");
    rotate(&server, "second");
    await_arrival(&storing);
    rotate(&server, "third");
    std::fs::remove_file(storing).unwrap();
    let look = |server: &Server| server.try_eval("os.environ['KEY']").expect(200);
    assert_eq!(eventually(|| look(&server), |reply| reply.header("hearth-start") == "restore").json(), "third");
    let after_restart = look(server.stop().start());
    assert_eq!([after_restart.header("hearth-start"), &after_restart.text()], ["restore", "\"third\""]);
}
