//! The limits on time. A test checks that each one ends, and not too early. It cannot check that a limit ends on time,
//! because a busy machine can be late.
//!
//! The server shortens its long limits for these tests, unless `TEST_REAL_TIME` is set.

use std::io::Read;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use hearth_harness::{Internet, Shared, eventually};
use serde_json::json;
use socket2::{SockFilter, SockRef};

use super::http2;
use crate::outside::{bearer, curl, set_secret};
use crate::queue::{ASYNC, accepted};
use crate::*;

side_by_side!(
    a_tls_handshake_must_begin_within_10_seconds,
    a_head_must_arrive_within_10_seconds,
    the_body_of_a_queued_call_may_fall_10_seconds_behind,
    an_idle_connection_is_closed_after_75_seconds,
    an_http2_connection_is_closed_when_a_ping_goes_unanswered,
    a_caller_that_vanished_loses_its_sandbox_after_5_minutes,
    a_caller_that_stopped_reading_loses_its_sandbox_after_5_minutes,
    an_upstream_must_accept_within_15_seconds,
    an_upstream_must_finish_its_tls_handshake_within_15_seconds,
    a_call_waits_30_seconds_for_room_in_a_full_pool,
    a_new_sandbox_waits_a_minute_for_memory_on_a_full_host,
    an_attempt_is_ended_after_an_hour,
    a_build_is_ended_after_an_hour,
);

/// A server whose long limits are shortened.
struct Hurried {
    server: Server,
    /// How many times shorter they are.
    factor: u32,
}

impl Hurried {
    fn new(server: Server, factor: u32) -> Self {
        let factor = if std::env::var_os("TEST_REAL_TIME").is_some() { 1 } else { factor };
        server.arm("hurry", &factor.to_string());
        Self { server, factor }
    }

    /// Returns how long a long limit of `seconds` lasts on this server.
    fn shortened(&self, seconds: u64) -> Duration {
        Duration::from_secs(seconds) / self.factor
    }
}

/// Asserts that `wait` does not return much before `limit`.
#[track_caller]
fn assert_lasts(limit: Duration, wait: impl FnOnce()) {
    let began = Instant::now();
    wait();
    // actix's clock moves in steps of half a second, and stands still while its worker does.
    assert!(began.elapsed() >= limit.mul_f64(0.8), "{:?} of {limit:?}", began.elapsed());
}

/// Makes the kernel drop every packet for this socket, as if its machine had vanished.
fn drop_all_packets(socket: SockRef<'_>) {
    socket.attach_filter(&[SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0)]).unwrap();
}

fn await_close(mut wire: Wire) {
    wire.0.read_to_end(&mut Vec::new()).unwrap();
}

/// The server for the tests of silent callers.
static FRONT_DOOR: Shared<Hurried> = Shared::new(|| {
    let mut hurried = Hurried::new(unstarted(), 10);
    hurried.server.allow_warning("fell 10s behind").start().deploy("timeout = '1h'\npool.warm = 0").success();
    hurried
});

fn a_tls_handshake_must_begin_within_10_seconds() {
    let server = crate::tls::with_tls();
    assert_lasts(Duration::from_secs(10), || await_close(server.wire()));
}

fn a_head_must_arrive_within_10_seconds() {
    let hurried = FRONT_DOOR.get();
    let mut wire = hurried.server.wire();
    wire.exchange("GET /healthz", &[], b"").expect(200);

    assert_lasts(Duration::from_secs(10), || assert_eq!(wire.write(b"GET /healthz HTT").reply().status, 408));
}

fn the_body_of_a_queued_call_may_fall_10_seconds_behind() {
    let hurried = FRONT_DOOR.get();
    assert_lasts(Duration::from_secs(10), || {
        let mut stalled = hurried.server.script("POST", &[ASYNC, ("Content-Length", "1")], "");
        stalled.reply().expect_error(504, "timeout", "fell 10s behind");
    });
}

fn an_idle_connection_is_closed_after_75_seconds() {
    let hurried = FRONT_DOOR.get();
    assert_lasts(hurried.shortened(75), || {
        let mut wire = hurried.server.wire();
        wire.exchange("GET /healthz", &[], b"").expect(200);
        await_close(wire);
    });
}

fn an_http2_connection_is_closed_when_a_ping_goes_unanswered() {
    let hurried = FRONT_DOOR.get();
    // The client answers the first ping and not the second, so the connection lasts for three intervals.
    assert_lasts(hurried.shortened(3 * 75), || assert_eq!(http2(&hurried.server, "/healthz", "pings", 1), "2"));
}

fn a_caller_that_vanished_loses_its_sandbox_after_5_minutes() {
    let hurried = FRONT_DOOR.get();
    assert_lasts(hurried.shortened(300), || {
        let mut wire = hurried.server.script("GET", &[], &format!("{STREAM}; time.sleep(600)"));
        let head = wire.head().expect(200);
        drop_all_packets(wire.0.get_ref().into());
        await_destroyed(&hurried.server, head.header("hearth-sandbox"));
    });
}

