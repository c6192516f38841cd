//! Runs the two load generators: wrk, and `hearth loadtest`.

use std::fs;
use std::process::Command;

use hearth_harness::{Output, Server};
use serde_json::Value;

use crate::measure::sized;

/// A script that makes wrk print the rate, two percentiles of the latency and the number of errors, after the word "figures".
const WRK_SCRIPT: &str = "function done(s, l) local e = s.errors
        print('figures', s.requests * 1e6 / s.duration, l:percentile(50), l:percentile(99),
            e.status + e.connect + e.read + e.write) end";

/// What one run of wrk measured.
pub struct WrkResult {
    pub requests_per_second: f64,
    pub median_micros: f64,
    pub p99_micros: f64,
}

/// Runs wrk for a few seconds, with the server's key. Panics if any request fails.
pub fn wrk(server: &Server, url: &str, connections: usize) -> WrkResult {
    wrk_with_header(server, url, connections, "Accept: */*")
}

pub fn wrk_with_header(server: &Server, url: &str, connections: usize, header: &str) -> WrkResult {
    let script = server.root.path().join("figures.lua");
    fs::write(&script, WRK_SCRIPT).unwrap();

    let mut wrk = Command::new("wrk");
    wrk.args(["-t1", &format!("-c{connections}"), &format!("-d{}s", sized(4, 1)), "--timeout=30s", "-s"]).arg(script);
    wrk.args(["-H", header, "-H", &format!("X-API-Key: {}", server.key), url]);
    let report = Output::of(&mut wrk).success();

    let (_, figures) = report.rsplit_once("figures").unwrap();
    let figures: Vec<f64> = figures.split_whitespace().map(|figure| figure.parse().unwrap()).collect();
    let [requests_per_second, median_micros, p99_micros, errors] = figures[..] else { panic!("wrk printed {report}") };
    assert_eq!(errors, 0.0, "requests failed: {report}");
    WrkResult { requests_per_second, median_micros, p99_micros }
}

/// Runs `hearth loadtest` with space-separated arguments, and returns the JSON of its first run.
pub fn loadtest(server: &Server, arguments: &str) -> Value {
    let mut command = vec!["loadtest", "--json"];
    command.extend(arguments.split(' '));
    let output = server.cli(&command);
    let mut report: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    report["runs"][0].take()
}
