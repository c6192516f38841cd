//! Callers that are slow, send too much, or leave.

use std::io::{Read, Write};
use std::time::Duration;

use hearth_harness::{at_once, eventually};

use crate::*;

const CHUNKED: (&str, &str) = ("Transfer-Encoding", "chunked");

/// Sends `piece` until the server closes the connection, and returns what it answered.
fn send_without_end(mut wire: Wire, piece: &[u8], pause: Duration) -> Reply {
    let mut socket = wire.0.get_ref().try_clone().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut send = || {
                std::thread::sleep(pause);
                socket.write_all(piece).is_ok()
            };
            eventually(&mut send, |&is_taken| !is_taken);
        });
        wire.reply()
    })
}

#[test]
fn slow_and_endless_requests_are_given_up_on() {
    let mut server = unstarted();
    server.set_variable("HEARTH_LIMITS__BODY", "1MiB").allow_warning("fell 10s behind").start();
    server.deploy("timeout = '2s'\nconcurrency = 8").success();
    let trickle = Duration::from_millis(200);
    let flood = Duration::ZERO;
    let chunk = [&b"10000\r\n"[..], &[0; 0x10000], b"\r\n"].concat();
    let cases: [&(dyn Fn() + Sync); 6] = [
        &|| {
            let mut wire = server.wire();
            wire.write(b"GET /fn/probe HTTP/1.1\r\nX-Slow: ");
            assert_eq!(send_without_end(wire, b"x", trickle).status, 408);
        },
        &|| {
            let mut wire = server.wire();
            wire.write(b"GET /fn/probe HTTP/1.1\r\nX-Long: ");
            assert_eq!(wire.write(&[b'x'; 128 << 10]).reply().status, 431);
        },
        &|| {
            server.script("POST", &[("Content-Length", "9")], "read(9)").reply().expect_error(
                504,
                "timeout",
                "body stalled",
            )
        },
        &|| {
            let wire = server.script("POST", &[("Content-Length", "900000")], "read(900000)");
            send_without_end(wire, b"x", trickle).expect_error(504, "timeout", "1 kB a second");
        },
        &|| {
            send_without_end(server.script("POST", &[CHUNKED], "read()"), &chunk, flood).expect_error(
                413,
                "too_large",
                "1MiB",
            )
        },
        &|| {
            let mut wire = server.wire();
            wire.send_head("POST /fn/probe", &[CHUNKED]);
            send_without_end(wire, &chunk, flood).expect_error(401, "unauthorized", "needs a key");
        },
    ];
    at_once(cases.len(), |number| cases[number]());
    eventually(|| server.pool("probe"), |pool| pool["busy"] == 0);
}

#[test]
fn a_slow_upload_is_not_the_functions_fault_and_a_conversation_may_be_one_sided() {
    let server = with_probe("timeout = '2s'\nconcurrency = 2");
    at_once(2, |number| {
        if number == 0 {
            let mut wire = server.script("POST", &[("Content-Length", "2")], "self.answer(read(2).decode())");
            std::thread::sleep(Duration::from_secs(5));
            assert_eq!(wire.write(b"ok").reply().expect(200).json(), "ok");
        } else {
            let talk = format!(
                r"{STREAM}; [(time.sleep(0.25), write(b'1\r\n.\r\n')) for _ in range(48)]; write(b'0\r\n\r\n')"
            );
            assert_eq!(server.script("POST", &[CHUNKED], &talk).reply().expect(200).body.len(), 48);
        }
    });
}

#[test]
fn large_bodies_and_a_caller_that_does_not_read_cost_little_memory() {
    let server = with_probe("timeout = '5s'\npool.max = 1");
    server.get("/fn/probe").expect(200);
    let process = server.process();
    let mebibyte = vec![1; 1 << 20];
    std::fs::write(format!("/proc/{}/clear_refs", process.pid), "5").unwrap();
    let before = process.memory_bytes("VmHWM");

    let slow_reader = "time.sleep(1); self.answer(sum(len(read(1 << 20)) for _ in range(100)))";
    let mut wire = server.script("POST", &[("Content-Length", "104857600")], slow_reader);
    for _ in 0..100 {
        wire.write(&mebibyte);
    }
    assert_eq!(wire.reply().expect(200).json(), 100 << 20);

    let download =
        r"write(b'HTTP/1.1 200 OK\r\nContent-Length: 104857600\r\n\r\n'); [write(bytes(1 << 20)) for _ in range(100)]";
    let mut stuck = server.script("GET", &[], download);
    stuck.head().expect(200);
    // The only sandbox comes free, although that caller neither reads nor leaves.
    assert_eq!(server.script("GET", &[], download).reply().expect(200).body.len(), 100 << 20);
    assert!(stuck.0.read_to_end(&mut Vec::new()).unwrap_or(0) < 20 << 20);
    let growth = process.memory_bytes("VmHWM") - before;
    assert!(growth < 20 << 20, "the server grew by {growth} bytes");
}

#[test]
fn a_caller_that_leaves_frees_its_slot_and_its_sandbox_is_not_reused() {
    let server = with_probe("timeout = '1h'\npool.max = 1");
    let mut seen = std::collections::HashSet::new();
    let mut assert_fresh =
        || assert!(seen.insert(server.get("/fn/probe").expect(200).header("hearth-sandbox").to_owned()));
    assert_fresh();
    drop(server.occupy());
    assert_fresh();
    let before_the_head = server.script("GET", &[], "print('begun'); time.sleep(600)");
    eventually(|| server.cli(&["logs", "probe"]).success(), |log| log.contains("begun"));
    drop(before_the_head);
    assert_fresh();
}

#[test]
fn callers_that_hang_up_while_they_wait_leave_nothing_busy() {
    let server = with_probe(&format!("{UNUSED}pool = {{ warm = 0, max = 2 }}"));
    for round in 0..10 {
        let callers: Vec<_> = (0..20).map(|_| server.script("GET", &[], "time.sleep(600)")).collect();
        std::thread::sleep(Duration::from_millis(round * 40));
        drop(callers);
    }
    eventually(|| server.pool("probe"), |pool| pool["busy"] == 0 && pool["queued"] == 0);
    drop([server.occupy(), server.occupy()]);
}

const EVENTS: &str =
    r"write(b'HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n')";

#[test]
fn an_event_stream_that_the_program_ends_with_its_caller_costs_no_sandbox() {
    let server = with_probe("pool.max = 1");
    // On a busy machine the program may close too late, and one such sandbox is rightly lost.
    let is_reused = || {
        let sandbox = server
            .script("GET", &[], &format!("{EVENTS}; read(1)"))
            .head()
            .expect(200)
            .header("hearth-sandbox")
            .to_owned();
        server.get("/fn/probe").expect(200).header("hearth-sandbox") == sandbox
    };
    eventually(is_reused, |&is_reused| is_reused);
}

#[test]
fn an_endless_stream_cannot_keep_a_new_version_out_of_a_full_pool() {
    let mut server = with_probe("timeout = '1h'\npool.max = 1");
    let mut listener = server.script("GET", &[], &format!("{EVENTS}; time.sleep(600)"));
    listener.head().expect(200);
    server.allow_warning("is being replaced").deploy("pool.max = 1").success();
    assert_eq!(server.get("/fn/probe").expect(200).header("hearth-version"), "2");
    assert!(listener.chunk().is_err());
}
