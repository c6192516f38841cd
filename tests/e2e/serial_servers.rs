//! A program that keeps connections alive, but serves only one at a time, still answers requests that come together.

use std::sync::atomic::{AtomicBool, Ordering};

use hearth_harness::{Shared, at_once};

use crate::*;

const PROGRAM: &str = "import http.server, os, time

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = 'HTTP/1.1'

    def do_GET(self):
        time.sleep(0.3)
        self.wfile.write(b'HTTP/1.1 200 OK\\r\\nContent-Length: 0\\r\\n\\r\\n')

http.server.HTTPServer(('127.0.0.1', int(os.environ['PORT'])), Handler).serve_forever()";

static SERVER: Shared<Server> = Shared::new(|| {
    let server = started();
    server.deploy_files("timeout = '30s'\npool.warm = 0", &[("main.py", PROGRAM)]).success();
    server
});

#[test]
fn an_idle_connection_does_not_shut_out_waiting_requests() {
    let server = SERVER.get();
    assert_eq!(at_once(3, |_| server.call_session("together").status), [200; 3]);
}

#[test]
fn a_connection_that_is_always_in_use_does_not_shut_out_another_caller() {
    let server = SERVER.get();
    let has_answers = [AtomicBool::new(false), AtomicBool::new(false)];
    at_once(2, |caller| {
        // Each caller goes on until the other has had an answer too.
        while !has_answers.iter().all(|has_answer| has_answer.load(Ordering::Relaxed)) {
            let reply = server.call_session("busy");
            has_answers[caller].store(true, Ordering::Relaxed);
            reply.expect(200);
        }
    });
}
