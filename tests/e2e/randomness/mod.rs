//! Copies and forks of a running program draw their own random numbers. `guest/hooks/tests` has Python's finer rules.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::*;

const NODE: (&str, &str) = ("index.js", include_str!("draws.cjs"));
const PYTHON: (&str, &str) = ("main.py", include_str!("draws.py"));

fn with_function(settings: &str, files: &[(&str, &str)]) -> Server {
    let server = started();
    server.deploy_files(&format!("pool.warm = 0\n{settings}"), files).success();
    server
}

fn ask(server: &Server, session: &str) -> Value {
    server.call_session(session).expect(200).json()
}

fn copies(server: &Server) -> [Value; 2] {
    ["a", "b"].map(|session| ask(server, session))
}

/// The parent has drawn before it is forked, so its generators have filled their caches.
fn forks(server: &Server) -> [Value; 3] {
    ask(server, "parent");
    for child in ["a", "b"] {
        server.fork(&server.session_of_app("parent"), json!({"session": child}));
    }
    ["parent", "a", "b"].map(|session| ask(server, session))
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
    assert_one_process_and_no_repeated_value(&copies(&with_function("", &[PYTHON])));
}

#[test]
fn a_python_workers_generators_differ_in_each_fork() {
    assert_one_process_and_no_repeated_value(&forks(&with_function("", &[PYTHON])));
}

#[test]
fn a_programs_own_pythonpath_and_sitecustomize_work_beside_the_hook() {
    let own_hook = ("lib/sitecustomize.py", "import sys; sys.mark = True");
    let answers = copies(&with_function("command = 'PYTHONPATH=lib python3 main.py'", &[PYTHON, own_hook]));
    assert_one_process_and_no_repeated_value(&answers);
    assert_eq!([&answers[0]["path"], &answers[0]["mark"]], [&json!("lib"), &json!(true)]);
}

#[test]
fn nodes_generators_differ_in_each_copy_beside_the_programs_own_options() {
    let settings = "template = 'node'\ncommand = 'NODE_OPTIONS=--title=own node index.js'";
    let answers = copies(&with_function(settings, &[NODE]));
    assert_one_process_and_no_repeated_value(&answers);
    assert_eq!(answers[0]["title"], "own");
}

#[test]
fn nodes_generators_differ_in_each_fork() {
    assert_one_process_and_no_repeated_value(&forks(&with_function("", &[NODE])));
}

#[test]
fn the_ids_that_node_libraries_take_from_pools_differ_in_each_fork() {
    let package = json!({"dependencies": {"nanoid": "^3", "uuid": "^8"}}).to_string();
    let program = "const birth = Date.now(), { nanoid } = require('nanoid'), uuid = require('uuid');\n\
                   const answer = () => JSON.stringify({ birth, drawn: [nanoid(), uuid.v4()] });\n\
                   require('http').createServer((_, response) => response.end(answer())).listen(process.env.PORT);";
    let server = with_function("", &[("index.js", program), ("package.json", &package)]);
    assert_one_process_and_no_repeated_value(&forks(&server));
}

#[test]
fn a_lambda_handlers_generators_differ_in_each_copy() {
    let handler = "import random, time\nbirth = time.time()\n\
                   def handler(*_): return {'birth': birth, 'drawn': [random.random()]}";
    assert_one_process_and_no_repeated_value(&copies(&with_function(
        "handler = 'app.handler'",
        &[("app.py", handler)],
    )));
}

#[test]
fn a_command_that_runs_in_a_forked_sandbox_is_reseeded() {
    let server = started();
    let parent = server.create(json!({}));
    // It draws once each time that the FIFO `in` is written to.
    let program = "import random\nwhile open('in').read(): open('out', 'w').write(str(random.random()))";
    let draw = "echo >in; cat out";
    server.run(&parent, &format!("mkfifo in out; python3 -c \"{program}\" >/dev/null 2>&1 & {draw}"));
    let children = server.fork(&parent, json!({"count": 2}));
    let drawn: HashSet<_> = children.iter().map(|child| server.run(child, draw)).collect();
    assert_eq!(drawn.len(), 2, "{drawn:?}");
}
