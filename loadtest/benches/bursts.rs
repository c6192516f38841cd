//! Measures pool misses on a bursty trace. A pool that grows ahead of demand is compared with a fixed pool that has as
//! many sandboxes on average.

use hearth_harness::Server;

use crate::load::loadtest;
use crate::measure::{Figure, Target, check_ratio, sized};
use crate::setup::{deploy_hello, started_server};

pub fn run() -> bool {
    let server = started_server();
    let growing = replay(&server, "growing", 1, 32);
    let fixed_size = (growing.mean_sandboxes.ceil() as usize).max(1);
    let fixed = replay(&server, "fixed", fixed_size, fixed_size);

    println!("sandboxes on average: growing {:.1}, fixed {:.1}", growing.mean_sandboxes, fixed.mean_sandboxes);
    check_ratio(
        "pool misses",
        "%",
        Figure("growing", growing.miss_percent),
        Figure("fixed", fixed.miss_percent),
        Target::AtMost(1.0),
    )
}

/// How a pool did on the trace.
struct PoolResult {
    miss_percent: f64,
    mean_sandboxes: f64,
}

/// Replays the trace against a new function whose pool has these sizes.
fn replay(server: &Server, name: &str, warm: usize, max: usize) -> PoolResult {
    deploy_hello(server, name, &format!("isolation = 'request'\npool = {{ warm = {warm}, max = {max} }}"));
    server.await_warm(name, warm);
    let file = server.root.path().join("trace.csv");
    std::fs::write(&file, trace()).unwrap();

    let run = loadtest(server, &format!("--function {name} --replay {}", file.display()));
    server.cli(&["function", "rm", name]).success();
    assert_eq!(run["errors"], 0, "{run}");

    let hits = run["by_start"]["warm"]["requests"].as_f64().unwrap_or(0.0);
    let samples = run["pool"].as_array().unwrap();
    let total_live: f64 = samples.iter().map(|sample| sample["live"].as_f64().unwrap()).sum();
    PoolResult {
        miss_percent: 100.0 - 100.0 * hits / run["requests"].as_f64().unwrap(),
        mean_sandboxes: total_live / samples.len().max(1) as f64,
    }
}

/// Returns the arrival times as CSV: a minute with a burst of 8 requests every 4 s, and then two quiet minutes with a
/// request every 10 s.
fn trace() -> String {
    let mut arrival_millis = Vec::new();
    for burst in 0..sized(15, 1) {
        for request in 0..sized(8, 2) {
            arrival_millis.push(burst * 4000 + request * 20);
        }
    }
    for tens_of_seconds in 7..sized(19, 0) {
        arrival_millis.push(tens_of_seconds * 10_000);
    }
    arrival_millis.iter().map(|&millis| format!("{}\n", millis as f64 / 1000.0)).collect()
}
