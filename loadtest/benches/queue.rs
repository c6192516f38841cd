//! Measures how fast the queue acknowledges invocations: compared with warm synchronous calls, and with a long backlog.
//! The server uses SQLite, or PostgreSQL if `COMPARE_ON_POSTGRES` is set.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use hearth_harness::{Output, Server, at_once};

use crate::measure::{Figure, Target, check_ratio, median};
use crate::setup::{ONE_SANDBOX, deploy_hello, github_signature, unstarted_server};

const CONNECTIONS: usize = 32;
const ROUNDS: usize = 5;
/// How long each rate is measured in one round.
const MEASURING_TIME: Duration = Duration::from_secs(2);
/// The number of turns into which the backlog comparison splits `MEASURING_TIME`.
const TURNS: u32 = 12;
const SETTLING_TIME: Duration = Duration::from_secs(1);
const BACKLOG: u64 = 100_000;
/// A queue must be longer than this for its draining to be timed.
const MIN_TIMED_DRAIN: u64 = 500;
/// The fraction by which rounds differ anyway, which the target allows for.
const NOISE: f64 = 0.1;
const WEBHOOK_SETTING: &str = "webhook = [{ scheme = 'github', secret = 'hook' }]";
const SECRET: &str = "the benchmark's secret";

#[derive(Clone, Copy)]
pub enum CallKind {
    Synchronous,
    Asynchronous,
    Delayed,
    Webhook,
}

pub fn run() -> bool {
    let server = server_with_secret();
    deploy_hello(&server, "hello", &format!("{ONE_SANDBOX}\n{WEBHOOK_SETTING}"));
    let mut is_met = check_against_synchronous_calls(&server);
    is_met &= check_with_backlog();
    is_met
}

/// Checks that queued calls are acknowledged at a quarter of the synchronous rate or more, while they also run.
fn check_against_synchronous_calls(server: &Server) -> bool {
    // The first measurement only warms up.
    measure_rate(server, "hello", CallKind::Synchronous, MEASURING_TIME);

    let mut drain_rates = Vec::new();
    let mut measure_and_drain = |kind| {
        let rate = measure_rate(server, "hello", kind, MEASURING_TIME);
        if let Some(drain_rate) = drain(server, "hello") {
            drain_rates.push(drain_rate);
        }
        rate
    };
    let mut synchronous = Vec::new();
    let mut asynchronous = Vec::new();
    let mut webhooks = Vec::new();
    for _ in 0..ROUNDS {
        synchronous.push(measure_and_drain(CallKind::Synchronous));
        asynchronous.push(measure_and_drain(CallKind::Asynchronous));
        webhooks.push(measure_and_drain(CallKind::Webhook));
    }

    let baseline = median(synchronous);
    println!("warm synchronous calls: {baseline:.0} a second");
    let mut is_met = true;
    for (name, rate) in [("asynchronous calls", median(asynchronous)), ("webhooks", median(webhooks))] {
        println!("{name}, while they run: {rate:.0} a second, or {:.2} of that (at least 0.25)", rate / baseline);
        is_met &= rate >= baseline / 4.0;
    }
    if !drain_rates.is_empty() {
        println!("a backlog runs at {:.0} a second", median(drain_rates));
    }
    is_met
}

/// Waits until a function's queue is empty. Returns the invocations run a second, if there were enough to time.
pub fn drain(server: &Server, function: &str) -> Option<f64> {
    let length = queue_length(server, function);
    let start = Instant::now();
    while queue_length(server, function) > 0 {
        std::thread::sleep(Duration::from_millis(20));
    }
    (length > MIN_TIMED_DRAIN).then(|| length as f64 / start.elapsed().as_secs_f64())
}

/// The acknowledgements a second of three functions, in one round.
struct BacklogRound {
    with_backlog: f64,
    /// The rate of a function that has no backlog, in the same database.
    without_backlog: f64,
    /// The rate in a new database. That also has no delivery ids to search, which are kept even after they have run.
    in_new_database: f64,
}

/// Checks that a long backlog does not slow acknowledgements.
fn check_with_backlog() -> bool {
    let server = server_with_secret();
    deploy_stuck_function(&server, "long");
    while queue_length(&server, "long") < BACKLOG {
        measure_rate(&server, "long", CallKind::Webhook, MEASURING_TIME);
    }

    let mut asynchronous = Vec::new();
    let mut webhooks = Vec::new();
    for round in 0..ROUNDS {
        let new_server = server_with_secret();
        asynchronous.push(measure_backlog_round(&server, &new_server, CallKind::Asynchronous, round));
        webhooks.push(measure_backlog_round(&server, &new_server, CallKind::Webhook, round));
    }

    let label = format!("with {BACKLOG} to {} waiting", queue_length(&server, "long"));
    let mut is_met = true;
    for (name, rounds) in [("asynchronous calls", asynchronous), ("webhooks", webhooks)] {
        let mean = |rate_of: fn(&BacklogRound) -> f64| rounds.iter().map(rate_of).sum::<f64>() / ROUNDS as f64;
        let with_backlog = mean(|round| round.with_backlog);
        let baselines = [
            Figure("with none", mean(|round| round.without_backlog)),
            Figure("in a new database", mean(|round| round.in_new_database)),
        ];
        for baseline in baselines {
            is_met &=
                check_ratio(name, "a second", Figure(&label, with_backlog), baseline, Target::AtLeast(1.0 - NOISE));
        }
    }
    server.cli(&["function", "rm", "long", "--force"]).success();
    is_met
}

