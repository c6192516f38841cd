//! When the base snapshot is taken: with the program running, or before it starts.

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::outside::set_secret;
use crate::projects::Project;
use crate::*;

static SERVER: Shared<Server> = Shared::new(started);

const KEEPS_AN_ID: &str = "import uuid; ID = uuid.uuid4().hex";

/// Deploys the probe with `first_line` above its own code. Each request gets a new sandbox.
fn deploy_probe(project: &Project, first_line: &str, settings: &str) -> Output {
    project.deploy(&format!("{UNUSED}{settings}"), &[("main.py", &format!("{first_line}\n{PROBE}"))])
}

/// Asserts that the program is started in each sandbox, for a reason that contains `words`.
#[track_caller]
fn assert_before_start(project: &Project, words: &str) {
    let snapshot = project.snapshot();
    assert_eq!(snapshot["taken"], "before_start", "{snapshot}");
    assert_contains(snapshot["reason"].as_str().unwrap(), words);
}

#[track_caller]
fn assert_sessions_answer_differently(project: &Project) {
    assert_ne!(project.call_session("a").expect(200).text(), project.call_session("b").expect(200).text());
}

#[test]
fn an_id_that_is_drawn_at_import_differs_in_each_sandbox() {
    let server = SERVER.get();
    let project = Project::new(&server, "drawn");
    deploy_probe(&project, KEEPS_AN_ID, "").success();
    assert_ne!(project.eval("ID"), project.eval("ID"));
}

#[test]
fn the_deploy_explains_why_it_chose_before_start() {
    let deployed = deploy_probe(&Project::new(&SERVER.get(), "explained"), KEEPS_AN_ID, "");
    for words in ["is before_start", "main.py:1", "snapshot = \"after_start\""] {
        assert_contains(&deployed.stderr, words);
    }
}

#[test]
fn after_start_shares_such_an_id_on_purpose() {
    let server = SERVER.get();
    let project = Project::new(&server, "on-purpose");
    deploy_probe(&project, KEEPS_AN_ID, "snapshot = 'after_start'").success();
    assert_eq!(project.eval("ID"), project.eval("ID"));
}

#[test]
fn under_before_start_each_sandbox_runs_the_whole_start_up() {
    let server = SERVER.get();
    let project = Project::new(&server, "start-up");
    deploy_probe(&project, "", "snapshot = 'before_start'\nwarmup = ['/a']\nafter_restore = '/b'").success();
    assert_ne!(project.eval("BIRTH"), project.eval("BIRTH"));
    assert_eq!(project.eval("calls"), json!(["GET /a", "POST /b", "POST /eval"]));
}

#[test]
fn the_choice_outlasts_a_restart() {
    let mut server = started();
    let program = format!("{KEEPS_AN_ID}\n{PROBE}");
    server.deploy_folder(&server.folder("probe", &[("main.py", &program), ("hearth.toml", "pool.warm = 0")])).success();
    server.stop().start();

    let project = Project::new(&server, "probe");
    assert_before_start(&project, "main.py:1");
    assert_eq!(server.try_eval("ID").expect(200).header("hearth-start"), "restore");
}

/// Deploys the probe as `name`, and asserts that Hearth chooses `before_start` for a reason that contains `words`.
#[track_caller]
fn assert_is_found(name: &str, first_line: &str, settings: &str, words: &str) {
    let server = SERVER.get();
    let project = Project::new(&server, name);
    deploy_probe(&project, first_line, settings).success();
    assert_before_start(&project, words);
}

#[test]
fn a_read_of_the_random_device_is_a_draw() {
    assert_is_found("device", "ID = open('/dev/urandom', 'rb').read(8)", "", "/dev/urandom");
}

#[test]
fn a_draw_by_a_process_that_has_ended_is_found() {
    assert_is_found("openssl", "", "command = 'ID=$(openssl rand -hex 8) python3 main.py'", "`openssl` drew");
}

#[test]
fn a_python_that_runs_without_the_hook_is_started_in_each_sandbox() {
    let reason = "cannot reseed the random generators of `python3";
    assert_is_found("isolated", "", "command = 'python3 -I main.py'", reason);
}

