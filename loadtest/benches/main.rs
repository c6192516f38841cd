//! The benchmarks that `loadtest/compare` runs. Most measure Hearth in turns with a peer, or with itself under other
//! conditions, and check the ratio against a target. The program exits with 1 if a target is missed.
#![allow(clippy::unwrap_used, reason = "a panic here is a failed run")]

mod builds;
mod bursts;
mod calls;
mod chart;
mod cluster;
mod delays;
mod durability;
mod egress;
mod egress_client;
mod encryption;
mod growth;
mod installs;
mod interpreter;
mod load;
mod measure;
mod minted;
mod mixed;
mod overload;
mod queue;
mod runsc;
mod scaling;
mod sessions;
mod setup;
mod soak;
mod starts;

use std::process::ExitCode;

use crate::measure::{is_tiny, sized};

/// A benchmark's name, and the function that runs it and returns whether its targets are met.
type Part = (&'static str, fn() -> bool);

const PARTS: [Part; 18] = [
    ("calls", calls::run),
    ("scaling", scaling::run),
    ("starts", starts::run),
    ("bursts", bursts::run),
    ("growth", growth::run),
    ("overload", overload::run),
    ("sessions", sessions::run),
    ("egress", egress::run),
    ("minted", minted::run),
    ("encryption", encryption::run),
    ("builds", builds::run),
    ("installs", installs::run),
    ("interpreter", interpreter::run),
    ("queue", queue::run),
    ("delays", delays::run),
    ("cluster", cluster::run),
    ("soak", soak::run),
    ("mixed", mixed::run),
];
/// How many of the first parts can run with `--tiny`.
const TINY_PARTS: usize = 6;

fn main() -> ExitCode {
    let arguments: Vec<_> =
        std::env::args().skip(1).filter(|argument| argument != "--bench" && argument != "--tiny").collect();

    // The egress benchmark starts this program again as its client, with a number of connections.
    if let Some(connections) = arguments.first().and_then(|argument| argument.parse().ok()) {
        egress_client::run(connections);
        return ExitCode::SUCCESS;
    }

    let parts = &PARTS[..sized(PARTS.len(), TINY_PARTS)];
    let names: Vec<_> = parts.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = arguments.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("{unknown:?} is not a part; there are {}", names.join(", "));
        return ExitCode::from(2);
    }

    let mut missed = Vec::new();
    for (name, run) in parts {
        // The script runs `mixed` apart, on another build.
        let is_default = arguments.is_empty() && *name != "mixed";
        let is_selected = is_default || arguments.iter().any(|argument| argument == name);
        if !is_selected {
            continue;
        }
        println!("== {name}");
        let is_met = run();
        if !is_met && !is_tiny() {
            missed.push(*name);
        }
    }

    if let Some(path) = std::env::var_os("COMPARE_CHART") {
        std::fs::write(path, chart::draw()).unwrap();
    }
    if missed.is_empty() {
        return ExitCode::SUCCESS;
    }
    println!("targets are missed in: {}", missed.join(", "));
    ExitCode::FAILURE
}
