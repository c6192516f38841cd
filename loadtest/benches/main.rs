//! The benchmarks that `loadtest/compare` runs. It exits with 1 if a target is missed.
#![allow(clippy::unwrap_used, reason = "a panic here is a failed run")]

mod builds;
mod bursts;
mod calls;
mod cluster;
mod egress;
mod growth;
mod mixed;
mod peer;
mod queue;
mod sessions;
mod soak;
mod starts;

use std::process::ExitCode;
use std::sync::LazyLock;
use std::time::Instant;

use hearth_harness::Server;

const HELLO: &str = include_str!("hello.js");

/// Each says whether its targets are met.
type Part = (&'static str, fn() -> bool);
const PARTS: [Part; 12] = [
    ("calls", calls::run),
    ("starts", starts::run),
    ("bursts", bursts::run),
    ("growth", growth::run),
    ("overload", growth::overload),
    ("sessions", sessions::run),
    ("egress", egress::run),
    ("builds", builds::run),
    ("queue", queue::run),
    ("cluster", cluster::run),
    ("soak", soak::run),
    ("mixed", mixed::run),
];
/// The first parts have a tiny size, at which no figure is judged.
const TINY_PARTS: usize = 5;
static IS_TINY: LazyLock<bool> = LazyLock::new(|| std::env::args().any(|argument| argument == "--tiny"));

fn sized(full: usize, tiny: usize) -> usize {
    if *IS_TINY { tiny } else { full }
}

fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn started() -> Server {
    let mut server = Server::new(env!("CARGO_BIN_EXE_hearth"));
    server.start();
    server
}

/// The peers have no CPU limit either.
fn deploy_hello(server: &Server, name: &str, settings: &str) {
    let settings = format!("warmup = ['/']\ncpus = 256\n{settings}");
    server.deploy_folder(&server.folder(name, &[("index.js", HELLO), ("hearth.toml", &settings)])).success();
}

#[derive(Clone, Copy)]
enum Must {
    AtLeast(f64),
    AtMost(f64),
}

/// Prints a line with the ratio of the first figure to the second.
fn judge(what: &str, unit: &str, [(one, first), (other, second)]: [(&str, f64); 2], must: Must) -> bool {
    let ratio = first / second;
    let digits = if first.min(second) < 100.0 { 2 } else { 0 };
    let (is_met, target) = match must {
        Must::AtLeast(bound) => (ratio >= bound, format!("at least {bound}")),
        Must::AtMost(bound) => (ratio <= bound, format!("at most {bound}")),
    };
    let verdict = if is_met || *IS_TINY { "" } else { "  MISSED" };
    println!(
        "{what}: {one} {first:.digits$} {unit}, {other} {second:.digits$} {unit}: {ratio:.2} times ({target}){verdict}"
    );
    is_met
}

fn main() -> ExitCode {
    let wanted: Vec<_> =
        std::env::args().skip(1).filter(|argument| !["--bench", "--tiny"].contains(&&**argument)).collect();
    if let Some(connections) = wanted.first().and_then(|count| count.parse().ok()) {
        egress::be_client(connections);
        return ExitCode::SUCCESS;
    }
    let parts = &PARTS[..sized(PARTS.len(), TINY_PARTS)];
    let names: Vec<_> = parts.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("{unknown:?} is not a part; there are {}", names.join(", "));
        return ExitCode::from(2);
    }
    let mut missed = Vec::new();
    for (name, run) in parts.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|one| one == name)) {
        println!("== {name}");
        missed.extend((!run() && !*IS_TINY).then_some(*name));
    }
    if missed.is_empty() {
        return ExitCode::SUCCESS;
    }
    println!("targets are missed in: {}", missed.join(", "));
    ExitCode::FAILURE
}
