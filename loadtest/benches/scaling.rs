//! Measures how well a pool with the default settings sizes itself, for a quick function and for one that sleeps.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;

use hearth_harness::{Server, eventually};

use crate::load::{WrkResult, wrk};
use crate::measure::Target::{AtLeast, AtMost};
use crate::measure::{Figure, check_ratio, median, median_pair, medians_in_turns, sized, time_seconds};
use crate::setup::{HELLO, earlier_server, started_server};

const CALLERS: usize = 32;
/// The best fixed pool is chosen in this many rounds.
const CHOOSING_ROUNDS: usize = 5;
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

/// Compares the default settings with the best of several fixed sizes.
fn check_quick_function(server: &Server) -> bool {
    // The size is chosen in rounds of its own. The best of several noisy results would overstate its rate.
    let best = deploy_best_fixed_pool(server);
    // The fixed pool has served those rounds, in which Node has compiled its code. So this pool gets as many.
    deploy(server, "default", HELLO, "");
    for _ in 0..sized(CHOOSING_ROUNDS, 1) {
        run_wrk(server, "default");
    }
    let mut rates = Vec::new();
    let mut latencies = Vec::new();
    for _ in 0..sized(9, 1) {
        let default = run_wrk(server, "default");
        let fixed = run_wrk(server, &best);
        rates.push((default.requests_per_second, fixed.requests_per_second));
        latencies.push((default.p99_micros / 1000.0, fixed.p99_micros / 1000.0));
    }
    println!("the default pool has {} sandboxes", server.pool("default")["live"]);
    for name in ["default", &best] {
        server.cli(&["function", "rm", name]).success();
    }

    let check = |measure, unit, pairs, target| {
        let (default, fixed) = median_pair(pairs);
        let title = format!("Default settings against the best fixed pool: {measure}");
        check_ratio(&title, unit, Figure("default", default), Figure(&best, fixed), target)
    };
    check("rate", "a second", rates, AtLeast(0.8)) & check("p99", "ms", latencies, AtMost(3.0))
}

/// Tries pools of several fixed sizes, removes all but the quickest, and returns that one's name.
fn deploy_best_fixed_pool(server: &Server) -> String {
    let cores = std::thread::available_parallelism().unwrap().get();
    let mut sizes = vec![cores / 2, cores, cores + 1, 2 * cores];
    sizes.retain(|&size| size > 0);
    sizes.dedup();
    sizes.truncate(sized(4, 1));

    let mut rates_by_name = BTreeMap::new();
    for size in sizes {
        let name = format!("max-{size}");
        deploy(server, &name, HELLO, &format!("pool = {{ warm = {size}, max = {size} }}"));
        rates_by_name.insert(name, Vec::new());
    }
    for _ in 0..sized(CHOOSING_ROUNDS, 1) {
        for (name, rates) in &mut rates_by_name {
            rates.push(run_wrk(server, name).requests_per_second);
        }
    }

    let medians = rates_by_name.iter().map(|(name, rates)| (name, median(rates.clone())));
    let (best, _) = medians.max_by(|one, other| one.1.total_cmp(&other.1)).unwrap();
    for name in rates_by_name.keys().filter(|&name| name != best) {
        server.cli(&["function", "rm", name]).success();
    }
    best.clone()
}

fn run_wrk(server: &Server, function: &str) -> WrkResult {
    wrk(server, &format!("http://{}/fn/{function}", server.address), CALLERS)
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
