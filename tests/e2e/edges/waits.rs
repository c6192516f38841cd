//! The limits on silence and on age. Each is checked only from below, as a busy machine can be late.

use std::io::Read;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use hearth_harness::{Internet, at_once, eventually};
use serde_json::json;
use socket2::{SockFilter, SockRef};

use super::http2;
use crate::outside::{bearer, curl, set_secret};
use crate::queue::ASYNC;
use crate::*;

/// Makes the server's long bounds this many times shorter, unless `TEST_REAL_TIME` is set. Returns the factor.
fn hurry(server: &Server, times: u32) -> f64 {
    let times = if std::env::var_os("TEST_REAL_TIME").is_some() { 1 } else { times };
    server.arm("hurry", &times.to_string());
    times.into()
}

#[track_caller]
fn takes(seconds: f64, wait: impl FnOnce()) {
    let began = Instant::now();
    wait();
    // actix's clock moves in steps of half a second, and stands still while its worker does.
    assert!(began.elapsed().as_secs_f64() >= seconds * 0.8, "{:?} of {seconds} s", began.elapsed());
}

/// The kernel then drops all that comes for it, as if its machine had gone.
fn deafen(socket: SockRef<'_>) {
    socket.attach_filter(&[SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0)]).unwrap();
}

fn await_close(mut wire: Wire) {
    wire.0.read_to_end(&mut Vec::new()).unwrap();
}

fn side_by_side(cases: &[&(dyn Fn() + Sync)]) {
    at_once(cases.len(), |number| cases[number]());
}

#[test]
fn every_silence_has_its_end() {
    side_by_side(&[&silent_callers, &silent_upstreams, &full_pool, &full_host, &endless_work]);
}

fn silent_callers() {
    let mut server = unstarted();
    let times = hurry(&server, 10);
    server.allow_warning("fell 10s behind").start().deploy("timeout = '1h'\npool.warm = 0").success();
    let secure = crate::tls::with_tls();
    let loses_its_sandbox = |script: &str, vanishes: bool| {
        let mut wire = server.script("GET", &[], &format!("{STREAM}; {script}"));
        let sandbox = wire.head().expect(200).header("hearth-sandbox").to_owned();
        vanishes.then(|| deafen(wire.0.get_ref().into()));
        while_listed(&server, &sandbox);
    };
    side_by_side(&[
        &|| takes(10.0, || await_close(secure.wire())),
        &|| {
            let mut wire = server.wire();
            wire.exchange("GET /healthz", &[], b"").expect(200);
            takes(10.0, || assert_eq!(wire.write(b"GET /healthz HTT").reply().status, 408));
        },
        &|| {
            let stalled = || server.script("POST", &[ASYNC, ("Content-Length", "1")], "").reply();
            takes(10.0, || stalled().expect_error(504, "timeout", "fell 10s behind"));
        },
        &|| {
            takes(75.0 / times, || {
                let mut wire = server.wire();
                wire.exchange("GET /healthz", &[], b"").expect(200);
                await_close(wire);
            })
        },
        // The first ping is answered, and the second is not.
        &|| takes(3.0 * 75.0 / times, || assert_eq!(http2(&server, "/healthz", "pings", 1), "2")),
        &|| takes(300.0 / times, || loses_its_sandbox("time.sleep(600)", true)),
        &|| takes(300.0 / times, || loses_its_sandbox(r"write(b'ffffffff\r\n' + bytes(64 << 20))", false)),
    ]);
}

fn while_listed(server: &Server, sandbox: &str) {
    eventually(
        || {
            std::thread::sleep(Duration::from_millis(200));
            server.sandboxes()
        },
        |all| !all.iter().any(|other| other == sandbox),
    );
}

