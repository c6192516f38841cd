//! Hearth reuses its connection to a function only when that is safe. Each function here has one sandbox.

use std::time::Duration;

use hearth_harness::eventually;

use super::*;

fn empty_response(status: u16) -> String {
    raw(&format!(r"{status} X\r\nContent-Length: 0\r\n\r\n"))
}

#[test]
fn responses_without_a_body_end_at_once_on_one_connection() {
    let server = SERVER.get();
    NamedProbe::deployed(&server, "bodiless", "pool.max = 1");
    let mut wire = server.wire();
    let mut sandboxes = Vec::new();
    for (method, response, status, length) in [
        ("GET", r"204 None\r\n\r\n", 204, ""),
        ("GET", r"304 Same\r\nContent-Length: 7\r\n\r\n", 304, "7"),
        ("GET", r"302 Found\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n", 302, "0"),
        ("HEAD", r"200 OK\r\nContent-Length: 12345\r\n\r\n", 200, "12345"),
        ("HEAD", r"200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", 200, ""),
        ("GET", r"103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n", 200, "0"),
        ("GET", r"204 None\r\n\r\n", 204, ""),
    ] {
        let headers = [("X-API-Key", &*server.key), ("X-Script", &raw(response))];
        let reply = wire.exchange(&format!("{method} /fn/bodiless"), &headers, b"").expect(status);
        assert_eq!(reply.header("content-length"), length, "{response}");
        assert_eq!(reply.header("location"), if status == 302 { "/elsewhere" } else { "" });
        sandboxes.push(reply.header("hearth-sandbox").to_owned());
    }
    sandboxes.dedup();
    assert_eq!(sandboxes.len(), 1, "an empty response counted as unfinished");
}

#[test]
fn a_function_that_ends_its_keep_alive_runs_each_post_once() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "idle", "pool.max = 1\nenv.IDLE_SECONDS = 1");
    // The pauses fall before, at and after the second at which the function closes an idle connection.
    for (earlier_calls, pause_ms) in [0, 3000, 0, 450, 1000, 3000].into_iter().enumerate() {
        std::thread::sleep(Duration::from_millis(pause_ms));
        assert_eq!(probe.eval("len(calls)"), earlier_calls + 1);
    }
}

#[test]
fn a_program_that_closes_its_connection_without_warning_fails_no_later_request() {
    let server = SERVER.get();
    let probe = NamedProbe::new(&server, "closing");
    let three_calls_that_close = |status: u16, delay_seconds: f64| {
        let script = format!("{}; time.sleep({delay_seconds}); self.close_connection = True", empty_response(status));
        [(); 3].map(|()| probe.script("POST", &[], &script).reply().status)
    };

    // On a busy machine a close can come late enough to pass for keep-alive, so this may need a new version.
    let on_a_new_version = || {
        probe.deploy("pool.max = 1").success();
        three_calls_that_close(200, 0.005)
    };
    eventually(on_a_new_version, |statuses| *statuses == [200; 3]);

    // These calls show Hearth that the program can keep a connection. It must still expect a close after an error.
    assert_eq!([(); 3].map(|()| probe.eval("len(calls)")), [4, 5, 6]);
    assert_eq!(three_calls_that_close(500, 0.2), [500; 3]);
}

#[test]
fn a_body_that_the_program_leaves_unread_never_answers_the_next_caller() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "unread", "pool.max = 1");
    // After two calls, Hearth knows that the program keeps its connection.
    probe.eval("1");
    probe.eval("1");

    let smuggled = b"GET /smuggled HTTP/1.1\r\nX-Script: time.sleep(0.2); self.answer('wrong')\r\n\r\n";
    for (line, status) in [("GET /fn/unread", 200), ("POST /fn/unread", 403)] {
        server.send(line, &[("X-Script", &empty_response(status))], smuggled).expect(status);
        assert_eq!(probe.eval("'right'"), "right");
    }
}
