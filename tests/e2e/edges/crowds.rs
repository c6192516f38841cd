//! The limits on what may be under way at once.

use hearth_harness::eventually;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use super::http2;
use crate::queue::ASYNC;
use crate::*;

const ANSWER: &str = r"write(b'HTTP/1.1 204 No Content\r\n\r\n')";
const READ: &str = "read(int(self.headers.get('Content-Length', 0)))";

fn allow_many_files() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
}

/// Or has been closed.
fn has_answer(wire: &Wire) -> bool {
    let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
    rustix::net::recv(wire.0.get_ref(), &mut [0], flags).is_ok()
}

fn workers() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

/// Holds a first request at a fail point, and sends more behind it, with bodies of these sizes. All but one must pass.
#[track_caller]
fn the_one_refused(server: &Server, point: &str, line: &str, headers: &[(&str, &str)], sizes: &[usize]) -> Reply {
    allow_many_files();
    let send = |size: &usize| {
        let mut wire = server.wire();
        let length = size.to_string();
        wire.send_head(line, &[headers, &[("X-API-Key", &server.key), ("Content-Length", &length)]].concat());
        wire.write(&vec![0; *size]);
        wire
    };
    let point = server.arm(point, "wait");
    let mut wires = vec![send(&0)];
    await_arrival(&point);
    wires.extend(sizes.iter().map(send));
    eventually(|| wires.iter().any(has_answer), |&any| any);
    std::fs::remove_file(point).unwrap();
    let mut refused = Vec::from_iter(wires.iter_mut().map(Wire::reply).filter(|reply| reply.status >= 300));
    assert_eq!(refused.len(), 1, "{:?}", refused.first());
    refused.remove(0)
}

#[test]
fn calls_wait_for_a_sandbox_or_for_a_commit_up_to_their_limits() {
    let server = with_probe("pool.warm = 0");
    let line = format!("POST /v1/sandboxes/{}/suspend", server.create(json!({})).0);
    the_one_refused(&server, "capture-halted", &line, &[], &[0; 4097]).expect_error(
        429,
        "overloaded",
        "waiting for this",
    );

    let script = format!("{READ}; {ANSWER}");
    let queued = |sizes: &[usize]| {
        the_one_refused(&server, "queue-written", "POST /fn/probe", &[ASYNC, ("X-Script", &script)], sizes)
    };
    // Beyond 256 KiB each, these make 256 MiB and one byte.
    let large = [&[(16 << 20) + (256 << 10); 16][..], &[(256 << 10) + 1]].concat();
    queued(&large).expect_error(429, "overloaded", "too many large requests");
    queued(&[0; 4097]).expect_error(429, "overloaded", "faster than the database");
    server.cli(&["function", "rm", "probe", "--force"]).success();
}

#[test]
fn attempts_wait_beyond_their_bytes_their_number_and_their_sessions() {
    let server = with_probe("concurrency = 600\npool.max = 1\ntimeout = '1h'");
    let script = format!("{READ}; calls.append('held'); gate.acquire(); {ANSWER}");
    let enqueue = |headers: &[(&str, &str)], body: &[u8]| {
        server.send("POST /fn/probe", &[&[ASYNC, ("X-Script", &script)], headers].concat(), body).expect(202);
    };
    let stays_at = |read: &dyn Fn() -> Value, count: usize| {
        eventually(read, |seen| *seen == count);
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert_eq!(read(), count);
    };
    (0..4).for_each(|_| enqueue(&[], &vec![0; (16 << 20) + 1]));
    let held = || server.eval("calls.count('held')");
    stays_at(&held, 3);
    server.eval("gate.release(4)");
    eventually(held, |seen| *seen == 4);

    let running = || server.get("/v1/functions/probe").json()["invocations"]["running"].take();
    (0..257).for_each(|_| enqueue(&[], b""));
    stays_at(&running, 256);

    (0..17).for_each(|number| enqueue(&[("Hearth-Session", &number.to_string())], b""));
    stays_at(&running, 256 + 16);
    server.cli(&["function", "rm", "probe", "--force"]).success();
    eventually(|| server.sandboxes(), Vec::is_empty);
}

#[test]
fn callers_leave_the_server_half_of_its_open_files_and_have_256_streams_each() {
    allow_many_files();
    let mut server = unstarted();
    server.open_files = Some(1024);
    server.start().deploy("pool.warm = 0\npublic = true\npool.max = 1").success();
    let ask = || {
        let mut wire = server.wire();
        wire.send_head("GET /healthz", &[]);
        wire
    };
    let mut wires = Vec::from_iter((0..512 / workers() * workers()).map(|_| ask()));
    wires.iter_mut().for_each(|wire| _ = wire.reply().expect(200));
    let mut waiting = ask();
    // That starts a sandbox.
    wires[0].exchange("GET /fn/probe", &[], b"").expect(200);
    assert!(!has_answer(&waiting));
    wires.pop();
    waiting.reply().expect(200);
    drop(wires);

    assert_eq!(http2(&server, "/fn/probe", "streams", 257), "257");
}

#[test]
fn callers_that_never_begin_their_tls_keep_nobody_out() {
    allow_many_files();
    let server = crate::tls::with_tls();
    // On a busy machine, their ten seconds may be over first.
    let is_served_meanwhile = || {
        let silent = Vec::from_iter((0..300 * workers()).map(|_| server.wire()));
        Output::of(&mut crate::tls::curl(&server, &["https://api.fn.test/healthz"])).success();
        !silent.iter().any(has_answer)
    };
    eventually(is_served_meanwhile, |&is_served| is_served);
}
