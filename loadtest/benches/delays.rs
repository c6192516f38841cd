//! Measures what a million waiting calls cost, and how punctually delayed calls start.
//! The server uses SQLite, or PostgreSQL if `COMPARE_ON_POSTGRES` is set.

use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use hearth_harness::{Server, at_once, eventually};

use crate::measure::{Figure, Target, check_ratio, medians_in_turns};
use crate::queue::{CallKind, drain, measure_rate, server_with_secret};
use crate::setup::{ONE_SANDBOX, PROBE, deploy_hello};

const WAITING_CALLS: usize = 1_000_000;
const CONNECTIONS: usize = 250;
const ROUNDS: usize = 21;
const MEASURING_TIME: Duration = Duration::from_millis(500);
const IDLE_TIME: Duration = Duration::from_secs(60);
const TIMED_CALLS: usize = 300;
/// The timed calls are this far apart, so that each finds the server idle.
const TIMED_CALL_INTERVAL: Duration = Duration::from_millis(173);
const MAX_LATENESS_MILLIS: f64 = 100.0;

pub fn run() -> bool {
    let [full, empty] = [(); 2].map(|()| {
        let mut server = server_with_secret();
        // The rounds add delayed calls to the million.
        server.stop().set_variable("HEARTH_LIMITS__BACKLOG", (2 * WAITING_CALLS).to_string()).start();
        deploy_hello(&server, "hello", ONE_SANDBOX);
        server
    });
    queue_waiting_calls(&full);

    let mut is_met = true;
    let kinds = [
        ("synchronous calls", CallKind::Synchronous),
        ("asynchronous calls, queued and run", CallKind::Asynchronous),
        ("delayed calls, queued", CallKind::Delayed),
    ];
    for (name, kind) in kinds {
        let (with_million, with_none) = medians_in_turns(ROUNDS, &full, &empty, |server| rate_until_done(server, kind));
        let with_million = Figure("with a million waiting", with_million);
        is_met &=
            check_ratio(name, "a second", with_million, Figure("in a new database", with_none), Target::AtLeast(0.9));
    }
    report_idle_cpu(&full, &empty);
    is_met & check_punctuality(&full)
}

/// Queues calls whose times are spread over most of a year.
fn queue_waiting_calls(server: &Server) {
    let start = Instant::now();
    at_once(CONNECTIONS, |_| {
        let mut wire = server.wire();
        for _ in 0..WAITING_CALLS / CONNECTIONS {
            let delay = format!("{}m", rand::random_range(600..500_000));
            let headers = [("X-API-Key", &*server.key), ("Prefer", "respond-async"), ("Hearth-Delay", &delay)];
            wire.exchange("POST /fn/hello", &headers, b"{}").expect(202);
        }
    });
    println!("{WAITING_CALLS} delayed calls were queued in {:.0?}", start.elapsed());
}

/// Returns the calls a second, counting the time in which those that were queued for now have run.
fn rate_until_done(server: &Server, kind: CallKind) -> f64 {
    let start = Instant::now();
    let calls = measure_rate(server, "hello", kind, MEASURING_TIME) * start.elapsed().as_secs_f64();
    drain(server, "hello");
    calls / start.elapsed().as_secs_f64()
}

fn report_idle_cpu(full: &Server, empty: &Server) {
    let before = [full, empty].map(cpu_millis);
    sleep(IDLE_TIME);
    let after = [full, empty].map(cpu_millis);
    println!(
        "the server's CPU in {IDLE_TIME:?} of idleness: {} ms with a million waiting, {} ms with few",
        after[0] - before[0],
        after[1] - before[1]
    );
}

fn cpu_millis(server: &Server) -> u64 {
    let threads = std::fs::read_dir(format!("/proc/{}/task", server.process().pid)).unwrap();
    let stats = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    stats.filter_map(|stat| stat.split(' ').next()?.parse::<u64>().ok()).sum::<u64>() / 1_000_000
}

/// Checks that 99% of delayed calls reach their program in time. Each answers with the time at which it arrived.
fn check_punctuality(server: &Server) -> bool {
    server.deploy_folder(&server.folder("timed", &[("main.py", PROBE)])).success();
    let first = SystemTime::now() + Duration::from_secs(5);
    let mut calls = Vec::new();
    for number in 0..TIMED_CALLS {
        let due = first + TIMED_CALL_INTERVAL * number as u32;
        let at = humantime::format_rfc3339(due).to_string();
        let reply = server.send("POST /fn/timed/eval", &[("Prefer", "respond-async"), ("Hearth-At", &at)], b"arrived");
        calls.push((reply.expect(202).header("location").to_owned(), due));
    }
    sleep(Duration::from_secs(6) + TIMED_CALL_INTERVAL * TIMED_CALLS as u32);

    let mut lateness = Vec::new();
    for (location, due) in calls {
        let shown = eventually(|| server.get(&location).json(), |shown| shown["state"] == "succeeded");
        let arrived: f64 = shown["response"]["body"].as_str().unwrap().parse().unwrap();
        lateness.push((arrived - due.duration_since(UNIX_EPOCH).unwrap().as_secs_f64()) * 1000.0);
    }
    lateness.sort_by(f64::total_cmp);
    let [earliest, median, p99, latest] = [0, 50, 99, 100].map(|percent| lateness[(TIMED_CALLS - 1) * percent / 100]);
    println!(
        "{TIMED_CALLS} delayed calls started {earliest:.1} to {latest:.1} ms after their time: median {median:.1} ms, \
         99% within {p99:.1} ms (at most {MAX_LATENESS_MILLIS})"
    );
    earliest >= 0.0 && p99 <= MAX_LATENESS_MILLIS
}
