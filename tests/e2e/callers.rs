//! Callers that are slow, send too much, or leave.

use std::io::{Read, Write};
use std::thread::sleep;
use std::time::Duration;

use hearth_harness::{Shared, eventually};

use crate::*;

const MIB: usize = 1 << 20;
const CHUNKED: (&str, &str) = ("Transfer-Encoding", "chunked");
/// The pause between the bytes of a caller that is too slow.
const TRICKLE: Duration = Duration::from_millis(200);
/// A statement for a script, which begins an event stream.
const EVENTS: &str =
    r"write(b'HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n')";

/// A server that takes bodies of up to 1 MiB. Its probe has a short timeout.
static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = unstarted();
    server.allow_warning("fell 10s behind").allow_warning("is being replaced");
    server.set_variable("HEARTH_LIMITS__BODY", "1MiB").start();
    server.probe_setting = super::CONNECTION;
    server.deploy("timeout = '2s'\nconcurrency = 8").success();
    server
});

/// Sends `piece` again and again until the server closes the connection. Returns the server's reply.
fn send_without_end(mut wire: Wire, piece: &[u8], pause: Duration) -> Reply {
    let mut socket = wire.0.get_ref().try_clone().unwrap();
    let send_piece = move || {
        sleep(pause);
        socket.write_all(piece)
    };
    std::thread::scope(|scope| {
        scope.spawn(|| eventually(send_piece, Result::is_err));
        wire.reply()
    })
}

/// Sends chunks of a body as fast as the server takes them. Returns the server's reply.
fn flood(wire: Wire) -> Reply {
    let chunk = [&b"10000\r\n"[..], &[0; 0x10000], b"\r\n"].concat();
    send_without_end(wire, &chunk, Duration::ZERO)
}

fn await_idle(server: &Server, function: &str) {
    eventually(|| server.pool(function), |pool| pool["busy"] == 0 && pool["queued"] == 0);
}

/// Calls a function, and returns the id of the sandbox that answered.
fn serving_sandbox(function: &NamedProbe<'_>) -> String {
    function.call().expect(200).header("hearth-sandbox").into()
}

side_by_side!(
    a_head_that_trickles_in_is_answered_with_408,
    an_oversized_head_is_answered_with_431,
    a_body_that_stalls_is_given_up_on,
    a_body_that_trickles_in_is_given_up_on,
    an_endless_body_is_cut_at_the_size_limit,
    an_endless_body_without_a_key_is_refused,
    a_slow_upload_does_not_count_against_the_functions_timeout,
    a_caller_may_stay_silent_while_the_function_streams,
);

fn a_head_that_trickles_in_is_answered_with_408() {
    let server = SERVER.get();
    let mut wire = server.wire();
    wire.write(b"GET /fn/probe HTTP/1.1\r\nX-Slow: ");
    assert_eq!(send_without_end(wire, b"x", TRICKLE).status, 408);
}

fn an_oversized_head_is_answered_with_431() {
    let server = SERVER.get();
    let mut wire = server.wire();
    wire.write(b"GET /fn/probe HTTP/1.1\r\nX-Long: ").write(&[b'x'; 128 << 10]);
    assert_eq!(wire.reply().status, 431);
}

fn a_body_that_stalls_is_given_up_on() {
    let server = SERVER.get();
    let mut wire = server.script("POST", &[("Content-Length", "9")], "read(9)");
    wire.reply().expect_error(504, "timeout", "body stalled");
    drop(wire);
    await_idle(&server, "probe");
}

fn a_body_that_trickles_in_is_given_up_on() {
    let server = SERVER.get();
    let wire = server.script("POST", &[("Content-Length", "900000")], "read(900000)");
    send_without_end(wire, b"x", TRICKLE).expect_error(504, "timeout", "1 kB a second");
    await_idle(&server, "probe");
}

fn an_endless_body_is_cut_at_the_size_limit() {
    let server = SERVER.get();
    flood(server.script("POST", &[CHUNKED], "read()")).expect_error(413, "too_large", "1MiB");
    await_idle(&server, "probe");
}

fn an_endless_body_without_a_key_is_refused() {
    let server = SERVER.get();
    let mut wire = server.wire();
    wire.send_head("POST /fn/probe", &[CHUNKED]);
    flood(wire).expect_error(401, "unauthorized", "needs a key");
}

fn a_slow_upload_does_not_count_against_the_functions_timeout() {
    let server = SERVER.get();
    let function = NamedProbe::deployed(&server, "slow-upload", "timeout = '2s'\npool.warm = 0");
    let mut wire = function.script("POST", &[("Content-Length", "2")], "self.answer(read(2).decode())");

    sleep(Duration::from_secs(5));

    assert_eq!(wire.write(b"ok").reply().expect(200).json(), "ok");
}

fn a_caller_may_stay_silent_while_the_function_streams() {
    let server = SERVER.get();
    let function = NamedProbe::deployed(&server, "one-sided", "timeout = '2s'\npool.warm = 0");
    // This streams for 12 seconds, which is longer than a body may otherwise stall.
    let talk = format!(r"{STREAM}; [(time.sleep(0.25), write(b'1\r\n.\r\n')) for _ in range(48)]; write(b'0\r\n\r\n')");

    assert_eq!(function.script("POST", &[CHUNKED], &talk).reply().expect(200).body.len(), 48);
}

