//! Applies load from wrk while sandboxes are killed and versions are deployed. No request may fail outside a killed
//! sandbox, and the server's memory and descriptors may not grow.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use hearth_harness::Server;
use rustix::process::Signal;

use crate::setup::{hello_url, unstarted_server};

const SECONDS: u64 = 300;
const CONNECTIONS: usize = 32;
/// The requests that a sandbox serves at once, and so the most that may fail when it is killed.
const CONCURRENCY: usize = 2;
const KILL_EVERY_SECONDS: u64 = 3;
const CHANGE_EVERY_SECONDS: u64 = 20;
/// The most that a resource may grow from the second fifth of the run to the last.
const MAX_GROWTH: f64 = 1.15;

/// What was done to the server during the run, and its use of resources in each second.
#[derive(Default)]
struct History {
    killed_sandboxes: HashSet<String>,
    /// The number of deploys and rollbacks.
    version_changes: usize,
    heap_bytes: Vec<u64>,
    descriptors: Vec<u64>,
}

pub fn run() -> bool {
    let mut server = unstarted_server();
    server.allow_warning("the sandbox was lost").start().cli(&["new", "python", "hello"]).success();
    let settings_path = server.root.path().join("hello/hearth.toml");
    let starter = fs::read_to_string(&settings_path).unwrap();
    fs::write(settings_path, format!("{starter}public = true\nconcurrency = {CONCURRENCY}\npool.max = 6")).unwrap();
    server.cli(&["deploy", "hello"]).success();

    let report_path = server.root.path().join("wrk.txt");
    let mut wrk = start_wrk(&server, &report_path);
    let history = disturb_while_running(&server, &mut wrk);
    assert!(wrk.wait().unwrap().success());

    let report = fs::read_to_string(report_path).unwrap();
    let counts = count_requests(&report, &server.log(), &history.killed_sandboxes);
    println!(
        "{} requests in {SECONDS} s, with {} kills and {} deploys or rollbacks",
        counts.requests,
        history.killed_sandboxes.len(),
        history.version_changes
    );
    println!("failed: {}; of those, outside a killed sandbox: {}", counts.failures, counts.unexplained_failures);

    let heap_is_flat = check_flat("the server's heap in KiB", 1024, &history.heap_bytes);
    let descriptors_are_flat = check_flat("its descriptors", 1, &history.descriptors);
    if counts.unexplained_failures > 0 {
        println!("{report}");
        return false;
    }
    heap_is_flat && descriptors_are_flat
}

fn start_wrk(server: &Server, report_path: &Path) -> Child {
    let script = server.root.path().join("soak.lua");
    fs::write(&script, include_str!("soak.lua")).unwrap();

    let mut wrk = Command::new("wrk");
    wrk.args(["-t1", &format!("-c{CONNECTIONS}"), &format!("-d{SECONDS}s"), "--timeout=60s", "-s"]).arg(script);
    wrk.arg(hello_url(server)).stdout(File::create(report_path).unwrap());
    wrk.spawn().expect("this benchmark needs wrk")
}

/// Samples the server each second, kills sandboxes and changes versions, until wrk exits.
fn disturb_while_running(server: &Server, wrk: &mut Child) -> History {
    let mut history = History::default();
    let start = Instant::now();
    let mut second = 0;
    while wrk.try_wait().unwrap().is_none() {
        second += 1;
        history.heap_bytes.push(server.process().memory_bytes("RssAnon"));
        history.descriptors.push(server.process().descriptors() as u64);

        if second % KILL_EVERY_SECONDS == 0 {
            history.killed_sandboxes.insert(kill_a_sandbox(server));
        }
        if second % CHANGE_EVERY_SECONDS == 0 {
            let is_rollback = history.version_changes % 3 == 2;
            server.cli(if is_rollback { &["function", "rollback", "hello"] } else { &["deploy", "hello"] }).success();
            history.version_changes += 1;
        }
        std::thread::sleep(Duration::from_secs(second).saturating_sub(start.elapsed()));
    }
    history
}

/// Kills a sandbox that has just answered, and returns its id. Any other sandbox might be one that a deploy is still
/// verifying, and killing that would fail the deploy.
fn kill_a_sandbox(server: &Server) -> String {
    let id = server.get("/fn/hello").expect(200).header("hearth-sandbox").to_owned();
    for sentry in server.sentries() {
        if sentry.arguments.contains(&id) {
            sentry.signal(Signal::KILL);
        }
    }
    id
}

struct RequestCounts {
    requests: usize,
    /// The failures that can be traced to a sandbox, killed or not.
    failures: usize,
    /// The failures that no kill accounts for.
    unexplained_failures: usize,
}

/// Counts the requests and their failures, from what soak.lua has printed and from the server's log.
fn count_requests(report: &str, log: &str, killed_sandboxes: &HashSet<String>) -> RequestCounts {
    let totals = report.lines().find_map(|line| line.strip_prefix("totals ")).unwrap();
    let (requests, broken_connections) = totals.split_once(' ').unwrap();
    let broken_connections: usize = broken_connections.parse().unwrap();

    let with_error_status = report.lines().filter_map(|line| line.strip_prefix("failed ")?.split(' ').next());
    // Where a response was cut off, wrk sees only a broken connection, so the server's log must name the sandbox.
    let cut_off: Vec<_> = log
        .lines()
        .filter(|line| line.contains("the response was cut off"))
        .filter_map(|line| line.split("sandbox=\"").nth(1)?.split('"').next())
        .collect();
    let mut failures_by_sandbox = HashMap::<&str, usize>::new();
    for sandbox in with_error_status.chain(cut_off.iter().copied()) {
        *failures_by_sandbox.entry(sandbox).or_default() += 1;
    }

    let mut unexplained_failures = broken_connections.saturating_sub(cut_off.len());
    for (&sandbox, failures) in &failures_by_sandbox {
        let allowed = if killed_sandboxes.contains(sandbox) { CONCURRENCY } else { 0 };
        unexplained_failures += failures.saturating_sub(allowed);
    }
    RequestCounts {
        requests: requests.parse().unwrap(),
        failures: failures_by_sandbox.values().sum(),
        unexplained_failures,
    }
}

/// Prints the median of each fifth of the samples, divided by `divisor`, and checks them against `MAX_GROWTH`.
fn check_flat(title: &str, divisor: u64, samples: &[u64]) -> bool {
    let mut medians = Vec::new();
    for number in 0..5 {
        let mut fifth = samples[samples.len() * number / 5..samples.len() * (number + 1) / 5].to_vec();
        fifth.sort();
        medians.push(fifth[fifth.len() / 2] / divisor);
    }
    println!("{title}, median of each fifth: {medians:?}");
    medians[4] as f64 <= medians[1] as f64 * MAX_GROWTH
}
