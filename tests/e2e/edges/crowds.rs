//! The limits on how much may be under way at once.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use hearth_harness::eventually;
use rustix::net::{RecvFlags, recv};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use crate::queue::ASYNC;
use crate::*;

/// Statements for a script: one reads the request's body, and one answers.
const READ_BODY: &str = "read(int(self.headers.get('Content-Length', 0)))";
const ANSWER: &str = r"write(b'HTTP/1.1 204 No Content\r\n\r\n')";

const MIB: usize = 1 << 20;

fn allow_many_files() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
}

/// Returns whether the server has answered on this connection, or has closed it.
fn has_answer(wire: &Wire) -> bool {
    recv(wire.0.get_ref(), &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT).is_ok()
}

/// Returns the number of the server's HTTP workers.
fn workers() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

/// Holds a first request at a fail point, and sends more behind it, with bodies of these sizes.
/// Asserts that exactly one of them is refused, and returns that refusal.
#[track_caller]
fn the_one_refused(server: &Server, point: &str, line: &str, headers: &[(&str, &str)], sizes: &[usize]) -> Reply {
    // Tests take turns here, because together they could run out of open files.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    allow_many_files();

    let send = |size: usize| {
        let length = size.to_string();
        let mut wire = server.wire();
        wire.send_head(line, &[headers, &[("X-API-Key", &server.key), ("Content-Length", &length)]].concat());
        wire.write(&vec![0; size]);
        wire
    };
    let point = server.arm(point, "wait");
    let mut wires = vec![send(0)];
    await_arrival(&point);
    for batch in sizes.chunks(256) {
        wires.extend(batch.iter().copied().map(send));
        // An audited request first waits for the database, which gives up after 30 s. Another such request returns once
        // those before it have had their turn. A queued call needs no pacing, and its fail point holds the database.
        if line.starts_with("POST /v1/") {
            server.api("DELETE /secrets/absent", Value::Null);
        }
    }

    // While the first request is held, only a refusal can be answered.
    eventually(|| wires.iter().any(has_answer), |&any| any);
    std::fs::remove_file(point).unwrap();

    let mut refused: Vec<_> = wires.iter_mut().map(Wire::reply).filter(|reply| reply.status >= 300).collect();
    assert_eq!(refused.len(), 1, "{:?}", refused.first());
    refused.remove(0)
}

/// Queues calls with bodies of these sizes while the database is held up, and returns the one refusal.
#[track_caller]
fn the_one_not_queued(sizes: &[usize]) -> Reply {
    let server = with_probe("pool.warm = 0");
    let script = format!("{READ_BODY}; {ANSWER}");
    let refusal = the_one_refused(&server, "queue-written", "POST /fn/probe", &[ASYNC, ("X-Script", &script)], sizes);
    server.cli(&["function", "rm", "probe", "--force"]).success();
    refusal
}

#[test]
fn up_to_4096_calls_wait_for_one_sandbox() {
    let server = started();
    let suspend = format!("POST /v1/sandboxes/{}/suspend", server.create(json!({})).0);

    let refusal = the_one_refused(&server, "capture-halted", &suspend, &[], &[0; 4097]);

    refusal.expect_error(429, "overloaded", "waiting for this");
}

#[test]
fn up_to_4096_calls_wait_to_be_written_to_the_queue() {
    the_one_not_queued(&[0; 4097]).expect_error(429, "overloaded", "faster than the database");
}

#[test]
fn up_to_256_mib_of_large_bodies_wait_to_be_written_to_the_queue() {
    // The first 256 KiB of each body do not count, so these make 256 MiB and one byte.
    const UNCOUNTED: usize = 256 << 10;
    let mut sizes = vec![UNCOUNTED + 16 * MIB; 16];
    sizes.push(UNCOUNTED + 1);

    the_one_not_queued(&sizes).expect_error(429, "overloaded", "too many large requests");
}

/// The settings of a probe whose one sandbox has room for more attempts than the queue may start.
const ROOMY: &str = "concurrency = 600\npool.max = 1\ntimeout = '1h'";

/// Queues a call that notes itself in the probe's `calls`, and then waits at the probe's `gate`.
fn enqueue_held(server: &Server, headers: &[(&str, &str)], body: &[u8]) {
    let script = format!("{READ_BODY}; calls.append('held'); gate.acquire(); {ANSWER}");
    server.send("POST /fn/probe", &[&[ASYNC, ("X-Script", &script)], headers].concat(), body).expect(202);
}

/// Asserts that a number rises to `limit`, and is still there a second later.
#[track_caller]
fn assert_stops_at(limit: usize, read: impl Fn() -> Value) {
    eventually(&read, |count| *count == limit);
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!(read(), limit);
}

#[test]
fn running_attempts_hold_up_to_64_mib_of_bodies() {
    let server = with_probe(ROOMY);
    let begun = || server.eval("calls.count('held')");

    for _ in 0..4 {
        enqueue_held(&server, &[], &vec![0; 16 * MIB + 1]);
    }
    assert_stops_at(3, begun);

    server.eval("gate.release(4)");
    eventually(begun, |count| *count == 4);
}

#[test]
fn a_function_runs_up_to_256_attempts_plus_16_in_sessions() {
    let server = with_probe(ROOMY);
    let running = || server.get("/v1/functions/probe").json()["invocations"]["running"].take();

    for _ in 0..257 {
        enqueue_held(&server, &[], b"");
    }
    assert_stops_at(256, running);

    for session in 0..17 {
        enqueue_held(&server, &[("Hearth-Session", &session.to_string())], b"");
    }
    assert_stops_at(256 + 16, running);

    server.cli(&["function", "rm", "probe", "--force"]).success();
    eventually(|| server.sandboxes(), Vec::is_empty);
}

#[test]
fn callers_leave_the_server_half_of_its_open_files() {
    allow_many_files();
    let mut server = unstarted();
    server.open_files = Some(1024);
    server.start().deploy("pool.warm = 0\npublic = true\npool.max = 1").success();
    let connect = || {
        let mut wire = server.wire();
        wire.send_head("GET /healthz", &[]);
        wire
    };
    // The workers divide the connections evenly among themselves.
    let max_connections = 512 / workers() * workers();
    let mut served: Vec<_> = (0..max_connections).map(|_| connect()).collect();
    for wire in &mut served {
        wire.reply().expect(200);
    }

    // One more caller must wait, while the server still has the files to start a sandbox.
    let mut waiting = connect();
    served[0].exchange("GET /fn/probe", &[], b"").expect(200);
    assert!(!has_answer(&waiting));

    served.pop();
    waiting.reply().expect(200);
}

#[test]
fn callers_that_never_begin_their_tls_keep_nobody_out() {
    allow_many_files();
    let server = crate::tls::with_tls();
    let is_served_meanwhile = || {
        let silent: Vec<_> = (0..300 * workers()).map(|_| server.wire()).collect();
        Output::of(&mut crate::tls::curl(&server, &["https://api.fn.test/healthz"])).success();
        !silent.iter().any(has_answer)
    };

    // On a busy machine, the silent callers may time out before curl has been served.
    eventually(is_served_meanwhile, |&is_served| is_served);
}
