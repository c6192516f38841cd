//! Measures each way in which a sandbox can start to answer, and what a warm pool costs while it is idle. The peer is
//! runsc, driven by hand.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use hearth_harness::processes::{self, Process};
use hearth_harness::{Sandbox, Server, Wire, at_once, eventually};
use serde_json::json;

use crate::measure::{Figure, Target, check_ratio, median, median_pair, sized};
use crate::runsc::Runsc;
use crate::setup::{deploy_hello, started_server};

/// The setting that gives each request an unused sandbox.
const REQUEST_ISOLATION: &str = "isolation = 'request'\n";
const IN_SESSION: [(&str, &str); 1] = [("Hearth-Session", "one")];
/// The pause before each measurement, so that one side's clean-up or preparation does not slow the other side.
const SETTLING_TIME: Duration = Duration::from_millis(500);
/// The fields of /proc/meminfo that count processes' memory and their kernel structures, without cached files.
const USED_MEMORY_FIELDS: [&str; 5] = ["AnonPages", "Shmem", "PageTables", "KernelStack", "SUnreclaim"];

pub fn run() -> bool {
    let server = started_server();
    // The function "hello" has a warm pool, and "cold" has none.
    deploy_hello(&server, "hello", REQUEST_ISOLATION);
    let runsc = Runsc::on_template(&server, "node");
    runsc.take_snapshot();
    deploy_hello(&server, "cold", &format!("{REQUEST_ISOLATION}pool.warm = 0"));

    let mut is_met = check_latencies(&server, &runsc);
    is_met &= check_start_rate(&server, &runsc);
    is_met &= check_idle_cost(&server, &runsc);
    // This comes last, because its template keeps a sandbox warm afterwards.
    is_met &= check_many_at_once(&server, &runsc);
    is_met
}

/// The milliseconds to a whole response, for each kind of start.
struct Round {
    warm_pool: f64,
    pool_miss: f64,
    resume: f64,
    wake: f64,
    runsc_run: f64,
    runsc_restore: f64,
    runsc_resume: f64,
}

fn check_latencies(server: &Server, runsc: &Runsc) -> bool {
    let session = Sandbox(server.send("GET /fn/cold", &IN_SESSION, b"").expect(200).header("hearth-sandbox").into());
    pause_long(server, &session);
    let rounds: Vec<_> = (0..sized(15, 1)).map(|_| measure_round(server, runsc, &session)).collect();
    server.delete(&session);

    let figure = |label, millis_of: fn(&Round) -> f64| Figure(label, median(rounds.iter().map(millis_of)));
    let mut is_met = check_ratio(
        "A warm sandbox against runsc run",
        "ms",
        figure("runsc run", |round| round.runsc_run),
        figure("the warm pool", |round| round.warm_pool),
        Target::AtLeast(50.0),
    );
    is_met &= check_ratio(
        "A pool miss against runsc restore",
        "ms",
        figure("Hearth", |round| round.pool_miss),
        figure("runsc restore", |round| round.runsc_restore),
        Target::AtMost(0.6),
    );
    is_met &= check_ratio(
        "A paused session against runsc resume",
        "ms",
        figure("runsc resume", |round| round.runsc_resume),
        figure("Hearth", |round| round.resume),
        Target::AtLeast(8.0),
    );
    is_met &= check_ratio(
        "A suspended session against a pool miss",
        "ms",
        figure("a wake", |round| round.wake),
        figure("a pool miss", |round| round.pool_miss),
        Target::AtMost(1.3),
    );
    is_met
}

/// Pauses the session once for long enough that the server learns to use its ready connection, as it would in real use.
fn pause_long(server: &Server, session: &Sandbox) {
    sleep(SETTLING_TIME);
    server.act(session, "pause");
    sleep(Duration::from_secs(sized(35, 0) as u64));
    time_call(server, "cold", &IN_SESSION, "resume");
}

fn measure_round(server: &Server, runsc: &Runsc, session: &Sandbox) -> Round {
    server.await_warm("hello", 2);
    let warm_pool = time_call(server, "hello", &[], "warm");
    server.await_warm("hello", 2);

    let (booted, runsc_run) = time_millis(|| {
        let (container, address) = runsc.boot_listening();
        Wire::connect(&address.to_string()).exchange("GET /", &[], b"").expect(200);
        container
    });
    drop(booted);

    let pool_miss = time_call(server, "cold", &[], "restore");
    let (mut restored, runsc_restore) = time_millis(|| {
        let mut container = runsc.restore();
        container.call();
        container
    });

    runsc.control(&restored, &["pause"]);
    let ((), runsc_resume) = time_millis(|| {
        runsc.control(&restored, &["resume"]);
        restored.call();
    });
    drop(restored);

    server.act(session, "pause");
    let resume = time_call(server, "cold", &IN_SESSION, "resume");
    server.act(session, "suspend");
    let wake = time_call(server, "cold", &IN_SESSION, "wake");

    Round { warm_pool, pool_miss, resume, wake, runsc_run, runsc_restore, runsc_resume }
}

/// Lets the machine settle, and then times `work`. Its result is returned, so that dropping that is not timed.
fn time_millis<T>(work: impl FnOnce() -> T) -> (T, f64) {
    sleep(SETTLING_TIME / sized(1, 10) as u32);
    let start = Instant::now();
    let result = work();
    (result, start.elapsed().as_secs_f64() * 1000.0)
}