fn silent_upstreams() {
    let mut server = unstarted();
    let mut internet = Internet::new(&server, &[]);
    let hosts = ["silent", "deaf"].map(|name| (name, TcpListener::bind("127.0.0.1:0").unwrap()));
    for (name, listener) in &hosts {
        internet.routes += &format!("'{name}.mock.test:443' = '{}'\n", listener.local_addr().unwrap());
    }
    deafen((&hosts[1].1).into());
    set_secret(internet.connect(&mut server), "key", "a secret of some length");
    let sandbox = server.create(json!({"credentials": [bearer("silent"), bearer("deaf")]}));
    let fails = |name: &str, cause: &str| {
        let answer = curl(&server, &sandbox, &format!("-w '%{{http_code}}' https://{name}.mock.test"));
        assert!(answer.ends_with("502") && answer.contains(cause), "{answer}");
    };
    side_by_side(&[&|| takes(15.0, || fails("silent", "TLS with")), &|| takes(15.0, || fails("deaf", "within 15 s"))]);
}

fn full_pool() {
    let server = with_probe("timeout = '20s'\nconcurrency = 1\npool.max = 1");
    let mut busy =
        server.script("GET", &[], &format!(r"{STREAM}; [(write(b'1\r\nx\r\n'), time.sleep(1)) for _ in range(600)]"));
    busy.head().expect(200);
    takes(30.0, || server.try_eval("1").expect_error(429, "overloaded", "no sandbox came free in 30s"));
}

fn full_host() {
    let mut server = unstarted();
    let times = hurry(server.set_variable("HEARTH_LIMITS__MEMORY", "200MiB").start(), 10);
    let hog = "import time; held = b'x' * (200 << 20); print(flush=True); time.sleep(600)";
    let sandbox = server.create(json!({}));
    let mut running = stream(&server, &sandbox, json!({"command": ["python3", "-c", hog]}));
    running.line();
    // The host measures it a moment later.
    let attempt = || (Instant::now(), server.api("POST /sandboxes", json!({})));
    let (began, refusal) = eventually(attempt, |(_, reply)| reply.status != 201);
    refusal.expect_error(429, "overloaded", "`limits.memory`");
    assert!(began.elapsed().as_secs_f64() >= 60.0 / times);
    server.delete(&sandbox);
}

fn endless_work() {
    let mut server = with_probe("timeout = '10s'\nretry.attempts = 1\npool.warm = 0");
    let seconds = 3600.0 / hurry(server.allow_warning("has failed for good").allow_warning("an hour"), 300);
    let script = format!(r"{STREAM}; [(write(b'1\r\nx\r\n'), time.sleep(0.2)) for _ in counter]");
    side_by_side(&[
        &|| {
            takes(seconds, || {
                let id = crate::queue::accepted(server.script("GET", &[ASYNC], &script).reply());
                let error = server.await_invocation(&id, "failed")["error"].to_string();
                assert!(error.contains("had not ended its response after"), "{error}");
            })
        },
        &|| takes(seconds, || server.build("t", "from = 'base'\nsteps = ['sleep 1d']").failure(1, "within an hour")),
    ]);
}

#[test]
fn a_success_is_kept_for_seven_days_and_a_backlog_holds_four_gibibytes() {
    let mut server = with_probe("");
    let ages = [("young", 7 * 24 * 60 - 10), ("old", 7 * 24 * 60)];
    let ids = ages.map(|(key, _)| server.enqueue("1", &[("Idempotency-Key", key)]));
    ids.iter().for_each(|id| _ = server.answer(id));
    server.stop();
    // An id begins with the time of arrival.
    let [young, old] = ids.each_ref().map(|id| id.replacen("inv-01", "inv-00", 1));
    for ((id, aged), (_, minutes)) in ids.iter().zip([&young, &old]).zip(ages) {
        server.sql(&format!(
            "UPDATE invocations SET id = '{aged}', ended_at = ended_at - {minutes} * 60000 WHERE id = '{id}'"
        ));
    }
    server.sql("UPDATE functions SET backlog_bytes = (4 << 30) - 2048");
    server.start();
    eventually(|| server.get(&format!("/v1/invocations/{old}")).status, |&status| status == 404);
    assert_eq!(server.enqueue("1", &[("Idempotency-Key", "young")]), young);
    assert_ne!(server.enqueue("1", &[("Idempotency-Key", "old")]), old);
    server.send("POST /fn/probe", &[ASYNC], &[0; 2049]).expect_error(429, "overloaded", "4GiB");
}
