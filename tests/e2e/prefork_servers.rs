//! A pre-fork server's workers outlast a pause that is longer than their master's timeout.

use std::time::Duration;

use crate::*;

/// Longer than gunicorn's timeout below, and than the 5 s of uvicorn.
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

fn with_python_server(package: &str, command: &str, program: &str) -> Server {
    let server = started();
    let procfile = format!("web: {command}");
    let files = [("Procfile", &*procfile), ("requirements.txt", package), ("app.py", program)];
    server.deploy_files("pool.warm = 0", &files).success();
    server
}

/// Also shows that the workers are copies, and have been reseeded.
fn assert_workers_survive(server: &Server) {
    let snapshot = server.get("/v1/functions/app").json()["snapshot"].take();
    assert_eq!(snapshot["taken"], "after_start", "{snapshot}");
    let actions = ["pause", "suspend"];
    let drawn = actions.map(|session| server.call_session(session).expect(200).text());
    assert_ne!(drawn[0], drawn[1]);

    let list_processes = "for p in /proc/[0-9]*; do grep -qsE 'python|node|uwsgi|corn' $p/comm && echo $p; done; true";
    let processes = |session| server.run(&server.session_of_app(session), list_processes);
    let before = actions.map(processes);
    assert!(before[0].lines().count() >= 3, "{before:?}");
    for action in actions {
        server.act(&server.session_of_app(action), action);
    }
    std::thread::sleep(PAUSE);
    for session in actions {
        // The master gets the time in which it would act.
        server.run(&server.session_of_app(session), "sleep 2");
        server.call_session(session).expect(200);
    }
    assert_eq!(actions.map(processes), before);
}

#[test]
fn gunicorns_workers_survive() {
    assert_workers_survive(&with_python_server("gunicorn==23.*", "gunicorn --workers 2 --timeout 5 app:app", WSGI));
}

#[test]
fn gunicorn_still_ends_a_worker_that_hangs() {
    let server = with_python_server("gunicorn==23.*", "gunicorn --timeout 5 app:app", WSGI);
    assert_eq!(server.get("/fn/app/hang").status, 500);
    hearth_harness::eventually(|| server.cli(&["logs", "app"]).success(), |log| log.contains("WORKER TIMEOUT"));
}

#[test]
fn uvicorns_workers_survive() {
    let command = "uvicorn --workers 2 --lifespan off --port $PORT app:app";
    assert_workers_survive(&with_python_server("uvicorn==0.*", command, ASGI));
}

#[test]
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
