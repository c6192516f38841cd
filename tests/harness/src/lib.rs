//! Starts real Hearth servers for tests and benchmarks, and checks that they leave nothing behind.
//!
//! [`Server`] is the place to start. [`Wire`] is the HTTP client, [`Internet`] has servers for sandboxes to call, and
//! [`Shared`] lets several tests use one server. Every helper reports a failure by panicking.
#![allow(clippy::unwrap_used, reason = "a panic here is a failed test")]

mod cluster;
mod helper;
mod internet;
mod ledger;
mod output;
mod prepared;
pub mod processes;
mod promises;
mod s3;
mod sandbox;
mod server;
mod shared;
mod side_by_side;
mod upstream;
mod wire;

use std::fmt::Debug;
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use helper::Helper;
pub use internet::Internet;
pub use ledger::Ledger;
pub use output::Output;
pub use promises::Promises;
pub use s3::S3Server;
pub use sandbox::{Sandbox, TemporarySandbox};
pub use server::Server;
pub use shared::Shared;
pub use side_by_side::Outcomes;
pub use upstream::{Post, Seen, Upstream};
pub use wire::{Reply, Wire};

/// Returns how long a test waits for anything before it assumes a hang. `TEST_TIMEOUT_SECONDS` overrides it.
pub fn timeout() -> Duration {
    match std::env::var("TEST_TIMEOUT_SECONDS") {
        Ok(seconds) => Duration::from_secs(seconds.parse().unwrap()),
        Err(_) => Duration::from_secs(90),
    }
}

/// Returns the name of the runtime that servers use. It is Firecracker only under `tests/firecracker`.
pub fn runtime() -> &'static str {
    if std::env::var_os("TEST_FIRECRACKER").is_some() { "firecracker" } else { "gvisor" }
}

/// Calls `read` until `holds` accepts its value, and returns that value. Panics after [`timeout`].
#[track_caller]
pub fn eventually<T: Debug>(mut read: impl FnMut() -> T, holds: impl Fn(&T) -> bool) -> T {
    let began = Instant::now();
    loop {
        let value = read();
        if holds(&value) {
            return value;
        }
        assert!(began.elapsed() < timeout(), "gave up waiting; last saw {value:?}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Runs `work` on `count` threads, gives each its number from 0, and returns their results in that order.
pub fn at_once<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|number| scope.spawn(move || work(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Returns a random number that is good enough to keep names apart.
fn random_number() -> u64 {
    RandomState::new().hash_one(0)
}

/// Returns an address on loopback that no other test uses, for a program that cannot choose its own port.
pub fn unused_address() -> SocketAddr {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(14_000);
    // A pid has at most 22 bits, so each process gets an address of its own in 127.64.0.0/10.
    let ip = Ipv4Addr::from_bits(Ipv4Addr::new(127, 64, 0, 0).to_bits() + std::process::id());
    SocketAddr::from((ip, NEXT_PORT.fetch_add(1, Ordering::Relaxed)))
}

/// Creates a database on the PostgreSQL server that `tests/run` starts, and returns its URL.
pub fn fresh_postgres_database() -> String {
    let server = std::env::var("TEST_POSTGRES_URL").expect("this test needs PostgreSQL: run it through tests/run");
    let name = format!("test_{:x}", random_number());
    let mut psql = Command::new("psql");
    Output::of(psql.args(["-Xq", &format!("{server}/postgres"), "-c", &format!("CREATE DATABASE {name}")])).success();
    format!("{server}/{name}")
}
