//! The limits on silence and on age. Each is checked only from below, as a busy machine can be late.

use std::io::Read;
use std::net::TcpListener;
use std::time::Instant;

use hearth_harness::{Internet, eventually};
use serde_json::json;

use crate::outside::{bearer, curl, set_secret};
use crate::queue::ASYNC;
use crate::*;

#[test]
fn an_idle_caller_a_silent_upstream_and_the_wait_for_a_sandbox_are_given_up() {
    let (mut server, silent) = (unstarted(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut internet = Internet::new(&server, &[]);
    internet.routes = format!("'silent.mock.test:443' = '{}'", silent.local_addr().unwrap());
    set_secret(internet.connect(&mut server), "key", "a secret of some length");

    let (opened, mut idle) = (Instant::now(), server.wire());
    idle.exchange("GET /healthz", &[], b"").expect(200);

    let (sandbox, asked) = (server.create(json!({"credentials": [bearer("silent")]})), Instant::now());
    let answer = curl(&server, &sandbox, "-w '%{http_code}' https://silent.mock.test");
    assert!(answer.ends_with("502") && asked.elapsed().as_secs() >= 15, "{answer}");

    server.deploy("timeout = '10s'\nconcurrency = 1\npool.max = 1").success();
    let mut busy =
        server.script("GET", &[], &format!(r"{STREAM}; [(write(b'1\r\nx\r\n'), time.sleep(1)) for _ in range(600)]"));
    busy.head().expect(200);
    server.try_eval("1").expect_error(429, "overloaded", "no sandbox came free in 30s");
    drop(busy);

    assert_eq!(idle.0.read(&mut [0]).unwrap(), 0);
    // actix's clock moves in steps of half a second.
    assert!(opened.elapsed().as_secs() >= 74);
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