fn measure_backlog_round(server: &Server, new_server: &Server, kind: CallKind, round: usize) -> BacklogRound {
    let name = format!("short-{round}-{}", kind as u8);
    deploy_stuck_function(server, &name);
    deploy_stuck_function(new_server, &name);
    let sides = [(server, "long"), (server, name.as_str()), (new_server, name.as_str())];
    let turn_time = MEASURING_TIME / TURNS;

    // A function's first request makes its pool fill, which would slow whichever side came next.
    for (server, function) in sides {
        measure_rate(server, function, kind, turn_time);
    }
    std::thread::sleep(SETTLING_TIME);

    // The sides take short turns, because the machine's speed drifts. A different side goes first in each turn.
    let mut rates = [0.0; 3];
    for turn in 0..TURNS as usize {
        for position in 0..sides.len() {
            let side = (round + turn + position) % sides.len();
            let (server, function) = sides[side];
            rates[side] += measure_rate(server, function, kind, turn_time) / f64::from(TURNS);
        }
    }

    server.cli(&["function", "rm", &name, "--force"]).success();
    new_server.cli(&["function", "rm", &name, "--force"]).success();
    let [with_backlog, without_backlog, in_new_database] = rates;
    BacklogRound { with_backlog, without_backlog, in_new_database }
}

/// Sends requests with a body of 1 KiB on all connections for `duration`, and returns the answers a second.
pub fn measure_rate(server: &Server, function: &str, kind: CallKind, duration: Duration) -> f64 {
    let body = format!("{:1024}", "{}");
    let signature = github_signature(SECRET, &body);
    let key_header = ("X-API-Key", server.key.as_str());

    let start = Instant::now();
    let answers_by_connection = at_once(CONNECTIONS, |_| {
        let mut wire = server.wire();
        let mut answers = 0;
        while start.elapsed() < duration {
            let id = format!("{:032x}", rand::random::<u128>());
            let (route, headers, status) = match kind {
                CallKind::Synchronous => ("fn", vec![key_header], 200),
                CallKind::Asynchronous => ("fn", vec![key_header, ("Prefer", "respond-async")], 202),
                CallKind::Delayed => {
                    ("fn", vec![key_header, ("Prefer", "respond-async"), ("Hearth-Delay", "100d")], 202)
                }
                CallKind::Webhook => {
                    ("hooks", vec![("X-Hub-Signature-256", signature.as_str()), ("X-GitHub-Delivery", &id)], 202)
                }
            };
            wire.exchange(&format!("POST /{route}/{function}"), &headers, body.as_bytes()).expect(status);
            answers += 1;
        }
        answers
    });
    answers_by_connection.iter().sum::<usize>() as f64 / start.elapsed().as_secs_f64()
}

/// Returns how many of a function's invocations are queued or running.
fn queue_length(server: &Server, function: &str) -> u64 {
    let counts = server.get(&format!("/v1/functions/{function}")).json()["invocations"].take();
    counts["queued"].as_u64().unwrap() + counts["running"].as_u64().unwrap()
}

/// Starts a server that has the webhooks' secret.
pub fn server_with_secret() -> Server {
    let mut server = unstarted_server();
    if std::env::var_os("COMPARE_ON_POSTGRES").is_some() {
        server.set_variable("HEARTH_DATABASE", hearth_harness::fresh_postgres_database());
    }
    server.start();

    let secret_path = server.root.path().join("secret");
    fs::write(&secret_path, SECRET).unwrap();
    Output::of(server.command(&["secret", "set", "hook"]).stdin(File::open(secret_path).unwrap())).success();
    server
}

/// Deploys a function that never answers, so that its queue only grows.
fn deploy_stuck_function(server: &Server, name: &str) {
    // A deploy waits until the program has accepted a connection.
    let code = "import socket\nserver = socket.create_server(('', 8080))\nheld = list(iter(server.accept, None))";
    let settings = format!("timeout = '1h'\npool.max = 1\n{WEBHOOK_SETTING}");
    server.deploy_folder(&server.folder(name, &[("main.py", code), ("hearth.toml", &settings)])).success();
}
