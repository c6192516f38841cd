//! The rate of acknowledgements, against that of warm synchronous calls, and with a long backlog. On SQLite, or with
//! `COMPARE_ON_POSTGRES`, on PostgreSQL.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use aws_lc_rs::hmac;
use hearth_harness::{Output, Server, at_once};

use crate::calls::ONE_SANDBOX;
use crate::{Must, deploy_hello, judge, median};

const CONNECTIONS: usize = 32;
const ROUNDS: usize = 5;
const SPAN: Duration = Duration::from_secs(2);
const TURNS: u32 = 12;
const SETTLE: Duration = Duration::from_secs(1);
const BACKLOG: u64 = 100_000;
/// Rounds differ by about this much.
const NOISE: f64 = 0.1;
const WEBHOOK: &str = "webhook = [{ scheme = 'github', secret = 'hook' }]";
const SECRET: &str = "the benchmark's secret";

#[derive(Clone, Copy)]
enum Kind {
    Synchronous,
    Asynchronous,
    Webhook,
}

/// Answers a second, to requests with 1 KiB of body.
fn rate(server: &Server, function: &str, kind: Kind, span: Duration) -> f64 {
    let body = format!("{:1024}", "{}");
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()), body.as_bytes());
    let signature = format!("sha256={}", hex::encode(signature));
    let key = ("X-API-Key", &*server.key);
    let began = Instant::now();
    let counts = at_once(CONNECTIONS, |_| {
        let mut wire = server.wire();
        let call = |_| {
            let id = format!("{:032x}", rand::random::<u128>());
            let (route, headers, status) = match kind {
                Kind::Synchronous => ("fn", vec![key], 200),
                Kind::Asynchronous => ("fn", vec![key, ("Prefer", "respond-async")], 202),
                Kind::Webhook => ("hooks", vec![("X-Hub-Signature-256", &*signature), ("X-GitHub-Delivery", &id)], 202),
            };
            wire.exchange(&format!("POST /{route}/{function}"), &headers, body.as_bytes()).expect(status);
        };
        (0..).take_while(|_| began.elapsed() < span).map(call).count()
    });
    counts.iter().sum::<usize>() as f64 / began.elapsed().as_secs_f64()
}

fn waiting(server: &Server, function: &str) -> u64 {
    let counts = server.get(&format!("/v1/functions/{function}")).json()["invocations"].take();
    counts["queued"].as_u64().unwrap() + counts["running"].as_u64().unwrap()
}

fn with_secret() -> Server {
    let mut server = Server::new(env!("CARGO_BIN_EXE_hearth"));
    if std::env::var_os("COMPARE_ON_POSTGRES").is_some() {
        server.set_variable("HEARTH_DATABASE", hearth_harness::fresh_postgres_database());
    }
    let secret = server.start().root.path().join("secret");
    fs::write(&secret, SECRET).unwrap();
    Output::of(server.command(&["secret", "set", "hook"]).stdin(File::open(secret).unwrap())).success();
    server
}

/// It never answers, so its queue only grows.
fn deploy_stuck(server: &Server, name: &str) {
    let code = "import socket, time\nwith socket.create_server(('', 8080)):\n    time.sleep(3600)";
    let settings = format!("timeout = '1h'\npool.max = 1\n{WEBHOOK}");
    server.deploy_folder(&server.folder(name, &[("main.py", code), ("hearth.toml", &settings)])).success();
}

pub fn run() -> bool {
    let server = with_secret();
    deploy_hello(&server, "hello", &format!("{ONE_SANDBOX}\n{WEBHOOK}"));
    let kinds = [Kind::Synchronous, Kind::Asynchronous, Kind::Webhook];
    let mut rates = [(); 3].map(|()| Vec::new());
    let mut drains = Vec::new();
    rate(&server, "hello", Kind::Synchronous, SPAN);
    for kind in kinds.repeat(ROUNDS) {
        rates[kind as usize].push(rate(&server, "hello", kind, SPAN));
        let left = waiting(&server, "hello");
        let began = Instant::now();
        while waiting(&server, "hello") > 0 {
            std::thread::sleep(Duration::from_millis(20));
        }
        drains.extend((left > 500).then(|| left as f64 / began.elapsed().as_secs_f64()));
    }
    let [warm, acknowledged @ ..] = rates.map(median);
    println!("warm synchronous calls: {warm:.0} a second");
    let mut is_met = true;
    for (name, rate) in ["asynchronous calls", "webhooks"].into_iter().zip(acknowledged) {
        println!("{name}, while they run: {rate:.0} a second, or {:.2} of that (at least 0.25)", rate / warm);
        is_met &= rate >= warm / 4.0;
    }
    (!drains.is_empty()).then(|| println!("a backlog runs at {:.0} a second", median(drains)));

    is_met & with_a_backlog()
}

/// Against a function with none waiting in the same database. A new database also has no delivery ids to search, which
/// are kept whether or not they wait.
fn with_a_backlog() -> bool {
    let server = with_secret();
    let kinds = [Kind::Asynchronous, Kind::Webhook];
    let mut rounds = [Vec::new(), Vec::new()];
    deploy_stuck(&server, "long");
    while waiting(&server, "long") < BACKLOG {
        rate(&server, "long", Kind::Webhook, SPAN);
    }
    for round in 0..ROUNDS {
        let new = with_secret();
        for (kind, rounds) in kinds.into_iter().zip(&mut rounds) {
            let name = format!("short-{round}-{}", kind as u8);
            let mut rates = [0.0; 3];
            [&server, &new].into_iter().for_each(|server| deploy_stuck(server, &name));
            let sides = [(&server, "long"), (&server, &*name), (&new, &*name)];
            // A first request makes the pool fill, which would slow whichever side came next.
            for (server, function) in sides {
                rate(server, function, kind, SPAN / TURNS);
            }
            std::thread::sleep(SETTLE);
            // In short turns, as the machine's speed drifts.
            for side in (0..3 * TURNS as usize).map(|turn| (round + turn + turn / 3) % 3) {
                let (server, function) = sides[side];
                rates[side] += rate(server, function, kind, SPAN / TURNS) / f64::from(TURNS);
            }
            [&server, &new]
                .into_iter()
                .for_each(|server| drop(server.cli(&["function", "rm", &name, "--force"]).success()));
            rounds.push(rates);
        }
    }
    let long = format!("with {BACKLOG} to {} waiting", waiting(&server, "long"));
    let mut is_met = true;
    for (name, rounds) in ["asynchronous calls", "webhooks"].into_iter().zip(rounds) {
        let [with, without, new] =
            [0, 1, 2].map(|side| rounds.iter().map(|rates| rates[side]).sum::<f64>() / ROUNDS as f64);
        for other in [("with none", without), ("in a new database", new)] {
            is_met &= judge(name, "a second", [(&long, with), other], Must::AtLeast(1.0 - NOISE));
        }
    }
    server.cli(&["function", "rm", "long", "--force"]).success();
    is_met
}
