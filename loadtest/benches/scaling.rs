//! Measures how well a pool with the default settings sizes itself, for a quick function and for one that sleeps.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;

use hearth_harness::{Server, eventually};

use crate::load::{WrkResult, wrk};
use crate::measure::Target::{AtLeast, AtMost};
use crate::measure::{Figure, check_ratio, median, medians_in_turns, sized, time_seconds};
use crate::setup::{HELLO, earlier_server, started_server};

const CALLERS: usize = 32;
/// A Node server that answers each request after a second.
const SLEEPER: &str = "require('node:http').createServer((_, response) => setTimeout(() => response.end(), 1000))
    .listen(process.env.PORT, '127.0.0.1');";

pub fn run() -> bool {
    let server = started_server();
    check_quick_function(&server) & check_sleeping_function(&server)
}

fn deploy(server: &Server, name: &str, code: &str, settings: &str) {
    server.deploy_folder(&server.folder(name, &[("index.js", code), ("hearth.toml", settings)])).success();
}

/// The measurements of one function.
struct Subject {
    name: String,
    rounds: Vec<WrkResult>,
}

impl Subject {
    fn deployed(server: &Server, name: String, settings: &str) -> Self {
        deploy(server, &name, HELLO, settings);
        Self { name, rounds: Vec::new() }
    }

    fn rate(&self) -> f64 {
        median(self.rounds.iter().map(|round| round.requests_per_second))
    }

    fn p99_millis(&self) -> f64 {
        median(self.rounds.iter().map(|round| round.p99_micros / 1000.0))
    }
}

/// Compares the default settings with the best of several fixed sizes.
fn check_quick_function(server: &Server) -> bool {
    let cores = std::thread::available_parallelism().unwrap().get();
    let mut sizes = vec![cores / 2, cores, cores + 1, 2 * cores];
    sizes.retain(|&size| size > 0);
    sizes.dedup();
    sizes.truncate(sized(4, 1));
    let deploy_fixed =
        |size| Subject::deployed(server, format!("max-{size}"), &format!("pool = {{ warm = {size}, max = {size} }}"));
    let mut fixed: Vec<_> = sizes.into_iter().map(deploy_fixed).collect();
    let mut default = Subject::deployed(server, "default".into(), "");

    for _ in 0..sized(5, 1) {
        for subject in fixed.iter_mut().chain([&mut default]) {
            subject.rounds.push(wrk(server, &format!("http://{}/fn/{}", server.address, subject.name), CALLERS));
        }
    }
    println!("the default pool has {} sandboxes", server.pool("default")["live"]);
    for subject in fixed.iter().chain([&default]) {
        server.cli(&["function", "rm", &subject.name]).success();
    }

    let best = fixed.iter().max_by(|one, other| one.rate().total_cmp(&other.rate())).unwrap();
    let title = "Default settings against the best fixed pool";
    let rates = (Figure("default", default.rate()), Figure(&best.name, best.rate()));
    let latencies = (Figure("default", default.p99_millis()), Figure(&best.name, best.p99_millis()));
    check_ratio(&format!("{title}: rate"), "a second", rates.0, rates.1, AtLeast(0.8))
        & check_ratio(&format!("{title}: p99"), "ms", latencies.0, latencies.1, AtMost(3.0))
}

fn check_sleeping_function(server: &Server) -> bool {
    let title = "Scaling out for 32 callers that wait";
    let Some(earlier) = earlier_server() else {
        println!("{title}: {:.2} s", median((0..sized(5, 1)).map(|_| time_scaling_out(server))));
        return true;
    };
    let (now, before) = medians_in_turns(5, server, &earlier, time_scaling_out);
    check_ratio(title, "s", Figure("this build", now), Figure("the earlier one", before), AtMost(1.0))
}

/// Returns the seconds from the first requests of all callers until each of them has a sandbox.
fn time_scaling_out(server: &Server) -> f64 {
    let callers = sized(CALLERS, 4);
    deploy(server, "sleeper", SLEEPER, "");
    server.await_warm("sleeper", 2);
    sleep(Duration::from_secs(sized(2, 0) as u64));

    let is_over = AtomicBool::new(false);
    let seconds = std::thread::scope(|scope| {
        let seconds = time_seconds(|| {
            for _ in 0..callers {
                scope.spawn(|| {
                    while !is_over.load(Ordering::Relaxed) {
                        server.get("/fn/sleeper").expect(200);
                    }
                });
            }
            eventually(|| server.pool("sleeper"), |pool| pool["busy"] == callers);
        });
        is_over.store(true, Ordering::Relaxed);
        seconds
    });
    server.cli(&["function", "rm", "sleeper"]).success();
    eventually(|| server.sandboxes(), Vec::is_empty);
    seconds
}
