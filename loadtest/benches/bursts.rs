//! A pool that grows ahead of demand, against a fixed one with as many sandboxes on average, on a bursty trace.

use hearth_harness::Server;

use crate::calls::loadtest;
use crate::{Must, deploy_hello, judge, sized, started};

/// A minute with bursts of 8 every 4 s, and then two quiet ones with a request every 10 s.
fn trace() -> String {
    let bursts = (0..sized(15, 1)).flat_map(|burst| (0..sized(8, 2)).map(move |at| (burst * 4000 + at * 20) as f64));
    let quiet = (7..sized(19, 0)).map(|at| at as f64 * 10_000.0);
    bursts.chain(quiet).map(|millis| format!("{}\n", millis / 1000.0)).collect()
}

/// The share of requests that missed the pool, in percent, and its mean number of sandboxes.
fn replay(server: &Server, name: &str, warm: usize, max: usize) -> [f64; 2] {
    deploy_hello(server, name, &format!("isolation = 'request'\npool = {{ warm = {warm}, max = {max} }}"));
    server.await_warm(name, warm);
    let file = server.root.path().join("trace.csv");
    std::fs::write(&file, trace()).unwrap();
    let run = loadtest(server, &format!("--function {name} --replay {}", file.display()));
    server.cli(&["function", "rm", name]).success();
    assert_eq!(run["errors"], 0, "{run}");
    let samples = run["pool"].as_array().unwrap();
    let hits = run["by_start"]["warm"]["requests"].as_f64();
    let live: f64 = samples.iter().map(|sample| sample["live"].as_f64().unwrap()).sum();
    [100.0 - 100.0 * hits.unwrap_or(0.0) / run["requests"].as_f64().unwrap(), live / samples.len().max(1) as f64]
}

pub fn run() -> bool {
    let server = started();
    let [misses, size] = replay(&server, "growing", 1, 32);
    let fixed = (size.ceil() as usize).max(1);
    let [fixed_misses, fixed_size] = replay(&server, "fixed", fixed, fixed);
    println!("sandboxes on average: growing {size:.1}, fixed {fixed_size:.1}");
    judge("pool misses", "%", [("growing", misses), ("fixed", fixed_misses)], Must::AtMost(1.0))
}
