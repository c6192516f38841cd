//! The history of a function's traffic, and the search of its log.

use std::time::Instant;

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::*;

const FAIL: &str = r"write(b'HTTP/1.1 500 X\r\nContent-Length: 0\r\n\r\n')";

/// Waits until the probe's history has this many responses, and returns its total.
fn await_responses(server: &Server, count: u64) -> Value {
    let read_total = || server.get("/v1/functions/probe/history").expect(200).json()["total"].take();
    eventually(read_total, |total| total["responses"] == count)
}

/// A server that has restarted since its probe gave three responses, and Hearth one error.
static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = with_probe("");
    server.eval("print('Needle 1\\nhay\\nneedle & 2', flush=True)");
    server.eval("1");
    server.script("GET", &[], FAIL).head().expect(500);
    assert_eq!(server.wire().exchange("GET /fn/probe", &[], b"").status, 401);
    server.stop().start();
    server
});

#[test]
fn the_history_outlives_the_server_and_tells_the_kinds_of_error_apart() {
    let total = await_responses(&SERVER.get(), 3);
    assert_eq!([&total["server_errors"], &total["errors"]], [1, 1]);
}

#[test]
fn a_percentile_is_a_measured_time_and_not_a_buckets_edge() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "timed", "");
    let began = Instant::now();
    probe.eval("time.sleep(0.3)");
    let rounded_up = began.elapsed().as_secs_f64() * 1050.0;

    let read_p99 = || server.get("/v1/history").expect(200).json()["functions"]["timed"]["p99_ms"].as_f64();
    let p99 = eventually(read_p99, Option::is_some).unwrap();

    assert!((300.0..=rounded_up).contains(&p99), "{p99} of {rounded_up}");
}

#[test]
fn the_time_before_any_server_ran_is_a_gap() {
    let history = SERVER.get().get("/v1/functions/probe/history?range=24h").expect(200).json();
    assert_eq!(history["steps"].as_array().unwrap().len(), 24 * 60);
    assert_eq!(history["steps"][0]["traffic"], json!(null));
}

#[test]
fn another_org_cannot_read_the_history() {
    let server = SERVER.get();
    await_responses(&server, 3);
    let key = server.cli(&["org", "create", "acme"]).success();
    let totals = server.wire().exchange("GET /v1/history", &[("X-API-Key", key.trim())], b"");
    assert_eq!(totals.json(), json!({"functions": {}}));
}

#[test]
fn a_search_of_the_log_ignores_case() {
    let found = SERVER.get().cli(&["logs", "probe", "--search", "NEEDLE"]).success();
    let lines: Vec<_> = found.lines().map(|line| line.split_once(" stdout ").unwrap().1).collect();
    assert_eq!(lines, ["Needle 1", "needle & 2"]);
}

#[test]
fn a_search_takes_its_text_literally() {
    assert_eq!(SERVER.get().cli(&["logs", "probe", "--search", "e & 2"]).success().lines().count(), 1);
}