fn a_caller_that_stopped_reading_loses_its_sandbox_after_5_minutes() {
    let hurried = FRONT_DOOR.get();
    assert_lasts(hurried.shortened(300), || {
        let mut wire =
            hurried.server.script("GET", &[], &format!(r"{STREAM}; write(b'ffffffff\r\n' + bytes(64 << 20))"));
        let head = wire.head().expect(200);
        await_destroyed(&hurried.server, head.header("hearth-sandbox"));
    });
}

fn await_destroyed(server: &Server, sandbox: &str) {
    let list_slowly = || {
        std::thread::sleep(Duration::from_millis(200));
        server.sandboxes()
    };
    eventually(list_slowly, |ids| !ids.iter().any(|id| id == sandbox));
}

/// A sandbox with credentials for two hosts. `silent` accepts connections and says nothing, and `vanished` gets no
/// packet at all.
struct DeadUpstreams {
    server: Server,
    sandbox: Sandbox,
    _listeners: [TcpListener; 2],
}

static DEAD_UPSTREAMS: Shared<DeadUpstreams> = Shared::new(|| {
    let mut server = unstarted();
    let mut internet = Internet::new(&server, &[]);
    let [silent, vanished] = ["silent", "vanished"].map(|name| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        internet.routes += &format!("'{name}.mock.test:443' = '{}'\n", listener.local_addr().unwrap());
        listener
    });
    drop_all_packets((&vanished).into());

    set_secret(internet.connect(&mut server), "key", "a secret of some length");
    let sandbox = server.create(json!({"credentials": [bearer("silent"), bearer("vanished")]}));
    DeadUpstreams { server, sandbox, _listeners: [silent, vanished] }
});

fn assert_call_fails_after_15_seconds(name: &str, cause: &str) {
    let DeadUpstreams { server, sandbox, .. } = &*DEAD_UPSTREAMS.get();
    assert_lasts(Duration::from_secs(15), || {
        let answer = curl(server, sandbox, &format!("-w '%{{http_code}}' https://{name}.mock.test"));
        assert!(answer.ends_with("502") && answer.contains(cause), "{answer}");
    });
}

fn an_upstream_must_accept_within_15_seconds() {
    assert_call_fails_after_15_seconds("vanished", "within 15 s");
}

fn an_upstream_must_finish_its_tls_handshake_within_15_seconds() {
    assert_call_fails_after_15_seconds("silent", "TLS with");
}

fn a_call_waits_30_seconds_for_room_in_a_full_pool() {
    let server = with_probe("timeout = '20s'\nconcurrency = 1\npool.max = 1");
    let keep_streaming = format!(r"{STREAM}; [(write(b'1\r\nx\r\n'), time.sleep(1)) for _ in range(600)]");
    let mut busy = server.script("GET", &[], &keep_streaming);
    busy.head().expect(200);

    assert_lasts(Duration::from_secs(30), || {
        server.try_eval("1").expect_error(429, "overloaded", "no sandbox came free in 30s");
    });
}

fn a_new_sandbox_waits_a_minute_for_memory_on_a_full_host() {
    let mut server = unstarted();
    server.set_variable("HEARTH_LIMITS__MEMORY", "200MiB").start();
    let hurried = Hurried::new(server, 10);
    let server = &hurried.server;
    let hog = "import time; held = b'x' * (200 << 20); print(flush=True); time.sleep(600)";
    let sandbox = server.create_temporary(json!({}));
    let mut running = stream(server, &sandbox, json!({"command": ["python3", "-c", hog]}));
    running.line();

    // The host measures the memory a moment later, so the first tries may still succeed.
    let try_to_create = || (Instant::now(), server.api("POST /sandboxes", json!({})));
    let (began, refusal) = eventually(try_to_create, |(_, reply)| reply.status != 201);

    refusal.expect_error(429, "overloaded", "`limits.memory`");
    assert!(began.elapsed() >= hurried.shortened(60));
}

/// The server for the tests of work that never ends.
static ENDLESS_WORK: Shared<Hurried> = Shared::new(|| {
    let mut server = with_probe("timeout = '10s'\nretry.attempts = 1\npool.warm = 0");
    server.allow_warning("has failed for good").allow_warning("an hour");
    Hurried::new(server, 300)
});

fn an_attempt_is_ended_after_an_hour() {
    let hurried = ENDLESS_WORK.get();
    let stream_for_ever = format!(r"{STREAM}; [(write(b'1\r\nx\r\n'), time.sleep(0.2)) for _ in counter]");

    assert_lasts(hurried.shortened(3600), || {
        let id = accepted(hurried.server.script("GET", &[ASYNC], &stream_for_ever).reply());
        let error = hurried.server.await_invocation(&id, "failed")["error"].to_string();
        assert_contains(&error, "had not ended its response after");
    });
}

fn a_build_is_ended_after_an_hour() {
    let hurried = ENDLESS_WORK.get();
    assert_lasts(hurried.shortened(3600), || {
        hurried.server.build("t", "from = 'base'\nsteps = ['sleep 1d']").failure(1, "within an hour");
    });
}