#[test]
fn a_language_that_has_no_hook_is_started_in_each_sandbox() {
    let reason = "cannot reseed the random generators of `perl`";
    assert_is_found("perl", "", "command = 'perl -e sleep & exec python3 main.py'", reason);
}

/// A Node server that names its address, which starts Node's resolver. The resolver reads `/dev/urandom`.
const STARTS_THE_RESOLVER: &str = "require('http').createServer().listen(process.env.PORT, '0.0.0.0');";

#[test]
fn the_start_of_nodes_resolver_is_no_draw() {
    let server = SERVER.get();
    let project = Project::new(&server, "resolver");
    project.deploy("", &[("index.js", STARTS_THE_RESOLVER)]).success();
    project.assert_after_start();
}

#[test]
fn nodes_resolver_does_not_hide_another_read_of_the_same_device() {
    let server = SERVER.get();
    let project = Project::new(&server, "not-hidden");
    let reads = "const fs = require('fs'); fs.readSync(fs.openSync('/dev/urandom'), Buffer.alloc(8));";
    project.deploy("", &[("index.js", &format!("{reads}{STARTS_THE_RESOLVER}"))]).success();
    assert_before_start(&project, "/dev/urandom");
}

#[test]
fn a_node_library_that_seeds_itself_from_the_clock_is_started_in_each_sandbox() {
    let server = SERVER.get();
    let project = Project::new(&server, "twister");
    let package = json!({"dependencies": {"mersenne-twister": "^1"}}).to_string();
    let program = "import 'mersenne-twister'; (await import('http')).createServer().listen(process.env.PORT);";
    project.deploy("command = 'node index.mjs'", &[("index.mjs", program), ("package.json", &package)]).success();
    assert_before_start(&project, "`mersenne-twister`");
}

#[test]
fn a_pool_of_ids_that_warmup_fills_differs_in_each_sandbox() {
    let server = SERVER.get();
    let project = Project::new(&server, "id-pool");
    let program = "let pool, used = 0;\n\
                   const next = () => (pool ??= require('crypto').randomBytes(800)).toString('hex', used, used += 8);\n\
                   require('http').createServer((_, response) => response.end(next())).listen(process.env.PORT);";
    project.deploy("warmup = ['/']", &[("index.js", program)]).success();
    assert_before_start(&project, "index.js:2");
    assert_sessions_answer_differently(&project);
}

#[test]
fn a_lambda_handler_that_keeps_an_id_is_started_in_each_sandbox() {
    let server = SERVER.get();
    let project = Project::new(&server, "handler");
    let handler = "const id = require('crypto').randomUUID(); exports.handler = async () => id";
    project.deploy("handler = 'index.handler'", &[("index.js", handler)]).success();
    assert_sessions_answer_differently(&project);
}

#[test]
fn a_base_snapshot_that_is_rebuilt_is_judged_again() {
    let server = SERVER.get();
    let project = Project::new(&server, "rebuilt");
    set_secret(&server, "mode", "plain");
    let first_line = "import os; ID = os.environ['MODE'] == 'draws' and os.urandom(8).hex()";
    deploy_probe(&project, first_line, "secret_env.MODE = 'mode'").success();
    project.assert_after_start();

    set_secret(&server, "mode", "draws");
    eventually(|| project.snapshot(), |snapshot| snapshot["taken"] == "before_start");
    assert_ne!(project.eval("ID"), project.eval("ID"));
}

#[test]
fn a_rotation_during_the_rebuild_for_another_ends_in_a_snapshot_with_the_last_value() {
    let mut server = started();
    set_secret(&server, "key", "first");
    server.deploy(&format!("{UNUSED}pool.warm = 0\nsecret_env.KEY = 'key'")).success();

    let storing = server.arm("store-written", "wait");
    set_secret(&server, "key", "second");
    await_arrival(&storing);
    set_secret(&server, "key", "third");
    std::fs::remove_file(storing).unwrap();

    let read_key = |server: &Server| server.try_eval("os.environ['KEY']").expect(200);
    let restored = eventually(|| read_key(&server), |reply| reply.header("hearth-start") == "restore");
    assert_eq!(restored.json(), "third");
    let after_restart = read_key(server.stop().start());
    assert_eq!(after_restart.header("hearth-start"), "restore");
    assert_eq!(after_restart.json(), "third");
}