/// Returns the milliseconds for one call, including a new connection, the key check and the whole response.
fn time_call(server: &Server, function: &str, headers: &[(&str, &str)], expected_start: &str) -> f64 {
    let ((), millis) = time_millis(|| {
        let reply = server.send(&format!("GET /fn/{function}"), headers, b"").expect(200);
        assert_eq!(reply.header("hearth-start"), expected_start);
    });
    millis
}

/// Compares how many unused sandboxes each side can start, call and remove in a second.
fn check_start_rate(server: &Server, runsc: &Runsc) -> bool {
    let mut rates = Vec::new();
    for _ in 0..sized(5, 1) {
        let ours = rate_on_two_threads(|| {
            server.get("/fn/cold").expect(200);
        });
        server.await_warm("cold", 0);
        rates.push((ours, rate_on_two_threads(|| runsc.restore().call())));
    }
    let (ours, theirs) = median_pair(rates);
    let title = "Unused sandboxes a second against runsc restore";
    check_ratio(title, "a second", Figure("Hearth", ours), Figure("by hand", theirs), Target::AtLeast(1.15))
}

/// Compares how long each side takes until many sandboxes, which are all asked for at once, have each done something.
fn check_many_at_once(server: &Server, runsc: &Runsc) -> bool {
    let count = sized(100, 2);
    let create_and_run = |_| {
        let sandbox = server.create(json!({"template": "node"}));
        server.run(&sandbox, "true");
        sandbox
    };
    // The template's first sandbox waits for its base snapshot.
    server.delete(&create_and_run(0));

    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for _ in 0..sized(3, 1) {
        let (sandboxes, millis) = time_millis(|| at_once(count, create_and_run));
        ours.push(millis);
        sandboxes.iter().for_each(|sandbox| server.delete(sandbox));

        let restore_and_call = |_| {
            let mut container = runsc.restore();
            container.call();
            container
        };
        theirs.push(time_millis(|| at_once(count, restore_and_call)).1);
    }
    let title = format!("{count} sandboxes at once against runsc restore");
    check_ratio(&title, "ms", Figure("Hearth", median(ours)), Figure("by hand", median(theirs)), Target::AtMost(1.0))
}

/// Returns how many times a second `work` completes when two threads repeat it.
fn rate_on_two_threads(work: impl Fn() + Sync) -> f64 {
    let start = Instant::now();
    let repeats = sized(20, 1);
    at_once(2, |_| {
        for _ in 0..repeats {
            work();
        }
    });
    2.0 * repeats as f64 / start.elapsed().as_secs_f64()
}

/// Measures the CPU and the memory of many idle sandboxes. Hearth's figures include its server.
fn check_idle_cost(server: &Server, runsc: &Runsc) -> bool {
    let count = sized(100, 2);
    remove_function(server, "hello");
    let used_without_server = used_mebibytes() - (server.process().memory_bytes("RssAnon") >> 20) as f64;
    deploy_hello(server, "many", &format!("pool = {{ warm = {count}, max = {count} }}"));
    eventually(|| server.pool("many"), |pool| pool["warm"] == count);
    let ours = used_mebibytes() - used_without_server;

    let cpu_percent = cpu_percent(server);
    println!("CPU of {count} idle sandboxes and the server: {cpu_percent:.3}% of one core (under 2%)");
    remove_function(server, "many");

    let used_before = used_mebibytes();
    let mut containers = Vec::new();
    for _ in 0..count {
        let mut container = runsc.restore();
        container.call();
        runsc.control(&container, &["pause"]);
        containers.push(container);
    }
    let theirs = used_mebibytes() - used_before;

    let title = format!("Memory of {count} sandboxes against runsc restore");
    let memory_is_met =
        check_ratio(&title, "MiB", Figure("Hearth", ours), Figure("by hand", theirs), Target::AtMost(1.2));
    memory_is_met && cpu_percent < 2.0
}

/// Removes a function, and waits until the server has no sandboxes.
fn remove_function(server: &Server, name: &str) {
    server.cli(&["function", "rm", name]).success();
    eventually(|| server.sandboxes(), Vec::is_empty);
}

/// Returns the share of one core that the server and all of its descendants use over a few seconds.
fn cpu_percent(server: &Server) -> f64 {
    let mut all_processes = processes::descendants(server.process().pid);
    all_processes.push(server.process());
    let cpu_time = || all_processes.iter().map(Process::cpu_time).sum::<Duration>();

    let period = Duration::from_millis(sized(10_000, 100) as u64);
    let before = cpu_time();
    sleep(period);
    100.0 * cpu_time().saturating_sub(before).div_duration_f64(period)
}

/// Lets the machine settle, and returns the memory in use on the whole machine.
fn used_mebibytes() -> f64 {
    sleep(Duration::from_secs(sized(3, 0) as u64));
    let mut kibibytes = 0.0;
    for line in fs::read_to_string("/proc/meminfo").unwrap().lines() {
        if let Some((name, value)) = line.split_once(':')
            && USED_MEMORY_FIELDS.contains(&name)
        {
            kibibytes += value.trim_end_matches("kB").trim().parse::<f64>().unwrap();
        }
    }
    kibibytes / 1024.0
}
