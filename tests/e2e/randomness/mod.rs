//! Copies and forks of a running program draw their own random numbers. `guest/hooks/tests` has Python's finer rules.
//!
//! Each program here answers with its `birth`, which only copies of one process share, and the values it has `drawn`.

use std::collections::HashSet;

use hearth_harness::Shared;
use serde_json::json;

use crate::projects::Project;
use crate::*;

const NODE: (&str, &str) = ("index.js", include_str!("draws.cjs"));
const PYTHON: (&str, &str) = ("main.py", include_str!("draws.py"));

static SERVER: Shared<Server> = Shared::new(started);

/// Deploys a function, and returns the answers of two copies of its base snapshot.
fn answers_of_copies(name: &str, settings: &str, files: &[(&str, &str)]) -> [Value; 2] {
    let server = SERVER.get();
    let project = Project::new(&server, name);
    project.deploy(settings, files).success();
    ["a", "b"].map(|session| project.call_session(session).expect(200).json())
}

/// Deploys a function, and returns the answers of a session and of two forks of that session.
fn answers_of_forks(name: &str, files: &[(&str, &str)]) -> [Value; 3] {
    let server = SERVER.get();
    let project = Project::new(&server, name);
    project.deploy("", files).success();
    // The parent draws before it is forked, so that its generators have filled their caches.
    project.call_session("parent").expect(200);
    for child in ["a", "b"] {
        server.fork(&project.session("parent"), json!({"session": child}));
    }
    ["parent", "a", "b"].map(|session| project.call_session(session).expect(200).json())
}

#[track_caller]
fn assert_one_process_and_no_repeated_value(answers: &[Value]) {
    assert!(answers.iter().all(|answer| answer["birth"] == answers[0]["birth"]), "it was started anew: {answers:?}");
    let values: Vec<_> = answers.iter().flat_map(|answer| answer["drawn"].as_array().unwrap()).collect();
    assert!(!values.is_empty());
    assert_eq!(values.iter().collect::<HashSet<_>>().len(), values.len(), "{answers:?}");
}

#[test]
fn a_python_workers_generators_differ_in_each_copy() {
    assert_one_process_and_no_repeated_value(&answers_of_copies("python-copies", "", &[PYTHON]));
}

#[test]
fn a_python_workers_generators_differ_in_each_fork() {
    assert_one_process_and_no_repeated_value(&answers_of_forks("python-forks", &[PYTHON]));
}

#[test]
fn a_programs_own_sitecustomize_works_beside_the_hook() {
    let own_hook = ("lib/sitecustomize.py", "import sys; sys.mark = True");
    let answers = answers_of_copies("own-hook", "command = 'PYTHONPATH=lib python3 main.py'", &[PYTHON, own_hook]);
    assert_one_process_and_no_repeated_value(&answers);
    assert_eq!(answers[0]["path"], "lib");
    assert_eq!(answers[0]["mark"], true);
}

#[test]
fn nodes_generators_differ_in_each_copy_beside_the_programs_own_options() {
    let settings = "template = 'node'\ncommand = 'NODE_OPTIONS=--title=own node index.js'";
    let answers = answers_of_copies("node-copies", settings, &[NODE]);
    assert_one_process_and_no_repeated_value(&answers);
    assert_eq!(answers[0]["title"], "own");
}

#[test]
fn nodes_generators_differ_in_each_fork() {
    assert_one_process_and_no_repeated_value(&answers_of_forks("node-forks", &[NODE]));
}

#[test]
fn the_ids_that_node_libraries_take_from_pools_differ_in_each_fork() {
    let package = json!({"dependencies": {"nanoid": "^3", "uuid": "^8"}}).to_string();
    let program = "const birth = Date.now(), { nanoid } = require('nanoid'), uuid = require('uuid');\n\
                   const answer = () => JSON.stringify({ birth, drawn: [nanoid(), uuid.v4()] });\n\
                   require('http').createServer((_, response) => response.end(answer())).listen(process.env.PORT);";
    let answers = answers_of_forks("id-pools", &[("index.js", program), ("package.json", &package)]);
    assert_one_process_and_no_repeated_value(&answers);
}

#[test]
fn a_lambda_handlers_generators_differ_in_each_copy() {
    let handler = "import random, time\nbirth = time.time()\n\
                   def handler(*_): return {'birth': birth, 'drawn': [random.random()]}";
    let answers = answers_of_copies("handler", "handler = 'app.handler'", &[("app.py", handler)]);
    assert_one_process_and_no_repeated_value(&answers);
}

#[test]
fn a_command_that_runs_in_a_forked_sandbox_is_reseeded() {
    let server = SERVER.get();
    let parent = server.create_temporary(json!({}));
    // The program draws once each time that the FIFO `in` is written to.
    let program = "import random\nwhile open('in').read(): open('out', 'w').write(str(random.random()))";
    let draw = "echo >in; cat out";
    server.run(&parent, &format!("mkfifo in out; python3 -c \"{program}\" >/dev/null 2>&1 & {draw}"));
    let children = server.fork(&parent, json!({"count": 2}));
    let drawn: HashSet<_> = children.iter().map(|child| server.run(child, draw)).collect();
    assert_eq!(drawn.len(), 2, "{drawn:?}");
}

#[test]
fn an_openssl_that_is_loaded_after_one_restore_is_reseeded_at_the_next() {
    let server = SERVER.get();
    let parent = server.create_temporary(json!({}));
    // The program loads OpenSSL only at its first draw. It avoids the module `ssl`, which Python's hook also reseeds.
    let program = "import ctypes
drawn = ctypes.create_string_buffer(16)
open('out', 'w').close()
while open('in').read():
    ctypes.CDLL('libcrypto.so.3').RAND_bytes(drawn, 16)
    open('out', 'w').write(drawn.raw.hex())";
    let draw = "echo >in; cat out";
    server.run(&parent, &format!("mkfifo in out; python3 -c \"{program}\" >/dev/null 2>&1 & cat out"));
    let child = server.fork(&parent, json!({})).remove(0);
    server.run(&child, draw);

    let grandchildren = server.fork(&child, json!({"count": 2}));
    let drawn: HashSet<_> = grandchildren.iter().map(|grandchild| server.run(grandchild, draw)).collect();
    assert_eq!(drawn.len(), 2, "{drawn:?}");
}
