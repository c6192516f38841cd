//! A pre-fork server's workers outlast a pause that is longer than their master's timeout.

use std::time::Duration;

use hearth_harness::at_once;

use crate::observability::await_log;
use crate::*;

/// A pause that is longer than the 5 seconds which each master here gives its workers.
const PAUSE: Duration = Duration::from_secs(6);

const WSGI: &str = "import os, random, time
def app(request, start):
    time.sleep(600 * (request['PATH_INFO'] == '/hang'))
    start('200 OK', [])
    return [str(random.random()).encode()]";

const ASGI: &str = "import random
async def app(scope, receive, send):
    await send({'type': 'http.response.start', 'status': 200})
    await send({'type': 'http.response.body', 'body': str(random.random()).encode()})";

const CLUSTER: &str = "const cluster = require('cluster');
if (cluster.isPrimary) [1, 2].forEach(() => cluster.fork());
else require('http').createServer((_, response) => response.end(String(Math.random()))).listen(process.env.PORT);";

/// Starts a server whose function installs `package`, and runs `command` on the module `app`.
fn with_python_server(package: &str, command: &str, program: &str) -> Server {
    let server = started();
    let procfile = format!("web: {command}");
    let files = [("Procfile", &*procfile), ("requirements.txt", package), ("app.py", program)];
    server.deploy_files("pool.warm = 0", &files).success();
    server
}

/// The two ways to stop a sandbox for a while. Each is also the name of the session that undergoes it.
const ACTIONS: [&str; 2] = ["pause", "suspend"];

/// Lists the processes of the master and its workers.
fn list_processes(server: &Server, session: &str) -> String {
    let list = "for p in /proc/[0-9]*; do grep -qsE 'python|node|uwsgi|corn' $p/comm && echo $p; done; true";
    server.run(&server.session_of_app(session), list)
}

/// Starts the two sessions, and asserts that their workers are reseeded copies of running ones.
fn start_sessions(server: &Server) {
    let snapshot = server.get("/v1/functions/app").json()["snapshot"].take();
    assert_eq!(snapshot["taken"], "after_start", "{snapshot}");
    let [first, second] = ACTIONS.map(|session| server.call_session(session).expect(200).text());
    assert_ne!(first, second);
}

fn assert_workers_survive(server: &Server) {
    start_sessions(server);
    let before = ACTIONS.map(|session| list_processes(server, session));
    assert!(before[0].lines().count() >= 3, "there should be a master and two workers: {before:?}");

    for action in ACTIONS {
        server.act(&server.session_of_app(action), action);
    }
    std::thread::sleep(PAUSE);
    at_once(ACTIONS.len(), |index| {
        // This gives the master time to replace its workers, if it takes them for hung.
        server.run(&server.session_of_app(ACTIONS[index]), "sleep 2");
        server.call_session(ACTIONS[index]).expect(200);
    });
    assert_eq!(ACTIONS.map(|session| list_processes(server, session)), before);
}

#[test]
fn gunicorns_workers_survive() {
    assert_workers_survive(&with_python_server("gunicorn==23.*", "gunicorn --workers 2 --timeout 5 app:app", WSGI));
}

#[test]
fn gunicorn_still_ends_a_worker_that_hangs() {
    let server = with_python_server("gunicorn==23.*", "gunicorn --timeout 5 app:app", WSGI);
    assert_eq!(server.get("/fn/app/hang").status, 500);
    await_log(&server, "app", "WORKER TIMEOUT");
}

#[test]
fn uvicorns_workers_survive() {
    let command = "uvicorn --workers 2 --lifespan off --port $PORT app:app";
    assert_workers_survive(&with_python_server("uvicorn==0.*", command, ASGI));
}

#[test]
#[ignore = "tests/run --large runs it"]
fn uwsgis_workers_survive() {
    let command = "pyuwsgi --master --processes 2 --harakiri 5 --http-socket :$PORT --module app:app";
    assert_workers_survive(&with_python_server("pyuwsgi==2.*", command, WSGI));
}

#[test]
fn the_workers_of_nodes_cluster_survive() {
    let server = started();
    server.deploy_files("pool.warm = 0", &[("index.js", CLUSTER)]).success();
    assert_workers_survive(&server);
}
