//! Measures what encryption at rest costs. `COMPARE_WITH` must name a build that does not encrypt.

use std::time::Duration;

use hearth_harness::{Sandbox, Server};

use crate::measure::Target::{AtLeast, AtMost};
use crate::measure::{Figure, check_ratio, median, median_round, time_seconds};
use crate::queue::{CallKind, drain, measure_rate};
use crate::setup::{ONE_SANDBOX, PROBE, deploy_hello, unstarted_earlier_server, unstarted_server};

const ROUNDS: usize = 41;
const QUEUE_TURN: Duration = Duration::from_millis(500);
const SETTLING_TIME: Duration = Duration::from_millis(200);

pub fn run() -> bool {
    let Some(clear) = unstarted_earlier_server() else { return true };
    let servers = [unstarted_server(), clear].map(|mut server| {
        // Without the cache, every wake reads its snapshot from the store.
        server.set_variable("HEARTH_STORE__CACHE", "0B").start();
        server
            .deploy_folder(&server.folder("probe", &[("main.py", PROBE), ("hearth.toml", "pool.warm = 0")]))
            .success();
        deploy_hello(&server, "hello", ONE_SANDBOX);
        server
    });
    check_sessions(&servers, "64 KiB", 64 << 10) & check_sessions(&servers, "64 MiB", 64 << 20) & check_queue(&servers)
}

/// What one wake and the following suspend have cost.
struct Cycle {
    wake_millis: f64,
    suspend_millis: f64,
    stored_kibibytes: f64,
}

/// Compares sessions that replace this many bytes of their memory with noise between suspends. Noise does not shrink,
/// so it is the most that there can be to encrypt.
fn check_sessions([encrypting, clear]: &[Server; 2], size: &str, bytes: usize) -> bool {
    let mut with_encryption = Vec::new();
    let mut without = Vec::new();
    for _ in 0..ROUNDS {
        with_encryption.push(measure_cycle(encrypting, bytes));
        without.push(measure_cycle(clear, bytes));
    }

    let check = |what: &str, unit, figure_of: fn(&Cycle) -> f64| {
        let first = Figure("encrypted", median(with_encryption.iter().map(figure_of)));
        let second = Figure("in the clear", median(without.iter().map(figure_of)));
        check_ratio(&format!("{what}, with {size} changed"), unit, first, second, AtMost(1.1))
    };
    check("a suspend", "ms", |cycle| cycle.suspend_millis)
        & check("a wake", "ms", |cycle| cycle.wake_millis)
        & check("the diff", "KiB", |cycle| cycle.stored_kibibytes)
}

fn measure_cycle(server: &Server, bytes: usize) -> Cycle {
    let session = bytes.to_string();
    let evaluate = |expression: &str| {
        server.send("POST /fn/probe/eval", &[("Hearth-Session", &session)], expression.as_bytes()).expect(200)
    };
    std::thread::sleep(SETTLING_TIME);
    let wake_millis = 1000.0 * time_seconds(|| drop(evaluate("1")));

    let changed = evaluate(&format!("setattr(sys, 'noise', os.urandom({bytes}))"));
    let sandbox = Sandbox(changed.header("hearth-sandbox").into());
    let suspend_millis = 1000.0 * time_seconds(|| drop(server.act(&sandbox, "suspend")));
    let stored_bytes = server.show(&sandbox)["last_snapshot"]["stored_bytes"].as_f64().unwrap();
    Cycle { wake_millis, suspend_millis, stored_kibibytes: stored_bytes / 1024.0 }
}

/// Compares how many calls a second are queued and then run to their end.
fn check_queue([encrypting, clear]: &[Server; 2]) -> bool {
    let (with_encryption, without) = median_round(ROUNDS, encrypting, clear, |server| {
        let mut calls = 0.0;
        let seconds = time_seconds(|| {
            calls = measure_rate(server, "hello", CallKind::Asynchronous, QUEUE_TURN) * QUEUE_TURN.as_secs_f64();
            drain(server, "hello");
        });
        calls / seconds
    });
    check_ratio(
        "queued calls",
        "a second",
        Figure("encrypted", with_encryption),
        Figure("in the clear", without),
        AtLeast(0.9),
    )
}
