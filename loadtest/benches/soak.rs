//! Load from wrk, while sandboxes are killed and versions deployed. No request may fail outside a killed sandbox, and
//! the server's memory and descriptors may not grow.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::process::Command;
use std::time::{Duration, Instant};

use hearth_harness::Server;
use rustix::process::Signal;

const CONNECTIONS: usize = 32;
const CONCURRENCY: usize = 2;
const KILL_EVERY_SECONDS: u64 = 3;
const CHANGE_EVERY_SECONDS: u64 = 20;
/// Between the second fifth of the run and the last.
const MAX_GROWTH: f64 = 1.15;

#[derive(Default)]
struct History {
    killed: HashSet<String>,
    changes: usize,
    memory: Vec<u64>,
    descriptors: Vec<u64>,
}

/// Kills a sandbox that has just answered. One that a deploy is still trying out would fail that deploy.
fn kill_one(server: &Server, history: &mut History) {
    let sandbox = server.get("/fn/hello").expect(200).header("hearth-sandbox").to_owned();
    let sentries = server.sentries();
    sentries.iter().filter(|sentry| sentry.arguments.contains(&sandbox)).for_each(|sentry| sentry.signal(Signal::KILL));
    history.killed.insert(sandbox);
}

fn disturb(server: &Server, mut is_loaded: impl FnMut() -> bool) -> History {
    let mut history = History::default();
    let began = Instant::now();
    for second in (1..).take_while(|_| is_loaded()) {
        history.memory.push(server.process().memory_bytes("RssAnon"));
        history.descriptors.push(server.process().descriptors() as u64);
        if second % KILL_EVERY_SECONDS == 0 {
            kill_one(server, &mut history);
        }
        if second % CHANGE_EVERY_SECONDS == 0 {
            let is_rollback = history.changes % 3 == 2;
            server.cli(if is_rollback { &["function", "rollback", "hello"] } else { &["deploy", "hello"] }).success();
            history.changes += 1;
        }
        std::thread::sleep(Duration::from_secs(second).saturating_sub(began.elapsed()));
    }
    history
}

/// Compares the medians of the second fifth and the last.
fn is_flat(what: &str, unit: u64, samples: &[u64]) -> bool {
    let medians: Vec<u64> = (0..5)
        .map(|fifth| {
            let mut part = samples[samples.len() * fifth / 5..samples.len() * (fifth + 1) / 5].to_vec();
            part.sort();
            part[part.len() / 2] / unit
        })
        .collect();
    println!("{what}, median of each fifth: {medians:?}");
    medians[4] as f64 <= medians[1] as f64 * MAX_GROWTH
}

pub fn run() -> bool {
    let seconds = 300;
    let mut server = Server::new(env!("CARGO_BIN_EXE_hearth"));
    server.allow_warning("the sandbox was lost").start().cli(&["new", "python", "hello"]).success();
    let [settings, script, report] =
        ["hello/hearth.toml", "soak.lua", "wrk.txt"].map(|name| server.root.path().join(name));
    let starter = fs::read_to_string(&settings).unwrap();
    fs::write(settings, format!("{starter}public = true\nconcurrency = {CONCURRENCY}\npool.max = 6")).unwrap();
    fs::write(&script, include_str!("soak.lua")).unwrap();
    server.cli(&["deploy", "hello"]).success();

    let mut wrk = Command::new("wrk");
    wrk.args(["-t1", &format!("-c{CONNECTIONS}"), &format!("-d{seconds}s"), "--timeout=60s", "-s"]).arg(script);
    wrk.arg(format!("http://{}/fn/hello", server.address)).stdout(File::create(&report).unwrap());
    let mut wrk = wrk.spawn().expect("this benchmark needs wrk");
    let history = disturb(&server, || wrk.try_wait().unwrap().is_none());
    assert!(wrk.wait().unwrap().success());

    let report = fs::read_to_string(report).unwrap();
    let log = server.log();
    let totals = report.lines().find_map(|line| line.strip_prefix("totals ")?.split_once(' ')).unwrap();
    let [requests, broken] = [totals.0, totals.1].map(|count| count.parse::<usize>().unwrap());
    // wrk sees only a broken connection where a response was cut off, so the server's log must name the sandbox.
    let cut_off = log.lines().filter(|line| line.contains("the response was cut off"));
    let cut_off: Vec<_> = cut_off.filter_map(|line| line.split("sandbox=\"").nth(1)?.split('"').next()).collect();
    let refused = report.lines().filter_map(|line| line.strip_prefix("failed ")?.split(' ').next());
    let mut by_sandbox = HashMap::<&str, usize>::new();
    refused.chain(cut_off.iter().copied()).for_each(|sandbox| *by_sandbox.entry(sandbox).or_default() += 1);
    let excess = |(sandbox, count): (&&str, &usize)| {
        count.saturating_sub(if history.killed.contains(*sandbox) { CONCURRENCY } else { 0 })
    };
    let unexplained = by_sandbox.iter().map(excess).sum::<usize>() + broken.saturating_sub(cut_off.len());

    println!(
        "{requests} requests in {seconds} s, with {} kills and {} deploys or rollbacks",
        history.killed.len(),
        history.changes
    );
    println!("failed: {}; of those, outside a killed sandbox: {unexplained}", by_sandbox.values().sum::<usize>());
    let flat = [
        is_flat("the server's heap in KiB", 1024, &history.memory),
        is_flat("its descriptors", 1, &history.descriptors),
    ];
    if unexplained > 0 {
        println!("{report}");
    }
    unexplained == 0 && flat == [true; 2]
}