/// What happened as bodies of 100 MiB passed through a function that has only one sandbox.
struct LargeTransfers {
    /// How many bytes of an upload the function received, although it began to read late.
    uploaded: Value,
    /// How many bytes were buffered for a caller that asked for a download, and then neither read nor left.
    buffered_for_stuck_caller: usize,
    /// How many bytes the next caller downloaded.
    downloaded: usize,
    /// By how many bytes the server's peak memory grew over all of this.
    memory_growth: u64,
}

static LARGE_TRANSFERS: Shared<LargeTransfers> = Shared::new(|| {
    let server = with_probe("timeout = '5s'\npool.max = 1");
    server.get("/fn/probe").expect(200);
    let process = server.process();
    // Writing 5 resets the process's peak memory.
    std::fs::write(format!("/proc/{}/clear_refs", process.pid), "5").unwrap();
    let memory_before = process.memory_bytes("VmHWM");

    let late_reader = "time.sleep(1); self.answer(sum(len(read(1 << 20)) for _ in range(100)))";
    let mut upload = server.script("POST", &[("Content-Length", "104857600")], late_reader);
    let mebibyte = vec![1; MIB];
    for _ in 0..100 {
        upload.write(&mebibyte);
    }
    let uploaded = upload.reply().expect(200).json();

    let download =
        r"write(b'HTTP/1.1 200 OK\r\nContent-Length: 104857600\r\n\r\n'); [write(bytes(1 << 20)) for _ in range(100)]";
    let mut stuck = server.script("GET", &[], download);
    stuck.head().expect(200);
    let downloaded = server.script("GET", &[], download).reply().expect(200).body.len();
    let buffered_for_stuck_caller = stuck.0.read_to_end(&mut Vec::new()).unwrap_or(0);

    let memory_growth = process.memory_bytes("VmHWM") - memory_before;
    LargeTransfers { uploaded, buffered_for_stuck_caller, downloaded, memory_growth }
});

#[test]
fn a_large_upload_arrives_whole() {
    assert_eq!(LARGE_TRANSFERS.get().uploaded, 100 * MIB);
}

#[test]
fn a_large_download_that_is_never_read_gives_its_sandbox_to_the_next_caller() {
    assert_eq!(LARGE_TRANSFERS.get().downloaded, 100 * MIB);
}

#[test]
fn a_large_download_that_is_never_read_is_cut_off() {
    assert!(LARGE_TRANSFERS.get().buffered_for_stuck_caller < 20 * MIB);
}

#[test]
fn a_large_body_costs_the_server_little_memory() {
    let growth = LARGE_TRANSFERS.get().memory_growth;
    assert!(growth < 20 << 20, "the server grew by {growth} bytes");
}

#[test]
fn a_sandbox_is_replaced_when_its_caller_leaves_during_the_response() {
    let server = SERVER.get();
    let function = NamedProbe::deployed(&server, "left-late", "timeout = '1h'\npool.max = 1");
    let first_sandbox = serving_sandbox(&function);

    drop(function.occupy());

    assert_ne!(serving_sandbox(&function), first_sandbox);
}

#[test]
fn a_sandbox_is_replaced_when_its_caller_leaves_before_the_response() {
    let server = SERVER.get();
    let function = NamedProbe::deployed(&server, "left-early", "timeout = '1h'\npool.max = 1");
    let first_sandbox = serving_sandbox(&function);
    let caller = function.script("GET", &[], "print('begun'); time.sleep(600)");
    eventually(|| server.cli(&["logs", "left-early"]).success(), |log| log.contains("begun"));

    drop(caller);

    assert_ne!(serving_sandbox(&function), first_sandbox);
}

#[test]
fn callers_that_hang_up_while_they_wait_leave_nothing_busy() {
    let server = SERVER.get();
    let function = NamedProbe::deployed(&server, "hung-up", &format!("{UNUSED}pool = {{ warm = 0, max = 2 }}"));

    // Each round hangs up a little later, so at another stage of a sandbox's start.
    for round in 0..10 {
        let callers: Vec<_> = (0..20).map(|_| function.script("GET", &[], "time.sleep(600)")).collect();
        sleep(Duration::from_millis(round * 40));
        drop(callers);
    }

    await_idle(&server, "hung-up");
    let _both_slots = [function.occupy(), function.occupy()];
}

#[test]
fn a_sandbox_is_reused_if_its_program_ends_an_event_stream_when_the_caller_leaves() {
    let server = SERVER.get();
    let function = NamedProbe::deployed(&server, "events", "pool.max = 1");
    let is_reused = || {
        // The connection closes at the end of this statement, and the program's `read` then returns.
        let head = function.script("GET", &[], &format!("{EVENTS}; read(1)")).head().expect(200);
        serving_sandbox(&function) == head.header("hearth-sandbox")
    };

    // On a busy machine the program may close too late, and that sandbox is then rightly replaced.
    eventually(is_reused, |&is_reused| is_reused);
}

#[test]
fn an_endless_stream_cannot_keep_a_new_version_out_of_a_full_pool() {
    let server = SERVER.get();
    let function = NamedProbe::deployed(&server, "endless", "timeout = '1h'\npool.max = 1");
    let mut listener = function.script("GET", &[], &format!("{EVENTS}; time.sleep(600)"));
    listener.head().expect(200);

    function.deploy("pool.max = 1").success();

    assert_eq!(function.call().expect(200).header("hearth-version"), "2");
    assert!(listener.chunk().is_err());
}
