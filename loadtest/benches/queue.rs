//! The rate of acknowledgements, against that of warm synchronous calls, and with a long backlog. On SQLite, or on the
//! server at `TEST_POSTGRES_URL`.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use aws_lc_rs::hmac;
use hearth_harness::{Output, Server, at_once};

use crate::{HELLO, Must, judge, median};

const CONNECTIONS: usize = 32;
const ROUNDS: usize = 5;
const SPAN: Duration = Duration::from_secs(2);
const SETTLE: Duration = Duration::from_millis(500);
const BACKLOG: u64 = 100_000;
/// Rounds differ by about this much.
const NOISE: f64 = 0.1;
const SECRET: &str = "the benchmark's secret";

#[derive(Clone, Copy)]
enum Kind {
    Synchronous,
    Asynchronous,
    Webhook,
}

/// Answers a second, to requests with 1 KiB of body.
fn rate(server: &Server, function: &str, kind: Kind) -> f64 {
    let body = format!("{:1024}", "{}");
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()), body.as_bytes());
    let (signature, key, began) =
        (format!("sha256={}", hex::encode(signature)), ("X-API-Key", &*server.key), Instant::now());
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
        (0..).take_while(|_| began.elapsed() < SPAN).map(call).count()
    });
    counts.iter().sum::<usize>() as f64 / began.elapsed().as_secs_f64()
}

fn waiting(server: &Server, function: &str) -> u64 {
    let counts = server.get(&format!("/v1/functions/{function}")).json()["invocations"].take();
    counts["queued"].as_u64().unwrap() + counts["running"].as_u64().unwrap()
}

/// `hello` answers at once. `stuck` never does, so its queue only grows.
fn prepared() -> Server {
    let mut server = Server::new(env!("CARGO_BIN_EXE_hearth"));
    if std::env::var_os("TEST_POSTGRES_URL").is_some() {
        server.set_variable("HEARTH_DATABASE", hearth_harness::fresh_postgres_database());
    }
    let secret = server.start().root.path().join("secret");
    fs::write(&secret, SECRET).unwrap();
    Output::of(server.command(&["secret", "set", "hook"]).stdin(File::open(secret).unwrap())).success();
    let webhook = "webhook = [{ scheme = 'github', secret = 'hook' }]";
    let (quick, stuck) = (
        format!("concurrency = 64\ncpus = 2\npool.max = 1\n{webhook}"),
        format!("timeout = '1h'\npool.max = 1\n{webhook}"),
    );
    let listener = "import socket, time\nwith socket.create_server(('', 8080)):\n    time.sleep(3600)";
    for (name, code, settings) in [("hello", ("index.js", HELLO), &quick), ("stuck", ("main.py", listener), &stuck)] {
        server.deploy_folder(&server.folder(name, &[code, ("hearth.toml", settings)])).success();
    }
    server
}

pub fn run() -> bool {
    let server = prepared();
    let (kinds, mut rates, mut drains) =
        ([Kind::Synchronous, Kind::Asynchronous, Kind::Webhook], [(); 3].map(|()| Vec::new()), Vec::new());
    rate(&server, "hello", Kind::Synchronous);
    for kind in kinds.repeat(ROUNDS) {
        rates[kind as usize].push(rate(&server, "hello", kind));
        let (left, began) = (waiting(&server, "hello"), Instant::now());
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

    while waiting(&server, "stuck") < BACKLOG {
        rate(&server, "stuck", Kind::Webhook);
    }
    // Each round begins with none waiting on the other server, and they take turns at going first.
    let (other, mut rounds) = (prepared(), [Vec::new(), Vec::new()]);
    for (round, kind) in [Kind::Asynchronous, Kind::Webhook].repeat(2 * ROUNDS).into_iter().enumerate() {
        let mut rates = [0.0; 2];
        for side in [round / 2 % 2, 1 - round / 2 % 2] {
            std::thread::sleep(SETTLE);
            rates[side] = rate([&server, &other][side], "stuck", kind);
        }
        rounds[round % 2].push(rates);
        other.cli(&["function", "rm", "stuck", "--force"]).success();
        other.deploy_folder(&other.root.path().join("functions/stuck")).success();
    }
    let long = format!("from {BACKLOG} to {}", waiting(&server, "stuck"));
    for (name, rounds) in ["asynchronous calls that wait", "webhooks that wait"].into_iter().zip(rounds) {
        let [with, without] = [0, 1].map(|side| median(rounds.iter().map(|rates| rates[side]).collect()));
        is_met &= judge(name, "a second", [(&long, with), ("from none", without)], Must::AtLeast(1.0 - NOISE));
    }
    server.cli(&["function", "rm", "stuck", "--force"]).success();
    is_met
}
