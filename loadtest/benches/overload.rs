//! Offers a function three times the load that it can take. The server must keep answering, refuse the excess quickly,
//! and not grow.

use std::time::Duration;

use hearth_harness::Server;
use serde_json::Value;

use crate::load::loadtest;
use crate::measure::{Figure, MIB, Target, check_ratio, median, sized};
use crate::setup::started_server;

/// A function that spends some CPU time on each request.
const CODE: &str = "require('node:http').createServer((_, response) => { require('node:crypto').pbkdf2Sync('', '', 5000, 32, 'sha256'); response.end(); }).listen(8080)";
const SETTINGS: &str = "concurrency = 4\npool = { warm = 1, max = 1, queue = 64 }";
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
const MAX_REFUSAL_P99_MILLIS: f64 = 50.0;

/// The server's use of resources over time.
#[derive(Default)]
struct Samples {
    heap_mebibytes: Vec<f64>,
    descriptors: Vec<f64>,
}

pub fn run() -> bool {
    let server = started_server();
    server.deploy_folder(&server.folder("work", &[("index.js", CODE), ("hearth.toml", SETTINGS)])).success();
    let at_capacity = loadtest(&server, &format!("--function work -c 8 --duration {}s", sized(15, 1)));
    let peak_rate = at_capacity["rate"].as_f64().unwrap();

    let (run, samples) = sample_under_load(&server, 3.0 * peak_rate.max(1.0));
    let refused = &run["by_error"]["overloaded"];
    let refusal_p99 = &refused["latency_ms"]["p99"];
    println!("{} of {} were refused, 99% of those within {refusal_p99} ms", refused["requests"], run["requests"]);

    let overloaded = Figure("at three times", run["rate"].as_f64().unwrap());
    let mut is_met =
        check_ratio("answers", "a second", overloaded, Figure("at its peak", peak_rate), Target::AtLeast(0.8));
    is_met &= check_flat("the server's heap", "MiB", &samples.heap_mebibytes);
    is_met &= check_flat("its descriptors", "open", &samples.descriptors);

    let every_error_is_a_refusal = run["errors"] == refused["requests"];
    let refusals_are_quick = refusal_p99.as_f64().is_none_or(|millis| millis < MAX_REFUSAL_P99_MILLIS);
    is_met && every_error_is_a_refusal && refusals_are_quick
}

/// Applies `rate` requests a second, and samples the server meanwhile. Returns the run's JSON and the samples.
fn sample_under_load(server: &Server, rate: f64) -> (Value, Samples) {
    let arguments = format!("--function work --rate {rate:.0} --arrivals poisson --duration {}s", sized(300, 1));
    let process = server.process();
    std::thread::scope(|scope| {
        let load = scope.spawn(|| loadtest(server, &arguments));
        let mut samples = Samples::default();
        // Even a tiny run needs one sample for each fifth.
        while !load.is_finished() || samples.descriptors.len() < 5 {
            samples.heap_mebibytes.push(process.memory_bytes("RssAnon") as f64 / MIB);
            samples.descriptors.push(process.descriptors() as f64);
            std::thread::sleep(SAMPLE_INTERVAL);
        }
        (load.join().unwrap(), samples)
    })
}

/// Checks that the samples have hardly grown from their second fifth to their last. The first fifth is the warm-up.
fn check_flat(title: &str, unit: &str, samples: &[f64]) -> bool {
    let fifths: Vec<_> = samples.chunks(samples.len() / 5).collect();
    let second = Figure("second fifth", median(fifths[1].to_vec()));
    let last = Figure("last fifth", median(fifths[4].to_vec()));
    check_ratio(title, unit, last, second, Target::AtMost(1.15))
}
